class BootstrapError(RuntimeError):
    """A request to the job's bootstrap cannot be met. The message says why."""
