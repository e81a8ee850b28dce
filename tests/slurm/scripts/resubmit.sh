#!/bin/bash
#SBATCH --job-name=again --dependency=singleton
#SBATCH --output=rounds.out --open-mode=append
round=${1:-1}
[ "$round" = 3 ] || sbatch --quiet "$0" $((round + 1)) > /dev/null
echo "round $round after $(wc -l < rounds.out)"
