"""The nested parts of an estimator, and the seeds that they leave open."""

import sys
from collections.abc import Iterator, Mapping
from copy import deepcopy
from typing import Any

import numpy as np
from sklearn.base import clone
from sklearn.frozen import FrozenEstimator
from sklearn.pipeline import Pipeline

#: The way from an estimator to one of its parts: attribute names, keys and positions.
Path = tuple[Any, ...]
_DEEPEST = 32  # steps of a path; objects that are not estimators may refer to themselves


class OwnSearch:
    """Marks `EnsembleSearchCV`, so that layers which cannot import it can find it in a model."""


def _children(value: Any) -> Mapping[Any, Any]:
    """What a value holds directly, by name or position. Nothing frozen is ever refitted."""
    if isinstance(value, FrozenEstimator | type):
        return {}
    if hasattr(value, "get_params"):
        return dict(value.get_params(deep=False))
    if isinstance(value, dict):
        return value
    if isinstance(value, list | tuple):
        return dict(enumerate(value))
    is_part = hasattr(value, "fit") or hasattr(value, "get_n_splits")
    return getattr(value, "__dict__", {}) if is_part else {}


def parts(value: Any, path: Path = ()) -> Iterator[tuple[Path, Any, Mapping[str, Any]]]:
    """Yield every estimator and splitter within ``value``, with its path and parameters."""
    children = _children(value)
    if children and not isinstance(value, dict | list | tuple):
        yield path, value, children
    if len(path) < _DEEPEST:
        for name, child in children.items():
            yield from parts(child, (*path, name))


def nested(value: Any, depth: int = 0) -> Iterator[Any]:
    """Yield ``value`` and everything within it: its parts, and their parameters."""
    yield value
    if depth < _DEEPEST:
        for child in _children(value).values():
            yield from nested(child, depth + 1)


def plain_parts(estimator: Any) -> list[Any]:
    """The objects with ``fit`` but no ``get_params``, whose copies keep what they have learnt."""
    if hasattr(estimator, "fit") and not (
        hasattr(estimator, "get_params") or isinstance(estimator, type)
    ):
        return [estimator]
    return [part for child in _children(estimator).values() for part in plain_parts(child)]


def final_model(estimator: Any) -> Any:
    """The model at the end of any pipelines and searches."""
    if isinstance(estimator, Pipeline):
        return final_model(estimator.steps[-1][1])
    is_wrapper = is_search(estimator) or only_scores(estimator)
    return final_model(estimator.estimator) if is_wrapper else estimator


def only_scores(estimator: Any) -> bool:
    """Whether it is one of scikit-survival's wrappers, which give a search another score."""
    return type(estimator).__module__ == "sksurv.metrics"


def is_search(estimator: Any) -> bool:
    """Whether it is like ``GridSearchCV``. The base class of such searches is private."""
    has_grid = hasattr(estimator, "param_grid") or hasattr(estimator, "param_distributions")
    return has_grid and hasattr(estimator, "estimator")


def tried_values(search: Any, parameter: str) -> Iterator[tuple[Path, Any]]:
    """Yield the path to each list of values that a search tries for a parameter, and its step."""
    if not (is_search(search) and hasattr(search.estimator, "get_params")):
        return
    name = "param_grid" if hasattr(search, "param_grid") else "param_distributions"
    grids = getattr(search, name) or {}
    steps = search.estimator.get_params() | {"": search.estimator}
    is_list = isinstance(grids, list)
    for at, grid in enumerate(grids if is_list else [grids]):
        for key in grid:
            prefix, _, last = key.rpartition("__")
            if last == parameter:
                step = grid[prefix][0] if prefix in grid else steps.get(prefix)
                yield ((name, at, key) if is_list else (name, key)), step


def follow(value: Any, path: Path) -> Any:
    """Return the part or parameter at ``path``."""
    for step in path:
        if isinstance(value, dict | list | tuple):
            value = value[step]
        else:
            value = getattr(value, step) if hasattr(value, step) else _children(value)[step]
    return value


def assign(estimator: Any, path: Path, value: Any) -> None:
    """Set the parameter at ``path``, in place."""
    part = follow(estimator, path[:-1])
    if isinstance(part, dict):
        part[path[-1]] = value
    elif hasattr(part, "set_params") and path[-1] not in vars(part):
        part.set_params(**{path[-1]: value})
    else:
        setattr(part, path[-1], value)


class _Extended:
    """Marks the classes that `extend` makes."""


def extend(part: Any, methods: type, **attributes: Any) -> None:
    """Give a part a subclass with these methods and attributes, which its clones then have too."""
    if not isinstance(part, methods):
        part.__class__ = type(type(part).__name__, (methods, type(part), _Extended), attributes)


def restore_class(part: Any) -> None:
    """Undo `extend`, so that the part can be pickled."""
    while isinstance(part, _Extended):
        part.__class__ = type(part).__bases__[1]


def seeds(estimator: Any) -> dict[Path, Any]:
    """Return the value of every seed parameter, nested ones included."""
    return {
        (*path, name): value
        for path, _, params in parts(estimator)
        for name, value in params.items()
        if name in ("random_state", "random_seed", "seed")
    }


def is_open(path: Path, seed: Any) -> bool:
    """Whether a seed leaves the fit to chance: None, or a generator, which moves as it is used."""
    if seed is None:
        return bool(path[-1] == "random_state")
    return isinstance(seed, np.random.RandomState | np.random.Generator)


def close_seeds(estimator: Any, seed: int) -> None:
    """Set every seed that is left to chance, in place."""
    for path, value in seeds(estimator).items():
        if is_open(path, value):
            assign(estimator, path, seed)


def fresh(estimator: Any) -> Any:
    """Return an unfitted copy; an object that is not a scikit-learn estimator is copied deeply."""
    twins = {}  # of CatBoost models, so that the user's own objects are left as they are
    for part in catboost_parts(estimator):
        twin = object.__new__(type(part))  # CatBoost's own copy would lose a subclass's attributes
        vars(twin).update(vars(part))
        twins[id(part)] = _clonable(twin)
    return clone(deepcopy(estimator, twins) if twins else estimator, safe=False)


def catboost_parts(estimator: Any) -> list[Any]:
    """The CatBoost models that a fit may fit."""
    catboost = sys.modules.get("catboost")
    return [p for p in nested(estimator) if isinstance(p, catboost.CatBoost)] if catboost else []


def _clonable(model: Any) -> Any:
    """Let ``clone`` copy a CatBoost model, and its copies in turn, as searches and calibrators do.

    Its ``get_params`` gives copies of lists and dicts, which ``clone`` takes for changed ones.
    """
    model.__sklearn_clone__ = lambda: _clonable(type(model)(**model.get_params(deep=False)))
    return model
