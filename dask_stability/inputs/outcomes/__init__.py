"""What a model predicts. A new kind is a subclass of `Outcome`, and a line in ``OUTCOMES``."""

from typing import Any

from dask_stability.errors import InputError, check_option
from dask_stability.inputs.outcomes.base import Outcome
from dask_stability.inputs.outcomes.censored import RiskAtHorizon
from dask_stability.inputs.outcomes.classes import Labels, Margins, Probabilities, Rankings
from dask_stability.inputs.outcomes.numbers import Numbers

__all__ = [
    "OUTCOMES",
    "Labels",
    "Numbers",
    "Outcome",
    "Probabilities",
    "Rankings",
    "RiskAtHorizon",
    "kind_for",
    "method_name",
]

OUTCOMES: tuple[type[Outcome], ...] = (
    Numbers,
    Labels,
    Probabilities,
    Margins,
    Rankings,
    RiskAtHorizon,
)


def method_name(method: Any) -> str:
    """A ``prediction_method`` as a store keeps it."""
    if callable(method):
        return "callable"
    check_option(
        "prediction_method",
        method,
        dict.fromkeys(name for kind in OUTCOMES for name in kind.methods if name != "callable"),
    )
    return str(method)


def kind_for(task: str, method: str) -> type[Outcome]:
    """The kind of outcome that a task and the name of a prediction method ask for."""
    for kind in OUTCOMES:
        if kind.task == task and method in kind.methods:
            return kind
    raise InputError(
        f"prediction_method={method!r} needs a classifier and task='categorical', but the task is "
        f"{task!r}. Use prediction_method='predict'."
    )
