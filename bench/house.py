"""Five devices. A scenario runs one gateway once, checks every reply, and yields a sample for each of its rows."""

import json
import socket
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from pathlib import Path

from harness import until
from harness.client import Gateway, Lines
from harness.crowd import level
from harness.lan import Lan
from harness.reference import EXAMPLES, PYTHON_GATEWAY, start_examples
from harness.shared import HttpSession
from measure import REST_SECONDS, Run, anonymous_mb, cost, median_seconds, ms_since, resident_mb
from report import Comparison, Row, Samples
from sharing import TOKEN, serving

# The Python gateway reads new devices on a timer with this period.
PYTHON_POLL_SECONDS = 5
# Ours is over in a few milliseconds, so one run would mostly time the benchmark's own process.
JOINED_CTL_RUNS = 21
LIGHTS = {"light-12": "demo light", "sdk-light": "SDK light"}


def run(run: Run) -> None:
    house, comparison = House(run), Comparison()
    for number in range(run.rounds):
        phase = (number + 0.5) / run.rounds
        scenarios: list[Callable[[Path], Samples]] = [
            partial(house.stdio, phase=phase, sockets=False),
            partial(house.stdio, phase=phase, sockets=True),
            house.http,
            house.ctl,
            house.through_running_gateway,
        ]
        for scenario in scenarios:
            for binary in run.gateways():
                time.sleep(REST_SECONDS)
                comparison.add(binary, scenario(binary))
        comparison.add(run.binary, house.floor())
    comparison.print()


class House:
    """Five of the Python project's example devices, a cable away from the gateway."""

    def __init__(self, run: Run) -> None:
        self.near, self.far = run.network.pair()
        self.examples, self.calls = EXAMPLES[:5], run.calls
        observer = Lan(self.near)
        start_examples(self.far, self.examples)
        for example in self.examples:
            observer.hear(3, id=example.id)
        # Left open, it would compete for the processor, and keep the gateway's machine in the group.
        observer.close()

    def stdio(self, binary: Path, *, phase: float, sockets: bool) -> Samples:
        """`phase` is between 0 and 1, and spread evenly over the rounds."""
        via = "socket pairs" if sockets else "pipes"
        start = time.perf_counter()
        gateway = Gateway(self.near, binary, sockets=sockets, stderr=subprocess.DEVNULL)
        initialized = ms_since(start)
        gateway.await_tool("light-12__brightness")
        polled = time.perf_counter()
        dim(gateway, "light-12")
        yield Row(f"spawn to first action ({via})", "ms", 25), ms_since(start)
        yield Row(f"spawn to `initialize` reply ({via})", "ms", 50), initialized

        for example in self.examples:
            gateway.await_tool(f"{example.id}__on")
        for device, kind in LIGHTS.items():
            each = cost(gateway.process.pid, partial(dim, gateway, device), self.calls)
            yield Row(f"gateway CPU for a call, {kind} ({via})", "µs", 15), each.cpu
            yield Row(f"median call, {kind} ({via})", "µs", 5), each.elapsed
        yield Row(f"memory, anonymous ({via})", "MB", 20), anonymous_mb(gateway.process.pid)
        yield Row(f"memory, resident ({via})", "MB"), resident_mb(gateway.process.pid)

        lan = Lan(self.far)
        newcomer = lan.device("newcomer")
        time.sleep((polled + phase * PYTHON_POLL_SECONDS - time.perf_counter()) % PYTHON_POLL_SECONDS)
        start = time.perf_counter()
        newcomer.arrive()
        gateway.await_tool("newcomer__brightness")
        dim(gateway, "newcomer")
        yield Row(f"a new device announces, to its tool working ({via})", "ms", 200), ms_since(start)
        assert newcomer.controls == ["brightness"]
        lan.close()
        assert gateway.close() == 0

    def http(self, binary: Path) -> Samples:
        with serving(self.near, binary) as pid:
            session = HttpSession(self.near, TOKEN)
            wanted = {f"{example.id}__on" for example in self.examples}
            until(lambda: wanted <= {tool["name"] for tool in session.request("tools/list")["tools"]}, "the tools")
            for device, kind in LIGHTS.items():
                each = cost(pid, partial(dim, session, device), self.calls)
                yield Row(f"gateway CPU for a call, {kind} (HTTP)", "µs", 7), each.cpu
                yield Row(f"median call, {kind} (HTTP)", "µs", 3), each.elapsed

    def ctl(self, binary: Path) -> Samples:
        yield Row("`ctl` by id, whole process", "ms", 8), self._time_ctl(binary, {})

    def through_running_gateway(self, binary: Path) -> Samples:
        """Ours joins a gateway of `http`. Python's has no such thing, and runs as it always does."""
        is_ours = binary != PYTHON_GATEWAY
        with tempfile.TemporaryDirectory() as home:
            shared = {"XDG_CONFIG_HOME": home, "XDG_STATE_HOME": home}
            with serving(self.near, binary, **shared) if is_ours else nullcontext(), tempfile.TemporaryFile() as log:
                if is_ours:
                    until(lambda: self.near.run(binary, "console", env=shared).returncode == 0, "the socket")
                client = Gateway(self.near, binary, shared, stderr=log)
                for example in self.examples:
                    client.await_tool(f"{example.id}__on")
                for device, kind in LIGHTS.items():
                    each = cost(client.process.pid, partial(dim, client, device), self.calls)
                    yield Row(f"median call, {kind} (pipes, through a running gateway)", "µs", 4), each.elapsed
                assert client.close() == 0
                log.seek(0)
                assert b"gateway of its own" not in log.read()

                times = [self._time_ctl(binary, shared) for _ in range(JOINED_CTL_RUNS if is_ours else 1)]
                yield Row("`ctl` by id, whole process, with a gateway running", "ms", 150), statistics.median(times)

    def _time_ctl(self, binary: Path, env: dict[str, str]) -> float:
        wanted = level()
        start = time.perf_counter()
        done = self.near.run(binary, "ctl", "light-12", "brightness", "--arg", f"level={wanted}", env=env)
        elapsed = ms_since(start)
        assert done.returncode == 0 and json.loads(done.stdout)["level"] == wanted, done
        assert "gateway of its own" not in done.stderr, done
        return elapsed

    def floor(self) -> Samples:
        """What no gateway can beat: the client's own time and the device's."""
        for example in (example for example in self.examples if example.id in LIGHTS):
            with self.near.socket(socket.AF_INET, socket.SOCK_STREAM) as device:
                device.connect((self.far.address, example.port))
                lines = Lines(device)
                assert lines.json()["params"]["id"] == example.id
                seconds = median_seconds(partial(dim_directly, device, lines), self.calls)
            yield Row(f"median call, {LIGHTS[example.id]} (no gateway)", "µs"), seconds * 1e6


def dim(client: Gateway | HttpSession, device: str) -> None:
    wanted = level()
    reply = client.ok(f"{device}__brightness", level=wanted)
    assert reply["level"] == wanted, reply


def dim_directly(device: socket.socket, lines: Lines) -> None:
    wanted = level()
    request = {"jsonrpc": "2.0", "id": wanted, "method": "brightness", "params": {"agent": "bench", "level": wanted}}
    device.sendall(json.dumps(request).encode() + b"\n")
    while (reply := lines.json()).get("id") != wanted:
        pass
    assert reply["result"]["level"] == wanted, reply
