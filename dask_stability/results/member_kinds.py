"""What kind of linear member an ensemble has, read from its description.

A store keeps the description and not the estimator, so live and stored searches are judged alike.
"""

import re
from collections.abc import Mapping

from dask_stability.reducers.gcv import FIXED_COLUMNS, SELECTS_COLUMNS

_STEP = re.compile(r"estimator\.(.*\.)?((steps|transformers)\.\d+\.1|remainder)")
#: These learn at most a few figures per column, so they treat drawn rows and new ones alike.
_SCALERS_AND_FIXED_BASES = {
    "AdditiveChi2Sampler",
    "Binarizer",
    "FunctionTransformer",
    "KBinsDiscretizer",
    "MaxAbsScaler",
    "MinMaxScaler",
    "MissingIndicator",
    "Normalizer",
    "OneHotEncoder",
    "OrdinalEncoder",
    "PolynomialCountSketch",
    "PolynomialFeatures",
    "PowerTransformer",
    "QuantileTransformer",
    "RBFSampler",
    "RobustScaler",
    "SimpleImputer",
    "SkewedChi2Sampler",
    "SplineTransformer",
    "StandardScaler",
}
_SELECTING = {"Lasso", "ElasticNet"}
_MODELS_AND_CONTAINERS = _SELECTING | {"LinearRegression", "Ridge", "Pipeline", "ColumnTransformer"}
_NO_STEP = {"None", "'passthrough'", "'drop'"}
_ACCEPTED = _SCALERS_AND_FIXED_BASES | _MODELS_AND_CONTAINERS | _NO_STEP


def member_kind(description: Mapping[str, str]) -> str:
    """`FIXED_COLUMNS`, `SELECTS_COLUMNS`, or the name of a step that learns features from rows."""
    names = {
        path: text.rpartition(".")[2] if text.startswith("sklearn.") else text
        for path, text in description.items()
    }
    for path, name in names.items():
        if _STEP.fullmatch(path) and name not in _ACCEPTED:
            return name
    selects = any(
        name in _SELECTING or (path.endswith(".positive") and name == "True")
        for path, name in names.items()
    )
    return SELECTS_COLUMNS if selects else FIXED_COLUMNS


def kind_of_members(description: Mapping[str, str]) -> str:
    """`member_kind` for a whole candidate: a step before the ensemble counts as one inside it."""
    return member_kind(
        {
            f"estimator.{path}": text
            for path, text in description.items()
            if not text.endswith(".BaggingRegressor")
        }
    )
