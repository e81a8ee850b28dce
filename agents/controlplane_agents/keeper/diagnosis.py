"""Says why a program could not be started, or how it failed, in a shell's exit codes."""

import codecs
import errno
import os
from typing import NamedTuple

from controlplane_schemas.causes import CANNOT_EXECUTE, CLUSTER_FAULT, NOT_FOUND, signal_name

_SHORTAGES = (errno.EAGAIN, errno.ENOMEM, errno.EMFILE, errno.ENFILE)


class StartError(Exception):
    def __init__(self, reason: str, exit_code: int, what: str) -> None:
        super().__init__(what)
        self.reason = reason
        self.exit_code = exit_code


class Attempt(NamedTuple):
    program: str
    folder: str
    search_path: str


def bad_exit(code: int, finalized: bool) -> tuple[str, int, str] | None:
    """The reason, exit code and words for a task that failed. A negative `code` is a signal."""
    if code < 0:
        return "signal", 128 - code, f"was killed by {signal_name(-code)}"
    if code:
        return "exit_code", code, f"exited with code {code}"
    return None if finalized else ("left_early", 1, "exited without calling MPI_Finalize or finalize")


def shortage(error: OSError) -> StartError:
    return StartError(
        "node_exhausted", CLUSTER_FAULT, f"could not be started: {error.strerror}; check the node's limits"
    )


def diagnose(error: OSError, attempt: Attempt) -> StartError:
    program, folder = attempt.program, attempt.folder
    if error.errno in _SHORTAGES:
        return shortage(error)
    if not (os.path.isdir(folder) and os.access(folder, os.X_OK)):
        what = f"cannot enter the folder {folder}: {error.strerror}; choose one that the node has with -D"
        return StartError("bad_folder", CLUSTER_FAULT, what)
    places = [""] if "/" in program else attempt.search_path.split(":")
    path = next(filter(os.path.exists, (os.path.join(folder, place, program) for place in places)), None)
    if path is None:
        here = "/" not in program and os.path.isfile(os.path.join(folder, program))
        where = f"not found on PATH{f'; write ./{program}' if here else ''}" if places != [""] else "no such file"
        where += "; if it has arguments, they belong outside the quotes" * (" " in program)
        return StartError("not_found", NOT_FOUND, f"cannot run {program}: {where}")
    return StartError("cannot_execute", CANNOT_EXECUTE, f"cannot run {program}: {_why_not(error, path)}")


def _why_not(error: OSError, path: str) -> str:
    if os.path.isdir(path):
        return "it is a folder"
    if error.errno == errno.EACCES and not os.access(path, os.X_OK):
        return "it is not executable; see `chmod +x`"
    first_line = _first_line(path)
    if first_line.startswith(codecs.BOM_UTF8 + b"#!"):
        return "a byte order mark comes before its #! line; save it as UTF-8 without one"
    if error.errno == errno.ENOENT and first_line.startswith(b"#!"):
        if first_line.endswith(b"\r\n"):
            return "its #! line ends in CRLF; save it with Unix line ends"
        return f"its interpreter {os.fsdecode(first_line[2:]).strip()} does not exist on this node"
    if error.errno == errno.ENOENT:
        return "the loader that it was built for does not exist on this node"
    if error.errno == errno.ENOEXEC:
        return "it has no #! line, and is not a program for this machine"
    return str(error.strerror)


def _first_line(path: str) -> bytes:
    if not (os.path.isfile(path) and os.access(path, os.R_OK)):
        return b""
    with open(path, "rb") as file:
        return file.readline(256)
