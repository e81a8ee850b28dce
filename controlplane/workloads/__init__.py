"""Workloads: read and check them, simulate them, replay them on a cluster, and export its history as one."""
