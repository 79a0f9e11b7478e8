"""The pieces of a report, and how numbers and pictures are put into them."""

import base64
import io
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure

from dask_stability.report.withheld import without_column_lists, without_message
from dask_stability.report.wording import number

_MOST_FAILURES = 20  # that are listed; the rest mostly repeat their causes
_COMPRESSION = 3  # zlib's usual 6 is slower, for pictures only a tenth smaller


@dataclass
class Section:
    """A heading, then any of: text, a table, pictures and notes. All text is escaped on output."""

    title: str
    text: str = ""
    columns: list[str] = field(default_factory=list)
    rows: list[list[Any]] = field(default_factory=list)
    pictures: list[tuple[str, str]] = field(default_factory=list)  # PNG in base 64, and a caption
    notes: list[str] = field(default_factory=list)  # paragraphs, in smaller print

    def set_table(self, columns: Mapping[str, Sequence[Any]]) -> None:
        """Fill the table from its columns, by heading."""
        self.columns = list(columns)
        self.rows = [list(row) for row in zip(*columns.values(), strict=True)]


def picture(caption: str, draw: Callable[[Axes], Any]) -> tuple[str, str]:
    figure, data = Figure(figsize=(5.6, 4.1), dpi=150, layout="constrained"), io.BytesIO()
    draw(figure.add_subplot())
    # Figure.savefig would draw it twice.
    FigureCanvasAgg(figure).print_png(data, pil_kwargs={"compress_level": _COMPRESSION})
    return base64.b64encode(data.getvalue()).decode(), caption


def provenance(attrs: Mapping[Any, Any], extra: Mapping[str, Any]) -> list[Section]:
    """Failures and warnings, then how the run was made."""
    engine = attrs["engine"]
    if ", " in attrs.get("refits_by_engine", ""):
        engine = f"refits by {attrs['refits_by_engine']}"
    engine = engine.replace("sklearn", "the estimator's own fit")
    facts = {
        "Model": without_column_lists(attrs["model"]),
        "Training rows": number(attrs["n_training_rows"]),
        **extra,
    }
    facts |= {"Seed": attrs["random_state"], "Engine": engine, "Versions": attrs["versions"]}
    how = Section("How the run was made", rows=[list(fact) for fact in facts.items()])
    return [_problems(attrs["failures"], attrs["warnings"]), how]


def _problems(failures: Sequence[str], warned: Sequence[str]) -> Section:
    section = Section("Failures and warnings")
    if not failures:
        section.text = "No fit failed." if warned else "No fit failed, and none gave a warning."
    elif len(failures) == 1:
        section.text = "1 refit failed and is left out of every figure."
    else:
        section.text = f"{len(failures):,} refits failed and are left out of every figure."
    if len(failures) > _MOST_FAILURES:
        section.text += f" The first {_MOST_FAILURES} are listed."
    section.rows = [["Failure", without_message(text)] for text in failures[:_MOST_FAILURES]]
    section.rows += [["Warning", without_message(text)] for text in warned]
    if section.rows:
        section.notes = [
            "Messages are left out, as they may quote the data. They are in the result's attrs, "
            "under failures and warnings."
        ]
    return section
