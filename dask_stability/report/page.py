"""Write a report."""

import os
from pathlib import Path
from typing import Any

import xarray as xr

from dask_stability.docstrings import documented
from dask_stability.errors import InputError
from dask_stability.reducers.views import as_dataset
from dask_stability.report.audit import audit_report
from dask_stability.report.curve import curve_report
from dask_stability.report.search import search_report
from dask_stability.report.withheld import without_rare_classes


@documented
def write_report(
    result: Any,
    path: str | os.PathLike[str],
    *,
    class_label: Any = None,
    threshold: float | None = None,
    by: Any = None,
    mape: float | None = None,
) -> Path:
    """Write one offline HTML page about an audit, a curve or a search, and return its path.

    For an audit, it is the internal validation and the stability analysis of a paper: the data,
    corrected scores with 95% intervals, corrected calibration and decision curves, instability,
    any subgroups, any models side by side, the least stable cases (by their index labels), how
    the run was made, and a methods paragraph. A section that cannot be given says why.
    For a curve, it has the plots, a table by training size, and a methods paragraph.
    No page names a category of under five rows.

    $parameters
    result : Audit, xarray.Dataset or fitted EnsembleSearchCV
        An audit, a curve, members' predictions or a search.
    class_label : optional
        The event. By default the audit's own; failing that, both of two classes, or the least
        stable of more.
    by : array-like or str, optional
        Subgroups of an audit's points, as `summarize` takes them. They get a table.
    mape : float, optional
        For a curve, a target. The page then states the sample size that it needs.

    Returns
    -------
    pathlib.Path
        Of the page.

    Examples
    --------
    >>> from tempfile import TemporaryDirectory
    >>> from sklearn.datasets import load_diabetes
    >>> from sklearn.linear_model import Ridge
    >>> from dask_stability import stability_curve
    >>> curve = stability_curve(Ridge(0.01), *load_diabetes(return_X_y=True), random_state=0)
    >>> with TemporaryDirectory() as folder:
    ...     write_report(curve, f"{folder}/curve.html", mape=5).name
    'curve.html'
    """
    result = as_dataset(result)
    kind = result.attrs.get("kind") if isinstance(result, xr.Dataset) else None
    if mape is not None and kind != "curve":
        raise InputError("mape is a target for the result of stability_curve. Leave it out.")
    if kind == "audit":
        result, class_label = without_rare_classes(result, class_label)
        page = audit_report(result, class_label=class_label, threshold=threshold, by=by)
    elif kind == "curve":
        of_audits = {"class_label": class_label, "threshold": threshold, "by": by}
        if given := [name for name, value in of_audits.items() if value is not None]:
            raise InputError(f"{given[0]} is for an audit, but this is a curve. Leave it out.")
        page = curve_report(result, mape)
    elif kind == "search" or hasattr(result, "risk_"):
        if by is not None:
            raise InputError(
                "by divides the points of an audit, but this is a search. Leave it out."
            )
        page = search_report(result)
    else:
        raise InputError(
            "result must be an audit, a curve, members' predictions or a fitted EnsembleSearchCV; "
            f"got {type(result).__name__}. For a frontier, pass open_predictions(store)."
        )
    Path(path).write_text(page.html(is_document=True), encoding="utf-8")
    return Path(path)
