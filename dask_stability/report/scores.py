"""What the scores are called, in a table and in a sentence."""

import xarray as xr

from dask_stability.metrics.table import BY_NAME
from dask_stability.report.wording import listed, with_interval


def in_order(scores: xr.Dataset) -> list[str]:
    """The names of the scores, with the headline first. Out of bag, there is no ICI."""
    absent = {
        s.name for s in BY_NAME.values() if s.needs_all_rows and scores["method"] != "optimism"
    }
    return [name for name in BY_NAME if name in scores["score"].values and name not in absent]


def by_median(scores: xr.Dataset) -> dict[str, bool]:
    """For the methods paragraph, the scores that the median over refits corrected."""
    wild = (name for name in in_order(scores) if scores["by_median"].sel(score=name).any())
    return {f"median of {name}": True for name in wild}


def median_notes(scores: xr.Dataset) -> list[str]:
    wild = [BY_NAME[name].label for name in BY_NAME if f"median of {name}" in by_median(scores)]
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


def in_a_sentence(name: str) -> str:
    return "the AUC" if name == "auc" else BY_NAME[name].in_words
