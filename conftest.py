import sys

import pytest


@pytest.fixture(autouse=True)
def _close_figures():
    """The examples in docstrings leave theirs open, as a user's would."""
    yield
    if pyplot := sys.modules.get("matplotlib.pyplot"):
        pyplot.close("all")
