"""One bad device harms only itself."""

import json

from harness import until
from harness.lan import Lan
from harness.network import cable

FLOOD = 25_000
DEVICES_KNOWN = 20_000


def test_datagrams_that_are_not_valid_announces_are_dropped(gateway, lan):
    bad = lan.device("bad")
    for garbage in (b"", b"\xff\xfe", b"[]", b"null", b"{", b"[" * 1400, json.dumps({"kind": "announce"}).encode()):
        lan.send_bytes(garbage)
    for fields in ({"version": 2}, {"protocol": "ssdp/1"}, {"protocol": "bmahs/2.0"}, {"kind": "shout"}, {"id": ""}):
        bad.announce(**fields)
    lan.device("lamp").announce(colour="unknown keys are fine", hb=5.0)
    gateway.await_tool("lamp__on")
    assert list(gateway.devices()) == ["lamp"]
    assert bad.connections == 0


def test_devices_that_never_say_hello_delay_no_other(gateway, lan):
    # Waiting for each in turn would take minutes.
    mutes = [lan.device(f"mute-{number}") for number in range(100)]
    for mute in mutes:
        mute.says_hello = False
        mute.announce()
    lamp = lan.device("lamp")
    until(lambda: lamp.announce() and "lamp__on" in gateway.tools(), "the lamp's tools")
    gateway.ok("lamp__on")
    assert [tool for tool in gateway.tools() if tool.startswith("mute-")] == []


def test_false_claims_to_its_id_and_its_address_do_not_disturb_a_device(gateway, lan, far):
    lamp = lan.device("lamp").announce()
    gateway.await_tool("lamp__on")
    for number in range(200):
        lamp.announce(id=f"made-up-{number}")
        lamp.announce(control=f"tcp://{far.address}:{1000 + number}")
        gateway.ok("lamp__on")
    assert lamp.controls == ["on"] * 200
    assert lamp.connections < 50
    gateway.await_tool("lamp__on")


def test_a_flood_of_made_up_ids_pushes_out_no_working_device(gateway, network, near, lan):
    lamp = lan.device("lamp").announce()
    gateway.await_tool("lamp__on")
    attic = network.host()
    cable(near, attic, 1)
    noisy = Lan(attic, "eth1")
    noisy.hear(kind="query")
    liar = noisy.device("liar", "10.77.1.2")
    liar.says_hello = False
    for number in range(FLOOD):
        liar.announce(id=f"made-up-{number}", type="ghost")
        # A reply shows that the gateway has had a turn, so that the flood is not simply lost in its socket.
        if number % 50 == 0:
            gateway.ok("lamp__on")
    assert len(lamp.controls) == FLOOD // 50

    newcomer = lan.device("newcomer")
    until(lambda: newcomer.announce() and "newcomer__on" in gateway.tools(), "the newcomer's tools")
    gateway.ok("newcomer__on")
    assert "lamp__on" in gateway.tools()
    assert gateway.devices(type="light").keys() == {"lamp", "newcomer"}
    listing = gateway.ok("bmahs_devices")
    assert listing["count"] <= DEVICES_KNOWN
    assert {"lamp", "newcomer"} <= {device["id"] for device in listing["devices"]}
    assert liar.connections < 100
