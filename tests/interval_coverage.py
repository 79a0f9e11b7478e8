"""How often the 95% intervals hold the fitted model's score on a large fresh sample.

``python -m tests.interval_coverage [data sets] [design ...]`` prints the manual's figures.
"""

import sys
from functools import partial

import dask
import numpy as np
import pandas as pd
from scipy.optimize import brentq
from scipy.special import expit
from sklearn import metrics
from sklearn.base import clone
from sklearn.compose import make_column_transformer
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline

import dask_stability as dst
from dask_stability.inputs.follow_up import FollowUp
from dask_stability.reducers.concordance import harrells_concordance
from dask_stability.reducers.curves import log_odds, logistic_line, smooth_curve
from dask_stability.reducers.scored import exit_order

N_ROWS, N_FRESH, N_REFITS = 300, 20_000, 60
HORIZON, THRESHOLD, LEAST_RISK = 1.0, 0.3, 1 / (2 * N_ROWS)
DESIGNS = "logistic", "forest", "cox", "clusters", "strata", "noise"
MAIN_SCORES = ["auc", "brier", "calibration_slope"]
MORE_SCORES = ["calibration_in_the_large", "observed_expected", "ici", "log_loss"]


def draw(design, random, n):
    """Predictors, what the model is given, whether the event came, and the audit's options."""
    X, shared, options = random.normal(size=(n * (4 if design == "strata" else 1), 8)), 0, {}
    if design == "clusters":  # of 15 rows, which share two predictors and a risk
        options["groups"] = groups = np.arange(n) // 15
        X[:, 1:3], shared = X[groups, 1:3], 0.7 * random.normal(size=n)[groups]
    signal = (X[:, :4] @ [0.9, 0.6, 0.4, 0.3] + shared) * (design != "noise")
    if design == "cox":
        event_at = random.exponential(2.5 * np.exp(-0.7 * signal))
        censored_at = random.uniform(0, 3, n)
        y = FollowUp(np.minimum(event_at, censored_at), event_at <= censored_at).as_records()
        return X, y, (event_at <= HORIZON) * 1, {"horizon": HORIZON}
    y = (random.random(len(X)) < expit(signal - 0.9)) * 1
    if design == "strata":  # two controls for each case
        kept = np.r_[np.flatnonzero(y)[: n // 3], np.flatnonzero(1 - y)[: 2 * n // 3]]
        X, y, options["strata"] = X[kept], y[kept], y[kept]
    return X, y, y, options | {"prediction_method": "predict_proba"}


def models_of(design, seed):
    """The model, and any that it is compared with."""
    if design == "cox":
        from sksurv.linear_model import CoxPHSurvivalAnalysis

        return {"model": CoxPHSurvivalAnalysis()}
    if design == "forest":
        forest = RandomForestClassifier(30, min_samples_leaf=3, random_state=seed)
        return {"model": forest, "other": LogisticRegression()}
    two_columns = make_column_transformer(("passthrough", [0, 1]))
    other = {"other": make_pipeline(two_columns, LogisticRegression())}
    return {"model": LogisticRegression()} | (other if design == "logistic" else {})


def risks_of(fitted, X):
    if hasattr(fitted, "predict_proba"):
        return fitted.predict_proba(X)[:, 1]
    return 1 - fitted.baseline_survival_(HORIZON) ** np.exp(fitted.predict(X))


def true_score(name, risk, y, happened):
    """No fresh outcome at the horizon is censored. Concordance is, by its definition."""
    odds, ones = log_odds(risk, LEAST_RISK), np.ones(len(risk))

    def concordance():
        order = np.argsort(risk)
        return harrells_concordance(risk[order], exit_order(y["time"], y["event"])[order], ones)

    curve = partial(smooth_curve, risk, happened, ones, least_risk=LEAST_RISK)
    return {
        "concordance": concordance,
        "auc": lambda: metrics.roc_auc_score(happened, risk),
        "brier": lambda: np.mean((happened - risk) ** 2),
        "calibration_slope": lambda: logistic_line(np.array([ones, odds]), happened, ones)[1],
        "calibration_in_the_large": lambda: brentq(
            lambda offset: np.mean(expit(odds + offset) - happened), -5, 5
        ),
        "observed_expected": lambda: happened.mean() / risk.mean(),
        "ici": lambda: np.abs(curve(risk) - risk).mean(),
        "log_loss": lambda: np.logaddexp(0, (1 - 2 * happened) * odds).mean(),
    }[name]()


def trials(design, seed, fresh, is_thorough):
    """Yield each interval of one data set: its name, method, truth, lower end and upper end."""
    X, y, _, options = draw(design, np.random.default_rng(seed), N_ROWS)
    models = models_of(design, seed)
    audit = dst.bootstrap_predictions(
        models, X, y, n_bootstrap=N_REFITS, random_state=seed, **options
    )
    names = ["concordance"] * (design == "cox") + MAIN_SCORES + MORE_SCORES * is_thorough
    found = dst.corrected_performance(audit, scores=names).compute()
    risks = [risks_of(clone(model).fit(X, y), fresh[0]) for model in models.values()]
    method = found["method"].item()
    for at, name in enumerate(names):
        truths = [true_score(name, risk, *fresh[1:3]) for risk in risks]
        yield name, method, truths[0], *(found[end].values[0, at] for end in ("lower", "upper"))
        if len(models) > 1:
            ends = (found[f"difference_{end}"].values[1, at] for end in ("lower", "upper"))
            yield f"difference in {name}", method, truths[1] - truths[0], *ends
    if is_thorough:
        yield from trials_of_curves(audit.isel(candidate=0), method, risks[0], fresh[2])


def trials_of_curves(audit, method, risk, happened):
    found = dst.corrected_decision_curve(audit, THRESHOLD, method).compute()
    truth = np.mean((risk > THRESHOLD) * (happened - THRESHOLD) / (1 - THRESHOLD))
    yield "net benefit", method, truth, found["lower"].item(), found["upper"].item()
    found = dst.corrected_calibration(audit, method, n_steps=5).compute()
    steps = found["predicted"].values
    truths = smooth_curve(risk, happened, np.ones(len(risk)), steps, least_risk=LEAST_RISK)
    for step, truth in enumerate(truths):
        ends = found["lower"].values[step], found["upper"].values[step]
        yield "calibration curve, " + ("ends" if step in (0, 4) else "inside"), method, truth, *ends


def coverage(design, n_data_sets, *, is_thorough=False):
    """By score: the share of intervals that hold the truth, and their median width."""
    fresh = draw(design, np.random.default_rng(10**6), N_FRESH)
    with dask.config.set({"scheduler": "synchronous", "stability.progress": False}):
        rows = [row for i in range(n_data_sets) for row in trials(design, i, fresh, is_thorough)]
    table = pd.DataFrame(rows, columns=["score", "method", "truth", "lower", "upper"]).eval(
        """covers = lower <= truth <= upper
        too_high = lower > truth
        missing = lower != lower
        width = upper - lower
        by_optimism = method == 'optimism'"""
    )
    summaries = dict.fromkeys(["covers", "too_high", "missing", "by_optimism", "truth"], "mean")
    return table.groupby("score", sort=False).agg(summaries | {"width": "median"})


if __name__ == "__main__":
    for design in sys.argv[2:] or DESIGNS:
        table = coverage(design, int(sys.argv[1]) if sys.argv[1:] else 100, is_thorough=True)
        print(design, table.round(3).to_string(), sep="\n", flush=True)
