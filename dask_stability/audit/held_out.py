"""Set aside the validation rows on which a frontier scores its candidates."""

from dataclasses import replace

import numpy as np
from sklearn.model_selection import GroupShuffleSplit, train_test_split

from dask_stability.audit.data import AuditData
from dask_stability.errors import InputError
from dask_stability.inputs import tables
from dask_stability.plan import Array

_SPLIT_TRIES = 100  # as many as stable-cart makes, so that both arrive at the same split


def hold_out(data: AuditData, classes: Array | None, test_size: float, seed: int) -> AuditData:
    """Move some rows to ``X_eval``: whole clusters, or else rows stratified by ``classes``."""
    try:
        if data.clusters is None:
            rows = np.arange(len(data.y))
            train, test = train_test_split(
                rows, test_size=test_size, random_state=seed, stratify=classes
            )
        else:
            train, test = _split_groups(data.clusters, classes, test_size, seed)
    except ValueError as error:
        raise InputError(f"Cannot hold out test_size={test_size!r}: {error}") from None
    whole = data.for_model
    X, y, groups, weights, strata = (
        None if table is None else tables.take(table, train)
        for table in (whole.X, whole.y, data.clusters, data.weights, data.strata)
    )
    held = AuditData.check(
        X,
        y,
        X_eval=tables.take(whole.X, test),
        y_eval=tables.take(whole.y, test),
        groups=groups,
        weights=weights,
        strata=strata,
    )
    eval_weights = None if data.weights is None else data.weights[test]
    return replace(
        held, index=data.index[test], eval_weights=eval_weights, last_level=data.last_level
    )


def _split_groups(
    clusters: Array, classes: Array | None, size: float, seed: int
) -> tuple[Array, Array]:
    """Take the first split with every class on both sides, or failing that, in training."""
    n_classes = 0 if classes is None else len(np.unique(classes))
    fallback = None
    splitter = GroupShuffleSplit(_SPLIT_TRIES, test_size=size, random_state=seed)
    for train, test in splitter.split(clusters, groups=clusters):
        if classes is None:
            return train, test
        if len(np.unique(classes[train])) == n_classes:
            if len(np.unique(classes[test])) == n_classes:
                return train, test
            fallback = fallback or (train, test)
    if fallback is None:
        raise ValueError(
            "no split of the groups leaves every class for training. Pass X_eval and y_eval."
        )
    return fallback
