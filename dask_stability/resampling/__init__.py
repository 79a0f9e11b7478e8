"""From a seed and a position to rows. Nothing here depends on the order of execution.

A new scheme is a subclass of `Resampler`, and a line in ``SCHEMES``.
"""

from typing import NamedTuple


class Scheme(NamedTuple):
    """What reducers and reports know of a run's resamples, from the name in its ``attrs``."""

    all_of_them: str
    one_of_them: str
    is_bootstrap: bool  # False if only the counts can tell


SCHEMES = {
    "rows": Scheme(
        all_of_them="rows, with replacement",
        one_of_them="a bootstrap resample",
        is_bootstrap=True,
    ),
    "clusters": Scheme(
        all_of_them="whole clusters, with replacement",
        one_of_them="a bootstrap resample of the clusters",
        is_bootstrap=True,
    ),
    "rows in strata": Scheme(
        all_of_them="rows, with replacement within strata",
        one_of_them="a bootstrap resample within strata",
        is_bootstrap=True,
    ),
    "clusters in strata": Scheme(
        all_of_them="whole clusters, with replacement within strata",
        one_of_them="a bootstrap resample of the clusters within strata",
        is_bootstrap=True,
    ),
    "given": Scheme(
        all_of_them="the caller's own",
        one_of_them="one of the given resamples",
        is_bootstrap=False,
    ),
    "halves of rows": Scheme(
        all_of_them="pairs of disjoint sets of rows",
        one_of_them="a subset of the rows",
        is_bootstrap=False,
    ),
    "halves of clusters": Scheme(
        all_of_them="pairs of disjoint sets of whole clusters",
        one_of_them="a subset of the clusters",
        is_bootstrap=False,
    ),
    "halves of rows in strata": Scheme(
        all_of_them="pairs of disjoint sets of rows, each with the data's mix of strata",
        one_of_them="a subset of the rows within strata",
        is_bootstrap=False,
    ),
    "halves of clusters in strata": Scheme(
        all_of_them="pairs of disjoint sets of whole clusters, each with the data's mix of strata",
        one_of_them="a subset of the clusters within strata",
        is_bootstrap=False,
    ),
}
