#!/bin/bash
#SBATCH -N 2 --ntasks-per-node=2 --gpus-per-task=1
echo "$SLURM_GPUS_PER_TASK"
srun -l sh -c 'echo "$SLURMD_NODENAME $CUDA_VISIBLE_DEVICES"'
