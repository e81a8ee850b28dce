#!/bin/bash
#SBATCH -N 1 -n 2
srun sh -c 'exit $((SLURM_PROCID + 3))'; echo "highest: $?"
srun -n 1 sh -c 'kill -KILL $$'; echo "signal: $?"
srun -n 3 true; echo "too wide: $?"
srun -n 1 sh -c 'exit 6'
