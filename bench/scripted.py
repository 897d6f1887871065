"""Devices on loopback whose media sockets belong to the benchmark."""

import json
import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

from harness import Json
from harness.network import Host


class Device:
    """A 1.2 device that gives every request the same result, which is made from the address of its media port."""

    def __init__(self, host: Host, hello: Json, result: Callable[[str], Json]) -> None:
        self._control, self.media = _listen(host), _listen(host)
        self.address = f"tcp://{place(self._control)}"
        self._connection: socket.socket | None = None
        self._hello, self._result = {"protocol": "bmahs/1.2"} | hello, result(f"tcp://{place(self.media)}")
        threading.Thread(target=self._serve, daemon=True).start()

    def send(self, **message: Any) -> None:
        assert self._connection
        self._connection.sendall(json.dumps({"jsonrpc": "2.0"} | message).encode() + b"\n")

    def received(self, request: Json) -> None:
        """Is told of each request before it is answered."""

    def _serve(self) -> None:
        for connection in connections(self._control):
            self._connection = connection
            with suppress(ConnectionError), connection, connection.makefile("rb") as lines:
                self.send(method="hello", params=self._hello)
                for line in lines:
                    request = json.loads(line)
                    self.received(request)
                    self.send(id=request["id"], result=self._result)


def connections(listener: socket.socket) -> Iterator[socket.socket]:
    """Until its host closes."""
    with suppress(OSError):
        while True:
            yield accept(listener)


def accept(listener: socket.socket) -> socket.socket:
    connection, _ = listener.accept()
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return connection


def place(listener: socket.socket) -> str:
    return "{}:{}".format(*listener.getsockname())


def _listen(host: Host) -> socket.socket:
    listener = host.socket(socket.AF_INET, socket.SOCK_STREAM)
    listener.bind(("127.0.0.1", 0))
    listener.listen()
    return listener
