"""Calls with made-up secrets, whose stores of format 1 are kept in ``format-1-secrets.zip``.

The archive was made with the first release ahead of this checkout on the path, by
``python -P -c "from tests.data.released_secrets import write; write()"``.
"""

import datetime
import shutil
import tempfile
import warnings
from pathlib import Path

import pandas as pd
from sklearn.compose import make_column_transformer
from sklearn.linear_model import Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, StandardScaler

import dask_stability as dst
from tests.data.released_calls import X, Y

ARCHIVE = Path(__file__).with_name("format-1-secrets.zip")


class Remote(Ridge):
    """With ``quotes``, it warns of its setting, and fails with it on some resamples."""

    def __init__(self, setting=None, api_key=None, alpha=1.0, quotes=False):
        super().__init__(alpha=alpha)
        self.setting, self.api_key, self.quotes = setting, api_key, quotes

    def fit(self, X, y):
        if self.quotes:
            warnings.warn(f"slow reply from {self.setting}", stacklevel=1)
            if (y == Y[0]).sum() > 1:
                raise ConnectionError(f"refused by {self.setting}")
        return super().fit(X, y)


def unchanged(X, **_):
    return X


def with_keywords(**keywords):
    return make_pipeline(FunctionTransformer(unchanged, kw_args=keywords), Ridge())


def on_columns(columns):
    return make_pipeline(make_column_transformer((StandardScaler(), columns)), Ridge())


def call(name, n, store, secret="HUSH", api_key="first"):
    dated = X.assign(day=datetime.date(2020, 1, 1))
    model, table, options = {
        "text": (Remote(f"password={secret}", api_key, quotes=True), X, {"on_error": "skip"}),
        "table": (with_keywords(lookup=pd.DataFrame({"name": [secret]})), X, {}),
        "grid": (Remote(secret), X, {"param_grid": {"alpha": [1.0, 2.0]}}),
        "cells": (Remote(), X, {"param_grid": {"setting": [{"pwd": secret}, "plain", ["a"]]}}),
        "index": (on_columns(pd.Index(["a", "b"])), dated, {}),
        "path": (Remote(Path("/data", secret)), X, {}),
    }[name]
    return dst.bootstrap_predictions(
        model, table, Y, n_bootstrap=n, random_state=0, store=store, **options
    )


NAMES = "text", "table", "grid", "cells", "index", "path"


def write():
    assert not ARCHIVE.exists(), "These stores exist already."
    with tempfile.TemporaryDirectory() as folder:
        for name in NAMES:
            call(name, 8, f"{folder}/{name}")
        shutil.make_archive(str(ARCHIVE.with_suffix("")), "zip", folder)
