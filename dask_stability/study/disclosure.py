"""What may be shown of a model, and the masking of the rest in failures and warnings."""

import inspect
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from enum import Enum, auto
from functools import cached_property, lru_cache
from numbers import Number
from typing import Any

import numpy as np
import pandas as pd
from pandas.api.extensions import ExtensionArray
from scipy import sparse

from dask_stability.errors import KILLED, StabilityError
from dask_stability.study import fingerprint
from dask_stability.study.fingerprint import (
    CREDENTIAL,
    describe,
    digest,
    is_users,
    join,
    without_secrets,
)
from dask_stability.study.plan import CaughtWarning

#: Of a hidden value's digest. So few that countless texts share each, and a search cannot
#: single out the secret. The one change in 65,536 that they miss is left to a replay.
_DIGITS = 4
_LONGEST_TITLE = 500  # characters; enough for a pipeline of several steps
_LONGEST_PHRASE = 70  # characters; enough for a class with its module
#: A store that was begun in format 1 may have question marks for the digits.
_HIDDEN = re.compile(rf"<\w+ [0-9a-f?]{{{_DIGITS}}}>")
_DIGEST = re.compile(r"(?:(\w+) )?[0-9a-f]{32}")
#: An option is one short word. Paths, addresses and sentences are not.
_OPTION = re.compile(r"'[\w:,()*+-]{0,40}'")
#: Their objects' text parameters choose among the library's own options.
_MODEL_LIBRARIES = {
    *("catboost", "dask_stability", "imblearn", "lifelines", "lightgbm", "scipy", "sklearn"),
    *("sksurv", "statsmodels", "xgboost"),
}
#: These take any keyword, so only some of their parameters are known to be options.
_TAKE_ANY_KEYWORD = {"lightgbm", "xgboost"}
_BOOSTING_OPTIONS = {
    *("booster", "boosting", "boosting_type", "data_sample_strategy", "device", "device_type"),
    *("grow_policy", "importance_type", "monotone_constraints", "multi_strategy", "objective"),
    *("normalize_type", "sample_type", "sampling_method", "tree_learner", "tree_method"),
}


class _Holds(Enum):
    """What a place in a model is known to hold."""

    ANYTHING = auto()
    OPTION = auto()
    NAMES = auto()  # of steps, columns or metrics, in lists of any depth
    SETTINGS = auto()  # a mapping from classes, steps or methods to options
    GRID = auto()  # a search's param_grid
    GRID_VALUES = auto()  # its list for one parameter
    GRID_VALUE = auto()  # one item of that list
    CELL = auto()  # a candidate's mapping from parameters to values


#: The parameters of libraries that hold something other than an option.
_PARAMETERS = {
    name: holds
    for holds, names in {
        _Holds.NAMES: "steps transformers transformer_list estimators categorical_features "
        "scoring metric eval_metric _response_method token_pattern transform_input",
        _Holds.SETTINGS: "class_weight transformer_weights _sklearn_output_config",
        _Holds.GRID: "param_grid param_distributions",
        _Holds.ANYTHING: "constant fill_value missing_values memory",
    }.items()
    for name in names.split()
}
_IN_A_LIST = {
    _Holds.NAMES: _Holds.NAMES,
    _Holds.GRID: _Holds.GRID,
    _Holds.GRID_VALUES: _Holds.GRID_VALUE,
}


def shown(description: Mapping[str, str], *, is_cell: bool = False) -> dict[str, str]:
    """The description with each part that is not known to be harmless as ``<type digest>``."""
    found: dict[str, str] = {}
    children = defaultdict[str, dict[str, str]](dict)  # by path, the paths beneath it by name
    for path in filter(None, description):
        parent = path.rpartition(".")[0]
        while parent and parent not in description:  # a key may hold dots
            parent = parent.rpartition(".")[0]
        children[parent][path.removeprefix(f"{parent}.") if parent else path] = path

    def visit(path: str, holds: _Holds) -> None:
        text = description[path]
        inside = {child: _inside(text, holds, name) for name, child in children[path].items()}
        if None not in inside.values() and _is_harmless(text, holds):
            found[path] = text
            for child, its_own in inside.items():
                visit(child, its_own or _Holds.ANYTHING)
            return
        paths = [path]
        for each in paths:  # grows, to everything beneath the path
            paths += children[each].values()
        content = {each[len(path) :]: description[each] for each in paths}
        found[path] = f"<{_kind(text)} {short_digest(content)}>"

    if "" in description:
        visit("", _Holds.CELL if is_cell else _Holds.OPTION)
    return found


def public(value: Any, user_modules: set[str] | None = None) -> dict[str, str]:
    """Describe a value for a store. Where a part is hidden, ``user_modules`` asks for a replay."""
    found = shown(describe(value, user_modules))
    if user_modules is not None and hides_something(found):
        user_modules.add(fingerprint.UNSEEN)
    return found


def short_digest(value: Any) -> str:
    """All that a store may keep of something that may hold a secret."""
    return digest(value)[:_DIGITS]


def is_hidden(text: str) -> bool:
    return text == CREDENTIAL or bool(_HIDDEN.fullmatch(text))


def hides_something(description: Mapping[str, str]) -> bool:
    return any(map(is_hidden, description.values()))


def _is_harmless(text: str, holds: _Holds) -> bool:
    """Whether an entry's own text may be shown. Its parts are judged separately."""
    if _DIGEST.fullmatch(text):
        return False
    if text == CREDENTIAL or text.startswith("dtype(") or not ("'" in text or '"' in text):
        return True
    if holds in (_Holds.NAMES, _Holds.GRID_VALUE):
        return "://" not in text
    return holds is not _Holds.ANYTHING and bool(_OPTION.fullmatch(text))


def _inside(text: str, holds: _Holds, name: str) -> _Holds | None:
    """What the part ``name`` of an entry holds, or None if even that name may be data."""
    if text.endswith(" items"):
        return _IN_A_LIST.get(holds, _Holds.ANYTHING)
    if text == "mapping" and holds is _Holds.CELL:
        own = _PARAMETERS.get(name.rpartition("__")[2], _Holds.ANYTHING)
        return _Holds.GRID_VALUE if own is _Holds.ANYTHING else own
    if text == "mapping":
        return {_Holds.SETTINGS: _Holds.OPTION, _Holds.GRID: _Holds.GRID_VALUES}.get(holds)
    if not name.isidentifier():
        return None
    if (library := text.partition(".")[0]) in _MODEL_LIBRARIES:
        is_option = library not in _TAKE_ANY_KEYWORD or name in _BOOSTING_OPTIONS
        return _PARAMETERS.get(name, _Holds.OPTION if is_option else _Holds.ANYTHING)
    return _Holds.ANYTHING if is_users(text) else None


def _kind(text: str) -> str:
    if match := _DIGEST.fullmatch(text):
        return match[1] or "str"
    if match := re.match(r"(\w*)[('\"]", text):
        return {"": "str", "b": "bytes"}.get(match[1], match[1])
    return "dict" if text == "mapping" else re.sub(r"\W", "", text.rpartition(".")[2])


def spell(value: Any, description: Mapping[str, str] | None = None, path: str = "") -> str:
    """A ``repr`` in the style of scikit-learn's, with hidden parts as ``<type digest>``."""
    description = public(value) if description is None else description
    return shortened(_spelled(value, description, path), _LONGEST_TITLE)


def _spelled(value: Any, description: Mapping[str, str], path: str) -> str:
    text = description.get(path, "...")
    if is_hidden(text) or text in ("...", "cycle") or fingerprint.scalar(value):
        return text
    if inspect.isclass(value) or inspect.isroutine(value) or isinstance(value, np.ufunc):
        return text.rpartition(".")[2]
    parts = fingerprint.parts(value)

    def part(name: Any) -> str:
        return _spelled(parts[name], description, join(path, name))

    if isinstance(value, Mapping):
        pairs = (f"{k!r}: {part(name)}" for k, name in zip(value, parts, strict=False))
        return "{" + ", ".join(pairs) + "}"
    if isinstance(value, list | tuple):
        items = ", ".join(map(part, parts))
        if isinstance(value, list):
            return f"[{items}]"
        return f"({items},)" if len(value) == 1 else f"({items})"
    changed = [name for name in sorted(parts) if _is_set(value, name, parts[name])]
    return f"{text.rpartition('.')[2]}({', '.join(f'{name}={part(name)}' for name in changed)})"


def _is_set(owner: Any, name: str, value: Any) -> bool:
    """Whether this is an argument of the object's, with another value than its default."""
    defaults = _defaults(owner.__class__)
    if name not in defaults:  # XGBoost's are behind **kwargs, and None or NaN unless set
        is_argument = hasattr(owner, "get_params") and not name.startswith("_")
        return is_argument and fingerprint.scalar(value) not in ("None", "nan")
    return type(value) is not type(defaults[name]) or describe(value) != describe(defaults[name])


@lru_cache(maxsize=256)  # bounded, as a notebook makes new classes without end
def _defaults(kind: Any) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for base in reversed(kind.__mro__):
        if inspect.isfunction(init := vars(base).get("__init__")):
            found |= {name: p.default for name, p in inspect.signature(init).parameters.items()}
    return found


def shortened(text: str, length: int = _LONGEST_PHRASE) -> str:
    return text if len(text) <= length else text[: length - 3] + "..."


def differences(name: str, stored: Mapping[str, str], given: Mapping[str, str]) -> list[str]:
    """A phrase for each difference of two descriptions. Parts of what differs are passed over."""
    found: dict[str, str] = {}
    for path in dict.fromkeys([*stored, *given]):
        old, new = stored.get(path, "absent"), given.get(path, "absent")
        if old == new:
            continue
        steps = path.split(".")
        if any(".".join(steps[:n]) in found for n in range(len(steps))):
            continue
        subject = f"{name} ({shortened(path)})" if path else name
        if is_hidden(old) and new.endswith(f".{old[1:].partition(' ')[0]}"):
            found[path] = ""  # format 2 hid a FunctionModel whole; all its refits will be replayed
        elif {old, new} == {"None", "absent"} and not path:  # an array has only parts
            found[path] = f"{name} was {'not ' * (old == 'None')}given"
        elif re.search(r"[0-9a-f]{32}", old + new) or (is_hidden(old) and is_hidden(new)):
            found[path] = f"{subject} differs"
        else:
            found[path] = f"{subject} was {shortened(old)}, is {shortened(new)}"
    return list(filter(None, found.values()))


_MASK = "***"
_WORD = re.compile(r"[^\W_]+")
#: Services quote as little as the last four characters of a key. Shorter runs are in any word.
_RUN = 4
#: These tell nothing of a value, and are often the whole cause of a failure.
_HARMLESS = "nan", "inf", "none", "true", "false"
_LONGEST_CAUSE = 1000  # characters; a record keeps one for every refit that failed


class Redactor:
    """Masks each word that is a word of a hidden value, or shares a run of characters with one.

    Numbers are printed in too many ways to be matched, so hidden numbers mask every number.
    """

    def __init__(self, *values: Any) -> None:
        self._values = values
        self._verdicts = dict.fromkeys(_HARMLESS, False)

    def __call__(self, text: str) -> str:
        return _WORD.sub(self._masked, without_secrets(text))

    def _masked(self, match: re.Match[str]) -> str:
        word = match[0].casefold()
        if word not in self._verdicts:  # a search of a large table is slow, and texts recur
            words, has_numbers = self._hidden
            runs = [word[at : at + _RUN] for at in range(len(word) - _RUN + 1)] or [f" {word} "]
            is_number = has_numbers and word[0].isdigit()
            self._verdicts[word] = is_number or any(run in words for run in runs)
        return _MASK if self._verdicts[word] else match[0]

    @cached_property
    def _hidden(self) -> tuple[str, bool]:
        """The hidden words between spaces, and whether any number is hidden."""
        words: set[str] = set()
        has_numbers = False
        for value in self._values:
            for part in _hidden_parts(value, public(value), ""):
                for item in _items(part, {}):
                    has_numbers |= isinstance(item, Number) and not isinstance(item, bool)
                    words.update(_WORD.findall(f"{item} {item!r}".casefold()))
        return f" {' '.join(words)} ", has_numbers


def redacted(caught: set[str], redact: Redactor) -> set[str]:
    """The texts of caught warnings, with hidden values masked in their messages."""
    parsed = map(CaughtWarning.parse, caught)
    return {each._replace(message=redact(each.message)).text for each in parsed}


def cause_of(error: Exception, redact: Redactor) -> str:
    """Say why a fit failed, in words that a store or a report may hold."""
    kind = "" if isinstance(error, StabilityError) else f"{type(error).__name__}: "
    text = str(error) if str(error) == KILLED else redact(str(error))
    return (kind + text)[:_LONGEST_CAUSE]


def _hidden_parts(value: Any, description: dict[str, str], path: str) -> Iterator[Any]:
    text = description.get(path)
    if text is None or is_hidden(text):
        yield value
    elif text != "cycle" and not fingerprint.scalar(value):
        for name, part in fingerprint.parts(value).items():
            yield from _hidden_parts(part, description, join(path, name))


def _items(value: Any, seen: dict[int, Any]) -> Iterator[Any]:
    """Every text, key and number in a value. One number stands for a whole array of them."""
    if isinstance(value, str | bytes | Number):
        yield value
    elif value is not None and id(value) not in seen:
        seen[id(value)] = value  # held, or a temporary's id would be used again
        for part in _contents(value):
            yield from _items(part, seen)


def _contents(value: Any) -> list[Any]:
    if isinstance(value, pd.DataFrame):
        return [column for _, column in value.items()]
    if isinstance(value, pd.Series):
        return [value.array, value.index]
    if isinstance(value, np.ndarray | pd.Index | ExtensionArray):
        array = np.asarray(value)
        return [0] if array.dtype.kind in "biufcmM" else array.ravel().tolist()
    if sparse.issparse(value):
        return [0]
    if isinstance(value, set | frozenset | list | tuple):
        return list(value)
    if fingerprint.scalar(value) or isinstance(value, fingerprint.SPELLED_BY_REPR):
        return [str(value)]
    parts = fingerprint.parts(value)
    return [*map(str, parts), *parts.values()]
