"""The user's tables, outcomes, estimators and grids, checked."""
