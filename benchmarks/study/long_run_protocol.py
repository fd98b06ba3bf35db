"""The protocol of the comparison on long runs. It is committed before the runs.

Each run has a warmup of 100 steps and a cosine decay. The quantity is the *step ratio*:
the steps that tuned Adam needs for an optimizer's test loss after `STEP_COUNT` steps,
divided by `STEP_COUNT`. Adam is tuned separately at each multiple of that length, and
its log loss is interpolated linearly in the log of the steps. Nothing is extrapolated.
The intervals of one optimizer on four tasks hold together with 95% confidence.

There are two candidates, and both search only their learning rate:

- `FIRST_CANDIDATE` comes from preliminary runs on eight similar tasks, which included
  the photograph and the elevation map.
- `DEVELOPED_CANDIDATE` puts the same history after Adam's normalization, with b2=0.99.
  It was among the best of 23 configurations on four other tasks: scikit-learn's flower
  photograph, Matplotlib's `topobathy` map, the distance to 24 spheres, and Friedman's
  function.

`RECIPE` is the candidate with the lower mean log validation loss on `MAIN_TASKS`. The
manual recommends it if its interval is above 1.3 on at least three of them.

Each baseline gets 56 trials, and each candidate 16. No range is expanded. Of the two
forms of Muon, each task reports the one with the lower validation loss. For the figure,
every optimizer but Adam also runs at two other lengths, with unchanged hyperparameters.

`LIMIT_TASKS` change one property each. There, Adam too searches only its learning rate,
in eight trials, and its longest run is twice `STEP_COUNT`. One finalist is evaluated,
so the intervals cover only the variance from the seeds.
"""

from collections.abc import Mapping

import flax.linen as nn

from benchmarks import regression_data, workloads
from benchmarks.models import MLP
from benchmarks.ranges import Range
from benchmarks.tuning.budget import Budget
from benchmarks.workloads import Workload

STEP_COUNT, WARMUP_STEP_COUNT = 10_000, 100
FAMILY_SIZE = 4

FIRST_CANDIDATE, DEVELOPED_CANDIDATE = "FCAdam falling alpha", "History after Adam"
CANDIDATES = DEVELOPED_CANDIDATE, FIRST_CANDIDATE
RECIPE = DEVELOPED_CANDIDATE
MUON_FORMS = "Muon", "Muon hidden"
BASELINES = "FCAdam", "NAdam shaped", "AdEMAMix paper", *MUON_FORMS

BASELINE_BUDGET = Budget(
    trial_count=32,
    finalist_count=2,
    refinement_counts=(16, 8),
    elite_count=6,
    max_expansion_count=0,
    search_seed=0,
    sweep_seeds=range(10, 11),
    selection_seeds=range(30, 34),
    evaluation_seeds=range(700, 712),
)
CANDIDATE_BUDGET = BASELINE_BUDGET._replace(trial_count=16, refinement_counts=())
LIMIT_BUDGET = CANDIDATE_BUDGET._replace(
    trial_count=8,
    finalist_count=1,
    selection_seeds=range(30, 31),
    evaluation_seeds=range(700, 708),
)
UNTUNED_SEEDS = range(700, 704)
TIMED_STEP_COUNT, TIMING_ROUND_COUNT = 500, 9


def _lengthen(workload: Workload, title: str) -> Workload:
    return workload._replace(
        title=title,
        steps=STEP_COUNT,
        warmup_steps=WARMUP_STEP_COUNT,
        # With little noise, Adam's best b1 can exceed the usual bound of 0.99.
        ranges={"b1": Range(0, 0.998, "decay", default=0.9)},
    )


ELEVATION = Workload(
    "Elevation",
    lambda: regression_data.make_field_data(regression_data.load_elevation()),
    MLP((48, 48, 1)),
    STEP_COUNT,
    batch_size=32,
)
WORKLOADS: Mapping[str, Workload] = {
    task: _lengthen(workload, title)
    for task, title, workload in [
        (
            "photograph",
            "Photograph",
            ELEVATION._replace(
                dataset=lambda: regression_data.make_field_data(
                    regression_data.load_photograph()
                ),
                model=MLP((48, 48, 3)),
            ),
        ),
        ("elevation", "Elevation", ELEVATION),
        (
            "distance",
            "Signed distance",
            ELEVATION._replace(
                dataset=regression_data.make_distance_data, model=MLP((32, 32, 32, 1))
            ),
        ),
        (
            "oscillator",
            "Oscillator",
            ELEVATION._replace(
                dataset=regression_data.make_oscillator_data,
                model=MLP((32, 32, 32, 1), nn.tanh),
            ),
        ),
        (
            "elevation-wide",
            "Elevation, 10 times the parameters",
            ELEVATION._replace(model=MLP((184, 184, 1))),
        ),
        (
            "elevation-batch",
            "Elevation, batch size 256",
            ELEVATION._replace(batch_size=256),
        ),
        ("burgers-long", "Burgers", workloads.WORKLOADS["burgers"]),
        ("shakespeare-long", "Shakespeare", workloads.WORKLOADS["shakespeare"]),
    ]
}
MAIN_TASKS, LIMIT_TASKS = tuple(WORKLOADS)[:4], tuple(WORKLOADS)[4:]


def get_baseline(task: str) -> str:
    """Returns the form of Adam that defines the step ratio on `task`."""
    return "Adam" if task in MAIN_TASKS else "Adam default betas"


def list_optimizers(task: str) -> list[str]:
    """Returns the optimizers that run on `task`."""
    return [get_baseline(task), *CANDIDATES, *(BASELINES if task in MAIN_TASKS else ())]


def get_budget(task: str, name: str) -> Budget:
    """Returns the budget of the optimizer `name` on `task`."""
    if task in LIMIT_TASKS:
        return LIMIT_BUDGET
    return CANDIDATE_BUDGET if name in CANDIDATES else BASELINE_BUDGET


def list_tuned_step_counts(task: str, name: str) -> list[int]:
    """Returns the run lengths at which the optimizer `name` is tuned."""
    if name != get_baseline(task):
        return [STEP_COUNT]
    multiples = (0.5, 1, 2, 3) if task in MAIN_TASKS else (0.5, 1, 2)
    return [int(multiple * STEP_COUNT) for multiple in multiples]


def list_untuned_step_counts(task: str, name: str) -> list[int]:
    """Returns the run lengths at which `name` reuses its tuned hyperparameters."""
    if task in LIMIT_TASKS or name == get_baseline(task):
        return []
    return [STEP_COUNT // 2, 2 * STEP_COUNT]
