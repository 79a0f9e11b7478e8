"""The fits of a search: the very members that a scikit-learn ensemble would make, one by one."""

import time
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
from dask_stability.resampling import SEED_LIMIT, Bag, member_seeds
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
        kernel = self._kernel(candidate) if engine != OWN_FIT else None
        if kernel is not None and not self._is_faithful(candidate, kernel, single, values):
            kernel = None
        trailing = "output" if self.sample.classes is None else "classes"
        fields = {name: field_of(name, value, trailing) for name, value in values.items()}
        return Pilot(kernel.name if kernel else OWN_FIT, seconds, fields, {})

    def refit(self, candidate: int, split: int, index: int, engine: str) -> dict[str, Array]:
        if engine != OWN_FIT:
            draw = self._draw(candidate, split, index)
            kernel = kernels.required(self._kernel(candidate), engine)
            if fitted := kernel.fit(draw, leverage=self.has_smoothers):
                values = self._values(fitted.predictions, draw.counts)
                if fitted.leverage is None:
                    return values
                return values | smoother.from_leverage(fitted.leverage, draw.counts)
        return self._describe_single(self._fit_single(candidate, split, index), split)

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
        parts = [self._predict(single, points.copy()) for points in sample.points]
        rows = self.training_rows[split][single.estimators_samples_[0]]
        values = self._values(np.concatenate(parts), np.bincount(rows, minlength=sample.n_rows))
        if not self.has_smoothers:
            return values
        assert sample.target is not None
        return values | smoother.gcv_inputs(single, 0, sample.X, sample.target, rows)

    def _predict(self, single: Any, points: Any) -> Array:
        if self.sample.classes is None:
            return finite_numbers(single.predict(points))
        return self.sample.aligned_probabilities(single, single.predict_proba(points))

    def _kernel(self, candidate: int) -> Kernel | None:
        ensemble = self.ensembles[candidate]
        if type(ensemble) not in _WITH_KERNELS or getattr(ensemble, "class_weight", None):
            return None
        return self.sample.shared(candidate, lambda: kernels.find(member_of(ensemble), self.sample))

    def _bag(self, candidate: int, split: int) -> Bag:
        n_rows, n_columns = len(self.training_rows[split]), self.sample.X.shape[1]
        return bag_of(self.ensembles[candidate], n_rows, n_columns)

    def _seed(self, candidate: int, index: int) -> int:
        root = self.ensembles[candidate].random_state
        return int(
            self.sample.shared(("seeds", root), lambda: member_seeds(root, self.n_members))[index]
        )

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

    def _is_faithful(
        self, candidate: int, kernel: Kernel, single: Any, values: dict[str, Array]
    ) -> bool:
        """Whether the kernel makes this ensemble's first member."""
        member, draw = single.estimators_[0], self._draw(candidate, 0, 0)
        is_same_draw = draws_like(single, self._bag(candidate, 0), self._seed(candidate, 0))
        if kernel.name == "forest" or not (is_same_draw and kernel.follows(member)):
            return False
        if not kernel.is_solver:
            return bool(member.random_state == draw.seed)
        other = kernel.fit(self._draw(candidate, 0, 1))
        own = np.concatenate(
            [values[name] for name in ("predictions", "test_predictions") if name in values]
        )
        # Two members lie about 1.4 times as far from each other as from the fit on all rows.
        distance = 0.0 if other is None else np.abs(other.predictions - own).mean() / 1.5
        return kernels.agrees(kernel, [draw], [own], distance)
