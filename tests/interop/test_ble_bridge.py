"""`bridge` with the simulated radio, as the LAN sees it."""

import signal

from harness import PATIENCE, until
from harness.client import Gateway, Lines
from harness.lan import Lan
from harness.mdns import Mdns
from harness.reference import PYTHON_GATEWAY

THERMOMETER, STATION = "ble-c2de00000001-via-attic", "ble-c2de00000003-via-attic"


def test_each_named_peripheral_is_a_whole_device_to_any_gateway(binary, network):
    near, far = network.pair()
    lan, mdns = Lan(near), Mdns(near).browse()
    command = [binary, "bridge", "Bedroom thermometer", "ble-c2de00000003", "--via", "attic"]
    bridge = far.start(*command, env={"BMAHS_BLE": "sim"})
    output = Lines(bridge.stdout)
    controls = dict(output.next().split() for _ in range(2))
    assert set(controls) == {THERMOMETER, STATION} and len(set(controls.values())) == 2

    for device, control in controls.items():
        announce = lan.hear(1, kind="announce", id=device)[0].message
        assert announce["control"] == control
        assert until(lambda device=device: mdns.find(device), "its mDNS record").port == announce["port"]

    for program in (binary, PYTHON_GATEWAY):
        gateway = Gateway(near, program)
        for device, name, unit in ((THERMOMETER, "battery", "%"), (STATION, "temperature", "°C")):
            gateway.await_tool(f"{device}__read")
            assert gateway.ok(f"{device}__read")["readings"][name]["unit"] == unit
        assert set(gateway.devices()) == set(controls)
        assert gateway.close() == 0

    bridge.send_signal(signal.SIGTERM)
    assert bridge.wait(PATIENCE) == 0
    for device in controls:
        assert lan.hear(1, kind="goodbye", id=device)
