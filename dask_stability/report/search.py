"""What a report says about a search."""

from functools import partial
from typing import Any

import numpy as np

from dask_stability.plots.choice import plot_risk_curve, risk_of
from dask_stability.report.sections import Section, picture, provenance
from dask_stability.report.wording import number

_METHODS = {
    "ecv": "extrapolated cross-validation (ECV)",
    "gcv": "generalised cross-validation (GCV)",
    "cgcv": "corrected generalised cross-validation (CGCV)",
    "splits": "validation on held-out rows",
}
_MOST_ROWS = 50


def search_sections(result: Any) -> tuple[list[str], list[Section]]:
    """Return the finding, and the sections that back it."""
    risk = risk_of(result)
    curves, sizes = risk.values, risk["n_estimators"].values
    names = risk["settings"].values.ravel() if "settings" in risk.coords else ["the given settings"]
    ranked = np.argsort(curves[:, -1], kind="stable")
    size, least = sizes[-1], curves[ranked[0], -1]
    if hasattr(result, "best_params_"):
        size, least = result.best_params_["n_estimators"], -result.best_score_
    finding = (
        f"The best ensemble has {names[ranked[0]]}. With {size:,} members, its estimated "
        f"{risk.attrs['loss']} is {number(least)}, against {number(curves[ranked[0], 0])} for "
        "one member."
    )
    shown = sorted({0, min(9, len(sizes) - 1), len(sizes) - 1})
    table = Section(
        "Candidates",
        f"Estimated {risk.attrs['loss']}, best first. The winner's estimate is a little hopeful, "
        "since it was chosen for being low.",
        ["Settings", *(f"{sizes[i]:,} member{'s' * (i > 0)}" for i in shown)],
        [[names[row], *map(number, curves[row, shown])] for row in ranked[:_MOST_ROWS]],
    )
    caption = "Risk falls as one over the number of members."
    curve = Section(
        "Risk at every size",
        pictures=[
            picture(caption, partial(plot_risk_curve, result if hasattr(result, "risk_") else risk))
        ],
    )
    facts = {"Estimate": _METHODS[risk.attrs["cv"]], "Candidates": number(len(curves))}
    return [finding], [curve, table, *provenance(risk.attrs, facts)]
