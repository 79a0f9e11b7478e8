"""The form in which a fit shows its attributes."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from dask_stability.study.plan import Array

#: The words that ``record`` takes. Each is also a field of `Attributes`.
KINDS = COEFFICIENTS, IMPORTANCES, BEST_PARAMS, SPLITS = (
    "coefficients",
    "importances",
    "best_params",
    "splits",
)

#: Of a table's columns, in order.
Names = tuple[str, ...]


class Tree(NamedTuple):
    """A decision tree's nodes, the root first, and the leaf that each point falls in."""

    column: Array  # negative at a leaf
    threshold: Array
    left: Array
    right: Array
    leaves: Array


class Attributes(NamedTuple):
    """Whatever was not asked for, or cannot be given, is None."""

    names: Names | None = None  # of the columns that the final model was given
    coefficients: Array | None = None  # a row for each class or output, or only one
    classes: Array | None = None  # that the fit knows
    importances: Array | None = None
    best_params: Mapping[str, Any] | None = None
    splits: Tree | None = None

    def has(self, kinds: Iterable[str]) -> bool:
        return all(getattr(self, kind) is not None for kind in kinds)
