"""Every name that a result uses, and what it holds. Users' own names give way to these."""

#: What `instability` derives from an audit's tensor, and every audit carries.
DERIVED = {
    "per_point": "the variance over refits; for labels, the share outside the commonest class",
    "pairwise": "the mean squared gap between two refits; for labels, how often they disagree",
    "mape_per_point": "the mean absolute gap between a refit and the original, or their centre",
    "mape_standard_error": "the Monte Carlo error of MAPE",
    "pairwise_standard_error": "the Monte Carlo error of pairwise instability",
}
_SHARED = {
    "outcome": "the observed outcomes",
    "counts": "copies of each training row in each refit's draw",
    "settings": "each candidate's parameters, as text",
}
_OF_AN_AUDIT = {
    "bootstrap": "each refit's predictions",
    "original": "the predictions of the fit on all rows",
    "original_labels": "what predict gives for the fit on all rows",
    "score": "the score of the fit on all rows, at the evaluation points",
    "rejections": "one-class draws discarded before each refit",
    "n_fit_attempts": "fits made, the original's and failed ones included",
    "n_resample_attempts": "draws made, discarded ones included",
    "n_rejected_resamples": "one-class draws discarded",
    "n_failed_refits": "refits that failed, and are left out",
    "n_refits_lacking_class": "refits whose resample lacked a class",
    "task": "whether the outcome is continuous, categorical or censored",
    "prediction_method": "the method that gave the predictions",
    "metric": "what is compared between refits",
    "out_of_bag": "whether figures at a row come only from the refits that left it out",
    "event": "the class that risks, thresholds and net benefit are about",
    "sample_weight": "each point's weight in scores and curves",
    "resampled_cluster": "each point's cluster, by number; a resample takes or leaves it whole",
    "cross_validated": "in each repeat, each row's prediction by the fold that tested it",
    "cv_fold": "in each repeat, the fold that tested each row, or -1",
    "at_left_out_site": "each row's prediction by the fit to all other sites",
    "left_out_site": "each row's site",
    "is_frozen": "whether the model was fitted beforehand, and so has no refits",
}
#: Only an audit of a censored outcome has these, so in any other the names stay the user's.
OF_A_HORIZON = {
    "horizon": "the time by which the event is counted",
    "follow_up": "the time at which each row had the event, or was censored",
    "had_event": "whether each row's follow-up ended in the event, however late",
    "competing_event": "0, or the number from 1 of the competing event that ended follow-up",
    "design_weight": "each point's own weight; sample_weight is this times its censoring weight",
}
#: What ``record`` may add, each also for the original; and the dimensions that these bring.
OF_A_RECORDING = {
    "coefficients": "the final model's coefficient of each column that it was given",
    "importances": "the final model's importance of each column that it was given",
    "best_params": "the values that tuning chose",
    "split_feature": "the column that each of the tree's first nodes tests",
    "split_threshold": "the value up to which each of the tree's first nodes sends a row left",
    "path": "a code for the columns that each point is tested on, in order",
    "feature": "the name of a column",
    "parameter": "the name of a tuned parameter",
    "node": "the turns, left and right, that lead to a node",
}
_OF_A_SEARCH = {
    "predictions": "each member's predictions at the training rows",
    "test_predictions": "each member's predictions at the test rows",
    "sample_weight": "each training row's weight in the members' draws and in risks",
    "test_outcome": "the observed outcomes at the test rows",
    "held_out": "the rows that each split keeps for validation",
    "df": "each member's degrees of freedom",
    "leverage": "each row's leverage in each member, all its copies together",
    "trace_step": "how far each copy of a row shrinks its residual, in the trace form of CGCV",
    "adjustment": "what a member's own loss takes from each residual",
    "member_kind": "whether a linear member selects its columns, or learns its features",
}
_OF_A_CURVE = {
    "train_size": "the rows in each half; with groups, their expected number",
    "half_predictions": "each half's predictions; refits 2i and 2i + 1 are a pair",
    "held_out": "the rows in neither half of each refit's pair",
    "n_redeals": "deals discarded before each refit's pair, as a half held only one class",
    "constant_share": "the share of the run's fits that predict the same at every point",
    "prediction_spread": "the standard deviation of a fit's predictions over the run's points",
    "has_fixed_coefficients": "whether the model is a regression, whose slope tends to -1/2",
    "n_failed_pairs": "pairs in which a fit failed at some size, which are left out at all",
    "mape": "the mean absolute gap between the halves of a pair, over the square root of 2",
    "pairwise": "the mean squared gap between the halves; for labels, how often they disagree",
    "score": "a half's score at the rows in neither half, or at the evaluation points",
    "score_standard_error": "the Monte Carlo error of the score",
    **{name: DERIVED[name] for name in ("mape_standard_error", "pairwise_standard_error")},
    **{name: _OF_AN_AUDIT[name] for name in ("event", "sample_weight")},
}
#: By the kind of run.
VARIABLES = {
    "audit": _SHARED | _OF_AN_AUDIT | DERIVED,
    "search": _SHARED | _OF_A_SEARCH,
    "curve": _SHARED | _OF_A_CURVE,
}

_DIMENSIONS = "candidate", "split", "refit", "cv_repeat", "point", "test_point", "classes", "output"
_OF_REDUCERS = "score", "threshold", "step", "group", "mean", "lower", "upper", "mape", "risk"
_OF_A_SIZE = "size", "lower", "upper", "slope", "status", "message"
RESERVED = {
    "audit": {*VARIABLES["audit"], *_DIMENSIONS, *_OF_REDUCERS, "method"},
    "search": {*VARIABLES["search"], *_DIMENSIONS, *_OF_REDUCERS, "n_estimators", "n_rows_used"},
    "curve": {*VARIABLES["curve"], *_DIMENSIONS, *_OF_A_SIZE, "bootstrap"},
}
