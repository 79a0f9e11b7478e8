"""Every score, declared once. Audits, curves, frontiers, searches and reports read these tables.

To add a score, write its measure, and declare it in `SCORES`.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from enum import IntEnum, auto
from functools import partial
from typing import Any, Literal

import numpy as np

from dask_stability.metrics import exact
from dask_stability.metrics.calibration import log_odds, offset_for, surprise
from dask_stability.metrics.rows import Meaning, Scored, Subset
from dask_stability.study.plan import Array

UNBOUNDED, SHARE, POSITIVE = (-np.inf, np.inf), (0.0, 1.0), (0.0, np.inf)


class Scale(IntEnum):
    """The scale on which a score errs about equally far up and down, and gets its interval.

    ``OPEN`` moves bounds to infinity: the logit between two, the log of the distance from one.
    ``ASINH`` is like the log for large values, but passes through 0 in a straight line.
    """

    OPEN = auto()
    ASINH = auto()
    LINEAR = auto()


@dataclass(frozen=True, kw_only=True)
class Score:
    """A measure of performance on weighted rows. It is NaN where the rows leave it undefined."""

    name: str = ""  # as ``scores=`` takes it
    label: str = ""  # in a table
    in_words: str = ""  # in a methods paragraph
    gloss: str = ""  # what it tells a lay reader; only a score that may be a headline needs one
    suits: Callable[[Meaning], bool] = lambda meaning: True
    is_reported: bool = True  # or else given only on request
    measure: Callable[[Subset], Any]
    #: Its value if the predictions said nothing about the outcomes, which .632+ needs.
    uninformed: Callable[[Subset], Any]
    per_row: Callable[[Scored], Array] | None = None  # if the measure is the mean of these
    is_loss: bool = False  # whether lower is better
    bounds: tuple[float, float] = UNBOUNDED
    scale: Scale = Scale.OPEN
    width: int = 1  # how many numbers it gives: a curve has one for each step
    #: For a score that grows as predictions are shrunk, two measures of that shrinkage: the
    #: calibration slope, and one over the predictions' spread.
    units: Callable[[Subset], Any] | None = None
    ignores_pairing: bool = False  # whether shuffling the outcomes would leave it as it is
    #: For a mean absolute gap, which noise adds to: the most by which two samples' values can
    #: differ. Such a score is not given out of bag, nor pooled over sites.
    distance: Callable[[Subset, Subset], float] | None = None
    #: A last adjustment to the stacked corrected, lower and upper numbers, given the apparent ones.
    amend: Callable[[Array, Array], Array] = lambda apparent, estimates: estimates

    @property
    def needs_all_rows(self) -> bool:
        return self.distance is not None


@dataclass(frozen=True)
class Variant:
    """A score under the name of a scikit-learn scorer, and equal to that scorer to the last bit.

    The two may differ by convention: a risk of 0 for what happened adds 36 to scikit-learn's log
    loss, and the log of twice the training rows to an audit's.
    """

    function: Callable[[Array, exact.Truth], Array]
    needs: Literal["numbers", "labels", "a label", "ranks", "probabilities"]
    event: int = 1  # the position of the positive class

    def __call__(self, predictions: Array, y: Array, weights: Array | None) -> Array:
        """Score a stack of numbers, or of probabilities if ``y`` holds the positions of classes."""
        if weights is not None and not weights.any():
            raise exact.undefined()
        if self.needs in ("ranks", "probabilities"):
            self.check_classes(y, predictions)
        return self.function(np.ascontiguousarray(predictions), exact.Truth(y, weights, self.event))

    def check_classes(self, codes: Array, predictions: Array) -> None:
        """Give up if the scorer looks for a class, and these rows lack one."""
        if self.needs in ("numbers", "labels"):
            return
        if not np.bincount(codes, minlength=predictions.shape[-1]).all():
            raise exact.undefined()


def _auc(subset: Subset) -> float:
    from dask_stability.metrics.compiled import auc  # on demand: Numba is slow to import

    return auc(*subset.whole.ranking, subset.weights)


def _concordance(subset: Subset, *, is_unos: bool = False) -> float:
    """Over pairs of an event by the horizon and a row that lasts longer, or had a competing event.

    Uno's weighs each row by one over its chance of being uncensored when the pair is decided.
    """
    from dask_stability.metrics.compiled import concordant_pairs

    rows, order = subset.whole, subset.whole.ranking[0]
    assert rows.exits is not None
    risk, exits, weights = rows.risk[order], rows.exits[order], subset.cohort_weights[order]
    inverse = (rows.weights / rows.cohort_weights if is_unos else rows.weights > 0)[order]
    # Class 0 is being without the event, whose chance should fall as the event comes sooner.
    is_of_event = rows.meaning.event_label == 1
    is_case = rows.happened[order] == is_of_event
    of_cases, of_known = weights * inverse * is_case, weights * inverse * ~is_case
    sums = concordant_pairs(risk, exits, of_cases * inverse, weights)
    # A known non-case that left before a case had a competing event.
    if of_known[exits < exits[is_case].max(initial=0)].any():
        sums += concordant_pairs(risk, exits.max() - exits, of_cases, of_known)
    share = sums[0] / sums[1] if sums[1] else np.nan
    return float(share if is_of_event else 1 - share)


def _slope(subset: Subset) -> float:
    rows, weights = subset.whole, subset.weights
    if rows.meaning.has_risks:
        return float(subset.recalibration[1])
    if not subset.varies(rows.values):
        return np.nan
    centred = rows.values - weights @ rows.values
    weighted = weights * centred
    return float(weighted @ (rows.y - weights @ rows.y) / (weighted @ centred))


def units_of_line(subset: Subset) -> tuple[float, float]:
    """The `Score.units` of calibration: of the log odds of risks, or else of the predictions."""
    rows, slope = subset.whole, _slope(subset)
    predicted = rows.line_basis[1] if rows.meaning.has_risks else rows.values
    if not slope or not subset.varies(predicted):
        return np.nan, np.nan
    return slope, float(_variance(predicted, subset.weights) ** -0.5)


def _variance(values: Array, weights: Array) -> Array:
    return np.asarray(weights @ (values - weights @ values) ** 2)


def _squared_error_by_chance(subset: Subset) -> float:
    """The mean over every pairing of an outcome with a prediction."""
    (y, predicted), weights, cohort = subset.whole.targets, subset.weights, subset.cohort_weights
    gap = weights @ y - cohort @ predicted
    return float(np.sum(_variance(y, weights) + _variance(predicted, cohort) + gap**2))


def _log_loss_by_chance(subset: Subset) -> float:
    """The mean over every pairing of an outcome with a prediction."""
    observed, predicted = subset.whole.targets
    if predicted.shape[-1] == 1:
        observed, predicted = (np.hstack([side, 1 - side]) for side in (observed, predicted))
    by_class = subset.cohort_weights @ surprise(predicted, subset.whole.meaning.least_risk)
    return float(subset.weights @ observed @ by_class)


def _as_r2(squared_error: float, subset: Subset) -> float:
    y = subset.whole.targets[0][:, 0]
    return float(1 - squared_error / _variance(y, subset.weights)) if subset.varies(y) else np.nan


def _observed_and_predicted_labels(rows: Scored) -> tuple[Array, Array]:
    if rows.meaning.event is None:
        return rows.y, rows.labels
    return rows.happened, rows.labels == rows.meaning.event


def _accuracy_by_chance(subset: Subset) -> float:
    observed, predicted = _observed_and_predicted_labels(subset.whole)
    n_classes = subset.whole.meaning.n_classes
    of_observed = np.bincount(observed.astype(np.int64), subset.weights, n_classes)
    of_predicted = np.bincount(predicted.astype(np.int64), subset.cohort_weights, n_classes)
    return float(of_observed @ of_predicted)


def _in_the_large(subset: Subset) -> float:
    """The intercept of a logistic fit with the log odds as an offset."""
    if not subset.varies(subset.whole.happened):
        return np.nan
    return offset_for(subset.event_rate, subset.whole.line_basis[1], subset.cohort_weights)


def _observed_over_expected(subset: Subset) -> float:
    expected = subset.cohort_weights @ subset.whole.risk
    return float(subset.event_rate / expected) if expected else np.nan


def _ici(subset: Subset) -> float:
    """The mean absolute gap between a risk and the calibration curve there."""
    rows, weights = subset.whole, subset.cohort_weights
    if not subset.varies(rows.happened):
        return np.nan
    counted = np.flatnonzero(weights > 0)
    risk = rows.risk.take(counted)
    return float(weights.take(counted) @ np.abs(subset.calibration.at(risk, extends=True) - risk))


def _between_curves(sample: Subset, resample: Subset) -> float:
    """The mean absolute gap between two calibration curves, at the risks of the first's rows."""
    if not resample.varies(resample.whole.happened):
        return np.nan
    first, second = (s.calibration.at(sample.whole.risk, extends=True) for s in (sample, resample))
    return float(sample.cohort_weights @ np.abs(first - second))


def _mean_of(per_row: Callable[[Scored], Array], **declared: Any) -> Score:
    return Score(
        measure=lambda subset: subset.weights @ per_row(subset.whole), per_row=per_row, **declared
    )


def _of_numbers(meaning: Meaning) -> bool:
    return meaning.classes is None


def _of_one_risk(meaning: Meaning) -> bool:
    return meaning.has_risks and meaning.event is not None


_MSE = _mean_of(
    lambda rows: rows.squared_errors,
    name="mse",
    label="Mean squared error",
    in_words="the mean squared error",
    suits=_of_numbers,
    uninformed=_squared_error_by_chance,
    is_loss=True,
    bounds=POSITIVE,
)
_BRIER = replace(
    _MSE,
    name="brier",
    label="Brier score",
    in_words="the Brier score",
    gloss="the mean squared gap between the probabilities and what happened, ideally 0",
    suits=_of_one_risk,
    bounds=SHARE,
)
_R2 = Score(
    name="r2",
    label="R²",
    in_words="R²",
    gloss="the share of the outcome's variation explained; below 0, its mean does better",
    suits=_of_numbers,
    measure=lambda subset: _as_r2(_MSE.measure(subset), subset),
    uninformed=lambda subset: _as_r2(_squared_error_by_chance(subset), subset),
    bounds=(-np.inf, 1.0),
)
_SCALED_BRIER = replace(
    _R2,
    name="scaled_brier",
    label="Scaled Brier score",
    in_words="the scaled Brier score (one minus its ratio to that of the overall risk)",
    suits=lambda meaning: meaning.is_censored,
)
_HARRELLS_C = Score(
    name="concordance",
    label="Harrell's C",
    in_words="Harrell's C",
    gloss="how often, of two cases, the one that has the event sooner gets the higher risk",
    suits=lambda meaning: meaning.is_censored,
    measure=_concordance,
    uninformed=lambda subset: 0.5,
    bounds=SHARE,
)

#: In the order of a report's table: discrimination, then overall fit, then calibration. Of scores
#: with one name, the first that suits the predictions is used.
SCORES = (
    _HARRELLS_C,
    replace(
        _HARRELLS_C,
        name="uno_concordance",
        label="Uno's C",
        in_words="Uno's C (Uno et al., 2011)",
        measure=partial(_concordance, is_unos=True),
    ),
    Score(
        name="auc",
        label="AUC",
        in_words="the area under the ROC curve (AUC)",
        gloss="how often a case that has the outcome is ranked above one that does not",
        suits=lambda meaning: meaning.event is not None and not meaning.has_labels,
        measure=_auc,
        uninformed=lambda subset: 0.5,
        bounds=SHARE,
    ),
    _R2,
    _MSE,
    _BRIER,
    # With no event, it is summed over all classes.
    replace(_BRIER, suits=lambda meaning: meaning.has_risks, bounds=(0.0, 2.0)),
    _SCALED_BRIER,
    replace(_SCALED_BRIER, suits=_of_one_risk, is_reported=False),
    _mean_of(
        lambda rows: np.equal(*_observed_and_predicted_labels(rows)),
        name="accuracy",
        label="Accuracy",
        in_words="accuracy",
        gloss="the share of cases that get the right class",
        suits=lambda meaning: meaning.classes is not None,
        is_reported=False,
        uninformed=_accuracy_by_chance,
        bounds=SHARE,
    ),
    _mean_of(
        lambda rows: rows.log_losses,
        name="log_loss",
        label="Log loss",
        in_words="the log loss",
        suits=lambda meaning: meaning.has_risks,
        is_reported=False,
        uninformed=_log_loss_by_chance,
        is_loss=True,
        bounds=POSITIVE,
    ),
    Score(
        name="calibration_slope",
        label="Calibration slope",
        in_words="the calibration slope",
        suits=lambda meaning: _of_numbers(meaning) or _of_one_risk(meaning),
        measure=_slope,
        uninformed=lambda subset: 0.0,
        scale=Scale.ASINH,
        units=units_of_line,
    ),
    Score(
        name="calibration_intercept",
        label="Calibration intercept",
        in_words="the intercept fitted with that slope",
        suits=_of_one_risk,
        measure=lambda subset: subset.recalibration[0],
        uninformed=lambda subset: log_odds(subset.event_rate, subset.whole.meaning.least_risk),
        units=units_of_line,
    ),
    Score(
        name="calibration_in_the_large",
        label="Calibration-in-the-large",
        in_words="calibration-in-the-large",
        suits=_of_one_risk,
        measure=_in_the_large,
        uninformed=_in_the_large,
        ignores_pairing=True,
    ),
    Score(
        name="observed_expected",
        label="O/E ratio",
        in_words="the ratio of observed to expected risk (O/E)",
        suits=_of_one_risk,
        measure=_observed_over_expected,
        uninformed=_observed_over_expected,
        bounds=POSITIVE,
        ignores_pairing=True,
    ),
    Score(
        name="ici",
        label="ICI",
        in_words="the integrated calibration index (ICI; Austin and Steyerberg, 2019)",
        suits=_of_one_risk,
        measure=_ici,
        uninformed=lambda subset: (
            subset.cohort_weights @ np.abs(subset.whole.risk - subset.event_rate)
        ),
        is_loss=True,
        bounds=SHARE,
        scale=Scale.LINEAR,  # as the truth is often all but 0
        distance=_between_curves,
    ),
)
#: For looking up a score's words, which are the same for all scores of one name.
BY_NAME = {score.name: score for score in SCORES}
#: The first of these that suits the predictions is their primary score.
_PRIMARY = "auc", "r2", "brier", "accuracy"

#: By the name of scikit-learn's scorer.
VARIANTS = {
    "r2": Variant(exact.r2, "numbers"),
    "neg_mean_squared_error": Variant(exact.negative_mse, "numbers"),
    "neg_root_mean_squared_error": Variant(exact.negative_rmse, "numbers"),
    "neg_mean_absolute_error": Variant(exact.negative_mae, "numbers"),
    "accuracy": Variant(exact.accuracy, "labels"),
    "balanced_accuracy": Variant(exact.balanced_accuracy, "labels"),
    "f1": Variant(exact.f1, "a label"),
    "roc_auc": Variant(exact.roc_auc, "ranks"),
    "average_precision": Variant(exact.average_precision, "ranks"),
    "neg_log_loss": Variant(exact.negative_log_loss, "probabilities"),
    "neg_brier_score": Variant(exact.negative_brier, "probabilities"),
}


def suited(meaning: Meaning) -> dict[str, Score]:
    """The built-in scores that these predictions can have, by name and in the table's order."""
    found: dict[str, Score] = {}
    for score in SCORES:
        if score.suits(meaning):
            found.setdefault(score.name, score)
    return found


def default_names(meaning: Meaning) -> list[str]:
    """The scores that `corrected_performance` gives by default for this kind of outcome."""
    return [name for name in meaning.kind.scores if name in suited(meaning)]


def reported_names(meaning: Meaning) -> list[str]:
    """Those that an `Audit` and a report give. The first is the headline."""
    scores, defaults = suited(meaning), meaning.kind.scores
    return [name for name, score in scores.items() if score.is_reported or name in defaults]


def given_by(method: str, names: Iterable[str]) -> list[str]:
    """Those of the built-in scores that this method of validation can give."""
    scores_all_rows = method in ("optimism", "folds", "test")
    return [name for name in names if scores_all_rows or not BY_NAME[name].needs_all_rows]


def primary(meaning: Meaning) -> Score:
    """The score that decides between methods of validation, and that a stability curve gives."""
    scores = suited(meaning)
    return next(scores[name] for name in _PRIMARY if name in scores)


def exact_scorer(name: Any, classes: Array | None) -> Variant | None:
    """The variant for a scorer's name, unless scikit-learn's own would refuse these classes."""
    variant = VARIANTS.get(name) if isinstance(name, str) else None
    if variant is None or (variant.needs == "numbers") != (classes is None):
        return None
    labels = [] if classes is None else classes.tolist()
    if variant.needs in ("a label", "ranks") and len(labels) != 2:
        return None
    if name in ("f1", "average_precision"):  # their positive class is the label 1
        return replace(variant, event=labels.index(1)) if 1 in labels else None
    is_refused = name == "neg_brier_score" and len(labels) == 2 and isinstance(labels[0], str)
    return None if is_refused else variant


def measured(scores: Sequence[Score], subset: Subset, wanted: Sequence[bool] = ()) -> Array:
    """The numbers of all the scores, end to end; NaN for any that is not ``wanted``."""
    has_rows = subset.is_present.any()
    numbers = [
        score.measure(subset) if has_rows and is_wanted else np.full(score.width, np.nan)
        for score, is_wanted in zip(scores, wanted or [True] * len(scores), strict=True)
    ]
    return np.hstack(numbers, dtype=np.float64)


def units_of(scores: Sequence[Score], subset: Subset) -> Array:
    """`Score.units` as two rows, laid out as by `measured`, with NaN for a score that has none."""
    has_rows = subset.is_present.any()
    units = [score.units(subset) if score.units and has_rows else [np.nan] * 2 for score in scores]
    return np.repeat(units, [score.width for score in scores], axis=0).T


def amended(scores: Sequence[Score], apparent: Array, estimates: Array) -> Array:
    """Apply each `Score.amend` to its own numbers, which lie as `measured` lays them out."""
    starts = np.cumsum([score.width for score in scores])[:-1]
    parts = (np.split(figure, starts, axis=-1) for figure in (apparent, estimates))
    return np.concatenate([s.amend(*own) for s, *own in zip(scores, *parts, strict=True)], axis=-1)
