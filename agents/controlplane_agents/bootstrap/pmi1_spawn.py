"""PMI-1's spawn request, which takes a block of lines for each program."""

from typing import NamedTuple

from controlplane_agents.bootstrap.host import RankError
from controlplane_agents.bootstrap.step import MAX_SPAWN_BYTES
from controlplane_schemas.events.jobs import Program


class SpawnRequest(NamedTuple):
    programs: list[Program]
    cwd: str | None
    keys: dict[str, str]


def _as_path(text: str) -> str:
    return text.encode("latin-1").decode(errors="surrogateescape")


class SpawnReader:
    def __init__(self) -> None:
        self.in_block = False
        self._blocks: list[dict[str, str]] = []
        self._bytes = 0

    def take(self, line: str) -> SpawnRequest | None:
        """The request, after the last line of its last block."""
        self._bytes += len(line) + 1
        if self._bytes > 2 * MAX_SPAWN_BYTES:
            raise RankError(f"sent a spawn request of more than {2 * MAX_SPAWN_BYTES:,} bytes")
        if not self.in_block:
            self.in_block = True
            self._blocks.append({})
            return None
        if line.strip() != "endcmd":
            name, _, value = line.partition("=")
            self._blocks[-1][name] = value
            return None
        self.in_block = False
        try:
            if int(self._blocks[-1]["spawnssofar"]) < int(self._blocks[-1]["totspawns"]):
                return None
            blocks, self._blocks, self._bytes = self._blocks, [], 0
            folder = _pairs(blocks[0], "info").get("wdir")
            return SpawnRequest([*map(_program, blocks)], folder and _as_path(folder), _pairs(blocks[0], "preput"))
        except KeyError as missing:
            raise RankError(f"sent a spawn request without {missing.args[0]}=") from None
        except ValueError:
            raise RankError("sent a spawn request with a count that is not a number") from None


def _program(block: dict[str, str]) -> Program:
    first = 0 if "arg0" in block else 1  # The specification counts from 0, and MPICH from 1.
    arguments = (block[f"arg{first + number}"] for number in range(int(block.get("argcnt", 0))))
    return {"argv": [*map(_as_path, (block["execname"], *arguments))], "tasks": int(block["nprocs"])}


def _pairs(block: dict[str, str], kind: str) -> dict[str, str]:
    count = int(block.get(f"{kind}_num", 0))
    return {block[f"{kind}_key_{number}"]: block[f"{kind}_val_{number}"] for number in range(count)}
