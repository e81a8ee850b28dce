"""The contract between components: events, their routes, their encoding and their validation."""
