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


CASES = {
    "first call ever, which compiles": (first_call,),
    "first call of a later process": (first_call,),
    "8 GB tensor": (large_tensor,),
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
