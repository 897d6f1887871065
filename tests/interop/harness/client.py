"""A bare MCP client on stdio, which adds nothing of its own to what a test sees or a benchmark times."""

import itertools
import json
import os
import select
import socket
import subprocess
from collections.abc import Sequence
from pathlib import Path
from typing import IO, Any

from harness import PATIENCE, Json, until
from harness.network import Host

DEMO_HOUSE = [
    f"demo-{kind}" for kind in ["doorbell", "light", "lock", "microphone", "panel", "speaker", "switch", "thermostat"]
]


class Lines:
    """Reads lines from a pipe or socket, and gives up on a silent one."""

    def __init__(self, stream: IO[bytes] | socket.socket | None) -> None:
        assert stream is not None
        self._stream = stream
        self._buffer = b""

    def next(self) -> str:
        while b"\n" not in self._buffer:
            waiting = select.poll()
            waiting.register(self._stream, select.POLLIN)
            if not waiting.poll(PATIENCE * 1000):
                raise TimeoutError("gave up waiting for a line")
            if not (chunk := os.read(self._stream.fileno(), 1 << 16)):
                raise EOFError("the stream ended")
            self._buffer += chunk
        line, self._buffer = self._buffer.split(b"\n", 1)
        return line.decode()

    def json(self) -> Json:
        message: Json = json.loads(self.next())
        return message


class Gateway:
    """`serve`, started and initialized. Node clients give a server socket pairs where others give pipes."""

    def __init__(
        self,
        host: Host,
        binary: Path,
        env: dict[str, str] | None = None,
        *,
        sockets: bool = False,
        command: str = "serve",
        flags: Sequence[str] = (),
        **streams: Any,
    ) -> None:
        self._ids = itertools.count(1)
        self._list_changed = False
        self._input: IO[bytes]
        if sockets:
            (requests, stdin), (replies, stdout) = socket.socketpair(), socket.socketpair()
            with requests, stdin, stdout:
                self.process = host.start(binary, command, *flags, env=env, stdin=stdin, stdout=stdout, **streams)
                self._input = host.cleanup.enter_context(os.fdopen(requests.detach(), "wb"))
            self._output = Lines(host.cleanup.enter_context(replies))
        else:
            self.process = host.start(binary, command, *flags, env=env, stdin=subprocess.PIPE, **streams)
            assert self.process.stdin
            self._input, self._output = self.process.stdin, Lines(self.process.stdout)
        client = {"name": "interop", "version": "1"}
        self.greeting = self.request("initialize", protocolVersion="2025-11-25", capabilities={}, clientInfo=client)
        self._send(method="notifications/initialized")

    def request(self, method: str, **params: Any) -> Json:
        sent = next(self._ids)
        self._send(id=sent, method=method, params=params)
        while (message := self._receive()).get("id") != sent:
            pass
        result: Json | None = message.get("result")
        if result is None:
            raise RuntimeError(f"{method} failed: {message}")
        return result

    def call(self, tool: str, /, **arguments: Any) -> Json:
        """The JSON in a tool's result, be it a success or a failure."""
        result = self.request("tools/call", name=tool, arguments=arguments)
        body: Json = json.loads(result["content"][0]["text"])
        assert body["ok"] != result.get("isError", False), result
        return body

    def begin(self, tool: str, /, **arguments: Any) -> None:
        """Makes a call whose result nobody reads."""
        self._send(id=next(self._ids), method="tools/call", params={"name": tool, "arguments": arguments})

    def ok(self, tool: str, /, **arguments: Any) -> Json:
        body = self.call(tool, **arguments)
        assert body["ok"], body
        return body

    def tools(self) -> set[str]:
        return {tool["name"] for tool in self.request("tools/list")["tools"]}

    def await_tool(self, name: str, *, listed: bool = True) -> None:
        """Lists again only when told that the list has changed, as a client does."""
        while True:
            self._list_changed = False
            if (name in self.tools()) == listed:
                return
            while not self._list_changed:
                self._receive()

    def devices(self, **filters: str) -> dict[str, Json]:
        return {device["id"]: device for device in self.ok("bmahs_devices", detail=True, **filters)["devices"]}

    def await_device(self, device_id: str, **fields: Any) -> Json:
        def probe() -> Json | None:
            device = self.devices().get(device_id)
            return device if device and fields.items() <= device.items() else None

        return until(probe, f"{device_id} with {fields}")

    def close(self) -> int:
        self._input.close()
        return self.process.wait(PATIENCE)

    def _send(self, **message: Any) -> None:
        self._input.write(json.dumps({"jsonrpc": "2.0"} | message).encode() + b"\n")
        self._input.flush()

    def _receive(self) -> Json:
        message = self._output.json()
        self._list_changed |= message.get("method") == "notifications/tools/list_changed"
        return message


def simulate(host: Host, binary: Path, *options: str) -> dict[str, str]:
    """Starts the demo house, and returns each device's address once all are listening."""
    output = Lines(host.start(binary, "simulate", *options).stdout)
    controls = dict(output.next().split() for _ in DEMO_HOUSE)
    assert sorted(controls) == DEMO_HOUSE
    return controls
