"""Topology files, and the devices that they expand to. Nothing here touches the cluster."""
