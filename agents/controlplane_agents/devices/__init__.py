"""Devices: the keeper's record of each, and what runs in a device's own process."""
