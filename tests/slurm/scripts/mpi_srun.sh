#!/bin/bash
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=3
echo "$SLURM_NTASKS tasks as $SLURM_TASKS_PER_NODE on $SLURM_JOB_NODELIST"
srun --mpi=pmi2 "$MPICH_PROGRAM" | sed 's/ on .*:/:/'
