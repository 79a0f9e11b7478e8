"""Test files, sites, folds, several horizons and competing risks on the command line."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from pandas.testing import assert_frame_equal
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import Ridge
from sklearn.model_selection import TimeSeriesSplit

import dask_stability as dst
from dask_stability.cli import advice, presets
from dask_stability.cli.external import paths_by_name
from dask_stability.errors import StabilityWarning
from dask_stability.report.data import data_section
from tests.cli import test_cli

run = test_cli.run
QUICK = "--n-refits", 3, "--seed", 0
RIDGE = "audit", "a.csv", "--target", "y", "--model", "ridge", *QUICK
TIMED = "a.csv", "--target", "fate", "--time", "years", "--features", "age"
TIMED += "--model", "tests.cli.test_validation:RISK"
RISK = dst.FunctionModel(
    lambda X, y: y["years"].mean(),
    lambda mean, X: 1 / (1 + np.exp(mean / 9 - X["age"])),
    predicts="risk",
)
FROZEN = FrozenEstimator(Ridge().fit(pd.DataFrame({"age": [0.0, 1.0]}), [0, 1]))


def patients(n=90, seed=0):
    random = np.random.default_rng(seed)
    frame = pd.DataFrame({"age": random.normal(size=n).round(3)})
    frame["stage"] = np.resize(["01", "0.1", "2", "3+", "3+"], n)
    frame["rating"] = np.resize(["Average", "Good"], n)
    frame["y"] = (frame["age"] + (frame["stage"] == "01") + random.normal(size=n)).round(3)
    return frame


def followed(fates=(0, 1, 2), n=120, seed=0):
    random = np.random.default_rng(seed)
    years = random.exponential(5, n).round(2)
    return patients(n, seed)[["age"]].assign(fate=random.choice(fates, n), years=years)


def later():
    """Its stages all look like numbers, and only its first row is rated "Average"."""
    frame = patients(60, seed=1).query("stage != '3+'").reset_index(drop=True)
    return frame.assign(rating=["Average", *["Good"] * (len(frame) - 1)])


def save(**frames):
    for name, frame in frames.items():
        frame.to_csv(f"{name}.csv", index=False)


def assert_same_scores(printed, expected):
    assert_frame_equal(pd.DataFrame(printed).T.astype(float), expected, check_names=False)


@pytest.fixture
def given(monkeypatch, run):
    """Run a command as far as the audit, and return the arguments that this was given."""
    calls = []

    def stop(model, X, y, **options):
        calls.append({"model": model, "X": X, "y": y} | options)
        raise SystemExit(0)

    def given(*arguments):
        with monkeypatch.context() as patch:
            patch.setattr(dst, "audit", stop)
            code, _, said = run(*arguments)
        assert code == 0, said
        return calls.pop() | {"said": said}

    return given


def test_test_sets_and_sites_give_the_librarys_figures(run):
    a, b = patients().assign(ward=np.repeat([7, 8, 10], 30)), later()
    save(a=a, b=b)
    command = *RIDGE, "--test", "b.csv", "--sites", "ward", "--by", "rating", "--cv", 2
    printed = json.loads(run(*command, "--store", "s", "--json")[1])
    X, test = a.drop(columns=["y", "ward"]), {"b": (b.drop(columns="y"), b["y"])}
    model, options = presets.audited_preset("ridge", "continuous", X), {"random_state": 0, "cv": 2}
    found = dst.audit(model, X, a["y"], test=test, sites=a["ward"], n_refits=3, **options)

    assert printed["correction"] == "folds"
    assert_same_scores(printed["scores"], found.scores())
    there, sites = printed["tests"]["b"], printed["sites"]
    assert_same_scores(there.pop("scores"), found.scores(on="b"))
    by_rating = found.at("b").summary(b["rating"])["mape"]
    assert {g["group"]: g["mape"] for g in there.pop("subgroups")} == pytest.approx(dict(by_rating))
    assert there == pytest.approx(found.at("b").summary().iloc[0].to_dict())
    by_site = found.scores(on="sites")
    assert [each["site"] for each in sites["each"]] == [7, 8, 10]
    assert_same_scores(sites["each"][2]["scores"], by_site.xs(10))
    assert_same_scores(sites["pooled"], by_site.xs("pooled"))
    assert_same_scores(sites["new_site"], by_site.xs("new site"))

    code, text, said = run(*command, "--store", "s")
    assert code == 0 and "Subgroups, in the test set b" in text and "Sites: ward (3 sites)" in said
    assert "(finished)" in run("status", "s", "--verify")[1]


def as_numbers(frame):
    return frame.assign(stage=frame["stage"].astype(float))


@pytest.mark.parametrize(
    ("name", "write"),
    [
        ("b.csv", lambda f, path: f.iloc[:, ::-1].assign(note="?", row=f.index).to_csv(path)),
        ("b.csv", lambda f, path: f.to_csv(path, sep=";", encoding="utf-8-sig", index=False)),
        ("b.csv", lambda f, path: f.rename(columns=str.upper).to_csv(path, index=False)),
        ("b.tsv", lambda f, path: f.replace("Good", " GOOD").to_csv(path, sep="\t", index=False)),
        ("b.xlsx", lambda f, path: as_numbers(f).to_excel(path, index=False)),
        ("b.parquet", lambda f, path: as_numbers(f).astype({"age": "category"}).to_parquet(path)),
    ],
)
def test_a_test_file_has_the_training_tables_columns_however_it_is_saved(given, name, write):
    save(a=patients())
    write(later(), name)
    call = given(*RIDGE, "--test", name)
    X, y, groups = call["test"]["b"]
    assert_frame_equal(X.reset_index(drop=True), later().drop(columns="y"))
    assert_array_equal(y, later()["y"])
    assert groups is None and "New categories" not in call["said"]


def test_what_the_training_table_settled_is_not_doubted_again(given):
    a, b = patients().assign(code=["038", "38", "None"] * 30), later().assign(code="038")
    b["age"] = ["None", *range(35)]  # a run of whole numbers, as ids are
    b.loc[1, "code"] = "None"
    save(a=a.assign(junk=1), b=b)
    X = given(*RIDGE, "--test", "b.csv", "--categorical", "code", "--drop", "junk")["test"]["b"][0]
    assert_array_equal(X["age"], [np.nan, *range(35)])
    assert X["code"].tolist() == b["code"].tolist()


def test_true_and_false_may_be_saved_as_numbers(given):
    a, b = (frame.assign(old=frame["age"] > 0) for frame in (patients(), later()))
    save(a=a, b=b.astype({"old": int}))
    X = given(*RIDGE, "--test", "b.csv")["test"]["b"][0]
    assert X["old"].tolist() == b["old"].astype(str).tolist()


def test_ids_groups_and_subgroups_are_used_where_a_test_file_has_them(given):
    def labelled(frame, n_groups):
        return frame.assign(pid=frame.index + 500, home=frame.index % n_groups, arm="x")

    save(a=labelled(patients(), 9), b=labelled(later(), 6), c=later(), d=labelled(later(), 1))
    options = "--id", "pid", "--groups", "home", "--by", "arm", "--drop", "arm"
    call = given(*RIDGE, *options, *(f"--test={name}.csv" for name in "bcd"))
    b, c, d = call["test"].values()
    assert b[0].index[0] == 500 and b[2].nunique() == 6
    assert c[0].index[0] == 1 and c[2] is None and d[2] is None
    assert call["said"].count("Not in this file: pid, home, arm") == 1


@pytest.mark.parametrize("name", ["ridge", "tree", "cox"])
def test_presets_predict_at_new_categories_and_gaps(given, name):
    timed = ("--target", "fate", "--time", "y", "--horizon", 1) if name == "cox" else ()
    if timed:
        pytest.importorskip("sksurv")
    a = patients().assign(y=lambda frame: frame["y"].abs(), fate=[0, 1] * 45)
    b = a.iloc[:20].assign(rating=["Poor", None] * 10, stage=None, age=[None, 0.5] * 10)
    save(a=a, b=b)
    for features in "age", "age,stage,rating":
        call = given(*RIDGE, "--model", name, *timed, "--test", "b.csv", "--features", features)
        y = call["y"].to_records(index=False) if timed else call["y"]
        assert np.isfinite(call["model"].fit(call["X"], y).predict(call["test"]["b"][0])).all()
    assert "New categories: rating (10 rows, such as 'Poor')" in call["said"]


def test_a_users_model_gets_the_training_tables_categorical_dtype(given):
    a = patients().astype({"rating": pd.CategoricalDtype(["Good", "Average"])})
    a.to_parquet("a.parquet")
    save(b=later().replace("Average", "Poor"))
    model = "--model", "sklearn.dummy:DummyRegressor"
    call = given("audit", "a.parquet", "--target", "y", *model, "--test", "b.csv")
    rating = call["test"]["b"][0]["rating"]
    assert rating.dtype == a["rating"].dtype and rating.isna().sum() == 1


@pytest.mark.parametrize(
    ("change", "options", "words"),
    [
        (lambda b: b.drop(columns="age"), (), "lacks 1 of the columns in use: 'age'"),
        (lambda b: b.assign(age="old"), (), "training table, but here 'old' in data row 1"),
        (lambda b: b.assign(age="1,5"), (), "another notation"),
        (lambda b: b.assign(y=None), (), "'y' has 36 missing"),
        (lambda b: b.iloc[:0], (), "no rows"),
        (
            lambda b: b.assign(rating="Poor"),
            ("--target", "rating", "--model", "logistic"),
            "'Poor' in data row 1, which is none of the training table's values",
        ),
    ],
)
def test_a_flawed_test_file_is_named_with_the_cause(run, change, options, words):
    save(a=patients(), b=change(later()))
    code, _, said = run(*RIDGE, *options, "--test", "b.csv", "--store", "s")
    assert code == 1 and "Error: --test b.csv: " in said and words in said
    assert not Path("s").exists()


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (("--test", "a.csv"), "rows of --test a are also in the table"),
        (("--test", "b.csv", "--test", "./b.csv"), "twice"),
        (("--test", "b.csv", "--report", "b.csv"), "would overwrite"),
        (
            ("--sites", "rating"),
            "--sites has 2. With fewer, fit to some and pass the others as --t",
        ),
        (("--sites", "y"), "--target and --sites both name"),
        (("--sites", "stage", "--features", "age,stage"), "includes the sites"),
        (("--sites", "stage", "--groups", "rating"), "Pass --groups that lie within"),
        (("--cv", "loo"), "--cv takes auto, none"),
        (("--cv", 1), "--cv must be a whole number of at least 2"),
        (("--cv", "time:1"), "--cv time:N must be"),
        (("--cv", "time", "--groups", "stage"), "--groups has no clear order in time"),
        (("--cv", "time:2", "--groups", "stage"), "not all dates or numbers"),
    ],
)
def test_messages_name_the_options(run, options, words):
    save(a=patients(), b=later())
    code, _, said = run(*RIDGE, *options)
    assert code == 1 and words in said


def test_a_set_is_named_by_as_much_of_its_path_as_it_needs():
    assert list(paths_by_name(["x/test.csv"])) == ["test"]
    paths = ["x/test.csv", "x/a/new.csv", "x/b/new.csv", "x/old.csv", "x/old.xlsx", "x/one.csv"]
    names = ["test.csv", "a/new.csv", "b/new.csv", "old.csv", "old.xlsx", "one"]
    assert paths_by_name(paths) == dict(zip(names, paths, strict=True))


def test_a_frozen_model_gets_only_its_scores_at_the_test_set(run):
    save(a=patients(), b=later())
    model = "--model", "tests.cli.test_validation:FROZEN", "--features", "age"
    printed = json.loads(run(*RIDGE, *model, "--test", "b.csv", "--json")[1])
    assert list(printed) == ["tests"] and list(printed["tests"]["b"]) == ["scores"]
    errors = FROZEN.predict(later()[["age"]]) - later()["y"]
    assert printed["tests"]["b"]["scores"]["mse"]["estimate"] == pytest.approx((errors**2).mean())


def test_sites_may_be_the_groups_the_strata_and_the_subgroups(given):
    save(a=patients())
    call = given(*RIDGE, *(f"--{role}=stage" for role in ("sites", "groups", "strata", "by")))
    assert "stage" not in call["X"] and call["sites"].equals(call["groups"])
    assert call["cv"] == "auto" and given(*RIDGE, "--cv", "none")["cv"] is None


MONTHS = pd.date_range("2019-08-13", periods=15, freq="31D")


def test_later_months_are_scored_by_earlier_ones_and_can_be_added_to_a_store(run):
    a = patients().assign(month=np.random.default_rng(0).permutation(MONTHS.repeat(6)))
    save(a=a.assign(month=a["month"].dt.strftime("%d/%m/%Y")))
    command = *RIDGE, "--features", "age", "--groups", "month", "--store", "s", "--json"
    assert run(*command)[0] == run(*command, "--cv", "time:2")[0] == 0
    expected, X = np.full(90, np.nan), a[["age"]]
    for past, window in TimeSeriesSplit(2).split(MONTHS):
        train, test = a["month"].isin(MONTHS[past]), a["month"].isin(MONTHS[window])
        model = presets.audited_preset("ridge", "continuous", X).fit(X[train], a["y"][train])
        expected[test] = model.predict(X[test])
    assert_allclose(dst.open_predictions("s")["cross_validated"].squeeze(), expected)


@pytest.mark.parametrize(
    ("fates", "options", "coded"),
    [
        ((0, 1, 2), ("--event", 2), [0, 1, 2]),
        ((1, 2, 3, 9), ("--event", 1, "--censored", 2, "--censored", 9), [1, 0, 3, 0]),
        ((0, 1, 2), ("--event", 0, "--censored", 1), ["fate = 0", "censored", "2"]),
        (("Censored", "a", "b"), ("--event", "a"), ["censored", "a", "b"]),
        (
            ("censored", "lost", "a", "b"),
            ("--event", "b", "--censored", "lost"),
            ["censored", "censored", "a", "b"],
        ),
        ((0, 1, 2), ("--event", 2, "--censored", 0, "--censored", 1), [False, False, True]),
    ],
)
def test_each_status_is_the_event_a_censoring_or_a_competing_event(given, fates, options, coded):
    a, b, codes = followed(fates), followed(fates, seed=1), dict(zip(fates, coded, strict=True))
    save(a=a, b=b)
    call = given("audit", *TIMED, "--horizon", 4, *options, "--test", "b.csv")
    assert call["y"]["fate"].tolist() == a["fate"].map(codes).tolist()
    assert call["test"]["b"][1]["fate"].tolist() == b["fate"].map(codes).tolist()
    is_boolean = coded[0] is False
    assert call["event"] == (None if is_boolean else codes[options[1]])
    assert (call["y"]["fate"].dtype == bool) == is_boolean and call["horizon"] == 4


def test_zero_may_compete_and_each_cause_is_counted(run):
    save(a=(a := followed()))
    options = "--horizon", 4, "--event", 2, "--censored", 1, "--store", "s", "--json"
    with pytest.warns(StabilityWarning, match="add --censored 0"):
        code, _, said = run("audit", *TIMED, *QUICK, *options)
    n = a["fate"].value_counts()
    assert (
        code == 0 and f"Event: 2 in {n[2]}; competing: 0 in {n[0]}; censored: 1 in {n[1]}" in said
    )
    stored = dst.open_predictions("s")
    assert_array_equal(stored["had_event"], a["fate"] == 2)
    assert_array_equal(stored["competing_event"], a["fate"] == 0)
    facts = dict(data_section(stored, None).rows)
    assert (facts["Event"], facts["Counted as censored"]) == ("fate = 2", "fate = 1")


def test_the_printed_scores_say_that_events_compete(run):
    save(a=followed())
    _, printed, _ = run("audit", *TIMED, *QUICK, "--horizon", 4, "--event", 1)
    assert "A competing event counts as a known absence" in " ".join(printed.split())


def test_a_forgotten_censoring_gets_the_option_that_names_it(run):
    save(a=followed(("censored", "dead", "lost")))
    with pytest.warns(StabilityWarning) as caught:
        run("audit", *TIMED, *QUICK, "--horizon", 4, "--event", "dead", "--json")
    assert advice.in_own_words(str(caught[0].message)).endswith("name it with --censored.")


@pytest.mark.parametrize(
    ("command", "b", "words"),
    [
        (("size", "--horizon", 2), followed(), "size takes one --horizon"),
        (("audit", "--horizon", 4), followed(), "--horizon holds a time twice"),
        (("audit", "--test", "b.csv"), followed((0, 1, 5)), "b.csv: Column 'fate' holds 5"),
        (("audit", "--test", "b.csv"), followed().query("years < 3"), "b.csv: --horizon 4 is bey"),
    ],
)
def test_horizons_and_statuses_are_checked_before_any_fit(run, command, b, words):
    save(a=followed(), b=b)
    code, _, said = run(*command, *TIMED, "--event", 1, "--horizon", 4)
    assert code == 1 and words in said


def test_size_takes_competing_risks(run):
    save(a=(a := followed(n=300)))
    options = "--event", 1, "--horizon", 4, "--sizes", "80,99", "--n-pairs", 3, "--seed", 0
    printed = json.loads(run("size", *TIMED, *options, "--json")[1])
    curve = dst.stability_curve(
        RISK, a[["age"]], a.iloc[:, 1:], [80, 99], n_pairs=3, event=1, horizon=4, random_state=0
    )
    assert_allclose([printed["mape"], printed["score"]], [curve["mape"], curve["score"]])


@pytest.mark.slow
def test_several_horizons_with_competing_risks_sites_and_a_test_set(run):
    pytest.importorskip("sksurv")
    a = followed(n=450).assign(ward=["x", "y", "z"] * 150, sex=["f", "m"] * 225)
    b = followed(seed=1).assign(sex=["f", "m"] * 60)
    save(a=a, b=b)
    command = "audit", *TIMED, *QUICK, "--model", "cox", "--event", 1, "--store", "s"
    command += "--horizon", 6, "--horizon", 3, "--threshold", 0.25, "--by", "sex"
    command += "--sites", "ward", "--test", "b.csv"
    printed = json.loads(run(*command, "--json")[1])["horizons"]
    model = presets.audited_preset("cox", "censored", X := a[["age"]])
    options = {"event": 1, "horizon": [6, 3], "n_refits": 3, "random_state": 0, "sites": a["ward"]}
    found = dst.audit(model, X, a[["fate", "years"]], test=(b[["age"]], b.iloc[:, 1:3]), **options)
    assert [each["horizon"] for each in printed] == [6, 3]
    for each in printed:
        time = each["horizon"]
        assert each["mape"] == pytest.approx(found.summary().loc[time, "mape"])
        by_sex = found.summary(a["sex"]).xs(time)["mape"].tolist()
        assert [group["mape"] for group in each["subgroups"]] == pytest.approx(by_sex)
        reversals = dst.classification_instability(found, 0.25)["mean"].sel(horizon=time)
        assert each["classification_instability"] == pytest.approx(float(reversals))
        assert_same_scores(each["scores"], found.scores().xs(time))
        assert_same_scores(each["tests"]["b"]["scores"], found.scores(on="test").xs(time))
        assert_same_scores(each["sites"]["pooled"], found.scores(on="sites").xs(time).xs("pooled"))
    code, text, _ = run(*command, "--report", "r.html")
    assert code == 0 and text.count("Subgroups") == 4
    assert run("report", "s")[0] == run("status", "s", "--verify")[0] == 0
    assert "Competing events" in Path("s.html").read_text("utf-8")
