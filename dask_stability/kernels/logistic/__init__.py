"""Logistic regression. Where a solver stops is part of the user's procedure, so each is followed.

``settings`` reads the estimator, ``problem`` gathers a draw's rows, and ``loss`` evaluates them for
the solvers, which ``solvers`` lists. ``kernel`` and ``tuned`` put these together. Only ``optimum``
goes its own way: it finds the optimum, and serves where the estimator comes close enough to that.
"""
