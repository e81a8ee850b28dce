"""The process behind `srun`, `mpiexec` and the other commands on a job's PATH, and behind `cplane run` in a job.

It hands its words to the keeper, and then only moves bytes. A script may start it thousands of times, so it loads next
to nothing, and it stands alone: each job gets a copy, which any Python 3 can run.

A message is a length, a letter that says what it is, and its contents.
"""

import _signal  # type: ignore[import-not-found]
import _socket
import posix
import select
import sys

CALL, INPUT, SIGNAL, WINDOW = b"C", b"I", b"S", b"W"
STDOUT, STDERR, HUNGRY, TERMINAL, EXECUTE, EXIT = b"1", b"2", b"H", b"T", b"E", b"X"
STOPPING = (_signal.SIGINT, _signal.SIGTERM, _signal.SIGHUP, _signal.SIGQUIT)
_PASSED_ON = (*STOPPING, _signal.SIGUSR1, _signal.SIGUSR2)
_CHUNK_BYTES = 1 << 18
_CLUSTER_FAULT, _NOT_FOUND = 125, 127


def address(token: str) -> str:
    return f"\0cplane-{token}-steps"


def is_own(connection: _socket.socket) -> bool:
    """Once a keeper is gone, any user may listen at its address."""
    credentials = connection.getsockopt(_socket.SOL_SOCKET, _socket.SO_PEERCRED, 12)
    return int.from_bytes(credentials[4:8], sys.byteorder) == posix.geteuid()


def has_input() -> bool:
    try:
        return posix.fstat(0)[1:3] != posix.stat("/dev/null")[1:3]
    except OSError:
        return False


def in_foreground() -> bool:
    """A background process that reads its terminal would be stopped, or take the shell's input."""
    try:
        return posix.tcgetpgrp(0) == posix.getpgrp()
    except OSError:
        return True


def window_size() -> "tuple[int, int]":
    """Rows and columns."""
    for descriptor in range(3):
        if posix.isatty(descriptor):
            columns, rows = posix.get_terminal_size(descriptor)
            return rows, columns
    return 24, 80


class RawTerminal:
    """Passes each key on as it is typed, Ctrl-C too."""

    def __init__(self) -> None:
        self._saved: list[object] | None = None

    @property
    def is_raw(self) -> bool:
        return self._saved is not None

    def enter(self) -> None:
        if self._saved is None and posix.isatty(0) and in_foreground():
            import termios
            import tty

            self._saved = termios.tcgetattr(0)
            tty.setraw(0, termios.TCSANOW)

    def leave(self) -> None:
        saved, self._saved = self._saved, None
        if saved and posix.isatty(0):  # One that has hung up is none.
            import termios

            termios.tcsetattr(0, termios.TCSADRAIN, saved)  # type: ignore[arg-type]


def write_all(descriptor: int, data: bytes) -> None:
    left = memoryview(data)
    while left:
        try:
            left = left[posix.write(descriptor, left) :]
        except BlockingIOError:  # Another process has made the shared descriptor non-blocking.
            select.select([], [descriptor], [])


def _folder(environment: "dict[bytes, bytes]") -> bytes:
    """Through its symbolic links, a shared folder often has the same name on every node."""
    logical = environment.get(b"PWD", b"")
    try:
        if logical.startswith(b"/") and posix.stat(logical)[1:3] == posix.stat(".")[1:3]:
            return logical
    except OSError:
        pass
    return posix.getcwdb()


class _Caller:
    def __init__(self, tool: str) -> None:
        self._tool = tool
        self._socket = _socket.socket(_socket.AF_UNIX)
        self._terminal = RawTerminal()
        self._hungry = False
        self._stops = 0
        self._write_error = 0
        with open("/proc/self/environ", "rb", buffering=0) as file:  # Python may have added to its own copy.
            self._variables = file.read().rstrip(b"\0").split(b"\0")
        self._environment = dict(each.partition(b"=")[::2] for each in self._variables)

    def run(self, words: "list[str]") -> int:
        try:
            self._call(words)
            return self._serve()
        except OSError as error:
            self._terminal.leave()
            lost = isinstance(error, ConnectionError)
            self._say("its job's keeper is gone, or it is not in a job" if lost else f"cannot go on: {error.strerror}")
            return _CLUSTER_FAULT
        finally:
            self._terminal.leave()

    def _say(self, message: str) -> None:
        self._print(2, f"{self._tool}: {message}\n".encode(errors="replace"))

    def _call(self, words: "list[str]") -> None:
        reads, umask = has_input(), posix.umask(0)
        posix.umask(umask)
        self._socket.connect(address(self._environment.get(b"CPLANE_TASK", b"").decode().partition(".")[0]))
        if not is_own(self._socket):
            raise ConnectionRefusedError
        facts = (self._tool, umask, int(reads), *window_size(), len(words), *words)
        encoded = [str(each).encode(sys.getfilesystemencoding(), "surrogateescape") for each in facts]
        self._send(CALL, b"\0".join([_folder(self._environment), *encoded, *self._variables]))
        for number in _PASSED_ON:
            if _signal.getsignal(number) != _signal.SIG_IGN:  # As under nohup, or after a script's `&`.
                _signal.signal(number, self._on_signal)
        _signal.signal(_signal.SIGTTIN, _signal.SIG_IGN)

    def _send(self, kind: bytes, contents: bytes) -> None:
        # A handler's message must not land in the middle of this one.
        before = _signal.pthread_sigmask(_signal.SIG_BLOCK, (*_PASSED_ON, _signal.SIGWINCH))
        try:
            self._socket.sendall((len(contents) + 1).to_bytes(4, "big") + kind + contents)
        except ConnectionError:
            pass  # What the keeper said before it closed is still to be read.
        finally:
            _signal.pthread_sigmask(_signal.SIG_SETMASK, before)

    def _on_signal(self, number: int, _: object) -> None:
        self._stops += number in STOPPING
        if self._stops > 2:
            self._terminal.leave()
            posix._exit(128 + number)
        self._send(SIGNAL, bytes([number]))

    def _serve(self) -> int:
        received = bytearray()
        while True:
            reading = self._hungry and in_foreground()
            watched = [self._socket.fileno(), *([0] if reading else ())]
            ready = select.select(watched, [], [], 1.0 if self._hungry and not reading else None)[0]
            if 0 in ready:
                self._pass_input()
            if watched[0] not in ready:
                continue
            data = self._socket.recv(_CHUNK_BYTES)
            if not data:
                raise ConnectionResetError
            received += data
            while len(received) >= (end := 4 + int.from_bytes(received[:4], "big")):
                kind, contents = bytes(received[4:5]), bytes(received[5:end])
                del received[:end]
                if (code := self._take(kind, contents)) is not None:
                    return code

    def _take(self, kind: bytes, contents: bytes) -> "int | None":
        if kind in (STDOUT, STDERR):
            self._print(int(kind), contents)
        elif kind == HUNGRY:
            self._hungry = True
        elif kind == TERMINAL:
            self._terminal.enter()
            _signal.signal(_signal.SIGWINCH, lambda *_: self._send(WINDOW, b"%d %d" % window_size()))
        elif kind == EXECUTE:
            return self._execute(*contents.split(b"\0"))
        elif kind == EXIT:
            self._terminal.leave()
            if self._write_error:
                return self._write_error
            self._print(2, contents[1:])
            return contents[0]
        return None

    def _pass_input(self) -> None:
        try:
            data = posix.read(0, _CHUNK_BYTES)
        except BlockingIOError:
            return
        except OSError:
            if not in_foreground():
                return
            data = b""
        self._hungry = False
        self._send(INPUT, data)

    def _print(self, descriptor: int, data: bytes) -> None:
        try:
            write_all(descriptor, data)
        except OSError as error:
            if not self._write_error:
                self._write_error = 128 + _signal.SIGPIPE if isinstance(error, BrokenPipeError) else 1
                self._send(SIGNAL, bytes([_signal.SIGPIPE]))
                if self._write_error == 1:
                    self._say(f"cannot write the output: {error.strerror}")

    def _execute(self, failure: bytes, own_folder: bytes, *argv: bytes) -> int:
        """Become another program: for a bare name, the next of that name on PATH."""
        for number in (_signal.SIGPIPE, _signal.SIGTTIN, _signal.SIGXFSZ):
            _signal.signal(number, _signal.SIG_DFL)
        folders = [each for each in self._environment.get(b"PATH", b"").split(b":") if each not in (own_folder, b"")]
        for path in [argv[0]] if b"/" in argv[0] else [folder + b"/" + argv[0] for folder in folders]:
            try:  # noqa: SIM105
                posix.execve(path, [path, *argv[1:]], self._environment)
            except OSError:
                pass
        self._say(failure.decode(errors="replace"))
        return _NOT_FOUND


def call(tool: str, words: "list[str]") -> int:
    return _Caller(tool).run(words)


def main() -> None:
    for descriptor in range(3):  # Or the socket would take the number of a closed stream.
        if not posix.access(f"/proc/self/fd/{descriptor}", posix.F_OK, follow_symlinks=False):
            posix.open("/dev/null", posix.O_RDWR)
    posix._exit(call(sys.argv[0].rpartition("/")[2], sys.argv[1:]))
