"""The recorder behind ``record=``: what lies inside each fit, aligned by name."""

import json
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
    path_codes,
    top_splits,
)
from dask_stability.attributes.fitted import as_texts, check_coefficients, read
from dask_stability.attributes.names import distinct, names_of
from dask_stability.errors import RecordError
from dask_stability.fitting.base import Fits, OwnFit
from dask_stability.fitting.columns import FeatureAxis
from dask_stability.fitting.libraries import OnClassesPresent
from dask_stability.fitting.recorders import Recorder, Shape
from dask_stability.study.plan import NAMED, OF_ORIGINAL, Array, Named
from dask_stability.study.tables import take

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
            for of_fit, inside in zip(named, attributes, strict=True):
                of_fit[BEST_PARAMS] = as_texts(inside.best_params or {})
        return fields | (_splits(attributes, named) if SPLITS in kinds else {})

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


def _splits(attributes: Sequence[Attributes], named: list[Named]) -> dict[str, Array]:
    thresholds, paths = [], []
    for of_fit, inside in zip(named, attributes, strict=True):
        assert inside.splits is not None and inside.names is not None
        of_fit["split_feature"], own_thresholds = top_splits(inside.splits, inside.names)
        thresholds.append(own_thresholds)
        paths.append(path_codes(inside.splits, inside.names))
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
