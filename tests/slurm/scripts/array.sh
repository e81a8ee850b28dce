#!/bin/bash
#SBATCH --array=1-7:3%2
#SBATCH --job-name=sweep
line=$(printf '%s\n' a b c d e f g | sed -n "${SLURM_ARRAY_TASK_ID}p")
echo "element $SLURM_ARRAY_TASK_ID of job $SLURM_ARRAY_JOB_ID takes $line"
echo "$SLURM_ARRAY_TASK_MIN-$SLURM_ARRAY_TASK_MAX:$SLURM_ARRAY_TASK_STEP, $SLURM_ARRAY_TASK_COUNT in all"
mkdir "scratch-$SLURM_JOB_ID" && rmdir "scratch-$SLURM_JOB_ID"
