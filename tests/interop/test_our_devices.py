"""The device library's discovery, as an independent observer sees it on the wire.

Where a message must come "at once", a test asks for several and shows that heartbeats cannot account for them.
"""

import json
import signal
import socket
import statistics
import subprocess
import time
from pathlib import Path

import pytest

from harness import PATIENCE, until
from harness.client import Lines
from harness.lan import Lan
from harness.mdns import Mdns
from harness.network import cable

HEARTBEAT = 5
BURST = 3


@pytest.fixture(scope="session")
def fan():
    build = ["cargo", "build", "--workspace", "--example", "fan", "--message-format", "json"]
    messages = subprocess.check_output(build, cwd=Path(__file__).parents[2], text=True).splitlines()
    (executable,) = filter(None, (json.loads(message).get("executable") for message in messages))
    return executable


class Observed:
    """One of our devices on a dual-stack network, watched from the other end of the cable."""

    def __init__(self, network, command, device_id, method, arguments):
        self.id, self.method, self.arguments = device_id, method, arguments
        self.near, self.far = network.pair(ipv6=True)
        self.lan, self.lan6 = Lan(self.near), Lan(self.near, ipv6=True)
        self.refused = []
        self.lan.on_datagram = self.dial_at_once
        self.process = self.far.start(*command)
        self.announce = self.announces(1)[0].message
        self.lan.on_datagram = lambda _: None

    def dial_at_once(self, datagram):
        with socket.socket() as probe:
            self.refused.append(probe.connect_ex((self.far.address, datagram.message["port"])))

    def announces(self, count=0, since=0, **fields):
        return self.lan.hear(count, since, kind="announce", id=self.id, **fields)

    def settle(self):
        """Waits out the announces of start-up, and returns the time."""
        self.announces(BURST)
        return time.time()

    def connect(self, address):
        connection = self.near.inside(lambda: socket.create_connection((address, self.announce["port"]), PATIENCE))
        lines = Lines(self.near.cleanup.enter_context(connection))
        return connection, lines, lines.json()["params"]

    def control_as(self, agent):
        connection, lines, _ = self.connect(self.far.address)
        request = {"jsonrpc": "2.0", "id": 1, "method": self.method, "params": self.arguments | {"agent": agent}}
        connection.sendall(json.dumps(request).encode() + b"\n")
        assert "result" in lines.json()
        connection.close()


def heartbeats(since):
    """The most that can have been sent."""
    return 1 + int((time.time() - since) / HEARTBEAT)


@pytest.fixture(params=["fan", "simulate"])
def device(request, binary, network):
    if request.param == "fan":
        return Observed(network, [request.getfixturevalue("fan")], "attic-fan", "speed", {"rpm": 900})
    return Observed(network, [binary, "simulate"], "demo-light", "on", {})


def test_it_listens_on_both_stacks_and_then_announces_on_both_groups(device):
    assert set(device.refused) == {0}
    for address in (device.far.address, device.far.address6):
        assert device.connect(address)[2]["id"] == device.id
    for lan, hops in ((device.lan, 2), (device.lan6, 1)):
        lan.hear(BURST, id=device.id)
        for datagram in lan.heard():
            message = datagram.message
            assert datagram.size <= 1400
            assert datagram.hops == hops
            assert (message["version"], message["kind"], message["busy"]) == (1, "announce", False)
            assert abs(message["timestamp"] - datagram.time) < PATIENCE
            assert message["ip"] == device.far.address
            assert message["control"] == f"tcp://{device.far.address}:{message['port']}"
            assert message["service"].startswith(f"{message['type']}/")
            assert message["name"] and message["summary"]
            assert {"describe", "info", "who"} <= set(message["capabilities"])
    assert device.announce["state"] == "online"
    assert device.announce["security"] == {"scope": "lan", "auth": "none", "occupancy": "last-wins"}


def test_a_burst_of_three_is_followed_by_heartbeats(device):
    first, _, third, heartbeat = device.announces(BURST + 1)[: BURST + 1]
    period = device.announce.get("hb", HEARTBEAT)
    assert period >= HEARTBEAT
    assert [int((each.time - first.time + 0.5) / period) > 0 for each in (third, heartbeat)] == [False, True]


def test_matching_queries_are_answered_after_a_pause(device):
    start, pauses = device.settle(), []
    kind = device.announce["type"]
    for number, want in enumerate(["*", "", "bmahs", kind, f"kettle, {kind.upper()} ", "*"]):
        asked = time.time()
        (device.lan6 if number == 5 else device.lan).send("query", f"asker-{number}", want=want)
        answer = (device.lan6 if number == 5 else device.lan).hear(1, asked, id=device.id)[0]
        pauses.append(answer.time - asked)
    # One unanswered query would have waited for a heartbeat; by chance, one answer may be a heartbeat.
    assert sum(pause > HEARTBEAT / 2 for pause in pauses) == 0
    assert statistics.median(pauses) >= 0.02
    assert len(device.announces(since=start)) > heartbeats(start)


def test_other_queries_are_ignored_and_one_sender_is_answered_once_a_second(device):
    start = device.settle()
    for number in range(8):
        device.lan.send("query", "insistent")
        device.lan.send("query", f"kettle-{number}", want="kettle")
        device.lan.send("query", f"future-{number}", version=2)
        device.lan.send("query", f"foreign-{number}", protocol="ssdp/1")
        device.lan.send_bytes(b"\xff not JSON")
        # Longer than the longest pause, so that answers are not merged.
        time.sleep(0.15)
    answers = device.announces(1, start)
    assert len(answers) <= 1 + int(time.time() - start) + heartbeats(start)


def test_a_new_holder_is_announced_at_once(device):
    start = device.settle()
    agents = [f"agent-{number}" for number in range(4)]
    for agent in agents:
        device.control_as(agent)
        device.announces(1, holder=agent)
    assert len(agents) > heartbeats(start)


def test_a_new_address_reaches_announce_hello_and_mdns_without_a_goodbye(device):
    mdns = Mdns(device.near).browse()
    until(lambda: mdns.find(device.id), "the mDNS record")
    device.far.ip("address flush dev eth0 to 10.77.0.0/24", "address add 10.77.0.9/24 dev eth0")
    control = f"tcp://10.77.0.9:{device.announce['port']}"
    device.announces(1, ip="10.77.0.9", control=control)
    assert device.connect("10.77.0.9")[2]["control"] == control

    def moved():
        record = mdns.find(device.id)
        return record and record.decoded_properties["ip"] == "10.77.0.9" and "10.77.0.9" in record.parsed_addresses()

    until(moved, "the mDNS record to follow")
    assert device.lan.heard(kind="goodbye") == []


def test_an_interface_that_comes_up_later_gets_announces_and_mdns(device, network):
    garage = network.host()
    cable(garage, device.far, 1)
    garage.address = "10.77.1.1"
    mdns = Mdns(garage).browse()
    Lan(garage, "eth1").hear(kind="announce", id=device.id, ip="10.77.1.2")
    until(lambda: (found := mdns.find(device.id)) and "10.77.1.2" in found.parsed_addresses(), "the mDNS record")


def test_mdns_mirrors_the_announce(device):
    mdns = Mdns(device.near).browse()
    record = until(lambda: mdns.find(device.id), "the mDNS record")
    announce = device.announce
    assert (record.get_name(), record.server, record.port) == (
        announce["name"],
        f"{device.id}.local.",
        announce["port"],
    )
    assert device.far.address in record.parsed_addresses()
    assert "127.0.0.1" not in record.parsed_addresses()
    expected = {key: announce[key] for key in ("protocol", "type", "service", "id", "name", "state", "ip")} | {
        "txtvers": "1",
        "busy": "0",
        "security": "lan,none,last-wins",
        "capabilities": ",".join(announce["capabilities"]),
    }
    assert expected.items() <= record.decoded_properties.items()

    device.control_as("hub")
    until(lambda: (found := mdns.find(device.id)) and found.decoded_properties.get("holder") == "hub", "the holder")
    device.process.terminate()
    until(lambda: not mdns.find(device.id), "the record to be withdrawn")


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM], ids=lambda stop: stop.name)
def test_it_leaves_with_two_goodbyes(device, stop):
    device.process.send_signal(stop)
    assert device.process.wait(PATIENCE) == 0
    for lan in (device.lan, device.lan6):
        goodbyes = lan.hear(2, kind="goodbye", id=device.id, state="offline", event="offline")
        assert len(goodbyes) == 2
        assert lan.heard(goodbyes[0].time, kind="announce", id=device.id) == []
