"""The PMI-1 wire protocol, which MPICH and its relatives speak: one line in, one line out."""

import itertools
import re
from collections.abc import Callable

from controlplane_agents.bootstrap import values
from controlplane_agents.bootstrap.host import RankError
from controlplane_agents.bootstrap.names import Done
from controlplane_agents.bootstrap.pmi1_spawn import SpawnReader, SpawnRequest
from controlplane_agents.bootstrap.step import Bootstrap
from controlplane_agents.bootstrap.stepmap import user_name
from controlplane_schemas.limits import MAX_KEY_LENGTH

MAX_LINE_BYTES = 65536
_MAX_KEY = 64
_MAX_VALUE = 1024
_LONGEST_MAPPING = 960  # The whole reply must fit in MPICH's 1024-byte line.
_FIELD = re.compile(r"([^ =]+)=([^ ]*)")
_TO_END_OF_LINE = re.compile(r" (value|message|error_msg|port)=(.*)")
_SERVICE = re.compile(r" service=(.*)")


def process_mapping(positions: list[int]) -> str | None:
    """Each rank's node as blocks of (first node, node count, ranks on each), which the reader repeats as needed."""
    blocks: list[list[int]] = []
    for node, run in itertools.groupby(positions):
        ranks = len(list(run))
        if blocks and blocks[-1][2] == ranks and blocks[-1][0] + blocks[-1][1] == node:
            blocks[-1][1] += 1
        else:
            blocks.append([node, 1, ranks])
    first, last = blocks[0], blocks[-1]
    if all(block == first for block in blocks[:-1]) and last[::2] == first[::2] and last[1] <= first[1]:
        blocks = [first]
    text = f"(vector,{','.join(f'({node},{count},{ranks})' for node, count, ranks in blocks)})"
    return text if len(text) <= _LONGEST_MAPPING else None


def parse(line: str) -> dict[str, str]:
    """Values may hold `=`. A service's name, and the values that end a line, may hold spaces too."""
    late: dict[str, str] = {}
    if not line.startswith(("cmd=lookup_name", "cmd=unpublish_name")) and (tail := _TO_END_OF_LINE.search(line)):
        line, late[tail[1]] = line[: tail.start()], tail[2]
    if service := _SERVICE.search(line):
        line, late["service"] = line[: service.start()], service[1]
    return {**dict(_FIELD.findall(line)), **late}


class Pmi1Session:
    """One rank's connection."""

    def __init__(self, bootstrap: Bootstrap, rank: int, write: Callable[[bytes], None]) -> None:
        self._bootstrap = bootstrap
        self._layout = bootstrap.layout
        self._rank = rank
        self._write = write
        self._unfinished = b""
        self._broken = False
        self._spawn_reader = SpawnReader()

    def feed(self, data: bytes) -> None:
        if self._broken:
            return
        *lines, self._unfinished = (self._unfinished + data).split(b"\n")
        try:
            if max(map(len, (*lines, self._unfinished))) > MAX_LINE_BYTES:
                raise RankError(f"sent a PMI line of more than {MAX_LINE_BYTES:,} bytes")
            for line in lines:
                self._take(line.decode("latin-1"))
        except RankError as error:
            self._broken = True
            self._bootstrap.reject(self._rank, error)

    def _take(self, line: str) -> None:
        if self._spawn_reader.in_block or line.rstrip() == "mcmd=spawn":
            if request := self._spawn_reader.take(line):
                self._spawn(request)
            return
        fields = parse(line)
        command = fields.get("cmd", "")
        handler = getattr(self, f"_on_{command}", None) if command.isidentifier() else None
        # The line is never quoted whole: MPICH's values can hold raw memory.
        if handler is None:
            what = f"the unknown PMI command {command[:40]!r}" if command else "a PMI line with no cmd="
            raise RankError(f"sent {what}")
        try:
            handler(fields)
        except KeyError as missing:
            raise RankError(f"sent the PMI command {command} without {missing.args[0]}=") from None

    def _reply(self, command: str, rc: int = 0, **fields: object) -> None:
        text = "".join(f" {name}={value}" for name, value in fields.items())
        self._write(f"cmd={command} rc={rc}{text}\n".encode("latin-1", "replace"))

    def _on_init(self, fields: dict[str, str]) -> None:
        supported = fields["pmi_version"] == "1"
        if supported:
            self._bootstrap.initialize(self._rank, "pmi1")
        self._reply("response_to_init", 0 if supported else -1, pmi_version=1, pmi_subversion=1)

    def _on_get_maxes(self, _: dict[str, str]) -> None:
        self._reply("maxes", kvsname_max=256, keylen_max=_MAX_KEY, vallen_max=_MAX_VALUE)

    def _on_get_appnum(self, _: dict[str, str]) -> None:
        self._reply("appnum", appnum=self._layout.app_number(self._rank))

    def _on_get_my_kvsname(self, _: dict[str, str]) -> None:
        self._reply("my_kvsname", kvsname=self._layout.key)

    def _on_get_universe_size(self, _: dict[str, str]) -> None:
        self._reply("universe_size", size=-1)  # Unknown: a spawn takes no CPUs, so there is no bound to give.

    def _on_put(self, fields: dict[str, str]) -> None:
        key, value = fields["key"], fields["value"]
        if fields["kvsname"] != self._layout.key:
            self._reply("put_result", -1, msg="unknown_kvsname")
        elif len(key) > _MAX_KEY or len(value) > _MAX_VALUE:
            self._reply("put_result", -1, msg="key_or_value_too_long")
        else:
            self._bootstrap.put(key, value)
            self._reply("put_result")

    def _on_get(self, fields: dict[str, str]) -> None:
        key, keys = fields["key"], self._bootstrap.keys
        if key == "PMI_process_mapping" and key not in keys and (mapping := process_mapping(self._layout.positions)):
            keys[key] = mapping
        if fields["kvsname"] == self._layout.key and key in keys:
            self._reply("get_result", value=keys[key])
        else:
            self._reply("get_result", -1, msg="key_not_found")

    def _on_barrier_in(self, _: dict[str, str]) -> None:
        self._bootstrap.barrier(self._rank, lambda: self._reply("barrier_out"))

    def _service(self, fields: dict[str, str]) -> str:
        if len(fields["service"]) > MAX_KEY_LENGTH:
            raise RankError(f"used a service name of more than {MAX_KEY_LENGTH:,} bytes")
        return user_name(values.decode(values.TEXT + fields["service"].encode("latin-1")))

    def _result(self, command: str) -> Done:
        return lambda outcome, _: self._reply(command) if outcome == "ok" else self._reply(command, 1, msg=outcome)

    def _on_publish_name(self, fields: dict[str, str]) -> None:
        port = values.TEXT + fields["port"].encode("latin-1")
        self._bootstrap.hub.publish(self._service(fields), port, self._result("publish_result"))

    def _on_unpublish_name(self, fields: dict[str, str]) -> None:
        self._bootstrap.hub.unpublish(self._service(fields), self._result("unpublish_result"))

    def _on_lookup_name(self, fields: dict[str, str]) -> None:
        def answer(outcome: str, value: bytes) -> None:
            if outcome == "ok" and value.startswith(values.TEXT) and b"\n" not in value:
                self._reply("lookup_result", port=value[1:].decode("latin-1"))
            else:
                self._reply("lookup_result", 1, msg="service_not_found")

        self._bootstrap.hub.lookup(self._service(fields), 0, answer)

    def _spawn(self, request: SpawnRequest) -> None:
        try:
            self._bootstrap.spawn(self._rank, *request, lambda _: self._reply("spawn_result"))
        except ValueError as error:
            self._reply("spawn_result", -1, msg=str(error).replace(" ", "_"))

    def _on_finalize(self, _: dict[str, str]) -> None:
        self._bootstrap.finalize(self._rank, "pmi1")
        self._reply("finalize_ack")

    def _on_abort(self, fields: dict[str, str]) -> None:
        code = fields.get("exitcode", "")
        message = fields.get("message") or fields.get("error_msg", "")
        self._bootstrap.abort(self._rank, int(code) if re.fullmatch(r"-?[0-9]{1,18}", code) else 1, message[:1000])
