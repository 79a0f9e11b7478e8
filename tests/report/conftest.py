import pytest

from dask_stability.report.sections import Picture


@pytest.fixture(autouse=True)
def _undrawn(monkeypatch, serial):
    """Drawing takes most of a small report's time, and tests/plots covers it."""
    monkeypatch.setattr(Picture, "png", lambda picture: "")
