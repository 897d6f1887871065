"""The device that was asked for acts, or none, whoever else claims its id or its address."""

import pytest

from harness import until
from harness.lan import Lan
from harness.mdns import Mdns
from harness.network import cable


@pytest.fixture
def twins(network, gateway, near, lan):
    """Two machines announce one id, the second while the first is alive."""
    first = lan.device("lamp").arrive()
    gateway.await_tool("lamp__on")
    other = network.host()
    cable(near, other, 1)
    second = Lan(other, "eth1").device("lamp", "10.77.1.2", name="Twin")
    until(lambda: second.arrive() and gateway.devices()["lamp"]["id_conflict"], "the conflict to show")
    return first, second


def test_the_first_keeps_the_id_and_the_conflict_is_shown(gateway, twins):
    first, second = twins
    shown = gateway.devices()["lamp"]
    assert (shown["control"], shown["name"]) == (first.control, "Mock lamp")
    assert sorted(shown["conflict_controls"]) == [first.control, second.control]
    second.announce()
    gateway.ok("lamp__on")
    assert (first.controls, second.controls) == (["on"], [])


def test_a_twin_cannot_set_the_holder(gateway, lan, twins):
    twins[1].announce(holder="somebody", busy=True)
    lan.device("marker").announce()
    gateway.await_tool("marker__on")
    assert gateway.devices()["lamp"]["holder"] is None


def test_a_twin_does_not_act_for_a_device_that_has_lost_power(gateway, lan, twins):
    first, second = twins
    first.stop()
    second.announce()
    lan.device("marker").announce()
    gateway.await_tool("marker__on")
    gateway.ok("bmahs_refresh")
    assert not gateway.call("bmahs_call", device="lamp", action="on")["ok"]
    assert second.controls == []


def test_a_twin_gets_the_id_once_the_first_says_goodbye(gateway, twins):
    first, second = twins
    first.leave()
    until(lambda: second.announce() and gateway.devices().get("lamp", {}).get("name") == "Twin", "the twin")
    gateway.await_device("lamp", control=second.control, id_conflict=False, ops_ready=True)
    gateway.ok("lamp__on")
    assert (first.controls, second.controls) == ([], ["on"])


def test_the_goodbye_of_a_twin_does_not_remove_the_first(gateway, twins):
    first, second = twins
    first.answers_queries = False
    second.leave()
    gateway.await_device("lamp", control=first.control, id_conflict=False)
    gateway.ok("lamp__on")
    assert first.controls == ["on"]


def test_a_twin_that_shares_an_mdns_host_name_is_no_second_address(gateway, lan, far):
    first, mdns = lan.device("lamp"), Mdns(far)
    far.ip("address add 10.77.0.9/24 dev eth0")
    twin = lan.device("lamp", "10.77.0.9", first.port)
    mdns.publish(first, far.address, "10.77.0.9")
    gateway.await_device("lamp", control=first.control, id_conflict=True)
    first.stop()
    assert not gateway.call("bmahs_call", device="lamp", action="on")["ok"]
    assert twin.controls == []


def test_an_address_that_another_device_has_taken_over_is_not_used(gateway, lan, far):
    lamp = lan.device("lamp").announce()
    gateway.await_tool("lamp__on")
    lamp.stop()
    oven = lan.device("oven", far.address, lamp.port)
    assert not gateway.call("bmahs_call", device="lamp", action="on")["ok"]
    assert oven.controls == []


def test_an_announce_cannot_point_an_id_at_another_device(gateway, lan):
    oven = lan.device("oven").announce(id="lamp")
    until(lambda: oven.connections, "the gateway to read the hello")
    assert not gateway.call("bmahs_call", device="lamp", action="on")["ok"]
    assert "lamp__on" not in gateway.tools()
    assert oven.controls == []


def test_ctl_refuses_a_name_that_two_devices_share(binary, near, lan):
    lamps = [lan.device(device_id, name="Lamp").arrive() for device_id in ("lamp-a", "lamp-b")]
    done = near.run(binary, "ctl", "Lamp", "on")
    assert done.returncode == 1
    assert all(lamp.id in done.stdout + done.stderr for lamp in lamps)
    assert [lamp.controls for lamp in lamps] == [[], []]


def test_ctl_refuses_a_near_miss_and_names_the_candidate(binary, near, lan):
    lamp = lan.device("lamp-a").arrive()
    done = near.run(binary, "ctl", "lamp-b", "on")
    assert done.returncode == 1
    assert "lamp-a" in done.stdout + done.stderr
    assert lamp.controls == []
