"""`controlplane.bootstrap()`."""

import atexit
import contextlib
import json
import os
import sys
import threading
import time
from collections.abc import Sequence
from typing import Any, NamedTuple, NoReturn, Self

from controlplane_agents.bootstrap import values
from controlplane_agents.rank.connection import Connection, KeeperConnection
from controlplane_agents.rank.errors import BootstrapError
from controlplane_agents.rank.peers import Peer, Step
from controlplane_schemas import limits, wire

_REQUIRED: Any = object()
_WATCH_AFTER_SECONDS = 0.1


class Message(NamedTuple):
    source: Peer
    tag: int
    value: Any


def _encoded(value: Any) -> bytes:
    data = values.encode(value)
    if len(data) > limits.MAX_LETTER_BYTES + 1:
        raise BootstrapError(f"the value takes {len(data) - 1:,} bytes, and the limit is {limits.MAX_LETTER_BYTES:,}")
    return data


def _seconds(timeout: float | None) -> float:
    return limits.MAX_SECONDS if timeout is None else max(0, min(timeout, limits.MAX_SECONDS))


class Rank:
    """This process in its job. Values may be bytes, text or anything that JSON can hold. Threads may share it."""

    def __init__(self, connection: Connection, launch: int, rank: int, node: str) -> None:
        self._connection = connection
        welcome = connection.call("init", launch=launch, rank=rank)
        stepmap = welcome["map"]
        self._own = (node, stepmap["places"][stepmap["nodes"].index(node)]["machine"])
        self._parent = welcome["parent"]
        self.peers = Step(stepmap, *self._own)
        """The ranks of its own step."""
        self._steps = {self.peers.id: self.peers}
        self._listening = False
        self._watches: dict[tuple[int, int], int] = {}
        me = self.peers[rank]
        self.job_id: int = welcome["job"]
        self.step_id = me.step
        self.key = self.peers.key
        self.rank = rank
        self.size = len(self.peers)
        self.app_number = me.app_number
        self.local_rank = me.local_rank
        self.node_rank = me.node_rank
        self.node_index = me.node_index
        self.node = me.node
        self.host = me.host
        self.address = me.address
        self.local_ranks = self.peers.ranks_by_node[node]

    def __repr__(self) -> str:
        return f"<rank {self.rank} of {self.size} in step {self.job_id}.{self.step_id} on {self.node}>"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.finalize()

    @property
    def is_open(self) -> bool:
        return self._connection.is_own and not self._connection.closed

    @property
    def parent(self) -> Peer | None:
        """The rank that spawned this step."""
        return self.step(self._parent[0])[self._parent[1]] if self._parent else None

    def step(self, step_id: int, timeout: float | None = None) -> Step:
        """The ranks of any step of the job, once it has started."""
        if step_id not in self._steps:
            reply = self._connection.call("map", step=step_id, wait=_seconds(timeout))
            if reply["outcome"] != "ok":
                raise TimeoutError(f"the job has not started a step {step_id}")
            self._steps[step_id] = Step(json.loads(reply["data"]), *self._own)
        return self._steps[step_id]

    def spawn(self, command: Sequence[str | os.PathLike[str]], ntasks: int = 1, chdir: str | None = None) -> Step:
        """Start a new step of the job, on its nodes. The job ends when all its steps have."""
        if isinstance(command, str):
            raise BootstrapError('the command must be a list of words, such as ["echo", "hello"]')
        argv = [os.fspath(word) for word in command]
        return self.step(self._connection.call("spawn", argv=argv, ntasks=ntasks, cwd=chdir)["step"])

    def put(self, key: str, value: Any) -> None:
        """The ranks of this step can get it after the next fence."""
        self._connection.call("put", key=key, data=_encoded(value))

    def get(self, key: str, rank: int | None = None, default: Any = _REQUIRED) -> Any:
        """What `rank` put before the last fence; by default, the lowest rank that put this key."""
        reply = self._connection.call("get", key=key, rank=rank)
        if reply["outcome"] == "ok":
            return values.decode(reply["data"])
        if default is _REQUIRED:
            raise KeyError(f"{'no rank' if rank is None else f'rank {rank} never'} put {key!r} before a fence")
        return default

    def fence(self) -> None:
        """Wait for every rank of this step."""
        self._connection.call("fence")

    def allgather(self, value: Any) -> list[Any]:
        """A fence that gives every rank the values of all, in rank order."""
        reply = self._connection.call("allgather", data=_encoded(value))
        return [values.decode(each) for each in wire.split(reply["data"], reply["sizes"])]

    def publish(self, name: str, value: Any, replace: bool = False) -> None:
        """Every step of the job can look it up at once, until the job ends."""
        outcome = self._connection.call("publish", key=name, data=_encoded(value), replace=replace)["outcome"]
        if outcome != "ok":
            why = "it is published already; pass replace=True" if outcome == "exists" else "the job's names are full"
            raise BootstrapError(f"cannot publish {name!r}: {why}")

    def lookup(self, name: str, timeout: float | None = None) -> Any:
        """Waits until the name is published, or raises TimeoutError."""
        reply = self._connection.call("lookup", key=name, wait=_seconds(timeout))
        if reply["outcome"] != "ok":
            raise TimeoutError(f"nobody has published {name!r}")
        return values.decode(reply["data"])

    def unpublish(self, name: str) -> bool:
        """Whether it had been published."""
        return bool(self._connection.call("unpublish", key=name)["outcome"] == "ok")

    def _peer(self, who: int | Peer) -> Peer:
        return who if isinstance(who, Peer) else self.peers[who]

    def send(self, to: int | Peer, value: Any, tag: int = 0) -> None:
        """It arrives once, and in order with this rank's other messages to that one. This does not wait for that."""
        peer = self._peer(to)
        self._connection.call("send", node=peer.node, step=peer.step, rank=peer.rank, tag=tag, data=_encoded(value))

    def receive(
        self, source: int | Peer | None = None, tag: int | None = None, timeout: float | None = None
    ) -> Message:
        """The oldest message that matches. Raises BootstrapError if `source` has ended without sending one."""
        connection, peer, began = self._connection, None if source is None else self._peer(source), time.monotonic()
        if not self._listening:
            connection.call("listen")
            self._listening = True
        with connection.changed:
            while (found := self._take_message(peer, tag)) is None:
                waited = time.monotonic() - began
                if connection.closed:
                    raise BootstrapError("this rank has finalized")
                if peer and self._watches.get(peer[:2]) in connection.replies:
                    raise BootstrapError(f"rank {peer.rank} of step {peer.step} on {peer.node} ended without sending")
                if waited >= _seconds(timeout):
                    raise TimeoutError("no such message has come")
                if peer and peer[:2] not in self._watches and waited >= _WATCH_AFTER_SECONDS:
                    self._watches[peer[:2]] = connection.start("watch", node=peer.node, step=peer.step, rank=peer.rank)
                soon = peer and peer[:2] not in self._watches
                connection.changed.wait(min(_seconds(timeout) - waited, _WATCH_AFTER_SECONDS if soon else 3600))
        (step, rank, found_tag), data = found
        return Message(self.step(step)[rank], found_tag, values.decode(data))

    def _take_message(self, peer: Peer | None, tag: int | None) -> tuple[tuple[int, int, int], bytes] | None:
        inbox = self._connection.inbox
        exact = [(*peer[:2], tag)] if peer and tag is not None else None
        keys = (
            key
            for key in exact or inbox
            if key in inbox and tag in (None, key[2]) and (not peer or key[:2] == peer[:2])
        )
        oldest = min(keys, key=lambda key: inbox[key][0][0], default=None)
        if oldest is None:
            return None
        _, data = inbox[oldest].popleft()
        if not inbox[oldest]:
            del inbox[oldest]
        return oldest, data

    def finalize(self) -> None:
        """It happens at a normal exit anyway."""
        if self.is_open:
            self._connection.call("finalize")
            self._connection.close()

    def abort(self, code: int = 1, message: str = "") -> NoReturn:
        """End the whole job, with this exit code and message."""
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(OSError, ValueError, AttributeError):
                stream.flush()
        self._connection.call("abort", code=int(code), message=str(message)[:1000])
        os._exit(code & 0xFF or 1)


_lock = threading.Lock()
_current: Rank | None = None


def bootstrap() -> Rank:
    """This process's place in its job; outside one, rank 0 of 1. Each call gives the same object until it finalizes."""
    global _current
    with _lock:
        if _current is None or not _current.is_open:
            _current = _join()
            atexit.register(_current.finalize)
        return _current


def _join() -> Rank:
    if "CPLANE_TASK" in os.environ:
        token, _, launch = os.environ["CPLANE_TASK"].partition(".")
        return Rank(KeeperConnection(token), int(launch), int(os.environ["CPLANE_RANK"]), os.environ["CPLANE_NODE"])
    from controlplane_agents.rank.alone import AloneConnection

    connection = AloneConnection()
    return Rank(connection, 0, 0, connection.node)
