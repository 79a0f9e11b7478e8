"""A table with awkward categories, and a plain loop to compare recorded values with."""

import numpy as np
import pandas as pd
from sklearn.base import clone
from sklearn.compose import make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

from tests.helpers import resample


def clinic(n=120, seed=0):
    """Two towns have one and three patients, and weight has two gaps, so resamples lack columns."""
    random = np.random.default_rng(seed)
    X = pd.DataFrame(random.normal(size=(n, 3)), columns=["age", "weight", "noise"])
    X["town"] = random.choice(["Bree", "Dale", "Rohan"], n)
    X.loc[:3, "town"] = ["Archet", "Combe", "Combe", "Combe"]
    y = 2 * X["age"] - X["weight"] + 3 * X["town"].isin(["Combe", "Dale"]) + random.normal(size=n)
    X.loc[[5, 6], "weight"] = np.nan
    return X, y


def preparation(**encoding):
    numbers = make_pipeline(SimpleImputer(add_indicator=True), StandardScaler())
    text = OneHotEncoder(**{"handle_unknown": "ignore", "sparse_output": False} | encoding)
    return make_column_transformer((numbers, ["age", "weight", "noise"]), (text, ["town"]))


def plain_loop(model, X, y, n=12):
    X, y = pd.DataFrame(X) if hasattr(X, "columns") else X, np.asarray(y)
    draws = (resample(i, len(y)) for i in range(n))
    take = X.iloc if hasattr(X, "iloc") else X
    return [clone(model).fit(take[rows], y[rows]) for rows in draws]


def by_name(pipelines, attribute):
    """A refit to a row, with 0 where it lacks a column."""
    rows = [
        pd.Series(np.ravel(getattr(each[-1], attribute)), each[:-1].get_feature_names_out())
        for each in pipelines
    ]
    return pd.DataFrame(rows).fillna(0.0)


def assert_recorded(variable, expected, atol=1e-8):
    found = variable.to_pandas()
    assert set(expected.columns[(expected != 0).any()]) <= set(found.columns)
    np.testing.assert_allclose(
        found, expected.reindex(columns=found.columns, fill_value=0), atol=atol
    )
