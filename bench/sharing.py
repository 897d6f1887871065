"""Scenarios for `http`: each client has a bearer token, an MCP session and a kept-alive connection."""

import subprocess
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import psutil

from harness import PATIENCE, until
from harness.lan import Lan
from harness.shared import HttpSession, start_http
from scenarios import House, Row, Samples, Trial, cpu_per_call

TOKEN = "benchmark"
LONG_RUN = 100_000
CROWD, CROWD_CALLS = 200, 20


def http(house: House, trial: Trial) -> Samples:
    with _serving(house, trial) as pid:
        for device, kind in (("light-12", "demo light"), ("sdk-light", "SDK light")):
            cost = cpu_per_call(pid, _dimmer(house, device), trial.calls)
            yield Row(f"gateway CPU for one call to the {kind} (HTTP)", "µs"), cost


def endurance(house: House, trial: Trial) -> Samples:
    with _serving(house, trial) as pid:
        dim = _dimmer(house, "sdk-light")
        for calls, when in ((0, "at first"), (LONG_RUN, f"after {LONG_RUN:,} calls")):
            for _ in range(calls):
                dim()
            yield Row(f"one HTTP session {when}: gateway CPU for one call", "µs"), cpu_per_call(pid, dim, trial.calls)
            yield Row(f"one HTTP session {when}: resident memory", "MB"), psutil.Process(pid).memory_info().rss / 1e6


def crowd(house: House, trial: Trial) -> Samples:
    """Any error, or a call that reaches another device, stops the run."""
    lan = Lan(house.far)
    lamps = [lan.device(f"lamp-{number}") for number in range(CROWD)]
    with _serving(house, trial, BMAHS_STATIC_DEVICES=",".join(lamp.control for lamp in lamps)):
        sessions = [HttpSession(house.near, TOKEN) for _ in lamps]
        until(lambda: _knows(sessions[0], lamps[-1].id), "the lamps")
        together = threading.Barrier(CROWD)

        def work(number: int) -> None:
            together.wait(PATIENCE)
            for level in range(CROWD_CALLS):
                call = {"device": lamps[number].id, "action": "brightness", "args": {"level": level}}
                assert sessions[number].ok("bmahs_call", **call)["level"] == level

        start = time.perf_counter()
        with ThreadPoolExecutor(CROWD) as clients:
            list(clients.map(work, range(CROWD)))
        label = f"{CROWD} HTTP clients make {CROWD_CALLS} calls each to {CROWD} devices, with no error"
        yield Row(label, "ms"), (time.perf_counter() - start) * 1e3
    assert all(lamp.controls == ["brightness"] * CROWD_CALLS for lamp in lamps)
    lan.close()


@contextmanager
def _serving(house: House, trial: Trial, **settings: str) -> Iterator[int]:
    flags = ["--host", "127.0.0.1", "--token", TOKEN]
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    process = start_http(house.near, trial.binary, *flags, env=settings, **quiet)
    yield process.pid
    process.kill()
    process.wait()


def _dimmer(house: House, device: str) -> Callable[[], None]:
    session, tool = HttpSession(house.near, TOKEN), f"{device}__brightness"
    until(lambda: any(listed["name"] == tool for listed in session.request("tools/list")["tools"]), tool)

    def dim() -> None:
        level = house.level()
        assert session.ok(tool, level=level)["level"] == level

    return dim


def _knows(session: HttpSession, device: str) -> bool:
    listed = session.request("tools/call", name="bmahs_describe", arguments={"device": device})
    return not listed.get("isError")
