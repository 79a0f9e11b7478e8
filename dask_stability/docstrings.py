"""The parts of docstrings that several public functions share, written once."""

import inspect
import re
import textwrap
from collections.abc import Callable, Mapping
from string import Template
from typing import Any, TypeVar

Function = TypeVar("Function", bound=Callable[..., Any])

_PARAMETERS = """
model : estimator, callable or dict
    The whole modelling procedure, tuning and preprocessing included, or a function that returns
    it. Seeds that it sets are kept; those left None differ between refits. A dict from names to
    models fits each to the same rows. For a procedure that is no estimator, see `FunctionModel`.
X : array-like, DataFrame or sparse matrix
    The predictors, with a row for each case.
y : array-like
    The outcomes, in the same order.
groups : array-like, optional
    A cluster label for each row. Clusters are then drawn, or held out, whole.
strata : array-like, optional
    One or more columns whose groups had fixed sizes by design, such as cases and controls, or
    centres. Each draw keeps their proportions.
sample_weight : array-like, optional
    Goes with each row to ``fit``; in a pipeline, to that of its last step. At rows of the training
    data it also weighs scores and curves. Instability counts each point once.
event : optional
    The class that risks, scores and thresholds are about; it is kept in the store. It need not be
    named for 0/1, booleans or no/yes, nor the last level of an ordered Categorical. With a
    ``horizon``, it is the status of interest: 0 or "censored" is then a censoring, and any other
    status a competing event.
horizon : float or list of float, optional
    For a censored outcome, the time by which the risk of the event is predicted; an audit takes
    several. The outcome is then a scikit-survival array, or a DataFrame of a status and a time;
    and the model has ``predict_survival_function``, or is a `FunctionModel`. Scores allow for
    censoring.
sites : array-like, optional
    The hospital, region or study of each row. Each is left out in turn, and scored by a model of
    the others. Sites are also strata, if they are large enough.
test : tuple or dict, optional
    New rows and their outcomes, as ``(X, y)`` or ``(X, y, groups)``; or a dict from names to such
    sets. The fit on all rows is scored there, and the refits show how far predictions there move.
cv : "auto", None, int, splitter or list of (train, test)
    The folds that scores then come from. ``"auto"`` adds ten, three times over, if a model
    memorises its rows or gets half-samples. A number gives so many, three times over. Clusters
    stay whole, so ``TimeSeriesSplit`` with ``groups`` of months tests each window by the past.
resampling : {"auto", "bootstrap", "halves"}
    ``"halves"`` draws half of the rows, with no copies. ``"auto"`` does so if the bootstrap's
    copies of a row would mislead any of the models, as they do early stopping and samplers that
    use neighbours. Your own code is judged by a trial of 21 to 46 fits, of which 20 count towards
    the run. The result's ``attrs["resampling"]`` names the choice.
n_refits : int, default 200
    How many times each model is refitted. A larger number extends a stored run.
record : str, dict or list, optional
    What to keep of each fit beside its predictions: ``"coefficients"``, ``"importances"``,
    ``"best_params"`` or ``"splits"``; a dict from names to functions that take the fitted model
    and return numbers; or a list of these. The values, and the names of the model's columns, go
    into the store. See `feature_stability` and `tree_stability`.
random_state : int, optional
    Seeds every draw. None adopts the store's seed, or else draws one and records it in ``attrs``.
store : path, URL or Zarr store, optional
    Keeps the predictions, so that the same call resumes the run. Without one, they stay in memory.
prediction_method : {"auto", "predict", "predict_proba", "decision_function"} or callable
    Which predictions are compared. ``"predict"`` compares a classifier's labels; ``"auto"`` its
    risks, if every model gives them for one outcome. A callable takes ``(model, X)`` and returns
    one number, or one row of numbers, for each point.
task : {"continuous", "categorical"}, optional
    By default the estimator is asked.
X_eval : array-like, optional
    Where to compare predictions. By default, at the training rows.
y_eval : array-like, optional
    The outcomes at ``X_eval``, for whatever compares predictions with them.
param_grid : dict or list of dict, optional
    As in ``GridSearchCV``. Every cell is fitted to the same rows, along a dimension ``candidate``.
out_of_bag : bool or "auto"
    Whether an audit's figures at a training row come only from the refits that left it out, and
    are measured from their mean. ``"auto"`` does so with half-samples; and when ``X_eval`` is None
    and the model memorises its rows, which a few thousand points of the first 50 refits show.
resamples : sequence of sequences of int, optional
    Your own row positions for each refit, in place of random draws.
inner_cv : {"grouped", "naive"}
    ``"grouped"`` keeps all copies of a row, or a whole cluster, in one fold of the model's own
    cross-validation. ``"naive"`` does not, which overstates a tuned model's instability; and under
    it, ``resampling="auto"`` is always the bootstrap.
precision : float, optional
    Stop once the standard errors of MAPE and of pairwise instability are within this share of
    their values. The number of refits is then a cap; an audit gains ``precision_reached``.
on_error : {"raise", "skip"}
    ``"skip"`` leaves out refits that fail, and counts them in ``n_failed_refits``.
engine : {"auto", "sklearn"}
    ``"auto"`` uses a fast kernel where one fits the same model; ``"sklearn"`` never does.
partial : bool
    Open an unfinished run, even one that is still going, with the refits that every candidate has
    finished. Candidates that have finished none are left out.
candidates : sequence of int, optional
    Open only these cells of a grid, numbered in the order in which the store met them. Where these
    have different numbers of refits, the result has the smallest.
result : Audit or xarray.Dataset
    An audit. If it has several candidates or outputs, select one first.
by : array-like, str, DataFrame, list or dict, optional
    One subgroup label for each point, or the name of a coordinate that holds them; or several of
    these, whose combinations are the subgroups. A pandas index must be that of the audit's points.
class_label : optional
    The class whose probability is used. By default the audit's event. With none, the second of two
    classes serves, but not for net benefit or for a threshold other than 0.5.
method : {"auto", "optimism", "oob", ".632", ".632+", "folds", "test"}, default "auto"
    How to correct, as in `corrected_performance`. ``"auto"`` makes the same choice as there.
level : float, default 0.95
    The confidence level.
reference : optional
    The label of the model, or ``candidate``, to compare the others with. By default, the first.
n_steps : int, default 50
    At how many predicted values to read a curve.
thresholds : float or sequence of float, optional
    Risks from 0 up to, but not including, 1. By default 0.01, 0.02 and so on to 0.99; in a plot,
    from 0 to the 99th percentile of the original risks, but no further than 0.95.
threshold : float, optional
    For the table and plot of classification instability. For probabilities, by default the
    observed risk to two significant digits; other predictions then get neither.
recorded : str, optional
    Which recorded values to read. By default the coefficients, or failing those the importances.
    It may also name a function that returned one number for each predictor.
n_estimators : number or sequence, optional
    Any sizes, ``inf`` included. By default, 1 to the number of fitted members.
path : path
    Of the page. A file that is there is replaced.
ax : matplotlib.axes.Axes, optional
    Where to draw. By default, in a new figure.
"""
#: The papers that docstrings and methods paragraphs cite.
REFERENCES = {
    "Austin and Steyerberg, 2019": "Austin PC, Steyerberg EW (2019). The Integrated Calibration "
    "Index (ICI) and related metrics for quantifying the calibration of logistic regression "
    "models. Statistics in Medicine 38, 4051-4065.",
    "Debray et al., 2017": "Debray TPA, Damen JAAG, Snell KIE, et al. (2017). A guide to "
    "systematic review and meta-analysis of prediction model performance. BMJ 356, i6460.",
    "Efron and Tibshirani, 1997": "Efron B, Tibshirani R (1997). Improvements on cross-validation: "
    "the .632+ bootstrap method. Journal of the American Statistical Association 92, 548-560.",
    "Graf et al., 1999": "Graf E, Schmoor C, Sauerbrei W, Schumacher M (1999). Assessment and "
    "comparison of prognostic classification schemes for survival data. Statistics in Medicine "
    "18, 2529-2545.",
    "Harrell et al., 1996": "Harrell FE, Lee KL, Mark DB (1996). Multivariable prognostic models: "
    "issues in developing models, evaluating assumptions and adequacy, and measuring and reducing "
    "errors. Statistics in Medicine 15, 361-387.",
    "Nogueira et al., 2018": "Nogueira S, Sechidis K, Brown G (2018). On the stability of feature "
    "selection algorithms. Journal of Machine Learning Research 18(174), 1-54.",
    "Riley and Collins, 2023": "Riley RD, Collins GS (2023). Stability of clinical prediction "
    "models developed using statistical or machine learning methods. Biometrical Journal 65, "
    "2200302.",
    "Uno et al., 2011": "Uno H, Cai T, Pencina MJ, D'Agostino RB, Wei LJ (2011). On the "
    "C-statistics for evaluating overall adequacy of risk prediction procedures with censored "
    "survival data. Statistics in Medicine 30, 1105-1117.",
    "Vickers and Elkin, 2006": "Vickers AJ, Elkin EB (2006). Decision curve analysis: a novel "
    "method for evaluating prediction models. Medical Decision Making 26, 565-574.",
    "Du et al., 2024": "Du JH, Patil P, Roeder K, Kuchibhotla AK (2024). Extrapolated "
    "cross-validation for randomized ensembles. Journal of Computational and Graphical Statistics.",
    "Bellec et al., 2024": "Bellec PC, Du JH, Koriyama T, Patil P, Tan K (2024). Corrected "
    "generalized cross-validation for finite ensembles of penalized estimators. Journal of the "
    "Royal Statistical Society, Series B.",
}
DIABETES = """\
>>> from sklearn.datasets import load_diabetes
>>> from sklearn.linear_model import Ridge
>>> import dask_stability as dst
>>> X, y = load_diabetes(return_X_y=True)"""
_PASSAGES = {
    "diabetes": DIABETES,
    "audit_of_numbers": f"""{DIABETES}
>>> audit = dst.bootstrap_predictions(Ridge(0.1), X, y, n_bootstrap=20, random_state=0)""",
    "audit_of_risks": """\
>>> from sklearn.datasets import load_breast_cancer
>>> from sklearn.linear_model import LogisticRegression
>>> import dask_stability as dst
>>> X, y = load_breast_cancer(return_X_y=True)
>>> size, is_malignant = X[:, :1], y == 0
>>> audit = dst.audit(LogisticRegression(), size, is_malignant, n_refits=20, random_state=0)""",
    "axes": "Returns\n-------\nmatplotlib.axes.Axes\n    The axes that were drawn on.",
}
#: ``$parameters`` and any entries after it, up to the next section.
_OWN_ENTRIES = re.compile(r"\$parameters\n(.*?)(?=\n\w[\w ]*\n-+\n|\Z)", re.DOTALL)
_CITATIONS = re.compile(r"\$references (.*)")


def documenter(parameters: str, passages: Mapping[str, str]) -> Callable[[Function], Function]:
    """Make a decorator that completes a docstring.

    ``$parameters`` becomes that section, in the signature's order. Entries that follow it describe
    the function's own parameters, and ``parameters`` describes the rest. ``$references``
    is followed by keys of `REFERENCES`, with ";" between them. Any other ``$name`` is one of the
    ``passages``.
    """
    shared = _entries(parameters)

    def complete(function: Function) -> Function:
        def with_parameters(own: re.Match[str]) -> str:
            entries = shared | _entries(own[1])
            names = [name for name in inspect.signature(function).parameters if name != "self"]
            return "\n".join(["Parameters", "----------", *(entries[name] for name in names), ""])

        def with_references(keys: re.Match[str]) -> str:
            papers = (textwrap.fill(REFERENCES[key], 96) for key in keys[1].split("; "))
            return "References\n----------\n" + "\n\n".join(papers)

        text = Template(inspect.cleandoc(function.__doc__ or "") + "\n").safe_substitute(passages)
        function.__doc__ = _CITATIONS.sub(with_references, _OWN_ENTRIES.sub(with_parameters, text))
        return function

    return complete


def _entries(text: str) -> dict[str, str]:
    """Split the text of a Parameters section by name."""
    entries = re.split(r"\n+(?=\S)", text.strip())
    return {entry.partition(" : ")[0].lstrip("*"): entry for entry in entries}


documented = documenter(_PARAMETERS, _PASSAGES)
