"""Every feature through each interface, at the usual size and at ten times that."""

import itertools
import json
import os
import subprocess
import timeit
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from http.client import HTTPConnection
from pathlib import Path

import media
from harness import PATIENCE
from harness.client import Gateway
from harness.crowd import Client, dim, dim_all
from harness.shared import PORT, URL, HttpSession
from measure import Run
from report import figure, table, verdict
from scene import Scene
from sharing import TOKEN, serving

# How much more than its job a time may grow before it is marked: caches and noise account for that much.
SLACK = 2
# How a job grows with ten times the size.
FLAT, LINEAR = 1, 10


@dataclass(frozen=True)
class Feature:
    name: str
    size: str
    job: int
    work: Callable[[], object]


# A feature, its interface, and the seconds that it took.
Timing = tuple[Feature, str, float]


def run(run: Run) -> None:
    usual, tenfold = (list(_timings(run, Scene(run, times))) for times in (1, 10))
    order = [feature.name for feature, _, _ in usual]
    pairs = sorted(zip(usual, tenfold, strict=True), key=lambda pair: order.index(pair[0][0].name))
    table(["", "Through", "Usual size", "Time", "Ten times", "Growth", "Its job"], itertools.starmap(_cells, pairs))


def _cells(usual: Timing, tenfold: Timing) -> list[str]:
    (feature, interface, before), (_, _, after) = usual, tenfold
    times = [f"{figure(seconds * 1e3)} ms" for seconds in (before, after)]
    job = verdict(f"{feature.job}x", after / before <= feature.job * SLACK)
    return [feature.name, interface, feature.size, *times, f"{figure(after / before)}x", job]


def _timings(run: Run, scene: Scene) -> Iterator[Timing]:
    def timed(interface: str, features: Iterator[Feature]) -> Iterator[Timing]:
        # The least, since the lamps announce all the while on the same processors.
        return ((each, interface, min(timeit.repeat(each.work, number=1, repeat=3 * run.rounds))) for each in features)

    stdio = Gateway(scene.host, run.binary, scene.with_panel())
    yield from timed("stdio", _tools(scene, stdio))
    assert stdio.close() == 0
    with serving(scene.host, run.binary, **scene.with_panel()):
        connect = Gateway(scene.host, run.binary, command="connect", flags=[URL, "--token", TOKEN])
        yield from timed("`connect`", _tools(scene, connect))
        assert connect.close() == 0
        yield from timed("HTTP", _tools(scene, HttpSession(scene.host, TOKEN)))
        yield from timed("console", _console(scene, run.binary))
        yield from timed("`--gateway`", _remote(scene, run.binary))
    for feature, costs in _commands(scene, run.binary):
        yield feature, "command, CPU", min(costs() for _ in range(run.rounds))
    relay = media.Bench(run.network.host(), run.binary)
    yield from timed("stdio", iter([Feature("relay", f"{scene.mebibytes} MiB", LINEAR, partial(_relay, scene, relay))]))
    assert relay.gateway.close() == 0
    scene.crowd.process.kill()


def _tools(scene: Scene, client: Client) -> Iterator[Feature]:
    ids, widths = scene.crowd.ids, itertools.cycle([640, 641])
    scene.crowd.await_all(client)
    devices, calls, records = f"{scene.devices:,} devices", f"{scene.calls} calls", f"{scene.records:,} records"

    def expect(tool: str, key: str, value: object, /, **arguments: object) -> Callable[[], None]:
        def work() -> None:
            reply = client.ok(tool, **arguments)
            assert reply[key] == value, reply

        return work

    def near_miss() -> None:
        refusal = client.request("tools/call", name="bmahs_describe", arguments={"device": f"{ids[-1]}x"})
        assert refusal["isError"] and f"{ids[-1]} (" in refusal["content"][0]["text"], refusal

    def tools() -> None:
        assert any(tool["name"].endswith("__warmth") for tool in client.request("tools/list")["tools"])

    def screenshot() -> None:
        # Another width starts the stream anew.
        assert client.ok("bmahs_screenshot", device="panel", max_width=(width := next(widths)))["scaled_to"][0] == width

    def diff() -> None:
        reply = client.ok("ble__diff", before="before", after="after")
        assert reply["summary"]["changed"] == scene.notifications // 10, reply

    yield Feature("call", devices, FLAT, partial(dim, client, ids[-1]))
    yield Feature("`tools/list`", devices, FLAT, tools)
    yield Feature("list a page, and count all", devices, LINEAR, expect("bmahs_devices", "count", 50))
    yield Feature("search", devices, LINEAR, expect("bmahs_devices", "total", 1, query=ids[-1]))
    with_level = expect("bmahs_devices", "total", scene.devices, reading="level", max_age=3600)
    yield Feature("those with a reading", devices, LINEAR, with_level)
    yield Feature("candidates for a near miss", devices, LINEAR, near_miss)
    yield Feature("describe, by name", devices, FLAT, expect("bmahs_describe", "device", ids[7], device="Lamp 7"))
    yield Feature("batch, to one device", calls, LINEAR, partial(dim_all, client, ids[:1] * scene.calls))
    yield Feature("batch, to a device each", calls, LINEAR, partial(dim_all, client, ids[: scene.calls]))
    kept = expect("bmahs_wait", "count", 1, device=ids[-1], kinds=["arrived"], cursor="0")
    yield Feature("wait, through all that is kept", devices, LINEAR, kept)
    yield Feature("screenshot", f"{scene.width} by {scene.height} pixels", LINEAR, screenshot)
    yield Feature("audit, the latest", records, FLAT, expect("bmahs_audit", "count", 20))
    yield Feature("audit, a search", records, LINEAR, expect("bmahs_audit", "count", 0, device="long-gone"))
    yield Feature("BLE diff", f"{scene.notifications:,} notifications", LINEAR, diff)


def _console(scene: Scene, binary: Path) -> Iterator[Feature]:
    added = scene.host.run(binary, "token", "add", "bench", "--operator", env=scene.settings)
    assert added.returncode == 0, added
    headers = {"Authorization": f"Bearer {added.stdout.strip()}", "Content-Type": "application/json"}
    connection = HTTPConnection("127.0.0.1", PORT, timeout=PATIENCE)
    scene.host.inside(connection.connect)
    # A new connection would be made outside the namespace.
    connection.auto_open = False

    def post(route: str, proof: str, **body: object) -> Callable[[], None]:
        def work() -> None:
            connection.request("POST", f"/console/{route}", json.dumps(body).encode(), headers)
            reply = connection.getresponse().read().decode()
            assert proof in reply, reply[:2000]

        return work

    last, devices = scene.crowd.ids[-1], f"{scene.devices:,} devices"
    yield Feature("call", devices, FLAT, post("call", f'"lamp":"{last}"', device=last, action="status"))
    yield Feature("list a page, and count all", devices, LINEAR, post("view", f'"total":{scene.devices + 1},'))
    yield Feature("search", devices, LINEAR, post("view", '"total":1,', list={"query": last}))
    yield Feature("describe, by id", devices, FLAT, post("operations", '"warmth"', device=last))
    connection.close()


def _remote(scene: Scene, binary: Path) -> Iterator[Feature]:
    def command(proof: str, *words: str) -> Callable[[], float]:
        return partial(_command, scene, [binary, "--gateway", URL, "--token", TOKEN, *words], proof)

    last, devices = scene.crowd.ids[-1], f"{scene.devices:,} devices"
    yield Feature("call", devices, FLAT, command(f'"lamp": "{last}"', "ctl", last, "on"))
    yield Feature("list all", devices, LINEAR, command(last, "discover", "--json"))


def _commands(scene: Scene, binary: Path) -> Iterator[tuple[Feature, Callable[[], float]]]:
    """These wait on timers or the network, so their processor time is what shows growth."""

    def command(
        name: str, size: str, job: int, proof: str, *words: str | Path, **settings: str
    ) -> tuple[Feature, Callable[[], float]]:
        work = partial(_command, scene, [binary, *words], proof, **settings)
        return Feature(name, size, job, work), work

    last, devices, records = scene.crowd.ids[-1], f"{scene.devices:,} devices", f"{scene.records:,} records"
    notifications = f"{scene.notifications:,} notifications"
    # Every device answers its query, the one that is wanted last.
    yield command("call", devices, LINEAR, f'"lamp": "{last}"', "ctl", last, "on")
    yield command("list all", devices, LINEAR, last, "discover", "--seconds", "1")
    yield command("audit, the latest", records, FLAT, last, "audit", "-n", "20")
    yield command("audit, a search", records, LINEAR, "long-gone", "audit", "--device", "long-gone")
    changed = f'"changed":{scene.notifications // 10},'
    yield command("BLE diff", notifications, LINEAR, changed, "ble", "diff", scene.before, scene.after, "--json")
    yield command("BLE decode", f"{scene.packets:,} packets", LINEAR, '"value":21.5', "ble", "decode")
    capture = ["ble", "capture", "--device", "Strap", "--observe-duration", "1", "--json"]
    radio, taken = f"replay:{scene.before}", f'"notification_count":{scene.notifications},'
    output = ["--output", str(scene.folder / "taken.blea.jsonl")]
    yield command("BLE capture", notifications, LINEAR, taken, *capture, *output, BMAHS_BLE=radio)


def _command(scene: Scene, command: list[str | Path], proof: str, **settings: str) -> float:
    """Its processor time. `proof` is something that only the right output holds."""
    with scene.advertisements.open() as packets:
        process = scene.host.start(*command, env=scene.settings | settings, stdin=packets, stderr=subprocess.DEVNULL)
    assert process.stdout
    output = process.stdout.read().decode()
    _, process.returncode, usage = os.wait4(process.pid, 0)
    assert process.returncode == 0 and proof in output, (command, output[:2000])
    return usage.ru_utime + usage.ru_stime


def _relay(scene: Scene, bench: media.Bench) -> None:
    with bench.relay() as pair:
        media.throughput(pair, scene.mebibytes)
