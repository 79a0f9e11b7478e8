"""How steadily the refits select each predictor, and give it the same sign."""

import numpy as np
import xarray as xr

from dask_stability.errors import InputError, check_level
from dask_stability.plan import OF_ORIGINAL, Array
from dask_stability.reducers.bands import check_two_refits, require

_BY_DEFAULT = "coefficients", "importances"
_MOST_SELECTED = 0.9  # of the predictors, on average, by a model that is said to select
_NOT_RECORDED = (
    "This needs an audit that was run with record='coefficients' or record='importances'."
)


def feature_stability(
    audit: xr.Dataset, *, recorded: str | None = None, level: float = 0.95
) -> xr.Dataset:
    """Say how often each predictor is selected, how often its sign holds, and how far it ranges.

    A predictor is selected where its recorded value is not zero. A column that a refit lacks,
    because a selector dropped it or the resample lacks its category, is not selected. With *p* the
    selection frequencies of *d* predictors in *B* refits, and *k* their sum, the stability index is
    ``1 - mean(p (1 - p)) B / (B - 1) / ((k / d) (1 - k / d))``.

    Parameters
    ----------
    audit : xarray.Dataset
        From `bootstrap_predictions` with ``record="coefficients"`` or ``"importances"``.
    recorded : str, optional
        Which recorded values to read. By default the coefficients, or failing those the
        importances. It may also name a function that returned one number for each predictor.
    level : float
        The share of the refits that lie between ``lower`` and ``upper``.

    Returns
    -------
    xarray.Dataset
        Lazy. Along ``feature``: ``selection_frequency``; ``sign_agreement``, the share of refits
        with the sign of ``original``, where zero is a sign of its own; ``original``, the value in
        the fit on all rows; and ``lower`` and ``upper``, percentiles of the refits, zeros included.
        For the whole model: ``mean_selected``, and ``stability_index``, which is 1 if every refit
        selects the same predictors, near 0 if they select at random, and NaN if all or none are
        always selected. ``n_refits`` counts the refits that are read; with several classes, one
        that lacks a class is left out for it. Other dimensions, such as ``classes``, are kept.

    References
    ----------
    Nogueira, Sechidis and Brown (2018). On the stability of feature selection algorithms. Journal
    of Machine Learning Research 18(174).

    Examples
    --------
    >>> from sklearn.datasets import load_diabetes
    >>> from sklearn.linear_model import Lasso
    >>> from dask_stability import bootstrap_predictions
    >>> X, y = load_diabetes(return_X_y=True, as_frame=True)
    >>> audit = bootstrap_predictions(Lasso(), X, y, random_state=0, record="coefficients")
    >>> feature_stability(audit)["selection_frequency"].sel(feature=["age", "bmi"]).values
    array([0., 1.])
    """
    check_level(level)
    refits, original = along_features(audit, recorded)
    is_counted = refits.notnull()
    n_counted = is_counted.sum("refit")
    n_refits = n_counted.where(n_counted > 0)
    frequency = (is_counted & (refits != 0)).sum("refit") / n_refits
    agreement = (np.sign(refits) == np.sign(original)).sum("refit") / n_refits
    limits = _percentiles(refits, [50 * (1 - level), 50 * (1 + level)])
    figures = {
        "selection_frequency": frequency,
        "sign_agreement": agreement,
        "original": original,
        "lower": limits.isel(limit=0),
        "upper": limits.isel(limit=1),
        "mean_selected": frequency.sum("feature", min_count=1),
        "stability_index": _stability_index(frequency, n_refits),
        "n_refits": n_counted.max("feature"),
    }
    # Adding 0 gives each its own last task: dask.compute fails if one variable needs another.
    stability = xr.Dataset({name: figure.drop_attrs() + 0 for name, figure in figures.items()})
    stability.attrs = {"recorded": refits.name, "level": level}
    if favours := audit[refits.name].attrs.get("favours"):
        stability.attrs["favours"] = favours
    return stability.drop_vars("out_of_bag", errors="ignore")


def along_features(audit: xr.Dataset, recorded: str | None) -> tuple[xr.DataArray, xr.DataArray]:
    """The refits' values and the original's, with 0 for a column that a fit lacks.

    NaN is left for a class that a refit lacks, and for a column that is another candidate's.
    """
    require(audit, "refit", _NOT_RECORDED)
    if not isinstance(recorded, str | None):
        raise InputError(f"recorded must be one name; got {type(recorded).__name__}.")
    name = recorded or next((name for name in _BY_DEFAULT if name in audit), _BY_DEFAULT[0])
    advice = _NOT_RECORDED if recorded is None else f"The audit has not recorded {name!r}."
    refits, original = (require(audit, each, advice) for each in (name, OF_ORIGINAL + name))
    if "feature" not in refits.dims:
        refits, original = (_with_features(array, name) for array in (refits, original))
    check_two_refits(refits)
    if "refit" in original.dims:  # as Dataset.where leaves it
        original = original.max("refit")
    is_offered = refits.notnull().any("refit") | original.notnull()
    is_fitted = refits.notnull().any("feature") if name in _BY_DEFAULT else True
    return refits.fillna(0).where(is_offered & is_fitted), original.fillna(0).where(is_offered)


def _with_features(array: xr.DataArray, name: str) -> xr.DataArray:
    if name in _BY_DEFAULT and "feature" in array.coords:  # one has been selected
        return array.expand_dims("feature", -1)
    if f"{name}_0" not in array.dims or f"{name}_1" in array.dims:
        raise InputError(f"The recorded {name!r} is not one number for each predictor.")
    return array.rename({f"{name}_0": "feature"})


def _percentiles(refits: xr.DataArray, percents: list[float]) -> xr.DataArray:
    def along_last(values: Array) -> Array:
        limits, is_gap = np.percentile(values, percents, axis=-1), np.isnan(values)
        if (has_some := is_gap.any(axis=-1) & ~is_gap.all(axis=-1)).any():  # which is far slower
            limits[:, has_some] = np.nanpercentile(values[has_some], percents, axis=-1)
        return np.moveaxis(limits, 0, -1)

    return xr.apply_ufunc(
        along_last,
        refits.chunk(refit=-1),
        input_core_dims=[["refit"]],
        output_core_dims=[["limit"]],
        dask="parallelized",
        output_dtypes=[float],
        dask_gufunc_kwargs={"output_sizes": {"limit": len(percents)}},
    )


def _stability_index(frequency: xr.DataArray, n_refits: xr.DataArray) -> xr.DataArray:
    n_features = frequency.count("feature")
    n_features = n_features.where(n_features > 0)
    variances = frequency * (1 - frequency) * n_refits / (n_refits - 1).where(n_refits > 1)
    share = frequency.sum("feature") / n_features
    by_chance = share * (1 - share)
    return 1 - variances.sum("feature", min_count=1) / n_features / by_chance.where(by_chance > 0)


def selects(stability: xr.Dataset) -> bool:
    """Whether a model's computed figures show selection, beyond the odd category gone missing."""
    return bool(stability["selection_frequency"].mean() < _MOST_SELECTED)


def most_notable(stability: xr.Dataset, *, by_selection: bool) -> xr.Dataset:
    """One model's computed figures, its own predictors only, with the largest first."""
    stability = stability.isel(feature=stability["selection_frequency"].notnull().values)
    keys = [-abs(stability["lower"] + stability["upper"]), -abs(stability["original"])]
    if by_selection:
        keys.append(-stability["selection_frequency"])  # the last key sorts first
    return stability.isel(feature=np.lexsort([key.values for key in keys]))
