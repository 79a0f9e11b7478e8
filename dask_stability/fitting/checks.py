"""Trial fits that show whether refits of the user's own code would be that model on those rows."""

import inspect
from copy import deepcopy
from typing import TYPE_CHECKING, Any

import numpy as np

from dask_stability.errors import InputError
from dask_stability.fingerprint import describe
from dask_stability.fitting.agreement import agree
from dask_stability.fitting.base import Fits
from dask_stability.inputs.parts import fresh, plain_parts
from dask_stability.plan import Array
from dask_stability.resampling.base import Draw

if TYPE_CHECKING:
    from dask_stability.fitting.refit import Refit


def check_starts_afresh(refit: "Refit", first: Fits) -> None:
    """An object with no ``get_params`` is copied with whatever it has learnt, so look for that."""
    rebuilt = {id(part): (part, _rebuilt(part)) for part in plain_parts(refit.estimator)}
    doubtful = [part for part, new in rebuilt.values() if describe(part) != describe(new)]
    if not doubtful:
        return
    [everyone] = first.draws
    half = _reordered(everyone, share=0.5)
    if all(new is not None for _, new in rebuilt.values()):
        # A new object knows nothing of the other half, where a fitted one might.
        blank = deepcopy(refit.estimator, {key: new for key, (_, new) in rebuilt.items()})
        given = _predictions(refit, fresh(refit.estimator), half)
        starts_afresh = agree(given, _predictions(refit, blank, half))
    else:
        used = refit.fit_model(half)
        starts_afresh = agree(first.predictions[0], _predictions(refit, used, everyone))
    if not starts_afresh:
        name = type(doubtful[0]).__name__
        raise InputError(
            f"This {name} has no get_params, so each refit would start from a copy of it. It "
            "seems to be fitted already, or changed since it was made, and its fit does not start "
            f"afresh. Pass a function that builds the model, such as lambda: {name}(...)."
        )


def _rebuilt(part: Any) -> Any:
    """A new object from the attributes that are named like its arguments, or None."""
    try:
        names = inspect.signature(type(part)).parameters
        return type(part)(**{name: getattr(part, name) for name in names if hasattr(part, name)})
    except Exception:
        return None


def check_ignores_labels(refit: "Refit", first: Fits) -> None:
    """A resample gets new row labels, so a model that reads them would read other rows'."""
    shuffled, original = _reordered(first.draws[0], share=1.0), first.predictions[0]

    def attempt(*, keeps_labels: bool) -> Array | None:
        try:
            return _predictions(refit, fresh(refit.estimator), shuffled, keeps_labels=keeps_labels)
        except Exception:
            return None

    relabelled = attempt(keeps_labels=False)
    if relabelled is not None and agree(original, relabelled):
        return
    labelled = attempt(keeps_labels=True)
    if labelled is None or (
        relabelled is not None and _gap(relabelled, original) <= _gap(labelled, original)
    ):
        return
    again = attempt(keeps_labels=True)
    if again is not None and agree(labelled, again):  # so chance does not explain it
        raise InputError(
            "The model reads the index of X_train, but a resample repeats rows, so its fit gets a "
            "new index. Put what the model needs into a column, as X_train.reset_index() does."
        )


def _reordered(everyone: Draw, *, share: float) -> Draw:
    n_rows = len(everyone.rows)
    rows = np.random.default_rng(0).permutation(n_rows)[: int(np.ceil(share * n_rows))]
    return everyone._replace(rows=rows, counts=np.bincount(rows, minlength=n_rows))


def _predictions(refit: "Refit", model: Any, draw: Draw, **options: bool) -> Array:
    return refit.predict(refit.fit_in_place(model, draw, **options), draw)


def _gap(first: Array, second: Array) -> float:
    return float(np.abs(np.subtract(first, second, dtype=np.float64)).mean())
