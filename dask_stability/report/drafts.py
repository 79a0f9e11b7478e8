"""Sections whose figures are still lazy, so that one reading of the predictions serves them all."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import xarray as xr

from dask_stability.errors import InputError
from dask_stability.plots.style import Sketch
from dask_stability.reducers.bands import compute_together
from dask_stability.report.sections import Picture, Section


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
