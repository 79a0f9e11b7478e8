"""Find rows that are not what their place says: a header of data, or data that are no case."""

import re

import numpy as np
import pandas as pd

from dask_stability.cli.advice import Doubt
from dask_stability.cli.cells import MISSING_MARKS
from dask_stability.cli.files import LAYOUT_ADVICE

#: A number, perhaps with the ".1" that pandas adds to a repeated name.
_NUMBER = r"[-+]?[.,]?\d[\d.,]*(?:[eE][-+]?[\d.]+)?"
#: What spreadsheets call a row of sums or means.
_TOTALS = r"(?i)(?:(?:grand |sub)?totals?|sum|average|mean):?"


def _holds_numbers(numbers: pd.DataFrame, frame: pd.DataFrame) -> pd.Series:
    return numbers.count() > frame.count() / 2


def refuse_data_as_header(frame: pd.DataFrame, numbers: pd.DataFrame, target: str | None) -> None:
    """Stop if the names look like a case. ``target`` is None if no name matches --target."""
    like_data = [
        name
        for name in frame
        if re.fullmatch(_NUMBER, name) or frame[name].isin([re.sub(r"\.\d+$", "", name)]).any()
    ]
    like_names = [
        name
        for name in frame.columns[_holds_numbers(numbers, frame)]
        if name not in (*like_data, *MISSING_MARKS) and re.match(r"(?!Unnamed: )[^\W\d]", name)
    ]
    # pandas heads unnamed columns 0, 1, 2 and so on; a case of small codes may start alike.
    is_counted = list(frame) == list(map(str, range(max(frame.shape[1], 3)))) and not all(
        numbers[name].isin([int(name)]).any() for name in frame
    )
    is_named = target is not None and target not in (*like_data, *MISSING_MARKS)
    if like_data and len(like_data) >= len(like_names) and not is_counted and not is_named:
        place = f", where {target!r} heads V{frame.columns.get_loc(target) + 1}" if target else ""
        raise Doubt(
            f"The first row holds values such as {like_data[0]!r}, so there seems to be no "
            f"header. Pass --no-header and call the columns V1 to V{frame.shape[1]}{place}. If "
            "that row does hold names, pass --header; if it stands above them, --skip-rows."
        )


def refuse_shifted_fields(cells: pd.DataFrame, *, is_guessed: bool) -> None:
    """Where the separator ``is_guessed`` from a row of data, a decimal comma may pass for it."""
    for name in cells if is_guessed else ():
        if cells[name].astype("str").str.contains("[;\t]").mean() > 0.5:
            raise Doubt(f"Column {name} seems to hold several fields. Pass --sep, such as ';'.")
    # An empty field is read as "", and one that is left out as NaN.
    if (is_short := cells.filter(regex="^(?!Unnamed: )").isna().any(axis=1)).any():
        raise Doubt(
            f"Data row {is_short.idxmax()} has too few fields, so its values may have shifted. "
            f"Write NA in empty fields, or remove the row if it is a note. {LAYOUT_ADVICE}"
        )


def refuse_second_header(frame: pd.DataFrame, numbers: pd.DataFrame) -> None:
    """Units or repeated names would otherwise be blamed on every column, or pass for a class."""
    repeats = frame.index[(frame.to_numpy(object) == frame.columns.to_numpy(object)).all(axis=1)]
    if len(repeats):
        raise Doubt(
            f"Data row {repeats[0]} repeats the header. Remove it, or pass --no-header if both "
            "are cases."
        )
    first = frame.iloc[0][_holds_numbers(numbers, frame)].dropna()
    if len(first) > 1 and numbers.iloc[0].isna().all():
        raise Doubt(
            f"Data row 1 holds {first.iloc[0]!r} and no number, where others hold numbers. If "
            "it holds the names, skip what is above with --skip-rows; if units, remove it."
        )


def refuse_totals(frame: pd.DataFrame, numbers: pd.DataFrame) -> None:
    """A spreadsheet's first or last row may sum up the others, and would pass for a case."""
    for row in frame.index[[-1, 0]]:
        body, end = numbers.drop(index=row), numbers.loc[row]
        # Totals are often rounded, and a sum of fewer than three terms matches by chance.
        sums_up = np.isclose(body.sum(), end, rtol=1e-4) & ((body.fillna(0) != 0).sum() >= 3)
        # So does a whole number within the range of the others.
        is_telling = (end > body.max()) | (end < body.min()) | (end % 1 != 0)
        if (sums_up & is_telling & (end != 0)).sum() >= 2:
            raise Doubt(f"Data row {row} is the total of the others. Remove it.")
        for name, cell in frame.loc[row].items():
            # A label that recurs is a category, such as a rating of "Average".
            if re.fullmatch(_TOTALS, str(cell)) and (frame[name] == cell).sum() == 1:
                raise Doubt(
                    f"Data row {row} is labelled {cell!r}, like a mean or total of the others. "
                    "Remove it, or change the label if it is a case."
                )
