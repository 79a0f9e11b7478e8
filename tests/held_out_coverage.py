"""The bias and coverage of scores by folds, at a test set and pooled over sites.

``python -m tests.held_out_coverage [data sets] [design ...]`` prints the manual's figures. The
truth is the score of the model fitted to all rows, on large fresh samples.
"""

import sys

import dask
import numpy as np
import pandas as pd
from scipy.optimize import brentq
from scipy.special import expit, logit
from sklearn.base import clone
from sklearn.ensemble import HistGradientBoostingClassifier, RandomForestClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score

import dask_stability as dst

N_FRESH, N_TEST, N_SITES, N_FRESH_SITES = 20_000, 500, 6, 30
N_REFITS = 12  # no held-out score depends on them, and so many show that a model memorises
FIRST_SEED = 1000  # the rules were chosen on data sets with lower seeds
MODELS = {
    "forest": RandomForestClassifier(),
    "boosting": HistGradientBoostingClassifier(),
    "logistic": LogisticRegression(),
}
#: The model, the training rows, and whether the predictors say anything.
DESIGNS = {f"{m}-{n}": (m, n, True) for m in ("forest", "boosting") for n in (400, 2000)}
DESIGNS |= {"noise": ("forest", 400, False)}
SITE_DESIGNS = {f"sites-{m}": (m, 1800, True) for m in MODELS}
SCORES = ["auc", "brier", "calibration_slope", "calibration_in_the_large", "observed_expected"]


def draw(random, n, *, has_signal=True, shift=0.0, strength=1.0):
    """Ten predictors, of which five matter, two of them together."""
    X = random.normal(size=(n, 10))
    signal = X[:, :4] @ [0.9, 0.7, 0.5, 0.3] + 0.6 * X[:, 0] * X[:, 4]
    return X, (random.random(n) < expit(signal * strength * has_signal - 0.8 + shift)) * 1


def draw_site(random, n):
    return draw(random, n, shift=random.normal(0, 0.3), strength=random.normal(1, 0.15))


def true_scores(fitted, X, y, n_training_rows):
    risk, least = fitted.predict_proba(X)[:, 1], 1 / (2 * n_training_rows)
    # Only a risk of exactly 0 or 1 is moved, to half a case among the training rows.
    odds = logit(np.where(risk == 0, least, np.where(risk == 1, 1 - least, risk)))
    line = LogisticRegression(C=np.inf, tol=1e-8).fit(odds[:, None], y)
    return {
        "auc": roc_auc_score(y, risk),
        "brier": np.mean((y - risk) ** 2),
        "calibration_slope": line.coef_.item(),
        "calibration_in_the_large": brentq(lambda by: np.mean(expit(odds + by) - y), -5, 5),
        "observed_expected": y.mean() / risk.mean(),
    }


def folds_and_test(design, seed):
    name, n_rows, has_signal = DESIGNS[design]
    random, model = np.random.default_rng(seed), clone(MODELS[name]).set_params(random_state=seed)
    (X, y), test, fresh = (
        draw(random, n, has_signal=has_signal) for n in (n_rows, N_TEST, N_FRESH)
    )
    audit = dst.audit(model, X, y, test=test, n_refits=N_REFITS, random_state=seed)
    truth = pd.Series(true_scores(model.fit(X, y), *fresh, n_rows))
    for on in "internal", "test":
        found = audit.scores(SCORES, on=on)
        yield found.assign(truth=truth, method=found.attrs["method"])


def sites(design, seed):
    """The pooled truth is the mean over fresh sites, on the scale of the pooling."""
    name, n_rows, _ = SITE_DESIGNS[design]
    random, model = np.random.default_rng(seed), clone(MODELS[name]).set_params(random_state=seed)
    each = [draw_site(random, n_rows // N_SITES) for _ in range(N_SITES)]
    X, y = map(np.concatenate, zip(*each, strict=True))
    site = np.repeat(np.arange(N_SITES), n_rows // N_SITES)
    audit = dst.audit(model, X, y, sites=site, cv=None, n_refits=2, random_state=seed)
    found, fitted = audit.scores(SCORES, on="sites"), model.fit(X, y)
    fresh = (draw_site(random, N_FRESH // 5) for _ in range(N_FRESH_SITES))
    truths = pd.DataFrame([true_scores(fitted, *rows, n_rows) for rows in fresh])
    mean = truths.mean()
    mean[["auc", "brier"]] = expit(logit(truths[["auc", "brier"]]).mean())
    mean["observed_expected"] = np.exp(np.log(truths["observed_expected"]).mean())
    yield found.loc["pooled"].assign(truth=mean, method="pooled")
    for _, truth in truths.iterrows():
        yield found.loc["new site"].assign(truth=truth, method="new site")


def coverage(design, n_data_sets, first_seed=FIRST_SEED):
    """By method and score: the mean error, and the intervals' coverage and width."""
    trials = folds_and_test if design in DESIGNS else sites
    with dask.config.set({"scheduler": "synchronous", "stability.progress": False}):
        seeds = range(first_seed, first_seed + n_data_sets)
        table = pd.concat(found for seed in seeds for found in trials(design, seed))
    table = table.reset_index().eval(
        """bias = estimate - truth
        covers = lower <= truth <= upper
        width = upper - lower"""
    )
    by_score = table.groupby(["method", "score"], sort=False)
    found = by_score[["truth", "bias", "covers", "width"]].mean()
    return found.assign(error=by_score["bias"].std())


if __name__ == "__main__":
    for design in sys.argv[2:] or [*DESIGNS, *SITE_DESIGNS]:
        table = coverage(design, int(sys.argv[1]) if sys.argv[1:] else 100)
        print(design, table.round(3).to_string(), sep="\n", flush=True)
