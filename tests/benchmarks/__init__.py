"""Run one from the tests folder, as `python -m benchmarks.jobs`."""
