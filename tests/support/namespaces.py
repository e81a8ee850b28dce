"""Two hosts and a switch, as network namespaces. They have no names, so they end with their last user."""

import contextlib
import ctypes
import os
import shutil
import subprocess

from support.broker import require

HEAD, FAR = "10.77.0.1", "10.77.0.2"
_CLONE_NEWNET = 0x40000000
_libc = ctypes.CDLL(None, use_errno=True)


def _check(result):
    if result:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


@contextlib.contextmanager
def _coming_back():
    with open("/proc/thread-self/ns/net") as before:
        try:
            yield
        finally:
            _check(_libc.setns(before.fileno(), _CLONE_NEWNET))


class Network:
    def __enter__(self):
        require(os.geteuid() == 0 and shutil.which("ip"), "root, and `apt install iproute2`")
        self._spaces = {}
        for name in ("switch", HEAD, FAR):
            with _coming_back():
                _check(_libc.unshare(_CLONE_NEWNET))
                self._spaces[name] = os.open("/proc/thread-self/ns/net", os.O_RDONLY)
        self._ip("switch", "link add hub up type bridge")
        for port, host in enumerate((HEAD, FAR)):
            there = f"/proc/{os.getpid()}/fd/{self._spaces[host]}"
            self._ip("switch", f"link add port{port} up master hub type veth peer name eth0 netns {there}")
            for command in ("link set lo up", f"address add {host}/24 dev eth0", "link set eth0 up"):
                self._ip(host, command)
        return self

    def __exit__(self, *_):
        for descriptor in self._spaces.values():
            os.close(descriptor)

    @contextlib.contextmanager
    def on(self, host):
        """The sockets, threads and processes that this thread makes meanwhile are on that host."""
        with _coming_back():
            _check(_libc.setns(self._spaces[host], _CLONE_NEWNET))
            yield

    def _ip(self, host, command):
        with self.on(host):
            subprocess.run(["ip", *command.split()], check=True)

    @contextlib.contextmanager
    def partition(self):
        """The switch drops the far host's packets, and neither host is told."""
        self._ip("switch", "link set port1 nomaster")
        try:
            yield
        finally:
            self._ip("switch", "link set port1 master hub")
