"""Keep the names of rare categories out of a report, which is written to be shared.

A name is shown only if it is known to be common, so a store that lacks the counts shows none.
"""

import re
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from dask_stability.attributes.names import for_readers
from dask_stability.errors import KILLED, StabilityWarning
from dask_stability.study.rare import LEAST_ROWS, WITHHELD, common_values
from dask_stability.study.study import OF_A_TEST
from dask_stability.study.tables import conventional_event

_MAY_HOLD_CLASSES = {"classes", "event", "outcome", "original", "original_labels", "bootstrap"}
_MAY_HOLD_CLASSES |= {"cross_validated", "at_left_out_site"}
#: As a result lists a failure or a warning: any refit, the type, the message, and any count.
_PROBLEM = re.compile(r"(refit \d+: )?(?:(\w+): )?(.*?)( \(\d+ fits\))?", re.DOTALL)
#: A list of text in a model's title, unless it is a grid's values. The last may be cut short.
_NAMES = re.compile(r"(?<!': )\[(?:'[^']*'(?:, )?)+(?:\]|'?[^'\]]*\.\.\.$)")


def without_column_lists(title: str) -> str:
    """Hide the columns that a pipeline's title lists, as dummies are named after categories."""
    return _NAMES.sub("[...]", title)


def _stand_ins(names: Iterable[Any], common: Iterable[Any]) -> dict[Any, str]:
    """What to show for each name that is not common; numbered, so that two stay apart."""
    shown = set(common)
    rare = dict.fromkeys(name for name in names if name not in shown)
    return {name: f"{WITHHELD[:-1]} {number})" for number, name in enumerate(rare, 1)}


def column_names(audit: xr.Dataset, names: Iterable[Any]) -> list[str]:
    """Names of the model's columns, as a reader may see them."""
    names, attrs = list(names), audit.attrs
    every = [*np.ravel(audit.coords.get("feature", [])), *names]  # so that sections number alike
    stand_ins = _stand_ins(every, attrs.get("common_columns", []))
    short = for_readers(names, attrs.get("feature_prefixes", []))
    return [stand_ins.get(name, own) for name, own in zip(names, short, strict=True)]


def function_labels(audit: xr.Dataset, labels: Iterable[Any]) -> list[str]:
    """The labels of a recorded function's values, which may name any category in the data."""
    if audit.attrs.get("n_rare_categories") == 0:
        return list(map(str, labels))
    return column_names(audit, labels)


def note_on(audit: xr.Dataset, shown: Iterable[str]) -> list[str]:
    """Why some of these names are withheld, if any are."""
    if not any(WITHHELD[:-1] in name for name in shown):
        return []
    if "n_rare_categories" not in audit.attrs:
        return [
            "Names are withheld, as this store does not say which categories are rare. Repeat the "
            "call that made it, which adds that and no refit."
        ]
    return [f"A name is withheld where it may be that of a category of under {LEAST_ROWS} rows."]


def without_rare_classes(audit: xr.Dataset, class_label: Any) -> tuple[xr.Dataset, Any]:
    """The audit and the label, with rare classes renamed, unless they are numbers or yes and no."""
    classes = np.ravel(audit.coords.get("classes", [])).tolist()
    if not classes or not isinstance(classes[0], str) or conventional_event(classes):
        return audit, class_label
    observed = np.ravel(audit.get("outcome", []))
    common = audit.attrs.get("common_classes") or common_values(observed)
    if not (stand_ins := _stand_ins([*classes, *observed], common)):
        return audit, class_label
    rename = np.vectorize(lambda label: stand_ins.get(label, label), otypes=[object])
    options: dict[str, Any] = {"dask": "parallelized", "output_dtypes": [object]}
    audit = audit.copy()
    for name, variable in dict(audit.variables).items():
        if OF_A_TEST.sub("", str(name)) in _MAY_HOLD_CLASSES and variable.dtype.kind in "OUT":
            labels = variable.to_base_variable()
            audit[name] = xr.apply_ufunc(rename, labels, keep_attrs=True, **options)
        elif variable.attrs.get("favours") in stand_ins:
            audit[name] = audit[name].assign_attrs(favours=stand_ins[variable.attrs["favours"]])
    if np.isscalar(class_label):
        class_label = stand_ins.get(class_label, class_label)
    return audit, class_label


def point_labels(index: pd.Index, positions: Iterable[int]) -> list[str]:
    """The points' index labels. Text that repeats is a category, so a rare value is withheld."""
    levels = [index.get_level_values(number) for number in range(index.nlevels)]
    sizes: list[Mapping[Any, int]] = [
        Counter(level) if level.dtype.kind == "O" and not level.is_unique else {}
        for level in levels
    ]

    def label(at: int) -> str:
        least = min(of.get(level[at], LEAST_ROWS) for of, level in zip(sizes, levels, strict=True))
        return str(index[at]) if least >= LEAST_ROWS else f"{WITHHELD}, at position {at}"

    return list(map(label, positions))


def without_message(problem: str) -> str:
    """A failure or another library's warning by its type, as its message may quote any data."""
    match = _PROBLEM.fullmatch(problem)
    assert match is not None  # every part is optional
    refit, kind, message, count = match.groups("")
    if kind == StabilityWarning.__name__:
        return problem
    untyped = KILLED if message.startswith(KILLED.partition("(")[0]) else "refused by a check"
    return f"{refit}{kind or untyped}{count}"
