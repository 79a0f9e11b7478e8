"""Which class is the event: the one that risks, thresholds and net benefit are about."""

from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np
import xarray as xr

from dask_stability.errors import InputError
from dask_stability.inputs.labels import as_class, conventional_event


class Source(IntEnum):
    """How the event is known, from least sure to most."""

    UNKNOWN = 0
    CONVENTION = 1
    ORDER = 2  # the last level of an ordered Categorical
    DECLARED = 3  # by ``event=``
    CHOSEN = 4  # by ``class_label=``, or by selecting one class


class Event(NamedTuple):
    """An audit's event. If it is unknown, ``label`` is the last of two classes, or None of more."""

    label: Any
    source: Source
    classes: list[Any]

    def required(self, result: str = "") -> Any:
        """Return the label; ``result`` names one for which the last of two will not do."""
        if self.label is None:
            raise InputError(
                f"The audit has more than two classes. Pass class_label=, one of {self.classes}."
            )
        if result and self.source == Source.UNKNOWN:
            raise InputError(
                f"{result} depends on which class is the event, and the labels {self.classes} do "
                "not say. Pass class_label= here, or event= to bootstrap_predictions."
            )
        return self.label


def n_classes(audit: xr.Dataset) -> int:
    """How many classes the run had, whichever of them are selected."""
    return int(audit["bootstrap"].attrs.get("n_classes", audit["classes"].size))


def event_of(audit: xr.Dataset, class_label: Any = None) -> Event:
    """Return the event of an audit of a classifier."""
    classes = np.atleast_1d(audit["classes"].values).tolist()
    if class_label is not None:
        return Event(as_class("class_label", class_label, classes), Source.CHOSEN, classes)
    if len(classes) == 1:
        return Event(classes[0], Source.CHOSEN, classes)
    if "event" in audit.coords and (label := audit["event"].item()) in classes:
        source = Source.ORDER if audit["event"].attrs.get("by") == "order" else Source.DECLARED
        return Event(label, source, classes)
    if n_classes(audit) > 2:
        return Event(None, Source.UNKNOWN, classes)
    if (label := conventional_event(classes)) is not None:
        return Event(label, Source.CONVENTION, classes)
    return Event(max(classes), Source.UNKNOWN, classes)
