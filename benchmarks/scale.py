"""Memory and time at scale, each case in a process of its own. The first needs 9 GB of disk.

python benchmarks/scale.py
"""

import os
import resource
import subprocess
import sys
import tempfile
import time


def peak_megabytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024


def large_tensor(store):
    import numpy as np
    from sklearn.linear_model import Ridge

    import dask_stability as dst

    X = np.random.default_rng(0).normal(size=(1_000_000, 4))
    started = time.perf_counter()
    audit = dst.bootstrap_predictions(
        Ridge(), X[:500, 1:], X[:500, 0], X[:, 1:], None, 1000, store=store
    )
    written = time.perf_counter()
    dst.summarize(audit).compute()
    summarised = time.perf_counter()
    dst.instability_interval(audit).compute()
    return (
        f"written in {written - started:.0f} s, summarised in {summarised - written:.0f} s, "
        f"intervals in {time.perf_counter() - summarised:.0f} s"
    )


def many_refits(store, n_refits, per_task):
    import dask
    from sklearn.datasets import make_regression
    from sklearn.linear_model import Ridge

    import dask_stability as dst

    X, y = make_regression(100, 3, noise=1, random_state=0)
    dst.bootstrap_instability(Ridge(), X, y, n_bootstrap=3)
    started = time.perf_counter()
    with dask.config.set({"stability.refits-per-task": per_task}):
        dst.bootstrap_instability(Ridge(), X, y, n_bootstrap=n_refits, store=store)
    return f"{time.perf_counter() - started:.1f} s"


def first_call(store):
    started = time.perf_counter()
    from sklearn.datasets import load_diabetes
    from sklearn.tree import DecisionTreeRegressor

    import dask_stability as dst

    dst.bootstrap_instability(DecisionTreeRegressor(), *load_diabetes(return_X_y=True), store=store)
    return f"{time.perf_counter() - started:.1f} s, imports included"


def large_features(store):
    """What the driver adds to its imports, in copies of X, while processes do the refits."""
    import numpy as np
    from sklearn.linear_model import Ridge

    import dask_stability as dst

    dst.bootstrap_predictions(Ridge(), np.eye(5), np.arange(5), n_bootstrap=2, engine="sklearn")
    before, X = peak_megabytes(), np.random.default_rng(0).normal(size=(500_000, 100))
    dst.bootstrap_predictions(Ridge(), X, X[:, 0], n_bootstrap=12, engine="sklearn", store=store)
    return f"{(peak_megabytes() - before) * 2**20 / X.nbytes:.1f} times X"


def on_small_workers(store, n_points):
    """Every clinical reducer and plot, and the report, on two workers of 1 GB each."""
    import matplotlib
    from distributed import Client
    from sklearn.datasets import make_classification
    from sklearn.linear_model import LogisticRegression

    import dask_stability as dst

    matplotlib.use("Agg")
    X, y = make_classification(n_points, 5, random_state=0)
    audit = dst.bootstrap_predictions(
        LogisticRegression(), X, y, random_state=0, prediction_method="predict_proba", store=store
    )
    reducers = "instability_interval classification_instability calibration_stability"
    reducers += " decision_curve_stability corrected_performance"
    plots = [name for name in dst.__all__ if name.startswith("plot_")]
    plots = [name for name in plots if "frontier" not in name and "risk" not in name]
    calls = {
        "five reducers": lambda: [getattr(dst, name)(audit).compute() for name in reducers.split()],
        "six plots": lambda: [getattr(dst, name)(audit) for name in plots],
        "report": lambda: dst.write_report(audit, f"{store}/report.html"),
    }
    options = {"host": "127.0.0.1", "dashboard_address": None, "memory_limit": "1GB"}
    with Client(n_workers=2, threads_per_worker=1, **options) as client:
        workers, times = client.run(os.getpid), []
        for name, call in calls.items():
            started = time.perf_counter()
            call()
            times.append(f"{name} {time.perf_counter() - started:.0f} s")
        assert client.run(os.getpid) == workers, "a worker ran out of memory"
        return f"{', '.join(times)}; a worker's peak {max(client.run(worker_peak).values())} MB"


def worker_peak():
    with open("/proc/self/status") as status:  # getrusage would count the parent's peak too
        return next(int(line.split()[1]) for line in status if line.startswith("VmHWM")) // 1024


CASES = {
    "first call ever, which compiles": (first_call,),
    "first call of a later process": (first_call,),
    "8 GB tensor": (large_tensor,),
    "400 MB of features, in local processes": (large_features,),
    "200 refits at 100,000 rows, small workers": (on_small_workers, 100_000),
    "200 refits at 1,000,000 rows, small workers": (on_small_workers, 1_000_000),
    "10,000 refits": (many_refits, 10_000, None),
    "100,000 refits": (many_refits, 100_000, None),
    "10,000 refits, a task each": (many_refits, 10_000, 1),
    "100,000 refits, a task each": (many_refits, 100_000, 1),
}

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        if len(sys.argv) > 1:
            case, *arguments = CASES[sys.argv[1]]
            print(f"| {sys.argv[1]} | {case(folder, *arguments)} | {peak_megabytes()} MB |")
        else:
            settings = {"NUMBA_CACHE_DIR": folder, "DASK_STABILITY__PROGRESS": "False"}
            for name in CASES:
                subprocess.run(
                    [sys.executable, __file__, name], env=os.environ | settings, check=True
                )
