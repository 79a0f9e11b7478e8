"""Choose between bootstrap resamples and half-samples, for all of an audit's candidates."""

from dataclasses import dataclass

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
from dask_stability.results.copies import TRIALS, harmed_by_copies
from dask_stability.store import Backend, Manifest

AUTO = "auto"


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
        n_rows, method = plan.attrs["n_training_rows"], plan.attrs["prediction_method"]
        each = (copies.known_leaks(c.model, n_rows=n_rows, method=method) for c in plan.candidates)
        return self._choice(is_harmed=any(each))

    def ready_for_trial(self, job: Job) -> Job:
        if self.asked != AUTO or not any(copies.may_leak(c.estimator) for c in job.candidates):
            return job
        each = {kind: self.resampler(kind, trial.N_REFITS) for kind in (BOOTSTRAP, HALVES)}
        return trial.added_to(job, each)

    def settle(self, run: Run) -> tuple[str, dict[tuple[int, int], Made]]:
        """Return the kind that a run should have, and any refits of that kind that a trial made.

        The verdicts are noted in the run's manifest, so that no candidate is tried twice.
        """
        manifest, made = run.tensor.manifest, {}
        if run.job.other_resamplers and not harmed_by_copies(manifest, manifest.entries):
            earlier = manifest.remarks.get(TRIALS, {})
            untried = {
                position: key
                for position, refit in enumerate(run.job.candidates)
                if (key := run.entry(position).candidate.key) not in earlier
                and copies.may_leak(refit.estimator)
            }
            tried = trial.Trial(run, list(untried))
            verdicts = {untried[position]: found for position, found in tried.verdicts().items()}
            manifest.remarks, made = manifest.remarks | {TRIALS: earlier | verdicts}, tried.made
        harmed = harmed_by_copies(manifest, manifest.entries)
        kind = self._choice(is_harmed=bool(harmed))
        if run.is_resumed and kind != _kind_of(manifest):
            raise self._mismatch(run, harmed)
        return kind, made.get(kind, {})

    def _choice(self, *, is_harmed: bool) -> str:
        if self.asked != AUTO:
            return self.asked
        return HALVES if is_harmed else BOOTSTRAP

    def _mismatch(self, run: Run, harmed: list[str]) -> StoreMismatchError:
        assert run.backend is not None
        stored, why = _kind_of(run.tensor.manifest), ""
        if self.asked == AUTO and harmed:
            why = f", whose copies of a row leak into {' and '.join(harmed)}"
        held = "bootstrap resamples" if stored == BOOTSTRAP else "half-samples"
        return StoreMismatchError(
            f"{run.backend.name} holds refits on {held}{why}. This call would draw the other kind, "
            f"so pass a new store; or pass resampling={stored!r} to carry on as before."
        )


def _kind_of(manifest: Manifest) -> str:
    return SCHEMES[manifest.attrs["resampling"]].kind
