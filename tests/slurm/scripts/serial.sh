#!/bin/bash
#SBATCH --job-name=serial       # shown in the queue
#SBATCH --ntasks=1
#SBATCH --mem=500mb
#SBATCH --time=00:05:00
#SBATCH --mail-type=END,FAIL
#SBATCH --mail-user=someone@example.org
#SBATCH --account=physics

cd "$SLURM_SUBMIT_DIR"
echo "$SLURM_JOB_NAME is job $SLURM_JOB_ID, for $SLURM_JOB_ACCOUNT, in $SLURM_JOB_PARTITION"
echo "tasks $SLURM_NTASKS, nodes $SLURM_JOB_NUM_NODES, CPUs $SLURM_CPUS_ON_NODE, MiB $SLURM_MEM_PER_NODE"
echo "arguments $#: $1|$2"
echo "stderr goes to the same file" >&2
