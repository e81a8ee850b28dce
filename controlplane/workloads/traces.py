"""Reads SimGrid's time-independent traces: an index file, and a file of actions for each rank."""

import os

from controlplane.workloads.faults import Faults, InvalidWorkload, fault, quoted
from controlplane.workloads.model import MAX_AMOUNT, Action, Trace
from controlplane.workloads.platform import Platform
from controlplane.workloads.smpi import trace_seconds
from controlplane.workloads.text import MAX_BYTES, lines_of, read_bytes, text_of
from controlplane_schemas.limits import MIB

_TYPE_BYTES = (8, 4, 1, 2, 8, 4, 1, 8, 1, 1, 2, 4, 8, 8, 16, 4, 1, 1, 2, 4, 8, 1, 2, 4, 8, 8, 16, 32, 8, 8, 8, 16, 16)
"""By SimGrid's code for the datatype, on a 64-bit machine."""
_WITHOUT_EFFECT = ("init", "comm_size", "comm_split", "comm_dup", "location", "test")
_MESSAGES = ("send", "isend", "recv", "irecv")

Line = tuple[int, str, list[str]]
"""Its number, its action, and the arguments."""


class _BadLine(Exception):
    pass


class TraceReader:
    """Reads each trace of a document once."""

    def __init__(self, folder: str, faults: Faults) -> None:
        self._folder = folder
        self._faults = faults
        self._traces: dict[str, Trace | None] = {}
        self._bytes_left = MAX_BYTES

    def read(self, index: str, place: str) -> Trace | None:
        path = os.path.normpath(os.path.join(self._folder, index))
        if path not in self._traces:
            try:
                self._traces[path] = self._trace(path)
            except InvalidWorkload as error:
                self._traces[path] = None
                for each in error.faults:
                    self._faults.add(place, each)
        return self._traces[path]

    def _lines(self, path: str) -> list[str]:
        if not os.path.isfile(path):
            raise fault(path, "there is no such file")
        text = text_of(read_bytes(path), path)
        self._bytes_left -= len(text)
        if self._bytes_left < 0:
            raise fault(path, f"with it, the workload's traces hold more than the limit of {MAX_BYTES // MIB} MiB")
        return lines_of(text, path)

    def _trace(self, index: str) -> Trace:
        names = filter(None, map(str.strip, self._lines(index)))
        files = tuple(os.path.join(os.path.dirname(index), name) for name in names)
        if not files:
            raise fault(index, "it lists no file of actions")
        with Faults() as faults:
            ranks = [_split(self._lines(path), rank, path, faults) for rank, path in enumerate(files)]
            tagged = not any(_is_from_before_tags(line) for lines in ranks for line in lines)
            actions = tuple(
                _RankReader(rank, len(files), tagged).actions(lines, files[rank], faults)
                for rank, lines in enumerate(ranks)
            )
        trace = Trace(files, actions)
        trace_seconds(trace, range(len(files)), Platform())  # Finds ranks that would wait for ever.
        return trace


def _split(lines: list[str], rank: int, path: str, faults: Faults) -> list[Line]:
    found = []
    for number, line in enumerate(lines, 1):
        words = line.partition("#")[0].lower().split()
        if len(words) > 1 and words[0].removeprefix("p") == str(rank):
            found.append((number, words[1], words[2:]))
        elif words:
            faults.add(f"{path}:{number}", f"a line of rank {rank} is `{rank} ACTION ...`, not {quoted(line)}")
    return found


def _is_from_before_tags(line: Line) -> bool:
    _, name, arguments = line
    return (name in _MESSAGES and len(arguments) == 2) or (name == "wait" and not arguments)


class _RankReader:
    def __init__(self, rank: int, ranks: int, tagged: bool) -> None:
        self._rank, self._ranks, self._tagged = rank, ranks, tagged
        self._default_bytes = 1
        self._numbers: list[float] = []

    def actions(self, lines: list[Line], path: str, faults: Faults) -> tuple[Action, ...]:
        actions = []
        for number, name, arguments in lines:
            if name == "init" and arguments:
                self._default_bytes = _TYPE_BYTES[0]
            if name in _WITHOUT_EFFECT:
                continue
            try:
                self._numbers = [*map(float, arguments)]
                if not sum(map(abs, self._numbers)) <= MAX_AMOUNT:
                    raise ValueError
                actions.append(self._action(name, number))
            except ValueError:
                faults.add(
                    f"{path}:{number}", f"{quoted(name)} takes finite numbers, not {quoted(' '.join(arguments))}"
                )
            except IndexError:
                faults.add(f"{path}:{number}", f"{name} has too few arguments")
            except _BadLine as error:
                faults.add(f"{path}:{number}", str(error))
        return tuple(actions)

    def _amount(self, at: int) -> float:
        if self._numbers[at] < 0:
            raise _BadLine(f"argument {at + 1} is negative")
        return self._numbers[at]

    def _bytes(self, at: int, type_at: int) -> float:
        if type_at >= len(self._numbers):
            return self._amount(at) * self._default_bytes
        if (code := self._numbers[type_at]) not in range(len(_TYPE_BYTES)):
            raise _BadLine(f"the size of datatype {code:g} is not known")
        return self._amount(at) * _TYPE_BYTES[int(code)]

    def _bytes_for_others(self, first: int, type_at: int) -> float:
        """From a list with a count for each rank."""
        return sum(self._bytes(first + rank, type_at) for rank in range(self._ranks) if rank != self._rank)

    def _is_root(self, at: int) -> bool:
        return self._rank == (self._peer(at) if at < len(self._numbers) else 0)

    def _peer(self, at: int) -> int:
        if self._numbers[at] not in range(self._ranks):
            raise _BadLine(f"there is no rank {self._numbers[at]:g} among {self._ranks}")
        return int(self._numbers[at])

    def _message(self, name: str, line: int) -> Action:
        tag, count_at = (int(self._numbers[1]), 2) if self._tagged else (0, 1)
        if name.endswith("send"):
            return Action(name, line, sent=self._bytes(count_at, count_at + 1), route=(self._rank, self._peer(0), tag))
        source = int(self._numbers[0]) if self._numbers[0] < 0 else self._peer(0)
        return Action(name, line, route=(source, self._rank, tag))

    def _action(self, name: str, line: int) -> Action:
        numbers, ranks = self._numbers, self._ranks
        others = ranks - 1
        sent = received = flops = 0.0
        match name:
            case "send" | "isend" | "recv" | "irecv":
                return self._message(name, line)
            case "wait" if numbers:
                return Action(name, line, route=(int(numbers[0]), int(numbers[1]), int(numbers[2])))
            case "sleep":
                return Action(name, line, seconds=self._amount(0))
            case "compute" | "m_usage":  # The fraction of a node in use changes its power, not its pace.
                return Action("compute", line, flops=self._amount(int(name == "m_usage")))
            case "wait" | "waitall" | "barrier" | "finalize":
                pass
            case "bcast":
                sent = self._bytes(0, 2)
            case "reduce" | "allreduce":
                sent, flops = self._bytes(0, 3 if name == "reduce" else 2), self._amount(1)
            case "alltoall" | "allgather":
                sent = received = others * self._bytes(0, 2)
            case "gather" | "gatherv" | "scatter" | "scatterv":
                return self._rooted(name, line)
            case "allgatherv":
                sent, received = others * self._bytes(0, 1 + ranks), self._bytes_for_others(1, 1 + ranks)
            case "alltoallv":
                sent = self._bytes_for_others(1, 2 + 2 * ranks)
                received = self._bytes_for_others(2 + ranks, 3 + 2 * ranks)
            case "reducescatter":
                sent, received = self._bytes_for_others(0, 1 + ranks), others * self._bytes(self._rank, 1 + ranks)
                flops = self._amount(ranks)
            case _:
                raise _BadLine(f"the action {quoted(name)} is not modelled")
        return Action(name, line, flops, 0.0, sent, received)

    def _rooted(self, name: str, line: int) -> Action:
        """The counts to send come first, then those to receive, the root, and the two datatypes."""
        listed, gathers = name.endswith("v"), name.startswith("gather")
        root_at = self._ranks + 1 if listed else 2
        is_root = self._is_root(root_at)
        sends = is_root != gathers
        at = 0 if sends else 1 if gathers else root_at - 1
        type_at = root_at + (1 if sends else 2)
        if is_root:
            size = self._bytes_for_others(at, type_at) if listed else (self._ranks - 1) * self._bytes(at, type_at)
        else:
            size = self._bytes(at, type_at)
        return Action(name, line, sent=size) if sends else Action(name, line, received=size)
