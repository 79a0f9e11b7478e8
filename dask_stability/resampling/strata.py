"""The bootstrap within strata, for samples whose design fixed the size of each."""

import numpy as np

from dask_stability.errors import InputError
from dask_stability.plan import Array

#: Redrawing m units from m gives (m - 1) / m of the true variance. At this mean size, instability
#: is understated by 5%; in matched pairs it would be by 29%.
_LEAST_MEAN_SIZE = 10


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
        if sizes.mean() < _LEAST_MEAN_SIZE:
            units = "rows" if clusters is None else "groups"
            raise InputError(
                f"The {len(sizes)} strata have {sizes.mean():.1f} {units} on average, and drawing "
                f"within fewer than {_LEAST_MEAN_SIZE} understates instability. Merge strata; or, "
                "for matched sets, pass them as groups."
            )
        self.of_units = strata
        self.units = np.argsort(strata, kind="stable")
        self.sizes, self.starts = sizes[strata], (np.cumsum(sizes) - sizes)[strata]

    def draw(self, seed: int) -> Array:
        """The units, in a random order as those of any other resample are."""
        random = np.random.default_rng(seed)
        return random.permutation(self.units[self.starts + random.integers(self.sizes)])
