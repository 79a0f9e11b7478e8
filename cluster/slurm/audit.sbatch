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
trap 'scontrol requeue "$SLURM_JOB_ID"' USR1
python audit.py "$1" &  # in the background, or the trap would wait for it
wait $!
