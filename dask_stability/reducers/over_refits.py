"""The centre and spread of scores over refits, which lie along the last axis but one."""

import numpy as np
from scipy.special import ndtri

from dask_stability.plan import Array

_TAIL = 0.1  # the central range leaves out this share of the refits on each side
#: Scores are wild if their standard deviation is this many times what their central range implies.
#: In simulations, the slopes of plain logistic regression with 30 events stayed below it.
_WILD = 3.0
#: Units are unlike if they differ by this factor. Logistic regression of pure noise has about 1.4.
_UNLIKE = 3.0
_MEDIAN_ERROR = np.sqrt(np.pi / 2)  # over that of a mean, for normal values
_TIED = 1e-12  # of the standard deviation: a central range so short is only rounding


def moments(scores: Array) -> tuple[Array, Array, Array]:
    """The mean, standard deviation and number of the scores that are defined."""
    defined = np.ma.masked_invalid(scores)
    mean, spread = defined.mean(axis=-2), defined.std(axis=-2, ddof=1)
    return mean.filled(np.nan), spread.filled(np.nan), defined.count(axis=-2)


def quantile(scores: Array, share: float) -> Array:
    """Of the scores that are defined. Unlike NumPy's, it is silent where there are none."""
    is_defined = np.isfinite(scores)
    ordered = np.sort(np.where(is_defined, scores, np.nan), axis=-2)
    place = share * np.maximum(is_defined.sum(axis=-2, keepdims=True) - 1, 0)
    below, above = (
        np.take_along_axis(ordered, whole(place).astype(np.int64), axis=-2)
        for whole in (np.floor, np.ceil)
    )
    return np.asarray((below + (above - below) * (place % 1))[..., 0, :])


def central_spread(scores: Array) -> Array:
    """The standard deviation of a normal distribution with the same central range."""
    return np.asarray((quantile(scores, 1 - _TAIL) - quantile(scores, _TAIL)) / -ndtri(_TAIL) / 2)


def are_wild(scores: Array, comparable: Array) -> Array:
    """Whether a few refits decide the mean. ``comparable`` is the scores, in a common unit."""
    spread, usual = moments(scores)[1], central_spread(comparable)
    return np.asarray((spread > _WILD * usual) & (usual > _TIED * spread))


def are_unlike(units: Array) -> Array:
    """Whether the central range of the refits' units reaches far from the original's, of 1."""
    low, high = quantile(units, _TAIL), quantile(units, 1 - _TAIL)
    return np.asarray((low < 1 / _UNLIKE) | (high > _UNLIKE))


def deviation(scores: Array, is_wild: Array) -> Array:
    """The standard deviation, or for wild scores that which their central range implies."""
    return np.where(is_wild, central_spread(scores), moments(scores)[1])


def average(scores: Array, is_wild: Array) -> tuple[Array, Array, Array]:
    """The mean or else the median, its Monte Carlo error, and the number of refits behind it."""
    mean, _, n_used = moments(scores)
    error = deviation(scores, is_wild) / np.sqrt(np.maximum(n_used, 1))
    centre = np.where(is_wild, quantile(scores, 0.5), mean)
    return centre, np.where(is_wild, _MEDIAN_ERROR * error, error), n_used
