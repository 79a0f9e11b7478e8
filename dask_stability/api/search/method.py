"""Choose between ECV and folds from the candidates' settings, before any fit."""

from collections.abc import Callable, Mapping
from numbers import Integral
from typing import Any

import numpy as np
from sklearn.model_selection import KFold, StratifiedKFold

from dask_stability.api.search.data import Data
from dask_stability.errors import InputError, StoreMismatchError
from dask_stability.reducers.ensembles.gcv import NO_WEIGHTS
from dask_stability.reducers.ensembles.members import GROUPS_REFUSED
from dask_stability.reducers.ensembles.risk import REMEDY, objection
from dask_stability.store import Backend, Manifest
from dask_stability.study.plan import Array
from dask_stability.study.resampling.bags import chances_left_out, is_bagging, shows_its_draws
from dask_stability.study.sample import Sample

#: scikit-learn's default: each fit sees four fifths of the rows, at five times the cost of ECV.
_N_FOLDS = 5
#: A scorer needs a full ensemble of members that omit each row. Below this chance of being
#: omitted, that takes more members than five folds do.
_LEAST_CHANCE_FOR_A_SCORER = 0.18
_RANKING_SCORES = "roc_auc", "average_precision"  # how the names of scikit-learn's begin


def refuse_unsuited(cv: Any, data: Data, *, has_scorer: bool) -> None:
    """Refuse a named estimate that cannot apply, whatever the candidates are."""
    if not isinstance(cv, str) or cv == "auto":
        return
    if data.clusters is not None:
        raise InputError(GROUPS_REFUSED.format(cv.upper()))
    if cv != "ecv" and data.weights is not None:
        raise InputError(NO_WEIGHTS)
    if cv != "ecv" and has_scorer:
        raise InputError(
            f"{cv.upper()} estimates squared error alone. Leave scoring out, or use cv='auto'."
        )


def objection_to_scorer(scoring: Any) -> str | None:
    """Why a score should not be read from out-of-bag rows, unless the user asks for that.

    Members that omit an event see fewer events, and so rank it below the rows that others omit.
    On noise, a forest of large leaves then had an AUC of 0.27. Only a name says what a scorer does.
    """
    if scoring is None or (isinstance(scoring, str) and not scoring.startswith(_RANKING_SCORES)):
        return None
    return "The score may rank rows against each other, which needs one ensemble for them all."


def objection_to_ecv(
    ensembles: Mapping[int, Any], data: Data, n_members: int | None, title: Callable[[int], str]
) -> str | None:
    """Why out-of-bag rows would not represent the data, for the first candidate where so.

    ``n_members`` is None for a scorer, which gets as many members as each row needs.
    """
    if data.clusters is not None:
        return "Members draw rows without regard to groups."
    for position, ensemble in ensembles.items():
        if reason := _objection_to_draws(ensemble, data, n_members):
            return f"{title(position)}: {reason}"
    return None


def _objection_to_draws(ensemble: Any, data: Data, n_members: int | None) -> str | None:
    if not shows_its_draws(ensemble):
        return f"{type(ensemble).__name__} does not show which rows its members draw."
    if data.weights is not None and is_bagging(ensemble) and not ensemble.bootstrap:
        return "with sample_weight and bootstrap=False, a row's chance of being drawn is unknown."
    if (chances := chances_out_of_bag(ensemble, data)) is None:
        return None
    if n_members is not None:
        return objection(chances.min(), chances.max(), n_members)
    if chances.min() < _LEAST_CHANCE_FOR_A_SCORER:
        return f"some rows are out of bag for only {chances.min():.1%} of the members, too few."
    return None


def chances_out_of_bag(ensemble: Any, data: Data) -> Array | None:
    """Those of the rows that have any weight; None if the settings make no sense."""
    try:
        chances = chances_left_out(ensemble, data.sample.y, data.weights)
    except (TypeError, ValueError):  # scikit-learn words this better, at the first fit
        return None
    return chances if data.weights is None else chances[data.weights > 0]


def settle(
    cv: str, reason: str | None, ensembles: Mapping[int, Any], data: Data, backend: Backend | None
) -> Any:
    """Return "ecv" if there is no ``reason`` against it; else folds for "auto", or an error."""
    if cv == "auto":
        _check_stored_method(backend, reason)
    if not reason:
        return "ecv"
    if cv == "ecv":
        raise InputError(f"{reason} {REMEDY}")
    for ensemble in ensembles.values():
        _count_to_share(ensemble, data)
    return _automatic_folds(data.sample, data.clusters)


def _automatic_folds(sample: Sample, clusters: Array | None) -> Any:
    """Five folds, or as many as the rows, the largest class or the groups allow."""
    n_units = sample.n_rows if clusters is None else len(np.unique(clusters))
    if n_units < 2:
        raise InputError("Folds need at least two rows, or two groups if groups are given.")
    n_folds = min(_N_FOLDS, n_units)
    largest_class = (
        0 if sample.classes is None else np.unique(sample.y, return_counts=True)[1].max()
    )
    if largest_class > 1:
        n_folds = min(n_folds, int(largest_class))
    if clusters is not None:
        return n_folds  # groups are dealt to balance the folds, not cut into runs
    # Tables are often sorted, and a run of rows would then measure extrapolation.
    return (StratifiedKFold if largest_class > 1 else KFold)(n_folds, shuffle=True)


def _count_to_share(ensemble: Any, data: Data) -> None:
    """Without replacement, a count that suits the table may take all of a fold's rows, or more."""
    count = ensemble.max_samples
    if is_bagging(ensemble) and not ensemble.bootstrap and isinstance(count, Integral):
        total = data.sample.n_rows if data.weights is None else data.weights.sum()
        if int(count) <= total:  # a share is one of the weights' sum, and cannot pass it
            ensemble.set_params(max_samples=int(count) / float(total))


def _check_stored_method(backend: Backend | None, reason: str | None) -> None:
    """Explain why "auto" cannot resume a store; ``reason`` is its objection to ECV, if any."""
    manifest = Manifest.read(backend) if backend else None
    if not backend or not manifest or manifest.kind != "search":
        return
    if reason and not manifest.layout.axes:
        raise StoreMismatchError(
            f"{backend.name} holds members fitted on all rows, but cv='auto' needs folds. "
            f"{reason} Pass a new store."
        )
    if not reason and manifest.layout.axes:
        raise StoreMismatchError(
            f"{backend.name} holds members fitted on folds, but for these settings cv='auto' is "
            "ECV. Pass a new store, or name the folds as cv: the automatic ones are "
            f"KFold({manifest.layout.axes['split']}, shuffle=True), or StratifiedKFold for classes."
        )
