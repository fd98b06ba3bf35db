"""The study: do the optimizers reach a lower final loss than tuned baselines?"""
