"""The protocol of the convergence benchmark. It is committed before the runs.

A run trains at a constant learning rate until its loss on fixed training rows reaches
the target. `benchmarks.tuning` tunes each optimizer for the fewest steps, with one
budget for all. The speedup is the geometric mean of the baseline's steps divided by the
candidate's, over evaluation seeds that both share. A run that does not reach the target
is censored: it counts as the step limit, which underestimates its cost. An optimizer
with a censored run is therefore never reported as faster.

The targets come from a pilot of plain SGD on other seeds. Each is a round loss for
which SGD's best learning rate needs 100 to 150 steps at batch size 256. The budget was
raised once, with new seeds, after a smaller one gave wide intervals.
"""

from benchmarks.optimizers import FIXED_ALPHAS
from benchmarks.tuning.budget import Budget

TARGET_LOSSES = {"etth1": 0.55, "co2": 0.3, "digits": 0.05}
MAX_STEPS_BY_BATCH_SIZE = {4: 4000, 32: 1500, 256: 600}
# The loss is evaluated at this interval in steps, on this many training rows.
EVALUATION_INTERVAL, EVALUATION_ROW_COUNT = 10, 512
# A speedup within this fraction of 1 counts as equivalent.
MARGIN = 0.1

# Each family is a list of (candidate, baseline) pairs, and has its own correction for
# multiple comparisons. The first two run at every batch size.
TEN_LAG_PAIRS = [
    *((f"FCGD {alpha}", "SGD") for alpha in FIXED_ALPHAS),
    ("Moving average 0.1", "SGD"),
    ("Momentum", "SGD"),
]
# The long history searches alpha, and momentum methods search the momentum.
LONG_HISTORY_PAIRS = [
    ("FCGD long EMA", "SGD"),
    ("Nesterov", "SGD"),
    ("FCGD long EMA", "Momentum"),
    ("FCGD long EMA", "Nesterov"),
]
BASE_PAIRS = [("FCSGD", "Momentum"), ("FCAdam", "Adam")]
BASE_COMPARISON_BATCH_SIZE = 32

BUDGET = Budget(
    trial_count=32,
    finalist_count=4,
    refinement_counts=(8, 8),
    elite_count=6,
    max_expansion_count=0,  # So that optimizers with different bases get equal budgets.
    search_seed=1,
    sweep_seeds=range(12, 13),
    selection_seeds=range(40, 48),
    evaluation_seeds=range(500, 532),
)
QUICK_BUDGET = BUDGET._replace(
    trial_count=4,
    finalist_count=2,
    refinement_counts=(),
    selection_seeds=range(40, 42),
    evaluation_seeds=range(500, 503),
)
QUICK_MAX_STEPS_BY_BATCH_SIZE = {32: 20}
# Within so few steps, some runs reach these targets and others are censored.
QUICK_TARGET_LOSSES = {"etth1": 0.9, "co2": 0.9, "digits": 1.8}


def list_optimizers(batch_size: int) -> list[str]:
    """Returns the names of the optimizers that run at `batch_size`."""
    pairs = TEN_LAG_PAIRS + LONG_HISTORY_PAIRS
    if batch_size == BASE_COMPARISON_BATCH_SIZE:
        pairs += BASE_PAIRS
    return list(dict.fromkeys(name for pair in pairs for name in reversed(pair)))
