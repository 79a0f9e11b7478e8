"""Histogram gradient boosting, as scikit-learn fits it, on the counts of a draw."""
