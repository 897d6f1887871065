"""The promises under real faults: of the network, of a process, and of the disk."""

import json
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness import PATIENCE, until
from harness.client import Gateway, Lines
from harness.faulty import Disk, LossyCable
from harness.lan import Lan, operation
from harness.network import cable
from harness.shared import HttpSession, start_http

HASTY = {"BMAHS_CALL_TIMEOUT": "1"}


@pytest.fixture
def lossy(network):
    """Two hosts and their cable."""
    near, far = network.host(), network.host()
    return near, far, LossyCable(near, far)


def start_house(host, binary):
    """The demo house, always on the same ports. Returns its process once it listens."""
    house = host.start(binary, "simulate", "--port", "9600")
    Lines(house.stdout).next()
    return house


def sockets(host, *filters):
    """The columns that ss(8) gives for each TCP connection."""
    command = ["ss", "--no-header", "--tcp", "--numeric", *filters]
    return [line.split() for line in host.inside(lambda: subprocess.check_output(command, text=True)).splitlines()]


def succeeds(gateway, tool, **arguments):
    return until(lambda: (body := gateway.call(tool, **arguments))["ok"] and body, f"{tool} to work")


def holder(gateway):
    return succeeds(gateway, "bmahs_read", device="demo-lock", action="who").get("holder")


def test_promise_2_each_answer_is_true_when_a_fifth_of_all_frames_are_lost(binary, lossy):
    near, far, wire = lossy
    steps = [f"step{number}" for number in range(30)]
    motor = Lan(far).device("motor", operations=[operation(step) for step in [*steps, "rest"]]).arrive()
    gateway = Gateway(near, binary, {"BMAHS_CALL_TIMEOUT": "0.4"})
    succeeds(gateway, "bmahs_call", device="motor", action="rest")
    wire.lose(0.2)
    answers = {step: gateway.call(f"motor__{step}") for step in steps}
    wire.lose(0)
    succeeds(gateway, "motor__rest")

    assert wire.lost > 0
    for step, answer in answers.items():
        allowed = [1] if answer["ok"] else [0, 1] if answer["code"] == "outcome-unknown" else [0]
        assert motor.controls.count(step) in allowed, answer
    done = [step for step in motor.controls if step != "rest"]
    assert done == sorted(done, key=steps.index)


def test_promise_2_a_control_whose_reply_is_lost_is_not_sent_again(binary, lossy):
    near, far, wire = lossy
    lamp = Lan(far).device("lamp").arrive()
    gateway = Gateway(near, binary, HASTY)
    succeeds(gateway, "bmahs_call", device="lamp", action="brightness", args={"level": 1})
    wire.loss_from[far] = 1
    assert gateway.call("lamp__on")["code"] == "outcome-unknown"
    wire.lose(0)
    succeeds(gateway, "lamp__brightness", level=2)
    assert lamp.controls.count("on") == 1


def test_promise_2_a_control_that_was_given_up_does_not_arrive_when_a_partition_heals(binary, lossy):
    """The kernel goes on sending what was written to a closed socket, for a minute or more."""
    near, far, wire = lossy
    lamp = Lan(far).device("lamp").arrive()
    gateway = Gateway(near, binary, HASTY)
    succeeds(gateway, "bmahs_call", device="lamp", action="brightness", args={"level": 1})
    wire.lose(1)
    assert gateway.call("lamp__on")["code"] == "outcome-unknown"
    assert gateway.call("lamp__brightness", level=2)["reason"] == "unreachable"
    wire.lose(0)
    succeeds(gateway, "lamp__brightness", level=3)
    until(lambda: not sockets(near, "state", "fin-wait-1"), "the kernel to have nothing more to send")
    succeeds(gateway, "lamp__brightness", level=4)
    assert "on" not in lamp.controls


def test_promise_5_a_lease_is_given_back_after_a_partition_that_spares_other_devices(binary, network, lossy):
    near, far, wire = lossy
    garage = network.host()
    cable(near, garage, 1)
    door = Lan(garage, "eth1").device("door", "10.77.1.2").arrive()
    start_house(far, binary)
    gateway = Gateway(near, binary, HASTY)
    gateway.await_device("door", ops_ready=True)
    succeeds(gateway, "bmahs_occupy", device="demo-lock", ttl=600)

    wire.lose(1)
    assert not gateway.call("bmahs_release", device="demo-lock")["ok"]
    assert gateway.devices()["demo-lock"]["occupied_by_gateway"]
    succeeds(gateway, "door__on")
    assert door.controls
    wire.lose(0)
    succeeds(gateway, "bmahs_release", device="demo-lock")
    assert holder(gateway) is None


@pytest.mark.parametrize("address", ["10.77.0.1", "10.77.0.7"], ids=["the same", "a new one"])
def test_promise_5_a_lease_outlasts_our_interface_going_down_and_getting_an_address(binary, near, far, address):
    start_house(far, binary)
    gateway = Gateway(near, binary, {"BMAHS_CALL_TIMEOUT": "3"})
    succeeds(gateway, "bmahs_occupy", device="demo-lock", ttl=600)
    owner = holder(gateway)

    near.ip("link set eth0 down", "address flush dev eth0")
    gateway.await_device("demo-lock", online=False)
    assert gateway.call("demo-lock__lock")["reason"] == "unreachable"
    near.ip(f"address add {address}/24 brd + dev eth0", "link set eth0 up")
    gateway.await_device("demo-lock", online=True, holder=owner)
    succeeds(gateway, "demo-lock__lock")
    succeeds(gateway, "bmahs_release", device="demo-lock")
    assert holder(gateway) is None


def test_promise_5_a_laptop_that_drops_off_the_network_gives_its_lease_back(binary, near, far):
    token = "the-token-of-the-hub-0123456789"
    start_http(near, binary, "--demo", "--host", "0.0.0.0", "--token", token)
    laptop = Gateway(far, binary, command="connect", flags=[f"http://{near.address}:9530", "--token", token])
    succeeds(laptop, "bmahs_occupy", device="demo-lock", ttl=900)
    on_the_hub = HttpSession(near, token)
    assert holder(on_the_hub)

    far.ip("address flush dev eth0")
    until(lambda: holder(on_the_hub) is None, "the lease to be given back", 120)


def test_promise_5_the_lease_of_a_killed_gateway_runs_out_and_its_trail_goes_on(binary, near, far, tmp_path):
    start_house(far, binary)
    settings = {"BMAHS_STATE_DIR": str(tmp_path / "state"), "BMAHS_AUTO_OCCUPY_TTL": "10"}

    def owners():
        records = map(json.loads, near.run(binary, "audit", "--json", env=settings).stdout.splitlines())
        return [record["owner"] for record in records if (record["action"], record["outcome"]) == ("lock", "ok")]

    first = Gateway(near, binary, settings | {"BMAHS_AGENT_ID": "first"})
    succeeds(first, "bmahs_call", device="demo-lock", action="lock")
    until(owners, "the record to be written")
    first.process.kill()

    second = Gateway(near, binary, settings | {"BMAHS_AGENT_ID": "second"})
    succeeds(second, "bmahs_occupy", device="demo-lock", wait=30)
    second.ok("demo-lock__lock")
    assert second.close() == 0
    assert owners() == ["first", "second"]


def test_promise_2_a_device_that_is_killed_in_a_call_is_used_afresh_when_it_is_back(binary, near, far):
    house = start_house(far, binary)
    gateway = Gateway(near, binary)
    gateway.await_tool("demo-speaker__status")
    succeeds(gateway, "bmahs_stream", action="connect", to=["demo-speaker"], via="relay", **{"from": "demo-microphone"})
    gateway.ok("demo-lock__lock")
    port = gateway.devices()["demo-doorbell"]["control"].rpartition(":")[2]
    assert gateway.ok("demo-doorbell__status")["rings"] == 0

    house.send_signal(signal.SIGSTOP)
    with ThreadPoolExecutor(1) as caller:
        pressing = caller.submit(gateway.call, "demo-doorbell__press")
        until(lambda: any(int(row[1]) for row in sockets(far, f"sport = {port}")), "the request to lie unread")
        house.kill()
        assert pressing.result(PATIENCE)["code"] == "outcome-unknown"
    assert gateway.call("demo-lock__lock")["reason"] == "unreachable"
    until(lambda: gateway.ok("bmahs_stream", action="list")["count"] == 0, "the stream to end")

    house.wait(PATIENCE)
    start_house(far, binary)
    assert succeeds(gateway, "demo-doorbell__status")["rings"] == 0
    # The token that the gateway still has is void.
    gateway.ok("demo-lock__lock")
    assert gateway.close() == 0
    assert near.run(binary, "ctl", "demo-lock", "lock").returncode == 0


def test_a_relay_ends_within_a_minute_of_its_static_source_losing_power(binary, lossy):
    near, far, wire = lossy
    ports = {}
    for host in near, far:
        lines = Lines(host.start(binary, "simulate", env={"BMAHS_DISCOVERY": "on"}).stdout)
        ports[host] = {name: address.rpartition(":")[2] for name, address in (lines.next().split() for _ in range(8))}
    static = f"tcp://{far.address}:{ports[far]['demo-microphone']},tcp://127.0.0.1:{ports[near]['demo-speaker']}"
    gateway = Gateway(near, binary, {"BMAHS_DISCOVERY": "off", "BMAHS_STATIC_DEVICES": static})
    succeeds(gateway, "bmahs_stream", action="connect", to=["demo-speaker"], via="relay", **{"from": "demo-microphone"})
    wire.lose(1)
    ended = gateway.ok("bmahs_wait", kinds=["stream-ended"], seconds=50)["events"]
    assert [event["reason"] for event in ended] == ["the source's connection broke"]
    assert gateway.ok("bmahs_stream", action="list")["count"] == 0


@pytest.mark.parametrize("fault", ["full", "read-only"])
def test_a_state_directory_that_takes_nothing_stops_no_call_and_loses_nothing(binary, near, far, tmp_path, fault):
    start_house(far, binary)
    disk = Disk(near, tmp_path / "disk")
    settings = {"BMAHS_STATE_DIR": str(disk.path / "state"), "BMAHS_BLE": "sim"}
    token = near.run(binary, "token", "add", "ada", env=settings).stdout.strip()
    disk.fill() if fault == "full" else disk.remount("ro")

    refused = near.run(binary, "token", "add", "bob", env=settings)
    cause = "No space left" if fault == "full" else "Read-only"
    assert (refused.returncode, refused.stdout, cause in refused.stderr) == (1, "", True), refused.stderr
    server = start_http(near, binary, env=settings, stderr=subprocess.PIPE)
    session, log = HttpSession(near, token), Lines(server.stderr)
    until(lambda: session.ok("bmahs_devices", query="demo-", limit=100, detail=True)["count"] >= 8, "the house")
    for level in range(1, 6):
        session.ok("demo-light__brightness", level=level)
    assert cause in session.ok("bmahs_screenshot", device="demo-panel")["not_saved"]
    until(lambda: session.ok("bmahs_devices", query="ble-")["count"], "a Bluetooth sensor")
    until(lambda: "cannot write the audit trail" in log.next(), "the failure to be logged")

    disk.make_room() if fault == "full" else disk.remount("rw")
    assert "saved_to" in session.ok("bmahs_screenshot", device="demo-panel")
    server.terminate()
    server.wait(PATIENCE)
    trail = near.run(binary, "audit", "--json", "--device", "demo-light", env=settings).stdout.splitlines()
    assert [json.loads(record)["args"] for record in trail] == [{"level": level} for level in range(1, 6)]
    listed = near.run(binary, "token", "list", env=settings).stdout
    assert "ada" in listed and "bob" not in listed
