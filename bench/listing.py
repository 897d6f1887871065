"""What a model pays in bytes to know the house, and how soon a reading is found among thousands of devices."""

import json
import subprocess
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from harness import Json, until
from harness.client import DEMO_HOUSE, Gateway, simulate
from harness.crowd import Crowd, dim_all
from harness.network import Host
from measure import REST_SECONDS, Run, median_seconds
from report import Comparison, Row, Samples, figure, table, verdict

LIST_GOAL_KB, STATE_GOAL_KB, SEARCH_GOAL_MS = 16, 4, 20
# The usual size of 100 gives 10,000 devices.
DEVICES_PER_SIZE = 100
BATCH = 1000
SEARCHES = 21
# These are the last of the demo's Bluetooth devices to be listed, and to have values.
LATE_TOOLS = {"ble-c2de00000005__move", "ble-c2de00000006__send"}
LATE_VALUES = {"locked", "door", "humidity"}


def run(run: Run) -> None:
    table(["The demo house", "bmahs-mcp", "Goal"], _demo(run))

    near, far = run.network.pair()
    simulate(far, run.binary)
    comparison = Comparison()
    for binary in run.gateways():
        comparison.add(binary, _simulated(near, binary, is_ours=binary == run.binary))
    comparison.print()

    count = run.size * DEVICES_PER_SIZE
    table([f"{count:,} devices, from memory", "bmahs-mcp", "Goal"], _searches(run, count))


def _demo(run: Run) -> Iterator[list[str]]:
    settings = {"BMAHS_BLE": "sim"}
    gateway = Gateway(run.network.host(), run.binary, settings, flags=["--demo"], stderr=subprocess.DEVNULL)
    until(lambda: gateway.tools() >= LATE_TOOLS, "the demo's controls")
    size = _kilobytes(gateway.request("tools/list")) + len(gateway.greeting["instructions"].encode()) / 1e3
    yield ["`tools/list` and instructions", f"{figure(size)} kB", verdict(f"{LIST_GOAL_KB} kB", size <= LIST_GOAL_KB)]

    until(lambda: _value_names(gateway.ok("bmahs_devices")) >= LATE_VALUES, "the demo's values")
    house = gateway.ok("bmahs_devices")
    assert house["count"] == house["total"], house
    size = _state_kilobytes(gateway)
    goal = verdict(f"{STATE_GOAL_KB} kB", size <= STATE_GOAL_KB)
    yield ["every device's state, in one call", f"{figure(size)} kB", goal]
    assert gateway.close() == 0


def _simulated(near: Host, binary: Path, *, is_ours: bool) -> Samples:
    time.sleep(REST_SECONDS)
    gateway = Gateway(near, binary, stderr=subprocess.DEVNULL)
    until(lambda: _is_whole(gateway, is_ours=is_ours), "the simulated devices")
    size = _kilobytes(gateway.request("tools/list")) + _state_kilobytes(gateway)
    yield Row("`simulate`: `tools/list` and `bmahs_devices`, of which only ours has values", "kB", 2), size
    assert gateway.close() == 0


def _is_whole(gateway: Gateway, *, is_ours: bool) -> bool:
    house = gateway.ok("bmahs_devices")
    if not {device["id"] for device in house["devices"]} >= set(DEMO_HOUSE):
        return False
    if is_ours:
        return _value_names(house) >= {"locked", "temperature"} and "problems" not in json.dumps(house)
    return {name.split("__")[0] for name in gateway.tools()} >= set(DEMO_HOUSE)


def _searches(run: Run, count: int) -> Iterator[list[str]]:
    crowd = Crowd(run.network, count)
    gateway = Gateway(crowd.near, run.binary, stderr=subprocess.DEVNULL)
    crowd.await_all(gateway)
    # The reply to a control gives each lamp a value.
    for first in range(0, count, BATCH):
        dim_all(gateway, crowd.ids[first : first + BATCH])
    for reading, total, label in (("level", count, "all have"), ("battery", 0, "none has")):
        search = partial(_search, gateway, reading, total)
        # The first search has the lamps on its page read.
        search()
        ms = median_seconds(search, SEARCHES) * 1e3
        goal = verdict(f"{SEARCH_GOAL_MS} ms", ms <= SEARCH_GOAL_MS)
        yield [f"the devices with a reading that {label}", f"{figure(ms)} ms", goal]
    assert gateway.close() == 0


def _search(gateway: Gateway, reading: str, total: int) -> None:
    found = gateway.ok("bmahs_devices", reading=reading, max_age=3600)
    assert found["total"] == total and all(reading in device["values"] for device in found["devices"]), found


def _value_names(house: Json) -> set[str]:
    return {name for device in house["devices"] for name in device.get("values", {})}


def _state_kilobytes(gateway: Gateway) -> float:
    """Counts the text as the model gets it."""
    result = gateway.request("tools/call", name="bmahs_devices", arguments={})
    return len(result["content"][0]["text"].encode()) / 1e3


def _kilobytes(result: Json) -> float:
    return len(json.dumps(result, ensure_ascii=False, separators=(",", ":")).encode()) / 1e3
