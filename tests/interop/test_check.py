"""`check` across a network: our devices, the Python package's, and one with a switch for each fault of discovery.

Most of a check is waiting, so each test runs its cases side by side, each on a network of its own.
"""

import asyncio
import json
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from xml.etree import ElementTree

from zeroconf import ServiceInfo, Zeroconf

from harness import PATIENCE
from harness.client import Lines
from harness.lan import Lan, Mock
from harness.mdns import SERVICE
from harness.reference import EXAMPLES, TOOLS
from test_our_devices import fan  # noqa: F401

# These rest on when datagrams arrive, so a stalled machine can make them go either way.
TIMED = {"D4 once-a-second", "D6 goodbye-gap?"}


class Report:
    def __init__(self, status, report):
        self.status, self.report = status, report
        self.rules = {rule["id"]: rule["verdict"] for rule in report["rules"]}
        self.points = {f"{rule['id']} {point['name']}": point for rule in report["rules"] for point in rule["points"]}
        marks = {"fail": "", "warn": "?"}
        # A broken "should" ends in a question mark.
        self.broken = {
            name + marks[point["verdict"]]: point["reasons"]
            for name, point in self.points.items()
            if point["verdict"] in marks
        }
        assert status == int("fail" in self.rules.values()) and report["left_held"] is None, report

    def short_of_pass(self):
        return {name for name, point in self.points.items() if point["verdict"] not in ("pass", "not-applicable")}


def check(binary, host, *arguments, **chores):
    """`chores` are what to do when a prompt begins with that word."""
    process = host.start(binary, "check", *arguments, "--json", stderr=subprocess.PIPE)
    with ThreadPoolExecutor(1) as reader:
        output = reader.submit(process.stdout.read)
        prompts = [chores.get(line.decode().split()[0], lambda: None)() or line for line in process.stderr]
        assert output.result(), (arguments, prompts)
        return Report(process.wait(PATIENCE), json.loads(output.result()))


def side_by_side(cases):
    with ThreadPoolExecutor(len(cases)) as pool:
        running = {name: pool.submit(case) for name, case in cases.items()}
        return {name: future.result() for name, future in running.items()}


class Program:
    """A device that its user can stop and start."""

    def __init__(self, start):
        self._start = start
        self.process = start()

    def chores(self):
        return {"Stop": lambda: self.process.send_signal(signal.SIGINT), "Start": self._restart}

    def _restart(self):
        self.process.wait(PATIENCE)
        self.process = self._start()


def renumber(host):
    host.ip("address add 10.77.0.9/25 dev eth0", f"address delete {host.address}/24 dev eth0")


HOUSE = {
    "demo-light": ["--allow-call=on"],
    "demo-lock": ["--allow-call=lock", "--allow-call=unlock"],
    "demo-panel": ["--allow-call=show:message=Hello", "--allow-screen"],
    "demo-switch": ["--allow-call=off"],
    "demo-thermostat": ["--allow-call=set:target=21.5"],
    "demo-speaker": ["--allow-streams"],
    "demo-microphone": ["--allow-streams"],
    "demo-doorbell": ["--allow-occupy"],
}
SLOW_RULES = {"demo-lock": "D17", "demo-panel": "D21", "demo-speaker": "D22"}


def test_our_devices_break_no_rule(binary, network, fan, tmp_path):  # noqa: F811
    cases = {}
    for dialect in ("legacy", "1.0", "1.1", "1.2"):
        near, far = network.pair()
        listing = Lines(far.start(binary, "simulate", "--dialect", dialect).stdout)
        assert {listing.next().split()[0] for _ in HOUSE} == set(HOUSE)
        for device, flags in HOUSE.items():
            slow = ["--slow"] if dialect == "1.2" and device in SLOW_RULES else []
            cases[device, dialect] = partial(check, binary, near, device, *flags, *slow, "--timeout=20")

    near, far = network.pair()
    peripherals = [f"ble-c2de0000000{number}" for number in (1, 2, 3)]
    listing = Lines(far.start(binary, "bridge", *peripherals, "--via", "attic", env={"BMAHS_BLE": "sim"}).stdout)
    for device, address in (listing.next().split() for _ in peripherals):
        cases[device, "1.2"] = partial(check, binary, near, address, "--allow-occupy", "--timeout=20")

    near, far = network.pair(ipv6=True)
    chores = Program(partial(far.start, fan)).chores() | {"Give": partial(renumber, far)}
    flags = ["--allow-call=speed:rpm=600", "--slow", "--await=move,restart", "--timeout=20"]
    cases["attic-fan", "1.2"] = partial(
        check, binary, near, "attic-fan", *flags, "--junit", tmp_path / "fan.xml", **chores
    )

    reports = side_by_side(cases)
    broken = {case: report.broken for case, report in reports.items() if report.broken.keys() - TIMED}
    assert not broken, json.dumps(list(broken.items()), indent=1)
    for (device, dialect), report in reports.items():
        assert report.report["device"]["dialect"] == {"legacy": "bmahs/1"}.get(dialect, f"bmahs/{dialect}")
        assert report.points["D2 announce-fields"]["verdict"] == report.rules["D7"] == "pass", (device, dialect)
    assert reports["attic-fan", "1.2"].short_of_pass() - {"D4 once-a-second", "D6 goodbye-gap"} == {"D24 nowhere-else"}
    for device, rule in SLOW_RULES.items():
        assert reports[device, "1.2"].rules[rule] == "pass", device
    assert reports["demo-microphone", "1.2"].points["D23 session-limit"]["verdict"] == "pass"

    suites = ElementTree.parse(tmp_path / "fan.xml").getroot()
    assert [suite.get("name").split()[0] for suite in suites] == [f"D{number}" for number in range(1, 25)]
    assert len(suites.findall("*/testcase")) == len(reports["attic-fan", "1.2"].points)


# The package has no example of an exclusive device made with its SDK, nor of the type `number`.
SDK_VALVE = """
import sys
sys.path.insert(0, sys.argv[1])
from bmahs_device import Device
valve = Device("Garden valve", "valve", "valve/1", summary="Waters the garden.", hint="Occupy it first.", port=9612,
               occupancy="exclusive")
@valve.op(description="Shuts it.", result="It is shut.")
def shut(ctx): pass
@valve.op(description="Opens it.", result="It is open.",
          args=[{"name": "share", "type": "number", "required": True, "description": "How far."}])
def flow(ctx, share): pass
@valve.op(description="Jams.", result="Never.")
def jam(ctx): raise OSError("/usr/lib/valve is stuck")
valve.run()
"""

# What the Python devices really do, as their source shows.
ALL_FROM_1_1 = {"D13 mode-at-top?"}  # `occupancy` is missing at the top level of the hello
ALL_1_2 = ALL_FROM_1_1 | {
    "D9 needs-id?",  # a request without an id is carried out
    "D14 constraint?",  # they send only `hint`
}
DEMO_1_2 = ALL_1_2 | {"D11 undeclared-argument"}  # an argument named `action` replaces the method
DEMO_EXCLUSIVE = {
    "D5 txt-follows",  # the record is never updated
    "D15 no-empty-holder?",  # `who` says null
    "D17 token-is-bound",  # any agent may use the token
}
DEMO_EXCLUSIVE_FROM_1_1 = DEMO_EXCLUSIVE | {
    "D17 occupies",  # `who` lacks `lease_security`
    "D17 releases",  # the result lacks `busy`
    "D17 says-occupied?",  # another agent's control is `unauthorized`
}
DEMO_1_0 = DEMO_EXCLUSIVE | {"D7 txt-fields"}  # `protocol` is empty
SDK = ALL_1_2 | {
    "D4 ignores-other-versions",
    "D5 announces-changes",
    "D7 registered?",
    "D10 common-fields",  # `who` has no `state`, and `info` no `summary`
    "D15 holder",  # nor does `info` show the holder
}
DEVIATIONS = {
    "light-12": DEMO_1_2,
    "switch-12": DEMO_1_2,
    "light-11": ALL_FROM_1_1,
    "light-12-held": DEMO_1_2 | DEMO_EXCLUSIVE_FROM_1_1,
    "switch-11-held": ALL_FROM_1_1 | DEMO_EXCLUSIVE_FROM_1_1,
    "light-10": DEMO_1_0,
    "switch-10": DEMO_1_0,
    "sdk-light": SDK | {"D2 ipv6-group?"},
    "garden-valve": SDK
    | {
        "D11 works",  # it takes `number` for a string
        "D11 validates",
        "D12 no-internals",  # it quotes the exception
        "D12 retryable",  # and calls it retryable
        "D15 busy",  # always false
        "D17 occupies",  # `lease` for `lease_security`
        "D17 ttl",  # clamped
        "D17 renews",  # with a new token
        "D17 needs-token",  # the holder's `occupy` needs none
        "D17 says-occupied?",
        "D17 releases",
        "D17 echoes-token?",
        "D17 control-renews",
    },
}


def test_the_python_devices_known_deviations_are_reported_and_no_others(binary, network):
    cases = {}
    for example in (example for example in EXAMPLES if example.id in DEVIATIONS):
        near, far = network.pair(ipv6=example.id == "sdk-light")
        flags = ["--allow-call=on"] + (["--allow-call=brightness:level=40"] if "light" in example.id else [])
        flags += {"light-12-held": ["--slow"], "light-12": ["--await=restart"]}.get(example.id, [])
        flags += ["--await=restart"] if example.id == "sdk-light" else []
        cases[example.id] = (near, far, flags, Program(partial(example.start, far)).chores())
    near, far = network.pair()
    far.start(sys.executable, "-c", SDK_VALVE, TOOLS / "sdist/sdk", stderr=subprocess.DEVNULL)
    flags = ["--allow-call=shut", "--allow-call=flow:share=0.5", "--allow-call=jam", "--slow"]
    cases["garden-valve"] = (near, far, flags, {})

    def run(device, near, flags, chores, lan):
        lan.hear(3, kind="announce", id=device)
        return check(binary, near, device, *flags, **chores)

    runs = {name: partial(run, name, near, *rest, Lan(near)) for name, (near, _, *rest) in cases.items()}
    differences = {}
    for device, report in side_by_side(runs).items():
        if wrong := (report.broken.keys() ^ DEVIATIONS[device]) - TIMED:
            differences[device] = {point: report.broken.get(point, "not reported") for point in wrong}
    assert not differences, json.dumps(differences, indent=1)


class Faulty(Mock):
    """Right in all that concerns discovery, but for one fault. On its control port it does the least that serves."""

    def __init__(self, host, fault):
        self.fault, self.host, self.lan = fault, host, Lan(host)
        self.answered, self.off = {}, threading.Event()
        super().__init__(self.lan, "lamp", "0.0.0.0", 0, {"model": "L-1", "event": "online"})
        self.address = host.address
        self.lan.on_datagram = lambda datagram: self.on_query(datagram.message)
        if fault in ("", "TXT lacks busy", "TXT has another type", "TXT is never updated"):
            self.register()
        host.cleanup.callback(self.stop)
        self.power_on()

    def _description(self):
        return super()._description() | {"control": f"tcp://{self.address}:{self.port}"}

    def announce(self):
        fields = {key: value for key, value in self._description().items() if key != "operations"}
        fields |= {"ip": self.address, "port": self.port, "occupancy": "last-wins"}
        fields |= {
            "loopback address": {"ip": "127.0.0.1"},
            "oversized": {"padding": "x" * 1400},
            "no capabilities": {"capabilities": None},
            "another service": {"service": "light/2"},
            "hb too short": {"hb": 1},
            "IPv4 only": {"ipv6": self.host.address6},
            "account in announce": {"email": "someone@example.org"},
            "token in announce": {"token": "feedfacecafebeef"},
        }.get(self.fault, {})
        if self.fault != "never announces" and not self.off.is_set():
            self.lan.send("announce", self.id, **fields)

    def on_query(self, query):
        wanted = {want.strip().lower() for want in query.get("want", "").split(",")}
        forms = {"*", "light"} if self.fault == "ignores want bmahs" else {"*", "light", "bmahs"}
        is_new = time.monotonic() - self.answered.get(query["id"], -1) >= 1 or self.fault == "no limit"
        is_wanted = wanted & forms or self.fault == "answers any type"
        if is_new and is_wanted and query["version"] == 1:
            self.answered[query["id"]] = time.monotonic()
            threading.Timer(0.5 if self.fault == "answers late" else 0.05, self.announce).start()

    def register(self):
        text = {key: self.hello[key] for key in ("protocol", "type", "service", "id", "name", "state")}
        text |= {"txtvers": "1", "capabilities": "on", "security": "lan,none,last-wins", "busy": "0"}
        text |= {"holder": "nobody"}
        text |= {"TXT lacks busy": {"busy": ""}, "TXT has another type": {"type": "fan"}}.get(self.fault, {})
        name = f"{text['name']}.{SERVICE}"
        record = ServiceInfo(
            SERVICE, name, self.port, properties=text, server="lamp.local.", parsed_addresses=[self.address]
        )
        zeroconf = self.host.cleanup.enter_context(self.host.inside(lambda: Zeroconf([self.address])))
        zeroconf.register_service(record, cooperating_responders=True)

    def power_on(self):
        self.off = off = threading.Event()
        self.hello.pop("holder", None)

        def beat():
            for pause in [] if self.fault == "no burst" else [0.3, 0.3]:
                self.announce()
                time.sleep(pause)
            self.announce()
            while not off.wait({"heartbeat too fast": 2, "no heartbeat": 999}.get(self.fault, 5)):
                self.announce()

        threading.Thread(target=beat).start()

    def stop(self):
        self.off.set()
        super().stop()

    def chores(self):
        def stop():
            self.off.set()
            for _ in range(1 if self.fault == "one goodbye" else 2):
                self.lan.send("goodbye", self.id, state="offline", event="offline")
                time.sleep(0.3)
            self.stop()

        def start():
            if self.fault != "announces before it listens":
                self.listen("0.0.0.0", self.port)
            self.power_on()

        def move():
            renumber(self.host)
            self.announce()

        return {"Stop": stop, "Start": start, "Give": move}

    def _answer(self, method, params):
        if method == "on":
            self.hello["holder"] = params.get("agent", "anonymous")
            if self.fault != "silent about holders":
                self.announce()
        return super()._answer(method, params)

    async def _serve(self, reader, writer):
        with suppress(ValueError, KeyError, TypeError, AttributeError):
            return await super()._serve(reader, writer)
        writer.close()
        del self._clients[asyncio.current_task()]


CALL, SLOW, RESTART = ["--allow-call=on"], ["--slow"], ["--await=restart"]
FAULTS = {
    "": ([*SLOW, *RESTART], None),
    "another service": ([], "D1 same-identity"),
    "never announces": ([], "D2 ipv4-group"),
    "oversized": ([], "D2 datagrams"),
    "no capabilities": ([], "D2 announce-fields"),
    "loopback address": ([], "D2 addresses"),
    "hb too short": ([], "D3 hb"),
    "IPv4 only": ([], "D3 dual-stack"),
    "heartbeat too fast": (SLOW, "D3 period"),
    "no heartbeat": (SLOW, "D3 period"),
    "no burst": (RESTART, "D3 burst"),
    "announces before it listens": (RESTART, "D3 listens-first"),
    "ignores want bmahs": ([], "D4 answers"),
    "answers late": ([], "D4 jitter"),
    "answers any type": ([], "D4 ignores-other-types"),
    "no limit": ([], "D4 once-a-second"),
    "silent about holders": (CALL, "D5 announces-changes"),
    "TXT is never updated": (CALL, "D5 txt-follows"),
    "keeps its old address": (["--await=move"], "D5 follows-address"),
    "one goodbye": (RESTART, "D6 goodbyes"),
    "TXT lacks busy": ([], "D7 txt-fields"),
    "TXT has another type": ([], "D7 txt-matches"),
    "token in announce": ([], "D19 discovery-data D19 tokens"),
    "account in announce": ([], "D19 discovery-data"),
}


def test_each_fault_of_discovery_is_reported_and_no_other(binary, network):
    cases = {}
    for fault, (flags, _) in FAULTS.items():
        near, far = network.pair(ipv6=fault == "IPv4 only")
        device = Faulty(far, fault)
        cases[fault] = partial(check, binary, near, f"tcp://{far.address}:{device.port}", *flags, **device.chores())
    reports = side_by_side(cases)

    def failures(report):
        rules = {"D1", "D2", "D3", "D4", "D5", "D6", "D7", "D19"}
        return " ".join(sorted(name for name in report.broken if name.split()[0] in rules and name[-1] != "?")) or None

    assert {fault: failures(report) for fault, report in reports.items()} == {
        fault: expected for fault, (_, expected) in FAULTS.items()
    }
    assert [reports[""].rules[rule] for rule in ("D4", "D6", "D7")] == ["pass"] * 3
    assert "D7 registered?" in reports["oversized"].broken and "D2 ipv6-group?" in reports["IPv4 only"].broken
    assert "feedface" not in json.dumps(reports["token in announce"].report)
