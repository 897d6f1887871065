"""Hundreds of devices, against the Python gateway, and thousands, against our own figures with five."""

import json
import statistics
import subprocess
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from harness.client import Gateway
from harness.crowd import Crowd, confined, dim, dim_all
from harness.lamps import HEARTBEAT_SECONDS
from measure import REST_SECONDS, Run, anonymous_mb, cost, cpu_seconds, ms_since, resident_mb
from report import Comparison, Row, Samples, figure, table, verdict

HUNDREDS, THOUSANDS = 500, 10_000
DESCRIPTORS = 1024
BATCH = 1000


def hundreds(run: Run) -> None:
    crowd, comparison = Crowd(run.network, HUNDREDS), Comparison()
    for binary in run.gateways():
        # The Python gateway needs some 20 s for each start, and 20 ms for each call.
        rounds, calls = (run.rounds, run.calls) if binary == run.binary else (1, max(run.calls // 10, 1))
        for _ in range(rounds):
            comparison.add(binary, _announced(crowd, binary, calls, sockets=False))
            comparison.add(binary, _announced(crowd, binary, calls, sockets=True))
            comparison.add(binary, _static(crowd, binary))
            comparison.add(binary, _ready(crowd, binary, is_ours=binary == run.binary))
    comparison.print()


def thousands(run: Run) -> None:
    table([f"{THOUSANDS:,} devices, at most {DESCRIPTORS:,} descriptors", "bmahs-mcp", "Goal"], _thousands(run))


def _announced(crowd: Crowd, binary: Path, calls: int, *, sockets: bool) -> Samples:
    via = "socket pairs" if sockets else "pipes"
    time.sleep(REST_SECONDS)
    start = time.perf_counter()
    gateway = Gateway(crowd.near, binary, sockets=sockets, stderr=subprocess.DEVNULL)
    crowd.call_each(gateway)
    yield Row(f"spawn until each has obeyed a call ({via})", "ms", 3), ms_since(start)
    listed = gateway.request("tools/list")
    assert any(tool["name"].endswith("__brightness") for tool in listed["tools"]), listed
    yield (
        Row("`tools/list`", "kB", 40),
        len(json.dumps(listed, ensure_ascii=False, separators=(",", ":")).encode()) / 1e3,
    )
    each = cost(gateway.process.pid, partial(dim, gateway, crowd.ids[HUNDREDS // 2]), calls)
    yield Row(f"gateway CPU for a call ({via})", "µs", 150), each.cpu
    yield Row(f"memory, anonymous ({via})", "MB", 8), anonymous_mb(gateway.process.pid)
    yield Row(f"memory, resident ({via})", "MB"), resident_mb(gateway.process.pid)
    assert gateway.close() == 0


def _static(crowd: Crowd, binary: Path) -> Samples:
    time.sleep(REST_SECONDS)
    start = time.perf_counter()
    gateway = Gateway(crowd.near, binary, {"BMAHS_STATIC_DEVICES": crowd.addresses()}, stderr=subprocess.DEVNULL)
    crowd.call_each(gateway)
    yield Row("spawn until each has obeyed a call (static addresses)", "ms", 3), ms_since(start)
    assert gateway.close() == 0


def _ready(crowd: Crowd, binary: Path, *, is_ours: bool) -> Samples:
    """Without the cost of 500 calls, which is most of the Python gateway's time in the other rows."""
    time.sleep(REST_SECONDS)
    start = time.perf_counter()
    gateway = Gateway(crowd.near, binary, {"BMAHS_STATIC_DEVICES": crowd.addresses()}, stderr=subprocess.DEVNULL)
    crowd.call_each(gateway, slice(-1, None))
    if is_ours:
        crowd.await_all(gateway)
    yield Row("spawn until all are known and the last obeys (static addresses)", "ms", 3), ms_since(start)
    assert gateway.close() == 0


def _thousands(run: Run) -> Iterator[list[str]]:
    few, many = Crowd(run.network, 5), Crowd(run.network, THOUSANDS)
    for via, sockets in (("pipes", False), ("socket pairs", True)):
        small = _confined(few, run.binary, sockets)
        few.await_all(small)
        start = time.perf_counter()
        large = _confined(many, run.binary, sockets)
        many.await_all(large)
        yield [f"spawn until every hello is read ({via})", f"{figure(ms_since(start))} ms", ""]

        # Past the second query of the start, and the answers to it.
        time.sleep(HEARTBEAT_SECONDS)
        before = cpu_seconds(large.process.pid)
        time.sleep(HEARTBEAT_SECONDS)
        idle = (cpu_seconds(large.process.pid) - before) / HEARTBEAT_SECONDS * 100
        yield [f"CPU when idle ({via})", f"{figure(idle)}% of a core", verdict("5%", idle < 5)]
        yield _memory(f"resident memory when idle ({via})", large)

        # In turns, so that whatever else the machine does falls on both.
        turns = [
            [cost(each.process.pid, partial(dim, each, few.ids[0]), run.calls).cpu for each in (small, large)]
            for _ in range(3 * run.rounds)
        ]
        with_few, with_many = map(statistics.median, zip(*turns, strict=True))
        shown = f"{figure(with_many)} µs, {with_many / with_few:.2f}x the {figure(with_few)} µs with 5 devices"
        yield [f"gateway CPU for a call ({via})", shown, verdict("1.2x", with_many <= 1.2 * with_few)]

        start = time.perf_counter()
        for first in range(0, THOUSANDS, BATCH):
            dim_all(large, many.ids[first : first + BATCH])
        yield [f"a call to each, in batches, with no failure ({via})", f"{figure(ms_since(start))} ms", ""]
        yield _memory(f"resident memory after that ({via})", large)
        assert small.close() == large.close() == 0


def _memory(label: str, gateway: Gateway) -> list[str]:
    resident = resident_mb(gateway.process.pid)
    return [label, f"{figure(resident)} MB", verdict("100 MB", resident < 100)]


def _confined(crowd: Crowd, binary: Path, sockets: bool) -> Gateway:
    return Gateway(crowd.near, binary, sockets=sockets, preexec_fn=confined(DESCRIPTORS), stderr=subprocess.DEVNULL)
