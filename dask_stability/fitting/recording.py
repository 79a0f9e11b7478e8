"""The recorder behind ``record=``: each fit's coefficients and other attributes, by name."""

import json
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd

from dask_stability.attributes import (
    BEST_PARAMS,
    COEFFICIENTS,
    IMPORTANCES,
    SPLITS,
    Attributes,
    Names,
    path_codes,
    top_splits,
)
from dask_stability.attributes.fitted import as_texts, check_coefficients, read
from dask_stability.attributes.names import distinct, names_of
from dask_stability.errors import RecordError
from dask_stability.fitting.base import Fits, OwnFit
from dask_stability.fitting.libraries import OnClassesPresent
from dask_stability.fitting.recorders import Recorder, Shape
from dask_stability.study.plan import NAMED, OF_ORIGINAL, Array, Named
from dask_stability.study.tables import take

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
        for position, fitted in enumerate(attributes):
            with_names[fitted.names or ()].append(position)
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


def _by_class(kind: str, fitted: Attributes, own: OwnFit) -> Array:
    """One row, or one for each class or output. A class that the fit lacks has NaN."""
    if kind != COEFFICIENTS:
        return np.asarray(fitted.importances)[None]
    assert fitted.coefficients is not None
    rows, classes = fitted.coefficients, own.sample.classes
    if len(rows) > 1 and own.sample.horizon is not None:
        raise RecordError(
            f"The model has {len(rows)} sets of coefficients, as for a path of penalties. Give it "
            "one, or pass a function of the fitted model: record={'name': function}."
        )
    if classes is None or fitted.classes is None:
        return rows
    if len(rows) != len(fitted.classes) and (len(rows), len(fitted.classes)) != (1, 2):
        raise RecordError(
            f"The model has {len(rows)} rows of coefficients for {len(fitted.classes)} classes. "
            "Pass a function of the fitted model: record={'name': function}."
        )
    if len(classes) == 2 and len(rows) == 1:
        return rows
    every = np.full((len(classes), rows.shape[1]), np.nan)
    if len(rows) > 1:  # of two classes there is only their contrast, which is no class's own
        every[[classes.tolist().index(label) for label in fitted.classes.tolist()]] = rows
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


_MOST_DIMENSIONS = 4  # of a function's array, whose axes are named before any fit shows its shape
_ROWS_CHECKED = 200  # at which the original's coefficients must give its predictions


@dataclass(frozen=True, kw_only=True)
class Recording(Recorder):
    """Reads the sample's ``recorded`` kinds, and calls the user's functions.

    A value whose name cannot be known before the run is no field, but one of the fit's `Named`.
    """

    functions: Mapping[str, Callable[[Any], Any]]
    features: FeatureAxis | None  # if coefficients or importances are recorded
    per_refit: bool = True

    @property
    def needs_whole_models(self) -> bool:
        return bool(self.functions)

    @cached_property
    def dims(self) -> Mapping[str, tuple[str, ...]]:
        dims: dict[str, tuple[str, ...]] = {
            COEFFICIENTS: ("feature", self.features.rows) if self.features else (),
            IMPORTANCES: ("feature",),
            "split_threshold": ("node",),
            "path": ("point",),
        }
        for name in self.functions:
            dims[name] = tuple(f"{name}_{axis}" for axis in range(_MOST_DIMENSIONS))
        return {self._field(name): own for name, own in dims.items()}

    def _field(self, name: str) -> str:
        return name if self.per_refit else OF_ORIGINAL + name

    def read(self, fits: Fits, own: OwnFit) -> dict[str, Array]:
        named: list[Named] = [{} for _ in fits.draws]
        fields = self._read_attributes(fits, own, named) if own.sample.recorded else {}
        for name, function in self.functions.items():
            results = [_called(name, function, _unwrapped(model)) for model in fits.models]
            if isinstance(results[0], dict):
                for of_fit, result in zip(named, results, strict=True):
                    of_fit[name] = result
            else:
                fields[name] = np.array(results)
        return {self._field(name): rows for name, rows in fields.items()} | {NAMED: np.array(named)}

    def _read_attributes(self, fits: Fits, own: OwnFit, named: list[Named]) -> dict[str, Array]:
        kinds, fields = own.sample.recorded, {}
        attributes = fits.attributes or [
            _attributes_of(model, own, own.points(draw)[0] if SPLITS in kinds else None)
            for draw, model in zip(fits.draws, fits.models, strict=True)
        ]
        for kind in sorted(kinds & {COEFFICIENTS, IMPORTANCES}):
            assert self.features is not None
            fields[kind], beyond = self.features.aligned(kind, attributes, own)
            for of_fit, values in zip(named, beyond, strict=True):
                if values:
                    of_fit[kind] = {name: json.dumps(value) for name, value in values.items()}
        if COEFFICIENTS in kinds and not self.per_refit:
            X, n_rows = own.sample.X, own.sample.n_rows
            points = take(X, np.linspace(0, n_rows - 1, min(n_rows, _ROWS_CHECKED), dtype=int))
            check_coefficients(_unwrapped(fits.models[0]), names=names_of(X), points=points)
        if BEST_PARAMS in kinds:
            for of_fit, fitted in zip(named, attributes, strict=True):
                of_fit[BEST_PARAMS] = as_texts(fitted.best_params or {})
        n_points = own.sample.points[0].shape[0]  # a kernel gives the paths of test rows too
        return fields | (_splits(attributes, named, n_points) if SPLITS in kinds else {})

    def unexpected(self, name: str) -> Exception:
        return RecordError(
            f"The recorded {name!r} has no names here, but had them in the first fit. Return a "
            "dict or a Series from every fit."
        )

    def misshapen(self, name: str, found: Shape | None, expected: Shape) -> Exception:
        gave = "named values" if found is None else f"shape {found}"
        return RecordError(
            f"The recorded {name!r} has {gave}, but had shape {expected} in the fit on all rows. "
            "An array must keep its shape. Return a dict or a Series, whose values are aligned by "
            "name and may come and go."
        )


def _unwrapped(model: Any) -> Any:
    return model.model if isinstance(model, OnClassesPresent) else model


def _attributes_of(model: Any, own: OwnFit, points: Any) -> Attributes:
    names = own.sample.shared("names", lambda: names_of(own.sample.X))
    attributes = read(_unwrapped(model), own.sample.recorded, names=names, points=points)
    return attributes._replace(classes=getattr(model, "classes_", None))


def _splits(
    attributes: Sequence[Attributes], named: list[Named], n_points: int
) -> dict[str, Array]:
    thresholds, paths = [], []
    for of_fit, fitted in zip(named, attributes, strict=True):
        assert fitted.splits is not None and fitted.names is not None
        of_fit["split_feature"], own_thresholds = top_splits(fitted.splits, fitted.names)
        thresholds.append(own_thresholds)
        paths.append(path_codes(fitted.splits, fitted.names)[:n_points])
    return {"split_threshold": np.array(thresholds), "path": np.array(paths)}


def _called(name: str, function: Callable[[Any], Any], model: Any) -> Any:
    """What a user's function gives: an array of floats, or numbers as text by their names."""
    subject = f"The function for record[{name!r}]"
    try:
        result = function(model)
    except MemoryError:
        raise
    except Exception as error:
        raise RecordError(f"{subject} raised {type(error).__name__}: {error}") from error
    if isinstance(result, pd.DataFrame):
        raise RecordError(f"{subject} returned a DataFrame. Return one column, or its .stack().")
    is_named = isinstance(result, Mapping | pd.Series)
    if is_named and len(result) == 0:
        return {}
    labels, values = zip(*result.items(), strict=True) if is_named else ((), result)
    numbers = _as_numbers(values)
    if numbers is None or not numbers.size or numbers.ndim > (1 if is_named else _MOST_DIMENSIONS):
        raise RecordError(
            f"{subject} must return a number, an array of numbers with up to {_MOST_DIMENSIONS} "
            f"dimensions, or a dict or Series of numbers; this {type(result).__name__} is not one."
        )
    if is_named:
        return dict(zip(distinct(labels), map(json.dumps, numbers.tolist()), strict=True))
    return numbers


def _as_numbers(values: Any) -> Array | None:
    """None for text and for None, which NumPy would turn into numbers."""
    try:
        array = np.asarray(values)
    except ValueError:  # rows of several lengths
        return None
    is_numeric = array.dtype.kind in "biuf" or all(isinstance(v, Real) for v in array.flat)
    return array.astype(np.float64) if is_numeric else None
