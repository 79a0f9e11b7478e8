"""``GridSearchCV`` and ``RandomizedSearchCV``, over anything that has a kernel."""

import copy
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from numbers import Integral
from typing import Any, NoReturn

import numpy as np
from sklearn.base import ClassifierMixin, RegressorMixin, clone
from sklearn.model_selection import (
    GridSearchCV,
    ParameterGrid,
    ParameterSampler,
    RandomizedSearchCV,
)

from dask_stability import kernels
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
from dask_stability.kernels.preparation import PipelineKernel
from dask_stability.kernels.tuning.folds import (
    Fold,
    FoldScorer,
    are_same_scores,
    folds,
    require_known_splitter,
)
from dask_stability.study.fingerprint import describe, digest
from dask_stability.study.models import weight_keyword
from dask_stability.study.parts import Path, assign, fresh, is_open, seeds
from dask_stability.study.plan import Array
from dask_stability.study.resampling.base import Draw
from dask_stability.study.sample import Memo, Sample
from dask_stability.study.tables import is_pandas, take

_KNOWN = (
    *("estimator", "param_grid", "param_distributions", "n_iter", "random_state", "scoring", "cv"),
    *("n_jobs", "pre_dispatch", "verbose", "error_score", "return_train_score"),
)


@dataclass(frozen=True)
class _OpenSeed:
    """Stands for the seed that each refit puts at ``path`` in the search."""

    path: Path


def with_params(estimator: Any, params: Mapping[str, Any]) -> Any:
    try:
        return clone(estimator).set_params(**clone(dict(params), safe=False))
    except (ValueError, TypeError, AttributeError):
        raise Unsupported("a candidate of the search cannot be made") from None


class SearchCandidate:
    """One setting of a search's parameters, as an estimator with its kernels."""

    def __init__(self, search: Any, params: Mapping[str, Any], sample: Sample) -> None:
        self.params, self.estimator = params, with_params(search.estimator, params)
        self.seed_sources: dict[Path, Path] = {}
        is_left_to_chance = False
        for path, seed in seeds(self.estimator).items():
            is_left_to_chance |= is_open(path, seed)
            if isinstance(seed, _OpenSeed):
                self.seed_sources[path] = seed.path
                assign(self.estimator, path, None)
        if is_left_to_chance:
            raise Unsupported("the search's grid leaves a random_state to chance")
        self.kernels = kernels.find(self.estimator, sample)

    def seeded(self, draw: Draw) -> Draw:
        """A draw of the search's, as it reaches this candidate."""
        own = {path: draw.seeds[source] for path, source in self.seed_sources.items()}
        return draw._replace(seeds=own).for_part(self.estimator)

    def require_valid(self, names: Sequence[str]) -> None:
        """Refuse if a part that has one of these parameters objects before it reads any data."""
        owners = {name.rpartition("__")[0] for name in names}
        parts = {"": self.estimator} | (self.estimator.get_params() if any(owners) else {})
        for owner in owners:
            try:
                with suppress(_DataWasRead):
                    clone(parts[owner]).fit(_NoData(), _NoData())
            except Exception:
                raise Unsupported("a candidate of the search would fail") from None


class _DataWasRead(BaseException):
    """Not an Exception, which scikit-learn might catch."""


class _NoData:
    """Stops a ``fit`` as soon as it has checked its parameters and turns to the data."""

    def __getattr__(self, name: str) -> NoReturn:
        raise _DataWasRead


class Entrant:
    """A candidate with one of its kernels, and the scorer of its predictions."""

    def __init__(
        self, candidate: SearchCandidate, kernel: Kernel, scorer: Callable[..., Array]
    ) -> None:
        self.candidate, self.kernel, self.scorer = candidate, kernel, scorer
        self.has_margins = hasattr(candidate.estimator, "decision_function")
        self.pipeline = kernel if isinstance(kernel, PipelineKernel) else None
        self.tail = tail = self.pipeline.tail if self.pipeline else kernel
        self.preparation: Hashable = None  # equal for entrants that preprocess a fold alike
        if self.pipeline:
            self.preparation = digest(describe(kernel.estimator.steps[: self.pipeline.n_head]))
        self.family: Hashable = object()  # equal for those whose final models differ only in size
        name = tail.size_parameter
        if name and isinstance(tail.estimator.get_params()[name], Integral):
            rest = digest(describe(with_params(tail.estimator, {name: 1})))
            self.family = tail.name, rest, tuple(candidate.seed_sources.items())

    def for_tail(self, draw: Draw) -> Draw:
        if not self.tail.is_seeded:
            return draw
        draw = self.candidate.seeded(draw)
        return self.pipeline.for_tail(draw) if self.pipeline else draw

    def fit(self, features: Features, draw: Draw) -> Fitted | None:
        return self._with_choice(self.kernel.attempt(features, [self.candidate.seeded(draw)])[0])

    def retrace(self, features: Features, draw: Draw, fitted: Any) -> Fitted | None:
        self.kernel.require_applies(features, fitted)
        return self._with_choice(self.kernel.retrace(features, self.candidate.seeded(draw), fitted))

    def _with_choice(self, fitted: Fitted | None) -> Fitted | None:
        if fitted is None:
            return None
        attributes = fitted.attributes or Attributes()
        chosen = {**(attributes.best_params or {}), **self.candidate.params}
        return fitted._replace(attributes=attributes._replace(best_params=chosen))

    def score(self, predictions: Array, fold: Fold) -> float:
        return float(self.scorer(predictions[None], fold, has_margins=self.has_margins)[0])


class Lineup:
    """A search's entrants, grouped so that they share preprocessing, and fits of nested sizes."""

    def __init__(self, entrants: Sequence[Entrant]) -> None:
        self.entrants = entrants
        groups: dict[Hashable, dict[Hashable, list[Entrant]]] = defaultdict(dict)
        for entrant in entrants:
            groups[entrant.preparation].setdefault(entrant.family, []).append(entrant)
        self._groups = [list(families.values()) for families in groups.values()]

    def predictions(self, features: Features, draw: Draw) -> list[Array]:
        """Fit every entrant to a draw, or else raise `Unsupported`."""
        found: dict[Entrant, Array] = {}
        for families in self._groups:
            pipeline = families[0][0].pipeline
            table = pipeline.head.fit(features, draw.counts) if pipeline else features
            for family in families:
                if len(family) > 1:  # they differ only in size, so are stages of the largest
                    largest = max(family, key=lambda one: one.tail.size)
                    sizes = [one.tail.size for one in family]
                    fits = largest.tail.fit_sizes(table, largest.for_tail(draw), sizes)
                    found |= {one: fits[one.tail.size].predictions for one in family}
                    continue
                [only] = family
                only.tail.admit(table)
                [fitted] = only.tail.fit(table, [only.for_tail(draw)])
                if fitted is None:
                    raise only.tail.refusal("could not be fitted by its kernel on an inner fold")
                found[only] = fitted.predictions
        return [found[entrant] for entrant in self.entrants]

    def scores(self, features: Features, inner: Sequence[Fold]) -> Array:
        """A candidate to a row, and a fold to a column."""
        scores = np.empty((len(self.entrants), len(inner)))
        for k, fold in enumerate(inner):
            each = self.predictions(features.predicting_at(fold.test), fold.train)
            scores[:, k] = [one.score(p, fold) for one, p in zip(self.entrants, each, strict=True)]
        if not np.isfinite(scores).all():
            raise Unsupported("a candidate of the search cannot be scored")
        return scores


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
        # Unset seeds are marked in a copy, so that they can be found wherever a grid moves them.
        self.marked = fresh(search)
        for path, value in seeds(self.marked).items():
            if is_open(path, value):
                assign(self.marked, path, _OpenSeed(path))
        seed = getattr(search, "random_state", 0)
        self.draws_candidates = seed is None  # anew in each refit
        settings = self._settings(seed or 0)
        self.candidates = [SearchCandidate(self.marked, params, sample) for params in settings]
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
        self.lineup = self._lineup_of(self.candidates)
        chosen = [entrant.kernel for entrant in self.lineup.entrants]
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

    def _lineup_of(self, candidates: Sequence[SearchCandidate]) -> Lineup:
        entrants = []
        for one in candidates:
            scorer = partial(self._scorer(one.estimator), is_weighted=self.weighs_scores)
            entrants.append(Entrant(one, one.kernels[min(self.rank, len(one.kernels) - 1)], scorer))
        return Lineup(entrants)

    def _scorer(self, estimator: Any) -> FoldScorer:
        """With no ``scoring``, a search uses its model's ``score``, which may have a scoring."""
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
        return FoldScorer(step, self.sample)

    def _for_draw(self, features: Features, draw: Draw) -> tuple[Lineup, Features]:
        if not self.draws_candidates:
            return self.lineup, features
        candidates = []
        for params in self._settings(draw.seed):
            candidates.append(SearchCandidate(self.marked, params, self.sample))
            candidates[-1].require_valid(list(params))  # as no check has seen these values
        lineup = self._lineup_of(candidates)
        if any(entrant.kernel.name not in self.names for entrant in lineup.entrants):
            raise self.refusal("draws candidates that need other kernels from refit to refit")
        features = copy.copy(features)
        features.shared = Memo()  # what these kernels keep must go when they do
        return lineup, features

    def admit(self, features: Features) -> None:
        """Each candidate judges the table."""

    def fit_draw(self, features: Features, draw: Draw) -> Fitted | None:
        lineup, features = self._for_draw(features, draw)
        scores = lineup.scores(features, folds(self.model, draw, self.sample))
        return lineup.entrants[_best(scores)].fit(features, draw)

    def retrace(self, features: Features, draw: Draw, fitted: Any) -> Fitted | None:
        """Compare every score and the choice with ``fitted``'s, and retrace its final model."""
        columns = (f"split{k}_test_score" for k in range(fitted.n_splits_))
        theirs = np.column_stack([fitted.cv_results_[name] for name in columns])
        if not np.isfinite(theirs).all():
            raise self.refusal("has a candidate that fails, or cannot be scored")
        lineup, features = self._for_draw(features, draw)
        inner = folds(self.model, draw, self.sample)
        ours = lineup.scores(features, inner)
        mismatch = self.refusal("scores its candidates otherwise than its kernel does")
        if ours.shape != theirs.shape or _best(theirs) != fitted.best_index_:
            raise mismatch
        for i in np.flatnonzero(~are_same_scores(ours, theirs).all(axis=1)).tolist():
            # Rounding may have settled ties within the fit, as in a regression tree. If so, the
            # kernel gives our score when left alone, and theirs when it settles ties as they did.
            k = int(np.abs(ours[i] - theirs[i]).argmax())
            model = with_params(fitted.estimator, fitted.cv_results_["params"][i])
            alone, guided = self._scores_of_one(lineup.entrants[i], features, inner[k], model)
            if alone != ours[i, k] or not are_same_scores(np.array(guided), theirs[i])[k]:
                raise mismatch
        return lineup.entrants[fitted.best_index_].retrace(features, draw, fitted.best_estimator_)

    def _scores_of_one(
        self, entrant: Entrant, features: Features, fold: Fold, model: Any
    ) -> list[float]:
        """A candidate's score on a fold: by itself, and retracing ``model``'s fit of that fold."""
        rows, weights = fold.train.rows, self.sample.weights
        [X], y = features.as_given(rows), take(self.sample.y, rows)
        X, y = (part.reset_index(drop=True) if is_pandas(part) else part for part in (X, y))
        options = {} if weights is None else {weight_keyword(model): weights[rows]}
        model.fit(X, y, **options)
        at_test = features.predicting_at(fold.test)
        fits = entrant.fit(at_test, fold.train), entrant.retrace(at_test, fold.train, model)
        return [entrant.score(one.predictions, fold) if one else np.nan for one in fits]


def _best(scores: Array) -> int:
    """The first candidate with the highest mean score."""
    return int(scores.mean(axis=1).argmax())
