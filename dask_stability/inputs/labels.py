"""What the labels of classes say by themselves."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from dask_stability.errors import InputError

#: Pairs of labels that say by themselves that the second is the event.
_CONVENTIONS = ("0", "1"), ("0.0", "1.0"), ("false", "true"), ("no", "yes")


def conventional_event(classes: Sequence[Any]) -> Any:
    """The event among 0 and 1, False and True, or no and yes; None for any other labels."""
    by_spelling = {str(label).lower(): label for label in classes}
    for pair in _CONVENTIONS:
        if len(classes) == 2 and set(pair) == set(by_spelling):
            return by_spelling[pair[1]]
    return None


def as_class(name: str, label: Any, classes: list[Any]) -> Any:
    """Return the class that ``label`` equals, or refuse the argument ``name``."""
    if np.ndim(label) or label not in classes:
        raise InputError(f"{name} must be one of the classes {classes[:20]}; got {label!r}.")
    return classes[classes.index(label)]
