"""The discovery group as one interface sees it, and mock devices on it that do only what a test tells them."""

import asyncio
import json
import socket
import struct
import threading
import time
from collections.abc import Callable, Coroutine
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from harness import PATIENCE, Json, T, until
from harness.network import Host

GROUP, GROUP6, PORT = "239.255.42.42", "ff02::4242", 5354

# Linux socket options that Python does not name.
IP_RECVTTL, SO_TIMESTAMPNS = 12, 35


def operation(name: str, *args: Json) -> Json:
    return {"name": name, "description": f"Does {name}.", "result": "Its arguments.", "args": args, "returns": []}


LEVEL = {"name": "level", "type": "int", "required": True, "min": 0, "max": 100, "description": "Percent."}
LAMP = [operation("on"), operation("brightness", LEVEL)]


@dataclass(frozen=True)
class Datagram:
    message: Json
    size: int
    hops: int
    # Stamped by the kernel on the clock of `time.time`, so that a slow reader does not move it.
    time: float


class Lan:
    """Sends to the group and records what others send. `on_datagram` runs as each arrives."""

    def __init__(self, host: Host, interface: str = "eth0", *, ipv6: bool = False) -> None:
        self.host = host
        self.ipv6 = ipv6
        self.on_datagram: Callable[[Datagram], None] = lambda _: None
        self._devices: list[Mock] = []
        self._datagrams: list[Datagram] = []
        index = host.inside(lambda: socket.if_nametoindex(interface))
        self._group = (GROUP6, PORT, 0, index) if ipv6 else (GROUP, PORT)
        self._socket = _join(host, interface, index, ipv6)
        self._loop = asyncio.new_event_loop()
        self._loop.add_reader(self._socket, self._receive)
        self._thread = threading.Thread(target=self._loop.run_forever)
        host.inside(self._thread.start)
        host.cleanup.callback(self.close)

    def device(self, device_id: str, address: str | None = None, port: int = 0, **hello: Any) -> "Mock":
        """A device that listens, and says nothing until it is told to announce."""
        device = Mock(self, device_id, address or (self.host.address6 if self.ipv6 else self.host.address), port, hello)
        self._devices.append(device)
        return device

    def send(self, kind: str, sender: str, /, **fields: Any) -> None:
        header = {"version": 1, "protocol": "bmahs/1.2", "kind": kind, "timestamp": int(time.time()), "id": sender}
        self.send_bytes(json.dumps(header | fields).encode())

    def send_bytes(self, datagram: bytes) -> None:
        self._socket.sendto(datagram, self._group)

    def loop_back(self) -> None:
        """Lets programs on this same host hear what is sent."""
        self._socket.setsockopt(socket.IPPROTO_IP, socket.IP_MULTICAST_LOOP, 1)

    def heard(self, since: float = 0, **fields: Any) -> list[Datagram]:
        return [each for each in self._datagrams if each.time >= since and fields.items() <= each.message.items()]

    def hear(self, count: int = 1, since: float = 0, **fields: Any) -> list[Datagram]:
        until(lambda: len(self.heard(since, **fields)) >= count, f"{count} datagram(s) with {fields}")
        return self.heard(since, **fields)

    def run(self, work: Coroutine[Any, Any, T]) -> T:
        return asyncio.run_coroutine_threadsafe(work, self._loop).result(PATIENCE)

    def close(self) -> None:
        if self._loop.is_closed():
            return
        for device in self._devices:
            device.stop()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()
        self._socket.close()

    def _receive(self) -> None:
        data, ancillary, _, _ = self._socket.recvmsg(1 << 16, 256)
        notes = {level: value for level, _, value in ancillary}
        seconds, nanoseconds = struct.unpack("ll", notes.pop(socket.SOL_SOCKET))
        (hops,) = struct.unpack("i", *notes.values())
        datagram = Datagram(json.loads(data), len(data), hops, seconds + nanoseconds / 1e9)
        self.on_datagram(datagram)
        self._datagrams.append(datagram)
        if datagram.message["kind"] == "query":
            for device in self._devices:
                if device.answers_queries:
                    device.announce()


class Mock:
    """A last-wins bmahs/1.2 device. It records each control, and returns the arguments that it was given."""

    def __init__(self, lan: Lan, device_id: str, address: str, port: int, hello: Json) -> None:
        self.id = device_id
        self.answers_queries = False
        self.says_hello = True
        self.connections = 0
        self.controls: list[str] = []
        self.unanswered: set[str] = set()
        self._lan = lan
        self._clients: dict[asyncio.Task[Any], asyncio.StreamWriter] = {}
        self.hello: Json = {
            "protocol": "bmahs/1.2",
            "id": device_id,
            "type": "light",
            "service": "light/1",
            "name": f"Mock {device_id}",
            "summary": "A lamp that exists only in a test.",
            "operations": LAMP,
            "security": {"scope": "lan", "auth": "none", "occupancy": "last-wins"},
            "state": "online",
            "busy": False,
        } | hello
        self.listen(address, port)

    def listen(self, address: str, port: int = 0) -> None:
        self._server = self._lan.run(asyncio.start_server(self._serve, address, port, backlog=1024))
        self.port: int = self._server.sockets[0].getsockname()[1]
        self.control = f"tcp://[{address}]:{self.port}" if ":" in address else f"tcp://{address}:{self.port}"

    def announce(self, **fields: Any) -> "Mock":
        """Announces once, with `fields` in place of the true ones."""
        announce = {key: value for key, value in self._description().items() if key != "operations"}
        # It sends no heartbeat, so it declares the longest period.
        self._lan.send("announce", self.id, **announce | {"port": self.port, "hb": 150} | fields)
        return self

    def arrive(self) -> "Mock":
        self.answers_queries = True
        return self.announce()

    def leave(self) -> None:
        self.stop()
        self._lan.send("goodbye", self.id, state="offline", event="offline")

    def stop(self) -> None:
        """Loses power: no goodbye."""
        self.answers_queries = False
        self._lan.run(self._disconnect())

    def _description(self) -> Json:
        capabilities = [each["name"] for each in self.hello["operations"]]
        return {"control": self.control, "capabilities": capabilities} | self.hello

    async def _disconnect(self) -> None:
        self._server.close()
        for writer in self._clients.values():
            writer.transport.abort()
        await asyncio.gather(*self._clients)

    async def _serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        def write(**message: Any) -> None:
            writer.write(json.dumps({"jsonrpc": "2.0"} | message).encode() + b"\n")

        task = asyncio.current_task()
        assert task
        self._clients[task] = writer
        self.connections += 1
        if self.says_hello:
            write(method="hello", params=self._description())
        with suppress(ConnectionError):
            while line := await reader.readline():
                request = json.loads(line)
                if request["method"] not in self.unanswered:
                    write(id=request["id"], result=self._answer(request["method"], request["params"]))
        writer.close()
        del self._clients[task]

    def _answer(self, method: str, params: Json) -> Json:
        if method in ("describe", "info", "who"):
            return self._description()
        self.controls.append(method)
        return {name: value for name, value in params.items() if name != "agent"}


def _join(host: Host, interface: str, index: int, ipv6: bool) -> socket.socket:
    member = host.socket(socket.AF_INET6 if ipv6 else socket.AF_INET, socket.SOCK_DGRAM)
    member.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    member.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, interface.encode())
    member.setsockopt(socket.SOL_SOCKET, SO_TIMESTAMPNS, 1)
    if ipv6:
        membership = socket.inet_pton(socket.AF_INET6, GROUP6) + struct.pack("I", index)
        member.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 1)
        member.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_JOIN_GROUP, membership)
        member.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_MULTICAST_LOOP, 0)
        member.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_RECVHOPLIMIT, 1)
    else:
        membership = socket.inet_aton(GROUP) + struct.pack("4xi", index)
        member.setsockopt(socket.IPPROTO_IP, socket.IP_ADD_MEMBERSHIP, membership)
        member.setsockopt(socket.IPPROTO_IP, socket.IP_MULTICAST_LOOP, 0)
        member.setsockopt(socket.IPPROTO_IP, IP_RECVTTL, 1)
    member.bind(("", PORT))
    return member
