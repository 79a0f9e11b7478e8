"""Describe once each parameter that the tuning functions, or the methods of Ensemble, share."""

import inspect
from collections.abc import Callable
from string import Template
from typing import Any, TypeVar

Function = TypeVar("Function", bound=Callable[..., Any])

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
"""
_PAPERS = {
    "ecv_paper": (
        ".. [1] Du, Patil, Roeder and Kuchibhotla (2024). Extrapolated cross-validation for\n"
        "   randomized ensembles. Journal of Computational and Graphical Statistics."
    ),
    "cgcv_paper": (
        ".. [1] Bellec, Du, Koriyama, Patil and Tan (2024). Corrected generalized\n"
        "   cross-validation for finite ensembles of penalized estimators. Journal of the Royal\n"
        "   Statistical Society, Series B."
    ),
}


def _entries(text: str) -> dict[str, str]:
    """Split the text of a Parameters section by name."""
    entries: dict[str, str] = {}
    name = ""
    for line in inspect.cleandoc(text).splitlines():
        name = name if line.startswith(" ") else line.partition(" : ")[0].lstrip("*")
        entries[name] = f"{entries.get(name, '')}\n{line}".lstrip()
    return entries


def documented(own: str = "") -> Callable[[Function], Function]:
    """Fill in a docstring's ``$parameters``, in the order of the signature, and its paper.

    ``own`` describes the parameters that are not shared, or that mean something else here.
    """
    entries = _entries(_SHARED) | _entries(own)

    def fill(function: Function) -> Function:
        parameters = "\n".join(
            "**" + entries[name].lstrip("*") if given.kind == given.VAR_KEYWORD else entries[name]
            for name, given in inspect.signature(function).parameters.items()
            if name != "self"
        )
        template = Template(inspect.cleandoc(function.__doc__ or "") + "\n")  # -OO leaves none
        function.__doc__ = template.substitute(_PAPERS, parameters=parameters)
        return function

    return fill
