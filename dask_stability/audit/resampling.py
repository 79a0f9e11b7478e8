"""Choose between bootstrap resamples and half-samples, for all of an audit's candidates."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from dask_stability.audit import trial
from dask_stability.audit.data import AuditData
from dask_stability.engine import Run
from dask_stability.engine.tasks import Made
from dask_stability.errors import StoreMismatchError
from dask_stability.fitting import copies
from dask_stability.fitting.job import Job
from dask_stability.plan import Array, Plan
from dask_stability.resampling import BOOTSTRAP, HALVES, SCHEMES
from dask_stability.resampling.base import Resampler
from dask_stability.resampling.bootstrap import Bootstrap
from dask_stability.resampling.halves import HalfSamples, Units
from dask_stability.results.copies import TRIALS, are_halves_too_small, harmed_by_copies
from dask_stability.store import Backend, Manifest

AUTO = "auto"
#: With no more rows than this, or rows of some class, a half may be too small for a model.
_FEW_ROWS, _FEW_OF_A_CLASS = 2000, 100
_USUAL_REFITS = 200  # among so many half-samples, a trial looks for the hardest to fit


@dataclass(frozen=True, kw_only=True)
class Resampling:
    """The argument ``resampling``, and the design that either kind of draw follows."""

    asked: str
    data: AuditData
    codes: Array | None  # the rows' classes
    seed: int

    def resampler(self, kind: str, count: int) -> Resampler:
        data, n_rows = self.data, len(self.data.y)
        if kind == HALVES:
            units = Units(
                n_rows=n_rows, clusters=data.clusters, strata=data.strata, codes=self.codes
            )
            return HalfSamples(units=units, count=count, seed=self.seed, codes=self.codes)
        return Bootstrap(
            n_rows=n_rows,
            count=count,
            seed=self.seed,
            clusters=data.clusters,
            codes=self.codes,
            strata=data.strata,
        )

    def first_kind(self, plan: Plan, backend: Backend | None) -> str:
        """That of a stored run, which is checked as it is; else the choice before any trial."""
        stored = Manifest.read(backend) if backend else None
        if stored and stored.kind == plan.kind and (kind := _kind_of(stored)):
            return kind
        return self._choice(wants_halves=bool(_known_to_leak(plan)))

    def ready_for_trial(self, plan: Plan, job: Job) -> Job:
        if not (self.asked == AUTO and self._to_try(plan, job)):
            return job
        each = {kind: self.resampler(kind, trial.MOST_REFITS) for kind in (BOOTSTRAP, HALVES)}
        return trial.added_to(job, each)

    def settle(self, run: Run) -> tuple[str, dict[tuple[int, int], Made]]:
        """Return the kind that a run should have, and any refits of that kind that a trial made.

        The verdicts are noted in the run's manifest, so that no candidate is tried twice.
        """
        manifest = run.tensor.manifest
        earlier = manifest.remarks.get(TRIALS, {})
        made: Mapping[str, dict[tuple[int, int], Made]] = {}
        if run.job.other_resamplers:
            keys = {at: run.entry(at).candidate.key for at in self._to_try(run.plan, run.job)}
            tried = trial.Trial(run, [at for at, key in keys.items() if key not in earlier])
            verdicts = {keys[at]: verdict for at, verdict in self._verdicts(tried).items()}
            manifest.remarks, made = manifest.remarks | {TRIALS: earlier | verdicts}, tried.made
        harmed = harmed_by_copies(manifest, manifest.entries)
        kind = self._choice(wants_halves=bool(harmed) and not are_halves_too_small(manifest))
        if run.is_resumed and kind != _kind_of(manifest):
            raise self._mismatch(run, harmed)
        return kind, made.get(kind, {})

    def _to_try(self, plan: Plan, job: Job) -> list[int]:
        """The candidates that are known to leak, if the data are few; else those that may."""
        if known := _known_to_leak(plan):
            return known if len(self.data.y) <= _FEW_ROWS or self._rare_rows() is not None else []
        return [at for at, refit in enumerate(job.candidates) if copies.may_leak(refit.estimator)]

    def _verdicts(self, tried: trial.Trial) -> dict[int, str]:
        if not (tried.candidates and _known_to_leak(tried.run.plan)):
            return tried.of_unknown_code()
        if (is_rare := self._rare_rows()) is None:
            return tried.of_known_leaks(hardest=[])
        halves = tried.run.job.other_resamplers[HALVES]
        n_rare = [is_rare[halves.draws((0,), [i])[0].rows].sum() for i in range(_USUAL_REFITS)]
        return tried.of_known_leaks(hardest=[int(np.argmin(n_rare))])

    def _rare_rows(self) -> Array | None:
        """Which rows are of the rarest class, if they are few."""
        if self.codes is None or self.codes.ndim > 1:
            return None
        sizes = np.bincount(self.codes)
        return self.codes == sizes.argmin() if sizes.min() <= _FEW_OF_A_CLASS else None

    def _choice(self, *, wants_halves: bool) -> str:
        if self.asked != AUTO:
            return self.asked
        return HALVES if wants_halves else BOOTSTRAP

    def _mismatch(self, run: Run, harmed: list[str]) -> StoreMismatchError:
        assert run.backend is not None
        stored, why = _kind_of(run.tensor.manifest), ""
        if self.asked == AUTO and stored == BOOTSTRAP:
            why = f", whose copies of a row leak into {' and '.join(harmed)}"
        held = "bootstrap resamples" if stored == BOOTSTRAP else "half-samples"
        return StoreMismatchError(
            f"{run.backend.name} holds refits on {held}{why}. This call would draw the other kind, "
            f"so pass a new store; or pass resampling={stored!r} to carry on as before."
        )


def _known_to_leak(plan: Plan) -> list[int]:
    n_rows, method = plan.attrs["n_training_rows"], plan.attrs["prediction_method"]
    leaks = (copies.known_leaks(c.model, n_rows=n_rows, method=method) for c in plan.candidates)
    return [at for at, found in enumerate(leaks) if found]


def _kind_of(manifest: Manifest) -> str:
    return SCHEMES[manifest.attrs["resampling"]].kind
