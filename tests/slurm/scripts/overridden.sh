#!/bin/bash
#SBATCH --ntasks=1 --job-name=inner --mem=200
echo "$SLURM_JOB_NAME $SLURM_NTASKS ${SLURM_MEM_PER_NODE-none}"
