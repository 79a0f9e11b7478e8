"""From a seed and a position to rows. Nothing here depends on the order of execution.

A new scheme is a subclass of `Resampler`, and its words in ``SCHEMES``.
"""

from itertools import product
from typing import NamedTuple

#: The kinds of draw that an audit's ``resampling`` may ask for.
BOOTSTRAP, HALVES = "bootstrap", "halves"


class Scheme(NamedTuple):
    """What reducers and reports know of a run's resamples, from the name in its ``attrs``."""

    all_of_them: str
    one_of_them: str
    kind: str = ""  # BOOTSTRAP or HALVES, if an audit drew them
    has_clusters: bool = False
    has_strata: bool = False

    @property
    def is_bootstrap(self) -> bool:
        """False if only the counts can tell."""
        return self.kind == BOOTSTRAP


def scheme_name(prefix: str, *, has_clusters: bool, has_strata: bool) -> str:
    return prefix + ("clusters" if has_clusters else "rows") + " in strata" * has_strata


def _of_a_design(*, has_clusters: bool, has_strata: bool) -> dict[str, Scheme]:
    design = {"has_clusters": has_clusters, "has_strata": has_strata}
    units, whole_units = ("clusters", "whole clusters") if has_clusters else ("rows", "rows")
    within = " within strata" * has_strata
    return {
        scheme_name("", **design): Scheme(
            f"{whole_units}, with replacement{within}",
            f"a bootstrap resample{' of the clusters' * has_clusters}{within}",
            BOOTSTRAP,
            **design,
        ),
        scheme_name("half-samples of ", **design): Scheme(
            f"half of the {units}, without replacement{within}",
            f"a random half of the {units}{within}",
            HALVES,
            **design,
        ),
        scheme_name("halves of ", **design): Scheme(  # a curve's
            f"pairs of disjoint sets of {whole_units}"
            + ", each with the data's mix of strata" * has_strata,
            f"a subset of the {units}{within}",
            "",
            **design,
        ),
    }


SCHEMES = {"given": Scheme("the caller's own", "one of the given resamples")} | {
    name: scheme
    for has_clusters, has_strata in product((False, True), repeat=2)
    for name, scheme in _of_a_design(has_clusters=has_clusters, has_strata=has_strata).items()
}
