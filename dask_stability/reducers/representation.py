"""Whether the rows that ECV uses, those out of bag twice, stand for all the rows."""

from collections import Counter
from typing import Any

import numpy as np

from dask_stability.plan import Array
from dask_stability.reducers.bands import Sums

#: Four members of an ordinary bootstrap give 0.47 and pass; three give 0.31. Below this,
#: candidates are compared on mostly different rows, and the luck of the draw picks the winner.
_LEAST_CHANCE = 0.4
#: The least chance over the greatest, so that no class loses more than 5% of its weight.
_LEAST_EVENNESS = 0.95
#: Four standard deviations of a count's square root, so that luck does not get a draw refused.
_MARGIN = 2.0

REMEDY = (
    "Search with cv='auto' or cv=5, which hold rows out, or leave more rows out of bag: more "
    "members, bootstrap=True, a lower max_samples or no class_weight."
)


def objection(rarest: float, commonest: float, n_members: int) -> str | None:
    """Why ECV would mislead, given the extremes of a row's chance that one member omits it."""
    if n_members < 2:
        return "ECV needs at least 2 members, to tell their spread from their shared error."
    least, most = (
        1 - (1 - chance) ** (n_members - 1) * (1 + (n_members - 1) * chance)
        for chance in (rarest, commonest)
    )
    if most == 0:
        return "every member sees every row, so there are no out-of-bag rows for ECV."
    start = f"a row's chance of being out of bag for two of the {n_members} members is"
    if least < _LEAST_EVENNESS * most:
        return (
            f"{start} {least:.0%} in one class and {most:.0%} in another, so the out-of-bag rows "
            "that ECV uses do not represent the data."
        )
    if least < _LEAST_CHANCE:
        return f"{start} only {least:.1%}, so ECV has too few out-of-bag rows to go on."
    return None


def tally(counts: Array, labels: Array) -> dict[str, Any]:
    """Count a band's rows and draws by class."""
    names, codes = np.unique(labels, return_inverse=True)
    rows, draws = np.bincount(codes), np.bincount(codes, counts.sum(axis=0))
    return {
        "rows": Counter(dict(zip(names.tolist(), rows.tolist(), strict=True))),
        "draws": Counter(dict(zip(names.tolist(), draws.tolist(), strict=True))),
        "repeats": np.count_nonzero(counts > 1),
    }


def objection_from_tally(sums: Sums, n_members: int) -> str | None:
    """Judge by the draws that were made, giving them the benefit of the doubt."""
    slots = n_members * np.array(list(sums["rows"].values()))
    draws = np.array([sums["draws"][name] for name in sums["rows"]])
    if not sums["repeats"]:  # without replacement, scikit-learn treats all classes alike
        chance = 1 - draws.sum() / slots.sum()
        return objection(chance, chance, n_members)
    rarest = np.exp(-(np.maximum(np.sqrt(draws) - _MARGIN, 0) ** 2) / slots).min()
    commonest = np.exp(-((np.sqrt(draws) + _MARGIN) ** 2) / slots).max()
    return objection(rarest, max(rarest, commonest), n_members)
