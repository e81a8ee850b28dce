"""The device controller. It keeps no store: the manager has the topology, and the nodes have the states."""
