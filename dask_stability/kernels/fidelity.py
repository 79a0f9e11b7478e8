"""Whether a solver gives the estimator's own predictions, point by point.

scikit-learn's solvers stop early, and where they stop is part of the user's procedure. A mean over
points would hide the few, such as the carriers of a rare predictor, where that matters. So would a
look at two or three draws, as L-BFGS may converge on most and leave such a column out of the rest.
"""

from collections.abc import Callable, Sequence
from functools import cache

import numpy as np

from dask_stability.kernels.base import Kernel
from dask_stability.plan import Array
from dask_stability.resampling.base import Draw

#: A point's mean error may be this share of its spread. In simulations with rare predictors, the
#: errors that moved a point's MAPE by a quarter were above 0.25; those below 0.15 moved it by 5%.
_MOST_ERROR = 0.15
_SAME_STOP = 1e-4  # a share of the spread far below what stopping one step sooner would change
_ROUNDING = 1e-12  # relative; thousands of times the machine's precision, for long sums


def first_faithful(
    kernels: Sequence[Kernel], draws: Sequence[Draw], own: Callable[[int], Array | None]
) -> Kernel | None:
    """Return the first kernel whose error at each point is small beside that point's own spread.

    ``own(i)`` gives the estimator's predictions after ``draws[i]``, or None if that fit was not
    one that a kernel follows. That is slow, so a kernel that stops just where it does, up to the
    first true resample, passes at once and stands in for it on the other draws.
    """
    own, everyone = cache(own), range(len(draws))
    n_first = 1 + next((i for i in everyone if (draws[i].counts != 1).any()), 0)

    @cache
    def predictions(kernel: Kernel, i: int) -> Array | None:
        [fitted] = kernel.fit([draws[i]])
        return fitted.predictions if fitted else None

    @cache
    def spread(kernel: Kernel) -> Array:
        refits = [p for i in everyone if (p := predictions(kernel, i)) is not None]
        centre = sum(refits) / len(refits)
        return np.asarray(sum(np.abs(p - centre) for p in refits) / len(refits))

    def is_within(share: float, kernel: Kernel, count: int, twin: Kernel | None = None) -> bool:
        total = None
        for i in range(count):
            if (found := predictions(kernel, i)) is None:
                if i < n_first:
                    return False
                continue  # the run, too, will leave this draw to the estimator
            if twin is None or (expected := predictions(twin, i)) is None:
                try:
                    expected = own(i)
                except Exception:  # the refit's own task will report it
                    return False
                if expected is None:
                    return False
            if total is None:  # errors start in credit, by what rounding may cost over all draws
                total = -count * _ROUNDING * (np.abs(found) + np.abs(found).mean())
            total += np.abs(found - expected.reshape(found.shape))
            if not (total.max() <= 0 or np.all(total <= count * share * spread(kernel))):
                return False
        return True

    # The last resort is the likeliest to be the estimator's own algorithm.
    twin = next((k for k in reversed(kernels) if is_within(_SAME_STOP, k, n_first)), None)
    passed = (k for k in kernels if k is twin or is_within(_MOST_ERROR, k, len(draws), twin))
    return next(passed, None)
