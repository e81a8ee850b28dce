"""Runs a command on a terminal of a given size, and shows what a person would see there."""

import contextlib
import fcntl
import os
import select
import struct
import subprocess
import sys
import termios

import pyte

from support.broker import wait_until


class Terminal:
    def __init__(self, words, env, columns=80, lines=24, **options):
        self.raw = b""
        self.screen = pyte.Screen(columns, lines)
        self._stream = pyte.ByteStream(self.screen)
        self._near, far = os.openpty()
        fcntl.ioctl(far, termios.TIOCSWINSZ, struct.pack("4H", lines, columns, 0, 0))
        env = {**{name: value for name, value in env.items() if name != "NO_COLOR"}, "TERM": "xterm"}
        start = "import os, sys; os.login_tty(0); os.execvp(sys.argv[1], sys.argv[1:])"
        command = [sys.executable, "-S", "-c", start, *map(str, words)]
        self.process = subprocess.Popen(command, stdin=far, env=env, **options)
        os.close(far)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()
        os.close(self._near)

    @property
    def lines(self):
        with contextlib.suppress(OSError):  # Its far end has been closed.
            while select.select([self._near], [], [], 0)[0]:
                self.raw += (data := os.read(self._near, 65536))
                self._stream.feed(data)
        return "\n".join(line.rstrip() for line in self.screen.display).rstrip().splitlines()

    def type(self, text):
        os.write(self._near, text.encode())

    def wait_for(self, text):
        try:
            wait_until(lambda: text in "\n".join(self.lines), repr(text), 20)
        except TimeoutError as error:
            raise AssertionError("\n".join([str(error), *self.lines])) from None

    def finish(self):
        """The exit code, and the lines that stay."""
        wait_until(lambda: (self.lines, self.process.poll())[1] is not None, "the command to end", 30)
        return self.process.returncode, self.lines

    def colour_of(self, text):
        row = next(at for at, line in enumerate(self.lines) if text in line)
        return self.screen.buffer[row][self.lines[row].index(text)].fg
