"""From a search's request to its run, on the engine and store that audits use."""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import xarray as xr
from sklearn.exceptions import FitFailedWarning

from dask_stability.api.request import code_of, make_plan
from dask_stability.api.results.datasets import search_dataset
from dask_stability.api.search import candidates
from dask_stability.api.search.request import SearchRequest, ecv_or_folds, make_splits
from dask_stability.api.search.steps import Preparer
from dask_stability.engine import PilotsFailedError, Run, check_room, settings
from dask_stability.engine.isolation import repeat_warnings
from dask_stability.errors import InputError, StabilityWarning, StoreError
from dask_stability.fitting import recorders
from dask_stability.fitting.job import FitSet, Job
from dask_stability.fitting.member import Member
from dask_stability.reducers.ensembles.gcv import kind_of_members, refuse_learned_features
from dask_stability.study import grid, tables
from dask_stability.study.disclosure import Redactor, cause_of, public
from dask_stability.study.fingerprint import describe, describe_data, digest
from dask_stability.study.parts import fresh
from dask_stability.study.plan import Array, KnownArray
from dask_stability.study.resampling import BAGS
from dask_stability.study.resampling.bags import EnsembleBags, with_one_member
from dask_stability.study.sample import Memo, Sample
from dask_stability.study.study import Design, Plan, Study

_MOST_SHOWN = 3  # causes in a warning; failures in a grid tend to share one


class CandidatesFailedWarning(StabilityWarning, FitFailedWarning):
    """Some candidates of a search failed. A filter for either base class applies."""


class AllFailedError(Exception):
    """No candidate is left. It never reaches the user, who gets a candidate's own error."""


class Failures:
    """The first cause for each candidate that failed, by its position in the grid."""

    def __init__(self, n_candidates: int, *, are_tolerated: bool) -> None:
        self.n_candidates = n_candidates
        self.are_tolerated = are_tolerated and n_candidates > 1
        self.causes: dict[int, str] = {}

    @property
    def remaining(self) -> list[int]:
        return [position for position in range(self.n_candidates) if position not in self.causes]

    def add(self, causes: Mapping[int, str]) -> None:
        self.causes = {**causes, **self.causes}
        if len(self.causes) == self.n_candidates:
            raise AllFailedError(self.n_candidates)

    @contextmanager
    def charged_to(self, position: int, *given: Any) -> Iterator[None]:
        """Count an error as this candidate's failure. ``given`` may hold values to hide."""
        try:
            yield
        except Exception as error:
            # The machine's troubles say nothing about a candidate.
            if not self.are_tolerated or isinstance(error, MemoryError | StoreError):
                raise
            self.add({position: cause_of(error, Redactor(*given))})

    def warn(self, titles: Sequence[str], error_score: float) -> None:
        if self.causes:
            shown = sorted(self.causes)[:_MOST_SHOWN]
            examples = " ".join(f"{titles[at]}: {self.causes[at].rstrip('.')}." for at in shown)
            warnings.warn(
                f"{len(self.causes)} of {self.n_candidates} candidates failed, and get the score "
                f"{error_score}. {examples}",
                CandidatesFailedWarning,
                stacklevel=3,
            )


#: For each stored array that is known before any fit, the argument that a message should name.
_SOURCES = {"outcome": "y", "test_outcome": "y_test", "held_out": "cv's validation rows"}
_BYTES_PER_ROW = 10  # the least that a member stores for a row: a prediction and a count
_USES_OUTCOME = (
    "the steps before the ensemble do not give the same table without y as with it, so members "
    "fitted on all rows would be judged by outcomes that the steps have seen."
)


class PreparedSearch:
    """A request, with its rows for judging chosen and its pipelines' earlier steps fitted.

    Candidates are known by their position in the grid.
    """

    def __init__(self, request: SearchRequest, *, tolerates_failures: bool = False) -> None:
        self.request, self.data, cells = request, request.data, request.cells
        self.failures = Failures(len(cells), are_tolerated=tolerates_failures)
        self._estimators = list(map(request.configured, range(len(cells))))
        self._pieces = list(map(candidates.taken_apart, self._estimators))
        # The number of members is left out of fingerprints, so that more can extend a store.
        self.ensembles = [with_one_member(pieces.ensemble) for pieces in self._pieces]
        self._samples: dict[int, list[Sample]] = {}  # by candidate, then by split
        self.training_rows = [np.arange(request.sample.n_rows)]
        self.held_out: Array | None = None
        preparer = Preparer(request.sample, self.data.for_model.y)
        self.cv = request.cv
        if self.cv is None or isinstance(self.cv, str):
            self.cv = self._settle(preparer)
        if not (self.cv is None or isinstance(self.cv, str)):
            self.training_rows, self.held_out = splits = make_splits(self.cv, request)
            for at in self.failures.remaining:
                with self.failures.charged_to(at, self._estimators[at]):
                    self._samples[at] = preparer.on_splits(self._pieces[at], cells[at], *splits)
        repeat_warnings(preparer.warnings)
        self.described, self._modules = grid.candidates(cells, self._estimators)

    def _title(self, position: int) -> str:
        cell, estimator = self.request.cells[position], self._estimators[position]
        return grid.candidates([cell], [estimator])[0][0].title

    def _settle(self, preparer: Preparer) -> Any:
        """Fit the steps on all rows, and name the estimate; or, for "auto", perhaps give folds."""
        request, reason = self.request, None
        for at in self.failures.remaining:
            with self.failures.charged_to(at, self._estimators[at]):
                if sample := preparer.on_all_rows(self._pieces[at], request.cells[at]):
                    self._samples[at] = [sample]
                else:
                    reason = f"{self._title(at)}: {_USES_OUTCOME}"
                    break
        if reason and request.cv != "auto":
            raise InputError(f"{reason} Use cv='auto' or folds, which refit the steps in each.")
        if request.cv not in ("auto", "ecv"):
            return request.cv
        ensembles = {at: self.ensembles[at] for at in self.failures.remaining}
        return ecv_or_folds(request, ensembles, title=self._title, reason=reason)

    @property
    def method_name(self) -> str:
        return (self.cv or "ecv") if self.held_out is None else "splits"

    @contextmanager
    def running(self, capacity: int) -> Iterator["SearchRun"]:
        """Begin or resume the run, with room for so many members of each candidate and split."""
        request = self.request
        with ExitStack() as exits:
            while True:
                positions = self.failures.remaining
                smoothers = self._smoothers(positions)
                # A race stops most candidates early, and each of its rounds checks the disk itself.
                if not (request.resumes or (request.backend and request.has_scorer)):
                    n_fits = len(positions) * len(self.training_rows) * capacity
                    check_room(n_fits * request.sample.n_rows * _BYTES_PER_ROW, request.backend)
                try:
                    run = Run(
                        self._plan(positions, smoothers),
                        self._job(positions, smoothers, capacity),
                        request.backend,
                        engine=request.engine,
                        skip_failures=self.failures.are_tolerated,
                        tries_all_pilots=self.failures.are_tolerated,
                    )
                    run = exits.enter_context(run)
                    break
                except PilotsFailedError as error:
                    self.failures.add({positions[at]: c for at, c in error.causes.items()})
            yield SearchRun(search=self, run=run, places={p: at for at, p in enumerate(positions)})

    def _smoothers(self, positions: list[int]) -> str | None:
        """How the members give their degrees of freedom, if those are to be stored."""
        if self.held_out is not None or self.data.weights is not None:
            return None
        ensembles = [self.ensembles[at] for at in positions]
        given = [self._samples[at][0].X for at in positions]
        kind = candidates.smoother_kind(ensembles, given, self.cv)
        if kind == "linear" and self.cv in ("gcv", "cgcv"):
            refuse_learned_features([kind_of_members(self.described[at].model) for at in positions])
        return kind

    def _plan(self, positions: list[int], smoothers: str | None) -> Plan:
        request, sample = self.request, self.request.sample
        known = dict(request.known)
        if self.held_out is not None:
            known["held_out"] = KnownArray(("split", "point"), self.held_out)
        base = grid.with_params(request.estimator, {})
        with_one_member(candidates.ensemble_in(base)).set_params(random_state=request.seed)
        inputs = {
            "estimator": public(base),
            "cv": {"splits": digest([digest(rows) for rows in self.training_rows])},
            "degrees of freedom": describe(smoothers),
        }
        if request.backend:
            given = {"X": sample.X, "groups": self.data.clusters}
            given["X_test"] = (*sample.points, None)[1]
            given |= {_SOURCES.get(name, name): a.values for name, a in known.items()}
            inputs |= {name: describe_data(tables.as_pandas(t)) for name, t in given.items()}
        choice = request.choice and request.choice | {"cv": self.method_name}
        modules = [self._modules[at] for at in positions]
        return make_plan(
            self.data,
            sample,
            kind="search",
            seed=request.seed,
            inputs=inputs,
            candidates=tuple(self.described[at] for at in positions),
            has_grid=request.has_grid,
            axes={} if self.held_out is None else {"split": len(self.held_out)},
            known=known,
            study=Study(
                model=grid.title(request.estimator),
                outcome=type(request.outcome),
                prediction_method=request.outcome.method,
                n_classes=0 if sample.classes is None else len(sample.classes),
                design=Design(
                    resampling=BAGS,
                    n_rows=sample.n_rows,
                    has_clusters=self.data.clusters is not None,
                    is_weighted=self.data.weights is not None,
                ),
            ),
            attrs={"cv": self.method_name},
            modules=modules,
            code=code_of((self._estimators[at] for at in positions), modules),
            metadata={"choice": choice} | ({"raced": True} if request.has_scorer else {}),
        )

    def _job(self, positions: list[int], smoothers: str | None, capacity: int) -> Job:
        # A sample keeps kernels by position in the job, so no earlier job's may be used again.
        samples = {id(sample): sample for at in positions for sample in self._samples[at]}
        unused = {key: replace(sample, shared=Memo()) for key, sample in samples.items()}
        members = FitSet(
            name="members",
            size=capacity,
            resampler=EnsembleBags(
                ensembles=[self.ensembles[at] for at in positions],
                training_rows=self.training_rows,
                n_rows=self.request.sample.n_rows,
                n_columns=[list(map(_n_columns, self._samples[at])) for at in positions],
                weights=self.data.weights,
                n_members=capacity,
            ),
            recorders=[
                recorders.Predictions({"predictions": "point", "test_predictions": "test_point"}),
                recorders.Counts("uint16"),
                *([recorders.DegreesOfFreedom()] if smoothers else []),
            ],
        )
        fitters = [self._fitter(at, [unused[id(s)] for s in self._samples[at]]) for at in positions]
        return Job(candidates=fitters, sets=[members])

    def _fitter(self, position: int, samples: list[Sample]) -> Member:
        """What fits one candidate's members, given its sample for each split."""
        ensemble, (first, *later) = self.ensembles[position], samples
        shared: dict[str, Any] = {
            "outcome": self.request.outcome,
            "weights": self.data.weights,
            "threads": settings.threads_per_refit(),
        }
        if not self._pieces[position].steps:
            return Member(estimator=ensemble, sample=first, **shared)

        def on(sample: Sample, later_splits: list[Member]) -> Member:
            return Member(
                estimator=candidates.keep_column_names(fresh(ensemble), sample.X),
                sample=sample,
                is_prepared=True,
                later_splits=later_splits,
                **shared,
            )

        return on(first, [on(sample, []) for sample in later])


def _n_columns(sample: Sample) -> int:
    if len(sample.X.shape) != 2:
        raise InputError(
            f"X must have a row per case and a column per feature; got {sample.X.shape}."
        )
    return int(sample.X.shape[1])


@dataclass(frozen=True, kw_only=True)
class SearchRun:
    """A search's run, whose candidates are asked for by their position in the grid.

    The run itself numbers them otherwise, as it lacks those that failed before it began.
    """

    search: PreparedSearch
    run: Run
    places: Mapping[int, int]  # from each position in the grid to that in the run

    def _only(self, positions: list[int]) -> dict[str, list[int]]:
        return {"candidate": [self.places[at] for at in positions]}

    def grow(self, wanted: Mapping[int, int]) -> None:
        """Fit at least so many members of these candidates, and note those that fail."""
        # All get the most that any wants, as one set of tasks keeps every core busy.
        self.run.fill(max(wanted.values()), self._only(list(wanted)))
        for at, n_members in wanted.items():
            if causes := self.run.failures(n_members, self.places[at]):
                self.search.failures.add({at: causes[0]})

    def arrays(self, position: int, n_members: int) -> dict[str, Any]:
        """One candidate's stored arrays, by name. They are read as they are sliced."""
        return self.run.select(n_members, self._only([position])).sources

    def dataset(self, n_members: int) -> xr.Dataset:
        """The first members of every candidate that has not failed, numbered as in the grid."""
        search, remaining = self.search, self.search.failures.remaining
        selection = self.run.complete(n_members, self._only(remaining))
        found = search_dataset(selection, search.data.index)
        found = found.assign_attrs(cv=search.method_name)
        return found.assign_coords(candidate=remaining) if search.request.has_grid else found

    def seconds(self) -> Array:
        """By candidate and split, the time that this call spent on fitting members."""
        n_candidates, n_splits = len(self.search.ensembles), len(self.search.training_rows)
        seconds, positions = np.zeros((n_candidates, n_splits)), list(self.places)
        for (place, *split), spent in self.run.seconds.items():
            seconds[positions[place], split or 0] = spent
        return seconds
