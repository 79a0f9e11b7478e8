"""What particular libraries need, so that a refit is seeded, keeps to its threads, and runs."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial, wraps
from numbers import Integral
from typing import Any, Self

import numpy as np
from sklearn.model_selection import check_cv
from sklearn.preprocessing import TargetEncoder

from dask_stability.study.parts import (
    Path,
    assign,
    catboost_parts,
    extend,
    follow,
    parts,
    tried_values,
)
from dask_stability.study.plan import Array
from dask_stability.study.tables import is_polars

Method = Callable[..., Any]
_PREDICTING = "predict", "predict_proba", "decision_function"
#: LightGBM's spellings. It and XGBoost turn them into a count that threadpoolctl cannot lower.
_THREAD_PARAMETERS = "n_jobs", "num_threads", "num_thread", "nthread", "nthreads"
#: CatBoost's spellings. It refuses two of one setting, and ``get_params`` omits any that is unset.
_CATBOOST_SEEDS = "random_seed", "random_state"
_CATBOOST_VERBOSITY = "verbose", "silent", "logging_level"


def _comes_from(library: str, part: Any) -> bool:
    return any(kind.__module__.partition(".")[0] == library for kind in type(part).__mro__)


def _is_xgboost_classifier(part: Any) -> bool:
    return _comes_from("xgboost", part) and hasattr(part, "predict_proba")


@dataclass(frozen=True)
class Quirks:
    """The parts of one estimator that need attention before each fit."""

    thread_counts: list[Path]
    unseeded: list[Path]  # parameters through which the global generator gets in
    needs_every_class: bool
    has_unseeded_catboost: bool  # which would take the seed 0 in every refit

    @classmethod
    def of(cls, estimator: Any) -> Self:
        thread_counts, unseeded, needs_every_class = [], [], False
        for path, part, params in parts(estimator):
            if _comes_from("lightgbm", part) or _comes_from("xgboost", part):
                thread_counts += [(*path, name) for name in _THREAD_PARAMETERS if name in params]
            needs_every_class |= _is_xgboost_classifier(part)
            unseeded += [(*path, name) for name in params if _is_unseeded(part, name, params)]
            folds = tried_values(part, "cv")
            unseeded += [(*path, *rest) for rest, step in folds if isinstance(step, TargetEncoder)]
        return cls(
            thread_counts=thread_counts,
            unseeded=unseeded,
            needs_every_class=needs_every_class,
            has_unseeded_catboost=bool(_unseeded_catboost(estimator)),
        )

    def limit_threads(self, model: Any, threads: int) -> None:
        for *path, name in self.thread_counts:
            follow(model, tuple(path)).set_params(**{name: threads})
        for part in _unfitted_catboost(model):
            _limit_catboost(part, threads)

    def seed(self, model: Any, seed: int) -> None:
        for path in self.unseeded:
            value = follow(model, path)
            if isinstance(value, Integral):
                has_classes = follow(model, path[:-1]).target_type != "continuous"
                assign(model, path, _ShuffledFolds(int(value), has_classes=has_classes, seed=seed))
            elif isinstance(value, Sequence | np.ndarray):  # the values that a search will try
                folds = partial(_ShuffledFolds, has_classes=True, seed=seed)
                tried = [folds(int(n)) if isinstance(n, Integral) else n for n in value]
                assign(model, path, tried)
            elif callable(value):
                assign(model, path, partial(value, random_state=seed))


def hush_catboost(model: Any) -> None:
    """Keep CatBoost from printing each round or writing ``catboost_info/``, unless asked to."""
    for part in _unfitted_catboost(model):
        if not _sets(part, _CATBOOST_VERBOSITY):
            part.set_params(verbose=False)
        if not _sets(part, ["train_dir"]):
            part.set_params(allow_writing_files=False)


def seed_catboost(model: Any, seed: int) -> None:
    for position, part in enumerate(_unseeded_catboost(model)):
        part.set_params(random_seed=seed + position)


def _unfitted_catboost(model: Any) -> list[Any]:
    """The CatBoost parts whose parameters can be set, which a fitted one's cannot."""
    return [part for part in catboost_parts(model) if not part.is_fitted()]


def _unseeded_catboost(model: Any) -> list[Any]:
    unset = [part for part in _unfitted_catboost(model) if not _sets(part, _CATBOOST_SEEDS)]
    tried = (tried_values(part, name) for _, part, _ in parts(model) for name in _CATBOOST_SEEDS)
    set_by_a_search = {id(step) for values in tried for _, step in values}
    return [part for part in unset if id(part) not in set_by_a_search]


def _sets(part: Any, names: Sequence[str]) -> bool:
    return any(part.get_params().get(name) is not None for name in names)


def give_boosters_pandas(model: Any) -> None:
    """Polars' categories crash LightGBM and CatBoost, so they get such a table as pandas."""

    def on_pandas(method: Method, part: Any, X: Any, *args: Any, **options: Any) -> Any:
        if is_polars(X) and X.head(0).to_pandas().select_dtypes("category").shape[1]:
            X = X.to_pandas()
        return method(part, X, *args, **options)

    of_lightgbm = [part for _, part, _ in parts(model) if _comes_from("lightgbm", part)]
    for part in of_lightgbm + _unfitted_catboost(model):
        _intercept(part, ["fit", *_PREDICTING], on_pandas)


def _limit_catboost(part: Any, threads: int) -> None:
    """Limit the threads of its predictions too, which otherwise use every core."""

    def limited(method: Method, *args: Any, **options: Any) -> Any:
        takes_count = "thread_count" in inspect.signature(method).parameters  # a subclass may not
        return method(*args, **options | ({"thread_count": threads} if takes_count else {}))

    _intercept(part.set_params(thread_count=threads), _PREDICTING, limited)


def _intercept(part: Any, names: Sequence[str], around: Method) -> None:
    """Have these methods of a part, and of its clones, call ``around(method, part, ...)``."""

    def intercepted(method: Method) -> Method:
        # scikit-learn goes by a method's name and signature.
        return wraps(method)(lambda *args, **options: around(method, *args, **options))

    methods = {name: getattr(type(part), name) for name in names if hasattr(part, name)}
    mixin = type("Intercepted", (), {name: intercepted(method) for name, method in methods.items()})
    extend(part, mixin)


def _is_unseeded(part: Any, name: str, params: Any) -> bool:
    value = params[name]
    if isinstance(part, TargetEncoder) and name == "cv":
        # Its random_state is deprecated, and gets a seed like any other only if it is None.
        is_left_alone = isinstance(params.get("random_state", "deprecated"), str)
        return isinstance(value, Integral) and is_left_alone and bool(params.get("shuffle", True))
    function = value.func if isinstance(value, partial) else value
    if not (inspect.isfunction(function) and str(function.__module__).startswith("sklearn.")):
        return False
    seed = inspect.signature(value).parameters.get("random_state")  # as mutual_info_classif has
    return seed is not None and seed.default is None


@dataclass(frozen=True)
class _ShuffledFolds:
    """The folds that ``TargetEncoder`` makes of a number, but seeded."""

    n_splits: int
    has_classes: bool
    seed: int

    def get_n_splits(self, X: Any = None, y: Any = None, groups: Any = None) -> int:
        return self.n_splits

    def split(self, X: Any, y: Any = None, groups: Any = None) -> Iterator[tuple[Array, Array]]:
        options = {"classifier": self.has_classes, "shuffle": True, "random_state": self.seed}
        yield from check_cv(self.n_splits, y, **options).split(X, y)


class OnClassesPresent:
    """Numbers a resample's classes consecutively from 0, as XGBoost demands, and maps them back."""

    def __init__(self, model: Any) -> None:
        self.model = model

    def fit(self, X: Any, y: Any, **options: Any) -> Self:
        self.classes_, codes = np.unique(np.ravel(y), return_inverse=True)
        for _, part, params in parts(self.model):
            is_multi = str(params.get("objective")).startswith("multi:")
            if _is_xgboost_classifier(part) and is_multi and len(self.classes_) == 2:
                part.set_params(objective="binary:logistic", num_class=None)
        self.model.fit(X, codes, **options)
        return self

    def predict(self, X: Any) -> Array:
        return np.asarray(self.classes_[self.model.predict(X)])

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "model"), name)
