"""Opens a step's files and starts its processes. This runs in a spawning thread, and touches nothing of the loop's."""

import _socket  # Its sockets are a third as dear as those of `socket`.
import contextlib
import fcntl
import os
import shutil
import subprocess
import termios
import time
from functools import partial
from typing import NamedTuple

from controlplane_agents.bootstrap.layout import Layout
from controlplane_agents.keeper import outfiles, ulimits
from controlplane_agents.keeper.diagnosis import Attempt, StartError, diagnose
from controlplane_agents.keeper.placement import Placement, pinned
from controlplane_agents.keeper.tools import Tools
from controlplane_agents.keeper.variables import Variables, own_user
from controlplane_schemas.causes import CLUSTER_FAULT
from controlplane_schemas.events.jobs import JobSpec
from controlplane_schemas.events.nodes import Launch
from controlplane_schemas.frames import STDERR, STDOUT, STREAM_NAMES

_NULL = os.open(os.devnull, os.O_RDONLY)


def _before_exec(has_terminal: bool, limits: dict[str, int]) -> None:
    """In the child. It takes no lock, so other threads do it no harm."""
    if has_terminal:
        fcntl.ioctl(0, termios.TIOCSCTTY, 0)
    ulimits.take_on(limits)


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
        self.variables = Variables(spec, launch, layout, marker, placement)
        self._script_command: list[str] = []
        self._umask = spec.get("umask", 0o022)
        output, error = spec.get("output"), spec.get("error") or spec.get("output")
        self._targets: dict[int, int | str] = {
            stream: STREAM_NAMES.get(name, name) if name else stream
            for stream, name in ((STDOUT, output), (STDERR, error))
        }
        """For each stream of a task: a stream of the spool, or a file's pattern."""
        self._files: dict[str, int] = {}
        self._paths: dict[tuple[int, int], str] = {}
        self._sizes_before: dict[str, int] = {}

    def use_tools(self, tools: Tools) -> None:
        """On the loop, before anything is started."""
        self.variables.tools_folder = tools.bin
        if self._layout.is_script:
            self._script_command = tools.script_command(self._spec["batch"]["script"])

    def _path(self, pattern: str, rank: int) -> str:
        layout, name = self._layout, self._spec.get("name", "")
        step = None if layout.is_script else layout.slurm_step
        names = outfiles.Names(
            layout.job, self._launch.get("index"), name, layout.node, layout.position, step, own_user()[0]
        )
        return os.path.join(self._spec["cwd"], outfiles.expand(pattern, names, rank))

    def open_files(self) -> None:
        layout, index = self._layout, self._launch.get("index")
        for stream, pattern in self._targets.items():
            if isinstance(pattern, int):
                continue
            # Never wipe what an earlier step or attempt, or another element of the array, has written.
            first = layout.step == 0 and self._launch.get("attempt", 1) == 1
            is_own = layout.caller is not None or (first and (index is None or outfiles.uses(pattern, "jJa")))
            truncate = is_own and not self._spec.get("append")
            for rank in layout.ranks:
                path = self._paths[rank, stream] = self._path(pattern, rank)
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
        if self._script_command:
            argv = [*self._script_command, *argv[1:]]
        ours: list[int] = []
        theirs: list[int] = []

        def pair(kept: int, given: int) -> tuple[int, int]:
            ours.append(kept)
            theirs.append(given)
            os.set_blocking(kept, False)
            return kept, given

        environment = self.variables.for_rank(rank, local_rank)
        feed: int | None
        window = self._spec.get("terminal") if rank == 0 else None
        limits = self._launch["changes"].get("ulimits", {}) if "changes" in self._launch else {}
        try:
            if window:
                master, stdin = pair(*os.openpty())
                termios.tcsetwinsize(master, (window["rows"], window["columns"]))
                ours.append(os.dup(master))
                pipes, ends, feed = {STDOUT: (master, stdin)}, [stdin, stdin], ours[-1]
            else:
                pipes = {each: pair(*os.pipe()) for each in set(self._targets.values()) if isinstance(each, int)}
                ends = [
                    pipes[target][1] if isinstance(target, int) else self._files[self._paths[rank, stream]]
                    for stream, target in self._targets.items()
                ]
                feed, stdin = pair(*reversed(os.pipe())) if rank in self._layout.readers else (None, _NULL)
            if "input" in self._spec:
                theirs.append(stdin := self._open_input(self._path(self._spec["input"], rank)))
            pmi, their_pmi = pair(*(end.detach() for end in _socket.socketpair()))
            if self._layout.has_ranks:
                environment["PMI_FD"] = str(their_pmi)
            began = time.monotonic()
            with pinned(self._placement.cpus(local_rank)):
                process = subprocess.Popen(
                    argv,
                    executable=self._in_folder(argv[0], environment["PATH"]),
                    stdin=stdin,
                    stdout=ends[0],
                    stderr=ends[1],
                    cwd=self._spec["cwd"],
                    env=environment,
                    pass_fds=(their_pmi,) if self._layout.has_ranks else (),
                    preexec_fn=partial(_before_exec, bool(window), limits) if window or limits else None,
                    start_new_session=True,
                    umask=self._umask,
                )
        except (OSError, ValueError, subprocess.SubprocessError, StartError) as error:
            for descriptor in ours:
                os.close(descriptor)
            if isinstance(error, StartError):
                raise
            if isinstance(error, OSError):
                raise diagnose(error, Attempt(argv[0], self._spec["cwd"], environment["PATH"])) from None
            raise StartError("invalid", CLUSTER_FAULT, f"could not be started: {error}") from None
        finally:
            for descriptor in theirs:
                os.close(descriptor)
        process.returncode = 0  # Or subprocess would reap it behind the keeper's back.
        return Started(rank, process.pid, began, {stream: kept for stream, (kept, _) in pipes.items()}, pmi, feed)

    def _in_folder(self, program: str, search_path: str) -> str | None:
        """Slurm's and MPI's launchers also look in the working folder, after PATH."""
        if "/" in program or not (self._layout.caller and "batch" in self._spec):
            return None
        here = os.path.join(self._spec["cwd"], program)
        return here if os.path.isfile(here) and not shutil.which(program, path=search_path) else None

    @staticmethod
    def _open_input(path: str) -> int:
        try:
            descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY)
        except OSError as error:
            raise StartError(
                "bad_input", CLUSTER_FAULT, f"cannot read its input from {path}: {error.strerror}"
            ) from None
        os.set_blocking(descriptor, True)
        return descriptor
