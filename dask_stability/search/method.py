"""Choose between ECV and folds from the candidates' settings, before any fit."""

from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import Any

import numpy as np
from sklearn.model_selection import KFold, StratifiedKFold

from dask_stability.errors import InputError, StoreMismatchError
from dask_stability.inputs import grid
from dask_stability.inputs.sample import Sample
from dask_stability.plan import Array
from dask_stability.reducers.representation import REMEDY, objection
from dask_stability.resampling.bags import chances_left_out, is_bagging, shows_its_draws
from dask_stability.store import Backend, Manifest

#: scikit-learn's default: each fit sees four fifths of the rows, at five times the cost of ECV.
_N_FOLDS = 5


def settle(
    cv: str,
    cells: Sequence[Mapping[str, Any]],
    ensembles: Sequence[Any],
    sample: Sample,
    clusters: Array | None,
    *,
    n_members: int,
    backend: Backend | None,
) -> Any:
    """Return "ecv" if it applies; if not, folds for "auto", and an error for "ecv"."""
    titles = [candidate.title for candidate in grid.candidates(cells, ensembles)[0]]
    reason = _objection_to_ecv(ensembles, titles, sample, n_members)
    if clusters is not None:
        reason = "Members draw rows without regard to groups."
    if cv == "auto":
        _check_stored_method(backend, reason)
    if not reason:
        return "ecv"
    if cv == "ecv":
        raise InputError(f"{reason} {REMEDY}")
    for ensemble in ensembles:
        _count_to_share(ensemble, sample.n_rows)
    return _automatic_folds(sample, clusters)


def _objection_to_ecv(
    ensembles: Sequence[Any], titles: Sequence[str], sample: Sample, n_members: int
) -> str | None:
    """Name the first candidate whose out-of-bag rows would not represent the data, and say why."""
    for ensemble, title in zip(ensembles, titles, strict=True):
        if not shows_its_draws(ensemble):
            return f"{title}: {type(ensemble).__name__} does not show which rows its members draw."
        try:
            chances = chances_left_out(ensemble, sample.y)
        except (TypeError, ValueError):  # scikit-learn words this better, at the first fit
            continue
        if reason := objection(chances.min(), chances.max(), n_members):
            return f"{title}: {reason}"
    return None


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


def _count_to_share(ensemble: Any, n_rows: int) -> None:
    """Without replacement, a count that suits the table may take all of a fold's rows, or more."""
    count = ensemble.max_samples
    if is_bagging(ensemble) and not ensemble.bootstrap and isinstance(count, Integral):
        ensemble.set_params(max_samples=int(count) / n_rows)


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
