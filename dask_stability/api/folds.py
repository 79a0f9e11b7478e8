"""From the arguments ``cv`` and ``sites`` to the further sets of fits that validate a model."""

import json
from collections.abc import Iterable, Iterator
from copy import deepcopy
from dataclasses import dataclass
from itertools import islice
from numbers import Integral
from typing import Any

import numpy as np
from sklearn.model_selection import TimeSeriesSplit

from dask_stability.api.data import Data
from dask_stability.api.results.held_out import FOLDS
from dask_stability.errors import InputError, check_count, warn
from dask_stability.fitting.job import FitSet
from dask_stability.fitting.recorders import Predictions, Tested
from dask_stability.reducers.subgroups import LEAST_SCORED_ROWS, shortfall
from dask_stability.reducers.validation.sites import LEAST_SITES, NEW_SITE, POOLED
from dask_stability.study.disclosure import shortened
from dask_stability.study.outcomes import Outcome
from dask_stability.study.periods import in_time_order
from dask_stability.study.plan import Array
from dask_stability.study.resampling.base import SEED_LIMIT
from dask_stability.study.resampling.folds import Folds, into_repeats
from dask_stability.study.resampling.splits import Split, split_together
from dask_stability.study.resampling.units import Units
from dask_stability.study.study import SITES

#: Each fit lacks only a tenth of the rows, and a fourth repeat would hardly steady the scores.
_N_FOLDS, _N_REPEATS = 10, 3
#: Past this `Folds.imbalance`, as of ten unlike clusters, out-of-bag scores were nearer the truth.
_MOST_IMBALANCE = 0.01
_MOST_FOLDS = 1000  # each keeps a prediction for every row
_KEY_LENGTH = 8  # of a set's name: enough to tell apart the few that one store may hold
_FORMS = "cv must be 'auto', None, a number of folds, a splitter or a list of (train, test) pairs"


def is_auto(cv: Any) -> bool:
    return isinstance(cv, str) and cv == "auto"


def _fit_set(role: str, folds: Folds, *, about: str, titles: Iterable[str]) -> FitSet:
    """It is named after its rows, so other folds join a store and are never mixed with these."""
    return FitSet(
        name=f"{role}_{folds.key[:_KEY_LENGTH]}",
        resampler=folds,
        recorders=[Predictions({"predictions": "point"}), Tested(folds)],
        size=folds.count,
        description={"rows": folds.key},
        about=about,
        titles=list(titles),
        is_wanted=False,
    )


@dataclass(frozen=True, kw_only=True)
class Splitting:
    """The training rows, as they may be split."""

    data: Data
    outcome: Outcome
    units: Units
    seed: int

    def folds(self, cv: Any) -> FitSet | None:
        """None if none are asked for, or if the rows do not suit automatic ones."""
        if cv is None or (is_auto(cv) and self.outcome.target is None):
            return None
        if is_auto(cv) or isinstance(cv, Integral):
            folds, about = self._dealt(cv)
            if is_auto(cv) and self._are_unlike(folds):
                return None
        else:
            folds = self._of_splits(self._some_splits(cv))
            source = type(cv).__name__ if hasattr(cv, "split") else "the analyst"
            about = f"{folds.count:,} split{'s' * (folds.count > 1)} by {source}"
        about += ", with clusters kept whole" * self.units.are_clusters
        titles = [f"fold {fold} of cv" for fold in range(folds.count)]
        if (fold := self._first_with_one_class(folds)) is not None:
            if is_auto(cv):
                return None
            raise InputError(
                f"Fold {fold} of cv has {self.outcome.one_class_draw} in its training rows, so no "
                "model can be fitted to them. Choose other folds."
            )
        return _fit_set(FOLDS, folds, about=about, titles=titles)

    def _dealt(self, cv: Any) -> tuple[Folds, str]:
        units = self.units
        n_folds, n_repeats = min(_N_FOLDS, units.count), _N_REPEATS
        if not is_auto(cv):
            n_folds = check_count("cv", cv, 2, min(units.count, _MOST_FOLDS))
        if n_folds == units.count or n_folds * n_repeats > _MOST_FOLDS:
            n_repeats = 1  # each unit is left out alone, or nearly so: a repeat would add nothing
        folds = Folds.dealt(
            units, self.outcome.balanced_by, n_folds=n_folds, n_repeats=n_repeats, seed=self.seed
        )
        return folds, f"{n_folds} folds" + f", repeated {n_repeats} times" * (n_repeats > 1)

    def _are_unlike(self, folds: Folds) -> bool:
        """Whether the clusters are too few, and too different, to make folds that are alike."""
        if not self.units.are_clusters or (values := self.outcome.balanced_by) is None:
            return False
        return folds.imbalance(values) > _MOST_IMBALANCE

    def _some_splits(self, cv: Any) -> list[Split]:
        """As many as may be fitted, and one more."""
        splits = self._splits(cv)
        try:
            return list(islice(splits, _MOST_FOLDS + 1))
        except ValueError as error:  # as a splitter says that it has too few rows, or lacks groups
            units = f"{self.units.count:,} {'groups' if self.units.are_clusters else 'rows'}"
            raise InputError(f"cv may not suit these {units}: {error}") from error

    def _splits(self, cv: Any) -> Iterator[Split]:
        """scikit-learn's splitters split whole clusters. Others get the user's own tables."""
        data, outcome = self.data, self.outcome
        if isinstance(cv, str | bytes | type) or not (hasattr(cv, "split") or np.iterable(cv)):
            raise InputError(f"{_FORMS}; got {shortened(repr(cv))}.")
        if not hasattr(cv, "split"):
            return iter(cv)
        cv = deepcopy(cv)  # a generator of the user's must not move on
        if getattr(cv, "random_state", 0) is None:
            cv.random_state = self.seed % SEED_LIMIT
        if not type(cv).__module__.startswith("sklearn."):
            return iter(cv.split(data.for_model.X, data.for_model.y, data.groups))
        rows, clusters = np.arange(len(data.y)), data.clusters
        if clusters is not None and isinstance(cv, TimeSeriesSplit):
            clusters = in_time_order(data.groups)
        if clusters is None:
            return iter(cv.split(rows, outcome.target))
        return split_together(cv, rows, clusters, outcome.target, has_clusters=True)

    def _of_splits(self, splits: list[Split]) -> Folds:
        if not 0 < len(splits) <= _MOST_FOLDS:
            found = "more" if splits else "none"
            raise InputError(f"cv may give from 1 to {_MOST_FOLDS:,} splits, and gave {found}.")
        training, tested = zip(*map(self._checked, range(len(splits)), splits), strict=True)
        return Folds(into_repeats(tested, self.units.n_rows), training)

    def _checked(self, fold: int, split: Split) -> Split:
        if not (isinstance(split, tuple | list | np.ndarray) and len(split) == 2):
            raise InputError(f"{_FORMS}; got {shortened(repr(split))} as fold {fold}.")
        train, test = sides = [np.asarray(side) for side in split]
        for rows in sides:
            are_positions = rows.ndim == 1 and rows.size and rows.dtype.kind in "iu"
            if not (are_positions and 0 <= rows.min() <= rows.max() < self.units.n_rows):
                raise InputError(
                    f"Fold {fold} of cv must give the positions, from 0 to "
                    f"{self.units.n_rows - 1}, of some rows to train on and some to test."
                )
        for what, of_rows in ("row", np.arange(self.units.n_rows)), ("group", self.units.of_rows):
            if n_shared := len(np.intersect1d(of_rows[train], of_rows[test])):
                raise InputError(
                    f"Fold {fold} of cv tests {n_shared:,} {what}(s) that it also trains on, which "
                    f"would flatter the model. Keep each {what} on one side."
                )
        return train.astype(np.int64), test

    def _first_with_one_class(self, folds: Folds) -> int | None:
        if self.units.codes is None:
            return None
        lacking = (f for f in range(folds.count) if self.units.has_one_class(folds.rows(f)))
        return next(lacking, None)

    def sites(self, cv: Any) -> FitSet | None:
        """Each site is left out once. One that is too small to score gets a warning."""
        if (sites := self.data.sites) is None:
            return None
        are_periods = isinstance(cv, TimeSeriesSplit)  # sites may share those, and leak nothing
        if not (are_periods or sites.hold(self.units.of_rows)):
            raise InputError(
                "Some group has rows at two sites, so a model that leaves one of them out would "
                "still have seen that group. Pass groups that lie within the sites."
            )
        if self.outcome.target is None:
            raise InputError("sites needs outcomes that can be scored: numbers, classes or times.")
        if taken := {POOLED, NEW_SITE}.intersection(sites.labels):
            raise InputError(f"The results have another use for {min(taken)!r}. Rename that site.")
        check_count("The number of sites", len(sites.labels), 1, _MOST_FOLDS)
        small = [
            label
            for code, label in enumerate(sites.labels)
            if self._is_too_small(label, sites.codes == code)
        ]
        too_small = f" Too small to score: {shortened(str(small))}." * bool(small)
        if (n_scored := len(sites.labels) - len(small)) < LEAST_SITES:
            raise InputError(
                f"Pooling needs at least {LEAST_SITES} sites that can be scored, and sites has "
                f"{n_scored}.{too_small} With fewer, fit to some and pass the others as test=."
            )
        if small:
            warn(
                f"Some sites are left out of the scores by site, though not of the fits.{too_small}"
            )
        titles = (f"without the site {label!r}" for label in sites.labels)
        folds = Folds(sites.codes[None].astype(np.int16))
        return _fit_set(SITES, folds, about=json.dumps(sites.labels), titles=titles)

    def _is_too_small(self, label: Any, is_member: Array) -> bool:
        if self.data.weights is not None:
            is_member = is_member & (self.data.weights > 0)
        codes, n_rows = self.units.codes, int(is_member.sum())
        if n_rows >= LEAST_SCORED_ROWS and self.units.has_one_class(is_member):
            raise InputError(
                f"The site {label!r} has {self.outcome.one_class_draw} in its {n_rows:,} rows, so "
                "it cannot be scored. Merge it with another site, or drop its rows."
            )
        if codes is None or codes.max() > 1 or self.outcome.has_labels:
            return bool(shortfall(n_rows, None))
        n_events = int(codes[is_member].sum())
        return bool(shortfall(n_rows, n_events))
