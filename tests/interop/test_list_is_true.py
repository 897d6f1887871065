"""The list is true: it follows what really happens on the network."""

import socket
from pathlib import Path

import pytest

from harness import until
from harness.client import Gateway, simulate
from harness.lan import LAMP, Lan, operation
from harness.mdns import Mdns
from harness.network import cable


def test_a_device_already_there_is_found_by_a_query(binary, near, lan):
    lamp = lan.device("lamp").arrive()
    gateway = Gateway(near, binary)
    gateway.await_tool("lamp__on")
    gateway.ok("lamp__on")
    assert lamp.controls == ["on"]


def test_an_arrival_shows_after_one_announce(gateway, lan):
    assert "lamp__on" not in gateway.tools()
    lamp = lan.device("lamp").announce()
    gateway.await_tool("lamp__brightness")
    assert gateway.ok("lamp__brightness", level=4)["level"] == 4
    assert lamp.controls == ["brightness"]


def test_a_goodbye_removes_the_device_and_it_can_come_back(gateway, lan, far):
    lamp = lan.device("lamp").arrive()
    gateway.await_tool("lamp__on")
    lamp.leave()
    gateway.await_tool("lamp__on", listed=False)
    assert gateway.devices() == {}
    assert not gateway.call("bmahs_call", device="lamp", action="on")["ok"]

    lamp.listen(far.address)
    lamp.arrive()
    gateway.await_tool("lamp__on")
    gateway.ok("lamp__on")
    assert lamp.controls == ["on"]


def test_a_device_that_announced_before_it_listened_is_read_at_its_next_announce(gateway, lan, far):
    lamp = lan.device("lamp")
    lamp.stop()
    lamp.announce()
    lan.device("marker").announce()
    gateway.await_tool("marker__on")
    lamp.listen(far.address, lamp.port)
    until(lambda: lamp.announce() and "lamp__on" in gateway.tools(), "the lamp's tools")
    gateway.ok("lamp__on")


def test_a_move_is_followed_and_is_no_conflict(gateway, lan, far):
    lamp = lan.device("lamp").arrive()
    gateway.await_tool("lamp__on")
    gateway.ok("lamp__on")
    lamp.stop()
    far.ip("address add 10.77.0.9/24 dev eth0")
    lamp.listen("10.77.0.9")
    lamp.arrive()
    assert not gateway.await_device("lamp", control=lamp.control)["id_conflict"]
    gateway.ok("lamp__on")
    assert lamp.controls == ["on", "on"]


def test_a_move_is_followed_while_the_old_address_is_listened_to(binary, near, lan, far):
    # Waiting out a call's time for the old connection would outlast the test's patience.
    gateway = Gateway(near, binary, env={"BMAHS_CALL_TIMEOUT": "600"})
    far.ip("address add 10.77.0.8/24 dev eth0")
    lan.device("lamp", "10.77.0.8", notifications=["event"]).announce()
    gateway.await_tool("lamp__on")
    gateway.ok(
        "bmahs_rules",
        action="add",
        name="ring",
        when={"device": "lamp", "event": "ring"},
        calls=[{"device": "lamp", "action": "on"}],
    )
    gateway.ok("bmahs_wait", device="lamp", seconds=1)
    far.ip("address del 10.77.0.8/24 dev eth0")
    gateway.await_device("lamp", control=lan.device("lamp").arrive().control)


def test_a_move_is_followed_when_the_old_address_goes_silent(gateway, lan, far):
    """A new DHCP lease: nothing closes the old connection, and nothing refuses a new one."""
    far.ip("address add 10.77.0.8/24 dev eth0")
    before = lan.device("lamp", "10.77.0.8").announce()
    gateway.await_tool("lamp__on")
    gateway.ok("lamp__on")
    far.ip("address del 10.77.0.8/24 dev eth0")
    after = lan.device("lamp").arrive()
    assert not gateway.await_device("lamp", control=after.control)["id_conflict"]
    gateway.ok("lamp__on")
    assert (before.controls, after.controls) == (["on"], ["on"])


def test_a_device_without_describe_that_moves_during_a_call_is_no_twin_of_itself(binary, near, lan, far):
    gateway = Gateway(near, binary, env={"BMAHS_CALL_TIMEOUT": "3"})
    far.ip("address add 10.77.0.8/24 dev eth0")
    before = lan.device("lamp", "10.77.0.8").announce()
    gateway.await_tool("lamp__on")
    gateway.ok("lamp__on")
    far.ip("address del 10.77.0.8/24 dev eth0")
    gateway.begin("lamp__on")
    after = lan.device("lamp").arrive()
    assert not gateway.await_device("lamp", control=after.control)["id_conflict"]
    assert (before.controls, after.controls) == (["on"], [])


def test_holders_follow_announces(gateway, lan):
    lock = lan.device("lock", security={"scope": "lan", "auth": "none", "occupancy": "exclusive"}).announce()
    gateway.await_tool("lock__on")
    lock.announce(holder="kitchen-hub", busy=True, until=4_000_000_000, event="occupy")
    gateway.await_device("lock", holder="kitchen-hub", busy=True, until=4_000_000_000)
    lock.announce(event="release")
    gateway.await_device("lock", holder=None, busy=False, until=None)


def test_new_firmware_is_read_when_the_announced_capabilities_change(gateway, lan):
    lamp = lan.device("lamp").arrive()
    gateway.await_tool("lamp__on")
    gateway.ok("lamp__on")
    lamp.hello["operations"] = [LAMP[1], operation("blink")]
    lamp.announce()
    gateway.await_tool("lamp__blink")
    assert "lamp__on" not in gateway.tools()
    gateway.ok("lamp__blink")
    assert lamp.controls == ["on", "blink"]


def test_heartbeats_make_no_connections(gateway, lan):
    lamp = lan.device("lamp").announce()
    gateway.await_tool("lamp__on")
    for _ in range(20):
        lamp.announce()
    lan.device("marker").announce()
    gateway.await_tool("marker__on")
    assert lamp.connections == 1


def test_an_mdns_device_arrives_and_leaves(gateway, lan, far):
    lamp, mdns = lan.device("lamp"), Mdns(far)
    record = mdns.publish(lamp, far.address)
    gateway.await_tool("lamp__on")
    gateway.ok("lamp__on")
    lamp.stop()
    mdns.withdraw(record)
    gateway.await_tool("lamp__on", listed=False)


def test_a_goodbye_removes_a_device_that_mdns_still_remembers(gateway, lan, far):
    lamp = lan.device("lamp").arrive()
    Mdns(far).publish(lamp, far.address)
    assert not gateway.await_device("lamp", source="bonjour", ops_ready=True)["id_conflict"]
    lamp.leave()
    gateway.await_tool("lamp__on", listed=False)


def test_a_static_device_is_retried_until_it_answers_and_ignores_goodbye(binary, near, lan, far):
    lamp = lan.device("lamp")
    lamp.stop()
    gateway = Gateway(near, binary, {"BMAHS_STATIC_DEVICES": lamp.control})
    lan.hear(kind="query")
    assert "lamp__on" not in gateway.tools()
    lamp.listen(far.address, lamp.port)
    gateway.await_tool("lamp__on")
    lan.send("goodbye", "lamp", state="offline", event="offline")
    lan.device("marker").announce()
    gateway.await_tool("marker__on")
    gateway.ok("lamp__on")


@pytest.mark.parametrize("scope", ["unique-local", "link-local"])
def test_an_ipv6_only_network_works(binary, network, scope):
    near, far = network.pair(ipv4=False, ipv6=True)
    lan = Lan(far, ipv6=True)
    lamp = lan.device("lamp", "::")
    if scope == "link-local":
        far.ip("address add fe80::77/64 dev eth0")
    # An announce has no zone: a link-local address means the interface that it arrived on.
    lamp.control = f"tcp://[{'fe80::77' if scope == 'link-local' else far.address6}]:{lamp.port}"
    lamp.arrive()
    gateway = Gateway(near, binary)
    gateway.await_tool("lamp__on")
    gateway.ok("lamp__on")
    assert lamp.controls == ["on"]
    lamp.leave()
    gateway.await_tool("lamp__on", listed=False)


def test_an_interface_that_comes_up_later_is_queried_and_heard(binary, network):
    near, far = network.pair()
    near.ip("address flush dev eth0", "link set eth0 down")
    lan = Lan(far)
    lan.device("early").answers_queries = True
    gateway = Gateway(near, binary)
    assert gateway.devices() == {}
    near.ip(f"address add {near.address}/24 dev eth0", "link set eth0 up")
    gateway.await_tool("early__on")
    lan.device("late").announce()
    gateway.await_tool("late__on")
    gateway.ok("early__on")


def test_an_ipv6_interface_that_comes_up_later_is_queried_once_its_address_is_usable(binary, network):
    near, far = network.pair(ipv4=False, ipv6=True)
    near.ip("link set eth0 down")
    near.inside(lambda: Path("/proc/sys/net/ipv6/conf/eth0/accept_dad").write_text("1"))
    Lan(far, ipv6=True).device("lamp").answers_queries = True
    gateway = Gateway(near, binary)
    assert gateway.devices() == {}
    near.ip("link set eth0 up", f"address add {near.address6}/64 dev eth0")
    gateway.await_tool("lamp__on")
    gateway.ok("lamp__on")


def test_an_interface_that_is_unplugged_and_comes_back_is_heard_again(binary, network):
    near, far = network.pair()
    first = Lan(far)
    gateway = Gateway(near, binary)
    first.hear(kind="query")
    near.ip("link delete eth0")
    cable(near, far)
    lamp = Lan(far).device("lamp")
    until(lambda: lamp.announce() and "lamp__on" in gateway.tools(), "the lamp's tools")
    gateway.ok("lamp__on")


def test_every_interface_is_searched(binary, network, near, lan):
    garage = network.host()
    cable(near, garage, 1)
    lan.device("lamp").arrive()
    Lan(garage, "eth1").device("door", "10.77.1.2").arrive()
    gateway = Gateway(near, binary)
    for tool in ("lamp__on", "door__on"):
        gateway.await_tool(tool)
        gateway.ok(tool)


def test_hundreds_of_devices_that_answer_one_query_are_all_found(binary, near, lan):
    lamps = [lan.device(f"lamp-{number}") for number in range(400)]
    for lamp in lamps:
        lamp.answers_queries = True
    gateway = Gateway(near, binary)
    until(lambda: all(lamp.connections for lamp in lamps), "every hello to be read")
    for lamp in lamps:
        gateway.ok("bmahs_call", device=lamp.id, action="on")
    assert [lamp.controls for lamp in lamps] == [["on"]] * len(lamps)


def test_an_mdns_device_that_moves_is_followed(gateway, lan, far):
    lamp, mdns = lan.device("lamp"), Mdns(far)
    mdns.publish(lamp, far.address)
    gateway.await_tool("lamp__on")
    lamp.stop()
    far.ip("address add 10.77.0.9/24 dev eth0")
    lamp.listen("10.77.0.9", lamp.port)
    record = mdns.publish(lamp, "10.77.0.9")
    assert not gateway.await_device("lamp", control=lamp.control)["id_conflict"]
    gateway.ok("lamp__on")
    lamp.stop()
    mdns.withdraw(record)
    gateway.await_tool("lamp__on", listed=False)


def test_mdns_works_on_an_interface_that_comes_up_later(binary, network):
    near, far = network.host(), network.host()
    gateway = Gateway(near, binary)
    assert gateway.devices() == {}
    cable(near, far)
    Mdns(far).publish(Lan(far).device("lamp"), far.address)
    gateway.await_tool("lamp__on")


def test_a_lease_follows_a_device_to_its_new_address(binary, near, far):
    simulate(far, binary)
    gateway = Gateway(near, binary)
    gateway.await_tool("demo-lock__lock")
    gateway.ok("bmahs_occupy", device="demo-lock", ttl=600)
    control = gateway.devices()["demo-lock"]["control"]
    far.ip("address flush dev eth0", "address add 10.77.0.9/24 dev eth0")
    gateway.await_device("demo-lock", control=control.replace(far.address, "10.77.0.9"), occupied_by_gateway=True)
    gateway.ok("demo-lock__lock")
    assert gateway.close() == 0
    assert near.run(binary, "ctl", "demo-lock", "lock").returncode == 0


@pytest.mark.parametrize("unplugged", ["near", "far"])
def test_a_device_on_two_networks_is_one_device_and_outlives_either(binary, network, unplugged):
    near, far = network.pair(ipv6=True)
    cable(near, far, 1, ipv6=True)
    # Linux answers for any of its addresses on any cable, so with this route the old address could go on working.
    near.ip("route del default")
    simulate(far, binary)
    gateway = Gateway(near, binary)
    gateway.await_tool("demo-light__on")
    gateway.ok("bmahs_refresh")
    before = gateway.await_device("demo-light", source="bonjour", id_conflict=False)["control"]
    gateway.ok("demo-light__on")

    index = near.inside(lambda: socket.if_nametoindex("eth1"))
    in_use = int(any(mark in before for mark in ("10.77.1.", "fd77:1:", f"%{index}]")))
    {"near": near, "far": far}[unplugged].ip(f"link set eth{in_use} down")
    until(lambda: gateway.devices()["demo-light"]["control"] != before, "the other address to take over")
    gateway.ok("demo-light__off")
