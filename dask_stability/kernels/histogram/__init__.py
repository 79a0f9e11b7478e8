"""Histogram gradient boosting, as scikit-learn fits it, on the counts of a draw.

``training`` bins a draw, and ``boosting`` runs the rounds. For each tree, it sums the loss's
derivatives by bin, and makes the best cuts that ``cuts`` finds. Indexes in the compiled code are
unsigned, which spares Numba a check on each one.
"""
