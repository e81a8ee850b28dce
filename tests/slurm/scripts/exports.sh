#!/bin/bash
#SBATCH --export=KEPT,SET=here
#SBATCH --input=/dev/null --open-mode=append --output=log.txt
echo "${KEPT-none} ${SET-none} ${DROPPED-none} $SLURM_EXPORT_ENV"
export SLURM_EXPORT_ENV=ALL LATER=1
srun sh -c 'echo "step: $LATER $SET"'
srun --export=ALL,EXTRA=2 sh -c 'echo "step: $LATER $EXTRA"'
