"""Grow scikit-learn's decision tree without sorting, and predict with it.

``ranking`` ranks each column once. At a node, ``cuts`` totals the rows on the left of every cut of
a column from those ranks, and ``growth`` visits nodes and columns in scikit-learn's order. A kernel
drives them through a ``grower``, and ``guide`` compares what they grow with a fitted tree.
"""
