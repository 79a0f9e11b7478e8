"""Every scikit-learn estimator and transformer, through a seeded audit."""

import inspect
import warnings

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone, is_classifier, is_regressor
from sklearn.experimental import enable_halving_search_cv, enable_iterative_imputer  # noqa: F401
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils import all_estimators

from dask_stability.study.parts import assign, seeds
from tests.helpers import audit

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("serial")]
random = np.random.default_rng(0)
X = random.integers(1, 9, size=(90, 4)).astype(float)
Y = X[:, 0] + X[:, 1] * random.random(90) * 2
CLASSES = (np.median(Y) < Y).astype(int)
ESTIMATORS = dict(all_estimators())
#: These take text, dicts, labels or a dictionary of atoms, or neither predict nor transform.
NOT_FOR_A_TABLE = {
    *("CountVectorizer", "DictVectorizer", "FeatureHasher", "HashingVectorizer", "TfidfVectorizer"),
    *("LabelBinarizer", "LabelEncoder", "MultiLabelBinarizer", "PatchExtractor", "SparseCoder"),
    *("FrozenEstimator", "KernelCenterer", "IsotonicRegression"),
}


def build(name):
    """The estimator with the arguments that it needs, in a model that predicts; and its y."""
    kind = ESTIMATORS[name]
    has_classes = "Classifier" in name
    inner = LogisticRegression() if has_classes else Ridge()
    needed = {
        "estimator": inner,
        "estimators": [("only", inner)],
        "steps": [("only", inner)],
        "param_grid": {"alpha": [1, 300]},
        "param_distributions": {"alpha": [1, 30, 300]},
        "transformers": [("only", StandardScaler(), [0, 1])],
        "transformer_list": [("only", StandardScaler())],
    }
    parameters = inspect.signature(kind).parameters
    given = {
        key: value
        for key, value in needed.items()
        if key in parameters
        and (parameters[key].default is not None or "Chain" in name or "Self" in name)
    }
    given |= {"n_components": 2} if "RandomProjection" in name else {}
    given |= {"handle_unknown": "ignore"} if name == "OneHotEncoder" else {}
    given |= {"radius": 99} if name.startswith("RadiusNeighbors") else {}
    given |= {"features": "all"} if name == "MissingIndicator" else {}
    model = kind(**given)
    if not (is_classifier(model) or is_regressor(model)):
        if not hasattr(model, "transform"):
            return model, None
        if name not in ("CCA", "PLSCanonical", "PLSSVD"):
            return make_pipeline(model, Ridge()), CLASSES * 1.0
    y = CLASSES if is_classifier(model) else Y
    is_multi = name.startswith(("Multi", "CCA", "PLS")) or "Chain" in name
    return model, np.c_[y, y[::-1]] if is_multi and name != "MultinomialNB" else y


@pytest.fixture(autouse=True)
def quiet():
    with warnings.catch_warnings(action="ignore"):
        yield


@pytest.mark.parametrize("name", sorted(set(ESTIMATORS) - NOT_FOR_A_TABLE))
def test_a_seeded_audit_gives_the_same_twice(name):
    model, y = build(name)
    method = next((m for m in ("predict", "transform", "score_samples") if hasattr(model, m)), None)
    if method is None:
        pytest.skip("It says nothing about new rows.")
    if y is None or method != "predict":
        y, method = Y if y is None else y, lambda fitted, X, name=method: getattr(fitted, name)(X)
    elif is_classifier(model) and y.ndim == 1 and hasattr(model, "predict_proba"):
        method = "predict_proba"
    first, second = (audit(model, X, y, 2, prediction_method=method) for _ in range(2))
    for variable in "bootstrap", "original":
        assert_array_equal(first[variable], second[variable])


HAVE_CV = [name for name, kind in ESTIMATORS.items() if "cv" in inspect.signature(kind).parameters]


@pytest.mark.parametrize("cv", ["its default", 3])
@pytest.mark.parametrize("name", sorted(set(HAVE_CV) - {"TargetEncoder"}))
def test_with_no_copies_every_cv_means_what_it_does_to_scikit_learn(name, cv):
    model, y = build(name)
    step = model[0] if hasattr(model, "steps") else model
    step.set_params(**({} if cv == "its default" else {"cv": cv}))
    for path, seed in seeds(model).items():
        assign(model, path, 0 if seed is None else seed)

    def predict(fitted, X):
        names = "predict_proba", "predict", "mahalanobis"
        return next(getattr(fitted, name) for name in names if hasattr(fitted, name))(X)

    y = Y if y is None else y
    features = X + np.random.default_rng(1).random(X.shape)
    result = audit(model, features, y, resamples=[np.arange(90)] * 2, prediction_method=predict)
    assert_allclose(result["bootstrap"][0], predict(clone(model).fit(features, y), features), 1e-6)
