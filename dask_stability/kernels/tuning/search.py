"""``GridSearchCV`` and ``RandomizedSearchCV``, over anything that has a kernel."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from sklearn.base import ClassifierMixin, RegressorMixin
from sklearn.model_selection import (
    GridSearchCV,
    ParameterGrid,
    ParameterSampler,
    RandomizedSearchCV,
)

from dask_stability.attributes import Attributes
from dask_stability.errors import Unsupported
from dask_stability.kernels.base import (
    Fitted,
    Kernel,
    last_step,
    require_defaults,
    require_no_routing,
    unknown_value,
)
from dask_stability.kernels.features import Features
from dask_stability.kernels.tuning.candidates import (
    Candidate,
    Entrant,
    Lineup,
    with_params,
    with_seeds_marked,
)
from dask_stability.kernels.tuning.folds import Fold, folds, require_known_splitter
from dask_stability.kernels.tuning.scoring import Scorer, are_same_scores
from dask_stability.study.models import weight_keyword
from dask_stability.study.plan import Array
from dask_stability.study.resampling.base import Draw
from dask_stability.study.sample import Memo, Sample
from dask_stability.study.tables import is_pandas, take

_KNOWN = (
    *("estimator", "param_grid", "param_distributions", "n_iter", "random_state", "scoring", "cv"),
    *("n_jobs", "pre_dispatch", "verbose", "error_score", "return_train_score"),
)


class SearchKernel(Kernel):
    """Fits each candidate to each inner fold with its own kernel, and the best to the draw."""

    is_seeded = True

    def __init__(self, search: Any, sample: Sample) -> None:
        super().__init__(search, sample)
        require_defaults(search, *_KNOWN)
        require_known_splitter(search)
        require_no_routing(sample)
        # Weights that are addressed to a pipeline's step do not reach the scorer.
        self.weighs_scores = weight_keyword(search) == "sample_weight"
        self.marked = with_seeds_marked(search)
        seed = getattr(search, "random_state", 0)
        self.draws_candidates = seed is None  # anew in each refit
        settings = self._settings(seed or 0)
        self.candidates = [Candidate(self.marked, params, sample) for params in settings]
        self._prefer(0)

    def _settings(self, seed: int) -> list[Mapping[str, Any]]:
        search = self.marked
        if isinstance(search, GridSearchCV):
            return list(ParameterGrid(search.param_grid))
        sampler = ParameterSampler(search.param_distributions, search.n_iter, random_state=seed)
        if len(sampler) < search.n_iter:
            raise self.refusal("warns that it has fewer candidates than n_iter")
        return list(sampler)

    def _prefer(self, rank: int) -> None:
        """Give each candidate its kernel of this rank, or else its last."""
        self.rank = rank
        self.contest = self._contest_of(self.candidates)
        chosen = [entrant.kernel for entrant in self.contest.lineup.entrants]
        self.names = sorted({kernel.name for kernel in chosen})
        self.name = "search+" + "/".join(self.names)
        self.typical_gain = min(kernel.typical_gain for kernel in chosen)
        self.holds_gil = self.draws_candidates or any(
            kernel.holds_gil or kernel.needs_runs for kernel in chosen
        )

    def alternatives(self) -> list[Kernel]:
        found: dict[str, Kernel] = {self.name: self}
        for rank in range(1, max(len(candidate.kernels) for candidate in self.candidates)):
            other = copy.copy(self)
            other._prefer(rank)
            found.setdefault(other.name, other)
        return list(found.values())[1:]

    def _contest_of(self, candidates: Sequence[Candidate]) -> "_Contest":
        entrants = [
            Entrant(one, one.kernels[min(self.rank, len(one.kernels) - 1)]) for one in candidates
        ]
        scorers = [self._scorer(one.estimator) for one in candidates]
        return _Contest(Lineup(entrants), scorers, is_weighted=self.weighs_scores)

    def _scorer(self, estimator: Any) -> Scorer:
        """With no ``scoring``, a model's own ``score`` is used, which may be a tuned model's."""
        step = self.model
        while step.scoring is None:
            model = last_step(estimator)
            if type(model).score in (ClassifierMixin.score, RegressorMixin.score):
                break
            step, estimator = model, getattr(model, "estimator", None)
            is_told = isinstance(getattr(model, "scoring", None), str)
            is_search = isinstance(model, GridSearchCV | RandomizedSearchCV)
            if self.sample.weights is not None or not (is_told or is_search):
                raise unknown_value(self.model, "scoring")
        return Scorer(step, self.sample)

    def _for_draw(self, features: Features, draw: Draw) -> tuple["_Contest", Features]:
        if not self.draws_candidates:
            return self.contest, features
        candidates = []
        for params in self._settings(draw.seed):
            candidates.append(Candidate(self.marked, params, self.sample))
            candidates[-1].require_valid(list(params))  # as no check has seen these values
        contest = self._contest_of(candidates)
        if any(entrant.kernel.name not in self.names for entrant in contest.lineup.entrants):
            raise self.refusal("draws candidates that need other kernels from refit to refit")
        features = copy.copy(features)
        features.shared = Memo()  # what these kernels keep must go when they do
        return contest, features

    def admit(self, features: Features) -> None:
        """Each candidate judges the table."""

    def fit(
        self, features: Features, draws: Sequence[Draw], *, leverage: bool = False
    ) -> list[Fitted | None]:
        return [self._fit_one(features, draw) for draw in draws]

    def _fit_one(self, features: Features, draw: Draw) -> Fitted | None:
        try:
            contest, features = self._for_draw(features, draw)
            scores = contest.scores(features, folds(self.model, draw, self.sample))
        except Unsupported:
            return None
        winner = contest.lineup.entrants[_best(scores)]
        [fitted] = winner.kernel.attempt(features, [winner.candidate.seeded(draw)])
        return _with_choice(fitted, winner)

    def retrace(self, features: Features, draw: Draw, fitted: Any) -> Fitted | None:
        """Compare every score and the choice with ``fitted``'s, and retrace its final model."""
        columns = (f"split{k}_test_score" for k in range(fitted.n_splits_))
        theirs = np.column_stack([fitted.cv_results_[name] for name in columns])
        if not np.isfinite(theirs).all():
            raise self.refusal("has a candidate that fails, or cannot be scored")
        contest, features = self._for_draw(features, draw)
        inner = folds(self.model, draw, self.sample)
        ours = contest.scores(features, inner)
        mismatch = self.refusal("scores its candidates otherwise than its kernel does")
        if ours.shape != theirs.shape or _best(theirs) != fitted.best_index_:
            raise mismatch
        for i in np.flatnonzero(~are_same_scores(ours, theirs).all(axis=1)).tolist():
            # Rounding may have settled ties within the fit, as in a regression tree. If so, the
            # kernel gives our score when left alone, and theirs when it settles ties as they did.
            k = int(np.abs(ours[i] - theirs[i]).argmax())
            model = with_params(fitted.estimator, fitted.cv_results_["params"][i])
            alone, guided = self._scores_of_one(contest, i, features, inner[k], model)
            if alone != ours[i, k] or not are_same_scores(np.array(guided), theirs[i])[k]:
                raise mismatch
        winner = contest.lineup.entrants[fitted.best_index_]
        return _with_choice(_retraced(winner, features, draw, fitted.best_estimator_), winner)

    def _scores_of_one(
        self, contest: "_Contest", i: int, features: Features, fold: Fold, model: Any
    ) -> list[float]:
        """A candidate's score on a fold: by itself, and retracing ``model``'s fit of that fold."""
        entrant, rows, weights = contest.lineup.entrants[i], fold.train.rows, self.sample.weights
        [X], y = features.as_given(rows), take(self.sample.y, rows)
        X, y = (part.reset_index(drop=True) if is_pandas(part) else part for part in (X, y))
        options = {} if weights is None else {weight_keyword(model): weights[rows]}
        model.fit(X, y, **options)
        at_test = features.predicting_at(fold.test)
        [alone] = entrant.kernel.attempt(at_test, [entrant.candidate.seeded(fold.train)])
        guided = _retraced(entrant, at_test, fold.train, model)
        return [
            contest.score(i, one.predictions, fold) if one else np.nan for one in (alone, guided)
        ]


class _Contest:
    """Some candidates, and how each is scored."""

    def __init__(self, lineup: Lineup, scorers: Sequence[Scorer], *, is_weighted: bool) -> None:
        self.lineup, self.scorers, self.is_weighted = lineup, scorers, is_weighted
        estimators = (entrant.candidate.estimator for entrant in lineup.entrants)
        self.has_margins = [hasattr(estimator, "decision_function") for estimator in estimators]

    def score(self, i: int, predictions: Array, fold: Fold) -> float:
        options = {"is_weighted": self.is_weighted, "has_margins": self.has_margins[i]}
        return float(self.scorers[i](predictions[None], fold, **options)[0])

    def scores(self, features: Features, inner: Sequence[Fold]) -> Array:
        """A candidate to a row, and a fold to a column."""
        scores = np.empty((len(self.scorers), len(inner)))
        for k, fold in enumerate(inner):
            each = self.lineup.predictions(features.predicting_at(fold.test), fold.train)
            scores[:, k] = [self.score(i, predictions, fold) for i, predictions in enumerate(each)]
        if not np.isfinite(scores).all():
            raise Unsupported("a candidate of the search cannot be scored")
        return scores


def _best(scores: Array) -> int:
    """The first of the highest means."""
    return int(scores.mean(axis=1).argmax())


def _with_choice(fitted: Fitted | None, winner: Entrant) -> Fitted | None:
    if fitted is None:
        return None
    attributes = fitted.attributes or Attributes()
    chosen = {**(attributes.best_params or {}), **winner.candidate.params}
    return fitted._replace(attributes=attributes._replace(best_params=chosen))


def _retraced(entrant: Entrant, features: Features, draw: Draw, fitted: Any) -> Fitted | None:
    kernel = entrant.kernel
    kernel.require_applies(features, fitted)
    return kernel.retrace(features, entrant.candidate.seeded(draw), fitted)
