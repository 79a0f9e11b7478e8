"""The scales on which a score errs about equally far up and down, whatever its value."""

from dataclasses import dataclass
from enum import IntEnum, auto

import numpy as np
from scipy.special import expit

from dask_stability.plan import Array

#: A score at a bound, such as an AUC of 1, has no logit. So none counts as nearer to a bound than
#: this share of the corrected score's distance from it.
_NEAREST = 0.1


class Scale(IntEnum):
    """``OPEN`` moves bounds to infinity: the logit between two, the log of the distance from one.

    ``ASINH`` is like the log for large values, but passes through 0 in a straight line.
    """

    OPEN = auto()
    ASINH = auto()
    LINEAR = auto()


@dataclass(frozen=True)
class Scaling:
    """Takes scores to their scales and back. Each array broadcasts against the scores."""

    scales: Array
    least: Array
    most: Array
    centre: Array  # the corrected scores; one that is at a bound stays on a linear scale
    noise: Array  # the spread of each score out of bag

    def forward(self, scores: Array) -> Array:
        has_least, has_most = self._opened()
        with np.errstate(all="ignore"):  # for the bounds that a score lacks
            above = np.log(np.maximum(scores - self.least, _NEAREST * (self.centre - self.least)))
            below = np.log(np.maximum(self.most - scores, _NEAREST * (self.most - self.centre)))
            return np.select(
                [has_least & has_most, has_least, has_most, self.scales == Scale.ASINH],
                [above - below, above, -below, np.arcsinh(scores / self._bend())],
                scores,
            )

    def back(self, values: Array) -> Array:
        (has_least, has_most), least, most = self._opened(), self.least, self.most
        with np.errstate(all="ignore"):
            between = least + (most - least) * expit(values)
            scores = np.select(
                [has_least & has_most, has_least, has_most, self.scales == Scale.ASINH],
                [
                    between,
                    least + np.exp(values),
                    most - np.exp(-values),
                    np.sinh(values) * self._bend(),
                ],
                values,
            )
        return np.asarray(np.clip(scores, least, most))

    def _bend(self) -> Array:
        """Where ``ASINH`` turns into the log, which would stretch noise that crosses 0.

        That is at 1 for an ordinary slope, and far beyond the noise for a model that is all but
        constant.
        """
        return np.asarray(np.fmax(self.noise, 1) ** 2)

    def _opened(self) -> tuple[Array, Array]:
        is_open = (self.scales == Scale.OPEN) & (self.least < self.centre)
        is_open &= self.centre < self.most
        return is_open & np.isfinite(self.least), is_open & np.isfinite(self.most)
