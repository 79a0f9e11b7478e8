#!/bin/bash
# From this folder:  sbatch audit.sbatch /shared/path/audit.zarr
# The driver is requeued when it is preempted or its time runs short, and the run then resumes.
#SBATCH --job-name=stability-driver
#SBATCH --time=12:00:00
#SBATCH --mem=4G
#SBATCH --requeue
#SBATCH --signal=B:USR1@120
#SBATCH --open-mode=append

export DASK_CONFIG="${DASK_CONFIG:-$PWD/../jobqueue.yaml}"
python audit.py "$1" &  # in the background, or the traps would wait for it
driver=$!
stop() { kill "$driver"; wait "$driver"; }  # it must let go of the store before the next one starts
trap 'stop; scontrol requeue "$SLURM_JOB_ID"' USR1
trap stop TERM
wait "$driver"
