"""A second address for a broker, which a test can silence or break."""

import contextlib
import select
import socket
import threading

from controlplane.bus.address import parse_address


class Relay:
    def __init__(self, url):
        self._target = parse_address(url)[:2]
        self._listener = socket.create_server(("127.0.0.1", 0))
        self._peers = {}
        self._lock = threading.Lock()
        self._running = True
        self._thread = threading.Thread(target=self._run)
        self.address = f"127.0.0.1:{self._listener.getsockname()[1]}"
        self.accepted = 0
        self.is_silent = False
        """It takes connections and bytes, and passes nothing on."""

    def __enter__(self):
        self._thread.start()
        return self

    def __exit__(self, *_):
        self._running = False
        self._thread.join()
        self.drop_connections()
        self._listener.close()

    @property
    def connections(self):
        return len(self._peers) // 2

    def drop_connections(self):
        with self._lock:
            while self._peers:
                self._peers.popitem()[0].close()

    def _run(self):
        while self._running:
            with contextlib.suppress(OSError, ValueError):  # One of them was dropped meanwhile.
                ready = select.select([self._listener, *self._peers.copy()], [], [], 0.02)[0]
                with self._lock:
                    for each in ready:
                        self._accept() if each is self._listener else self._pass_on(each)

    def _accept(self):
        near, far = self._listener.accept()[0], socket.create_connection(self._target)
        self._peers.update({near: far, far: near})
        self.accepted += 1

    def _pass_on(self, source):
        if source not in self._peers:
            return
        with contextlib.suppress(ConnectionError):
            if data := source.recv(65536):
                self._peers[source].sendall(b"" if self.is_silent else data)
                return
        self._peers.pop(peer := self._peers.pop(source)).close()
        peer.close()
