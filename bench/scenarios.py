"""What is measured. A scenario runs one gateway once, checks every reply, and yields a sample for each of its rows."""

import ctypes
import itertools
import json
import os
import subprocess
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import psutil

from harness.client import Gateway
from harness.lan import Lan
from harness.network import Network
from harness.reference import EXAMPLES, start_examples

# The Python gateway reads new devices on a timer with this period.
PYTHON_POLL_SECONDS = 5
WARM_UP_CALLS = 50


@dataclass(frozen=True)
class Row:
    label: str
    unit: str


Samples = Iterator[tuple[Row, float]]


@dataclass(frozen=True)
class Trial:
    binary: Path
    calls: int
    # Between 0 and 1, spread evenly over the rounds.
    phase: float


class House:
    """Five of the Python project's example devices, a cable away from the gateway."""

    def __init__(self, network: Network) -> None:
        self.near, self.far = network.pair()
        self.examples = EXAMPLES[:5]
        self._levels = itertools.cycle(range(1, 101))
        observer = Lan(self.near)
        start_examples(self.far, self.examples)
        for example in self.examples:
            observer.hear(3, id=example.id)
        # Left open, it would compete for the processor, and keep the gateway's machine in the group.
        observer.close()

    def level(self) -> int:
        """A new one each time, so that a stale reply is noticed."""
        return next(self._levels)

    def dim(self, gateway: Gateway, device: str) -> None:
        level = self.level()
        reply = gateway.ok(f"{device}__brightness", level=level)
        assert reply["level"] == level, reply


def stdio(house: House, trial: Trial, *, sockets: bool) -> Samples:
    via = "socket pairs" if sockets else "pipes"
    start = time.perf_counter()
    gateway = Gateway(house.near, trial.binary, sockets=sockets, stderr=subprocess.DEVNULL)
    initialized = _ms_since(start)
    gateway.await_tool("light-12__brightness")
    polled = time.perf_counter()
    house.dim(gateway, "light-12")
    yield Row(f"spawn to first action through a device's tool ({via})", "ms"), _ms_since(start)
    yield Row(f"spawn to `initialize` reply ({via})", "ms"), initialized

    for example in house.examples:
        gateway.await_tool(f"{example.id}__on")
    for device, kind in (("light-12", "demo light"), ("sdk-light", "SDK light")):
        cost = cpu_per_call(gateway.process.pid, partial(house.dim, gateway, device), trial.calls)
        yield Row(f"gateway CPU for one call to the {kind} ({via})", "µs"), cost
    resident = psutil.Process(gateway.process.pid).memory_info().rss
    yield Row(f"resident memory, {len(house.examples)} devices ({via})", "MB"), resident / 1e6

    lan = Lan(house.far)
    newcomer = lan.device("newcomer")
    time.sleep((polled + trial.phase * PYTHON_POLL_SECONDS - time.perf_counter()) % PYTHON_POLL_SECONDS)
    start = time.perf_counter()
    newcomer.arrive()
    gateway.await_tool("newcomer__brightness")
    house.dim(gateway, "newcomer")
    yield Row(f"a new device announces, to its tool working ({via})", "ms"), _ms_since(start)
    assert newcomer.controls == ["brightness"]
    lan.close()
    assert gateway.close() == 0


def ctl(house: House, trial: Trial) -> Samples:
    level = house.level()
    start = time.perf_counter()
    done = house.near.run(trial.binary, "ctl", "light-12", "brightness", "--arg", f"level={level}")
    yield Row("`ctl` by id, whole process", "ms"), _ms_since(start)
    assert done.returncode == 0 and json.loads(done.stdout)["level"] == level, done


SCENARIOS: dict[str, Callable[[House, Trial], Samples]] = {
    "pipes": partial(stdio, sockets=False),
    "sockets": partial(stdio, sockets=True),
    "ctl": ctl,
}


def _ms_since(start: float) -> float:
    return (time.perf_counter() - start) * 1e3


def cpu_per_call(pid: int, call: Callable[[], None], calls: int) -> float:
    """Microseconds of user and system time, over all threads. /proc counts only in ticks of 10 ms."""
    clock = ctypes.c_int()
    if error := ctypes.CDLL(None).clock_getcpuclockid(pid, ctypes.byref(clock)):
        raise OSError(error, os.strerror(error))
    for _ in range(WARM_UP_CALLS):
        call()
    start = time.clock_gettime(clock.value)
    for _ in range(calls):
        call()
    return (time.clock_gettime(clock.value) - start) / calls * 1e6
