"""Redraw the manual's pictures from the code on their pages: ``python docs/make_pictures.py``."""

import contextlib
import io
import re
import tempfile
from pathlib import Path

import matplotlib.pyplot as plt
from PIL import Image

ROOT = Path(__file__).resolve().parent.parent
PAGES = ROOT / "README.md", ROOT / "docs/getting-started.md"
CODE_OR_PICTURE = re.compile(r"```python\n(.*?)```|!\[.*?\]\((\S+\.png)\)", re.S)
DOTS_PER_INCH = 100
N_COLOURS = 128  # these plots have few, and a palette makes their files several times smaller


def save_current_figure(path: Path) -> None:
    drawn = io.BytesIO()
    plt.savefig(drawn, format="png", dpi=DOTS_PER_INCH)
    plt.close()
    picture = Image.open(drawn).convert("RGB").quantize(N_COLOURS, Image.Quantize.MAXCOVERAGE)
    picture.save(path, optimize=True)


def redraw(page: Path) -> None:
    """Run the page from the top. Each picture on it is the last figure that its code drew."""
    names = {"__name__": "example"}
    for code, picture in CODE_OR_PICTURE.findall(page.read_text("utf-8")):
        if code:
            exec(code, names)
        else:
            save_current_figure(page.parent / picture)


if __name__ == "__main__":
    plt.switch_backend("agg")
    for page in PAGES:
        with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
            redraw(page)
