"""The fits of a search: the very members that a scikit-learn ensemble would make, one by one."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from sklearn import ensemble as ensembles
from sklearn.base import clone

from dask_stability.fitters import kernels, smoother
from dask_stability.fitters.bags import bag_of, draws_like, member_of, member_seed
from dask_stability.fitters.kernels import Draw, Kernel
from dask_stability.fitters.sample import Sample, finite_numbers
from dask_stability.plan import OWN_FIT, Array, Field, Pilot
from dask_stability.resampling import SEED_LIMIT, TRIAL_DRAWS, Bag, member_seeds
from dask_stability.tables import take

_WITH_KERNELS = (
    ensembles.BaggingRegressor,
    ensembles.BaggingClassifier,
    ensembles.RandomForestRegressor,
    ensembles.RandomForestClassifier,
)


def field_of(name: str, value: Array, trailing: str = "output") -> Field:
    """Name the dimensions of one of a member's arrays."""
    if name in ("df", "trace_step"):
        return Field.of(value, trailing)
    return Field.of(value, "test_point" if name == "test_predictions" else "point", trailing)


@dataclass(frozen=True)
class Members:
    """The job behind ``ensemble_predictions``. It predicts at training, then test, rows."""

    sample: Sample
    ensembles: list[Any]  # each with an integer random_state
    training_rows: list[Array]  # per split
    n_members: int
    has_smoothers: bool  # whether the GCV family's inputs are kept too

    def notes(self, index: int) -> dict[str, int]:
        return {}

    def pilot(self, candidate: int, engine: str, threads: int) -> Pilot:
        started = time.perf_counter()
        single = self._fit_single(candidate, 0, 0)
        values = self._describe_single(single, 0)
        seconds = time.perf_counter() - started
        engine = OWN_FIT if engine == OWN_FIT else self._choose_engine(candidate, single)
        trailing = "output" if self.sample.classes is None else "classes"
        fields = {name: field_of(name, value, trailing) for name, value in values.items()}
        return Pilot(engine, seconds, fields, {})

    def refit(self, candidate: int, split: int, index: int) -> dict[str, Array]:
        return self._describe_single(self._fit_single(candidate, split, index), split)

    def refit_together(
        self, candidate: int, split: int, indices: Sequence[int], engine: str
    ) -> tuple[list[int], dict[str, Array]]:
        draws = [self._draw(candidate, split, index) for index in indices]
        kernel = kernels.required(self._kernels(candidate), engine)
        fits, members = kernel.fit(draws, leverage=self.has_smoothers), {}
        for index, draw, fitted in zip(indices, draws, fits, strict=True):
            if fitted:
                members[index] = self._values(fitted.predictions, draw.counts)
                if fitted.leverage is not None:
                    members[index] |= smoother.from_leverage(fitted.leverage, draw.counts)
        names = next(iter(members.values()), {})
        return list(members), {n: np.array([m[n] for m in members.values()]) for n in names}

    def longest_run(self) -> int:
        return kernels.longest_run(self.sample)

    def _values(self, predictions: Array, counts: Array) -> dict[str, Array]:
        predictions, n_rows = finite_numbers(predictions), self.sample.n_rows
        if counts.max() > np.iinfo(np.uint16).max:
            raise OverflowError(f"a row was drawn {counts.max()} times, which is too many to keep")
        values = {"predictions": predictions[:n_rows], "counts": counts.astype(np.uint16)}
        if len(predictions) > n_rows:
            values["test_predictions"] = predictions[n_rows:]
        return values

    def _fit_single(self, candidate: int, split: int, index: int) -> Any:
        """Fit an ensemble of one member, from a stream that has passed over the earlier ones."""
        ensemble, rows = self.ensembles[candidate], self.training_rows[split]
        stream = np.random.RandomState(ensemble.random_state)
        stream.randint(SEED_LIMIT, size=index)
        single = clone(ensemble).set_params(n_estimators=1, random_state=stream, oob_score=False)
        return single.fit(take(self.sample.X, rows), take(self.sample.y, rows))

    def _describe_single(self, single: Any, split: int) -> dict[str, Array]:
        sample = self.sample
        rows = self.training_rows[split][single.estimators_samples_[0]]
        values = self._values(self._predict(single), np.bincount(rows, minlength=sample.n_rows))
        if not self.has_smoothers:
            return values
        assert sample.target is not None
        return values | smoother.gcv_inputs(single, 0, sample.X, sample.target, rows)

    def _predict(self, single: Any) -> Array:
        sample = self.sample
        tables = [points.copy() for points in sample.points]
        if sample.classes is None:
            return np.concatenate([finite_numbers(single.predict(X)) for X in tables])
        return np.concatenate(
            [sample.aligned_probabilities(single, single.predict_proba(X)) for X in tables]
        )

    def _kernels(self, candidate: int) -> list[Kernel]:
        ensemble = self.ensembles[candidate]
        if type(ensemble) not in _WITH_KERNELS or getattr(ensemble, "class_weight", None):
            return []
        return self.sample.shared(candidate, lambda: kernels.find(member_of(ensemble), self.sample))

    def _bag(self, candidate: int, split: int) -> Bag:
        n_rows, n_columns = len(self.training_rows[split]), self.sample.X.shape[1]
        return bag_of(self.ensembles[candidate], n_rows, n_columns)

    def _seed(self, candidate: int, index: int) -> int:
        root, count = self.ensembles[candidate].random_state, max(self.n_members, TRIAL_DRAWS)
        return int(self.sample.shared(("seeds", root), lambda: member_seeds(root, count))[index])

    def _draw(self, candidate: int, split: int, index: int) -> Draw:
        bag, seed = self._bag(candidate, split), self._seed(candidate, index)
        columns, positions = bag.draw(seed)
        rows = self.training_rows[split][positions]
        takes_all = bag.n_drawn_columns == bag.n_columns and not bag.replace_columns
        return Draw(
            rows,
            np.bincount(rows, minlength=self.sample.n_rows),
            member_seed(self.ensembles[candidate], seed),
            key=(bag, seed, split),
            columns=None if takes_all else columns,
            n_given=bag.n_rows,
        )

    def _choose_engine(self, candidate: int, first: Any) -> str:
        """The first kernel that makes this ensemble's members, judged on the data at hand."""
        member = first.estimators_[0]
        found = [k for k in self._kernels(candidate) if k.name != "forest" and k.follows(member)]
        if not found or not draws_like(first, self._bag(candidate, 0), self._seed(candidate, 0)):
            return OWN_FIT
        if not found[0].is_solver:
            is_same_seed = member.random_state == self._draw(candidate, 0, 0).seed
            return found[0].name if is_same_seed else OWN_FIT
        draws = [self._draw(candidate, 0, index) for index in range(TRIAL_DRAWS)]

        def own(index: int) -> tuple[Any, Array]:
            single = self._fit_single(candidate, 0, index) if index else first
            return single.estimators_[0], self._predict(single)

        return kernels.first_faithful(found, draws, own)
