"""The adapter that makes a device of an unmodified FairMQ program."""
