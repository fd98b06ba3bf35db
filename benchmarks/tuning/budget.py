"""The number of trials and the seeds of each tuning stage."""

from typing import NamedTuple


class Budget(NamedTuple):
    """The budget of each optimizer. Selection and evaluation never share a seed.

    Attributes:
        trial_count: The number of Sobol trials.
        finalist_count: The number of trials that enter the selection and evaluation.
        refinement_counts: The number of trials in each refinement round.
        elite_count: The number of best trials to which a refinement's Gaussian is fit.
        max_expansion_count: How often a search may be repeated over larger ranges.
        search_seed: The seed of every run in the search.
        sweep_seeds: The seeds of the learning-rate sweep.
        selection_seeds: The seeds on which the best finalist is selected.
        evaluation_seeds: The seeds on which the finalists are evaluated.
    """

    trial_count: int
    finalist_count: int
    refinement_counts: tuple[int, ...]
    elite_count: int
    max_expansion_count: int
    search_seed: int
    sweep_seeds: range
    selection_seeds: range
    evaluation_seeds: range

    def count_runs(self) -> int:
        """Returns the runs of one optimizer after the sweep, if no range expands."""
        seed_count = len(self.selection_seeds) + len(self.evaluation_seeds)
        trial_count = self.trial_count + sum(self.refinement_counts)
        return trial_count + self.finalist_count * seed_count
