"""The examples in the README, the manual and the notebooks run, and print what the pages say."""

import re

import matplotlib.pyplot as plt
import pytest
import xarray as xr

import dask_stability as dst
from tests.helpers import ROOT

pytestmark = pytest.mark.thorough

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
#: A ``python`` block, and the ``output`` block that may follow it. A ``py`` block is not run.
EXAMPLE = re.compile(r"```python\n(.*?)```\s*(?:```output\n(.*?)```)?", re.S)


def check_examples(text, capsys):
    names = {"__name__": "example"}
    for code, output in EXAMPLE.findall(text):
        exec(code, names)
        plt.close("all")
        printed = capsys.readouterr().out
        if output:
            assert printed.split() == output.split()
    for name, result in names.items():  # a lazy result fails, or proves empty, only when computed
        if isinstance(result, xr.DataArray):
            result = result.to_dataset(name=name)
        if isinstance(result, xr.Dataset):
            figures = [array for array in result.compute().values() if array.dtype.kind == "f"]
            assert any(array.notnull().any() for array in figures), f"{name} holds no number"


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if EXAMPLE.search(page.read_text("utf-8"))],
    ids=lambda page: page.name,
)
def test_a_pages_examples_run_in_order(page, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    check_examples(page.read_text("utf-8"), capsys)


@pytest.mark.parametrize(
    "text",
    [
        "```python\nprint(0.017)\n```\n\n```output\n0.018\n```",
        "```python\nimport xarray\nrisk = xarray.DataArray([float('nan')]).chunk()\n```",
    ],
    ids=["stale output", "empty result"],
)
def test_a_wrong_example_is_caught(text, capsys):
    with pytest.raises(AssertionError):
        check_examples(text, capsys)


def test_every_public_name_is_in_the_reference():
    reference = (ROOT / "docs/api.md").read_text("utf-8")
    assert [name for name in dst.__all__ if not re.search(rf"`{name}\b", reference)] == []


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text("utf-8")
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in readme] == []


def anchors(page):
    """As GitHub makes them from the headings."""
    headings = re.findall(r"^#+ (.*)", page.read_text("utf-8"), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_every_link_leads_to_a_file_and_a_heading():
    broken = []
    for page in [*PAGES, ROOT / "CHANGELOG.md", ROOT / "CONTRIBUTING.md"]:
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {path}#{anchor}")
    assert broken == []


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
