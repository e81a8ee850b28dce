#!/bin/bash
#SBATCH --nodes=2
#SBATCH --exclusive
echo "$SLURM_CPUS_ON_NODE $SLURM_TASKS_PER_NODE ${SLURM_NTASKS-none}"
srun -l sh -c 'echo "one a node: $SLURMD_NODENAME $SLURM_CPUS_ON_NODE"'
srun -n 8 true && echo "eight fit"
srun -c 2 -l sh -c 'echo "filled: $SLURMD_NODENAME"'
