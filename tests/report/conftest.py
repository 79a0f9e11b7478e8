import pytest

from dask_stability.plots.style import Sketch
from dask_stability.report import classification, drafts


@pytest.fixture(autouse=True)
def _undrawn(monkeypatch, serial):
    """Drawing takes most of a small report's time, and tests/plots covers it."""

    def caption_only(caption, draw):
        assert isinstance(draw.__self__, Sketch)
        return "", caption

    for module in classification, drafts:
        monkeypatch.setattr(module, "picture", caption_only)
