#!/bin/bash
#SBATCH -N 2 --ntasks-per-node=2
#SBATCH --distribution=cyclic:block
srun sh -c 'echo "$SLURM_PROCID $SLURMD_NODENAME"' > cyclic.txt
srun -m block sh -c 'echo "$SLURM_PROCID $SLURMD_NODENAME"' > block.txt
