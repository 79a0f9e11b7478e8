"""What an audit's Dataset holds of folds, sites and test sets."""

import json
from collections.abc import Mapping
from typing import Any

import numpy as np
import xarray as xr

from dask_stability.store.encoding import to_index
from dask_stability.store.tensor import Selection
from dask_stability.study.outcomes import Rankings
from dask_stability.study.plan import Array, Candidate
from dask_stability.study.resampling.folds import UNTESTED, into_repeats
from dask_stability.study.study import SITES, prefix_of_test

#: Under this key and under ``SITES``, a manifest's metadata has the name of the latest such set of
#: fits, and what that set says about itself.
FOLDS = "folds"
WITHDRAWN = ["", ""]  # in their place, if the latest folds turned out not to suit the models
_MOST_LOST = 0.03  # of the correlation of predictions with outcomes: about 0.02 of an AUC
_SPREAD_OF_EVEN_CLASSES = 0.5  # the standard deviation of an outcome that half of the rows have


def frozen_key(candidate: Candidate) -> str:
    """A key of the metadata. It is per candidate, to outlast a later call with other models."""
    return f"{candidate.key} is frozen"


def is_superseded(set_name: str, metadata: Mapping[str, Any]) -> bool:
    """Whether a later call's folds or sites have taken the place of this set."""
    return any(
        set_name.startswith(f"{role}_") and set_name != metadata[role][0]
        for role in (FOLDS, SITES)
        if role in metadata
    )


def differ_in_level(audit: xr.Dataset, selection: Selection) -> bool:
    """Whether the folds' fits rank the rows worse together than they would at a common level."""
    kind = selection.manifest.study.outcome
    if "cross_validated" not in audit or kind.has_labels:
        return False
    fits = selection.sets[selection.manifest.metadata[FOLDS][0]]
    predicted, outcome, folds = audit["cross_validated"], audit["outcome"], audit["cv_fold"]
    if has_classes := "classes" in audit.coords:
        classes = audit["classes"]
        is_of_each_class = "classes" in predicted.dims or kind is Rankings
        outcome = outcome == (classes if is_of_each_class else classes[-1])
    by_fold = fits.variables["predictions"]
    own_fit = folds.variable.copy(data=fits.refits.searchsorted(folds))
    own_level = by_fold.mean("point").isel(refit=own_fit)
    as_they_are = _correlation(predicted.variable, outcome.variable)
    at_one_level = _correlation(predicted.variable - own_level, outcome.variable)
    does_rank = (by_fold.max("point") > by_fold.min("point")).any("refit")  # beyond rounding
    lost = at_one_level.where(does_rank, 0) - as_they_are
    if has_classes:  # the rarer a class, the more AUC a given correlation is worth
        spread = outcome.variable.std("point")
        lost = lost * _SPREAD_OF_EVEN_CLASSES / spread.where(spread > 0)
    if kind is Rankings:  # which class they rise with is said only when they are scored
        lost = abs(lost)
    lost = lost.fillna(0).mean({"cv_repeat", "classes"}.intersection(lost.dims))
    return bool(lost.max() > _MOST_LOST)


def _correlation(first: xr.Variable, second: xr.Variable) -> xr.DataArray:
    """Over the points; NaN if either is constant."""
    spreads = first.std("point") * second.std("point")
    covariance = xr.cov(xr.DataArray(first), xr.DataArray(second), "point", ddof=0)
    return covariance / spreads.where(spreads > 0)


class HeldOut:
    """Predictions at rows that their fit never saw. Class labels are still positions here."""

    def __init__(self, selection: Selection) -> None:
        self.selection = selection
        self.predictions: dict[str, xr.Variable] = {}
        self.outcomes: dict[str, Any] = {}
        self.coords: dict[str, Any] = {}
        self.attrs: dict[str, Any] = {}
        #: By the name of some predictions, where they are not to be masked.
        self.is_tested: dict[str, xr.Variable] = {}
        if about := self._add_set(FOLDS, "cross_validated", "cv_fold"):
            self.attrs["cv"] = about
        if about := self._add_set(SITES, "at_left_out_site", "site_fold"):
            self._label_sites(json.loads(about))
        for number in range(len(selection.manifest.study.tests)):
            self._add_test(prefix_of_test(number))

    def _add_set(self, role: str, name: str, fold_name: str) -> str:
        """Give each row the prediction of the fold that tests it. Return what the set says."""
        set_name, about = self.selection.manifest.metadata.get(role, ("", ""))
        if (fits := self.selection.sets.get(set_name)) is None:
            return ""
        if fits.failures:
            self.attrs[f"failed_{role}"] = [f"fit {n}: {why}" for n, why in fits.failures.items()]
        if not len(fits.refits):
            return ""
        first_candidate = (0,) * fits.manifest.layout.has_grid  # all have the same folds
        tested = np.asarray(fits.sources["tested"][*first_candidate, :])
        positions = into_repeats(map(np.flatnonzero, tested), tested.shape[1])
        dims, is_tested = ("cv_repeat", "point"), positions != UNTESTED
        by_fold = fits.variables["predictions"]
        pooled = xr.apply_ufunc(
            _of_own_fold,
            by_fold.chunk({"refit": -1}),
            xr.Variable(dims, positions),
            input_core_dims=[["refit"], ["cv_repeat"]],
            output_core_dims=[["cv_repeat"]],
            dask="parallelized",
            output_dtypes=[by_fold.dtype],
        )
        order = ("cv_repeat" if dim == "refit" else dim for dim in by_fold.dims)
        self.predictions[name] = pooled.transpose(*order)
        self.coords[fold_name] = xr.Variable(dims, np.where(is_tested, fits.refits[positions], -1))
        if not is_tested.all():
            self.is_tested[name] = xr.Variable(dims, is_tested)
        return str(about)

    def _label_sites(self, labels: list[Any]) -> None:
        """Sites are left out once, so they need no repeats. One whose fit failed gets no label."""
        name, [folds] = "at_left_out_site", self.coords.pop("site_fold").values
        self.predictions[name] = self.predictions[name].squeeze("cv_repeat")
        if name in self.is_tested:
            self.is_tested[name] = self.is_tested[name].squeeze("cv_repeat")
        names = np.array([*labels, None] if name in self.is_tested else labels)
        self.coords["left_out_site"] = xr.Variable("point", names[folds])

    def _add_test(self, prefix: str) -> None:
        """The fits' predictions there are among the run's own variables."""
        own = {n: array for n, array in self.selection.known.items() if n.startswith(prefix)}
        labels, outcome = own.pop(f"{prefix}point"), own.pop(f"{prefix}outcome")
        index = to_index({"point": labels}, self.selection.manifest.attrs[f"{prefix}index"])
        self.outcomes[f"{prefix}outcome"] = tuple(outcome)
        self.coords |= {name: tuple(array) for name, array in own.items()}
        self.coords[f"{prefix}point"] = index.rename(f"{prefix}point")


def _of_own_fold(by_fold: Array, folds: Array) -> Array:
    folds = np.broadcast_to(folds, (*by_fold.shape[:-1], folds.shape[-1]))
    return np.take_along_axis(by_fold, folds, axis=-1)
