"""Histogram gradient boosting, as scikit-learn fits it, on the counts of a draw.

``boosting`` runs the rounds. For each tree ``losses`` gives the derivatives, ``tallies`` sums them
by bin, ``cuts`` finds the best cuts, and ``growing`` makes them. Indexes in these are unsigned,
which spares Numba a check on each one.
"""
