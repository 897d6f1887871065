"""The one-file device in devices/python, under CPython and under MicroPython with the memory of a small board."""

import json
import os
import socket
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest

from harness import PATIENCE, until
from harness.client import Gateway, Lines
from harness.lan import Lan
from harness.reference import PYTHON_GATEWAY
from test_check import TIMED, Program, check, renumber, side_by_side

FOLDER = Path(__file__).parents[2] / "devices/python"
LAMP, SENSOR = FOLDER / "examples/lamp.py", FOLDER / "examples/sensor.py"
INTERPRETERS = {
    "CPython": [sys.executable, "-B"],
    "MicroPython": [os.environ.get("MICROPYTHON", "micropython"), "-X", "heapsize=256k"],
}
# The library has no mDNS, which the protocol only recommends.
LACKS = {"D7 registered?"}

GATE = """
import asyncio
from bmahs import Bool, Device, Failure, Number, String

gate = Device("gate", "gate", "Gate " + "门" * 55, "很长的说明。" * 100, exclusive=True)
state = {"is_open": False, "motor": float("nan")}
stopped = asyncio.Event()

PACE = String("How quickly.", enum=["slow", "fast"], default="slow")

@gate.operation("Opens it.", share=Number("How far.", 0, 1, default=1), pace=PACE)
def open(share, pace):
    state["is_open"] = share > 0
    gate.emit("moved", pace=pace)

@gate.operation("Moves until it is stopped.")
async def move():
    await stopped.wait()

@gate.operation("Stops it.")
def stop():
    stopped.set()

@gate.operation("Cancels itself.")
async def give_up():
    await asyncio.sleep(0)
    raise asyncio.CancelledError

@gate.operation("Returns something.", what=String("What.", enum=["true", "false", "number", "object"]))
def answer(what):
    for number in range(40):
        gate.emit("counted", number=number)
    return {"true": True, "false": False, "number": 7, "object": {"it": object()}}[what]

@gate.operation("Lets the wind move it.", read_only=True)
def blow():
    state["is_open"] = not state["is_open"]

@gate.operation("Jams.")
def jam():
    raise OSError("/secret/path")

@gate.operation("Refuses.")
def refuse():
    raise Failure("bad-state", "Someone is in the way.")

@gate.status(is_open=Bool("True while it is open."), motor=Number("The current."))
def status():
    return state

gate.run()
"""


@pytest.fixture(params=INTERPRETERS)
def python(request):
    return INTERPRETERS[request.param]


@pytest.fixture
def gate(tmp_path):
    """An exclusive device, as a maker would write it beside a copy of the library."""
    (tmp_path / "bmahs.py").write_bytes((FOLDER / "bmahs.py").read_bytes())
    (tmp_path / "gate.py").write_text(GATE)
    return tmp_path / "gate.py"


class Client:
    def __init__(self, host, address, port=9527):
        def connect():
            try:
                return host.inside(lambda: socket.create_connection((address, port), PATIENCE))
            except ConnectionRefusedError:
                return None

        self.socket = host.cleanup.enter_context(until(connect, "the device to listen"))
        self.lines, self.events = Lines(self.socket), []
        self.hello = self.lines.json()["params"]

    def send(self, method, id=1, **params):
        self.socket.sendall(
            json.dumps({"jsonrpc": "2.0", "id": id, "method": method, "params": params}).encode() + b"\n"
        )

    def reply(self):
        while "id" not in (message := self.lines.json()):
            self.events.append(message["params"])
        return message

    def ok(self, method, **params):
        self.send(method, **params)
        return self.reply()["result"]

    def error(self, method, **params):
        self.send(method, **params)
        return self.reply()["error"]


def test_the_examples_and_an_exclusive_device_break_no_rule(binary, network, gate):
    def well_used_lamp(near, far, program):
        client = Client(near, far.address)
        for number in range(10_000):
            level = number % 100 + 1
            assert client.ok("brightness", level=level, agent=f"agent-{number // 1000}")["level"] == level
            client.events.clear()
        flags = ["--allow-call=brightness:level=40", "--allow-call=on", "--allow-call=off", "--await=move,restart"]
        return check(binary, near, "desk-lamp", *flags, "--timeout=20", **program.chores(), Give=partial(renumber, far))

    cases = {}
    for name, python in INTERPRETERS.items():
        near, far = network.pair()
        cases[name, "lamp"] = partial(well_used_lamp, near, far, Program(partial(far.start, *python, LAMP)))
        near, far = network.pair()
        far.start(*python, SENSOR)
        cases[name, "sensor"] = partial(check, binary, near, "shed-thermometer", "--timeout=20")
        near, far = network.pair()
        far.start(*python, gate)
        cases[name, "gate"] = partial(check, binary, near, "gate", "--allow-call=open", "--slow", "--timeout=20")

    for case, report in side_by_side(cases).items():
        assert report.broken.keys() - TIMED == LACKS, (case, report.broken)
        rule = {"lamp": "D16", "sensor": "D8", "gate": "D17"}[case[1]]
        assert report.rules[rule] == "pass", (case, report.short_of_pass())


def test_both_gateways_find_and_operate_two_on_one_machine(binary, near, far, python):
    far.start(*python, LAMP)
    far.start(*python, SENSOR)
    ours, theirs = Gateway(near, binary), Gateway(near, PYTHON_GATEWAY)
    for gateway in (ours, theirs):
        gateway.await_tool("desk-lamp__brightness")
        gateway.await_device("shed-thermometer", ops_ready=True)
        assert -1 <= gateway.ok("bmahs_call", device="shed-thermometer", action="status")["temperature"] <= 5
    found = json.loads(near.run(binary, "discover", "--json").stdout)
    assert {device["id"] for device in found["devices"]} == {"desk-lamp", "shed-thermometer"}

    assert ours.ok("desk-lamp__off")["on"] is False
    cursor = ours.ok("bmahs_wait", device="desk-lamp", seconds=0)["cursor"]
    assert theirs.ok("desk-lamp__brightness", level=35)["level"] == 35
    waited = ours.ok("bmahs_wait", device="desk-lamp", reading="level", below=36, cursor=cursor, seconds=30)
    event = waited["events"][0]
    assert event["readings"] == {"on": {"value": True}, "level": {"value": 35, "unit": "%"}}


def test_it_starts_without_a_network_and_outlasts_the_loss_of_one(near, far, python):
    lan = Lan(near)
    far.ip("link set eth0 down")
    process = far.start(*python, LAMP, stderr=subprocess.PIPE)
    log = Lines(process.stderr)
    assert "no network" in log.next()
    for address in ("10.77.0.2", "10.77.0.9"):
        far.ip("address flush dev eth0", f"address add {address}/24 dev eth0", "link set eth0 up")
        far.ip("route add default via 10.77.0.1")
        lan.hear(id="desk-lamp", control=f"tcp://{address}:9527")
        # These clients vanish with the network, and their connections must not shut out the next ones.
        for _ in range(8):
            assert Client(near, address).ok("on")["on"] is True
        far.ip("link set eth0 down")
    assert process.poll() is None


def test_a_slow_a_failing_and_a_malformed_call_harm_no_other(network, python, gate):
    host = network.host()
    host.start(*python, gate, env={"BMAHS_DISCOVERY": "off"})
    client = Client(host, "127.0.0.1")

    # A first control that fails has no token to give, so it leaves the device free.
    jammed = client.error("jam", agent="a")
    assert jammed["data"]["bmahs_code"] == "internal-error" and "secret" not in jammed["message"]
    assert client.error("refuse", agent="a")["message"] == "Someone is in the way."
    for wrong in ({"share": True}, {"share": "1"}, {"share": 1.5}, {"pace": "run"}, {"agent": "x" * 300}):
        assert client.error("open", **{"agent": "a"} | wrong)["data"]["bmahs_code"] == "bad-arg", wrong
    for line in (b"\xff\xfe", b"[" * 3000, b"x" * 300_000, b'{"jsonrpc":"2.0","id":1,"method":"open","params":[]}'):
        client.socket.sendall(line + b"\n")
        assert client.reply()["error"]["code"] in (-32700, -32600)
    assert "holder" not in client.ok("who")
    assert client.ok("status") == {"is_open": False, "motor": None}

    token = client.ok("open", agent="a")["token"]
    assert {"event": "moved", "pace": "slow"} in client.events
    client.send("move", id="slow", agent="a", token=token)
    client.send("stop", id="quick", agent="a", token=token)
    client.socket.shutdown(socket.SHUT_WR)
    assert [client.reply()["id"] for _ in range(2)] == ["quick", "slow"]


def test_a_reply_says_what_was_done_whatever_the_function_returns(network, python, gate):
    host = network.host()
    host.start(*python, gate, env={"BMAHS_DISCOVERY": "off"})
    client = Client(host, "127.0.0.1")
    caller = {"agent": "bot \N{ROBOT FACE} \ud83d"}
    caller["token"] = client.ok("occupy", **caller)["token"]
    assert Client(host, "127.0.0.1").hello["holder"] == "bot \N{ROBOT FACE} ?"

    for what in ("true", "number", "object"):
        assert client.ok("answer", what=what, **caller)["is_open"] is False
    assert client.error("answer", what="false", **caller)["data"]["bmahs_code"] == "internal-error"
    for _ in range(20):
        assert client.error("give_up", **caller)["data"]["bmahs_code"] == "bad-state"

    # What a read has shown is told to all, so that its end is a change too.
    for is_open in (True, False):
        client.ok("blow")
        client.ok("status")
        client.ok("who")
        assert client.events[-1]["readings"]["is_open"] == {"value": is_open}
