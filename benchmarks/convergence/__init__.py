"""The convergence benchmark: how many steps does an optimizer need to reach a loss?"""
