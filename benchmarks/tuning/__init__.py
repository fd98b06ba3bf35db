"""Tunes optimizers on any objective, and compares them.

An objective maps an optimizer, its hyperparameters and a seed to positive costs, where
lower is better. A trial is one choice of hyperparameters, and a run is one trial on
one seed. `search.tune_and_evaluate` has four stages:

1. Sweep: each base optimizer runs over a grid of effective learning rates, with its
   other hyperparameters at their defaults. The best is the center of the range of
   effective learning rates for every optimizer with that base.
2. Search: each optimizer runs the same number of Sobol trials on one seed. Refinement
   rounds then sample a Gaussian that is fitted to its best trials.
3. Selection: its finalists run on more seeds, and the lowest mean cost is the best
   trial. If that is at the boundary of an expandable range, the searches of all
   optimizers with the same base are discarded and repeated over a larger range.
4. Evaluation: the finalists run on separate seeds. Comparisons use the best trial. The
   other finalists give an estimate of the variance of the selection.

Only the evaluation records the objective's evaluation cost.
"""
