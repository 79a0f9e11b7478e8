"""Whether two fits are the same fit."""

from collections.abc import Callable, Mapping

import numpy as np

from dask_stability.insides.tuned import same_texts
from dask_stability.plan import NAMED, Array

Values = Mapping[str, Array]

#: Room for another processor's rounding, as a share of the spread of the values.
_ROUNDING = 1e-6
#: And as a share of each value, for values that have hardly any spread.
_OWN_ROUNDING = 1e-9


def agree(first: Array, second: Array, share: float = _ROUNDING) -> bool:
    """Whether they differ nowhere by more than this share of the range of the first."""
    if first.shape != second.shape:
        return False
    spread = float(np.ptp(np.nan_to_num(first.astype(np.float64))))
    return np.allclose(first, second, rtol=_OWN_ROUNDING, atol=share * spread, equal_nan=True)


def _named_agree(first: Array, second: Array, share: float) -> bool:
    return all(
        same_texts(one.get(variable, {}), other.get(variable, {}), share=share)
        for one, other in zip(first, second, strict=True)
        for variable in one | other
    )


def reproduces(
    expected: Values, fit: Callable[[], Values], share: float = _ROUNDING
) -> bool | None:
    """Whether ``fit()`` gives the expected values; None if it does not even give its own twice."""

    def are_same(first: Values, second: Values) -> bool:
        return all(
            name in second
            and (_named_agree if name == NAMED else agree)(first[name], second[name], share)
            for name in expected
        )

    found = fit()
    if are_same(expected, found):
        return True
    return False if are_same(found, fit()) else None
