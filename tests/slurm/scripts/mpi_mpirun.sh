#!/bin/bash
#SBATCH -N 2
#SBATCH --ntasks-per-node 2
#SBATCH -p normal
mpirun "$OPENMPI_PROGRAM" | sed 's/ on .*:/:/' > all.txt
mpirun -np 2 --bind-to none "$OPENMPI_PROGRAM" | sed 's/ on .*:/:/' > two.txt
