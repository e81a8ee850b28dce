"""The plumbing that joins a core to a Bus or a socket."""
