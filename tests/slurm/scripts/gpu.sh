#!/bin/bash
#SBATCH --gres=gpu:2
#SBATCH --cpus-per-task=2 --mem=1G
echo "$CUDA_VISIBLE_DEVICES $SLURM_GPUS_ON_NODE $SLURM_JOB_GPUS"
srun sh -c 'echo "step: $CUDA_VISIBLE_DEVICES $SLURM_STEP_GPUS"'
