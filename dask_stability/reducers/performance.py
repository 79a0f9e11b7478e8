"""The scores of the original model, corrected by internal validation."""

from typing import Any

import numpy as np
import xarray as xr

from dask_stability.errors import InputError
from dask_stability.reducers import views
from dask_stability.reducers.metrics import choose_scores
from dask_stability.reducers.scored import Meaning
from dask_stability.reducers.scores import menu_for
from dask_stability.reducers.validation import Validation


def corrected_performance(
    audit: xr.Dataset,
    method: str = "auto",
    *,
    level: float = 0.95,
    scores: Any = None,
    class_label: Any = None,
    by: Any = None,
    reference: Any = None,
) -> xr.Dataset:
    """Estimate, lazily and with no further fit, how the original model performs on new data.

    Rows count by their ``sample_weight``, and masked predictions are left out.

    Parameters
    ----------
    audit : xarray.Dataset
        An audit at its own training rows (``X_eval=None``).
    method : {"auto", "optimism", "oob", ".632", ".632+"}
        ``"optimism"`` subtracts the mean gap between a refit's score on its own resample and on
        all rows. ``"oob"`` scores refits on the rows that they did not see. ``".632"`` and
        ``".632+"`` blend that with the apparent score (Efron and Tibshirani, 1997). ``"auto"``
        is optimism where other estimates bear it out, and otherwise out-of-bag, for all scores and
        candidates alike.
    level : float
        Of the confidence intervals.
    scores : str, callable, list or dict, optional
        ``"auc"``, ``"brier"``, ``"calibration_intercept"``, ``"calibration_slope"``,
        ``"calibration_in_the_large"``, ``"observed_expected"``, ``"ici"``, ``"log_loss"``,
        ``"accuracy"``, ``"mse"``, ``"r2"``, or for a censored outcome Harrell's ``"concordance"``;
        any scikit-learn scorer or its name; or any function of ``(y_true, y_pred)``. A function
        gets risks, unless it is one of scikit-learn's metrics of labels. Its ``pos_label``, if it
        has one, chooses the class; otherwise, where an event was declared, ``y_true`` is 1 for the
        event and 0 for the rest.
    class_label : optional
        Score one class, coded 1, against the rest, coded 0. By default, the audit's event.
    by : optional
        Subgroups, as in `summarize`. The figures gain ``group``, and one method serves all. Each
        needs 20 rows; and for risks, 5 with the event and 5 without.
    reference : optional
        The label of the ``candidate`` that the others are compared with. By default, the first.

    Returns
    -------
    xarray.Dataset
        Along ``score``: ``apparent``, ``optimism``, ``corrected`` (their difference), its Monte
        Carlo ``standard_error``, and ``n_refits_used``, which leaves out refits whose rows leave
        the score undefined. ``method`` is the one used, and ``classes`` names any class that was
        scored against the rest. All but ``"optimism"`` add ``n_never_out_of_bag``, the rows that
        an out-of-bag score leaves out.

        ``lower`` and ``upper`` are a confidence interval for the original model's score on new
        data; report these, not the standard error. With candidates, ``difference`` is each one's
        corrected score minus the reference's, and ``difference_lower`` and ``difference_upper``
        are its interval, from pairs of refits on the same resample.
    """
    validation, names = validation_of_scores(
        audit, method, level=level, scores=scores, class_label=class_label, reference=reference
    )
    return validation.of(audit, by).assign_coords(score=names)


def validation_of_scores(
    audit: xr.Dataset, method: str, *, level: float, scores: Any, class_label: Any, reference: Any
) -> tuple[Validation, list[str]]:
    """What the arguments of `corrected_performance` ask for, and the names of the scores."""
    meaning = Meaning.of(audit, class_label)
    if scores is None and meaning.classes is None:
        _refuse_hidden_risks(audit)
    chosen = choose_scores(scores, meaning, menu_for(meaning))
    validation = Validation(
        meaning, list(chosen.values()), method, level, reference=_position(audit, reference)
    )
    return validation, list(chosen)


def _refuse_hidden_risks(audit: xr.Dataset) -> None:
    """A callable's numbers for an outcome of 0 and 1 may be risks, and nothing says so."""
    if "prediction_method" not in audit or not (audit["prediction_method"] == "callable").any():
        return
    outcome = views.outcome_of(audit).values
    if np.isin(outcome[outcome == outcome], [0, 1]).all():
        raise InputError(
            "Every outcome is 0 or 1, but the predictions come from a callable and would be scored "
            "as a regression. If they are risks, audit FunctionModel(..., predicts='risk'). "
            "Otherwise name the scores, as in scores=['mse', 'r2']."
        )


def _position(audit: xr.Dataset, reference: Any) -> int | None:
    """Of the reference among the candidates, if there are any."""
    if "candidate" not in audit["bootstrap"].dims:
        if reference is not None:
            raise InputError("reference names a candidate, but the audit has one model.")
        return None
    if reference is None:
        return 0
    labels = audit.get_index("candidate").tolist()
    if np.ndim(reference) or labels.count(reference) != 1:
        raise InputError(f"reference must be one of the candidates {labels}; got {reference!r}.")
    return labels.index(reference)
