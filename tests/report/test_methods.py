"""The methods paragraph makes just those claims that are true of its run."""

import re
import shutil

import numpy as np
import pytest
import sklearn
from sklearn.linear_model import Ridge
from sklearn.model_selection import GridSearchCV
from sklearn.naive_bayes import GaussianNB
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer
from sklearn.tree import DecisionTreeClassifier

import dask_stability as dst
from tests.audit.test_censored import by_smoking, cohort
from tests.data import released_calls
from tests.helpers import Probe, audit, patients, resample, risk_audit
from tests.report.pages import report

X, Y = patients(1, 120)
NUMBERS = X[:, 0] + np.random.default_rng(0).normal(size=120)
CLUSTERS, WEIGHTS = np.arange(120) // 3, 1 + Y
TUNED = GridSearchCV(Ridge(), {"alpha": [1, 9]}, cv=2)

#: Words that only some runs may say. Each case names all of those that are true of it.
CLAIMS = {
    "bootstrap": "bootstrap resamples, made",
    "given": "that the analyst supplied",
    "clusters": "whole clusters",
    "t": "a t quantile",
    "strata": "strata",
    "redrawn": "made again",
    "failed": "on which a fit failed",
    "tuned": "cross-validation inside",
    "weighted fits": "passed to every fit",
    "weighted scores": "weighted the comparisons",
    "out-of-bag figures": "k refits that left it out",
    "threshold": "Classification instability",
    "optimism": "corrected for optimism",
    "oob": "scoring each refit on the rows",
    "folds": "cross-validation of the whole procedure",
    "test": "with no correction",
    "sites": "internal-external",
    "calibration": "restricted cubic spline",
    "decision": "Vickers",
    "censoring": "inverse probability",
    "paired": "Differences ",
    "subgroups": "subgroup",
    "precision": "Resampling stopped",
    "kernel": "own implementation",
}
OF_NUMBERS = {"bootstrap", "scores", "calibration"}
OF_RISKS = OF_NUMBERS | {"threshold", "decision"}


def numbers(model=None, n=6, **options):
    return audit(model or Ridge(), X, NUMBERS, n, **{"engine": "sklearn"} | options)


def risks(model=None, n=6, **options):
    return risk_audit(model or GaussianNB(), X, Y, n, engine="sklearn", **options)


def with_a_failure():
    unlucky = Probe(action="raise", trigger=NUMBERS[resample(2, 120)].sum())
    with pytest.warns(dst.StabilityWarning):
        return numbers(unlucky, on_error="skip")


def case(make, claims, *phrases, is_slow=False):
    return pytest.param(make, claims, phrases, marks=[pytest.mark.slow] * is_slow)


CASES = {
    "regression": case(
        numbers,
        OF_NUMBERS,
        "The model, Ridge(), was fitted to 120 rows",
        "to 6 bootstrap resamples",
        "at the training rows",
        "R², the mean squared error and the calibration slope",
        f"dask-stability {dst.__version__} and scikit-learn {sklearn.__version__}",
    ),
    "labels": case(
        lambda: audit(GaussianNB(), X, Y, 6),
        {"bootstrap", "scores"},
        "predicted class differed",
        "measured by accuracy.",
    ),
    "risks": case(risks, OF_RISKS, f"above {Y.mean():.2g} (the observed prevalence", "(O/E)"),
    "censored": case(
        lambda: audit(by_smoking(4), *cohort(), 6, horizon=4),
        OF_RISKS | {"censoring"},
        "risk by time 4",
        "Harrell's C",
        "no competing risks",
    ),
    "censored, with no outcomes at the points": case(
        lambda: audit(by_smoking(4), *cohort(), 3, horizon=4, X_eval=cohort(30, 1)[0]),
        {"bootstrap", "threshold"},
        "at 30 evaluation points",
    ),
    "clusters": case(
        lambda: numbers(TUNED, 3, groups=CLUSTERS),
        OF_NUMBERS | {"clusters", "t", "tuned"},
        "whole clusters (40 in all)",
        "all copies of a cluster kept in one fold",
    ),
    "strata": case(
        lambda: risks(strata=Y, sample_weight=WEIGHTS),
        OF_RISKS | {"strata", "weighted fits", "weighted scores"},
        "within 2 strata",
        f"above {np.average(Y, weights=WEIGHTS):.2g} (the weighted prevalence",
    ),
    "given": case(
        lambda: numbers(resamples=np.random.default_rng(0).integers(120, size=(5, 60))),
        {"given", "scores", "calibration"},
        "5 resamples",
        "rescaled",
    ),
    "elsewhere": case(
        lambda: numbers(X_eval=X[:9], y_eval=NUMBERS[:9], sample_weight=WEIGHTS),
        {"bootstrap", "weighted fits"},
        "at 9 evaluation points",
    ),
    "named": case(
        lambda: risks({"Bayes": GaussianNB(), "tree": DecisionTreeClassifier()}, 12),
        OF_RISKS | {"paired", "out-of-bag figures"},
        "Each of the 2 models (Bayes and tree)",
        "the same 12 bootstrap",
        "(10 folds, repeated 3 times)",
        "paired by resample",
    ),
    "named, with no folds": case(
        lambda: risks({"Bayes": GaussianNB(), "tree": DecisionTreeClassifier()}, 12, cv=None),
        OF_RISKS | {"paired", "out-of-bag figures"},
        "Differences from Bayes",
        is_slow=True,
    ),
    "new points": case(
        lambda: numbers(X_eval=X + 1, y_eval=NUMBERS),
        OF_NUMBERS,
        "At the evaluation points, the original model was scored",
        is_slow=True,
    ),
    "a test set and sites": case(
        lambda: (
            dst.audit(
                Ridge(),
                X,
                NUMBERS,
                test={"later": (X + 1, NUMBERS)},
                sites=CLUSTERS % 3,
                n_refits=6,
            ).dataset
        ),
        OF_NUMBERS | {"test", "sites", "strata", "t", "kernel"},
        "the test set later (120 rows)",
        "each of 3 sites",
    ),
    "failure": case(
        with_a_failure, OF_NUMBERS | {"failed"}, "to 5 bootstrap", "A further 1 resample on"
    ),
    "naive tuning": case(
        lambda: numbers(TUNED, 3, inner_cv="naive"),
        OF_NUMBERS | {"tuned"},
        "could fall in different folds",
        is_slow=True,
    ),
    "kernel": case(lambda: numbers(engine="auto"), OF_NUMBERS | {"kernel"}, is_slow=True),
    "precision": case(
        lambda: numbers(n=60, precision=0.5),
        OF_NUMBERS | {"precision"},
        "to 50 bootstrap",
        is_slow=True,
    ),
    "selection": case(
        lambda: numbers({"a": Ridge(), "b": Ridge(9)}).sel(candidate="b", point=slice(59)),
        OF_NUMBERS,
        "The model (b) was fitted to 120 rows",
        "at 60 of the training rows",
        is_slow=True,
    ),
    "weights assigned afterwards": case(
        lambda: numbers().assign_coords(sample_weight=("point", WEIGHTS)),
        OF_NUMBERS | {"weighted scores"},
        is_slow=True,
    ),
    "three classes": case(
        lambda: risk_audit(GaussianNB(), X, np.arange(120) % 3, 6),
        {"bootstrap", "scores", "threshold"},
        "averaged over classes",
        "the Brier score, summed over classes",
        is_slow=True,
    ),
}


def check(result, text, claims):
    """``"scores"`` stands for whichever correction `corrected_performance` chooses."""
    if "scores" in claims:
        claims = claims - {"scores"} | {dst.corrected_performance(result)["method"].values.item()}
    assert {name for name, words in CLAIMS.items() if words in text} == claims
    assert ("half the optimism" in text) == ("optimism" in claims)
    assert ("standard deviation over refits" in text) == ("oob" in claims)
    cited = set(re.findall(r"(\w+) (?:and \w+|et al\.), (\d{4})\)", text))
    assert cited == set(re.findall(r"\. (\w+) [A-Z]+, [\w ,.'&#;]+? \((\d{4})\)\.", text)) != set()


@pytest.mark.parametrize(("make", "claims", "phrases"), CASES.values(), ids=CASES)
def test_the_paragraph_is_true_to_the_run(make, claims, phrases, tmp_path):
    result = make()
    text = report(result, tmp_path)["Methods"].text
    check(result, text, claims)
    assert [phrase for phrase in phrases if phrase not in text] == []


def test_redraws_are_counted(tmp_path):
    rare = np.arange(120) == 0
    result = audit(DecisionTreeClassifier(), X, rare, 9, engine="sklearn")
    draws = (resample(attempt, 120) for attempt in range(99))
    n_redrawn = np.flatnonzero([0 in rows for rows in draws])[8] + 1 - 9
    assert f" {n_redrawn} draws with only one class" in report(result, tmp_path)["Methods"].text


@pytest.mark.slow
def test_subgroups_of_a_censored_outcome_have_their_own_censoring(tmp_path):
    X, y = cohort()
    result = audit(by_smoking(4), X, y, 6, horizon=4)
    text = report(result, tmp_path, by=X["age"] > 0)["Methods"].text
    check(result, text, OF_RISKS | {"censoring", "subgroups"})
    assert "2 subgroups by age" in text and "once for each subgroup" in text


@pytest.mark.slow
def test_copies_that_cannot_be_traced_are_not_said_to_stay_together(tmp_path):
    by_position = FunctionTransformer(lambda X: X + np.arange(len(X))[:, None] / 1000)
    with pytest.warns(dst.StabilityWarning, match="cannot be traced"):
        result = numbers(make_pipeline(by_position, TUNED), 3)
    text = report(result, tmp_path)["Methods"].text
    assert "identical rows kept" in text and "all copies" not in text


@pytest.mark.parametrize(
    ("name", "claims"),
    [
        ("tuned on clusters", OF_NUMBERS | {"clusters", "t"}),
        ("weighted", {"bootstrap", "threshold", "weighted fits"}),
    ],
)
def test_a_store_of_format_1_claims_only_what_it_holds(name, claims, tmp_path):
    shutil.unpack_archive(released_calls.ARCHIVE, tmp_path)
    result = dst.open_predictions(tmp_path / name)
    page = report(result, tmp_path)
    check(result, page["Methods"].text, claims | ({"kernel"} if name == "weighted" else set()))
    assert page["Data"].facts["Rows"] == "40"
    assert not {"Predictors", "Missing values", "Clusters"} & set(page["Data"].facts)
