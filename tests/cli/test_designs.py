"""Censored times, subgroups, strata and row labels on the command line."""

import json
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import dask_stability as dst
from dask_stability.cli import presets
from dask_stability.report.data import data_section
from tests.audit.test_censored import cohort
from tests.cli import test_cli
from tests.cli.test_cli import AUDIT
from tests.helpers import audit, contents, resample

run, table = test_cli.run, test_cli.table
RIDGE = *AUDIT, "t.csv", "--model", "ridge"
CENSORED = "audit", "t.csv", "--target", "fate", "--n-bootstrap", 4, "--seed", 0, "--json"
BY_FOUR = "--time", "years", "--horizon", 4
OWN = "--model", "tests.cli.test_designs:MODEL"
MODEL = dst.FunctionModel(
    lambda X, y: y["years"].mean(), lambda mean, X: (1 + X["smokes"]) / mean, predicts="risk"
)


def write_cohort(fates=("no", "yes"), **changes):
    X, y = cohort()
    frame = X.assign(years=y["years"], fate=np.take(fates, y["died"].astype(int)))
    frame.assign(**changes).to_csv("t.csv", index=False)
    return X, y


@pytest.mark.parametrize(
    ("fates", "event"),
    [(("no", "yes"), ()), (("alive", "dead"), ("--event", "dead")), ((1, 2), ("--event", 2))],
)
def test_a_time_and_an_event_make_the_librarys_censored_audit(run, fates, event):
    X, y = write_cohort(fates)
    code, out, err = run(*CENSORED, *BY_FOUR, *OWN, *event, "--store", "s")
    assert (
        code == 0 and "2 predictor(s)" in err and f"Event: {fates[1]!r}; {fates[0]!r} cens" in err
    )
    expected = audit(MODEL, X, y, 4, horizon=4)
    assert json.loads(out)["mape"] == pytest.approx(float(dst.summarize(expected)["mape"]))
    assert_array_equal(dst.open_predictions("s")["sample_weight"], expected["sample_weight"])
    assert dst.open_predictions("s").attrs["event_status"] == f"fate = {fates[1]}"


@pytest.mark.parametrize(
    ("changes", "options", "words"),
    [
        ({}, ("--time", "years", *OWN), "needs --horizon"),
        ({}, ("--horizon", 4, *OWN), "needs --time"),
        ({}, ("--model", "cox"), "needs --time and --horizon"),
        ({}, (*BY_FOUR, "--model", "logistic"), "cannot use censored times"),
        ({}, (*BY_FOUR, *OWN, "--horizon", 40), "beyond the follow-up of column 'years'"),
        ({}, (*BY_FOUR, *OWN, "--features", "age,years"), "includes the time"),
        ({}, (*BY_FOUR, *OWN, "--time", "fate"), "both name 'fate'"),
        ({}, (*BY_FOUR, *OWN, "--target", "age"), "whether the event happened"),
        ({}, (*BY_FOUR, *OWN, "--threshold", 10), "0.1 for 10%"),
        ({"fates": (1, 2)}, (*BY_FOUR, *OWN), "--event"),
        ({"CNSR": [0, 1] * 75}, (*BY_FOUR, *OWN, "--target", "CNSR"), "--event"),
        ({"fate": [0, 1, 2] * 50}, (*BY_FOUR, *OWN, "--censored", 0), "Name it with --event"),
        ({"fate": [1, 2, 3] * 50}, (*BY_FOUR, *OWN, "--event", 1), "--censored of its own"),
        ({}, (*BY_FOUR, *OWN, "--event", "yes", "--censored", "yes"), "both name 'yes'"),
        ({}, (*BY_FOUR, *OWN, "--censored", "no", "--censored", "yes"), "every value"),
        ({}, (*BY_FOUR, *OWN, "--censored", "lost"), "--censored must be one of"),
        ({}, (*OWN, "--censored", "no"), "needs --time"),
        ({"years": [5, -1] * 75}, (*BY_FOUR, *OWN), "negative in data row 2"),
        ({"years": [5, None] * 75}, (*BY_FOUR, *OWN), "first in data row 2"),
        ({"years": "2020-01-31"}, (*BY_FOUR, *OWN), "holds dates"),
        ({}, (*BY_FOUR, *OWN, "--by", "age"), "looks continuous"),
        ({}, (*BY_FOUR, *OWN, "--id", "smokes"), "--groups"),
        ({"site": ["a", None] * 75}, (*BY_FOUR, *OWN, "--strata", "site"), "75 missing"),
    ],
)
def test_what_is_unclear_stops_the_command_before_any_fit(run, changes, options, words):
    write_cohort(**changes)
    code, _, err = run(*CENSORED, *options, "--store", "s")
    assert code == 1 and words in err and "--drop years" not in err
    assert not Path("s").exists()


def test_several_censoring_values_are_named_in_the_output_and_the_report(run):
    died = cohort()[1]["died"]
    write_cohort(CNSR=np.where(died, 0, 1 + died.index % 2))
    named = "--target", "CNSR", "--drop", "fate", "--censored", 1, "--censored", 2
    code, _, err = run(*CENSORED, *BY_FOUR, *OWN, *named, "--store", "s")
    assert code == 0 and "Event: 0; 1 and 2 censored" in err
    stored = dst.open_predictions("s")
    assert_array_equal(stored["had_event"], died)
    facts = dict(data_section(stored, None).rows)
    assert facts["Event"] == "CNSR = 0" and "CNSR = 1 or 2" in facts["Counted as censored"]


def test_cox_says_what_to_install(run, monkeypatch):
    write_cohort()
    monkeypatch.setitem(sys.modules, "sksurv.linear_model", None)
    code, _, err = run(*CENSORED, *BY_FOUR, "--model", "cox")
    assert code == 1 and "pip install scikit-survival" in err


@pytest.mark.slow
def test_cox_survives_resamples_that_lack_a_category(run):
    linear_model = pytest.importorskip("sksurv.linear_model")
    site = ["Aa", None, *np.resize(["York", "York", "Ely"], 148)]
    X, y = write_cohort(site=site)
    assert run(*CENSORED, *BY_FOUR, "--model", "cox", "--n-bootstrap", 30, "--store", "s")[0] == 0
    found = dst.open_predictions("s")
    assert found.attrs["engine"] == "prepared+cox" and not found.attrs["warnings"]

    prepared = presets.audited_preset("cox", "censored", X.assign(site=site))[0]
    columns = prepared.fit_transform(X.assign(site=site))
    assert np.linalg.matrix_rank(columns - columns.mean(axis=0)) == columns.shape[1] == 5

    refit = next(at for at in range(30) if resample(at, 150).min() > 1)
    rows, design = resample(refit, 150), X.assign(ely=np.array(site) == "Ely").to_numpy(float)
    design = (design - design[rows].mean(axis=0)) / design[rows].std(axis=0)
    cox = linear_model.CoxPHSurvivalAnalysis(alpha=1.0, ties="efron")
    cox.fit(design[rows], y[["died", "years"]].to_records(index=False)[rows])
    expected = [1 - survival(4) for survival in cox.predict_survival_function(design)]
    assert_allclose(found["bootstrap"].sel(refit=refit, classes=1), expected, atol=1e-6)


def test_subgroups_stay_predictors_and_can_be_added_to_a_stored_run(run, table):
    table.assign(arm=np.resize([10, 2], 80)).to_csv("t.csv", index=False)
    whole = json.loads(run(*RIDGE, "--store", "s")[1])
    stored = contents("s")
    parts = json.loads(run(*RIDGE, "--store", "s", "--by", "arm", "--by", "site")[1])
    found = {part["group"]: part for part in parts.pop("subgroups")}
    assert parts == whole and contents("s") == stored
    assert next(iter(found)).startswith("arm=2,")
    assert found["arm=2, site=(missing)"]["n_points"] == 1
    rows = (table["site"] == "Köln").to_numpy() & (np.arange(80) % 2 == 0)
    expected = dst.summarize(dst.open_predictions("s").isel(point=rows))["mape"]
    assert found["arm=10, site=Köln"]["mape"] == pytest.approx(float(expected))


def test_strata_keep_their_sizes(run, table):
    table.assign(arm=np.arange(80) < 9).to_csv("t.csv", index=False)
    code, _, err = run(*RIDGE, "--strata", "arm", "--store", "s")
    assert code == 0 and "4 predictor(s)" in err and "Strata: arm (2 strata)" in err
    assert (dst.open_predictions("s")["counts"][:, :9].sum("point") == 9).all()


@pytest.mark.parametrize(
    "ids",
    [
        list(range(180, 100, -1)),
        [f"{i:03}" for i in range(80)],
        [str(10**20 + i) for i in range(80)],
    ],
)
def test_an_id_labels_the_rows_as_written_and_predicts_nothing(run, table, ids):
    table.assign(id=ids).to_csv("t.csv", index=False)
    out = run(*RIDGE, "--id", "id", "--store", "s")[1]
    assert out == run(*AUDIT, "clean.csv", "--model", "ridge")[1]
    assert dst.open_predictions("s")["point"].values.tolist() == ids


def test_no_suggestion_puts_ids_into_a_report(run, table):
    table.assign(pid=range(80), row=range(80)).to_csv("t.csv", index=False)
    assert run(*RIDGE)[2].rstrip().endswith("--drop pid --drop row")


def test_a_search_keeps_the_ids_too(run, table):
    table.assign(id=range(100, 180)).to_csv("t.csv", index=False)
    options = "--target", "größe", "--model", "ridge", "--n-estimators", 6, "--cv", 2
    assert run("tune", "t.csv", *options, "--id", "id", "--store", "s")[0] == 0
    assert dst.open_predictions("s").get_index("point").equals(pd.RangeIndex(100, 180))
