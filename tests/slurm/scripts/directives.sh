#!/bin/bash
# Comments and blank lines may come between directives.

#SBATCH --job="two words" --cpus-per-t=2   # abbreviated
##SBATCH --nodes=9
# SBATCH --nodes=9
  #SBATCH --nodes=9
#SBATCH -n 1
#SBATCH -n2 -N 1
#SBATCH --output='a #1.log'
echo "$SLURM_JOB_NAME: $SLURM_NTASKS tasks of $SLURM_CPUS_PER_TASK"
#SBATCH --nodes=9
