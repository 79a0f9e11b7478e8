"""How many training rows a target MAPE needs."""

import warnings
from collections.abc import Hashable
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
import xarray as xr

from dask_stability.errors import InputError, StabilityWarning
from dask_stability.inputs.outcomes import Labels, Probabilities
from dask_stability.reducers.power_law import FURTHEST, PowerLaw

#: At this slope, halving MAPE takes a thousand times the rows.
_FLAT = -0.1


class Answer(NamedTuple):
    """What `required_sample_size` says of one model."""

    size: float
    lower: float
    upper: float
    slope: float
    status: str
    message: str


class Line(NamedTuple):
    """One candidate's curve for one output."""

    name: str  # empty if there is no other
    curve: xr.Dataset

    @property
    def law(self) -> PowerLaw:
        if self.curve.sizes["train_size"] < 2:
            raise InputError("A sample size is read from at least 2 sizes, but the curve has 1.")
        return PowerLaw(
            sizes=self.curve["train_size"].values,
            mape=self.curve["mape"].values,
            errors=self.curve["mape_standard_error"].values,
            n_units=self._n_units(),
        )

    def _n_units(self) -> float:
        """The scarcest thing that the data has. Numbers count as two even classes would."""
        attrs = self.curve.attrs
        n_rows = attrs["n_training_rows"]
        counts = [
            n_rows / 2,
            attrs.get("n_groups", n_rows),
            attrs.get("n_of_rarer_outcome", n_rows),
        ]
        if compares_labels(self.curve):  # only the rows whose class changes add to MAPE
            counts.append(max(n_rows * float(self.curve["mape"][-1]), 1))
        return float(min(counts))


def required_sample_size(curve: xr.Dataset, mape: float) -> xr.Dataset:
    """Estimate the number of training rows from which MAPE stays within a target.

    Log MAPE is interpolated in log size between the sizes tried. Beyond them it goes on with the
    slope of the three largest, but no steeper than -1/2. This computes the curve's ``mape``.

    Parameters
    ----------
    curve : xarray.Dataset
        From `stability_curve` or `open_predictions`, or a selection of its sizes or candidates.
    mape : float
        The target, in the units of the prediction: 0.02 is two percentage points of risk. For a
        curve of class labels, it is a share of cases.

    Returns
    -------
    xarray.Dataset
        ``size``, in rows, and an approximate 95% interval from ``lower`` to ``upper``. It allows
        for Monte Carlo error, for the data being one sample, and for the curve's bending. A limit
        is 0 below the smallest size tried, and infinite beyond 20 times the largest. ``slope`` is
        the measured one, and ``message`` is the answer in words. ``status`` is one of:

        - ``"interpolated"`` or ``"extrapolated"``;
        - ``"already met"``, at every size tried, of which ``size`` is the smallest;
        - ``"too flat"``, or ``"too far"`` for a curve that falls but needs over 20 times the
          largest size tried. Then ``size`` is NaN, and there is a warning.

        Dimensions ``candidate`` and ``output`` are kept.

    Examples
    --------
    >>> from sklearn.datasets import load_diabetes
    >>> from sklearn.linear_model import LinearRegression
    >>> from dask_stability import stability_curve
    >>> X, y = load_diabetes(return_X_y=True)
    >>> curve = stability_curve(LinearRegression(), X, y, random_state=0)
    >>> needed = required_sample_size(curve, mape=5)
    >>> needed["status"].item(), round(needed["size"].item(), -2)
    ('extrapolated', 800.0)
    """
    figures = computed(curve, "mape")
    lines = lines_of(figures)
    answers = [answer_for(line, mape) for line in lines]
    if unmet := [
        f"{line.name}: " * bool(line.name) + answer.message
        for line, answer in zip(lines, answers, strict=True)
        if np.isnan(answer.size)
    ]:
        warnings.warn(" ".join(unmet), StabilityWarning, stacklevel=2)
    like = figures["mape"].isel(train_size=0, drop=True)
    columns = zip(Answer._fields, zip(*answers, strict=True), strict=True)
    variables = {name: (like.dims, np.reshape(values, like.shape)) for name, values in columns}
    return xr.Dataset(variables, like.coords, {"mape": mape})


def computed(curve: Any, *names: str) -> xr.Dataset:
    """These figures of a curve with their standard errors, in order of size."""
    is_dataset = isinstance(curve, xr.Dataset)
    if not is_dataset or curve.attrs.get("kind") != "curve":
        kinds = {"audit": "an audit", "search": "a search"}
        found = kinds.get(curve.attrs.get("kind", "")) if is_dataset else None
        raise InputError(
            f"This needs a curve, as stability_curve returns; got {found or type(curve).__name__}."
        )
    wanted = [*names, *(f"{name}_standard_error" for name in names)]
    if missing := [name for name in wanted if name not in curve]:
        advice = "Keep it when selecting variables."
        if missing[0] == "score":
            advice = "A score needs y_eval with X_eval, and predict_proba for several classes."
        raise InputError(f"The curve has no {missing[0]!r}. {advice}")
    figures = curve[wanted]
    if "train_size" not in figures.dims:
        figures = figures.expand_dims("train_size")
    return figures.compute().sortby("train_size")


def lines_of(figures: xr.Dataset) -> list[Line]:
    """Each candidate's outputs in turn."""
    dims = [dim for dim in next(iter(figures.values())).dims if dim != "train_size"]
    lines = []
    for position in np.ndindex(*(figures.sizes[dim] for dim in dims)):
        at = dict(zip(dims, position, strict=True))
        name = ", ".join(_label(figures, dim, i) for dim, i in at.items())
        lines.append(Line(name, figures.isel(at)))
    return lines


def _label(figures: xr.Dataset, dim: Hashable, position: int) -> str:
    if dim == "candidate":
        return str(figures["settings"].values[position])
    return f"{dim} {figures[dim].values[position]}"


def compares_labels(curve: xr.Dataset) -> bool:
    return bool(curve.attrs["metric"] == Labels.metric)


def compares_risks(curve: xr.Dataset) -> bool:
    return bool(curve.attrs["metric"] == Probabilities.metric)


def predicted(curve: xr.Dataset) -> str:
    """Name what the curve's MAPE is of."""
    if "horizon" in curve.coords:
        return f"risk by time {float(curve['horizon']):,.6g}"
    if compares_labels(curve):
        return "predicted class"
    return "predicted probability" if compares_risks(curve) else "prediction"


def answer_for(line: Line, target: Any) -> Answer:
    _check_target(target, line.curve)
    law = line.law
    size, lower, upper = map(float, law.sizes_for(target))
    smallest, largest = law.sizes[[0, -1]].tolist()
    goal = f"MAPE of {target:g} in the {predicted(line.curve)}"
    if size == 0:
        size, status = float(smallest), "already met"
        message = f"A {goal} is met at every size tried, from {smallest:,} rows."
    elif size <= largest or (size < np.inf and law.falls):
        status = "interpolated" if size <= largest else "extrapolated"
        message = f"A {goal} needs about {size:,.0f} rows ({_interval(lower, upper, law)})."
        if size > largest:
            message += f" This is extrapolated from sizes up to {largest:,}."
    elif law.falls and law.slope < _FLAT:
        size, status = np.nan, "too far"
        doubt = f" ({_interval(lower, upper, law)})" * (lower < np.inf)
        message = (
            f"At the measured slope, a {goal} needs more than {law.furthest:,} rows{doubt}. That "
            f"is {FURTHEST} times the largest size tried, and too far to extrapolate."
        )
    else:
        size, upper, status = np.nan, np.inf, "too flat"
        message = (
            f"The curve is too flat to reach a {goal}: MAPE is {law.mape[-1]:.3g} at {largest:,} "
            f"rows, and {_trend(law)}."
        )
    if law.rises and size <= largest:
        message += " But MAPE rises over the largest sizes, so it may not stay there."
    if compares_labels(line.curve):
        message += " For a MAPE of risks, run the curve with prediction_method='predict_proba'."
    return Answer(size, lower, upper, law.slope, status, message)


def _check_target(target: Any, curve: xr.Dataset) -> None:
    if isinstance(target, bool) or not (isinstance(target, Real) and 0 < float(target) < np.inf):
        raise InputError(f"mape must be a positive number, such as 0.02; got {target!r}.")
    if float(target) >= 1 and (compares_labels(curve) or compares_risks(curve)):
        raise InputError(
            f"mape is a share here, not a percentage, so it must be below 1; got {target!r}. For "
            f"{target:g}%, pass {float(target) / 100:g}."
        )


def _interval(lower: float, upper: float, law: PowerLaw) -> str:
    start = f"{lower:,.0f}" if lower else f"under {law.sizes[0]:,}"
    end = f"{upper:,.0f}" if upper < np.inf else f"over {law.furthest:,}"
    return f"95% interval: {start} to {end}"


def _trend(law: PowerLaw) -> str:
    if law.rises:
        return "rises with more"
    if not law.falls:
        return "does not fall beyond its Monte Carlo error, which more pairs would reduce"
    return f"twice the rows lower it by only {1 - 2**law.slope:.0%}"
