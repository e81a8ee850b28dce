"""Sends standard input to rank 0, one chunk at a time."""

from controlplane.client.follower import Follower
from controlplane.client.session import FOREVER, Call, Session
from controlplane_schemas.limits import MAX_CHUNK_BYTES


class InputSender:
    def __init__(self, session: Session, follower: Follower) -> None:
        self._session = session
        self._follower = follower
        self._unsent = bytearray()
        self._offset = 0
        self._complete = False
        self._closed = False
        self._call: Call | None = None
        self._resize: dict[str, object] = {}

    @property
    def room(self) -> int:
        """How many more bytes it can take now."""
        return 0 if self._complete or self._closed else MAX_CHUNK_BYTES - len(self._unsent)

    def add(self, data: bytes) -> None:
        """Empty `data` is the end of the input."""
        self._unsent += data
        self._complete = not data

    def resize(self, window: dict[str, int]) -> None:
        self._resize = {"window": window}

    def advance(self) -> None:
        call = self._call
        if call and call.done:
            self._call = None
            state = call.reply["state"] if call.reply else "closed"
            if state == "busy":
                self._call = self._session.start(call.request, FOREVER)
            self._closed = state == "closed" or (state == "taken" and call.request["last"])
        job, target = self._follower.job, self._follower.first_rank
        if job and target and not (self._call or self._closed) and (self._unsent or self._complete or self._resize):
            where = {"type": "input.write", "owner": job.owner, "allocation": target[0], "node": target[1]}
            chunk = {"offset": self._offset, "data": bytes(self._unsent), "last": self._complete}
            self._call = self._session.start({**where, **chunk, **self._resize}, FOREVER)
            self._resize = {}
            self._offset += len(self._unsent)
            self._unsent.clear()

    def close(self) -> None:
        if self._call:
            self._session.drop(self._call)
