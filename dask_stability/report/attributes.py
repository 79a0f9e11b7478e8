"""What a report says about the values that an audit recorded of each fit."""

from dataclasses import replace
from functools import partial
from itertools import islice
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from dask_stability.attributes import BEST_PARAMS, COEFFICIENTS, IMPORTANCES, KINDS
from dask_stability.plots.features import features
from dask_stability.plots.style import Sketch
from dask_stability.reducers.structure import most_notable, selects, tree_stability
from dask_stability.report import withheld
from dask_stability.report.sections import Draft, Section, add_pictures, attempt
from dask_stability.report.subject import Subject
from dask_stability.report.wording import listed, number
from dask_stability.study.plan import OF_ORIGINAL

_MOST_ROWS = 30  # of a table
_MOST_PLOTTED = 20  # predictors, whose names are then still legible
_MOST_CHOICES = 3  # of a parameter or a root: the commonest
_FEW_VALUES = 12  # a parameter that takes more, all numbers, is given as a range


def inside_drafts(subject: Subject) -> list[Draft]:
    """A section for each kind of value that the audit holds."""
    audit = subject.audit
    drafts = [_predictors(subject, kind) for kind in (COEFFICIENTS, IMPORTANCES) if kind in audit]
    if BEST_PARAMS in audit:
        tuned = audit if "parameter" in audit.dims else audit.expand_dims("parameter")
        needs = tuned[BEST_PARAMS].transpose("refit", ...), tuned[OF_ORIGINAL + BEST_PARAMS]
        drafts.append(Draft(subject.title("Tuned parameters"), needs, _write_parameters))
    if "split_feature" in audit:
        roots = audit["split_feature"].isel(node=0, missing_dims="ignore").data
        figures, write = attempt(tree_stability, audit), partial(_write_tree, subject)
        drafts.append(Draft(subject.title("Splits"), [figures, roots], write))
    if names := [n for n in audit.attrs.get("recorded", []) if n not in KINDS and n in audit]:
        values = [audit[each] for name in names for each in (name, OF_ORIGINAL + name)]
        write = partial(_write_functions, audit)
        drafts.append(Draft(subject.title("Other recorded values"), values, write))
    return drafts


def _share(value: Any) -> str:
    """A percentage, in which nearly all and nearly none do not read as all and none."""
    text = f"{float(value):.0%}"
    if text == "0%" and value > 0:
        return "<1%"
    return ">99%" if text == "100%" and value < 1 else text


def _predictors(subject: Subject, kind: str) -> Draft:
    audit, about = subject.audit, ""
    if "classes" in audit[kind].dims:
        classes, event = audit["classes"].values.tolist(), subject.events.labels[0]
        audit = audit.isel(classes=classes.index(event) if event in classes else 0)
        about = f" They are those of the class {audit['classes'].item()}."
    elif "favours" in audit[kind].attrs:
        about = f" A positive one favours the class {audit[kind].attrs['favours']}."
    names = withheld.column_names(audit, np.ravel(audit["feature"]))
    audit = audit.assign_coords(feature=names if "feature" in audit.dims else names[0])
    sketch = attempt(features, audit, show="auto", max_features=_MOST_PLOTTED, recorded=kind)

    def write(section: Section, sketch: Sketch) -> Section:
        [stability] = sketch.needs
        is_selective = selects(stability)
        ordered = most_notable(stability, by_selection=is_selective)
        shown, n_features = ordered.isel(feature=slice(_MOST_ROWS)), ordered.sizes["feature"]
        columns = {
            "Predictor": shown["feature"].values.tolist(),
            "Selected": list(map(_share, shown["selection_frequency"].values)),
            "Same sign": list(map(_share, shown["sign_agreement"].values)),
            "Original": list(map(number, shown["original"].values)),
            "2.5%": list(map(number, shown["lower"].values)),
            "97.5%": list(map(number, shown["upper"].values)),
        }
        if kind == IMPORTANCES:
            del columns["Same sign"]
        section.set_table(columns)
        section.notes = withheld.note_on(subject.audit, columns["Predictor"])
        section.text = (
            f"The final model's {kind}, for the columns as it gets them, after any scaling or "
            f"coding.{about} A column is selected where its value is not zero. The range holds "
            "95% of the refits, and is no confidence interval."
        )
        if n_features > _MOST_ROWS:
            section.text += f" Only the first {_MOST_ROWS} of {n_features:,} are shown."
        add_pictures(section, ["How the refits use each predictor."], [sketch])
        section.done[kind] = True
        if is_selective and np.isfinite(index := float(stability["stability_index"])):
            section.finding = (
                f"A refit selects {number(stability['mean_selected'])} of {n_features:,} columns "
                f"on average, with a stability index of {index:.2f} (1 if all select the same, "
                "near 0 if they select at random)."
            )
            section.text += f" {section.finding}"
            section.done["stability index"] = True
        return replace(section, about=subject.name)

    return Draft(subject.title(kind.capitalize()), [sketch], write)


def _as_text(value: Any) -> str:
    return number(value) if isinstance(value, float) else str(value)


def _commonest(values: Any) -> str:
    """As in "gini (70%), entropy (30%)"."""
    shares = pd.Series([_as_text(value) for value in values]).value_counts(normalize=True)
    said = [f"{value} ({_share(share)})" for value, share in shares[:_MOST_CHOICES].items()]
    if len(shares) > _MOST_CHOICES:
        said.append("and others")
    return ", ".join(said)


def _write_parameters(section: Section, refits: xr.DataArray, original: xr.DataArray) -> Section:
    section.text = "The values that tuning chose, for all rows and for the resamples."
    section.columns = ["Parameter", "Original", "Refits"]
    for name, own, values in zip(
        original["parameter"].values, original.values, refits.values.T, strict=True
    ):
        # A parameter that a fit did not tune is NaN. None is a value that tuning may choose.
        if not (chosen := [value for value in values if value == value]):
            continue
        said = _commonest(value if value == value else "not tuned" for value in values)
        if len(set(chosen)) > _FEW_VALUES and all(isinstance(v, int | float) for v in chosen):
            low, middle, high = map(number, np.percentile(chosen, [2.5, 50, 97.5]))
            said = f"median {middle}; 95% from {low} to {high}"
        section.rows.append([name, _as_text(own) if own == own else "not tuned", said])
    return replace(section, done={BEST_PARAMS: True})


def _write_tree(subject: Subject, section: Section, figures: xr.Dataset, roots: Any) -> Section:
    section.text = "Whether the refits test the same predictors, whatever their thresholds."
    section.columns = ["Figure", "Value", "Meaning"]
    meanings = {
        "root_agreement": "the share of refits with the commonest first split",
        "path_agreement": "the share that ask a point its commonest series of questions",
        "explanation_instability": "0 if the first four levels test the same predictors, 1 if none",
    }
    section.rows = [
        [name.replace("_", " ").capitalize(), number(figures[name]), meaning]
        for name, meaning in meanings.items()
    ]
    tested = sorted(set(roots.astype(str)) - {""})
    names = dict(zip(tested, withheld.column_names(subject.audit, tested), strict=True))
    first = _commonest(names.get(root, "nothing") for root in roots.astype(str))
    finding = f"The refits split first on {first}."
    section.notes = [finding, *withheld.note_on(subject.audit, [first])]
    return replace(section, finding=finding, about=subject.name, done={"splits": True})


def _write_functions(audit: xr.Dataset, section: Section, *arrays: xr.DataArray) -> Section:
    section.text = "What the recorded functions gave. The range is no confidence interval."
    section.columns = ["Value", "Original", "Median", "2.5%", "97.5%", "Refits that have it"]
    n_values = sum(original.size for original in arrays[1::2])
    for refits, original in zip(arrays[::2], arrays[1::2], strict=True):
        axes = [
            withheld.function_labels(audit, own) if dim in original.coords else list(map(str, own))
            for dim, own in ((dim, original[dim].values) for dim in original.dims)
        ]
        for at in islice(np.ndindex(original.shape), _MOST_ROWS - len(section.rows)):
            labels = [axis[i] for axis, i in zip(axes, at, strict=True)]
            values = refits.transpose(..., "refit").values[at]
            values = values[~np.isnan(values)]
            limits = np.percentile(values, [50, 2.5, 97.5]) if len(values) else [np.nan] * 3
            name = f"{refits.name} [{', '.join(labels)}]" if labels else refits.name
            section.rows.append([name, *map(number, (original.values[at], *limits, len(values)))])
    section.notes = withheld.note_on(audit, (row[0] for row in section.rows))
    if n_values > _MOST_ROWS:
        section.text += f" Only the first {_MOST_ROWS} of {n_values:,} values are shown."
    return section


def attribute_methods(done: Any) -> list[str]:
    """The sentences of the methods paragraph that these sections bear out."""
    kept = {
        COEFFICIENTS: "coefficients",
        IMPORTANCES: "predictor importances",
        BEST_PARAMS: "tuned parameters",
        "splits": "splits",
    }
    if not (words := [word for kind, word in kept.items() if kind in done]):
        return []
    sentences = [f"The {listed(words)} of each refit were recorded."]
    if "stability index" in done:
        sentences.append(
            "A predictor counted as selected where its value was not zero, and agreement between "
            "the refits' selections was measured by a stability index (Nogueira et al., 2018)."
        )
    return sentences
