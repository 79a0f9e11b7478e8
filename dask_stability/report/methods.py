"""A methods paragraph for a paper, in which every clause is true of the run at hand.

A clause rests either on a fact that the audit holds, or on what a section says that it has
``done``. Where an old store lacks the fact, or a reducer refused, the clause is left out.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import xarray as xr

from dask_stability import __version__
from dask_stability.docstrings import REFERENCES
from dask_stability.metrics.table import BY_NAME
from dask_stability.reducers import views
from dask_stability.reducers.instability.summary import run_counts
from dask_stability.reducers.validation.corrections import BY_REFITS, HELD_OUT
from dask_stability.reducers.validation.held_out import FOLDS_ALLOWANCE, N_DRAWS
from dask_stability.reducers.views import study_of
from dask_stability.report import data, wording
from dask_stability.report.attributes import attribute_methods
from dask_stability.report.sections import Section
from dask_stability.report.subject import has_named_models
from dask_stability.report.withheld import without_column_lists
from dask_stability.report.wording import counted, listed
from dask_stability.study.plan import OWN_FIT
from dask_stability.study.study import SITES, TEST

_UNNAMED = "numpy", "scipy", "pandas"  # their versions are left to the table of the run
_LONGEST_TITLE = 100  # characters; a pipeline's is code, and is left to the table of the run
_MOST_NAMES = 10  # of models, in a sentence


def methods_section(audit: xr.Dataset, done: Mapping[Any, Any]) -> Section:
    """``done`` holds that of each test set under the key ``(TEST, name)``."""
    at_tests = {name: done[TEST, name] for name in study_of(audit).tests}
    anywhere = {name: fact for each in (*at_tests.values(), done) for name, fact in each.items()}
    sentences = list(_frozen(audit))
    if not data.is_all_frozen(audit):
        fitted = views.refitted(audit)
        sentences += [
            *_fitting(fitted),
            *_causes(audit),
            *_lost_resamples(fitted),
            *_tuning(fitted),
        ]
        sentences += [*_instability(fitted, done), *attribute_methods(done)]
    sentences += [
        *_measures(audit, anywhere),
        *_corrections(audit, done),
        *_intervals(audit, done),
        *_folds(audit, done),
        *_new_rows(audit, done, at_tests),
        *_sites(audit, done),
        *_resampled_rows(audit, [done, *at_tests.values()]),
        *_curves(audit, anywhere),
        *_scope(done),
        *_weights(audit, anywhere),
        software(audit),
    ]
    text = " ".join(sentences)
    cited = [reference for citation, reference in REFERENCES.items() if citation in text]
    return Section("Methods", text, notes=cited)


def _has_several(audit: xr.Dataset) -> bool:
    return audit.sizes.get("candidate", 1) > 1


def _model(audit: xr.Dataset) -> str:
    """The subject of the first sentence."""
    model = without_column_lists(study_of(audit).model)
    is_readable = len(model) <= _LONGEST_TITLE and "FunctionModel" not in model
    if "settings" not in audit.coords:
        return f"The model, {model}," if is_readable else "The model"
    labels = np.atleast_1d(audit["settings"].values)
    which = f" ({listed(labels)})" if len(labels) <= _MOST_NAMES else ""
    if has_named_models(audit):
        who = f"Each of the {len(labels):,} models" if len(labels) > 1 else "The model"
        return who + which
    base = f" of {model}" if is_readable and model != "each candidate's own" else ""
    if len(labels) > 1:
        return f"Each of {len(labels):,} settings{base}"
    return f"One setting{base}{which}"


def _frozen(audit: xr.Dataset) -> Iterator[str]:
    if "is_frozen" in audit.coords and (frozen := np.atleast_1d(audit["is_frozen"])).any():
        names = (
            listed(np.atleast_1d(audit["settings"])[frozen]) if "settings" in audit.coords else ""
        )
        who = "These models were" if frozen.sum() > 1 else "This model was"
        who = f"{who} fitted beforehand, and used unchanged"
        yield f"{who}: {names}." if names else f"{who.replace('This', 'The')}."


def _causes(audit: xr.Dataset) -> Iterator[str]:
    if competing := study_of(audit).competing:
        yield (
            "The risk was the cumulative incidence of the event, in the presence of "
            f"{counted(len(competing), 'competing event')}. Any survival model was fitted once for "
            "each cause, and the risk was found from all their hazards."
        )


def _fitting(audit: xr.Dataset) -> Iterator[str]:
    design = study_of(audit).design
    count = f"{'the same ' * _has_several(audit)}{audit.sizes['refit']:,}"
    resamples = f"{count} resamples of them that the analyst supplied"
    if design.scheme.resampler:
        resamples = f"{count} {design.scheme.noun}s, made by drawing {design.draws}"
    yield (
        f"{_model(audit)} was fitted to {design.n_rows:,} rows and then refitted, with every step "
        f"that it contains, to {resamples}."
    )
    if design.harmed_by_copies and design.scheme.is_subsample:
        yield (
            "The software chose these over bootstrap resamples, whose copies of a row would leak "
            f"into {design.harmed_by_copies}."
        )
    elif design.harmed_by_copies:
        yield (
            f"Copies of a row could leak into {design.harmed_by_copies}, which may overstate "
            "instability."
        )
    if design.strata_fix_outcome and not design.is_weighted:
        yield (
            "The strata fixed the number of each outcome, so risks, their calibration and net "
            "benefit hold only for that mix of outcomes."
        )
    if "precision_reached" in audit and not audit["precision_reached"].all():
        yield "Resampling stopped at a set limit, short of the precision aimed for."
    elif "precision_reached" in audit:
        yield "Resampling stopped once the Monte Carlo error was within a set limit."


def _lost_resamples(audit: xr.Dataset) -> Iterator[str]:
    counts = run_counts(audit)
    if n_redrawn := counts["n_rejected_resamples"]:
        fault = study_of(audit).outcome.one_class_draw
        yield f"{_were(n_redrawn, 'draw', f'with {fault}')} discarded and made again."
    if n_failed := counts.get("n_failed_refits"):
        whose = " for all models" if _has_several(audit) else ""
        yield (
            f"A further {_were(n_failed, 'resample', 'on which a fit failed')} left out{whose}, so "
            "the results describe only samples on which fitting succeeds."
        )
    if n_lacking := int(audit.get("n_refits_lacking_class", 0)):
        yield f"The run drew {counted(n_lacking, 'resample')} that lacked a class."


def _were(count: int, thing: str, which: str) -> str:
    return f"{counted(count, thing)} {which} {'was' if count == 1 else 'were'}"


def _tuning(audit: xr.Dataset) -> Iterator[str]:
    design = study_of(audit).design
    if not design.inner_cv:
        return
    if design.scheme.is_subsample and (not design.n_groups or design.inner_cv == "naive"):
        how = ""
    elif design.inner_cv == "naive":
        how = ", where copies of a row could fall in different folds"
    elif design.inner_cv == "identical":
        how = ", with identical rows kept in one fold"
    else:
        how = f", with all copies of a {'cluster' if design.n_groups else 'row'} kept in one fold"
    # Of several candidates, the audit knows only that some have a cross-validation.
    whose = "Any" if "settings" in audit.coords else "The"
    yield f"{whose} cross-validation inside the model was repeated within each resample{how}."


def _instability(audit: xr.Dataset, done: Mapping[str, Any]) -> Iterator[str]:
    study, n_points = study_of(audit), audit.sizes["point"]
    outcome, what = study.outcome, study.prediction_name()
    where = counted(n_points, "evaluation point")
    if study.design.at_training_rows:
        is_whole = data.covers_training_rows(audit)
        where = "the training rows" if is_whole else f"{n_points:,} of the training rows"
    reference, source = "the original model's", " (Riley and Collins, 2023)"
    if views.is_out_of_bag(audit):
        centre = "commonest class" if outcome.has_labels else "mean"
        reference, source = f"the {centre} over refits", ""
    measure = f"the mean absolute difference (MAPE) between a refit's {what} and {reference}"
    if outcome.has_labels:
        measure = f"the share of points at which a refit's {what} differed from {reference}"
    elif audit.sizes.get("classes", 1) > 2 and outcome.has_risks:
        measure += ", averaged over classes"
    yield f"Instability was measured at {where}, as {measure}{source}."
    if views.is_out_of_bag(audit):
        used = "All k refits were used"
        if views.is_masked(audit):
            used = "At each row only the k refits that left it out were used"
        yield (
            f"{used}, and the measure was scaled by √(k/(k - 1)); this is the software's "
            "out-of-bag variant of the published one (Riley and Collins, 2023)."
        )
    if n_left_out := done["n_points_left_out"]:
        yield f"{_were(n_left_out, 'row', 'with fewer than two refits')} left out of it."

    if "threshold" in done:
        value, source = done["threshold"]
        which = f"{value:g} ({source}, rounded)" if source else f"{value:g}"
        if source and "horizon" in audit.dims:
            which = f"{source} by then, rounded"
        if outcome.has_risks and not outcome.is_censored:
            what += f" of {done['classified_as']}"
        refits, reference = "refits", "the original model"
        if views.is_out_of_bag(audit):
            refits, reference = "those refits", "their mean"
        yield (
            f"Classification instability was the share of {refits} that disagreed with {reference} "
            f"on whether the {what} was above {which}."
        )
    if "curves of refits" in done:
        kinds = "Calibration and decision" if outcome.has_risks else "Calibration"
        yield f"{kinds} curves were plotted for individual refits."


def _measures(audit: xr.Dataset, done: Mapping[str, Any]) -> Iterator[str]:
    if (scores := done.get("scores")) is None:
        return
    in_full = {name: BY_NAME[name].in_words for name in wording.in_order(scores)}
    if study_of(audit).outcome.is_censored and "calibration_slope" in in_full:
        in_full["calibration_slope"] += " (by logistic regression at the horizon)"
    if "concordance" in in_full:
        others = "lasted longer" + " or had a competing event" * bool(study_of(audit).competing)
        in_full["concordance"] += (
            f" (of that risk, between an event by the horizon and a case that {others}, with no "
            "censoring weights)"
        )
        in_full["auc"] += " at the horizon"
    about = ""
    if "classes" in scores.coords and study_of(audit).n_classes > 2:
        about = f", for class {scores['classes'].item()} against the rest,"
    elif "brier" in in_full and "classes" not in scores.coords:
        in_full["brier"] += ", summed over classes"
    yield f"Performance was measured{about} by {listed(in_full.values())}."


def _method(done: Mapping[str, Any]) -> str:
    return str(done["scores"]["method"].item()) if "scores" in done else ""


def _corrections(audit: xr.Dataset, done: Mapping[str, Any]) -> Iterator[str]:
    if _method(done) not in BY_REFITS:
        return
    names = wording.in_order(scores := done["scores"])
    if scores["method"] == "optimism":
        yield (
            "Apparent scores were corrected for optimism, the mean over refits of the score on the "
            "refit's own resample minus that on the original rows (Harrell et al., 1996)."
        )
    else:
        why = "The software chose this over the optimism correction by a fixed rule"
        if (scheme := study_of(audit).design.scheme).is_subsample:
            why = f"{scheme.noun.capitalize()}s allow no optimism correction, so this was used"
        yield (
            "Corrected scores came from scoring each refit on the rows that its resample left out "
            f"(out-of-bag; Efron and Tibshirani, 1997). {why}, and it tends to understate "
            "performance."
        )
    if "calibration_slope" in names:
        yield (
            "If some refits' calibration lines were extreme, or shrunk unlike the original's, all "
            "were rescaled to the original's shrinkage and their median replaced the mean."
        )
    if wild := [BY_NAME[name].label for name in names if f"median of {name}" in done]:
        yield f"That was so for: {listed(wild)}."
    if "undefined scores" in done:
        yield "A refit was left out of any score that it left undefined."


def _intervals(audit: xr.Dataset, done: Mapping[str, Any]) -> Iterator[str]:
    if "intervals" not in done or _method(done) not in BY_REFITS:
        return
    scores, design = done["scores"], study_of(audit).design
    present = wording.in_order(scores)
    spread = "the standard deviation over refits of the out-of-bag score"
    if scores["method"] == "optimism":
        spread = (
            "a standard error that combined half the optimism with the spread over refits of the "
            "score on the resample, and of that out of bag, about the score on the original rows"
        )
    elif "observed_expected" in present:
        spread += " (for O/E and calibration-in-the-large, less the score on the original rows)"
    if scores["method"] != "optimism" and not design.is_bootstrap:
        spread += ", rescaled if the resamples left out another share than a bootstrap's"
    quantile = "a normal quantile"
    if design.has_clusters:
        quantile = "a t quantile for the number of clusters"
    yield (
        f"Approximate 95% confidence intervals used {quantile} and {spread}. "
        "They were found on a logit, log, inverse hyperbolic sine or linear scale, as suited the "
        "range of each score."
    )
    if "calibration_slope" in present:
        yield (
            "The spread of calibration lines came from their 10th and 90th percentiles if a few "
            "were extreme."
        )
    if scores["method"] == "optimism" and "calibration_slope" in present:
        yield (
            "If over 5% of out-of-bag slopes were negative, the intervals of the calibration line "
            "and curve were extended to cover a model with no signal."
        )
    if "reference" in done:
        yield (
            f"Differences from {done['reference']} got intervals from the same spreads, on a "
            "linear scale, among pairs of refits on the same resample, with no adjustment for "
            "multiple comparisons."
        )


def _folds(audit: xr.Dataset, done: Mapping[str, Any]) -> Iterator[str]:
    if _method(done) != "folds":
        return
    yield (
        "Corrected scores came from cross-validation of the whole procedure "
        f"({audit.attrs['cv']}). The held-out predictions of each repeat were scored together, "
        "and any repeats were averaged."
    )
    if n_untested := int(done["scores"]["n_never_out_of_bag"].max()):
        yield f"{_were(n_untested, 'row', 'that no fold tested')} left out of the scores."


def _new_rows(
    audit: xr.Dataset, done: Mapping[str, Any], at_tests: Mapping[str, Mapping[str, Any]]
) -> Iterator[str]:
    places = ["the evaluation points"] * (_method(done) == "test")
    for name in (name for name, own in at_tests.items() if "scores" in own):
        size = counted(views.at_test(audit, name).sizes["point"], "row")
        places.append(f"a test set of {size}" if name == TEST else f"the test set {name} ({size})")
    if places:
        model = "model as it was given" if data.is_all_frozen(audit) else "original model"
        yield f"At {listed(places)}, the {model} was scored, with no correction."
    if any("n_points_left_out" in own for own in at_tests.values()):
        yield "Instability at test rows was measured from all the refits, none of which saw them."


def _sites(audit: xr.Dataset, done: Mapping[str, Any]) -> Iterator[str]:
    if SITES not in done:
        return
    n_sites, n_small = done[SITES]
    yield (
        f"In internal-external validation, each of {n_sites:,} sites was scored by the whole "
        "procedure fitted to the others. Scores were pooled by random-effects meta-analysis "
        "(Debray et al., 2017), a bounded one on a logit or log scale and the calibration slope as "
        "it is, with REML for the variance between sites. The mean had Hartung and Knapp's "
        "variance, or the usual one if that was larger, to which the range for a new site added "
        "that between sites; both used a t quantile with one degree of freedom fewer than the "
        "sites."
    )
    if n_small:
        yield f"{_were(n_small, 'site', 'with too few known outcomes')} left out of the pooling."
    if n_failed := len(audit.attrs.get("failed_sites", ())):
        yield f"{_were(n_failed, 'further site', 'whose fit failed')} not scored."


def _resampled_rows(audit: xr.Dataset, each_done: Sequence[Mapping[str, Any]]) -> Iterator[str]:
    methods = set(map(_method, each_done))
    kinds = ["cross-validated scores"] * ("folds" in methods)
    kinds += ["scores at new rows"] * ("test" in methods)
    kinds += ["each site's scores"] * (SITES in each_done[0])
    if not kinds:
        return
    units = "the scored rows"
    if any(str(name).endswith("resampled_cluster") for name in audit.coords):
        units += ", or of their clusters where these were given, with a t quantile"
    yield (
        f"For {listed(kinds)}, approximate 95% confidence intervals came from the spread over "
        f"{N_DRAWS} bootstrap resamples of {units}, on a scale that suited each score's range, "
        "with the predictions held fixed."
    )
    if "folds" in methods:
        yield (
            "As folds share their training rows, that variance was multiplied by "
            f"{FOLDS_ALLOWANCE} (but not for any O/E or calibration-in-the-large), and that "
            "between any repeats was added."
        )
    if any("ici" in wording.in_order(d["scores"]) for d in each_done if _method(d) in HELD_OUT):
        yield "The ICI's margin was the 95th percentile of the resampled curves' mean gaps."
    if any("reference" in done for done in each_done if _method(done) in HELD_OUT):
        yield "Differences between models were paired by resample, with no further adjustment."


def _curves(audit: xr.Dataset, done: Mapping[str, Any]) -> Iterator[str]:
    curves = []
    if "calibration curve" in done:
        fit = "logistic, in the log odds" if study_of(audit).outcome.has_risks else "least squares"
        curves.append(f"calibration curve (a restricted cubic spline of up to four knots; {fit})")
    if "decision curve" in done:
        curves.append("decision curve (Vickers and Elkin, 2006)")
    if curves:
        verb = "were" if len(curves) > 1 else "was"
        how = "estimated" if _method(done) in HELD_OUT else "corrected"
        yield f"The {' and the '.join(curves)} {verb} {how} point by point as the scores were."
    if "decision curve" in done and _method(done) in BY_REFITS:
        yield (
            "Net benefit was adjusted for chance differences in the resamples' prevalence, and not "
            "corrected where the model treated all rows or none."
        )


def _scope(done: Mapping[str, Any]) -> Iterator[str]:
    if "subgroups" in done:
        yield (
            f"Results in {done['subgroups']} came from the same refits, read at each subgroup's "
            "rows; no model was fitted to a subgroup."
        )
    if score_name := done.get("score name"):
        yield (
            "Each candidate's fit to all training rows was scored at the evaluation points by "
            f"{score_name}, as scikit-learn defines it."
        )
    if "only" in done:
        yield (
            f"The candidates were compared in brief, and only {done['only']} was examined in full."
        )


def _weights(audit: xr.Dataset, done: Mapping[str, Any]) -> Iterator[str]:
    uses = []
    if study_of(audit).design.is_weighted and not data.is_all_frozen(audit):
        uses.append("were passed to every fit")
    if data.has_own_weights(audit) and done.get("uses_outcomes"):
        uses.append("weighted the comparisons with observed outcomes")
    if uses:
        yield f"Sample weights {' and '.join(uses)}; instability counted each point once."
    if study_of(audit).outcome.is_censored and done.get("uses_outcomes"):
        study = study_of(audit)
        parts = ["subgroup"] * ("subgroup scores" in done) + ["site"] * (SITES in done)
        parts += ["test set"] * bool(study.tests)
        again = f", and once for each {listed(parts)}," if parts else ""
        competing = ", and that there are no competing risks"
        if study.competing:
            competing = ". A competing event counted as a known absence of the event"
        yield (
            "Outcomes at the horizon were weighted by the inverse probability of remaining "
            f"uncensored (Graf et al., 1999), which was estimated by Kaplan-Meier once{again} and "
            "held fixed over resamples. This assumes that censoring is unrelated to the predictors "
            f"and to the time of the event{competing}."
        )


def software(audit: xr.Dataset) -> str:
    versions = dict(entry.split(" ", 1) for entry in audit.attrs["versions"].split(", "))
    ours = versions["dask-stability"]
    used = [f"{name} {number}" for name, number in versions.items() if name not in _UNNAMED]
    sentence = (
        f"The run used the Python packages {listed(sorted(used))}, with random seed "
        f"{audit.attrs['random_state']}"
    )
    if ours != __version__:
        sentence += f", and was analysed with dask-stability {__version__}"
    if audit.attrs["engine"] != OWN_FIT:
        sentence += "; refits used dask-stability's own implementation of some or all model steps"
    return sentence + "."
