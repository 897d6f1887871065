"""A mixed house through real BlueZ, for minutes on end: links open and close while other things are listened to.

HOUSE_MINUTES is the length of each test. `-s` prints the counts.
"""

import contextlib
import itertools
import json
import os
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import pytest

from harness import clean_env, until
from harness.guest import PATIENCE, RIG, Gateways

SECONDS = float(os.environ.get("HOUSE_MINUTES", "1.5")) * 60
ENV, ECHO, BTHOME, PLUG, BUTTON, COUNTER = (f"ble-f0b1e00000{number:02}" for number in (2, 3, 4, 7, 9, 10))
COUNT = "b1e00021-5ec0-4e7a-9c1d-0123456789ab"
# A link is closed after 10 idle seconds, which takes BlueZ another 2 or 3.
REST = 14
# For a wait to come round, and for the scan to start again after a link has been made.
SLACK = 4


@dataclass
class Span:
    began: float
    ended: float

    def touches(self, other):
        return self.began <= other.ended + SLACK and other.began <= self.ended + SLACK

    def reports(self, press):
        """A wait that had ended before a press cannot have told of it."""
        return press.began <= self.ended and self.began <= press.ended + SLACK


class Ear:
    """One gateway's unbroken series of waits for the button."""

    def __init__(self, gateways, name):
        self.presses, self.gaps, self.waits = [], [], 0
        self._wait = lambda **more: gateways.ok(name, "bmahs_wait", device=BUTTON, kinds=["reported"], **more)
        until(lambda: gateways.call(name, f"{BUTTON}__read")["ok"], "the button", PATIENCE)
        self._cursor = self._wait(seconds=0)["cursor"]
        self.began = time.monotonic()

    def listen(self, done):
        last = self.began
        while not done.is_set():
            page = self._wait(seconds=1, cursor=self._cursor)
            now = time.monotonic()
            for event in page["events"]:
                if event["event"] == "missed":
                    self.gaps.append(Span(last, now))
                else:
                    self.presses.append((event["data"]["steps"], now))
            self._cursor, last = page["cursor"], now
            self.waits += 1

    def times_heard(self, press):
        """The numbers come round after 256 presses, which take over eight minutes."""
        return sum(number == press["number"] and abs(at - press["at"]) < 120 for number, at in self.presses)


class House:
    def __init__(self, gateways, names):
        self.gateways, self.names = gateways, names
        self.dialling, self.counted = [], []
        self._cursor = 0

    @contextlib.contextmanager
    def making_links(self):
        began = time.monotonic()
        yield
        self.dialling.append(Span(began, time.monotonic()))

    def subscribe(self):
        with self.making_links():
            arguments = {"peripheral": COUNTER, "characteristic": COUNT, "background": True, "timeout": 60}
            self._subscription = self.gateways.ok(self.names[0], "ble__subscribe", **arguments)["subscription"]

    def collect(self):
        before = len(self.counted)
        while True:
            place = {"subscription": self._subscription, "cursor": self._cursor}
            page = self.gateways.ok(self.names[0], "ble__notifications", **place)
            assert not page["ended"] and page["dropped"] == 0, page
            self.counted += [int(note["data"]["hex"], 16) for note in page["notifications"]]
            self._cursor = page["cursor"]
            if not page["waiting"]:
                break
        assert len(self.counted) > before, "the subscription has gone deaf"

    def use(self, name, tool, **arguments):
        """On a slow machine, the other gateway's link or scan may hold this one up for longer than it waits."""
        for _ in range(3):
            result = self.gateways.call(name, tool, **arguments)
            if result.get("code") not in ("busy", "offline") or len(self.names) == 1:
                break
        assert result["ok"], f"{name}, {tool}: {result}"
        return result

    def do_chores(self, name, round_number):
        with self.making_links():
            self.use(name, f"{PLUG}__pulse")
            text = f"{name} {round_number}\n"
            assert self.use(name, f"{ECHO}__send", text=text)["reply"] == text
            assert 21.5 <= self.use(name, f"{ENV}__read")["readings"]["temperature"]["value"] <= 22.4

    def live(self, pool):
        """Does rounds of chores with all gateways at once, and lets the links close between them."""
        end = time.monotonic() + SECONDS
        for round_number in itertools.count(1):
            for chores in [pool.submit(self.do_chores, name, round_number) for name in self.names]:
                chores.result()
            time.sleep(REST)
            self.collect()
            for name in self.names:
                assert len(self.gateways.ok(name, f"{BTHOME}__watch", count=2, seconds=25)["updates"]) == 2
            if time.monotonic() > end and round_number >= 2:
                return round_number


@pytest.mark.timeout(SECONDS + 600)
@pytest.mark.parametrize("names", [["first"], ["first", "second"]], ids=["alone", "with a second gateway"])
def test_every_press_and_notification_is_heard_or_its_gap_is_reported(binary, tmp_path, names):
    settings = {"BMAHS_BLE_PROFILES": str(RIG / "pulse.md"), "BMAHS_BLE_ALLOW_WRITES": f"{PLUG},{ECHO}"}
    env = clean_env(tmp_path, BMAHS_DISCOVERY="off", OUT=str(tmp_path / "out"), **settings)
    gateways, done = Gateways(binary, names, env, RIG / "mixed_house.py", SECONDS + 600), threading.Event()
    with contextlib.closing(gateways), ThreadPoolExecutor(2 * len(names)) as pool:
        ears = [Ear(gateways, name) for name in names]
        listening = [pool.submit(ear.listen, done) for ear in ears]
        house = House(gateways, names)
        try:
            house.subscribe()
            rounds = house.live(pool)
            for name in names[1:]:
                refusal = gateways.call(name, "ble__inspect", peripheral=COUNTER, timeout=4)
                assert refusal["code"] == "busy" and "(process " in refusal["error"], refusal
            ended = time.monotonic()
            time.sleep(2 * SLACK)
            house.collect()
        finally:
            done.set()
        for each in listening:
            each.result()

    air = [json.loads(line) for line in (tmp_path / "out/air.jsonl").read_text().splitlines()]
    links = Counter(entry["name"] for entry in air if entry["what"] == "link")
    print(f"\n{rounds} rounds; links {dict(links)}; {len(house.counted)} notifications")
    assert links["Rig Counter"] == 1 and min(links[name] for name in ("Rig Plug", "Rig Echo", "Rig Env")) >= 2
    assert [entry["on"] for entry in air if entry["what"] == "switch"] == [True, False] * rounds * len(names)
    assert house.counted == list(range(house.counted[0], house.counted[0] + len(house.counted)))
    # Now and then BlueZ puts its scan off for 5 s because a link has ended at the wrong moment.
    closings = [Span(entry["at"], entry["at"] + 5) for entry in air if entry["what"] == "unlink"]
    for name, ear in zip(names, ears, strict=True):
        presses = [each for each in air if each["what"] == "press" and ear.began < each["began"] < ended]
        unheard = [Span(press["began"], press["at"]) for press in presses if ear.times_heard(press) == 0]
        others = [gap for gap in ear.gaps if not any(gap.touches(span) for span in house.dialling)]
        print(f"{name}: {len(presses)} presses, {len(unheard)} unheard; {len(ear.gaps)} of {ear.waits} waits missed")
        print(f"{name}: {len(others)} of those waits were while no link was being made")
        assert [press for press in presses if ear.times_heard(press) > 1] == []
        assert [press for press in unheard if not any(gap.reports(press) for gap in ear.gaps)] == []
        assert [gap for gap in others if not any(gap.touches(span) for span in closings)] == []
        assert sum(any(gap.touches(span) for gap in others) for span in closings) < len(closings) / 2
        assert len(unheard) < len(presses) / 2
