"""Steps that a job starts inside its allocation, and what a Slurm script expects to find there."""
