"""The parent of one user's tasks on one node. It outlives the agent, and imports no broker library."""
