"""The examples in the README, the manual and the notebooks run."""

import re

import pytest

import dask_stability as dst
from tests.helpers import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
EXAMPLES = {
    page.name: re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.S) for page in PAGES
}


@pytest.mark.parametrize("page", [name for name, blocks in EXAMPLES.items() if blocks])
def test_a_pages_examples_run_in_order(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {"__name__": "example"}
    for block in EXAMPLES[page]:
        exec(block, names)
    assert any(
        "dask_stability" in getattr(value, "__name__", "") + str(getattr(value, "__module__", ""))
        for value in names.values()
    )


def test_every_public_name_is_documented_and_every_link_leads_somewhere():
    reference = (ROOT / "docs/api.md").read_text("utf-8")
    assert [
        name
        for name in dst.__all__
        if f"`{name}" not in reference or not getattr(dst, name).__doc__
    ] == []
    for page in PAGES:
        links = re.findall(r"\]\((?!http)([^)#]+)", page.read_text("utf-8"))
        assert [link for link in links if not (page.parent / link).exists()] == []


@pytest.mark.slow
@pytest.mark.parametrize(
    "path", sorted((ROOT / "notebooks").glob("*.ipynb")), ids=lambda path: path.stem
)
def test_a_notebook_runs_and_shows_its_plots(path, tmp_path, monkeypatch):
    import nbformat
    from nbclient import NotebookClient

    monkeypatch.chdir(tmp_path)
    notebook = nbformat.read(path, 4)
    n_saved = str(notebook).count("image/png")
    assert str(NotebookClient(notebook, timeout=200).execute()).count("image/png") == n_saved > 0
