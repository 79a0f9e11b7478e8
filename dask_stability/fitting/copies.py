"""Which models are harmed by the copies of a row that a bootstrap resample holds.

A model that holds some of its rows out, or compares a row with its neighbours, meets that row's
copies. It then fits a resample otherwise than it would a real sample, and instability comes out
up to three times too high. `inner_cv` keeps copies together wherever a ``cv`` parameter allows.
The parts named here have no such parameter, and get half-samples, which hold no copies.
"""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor

from dask_stability.study.fingerprint import is_users, join
from dask_stability.study.function_model import FunctionModel
from dask_stability.study.parts import extend, nested
from dask_stability.study.resampling.base import MOST_ROWS_UNSTOPPED

_CLASS = re.compile(r"[a-z]\w*(\.\w+)*\.[A-Z]\w*")
#: The search, any position in its list of grids, and the parameter's own name.
_IN_A_GRID = re.compile(r"(.*?)param_(?:grid|distributions)\.(\d+\.)?(?:\w+__)?(\w+)(?:\.\d+)?")
_SAMPLERS = "imblearn.over_sampling.", "imblearn.under_sampling.", "imblearn.combine."
_SAMPLERS_WITHOUT_NEIGHBOURS = "RandomOverSampler", "RandomUnderSampler", "ClusterCentroids"
#: A model within these alone gives its own predictions, and nothing else reads its probabilities.
_HAND_ON = "Pipeline", "GridSearchCV", "RandomizedSearchCV"
#: These modules of scikit-learn compare rows in ways that harm some uses and not others.
_COMPARE_ROWS = (
    *("sklearn.feature_selection._mutual_info", "sklearn.gaussian_process", "sklearn.manifold"),
    *("sklearn.neighbors._graph", "sklearn.neighbors._nca", "sklearn.semi_supervised"),
)


class _Described:
    """A model as `fingerprint` describes it, which is also all that a store knows of one."""

    def __init__(self, description: Mapping[str, str]) -> None:
        self.entries = description
        self.classes = {path: text for path, text in description.items() if _CLASS.fullmatch(text)}
        matches = (_IN_A_GRID.fullmatch(path) for path in description)
        self.in_grids = [m for m in matches if m and not description[m[0]].endswith(" items")]

    def name(self, part: str) -> str:
        return self.classes[part].rpartition(".")[2]

    def around(self, part: str) -> list[str]:
        """The paths of the parts that contain this one."""
        return [o for o in self.classes if o != part and part.startswith(join(o, ""))]

    def having(self, parameter: str) -> list[str]:
        return [part for part in self.classes if join(part, parameter) in self.entries]

    def values(self, part: str, parameter: str) -> set[str]:
        """Those that the parameter may have in a fit: its own, or those that a search tries."""
        if (own := self.entries.get(join(part, parameter))) is None:
            return set()
        tried = [m for m in self.in_grids if m[3] == parameter and part.startswith(m[1])]
        # Of a list of grids, some may leave it as it is; and of two parts, a grid may mean either.
        is_always_set = any(not m[2] for m in tried) and self.having(parameter) == [part]
        return {self.entries[m[0]] for m in tried} | (set() if is_always_set else {own})


def known_leaks(description: Mapping[str, str], *, n_rows: int, method: str) -> list[str]:
    """Name the parts of a described model that are known to meet their rows' copies.

    ``method`` is the name of the audit's prediction method.
    """
    model, found = _Described(description), []
    for part, full_name in model.classes.items():
        is_frozen = "FrozenEstimator" in map(model.name, model.around(part))
        if not (is_frozen or is_users(full_name)):
            found += [f"{what} {model.name(part)}" for what in _leaks(model, part, n_rows, method)]
    return list(dict.fromkeys(found))


def _leaks(model: _Described, part: str, n_rows: int, method: str) -> Iterator[str]:
    full_name, name = model.classes[part], model.name(part)
    if _stops_early(model, part, n_rows):
        yield "early stopping in"
    if model.values(part, "probability") - {"False", "'deprecated'"}:
        is_final = all(model.name(outer) in _HAND_ON for outer in model.around(part))
        if not (is_final and method in ("predict", "decision_function")):
            yield "the calibration of probabilities in"
    if full_name.startswith("catboost."):
        yield "the ordered statistics of"
    if full_name.startswith(_SAMPLERS) and name not in _SAMPLERS_WITHOUT_NEIGHBOURS:
        yield "the comparison of rows in"
    if name == "RandomOverSampler" and set(model.having("cv")) - set(model.around(part)):
        yield "a split of the rows that come from"  # whose own copies cannot be told from ours
    if any(text.startswith("scipy.stats.") for text in model.values(part, "cv")):
        yield "the random number of folds in"


def _stops_early(model: _Described, part: str, n_rows: int) -> bool:
    """Whether it holds rows out to tell when to stop."""
    if not model.values(part, "validation_fraction") - {"None"}:
        return False
    if not (switches := model.values(part, "early_stopping")):
        return bool(model.values(part, "n_iter_no_change") - {"None"})
    may_gain_rows = "RandomOverSampler" in map(model.name, model.classes)
    is_large = n_rows * (2 if may_gain_rows else 1) > MOST_ROWS_UNSTOPPED
    return bool(switches - {"False"} - (set() if is_large else {"'auto'"}))


def searches_folds(description: Mapping[str, str]) -> bool:
    """Whether a search's grid sets the ``cv`` of one of its steps."""
    return any(match[3] == "cv" for match in _Described(description).in_grids)


def may_leak(estimator: Any) -> bool:
    """Whether some part learns from the rows by code of which only a trial can tell."""
    return any(map(_is_opaque, nested(estimator)))


def _is_opaque(part: Any) -> bool:
    """A plain function that only transforms, selects columns or scores cannot meet a copy."""
    if isinstance(part, FunctionModel) or type(part).__name__ == "FunctionSampler":
        return True
    if (ranks_columns := getattr(part, "score_func", None)) is not None:
        module = getattr(getattr(ranks_columns, "func", ranks_columns), "__module__", None) or ""
    elif hasattr(part, "fit") and not isinstance(part, type):
        module = type(part).__module__
    else:
        return False
    return is_users(module) or module.startswith(_COMPARE_ROWS)


class _StopsAsAtFullSize:
    """Decides ``early_stopping="auto"`` by the size of the full sample, not that of its half."""

    stands_for: float
    early_stopping: Any

    def fit(self, X: Any, y: Any, sample_weight: Any = None, **params: Any) -> Any:
        if self.early_stopping == "auto":
            self.early_stopping = round(len(y) * self.stands_for) > MOST_ROWS_UNSTOPPED
        return super().fit(X, y, sample_weight=sample_weight, **params)  # type: ignore[misc]


def stop_as_at_full_size(model: Any, stands_for: float) -> None:
    """Have an unfitted model's parts stop early on a half-sample if they would on all rows."""
    for part in nested(model):
        if isinstance(part, HistGradientBoostingClassifier | HistGradientBoostingRegressor):
            extend(part, _StopsAsAtFullSize, stands_for=stands_for)
