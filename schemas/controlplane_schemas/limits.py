"""Stated limits. Input past one of them is refused with its number."""

KIB = 1 << 10
MIB = 1 << 20

MAX_MESSAGE_BYTES = 15 * MIB  # RabbitMQ 4 closes the channel above 16 MiB.
MAX_COMMAND_BYTES = 3 * MIB  # Escaping can triple it on its way to a node.
MAX_FENCE_BYTES = 12 * MIB
MAX_LETTER_BYTES = 8 * MIB
MAX_CHUNK_BYTES = 1 * MIB
BATCH_BYTES = 1 * MIB

MAX_JOBS_A_COMMAND = 250
MAX_TASKS = 1_000_000
MAX_TASKS_PER_NODE = 4096
MAX_STEPS = 40_000
MAX_STEP_BYTES = 2 * MIB  # Its arguments, and what it changes of the job's environment.
MAX_SCRIPT_BYTES = 2 * MIB
MAX_DEVICES = 100_000
MAX_SOCKETS = 1_000_000  # In a topology, with each connection counted as one more.
MAX_PROGRAMS = 1024
MAX_NODES = 100_000
MAX_CPUS = 1_000_000
MAX_MEMORY_MIB = 1 << 30
MAX_GPUS = 1_000_000
MAX_RETRIES = 1000
MAX_DEPENDENCIES = 10_000
MAX_LINE_LENGTH = 32768
MAX_ARRAY_SIZE = 10_000_000
MAX_NAME_LENGTH = 256
MAX_KEY_LENGTH = 1024
MAX_PATH_LENGTH = 4096
MAX_SECONDS = 10 * 366 * 86400
MAX_INTEGER = 2**53  # Exact in every JSON reader and in SQLite.
