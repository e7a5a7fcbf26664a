#!/bin/bash
# A job that saves before its time limit or on preemption, requeues itself and resumes.
#
#   sbatch --nodes 4 --gpus-per-node 8 --cpus-per-task 64 examples/train.sbatch train.py ARGS
#
# NPROC_PER_NODE sets the ranks on each node; the default is one for each device.
# SRUN_OPTIONS goes to srun, as in SRUN_OPTIONS="--container-image=train.sqsh".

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
read -ra options <<< "${SRUN_OPTIONS:-}"

# Outlive Slurm's SIGTERM, in order to requeue below.
trap : TERM
status=0
# Some releases of Slurm do not pass --cpus-per-task on to srun.
srun --cpus-per-task "${SLURM_CPUS_PER_TASK:-1}" ${options[@]+"${options[@]}"} \
    hf-spawn --nnodes "$SLURM_JOB_NUM_NODES" --nproc-per-node "${NPROC_PER_NODE:-auto}" \
    --rdzv-backend c10d --rdzv-id "$SLURM_JOB_ID" \
    --rdzv-endpoint "$first_node:$((20000 + SLURM_JOB_ID % 10000))" \
    "$@" || status=$?

# 75 means saved. Ranks in a container have no scontrol, so requeue here unless they have, or the job was cancelled.
if ((status == 75)); then
    job=$SLURM_JOB_ID
    [[ -z ${SLURM_ARRAY_JOB_ID:-} ]] || job=${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID
    read -r restarts state reason < <(squeue --noheader --jobs "$job" --Format RestartCnt,State,Reason) || true
    if [[ $restarts == "${SLURM_RESTART_COUNT:-0}" && ($state == RUNNING || $reason == TimeLimit) ]]; then
        scontrol requeue "$job"
    fi
fi
exit $status
