"""What a search is asked: its arguments, checked, and whether ``cv`` means ECV or folds."""

import warnings
from collections.abc import Callable, Mapping
from numbers import Integral
from typing import Any

import numpy as np
from sklearn.base import is_classifier
from sklearn.model_selection import (
    GroupKFold,
    KFold,
    StratifiedGroupKFold,
    StratifiedKFold,
    check_cv,
)
from sklearn.utils.multiclass import check_classification_targets

from dask_stability.api.data import ArgumentNames, Data
from dask_stability.api.request import store_and_seed
from dask_stability.api.search import candidates
from dask_stability.errors import InputError, StoreMismatchError, check_count, check_option
from dask_stability.reducers.ensembles.choice import ESTIMATES
from dask_stability.reducers.ensembles.gcv import NO_WEIGHTS
from dask_stability.reducers.ensembles.members import GROUPS_REFUSED
from dask_stability.reducers.ensembles.risk import REMEDY, objection
from dask_stability.store.manifest import Manifest
from dask_stability.study import tables
from dask_stability.study.disclosure import Redactor, spell
from dask_stability.study.outcomes import Numbers, Probabilities
from dask_stability.study.parts import close_seeds, fresh
from dask_stability.study.plan import Array, KnownArray
from dask_stability.study.resampling.bags import chances_left_out, is_bagging, shows_its_draws
from dask_stability.study.resampling.base import resolve_seed
from dask_stability.study.sample import Sample


def checked_data(
    X: Any, y: Any, *, groups: Any, sample_weight: Any, X_test: Any = None, y_test: Any = None
) -> Data:
    """A search's tables. Any test rows are the evaluation rows."""
    if (X_test is None) != (y_test is None):
        raise InputError("Pass both X_test and y_test, or neither.")
    return Data.check(
        X,
        y,
        X_eval=X_test,
        y_eval=y_test,
        groups=groups,
        weights=sample_weight,
        names=ArgumentNames(X="X", y="y", X_eval="X_test", y_eval="y_test"),
        keeps_eval_apart=True,
    )


class SearchRequest:
    """What a call asks for, with its store opened, its seed chosen and its grid expanded.

    ``choice`` says how the winner is chosen, which a report on the store must follow.
    """

    def __init__(
        self,
        estimator: Any,
        data: Data,
        *,
        param_grid: Any,
        cv: Any,
        engine: str,
        store: Any,
        scoring: Any = None,
        n_iter: int | None = None,
        random_state: Any = None,
        choice: dict[str, Any] | None = None,
    ) -> None:
        self.estimator, self.data, self.cv, self.engine = estimator, data, cv, engine
        self.scoring, self.has_scorer, self.choice = scoring, scoring is not None, choice or {}
        ensemble = candidates.ensemble_in(estimator)
        self.n_members = ensemble.n_estimators

        y = tables.plain_values("y", data.y)
        if has_classes := is_classifier(ensemble):
            check_classification_targets(y)
        if has_classes and y.ndim > 1:
            raise InputError(f"A classifier's y must be one column of labels; got shape {y.shape}.")
        kind, method = (Probabilities, "predict_proba") if has_classes else (Numbers, "predict")
        self.outcome = outcome = kind(y, method, name="y")
        self.known = outcome.known(y, name="y", field="outcome", dim="point")
        points = [data.for_model.X]
        if data.points_are_named:
            points.append(data.for_model.X_eval)
            self.known |= outcome.known(
                data.y_eval, name="y_test", field="test_outcome", dim="test_point"
            )
        if data.weights is not None:
            self.known["sample_weight"] = KnownArray(("point",), data.weights)
        #: The rows before any step of a pipeline. It has no weights: an ensemble applies its own.
        self.sample = Sample(points[0], y, tuple(points), outcome.target, outcome.classes)

        own = ensemble.random_state
        given = None if random_state is None else resolve_seed(random_state, None)
        self.backend, self.seed, self.resumes = store_and_seed(store, given if own is None else own)
        self.has_grid = param_grid is not None
        if n_iter is None:
            self.cells = candidates.grid_cells(param_grid)
        else:
            grid_seed = self.seed if given is None else given
            self.cells = candidates.sampled_cells(param_grid, n_iter, grid_seed)

        check_option("engine", engine, ("auto", "sklearn"))
        check_count("n_estimators, the number of members,", self.n_members, 1)
        if not isinstance(cv, str) or cv == "auto":
            return
        # A named estimate is refused here if it cannot apply, whatever the candidates are.
        check_option("cv, unless it is a number of folds or a splitter,", cv, ("auto", *ESTIMATES))
        if data.clusters is not None:
            raise InputError(GROUPS_REFUSED.format(cv.upper()))
        if cv != "ecv" and data.weights is not None:
            raise InputError(NO_WEIGHTS)
        if cv != "ecv" and self.has_scorer:
            raise InputError(
                f"{cv.upper()} estimates squared error alone. Leave scoring out, or use cv='auto'."
            )

    def configured(self, position: int) -> Any:
        """A new, seeded estimator for the cell at this position in the grid."""
        cell = self.cells[position]
        return candidates.configured(self.estimator, cell, self.sample.X, self.seed)


#: scikit-learn's default: each fit sees four fifths of the rows, at five times the cost of ECV.
_N_FOLDS = 5
#: A scorer needs a full ensemble of members that omit each row. Below this chance of being
#: omitted, that takes more members than five folds do.
_LEAST_CHANCE_FOR_A_SCORER = 0.18
_RANKING_SCORES = "roc_auc", "average_precision"  # how the names of scikit-learn's begin
_MAY_RANK = "The score may rank rows against each other, which needs one ensemble for them all."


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
    # Members that omit an event see fewer events, and so rank it below the rows that others omit.
    # On noise, a forest of large leaves then had an AUC of 0.27. Only a name shows that a scorer
    # does not rank.
    scoring, weights = request.scoring, request.data.weights
    may_rank = not isinstance(scoring, str) or scoring.startswith(_RANKING_SCORES)
    if not reason and request.cv == "auto" and request.has_scorer and may_rank:
        reason = _MAY_RANK
    if not reason and request.data.clusters is not None:
        reason = "Members draw rows without regard to groups."
    for position, ensemble in ensembles.items():
        if not reason and (found := _objection_to_draws(ensemble, request)):
            reason = f"{title(position)}: {found}"
    backend = request.backend
    stored = Manifest.read(backend) if backend and request.cv == "auto" else None
    if backend and stored and stored.kind == "search":  # explain why it cannot be resumed, if so
        if reason and not stored.layout.axes:
            raise StoreMismatchError(
                f"{backend.name} holds members fitted on all rows, but cv='auto' needs folds. "
                f"{reason} Pass a new store."
            )
        if not reason and stored.layout.axes:
            raise StoreMismatchError(
                f"{backend.name} holds members fitted on folds, but for these settings cv='auto' "
                "is ECV. Pass a new store, or name the folds as cv: the automatic ones are "
                f"KFold({stored.layout.axes['split']}, shuffle=True), or StratifiedKFold for "
                "classes."
            )
    if not reason:
        return "ecv"
    if request.cv == "ecv":
        raise InputError(f"{reason} {REMEDY}")
    # Without replacement, a count that suits the table may be all of a fold's rows, or more. So it
    # becomes a share, which with weights is taken of their sum, and which cannot exceed 1.
    total = request.sample.n_rows if weights is None else weights.sum()
    for ensemble in filter(is_bagging, ensembles.values()):
        count = ensemble.max_samples
        if not ensemble.bootstrap and isinstance(count, Integral) and int(count) <= total:
            ensemble.set_params(max_samples=int(count) / float(total))
    return _automatic_folds(request.sample, request.data.clusters)


def _objection_to_draws(ensemble: Any, request: SearchRequest) -> str | None:
    """Why this ensemble's out-of-bag rows would not represent the data, if they would not."""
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


def make_splits(cv: Any, request: SearchRequest) -> tuple[list[Array], Array]:
    """Return each split's training rows, and a mask of the rows that it holds out."""
    sample, clusters = request.sample, request.data.clusters
    has_classes = sample.classes is not None
    try:
        if isinstance(cv, Integral) and clusters is not None:
            cv = (StratifiedGroupKFold if has_classes else GroupKFold)(cv)
        splitter = fresh(check_cv(cv, sample.target, classifier=has_classes))
        close_seeds(splitter, request.seed)  # a resumed run must meet the same splits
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
