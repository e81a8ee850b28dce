#!/bin/bash
#SBATCH -n 8
show='env | grep -E "^SLURM_(STEP_?ID|STEP_N|STEP_TASKS|NTASKS=|NPROCS|NNODES|GTIDS|TASKS_PER|JOB_N|NODELIST)" | sort | xargs'
sh -c "$show"
srun sh -c "[ \$SLURM_LOCALID != 0 ] || $show"
srun -N 1 -n 2 -J named sh -c "[ \$SLURM_PROCID != 0 ] || $show"
