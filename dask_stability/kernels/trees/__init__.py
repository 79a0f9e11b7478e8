"""Decision trees and their ensembles, grown as scikit-learn grows them but without sorting.

``layout`` ranks each column once. At a node, ``cuts`` totals the rows on the left of every cut of
a column from those ranks, and ``growth`` visits nodes and columns in scikit-learn's order.
``loops`` repeats that for an ensemble, and the kernels drive it all through a ``grower``.
"""
