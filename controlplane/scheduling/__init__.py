"""Who runs where. It knows requests, nodes and times, and nothing of events or the store."""
