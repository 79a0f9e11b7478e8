"""From the user's estimator, factory or grid to the models of an audit."""

import inspect
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import sklearn
from sklearn.base import is_classifier, is_regressor
from sklearn.compose import TransformedTargetRegressor
from sklearn.pipeline import Pipeline
from sklearn.utils.validation import has_fit_parameter

from dask_stability.errors import InputError
from dask_stability.study import grid
from dask_stability.study.disclosure import differences, public
from dask_stability.study.fingerprint import describe
from dask_stability.study.parts import (
    OwnSearch,
    Path,
    assign,
    fresh,
    is_open,
    is_search,
    nested,
    seeds,
)

_FACTORY_CALLS = 4  # a seed drawn from a small range is unlikely to come out the same in all


@dataclass(frozen=True)
class Model:
    """An unfitted estimator, and the seeds that each fit must fill in."""

    estimator: Any
    open_seeds: list[Path]
    is_from_factory: bool  # whether a factory made it, with no object shared between calls


def is_estimator(value: Any) -> bool:
    return hasattr(value, "fit") and not isinstance(value, type)


def make_models(source: Any, param_grid: Any) -> tuple[list[dict[str, Any]], list[Model]]:
    """Return the cells of a grid and their models. Named models have cells of one name each."""
    if not isinstance(source, Mapping):
        cells = grid.expand(param_grid)
        return cells, [make_model(source, cell) for cell in cells]
    if param_grid is not None:
        raise InputError("Pass several models by name, or one with a param_grid, but not both.")
    if not source or not all(isinstance(name, str) and name for name in source):
        raise InputError("Several models must come as a dict from each one's name, as text, to it.")
    return [{grid.NAME: name} for name in source], [make_model(m, {}) for m in source.values()]


def make_model(source: Any, cell: Mapping[str, Any]) -> Model:
    """Return one cell's estimator. Seeds that are left to chance become None, to be filled in."""
    given = _instances(source, cell)
    made = [fresh(estimator) for estimator in given] if len(given) > 1 else given
    found = [seeds(estimator) for estimator in made]
    open_seeds: list[Path] = [
        path
        for path, seed in found[0].items()
        if is_open(path, seed) or any(other.get(path) != seed for other in found[1:])
    ]
    for estimator in made:
        for path in set(open_seeds) & set(seeds(estimator)):
            assign(estimator, path, None)
    for other in made[1:]:
        if describe(made[0]) != describe(other):
            changes = differences("the estimator", public(made[0]), public(other))
            change = changes[0] if changes else "a hidden value differs"
            raise InputError(
                f"The model factory returns another model at each call: {change}. Only seeds may "
                "vary; draw anything else inside the estimator's fit."
            )
    objects = [
        {id(p) for p in nested(each) if is_estimator(p) and not hasattr(p, "get_params")}
        for each in given[:2]
    ]
    is_from_factory = len(given) > 1 and given[0] is not given[1] and not objects[0] & objects[1]
    return Model(made[0], open_seeds, is_from_factory=is_from_factory)


def _instances(source: Any, cell: Mapping[str, Any]) -> list[Any]:
    """One cell's estimator; or several from a factory, to show what changes between calls."""
    if is_estimator(source) or (source is None and "estimator" in cell):
        own = source.get_params(deep=False) if hasattr(source, "get_params") else {}
        if "estimator" in cell and "estimator" not in own:  # a whole other model
            source = cell["estimator"]
            cell = {k.removeprefix("estimator__"): v for k, v in cell.items() if k != "estimator"}
        return [grid.with_params(source, cell)]
    if not callable(source):
        raise InputError(
            "The model must be an estimator, or a function that returns one; got "
            f"{type(source).__name__}."
        )
    try:
        inspect.signature(source).bind(**cell)
    except TypeError as error:
        if not cell:
            raise InputError(f"A factory must be callable with no argument: {error}.") from None
        return [grid.with_params(estimator, cell) for estimator in _instances(source, {})]
    made = [source(**cell) for _ in range(_FACTORY_CALLS)]
    if not is_estimator(made[0]):
        raise InputError(f"The factory returned {type(made[0]).__name__}, which has no fit method.")
    return made


def declared_task(estimator: Any) -> str | None:
    """The task: "categorical" for a classifier, "continuous" for a regressor, or else None."""
    if not hasattr(estimator, "__sklearn_tags__"):
        kind = getattr(estimator, "_estimator_type", None)
    elif is_classifier(estimator):
        kind = "classifier"
    else:
        kind = "regressor" if is_regressor(estimator) else None
    if kind == "classifier" or (kind is None and hasattr(estimator, "predict_proba")):
        return "categorical"
    return "continuous" if kind == "regressor" else None


def check_takes_weights(estimator: Any) -> None:
    _, last = _weighted_step(estimator)
    parameters = inspect.signature(last.fit).parameters.values()
    takes_any = any(parameter.kind == parameter.VAR_KEYWORD for parameter in parameters)
    if not (takes_any or has_fit_parameter(last, "sample_weight")):
        raise InputError(f"sample_weight was given, but {type(last).__name__}.fit takes none.")


def weight_keyword(estimator: Any) -> str:
    """The keyword by which ``fit`` takes sample weights; a pipeline's go to its last step."""
    if sklearn.get_config()["enable_metadata_routing"]:
        return "sample_weight"
    prefix, _ = _weighted_step(estimator)
    return f"{prefix}sample_weight"


def _weighted_step(estimator: Any) -> tuple[str, Any]:
    """The step that sample weights reach, and the prefix of the keyword that takes them there."""
    if isinstance(estimator, Pipeline):
        name, last = estimator.steps[-1]
        prefix, inner = _weighted_step(last)
        return f"{name}__{prefix}", inner
    if isinstance(estimator, TransformedTargetRegressor) and estimator.regressor is not None:
        return _weighted_step(estimator.regressor)
    hands_on = is_search(estimator) and not isinstance(estimator, OwnSearch)
    if hands_on and isinstance(estimator.estimator, Pipeline):
        return _weighted_step(estimator.estimator)
    return "", estimator
