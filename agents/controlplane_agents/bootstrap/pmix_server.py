"""A PMIx server, through libpmix and ctypes. It has a process of its own, because libpmix can crash or hang its host.

It keeps no state about jobs: each upcall goes to the keeper as a numbered message, and ends with the keeper's answer.
"""

import contextlib
import ctypes
import itertools
import os
import re
import socket
from collections.abc import Callable, Iterator, Sequence
from ctypes import POINTER, byref, c_char_p, c_int, c_size_t, c_uint32, c_void_p
from typing import Any

from controlplane_agents.bootstrap import pmix_abi as abi
from controlplane_agents.bootstrap import values
from controlplane_agents.runtime.channel import Channel
from controlplane_schemas import wire

_STATUS = {"ok": abi.SUCCESS, "missing": abi.NOT_FOUND, "exists": abi.DUPLICATE_KEY, "timeout": abi.TIMEOUT}
_LOCAL_RANKS = ("pmix.lrank", "pmix.nrank")
_SCALARS: dict[int, Any] = {
    abi.BOOL: ctypes.c_bool,
    abi.UINT16: ctypes.c_uint16,
    abi.UINT32: c_uint32,
    abi.PROC_RANK: c_uint32,
}
Entry = tuple[str, int, Any]
"""An info's key, type and value."""


class PmixError(Exception):
    pass


class _Unsupported(Exception):
    pass


def _who(proc: Any) -> dict[str, Any]:
    return {"key": proc[0].nspace.decode(), "rank": proc[0].rank}


def _group(procs: Any, count: int) -> dict[str, Any]:
    members = [procs[at] for at in range(count)]
    if len({member.nspace for member in members}) != 1:
        raise _Unsupported
    ranks = sorted({member.rank for member in members})
    return {"key": members[0].nspace.decode(), "ranks": None if abi.WHOLE_STEP in ranks else ranks}


def _strings(array: Any) -> list[str]:
    found = itertools.takewhile(lambda each: each is not None, (array[at] for at in itertools.count())) if array else ()
    return [each.decode(errors="surrogateescape") for each in found]


def _by_key(infos: Any, count: int) -> dict[str, abi.Value]:
    return {infos[at].key.decode(errors="surrogateescape"): infos[at].value for at in range(count)}


def _tagged(value: abi.Value) -> bytes:
    if value.type == abi.STRING:
        return values.TEXT + (value.data.string or b"")
    if value.type == abi.BYTE_OBJECT:
        return values.BYTES + ctypes.string_at(value.data.blob.bytes or 0, value.data.blob.size)
    raise _Unsupported


def _publication(proc: Any, infos: Any, count: int) -> dict[str, Any]:
    given = _by_key(infos, count)
    items = {
        key: _tagged(value) for key, value in given.items() if not key.startswith("pmix.")
    }  # Those are directives.
    once = "pmix.persist" in given and given["pmix.persist"].data.byte == abi.PERSIST_FIRST_READ
    sizes = [*map(len, items.values())]
    return {**_who(proc), "names": [*items], "sizes": sizes, "data": b"".join(items.values()), "once": once}


def _search(proc: Any, keys: Any, infos: Any, count: int) -> dict[str, Any]:
    given = _by_key(infos, count)
    wait = given.get("pmix.wait")
    waits = wait is not None and (wait.type != abi.BOOL or bool(wait.data.byte))
    timeout = given["pmix.timeout"].data.integer if "pmix.timeout" in given else 0
    return {**_who(proc), "names": _strings(keys), "waits": waits, "timeout": timeout}


def _log(proc: Any, infos: Any, count: int, *_: Any) -> dict[str, Any]:
    texts = (value.data.string for value in _by_key(infos, count).values() if value.type == abi.STRING)
    return {**_who(proc), "data": b"".join(filter(None, texts))}


_READERS: dict[str, Callable[..., dict[str, Any]]] = {
    "connected": lambda proc, _: _who(proc),
    "finalized": lambda proc, _: _who(proc),
    "abort": lambda proc, _, code, text, *__: {
        **_who(proc),
        "code": code,
        "text": (text or b"").decode(errors="replace"),
    },
    "fence": lambda procs, count, _, __, data, size: {
        **_group(procs, count),
        "data": ctypes.string_at(data or 0, size),
    },
    "modex": lambda proc, *_: _who(proc),
    "publish": _publication,
    "lookup": _search,
    "unpublish": lambda proc, keys, *_: {**_who(proc), "names": _strings(keys)},
    "log": _log,
    "connect": lambda procs, count, *_: _group(procs, count),
    "disconnect": lambda procs, count, *_: _group(procs, count),
}


def _several_programs(step: dict[str, Any]) -> Iterator[Entry]:
    """Told anything about one rank, libpmix works out nothing about any."""
    apps: list[int] = []
    yield "pmix.job.napps", abi.UINT32, len(step["app_sizes"])
    for app, size in enumerate(step["app_sizes"]):
        about: list[Entry] = [("pmix.appnum", abi.UINT32, app), ("pmix.app.size", abi.UINT32, size)]
        yield "pmix.app.arr", abi.DATA_ARRAY, [*about, ("pmix.aldr", abi.PROC_RANK, len(apps))]
        apps += [app] * size
    for position, (node, ranks) in enumerate(zip(step["nodes"], step["map"], strict=True)):
        place: list[Entry] = [("pmix.nodeid", abi.UINT32, position), ("pmix.hname", abi.STRING, node)]
        for local_rank, rank in enumerate(ranks):
            about = [("pmix.rank", abi.PROC_RANK, rank), ("pmix.appnum", abi.UINT32, apps[rank]), *place]
            yield "pmix.pdata", abi.DATA_ARRAY, [*about, *((key, abi.UINT16, local_rank) for key in _LOCAL_RANKS)]


class PmixServer:
    def __init__(self, library: str, node: str, folder: str, channel: Channel) -> None:
        self._channel = channel
        self._lib = lib = ctypes.CDLL(library, ctypes.RTLD_GLOBAL)  # Its plug-ins take their symbols from it.
        self._libc = ctypes.CDLL(None)
        self._libc.malloc.restype, self._libc.malloc.argtypes = c_void_p, [c_size_t]
        self._libc.free.argtypes = [c_void_p]
        lib.PMIx_Get_version.restype = lib.PMIx_Error_string.restype = c_char_p
        version = re.search(rb"(\d+)\.(\d+)", lib.PMIx_Get_version())
        if version is None or (int(version[1]), int(version[2])) < (4, 2):
            raise PmixError(f"{library} is older than 4.2")
        self.major = int(version[1])
        self._calls: dict[int, tuple[str, Any, int]] = {}
        self._numbers = itertools.count()
        self._on_fetched = abi.ModexFetched(self._fetched)
        self._upcalls = {name: self._upcall(name) for name in abi.UPCALLS}  # C may call them for as long as they live.
        self._table = abi.UpcallTable()
        for name, upcall in self._upcalls.items():
            self._table[abi.UPCALLS[name][0]] = ctypes.cast(upcall, c_void_p)
        settings: list[Entry] = [(key, abi.STRING, folder) for key in ("pmix.srvr.tmpdir", "pmix.sys.tmpdir")]
        with self._infos([*settings, ("pmix.hname", abi.STRING, node), ("pmix.fqdn", abi.BOOL, True)]) as infos:
            self._check(lib.PMIx_server_init(self._table, infos, c_size_t(len(infos))))

    def _check(self, status: int) -> None:
        if status not in (abi.SUCCESS, abi.DONE_AT_ONCE):
            raise PmixError(f"libpmix says {self._lib.PMIx_Error_string(status).decode()}")

    @contextlib.contextmanager
    def _infos(self, entries: Sequence[Entry]) -> Iterator[Any]:
        array = (abi.Info * len(entries))()
        try:
            for info, (key, kind, value) in zip(array, entries, strict=True):
                with contextlib.ExitStack() as nested:
                    if kind == abi.DATA_ARRAY:
                        inner = nested.enter_context(self._infos(value))
                        value = byref(abi.DataArray(abi.INFO, len(inner), ctypes.addressof(inner)))
                    elif kind == abi.STRING:
                        value = value.encode()
                    elif kind != abi.REGEX:
                        value = byref(_SCALARS[kind](value))
                    self._check(self._lib.PMIx_Info_load(byref(info), key.encode(), value, ctypes.c_uint16(kind)))
            yield array
        finally:
            for info in array:
                self._lib.PMIx_Value_destruct(byref(info.value))

    def _upcall(self, name: str) -> Any:
        arguments = abi.UPCALLS[name][1]

        def forward(*given: Any) -> int:
            """On libpmix's thread. An exception would only be printed, and the rank would wait for ever."""
            *details, done, context = given
            try:
                message = _READERS[name](*details)
                number = next(self._numbers)
                self._calls[number] = (name, done, context)
                self._channel.send({"op": name, "call": number, **message})
            except _Unsupported:
                return abi.NOT_SUPPORTED
            except Exception:
                return abi.ERROR
            return abi.SUCCESS

        return ctypes.CFUNCTYPE(c_int, *arguments, c_void_p, c_void_p)(forward)

    def take(self, message: dict[str, Any]) -> None:
        match message["op"]:
            case "open":
                try:
                    self._channel.send({"op": "opened", "key": message["key"], "env": self._open(message)})
                except PmixError as error:
                    self._channel.send({"op": "opened", "key": message["key"], "error": str(error)})
            case "close":
                self._lib.PMIx_server_deregister_nspace(message["key"].encode(), None, None)
            case "fetch":
                proc, number = abi.Proc(message["key"].encode(), message["rank"]), c_void_p(message["call"])
                if status := self._lib.PMIx_server_dmodex_request(byref(proc), self._on_fetched, number):
                    self._fetched(status, None, 0, message["call"])
            case "answer":
                self._answer(message)

    def _open(self, step: dict[str, Any]) -> dict[str, str]:
        lib, name = self._lib, step["key"].encode()
        node_map, rank_map = c_void_p(), c_void_p()
        self._check(lib.PMIx_generate_regex(",".join(step["nodes"]).encode(), byref(node_map)))
        self._check(
            lib.PMIx_generate_ppn(";".join(",".join(map(str, r)) for r in step["map"]).encode(), byref(rank_map))
        )
        entries: list[Entry] = [
            *((key, abi.UINT32, step["size"]) for key in ("pmix.univ.size", "pmix.job.size", "pmix.max.size")),
            *((key, abi.STRING, step["scratch"]) for key in ("pmix.tmpdir", "pmix.nsdir")),
            ("pmix.tdir.rmclean", abi.BOOL, True),
            ("pmix.nmap", abi.REGEX, node_map),
            ("pmix.pmap", abi.REGEX, rank_map),
            *(_several_programs(step) if step["app_sizes"][1:] else ()),
        ]
        with self._infos(entries) as infos:
            self._libc.free(node_map)
            self._libc.free(rank_map)
            self._check(
                lib.PMIx_server_register_nspace(name, len(step["ranks"]), infos, c_size_t(len(infos)), None, None)
            )
        for rank in step["ranks"]:
            self._check(
                lib.PMIx_server_register_client(byref(abi.Proc(name, rank)), os.getuid(), os.getgid(), *[None] * 3)
            )
        block = POINTER(c_char_p)()
        self._check(lib.PMIx_server_setup_fork(byref(abi.Proc(name, step["ranks"][0])), byref(block)))
        settings = _strings(block)
        for address in ctypes.cast(block, POINTER(c_void_p))[: len(settings)]:
            self._libc.free(address)
        self._libc.free(block)
        return dict(setting.split("=", 1) for setting in settings)

    def _fetched(self, status: int, data: int | None, size: int, number: int | None) -> None:
        outcome = "missing" if status else "ok"
        self._channel.send(
            {"op": "fetched", "call": number, "outcome": outcome, "data": ctypes.string_at(data or 0, size)}
        )

    def _answer(self, answer: dict[str, Any]) -> None:
        name, done, context = self._calls.pop(answer["call"])
        done_type, status, data = abi.UPCALLS[name][2], _STATUS.get(answer["outcome"], abi.ERROR), answer["data"]
        if not done:
            return
        if done_type is abi.ModexDone:
            copy = self._libc.malloc(len(data) + 1)  # libpmix reads it later, on its own thread, and then frees it.
            ctypes.memmove(copy, data, len(data))
            done_type(done)(status, copy, len(data), context, ctypes.cast(self._libc.free, c_void_p), copy)
        elif done_type is abi.LookupDone:
            found = wire.split(data, answer.get("sizes", ()))
            array, bodies = (abi.Published * len(found))(), [ctypes.create_string_buffer(each[1:]) for each in found]
            for item, key, tagged, body in zip(array, answer.get("names", ()), found, bodies, strict=True):
                item.proc, item.key = abi.Proc(answer["key"].encode(), 0), key.encode(errors="surrogateescape")
                item.value.type = abi.BYTE_OBJECT if tagged.startswith(values.BYTES) else abi.STRING
                item.value.data.blob = abi.ByteObject(ctypes.addressof(body), len(tagged) - 1)
            done_type(done)(status, array, len(found), context)
        else:
            done_type(done)(status, context)


def _listeners() -> list[int]:
    found = []
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        with contextlib.suppress(OSError), socket.fromfd(descriptor, socket.AF_INET, socket.SOCK_STREAM) as candidate:
            if candidate.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN):
                found.append(descriptor)
    return found


def serve(library: str, node: str, folder: str, connection: socket.socket, legacy: socket.socket) -> None:
    """Until the keeper hangs up. It never finalizes libpmix, which can block."""
    channel = Channel(connection)
    # The other stores keep each job in shared memory, in a form that varies by release.
    os.environ.update(PMIX_MCA_gds="hash")
    try:
        server = PmixServer(library, node, folder, channel)
    except (OSError, AttributeError, PmixError) as error:
        channel.send({"op": "failed", "error": str(error)})
        return
    # While it waits in that socket, the port stays open after a crash, and a late rank is not told that it is alone.
    socket.send_fds(legacy, [b"."], _listeners()[:1])
    channel.send({"op": "ready", "major": server.major})
    for message in channel:
        server.take(message)
