"""`controlplane.bootstrap()`."""

import atexit
import contextlib
import json
import os
import sys
import threading
from collections.abc import Sequence
from typing import Any, NamedTuple, NoReturn, Self

from controlplane_agents.bootstrap import values
from controlplane_agents.rank.connection import Connection, KeeperConnection
from controlplane_agents.rank.errors import BootstrapError
from controlplane_agents.rank.helpers import is_helper
from controlplane_agents.rank.peers import Peer, Step
from controlplane_schemas import limits, wire

_REQUIRED: Any = object()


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
    """This process in its job. Values are bytes, text or what JSON can hold. Threads and signal handlers share it."""

    def __init__(self, connection: Connection, launch: int, rank: int, node: str) -> None:
        self._connection = connection
        welcome = connection.call("init", launch=launch, rank=rank, helper=is_helper())
        stepmap = welcome["map"]
        self._own = (node, stepmap["places"][stepmap["nodes"].index(node)]["machine"])
        self._parent = welcome["parent"]
        self.peers = Step(stepmap, *self._own)
        """The ranks of its own step."""
        self._steps = {self.peers.id: self.peers}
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

    def spawn(
        self, command: Sequence[str | os.PathLike[str]], ntasks: int = 1, chdir: str | os.PathLike[str] | None = None
    ) -> Step:
        """Start a new step of the job, on its nodes. The job ends when all its steps have."""
        if isinstance(command, str | bytes | os.PathLike):
            raise BootstrapError('the command must be a list of words, such as ["echo", "hello"]')
        argv, cwd = [os.fsdecode(word) for word in command], None if chdir is None else os.fsdecode(chdir)
        return self.step(self._connection.call("spawn", argv=argv, ntasks=ntasks, cwd=cwd)["step"])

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
        peer = None if source is None else self._peer(source)
        sender = {"node": peer.node, "step": peer.step, "rank": peer.rank} if peer else {}
        reply = self._connection.call("receive", **sender, tag=tag, wait=_seconds(timeout))
        if peer and reply["outcome"] == "ended":
            raise BootstrapError(f"rank {peer.rank} of step {peer.step} on {peer.node} ended without sending")
        if reply["outcome"] != "ok":
            raise TimeoutError("no such message has come")
        return Message(self.step(reply["step"])[reply["rank"]], reply["tag"], values.decode(reply["data"]))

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


_lock = threading.RLock()  # A signal handler may call bootstrap() in the middle of bootstrap().
_current: Rank | None = None


def _renew_lock() -> None:
    """The thread that held it is not in the child."""
    global _lock
    _lock = threading.RLock()


os.register_at_fork(after_in_child=_renew_lock)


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
