"""Instability against the size of the training data, and the size that a target needs."""
