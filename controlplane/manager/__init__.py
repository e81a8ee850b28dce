"""The process manager. `core` decides, `service` carries its decisions out."""
