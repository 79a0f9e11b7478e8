"""The 95% intervals hold the fitted model's true performance. ``-s`` prints how often."""

import pytest

from tests import held_out_coverage
from tests.interval_coverage import coverage

pytestmark = pytest.mark.slow
ALWAYS_BY_OPTIMISM = "logistic", "cox", "numbers"
HELD_OUT = "boosting-400", "boosting-2000", "forest-400", "forest-2000"


@pytest.mark.parametrize("design", ["logistic", "cox", "numbers", "noise", "forest"])
def test_intervals_cover_the_true_scores_and_their_differences(design):
    if design == "cox":
        pytest.importorskip("sksurv")
    table = coverage(design, n_data_sets=50 if design == "forest" else 100)
    print(f"\n{design}\n{table.round(3).to_string()}")
    assert (table["covers"] >= 0.88).all()
    # An interval could cover by being useless. Out of bag, it also allows for a low score.
    of_scores = table[~table.index.str.startswith("difference")]
    assert (of_scores["over_needed"] < (1.3 if design in ALWAYS_BY_OPTIMISM else 2)).all()


@pytest.mark.parametrize("design", [*HELD_OUT, "sites-logistic"])
def test_held_out_scores_are_near_the_truth_and_their_intervals_cover_it(design):
    """So few data sets show one score's coverage only roughly, so all the scores' is averaged."""
    table = held_out_coverage.coverage(design, n_data_sets=30).drop("new site", errors="ignore")
    print(f"\n{design}\n{table.round(3).to_string()}")
    assert (table["covers"].groupby("method").mean() >= 0.88).all()
    assert (table["bias"].xs("auc", level="score").abs() < 0.02).all()
    assert (table["bias"].xs("calibration_slope", level="score").abs() < 0.07).all()
