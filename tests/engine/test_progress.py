"""A call has one line of progress, which foretells no time before it has a pace."""

import re
import sys
from types import SimpleNamespace

import pytest
from sklearn.ensemble import BaggingRegressor
from sklearn.linear_model import Ridge

import dask_stability as dst
from dask_stability.engine import progress
from tests.helpers import ROOT, Probe, audit


@pytest.fixture
def terminal(capsys, monkeypatch, serial):
    def shown(call):
        monkeypatch.setattr(progress, "_QUIET_SECONDS", 0)
        monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
        result, text = call(), capsys.readouterr().err
        assert text.count("\n") == 1
        return result, text

    return shown


def test_a_terminal_gets_one_bar(regression, terminal):
    assert "12 of 12 refits" in terminal(lambda: audit(Ridge(), *regression))[1]


def test_a_trial_and_all_rounds_share_the_line(regression, terminal):
    result, text = terminal(lambda: audit(Probe(), *regression, 2000, precision=0.04))
    n_refits = result.sizes["refit"]
    assert n_refits > 50 and "21 of 21 trial refits" in text
    assert f"{n_refits} of {n_refits} refits" in text.rpartition("\r")[2]


def test_the_rounds_of_a_race_share_the_line(regression, terminal):
    bagging, grid = BaggingRegressor(Ridge(), 40, random_state=0), {"estimator__alpha": [1, 900]}
    search = dst.EnsembleSearchCV(bagging, grid, scoring="neg_mean_absolute_error", cv=2)
    assert re.search(r" (\d+) of \1 refits[^\r]*$", terminal(lambda: search.fit(*regression))[1])


def test_the_time_left_waits_for_a_pace_and_leaves_out_the_start(monkeypatch, capsys):
    clock = SimpleNamespace(now=0.0, monotonic=lambda: clock.now)
    monkeypatch.setattr(progress, "time", clock)
    monkeypatch.setattr(progress, "_LOG_SECONDS", 0)
    with progress.progress_line() as line:
        line.expect("refits", n_more=120, n_missing=100, cores=2)
        for task in range(10):
            clock.now = 600.0 + task  # ten minutes in a queue, and then a refit a second
            line.advance(1)
    lines = capsys.readouterr().err.splitlines()
    assert ["left" in each for each in lines] == [False] * 6 + [True] * 4
    assert lines[-1].endswith("30 of 120 refits, 10:09 elapsed, about 01:30 left")


CELL = """
import dask, numpy as np, dask_stability as dst
from tests.helpers import Probe
X = np.random.default_rng(0).normal(size=(30, 3))
with dask.config.set(scheduler="synchronous"):
    dst.bootstrap_predictions(Probe(seconds=0.05), X[:, 1:], X[:, 0], n_bootstrap=80)
"""


@pytest.mark.slow
def test_an_executed_notebook_keeps_one_line(monkeypatch):
    nbclient, nbformat = pytest.importorskip("nbclient"), pytest.importorskip("nbformat")
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    notebook, updates = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(CELL)]), []

    class Watching(nbclient.NotebookClient):
        def process_message(self, message, *others):
            updates.append(message["msg_type"] == "update_display_data")
            return super().process_message(message, *others)

    Watching(notebook, timeout=120).execute()
    [output] = notebook.cells[0].outputs
    assert sum(updates) >= 2 and output.output_type == "display_data"
    assert re.fullmatch(r"\|█+\| 80 of 80 refits, [\d:]+ elapsed", output.data["text/plain"])
