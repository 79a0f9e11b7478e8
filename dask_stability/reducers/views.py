"""Ask a result for its study, its event and its arrays, or say what it lacks."""

from abc import ABC, abstractmethod
from dataclasses import replace
from functools import lru_cache
from typing import Any, NamedTuple

import dask.array as da
import numpy as np
import pandas as pd
import xarray as xr

from dask_stability.errors import InputError, check_option
from dask_stability.metrics.rows import EventSource, Meaning
from dask_stability.reducers.averages import commonest_label, mean_over_refits
from dask_stability.reducers.bands import across_refits, check_two_refits, require
from dask_stability.study.follow_up import FollowUp, as_horizon
from dask_stability.study.outcomes import OUTCOMES, Labels, Numbers, Rankings
from dask_stability.study.plan import Array
from dask_stability.study.study import Study, prefix_of_test
from dask_stability.study.tables import as_class, conventional_event

_NO_AUDIT = (
    "This needs an audit, as bootstrap_predictions returns, with 'bootstrap' and 'original'."
)
_NO_CLASSES = "class_label applies only to an audit of predict_proba. Leave it out."
#: The coordinates that say how to read an audit's predictions.
_LABELS: tuple[str, ...] = "out_of_bag", "event", "settings", "classes", "output", "horizon"
_LABELS += "cv_fold", "left_out_site", "is_frozen"
#: The variable that `with_centre` adds.
CENTRE = "centre of the refits"
#: What has no dimension, but is about the main evaluation points all the same.
_OF_TRAINING_ROWS = "mape_standard_error", "pairwise_standard_error", "cv_repeat", CENTRE
_NO_WEIGHTS = (
    "Scores and curves need this run's sample_weight, which its store, of format 1, does not "
    "hold. Use audit.assign_coords(sample_weight=('point', weights))."
)


class OneNumber(NamedTuple):
    """One number per refit and point, with NaN where a refit does not count."""

    refits: xr.DataArray
    reference: xr.DataArray  # what the refits are compared with
    event: Any  # the class whose probability they are, or None


class HoldsDataset(ABC):
    """A handle on a run, such as an `Audit`. Whatever takes its Dataset takes it too."""

    @property
    @abstractmethod
    def dataset(self) -> xr.Dataset: ...


Result = xr.Dataset | HoldsDataset


def as_dataset(result: Result) -> xr.Dataset:
    """The Dataset, with any labels that ``reset_coords`` has made variables of put back."""
    dataset = result.dataset if isinstance(result, HoldsDataset) else result
    is_audit = isinstance(dataset, xr.Dataset) and "bootstrap" in dataset
    displaced = [name for name in _LABELS if is_audit and name in dataset.data_vars]
    return dataset.set_coords(displaced) if displaced else dataset


def study_of(result: xr.Dataset) -> Study:
    """The study that a result carries, in its own attrs or in those of its predictions."""
    attrs = result.attrs if isinstance(result, xr.Dataset) else {}
    if "study" not in attrs and attrs.get("kind") != "curve":
        attrs = attrs | _refits_of(result).attrs
    study = _parsed(attrs["study"]) if "study" in attrs else _study_of_plain(result, attrs)
    if isinstance(study.horizon, tuple) and "horizon" in result.coords:  # some may be selected
        return replace(study, horizon=as_horizon(result["horizon"].values.tolist()))
    return study


def _refits_of(result: xr.Dataset) -> xr.DataArray:
    is_search = isinstance(result, xr.Dataset) and "predictions" in result
    return require(result, "predictions" if is_search else "bootstrap", _NO_AUDIT)


def n_classes_of(predictions: xr.DataArray) -> int:
    """How many classes the run had, whichever of them are selected."""
    if "study" in predictions.attrs:
        return _parsed(predictions.attrs["study"]).n_classes
    return int(predictions.attrs.get("n_classes", predictions.sizes["classes"]))


_parsed = lru_cache(Study.from_json)


def _study_of_plain(audit: xr.Dataset, attrs: dict[Any, Any]) -> Study:
    """For a Dataset that the user has put together, or that an earlier release has exported."""
    scalars = ("metric", "prediction_method", "horizon")
    said = {name: np.ravel(audit[name]).tolist()[0] for name in scalars if name in audit}
    attrs = {"n_training_rows": audit.sizes.get("point", 1)} | said | attrs
    kinds = [kind for kind in OUTCOMES if kind.__name__ == attrs.get("outcome")]
    kinds += [kind for kind in OUTCOMES if kind.metric == attrs.get("metric")]
    kinds = kinds or [Numbers if _refits_of(audit).dtype.kind == "f" else Labels]
    return Study.from_attributes(
        attrs,
        kinds[0],
        n_classes=int(attrs.get("n_classes", audit["classes"].size if "classes" in audit else 0)),
        at_training_rows="counts" in audit
        or is_out_of_bag(audit)
        or attrs.get("points") == "training rows",
    )


def at_test(audit: xr.Dataset, name: Any) -> xr.Dataset:
    """The audit as it would be with one of its test sets for ``X_eval`` and ``y_eval``."""
    study = study_of(audit)
    if not study.tests:
        raise InputError("The audit has no test set. Run it with test=(X_test, y_test).")
    check_option("The test set", name, study.tests)
    prefix = prefix_of_test(study.tests.index(name))
    others = [dim for dim in audit.dims if str(dim).endswith("point") and dim != f"{prefix}point"]
    there = audit.drop_dims(others).drop_vars(_OF_TRAINING_ROWS, errors="ignore")
    own = [str(each) for each in there.variables if str(each).startswith(prefix)]
    there = there.rename({each: each.removeprefix(prefix) for each in own})
    study = study.with_design(
        at_training_rows=False, points_are_named=False, points_were_seen=False
    )
    carried = {"study": replace(study, tests=()).to_json()}
    there["bootstrap"] = there["bootstrap"].assign_attrs(carried)
    return there.assign_coords(out_of_bag=study.design.scheme.is_subsample).assign_attrs(carried)


def refitted(audit: xr.Dataset) -> xr.Dataset:
    """The audit without its frozen models, which have neither refits nor folds."""
    if "is_frozen" not in audit.coords or not audit["is_frozen"].any():
        return audit
    if audit["is_frozen"].all():
        raise InputError(
            "A frozen model has no refits, and so no instability and no internal validation. Its "
            "scores are those at new rows, as from scores(on='test')."
        )
    return audit.isel(candidate=~audit["is_frozen"].values)


class Event(NamedTuple):
    """An audit's event. If it is unknown, ``label`` is the last of two classes, or None of more."""

    label: Any
    source: EventSource
    classes: list[Any]

    def required(self, result: str = "") -> Any:
        """The label. If ``result`` names what it is for, a guess between two classes is refused."""
        if self.label is None:
            raise InputError(
                f"The audit has more than two classes. Pass class_label=, one of {self.classes}."
            )
        if result and self.source == EventSource.UNKNOWN:
            raise InputError(
                f"{result} depends on which class is the event, and the labels {self.classes} do "
                "not say. Pass class_label= here, or event= to the audit."
            )
        return self.label


def event_of(audit: xr.Dataset, class_label: Any = None) -> Event:
    """Return the event of an audit of a classifier."""
    classes = np.atleast_1d(audit["classes"].values).tolist()
    if class_label is not None:
        return Event(as_class("class_label", class_label, classes), EventSource.CHOSEN, classes)
    if len(classes) == 1:
        return Event(classes[0], EventSource.CHOSEN, classes)
    if "event" in audit.coords and (label := audit["event"].item()) in classes:
        is_by_order = audit["event"].attrs.get("by") == "order"
        return Event(label, EventSource.ORDER if is_by_order else EventSource.DECLARED, classes)
    if study_of(audit).n_classes > 2:
        return Event(None, EventSource.UNKNOWN, classes)
    if (label := conventional_event(classes)) is not None:
        return Event(label, EventSource.CONVENTION, classes)
    return Event(max(classes), EventSource.UNKNOWN, classes)


def is_out_of_bag(result: xr.Dataset | xr.DataArray) -> bool:
    """Whether figures at a row come only from the refits that left it out."""
    flags = result.coords.get("out_of_bag", xr.DataArray(False)).values
    if flags.any() != flags.all():
        raise InputError(
            "These audits differ in out_of_bag, so their figures cannot be compared. Open them "
            "all with out_of_bag=True."
        )
    return bool(flags.any())


def is_masked(audit: xr.Dataset) -> bool:
    """Whether some refits do not count at a point, because they were fitted to it."""
    return is_out_of_bag(audit) and study_of(audit).design.at_training_rows


def for_curves(audit: xr.Dataset) -> xr.Dataset:
    """At new points the original model keeps its own curve, even in an out-of-bag audit."""
    is_at_new_points = is_out_of_bag(audit) and not is_masked(audit)
    return audit.assign_coords(out_of_bag=False) if is_at_new_points else audit


def along_points(array: xr.DataArray) -> xr.DataArray:
    """Undo what selecting does to a variable that has one value per point.

    ``isel`` may drop ``point``, and ``Dataset.where`` repeats the variable along ``refit``.
    """
    array = array if "point" in array.dims else array.expand_dims("point")
    return across_refits(array, _first_present) if "refit" in array.dims else array


def _first_present(values: Array) -> Array:
    return np.take_along_axis(values, pd.isna(values).argmin(axis=0)[None], axis=0)[0]


def predictions_of(audit: xr.Dataset) -> tuple[xr.DataArray, xr.DataArray]:
    """Return the refits' predictions and the original's as they are held, both along ``point``."""
    refits, original = (require(audit, name, _NO_AUDIT) for name in ("bootstrap", "original"))
    check_two_refits(refits)
    return refits if "point" in refits.dims else refits.expand_dims("point"), along_points(original)


def counted(audit: xr.Dataset) -> xr.DataArray:
    """Return the refits, with NaN where they do not count."""
    refits = predictions_of(audit)[0]
    if not is_masked(audit):
        return refits
    advice = "This audit's figures are out-of-bag ones, so keep 'counts' when selecting variables."
    is_unseen = require(audit, "counts", advice).variable == 0
    return xr.DataArray(refits.variable.where(is_unseen), refits.coords)


def compared(audit: xr.Dataset) -> tuple[xr.DataArray, xr.DataArray]:
    """Return the refits that count at each point, and what they are compared with there."""
    refits, original = counted(audit), predictions_of(audit)[1]
    if not is_out_of_bag(audit):
        return refits, original
    if CENTRE in audit:
        return refits, audit[CENTRE]
    centre = commonest_label if study_of(audit).outcome.has_labels else mean_over_refits
    return refits, across_refits(refits, centre)


def with_centre(audit: xr.Dataset) -> xr.Dataset:
    """Compute now what out-of-bag refits are compared with, for several reducers to share.

    Whoever then selects refits must drop ``CENTRE``.
    """
    if not is_out_of_bag(audit) or CENTRE in audit:
        return audit
    return audit.assign({CENTRE: compared(audit)[1].variable.compute()})


def numbers_of(audit: xr.Dataset, class_label: Any = None, *, needs_event: str = "") -> OneNumber:
    """Return numeric predictions, or the probabilities of the event.

    If nothing says which of two classes is the event, the second is taken. ``needs_event`` names a
    result for which that guess is refused, as the other class would not give its mirror image.
    """
    if study_of(audit).outcome.has_labels:
        raise InputError(
            "This needs numbers, but the audit holds class labels. Run it with "
            "prediction_method='predict_proba'."
        )
    if not study_of(audit).outcome.has_risks:
        if class_label is not None:
            raise InputError(_NO_CLASSES)
        return OneNumber(*compared(audit), None)
    label = event_of(audit, class_label).required(needs_event)
    # A result names its class in ``classes``, which the audit's own event may contradict.
    return OneNumber(*compared(one_class(audit, label).drop_vars("event", errors="ignore")), label)


def one_class(audit: xr.Dataset, event: Any) -> xr.Dataset:
    """The audit of one class's probability; any other audit of numbers stays as it is."""
    if event is None or "classes" not in audit.dims:
        return audit
    return audit.isel(classes=audit["classes"].values.tolist().index(event))


def outcome_of(audit: xr.Dataset, event: Any = None) -> xr.DataArray:
    """Return the observed outcomes; given a class, 1 where it occurred and 0 elsewhere."""
    advice = "This needs the outcomes at the evaluation points. Run the audit with y_eval=."
    outcome = along_points(require(audit, "outcome", advice))
    return outcome if event is None else (outcome == event).chunk().astype(np.float64)


def lacks_weights(audit: xr.Dataset) -> bool:
    """Whether the run had weights that its store did not keep."""
    return "sample_weight" in audit.variables and bool(audit["sample_weight"].isnull().any())


def weights_of(audit: xr.Dataset) -> xr.DataArray:
    """Return the weight of each point in a score or a curve."""
    if "sample_weight" not in audit.variables:
        return xr.DataArray(da.ones(audit.sizes.get("point", 1), chunks=-1), dims="point")
    if lacks_weights(audit):
        raise InputError(_NO_WEIGHTS)
    return along_points(audit["sample_weight"])


def design_weights_of(audit: xr.Dataset) -> xr.DataArray:
    """Return the weight of each point in a figure that needs no outcome, and so no censoring."""
    is_censored = study_of(audit).outcome.is_censored
    return along_points(audit["design_weight"]) if is_censored else weights_of(audit)


def follow_up_of(audit: xr.Dataset) -> tuple[FollowUp, Array]:
    """The follow-up of a censored audit's points, and their own weights."""
    advice = "a censored audit must keep its coordinates follow_up, had_event and design_weight"
    names = ["design_weight", "follow_up", "had_event"]
    if study_of(audit).competing:
        names, advice = [*names, "competing_event"], f"{advice}, and competing_event"
    weights, *arrays = (np.atleast_1d(require(audit, n, f"{advice}.").values) for n in names)
    return FollowUp(*arrays), weights


def with_weights(audit: xr.Dataset, weights: Array) -> xr.Dataset:
    """The audit with these weights of its points. Any censoring is estimated from those alone."""
    if not study_of(audit).outcome.is_censored:
        return audit.assign_coords(sample_weight=("point", weights))
    if not weights.any():
        raise InputError("every row has a sample_weight of 0.")
    follow_up, horizons = follow_up_of(audit)[0], audit["horizon"]
    for horizon in np.ravel(horizons):
        follow_up.at(weights > 0).check_reach("its rows", horizon)
    each = [weights * follow_up.censoring_weights(time, weights) for time in np.ravel(horizons)]
    by_point = ("point", *horizons.dims), np.transpose(each).reshape(-1, *horizons.shape)
    return audit.assign_coords(design_weight=("point", weights), sample_weight=by_point)


def meaning_of(audit: xr.Dataset, class_label: Any) -> Meaning:
    """What the audit's predictions mean to a score."""
    study, is_weighted = study_of(audit), "sample_weight" in audit.variables
    if not study.n_classes:
        if class_label is not None:
            raise InputError(_NO_CLASSES)
        return Meaning(Numbers, is_weighted)
    kind, event, n_in_run = study.outcome, event_of(audit, class_label), study.n_classes
    classes = np.sort(np.array(event.classes))
    # An order says which of several classes is worst, but not that the others are alike.
    scores_all = event.source < EventSource.DECLARED and len(classes) == n_in_run > 2
    if not (kind.has_labels or kind.has_risks) and (len(classes) != 2 or "output" in audit.dims):
        raise InputError("Scoring several classes needs prediction_method='predict_proba'.")
    is_implied = EventSource.UNKNOWN < event.source < EventSource.CHOSEN
    if kind is Rankings and is_implied and event.label != classes[-1]:
        raise InputError(
            "Nothing says which class the callable's predictions rise with. Pass that class "
            "as class_label."
        )
    return Meaning(
        kind=kind,
        is_weighted=is_weighted,
        classes=classes,
        n_classes=n_in_run,
        event=None if scores_all else classes.tolist().index(event.required()),
        source=event.source,
        least_risk=study.design.least_risk,
    )
