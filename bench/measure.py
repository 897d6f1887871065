"""What a run was asked for, and the clocks and gauges."""

import ctypes
import os
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import psutil

from harness.network import Network
from harness.reference import PYTHON_GATEWAY

# A device answers one query a second from each sender, and mDNS repeats a record no more often.
REST_SECONDS = 1.2


@dataclass(frozen=True)
class Run:
    binary: Path
    network: Network
    folder: Path
    rounds: int
    calls: int
    size: int
    alone: bool

    def gateways(self) -> list[Path]:
        return [self.binary] if self.alone else [PYTHON_GATEWAY, self.binary]


@dataclass(frozen=True)
class Cost:
    """Of one call, in microseconds: the gateway's mean processor time, and the client's median wait."""

    cpu: float
    elapsed: float


def cost(pid: int, call: Callable[[], object], calls: int) -> Cost:
    for _ in range(calls // 20):
        call()
    start = cpu_seconds(pid)
    elapsed = median_seconds(call, calls)
    return Cost((cpu_seconds(pid) - start) / calls * 1e6, elapsed * 1e6)


def median_seconds(call: Callable[[], object], calls: int) -> float:
    times = []
    for _ in range(calls):
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def cpu_seconds(pid: int) -> float:
    """User and system time, over all threads. /proc counts only in ticks of 10 ms."""
    clock = ctypes.c_int()
    if error := ctypes.CDLL(None).clock_getcpuclockid(pid, ctypes.byref(clock)):
        raise OSError(error, os.strerror(error))
    return time.clock_gettime(clock.value)


def resident_mb(pid: int) -> float:
    return psutil.Process(pid).memory_info().rss / 1e6


def anonymous_mb(pid: int) -> float:
    """Leaves out the program's code, which processes share and the kernel can drop."""
    memory = psutil.Process(pid).memory_info()
    return (memory.rss - memory.shared) / 1e6


def ms_since(start: float) -> float:
    return (time.perf_counter() - start) * 1e3
