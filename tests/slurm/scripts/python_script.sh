#!/usr/bin/env python3
#SBATCH --cpus-per-task 2
#SBATCH --mem-per-cpu=300M
#SBATCH --output=result-%j.txt
import os

print([os.environ[f"SLURM_{name}"] for name in ("CPUS_PER_TASK", "MEM_PER_CPU", "JOB_NAME", "JOB_CPUS_PER_NODE")])
print("SLURM_NTASKS" in os.environ)
