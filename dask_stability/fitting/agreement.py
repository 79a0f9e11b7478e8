"""Tell whether a fit that is made again differs by more than rounding."""

import json
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping
from enum import Enum, auto
from itertools import pairwise
from typing import Any

import numpy as np

from dask_stability.attributes.fitted import same_texts
from dask_stability.study.plan import NAMED, Array

Values = Mapping[str, Array]

#: Room for rounding on one kind of processor, as a share of the spread of the values.
_ROUNDING = 1e-6
#: And as a share of each value, for values that have hardly any spread.
_OWN_ROUNDING = 1e-9
#: The same for another kind of processor, allowing for fits in single precision.
_OTHER_ROUNDING = 1e-4
#: A solver that stops early magnifies that, up to this share of the distance between two refits.
#: A difference so small adds 0.5% to their variance.
_SHARE_OF_SPREAD = 0.05


class Verdict(Enum):
    """How a fit that is made again compares with the first."""

    SAME = auto()
    CHANGED = auto()
    #: It differs, but on another kind of processor, whose rounding may have tipped a choice.
    APART = auto()
    #: It does not even give its own values twice, so nothing can be told.
    VARIES = auto()


def agree(first: Array, second: Array, share: float = _ROUNDING) -> bool:
    """Whether they differ nowhere by more than this share of the range of the first."""
    if first.shape != second.shape:
        return False
    spread = float(np.ptp(np.nan_to_num(first.astype(np.float64))))
    return np.allclose(first, second, rtol=_OWN_ROUNDING, atol=share * spread, equal_nan=True)


def _named_agree(first: Array, second: Array) -> bool:
    return all(
        same_texts(one.get(variable, {}), other.get(variable, {}), share=_ROUNDING)
        for one, other in zip(first, second, strict=True)
        for variable in one | other
    )


def are_same(first: Values, second: Values) -> bool:
    """Whether the second has all the values of the first, as one kind of processor gives them."""
    return all(
        name in second and (_named_agree if name == NAMED else agree)(first[name], second[name])
        for name in first
    )


def compare(
    expected: Values,
    fit: Callable[[], Values],
    refits: Callable[[], Iterable[Values]] | None = None,
) -> Verdict:
    """Whether ``fit()`` gives the expected values of one fit.

    If those may be from another kind of processor, pass ``refits``, which returns a few refits of
    the same model. A difference that is slight beside theirs is then put down to rounding.
    """
    found = fit()
    if are_same(expected, found) or (refits and _is_slight(expected, found, refits())):
        return Verdict.SAME
    if not are_same(found, fit()):
        return Verdict.VARIES
    return Verdict.APART if refits else Verdict.CHANGED


def shows_change(verdicts: Collection[Verdict]) -> bool:
    """Rounding may tip a split or a selection in a refit now and then, but not in most."""
    n_apart = sum(verdict is Verdict.APART for verdict in verdicts)
    return Verdict.CHANGED in verdicts or 0 < n_apart >= len(verdicts) / 2


def _is_slight(expected: Values, found: Values, refits: Iterable[Values]) -> bool:
    first, second = _as_arrays(expected), _as_arrays(found)
    between_refits = defaultdict[Any, list[Array]](list)
    for one, other in pairwise(map(_as_arrays, refits)):
        for name in one.keys() & other.keys():
            if _are_comparable(one[name], other[name]):
                between_refits[name].append(_distances(one[name], other[name]))

    def is_slight(name: Any) -> bool:
        one, other = first[name], second[name]
        if not _are_comparable(one, other):
            return np.array_equal(one, other)
        spread = np.mean(between_refits[name], axis=0) if name in between_refits else 0.0
        if one.dtype.kind != "f":  # a label near a tie may flip, where many differ between refits
            return bool(_distances(one, other) <= np.ceil(_SHARE_OF_SPREAD * (spread - 1)))
        is_within = (_distances(one, other) <= _SHARE_OF_SPREAD * spread).all()
        is_within &= np.array_equal(np.isfinite(one), np.isfinite(other))
        return bool(is_within) or agree(one, other, _OTHER_ROUNDING)

    names = first.keys() | (second.keys() - found.keys())  # a store may keep only some fields
    return all(name in first and name in second and is_slight(name) for name in names)


def _are_comparable(first: Array, second: Array) -> bool:
    return first.shape == second.shape and "U" not in (first.dtype.kind, second.dtype.kind)


def _distances(first: Array, second: Array) -> Array:
    """The root mean square difference and the largest; or, of labels, how many differ."""
    if first.dtype.kind != "f":
        return np.array(np.count_nonzero(first != second))
    is_finite = np.isfinite(first) & np.isfinite(second)
    distances = np.abs(first[is_finite] - second[is_finite])
    mean_square = np.sum(distances**2) / max(distances.size, 1)
    return np.array([np.sqrt(mean_square), distances.max(initial=0)])


def _as_arrays(values: Values) -> dict[Any, Array]:
    """One fit's fields, and each of its named values as numbers or else as text."""
    arrays: dict[Any, Array] = {name: rows for name, rows in values.items() if name != NAMED}
    for named in values.get(NAMED, ()):
        for variable, texts in named.items():
            for name, text in texts.items():
                try:
                    arrays[variable, name] = np.array(json.loads(text), np.float64)
                except (TypeError, ValueError):
                    arrays[variable, name] = np.array(text)
    return arrays
