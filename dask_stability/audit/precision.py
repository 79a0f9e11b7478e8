"""Add refits until the Monte Carlo error is small enough."""

import warnings
from collections.abc import Callable
from math import ceil

import numpy as np
import xarray as xr

from dask_stability.errors import StabilityWarning
from dask_stability.reducers.instability import instability

_FIRST_LOOK = 50  # a standard error from fewer refits is too noisy to stop on
_GROWTH = 1.15  # from one look to the next, and so about the most by which a run overshoots
#: The size that an error foretells is noisy too, so a leap goes only this share of the way there,
#: and to at most this many times the present size.
_SHARE_OF_LEAP, _LONGEST_LEAP = 0.8, 4
_LEAST_REFITS = 3  # for a standard error of pairwise instability
_PAIRS = ("mape", "mape_standard_error"), ("pairwise_mean", "pairwise_standard_error")


def until_precise(audit_of: Callable[[int], xr.Dataset], precision: float, cap: int) -> xr.Dataset:
    """Look only at fixed sizes, chosen by the figures alone, so that every run stops alike."""
    size = min(_FIRST_LOOK, cap)
    while True:
        audit = audit_of(size)
        error = _relative_error(audit)
        if error <= precision or size == cap:
            break
        # Errors fall as the root of the size: skip the looks that plainly cannot succeed.
        aim = min(_SHARE_OF_LEAP * size * (error / precision) ** 2, _LONGEST_LEAP * size)
        size = ceil(size * _GROWTH)
        while size < aim:
            size = ceil(size * _GROWTH)
        size = min(size, cap)
    if error > precision:
        warnings.warn(
            f"precision={precision:g} was not reached: after {cap} refits the relative standard "
            f"error is {error:.3g}. Raise n_bootstrap; with a store, the run carries on.",
            StabilityWarning,
            stacklevel=4,
        )
    return audit.assign(precision_reached=error <= precision, relative_standard_error=error)


def _relative_error(audit: xr.Dataset) -> float:
    """The worst over both figures, all candidates and all outputs."""
    if audit.sizes["refit"] < _LEAST_REFITS:
        return np.inf
    figures = instability(audit, [name for pair in _PAIRS for name in pair]).compute()
    ratios = [
        figures[error] / figures[value].where(figures[value] > 0, 1) for value, error in _PAIRS
    ]
    return max(float(ratio.max()) for ratio in ratios)
