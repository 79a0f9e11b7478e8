"""How often the 95% intervals hold the fitted model's score on a large fresh sample.

``python -m tests.interval_coverage [data sets] [design ...]`` prints the manual's figures.
"""

import sys

import dask
import numpy as np
import pandas as pd
from scipy.optimize import brentq
from scipy.special import expit
from sklearn import metrics
from sklearn.base import clone
from sklearn.compose import make_column_transformer
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.pipeline import make_pipeline

import dask_stability as dst
from dask_stability.metrics.calibration import log_odds, logistic_line, smooth_curve
from dask_stability.metrics.compiled import concordant_pairs
from dask_stability.metrics.rows import exit_order
from dask_stability.study.follow_up import FollowUp

N_ROWS, N_FRESH, N_REFITS = 300, 20_000, 60
HORIZON, THRESHOLD, LEAST_RISK = 1.0, 0.3, 1 / (2 * N_ROWS)
FIRST_SEED = 1000  # the rules were chosen on data sets with lower seeds
DESIGNS = "logistic", "cox", "clusters", "strata", "weights", "rare", "numbers", "labels"
DESIGNS += "noise", "forest", "halves"
OF_RISKS = ["auc", "brier", "log_loss", "accuracy", "calibration_slope", "calibration_intercept"]
OF_RISKS += ["calibration_in_the_large", "observed_expected", "ici"]
SCORES = {
    "cox": ["concordance", *(name for name in OF_RISKS if name != "accuracy")],
    "numbers": ["mse", "r2", "calibration_slope"],
    "labels": ["accuracy"],
}
INTERVAL = "corrected", "lower", "upper"
INTERVAL_OF_DIFFERENCE = "difference", "difference_lower", "difference_upper"


def draw(design, random, n):
    """Predictors, what the model is given, what is predicted, and the audit's options."""
    is_sampled = design in ("strata", "weights")
    X, shared, options = random.normal(size=(n * (4 if is_sampled else 1), 8)), 0, {}
    if design == "clusters":  # of 15 rows, which share two predictors and a risk
        options["groups"] = groups = np.arange(n) // 15
        X[:, 1:3], shared = X[groups, 1:3], 0.7 * random.normal(size=n)[groups]
    signal = (X[:, :4] @ [0.9, 0.6, 0.4, 0.3] + shared) * (design != "noise")
    if design == "numbers":
        y = signal + 1.5 * random.normal(size=n)
        return X, y, y, {}
    if design == "cox":
        event_at = random.exponential(2.5 * np.exp(-0.7 * signal))
        censored_at = random.uniform(0, 3, n)
        y = FollowUp(np.minimum(event_at, censored_at), event_at <= censored_at).as_records()
        return X, y, (event_at <= HORIZON) * 1, {"horizon": HORIZON}
    y = (random.random(len(X)) < expit(signal - (2.7 if design == "rare" else 0.9))) * 1
    if design == "strata":  # two controls for each case
        kept = np.r_[np.flatnonzero(y)[: n // 3], np.flatnonzero(1 - y)[: 2 * n // 3]]
        X, y, options["strata"] = X[kept], y[kept], y[kept]
    if design == "weights":  # every case, and one control in three
        kept = np.flatnonzero(y | (random.random(len(y)) < 1 / 3))[:n]
        X, y, options["sample_weight"] = X[kept], y[kept], np.where(y[kept], 1.0, 3.0)
    if design == "halves":
        options["resamples"] = [random.permutation(n)[: n // 2] for _ in range(N_REFITS)]
    method = "predict" if design == "labels" else "predict_proba"
    return X, y, y, options | {"prediction_method": method}


def models_of(design, seed):
    """The model, and any that it is compared with."""
    if design == "cox":
        from sksurv.linear_model import CoxPHSurvivalAnalysis

        return {"model": CoxPHSurvivalAnalysis()}
    if design in ("forest", "halves"):
        forest = RandomForestClassifier(30, min_samples_leaf=3, random_state=seed)
        return {"model": forest, "other": LogisticRegression()}
    model = LinearRegression() if design == "numbers" else LogisticRegression()
    two_columns = make_column_transformer(("passthrough", [0, 1]))
    other = {"other": make_pipeline(two_columns, model)}
    return {"model": model} | (other if design in ("logistic", "numbers") else {})


def audit_and_fresh_predictions(design, seed, fresh_X):
    X, y, _, options = draw(design, np.random.default_rng(seed), N_ROWS)
    models = models_of(design, seed)
    n_refits = {} if "resamples" in options else {"n_bootstrap": N_REFITS}
    options |= {"cv": None, "random_state": seed}  # folds have tests/held_out_coverage.py
    audit = dst.bootstrap_predictions(models, X, y, **n_refits, **options)
    weights = {name: options[name] for name in options.keys() & {"sample_weight"}}
    fits = (clone(model).fit(X, y, **weights) for model in models.values())
    return audit.compute(), [predictions_of(design, fitted, fresh_X) for fitted in fits]


def predictions_of(design, fitted, X):
    if design == "cox":
        return 1 - fitted.baseline_survival_(HORIZON) ** np.exp(fitted.predict(X))
    return fitted.predict(X) if design in ("numbers", "labels") else fitted.predict_proba(X)[:, 1]


def true_scores(design, predicted, y, seen):
    """No fresh outcome at the horizon is censored. Concordance is, by its definition."""
    if design == "labels":
        return {"accuracy": np.mean(predicted == seen)}
    squared_error = np.mean((seen - predicted) ** 2)
    if design == "numbers":
        r2, slope = 1 - squared_error / seen.var(), np.polyfit(predicted, seen, 1)[0]
        return {"mse": squared_error, "r2": r2, "calibration_slope": slope}
    odds, ones = log_odds(predicted, LEAST_RISK), np.ones(len(seen))
    intercept, slope = logistic_line(np.array([ones, odds]), seen, ones)
    curve = smooth_curve(predicted, seen, ones, predicted, least_risk=LEAST_RISK)
    truths = {
        "auc": metrics.roc_auc_score(seen, predicted),
        "brier": squared_error,
        "log_loss": np.logaddexp(0, (1 - 2 * seen) * odds).mean(),
        "accuracy": np.mean((predicted > 0.5) == seen),
        "calibration_slope": slope,
        "calibration_intercept": intercept,
        "calibration_in_the_large": brentq(lambda by: np.mean(expit(odds + by) - seen), -5, 5),
        "observed_expected": seen.mean() / predicted.mean(),
        "ici": np.abs(curve - predicted).mean(),
    }
    if design == "cox":
        order = np.argsort(predicted)
        exits = exit_order(y["time"], y["event"])[order]
        is_case = (y["event"] & (y["time"] <= HORIZON))[order] * ones
        truths["concordance"] = np.divide(*concordant_pairs(predicted[order], exits, is_case, ones))
    return truths


def trials(design, seed, fresh, has_curves):
    """Yield each interval of one data set: its name, method, truth, centre and two ends."""
    audit, predictions = audit_and_fresh_predictions(design, seed, fresh[0])
    names = SCORES.get(design, OF_RISKS)
    found = dst.corrected_performance(audit, scores=names).compute()
    truths = [true_scores(design, predicted, *fresh[1:3]) for predicted in predictions]
    method = found["method"].item()
    for at, name in enumerate(names):
        yield name, method, truths[0][name], *(found[part].values[0, at] for part in INTERVAL)
        if len(truths) > 1:
            figures = (found[part].values[1, at] for part in INTERVAL_OF_DIFFERENCE)
            yield f"difference in {name}", method, truths[1][name] - truths[0][name], *figures
    if has_curves and design not in ("numbers", "labels"):
        yield from trials_of_curves(audit.isel(candidate=0), method, predictions[0], fresh[2])


def trials_of_curves(audit, method, risk, happened):
    found = dst.corrected_decision_curve(audit, THRESHOLD, method).compute()
    truth = np.mean((risk > THRESHOLD) * (happened - THRESHOLD) / (1 - THRESHOLD))
    yield "net benefit", method, truth, *(found[part].item() for part in INTERVAL)
    found = dst.corrected_calibration(audit, method, n_steps=5).compute()
    steps = found["predicted"].values
    truths = smooth_curve(risk, happened, np.ones(len(risk)), steps, least_risk=LEAST_RISK)
    for step, where in (0, "low end"), (2, "middle"), (4, "high end"):
        figures = (found[part].values[step] for part in INTERVAL)
        yield f"calibration curve, {where}", method, truths[step], *figures


def fresh_sample(design):
    """Weights stand for the population before its controls were sampled."""
    population = "logistic" if design in ("weights", "halves") else design
    return draw(population, np.random.default_rng(10**6), N_FRESH)


def coverage(design, n_data_sets, *, has_curves=False):
    """By score: the share of intervals that hold the truth, and their median width.

    ``over_needed`` divides that width by 3.92 standard deviations of the corrected score's error.
    """
    fresh = fresh_sample(design)
    with dask.config.set({"scheduler": "synchronous", "stability.progress": False}):
        seeds = range(FIRST_SEED, FIRST_SEED + n_data_sets)
        rows = [row for seed in seeds for row in trials(design, seed, fresh, has_curves)]
    table = pd.DataFrame(rows, columns=["score", "method", "truth", *INTERVAL]).eval(
        """covers = lower <= truth <= upper
        too_high = lower > truth
        width = upper - lower
        bias = corrected - truth
        by_optimism = method == 'optimism'"""
    )
    by_score = table.dropna().groupby("score", sort=False)
    found = by_score[["covers", "too_high", "by_optimism", "truth", "bias"]].mean()
    width, needed = by_score["width"].median(), 2 * 1.96 * by_score["bias"].std()
    return found.assign(n_given=by_score.size(), width=width, over_needed=width / needed)


if __name__ == "__main__":
    for design in sys.argv[2:] or DESIGNS:
        table = coverage(design, int(sys.argv[1]) if sys.argv[1:] else 100, has_curves=True)
        print(design, table.round(3).to_string(), sep="\n", flush=True)
