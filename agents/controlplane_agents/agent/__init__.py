"""The node's voice on the bus. It runs no task itself: each user's keeper does."""
