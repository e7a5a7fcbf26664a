#!/bin/bash
# A job that saves before its time limit or on preemption, requeues itself and resumes.
#
#   sbatch --nodes 4 --gpus-per-node 8 --cpus-per-task 64 examples/train.sbatch train.py ARGS
#
# NPROC_PER_NODE sets the ranks on each node; the default is one for each device.

#SBATCH --job-name=train
#SBATCH --ntasks-per-node=1
#SBATCH --time=04:00:00
# The warning must leave time for two steps and a save. Without "B:" it goes to the ranks, not to this shell.
#SBATCH --signal=USR2@120
#SBATCH --requeue
# Otherwise each attempt overwrites the log of the one before.
#SBATCH --open-mode=append

set -euo pipefail
first_node=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)

# Some releases of Slurm do not pass --cpus-per-task on to srun.
srun --cpus-per-task "${SLURM_CPUS_PER_TASK:-1}" \
    hf-spawn --nnodes "$SLURM_JOB_NUM_NODES" --nproc-per-node "${NPROC_PER_NODE:-auto}" \
    --rdzv-backend c10d --rdzv-id "$SLURM_JOB_ID" \
    --rdzv-endpoint "$first_node:$((20000 + SLURM_JOB_ID % 10000))" \
    "$@"
