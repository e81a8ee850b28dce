"""Answers clients' requests for output and their offers of input, holding each until it can be served."""

import asyncio
from collections.abc import Callable
from typing import Any, NamedTuple

from controlplane_agents.keeper import spool
from controlplane_agents.keeper.feed import Feed
from controlplane_agents.keeper.output import Output
from controlplane_agents.keeper.readers import Readers
from controlplane_schemas.timing import HOLD_SECONDS
from controlplane_schemas.wire import Event, error_reply


class _Request(NamedTuple):
    event: Any
    cluster: str
    reply: Callable[[Event], None]


class Streams:
    def __init__(self, readers: Readers) -> None:
        self._readers = readers
        self._loop = asyncio.get_running_loop()
        self._outputs: dict[int, Output] = {}
        self._feeds: dict[int, Feed] = {}
        self._held: dict[int, dict[str, tuple[_Request, asyncio.TimerHandle]]] = {}
        self._stirred: set[int] = set()

    def open_output(self, cluster: str, allocation: int, step: int, attached: bool) -> Output:
        if allocation not in self._outputs:
            writer = spool.SpoolWriter(spool.spool_path(cluster, allocation), resume=step > 0)
            self._outputs[allocation] = Output(self._readers, writer, attached, lambda: self._stir(allocation))
        output = self._outputs[allocation]
        output.users += 1
        return output

    def close_output(self, allocation: int) -> None:
        output = self._outputs[allocation]
        output.users -= 1
        if not output.users:
            self._outputs.pop(allocation).close()

    def open_feed(self, allocation: int) -> Feed:
        feed = self._feeds[allocation] = Feed(lambda: self._stir(allocation))
        self._stir(allocation)
        return feed

    def forget_feed(self, allocation: int) -> None:
        del self._feeds[allocation]

    def serve(self, event: Any, cluster: str, reply: Callable[[Event], None]) -> None:
        request, allocation = _Request(event, cluster, reply), event["allocation"]
        if event.get("paces") and allocation in self._outputs:
            self._outputs[allocation].acknowledge(event["offset"])
        self._release(allocation, event["id"])
        if not self._answer(request, may_hold=True):
            timer = self._loop.call_later(HOLD_SECONDS, self._expire, request)
            self._held.setdefault(allocation, {})[event["id"]] = (request, timer)

    def _release(self, allocation: int, request_id: str) -> None:
        held = self._held.get(allocation, {})
        if request_id in held:
            held.pop(request_id)[1].cancel()
            if not held:
                del self._held[allocation]

    def _expire(self, request: _Request) -> None:
        self._release(request.event["allocation"], request.event["id"])
        self._answer(request, may_hold=False)

    def _stir(self, allocation: int) -> None:
        if allocation in self._held:
            if not self._stirred:
                self._loop.call_soon(self._retry)
            self._stirred.add(allocation)

    def _retry(self) -> None:
        stirred, self._stirred = self._stirred, set()
        for allocation in stirred:
            for request, _ in list(self._held.get(allocation, {}).values()):
                if self._answer(request, may_hold=True):
                    self._release(allocation, request.event["id"])

    def _answer(self, request: _Request, may_hold: bool) -> bool:
        event = request.event
        if event["type"] == "input.write":
            feed = self._feeds.get(event["allocation"])
            state = feed.offer(event) if feed else "busy"
            if state == "busy" and may_hold:
                return False
            request.reply({"type": "reply.written", "to": event["id"], "state": state})
            return True
        try:
            piece = spool.read(spool.spool_path(request.cluster, event["allocation"]), event["offset"], event["limit"])
        except OSError as error:
            request.reply(error_reply(event["id"], "unreadable", f"cannot read the output: {error.strerror}"))
            return True
        if may_hold and event.get("hold") and not piece.data:
            return False
        output = self._outputs.get(event["allocation"])
        so_far = {"end": output.spool.end} if output else {}
        request.reply({"type": "reply.output", "to": event["id"], **piece._asdict(), **so_far})
        return True
