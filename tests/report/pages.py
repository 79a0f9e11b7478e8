"""Read a written report back, as a reader would."""

import html
import re
from typing import NamedTuple

import dask_stability as dst


class Read(NamedTuple):
    text: str
    header: list[str]
    rows: dict[str, list[str]]  # by the first cell
    captions: list[str]

    @property
    def facts(self):
        return {name: cell for name, [cell] in self.rows.items()}


def _within(tag, markup):
    found = re.findall(rf"<{tag}(?: [^>]*)?>(.*?)</{tag}>", markup, re.S)
    return [html.unescape(text).replace("\N{NO-BREAK SPACE}", " ") for text in found]


def sections_of(path):
    sections = {}
    for markup in path.read_text("utf-8").split("<section")[1:]:
        rows = [_within("td", row) for row in markup.split("<tr>")]
        sections[_within("h2", markup)[0]] = Read(
            text=" ".join(_within("p", markup)),
            header=_within("th", markup),
            rows={row[0]: row[1:] for row in rows if row},
            captions=_within("figcaption", markup),
        )
    return sections


def report(audit, folder, **options):
    return sections_of(dst.write_report(audit, folder / "report.html", **options))


def shows(cell, *values):
    """Whether a cell holds just these numbers, each to the places that it prints."""
    printed = re.findall(r"-?\d+(?:\.\d+)?", cell.replace(",", ""))
    return len(printed) == len(values) and all(
        abs(float(text) - float(value)) <= 0.51 * _last_place(text)
        for text, value in zip(printed, values, strict=True)
    )


def _last_place(text):
    if "." in text:
        return 10.0 ** -len(text.partition(".")[2])
    return 1 if text == "0" else 10.0 ** (len(text) - len(text.rstrip("0")))
