"""Logistic regression. Where a solver stops is part of the user's procedure, so each is followed.

``solvers`` reads the estimator and picks its solver, ``problem`` gathers a draw's rows, and
``loss`` evaluates them. ``kernel`` puts these together, and ``optimum`` is a fallback.
"""
