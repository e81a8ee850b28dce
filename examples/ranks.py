"""Python ranks that find each other: cplane run -n 4 python examples/ranks.py"""

import controlplane

me = controlplane.bootstrap()
total = sum(me.allgather(me.rank))
me.send((me.rank + 1) % me.size, f"greetings from {me.node}")
message = me.receive()
print(f"rank {me.rank} of {me.size}: sum {total}; rank {message.source.rank} sends {message.value}")
