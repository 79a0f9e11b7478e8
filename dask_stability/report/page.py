"""Write a report."""

import os
import re
from pathlib import Path
from typing import Any

import xarray as xr
from jinja2 import Environment, PackageLoader

from dask_stability.errors import InputError
from dask_stability.report.audit import audit_sections
from dask_stability.report.search import search_sections

_INTERVAL = re.compile(r"\((\S+ to \S+|95% CI)\)")


def write_report(
    result: Any,
    path: str | os.PathLike[str],
    *,
    class_label: Any = None,
    threshold: float | None = None,
    by: Any = None,
) -> Path:
    """Write one offline HTML page about an audit or a search, and return its path.

    For an audit, it is the internal validation and the stability analysis of a paper: the data,
    corrected scores with 95% intervals, corrected calibration and decision curves, instability,
    any subgroups, any models side by side, the least stable cases (by their index labels), how
    the run was made, and a methods paragraph. A section that cannot be given says why.

    Parameters
    ----------
    result : xarray.Dataset or fitted EnsembleSearchCV
    path : path
    class_label : optional
        The event. By default the audit's own; failing that, both of two classes, or the least
        stable of more.
    threshold : float, optional
        For the table and plot of classification instability. For probabilities, by default the
        observed risk to two significant digits; other predictions then get neither.
    by : array-like or str, optional
        Subgroups of an audit's points, as `summarize` takes them. They get a table.
    """
    kind = result.attrs.get("kind") if isinstance(result, xr.Dataset) else None
    if kind == "audit":
        title = "Validation and stability" if "counts" in result else "Prediction stability"
        findings, sections = audit_sections(
            result, class_label=class_label, threshold=threshold, by=by
        )
    elif kind == "search" or hasattr(result, "risk_"):
        if by is not None:
            raise InputError(
                "by divides the points of an audit, but this is a search. Leave it out."
            )
        title, (findings, sections) = "Ensemble search", search_sections(result)
    else:
        raise InputError(
            "result must be an audit, members' predictions or a fitted EnsembleSearchCV; got "
            f"{type(result).__name__}. For a frontier, pass open_predictions(store)."
        )
    environment = Environment(loader=PackageLoader("dask_stability.report", "."), autoescape=True)
    environment.filters["unbroken"] = _unbroken
    page = environment.get_template("page.html").render(
        title=title, findings=findings, sections=sections
    )
    Path(path).write_text(page, encoding="utf-8")
    return Path(path)


def _unbroken(cell: Any) -> str:
    """A narrow column may wrap before an interval, but not within it."""
    return _INTERVAL.sub(lambda found: found[0].replace(" ", "\N{NO-BREAK SPACE}"), str(cell))
