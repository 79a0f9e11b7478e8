"""The parts of docstrings that the tuning functions, or the methods of Ensemble, share."""

from dask_stability.docstrings import DIABETES, documenter

_SHARED = """
X_train : array-like of shape (n_rows, n_features)
    The predictors on which the members are fitted.
Y_train : array-like of shape (n_rows,) or (n_rows, n_outputs)
    Their outcomes. The risks of several outputs are averaged.
regr : type
    The class of a member, such as ``DecisionTreeRegressor``; not an instance of it.
grid_regr : dict, optional
    For each of the member's parameters, the values to try. A lone value is held fixed.
grid_ensemble : dict, optional
    The same for the parameters of `Ensemble`, such as ``max_samples``.
kwargs_regr : dict, optional
    Fixed parameters of the member.
kwargs_ensemble : dict, optional
    Fixed parameters of `Ensemble`. In a grid, ``random_state`` is 0 unless it is given.
M : int, default 20
    The size of the ensemble.
M0 : int, default 20
    How many members the estimate is made from. A number above ``M`` counts as ``M``.
M_max : int or inf, default inf
    The largest size at which the risk is estimated. With inf, the sizes are 1 to ``M``, and inf.
M_test : int or array-like, optional
    The sizes; a whole number means every size up to it. By default, 1 to the fitted size.
delta : float, default 0
    How much more risk than at ``M_max`` is accepted for the sake of a smaller ensemble.
corrected : bool, default True
    Whether to use corrected GCV. Plain GCV is biased for finite ensembles of subsamples.
type : str, default "full"
    For plain GCV, ``"full"`` or ``"union"``, as in `dask_stability.gcv_risk`. For corrected GCV,
    ``"full"``, ``"ovlp"`` or ``"leverage"``, as in `dask_stability.cgcv_risk`.
return_df : bool, default False
    Whether to return a DataFrame in place of arrays.
n_jobs : int, default -1
    Accepted for compatibility, and ignored.
verbose : int, default 0
    Accepted for compatibility, and ignored.
X_test : array-like, optional
    Test rows, on which the risk at sizes 1 to ``M`` is also measured. They choose nothing.
Y_test : array-like, optional
    The outcomes at ``X_test``.
X_val : array-like, optional
    Another name for ``X_test``.
Y_val : array-like, optional
    Another name for ``Y_test``.
_check_input : bool, default True
    Accepted for compatibility. The input is always checked.
kwargs_est : dict, optional
    How squared errors are averaged. ``method`` is ``"AVG"`` for their mean, the default, or
    ``"MOM"`` for a median of means, which GCV does not take. A smaller ``eta``, between 0 and 1,
    gives that median more groups.
engine : {"auto", "sklearn"}
    ``"auto"`` uses a fast kernel where one fits the same model; ``"sklearn"`` never does.
store : path, URL or Zarr store, optional
    Keeps the members' predictions, so that the same call resumes the run.
**kwargs : dict
    Only ``verbose`` is accepted, and it is ignored.
"""
#: Other passages, by the ``$name`` that stands for each.
_PASSAGES = {
    "results": """\
results : ndarray, pair of ndarray, or pandas.DataFrame
    The estimated mean squared error, with a row for each cell of the grids and a column for
    each size. With test rows, it is paired with the test risks. With ``return_df``, one table
    holds the settings, ``risk_val-<size>`` and ``risk_test-<size>``.""",
    "ensemble_and_risks": """\
ensemble : Ensemble
    The fitted ensemble of ``M`` members.
risks : ndarray or pair of ndarray
    The estimated mean squared error at each size. With test rows, it is paired with the test
    risk at sizes 1 to ``M``.""",
    "gcv_parameters": """\
M : int, optional
    The largest size. By default, the fitted size.
**kwargs_est : dict
    With ``M0``, the estimate is made from only that many members, unless ``type`` is "union".""",
    "diabetes": DIABETES,
    "fitted_ensemble": f"""{DIABETES}
>>> ensemble = Ensemble(Ridge(), n_estimators=5, random_state=0).fit(X, y)""",
}


documented = documenter(_SHARED, _PASSAGES)
