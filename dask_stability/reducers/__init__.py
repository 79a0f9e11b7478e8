"""Lazy summaries of a Dataset of predictions. None of them fits a model."""
