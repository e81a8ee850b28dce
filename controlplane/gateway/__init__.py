"""Bridges a Unix socket to the bus, so that a command needs neither a password nor a broker library."""
