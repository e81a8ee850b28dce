#!/bin/bash
#SBATCH --nodes=1 --ntasks=4
# Each waits for the others, so they can only end if they run side by side.
meet='touch $0; until [ -e a -a -e b -a -e c ]; do sleep 0.05; done; echo "$0 $SLURM_PROCID/$SLURM_NTASKS"'
srun --exact -n 2 sh -c "$meet" a &
srun --exclusive -n 1 sh -c "$meet" b &
srun --exclusive -n 1 sh -c "$meet" c &
wait
