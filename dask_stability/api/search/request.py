"""The arguments of a search, checked."""

from typing import Any

from sklearn.base import is_classifier
from sklearn.utils.multiclass import check_classification_targets

from dask_stability.api.data import ArgumentNames, AuditData
from dask_stability.api.search import candidates
from dask_stability.engine import open_store
from dask_stability.errors import InputError, check_count, check_option
from dask_stability.reducers.ensembles.choice import ESTIMATES
from dask_stability.reducers.ensembles.gcv import NO_WEIGHTS
from dask_stability.reducers.ensembles.members import GROUPS_REFUSED
from dask_stability.study import tables
from dask_stability.study.outcomes import Numbers, Outcome, Probabilities
from dask_stability.study.plan import Array, KnownArray
from dask_stability.study.resampling.seeds import resolve_seed
from dask_stability.study.sample import Sample


def checked_data(
    X: Any, y: Any, *, groups: Any, sample_weight: Any, X_test: Any = None, y_test: Any = None
) -> AuditData:
    """A search's tables. Any test rows are the evaluation rows."""
    if (X_test is None) != (y_test is None):
        raise InputError("Pass both X_test and y_test, or neither.")
    return AuditData.check(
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
        data: AuditData,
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
        self.outcome = outcome = _outcome(y, has_classes=is_classifier(ensemble))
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

        self.backend, stored_seed = open_store(store)
        self.resumes = stored_seed is not None
        own = ensemble.random_state
        given = None if random_state is None else resolve_seed(random_state, None)
        self.seed = resolve_seed(given if own is None else own, stored_seed)
        self.has_grid = param_grid is not None
        if n_iter is None:
            self.cells = candidates.grid_cells(param_grid)
        else:
            grid_seed = self.seed if given is None else given
            self.cells = candidates.sampled_cells(param_grid, n_iter, grid_seed)

        check_option("engine", engine, ("auto", "sklearn"))
        check_count("n_estimators, the number of members,", self.n_members, 1)
        if isinstance(cv, str) and cv != "auto":
            self._check_estimate(cv)

    def _check_estimate(self, cv: str) -> None:
        """Refuse a named estimate that cannot apply, whatever the candidates are."""
        check_option("cv, unless it is a number of folds or a splitter,", cv, ("auto", *ESTIMATES))
        if self.data.clusters is not None:
            raise InputError(GROUPS_REFUSED.format(cv.upper()))
        if cv != "ecv" and self.data.weights is not None:
            raise InputError(NO_WEIGHTS)
        if cv != "ecv" and self.has_scorer:
            raise InputError(
                f"{cv.upper()} estimates squared error alone. Leave scoring out, or use cv='auto'."
            )

    def configured(self, position: int) -> Any:
        """A new, seeded estimator for the cell at this position in the grid."""
        cell = self.cells[position]
        return candidates.configured(self.estimator, cell, self.sample.X, self.seed)


def _outcome(y: Array, *, has_classes: bool) -> Outcome:
    if not has_classes:
        return Numbers(y, "predict", name="y")
    check_classification_targets(y)
    if y.ndim > 1:
        raise InputError(f"A classifier's y must be one column of labels; got shape {y.shape}.")
    return Probabilities(y, "predict_proba", name="y")
