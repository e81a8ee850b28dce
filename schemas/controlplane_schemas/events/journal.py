"""What the managers say to each other, and copies of the store."""

from typing import Literal, NotRequired, TypedDict

from controlplane_schemas.events.fields import Name, Natural, Reply, Request, Token


class JournalMarker(TypedDict):
    """A would-be leader's first message. Entries of any other term that follow it are void."""

    type: Literal["journal.marker"]
    term: Token


class JournalEntry(TypedDict):
    """One piece of an entry. The pieces' data, joined, is a JSON list of [table, key, row or null]."""

    type: Literal["journal.entry"]
    cluster: Token
    term: Token
    epoch: Natural
    seq: Natural
    after: Token | None
    """The term of the entry before."""
    piece: Natural
    pieces: Natural
    data: bytes


class LastEntry(TypedDict):
    cluster: Token
    term: Token
    epoch: Natural
    seq: Natural


class Progress(Request):
    """What a standby has committed."""

    type: Literal["journal.progress"]
    store: Token
    host: Name
    last: LastEntry | None
    writer: NotRequired[Token | None]
    """The store whose manager wrote that entry."""
    leaving: NotRequired[bool]


class LeadersProgress(Reply):
    type: Literal["reply.progress"]
    last: LastEntry


class ReadStore(Request):
    """A read from offset 0 has a copy made, under a name that the reader chooses."""

    type: Literal["store.read"]
    copy: Token
    offset: Natural


class StoreChunk(Reply):
    type: Literal["reply.store"]
    size: Natural
    data: bytes
