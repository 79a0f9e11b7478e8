"""Lay each fit's coefficients or importances along one axis of features, by their names."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from dask_stability.attributes import COEFFICIENTS, Attributes, Names
from dask_stability.errors import RecordError
from dask_stability.fitting.base import OwnFit
from dask_stability.study.plan import Array

#: Below this share of a fit's largest, a value is rounding and no selection. A lasso leaves about
#: 1e-16 on the second of the two opposite columns that one-hot coding makes of a yes/no predictor;
#: so does a split that gains nothing.
_ROUNDING = 1e-11


@dataclass(frozen=True)
class FeatureAxis:
    """The columns that a run has room for, and those that each candidate is offered."""

    names: Names
    #: By candidate: the columns made of all rows, each with the size of its largest value.
    offered: Sequence[Mapping[str, float]]
    rows: str  # the dimension of a model's rows of coefficients, if it has several

    def aligned(
        self, kind: str, attributes: Sequence[Attributes], own: OwnFit
    ) -> tuple[Array, list[dict[str, Any]]]:
        """A fit to a row; and for each fit, by name, the values that have no place on the axis.

        A column that a fit lacks has 0, or NaN if only other candidates are offered it.
        """
        with_names = defaultdict(list)  # the positions of the fits that have the same columns
        rows, beyond = {}, {}
        for position, inside in enumerate(attributes):
            with_names[inside.names or ()].append(position)
        for names, positions in with_names.items():
            values = np.array([_by_class(kind, attributes[at], own) for at in positions])
            sizes = np.ones(len(names))
            if kind == COEFFICIENTS:
                sizes = np.array([self.offered[own.position].get(name, np.nan) for name in names])
            _clear_rounding(values, sizes)
            others, widened = self._widened(values, names, own.position)
            for at, of_fit in zip(positions, widened, strict=True):
                rows[at], rest = of_fit[: len(self.names)], of_fit[len(self.names) :]
                beyond[at] = dict(zip(others, rest.tolist(), strict=True))
        order = range(len(attributes))
        return np.array([rows[at] for at in order]), [beyond[at] for at in order]

    def _widened(self, values: Array, names: Names, candidate: int) -> tuple[list[str], Array]:
        """The names that the axis lacks; and by fit, the values along it and then along those."""
        offered = self.offered[candidate]
        every_name = dict.fromkeys([*self.names, *offered, *names])
        place_of = {name: at for at, name in enumerate(every_name)}
        absent = np.array([0.0 if name in offered else np.nan for name in place_of])
        lacks_class = np.isnan(values[..., :1])
        widened = np.where(lacks_class, np.nan, absent)
        widened[..., [place_of[name] for name in names]] = values
        by_feature = widened[:, 0] if widened.shape[1] == 1 else widened.swapaxes(1, 2)
        return list(place_of)[len(self.names) :], by_feature


def _by_class(kind: str, inside: Attributes, own: OwnFit) -> Array:
    """One row, or one for each class or output. A class that the fit lacks has NaN."""
    if kind != COEFFICIENTS:
        return np.asarray(inside.importances)[None]
    assert inside.coefficients is not None
    rows, classes = inside.coefficients, own.sample.classes
    if len(rows) > 1 and own.sample.horizon is not None:
        raise RecordError(
            f"The model has {len(rows)} sets of coefficients, as for a path of penalties. Give it "
            "one, or pass a function of the fitted model: record={'name': function}."
        )
    if classes is None or inside.classes is None:
        return rows
    if len(rows) != len(inside.classes) and (len(rows), len(inside.classes)) != (1, 2):
        raise RecordError(
            f"The model has {len(rows)} rows of coefficients for {len(inside.classes)} classes. "
            "Pass a function of the fitted model: record={'name': function}."
        )
    if len(classes) == 2 and len(rows) == 1:
        return rows
    every = np.full((len(classes), rows.shape[1]), np.nan)
    if len(rows) > 1:  # of two classes there is only their contrast, which is no class's own
        every[[classes.tolist().index(label) for label in inside.classes.tolist()]] = rows
    return every


def _clear_rounding(values: Array, sizes: Array) -> None:
    """Zero, in place, what is negligible both as a number and in its effect on a prediction.

    A column whose size is NaN may hold huge values, so its coefficient is kept.
    """
    lengths = np.abs(values)
    effects = lengths * sizes
    values[
        (lengths < _ROUNDING * lengths.max(axis=-1, keepdims=True))
        & (effects <= _ROUNDING * np.fmax.reduce(effects, axis=-1, keepdims=True))
    ] = 0
