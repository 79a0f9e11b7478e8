"""The training and validation rows that every candidate of a search shares."""

import warnings
from numbers import Integral
from typing import Any

import numpy as np
from sklearn.model_selection import GroupKFold, StratifiedGroupKFold, check_cv

from dask_stability.errors import InputError
from dask_stability.study.disclosure import Redactor, spell
from dask_stability.study.parts import assign, fresh, is_open, seeds
from dask_stability.study.plan import Array
from dask_stability.study.sample import Sample


def make_splits(
    cv: Any, sample: Sample, clusters: Array | None, seed: int
) -> tuple[list[Array], Array]:
    """Return each split's training rows, and a mask of the rows that it holds out."""
    has_classes = sample.classes is not None
    try:
        if isinstance(cv, Integral) and clusters is not None:
            cv = (StratifiedGroupKFold if has_classes else GroupKFold)(cv)
        splitter = fresh(check_cv(cv, sample.target, classifier=has_classes))
        for path, value in seeds(splitter).items():  # a resumed run must meet the same splits
            if is_open(path, value):
                assign(splitter, path, seed)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The groups parameter is ignored")  # checked below
            pairs = list(splitter.split(sample.X, sample.target, clusters))
    except (TypeError, ValueError) as error:
        cause = Redactor(cv)(str(error))
        raise InputError(f"cv={spell(cv)} cannot split these data. {cause}") from None
    if not pairs:
        raise InputError("cv yields no split.")
    everyone, held_out = np.arange(sample.n_rows), np.zeros((len(pairs), sample.n_rows), bool)
    units = everyone if clusters is None else clusters
    for number, (train, validation) in enumerate(pairs):
        held_out[number, validation] = True
        if not held_out[number].any() or not len(everyone[train]):
            raise InputError(f"Split {number} of cv has an empty side.")
        if np.isin(units[train], units[validation]).any():
            what = "rows" if clusters is None else "groups; use a whole number or a group splitter"
            raise InputError(f"The two sides of split {number} of cv share {what}.")
    return [everyone[train] for train, _ in pairs], held_out
