"""Time scores and reports against release 0.1.0, and the demo against its libraries' imports.

    python benchmarks/reports.py

Every side runs in a process of its own. The release is taken from this repository's history.
"""

import io
import json
import os
import statistics
import subprocess
import sys
import tarfile
import tempfile
import time
from pathlib import Path

import numpy as np
import zarr

from dask_stability.report.wording import like_interval, with_error

ROOT = Path(__file__).resolve().parent.parent
RELEASE = "4c8e561"

MAKE_STORE = """
import numpy as np
from sklearn.linear_model import LogisticRegression
import dask_stability as dst

random = np.random.default_rng(0)
X = random.normal(size=(100_000, 7))
signal = X[:, :3].sum(axis=1) + random.normal(size=len(X))
y = np.where(signal > np.median(signal), "class 1", "class 0")
dst.bootstrap_predictions(
    LogisticRegression(), X, y, random_state=0, prediction_method="predict_proba", store="risks"
)
"""

TIME_CALLS = """
import json, time
import dask_stability as dst

audit = dst.open_predictions("risks")
dst.write_report(audit.isel(refit=slice(10)), "report.html")  # imports and compiles
started = time.perf_counter()
scores = dst.corrected_performance(audit).compute()
scored = time.perf_counter()
dst.write_report(audit, "report.html")
seconds = {"corrected_performance": scored - started, "write_report": time.perf_counter() - scored}
summary = dst.summarize(audit).compute()
print(json.dumps({
    "seconds": seconds,
    "scores": [scores[name].values.tolist() for name in ("corrected", "standard_error")],
    "intervals": "lower" in scores and scores[["lower", "upper"]].to_dataarray().values.T.tolist(),
    "mape": [summary[name].item() for name in ("mape", "mape_standard_error")],
}))
"""

DEMO = "from dask_stability.cli.main import main; main()"
IMPORTS = "sklearn.linear_model, sklearn.ensemble, pandas", "sklearn, pandas"


def run(code, *arguments, folder, source=ROOT):
    """Return the output and the seconds of a new Python that imports the package from source."""
    environment = os.environ | {"PYTHONPATH": str(source)}
    environment.pop("PYTHONDONTWRITEBYTECODE", None)  # an installed package has its bytecode
    command = [sys.executable, "-c", code, *arguments]
    started = time.perf_counter()
    output = subprocess.check_output(command, cwd=folder, env=environment, text=True)
    return output, time.perf_counter() - started


def extract_release(folder):
    archive = subprocess.check_output(["git", "archive", RELEASE, "dask_stability"], cwd=ROOT)
    with tarfile.open(fileobj=io.BytesIO(archive)) as files:
        files.extractall(folder, filter="data")
    return folder


def against_release(repeats=3):
    """Rows of (name, the release's seconds, ours, whether the figures agree), on one store."""
    with tempfile.TemporaryDirectory() as folder:
        release = extract_release(Path(folder, "release"))
        run(MAKE_STORE, folder=folder, source=release)
        theirs, ours = [], []
        for _ in range(repeats):
            for answers, source in (theirs, release), (ours, ROOT):
                answers.append(json.loads(run(TIME_CALLS, folder=folder, source=source)[0]))
        our_page = Path(folder, "report.html").read_text("utf-8")
    their_scores = zip(theirs[0]["scores"][0], ours[0]["intervals"], strict=True)
    their_figures = ["<td>{}</td><td>{}</td>".format(*with_error(*theirs[0]["mape"]))]
    their_figures += [f"<td>{like_interval(score, *ends)} (" for score, ends in their_scores]
    agreement = {
        "corrected_performance": np.allclose(ours[0]["scores"], theirs[0]["scores"], rtol=1e-6),
        "write_report": all(figure in our_page for figure in their_figures),
    }
    return [
        (
            f"{name}, 200 x 100,000, against the release",
            statistics.median(answer["seconds"][name] for answer in theirs),
            statistics.median(answer["seconds"][name] for answer in ours),
            bool(agrees),
        )
        for name, agrees in agreement.items()
    ]


def demo_is_right(folder):
    """Whether its page has eight plots, and the out-of-bag MAPE that NumPy finds in its store."""
    store = zarr.open_group(Path(folder, "demo.zarr"), mode="r")
    risks = np.ma.masked_array(store["bootstrap"][:, :, 1], store["counts"][:] > 0)
    count = risks.count(axis=0)
    mape = np.mean(abs(risks - risks.mean(axis=0)).mean(axis=0) * np.sqrt(count / (count - 1)))
    page = Path(folder, "demo.html").read_text("utf-8")
    return page.count("<img") == 8 and f"Out-of-bag MAPE</td><td>{mape:.5f}<" in page


def demo_against_imports(repeats=5):
    """Rows of (name, the imports' seconds, the demo's, whether the demo's figure is right).

    The demo may take three times as long as the first row's imports: a ratio of 1/3.
    """
    demo, imports, is_right = [], {modules: [] for modules in IMPORTS}, True
    for _ in range(1 + repeats):  # the first fills Numba's cache, and is not counted
        with tempfile.TemporaryDirectory() as folder:
            demo.append(run(DEMO, "demo", folder=folder)[1])
            is_right &= demo_is_right(folder)
            for modules, seconds in imports.items():
                seconds.append(run(f"import {modules}", folder=folder)[1])
    ours = statistics.median(demo[1:])
    return [
        (f"demo, against import {modules}", statistics.median(seconds[1:]), ours, is_right)
        for modules, seconds in imports.items()
    ]


def main():
    rows = against_release() + demo_against_imports()
    print("| Work | Baseline (s) | dask_stability (s) | Ratio | Agree |")
    print("|---" * 5 + "|")
    for name, theirs, ours, agree in rows:
        print(f"| {name} | {theirs:.3g} | {ours:.3g} | {theirs / ours:.2f} | {agree} |")
    return 0 if all(row[-1] for row in rows) else 1


if __name__ == "__main__":
    sys.exit(main())
