#!/bin/bash
#SBATCH -N 2 -n 4
echo "tasks: $SLURM_TASKS_PER_NODE"
srun -N 1 -n 1 no-such-program; echo "not found: $?"
srun -N 1 -n 1 sh -c 'echo "threads: ${OMP_NUM_THREADS-unset}"'
srun -N 1 -n 1 -l -o labelled.txt echo text
