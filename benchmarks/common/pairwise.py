"""Selects a few cases that cover every combination of a given number of options."""

import itertools
from collections.abc import Hashable, Mapping, Sequence


def cover_combinations[Case: Hashable](
    values_by_case: Mapping[Case, Sequence[Hashable]], size: int
) -> list[Case]:
    """Greedily selects cases until every `size` of their values occur together."""
    if all(len(values) <= size for values in values_by_case.values()):
        return list(values_by_case)
    covered_by = {
        case: set(itertools.combinations(enumerate(values), size))
        for case, values in values_by_case.items()
    }
    uncovered, selected = set().union(*covered_by.values()), set()
    while uncovered:
        best = max(covered_by, key=lambda case: len(covered_by[case] & uncovered))
        selected.add(best)
        uncovered -= covered_by[best]
    return [case for case in covered_by if case in selected]
