"""A pipe that holds one write at a time, and whose reader can look at it without making room for the next.

FairMQ walks to RUNNING by itself at launch, but logs each state before it enters it. So while the line for one state
is left in this pipe, the program cannot enter the next.
"""

import ctypes
import errno
import fcntl
import os

from controlplane_agents.devices.controlled import DeviceError

_tee = ctypes.CDLL(None, use_errno=True).tee
_tee.argtypes = (ctypes.c_int, ctypes.c_int, ctypes.c_size_t, ctypes.c_uint)
_tee.restype = ctypes.c_ssize_t
_OPEN_PAGES = 16


class Gate:
    def __init__(self) -> None:
        try:
            # O_DIRECT keeps writes apart, so that each takes a whole page, however short it is.
            self._reader, self.writer = os.pipe2(os.O_DIRECT | os.O_CLOEXEC)
            self._page = fcntl.fcntl(self.writer, fcntl.F_SETPIPE_SZ, 1)
            self._check()
        except OSError as error:
            raise DeviceError(f"this kernel lacks the packet pipes that FairMQ programs need: {error}") from None
        self.name = os.readlink(f"/proc/self/fd/{self.writer}")
        self._copy_out, self._copy_in = os.pipe()

    def _check(self) -> None:
        os.set_blocking(self.writer, False)
        os.write(self.writer, b"1")
        try:
            os.write(self.writer, b"2")
        except BlockingIOError:
            os.set_blocking(self.writer, True)
            self.take()
        else:
            raise OSError("a pipe of one page took two writes")

    def peek(self) -> bytes:
        """Wait for a write, and leave it there. Empty once no writer is left."""
        while (size := _tee(self._reader, self._copy_in, self._page, 0)) < 0:
            if (code := ctypes.get_errno()) != errno.EINTR:
                raise OSError(code, os.strerror(code))
        return os.read(self._copy_out, size) if size else b""

    def take(self) -> bytes:
        return os.read(self._reader, self._page)

    def widen(self) -> None:
        """Make it an ordinary buffer, if the user's quota of pipe memory allows."""
        try:
            fcntl.fcntl(self._reader, fcntl.F_SETPIPE_SZ, _OPEN_PAGES * self._page)
        except PermissionError:
            return

    def close(self) -> None:
        """All but `writer`, which is for its user to close."""
        for descriptor in (self._reader, self._copy_in, self._copy_out):
            os.close(descriptor)
