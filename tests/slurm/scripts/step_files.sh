#!/bin/bash
#SBATCH -N 2 --ntasks-per-node=1
srun -o 'task-%s-%t.out' -e 'node-%n.err' sh -c 'echo "out $SLURM_PROCID"; echo "err $SLURM_PROCID" >&2'
srun -o '%J.out' -N 1 -n 1 echo second
echo "captured: $(srun -N 1 -n 1 -r 1 sh -c 'echo $SLURMD_NODENAME')"
srun -l sh <<'END'
echo "from stdin on $SLURMD_NODENAME"
END
seq 3 | srun -i 0 -l sh -c '[ $SLURM_PROCID = 1 ] || wc -l'
