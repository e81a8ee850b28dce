"""Tells the ranks of a parallel program who they are, and lets them find each other."""
