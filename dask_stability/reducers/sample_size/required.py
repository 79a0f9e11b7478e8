"""How many training rows a target MAPE needs."""

from numbers import Real
from typing import Any, NamedTuple

import numpy as np
import xarray as xr

from dask_stability.docstrings import documented
from dask_stability.errors import InputError, warn
from dask_stability.reducers.sample_size.pairs import selected
from dask_stability.reducers.sample_size.power_law import FURTHEST, LEAST_SPAN, PowerLaw
from dask_stability.reducers.views import study_of
from dask_stability.study.plan import Array

#: At this slope, halving MAPE takes a thousand times the rows.
_FLAT = -0.1
#: With a larger share of constant fits, MAPE is largely that of the outcome's mean.
_MOST_CONSTANT = 0.25
#: With fewer rows to a column, a regression's curve falls at -0.75 or more steeply.
_FEW_ROWS_A_COLUMN = 3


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
    def constant_shares(self) -> Array:
        if "constant_share" not in self.curve.coords:
            return np.zeros(self.curve.sizes["train_size"])
        return np.atleast_1d(self.curve["constant_share"].values)

    @property
    def n_too_small(self) -> int:
        """How many sizes there are up to the last at which the model often learns nothing."""
        constant = np.flatnonzero(self.constant_shares > _MOST_CONSTANT)
        return int(constant[-1]) + 1 if len(constant) else 0

    @property
    def has_law(self) -> bool:
        return self.curve.sizes["train_size"] - self.n_too_small >= 2

    @property
    def law(self) -> PowerLaw:
        """The power law through the sizes that are not too small. Ask ``has_law`` first."""
        usable = self.curve.isel(train_size=slice(self.n_too_small, None))
        n_predictors = self.curve.attrs.get("n_predictors", 0)
        return PowerLaw(
            sizes=usable["train_size"].values,
            mape=usable["mape"].values,
            errors=usable["mape_standard_error"].values,
            n_units=self._n_units(),
            is_regression=bool(self.curve.coords.get("has_fixed_coefficients", False)),
            is_held_back=self._is_held_back(),
            is_wide=bool(usable["train_size"][-1] < _FEW_ROWS_A_COLUMN * n_predictors),
        )

    @property
    def caveat(self) -> str:
        """Why some sizes are left out, if any are."""
        if not self.n_too_small:
            return ""
        last = self.n_too_small - 1
        size, share = int(self.curve["train_size"][last]), self.constant_shares[last]
        return (
            f"At {size:,} rows, {share:.0%} of the fits predict the same at every point, so sizes "
            "up to that do not show how the model varies once it uses its predictors."
        )

    def named(self, text: str) -> str:
        return f"{self.name}: {text}" if self.name else text

    def _is_held_back(self) -> bool:
        """Whether a penalty still outweighs the data, so that the curve flattens before it falls.

        A ridge penalty λ scales predictions by m / (m + λ). While m < λ, their spread over points
        grows faster than √m, and the coefficients vary more as rows are added.
        """
        if "prediction_spread" not in self.curve.coords:
            return False
        sizes, spreads = self.curve["train_size"].values, self.curve["prediction_spread"].values
        at_most_half = np.flatnonzero(sizes <= np.ceil(sizes[-1] / LEAST_SPAN))
        earlier = at_most_half[-1] if len(at_most_half) else 0
        return bool(spreads[-1] > spreads[earlier] * np.sqrt(sizes[-1] / sizes[earlier]))

    def _n_units(self) -> float:
        """The fewest of the clusters, the rarer outcome's rows, and half of all rows."""
        attrs, design = self.curve.attrs, study_of(self.curve).design
        n_rows = design.n_rows
        counts = [
            n_rows / 2,  # a numeric outcome counts as two even classes would
            attrs.get("n_effective_groups", design.n_groups or n_rows),
            attrs.get("n_of_rarer_outcome", n_rows),
        ]
        if study_of(self.curve).outcome.has_labels:  # only the rows whose class changes add to MAPE
            counts.append(max(n_rows * float(self.curve["mape"][-1]), 1))
        return float(min(counts))


@documented
def required_sample_size(curve: xr.Dataset, mape: float) -> xr.Dataset:
    """Estimate the number of training rows from which MAPE stays within a target.

    Log MAPE is interpolated in log size between the sizes tried. Beyond them it goes on with the
    slope of the three largest, but no steeper than -1/2; a regression's slope tends to -1/2. Sizes
    at which over a quarter of the fits are constant are left out. This computes ``mape``.

    $parameters
    curve : xarray.Dataset
        From `stability_curve` or `open_predictions`, or a selection of it. For a selection of
        points, classes or refits, ``mape`` is computed again from what is left.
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
          largest size tried;
        - ``"too early"``, for a regression that a penalty still holds back;
        - ``"too close"``, if the sizes span under twofold and show no slope;
        - ``"constant fits"``, if the halves are too small for the model to use its predictors.

        With the last five, ``size`` is NaN, and there is a warning.
        Dimensions ``candidate`` and ``output`` are kept.

    Examples
    --------
    $diabetes
    >>> from sklearn.linear_model import LinearRegression
    >>> curve = dst.stability_curve(LinearRegression(), X, y, random_state=0)
    >>> needed = dst.required_sample_size(curve, mape=5)
    >>> needed["status"].item(), round(needed["size"].item(), -2)
    ('extrapolated', 800.0)
    """
    figures = computed(curve, "mape")
    mape = as_target(mape, figures)
    lines = lines_of(figures)
    answers = [answer_for(line, mape) for line in lines]
    pairs = zip(lines, answers, strict=True)
    if unmet := [line.named(answer.message) for line, answer in pairs if np.isnan(answer.size)]:
        warn(" ".join(unmet))
    like = figures["mape"].isel(train_size=0, drop=True)
    variables = {}
    for name in Answer._fields:
        values = [getattr(answer, name) for answer in answers]
        variables[name] = like.dims, np.reshape(values, like.shape)
    return xr.Dataset(variables, like.coords, {"mape": mape})


def computed(curve: Any, *names: str) -> xr.Dataset:
    """These figures of a curve with their standard errors, once at each size that has them."""
    curve = selected(curve)
    wanted = [*names, *(f"{name}_standard_error" for name in names)]
    if missing := [name for name in wanted if name not in curve]:
        advice = "Keep it when selecting variables."
        if missing[0] == "score":
            advice = "A score needs y_eval with X_eval, and predict_proba for several classes."
        raise InputError(f"The curve has no {missing[0]!r}. {advice}")
    # With a selected class left as a coordinate, `selected` would want to make these again.
    figures = curve[wanted].drop_vars("classes", errors="ignore")
    if "train_size" not in figures.dims:
        figures = figures.expand_dims("train_size")
    figures = figures.drop_duplicates("train_size").compute().sortby("train_size")
    if names[0] == "score":  # which is undefined where the points have one class
        return figures
    figures = figures.dropna("train_size", how="all", subset=[names[0]])
    if not figures.sizes["train_size"]:
        raise InputError(f"The curve's {names[0]!r} is NaN at every size. Select more of it.")
    return figures


def lines_of(figures: xr.Dataset) -> list[Line]:
    """A line for each candidate and output, without the sizes at which it has no figure."""
    first = next(iter(figures.values()))
    dims = [dim for dim in first.dims if dim != "train_size"]
    lines = []
    for position in np.ndindex(*(figures.sizes[dim] for dim in dims)):
        at = dict(zip(dims, position, strict=True))
        own = figures.isel(at)
        name = ", ".join(
            str(own["settings"].values) if dim == "candidate" else f"{dim} {figures[dim].values[i]}"
            for dim, i in at.items()
        )
        if first.name != "score":
            own = own.dropna("train_size", subset=[first.name])
        if not own.sizes["train_size"]:
            raise InputError(f"The {first.name!r} of {name} is NaN at every size. Leave it out.")
        lines.append(Line(name, own))
    return lines


def answer_for(line: Line, target: float) -> Answer:
    if line.curve.sizes["train_size"] < 2:
        raise InputError("A sample size is read from at least 2 sizes, but the curve has 1.")
    if line.has_law:
        answer = _from_law(line, target)
        said = [answer.message, line.caveat]
    else:
        answer = Answer(np.nan, 0, np.inf, np.nan, "constant fits", "")
        said = [
            "No sample size can be given.",
            line.caveat,
            "Two larger sizes are needed, or a model that learns from fewer rows, as one with "
            "smaller leaves or a lighter penalty does.",
        ]
    if study_of(line.curve).outcome.has_labels:
        said.append("For a MAPE of risks, run the curve with prediction_method='predict_proba'.")
    return answer._replace(message=" ".join(filter(None, said)))


def _from_law(line: Line, target: float) -> Answer:
    law = line.law
    size, lower, upper = map(float, law.sizes_for(target))
    smallest, largest = law.sizes[[0, -1]].tolist()
    study = study_of(line.curve)
    goal = f"MAPE of {target:g} in the {study.prediction_name()}"
    if size == 0:
        size, status = float(smallest), "already met"
        which = "usable size" if line.n_too_small else "size tried"
        message = f"A {goal} is met at every {which}, from {smallest:,} rows."
    elif size <= largest or (size < np.inf and law.falls):
        status = "interpolated" if size <= largest else "extrapolated"
        message = f"A {goal} needs about {size:,.0f} rows ({_interval(lower, upper, law)})."
        if size > largest:
            message += f" This is extrapolated from sizes up to {largest:,}."
        if study.design.n_groups:
            rows_per_cluster = study.design.n_rows / study.design.n_groups
            message += f" That is about {size / rows_per_cluster:,.0f} clusters like these."
    elif law.turns_later and not law.is_narrow:
        size, upper, status = np.nan, np.inf, "too early"
        message = (
            f"No size can be given yet for a {goal}. MAPE is {law.mape[-1]:.3g} at {largest:,} "
            "rows, where a penalty or too few rows still hold the coefficients back. A "
            "regression's MAPE falls once that ends. Try larger sizes, or a lighter penalty."
        )
        if lower > largest:
            message += f" It will take over {min(lower, law.furthest):,.0f} rows."
    elif law.steepens or (law.falls and law.slope.value < _FLAT):
        size, status = np.nan, "too far"
        doubt = f" ({_interval(lower, upper, law)})" if lower < np.inf else ""
        message = (
            f"A {goal} needs more than {law.furthest:,} rows{doubt}. That "
            f"is {FURTHEST} times the largest size tried, and too far to extrapolate."
        )
    elif law.is_narrow and not law.slope.rises:
        size, upper, status = np.nan, np.inf, "too close"
        message = (
            f"The sizes from {smallest:,} to {largest:,} rows are too close together to show "
            f"whether MAPE falls to {target:g}. Pass more pairs, or sizes of which the largest is "
            f"at least {LEAST_SPAN} times the smallest."
        )
    else:
        size, upper, status = np.nan, np.inf, "too flat"
        verb = "reach" if law.mape[-1] > target else "keep"
        message = (
            f"The curve is too flat to {verb} a {goal}: MAPE is {law.mape[-1]:.3g} at {largest:,} "
            f"rows, and {_trend(law)}."
        )
    if law.is_wide and not size <= largest:
        message += " With so many predictors for these sizes, far fewer rows may turn out to do."
    if law.slope.rises and size <= largest:
        message += " But MAPE rises over the largest sizes, so it may not stay there."
    return Answer(size, lower, upper, law.slope.value, status, message)


def as_target(target: Any, curve: xr.Dataset) -> float:
    """Return a target for MAPE as a number, or refuse it."""
    if isinstance(target, xr.DataArray | np.ndarray) and target.ndim == 0:
        target = np.asarray(target).item()
    if isinstance(target, bool) or not (isinstance(target, Real) and 0 < float(target) < np.inf):
        raise InputError(f"mape must be a positive number, such as 0.02; got {target!r}.")
    outcome = study_of(curve).outcome
    if float(target) >= 1 and (outcome.has_labels or outcome.has_risks):
        raise InputError(
            f"mape is a share here, not a percentage, so it must be below 1; got {target!r}. For "
            f"{target:g}%, pass {float(target) / 100:g}."
        )
    return float(target)


def _interval(lower: float, upper: float, law: PowerLaw) -> str:
    start = f"{lower:,.0f}" if lower else f"under {law.sizes[0]:,}"
    end = f"{upper:,.0f}" if upper < np.inf else f"over {law.furthest:,}"
    return f"95% interval: {start} to {end}"


def _trend(law: PowerLaw) -> str:
    if np.isnan(law.slope.value):
        return "was 0 with fewer"
    if law.slope.rises:
        return "rises with more"
    if not law.falls:
        return "does not fall beyond its Monte Carlo error, which more pairs would reduce"
    return f"twice the rows lower it by only {1 - 2**law.slope.value:.0%}"
