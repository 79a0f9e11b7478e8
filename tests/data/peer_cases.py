"""Audits that stable-cart also runs. To refresh its figures, with stable-cart 3.1.1 installed:

python tests/data/peer_cases.py
"""

import json
from functools import partial
from pathlib import Path

import numpy as np
from sklearn.linear_model import Ridge
from sklearn.naive_bayes import GaussianNB
from sklearn.neighbors import KNeighborsClassifier
from sklearn.tree import DecisionTreeRegressor

FIGURES = Path(__file__).with_name("stable_cart.json")
_random = np.random.RandomState(0)
X = _random.normal(size=(60, 3))
y = np.round(10 * (X[:, 0] + _random.normal(size=60)))
three = np.where(np.arange(60) < 2, "rare", np.where(y > 0, "high", "low"))
rare = np.arange(60) < 1
groups = np.array([f"site {i}" for i in _random.randint(12, size=60)])

#: The positional arguments of ``bootstrap_predictions``.
CASES = {
    "tree": (
        partial(DecisionTreeRegressor, max_depth=3, random_state=0),
        X,
        y,
        X[:15],
        "continuous",
        30,
        1,
    ),
    "clusters": (Ridge, X, y, X[:15], "continuous", 30, 2, "predict", groups),
    "labels": (KNeighborsClassifier, X, three, X[:15], "categorical", 30, 3),
    "probabilities": (GaussianNB, X, three, X[:15], "categorical", 30, 4, "predict_proba"),
    "redraws": (KNeighborsClassifier, X, rare, X[:15], "categorical", 30, 5, "predict_proba"),
    "cluster redraws": (
        KNeighborsClassifier,
        X,
        rare,
        X[:15],
        "categorical",
        30,
        6,
        "predict_proba",
        groups,
    ),
}
FRONTIER = (
    DecisionTreeRegressor,
    {"max_depth": [1, 3], "random_state": [0]},
    X,
    y,
    "continuous",
    20,
    0.3,
    7,
)

if __name__ == "__main__":
    import stable_cart

    figures = {}
    for name, case in CASES.items():
        full = stable_cart.bootstrap_predictions(*case)
        arrays = {key: full[key].tolist() for key in ("per_point", "pairwise", "mape_per_point")}
        figures[name] = {"summary": stable_cart.bootstrap_instability(*case), "arrays": arrays}
    figures["frontier"] = stable_cart.stability_frontier(*FRONTIER)["points"]
    FIGURES.write_text(json.dumps(figures) + "\n")
