"""Choose the rows on which a search judges its candidates: out-of-bag rows, or folds."""

import warnings
from collections.abc import Callable, Mapping
from numbers import Integral
from typing import Any

import numpy as np
from sklearn.model_selection import (
    GroupKFold,
    KFold,
    StratifiedGroupKFold,
    StratifiedKFold,
    check_cv,
)

from dask_stability.api.search.request import SearchRequest
from dask_stability.errors import InputError, StoreMismatchError
from dask_stability.reducers.ensembles.risk import REMEDY, objection
from dask_stability.store import Backend, Manifest
from dask_stability.study.disclosure import Redactor, spell
from dask_stability.study.parts import close_seeds, fresh
from dask_stability.study.plan import Array
from dask_stability.study.resampling.bags import chances_left_out, is_bagging, shows_its_draws
from dask_stability.study.sample import Sample

#: scikit-learn's default: each fit sees four fifths of the rows, at five times the cost of ECV.
_N_FOLDS = 5
#: A scorer needs a full ensemble of members that omit each row. Below this chance of being
#: omitted, that takes more members than five folds do.
_LEAST_CHANCE_FOR_A_SCORER = 0.18
_RANKING_SCORES = "roc_auc", "average_precision"  # how the names of scikit-learn's begin


def ecv_or_folds(
    request: SearchRequest,
    ensembles: Mapping[int, Any],
    *,
    title: Callable[[int], str],
    reason: str | None,
) -> Any:
    """Return "ecv" if nothing speaks against it; or else folds, if ``cv`` is "auto".

    Only settings decide, so no member is fitted. ``ensembles`` are by position in the grid, and
    ``reason`` is an objection to ECV that the caller has found already.
    """
    if request.cv == "auto":
        reason = reason or _objection_to_scorer(request.scoring)
    reason = reason or _objection_to_ecv(request, ensembles, title)
    if request.cv == "auto":
        _check_stored_method(request.backend, reason)
    if not reason:
        return "ecv"
    if request.cv == "ecv":
        raise InputError(f"{reason} {REMEDY}")
    for ensemble in ensembles.values():
        _max_samples_as_share(ensemble, request)
    return _automatic_folds(request.sample, request.data.clusters)


def _objection_to_scorer(scoring: Any) -> str | None:
    """Why a score should not be read from out-of-bag rows, unless the user asks for that.

    Members that omit an event see fewer events, and so rank it below the rows that others omit.
    On noise, a forest of large leaves then had an AUC of 0.27. Only a name says what a scorer does.
    """
    if scoring is None or (isinstance(scoring, str) and not scoring.startswith(_RANKING_SCORES)):
        return None
    return "The score may rank rows against each other, which needs one ensemble for them all."


def _objection_to_ecv(
    request: SearchRequest, ensembles: Mapping[int, Any], title: Callable[[int], str]
) -> str | None:
    """Why out-of-bag rows would not represent the data, for the first candidate where so."""
    if request.data.clusters is not None:
        return "Members draw rows without regard to groups."
    for position, ensemble in ensembles.items():
        if reason := _objection_to_draws(ensemble, request):
            return f"{title(position)}: {reason}"
    return None


def _objection_to_draws(ensemble: Any, request: SearchRequest) -> str | None:
    if not shows_its_draws(ensemble):
        return f"{type(ensemble).__name__} does not show which rows its members draw."
    if request.data.weights is not None and is_bagging(ensemble) and not ensemble.bootstrap:
        return "with sample_weight and bootstrap=False, a row's chance of being drawn is unknown."
    if (chances := chances_out_of_bag(ensemble, request)) is None:
        return None
    if not request.has_scorer:  # which gets as many members as each row needs
        return objection(chances.min(), chances.max(), request.n_members)
    if chances.min() < _LEAST_CHANCE_FOR_A_SCORER:
        return f"some rows are out of bag for only {chances.min():.1%} of the members, too few."
    return None


def chances_out_of_bag(ensemble: Any, request: SearchRequest) -> Array | None:
    """For each row that has weight, the chance that a member omits it; None for bad settings."""
    weights = request.data.weights
    try:
        chances = chances_left_out(ensemble, request.sample.y, weights)
    except (TypeError, ValueError):  # scikit-learn words this better, at the first fit
        return None
    return chances if weights is None else chances[weights > 0]


def _automatic_folds(sample: Sample, clusters: Array | None) -> Any:
    """Five folds, or as many as the rows, the largest class or the groups allow."""
    n_units = sample.n_rows if clusters is None else len(np.unique(clusters))
    if n_units < 2:
        raise InputError("Folds need at least two rows, or two groups if groups are given.")
    n_folds = min(_N_FOLDS, n_units)
    largest_class = 0
    if sample.classes is not None:
        largest_class = np.unique(sample.y, return_counts=True)[1].max()
    if largest_class > 1:
        n_folds = min(n_folds, int(largest_class))
    if clusters is not None:
        return n_folds  # groups are dealt to balance the folds, not cut into runs
    # Tables are often sorted, and a run of rows would then measure extrapolation.
    return (StratifiedKFold if largest_class > 1 else KFold)(n_folds, shuffle=True)


def _max_samples_as_share(ensemble: Any, request: SearchRequest) -> None:
    """Turn a count of rows into a share, in place.

    Without replacement, a count that suits the table may be all of a fold's rows, or more.
    """
    count, weights = ensemble.max_samples, request.data.weights
    if is_bagging(ensemble) and not ensemble.bootstrap and isinstance(count, Integral):
        total = request.sample.n_rows if weights is None else weights.sum()
        if int(count) <= total:  # with weights, a share is taken of their sum; it cannot exceed 1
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


def make_splits(
    cv: Any, sample: Sample, clusters: Array | None, seed: int
) -> tuple[list[Array], Array]:
    """Return each split's training rows, and a mask of the rows that it holds out."""
    has_classes = sample.classes is not None
    try:
        if isinstance(cv, Integral) and clusters is not None:
            cv = (StratifiedGroupKFold if has_classes else GroupKFold)(cv)
        splitter = fresh(check_cv(cv, sample.target, classifier=has_classes))
        close_seeds(splitter, seed)  # a resumed run must meet the same splits
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The groups parameter is ignored")  # checked below
            pairs = list(splitter.split(sample.X, sample.target, clusters))
    except (TypeError, ValueError) as error:
        cause = Redactor(cv)(str(error))
        raise InputError(f"cv={spell(cv)} cannot split these data. {cause}") from None
    if not pairs:
        raise InputError("cv yields no split.")
    everyone, held_out = np.arange(sample.n_rows), np.zeros((len(pairs), sample.n_rows), bool)
    units = everyone if clusters is None else clusters
    for number, (train, validation) in enumerate(pairs):
        held_out[number, validation] = True
        if not held_out[number].any() or not len(everyone[train]):
            raise InputError(f"Split {number} of cv has an empty side.")
        if np.isin(units[train], units[validation]).any():
            what = "rows" if clusters is None else "groups; use a whole number or a group splitter"
            raise InputError(f"The two sides of split {number} of cv share {what}.")
    return [everyone[train] for train, _ in pairs], held_out
