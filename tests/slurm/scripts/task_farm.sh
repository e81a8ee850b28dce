#!/bin/bash
#SBATCH -N 1 -n 1
# There is room for one at a time, so the lock is never taken twice.
for item in 1 2 3; do
    srun -Q --exact -n 1 sh -c "mkdir lock && echo $item && rmdir lock" &
done
wait
