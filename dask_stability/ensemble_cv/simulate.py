"""Simulated regression data, drawn from NumPy's global generator as sklearn-ensemble-cv does."""

from typing import Any

import numpy as np
from scipy import linalg

from dask_stability.errors import InputError, check_count, check_option
from dask_stability.study.plan import Array

_random = np.random  # the global generator, which `reset_random_seeds` promises to control
_MOST_FEATURES = 50_000  # whose covariance takes 20 GB


def reset_random_seeds(seed: int) -> None:
    """Seed NumPy's global generator, from which `generate_data` draws.

    Parameters
    ----------
    seed : int
        The same seed gives the same data.

    Examples
    --------
    >>> reset_random_seeds(0)
    >>> first = generate_data(5, 2)[2]
    >>> reset_random_seeds(0)
    >>> bool((generate_data(5, 2)[2] == first).all())
    True
    """
    _random.seed(seed)


def generate_data(
    n: int,
    p: int,
    coef: Any = "random",
    func: str = "linear",
    rho_ar1: Any = 0.0,
    sigma: float = 1,
    df: float = np.inf,
    n_test: int = 1000,
    sigma_quad: float = 1.0,
) -> tuple[Array, Array, Array, Array, Array, Array, float, float]:
    """Draw a training set and a test set for regression, with correlated features.

    Parameters
    ----------
    n : int
        The number of training rows.
    p : int
        The number of features. Each has mean 0 and variance 1.
    coef : {"random", "sorted", "uniform", "sparse-<s>", "eig-<k>"} or array-like
        The coefficients: a random vector of length 1; the same, largest first; all equal; only
        the first s non-zero; the mean of the covariance's top k eigenvectors; or your own.
    func : {"linear", "quad", "tanh"}
        The outcome's mean: the linear signal, that plus a term in the squared features, or its
        hyperbolic tangent.
    rho_ar1 : float or sequence of float, default 0
        The correlation of neighbouring features, which decays as in an AR(1) series. Several
        values make as many independent blocks of features.
    sigma : float, default 1
        The scale of the noise.
    df : float, default inf
        If finite, features and noise follow Student's t with this many degrees of freedom.
    n_test : int, default 1000
        The number of test rows.
    sigma_quad : float, default 1
        The weight of the squared term, with ``func="quad"``.

    Returns
    -------
    Sigma : ndarray of shape (p, p)
        The covariance of the features.
    beta : ndarray of shape (p,)
        The coefficients.
    X : ndarray of shape (n, p)
        The training features.
    y : ndarray of shape (n, 1)
        The training outcomes.
    X_test : ndarray of shape (n_test, p)
        The test features.
    y_test : ndarray of shape (n_test, 1)
        The test outcomes.
    rho2 : float
        The variance of the linear signal.
    sigma2 : float
        The variance of the noise.

    Examples
    --------
    >>> _, beta, X, y, X_test, y_test, _, noise = generate_data(100, 4, "uniform", sigma=0.5)
    >>> X.shape, beta.tolist(), noise
    ((100, 4), [0.5, 0.5, 0.5, 0.5], 0.25)
    """
    check_option("func", func, ("linear", "quad", "tanh"))
    if not (df > 2 and 0 <= sigma < np.inf):
        raise InputError(f"df must exceed 2 and sigma be finite; got df={df!r}, sigma={sigma!r}.")
    sizes = check_count("n", n, 1), check_count("n_test", n_test, 0)
    covariance = _covariance(check_count("p", p, 1, _MOST_FEATURES), np.atleast_1d(rho_ar1))
    values, vectors = np.linalg.eigh(covariance)
    root = (vectors * np.sqrt(np.maximum(values, 0))) @ vectors.T
    variance = 1.0 if np.isinf(df) else df / (df - 2)

    def draw(*shape: int) -> Array:
        return _random.standard_normal(shape) if np.isinf(df) else _random.standard_t(df, shape)

    def outcomes(rows: Array) -> Array:
        mean = np.tanh(rows @ beta) if func == "tanh" else rows @ beta
        if func == "quad":
            mean = mean + sigma_quad * ((rows**2).mean(axis=1) - 1)
        return np.asarray(mean[:, None] + (sigma * draw(len(rows), 1) if sigma else 0))

    X, X_test = (draw(size, p) / np.sqrt(variance) @ root for size in sizes)
    beta = _coefficients(coef, vectors)
    y, y_test = outcomes(X), outcomes(X_test)
    signal_variance, noise_variance = float(beta @ covariance @ beta), sigma**2 * variance
    return covariance, beta, X, y, X_test, y_test, signal_variance, noise_variance


def _covariance(p: int, rhos: Array) -> Array:
    if np.abs(rhos).max() > 1 or len(rhos) > p:
        raise InputError(f"rho_ar1 must be at most p correlations; got {rhos.tolist()}.")
    widths = [p // len(rhos)] * (len(rhos) - 1) + [p // len(rhos) + p % len(rhos)]
    blocks = (
        linalg.toeplitz(float(rho) ** np.arange(w)) for rho, w in zip(rhos, widths, strict=True)
    )
    return np.asarray(linalg.block_diag(*blocks))


def _coefficients(coef: Any, eigenvectors: Array) -> Array:
    p = len(eigenvectors)
    if not isinstance(coef, str):
        if np.size(coef) != p:
            raise InputError(f"coef must hold p={p} numbers; got {np.size(coef)}.")
        return np.asarray(coef, np.float64).ravel()
    kind, _, number = coef.partition("-")
    if coef in ("random", "sorted"):
        beta = _random.standard_normal(p)
        beta /= np.linalg.norm(beta)
        return beta if coef == "random" else beta[np.argsort(-np.abs(beta))]
    if coef == "uniform":
        return np.full(p, p**-0.5)
    if kind not in ("sparse", "eig") or not number.isdigit() or not 1 <= int(number) <= p:
        raise InputError(
            f"coef must be random, sorted, uniform, sparse-<s> or eig-<k>; got {coef!r}."
        )
    if kind == "sparse":
        return (np.arange(p) < int(number)) / np.sqrt(int(number))
    top = eigenvectors[:, -int(number) :]
    leading = top[(np.abs(top) > 1e-8).argmax(axis=0), np.arange(top.shape[1])]
    return np.asarray((top * np.sign(leading)).mean(axis=1))  # LAPACK leaves the signs open
