#!/bin/bash
#SBATCH -n 2 -N 1 --mem=1G
srun --mem=500M sh -c 'touch began; until [ -e seen ]; do sleep 0.05; done; echo "work $SLURM_PROCID"' &
until [ -e began ]; do sleep 0.05; done
srun --overlap -n 1 --mem=500M sh -c 'echo monitor; touch seen'
wait
