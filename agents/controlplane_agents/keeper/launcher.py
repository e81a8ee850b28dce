"""Opens a step's files and starts its processes. This runs in a spawning thread, and touches nothing of the loop's."""

import contextlib
import os
import socket
import subprocess
import time
from typing import NamedTuple

from controlplane_agents.bootstrap import environment as bootstrap_environment
from controlplane_agents.bootstrap.layout import Layout
from controlplane_agents.keeper import outfiles
from controlplane_agents.keeper.diagnosis import Attempt, StartError, diagnose
from controlplane_agents.keeper.placement import Placement, pinned
from controlplane_agents.keeper.sweeper import MARKER
from controlplane_schemas.causes import CLUSTER_FAULT
from controlplane_schemas.events.jobs import JobSpec
from controlplane_schemas.events.nodes import Launch
from controlplane_schemas.frames import STDERR, STDOUT

_DEFAULT_PATH = "/usr/local/bin:/usr/bin:/bin"
_NULL = os.open(os.devnull, os.O_RDONLY)


class Started(NamedTuple):
    """A process, and the keeper's ends of its descriptors."""

    rank: int
    pid: int
    time: float
    pipes: dict[int, int]
    """By stream."""
    pmi: int
    stdin: int | None


class Launcher:
    def __init__(self, spec: JobSpec, launch: Launch, layout: Layout, marker: str, placement: Placement) -> None:
        self._placement = placement
        self._spec = spec
        self._launch = launch
        self._layout = layout
        self._marker = marker
        self._umask = spec.get("umask", 0o022)
        output, error = spec.get("output"), spec.get("error") or spec.get("output")
        self._targets: dict[int, int | str] = {
            stream: outfiles.STREAM_NAMES.get(name, name) if name else stream
            for stream, name in ((STDOUT, output), (STDERR, error))
        }
        """For each stream of a task: a stream of the spool, or a file's pattern."""
        self._variables: dict[str, str] = {}
        self._files: dict[str, int] = {}
        self._paths: dict[tuple[int, int], str] = {}
        self._sizes_before: dict[str, int] = {}

    def open_files(self) -> None:
        layout, index = self._layout, self._launch.get("index")
        names = outfiles.Names(layout.job, index, self._spec.get("name", ""), layout.node)
        for stream, pattern in self._targets.items():
            if isinstance(pattern, int):
                continue
            # Never wipe what an earlier step or attempt, or another element of the array, has written.
            first = layout.step == 0 and self._launch.get("attempt", 1) == 1
            truncate = first and (index is None or outfiles.uses(pattern, "ja"))
            for rank in layout.ranks:
                path = self._paths[rank, stream] = os.path.join(
                    self._spec["cwd"], outfiles.expand(pattern, names, rank)
                )
                if path not in self._files:
                    self._files[path] = self._open(path, truncate)
                    self._sizes_before[path] = 0 if truncate else os.fstat(self._files[path]).st_size

    def _open(self, path: str, truncate: bool) -> int:
        try:
            return outfiles.open_for_output(path, truncate, self._umask)
        except OSError as error:
            missing = isinstance(error, FileNotFoundError)
            why = f"the folder {os.path.dirname(path)} does not exist" if missing else error.strerror
            raise StartError("bad_output", CLUSTER_FAULT, f"cannot write its output to {path}: {why}") from None

    @property
    def error_stream(self) -> int | None:
        """The stream of the spool that takes stderr, unless a file does."""
        target = self._targets[STDERR]
        return target if isinstance(target, int) else None

    def error_file(self, rank: int) -> tuple[str, int] | None:
        """The file that took a rank's stderr, if one did, and where this step's share of it starts."""
        path = self._paths.get((rank, STDERR), "")
        return (path, self._sizes_before[path]) if path in self._sizes_before else None

    def append_error(self, rank: int, text: bytes) -> None:
        with contextlib.suppress(OSError, StartError), open(self._open(self._paths[rank, STDERR], False), "wb") as file:
            file.write(text)

    def close_files(self) -> None:
        while self._files:
            os.close(self._files.popitem()[1])

    def start(self, local_rank: int) -> Started:
        rank = self._layout.ranks[local_rank]
        argv = self._layout.programs[self._layout.app_number(rank)]["argv"]
        ours: list[int] = []
        theirs: list[int] = []

        def pair(kept: int, given: int) -> tuple[int, int]:
            ours.append(kept)
            theirs.append(given)
            os.set_blocking(kept, False)
            return kept, given

        environment = self._environment(rank, local_rank)
        try:
            pipes = {target: pair(*os.pipe()) for target in set(self._targets.values()) if isinstance(target, int)}
            ends = [
                pipes[target][1] if isinstance(target, int) else self._files[self._paths[rank, stream]]
                for stream, target in self._targets.items()
            ]
            reads_input = rank == 0 and self._layout.step == 0 and self._spec.get("stdin")
            feed, stdin = pair(*reversed(os.pipe())) if reads_input else (None, _NULL)
            pmi, their_pmi = pair(*(end.detach() for end in socket.socketpair()))
            environment["PMI_FD"] = str(their_pmi)
            began = time.monotonic()
            with pinned(self._placement.cpus(local_rank)):
                process = subprocess.Popen(
                    argv,
                    stdin=stdin,
                    stdout=ends[0],
                    stderr=ends[1],
                    cwd=self._spec["cwd"],
                    env=environment,
                    pass_fds=(their_pmi,),
                    start_new_session=True,
                    umask=self._umask,
                )
        except (OSError, ValueError) as error:
            for descriptor in ours:
                os.close(descriptor)
            if isinstance(error, OSError):
                raise diagnose(error, Attempt(argv[0], self._spec["cwd"], environment["PATH"])) from None
            raise StartError("invalid", CLUSTER_FAULT, f"could not be started: {error}") from None
        finally:
            for descriptor in theirs:
                os.close(descriptor)
        process.returncode = 0  # Or subprocess would reap it behind the keeper's back.
        return Started(rank, process.pid, began, {stream: kept for stream, (kept, _) in pipes.items()}, pmi, feed)

    def set_variables(self, defaults: dict[str, str], identity: dict[str, str]) -> None:
        layout, launch, spec = self._layout, self._launch, self._spec
        threads = spec.get("cpus_per_task", None if spec.get("exclusive") else 1)
        self._variables = variables = {
            "PATH": _DEFAULT_PATH,
            **({"OMP_NUM_THREADS": str(threads)} if threads else {}),
            **defaults,
            **bootstrap_environment.without_identity(spec.get("env", {})),
            **identity,
            "PWD": spec["cwd"],
            MARKER: self._marker,
            "CPLANE_JOB_ID": str(layout.job),
            "CPLANE_STEP_ID": str(layout.step),
            "CPLANE_SIZE": str(layout.size),
            "CPLANE_NODE": layout.node,
            "CPLANE_ATTEMPT": str(launch.get("attempt", 1)),
        }
        optional = {
            "CPLANE_BROKER": None,
            "CPLANE_ARRAY_INDEX": launch.get("index"),
            "CPLANE_LINE": launch.get("line"),
            "CPLANE_RESERVATION": spec.get("reservation"),
        }
        for name, value in optional.items():
            if value is None:
                variables.pop(name, None)
            else:
                variables[name] = str(value)

    def _environment(self, rank: int, local_rank: int) -> dict[str, str]:
        own = bootstrap_environment.for_rank(rank, local_rank, "PMIX_NAMESPACE" in self._variables)
        own["CUDA_VISIBLE_DEVICES"] = self._placement.visible_gpus(local_rank)
        return {**self._variables, **own, "CPLANE_RANK": str(rank), "CPLANE_LOCAL_RANK": str(local_rank)}
