"""What a run is. The front end says it once; the store keeps it, and every result carries it."""

import json
import re
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Self

from dask_stability.study.follow_up import Horizon
from dask_stability.study.outcomes import OUTCOMES, Outcome
from dask_stability.study.plan import Candidate, Cell, Code, KnownArray
from dask_stability.study.resampling import BAGS, BOOTSTRAP, GIVEN, SCHEMES, Scheme

#: Where scores are taken, as ``on=`` names it. A lone test set has the name ``TEST``.
INTERNAL, TEST, SITES = "internal", "test", "sites"
OF_A_TEST = re.compile(r"^test_\d+_")  # any `prefix_of_test`


def prefix_of_test(number: int) -> str:
    """What starts the names of a test set's arrays and dimension, in a store and in a Dataset."""
    return f"test_{number}_"


@dataclass(frozen=True, kw_only=True)
class Design:
    """How rows are drawn and weighted. A count is None where an old store did not keep it."""

    resampling: str  # a key of SCHEMES
    n_rows: int
    at_training_rows: bool = True  # whether those are where predictions are compared
    points_are_named: bool = False  # whether the caller asked for those rows, as ``X_eval``
    #: Whether other points than those rows include some of them; None if that was not checked.
    points_were_seen: bool | None = None
    has_clusters: bool = False  # which are drawn whole
    n_groups: int | None = None
    has_strata: bool = False
    n_strata: int | None = None
    strata_fix_outcome: bool = False  # as in a case-control sample
    is_weighted: bool = False
    n_weighted_rows: int | None = None
    #: What a model's own cross-validation keeps in one fold, if it has one: "grouped" for the
    #: copies of a row or cluster, "identical" for rows that are equal, and "naive" for nothing.
    inner_cv: str | None = None
    has_copies: bool = True  # False for the caller's own resamples, if none holds a row twice
    harmed_by_copies: str = ""  # the parts of the model that copies of a row mislead

    @property
    def scheme(self) -> Scheme:
        return SCHEMES[self.resampling]

    @property
    def is_bootstrap(self) -> bool:
        return self.resampling == BOOTSTRAP

    @property
    def least_risk(self) -> float:
        """What a risk of 0 counts as in log odds: half a case among the training rows."""
        return 1 / (2 * self.n_rows)

    @property
    def label(self) -> str:
        units = "clusters" if self.has_clusters else "rows"
        return self.scheme.label.format(units=units + " in strata" * self.has_strata)

    @property
    def draws(self) -> str:
        """As in "whole clusters (20 in all) with replacement within 3 strata"."""
        units = "whole clusters" if self.has_clusters else "rows"
        if self.has_clusters and self.n_groups:
            units += f" ({self.n_groups:,} in all)"
        strata = "1 stratum" if self.n_strata == 1 else f"{self.n_strata or 0:,} strata"
        return self.scheme.how.format(units=units) + f" within {strata}" * self.has_strata


@dataclass(frozen=True, kw_only=True)
class Study:
    """The model, what it predicts, and the design."""

    model: str  # its title, without any hidden value
    outcome: type[Outcome]
    prediction_method: str = "predict"
    n_classes: int = 0  # in the run, whichever of them are selected later
    event: Any = None  # the class that risks are about, if the caller or the outcome's order says
    event_by: str = ""  # "argument" or "order"
    horizon: Horizon | None = None
    competing: tuple[
        str, ...
    ] = ()  # the statuses that compete with the event, as they may be shown
    tests: tuple[str, ...] = ()  # the names of the test sets
    outputs: tuple[str, ...] = ()  # their names, if the model predicts several
    design: Design

    def prediction_name(self, label: Any = None) -> str:
        """What is predicted, as in "probability of class 1" or "risk by time 5"."""
        return self.outcome.prediction_name(label, self.horizon)

    def with_design(self, **changes: Any) -> Self:
        return replace(self, design=replace(self.design, **changes))

    def to_json(self) -> str:
        return json.dumps(asdict(self) | {"outcome": self.outcome.__name__})

    @classmethod
    def from_json(cls, text: str) -> Self:
        content = json.loads(text)
        content["outcome"] = {kind.__name__: kind for kind in OUTCOMES}[content["outcome"]]
        content |= {name: tuple(own) for name, own in content.items() if isinstance(own, list)}
        return cls(**content | {"design": Design(**content["design"])})

    @classmethod
    def from_attributes(
        cls, attrs: Mapping[Any, Any], outcome: type[Outcome], *, n_classes: int, **design: Any
    ) -> Self:
        """The study of a store before format 3, or of a Dataset without one, from loose facts."""
        label = attrs.get("resampling", GIVEN)
        template = label.removesuffix(" in strata")
        template = template.replace("clusters", "{units}").replace("rows", "{units}")
        resampling = next(name for name, scheme in SCHEMES.items() if scheme.label == template)
        design |= {
            n: int(attrs[n]) for n in ("n_groups", "n_strata", "n_weighted_rows") if attrs.get(n)
        }
        event = attrs.get("event", {})
        return cls(
            model=attrs.get("model", ""),
            outcome=outcome,
            prediction_method=attrs.get("prediction_method", "predict"),
            n_classes=n_classes,
            event=event.get("label"),
            event_by=event.get("by", ""),
            horizon=attrs.get("horizon"),
            outputs=tuple(attrs.get("outputs") or ()),
            design=Design(
                resampling=BAGS if attrs.get("kind") == "search" else resampling,
                n_rows=int(attrs["n_training_rows"]),
                points_are_named=attrs.get("points_are_named", False),
                has_clusters="clusters" in label,
                has_strata="strata" in label,
                strata_fix_outcome=bool(attrs.get("strata_of")),
                inner_cv=attrs.get("inner_cv"),
                **design,
            ),
        )


@dataclass(frozen=True)
class Plan:
    """Everything that decides a run's numbers, apart from how many refits are wanted."""

    kind: str  # "audit", "curve" or "search"
    study: Study
    seed: int
    inputs: dict[str, dict[str, str]]  # fingerprints, by the argument's name
    candidates: tuple[Candidate, ...]
    has_grid: bool
    axes: dict[str, int]  # the name and length of each axis beside the candidates
    known: dict[str, KnownArray]
    attrs: dict[str, Any]  # what labels the arrays; fixed when a store is made
    modules: tuple[frozenset[str], ...]  # by candidate, the code that its fingerprint cannot see
    code: tuple[Code, ...] = ()  # by candidate; a run needs it
    #: What the caller says about the run that changes no refit. The latest word stands.
    metadata: dict[str, Any] = field(default_factory=dict)

    @property
    def libraries(self) -> list[str]:
        return sorted(set[str]().union(*(code.libraries for code in self.code)))

    def with_design(self, **changes: Any) -> Self:
        return replace(self, study=self.study.with_design(**changes))

    def first_cell(self, candidate: int) -> Cell:
        return candidate, *[0] * len(self.axes)
