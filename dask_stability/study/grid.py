"""Parameter grids: their cells, as a plan's candidates and as a result's coordinates."""

import ast
import inspect
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from math import prod
from typing import Any

import numpy as np

from dask_stability.errors import InputError, check_count
from dask_stability.study.disclosure import Redactor, hides_something, public, shown, spell
from dask_stability.study.fingerprint import UNSEEN, describe, digest
from dask_stability.study.plan import Candidate

#: The one key in the cell of a model that was given by name. No parameter can be called so.
NAME = "<name>"
_MOST_CELLS = 100_000  # the driver builds every cell, so a slip in a grid would exhaust its memory


def expand(param_grid: Any) -> list[dict[str, Any]]:
    """Return the cells in scikit-learn's order; None, or ``[{}]``, is one that sets nothing."""
    from sklearn.model_selection import ParameterGrid

    if param_grid is None:
        return [{}]
    try:
        grid = ParameterGrid(param_grid)
    except (TypeError, ValueError) as error:
        # All that a malformed grid holds is hidden, apart from the names of its parameters.
        parts = param_grid if isinstance(param_grid, list) else [param_grid]
        values = [list(part.values()) if isinstance(part, dict) else [part] for part in parts]
        cause = Redactor(*values)(str(error))
        raise InputError(
            f"param_grid must map names to non-empty lists of values. {cause}"
        ) from None
    if not len(param_grid):
        raise InputError("param_grid is empty. Name at least one parameter.")
    n_cells = sum(prod(map(len, part.values())) for part in grid.param_grid)  # len() may overflow
    check_count("The number of cells in param_grid", n_cells, 1, _MOST_CELLS)
    return list(grid)


def with_params(estimator: Any, params: Mapping[str, Any]) -> Any:
    """Return an unfitted copy with the parameters of one cell."""
    from dask_stability.study.parts import fresh  # which imports scikit-learn, slowly

    if not params:
        return fresh(estimator)
    try:
        # Values may be estimators that other cells share, and that this cell then changes.
        return fresh(estimator).set_params(**fresh(dict(params)))
    except (ValueError, TypeError, AttributeError) as error:
        cause = Redactor(estimator, *params.values())(str(error))
        raise InputError(f"param_grid does not suit {type(estimator).__name__}. {cause}") from None


def candidates(
    cells: Sequence[Mapping[str, Any]], estimators: Sequence[Any]
) -> tuple[tuple[Candidate, ...], tuple[frozenset[str], ...]]:
    """Describe each cell; and name, for each, the modules whose code a description cannot see."""
    seen: Counter[str] = Counter()
    described, modules = [], []
    for cell, estimator in zip(cells, estimators, strict=True):
        values = shown(describe(cell), is_cell=True)
        unseen = {UNSEEN} if hides_something(values) else set()
        key = digest(values)
        seen[key] += 1  # two lambdas look alike
        params = {name: spell(value, values, name) for name, value in cell.items()}
        settings = ", ".join(f"{name}={text}" for name, text in params.items())
        if NAME in cell:
            params, settings, key = dict(cell), cell[NAME], digest(cell)
            unseen = set()
        model = public(estimator, unseen)
        described.append(
            Candidate(
                key=f"{key}.{seen[key]}",
                params=params,
                model=model,
                title=settings or spell(estimator, model),
            )
        )
        modules.append(frozenset(unseen))
    return tuple(described), tuple(modules)


def title(model: Any) -> str:
    """Name an estimator, or the factory of one."""
    if model is None or isinstance(model, Mapping):
        return "each candidate's own"
    return model.__name__ if inspect.isroutine(model) else spell(model)


def coordinates(cells: Sequence[Candidate], taken: Collection[str]) -> dict[str, Any]:
    """One coordinate per parameter; a name that the result already uses gains ``param_``."""
    if NAME in cells[0].params:
        names = np.array([cell.title for cell in cells], object)
        return {"candidate": names, "settings": ("candidate", names)}
    coords: dict[str, Any] = {"candidate": np.arange(len(cells))}
    for name in dict.fromkeys(name for cell in cells for name in cell.params):
        values = [literal(cell.params.get(name, "None")) for cell in cells]
        free_name = f"param_{name}" if name in {*taken, "candidate"} else name
        # Values of several types stay as they are: to scikit-learn, 1 is a count and 1.0 a share.
        is_one_plain_type = set(map(type, values)) in ({int}, {float}, {bool})
        coords[free_name] = "candidate", np.array(values, None if is_one_plain_type else object)
    coords["settings"] = "candidate", np.array([cell.title for cell in cells], object)
    return coords


def literal(text: str) -> Any:
    """The number, word, truth or None that a shown value spells; or else the text itself."""
    try:
        value = float(text) if text == "inf" else ast.literal_eval(text)
    except (ValueError, SyntaxError, RecursionError):
        return text
    return value if value is None or isinstance(value, bool | int | float | str) else text
