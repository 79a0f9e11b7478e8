"""Score stored predictions with scikit-learn's scorers and metrics, or the user's own function."""

import inspect
import re
import threading
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NoReturn

import numpy as np
from sklearn import metrics
from sklearn.base import BaseEstimator
from sklearn.exceptions import UndefinedMetricWarning
from sklearn.utils.metaestimators import available_if

from dask_stability.errors import InputError
from dask_stability.metrics.rows import EventSource, Meaning, Scored, Subset
from dask_stability.metrics.table import UNBOUNDED, Score, suited
from dask_stability.study.plan import Array
from dask_stability.study.tables import as_class

STAND_IN = "A scorer gets a stand-in for the model, which holds only its predictions."


class CodedOutcomes(np.ndarray[Any, Any]):
    """Outcomes coded 0 and 1. Compared with a text label, a plain array is silently all False."""

    def _checked(self, other: Any) -> Array:
        if isinstance(other, str):
            raise InputError(
                f"The score compares outcomes with {other!r}, but they are coded: 1 for the event "
                "and 0 otherwise. Compare with 1, or give the function a pos_label argument."
            )
        return self.view(np.ndarray)

    def __eq__(self, other: Any) -> Any:
        return self._checked(other) == other

    def __ne__(self, other: Any) -> Any:
        return self._checked(other) != other


class StandIn(BaseEstimator):
    """To a scorer, a fitted model. Each of its ``methods`` is a function of X."""

    def __init__(
        self, methods: Mapping[str, Callable[[Any], Array]], classes: Array | None
    ) -> None:
        self.methods, self.classes = methods, classes
        if classes is not None:
            self.classes_ = classes

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.estimator_type = "regressor" if self.classes is None else "classifier"
        return tags

    def __sklearn_is_fitted__(self) -> bool:
        return True

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"{STAND_IN} It has no {name}.")

    def __repr__(self, N_CHAR_MAX: int = 0) -> str:
        return "StandIn()"

    def fit(self, *_: Any, **__: Any) -> NoReturn:
        raise InputError(f"{STAND_IN} It cannot be fitted.")

    def predict(self, X: Any) -> Array:
        if self.classes is not None and "predict" not in self.methods:
            return np.asarray(self.classes[self.predict_proba(X).argmax(axis=1)])
        return self.methods["predict"](X)

    @available_if(lambda self: "predict_proba" in self.methods)
    def predict_proba(self, X: Any) -> Array:
        return self.methods["predict_proba"](X)

    @available_if(lambda self: "predict_proba" in self.methods)
    def predict_log_proba(self, X: Any) -> Array:
        with np.errstate(divide="ignore"):
            return np.asarray(np.log(self.predict_proba(X)))

    @available_if(lambda self: "decision_function" in self.methods)
    def decision_function(self, X: Any) -> Array:
        return self.methods["decision_function"](X)

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        metric = metrics.r2_score if self.classes is None else metrics.accuracy_score
        return float(metric(y, self.predict(X), sample_weight=sample_weight))


def as_scorer(scoring: Any, *, has_weights: bool) -> Any:
    """Return the argument ``scoring`` as ``scorer(estimator, X, y)``, or refuse it."""
    if isinstance(scoring, str):
        if scoring not in metrics.get_scorer_names():
            raise InputError(
                f"scoring={scoring!r} is not a scorer's name. sklearn.metrics.get_scorer_names() "
                "lists them: neg_log_loss, roc_auc, accuracy, r2 and more."
            )
        return metrics.get_scorer(scoring)
    if not callable(scoring):
        raise InputError(
            "scoring must be one scorer: a name, the result of make_scorer, or a function of "
            f"(estimator, X, y); got {type(scoring).__name__}."
        )
    if not _can_take(scoring, "estimator", "X", "y", **{"sample_weight": 0} if has_weights else {}):
        raise InputError(
            f"scoring must take (estimator, X, y{', sample_weight' * has_weights}). Pass a metric "
            "of (y_true, y_pred) through make_scorer."
        )
    return scoring


#: The metrics that get predicted labels. Any other function gets risks.
_OF_LABELS = (
    *(metrics.accuracy_score, metrics.balanced_accuracy_score, metrics.cohen_kappa_score),
    *(metrics.f1_score, metrics.fbeta_score, metrics.precision_score, metrics.recall_score),
    *(metrics.hamming_loss, metrics.zero_one_loss, metrics.jaccard_score),
    *(metrics.matthews_corrcoef, *(getattr(metrics.cluster, n) for n in metrics.cluster.__all__)),
)
#: The range of scikit-learn's metrics, by a pattern for their names. The first match holds.
_BOUNDS = {
    r"r2_score|explained_variance_score|d2_\w+": (-np.inf, 1.0),
    r"matthews_corrcoef|cohen_kappa_score": (-1.0, 1.0),
    r"(\w*accuracy|\w*precision|recall|f1|fbeta|jaccard|roc_auc)_score": (0.0, 1.0),
    r"\w+_(loss|error|deviance)": (0.0, np.inf),
}
_N_SHUFFLES = 50  # for the no-information value, which .632+ uses only in a small correction
_WARNING_FILTERS = threading.Lock()  # they belong to the process, and reducers run in threads


def choose_scores(wanted: Any, meaning: Meaning) -> dict[str, Score]:
    """Resolve names, scorers and metrics, given singly, as a list or as a dict by name."""
    built_in = suited(meaning)
    wanted = [wanted] if isinstance(wanted, str) or callable(wanted) else wanted
    if not isinstance(wanted, Mapping):
        named = {getattr(_unwrapped(score), "__name__", str(score)): score for score in wanted}
        if len(named) < len(wanted) or not named:
            raise InputError("scores must have distinct names. Pass a dict from name to score.")
        wanted = named
    chosen = {}
    for name, score in wanted.items():
        if isinstance(score, str) and score in built_in:
            chosen[name] = built_in[score]
        elif callable(score) or score in metrics.get_scorer_names():
            metric = _Metric.of(name, score, meaning)
            chosen[name] = Score(
                measure=metric.of_subset, uninformed=metric.uninformed, bounds=metric.bounds
            )
        else:
            lacks_risks = meaning.classes is not None and not meaning.has_risks
            advice = " A score of risks needs prediction_method='predict_proba'." * lacks_risks
            raise InputError(
                f"For this audit, scores may name {', '.join(built_in)} or a scikit-learn "
                f"scorer, or be a function of (y_true, y_pred); got {score!r}.{advice}"
            )
    return chosen


def _unwrapped(function: Any) -> Any:
    return _unwrapped(function.func) if isinstance(function, partial) else function


def _can_take(function: Any, *arguments: Any, **keywords: Any) -> bool:
    try:
        inspect.signature(function).bind(*arguments, **keywords)
    except TypeError:
        return False
    return True


def _is_sklearns(function: Any) -> bool:
    return (getattr(_unwrapped(function), "__module__", None) or "").startswith("sklearn.")


def _pos_label(function: Any) -> Any:
    parameter = inspect.signature(function).parameters.get("pos_label")
    return None if parameter is None else parameter.default


def _named_labels(function: Any) -> dict[str, Any]:
    """The function's ``pos_label`` and ``labels``, as far as the user has set them."""
    given = dict(getattr(function, "keywords", {}))
    if not _is_sklearns(function):
        given["pos_label"] = _pos_label(function)
    return {name: given[name] for name in ("pos_label", "labels") if given.get(name) is not None}


def _for_coded_outcomes(name: str, function: Any, meaning: Meaning, is_scorer: bool) -> Any:
    """Keep a score that names the user's own labels from taking them for the codes 0 and 1."""
    assert meaning.classes is not None and meaning.event is not None
    event = meaning.classes[meaning.event]
    if is_scorer:  # a scorer shows its arguments only in its repr
        named = dict(re.findall(r"\b(pos_label|labels)=(?!None)([^,)]*)", repr(function)))
    elif (named := _named_labels(function)) == {"pos_label": event}:
        return partial(function, pos_label=1)
    means_the_code = meaning.source == EventSource.CHOSEN or event == 1
    if named and not (means_the_code and named in ({"pos_label": 1}, {"pos_label": "1"})):
        raise InputError(
            f"The score {name!r} names classes, but {event} is scored against the rest, coded 1 "
            f"and 0. Leave {' and '.join(named)} out of the score, or score all classes of "
            "audit.drop_vars('event', errors='ignore') with no class_label."
        )
    return function


def _coding_and_column(
    function: Any, meaning: Meaning, *, must_code: bool, is_known: bool
) -> tuple[bool, int | None]:
    """Whether a function of ``(y_true, y_pred)`` gets outcomes of 0 and 1, and whose risk it gets.

    Unless ``must_code``, outcomes are coded only where the event ``is_known`` and the function
    names no class of its own.
    """
    assert meaning.classes is not None
    classes = meaning.classes.tolist()
    positive, is_sklearns = _pos_label(function), _is_sklearns(function)
    if is_sklearns:
        names_labels = bool(_named_labels(function))
        is_coded = must_code or (is_known and not names_labels)
        if not names_labels and (is_coded or len(classes) > 2 or positive not in classes):
            positive = None  # its default, which it does not use or will itself refuse
    else:  # under the user's own labels, the risk is understood to be that of the last
        is_plain = meaning.source == EventSource.CONVENTION and meaning.event == len(classes) - 1
        is_coded = must_code or (is_known and not is_plain and positive is None)
    if positive is not None:
        labels = [0, 1] if is_coded else classes
        return is_coded, labels.index(as_class("pos_label", positive, labels))
    if is_coded or (is_sklearns and meaning.event is not None):
        return is_coded, 1  # the greater label, as scikit-learn takes it
    return is_coded, meaning.event


@dataclass(frozen=True)
class _Metric:
    """A scorer or function, and how outcomes and predictions are put to it."""

    function: Any
    is_scorer: bool
    takes_labels: bool = False
    is_coded: bool = False  # the event is 1 and all else 0, in place of the user's own labels
    column: int | None = None  # the class whose risk a function gets; None gives it all

    @classmethod
    def of(cls, name: str, score: Any, meaning: Meaning) -> "_Metric":
        function = metrics.get_scorer(score)
        is_scorer = not _can_take(function, "y_true", "y_pred")
        arguments = ["estimator", "X", "y"] if is_scorer else ["y_true", "y_pred"]
        if meaning.is_weighted and not _can_take(function, *arguments, sample_weight=None):
            if meaning.is_censored:
                raise InputError(
                    f"The score {name!r} takes no sample_weight, without which it would be biased "
                    "by censoring. Give it a sample_weight argument, and weigh the rows by that."
                )
            raise InputError(
                f"The audit has sample_weight, but the score {name!r} takes none. Give it a "
                "sample_weight argument, or score audit.drop_vars('sample_weight')."
            )
        if meaning.classes is None:
            return cls(function, is_scorer)
        is_one_of_many = meaning.event is not None and meaning.n_classes > 2
        must_code = meaning.source == EventSource.CHOSEN or is_one_of_many
        is_known = meaning.event is not None and meaning.source > EventSource.UNKNOWN
        if must_code:
            function = _for_coded_outcomes(name, function, meaning, is_scorer)
        if is_scorer:  # an object may hold a pos_label, which is one of the user's own labels
            is_coded = must_code or (is_known and isinstance(score, str))
            return cls(function, is_scorer=True, is_coded=is_coded)
        is_coded, column = _coding_and_column(
            function, meaning, must_code=must_code, is_known=is_known
        )
        takes_labels = meaning.has_labels or _unwrapped(function) in _OF_LABELS
        return cls(
            function, is_scorer=False, takes_labels=takes_labels, is_coded=is_coded, column=column
        )

    @property
    def bounds(self) -> tuple[float, float]:
        """Known only for scikit-learn's own metrics, and not if an option rescales them."""
        shown = repr(self.function)  # a scorer shows its metric only here
        if self.is_scorer:
            name = shown.removeprefix("make_scorer(").split(",")[0]
        else:
            name = getattr(_unwrapped(self.function), "__name__", "")
        is_known = _is_sklearns(self.function) and hasattr(metrics, name)
        if not is_known or re.search("adjusted=|normalize=", shown):
            return UNBOUNDED
        matches = (ends for pattern, ends in _BOUNDS.items() if re.fullmatch(pattern, name))
        low, high = next(matches, UNBOUNDED)
        return (-high, -low) if "greater_is_better=False" in shown else (low, high)

    def _named(self, values: Array, meaning: Meaning) -> Array:
        """Class positions under the labels that the function expects; numbers as they are."""
        if self.is_coded:
            return np.asarray(values == meaning.event, np.int64)
        return values if meaning.classes is None else meaning.classes[values.astype(np.int64)]

    def _rising_with(self, rows: Scored, column: int | None) -> Array:
        """The predictions that rise with one of those labels; with None, those of all."""
        if column is None:
            return rows.values
        if not self.is_coded:
            return rows.rising_with(column)
        if column == 1:
            return rows.risk
        return (1 if rows.meaning.has_risks else 0) - rows.risk  # a margin changes sign

    def _stand_in(self, rows: Scored) -> StandIn:
        """A model whose X is the positions of rows."""
        meaning = rows.meaning
        if meaning.classes is None:
            return StandIn({"predict": lambda at: rows.values[at]}, None)
        classes = np.array([0, 1]) if self.is_coded else meaning.classes
        methods = {"predict": lambda at: self._named(rows.labels, meaning)[at]}
        if meaning.has_risks:
            methods["predict_proba"] = lambda at: np.column_stack(
                [self._rising_with(rows, column) for column in range(len(classes))]
            )[at]
        elif not meaning.has_labels:
            methods["decision_function"] = lambda at: self._rising_with(rows, 1)[at]
        return StandIn(methods, classes)

    def _call(self, rows: Scored) -> float:
        at = np.arange(len(rows.y))
        at = at if rows.copies is None else np.repeat(at, rows.copies)
        model, y = self._stand_in(rows), self._named(rows.y, rows.meaning)[at]
        weights = {"sample_weight": rows.weights[at]} if rows.meaning.is_weighted else {}
        if self.is_scorer:
            return float(self.function(model, at, y, **weights))
        if self.takes_labels or rows.meaning.classes is None:
            predicted = model.predict(at)
        else:
            predicted = self._rising_with(rows, self.column)[at]
        y = y.view(CodedOutcomes) if self.is_coded else y
        return float(self.function(y, predicted, **weights))

    def of_subset(self, subset: Subset) -> float:
        """The score, or NaN if the function warns that these rows leave it undefined."""
        rows = subset.rows
        n_wanted = 2 if self.is_coded else rows.meaning.n_classes
        lacks_class = len(np.unique(rows.happened if self.is_coded else rows.y)) < n_wanted
        doubt = Warning if lacks_class else UndefinedMetricWarning
        try:
            return _unless_warned(partial(self._call, rows), doubt)
        except (ValueError, ArithmeticError) as error:
            # A score that fails for the original model is at fault, and must be heard.
            if isinstance(error, InputError) or not rows.is_refit:
                raise
            return np.nan

    def uninformed(self, subset: Subset) -> float:
        """The mean score when outcomes are dealt to the predictions at random."""
        rows, random, found = subset.whole, np.random.default_rng(0), []
        for _ in range(_N_SHUFFLES):
            order = random.permutation(len(rows.y))
            weights = rows.cohort_weights * rows.weights[order]
            shuffled = replace(rows, y=rows.y[order], weights=weights)
            found.append(self.of_subset(Subset.of_all(shuffled)))
        return float(np.mean(found))


def _unless_warned(compute: Callable[[], float], category: type[Warning]) -> float:
    """Return ``compute()``, or NaN if it gives such a warning."""
    caught, thread = [], threading.get_ident()
    with _WARNING_FILTERS, warnings.catch_warnings(action="always", category=category):
        show = warnings.showwarning

        def note(message: Any, kind: type[Warning], *more: Any) -> None:
            is_about_code = issubclass(kind, DeprecationWarning | FutureWarning)
            if threading.get_ident() == thread and issubclass(kind, category) and not is_about_code:
                caught.append(message)
            else:
                show(message, kind, *more)

        warnings.showwarning = note  # type: ignore[assignment]
        value = compute()
    return np.nan if caught else value
