"""What the tests of several kernels share."""

import numpy as np
import pandas as pd
from sklearn.compose import make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import OneHotEncoder

from tests.helpers import audit


def left_to_fit(result):
    """How many refits the estimator's own ``fit`` made."""
    counts = dict(part.split(": ") for part in result.attrs["refits_by_engine"].split(", "))
    return int(counts.get("sklearn", 0))


def both_engines(model, X, y, kernel, n=8, *, most_left=0, **options):
    """The audits by a kernel, which may decline ``most_left`` refits, and by ``fit``."""
    method = "predict_proba" if hasattr(model, "predict_proba") else "predict"
    fast, own = (
        audit(model, X, y, n, prediction_method=method, engine=e, **options)
        for e in ("auto", "sklearn")
    )
    assert (fast.engine, own.engine) == (kernel, "sklearn"), (fast.engine, fast.engine_reason)
    assert kernel == "sklearn" or left_to_fit(fast) <= most_left, fast.refits_by_engine
    return fast, own


def logistic(strength, **params):
    is_new = "alpha" in LogisticRegression().get_params()
    return LogisticRegression(
        **{"alpha": strength} if is_new else {"C": 1 / strength if strength else np.inf}, **params
    )


def mixed_table():
    """A preparation, a table with gaps and a rare category for it, and numbers to predict."""
    random = np.random.default_rng(0)
    X = pd.DataFrame(random.normal(size=(120, 2)), columns=["a", "b"])
    X["c"] = random.choice(list("pqrs"), 120, p=[0.5, 0.3, 0.18, 0.02])
    y = X["a"] + (X["c"] == "q") + random.normal(size=120)
    X.loc[::9, "a"] = np.nan
    encoder = OneHotEncoder(handle_unknown="ignore", sparse_output=False)
    return make_column_transformer((SimpleImputer(), ["a", "b"]), (encoder, ["c"])), X, y


def awkward(case):
    """Features, a score that they predict, and options for the audit."""
    random = np.random.default_rng(0)
    X = random.normal(size=(1500, 5))
    X[:, 1] += 2 * X[:, 0]
    score, noise = X @ [1, -0.7, 0.5, 0, 0.2], random.logistic(size=1500)
    if case == "rare levels":
        levels = np.searchsorted([2, 6, 14, 700], np.arange(1500), side="right")
        return np.c_[X, np.eye(5)[levels]], score + 2.0 * (levels < 3) + noise, {}
    if case == "unscaled":
        return X * [1, 20, 0.02, 1, 5] + [0, 50, 0, 10, 0], score + noise, {}
    if case == "weights":
        return X, score + noise, {"sample_weight": random.gamma(0.5, 4, 1500).round(1)}
    return X, score + noise / 50, {}


AWKWARD = "rare levels", "unscaled", "weights", "near separation"
