import sys

from controlplane_agents.devices.fairmq.adapter import Adapter

if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit("usage: python -m controlplane_agents.devices.fairmq PROGRAM [ARG...]")
    Adapter(sys.argv[1:]).serve()
