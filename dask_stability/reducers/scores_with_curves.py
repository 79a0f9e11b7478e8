"""Validate scores and curves at once: each refit is read and sorted once, under one method."""

from collections.abc import Sequence
from dataclasses import replace

import xarray as xr

from dask_stability.reducers.corrected_curves import Curve
from dask_stability.reducers.validation import Validation


def scores_with_curves(
    audit: xr.Dataset, validation: Validation, names: list[str], curves: Sequence[Curve]
) -> list[xr.Dataset]:
    """The lazy results of `corrected_performance`, then of each corrected curve.

    ``validation`` is that of the scores with these ``names``. The curves must be about the class
    that they are about, and only one may have steps.
    """
    steps = next((curve.steps for curve in curves if curve.steps is not None), None)
    joint = replace(validation, scores=[*validation.scores, *(curve.score for curve in curves)])
    found, start = joint.of(audit, None, steps), len(names)
    results = [found.isel(score=slice(start)).assign_coords(score=names)]
    for curve in curves:
        results.append(curve.label(found.isel(score=slice(start, start + curve.score.width))))
        start += curve.score.width
    return results
