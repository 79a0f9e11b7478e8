"""What is drawn: rows or whole clusters, perhaps within strata whose sizes the design fixed."""

from functools import cached_property

import numpy as np

from dask_stability.errors import InputError
from dask_stability.study.plan import Array

#: Redrawing m units from m gives (m - 1) / m of the true variance. At this mean size, instability
#: is understated by 5%; in matched pairs it would be by 29%.
LEAST_MEAN_SIZE = 10


class Strata:
    """Draws as many units from each stratum as it has. A unit is a row, or a cluster."""

    def __init__(self, strata: Array, clusters: Array | None) -> None:
        if clusters is not None:
            of_rows, strata = strata, strata[np.unique(clusters, return_index=True)[1]]
            if (strata[clusters] != of_rows).any():
                raise InputError(
                    "Some group has rows in two strata, so it cannot be drawn whole within one. "
                    "Pass strata that are the same for all rows of a group."
                )
        sizes = np.bincount(strata)
        if sizes.mean() < LEAST_MEAN_SIZE:
            units = "rows" if clusters is None else "groups"
            raise InputError(
                f"The {len(sizes)} strata have {sizes.mean():.1f} {units} on average, and drawing "
                f"within fewer than {LEAST_MEAN_SIZE} understates instability. Merge strata; or, "
                "for matched sets, pass them as groups."
            )
        self.of_units = strata
        self.units = np.argsort(strata, kind="stable")
        self.sizes, self.starts = sizes[strata], (np.cumsum(sizes) - sizes)[strata]

    def draw(self, seed: int) -> Array:
        """The units, in a random order as those of any other resample are."""
        random = np.random.default_rng(seed)
        return random.permutation(self.units[self.starts + random.integers(self.sizes)])


class Units:
    """The rows, or whole clusters.

    ``codes`` are the rows' classes, if any, and ``event`` is the code of one that the user named.
    """

    def __init__(
        self,
        *,
        n_rows: int,
        clusters: Array | None,
        strata: Array | None,
        codes: Array | None,
        event: int | None = None,
    ) -> None:
        self.n_rows, self.are_clusters, self.event = n_rows, clusters is not None, event
        self.of_rows = np.arange(n_rows) if clusters is None else clusters
        self.lengths = np.bincount(self.of_rows)
        self.count = len(self.lengths)
        self.strata = None if strata is None else Strata(strata, clusters)
        #: The codes again, but only if a draw that holds two classes may still lack one.
        self.codes_to_check = codes if codes is not None and codes.max() > 1 else None
        if codes is not None and codes.ndim > 1:  # a class is then a combination of the outputs'
            codes = np.unique(codes, axis=0, return_inverse=True)[1].ravel()
        self.codes = codes

    @cached_property
    def _members(self) -> Array:
        """The rows, cluster by cluster."""
        return np.argsort(self.of_rows, kind="stable")

    @cached_property
    def _starts(self) -> Array:
        return np.asarray(np.cumsum(self.lengths) - self.lengths)

    def rows(self, units: Array) -> Array:
        if not self.are_clusters:
            return units
        lengths = self.lengths[units]
        shifts = np.repeat(self._starts[units] - (np.cumsum(lengths) - lengths), lengths)
        return self._members[shifts + np.arange(len(shifts))]

    @property
    def effective_count(self) -> float:
        """The number of equal units whose mean over rows would be as precise."""
        shares = self.lengths / self.n_rows
        return float(1 / np.sum(shares**2))

    def n_of_rarer_class(self) -> int | None:
        """The units that hold anything but the commonest class; or the event, if that is fewer."""
        if self.codes is None:
            return None
        codes = self.codes if self.event is None else (self.codes == self.event).astype(np.int64)
        ordered = codes[self._members]
        least = np.minimum.reduceat(ordered, self._starts)
        most = np.maximum.reduceat(ordered, self._starts)
        n_filled_by_class = np.bincount(least[least == most], minlength=1)
        return self.count - int(n_filled_by_class.max())

    def has_one_class(self, rows: Array) -> bool:
        return self.codes is not None and not np.ptp(self.codes[rows])
