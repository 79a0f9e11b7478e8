"""Sections, and pages of them, as text or HTML.

A report, a command's output and a notebook's display are three choices of the same sections.
"""

import base64
import io
import re
import textwrap
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

import xarray as xr
from jinja2 import Environment, PackageLoader
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure

from dask_stability.errors import InputError, printable
from dask_stability.plots.style import Sketch
from dask_stability.reducers.bands import compute_together

_COMPRESSION = 3  # zlib's usual 6 is slower, for pictures only a tenth smaller
_LINE_LENGTH = 100  # as in --help
_INTERVAL = re.compile(r"\((\S+ to \S+|95% CI)\)")


class Picture(NamedTuple):
    """A plot that is drawn only if its page is wanted as HTML."""

    caption: str
    draw: Callable[[Axes], Any]

    def png(self) -> str:
        """In base 64."""
        figure, data = Figure(figsize=(5.6, 4.1), dpi=150, layout="constrained"), io.BytesIO()
        self.draw(figure.add_subplot())
        # Figure.savefig would draw it twice.
        FigureCanvasAgg(figure).print_png(data, pil_kwargs={"compress_level": _COMPRESSION})
        return base64.b64encode(data.getvalue()).decode()


@dataclass
class Section:
    """A heading, then any of: text, a table, notes and pictures. All text is escaped on output."""

    title: str
    text: str = ""
    columns: list[str] = field(default_factory=list)
    rows: list[list[Any]] = field(default_factory=list)
    pictures: list[Picture] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)  # paragraphs, in smaller print
    finding: str = ""  # a sentence for the top of the page
    about: str = ""  # the model that the finding is about, if there are several
    done: dict[Any, Any] = field(default_factory=dict)  # what the methods paragraph may claim

    def set_table(self, columns: Mapping[str, Sequence[Any]]) -> None:
        """Fill the table from its columns, by heading."""
        self.columns = list(columns)
        self.rows = [list(row) for row in zip(*columns.values(), strict=True)]

    def as_text(self) -> str:
        rows = [[*map(printable, row)] for row in [self.columns, *self.rows] if row]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        table = ["  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
        lines = [printable(self.title), _wrapped(self.text), *table, *map(_wrapped, self.notes)]
        return "\n".join(filter(None, lines))


@dataclass(frozen=True)
class Page:
    """The findings, a paragraph for each model, and then the sections that back them."""

    title: str
    findings: list[str]
    sections: list[Section]

    @classmethod
    def of(cls, title: str, sections: list[Section]) -> Self:
        by_model: dict[str, list[str]] = {}
        for section in sections:
            if section.finding:
                by_model.setdefault(section.about, []).append(section.finding)
        findings = [f"{name}: " * bool(name) + " ".join(said) for name, said in by_model.items()]
        return cls(title, findings, sections)

    def showing(self, *sections: Section) -> Self:
        """The same findings, above other sections."""
        return replace(self, sections=list(sections))

    def text(self) -> str:
        parts = [*map(_wrapped, self.findings), *(section.as_text() for section in self.sections)]
        return "\n\n".join(filter(None, parts))

    def html(self, *, is_document: bool = False) -> str:
        """For a notebook; or as a document that needs no other file."""
        templates = Environment(loader=PackageLoader("dask_stability.report", "."), autoescape=True)
        templates.filters["unbroken"] = _unbroken
        return templates.get_template("page.html").render(page=self, is_document=is_document)


def _wrapped(text: str) -> str:
    return textwrap.fill(printable(text), _LINE_LENGTH, break_on_hyphens=False)


def _unbroken(cell: Any) -> str:
    """A narrow column may wrap before an interval, but not within it."""
    return _INTERVAL.sub(lambda found: found[0].replace(" ", "\N{NO-BREAK SPACE}"), str(cell))


@dataclass(frozen=True)
class Draft:
    """What will ``write`` a section, given what it ``needs`` once that is computed.

    A need may be, or turn out to be, a reducer's refusal. If the first is, the section only says
    why. The others reach ``write`` as they are.
    """

    title: str
    needs: Sequence[Any]
    write: Callable[..., Section]


def attempt(function: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    """The result, or the refusal to give it."""
    try:
        return function(*arguments, **options)
    except InputError as refusal:
        return refusal


def is_refusal(result: Any) -> bool:
    return isinstance(result, InputError)


def selected(result: Any, position: dict[str, int]) -> Any:
    """One model's share of a result, or of a refusal."""
    return result.isel(position) if isinstance(result, xr.Dataset) else result


def finish(audit: xr.Dataset, drafts: Sequence[Draft]) -> list[Section]:
    """Compute all that the drafts need, and write them."""
    computed = compute_all(audit, [draft.needs for draft in drafts])
    sections = []
    for draft, needs in zip(drafts, computed, strict=True):
        if is_refusal(needs[0]):
            sections.append(_say_why(Section(draft.title), needs[0]))
        else:
            sections.append(draft.write(Section(draft.title), *needs))
    return sections


def refused(title: str, refusal: InputError) -> Draft:
    return Draft(title, [refusal], _say_why)


def _say_why(section: Section, refusal: InputError) -> Section:
    section.text = f"This is not given. {refusal}"
    return section


def compute_all(audit: xr.Dataset, lists: Sequence[Sequence[Any]]) -> Sequence[Sequence[Any]]:
    """Compute lists of results together. A refusal takes the place of its own result only."""
    try:
        return compute_together(audit, *lists)
    except InputError:  # some reducer refused only on seeing the values: find out which
        return [[_alone(audit, need) for need in needs] for needs in lists]


def _alone(audit: xr.Dataset, need: Any) -> Any:
    return attempt(lambda: compute_together(audit, need)[0])


def add_pictures(
    section: Section, captions: Sequence[str], sketches: Sequence[Sketch | InputError]
) -> None:
    """Draw each sketch, or say why it was refused."""
    for caption, sketch in zip(captions, sketches, strict=True):
        if isinstance(sketch, Sketch):
            section.pictures.append(Picture(caption, sketch.plot))
        elif (note := f"A plot is not given. {sketch}") not in section.notes:
            section.notes.append(note)
