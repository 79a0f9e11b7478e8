"""Take a model's hidden values out of texts that others wrote: failures and warnings."""

import re
from collections.abc import Iterator
from functools import cached_property
from numbers import Number
from typing import Any

import numpy as np
import pandas as pd
from pandas.api.extensions import ExtensionArray
from scipy import sparse

from dask_stability import fingerprint
from dask_stability.disclosure import is_hidden, public
from dask_stability.errors import KILLED, StabilityError
from dask_stability.fingerprint import join, without_secrets
from dask_stability.plan import CaughtWarning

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
