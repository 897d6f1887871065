"""We dial only the neighbourhood. Every address here exists only inside the test's own namespaces."""

import pytest

from harness.client import Gateway
from harness.lan import Lan
from harness.mdns import Mdns
from harness.network import cable

PUBLIC = "203.0.113.7"


def assert_never_dialled(gateway, lan, device):
    lan.device("marker").announce()
    gateway.await_tool("marker__on")
    gateway.ok("bmahs_refresh")
    assert not gateway.call("bmahs_call", device=device.id, action="on")["ok"]
    assert device.connections == 0


def assert_operated(gateway, device):
    gateway.await_tool(f"{device.id}__on")
    gateway.ok(f"{device.id}__on")
    assert device.controls == ["on"]


@pytest.fixture
def public(far, lan):
    """A device behind the router, at an address that is neither private nor on the link."""
    far.ip(f"address add {PUBLIC}/32 dev lo")
    return lan.device("stranger", PUBLIC)


@pytest.mark.parametrize("host", [PUBLIC, f"[::ffff:{PUBLIC}]"])
def test_an_announced_public_address_is_not_dialled(gateway, lan, public, host):
    public.announce(control=f"tcp://{host}:{public.port}", ip=PUBLIC)
    assert_never_dialled(gateway, lan, public)


def test_a_public_address_in_mdns_is_not_dialled(gateway, far, lan, public):
    mdns = Mdns(far)
    mdns.publish(public, PUBLIC)
    mdns.publish(lan.device("neighbour"), far.address)
    gateway.await_tool("neighbour__on")
    assert_never_dialled(gateway, lan, public)


@pytest.mark.parametrize(
    ("listener", "host"),
    [
        ("127.0.0.1", "127.0.0.1"),
        ("127.0.0.1", "localhost"),
        ("127.0.0.1", "0.0.0.0"),
        ("127.0.0.1", "2130706433"),
        ("127.0.0.1", "[::ffff:127.0.0.1]"),
        ("::1", "[::1]"),
        ("::1", "[::]"),
    ],
)
def test_another_machine_cannot_point_us_at_our_own_loopback(gateway, near, lan, listener, host):
    local = Lan(near).device("local", listener)
    lan.device("local").announce(control=f"tcp://{host}:{local.port}", port=local.port)
    assert_never_dialled(gateway, lan, local)


def test_loopback_announced_from_this_machine_is_dialled(gateway, near):
    here = Lan(near)
    here.loop_back()
    assert_operated(gateway, here.device("local", "127.0.0.1").announce())


def test_a_private_address_behind_a_router_is_dialled(gateway, far, lan):
    far.ip("address add 192.168.77.7/32 dev lo")
    assert_operated(gateway, lan.device("upstairs", "192.168.77.7").announce())


def test_a_public_address_on_the_link_is_dialled(binary, near, lan, public):
    near.ip("address add 203.0.113.1/24 dev eth0")
    assert_operated(Gateway(near, binary), public.arrive())


def test_the_operators_static_entries_may_be_anything(binary, near, public):
    here = Lan(near)
    named, six = here.device("named", "127.0.0.1"), here.device("six", "::1")
    entries = f"{public.control},tcp://localhost:{named.port};{six.control}"
    gateway = Gateway(near, binary, {"BMAHS_STATIC_DEVICES": entries})
    for device in (public, named, six):
        assert_operated(gateway, device)


def udp_datagrams_sent(host):
    """By the kernel's count, to any address and port."""
    counters = host.run("nstat", "--ignore", "--noupdate", "--zeros", "UdpOutDatagrams", "Udp6OutDatagrams").stdout
    sent = [int(line.split()[1]) for line in counters.splitlines()[1:]]
    assert len(sent) == 2
    return sum(sent)


@pytest.mark.parametrize("discovery", ["on", "off"])
def test_discovery_off_sends_and_hears_nothing(binary, network, discovery):
    near, far = network.pair(ipv6=True)
    lan = Lan(far)
    static, lamp = lan.device("static"), lan.device("lamp").arrive()
    settings = {"BMAHS_DISCOVERY": discovery, "BMAHS_STATIC_DEVICES": static.control}
    gateway = Gateway(near, binary, settings)
    assert_operated(gateway, static)
    lamp.announce()
    gateway.ok("bmahs_refresh")
    assert near.run(binary, "discover", "--seconds", "1", env=settings).returncode == 0
    sockets = near.run("ss", "--no-header", "--all", "--udp", "--numeric").stdout
    seen = [udp_datagrams_sent(near) > 0, bool(sockets), "lamp" in gateway.devices(), lamp.connections > 0]
    assert seen == [discovery == "on"] * 4


def test_bonjour_browse_off_leaves_mdns_alone(binary, near, lan):
    gateway = Gateway(near, binary, {"BMAHS_BONJOUR_BROWSE": "0"})
    assert_operated(gateway, lan.device("lamp").arrive())
    sockets = near.run("ss", "--no-header", "--all", "--udp", "--numeric").stdout
    assert ":5354" in sockets
    assert ":5353" not in sockets


def test_mcast_if_v4_keeps_multicast_to_the_named_interface(binary, network, near, lan):
    office = network.host()
    cable(near, office, 1)
    office_lan = Lan(office, "eth1")
    printer = office_lan.device("printer", "10.77.1.2").arrive()
    # Another program's membership makes the kernel accept the group on that interface too.
    Lan(near, "eth1")
    gateway = Gateway(near, binary, {"BMAHS_MCAST_IF_V4": near.address})
    lan.hear(kind="query")
    printer.announce()
    assert_never_dialled(gateway, lan, printer)
    assert office_lan.heard() == []
