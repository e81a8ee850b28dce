#!/bin/bash
#SBATCH --nodes=2 --ntasks-per-node=2 --cpus-per-task=2
export OMP_NUM_THREADS=$SLURM_CPUS_PER_TASK
echo "$SLURM_JOB_CPUS_PER_NODE"
srun -c "$SLURM_CPUS_PER_TASK" -l sh -c \
    'echo "$SLURM_PROCID/$SLURM_NTASKS local $SLURM_LOCALID on $SLURMD_NODENAME ($SLURM_NODEID): $OMP_NUM_THREADS"'
