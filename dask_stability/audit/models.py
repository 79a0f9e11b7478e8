"""From the user's estimator, factory or grid to the models of an audit."""

import inspect
import warnings
from collections.abc import Mapping
from typing import Any

from sklearn.base import is_classifier, is_regressor
from sklearn.pipeline import Pipeline
from sklearn.utils.validation import has_fit_parameter

from dask_stability import grid
from dask_stability.errors import InputError, StabilityWarning
from dask_stability.fingerprint import describe, differences
from dask_stability.fitters import inner_cv
from dask_stability.fitters.parts import Path, assign, fresh, is_open, seeds
from dask_stability.fitters.refits import Model

_FACTORY_CALLS = 4


def is_estimator(value: Any) -> bool:
    return hasattr(value, "fit") and not isinstance(value, type)


def make_model(source: Any, cell: Mapping[str, Any], keep_copies_together: bool) -> Model:
    """Return one cell's estimator. Seeds that are left to chance become None, to be filled in."""
    made = _instances(source, cell)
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
        if changes := differences("the estimator", describe(made[0]), describe(other)):
            raise InputError(
                f"model_factory returns another model at each call: {changes[0]}. Only seeds may "
                "vary; draw anything else inside the estimator's fit."
            )
    return Model(made[0], open_seeds, inner_cv.tuned_steps(made[0]) if keep_copies_together else [])


def _instances(source: Any, cell: Mapping[str, Any]) -> list[Any]:
    if is_estimator(source) or (source is None and "estimator" in cell):
        own = source.get_params(deep=False) if hasattr(source, "get_params") else {}
        if "estimator" in cell and "estimator" not in own:  # a whole other model
            source = cell["estimator"]
            cell = {k.removeprefix("estimator__"): v for k, v in cell.items() if k != "estimator"}
        return [grid.with_params(source, cell)]
    if not callable(source):
        raise InputError(
            "model_factory must be an estimator, or a function that returns one; got "
            f"{type(source).__name__}."
        )
    try:
        inspect.signature(source).bind(**cell)
    except TypeError as error:
        if not cell:
            raise InputError(f"model_factory must be callable with no argument: {error}.") from None
        return [grid.with_params(estimator, cell) for estimator in _instances(source, {})]
    made = [source(**cell) for _ in range(_FACTORY_CALLS)]
    if not is_estimator(made[0]):
        raise InputError(
            f"model_factory returned {type(made[0]).__name__}, which has no fit method."
        )
    return [fresh(estimator) for estimator in made]


def declared_task(estimator: Any) -> str | None:
    """What the estimator says that it is, if it says."""
    if hasattr(estimator, "__sklearn_tags__"):
        kind = (
            "classifier"
            if is_classifier(estimator)
            else "regressor"
            if is_regressor(estimator)
            else None
        )
    else:
        kind = getattr(estimator, "_estimator_type", None)
    if kind == "classifier" or (kind is None and hasattr(estimator, "predict_proba")):
        return "categorical"
    return "continuous" if kind == "regressor" else None


def check_model(model: Model, method: Any, has_weights: bool) -> None:
    """Refuse what the estimator cannot do."""
    estimator, name = model.estimator, type(model.estimator).__name__
    # The class is asked too, as some estimators show a method only once they are fitted.
    if isinstance(method, str) and not any(
        hasattr(o, method) for o in (estimator, type(estimator))
    ):
        raise InputError(
            f"prediction_method is {method!r}, but {name} has no such method. Use 'predict', or a "
            "model that has it."
        )
    last = estimator
    while isinstance(last, Pipeline):
        last = last[-1]
    takes_any = any(
        p.kind == p.VAR_KEYWORD for p in inspect.signature(last.fit).parameters.values()
    )
    if has_weights and not (takes_any or has_fit_parameter(last, "sample_weight")):
        raise InputError(f"sample_weight was given, but {type(last).__name__}.fit takes none.")


def warn_of_unreachable_splits(models: list[Model], n_rows: int) -> None:
    steps = {step for m in models for step in inner_cv.unreachable_steps(m.estimator, n_rows)}
    if steps:
        warnings.warn(
            f"The validation split inside {', '.join(sorted(steps))} cannot be reached, so copies "
            "of a row may fall on both sides of it, and instability may be overstated. Turn that "
            "option off, or tune it with a search class.",
            StabilityWarning,
            stacklevel=4,
        )
