"""Gateways in the BLE rig's guest, which several threads can call at once."""

import itertools
import json
import shlex
import subprocess
import threading
from concurrent.futures import Future
from pathlib import Path
from typing import Any

from harness import Json

RIG = Path(__file__).resolve().parents[2] / "rig"
# The guest's processor is emulated, on a machine that may be busy.
PATIENCE = 150


class Gateways:
    """Runs `serve` once for each name. All share the rig's input and output, and one series of request ids."""

    def __init__(self, binary: Path, names: list[str], env: dict[str, str], peripherals: Path, seconds: float) -> None:
        script = ["export XDG_STATE_HOME=/run/state"]
        for descriptor, name in enumerate(names, start=4):
            relay = "while IFS= read -r line; do flock /run/output printf '%s\\n' \"$line\"; done"
            script.append(f"mkfifo /run/{name}; {shlex.quote(str(binary))} serve </run/{name} | {relay} &")
            script.append(f"exec {descriptor}>/run/{name}")
        script.append("""while read -r name line; do printf '%s\\n' "$line" >/run/$name; done""")
        rig = [str(RIG / "run"), "--stdin", "--peripherals", str(peripherals), "--timeout", str(seconds)]
        self._process = subprocess.Popen(
            [*rig, "--", "bash", "-c", "\n".join(script)],
            env=env,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        self._ids = itertools.count(1)
        self._waiting: dict[int, Future[Json]] = {}
        self._sending = threading.Lock()
        threading.Thread(target=self._receive, daemon=True).start()
        for name in names:
            client = {"name": name, "version": "1"}
            self._request(name, "initialize", protocolVersion="2025-11-25", capabilities={}, clientInfo=client)
            self._send(name, method="notifications/initialized")

    def call(self, name: str, tool: str, /, **arguments: Any) -> Json:
        result = self._request(name, "tools/call", name=tool, arguments=arguments)
        body: Json = json.loads(result["content"][0]["text"])
        return body

    def ok(self, name: str, tool: str, /, **arguments: Any) -> Json:
        body = self.call(name, tool, **arguments)
        assert body["ok"], (name, tool, body)
        return body

    def close(self) -> None:
        self._process.terminate()
        self._process.wait()

    def _request(self, name: str, method: str, /, **params: Any) -> Json:
        sent = next(self._ids)
        reply = self._waiting[sent] = Future[Json]()
        self._send(name, id=sent, method=method, params=params)
        message = reply.result(PATIENCE)
        assert "result" in message, message
        result: Json = message["result"]
        return result

    def _send(self, name: str, **message: Any) -> None:
        assert self._process.stdin
        with self._sending:
            print(name, json.dumps({"jsonrpc": "2.0"} | message), file=self._process.stdin, flush=True)

    def _receive(self) -> None:
        assert self._process.stdout
        for line in self._process.stdout:
            message = json.loads(line)
            if "id" in message:
                self._waiting.pop(message["id"]).set_result(message)
