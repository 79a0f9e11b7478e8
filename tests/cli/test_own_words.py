"""Messages name the command's options, and leave the user's own words alone."""

import pytest

from dask_stability.cli import advice

OPTIONS = {"on_error": "--on-error", "horizon": "--horizon", "random_state": "--seed"}
OPTIONS |= {"out_of_bag": "--out-of-bag", "partial": "--partial", "y": "--target"}


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ("To go on, pass on_error='skip'.", "To go on, pass --on-error skip."),
        ("horizon=4.5 is late. Pass horizon=.", "--horizon 4.5 is late. Pass --horizon."),
        ("horizon must be positive", "--horizon must be positive"),
        ("Pass out_of_bag=False or partial=True.", "Pass --no-out-of-bag or --partial."),
        ("y has one class; random_state was 1", "--target has one class; --seed was 1"),
        ("a/b holds another run: horizon was 1.", "a/b holds another run: --horizon was 1."),
        (
            "Refit 1 failed: KeyError: on_error=2. To count such refits, pass on_error='skip'.",
            "Refit 1 failed: KeyError: on_error=2. To count such refits, pass --on-error skip.",
        ),
        ("There is no store at runs/on_error/random_state=1.", None),
        ("the horizon must be late", None),
        ("Column 'on_error' holds 'horizon=3'.", None),
        ("Tree(max_depth=2, random_state=0) and estimator.random_state", None),
    ],
)
def test_arguments_become_options(message, expected, monkeypatch):
    monkeypatch.setattr(advice, "OPTIONS", OPTIONS)
    assert advice.in_own_words(message) == (expected or message)
