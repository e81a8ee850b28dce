"""Batch scripts of the usual kinds, and what a real Slurm made of each."""
