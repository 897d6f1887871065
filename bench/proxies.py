"""What ESPHome proxies cost, with ESPHome's own code: each advertisement, and ten proxies with 1,000 sensors."""

import os
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from harness import until
from harness.client import Gateway, Lines
from harness.crowd import Crowd, dim
from harness.esphome import Rig, through
from harness.network import Host, cable
from measure import Run, anonymous_mb, cpu_seconds, median_seconds
from report import figure, table, verdict

# Each sensor of a rig's crowd sends this many packets a second, with a new reading in every fifth.
PACKETS_A_SECOND = 10
SENSORS, GOAL = 200, 4
PROXIES, MANY_SENSORS = 10, 1000
SAMPLE_SECONDS = 5
MEMORY_SECONDS = 30


def run(run: Run) -> None:
    if not os.environ.get("BMAHS_ESPHOME_RIG"):
        print("Proxies were left out: they need the folder that BMAHS_ESPHOME_RIG names.\n")
        return
    head = f"{SENSORS * PACKETS_A_SECOND:,} advertisements a second"
    table([head, "Home Assistant's libraries", "bmahs-mcp", "Ratio", "Goal"], _advertisements(run))
    table([f"{PROXIES} proxies, {MANY_SENSORS:,} sensors", "bmahs-mcp"], _many(run))


def _advertisements(run: Run) -> Iterator[list[str]]:
    near, far = run.network.pair()
    for number, kind in enumerate(["plain", "noise"]):
        rig = Rig(far, run.folder, kind, number=number, crowd=SENSORS)
        gateway = Gateway(near, run.binary, _settings([rig]))
        _await_reading(gateway, SENSORS)
        ours = _cpu_for_each(run, gateway.process.pid)
        _await_reading(gateway, SENSORS)
        assert gateway.close() == 0
        cells = ["", f"{figure(ours)} µs", "", ""]
        # Their connection manager dials only the usual port, which is the plaintext rig's.
        if kind == "plain" and not run.alone:
            theirs = _home_assistant(run, near, far)
            goal = verdict(f"{GOAL}x", theirs / ours >= GOAL)
            cells = [f"{figure(theirs)} µs", f"{figure(ours)} µs", f"{figure(theirs / ours)}x", goal]
        rig.kill()
        yield [f"CPU for each, {'with' if rig.key else 'without'} Noise", *cells]


def _home_assistant(run: Run, near: Host, far: Host) -> float:
    script = Path(__file__).with_name("home_assistant.py")
    process = near.start(sys.executable, script, far.address, stdin=subprocess.PIPE, bufsize=0)
    lines = Lines(process.stdout)

    def has_read_all() -> bool:
        assert process.stdin
        process.stdin.write(b"\n")
        return int(lines.next()) > SENSORS

    until(has_read_all, "Home Assistant's libraries to read every sensor")
    each = _cpu_for_each(run, process.pid)
    process.kill()
    return each


def _cpu_for_each(run: Run, pid: int) -> float:
    """In microseconds. The rig keeps its pace by the clock, so the time gives the count."""
    samples = []
    for _ in range(run.rounds):
        cpu, began = cpu_seconds(pid), time.monotonic()
        time.sleep(SAMPLE_SECONDS)
        samples.append((cpu_seconds(pid) - cpu) / ((time.monotonic() - began) * SENSORS * PACKETS_A_SECOND) * 1e6)
    return statistics.median(samples)


def _many(run: Run) -> Iterator[list[str]]:
    """Every crowd begins at the same address. So one proxy hears all the sensors, and the others hear a tenth each."""
    lamps = Crowd(run.network, 1)
    rigs = []
    for number in range(1, PROXIES + 1):
        room = run.network.host()
        cable(lamps.near, room, number)
        room.address = f"10.77.{number}.2"
        crowd = MANY_SENSORS if number == 1 else MANY_SENSORS // PROXIES
        rigs.append(Rig(room, run.folder, "noise", number=PROXIES + number, rssi=-50 - number, crowd=crowd))

    def calling(settings: dict[str, str]) -> Gateway:
        gateway = Gateway(lamps.near, run.binary, settings | {"BMAHS_STATIC_DEVICES": lamps.addresses()})
        lamps.call_each(gateway)
        return gateway

    def call_time(gateway: Gateway) -> str:
        return f"{figure(median_seconds(partial(dim, gateway, lamps.ids[0]), run.calls) * 1e6)} µs"

    without = calling({"BMAHS_BLE": "off", "BMAHS_DISCOVERY": "off"})
    gateway = calling(_settings(rigs))
    _await_reading(gateway, MANY_SENSORS)
    radios = gateway.ok("ble__scan", seconds=1)["radios"]
    assert [radio["state"] for radio in radios] == ["scanning"] * PROXIES, radios
    memory = []
    cpu, began = cpu_seconds(gateway.process.pid), time.monotonic()
    for _ in range(3):
        time.sleep(MEMORY_SECONDS)
        memory.append(figure(anonymous_mb(gateway.process.pid)))
    share = (cpu_seconds(gateway.process.pid) - cpu) / (time.monotonic() - began)
    yield [f"anonymous memory, every {MEMORY_SECONDS} s", ", ".join(memory) + " MB"]
    yield ["share of a processor", f"{figure(100 * share)} %"]
    yield ["a call to a LAN device", call_time(gateway)]
    yield ["the same call through a gateway beside it, without Bluetooth", call_time(without)]
    _await_reading(gateway, MANY_SENSORS)


def _settings(rigs: list[Rig]) -> dict[str, str]:
    return through(*(rig.setting for rig in rigs)) | {"BMAHS_BLE_MAX_DEVICES": str(2 * MANY_SENSORS)}


def _await_reading(gateway: Gateway, sensors: int) -> None:
    """Returns when the last sensor of the crowd has given two different readings, so it is being heard now."""
    seen = set()

    def has_changed() -> bool:
        read = gateway.call("bmahs_read", device=f"ble-{0xF0B1E0010000 + sensors - 1:012x}", action="read")
        if read["ok"]:
            seen.add(read["readings"]["temperature"]["value"])
        return len(seen) > 1

    until(has_changed, "the last sensor's readings")
