"""An audit whose refits run in Slurm jobs. Put your own model and data into ``work``."""

import signal
import sys

from dask_jobqueue import SLURMCluster
from distributed import Client, Security
from sklearn.datasets import load_breast_cancer
from sklearn.ensemble import GradientBoostingClassifier

import dask_stability as dst


def work(store):
    X, y = load_breast_cancer(return_X_y=True)
    model = GradientBoostingClassifier()
    return dst.bootstrap_predictions(model, X, y, prediction_method="predict_proba", store=store)


def make_cluster(**overrides):
    """Sizes and times come from jobqueue.yaml. Every connection needs this run's certificate."""
    return SLURMCluster(security=Security.temporary(), **overrides)


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that workers' jobs are cancelled
    with make_cluster() as cluster, Client(cluster):
        # Unlike scale(), this also replaces the jobs that retire, crash or are cancelled.
        cluster.adapt(minimum_jobs=1, maximum_jobs=50)
        print(dst.summarize(work(sys.argv[1])).compute())
