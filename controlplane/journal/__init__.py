"""Copies the manager's store to its standbys, and settles which of them may lead."""
