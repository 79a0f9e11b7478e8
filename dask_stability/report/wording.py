"""Figures and scores in plain words."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import xarray as xr

from dask_stability.metrics.table import BY_NAME, given_by
from dask_stability.reducers.instability.summary import in_terms_of_risk
from dask_stability.reducers.views import is_masked, is_out_of_bag, study_of
from dask_stability.study.plan import Array
from dask_stability.study.study import Design

SUMMED_OVER_CLASSES = "summed over classes, which for two is twice that of the risk"


def mape_note(audit: xr.Dataset, summary: xr.Dataset) -> str:
    """What MAPE is and is not, and any caveat on the figures of this audit."""
    design = study_of(audit).design
    reference = "the centre of the refits" if is_out_of_bag(audit) else "the original model's"
    note = (
        "MAPE is the mean absolute prediction error: the distance between a refit's prediction "
        f"and {reference}, in the units of the prediction. It is not a percentage error. Standard "
        "errors show what another set of resamples of the same data would change."
    )
    if is_masked(audit):
        # No reason is given: the user may have asked for them, or another candidate needed them.
        left_out, new = "it", "a new case"
        if design.has_clusters:
            left_out, new = "its whole cluster", "a case from a new cluster"
        note += (
            f" These are out-of-bag figures: at each row, only the refits that left {left_out} out "
            f"count, so that it stands for {new}."
        )
    if design.harmed_by_copies and not design.scheme.is_subsample:
        note += f" {leak_note(design)}"
    if n_left_out := int(summary["n_points_left_out"]):
        note += f" Rows left out for having fewer than two such refits: {n_left_out:,}."
    return note


def leak_note(design: Design) -> str:
    return (
        f"These resamples hold copies of a row, which leak into {design.harmed_by_copies}, so the "
        "figures may be too high."
    )


def number(value: Any) -> str:
    """Three significant digits, but never an exponent for an everyday size."""
    value = np.asarray(value).item()
    if not isinstance(value, float):
        return f"{value:,}" if type(value) is int else str(value)
    if np.isnan(value):
        return "undefined"
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e12 else f"{value:#.3g}".rstrip(".")


def with_error(value: Any, error: Any) -> tuple[str, str]:
    """A value and its standard error, both to the error's second significant digit."""
    value, error = float(value), float(error)
    if not (np.isfinite(value) and 0 < error < np.inf):
        return number(value), "0" if error == 0 else number(error)
    # An error that is mere rounding does not earn its value more than six digits.
    exponent = max(_exponent(error, digits=2), _exponent(value or error, digits=1) - 5)
    return _rounded(value, exponent), _rounded(error, exponent)


def _rounded(value: float, exponent: int) -> str:
    """To the second significant digit of a number with this exponent."""
    places = 1 - exponent
    value = round(value, places)
    if -8 <= exponent < 12:
        return f"{value:z,.{max(places, 0)}f}"
    return f"{value:.{_exponent(value, digits=15) + places}e}" if value else "0"


def _exponent(value: float, *, digits: int) -> int:
    return int(f"{value:.{digits - 1}e}".partition("e")[2])


def like_interval(value: Any, lower: Any, upper: Any) -> str:
    """A value, rounded to suit the width of its interval, but never rounded away."""
    most = max(abs(float(value)), 0.1)  # leaves two significant digits, or else two decimals
    return with_error(value, min((float(upper) - float(lower)) / 2, most))[0]


def with_interval(value: Any, lower: Any, upper: Any) -> str:
    """As in "0.814 (0.762 to 0.861)"; the value alone if there is no interval."""
    value_text, *limits = (like_interval(x, lower, upper) for x in (value, lower, upper))
    if np.isnan([float(value), float(lower), float(upper)]).any():
        return value_text
    return f"{value_text} ({' to '.join(limits)})"


def percent(share: Any) -> str:
    """To a tenth of a percent, or to two significant digits if that says more."""
    value = 100 * float(share)
    if np.isnan(value):
        return "undefined"
    return f"{value:#.2g}%" if 0 < value < 1 else f"{value:.1f}%"


def how_many(holds: Array) -> str:
    """As in "12 (4.0%)", of an array of booleans."""
    return f"{holds.sum():,} ({percent(holds.mean())})"


def mape_heading(audit: xr.Dataset) -> str:
    return "Out-of-bag MAPE" if is_out_of_bag(audit) else "MAPE"


def counted(count: Any, thing: str, things: str = "") -> str:
    return f"{int(count):,} {thing if count == 1 else things or thing + 's'}"


def listed(items: Iterable[Any]) -> str:
    *others, last = map(str, items)
    return f"{', '.join(others)} and {last}" if others else last


def finding(audit: xr.Dataset, summary: xr.Dataset) -> str:
    """How far predictions move, in one sentence for a reader who is no statistician."""
    study = study_of(audit)
    outcome, what = study.outcome, study.prediction_name()
    scale = 100 if outcome.has_labels or outcome.has_risks else 1
    mape, error = with_error(scale * summary["mape"], scale * summary["mape_standard_error"])
    effect = f"moves a case's {what} by {mape}{' percentage points' * outcome.has_risks}"
    if outcome.has_labels:
        effect = f"changes the {what} of {mape}% of cases"
    over = " over cases and classes" * (outcome.has_risks and audit.sizes.get("classes", 1) > 2)
    return (
        f"Refitting the model to resampled data {effect}, on average{over} "
        f"({'out-of-bag ' * is_out_of_bag(audit)}MAPE; standard error {error}, from "
        f"{audit.sizes['refit']:,} refits)."
    )


def figure_rows(audit: xr.Dataset, summary: xr.Dataset) -> list[list[str]]:
    """Each figure's name, value and standard error."""
    summary, of_what = in_terms_of_risk(audit, summary), squared_figures_of(audit)
    if study_of(audit).outcome.has_labels:
        pairs, spread = "two refits disagree", "Share outside the commonest class"
    else:
        pairs = f"squared gap{of_what} between two refits"
        spread = f"Variance{of_what} at a point"
    pairwise = with_error(summary["pairwise_mean"], summary["pairwise_standard_error"])
    return [
        [mape_heading(audit), *with_error(summary["mape"], summary["mape_standard_error"])],
        [f"Pairwise instability ({pairs})", *pairwise],
        [f"{spread}: mean", number(summary["instability_mean"]), ""],
        [f"{spread}: 90th percentile", number(summary["instability_p90"]), ""],
        [f"{spread}: largest", number(summary["instability_max"]), ""],
    ]


def squared_figures_of(audit: xr.Dataset) -> str:
    """Words to follow "squared gap" or "variance", for the figures of `in_terms_of_risk`."""
    study = study_of(audit)
    if not study.outcome.has_risks or audit.sizes.get("classes", 1) == 1:
        return ""
    return " in the risk" if study.n_classes == 2 else ", summed over classes,"


def in_order(scores: xr.Dataset) -> list[str]:
    """The names of the scores, with the headline first. Out of bag, there is no ICI."""
    present = (name for name in BY_NAME if name in scores["score"].values)
    return given_by(scores["method"].item(), present)


def by_median(scores: xr.Dataset) -> list[str]:
    """The names of the scores that were corrected by the median over refits."""
    return [name for name in in_order(scores) if scores["by_median"].sel(score=name).any()]


def median_notes(scores: xr.Dataset) -> list[str]:
    if not (wild := [BY_NAME[name].label for name in by_median(scores)]):
        return []
    why = "Some refits are extreme, or shrunk unlike the original"
    return [f"{why}, so the refits' median corrects: {listed(wild)}."]


def corrected(score: xr.Dataset) -> str:
    return with_interval(score["corrected"], score["lower"], score["upper"])


def in_words(cell: str) -> str:
    """Name the interval of a table's cell, for use in a sentence."""
    return cell.replace("(", "(95% CI ")


def difference(score: xr.Dataset) -> str:
    return with_interval(score["difference"], score["difference_lower"], score["difference_upper"])


def in_a_sentence(name: str) -> str:
    return "the AUC" if name == "auc" else BY_NAME[name].in_words
