"""An audit's fits: the user's whole model, on all rows and on each resample."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from joblib import parallel_config
from sklearn.base import BaseEstimator
from sklearn.ensemble import (
    GradientBoostingClassifier,
    GradientBoostingRegressor,
    RandomForestClassifier,
    RandomForestRegressor,
)
from sklearn.impute import SimpleImputer
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.utils import get_tags

from dask_stability.attributes.fitted import read
from dask_stability.attributes.names import (
    Offered,
    described_columns,
    names_after,
    names_of,
    open_steps,
)
from dask_stability.errors import Unsupported
from dask_stability.fitting import checks, copies, inner_cv, libraries
from dask_stability.fitting.base import Fits, Fitter, OldFault, OwnFit
from dask_stability.kernels import Features, UsersFeatures, last_step
from dask_stability.kernels.base import require_defaults
from dask_stability.kernels.preparation import Head
from dask_stability.study.fingerprint import describe, digest
from dask_stability.study.function_model import FunctionModel
from dask_stability.study.hazards import has_cox_model
from dask_stability.study.models import Model, weight_keyword
from dask_stability.study.outcomes import COMPETING_MODELS
from dask_stability.study.parts import Path, assign, follow, fresh, parts, tried_values
from dask_stability.study.plan import ORIGINAL, Array
from dask_stability.study.resampling.bags import FORESTS
from dask_stability.study.resampling.base import Draw, InnerCV, refit_seeds
from dask_stability.study.resampling.splits import GROUP_SPLITTERS
from dask_stability.study.tables import Table, as_pandas, copy_of, is_pandas, take

_RANDOM_FORESTS = RandomForestClassifier, RandomForestRegressor
#: Boosting gets more trees than a forest, as its first few fit residuals that tie.
_TRIAL_SIZES = dict.fromkeys(FORESTS, 3) | {
    GradientBoostingClassifier: 10,
    GradientBoostingRegressor: 10,
}


@dataclass(frozen=True, kw_only=True)
class Refit(OwnFit):
    """Fits a fresh copy of the estimator to a draw's rows."""

    model: Model
    seed: int
    clusters: Array | None
    keeps_copies_together: bool
    has_users_code: bool
    cores: int = 1  # that a forest may use, in a pilot

    @cached_property
    def _tuned_steps(self) -> list[Path]:
        return inner_cv.tuned_steps(self.estimator) if self.keeps_copies_together else []

    @cached_property
    def _has_folds_in_a_grid(self) -> bool:
        tried = (tried_values(part, "cv") for _, part, _ in parts(self.estimator))
        return self.keeps_copies_together and any(map(any, tried))

    @cached_property
    def _is_pairwise(self) -> bool:
        """Whether X is a precomputed kernel or distance, whose columns are training rows too."""
        model = self.estimator
        first = model.steps[0][1] if isinstance(model, Pipeline) else model
        return isinstance(first, BaseEstimator) and get_tags(first).input_tags.pairwise

    @cached_property
    def _quirks(self) -> libraries.Quirks:
        return libraries.Quirks.of(self.estimator)

    def fault_in_format_2(self) -> OldFault | None:
        if self._quirks.has_unseeded_catboost:
            words = "gave CatBoost, whose seed is unset, the same one in every refit"
            return OldFault(words, spoilt_all=True)
        if self._has_folds_in_a_grid:
            words = "let copies of a row cross the folds that a grid sets"
            return OldFault(words, spoilt_all=True)
        if self.outcome.horizon is not None and has_cox_model(self.estimator):
            words = "rounded some risks to 0 or 1, as a predictor is far from zero"
            return OldFault(words, spoilt_all=False)
        return None

    def kernel_model(self) -> Any:
        return self.estimator

    def seeded(self, draws: Sequence[Draw]) -> Sequence[Draw]:
        given = (d._replace(seeds=self._open_seeds(d), inner_cv=self._inner_cv(d)) for d in draws)
        return [draw.for_part(self.estimator) for draw in given]

    def _inner_cv(self, draw: Draw) -> InnerCV | None:
        if not self.keeps_copies_together:
            return None
        has_copies = draw.refit != ORIGINAL or self.clusters is not None
        return InnerCV(self.clusters, has_copies=has_copies)

    def for_trials(self) -> "Refit":
        """An ensemble's trees are all grown alike, so a few are enough to test a kernel."""
        ensemble = last_step(self.estimator)
        size = _TRIAL_SIZES.get(type(ensemble))
        if size is None or ensemble.n_estimators <= size:
            return self
        small = fresh(self.estimator)
        last_step(small).n_estimators = size
        if type(ensemble) in FORESTS:
            last_step(small).oob_score = False
        return replace(self, estimator=small)

    def _open_seeds(self, draw: Draw) -> dict[Path, int]:
        paths = self.model.open_seeds
        return dict(zip(paths, refit_seeds(self.seed, draw.refit, len(paths)), strict=True))

    def for_pilot(self, cores: int) -> "Refit":
        """With a kernel, a forest's one real fit is much of the run: let it use the idle cores."""
        is_forest = type(last_step(self.estimator)) in _RANDOM_FORESTS
        return replace(self, cores=cores) if is_forest else self

    def check(self, first: Draw, fitted: Any) -> None:
        checks.check_not_reversed(self, fitted, self.clusters)
        if not self.model.is_from_factory:
            checks.check_starts_afresh(self.estimator, fitted)
        if self.has_users_code and is_pandas(self.sample.X):
            checks.check_ignores_labels(self.fit_model, self.predict, first)

    def points(self, draw: Draw) -> list[Table]:
        if self._is_pairwise:
            return [_columns(table, draw.rows) for table in self.sample.points]
        return super().points(draw)

    def apart_from(self, parameter: str) -> str:
        rest = describe(fresh(self.estimator).set_params(**{parameter: 1}))
        return digest([rest, self.model.open_seeds])

    def offered_columns(self) -> dict[str, Offered]:
        """What the final model might be given of all rows, by the name of each column."""
        sample, rows = self.sample, np.arange(self.sample.n_rows)
        model = self._unfitted(Draw(ORIGINAL, rows=rows, counts=np.ones_like(rows), key=ORIGINAL))
        steps, table = open_steps(model), take(sample.X, rows)
        y = self.outcome.for_fit(model, sample.y, rows)
        for step in steps:
            table = make_pipeline(step).fit_transform(table, y)  # which not every step has
        names = names_after(steps, names_of(sample.X), next_step=table)
        return dict(zip(names, described_columns(table), strict=False))

    def prepared(self, trials: Sequence[Draw] = (), fitted: Any = None) -> Fitter:
        fitter = PreparedFit(self)
        fitter.check(trials, fitted)
        return fitter

    def fit_model(
        self, draw: Draw, *, keeps_labels: bool | None = None, X: Table | None = None
    ) -> Any:
        """Fit the draw's rows, which ``X`` may give in another form.

        Only the original keeps the table's row labels; repeated ones multiply in a join.
        """
        X = take(self.sample.X, draw.rows) if X is None else X
        competing = [
            self._fitted(draw, copy_of(X), y, keeps_labels=keeps_labels)
            for y in self.outcome.for_competing_fits(self.estimator, draw.rows)
        ]
        y = self.outcome.for_fit(self.estimator, self.sample.y, draw.rows)
        model = self._fitted(draw, X, y, keeps_labels=keeps_labels)
        if competing:
            setattr(model, COMPETING_MODELS, competing)
        return model

    def _fitted(self, draw: Draw, X: Table, y: Table, *, keeps_labels: bool | None) -> Any:
        model, sample, rows = self._unfitted(draw), self.sample, draw.rows
        if self._is_pairwise:
            X = _columns(X, rows)
        if keeps_labels is None:
            keeps_labels = draw.refit == ORIGINAL and (not is_pandas(X) or X.index.is_unique)
        if not keeps_labels:
            X, y = (t.reset_index(drop=True) if is_pandas(t) else t for t in (X, y))
        weights = {} if sample.weights is None else {weight_keyword(model): sample.weights[rows]}
        n_classes = 0 if sample.classes is None else len(sample.classes)
        if self._quirks.needs_every_class and len(np.unique(y)) < n_classes:
            model = libraries.OnClassesPresent(model)
        if self.cores == 1:
            model.fit(X, y, **weights)
        else:
            with parallel_config("threading"):
                last_step(model).set_params(n_jobs=self.cores)
                model.fit(X, y, **weights)
        if self._has_folds_in_a_grid:  # whose winner may be recorded
            inner_cv.give_back_splitters(model)
        return model

    def _unfitted(self, draw: Draw) -> Any:
        """A copy of the estimator, with this draw's seeds and inner folds, and its threads."""
        model = fresh(self.estimator)
        for path, seed in self._open_seeds(draw).items():
            assign(model, path, seed)
        if self.keeps_copies_together and isinstance(last := last_step(model), FunctionModel):
            last.units = draw.rows if self.clusters is None else self.clusters[draw.rows]
        steps = self._tuned_steps
        if (together := self._inner_cv(draw)) and not together.has_copies:
            steps = [path for path in steps if isinstance(follow(model, path).cv, GROUP_SPLITTERS)]
        if steps or self._quirks.unseeded:
            [seed] = refit_seeds(self.seed, draw.refit, 1)
            origins = inner_cv.Origins(draw.rows, self.clusters)
            inner_cv.keep_copies_together(model, steps, origins, seed)
            self._quirks.seed(model, seed)
        if self._quirks.has_unseeded_catboost:
            libraries.seed_catboost(model, *refit_seeds(self.seed, draw.refit, 1))
        libraries.hush_catboost(model)
        if self.sample.has_polars:
            libraries.give_boosters_pandas(model)
        if draw.stands_for != 1:
            copies.stop_as_at_full_size(model, draw.stands_for)
        self._quirks.limit_threads(model, self.threads)
        return model


def _columns(table: Table, positions: Array) -> Table:
    """These may repeat, which a Polars table's cannot."""
    return take(as_pandas(table).T, positions).T


class PreparedFit(Fitter):
    """Refits a pipeline's preprocessing from counts, and its last step by its own ``fit``."""

    def __init__(self, own: Refit) -> None:
        pipeline = own.estimator
        if type(pipeline) is not Pipeline or callable(own.outcome.method):
            raise Unsupported()
        require_defaults(pipeline, "steps", "memory")
        self.own, self.head = own, Head(pipeline, len(pipeline) - 1, own.sample)
        if not self.head.steps:
            raise Unsupported()
        self._imputes_means = any(
            isinstance(part, SimpleImputer) and part.strategy == "mean"
            for _, part, _ in parts(pipeline)
        )
        self.features = UsersFeatures.of(own.sample)
        # The last step keeps its place, and so its seeds and the keyword for its weights.
        *head, last = pipeline.steps
        self.last = replace(own, estimator=Pipeline([*((name, None) for name, _ in head), last]))

    def _admit(self, prepared: Features) -> None:
        """A centred mean may or may not round to zero, and XGBoost reads a sparse 0 as missing."""
        if prepared.is_sparse and self._imputes_means:
            raise Unsupported("SimpleImputer puts means into a sparse table")

    def check(self, draws: Sequence[Draw], fitted: Pipeline) -> None:
        """Compare each draw's table with the pipeline's own; ``fitted`` has the first draw."""
        sample = self.own.sample
        for position, draw in enumerate(draws):
            self._admit(self.head.fit(self.features, draw.counts))
            if position:
                fitted = fresh(self.own.estimator[:-1])
                try:
                    fitted.fit(take(sample.X, draw.rows))
                except Exception:  # the refit's own task will report it
                    raise Unsupported("the pipeline failed on the first resample") from None
            self.head.retrace(self.features, draw, fitted, is_handed_on=True)

    def fit(self, draws: Sequence[Draw]) -> Fits:
        accepted, predictions, attributes, wanted = [], [], [], self.own.sample.recorded
        for draw in draws:
            try:
                prepared = self.head.named(self.features, draw)
                self._admit(prepared)
            except Unsupported:
                continue
            [X], [points] = prepared.as_given(draw.rows), prepared.as_given(prepared.points)
            model = self.last.fit_model(draw, X=X)
            accepted.append(draw)
            if wanted:
                attributes.append(read(model, wanted, names=prepared.names, points=points))
            predictions.append(self.own.outcome.predict(model, points))
        return Fits(accepted, np.array(predictions), attributes=attributes)
