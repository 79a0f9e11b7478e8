"""An option that takes one of a few words refuses anything else with the library's own error."""

import inspect
from functools import partial

import numpy as np
import pandas as pd
import pytest
from sklearn.ensemble import BaggingRegressor
from sklearn.linear_model import LogisticRegression, Ridge

import dask_stability as dst
from tests.helpers import patients, risk_audit

X, Y = patients(0, 60)
BAGGING = BaggingRegressor(Ridge(), 3, random_state=0)
ODD = [np.array(["auto", "raise"]), pd.Series([True, False]), ["auto"], {"auto": 1}, object()]
#: Besides these, a word is whatever has one as its default.
UNSET_WORDS = "task", "type", "scoring", "recorded"


def test_outcomes_in_the_place_of_task_are_sent_to_y_eval():
    for y_test in (Y, pd.Series(Y), Y.tolist(), pd.DataFrame({"died": Y})):
        with pytest.raises(dst.InputError, match="y_eval="):
            dst.bootstrap_predictions(LogisticRegression(), X, Y, X, y_test)


def search(**options):
    return dst.EnsembleSearchCV(BAGGING, **options).fit(X, Y)


@pytest.mark.slow
def test_no_odd_object_gets_as_far_as_numpy_or_pandas(tmp_path):
    risks = risk_audit(LogisticRegression(), X, Y, 4, record="coefficients", store=tmp_path)
    members = dst.ensemble_predictions(BAGGING, X, Y, X_test=X, y_test=Y)
    frontier = dst.stability_frontier(Ridge(), None, X, Y, n_bootstrap=3)
    calls = [
        partial(dst.bootstrap_predictions, Ridge(), X, Y),
        partial(dst.stability_curve, Ridge(), X, Y),
        partial(dst.stability_frontier, Ridge(), None, X, Y),
        partial(dst.rebuild_refit, LogisticRegression(), X, Y, risks),
        partial(dst.ensemble_predictions, BAGGING, X, Y),
        partial(dst.open_predictions, tmp_path),
        partial(dst.FunctionModel, print, print),
        partial(dst.pareto_front, frontier),
        partial(dst.plot_stability_frontier, frontier),
        partial(dst.plot_stability_curve, dst.stability_curve(Ridge(), X, Y, [12, 24], n_pairs=2)),
        partial(dst.ensemble_cv.GCV, X, Y, Ridge, {"alpha": [1.0]}, {"max_samples": [0.5]}, M=3),
        *(
            partial(f, members)
            for f in (dst.ecv_risk, dst.gcv_risk, dst.cgcv_risk, dst.holdout_risk)
        ),
        *(
            partial(getattr(dst, n), risks)
            for n in dst.__all__
            if "corrected" in n or "feature" in n
        ),
    ]
    cases = [(search, name) for name in ("error_score", "engine", "scoring")] + [
        (call, name)
        for call in calls
        for name, parameter in inspect.signature(call).parameters.items()
        if isinstance(parameter.default, str) or name in UNSET_WORDS
    ]
    for call, name in cases:
        for value in ODD:
            with pytest.raises(dst.InputError):
                call(**{name: value})
