"""From a resample to predictions: by the estimator's own ``fit``, or by a kernel."""
