"""A network full of lamps, and the calls that check which of them answered."""

import itertools
import resource
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

from harness import PATIENCE, lamps, until
from harness.client import Gateway, Lines
from harness.network import Network
from harness.shared import HttpSession

Client = Gateway | HttpSession

ALL = slice(None)
_levels = itertools.cycle(range(1, 101))


class Crowd:
    """`count` lamps, a cable away from `near`."""

    def __init__(self, network: Network, count: int) -> None:
        self.near, self.far = network.pair()
        self.ids = [lamps.lamp_id(number) for number in range(count)]
        self.far.ip(f"route add local {lamps.RANGE} dev lo")
        # The lamps inherit this, and may have thousands of connections.
        resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
        self.process = self.far.start(sys.executable, "-m", lamps.__name__, str(count), cwd=Path(__file__).parents[1])
        assert Lines(self.process.stdout).next() == "ready"

    def addresses(self) -> str:
        return ",".join(map(lamps.control, range(len(self.ids))))

    def await_all(self, client: Client) -> None:
        """Only a device whose hello has been read is found by one of its actions."""
        search = {"query": "warmth", "limit": 1, "detail": True}
        until(lambda: client.ok("bmahs_devices", **search)["total"] == len(self.ids), "the lamps")

    def call_each(self, client: Gateway, devices: slice = ALL) -> None:
        for device in self.ids[devices]:
            until(partial(obeys, client, device), f"{device} to obey", 2 * PATIENCE)


def level() -> int:
    """A new one each time, so that a stale reply is noticed."""
    return next(_levels)


def confined(descriptors: int) -> Callable[[], None]:
    """For `preexec_fn`: a limit that the process cannot raise."""
    return partial(resource.setrlimit, resource.RLIMIT_NOFILE, (descriptors, descriptors))


def dim(client: Client, device: str) -> None:
    wanted = level()
    reply = client.ok(f"{device}__brightness", level=wanted)
    assert (reply["lamp"], reply["level"]) == (device, wanted), reply


def obeys(client: Gateway, device: str) -> bool:
    wanted = level()
    reply = client.call("bmahs_call", device=device, action="brightness", args={"level": wanted})
    # The Python gateway takes an id that it does not know yet for a similar one, and says so in Chinese.
    if "近似矫正" in str(reply.get("coerced")):
        return False
    assert not reply["ok"] or (reply["lamp"], reply["level"]) == (device, wanted), reply
    return bool(reply["ok"])


def dim_all(client: Client, devices: list[str]) -> None:
    wanted = level()
    calls = [{"device": device, "action": "brightness", "args": {"level": wanted}} for device in devices]
    batch = client.ok("bmahs_batch", calls=calls)
    assert [result["ok"] for result in batch["results"]] == [True] * len(devices), batch
    # A large batch keeps only each call's outcome.
    assert "truncated" in batch or [result["lamp"] for result in batch["results"]] == devices, batch
