"""The 95% intervals hold the fitted model's true performance. ``-s`` prints how often."""

import pytest

from tests.interval_coverage import coverage

pytestmark = pytest.mark.slow
ALWAYS_BY_OPTIMISM = "logistic", "cox", "numbers"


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
