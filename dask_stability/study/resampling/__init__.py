"""From a seed and a position to rows. Nothing here depends on the order of execution.

To add a scheme, write a `RowResampler` that takes ``units``, ``count`` and ``seed``, and declare it
in `SCHEMES`. Its key is then a value of ``resampling=``.

No figure of instability is rescaled, so a scheme's draws must differ as fresh samples would. Those
of m in n rows, without replacement, do so only for a half. They must also keep clusters whole, keep
the sizes of strata, and hold two classes. tests/resampling/test_schemes.py checks all this.
"""

from collections.abc import Callable
from typing import NamedTuple

from dask_stability.study.resampling.base import RowResampler
from dask_stability.study.resampling.bootstrap import Bootstrap
from dask_stability.study.resampling.halves import HalfSamples


class Scheme(NamedTuple):
    """One way of drawing rows. In its texts, ``{units}`` stands for the rows or the clusters."""

    noun: str  # for one draw
    how: str  # follows "made by drawing"
    label: str  # in a result's ``attrs["resampling"]``
    resampler: Callable[..., RowResampler] | None = None  # if ``resampling=`` may ask for it
    #: Whether a draw has fewer rows than the data, which its ``stands_for`` then says. Refits are
    #: compared with their own mean, not with the original, and allow no optimism correction.
    is_subsample: bool = False


AUTO, BOOTSTRAP, HALVES = "auto", "bootstrap", "halves"
GIVEN, PAIRS, BAGS = "given", "pairs", "bags"  # which ``resampling=`` cannot ask for
SCHEMES = {
    BOOTSTRAP: Scheme("bootstrap resample", "{units} with replacement", "{units}", Bootstrap),
    HALVES: Scheme(
        "half-sample",
        "half of the {units} without replacement",
        "half-samples of {units}",
        HalfSamples,
        is_subsample=True,
    ),
    GIVEN: Scheme("given resample", "the rows that the analyst supplied", "given"),
    PAIRS: Scheme("subset", "pairs of disjoint sets of {units}", "halves of {units}"),
    BAGS: Scheme("bag", "{units} as the ensemble does", "{units}"),
}
#: The values of ``resampling=``.
CHOICES = AUTO, *(name for name, scheme in SCHEMES.items() if scheme.resampler)
