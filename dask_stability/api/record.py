"""From the argument ``record`` to recorders, and what a store must know of them."""

import re
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, Self, cast

from dask_stability.api.results.variables import OF_A_HORIZON, OF_A_RECORDING, RESERVED
from dask_stability.attributes import BEST_PARAMS, COEFFICIENTS, IMPORTANCES, KINDS
from dask_stability.attributes.names import (
    Offered,
    common_columns,
    described_columns,
    has_one_hot,
    prefixes_in,
    refuse_shifting_codes,
)
from dask_stability.errors import InputError, RecordError
from dask_stability.fitting.job import Job
from dask_stability.fitting.recording import FeatureAxis, Recording
from dask_stability.fitting.refit import Refit
from dask_stability.store.backends import Backend
from dask_stability.store.manifest import Manifest
from dask_stability.study.disclosure import public
from dask_stability.study.plan import OF_ORIGINAL
from dask_stability.study.rare import n_rare_texts
from dask_stability.study.sample import Memo, Sample
from dask_stability.study.study import OF_A_TEST, Plan

_FORMS = (
    f"record must be one of {', '.join(map(repr, KINDS))}, a dict from names to functions of the "
    "fitted model, or a list of these"
)
#: A name is also a folder of the store, whose file system may not tell capitals from small letters.
_NAME = re.compile(r"[A-Za-z]\w{0,63}", re.ASCII)
_TAKEN = {*RESERVED["audit"], *OF_A_HORIZON, *OF_A_RECORDING, *KINDS, "records", "labels"}


@dataclass(frozen=True)
class ToRecord:
    """What is kept of each fit, beside its predictions."""

    kinds: frozenset[str]
    functions: Mapping[str, Callable[[Any], Any]]

    @classmethod
    def check(cls, record: Any) -> Self:
        record = [] if record is None else record
        kinds: set[str] = set()
        functions: dict[str, Callable[[Any], Any]] = {}
        for item in record if isinstance(record, list | tuple | set) else [record]:
            if isinstance(item, str) and item in KINDS:
                kinds.add(item)
            elif isinstance(item, Mapping) and all(map(callable, item.values())):
                for name, function in item.items():
                    _check_name(name, functions)
                    functions[name] = function
            else:
                got = repr(item) if isinstance(item, str) else f"a {type(item).__name__}"
                if isinstance(item, Mapping):
                    got = "a dict with a value that is no function"
                raise InputError(f"{_FORMS}; got {got}.")
        return cls(frozenset(kinds), functions)

    def added_to(self, plan: Plan, job: Job, backend: Backend | None) -> tuple[Plan, Job]:
        """The plan and the job of an audit that also records this."""
        if not (self.kinds or self.functions):
            return plan, job
        sample = replace(job.sample, recorded=self.kinds, shared=Memo())
        refits = [
            replace(refit, sample=sample, position=position)
            for position, refit in enumerate(job.candidates)
        ]
        offered, features = [self._offered(cast(Refit, refit)) for refit in refits], None
        if self.kinds & {COEFFICIENTS, IMPORTANCES}:
            # A stored run keeps its axis, for its arrays have room for no other.
            stored = Manifest.read(backend) if backend else None
            names, outcome = stored and stored.attrs.get("features"), refits[0].outcome
            rows = "output" if outcome.method == "predict" else "coefficient_row"
            features = FeatureAxis(
                names=tuple(names or dict.fromkeys(name for own in offered for name in own)),
                offered=[{name: column.size for name, column in own.items()} for own in offered],
                rows=rows if outcome.classes is None else "classes",
            )
        facts = plan.metadata["facts"] | _facts_of_names(offered, sample)
        recorded, modules = sorted([*self.kinds, *self.functions]), set[str]()
        inputs = {f"record[{name!r}]": public(f, modules) for name, f in self.functions.items()}
        attrs = {
            "recorded": recorded,
            "features": features and list(features.names),
            "feature_prefixes": sorted({p for r in refits for p in prefixes_in(r.estimator)}),
        }
        plan = replace(
            plan,
            inputs=plan.inputs | {"record": {"": ", ".join(recorded)}} | inputs,
            attrs=plan.attrs | attrs,
            modules=tuple(own | modules for own in plan.modules),
            metadata=plan.metadata | {"facts": facts},
        )
        recorders = [
            Recording(functions=self.functions, features=features, per_refit=per_refit)
            for per_refit in (False, True)
        ]
        return plan, replace(
            job.with_main(recorders=[*job.main.recorders, *recorders]),
            candidates=refits,
            also_given=[*job.also_given, *self.functions.values()],
        )

    def _offered(self, refit: Refit) -> dict[str, Offered]:
        """The columns whose names may be recorded: the final model's, or else those of ``X``."""
        with warnings.catch_warnings(action="ignore"):  # the fit on all rows will give them
            if self.kinds - {BEST_PARAMS}:
                refuse_shifting_codes(refit.estimator)
                return refit.offered_columns()
            if self.functions and has_one_hot(refit.estimator):
                with suppress(RecordError):  # a function needs no names from the steps
                    return refit.offered_columns()
                return {"": Offered(size=1.0, is_rare=True)}  # for all that is known
        return _own_columns(refit.sample)


def _own_columns(sample: Sample) -> dict[str, Offered]:
    if not hasattr(X := sample.X, "columns"):
        return {}
    return dict(zip(map(str, X.columns), described_columns(X), strict=True))


def _facts_of_names(offered: Sequence[Mapping[str, Offered]], sample: Sample) -> dict[str, Any]:
    """Which recorded names a report may show. The rare ones are only counted."""
    # An imputer can make a rare dummy look common, so the table's own are counted too.
    offered = [*offered, {name: own for name, own in _own_columns(sample).items() if own.is_rare}]
    common = common_columns(offered)
    n_rare = len(set().union(*offered)) - len(common) + n_rare_texts(sample.X)
    if sample.classes is not None and sample.horizon is None:
        n_rare += n_rare_texts(sample.y)
    return {"common_columns": common, "n_rare_categories": n_rare}


def _check_name(name: Any, earlier: Mapping[str, Any]) -> None:
    if not (isinstance(name, str) and _NAME.fullmatch(name)):
        raise InputError(
            "A name in record must start with a letter, and have up to 64 ASCII letters, digits "
            f"and underscores; got {name!r}."
        )
    others = {other.lower() for other in earlier}
    own = name.lower()
    meets_an_axis = any(  # the axes of a name's values are called name_0, name_1 and so on
        re.fullmatch(rf"{other}_\d", own) or re.fullmatch(rf"{own}_\d", other) for other in others
    )
    is_reserved = own in _TAKEN or own.startswith((OF_ORIGINAL, "point_level"))
    is_reserved |= bool(OF_A_TEST.match(own))
    if is_reserved or meets_an_axis or own in others:
        raise InputError(f"The audit has another use for the name {name!r}. Rename it in record.")
