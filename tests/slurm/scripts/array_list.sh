#!/bin/bash
#SBATCH -a 0,5,12
#SBATCH -o %x_%A_%3a.out
#SBATCH -e %x_%A_%a.err
#SBATCH -J list -n 2
srun -l sh -c 'echo "$SLURM_ARRAY_TASK_ID"'
[ "$SLURM_ARRAY_TASK_ID" != 5 ] || { echo "bad input" >&2; exit 4; }
