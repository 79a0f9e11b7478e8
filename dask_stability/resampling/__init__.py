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
    "rows": Scheme("rows, with replacement", "a bootstrap resample", True),
    "clusters": Scheme(
        "whole clusters, with replacement", "a bootstrap resample of the clusters", True
    ),
    "rows in strata": Scheme(
        "rows, with replacement within strata", "a bootstrap resample within strata", True
    ),
    "clusters in strata": Scheme(
        "whole clusters, with replacement within strata",
        "a bootstrap resample of the clusters within strata",
        True,
    ),
    "given": Scheme("the caller's own", "one of the given resamples", False),
    "halves of rows": Scheme("pairs of disjoint sets of rows", "a subset of the rows", False),
    "halves of clusters": Scheme(
        "pairs of disjoint sets of whole clusters", "a subset of the clusters", False
    ),
    "halves of rows in strata": Scheme(
        "pairs of disjoint sets of rows, each with the data's mix of strata",
        "a subset of the rows within strata",
        False,
    ),
    "halves of clusters in strata": Scheme(
        "pairs of disjoint sets of whole clusters, each with the data's mix of strata",
        "a subset of the clusters within strata",
        False,
    ),
}
