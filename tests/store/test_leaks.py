"""Stores, reports and messages say of a model only what is known to be harmless."""

import datetime
import re
import shutil
import warnings
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from sklearn.ensemble import BaggingRegressor
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.metrics import make_scorer
from sklearn.model_selection import GridSearchCV
from sklearn.preprocessing import OneHotEncoder
from sklearn.tree import DecisionTreeClassifier

import dask_stability as dst
from dask_stability.api.results.stored import store_status
from dask_stability.study import disclosure
from dask_stability.study.disclosure import Redactor, public, spell
from dask_stability.study.fingerprint import describe, digest
from tests.data import released_secrets
from tests.data.released_calls import X, Y
from tests.data.released_secrets import Remote, on_columns, unchanged, with_keywords
from tests.helpers import audit

pytestmark = [
    pytest.mark.thorough,
    pytest.mark.filterwarnings("ignore:slow reply", "ignore:.*refits failed"),
]

SECRETS = {
    "text": "HUSH",
    "bytes": b"HUSH",
    "connection": "host=db user=a password=HUSH",
    "url": "postgresql://user:ab/HUSH@db/x",
    "long": "x " * 200 + "HUSH",
    "list": ["HUSH"],
    "set": {"HUSH"},
    "key": {"HUSH": 1},
    "table": pd.DataFrame({"name": ["HUSH"]}),
    "labels": pd.Series([1.0], ["HUSH"]),
    "index": pd.Index(["HUSH"]),
    "categories": pd.Categorical(["HUSH"]),
    "array": np.array(["HUSH"]),
    "path": Path("/home/HUSH"),
    "namespace": SimpleNamespace(HUSH=1),
    "partial": partial(unchanged, pwd="HUSH"),
}


def published(store):
    """All that a reader of the store is told."""
    result = dst.open_predictions(store)
    text = f"{result.attrs} {[c.values.tolist() for c in result.coords.values()]}"
    report = dst.write_report(result, store.with_suffix(".html")).read_text("utf-8")
    return f"{text} {store_status(store)} {re.sub(r'base64,[^)>]*', '', report)}"


def files(store, pattern="*.json"):
    paths = list(store.rglob(pattern))
    assert paths, "where there is no file, no secret can be found"
    return "".join(path.read_text() for path in paths)


@pytest.mark.parametrize("value", SECRETS.values(), ids=SECRETS)
def test_a_parameter_reaches_no_store_failure_or_warning(value, tmp_path):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        result = audit(Remote(value, quotes=True), X, Y, store=tmp_path, on_error="skip")
    assert "ConnectionError: refused by" in result.attrs["failures"][0]
    assert "slow reply from" in result.attrs["warnings"][0]
    assert "HUSH" not in f"{result.attrs} {files(tmp_path)} {[str(w.message) for w in caught]}"


def test_a_grid_shows_its_scalars_and_not_what_containers_hold(tmp_path):
    store, values = tmp_path / "run", ["plain words", {"pwd": "HUSH"}, Remote("HUSH", alpha=2)]
    result = audit(Remote(api_key="HUSH"), X, Y, store=store, param_grid={"setting": values})
    assert [re.sub(r" \w{4}>", ">", text) for text in result["setting"].values] == [
        "plain words",
        "<dict>",
        "Remote(alpha=2, setting=<str>)",
    ]
    assert "HUSH" not in files(store) + published(store)
    assert digest(describe({"setting": values[1]})) not in files(store)


def test_a_search_and_a_scorer_are_hidden_too(tmp_path):
    bagging = BaggingRegressor(Remote("HUSH"), 3, random_state=0)
    dst.ensemble_predictions(bagging, X, Y, cv=2, store=tmp_path / "search")
    scorer = make_scorer(lambda y, p, pwd: -np.abs(y - p).mean(), pwd="HUSH")
    grid, store = {"alpha": [1, 2]}, tmp_path / "frontier"
    dst.stability_frontier(Ridge(), grid, X, Y, n_bootstrap=3, scoring=scorer, store=store)
    assert "HUSH" not in files(tmp_path)


@pytest.mark.parametrize(
    "options",
    [{}, {"param_grid": {"absent": [1]}}, {"param_grid": {"setting": "HUSH"}}],
    ids=["failure", "unknown parameter", "no list"],
)
def test_errors_quote_no_hidden_value(options):
    with pytest.raises((dst.RefitError, dst.InputError)) as caught:
        audit(Remote("HUSH", quotes=True), X, Y, **options)
    assert "HUSH" not in str(caught.value)


@pytest.mark.parametrize(
    ("value", "text", "expected"),
    [
        ("sk-abcdefgh1234", "Bad key sk-ab...1234 (401)", "Bad key ***-ab...*** (401)"),
        ("user=me password=Tiger", "login TIGER refused", "login *** refused"),
        (pd.DataFrame({"age": [61.25]}), "bad row: 6.1e+01", "bad row: ***.***+***"),
        (2.5, "did not converge in 100 steps", "did not converge in 100 steps"),
    ],
)
def test_parts_of_a_value_are_masked_and_the_rest_stays(value, text, expected):
    assert Redactor(Remote(value))(text) == expected


@pytest.mark.parametrize(
    "model",
    [
        DecisionTreeClassifier(criterion="entropy", max_depth=3),
        LogisticRegression(class_weight={0: 1, 1: 5}),
        GridSearchCV(Ridge(), {"solver": ["svd", "lsqr"]}, scoring="r2"),
        on_columns(["a", "b"]),
    ],
)
def test_a_harmless_model_has_scikit_learns_title(model):
    assert spell(model) == " ".join(repr(model).split())
    assert public(model) == describe(model)


def test_a_librarys_free_parameters_are_hidden():
    for model in SimpleImputer(fill_value="HUSH"), OneHotEncoder(categories=[["HUSH"]]):
        assert "HUSH" not in f"{public(model)} {spell(model)}"


@pytest.mark.parametrize(
    ("library", "name", "option"),
    [
        ("lightgbm", "LGBMRegressor", "boosting_type"),
        ("xgboost", "XGBRegressor", "booster"),
    ],
)
def test_boosters_show_their_options_and_no_other_keyword(library, name, option):
    model = getattr(pytest.importorskip(library), name)(**{option: "dart", "pwd": "HUSH"})
    assert re.fullmatch(rf"{name}\({option}='dart', pwd=<str \w{{4}}>\)", spell(model))


def test_a_digest_cannot_single_out_a_secret():
    marks = [public(Remote(f"{pin:04}"))["setting"] for pin in range(2000)]
    assert len(set(marks)) < len(marks)


def test_a_change_that_the_digest_misses_is_found_by_replay(tmp_path, monkeypatch):
    monkeypatch.setattr(disclosure, "digest", lambda _: "0000")
    model = on_columns(pd.Index(["a"]))
    audit(model, X, Y, store=tmp_path)
    with pytest.raises(dst.StoreMismatchError, match="no longer gives"):
        audit(on_columns(pd.Index(["b"])), X, Y, store=tmp_path)


def test_a_key_may_be_rotated_and_other_text_may_not(tmp_path):
    audit(Remote("HUSH", api_key="first"), X, Y, store=tmp_path)
    audit(Remote("HUSH", api_key="second"), X, Y, store=tmp_path)
    with pytest.raises(dst.StoreMismatchError, match=r"\(setting\) differs") as caught:
        audit(Remote("HUSH2"), X, Y, store=tmp_path)
    assert "HUSH" not in str(caught.value)


def _used(value):
    """Fill the caches of an object."""
    repr(value), getattr(value, "is_unique", None), getattr(value, "parts", None)
    return value


@pytest.mark.parametrize(
    ("first", "equal", "other"),
    [
        (pd.Index(["a", "b", "c"])[:2], pd.Index(["a", "b"]), pd.Index(["b", "a"])),
        (pd.RangeIndex(2), pd.Index([0, 1]), pd.RangeIndex(3)),
        (pd.MultiIndex.from_tuples([(1, 2), (3, 4)])[:1], pd.Index([(1, 2)]), pd.Index([(1, 3)])),
        (pd.date_range("2020", periods=3)[:2], pd.date_range("2020", periods=2), pd.Index([1])),
        (pd.Categorical(list("aba"))[:2], pd.Categorical(list("ab")), pd.Categorical(list("ba"))),
        (pd.array([1, None, 3])[:2], pd.array([1, None]), pd.array([1, 0])),
        (pd.CategoricalDtype(["a"]), pd.CategoricalDtype(["a"]), pd.CategoricalDtype(["b"])),
        (Path("a") / "b", Path("a/b"), Path("a/c")),
        (datetime.date(2020, 1, 1), datetime.date(2020, 1, 1), datetime.date(2020, 1, 2)),
        (pd.Timedelta("1D"), pd.Timedelta("24h"), pd.Timedelta("2D")),
        (pd.Period("2020-01"), pd.Period("2020-02") - 1, pd.Period("2020-02")),
    ],
)
def test_equal_values_are_described_alike(first, equal, other):
    assert describe(first) == describe(_used(equal)) != describe(other)


def test_equal_columns_resume_and_a_mismatch_is_short(tmp_path):
    for columns in X.columns[:1], X.columns.drop("b"):
        audit(on_columns(columns), X, Y, store=tmp_path)
    for model in on_columns(X.columns), with_keywords(a=1):
        with pytest.raises(dst.StoreMismatchError) as caught:
            audit(model, X, Y, store=tmp_path)
        assert len(str(caught.value).replace(str(tmp_path), "")) < 600


@pytest.mark.filterwarnings("ignore:.*hidden parameter")
@pytest.mark.parametrize("name", released_secrets.NAMES)
def test_a_store_of_format_1_tells_nothing(name, tmp_path):
    shutil.unpack_archive(released_secrets.ARCHIVE, tmp_path)
    store, call = tmp_path / name, partial(released_secrets.call, name)
    assert name == "index" or "HUSH" in files(store, "zarr.json")
    assert "HUSH" not in published(store)
    with pytest.raises(dst.StoreMismatchError, match="format 1") as caught:
        call(8, store)
    assert "HUSH" not in str(caught.value)
