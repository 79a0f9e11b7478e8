"""The models that ``--model`` names: presets, or the user's own."""

import importlib
import importlib.util
import sys
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd
from sklearn import ensemble, linear_model, tree
from sklearn.compose import make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

from dask_stability.api.data import task_of_outcome
from dask_stability.cli.columns import MISSING_CATEGORY
from dask_stability.cli.shared import manifest_of
from dask_stability.cli.table import Cases
from dask_stability.errors import InputError
from dask_stability.study import models
from dask_stability.study.fingerprint import describe_data


def _both(regressor: Any, classifier: Any, **params: Any) -> dict[str, Any]:
    return {
        "continuous": partial(regressor, **params),
        "categorical": partial(classifier, **params),
    }


def _cox() -> Any:
    """As lightly penalised as ``logistic``, so that a category with no events has a finite fit."""
    try:
        from sksurv.linear_model import CoxPHSurvivalAnalysis
    except ImportError as error:
        raise InputError(
            f"--model cox needs scikit-survival, which cannot be imported ({error}). Install it "
            "with: pip install scikit-survival"
        ) from None
    return CoxPHSurvivalAnalysis(alpha=1.0, ties="efron")


_TREE = _both(tree.DecisionTreeRegressor, tree.DecisionTreeClassifier, min_samples_leaf=5)
_FOREST = _both(ensemble.RandomForestRegressor, ensemble.RandomForestClassifier, min_samples_leaf=5)
AUDITED: dict[str, dict[str, Any]] = {
    "logistic": {"categorical": partial(linear_model.LogisticRegression, max_iter=1000)},
    "cox": {"censored": _cox},
    "ridge": {"continuous": linear_model.Ridge},
    "lasso": {"continuous": linear_model.LassoCV},
    "tree": _TREE,
    "forest": _FOREST,
    "boosting": _both(
        ensemble.HistGradientBoostingRegressor,
        ensemble.HistGradientBoostingClassifier,
        early_stopping=False,
    ),
}
TUNED: dict[str, dict[str, Any]] = {
    "forest": _FOREST,
    "extra-trees": _both(
        ensemble.ExtraTreesRegressor,
        ensemble.ExtraTreesClassifier,
        min_samples_leaf=5,
        bootstrap=True,
    ),
    "tree": _TREE,
    "ridge": {"continuous": linear_model.Ridge},
    "lasso": {"continuous": linear_model.Lasso},
}
_SCALED = "logistic", "cox", "ridge", "lasso"
#: These presets get one indicator for a yes/no predictor. Of two they would pick either, and so
#: seem unsure of both.
_SELECTING = "lasso", "tree"
_MOST_CATEGORIES = 100  # of a column; the rarer ones are pooled, so that the table stays narrow
#: Whole numbers with more distinct values than this are prices or counts, not codes of classes.
_MOST_CLASSES = 100
#: So are more than this many, if most rows have a value of their own.
_MOST_RARE_CLASSES = 20


def settle_task(task: str | None, possible: Any, y: pd.Series) -> str:
    """The task from --task, else from the model, else from the target."""
    shown = task_of_outcome(y.to_numpy())
    if task is not None and task not in possible:
        raise InputError(f"This --model cannot do --task {task}. Choose another model.")
    most = min(_MOST_CLASSES, max(_MOST_RARE_CLASSES, len(y) / 2))
    if task is None and shown is None and y.nunique() > most:
        if "continuous" not in possible:
            raise InputError(
                f"Column {y.name!r} holds {y.nunique()} different numbers, which look like a "
                "quantity. Choose a regression model, or pass --task categorical for classes."
            )
        return "continuous"
    task = task or (next(iter(possible)) if len(possible) == 1 else shown)
    if task is None:
        raise InputError(
            f"Column {y.name!r} holds {y.nunique()} whole numbers, which could be classes or "
            "quantities. Pass --task categorical or --task continuous."
        )
    if (task, shown) == ("categorical", "continuous"):
        raise InputError(
            f"Column {y.name!r} holds fractions, which are not classes. Choose a regression model."
        )
    if task == "continuous" and y.dtype.kind not in "iuf":
        raise InputError(
            f"Column {y.name!r} holds text, such as {y.iloc[0]!r}. Choose a classifier, such as "
            "--model forest."
        )
    return task


def preparation(
    name: str, X: pd.DataFrame, *, yes_no: Sequence[str] = (), imputes: bool = False
) -> list[Any]:
    """The steps that this table needs before the preset: imputing, encoding, scaling.

    The text columns in ``yes_no`` get no indicator for their commonest value. It ``imputes`` even
    a complete table if other rows, at which it is to predict, have gaps.
    """
    steps: list[Any] = []
    numbers = list(X.select_dtypes("number"))
    if imputes or len(numbers) < X.shape[1] or X.isna().any(axis=None):
        texts = [column for column in X if column not in (*numbers, *yes_no)]
        encoder = _encoder()
        if name == "cox" and texts:
            encoder = _against_a_reference(encoder.set_params(handle_unknown="error"), X[texts])
        imputer = SimpleImputer(strategy="median", keep_empty_features=True)
        branches = [(imputer, numbers), (encoder, texts)]
        if yes_no:
            branches.append((_against_a_reference(_encoder(), X[yes_no]), list(yes_no)))
        steps.append(make_column_transformer(*branches))
    if name in _SCALED:
        steps.append(StandardScaler())
    return steps


def _encoder() -> OneHotEncoder:
    """A category that a resample lacks is encoded as none of the others; missing is a category."""
    return OneHotEncoder(
        handle_unknown="ignore", sparse_output=False, max_categories=_MOST_CATEGORIES
    )


def _against_a_reference(encoder: OneHotEncoder, texts: pd.DataFrame) -> Any:
    """Leave out each column's commonest category, as all its indicators would be collinear.

    The others are listed, so one that a resample lacks keeps a column of zeros, and has no effect.
    """
    encoder.set_params(categories=[_levels(texts[name]) for name in texts], drop="first")
    return make_pipeline(
        SimpleImputer(strategy="constant", fill_value=MISSING_CATEGORY, keep_empty_features=True),
        encoder,
    )


def _levels(column: pd.Series) -> list[str]:
    """A column's categories, the commonest first."""
    sizes = column.fillna(MISSING_CATEGORY).value_counts().sort_index()
    return list(sizes.sort_values(ascending=False, kind="stable").index)


def check_suits_time(name: str, has_time: bool) -> None:
    """Find out before the table is read whether a preset can run."""
    if "censored" not in AUDITED[name] and has_time:
        raise InputError(
            f"--model {name} cannot use censored times. Pass --model cox, or a survival model of "
            "your own as file.py:factory."
        )
    if "censored" in AUDITED[name]:
        if not has_time:
            raise InputError(f"--model {name} needs --time and --horizon.")
        AUDITED[name]["censored"]()


def _yes_no(name: str, X: pd.DataFrame) -> list[str]:
    texts = X.select_dtypes(exclude="number") if name in _SELECTING else ()
    return [column for column in texts if X[column].nunique() == 2]


def audited_preset(name: str, task: str, X: pd.DataFrame, *, imputes: bool = False) -> Any:
    steps = preparation(name, X, yes_no=_yes_no(name, X), imputes=imputes)
    model = AUDITED[name][task]()
    return make_pipeline(*steps, model) if steps else model


def new_rows_for_preset(name: str, X: pd.DataFrame, new: pd.DataFrame) -> pd.DataFrame:
    """Where a column has a reference, a category that ``X`` lacks becomes that reference."""
    new = new.copy()
    for column in X.select_dtypes(exclude="number") if name == "cox" else _yes_no(name, X):
        levels = _levels(X[column])
        new.loc[~new[column].fillna(MISSING_CATEGORY).isin(levels), column] = levels[0]
    return new


def users_model(spec: str, presets: Any) -> Any:
    """Import ``module:name`` or ``file.py:name``: an estimator, or a function that returns one."""
    source, _, name = spec.rpartition(":")
    if not source:
        raise InputError(
            f"--model must be {', '.join(presets)}, module:factory or file.py:factory; got "
            f"{spec!r}."
        )
    if source.endswith(".py"):
        sys.path.append(str(Path(source).resolve().parent))
        found = importlib.util.spec_from_file_location("users_model_file", source)
        assert found is not None and found.loader is not None
        module = sys.modules[found.name] = importlib.util.module_from_spec(found)
        found.loader.exec_module(module)
        del sys.modules[found.name]  # so that its classes travel by value, to workers that lack it
    else:
        sys.path.append(str(Path.cwd()))
        module = importlib.import_module(source)
    if not hasattr(module, name):
        raise InputError(f"--model: {source} defines no {name!r}.")
    return getattr(module, name)


def for_users_model(table: Cases, store: str | None) -> Cases:
    """Restore the file's categorical dtypes, unless the store began with those columns as text."""
    stored = manifest_of(store) if table.categories else None
    if stored and describe_data(table.X) in stored.inputs.values():
        return table
    return replace(table, X=table.X.astype(table.categories))


def with_dtypes_of(X: pd.DataFrame, new: pd.DataFrame) -> pd.DataFrame:
    """In a categorical column of ``X``, a value that is none of its categories becomes missing."""
    new = new.copy()
    for name, dtype in X.select_dtypes("category").dtypes.items():
        new[name] = new[name].where(new[name].isin(dtype.categories)).astype(dtype)
    return new


def with_tasks(source: Any) -> tuple[Any, Any]:
    """A user's estimator, and the tasks that it can do."""
    estimator = models.make_model(source, {}).estimator
    declared = models.declared_task(estimator)
    return estimator, [declared] if declared else ["continuous", "categorical"]
