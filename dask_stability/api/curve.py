"""Instability and held-out performance against the size of the training data."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from math import ceil
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import xarray as xr
from scipy import sparse
from sklearn.compose import ColumnTransformer
from sklearn.preprocessing import OneHotEncoder, TargetEncoder

from dask_stability.api.data import check_points_are_new
from dask_stability.api.request import Request, check_one_horizon, store_and_seed
from dask_stability.api.results.datasets import (
    CurveDataset,
    curve_dataset,
    fixed_coefficients_key,
    with_caveats,
)
from dask_stability.docstrings import documented
from dask_stability.errors import InputError, RefitError, check_count
from dask_stability.fitting import recorders
from dask_stability.fitting.checks import ends_frozen, frozen_refusal
from dask_stability.fitting.job import CurveJob, FitSet
from dask_stability.reducers.sample_size.pairs import paired
from dask_stability.study.fingerprint import describe
from dask_stability.study.parts import final_model, parts
from dask_stability.study.plan import KnownArray
from dask_stability.study.resampling import PAIRS
from dask_stability.study.resampling.halves import Halves
from dask_stability.study.resampling.units import Units
from dask_stability.study.tables import Table

#: Two halves of this share leave a fifth of the rows at which to compare them.
_LARGEST_SHARE = 0.4
_N_DEFAULT_SIZES = 4
_WIDEST_SPAN, _NARROWEST_SPAN = 8, 1.5  # of the default sizes: the largest over the smallest


class _Needs(NamedTuple):
    """What a half is to hold on average."""

    rows: int
    clusters: int
    of_rarer_class: int


#: With two of the rarer class, up to a quarter of the pairs are dealt again.
_LEAST = _Needs(rows=5, clusters=2, of_rarer_class=2)
#: Enough for a model's own five folds, and for about 1% of the pairs to be dealt again.
_BY_DEFAULT = _Needs(rows=20, clusters=5, of_rarer_class=5)


def _settle_sizes(sizes: Any, units: Units, *, holds_rows_out: bool) -> list[int]:
    """Return the sizes to try, rising; ``holds_rows_out`` unless there are other points."""
    chosen = None if sizes is None else _whole_numbers(sizes, units.n_rows)
    least, reason = _smallest(_LEAST if chosen else _BY_DEFAULT, units)
    # The largest is counted in whole units, so that no deal takes more than its share.
    share = 0.5 if chosen and not holds_rows_out else _LARGEST_SHARE
    largest = int(share * units.count) * units.n_rows // units.count
    whole = f"{units.n_rows:,} rows" + f" in {units.count:,} groups" * units.are_clusters
    too_few = (
        f"The {whole} are too few for a curve: sizes would start at {least:,} rows, {reason}, and "
        f"disjoint halves end at {largest:,}."
    )
    if chosen is None:
        if least * _NARROWEST_SPAN > largest:
            may_choose = _smallest(_LEAST, units)[0] < largest
            advice = " To try smaller halves all the same, pass sizes=." if may_choose else ""
            raise InputError(too_few + advice)
        spaced = np.geomspace(max(least, largest / _WIDEST_SPAN), largest, _N_DEFAULT_SIZES)
        return [round(size) for size in spaced.tolist()]
    if least > largest:
        raise InputError(too_few)
    if chosen[-1] > largest:
        rest = " and leave a fifth to compare them on" if holds_rows_out else ""
        raise InputError(
            f"sizes may be at most {largest:,}, as two disjoint halves must come out of "
            f"{whole}{rest}; got {chosen[-1]:,}. required_sample_size extrapolates to larger sizes."
        )
    if chosen[0] < least:
        raise InputError(f"sizes must be at least {least:,}, {reason}; got {chosen[0]:,}.")
    return chosen


def _whole_numbers(sizes: Any, n_rows: int) -> list[int]:
    listed = list(sizes) if np.iterable(sizes) and not isinstance(sizes, str) else []
    if not listed:
        raise InputError(f"sizes must list numbers of rows, such as [50, 100, 200]; got {sizes!r}.")
    for size in listed:
        if isinstance(size, float | np.floating) and 0 < size < 1:
            raise InputError(
                f"sizes are numbers of rows, not fractions of the data; got {size:g}. That share "
                f"of {n_rows:,} rows is {round(size * n_rows):,}."
            )
        is_whole = isinstance(size, float | np.floating) and float(size).is_integer()
        if isinstance(size, bool) or not (isinstance(size, Integral) or is_whole):
            raise InputError(f"sizes must be whole numbers of rows; got {size!r}.")
    chosen = [int(size) for size in listed]
    for size, following in pairwise(chosen):
        if following <= size:
            fault = "is repeated" if following == size else f"comes after {size:,}"
            raise InputError(f"sizes must rise, but {following:,} {fault}.")
    return chosen


def _smallest(needs: _Needs, units: Units) -> tuple[int, str]:
    """The least size that meets the needs, and the need that decides it."""
    limits = {"to fit a model to": needs.rows}
    if units.are_clusters:
        reason = f"for a half to hold {needs.clusters} groups"
        limits[reason] = ceil(needs.clusters * units.n_rows / units.count)
    if (n_rarer := units.n_of_rarer_class()) is not None:
        which = "groups" if units.are_clusters else "rows"
        reason = (
            f"for a half to expect {needs.of_rarer_class} of the {n_rarer:,} {which} that have "
            "the rarer outcome"
        )
        limits[reason] = ceil(needs.of_rarer_class * units.n_rows / max(n_rarer, 1))
    reason = max(limits, key=limits.__getitem__)
    return limits[reason], reason


_OF_REGRESSIONS = "sklearn.linear_model.", "sksurv.linear_model.cox"
#: These stop short of an optimum, or fit a random few rows, so more rows need not steady them.
_STOCHASTIC = "SGD", "PassiveAggressive", "Perceptron", "RANSAC", "TheilSen"
#: A category is rare if the largest half expects fewer rows of it than this.
_RARE = 5
#: With more rare categories, new rows bring new coefficients into play, and the curve stays flat.
_MOST_RARE_CATEGORIES = 10


def has_fixed_coefficients(estimator: Any, X: Table, largest: int) -> bool:
    """Whether it is a regression, and halves of ``largest`` rows can estimate its coefficients."""
    kind = type(final_model(estimator))  # not its bases: a user's subclass may fit anything
    if not kind.__module__.startswith(_OF_REGRESSIONS) or kind.__name__.startswith(_STOCHASTIC):
        return False
    if X.ndim > 2 or (X.ndim == 2 and X.shape[1] > largest):
        return False
    least = _RARE * X.shape[0] / largest
    n_rare = sum(count < least for count in _rows_by_category(estimator, X) if count)
    return n_rare <= _MOST_RARE_CATEGORIES


def _rows_by_category(estimator: Any, X: Table) -> Iterator[int]:
    """Each category's rows; for a plain numeric column, the rows without its commonest value."""
    if sparse.issparse(X):
        yield from np.bincount(X.indices).tolist()
        return
    frame = pd.DataFrame(X).infer_objects()
    encoded = _encoded_columns(estimator, frame)
    for name, column in frame.items():
        if not pd.api.types.is_numeric_dtype(column) or name in encoded:
            yield from column.astype(str).value_counts().tolist()
        else:
            yield len(column) - int(column.value_counts(dropna=False).max())


def _encoded_columns(estimator: Any, frame: pd.DataFrame) -> set[Any]:
    """The columns that go to an encoder. All may, unless column transformers list which."""
    encoded, n_listed = set[Any](), 0
    for _, part, _ in parts(estimator):
        if isinstance(part, ColumnTransformer):
            for _, step, columns in part.transformers:
                if n_encoders := _n_encoders(step):
                    encoded.update(_names(columns, frame))
                    n_listed += n_encoders
    return encoded if n_listed >= _n_encoders(estimator) else set(frame.columns)


def _n_encoders(estimator: Any) -> int:
    return sum(isinstance(part, OneHotEncoder | TargetEncoder) for _, part, _ in parts(estimator))


def _names(columns: Any, frame: pd.DataFrame) -> list[Any]:
    """The columns that a column transformer's selection means; all, if that cannot be told."""
    try:
        chosen = np.atleast_1d(columns(frame) if callable(columns) else columns)
        is_positional = chosen.dtype.kind in "iub"
        return list(frame.columns[chosen] if is_positional else frame[chosen].columns)
    except (KeyError, IndexError, TypeError, ValueError):  # it is of an earlier step's output
        return list(frame.columns)


@documented
def stability_curve(
    model: Any,
    X: Any,
    y: Any,
    sizes: Sequence[int] | None = None,
    *,
    n_pairs: int = 50,
    prediction_method: str | Callable[[Any, Any], Any] = "predict",
    X_eval: Any = None,
    y_eval: Any = None,
    groups: Any = None,
    sample_weight: Any = None,
    strata: Any = None,
    task: str | None = None,
    event: Any = None,
    horizon: float | None = None,
    param_grid: Any = None,
    inner_cv: str = "grouped",
    random_state: Any = None,
    on_error: str = "raise",
    engine: str = "auto",
    store: Any = None,
) -> xr.Dataset:
    """Measure instability, and a held-out score, at several sizes of the training data.

    At each size the model is fitted to pairs of disjoint subsets, or *halves*, of that many rows.
    These are independent samples, and their predictions are compared at the rows in neither.
    Fitting is eager and the figures are lazy. With a ``store``, the same call resumes the run.

    $parameters
    sizes : sequence of int, optional
        Rising numbers of rows, up to 0.4 of the data, or half with ``X_eval``. By default four,
        from 0.05 to 0.4 of the data, or from the least at which a half expects 20 rows, 5 groups
        and 5 of the rarer outcome.
    n_pairs : int
        At each size. A larger number extends a stored run.
    X_eval : array-like, optional
        Where to compare predictions, in place of the rows in neither half. They must be new
        rows, and a part of ``X`` is refused; ``X`` itself counts as None.
    groups : array-like, optional
        Cluster labels. Whole clusters are then dealt, and a size is a half's expected rows.
    on_error : {"raise", "skip"}
        ``"skip"`` leaves out the pair of a refit that fails, at every size, warns, and counts it
        in ``n_failed_pairs``.

    Returns
    -------
    xarray.Dataset
        Along ``train_size``, each with its Monte Carlo error in ``*_standard_error``: ``mape``,
        the mean absolute gap between two halves over √2, which is comparable with an audit's;
        ``pairwise``, their mean squared gap; and ``score``, whose ``attrs["name"]`` is ``"auc"``,
        ``"r2"``, ``"accuracy"`` or, for the risks of several classes, ``"brier"``. For labels, a
        gap is 1 where they differ. ``half_predictions`` and ``counts`` hold each refit's
        predictions and rows; refits 2i and 2i + 1 are a pair, and ``held_out`` marks the rows in
        neither. A pair with a one-class half is dealt again and counted in ``n_redeals``, with a
        warning if that is common. The coordinate ``constant_share`` is the share of fits that
        predict the same at every point, ``prediction_spread`` is a fit's standard deviation over
        points, and ``has_fixed_coefficients`` marks a regression.

    See Also
    --------
    required_sample_size : The rows that a target MAPE needs.
    plot_stability_curve : Draw the curve.

    Examples
    --------
    >>> from sklearn.datasets import load_diabetes
    >>> from sklearn.linear_model import LinearRegression
    >>> X, y = load_diabetes(return_X_y=True)
    >>> curve = stability_curve(LinearRegression(), X, y, [40, 80, 160], random_state=0)
    >>> curve["mape"].values.round()
    array([26., 17., 11.])
    """
    return CurveRequest.of(**locals()).run()


@dataclass(frozen=True, kw_only=True)
class CurveRequest(Request):
    """The arguments of ``stability_curve``."""

    kind = "curve"

    sizes: Any
    n_pairs: int

    def run(self) -> xr.Dataset:
        data, units, n_refits = self.data, self.units, 2 * check_count("n_pairs", self.n_pairs, 2)
        check_points_are_new(
            data,
            "For the curve at some training rows, leave X_eval out and select them from the result "
            "with .isel(point=...).",
        )
        check_one_horizon(self.horizon)
        if any(map(ends_frozen, self.estimators)):
            raise frozen_refusal()
        sizes = _settle_sizes(self.sizes, units, holds_rows_out=data.X_eval is data.X)
        backend, seed, _ = store_and_seed(self.store, self.random_state)
        plan, refits = self._plan_and_refits(PAIRS, seed)

        facts = plan.metadata["facts"] | {"n_of_rarer_outcome": units.n_of_rarer_class()}
        if units.are_clusters:
            facts["n_effective_groups"] = units.effective_count
        are_fixed = {
            fixed_coefficients_key(candidate): has_fixed_coefficients(estimator, data.X, sizes[-1])
            for candidate, estimator in zip(plan.candidates, self.estimators, strict=True)
        }
        plan = replace(
            plan,
            axes={"train_size": len(sizes)},
            known=plan.known | {"train_size": KnownArray(("train_size",), np.array(sizes))},
            inputs=plan.inputs | {"sizes": describe(str(sizes))},
            metadata=plan.metadata | {"facts": facts} | are_fixed,
        )

        kept = [recorders.Predictions({"half_predictions": "point"}), recorders.Redeals()]
        if refits[0].sample.predicts_at_training_rows:
            kept += recorders.Counts("uint8"), recorders.HeldOut()
        halves = Halves(units=units, sizes=sizes, seed=seed)
        pairs = FitSet(name="pairs", resampler=halves, recorders=kept, size=n_refits)
        job = CurveJob(candidates=refits, sets=[pairs], also_given=[self.prediction_method])
        with self._start(plan, job, backend) as run:
            selection = run.complete(n_refits)
        if len(paired(selection.refits)) // 2 < 2:
            raise RefitError(
                "Fewer than 2 pairs succeeded at every size. The first failure was "
                f"{next(iter(selection.failures.values())).rstrip('.')}. Try larger sizes."
            )
        return CurveDataset.of(with_caveats(curve_dataset(selection, data.index)))
