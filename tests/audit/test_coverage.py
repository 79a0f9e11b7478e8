"""The 95% intervals hold the fitted model's true performance. ``-s`` prints how often."""

import pytest

from tests.interval_coverage import coverage

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("design", ["logistic", "forest", "cox"])
def test_intervals_cover_the_true_scores_and_their_differences(design):
    if design == "cox":
        pytest.importorskip("sksurv")
    table = coverage(design, n_data_sets=80)
    print(f"\n{design}\n{table.round(3).to_string()}")
    assert (table["covers"] >= 0.88).all()
    # An interval could cover by being useless. The sampling error of these AUCs is about 0.03.
    assert table.loc["auc", "width"] < 0.2
