"""How soon a rule acts, and what a thousand rules cost the calls and advertisements that they do not watch."""

import asyncio
import queue
import statistics
import time
from collections.abc import Awaitable, Callable
from functools import partial

from advertisements import PER_SECOND, Bluez, listening
from harness import Json
from harness.client import Gateway
from measure import Run, cost, cpu_seconds
from report import figure, table, verdict
from scripted import Device

RULES = 1000
# A rule that fires more than 20 times in a minute is switched off.
FIRINGS = 15
REST_SECONDS = 0.05
GOAL_MS, GOAL_PERCENT = 5, 10
SWITCH_ON = [{"device": "socket", "action": "on"}]


class Socket(Device):
    """A device with events, which notes when each `on` has come."""

    def __init__(self, bluez: Bluez, name: str) -> None:
        self.switched: queue.Queue[float] = queue.Queue()
        operations: list[Json] = [{"name": action, "description": action, "args": []} for action in ("on", "status")]
        hello = {"id": name, "type": "switch", "name": name, "operations": operations, "notifications": ["event"]}
        super().__init__(bluez.host, hello, lambda _: {"level": 1})

    def received(self, request: Json) -> None:
        if request["method"] == "on":
            self.switched.put(time.perf_counter())


def run(run: Run) -> None:
    table(["Rules", "bmahs-mcp", "Goal"], asyncio.run(_measure(run)))


async def _measure(run: Run) -> list[list[str]]:
    bluez = await Bluez.start(run)
    socket, bell, other = (Socket(bluez, name) for name in ("socket", "bell", "other"))
    addresses = ",".join(device.address for device in (socket, bell, other))
    gateway = await listening(run, bluez, {"BMAHS_STATIC_DEVICES": addresses, "BMAHS_LOOP_GUARD": "off"})
    await asyncio.to_thread(gateway.await_tool, "other__on")

    before = await _costs(run, gateway, bluez)
    await asyncio.to_thread(_add_idle_rules, gateway)
    after = await _costs(run, gateway, bluez)
    rows = []
    for what, without, among in zip(("a call", "an advertisement"), before, after, strict=True):
        percent = (among / without - 1) * 100
        figures = f"{figure(without)} to {figure(among)} µs ({percent:+.0f}%)"
        goal = verdict(f"{GOAL_PERCENT}%", percent < GOAL_PERCENT)
        rows.append([f"gateway CPU for {what}, from no rules to {RULES:,}", figures, goal])

    async def ring() -> None:
        bell.send(method="event", params={"event": "ring"})

    when_warm = {"device": "ble-a40000000000", "reading": "temperature", "above": 50}
    for name in ("idle 0", "idle 1"):
        await asyncio.to_thread(gateway.ok, "bmahs_rules", action="cancel", name=name)
    await asyncio.to_thread(_add, gateway, "ring", {"device": "bell", "event": "ring"})
    await asyncio.to_thread(_add, gateway, "warm", when_warm)
    reactions = {
        "an event": await _reaction_ms(socket, ring, partial(asyncio.sleep, 0)),
        "a packet": await _reaction_ms(socket, partial(bluez.send, 0, 6000), partial(bluez.send, 0, 2000)),
    }
    for what, ms in reactions.items():
        rows.append(
            [f"from {what} to the command at its device", f"{figure(ms)} ms", verdict(f"{GOAL_MS} ms", ms < GOAL_MS)]
        )
    return rows


def _add(gateway: Gateway, name: str, when: Json) -> None:
    gateway.ok("bmahs_rules", action="add", name=name, when=when, calls=SWITCH_ON)


def _add_idle_rules(gateway: Gateway) -> None:
    """A third each are schedules, and triggers on the readings and events of a device that has no news."""
    kinds: list[Json] = [
        {"cron": "0 0 29 2 *"},
        {"device": "bell", "reading": "level", "above": 5},
        {"device": "bell", "event": "never"},
    ]
    for number in range(RULES):
        _add(gateway, f"idle {number}", kinds[number % len(kinds)])


async def _costs(run: Run, gateway: Gateway, bluez: Bluez) -> tuple[float, float]:
    """The medians of the microseconds that a call and an advertisement take."""
    pid = gateway.process.pid
    calls, advertisements = [], []
    for _ in range(run.rounds):
        calls.append((await asyncio.to_thread(cost, pid, partial(gateway.ok, "other__on"), run.calls)).cpu)
        start = cpu_seconds(pid)
        await bluez.advertise(run.calls, 1 / PER_SECOND)
        await bluez.await_reading(gateway)
        advertisements.append((cpu_seconds(pid) - start) / run.calls * 1e6)
    return statistics.median(calls), statistics.median(advertisements)


async def _reaction_ms(
    socket: Socket, trigger: Callable[[], Awaitable[None]], reset: Callable[[], Awaitable[None]]
) -> float:
    times = []
    for _ in range(FIRINGS):
        await reset()
        await asyncio.sleep(REST_SECONDS)
        start = time.perf_counter()
        await trigger()
        times.append(await asyncio.to_thread(socket.switched.get, timeout=5) - start)
    assert socket.switched.empty()
    return statistics.median(times) * 1e3
