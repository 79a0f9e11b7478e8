"""The fits of an audit: each model on all rows, then on each resample."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import sklearn
from joblib import parallel_config
from sklearn.base import BaseEstimator
from sklearn.ensemble import RandomForestClassifier, RandomForestRegressor
from sklearn.pipeline import Pipeline
from sklearn.utils import get_tags

from dask_stability.errors import RefitError
from dask_stability.fitters import inner_cv, kernels
from dask_stability.fitters.kernels import Draw, Kernel
from dask_stability.fitters.kernels.base import Stacked, stacked
from dask_stability.fitters.parts import Path, assign, fresh
from dask_stability.fitters.sample import Sample, check_finite, finite_numbers
from dask_stability.plan import LABELS, ORIGINAL, OWN_FIT, PROBABILITIES, Array, Field, Pilot
from dask_stability.resampling import TRIAL_DRAWS, Resampler, refit_seeds
from dask_stability.tables import Table, take

_FORESTS = RandomForestClassifier, RandomForestRegressor


@dataclass(frozen=True)
class Model:
    """An unfitted estimator, and what must be filled in for each fit."""

    estimator: Any
    open_seeds: list[Path]
    tuned_steps: list[Path]

    @cached_property
    def is_pairwise(self) -> bool:
        """Whether X is a precomputed kernel or distance, whose columns are training rows too."""
        steps = [self.estimator]
        if isinstance(self.estimator, Pipeline):
            steps = [step for _, step in self.estimator.steps]
        return isinstance(steps[0], BaseEstimator) and get_tags(steps[0]).input_tags.pairwise


@dataclass(frozen=True)
class Refits:
    """The job behind ``bootstrap_predictions``."""

    sample: Sample
    models: list[Model]
    resampler: Resampler
    clusters: Array | None
    method: str | Callable[[Any, Table], Any]
    metric: str
    seed: int
    counts_dtype: str | None  # set when the points are the training rows
    score: Callable[[Any], float] | None = None

    def pilot(self, candidate: int, engine: str, threads: int) -> Pilot:
        rows = np.arange(self.sample.n_rows)
        started = time.perf_counter()
        # With a kernel, a forest's one real fit is much of the run: let it use the idle cores.
        is_forest = type(self.models[candidate].estimator) in _FORESTS
        threads = threads if is_forest and engine != OWN_FIT else 1
        model = self._fit(candidate, ORIGINAL, rows, threads)
        seconds = (time.perf_counter() - started) * (threads - 1)
        try:
            original = {"original": self._predict(candidate, model, rows)}
            seconds += time.perf_counter() - started
            if self.metric == PROBABILITIES:
                original["original_labels"] = self._labels(model, original["original"])
        except RefitError as error:
            raise RefitError(f"The fit on all rows failed: {error}.") from None
        if self.score is not None:
            original["score"] = np.array(self.score(model), np.float64)
        # Only now, so that scikit-learn is the one to explain a bad parameter.
        engine = OWN_FIT if engine == OWN_FIT else self._choose_engine(candidate, model)
        return Pilot(engine, seconds, self._fields(original), original)

    def _fields(self, original: dict[str, Array]) -> dict[str, Field]:
        dims = "point", "classes" if self.metric == PROBABILITIES else "output"
        fields = {name: Field.of(v, *dims, per_refit=False) for name, v in original.items()}
        fields["bootstrap"] = Field.of(original["original"], *dims)
        if self.counts_dtype:
            fields["counts"] = Field(("point",), (self.sample.n_rows,), self.counts_dtype)
        return fields

    def refit(self, candidate: int, split: int, index: int) -> dict[str, Array]:
        rows = self.resampler.rows(index)
        predictions = self._predict(candidate, self._fit(candidate, index, rows), rows)
        return {"bootstrap": predictions, "counts": np.bincount(rows, minlength=self.sample.n_rows)}

    def refit_together(
        self, candidate: int, split: int, indices: Sequence[int], engine: str
    ) -> tuple[list[int], dict[str, Array]]:
        kernel = kernels.required(self._kernels(candidate), engine)
        draws = self._draws(candidate, indices, is_seeded=not kernel.is_solver)
        fits = kernel.fit(draws)
        if not (accepted := [i for i, fitted in enumerate(fits) if fitted]):
            return [], {}
        if len(accepted) < len(draws):
            draws, fits = [draws[i] for i in accepted], [fits[i] for i in accepted]
        stack = stacked(fits, "predictions")
        check_finite(stack)
        values = {"bootstrap": stack.argmax(axis=2) if self.metric == LABELS else stack}
        if self.counts_dtype:
            values["counts"] = stacked(draws, "counts")
        return [indices[i] for i in accepted], values

    def longest_run(self) -> int:
        return kernels.longest_run(self.sample)

    def notes(self, index: int) -> dict[str, int]:
        notes = {"rejections": int(self.resampler.rejections[index]), "lacks_class": 0}
        classes, target = self.sample.classes, self.sample.target
        if classes is not None and target is not None and self._may_lack_class:
            seen = np.bincount(target[self.resampler.rows(index)].ravel(), minlength=len(classes))
            notes["lacks_class"] = int(not seen.all())
        return {name: count for name, count in notes.items() if count}

    @property
    def _may_lack_class(self) -> bool:
        assert self.sample.classes is not None
        return len(self.sample.classes) > 2 or not self.resampler.rejects_one_class

    def _kernels(self, candidate: int) -> list[Kernel]:
        if self.method not in ("predict", "predict_proba"):
            return []
        estimator = self.models[candidate].estimator
        return self.sample.shared(candidate, lambda: kernels.find(estimator, self.sample))

    def _seeds(self, candidate: int, index: int) -> dict[Path, int]:
        paths = self.models[candidate].open_seeds
        return dict(zip(paths, refit_seeds(self.seed, index, len(paths)), strict=True))

    def _draws(self, candidate: int, indices: Sequence[int], *, is_seeded: bool) -> list[Draw]:
        model, draws = self.models[candidate], []
        seed = getattr(model.estimator, "random_state", None)
        drawn, all_counts = self.resampler.counted(indices)
        for index, rows, counts in zip(indices, drawn, all_counts, strict=True):
            if is_seeded and ("random_state",) in model.open_seeds:
                seed = self._seeds(candidate, index)["random_state",]
            draws.append(Draw(rows, counts, seed, key=index))
        return Stacked(draws, all_counts)

    def _fit(self, candidate: int, index: int, rows: Array, threads: int = 1) -> Any:
        spec, sample = self.models[candidate], self.sample
        model = fresh(spec.estimator)
        for path, seed in self._seeds(candidate, index).items():
            assign(model, path, seed)
        steps = spec.tuned_steps
        if index == ORIGINAL:  # it is the user's own model; only a group splitter needs our help
            steps = [path for path in steps if inner_cv.needs_groups(model, path)]
        if steps:
            origins = inner_cv.Origins(rows, self.clusters)
            [seed] = refit_seeds(self.seed, index, 1)
            inner_cv.keep_copies_together(model, steps, origins, seed)
        X = take(sample.X, rows)
        if self.models[candidate].is_pairwise:
            X = take(X.T, rows).T
        weights = {} if sample.weights is None else {weight_name(model): sample.weights[rows]}
        if threads == 1:
            model.fit(X, take(sample.y, rows), **weights)
        else:
            with parallel_config("threading"):
                model.set_params(n_jobs=threads).fit(X, take(sample.y, rows), **weights)
        return model

    def _predict(self, candidate: int, model: Any, rows: Array) -> Array:
        [points] = self.sample.points
        # Always a copy, as a step with copy=False would change the points for every later refit.
        given = take(points.T, rows).T if self.models[candidate].is_pairwise else points.copy()
        raw = (
            self.method(model, given)
            if callable(self.method)
            else getattr(model, self.method)(given)
        )
        if self.metric == LABELS:
            predictions = self._as_codes(raw)
        elif self.metric == PROBABILITIES:
            predictions = finite_numbers(self.sample.aligned_probabilities(model, raw))
        else:
            predictions = finite_numbers(raw)
        if predictions.ndim not in (1, 2) or len(predictions) != points.shape[0]:
            raise RefitError(
                f"it gave predictions of shape {predictions.shape} for {points.shape[0]} points; "
                "one value, or one row of values, per point is needed"
            )
        return predictions

    def _as_codes(self, labels: Any) -> Array:
        assert self.sample.classes is not None
        codes = self.sample.class_codes(labels).astype(
            np.min_scalar_type(-len(self.sample.classes))
        )
        return codes[:, 0] if codes.shape[1:] == (1,) else codes

    def _labels(self, model: Any, probabilities: Array) -> Array:
        assert self.sample.classes is not None
        if not hasattr(model, "predict"):
            return self._as_codes(self.sample.classes[probabilities.argmax(axis=1)])
        return self._as_codes(model.predict(self.sample.points[0].copy()))

    def _choose_engine(self, candidate: int, original: Any) -> str:
        """The first kernel that would audit this very model, judged on the data at hand."""
        found = [kernel for kernel in self._kernels(candidate) if kernel.follows(original)]
        if not found or not found[0].is_solver:
            return found[0].name if found else OWN_FIT
        rows = np.arange(self.sample.n_rows)
        indices = range(min(TRIAL_DRAWS, len(self.resampler.rejections)))
        draws = [Draw(rows, np.ones_like(rows), seed=None, key=ORIGINAL)]
        draws += self._draws(candidate, indices, is_seeded=False)
        method = "predict" if self.sample.classes is None else "predict_proba"

        def own(at: int) -> tuple[Any, Array]:
            model = self._fit(candidate, indices[at - 1], draws[at].rows) if at else original
            return model, getattr(model, method)(self.sample.points[0].copy())

        return kernels.first_faithful(found, draws, own)


def weight_name(model: Any) -> str:
    """The keyword by which ``fit`` takes sample weights; a pipeline's go to its last step."""
    if isinstance(model, Pipeline) and not sklearn.get_config()["enable_metadata_routing"]:
        name, last = model.steps[-1]
        return f"{name}__{weight_name(last)}"
    return "sample_weight"
