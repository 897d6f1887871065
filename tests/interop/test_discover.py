"""`bmahs-mcp discover`."""

import json
import signal
import unicodedata

import pytest

from harness import PATIENCE
from harness.client import Lines, simulate
from harness.lan import LAMP, Lan, operation


def columns(text):
    return sum(2 if unicodedata.east_asian_width(character) in "WF" else 1 for character in text)


def test_the_table_is_sorted_and_aligns_chinese_names(binary, near, lan):
    devices = [lan.device("b-lamp", name="客厅的大吊灯").arrive(), lan.device("a-lamp", name="Desk").arrive()]
    done = near.run(binary, "discover", "--seconds", "2")
    assert done.returncode == 0
    rows = [line for line in done.stdout.splitlines() if "tcp://" in line]
    for row, device in zip(rows, reversed(devices), strict=True):
        assert all(text in row for text in (device.id, device.hello["name"], "last-wins", device.control))
    assert len({columns(row[: row.index("tcp://")]) for row in rows}) == 1


def test_a_devices_text_stays_text_in_the_terminal(binary, near, lan):
    hostile = "\x1b[2J\x9b0m\r\nforged\u202e"
    lan.device("lamp", name=f"Lamp{hostile}", summary=hostile, holder=hostile, model=hostile).arrive()
    done = near.run(binary, "discover", "--seconds", "2")
    assert "Lamp" in done.stdout
    assert not set("\x1b\x9b\r\u202e") & set(done.stdout + done.stderr)
    assert "\nforged" not in done.stdout + done.stderr


def test_json_is_filtered_by_want(binary, near, lan):
    lamp = lan.device("lamp").arrive()
    lan.device("fan", type="fan", service="fan/1").arrive()
    done = near.run(binary, "discover", "--json", "--seconds", "2", "--want", " Light ,scale")
    listing = json.loads(done.stdout)
    assert (done.returncode, listing["ok"], listing["count"]) == (0, True, 1)
    expected = {"id": "lamp", "type": "light", "control": lamp.control, "source": "multicast", "ops_ready": True}
    assert expected.items() <= listing["devices"][0].items()


def test_finding_nothing_exits_with_1_after_polite_queries_to_both_groups(binary, network):
    near, far = network.pair(ipv6=True)
    groups = {2: Lan(far), 1: Lan(far, ipv6=True)}
    done = near.run(binary, "discover", "--json", "--seconds", "1")
    assert (done.returncode, json.loads(done.stdout)["devices"]) == (1, [])
    for hops, lan in groups.items():
        queries = lan.hear(kind="query", version=1)
        assert len(queries) <= 2
        assert {query.hops for query in queries} == {hops}
        assert queries[0].message["protocol"].startswith("bmahs/1")


@pytest.mark.parametrize("machine", ["on a network", "with loopback alone"])
def test_simulated_devices_are_found_from_the_same_machine(binary, network, machine):
    host = network.pair(ipv6=True)[0] if machine == "on a network" else network.host()
    controls = simulate(host, binary)
    devices = json.loads(host.run(binary, "discover", "--json", "--seconds", "2").stdout)["devices"]
    assert {each["id"]: (each["ops_ready"], each["id_conflict"]) for each in devices} == dict.fromkeys(
        controls, (True, False)
    )
    assert host.run(binary, "ctl", "demo-light", "on").returncode == 0


def test_watch_prints_each_event(binary, near, far, lan):
    watcher = near.start(binary, "discover", "--watch", "--json")
    output = Lines(watcher.stdout)
    lan.hear(kind="query")

    def expect(event, **fields):
        line = output.json()
        assert ({"event": event, "device": "lamp"} | fields).items() <= line.items()

    lamp = lan.device("lamp").announce()
    expect("arrived", name="Mock lamp", type="light")
    lamp.hello["operations"] = [*LAMP, operation("blink")]
    lamp.announce()
    expect("changed")
    lamp.hello["holder"] = "hub"
    lamp.announce()
    expect("holder", holder="hub")
    lamp.stop()
    far.ip("address add 10.77.0.9/24 dev eth0")
    lamp.listen("10.77.0.9")
    lamp.announce()
    expect("moved", to=lamp.control)
    lan.device("lamp").announce()
    expect("conflict", id_conflict=True)
    # Both twins are on one machine, so only the port says which is leaving.
    lan.send("goodbye", "lamp", port=lamp.port)
    expect("left", reason="goodbye")
    watcher.send_signal(signal.SIGINT)
    assert watcher.wait(PATIENCE) == 0
