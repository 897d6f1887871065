"""A shared gateway under churn, with rules and a Bluetooth proxy: its memory, tasks and descriptors must stay flat.

    tests/interop/run soak.py -n0 -s

It takes 20 minutes, or SOAK_MINUTES, so it is no part of the suite. It needs BMAHS_ESPHOME_RIG.
"""

import itertools
import os
import random
import re
import statistics
import subprocess
import time
from collections import Counter, deque
from pathlib import Path
from typing import Any, NamedTuple

import pytest

from harness import until
from harness.client import Lines
from harness.crowd import level
from harness.esphome import BATTERY, DEVICE, ECHO, Rig, through
from harness.lan import Lan, Mock
from harness.network import Host
from harness.shared import HttpSession, start_http

SECONDS = 60 * float(os.environ.get("SOAK_MINUTES", "20"))
ROUND = 1.0
SHARED_TOKEN = "the-token-of-the-soak-0123456789"
# A silent device is forgotten after a minute, and all else sooner.
SETTLING = 150
# The journal keeps 20,000 records, which is four for each of half of these.
FILLERS = 10_000
# The gateway keeps this many rules, and those that are over make way for new ones.
MAX_RULES = 1000
# SQLite keeps this much of a file in memory.
CACHED_HISTORY_BYTES = 2000 * 1024
# These stay for the whole soak. Each names what it runs on.
STANDING_RULES = {
    "each minute": {"cron": "* * * * *"},
    "light on": {"device": "demo-light", "reading": "on", "equals": "true"},
    "frost": {"device": DEVICE, "reading": "temperature", "below": 0},
}


class Load(NamedTuple):
    kilobytes: float
    tasks: float
    descriptors: float

    def is_as_idle_as(self, other: "Load") -> bool:
        return self.tasks <= other.tasks and self.descriptors <= other.descriptors


# By how much the last quarter may differ from the second. What leaks once a round comes to 600 of them by then.
TOLERANCE = Load(kilobytes=1024, tasks=20, descriptors=10)


class Gauge:
    """Memory and descriptors as the kernel counts them, and tasks as the gateway's debug log does."""

    def __init__(self, pid: int, log: Path) -> None:
        self._process = Path(f"/proc/{pid}")
        self._log = log
        self._position = 0
        self._tasks = 0

    def read(self) -> Load:
        with self._log.open() as log:
            log.seek(self._position)
            self._tasks = int([self._tasks, *re.findall(r"(\d+) tasks", log.read())][-1])
            self._position = log.tell()
        (kilobytes,) = re.findall(r"RssAnon:\s*(\d+)", (self._process / "status").read_text())
        return Load(int(kilobytes), self._tasks, len(os.listdir(self._process / "fd")))

    def open_files(self) -> list[str]:
        return sorted(Path(os.path.realpath(link)).name for link in (self._process / "fd").iterdir())


class Churn:
    """In each round a device comes, one moves and one goes, and a client does a bit of everything."""

    def __init__(self, binary: Path, near: Host, lan: Lan, named_token: str, proxy: Rig) -> None:
        self.outcomes: Counter[tuple[str, bool]] = Counter()
        self._proxy = proxy
        self._binary, self._near, self._lan, self._named_token = binary, near, lan, named_token
        self._dice = random.Random(1)
        self._visitors: deque[Mock] = deque()
        self._house = self._start_house()

    def round(self, number: int) -> None:
        self._move_devices(number)
        token, client = self._dice.choice(
            [(SHARED_TOKEN, None), (self._named_token, None), (self._named_token, f"client-{number}")]
        )
        session = HttpSession(self._near, token, client)
        self._use(session, number)
        self._use_rules_and_proxy(session, number)
        ending = self._dice.random()
        if ending < 0.7:
            self._call(session, "stop", "bmahs_stream", action="stop")
            session.call("bmahs_release", device="demo-lock")
            session.end()
        elif ending < 0.85:
            session.end()
        else:
            session.hang_up({"name": "bmahs_wait", "arguments": {"device": "demo-doorbell", "name": "x", "seconds": 5}})

    def stop(self) -> None:
        while self._visitors:
            self._visitors.pop().leave()
        self._house.terminate()

    def _move_devices(self, number: int) -> None:
        self._visitors.append(self._lan.device(f"visitor-{number}").announce(hb=5))
        mover = self._dice.choice(self._visitors)
        mover.stop()
        mover.listen(self._dice.choice(["10.77.0.2", "10.77.0.3"]))
        mover.announce(hb=5)
        if len(self._visitors) > 12:
            oldest = self._visitors.popleft()
            oldest.stop() if number % 4 == 0 else oldest.leave()
        if number % 45 == 44:
            self._house.kill() if number % 2 else self._house.terminate()
            self._house.wait()
            self._house = self._start_house()

    def _use(self, session: HttpSession, number: int) -> None:
        visitors = [visitor.id for visitor in self._visitors]
        session.request("tools/list")
        self._call(session, "list", "bmahs_devices", query="demo")
        self._call(session, "call", "bmahs_call", device=visitors[0], action="brightness", args={"level": 5})
        self._call(session, "batch", "bmahs_batch", calls=[{"device": each, "action": "on"} for each in visitors[:4]])
        self._call(session, "lease", "bmahs_call", device="demo-lock", action="lock")
        cursor = session.call("bmahs_wait", device="demo-doorbell", seconds=0).get("cursor", "0")
        session.call("bmahs_call", device="demo-doorbell", action="press")
        self._call(session, "wait", "bmahs_wait", device="demo-doorbell", cursor=cursor, seconds=1)
        source = {"from": "demo-microphone"}
        if number % 4 == 0:
            via = self._dice.choice(["join", "relay"])
            self._call(session, via, "bmahs_stream", action="connect", to=["demo-speaker"], via=via, **source)
        if number % 20 == 1:
            self._call(session, "record", "bmahs_stream", action="record", seconds=0.1, **source)
        if number % 20 == 11:
            self._call(session, "screenshot", "bmahs_screenshot", device="demo-panel")
            self._call(session, "refresh", "bmahs_refresh")

    def _use_rules_and_proxy(self, session: HttpSession, number: int) -> None:
        self._call(session, "sensor", "bmahs_read", device=DEVICE, action="read")
        if number % 5 == 0:
            # Each timer writes its own number, so the peripheral shows any that ran twice.
            args = {"peripheral": DEVICE, "characteristic": ECHO, "hex": f"{number:04x}"}
            rule = {"name": f"timer {number}", "when": {"in": "2s"}}
            calls = [{"device": "ble", "action": "write", "args": args}]
            self._call(session, "timer", "bmahs_rules", action="add", calls=calls, **rule)
        if number % 10 == 3:
            self._call(session, "switch", "bmahs_call", device="demo-light", action="on" if number % 20 == 3 else "off")
            self._call(session, "history", "bmahs_history", since="1h")
        if number % 100 == 99:
            self._proxy.kill()
            self._proxy.start()

    def _call(self, session: HttpSession, what: str, tool: str, /, **arguments: Any) -> None:
        self.outcomes[what, session.call(tool, **arguments)["ok"]] += 1

    def _start_house(self) -> subprocess.Popen[bytes]:
        house = self._lan.host.start(self._binary, "simulate", stderr=subprocess.DEVNULL)
        Lines(house.stdout).next()
        return house


def fill_the_journal(session: HttpSession, lan: Lan) -> None:
    """With devices that come and go, as those of the rounds do, until it has begun to forget them."""
    for batch in range(FILLERS // 50):
        devices = [lan.device(f"filler-{batch}-{number}") for number in range(50)]

        def are_known(devices: list[Mock] = devices, query: str = f"filler-{batch}-") -> bool:
            listed = session.ok("bmahs_devices", query=query, detail=True)["devices"]
            ready = {each["id"] for each in listed if each["ops_ready"]}
            return not [device.announce() for device in devices if device.id not in ready]

        until(are_known, "their hellos")
        for device in devices:
            device.announce(holder="one").announce(holder="another").leave()
    first = session.ok("bmahs_wait", cursor="0", kinds=["holder"], seconds=0)["events"][0]
    assert first["event"] == "missed"


def fill_the_history(session: HttpSession, lan: Lan, file: Path) -> None:
    """With calls, until the file is larger than its cache."""
    lamps = [lan.device(f"busy-{number}") for number in range(50)]

    def is_full() -> bool:
        for lamp in lamps:
            lamp.announce()
            session.call("bmahs_call", device=lamp.id, action="brightness", args={"level": level()})
        return file.exists() and file.stat().st_size > CACHED_HISTORY_BYTES

    until(is_full, "the history to grow", 2 * SETTLING)
    for lamp in lamps:
        lamp.leave()


def fill_the_rules(session: HttpSession, lan: Lan) -> None:
    """With timers that have run. They call the adapter too, so that those of the rounds are no larger."""
    lamp = lan.device("timed").arrive()
    until(lambda: session.call("bmahs_call", device=lamp.id, action="brightness", args={"level": 1})["ok"], "the lamp")
    read = {"device": "ble", "action": "read", "args": {"peripheral": DEVICE, "characteristic": BATTERY}}
    until(lambda: session.call("bmahs_call", **read)["ok"], "the peripheral")
    calls = [read, {"device": lamp.id, "action": "on"}]
    for number in range(MAX_RULES):
        lamp.announce()
        session.ok("bmahs_rules", action="add", name=f"filler {number}", when={"in": "1s"}, calls=calls)
    until(lambda: lamp.controls.count("on") == MAX_RULES, "the timers", SETTLING)
    lamp.leave()


def add_standing_rules(session: HttpSession) -> None:
    for name, when in STANDING_RULES.items():
        calls = [{"device": "notify", "action": "send", "args": {"text": name}}]

        def is_added(name: str = name, when: Any = when, calls: Any = calls) -> bool:
            return bool(session.call("bmahs_rules", action="add", name=name, when=when, calls=calls)["ok"])

        until(is_added, f"the devices of the rule {name}")


def median(loads: list[Load]) -> Load:
    return Load(*(statistics.median(column) for column in zip(*loads, strict=True)))


@pytest.mark.esphome
@pytest.mark.timeout(SECONDS + 1500)
def test_memory_tasks_and_descriptors_stay_flat(binary: Path, near: Host, lan: Lan, tmp_path: Path) -> None:
    lan.host.ip("address add 10.77.0.3/24 dev eth0")
    state = {"BMAHS_STATE_DIR": str(tmp_path / "state")}
    named_token = near.run(binary, "token", "add", "ada", env=state).stdout.strip()
    settings = {"BMAHS_HTTP_IDLE": "10", "BMAHS_AUTO_OCCUPY_TTL": "10", "BMAHS_LOG_LEVEL": "debug"}
    proxy = Rig(lan.host, tmp_path, "noise", crowd=20)
    settings |= through(proxy.setting) | {"BMAHS_DISCOVERY": "on"}
    with (tmp_path / "log").open("wb") as log:
        server = start_http(near, binary, "--token", SHARED_TOKEN, env=state | settings, stderr=log)
    gauge = Gauge(server.pid, tmp_path / "log")
    lan.hear(kind="query")
    until(lambda: gauge.read().tasks, "the first count of tasks")
    at_start = gauge.read()
    session = HttpSession(near, SHARED_TOKEN)
    # These stores grow to their limits by design. Once they are full, growth is a leak.
    fill_the_rules(session, lan)
    fill_the_history(session, lan, tmp_path / "state/history.sqlite")
    fill_the_journal(session, lan)
    session.end()
    until(lambda: gauge.read().tasks <= at_start.tasks, "the tasks of the filling to end", SETTLING)
    at_rest = gauge.read()
    # A few files are opened at their first use.
    assert at_rest.descriptors <= at_start.descriptors + TOLERANCE.descriptors
    print(f"\nThe stores are full: {at_rest}, with {gauge.open_files()}", flush=True)

    churn = Churn(binary, near, lan, named_token, proxy)
    add_standing_rules(HttpSession(near, named_token))
    began = time.monotonic()
    quarters: list[list[Load]] = [[], [], [], []]
    for number in itertools.count():
        if (elapsed := time.monotonic() - began) >= SECONDS:
            break
        churn.round(number)
        time.sleep(max(0.0, began + elapsed + ROUND - time.monotonic()))
        quarters[int(4 * elapsed / SECONDS)].append(gauge.read())
    churn.stop()
    for name in STANDING_RULES:
        HttpSession(near, named_token).ok("bmahs_rules", action="cancel", name=name)

    print(f"\n{number} rounds. At rest: {at_rest}")
    for place, loads in enumerate(quarters, 1):
        print(f"Median of quarter {place}: {median(loads)}")
    kinds = sorted({what for what, _ in churn.outcomes})
    print("Worked, and failed:", {what: (churn.outcomes[what, True], churn.outcomes[what, False]) for what in kinds})
    writes = proxy.writes()
    print(f"The timers' writes that arrived: {len(writes)}")
    assert len(set(writes)) == len(writes) >= churn.outcomes["timer", True] / 2
    try:
        until(lambda: gauge.read().is_as_idle_as(at_rest), "tasks and descriptors to be as few as at rest", SETTLING)
    finally:
        print(f"Afterwards: {gauge.read()}, with {gauge.open_files()}")
    # Devices are often away, or held by a client that has vanished, so some of each kind fail.
    assert all(churn.outcomes[what, True] >= churn.outcomes[what, False] / 3 for what in kinds)
    for name, early, late, tolerance in zip(
        Load._fields, median(quarters[1]), median(quarters[3]), TOLERANCE, strict=True
    ):
        assert late - early <= tolerance, f"{name} grew"
    assert "panicked" not in (tmp_path / "log").read_text()
