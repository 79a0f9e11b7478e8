"""What the scores are called, in a table and in a sentence."""

from typing import Any, NamedTuple

import xarray as xr

from dask_stability.metrics.rows import Meaning
from dask_stability.metrics.table import menu_for
from dask_stability.report.wording import listed, with_interval


class Name(NamedTuple):
    short: str
    in_full: str

    @property
    def in_a_sentence(self) -> str:
        return "the AUC" if self.short == "AUC" else self.in_full


#: In the order of a table: discrimination, then overall fit, then calibration.
NAMES = {
    "concordance": Name("Harrell's C", "Harrell's C"),
    "auc": Name("AUC", "the area under the ROC curve (AUC)"),
    "r2": Name("R²", "R²"),
    "mse": Name("Mean squared error", "the mean squared error"),
    "brier": Name("Brier score", "the Brier score"),
    "accuracy": Name("Accuracy", "accuracy"),
    "calibration_slope": Name("Calibration slope", "the calibration slope"),
    "calibration_intercept": Name("Calibration intercept", "the intercept fitted with that slope"),
    "calibration_in_the_large": Name("Calibration-in-the-large", "calibration-in-the-large"),
    "observed_expected": Name("O/E ratio", "the ratio of observed to expected risk (O/E)"),
    "ici": Name("ICI", "the integrated calibration index (ICI; Austin and Steyerberg, 2019)"),
}
_OF_CALIBRATION = "calibration_in_the_large", "observed_expected", "ici"


def to_ask_for(audit: xr.Dataset, class_label: Any) -> list[str] | None:
    """Those that suit the audit; None where they are the defaults, which may refuse more."""
    menu = menu_for(Meaning.of(audit, class_label))
    more = [name for name in _OF_CALIBRATION if name in menu.scores]
    return [*menu.defaults, *more] if more else None


def lead_of(audit: xr.Dataset, class_label: Any) -> str:
    """The score that best sums up a model."""
    defaults = menu_for(Meaning.of(audit, class_label)).defaults
    return next(name for name in NAMES if name in defaults)


def in_order(scores: xr.Dataset) -> list[str]:
    """The names of the scores, with the lead first. Out of bag, there is no ICI."""
    absent = {"ici"} if (scores["method"] == "oob").any() else set()
    return [name for name in NAMES if name in scores["score"].values and name not in absent]


def by_median(scores: xr.Dataset) -> dict[str, bool]:
    """For the methods paragraph, the scores that the median over refits corrected."""
    wild = (name for name in in_order(scores) if scores["by_median"].sel(score=name).any())
    return {f"median of {name}": True for name in wild}


def median_notes(scores: xr.Dataset) -> list[str]:
    wild = [NAMES[name].short for name in NAMES if f"median of {name}" in by_median(scores)]
    if not wild:
        return []
    why = "Some refits are extreme, or shrunk unlike the original"
    return [f"{why}, so the refits' median corrects: {listed(wild)}."]


def corrected(score: xr.Dataset) -> str:
    return with_interval(score["corrected"], score["lower"], score["upper"])


def in_words(cell: str) -> str:
    """Outside a table, no heading says what the interval is."""
    return cell.replace("(", "(95% CI ")


def difference(score: xr.Dataset) -> str:
    return with_interval(score["difference"], score["difference_lower"], score["difference_upper"])
