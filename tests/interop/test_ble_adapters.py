"""Several adapters of one machine, on a stand-in for BlueZ."""

from harness import until
from harness.bluez import FakeBluez
from harness.client import Gateway


def start(host, binary, bluez, **more):
    env = {"BMAHS_BLE": "auto", "BMAHS_DISCOVERY": "off", "DBUS_SYSTEM_BUS_ADDRESS": bluez.address}
    return Gateway(host, binary, env | more)


def scan(gateway):
    """The radios that scan, and the last digit of each peripheral that is heard."""
    result = gateway.ok("ble__scan", seconds=0)
    radios = [radio["name"] for radio in result["radios"] if radio["state"] == "scanning"]
    return radios, sorted(int(found["address"][-1]) for found in result["peripherals"])


def test_every_adapter_is_used_as_it_comes_and_goes(binary, near, tmp_path):
    second, third = "adapter 00:00:00:00:00:02", "adapter 00:00:00:00:00:03"
    bluez = FakeBluez(near, tmp_path, [1, 2])
    gateway = start(near, binary, bluez)
    until(lambda: scan(gateway) == (["adapter", second], [1, 2]), "both adapters to hear")
    bluez.plug_in(3)
    until(lambda: scan(gateway) == (["adapter", second, third], [1, 2, 3]), "the third adapter to hear")
    bluez.unplug(2)
    until(lambda: len(gateway.ok("ble__doctor")["radios"]) == 2, "the second adapter to be dropped")
    assert scan(gateway)[0] == ["adapter", third]

    # The first radio takes the adapter that is left, which then needs no radio of its own.
    bluez.unplug(1)
    until(lambda: gateway.call("ble__doctor").get("ok") and scan(gateway)[0] == ["adapter"], "one radio to be left")


def test_only_the_listed_adapters_are_used(binary, near, tmp_path):
    bluez = FakeBluez(near, tmp_path, [1, 2, 3])
    gateway = start(near, binary, bluez, BMAHS_BLE_ADAPTER="00:00:00:00:00:02")
    gateway.ok("ble__scan", seconds=2)
    assert scan(gateway) == (["adapter 00:00:00:00:00:02"], [2])
