#!/bin/bash
#SBATCH -N 1 -n 2 --gpus=2
for name in a b; do
    srun --exact -n 1 --gpus=1 sh -c "echo \$CUDA_VISIBLE_DEVICES; touch $name; until [ -e a -a -e b ]; do sleep 0.05; done" &
done
wait
