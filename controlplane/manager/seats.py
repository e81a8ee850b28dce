"""Which of a node's CPUs and GPUs each slot has. The scheduler only counts them."""

from controlplane.scheduling.placement import Placement, Shape

_MOST_CPUS_TO_PIN = 4096
Seating = dict[str, tuple[list[int], list[int]]]
"""By node: the numbers of its CPUs, and of its GPUs."""


def _lowest_clear_bits(mask: int, count: int) -> list[int]:
    found = []
    for _ in range(count):
        bit = ~mask & (mask + 1)
        found.append(bit.bit_length() - 1)
        mask |= bit
    return found


class Seats:
    def __init__(self) -> None:
        self._taken: dict[str, list[int]] = {}

    def choose(self, shape: Shape, placement: Placement) -> Seating:
        seating: Seating = {}
        for share in placement:
            cpus, gpus = self._taken.get(share.node, (0, 0))
            pinned = share.cpus if share.tasks * shape.cpus_per_task <= share.cpus <= _MOST_CPUS_TO_PIN else 0
            seating[share.node] = (_lowest_clear_bits(cpus, pinned), _lowest_clear_bits(gpus, share.gpus))
        return seating

    def flip(self, seating: Seating) -> None:
        """Take them, or give them back."""
        for node, kinds in seating.items():
            masks = self._taken.setdefault(node, [0, 0])
            for kind, numbers in enumerate(kinds):
                masks[kind] ^= sum(1 << number for number in numbers)
