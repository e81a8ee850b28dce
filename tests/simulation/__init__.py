"""The real managers and agent cores, under seeded faults, in virtual time. `python -m simulation SEED` replays one."""
