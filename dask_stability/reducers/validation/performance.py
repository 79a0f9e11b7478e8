"""The scores of the original model, corrected by internal validation."""

from collections.abc import Callable
from typing import Any

import numpy as np
import xarray as xr

from dask_stability.docstrings import documented
from dask_stability.errors import InputError
from dask_stability.metrics.rows import Meaning
from dask_stability.metrics.scorers import choose_scores
from dask_stability.metrics.table import default_names
from dask_stability.reducers import views
from dask_stability.reducers.validation.internal import Validation
from dask_stability.reducers.views import Result, as_dataset, meaning_of, study_of


@documented
def corrected_performance(
    audit: Result,
    method: str = "auto",
    *,
    level: float = 0.95,
    scores: Any = None,
    class_label: Any = None,
    by: Any = None,
    reference: Any = None,
) -> xr.Dataset:
    """Estimate how well the original model scores on new data, with no further fit.

    A model's *apparent* score, on its own training rows, flatters it. This corrects that score
    from the fits that the audit holds, which is known as internal validation.

    $parameters
    audit : Audit or xarray.Dataset
        An audit at its own training rows, or at new rows with their outcomes. Rows count by their
        ``sample_weight``, and predictions that are masked with NaN are left out.
    method : {"auto", "optimism", "oob", ".632", ".632+", "folds", "test"}, default "auto"
        How to correct. One method serves all scores, candidates and subgroups.

        - ``"optimism"`` subtracts the mean gap between a refit's score on its own resample and its
          score on all rows. It flatters a model that memorises its rows.
        - ``"oob"`` scores each refit out of bag, on the rows that its resample left out.
        - ``".632"`` is 0.632 times the out-of-bag score plus 0.368 times the apparent one.
        - ``".632+"`` gives the out-of-bag score more weight, the more the model overfits.
        - ``"folds"`` scores the rows by the folds that left them out, which ``cv`` adds.
        - ``"test"`` scores the original at new rows, and needs no correction.
        - ``"auto"`` is one of those two if the audit allows. Otherwise it is ``"optimism"`` where
          the other estimates bear it out, and else ``"oob"``.
    scores : str, callable, list or dict, optional
        By default, a few that suit the predictions. The built-in names are ``"auc"``, ``"brier"``,
        ``"calibration_intercept"``, ``"calibration_slope"``, ``"calibration_in_the_large"``,
        ``"observed_expected"``, ``"ici"``, ``"scaled_brier"``, ``"log_loss"``, ``"accuracy"``,
        ``"mse"``, ``"r2"``, and for a censored outcome Harrell's ``"concordance"`` and
        ``"uno_concordance"``. Under ``"oob"``, ``".632"`` and ``".632+"``, ``"ici"`` is NaN.

        Any scikit-learn scorer or its name also serves, or any function of ``(y_true, y_pred)``.
        A function gets risks, unless it is one of scikit-learn's metrics of labels. If it has a
        ``pos_label``, that chooses the class. Otherwise, where an event was declared, ``y_true``
        is 1 for the event and 0 for the rest.
    class_label : optional
        Score this class, coded 1, against the rest, coded 0. By default, the audit's event.
    by : array-like, str, DataFrame, list or dict, optional
        Subgroups of the points, as in `summarize`. Each needs 20 rows; and for risks, 5 with the
        event and 5 without.

    Returns
    -------
    xarray.Dataset
        Lazy, along ``score``, any ``candidate`` or ``output``, and with ``by`` also ``group``.

        - ``apparent``, ``optimism``, and ``corrected``, which is the first minus the second.
        - ``lower``, ``upper``: a confidence interval for the score on new data. Report these.
        - ``standard_error``: only the Monte Carlo error, which more refits would remove.
        - ``n_refits_used``: the refits on whose rows the score is defined; or the folds.
        - ``by_median``: true for a calibration slope or intercept that was corrected by the median
          over refits, because some were extreme or were shrunk unlike the original. Every other
          score, your own functions included, is corrected by the mean.
        - ``n_never_out_of_bag``: rows that every resample drew, or that no fold tests, which the
          score leaves out. It is absent at new rows, or if ``method="optimism"`` was asked for.
        - ``difference``, ``difference_lower``, ``difference_upper``: with several candidates, each
          one's corrected score minus that of ``reference``, and its confidence interval.

        The coordinate ``method`` is the correction used, and ``classes`` names any class that was
        scored against the rest.

    $references Harrell et al., 1996; Efron and Tibshirani, 1997

    Examples
    --------
    $diabetes
    >>> audit = dst.bootstrap_predictions(Ridge(0.1), X, y, random_state=0)
    >>> r2 = dst.corrected_performance(audit).sel(score="r2").compute()
    >>> [round(r2[name].item(), 2) for name in ("apparent", "lower", "corrected", "upper")]
    [0.51, 0.43, 0.5, 0.56]
    """
    audit = as_dataset(audit)
    validation, names = validation_of_scores(
        audit, method, level=level, scores=scores, class_label=class_label, reference=reference
    )
    return validation.of(audit, by).assign_coords(score=names)


def validation_of_scores(
    audit: xr.Dataset,
    method: str,
    *,
    level: float,
    scores: Any,
    class_label: Any,
    reference: Any,
    by_default: Callable[[Meaning], list[str]] = default_names,
) -> tuple[Validation, list[str]]:
    """What the arguments of `corrected_performance` ask for, and the names of the scores."""
    meaning = meaning_of(audit, class_label)
    is_of_callable = study_of(audit).prediction_method == "callable"
    if scores is None and meaning.classes is None and is_of_callable:
        outcome = views.outcome_of(audit).values
        if np.isin(outcome[outcome == outcome], [0, 1]).all():
            raise InputError(
                "Every outcome is 0 or 1, but the predictions come from a callable and would be "
                "scored as a regression. If they are risks, audit FunctionModel(..., "
                "predicts='risk'). Otherwise name the scores, as in scores=['mse', 'r2']."
            )
    chosen = choose_scores(by_default(meaning) if scores is None else scores, meaning)
    position = _position(audit, reference)
    return Validation(meaning, list(chosen.values()), method, level, position), list(chosen)


def _position(audit: xr.Dataset, reference: Any) -> int | None:
    """Where the reference is among the candidates; None for an audit of one model."""
    if "candidate" not in views.predictions_of(audit)[0].dims:
        if reference is not None:
            raise InputError("reference names a candidate, but the audit has one model.")
        return None
    if reference is None:
        return 0
    labels = audit.get_index("candidate").tolist()
    if np.ndim(reference) or labels.count(reference) != 1:
        raise InputError(f"reference must be one of the candidates {labels}; got {reference!r}.")
    return labels.index(reference)
