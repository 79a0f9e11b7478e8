"""Lay each fit's coefficients or importances along one axis of features, by their names."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from dask_stability.errors import RecordError
from dask_stability.fitting.base import OwnFit
from dask_stability.insides import COEFFICIENTS, Insides, Names
from dask_stability.plan import Array

#: Of a fit's largest. A lasso leaves about 1e-16 on the second of two opposite columns, as one-hot
#: coding makes of a yes/no predictor, and that is no selection.
_ROUNDING = 1e-11


@dataclass(frozen=True)
class FeatureAxis:
    """The columns that a run has room for, and those that each candidate is offered."""

    names: Names
    #: By candidate: the columns made of all rows, each with the size of its largest value.
    offered: Sequence[Mapping[str, float]]

    @cached_property
    def _place_of(self) -> dict[str, int]:
        return {name: place for place, name in enumerate(self.names)}

    def aligned(
        self, kind: str, insides: Sequence[Insides], own: OwnFit
    ) -> tuple[Array, dict[int, dict[str, Any]]]:
        """A fit to a row; and by position, the values that are not zero and have no place.

        A column that a fit lacks has 0, or NaN if only other candidates are offered it.
        """
        offered = self.offered[own.position]
        absent = own.sample.shared(
            ("absent columns", own.position),
            lambda: np.array([0.0 if name in offered else np.nan for name in self.names]),
        )
        alike = defaultdict(list)
        for position, inside in enumerate(insides):
            alike[inside.names].append(position)
        out, beyond = None, defaultdict[int, dict[str, Any]](dict)
        for names, positions in alike.items():
            assert names is not None
            values = np.array([_by_class(kind, insides[at], own) for at in positions])
            if kind == COEFFICIENTS:
                _clear_rounding(values, np.array([offered.get(name, 1.0) for name in names]))
            if out is None:
                out = np.empty((len(insides), values.shape[1], len(self.names)))
            rows = np.where(np.isnan(values[..., :1]), np.nan, absent)
            places = np.array([self._place_of.get(name, -1) for name in names])
            rows[..., places[places >= 0]] = values[..., places >= 0]
            out[positions] = rows
            for column in np.flatnonzero(places < 0):
                for at, of_column in zip(positions, values[..., column], strict=True):
                    if np.nan_to_num(of_column).any():
                        beyond[at][names[column]] = of_column.squeeze().tolist()
        assert out is not None
        return (out[:, 0] if out.shape[1] == 1 else out.swapaxes(1, 2)), beyond


def _by_class(kind: str, inside: Insides, own: OwnFit) -> Array:
    """One row, or one for each class or output. A class that the fit lacks has NaN."""
    if kind != COEFFICIENTS:
        return np.asarray(inside.importances)[None]
    assert inside.coefficients is not None
    rows, classes = inside.coefficients, own.sample.classes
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
    """Zero, in place, what is negligible both as a number and in its effect on a prediction."""
    lengths = np.abs(values)
    effects = lengths * sizes
    values[
        (lengths < _ROUNDING * lengths.max(axis=-1, keepdims=True))
        & (effects <= _ROUNDING * effects.max(axis=-1, keepdims=True))
    ] = 0
