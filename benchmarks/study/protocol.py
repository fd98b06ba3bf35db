"""The protocol of the study of final loss. It is committed before the runs.

`benchmarks.tuning` selects hyperparameters by the validation loss, and compares the
test loss with the margins in `workloads.py`. The published study has further stages:

- Ablation: each candidate runs on the evaluation seeds with one option changed.
- Transfer: each candidate runs with hyperparameters converted from its base's, and
  the base runs as a control.
- Confirmation: if a candidate beats its base on an uncorrected 95% interval, all
  optimizers with that base run at a second model size, on new seeds and with unchanged
  hyperparameters.
- Long history: more optimizers are tuned with the budget, the seeds and the ranges of
  the published Adam. No range is expanded for them, as none was for Adam. All
  comparisons of `LONG_HISTORY_CANDIDATE` on both tasks form one family.
"""

import jax

from benchmarks.data import CONTEXT_LENGTH
from benchmarks.optimizers import OPTIMIZERS
from benchmarks.tuning.budget import Budget
from benchmarks.workloads import WORKLOADS, Workload

# The optimizers of the published study. A task runs those that have one of its bases.
STUDIED_OPTIMIZERS = (
    *("SGD", "FCGD"),
    *("Momentum", "FCSGD"),
    *("Adam", "FCAdam", "NAdam", "Moving average", "Textbook weights"),
)
# The library's optimizers among them. The others are bases and controls.
CANDIDATES = ("FCGD", "FCSGD", "FCAdam")

BUDGET = Budget(
    trial_count=128,
    finalist_count=4,
    refinement_counts=(),
    elite_count=10,
    max_expansion_count=5,  # A loss that ignores a hyperparameter can cause any number.
    search_seed=0,
    sweep_seeds=range(10, 12),
    selection_seeds=range(30, 35),
    evaluation_seeds=range(100, 120),
)
REFINED_BUDGET = BUDGET._replace(
    refinement_counts=(64, 64), evaluation_seeds=range(300, 330)
)
QUICK_BUDGET = BUDGET._replace(
    trial_count=8,
    finalist_count=2,
    refinement_counts=(4,),
    max_expansion_count=1,
    evaluation_seeds=range(100, 103),
)
QUICK_STEP_COUNT = 10

ABLATIONS: dict[str, dict[str, object]] = {
    "No mask": {"perturb": False},
    "bfloat16": {"history_dtype": "bfloat16"},
    "float8": {"history_dtype": "float8"},
}
CONFIRMATION_SEEDS = range(200, 230)

# The transfer rule was developed on the other two tasks.
TRANSFER_TASKS = ("etth1", "addition", "shakespeare", "burgers")
TRANSFER_SEEDS = range(100, 120)

# Each task, and the type of a batch of its inputs, from which the state size follows.
LONG_HISTORY_TASKS = {
    "addition": jax.ShapeDtypeStruct((1, 2 * 31), "float32"),
    "shakespeare": jax.ShapeDtypeStruct((1, CONTEXT_LENGTH), "int32"),
}
LONG_HISTORY_CANDIDATE = "FCAdam scheduled"
LONG_HISTORY_BASELINES = ("Adam", "FCAdam", "AdEMAMix", "Muon")


def list_optimizers(task: str) -> list[str]:
    """Returns the optimizers that the published study runs on `task`."""
    bases = WORKLOADS[task].bases
    names = [name for name in STUDIED_OPTIMIZERS if OPTIMIZERS[name].base in bases]
    if task in LONG_HISTORY_TASKS:
        names += [LONG_HISTORY_CANDIDATE, *LONG_HISTORY_BASELINES]
    return list(dict.fromkeys(names))


def get_budget(workload: Workload, trial_count: int | None = None) -> Budget:
    """Returns the published budget, or one with `trial_count` trials in all."""
    budget = REFINED_BUDGET if workload.refined else BUDGET
    if trial_count is None:
        return budget
    return budget._replace(
        trial_count=trial_count,
        finalist_count=min(max(2, trial_count // 8), budget.finalist_count),
        refinement_counts=(),
    )
