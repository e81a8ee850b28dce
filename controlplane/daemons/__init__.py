"""Puts components together into processes."""
