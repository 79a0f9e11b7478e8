"""The candidates of a search: each as an estimator with its kernels, and all fitted to one fold."""

from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from numbers import Integral
from typing import Any, NoReturn

from sklearn.base import clone

from dask_stability import kernels
from dask_stability.errors import Unsupported
from dask_stability.kernels.base import Kernel
from dask_stability.kernels.features import Features
from dask_stability.kernels.pipeline import PipelineKernel
from dask_stability.study.fingerprint import describe, digest
from dask_stability.study.parts import Path, assign, fresh, is_open, seeds
from dask_stability.study.plan import Array
from dask_stability.study.resampling.base import Draw
from dask_stability.study.sample import Sample


@dataclass(frozen=True)
class _OpenSeed:
    """Stands for the seed that each refit puts at ``path`` in the search."""

    path: Path


def with_seeds_marked(search: Any) -> Any:
    """A copy in which open seeds can be followed, wherever a grid moves or overwrites them."""
    marked = fresh(search)
    for path, seed in seeds(marked).items():
        if is_open(path, seed):
            assign(marked, path, _OpenSeed(path))
    return marked


def with_params(estimator: Any, params: Mapping[str, Any]) -> Any:
    try:
        return clone(estimator).set_params(**clone(dict(params), safe=False))
    except (ValueError, TypeError, AttributeError):
        raise Unsupported("a candidate of the search cannot be made") from None


class Candidate:
    """One setting of a search whose seeds are marked."""

    def __init__(self, search: Any, params: Mapping[str, Any], sample: Sample) -> None:
        self.params, self.estimator = params, with_params(search.estimator, params)
        self.seed_sources: dict[Path, Path] = {}
        is_left_to_chance = False
        for path, seed in seeds(self.estimator).items():
            is_left_to_chance |= is_open(path, seed)
            if isinstance(seed, _OpenSeed):
                self.seed_sources[path] = seed.path
                assign(self.estimator, path, None)
        if is_left_to_chance:
            raise Unsupported("the search's grid leaves a random_state to chance")
        self.kernels = kernels.find(self.estimator, sample)

    def seeded(self, draw: Draw) -> Draw:
        """A draw of the search's, as it reaches this candidate."""
        own = {path: draw.seeds[source] for path, source in self.seed_sources.items()}
        return draw._replace(seeds=own).for_part(self.estimator)

    def require_valid(self, names: Sequence[str]) -> None:
        """Refuse if a part that has one of these parameters objects before it reads any data."""
        owners = {name.rpartition("__")[0] for name in names}
        parts = {"": self.estimator} | (self.estimator.get_params() if any(owners) else {})
        for owner in owners:
            try:
                with suppress(_DataWasRead):
                    clone(parts[owner]).fit(_NoData(), _NoData())
            except Exception:
                raise Unsupported("a candidate of the search would fail") from None


class _DataWasRead(BaseException):
    """Not an Exception, which scikit-learn might catch."""


class _NoData:
    def __getattr__(self, name: str) -> NoReturn:
        raise _DataWasRead


class Entrant:
    """A candidate with one of its kernels, taken apart into what it may share with others."""

    def __init__(self, candidate: Candidate, kernel: Kernel) -> None:
        self.candidate, self.kernel = candidate, kernel
        self.pipeline = kernel if isinstance(kernel, PipelineKernel) else None
        self.tail = self.pipeline.tail if self.pipeline else kernel

    @cached_property
    def preparation(self) -> Hashable:
        """Equal for entrants that make the same table of a fold."""
        if not self.pipeline:
            return None
        return digest(describe(self.pipeline.estimator.steps[: self.pipeline.n_head]))

    @cached_property
    def family(self) -> Hashable:
        """Equal for tails that are stages of one fit."""
        name, tail = self.tail.size_parameter, self.tail
        if not name or not isinstance(tail.estimator.get_params()[name], Integral):
            return self
        rest = digest(describe(with_params(tail.estimator, {name: 1})))
        return tail.name, rest, tuple(self.candidate.seed_sources.items())

    def for_tail(self, draw: Draw) -> Draw:
        if not self.tail.is_seeded:
            return draw
        draw = self.candidate.seeded(draw)
        return self.pipeline.for_tail(draw) if self.pipeline else draw


class Lineup:
    """A search's entrants in order, grouped by preparation and then by family."""

    def __init__(self, entrants: Sequence[Entrant]) -> None:
        self.entrants = entrants
        groups: dict[Hashable, dict[Hashable, list[Entrant]]] = defaultdict(dict)
        for entrant in entrants:
            groups[entrant.preparation].setdefault(entrant.family, []).append(entrant)
        self._groups = [list(families.values()) for families in groups.values()]

    def predictions(self, features: Features, draw: Draw) -> list[Array]:
        """Each entrant's, or else `Unsupported`."""
        found: dict[Entrant, Array] = {}
        for families in self._groups:
            pipeline = families[0][0].pipeline
            table = pipeline.head.fit(features, draw.counts) if pipeline else features
            for family in families:
                found |= zip(family, _fit_family(family, table, draw), strict=True)
        return [found[entrant] for entrant in self.entrants]


def _fit_family(family: Sequence[Entrant], table: Features, draw: Draw) -> list[Array]:
    largest = family[0] if len(family) == 1 else max(family, key=lambda one: one.tail.size)
    tail, draw = largest.tail, largest.for_tail(draw)
    tail.admit(table)
    if len(family) == 1:
        if fitted := tail.fit(table, [draw])[0]:
            return [fitted.predictions]
    else:
        sizes = sorted({entrant.tail.size for entrant in family})
        if stages := tail.stages(table, draw, sizes):
            return [stages[sizes.index(entrant.tail.size)].predictions for entrant in family]
    raise tail.refusal("could not be fitted by its kernel on an inner fold")
