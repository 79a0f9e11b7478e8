"""Read stores of formats 1 and 2 as if they had been written today.

Format 1 kept parameters in clear, which are hidden here. It can be read, but not resumed.
"""

import json
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

from dask_stability.study.disclosure import hides_something, shown
from dask_stability.study.outcomes import Numbers, Outcome, Probabilities, kind_for
from dask_stability.study.plan import OWN_FIT, Candidate, CaughtWarning, Record
from dask_stability.study.study import Plan, Study

_HIDDEN_MODEL = re.compile(r"<FunctionModel \w+>")  # as format 2 spelled it
#: Ends a title that may have quoted a hidden value.
_CUT = "(...)"
_WITHHELD = "(its text may quote a hidden parameter)"
_WORD = re.compile(r"\b[^\W\d]\w*")
#: Words that a title may have and a description does not.
_UNDESCRIBED = {"n_jobs", "verbose", "None", "True", "False"}
_SCALAR = re.compile(r"""'[^']*'|"[^"]*"|None|True|False|nan|-?inf|[\d.e+-]+""")


def from_format_2(content: dict[str, Any]) -> dict[str, Any]:
    """The content of a manifest in today's format, where its loose facts are a `Study`."""
    for entry in content["entries"]:
        if fixes := entry["candidate"].pop("fixes", None):  # the faults of format 1 that it mended
            entry["original_suffix"] = fixes.get("original", "")
    attrs, metadata, known = content["attrs"], content.pop("remarks", {}), content["known"]
    n_classes = known["classes"]["shape"][0] if "classes" in known else 0
    outcome: type[Outcome] = Probabilities if n_classes else Numbers  # as a search's members give
    if "task" in attrs:
        outcome = kind_for(attrs["task"], attrs["prediction_method"])
    study = Study.from_attributes(
        {"kind": content["kind"]} | attrs | metadata | metadata.get("facts", {}),
        outcome,
        n_classes=n_classes,
        at_training_rows="counts" in content["layout"]["fields"],
        is_weighted="values" in content["inputs"].get("sample_weight", {}),
    )
    return content | {"study": json.loads(study.to_json()), "metadata": metadata}


def with_format_2_keys(plan: Plan, stored: Sequence[Candidate], taken: Collection[str]) -> Plan:
    """Format 2 keyed a FunctionModel in a grid by a digest that is no longer made.

    Such cells are paired with the ``stored`` ones by their titles, then in order, unless their own
    keys are ``taken`` in the store. A replay refuses a wrong pair.
    """
    given = {each.key for each in plan.candidates}
    unclaimed = {
        old.key: r"FunctionModel\(.*".join(map(re.escape, _HIDDEN_MODEL.split(old.title)))
        for old in stored
        if old.key not in given
    }
    candidates = list(plan.candidates)
    for at, each in enumerate(candidates):
        alike = (key for key, pattern in unclaimed.items() if re.fullmatch(pattern, each.title))
        if each.key not in taken and "FunctionModel(" in each.title and (key := next(alike, None)):
            candidates[at] = replace(each, key=key)
            del unclaimed[key]
    return replace(plan, candidates=tuple(candidates))


def from_format_1(content: dict[str, Any]) -> dict[str, Any]:
    """The content of a manifest, as format 2 would have it."""
    n_splits = content["layout"].pop("n_splits")
    content["layout"]["axes"] = {} if n_splits is None else {"split": n_splits}
    content["known"], content["known_digests"] = content.pop("labels"), content.pop("label_digests")
    inputs, attrs = content["inputs"], content["attrs"]
    models = {"estimator", "scoring", "prediction_method"} & set(inputs)
    inputs.update({name: shown(inputs[name]) for name in models})
    described = [inputs[name] for name in models]
    for entry in content["entries"]:
        entry.update(
            holds_gil=entry["engine"] == OWN_FIT, n_asked=entry["n_refits"], format_version=1
        )
        _hide(entry["candidate"])
        described.append(entry["candidate"]["model"])
    is_name = attrs["model"].isidentifier() or attrs["model"] == "each candidate's own"
    if not is_name or any(map(hides_something, described)):
        attrs["model"] = _title(attrs["model"], *described)
    return content


def _hide(candidate: dict[str, Any]) -> None:
    model = candidate["model"] = shown(candidate["model"])
    params = candidate["params"] = {
        name: text if _SCALAR.fullmatch(text) and "://" not in text else _title(text, model)
        for name, text in candidate["params"].items()
    }
    settings = ", ".join(f"{name}={text}" for name, text in params.items())
    candidate["title"] = settings or _title(candidate["title"], model)


def _title(text: str, *descriptions: Mapping[str, str]) -> str:
    """An object's own ``repr`` stands only if it says no more than the descriptions show."""
    known = _UNDESCRIBED | set(_WORD.findall(" ".join(map(str, descriptions))))
    if not any(map(hides_something, descriptions)) and known >= set(_WORD.findall(text)):
        return text
    name = re.match(r"\w+(?=\(|$)", text)
    return (name[0] if name else "") + _CUT


def without_texts(record: Record) -> Record:
    """Keep only the kinds of format 1's failures and warnings: nothing says what to mask."""
    failures = {}
    for position, cause in record.failures.items():
        kind = re.match(r"\w+: |it killed its worker ", cause)
        failures[position] = (kind[0] if kind else "") + _WITHHELD
    warned: dict[str, list[int]] = {}
    for text, positions in record.warnings.items():
        key = CaughtWarning.parse(text)._replace(message=_WITHHELD).text
        warned[key] = sorted({*warned.get(key, []), *positions})
    return replace(record, failures=failures, warnings=warned)
