#!/bin/bash
#SBATCH --output=%x.out --job-name=first
good=$(sbatch --parsable -J good -o good.out --dependency=afterok:"$SLURM_JOB_ID" --wrap 'cat made.txt; exit 2')
sbatch -J last -o last.out -d afternotok:"$good" --wrap 'cat good.out' | cut -d ' ' -f 1-3
echo "by the first" > made.txt
