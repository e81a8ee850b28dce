#!/bin/bash
#SBATCH --nodes=2 --ntasks-per-node=1 --gpus-per-node=2
nodes=($(scontrol show hostnames "$SLURM_JOB_NODELIST"))
echo "head ${nodes[0]} of ${#nodes[@]}, $SLURM_GPUS_PER_NODE GPUs each"
srun sh -c 'echo "node rank $SLURM_NODEID of $SLURM_NNODES sees $CUDA_VISIBLE_DEVICES"'
srun --nodes=1 --ntasks=1 -w "${nodes[1]}" sh -c 'echo "worker on $SLURMD_NODENAME"'
