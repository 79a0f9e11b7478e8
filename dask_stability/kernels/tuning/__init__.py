"""Searches over parameters, and the folds and scores of any model that tunes itself."""
