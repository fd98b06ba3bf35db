"""Families of comparisons, and the outcome of each."""

import enum
from collections.abc import Iterable
from typing import NamedTuple

from benchmarks.tuning.statistics import Difference


class Outcome(enum.StrEnum):
    """What an interval shows about a candidate, relative to its baseline."""

    BETTER = "better"
    WORSE = "worse"
    EQUIVALENT = "equivalent"
    INCONCLUSIVE = "inconclusive"
    UNDEFINED = "undefined"


class Comparison[Subject](NamedTuple):
    """A difference in cost, where lower is better.

    Attributes:
        subject: A record that identifies what is compared.
        difference: The candidate's cost minus the baseline's.
        margin: The largest absolute difference that counts as equivalent.
        family_size: The number of intervals that hold together with 95% confidence.
    """

    subject: Subject
    difference: Difference
    margin: float
    family_size: int = 1

    def compute_interval(self) -> tuple[float, float]:
        """Returns the lower and the upper bound of the difference."""
        return self.difference.compute_interval(self.family_size)

    def get_outcome(self) -> Outcome:
        """Returns the outcome, which is never `EQUIVALENT` if a cost was capped."""
        difference, (low, high) = self.difference, self.compute_interval()
        if difference.is_undefined:
            return Outcome.UNDEFINED
        if -self.margin < low and high < self.margin:
            if difference.is_candidate_censored or difference.is_baseline_censored:
                return Outcome.INCONCLUSIVE
            return Outcome.EQUIVALENT
        if high < 0:
            return Outcome.BETTER
        if low > 0:
            return Outcome.WORSE
        return Outcome.INCONCLUSIVE


def make_family[Subject](
    comparisons: Iterable[Comparison[Subject]],
) -> list[Comparison[Subject]]:
    """Returns `comparisons`, with intervals that hold together with 95% confidence."""
    members = list(comparisons)
    return [member._replace(family_size=len(members)) for member in members]
