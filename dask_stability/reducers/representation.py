"""Whether the rows that ECV uses, those out of bag twice, stand for all the rows."""

from collections import Counter
from itertools import product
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
    "members, bootstrap=True, a lower max_samples or milder weights."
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
            f"{start} {least:.0%} for some rows and {most:.0%} for others, so the out-of-bag rows "
            "that ECV uses do not represent the data."
        )
    if least < _LEAST_CHANCE:
        return f"{start} only {least:.1%}, so ECV has too few out-of-bag rows to go on."
    return None


def tally(counts: Array, labels: Array, weights: Array) -> dict[str, Any]:
    """Count a band's rows and draws by kind: a class, and weights within a factor of two."""
    counted = weights > 0
    names, classes = np.unique(labels[counted], return_inverse=True)
    powers, levels = np.unique(np.frexp(weights[counted])[1], return_inverse=True)
    kinds, codes = list(product(names.tolist(), powers.tolist())), classes * len(powers) + levels
    rows = np.bincount(codes, minlength=len(kinds))
    draws = np.bincount(codes, counts.sum(axis=0)[counted], len(kinds))
    return {
        "rows": +Counter(dict(zip(kinds, rows.tolist(), strict=True))),
        "draws": Counter(dict(zip(kinds, draws.tolist(), strict=True))),
        "repeats": np.count_nonzero(counts > 1),
    }


def objection_from_tally(sums: Sums, n_members: int) -> str | None:
    """Judge by the draws that were made, giving them the benefit of the doubt."""
    slots = n_members * np.array(list(sums["rows"].values()))
    draws = np.array([sums["draws"][kind] for kind in sums["rows"]])
    if not sums["repeats"] and len({power for _, power in sums["rows"]}) > 1:
        return objection((1 - draws / slots).min(), (1 - draws / slots).max(), n_members)
    if not sums["repeats"]:  # without replacement, scikit-learn treats all classes alike
        chance = 1 - draws.sum() / slots.sum()
        return objection(chance, chance, n_members)
    rarest = np.exp(-(np.maximum(np.sqrt(draws) - _MARGIN, 0) ** 2) / slots).min()
    commonest = np.exp(-((np.sqrt(draws) + _MARGIN) ** 2) / slots).max()
    return objection(rarest, max(rarest, commonest), n_members)
