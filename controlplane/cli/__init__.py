"""The `cplane` command."""
