"""What ``record`` kept of an audit's fits, as labelled variables."""

import json
from collections.abc import Callable, Sequence
from itertools import product
from typing import Any

import dask.array as da
import numpy as np
import xarray as xr

from dask_stability.api.results.variables import OF_A_RECORDING
from dask_stability.attributes import BEST_PARAMS, COEFFICIENTS, IMPORTANCES, KINDS, NODES, SPLITS
from dask_stability.store.tensor import Selection
from dask_stability.study.grid import literal
from dask_stability.study.plan import OF_ORIGINAL, ORIGINAL, Array


def recorded(selection: Selection) -> tuple[dict[str, xr.Variable], dict[str, Any]]:
    """Return the variables, each also for the original, and the coordinates of their own axes."""
    result = _Recorded(selection)
    kinds = selection.manifest.attrs.get("recorded", [])
    if along_features := [kind for kind in kinds if kind in (COEFFICIENTS, IMPORTANCES)]:
        result.add_features(along_features)
    if BEST_PARAMS in kinds:
        result.add_named(BEST_PARAMS, dim="parameter", parse=literal)
    if SPLITS in kinds:
        result.add_named("split_feature", dim="node", parse=str, labels=NODES, absent="")
        result.add_fields("split_threshold", "path")
    for name in (name for name in kinds if name not in KINDS):
        if name in selection.variables:
            result.add_fields(name)
        else:
            result.add_named(name, dim=f"{name}_0", parse=json.loads)
    for name, variable in result.variables.items():
        own_name = name.removeprefix(OF_ORIGINAL)
        text = OF_A_RECORDING.get(own_name, "what the function of this name returned")
        whose = "in each refit" if own_name == name else "in the fit on all rows"
        variable.attrs = {"description": f"{text}, {whose}"}
    if COEFFICIENTS in kinds:
        result.face_the_event()
    return result.variables, result.coords


class _Recorded:
    """Joins a run's fields with the values that its records hold by name."""

    def __init__(self, selection: Selection) -> None:
        self.selection, self.fits = selection, [ORIGINAL, *selection.refits.tolist()]
        self.variables: dict[str, xr.Variable] = {}
        self.coords: dict[str, Any] = {}

    def add_fields(self, *names: str) -> None:
        for name in (*names, *(OF_ORIGINAL + name for name in names)):
            self.variables[name] = self.selection.variables[name]

    def add_named(
        self,
        name: str,
        *,
        dim: str,
        parse: Callable[[str], Any],
        labels: Sequence[str] | None = None,
        absent: Any = np.nan,
    ) -> None:
        """Add a variable that records hold as text: as floats if all are numbers, or objects."""
        labels = labels or self._labels([name])
        values = self._table(name, labels, parse, absent=np.array(absent, object))
        if all(type(value) in (int, float) for value in values.flat):
            values = values.astype(np.float64)
        self.coords[dim] = np.array(labels, object)
        self.variables |= self._lazy(name, values, (dim,))

    def add_features(self, kinds: list[str]) -> None:
        """Add coefficients or importances. Columns that only some resamples have come last."""
        others = self._labels(kinds)
        self.coords["feature"] = np.array(
            [*self.selection.manifest.attrs["features"], *others], object
        )
        for kind in kinds:
            self.add_fields(kind)
            if others:
                field = self.selection.manifest.layout.fields[kind]
                absent = np.full(field.shape[1:], np.nan)
                values = self._table(kind, others, json.loads, absent=absent)
                for name, more in self._lazy(kind, values, field.dims).items():
                    both = self.variables[name], more
                    self.variables[name] = xr.Variable.concat(both, "feature")
            # The axis of a grid has every candidate's columns, however few are selected.
            if others or self.selection.manifest.layout.has_grid:
                self._fill_lacked(kind)

    def face_the_event(self) -> None:
        """Sign a binary model's coefficients to favour the event, and not just the later class."""
        study = self.selection.manifest.study
        has_one_row = study.n_classes == 2 and "classes" not in self.variables[COEFFICIENTS].dims
        if not has_one_row or study.outcome.is_censored:
            return
        classes = self.selection.known["classes"].values.tolist()
        event = max(classes) if study.event is None else study.event
        for name in COEFFICIENTS, OF_ORIGINAL + COEFFICIENTS:
            values = self.variables[name]
            if event != max(classes):
                self.variables[name] = 0 - values  # negating would give -0.0
            self.variables[name].attrs = values.attrs | {"favours": str(event)}

    def _fill_lacked(self, kind: str) -> None:
        """A column that any fit of a candidate has is 0 in those of its fits that lack it."""
        refits, original = self.variables[kind], self.variables[OF_ORIGINAL + kind]
        is_ever_made = refits.notnull().any("refit") | original.notnull()
        for name in kind, OF_ORIGINAL + kind:
            values = self.variables[name]
            has_class = values.notnull().any("feature")
            self.variables[name] = values.where(values.notnull() | ~is_ever_made | ~has_class, 0.0)

    def _labels(self, names: Sequence[str]) -> list[str]:
        """The names under which any fit gave these variables, in the order of first coming."""
        labels: dict[str, str] = {}
        for of_candidate, fit, name in product(self.selection.named, self.fits, names):
            labels |= of_candidate.get(fit, {}).get(name, {})
        return list(labels)

    def _table(
        self, name: str, labels: Sequence[str], parse: Callable[[str], Any], *, absent: Array
    ) -> Array:
        """By candidate, fit and label; the first fit is the original."""
        named, place_of = self.selection.named, {label: at for at, label in enumerate(labels)}
        values = np.empty((len(named), len(self.fits), len(labels), *absent.shape), absent.dtype)
        values[...] = absent
        for of_candidate, rows in zip(named, values, strict=True):
            for fit, row in zip(self.fits, rows, strict=True):
                for label, text in of_candidate.get(fit, {}).get(name, {}).items():
                    row[place_of[label]] = parse(text)
        return values

    def _lazy(self, name: str, values: Array, dims: tuple[str, ...]) -> dict[str, xr.Variable]:
        data = da.from_array(values, chunks=(1, *[-1] * (values.ndim - 1)), name=False)
        every = xr.Variable(("candidate", "refit", *dims), data)
        if not self.selection.manifest.layout.has_grid:
            every = every.isel(candidate=0)
        return {name: every.isel(refit=slice(1, None)), OF_ORIGINAL + name: every.isel(refit=0)}
