"""Describe data and models by content, so that a store can tell its own run from any other.

Pickles and Dask's tokens will not do: they change with memory layout, process or Python version,
and some collide. A description is a flat mapping from a path to a short text, so that a mismatch
can name what changed. It holds text in clear: only what `disclosure` makes of it may be shown.
"""

import datetime
import hashlib
import inspect
import json
import re
import sys
import sysconfig
from collections.abc import Mapping
from functools import partial
from pathlib import PurePath
from typing import Any

import numpy as np
import pandas as pd
from pandas.api.extensions import ExtensionArray, ExtensionDtype
from scipy import sparse

from dask_stability.study.plan import Array

#: Packages whose code is pinned by their version, so that a name says all.
_PINNED = {"builtins", "copyreg", "functools", "numpy", "pandas", "scipy", "sklearn"}
#: Others whose models do not depend on any state of their modules that a user would change.
_LIBRARIES = {
    *("catboost", "dask_stability", "imblearn", "lifelines", "lightgbm", "sksurv", "statsmodels"),
    *("xgboost", *_PINNED, *sys.stdlib_module_names),
}
#: Our own estimators, as stores name them. Moving a class must not make a stored run another.
_STORED_NAMES = {
    "dask_stability.study.function_model.FunctionModel": (
        "dask_stability.inputs.function_model.FunctionModel"
    ),
    "dask_stability.api.search.estimator.EnsembleSearchCV": (
        "dask_stability.search.estimator.EnsembleSearchCV"
    ),
}
#: Listed among a model's modules if it has fitted state or hidden values, so that it is replayed.
UNSEEN = "<unseen>"
#: Text under such a name is left out, so that a new key is no new model. `disclosure` hides more.
_SECRET_NAME = re.compile(
    r"secret|passw|credential|api_?key|access_?key|private_?key|authorization"
    r"|(^|[._])(token|auth|headers)($|\.)",
    re.IGNORECASE,
)
_URL_SECRET = re.compile(r"(?<=://)[^/\s]*@|(?<=[?&])[\w-]+=[^&\s'\"]*")
_IRRELEVANT = "n_jobs", "verbose"  # parameters that change no fit
_LONGEST_SCALAR = 200  # characters; a longer one is described by its digest
#: Stands for the text under a secret's name.
CREDENTIAL = "'<hidden>'"
#: Their state holds caches, or changes with the version of Python or pandas.
SPELLED_BY_REPR = (
    *(PurePath, datetime.date, datetime.time, datetime.timedelta),
    *(pd.Period, pd.Interval, pd.offsets.BaseOffset, ExtensionDtype),
)


def digest(value: Any) -> str:
    """A short SHA-256 of a buffer, or of anything that JSON can spell."""
    if not isinstance(value, bytes | np.ndarray):
        value = json.dumps(value, sort_keys=True).encode()
    return hashlib.sha256(value).hexdigest()[:32]


def is_users(module: str) -> bool:
    """Whether a module is the user's own, or of a library that we know nothing about."""
    return module.partition(".")[0] not in _LIBRARIES and module != UNSEEN


def is_editable(module: str) -> bool:
    """Whether a module is the user's own, and is Python source outside any installation."""
    path = getattr(sys.modules.get(module), "__dict__", {}).get("__file__")
    return is_users(module) and isinstance(path, str) and is_editable_file(path)


def is_editable_file(path: str) -> bool:
    is_installed = {"site-packages", "dist-packages"} & set(PurePath(path).parts)
    is_standard = path.startswith(sysconfig.get_path("stdlib"))
    return path.endswith(".py") and not (is_installed or is_standard)


def without_secrets(text: str) -> str:
    """Remove user names, passwords and query values from any URL in ``text``."""
    return _URL_SECRET.sub("", text) if "://" in text else text


def describe_data(table: Any) -> dict[str, str]:
    """Describe a table by shape, column names, types and values, whatever its memory layout."""
    if table is None:
        return {"": "None"}
    described = {"shape": str(table.shape)}
    if sparse.issparse(table):
        csr = table.tocsr(copy=True)
        csr.eliminate_zeros()
        csr.sort_indices()
        arrays = csr.data, csr.indices.astype(np.int64), csr.indptr.astype(np.int64)
        return described | {"values": digest([_digest_array(part) for part in arrays])}
    if isinstance(table, pd.DataFrame):
        described["column names"] = digest([repr(name) for name in table.columns])
        return described | {"values": digest([_digest_column(c) for _, c in table.items()])}
    return described | {"values": _digest_column(table)}


def _digest_column(column: Any) -> str:
    if isinstance(column.dtype, pd.CategoricalDtype):
        values = pd.Categorical(column)
        levels = _digest_column(values.categories)
        return digest([levels, bool(values.ordered), _digest_array(values.codes)])
    return _digest_array(np.asarray(column))


def _digest_array(array: Array) -> str:
    if array.dtype.names:  # field by field, as padding bytes are arbitrary
        return digest({name: _digest_array(array[name]) for name in array.dtype.names})
    if array.dtype.kind in "OUT":
        items = [
            item if type(item) is str else [scalar(item) or _describe_by_state(item)]
            for item in array.ravel().tolist()
        ]
        return digest([array.shape, items])
    flat = np.ascontiguousarray(array).reshape(-1)
    if flat.dtype.kind == "f" and (missing := np.isnan(flat)).any():
        flat = np.where(missing, np.nan, flat)  # NaN has many bit patterns
    return digest([array.shape, array.dtype.str, digest(flat.view(np.uint8))])


def scalar(value: Any) -> str | None:
    """The ``repr`` of a value that has no parts."""
    if isinstance(value, np.generic):
        value = value.item()
    if value is None or isinstance(value, bool | int | float | complex | str | bytes | slice):
        return repr(value)
    return repr(value) if isinstance(value, pd.Timestamp | np.dtype) or value is pd.NA else None


def describe(value: Any, user_modules: set[str] | None = None) -> dict[str, str]:
    """Describe a model or parameter. ``user_modules`` gains those that no version vouches for."""
    walk = _Walk(set() if user_modules is None else user_modules)
    walk.visit("", value)
    return walk.entries


def _describe_by_state(value: Any) -> dict[str, str]:
    """As `describe`, but indexes, paths and dates go by private state, as stored digests do."""
    walk = _Walk(set(), by_state=True)
    walk.visit("", value)
    return walk.entries


def parts(value: Any) -> Mapping[Any, Any]:
    """What a description has directly beneath a value that is not a scalar."""
    return _Walk(set()).open(value)[1]


def join(path: str, name: Any) -> str:
    return f"{path}.{name}" if path else str(name)


def scalar_entry(path: str, value: Any) -> str | None:
    """The entry of a value that has no parts, without any credential."""
    if isinstance(value, str | bytes) and _SECRET_NAME.search(path):
        return CREDENTIAL
    if (text := scalar(value)) is None:
        return None
    text = without_secrets(text)
    return text if len(text) <= _LONGEST_SCALAR else digest(text)


def plain_entry(value: Any, *, tables_only: bool = False) -> str | None:
    """The entry of an array or a table; or of an index, a path or a date, by its content."""
    if isinstance(value, np.ndarray | pd.DataFrame | pd.Series) or sparse.issparse(value):
        return f"array {digest(describe_data(value))}"
    if tables_only:
        return None
    # Equal values of these types may differ in their private state.
    if isinstance(value, pd.Index):
        return f"Index {digest([_digest_column(value), repr(list(value.names))])}"
    if isinstance(value, ExtensionArray):
        return f"array {digest([_digest_column(value), str(value.dtype)])}"
    if isinstance(value, pd.CategoricalDtype) and value.categories is not None:  # repr elides
        return f"dtype {digest([_digest_column(value.categories), bool(value.ordered)])}"
    if isinstance(value, PurePath):
        return f"Path {digest(value.as_posix())}"
    if isinstance(value, datetime.date | datetime.time):  # a time zone's repr may hold an address
        return f"date {digest([value.isoformat(), str(getattr(value, 'fold', 0))])}"
    if isinstance(value, SPELLED_BY_REPR):
        return f"{type(value).__name__} {digest(repr(value))}"
    return None


class _Walk:
    def __init__(self, user_modules: set[str], *, by_state: bool = False) -> None:
        self.entries: dict[str, str] = {}
        self.user_modules, self.by_state = user_modules, by_state
        self.ancestors: set[int] = set()

    def visit(self, path: str, value: Any) -> None:
        if text := scalar_entry(path, value):
            self.entries[path] = text
        elif id(value) in self.ancestors:
            self.entries[path] = "cycle"
        else:
            self.ancestors.add(id(value))
            self.entries[path], children = self.open(value)
            for name, child in children.items():
                self.visit(join(path, name), child)
            self.ancestors.remove(id(value))

    def _name(self, code: Any) -> str:
        module = getattr(code, "__module__", None) or "builtins"
        if module.partition(".")[0] not in _PINNED:
            self.user_modules.add(module)
        name = f"{module}.{getattr(code, '__qualname__', code.__name__)}"
        return _STORED_NAMES.get(name, name)

    def open(self, value: Any) -> tuple[str, Mapping[Any, Any]]:
        """Return a value's own entry, and the parts to describe beneath it."""
        if entry := plain_entry(value, tables_only=self.by_state):
            return entry, {}
        if isinstance(value, Mapping):
            return "mapping", {k if isinstance(k, str) else f"[{k!r}]": value[k] for k in value}
        if isinstance(value, list | tuple):
            return f"{len(value)} items", dict(enumerate(value))
        if isinstance(value, set | frozenset):
            return f"set {digest(sorted(digest(_describe_by_state(item)) for item in value))}", {}
        if isinstance(value, partial):
            return "partial", {"func": value.func, "args": value.args, "keywords": value.keywords}
        owner = getattr(value, "__self__", None) if inspect.isroutine(value) else None
        if owner is not None and not inspect.ismodule(owner):
            return self._name(value), {"self": owner}
        if inspect.isclass(value) or inspect.isroutine(value) or isinstance(value, np.ufunc):
            return self._name(value), {}
        name = self._name(type(value))
        is_fitted = hasattr(value, "get_params") and any(
            each.endswith("_") and not each.startswith("_") for each in vars(value)
        )
        if is_fitted or name.endswith(".FrozenEstimator"):
            # Fitted state is neither stable between processes nor ours to store. Like unpinned
            # code, it is checked by replaying a refit.
            self.user_modules.add(UNSEEN)
        return name, _state(value)


def _state(value: Any) -> Mapping[str, Any]:
    if hasattr(value, "get_params"):
        params = {k: v for k, v in value.get_params(deep=False).items() if k not in _IRRELEVANT}
        if isinstance(params.get("stop_words"), list):  # often made from a set, in no fixed order
            params["stop_words"] = set(params["stop_words"])
        # get_params omits what set_output and set_*_request chose.
        chosen = "_output_config", "_metadata_request"
        return params | {k: v for k, v in vars(value).items() if k.endswith(chosen)}
    if type(value).__module__.startswith("scipy.stats") and hasattr(value, "dist"):
        return {"name": value.dist.name, "args": value.args, "keywords": value.kwds}
    if isinstance(value, re.Pattern):
        return {"pattern": value.pattern, "flags": value.flags}
    if getattr(value, "__dict__", None):
        return vars(value)
    try:
        return {"state": value.__reduce_ex__(2)[1:3]}
    except (TypeError, ValueError):  # a lock, a connection, a pointer
        return {}
