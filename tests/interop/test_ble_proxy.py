"""ESPHome proxies as radios: ESPHome's own code, and a scripted proxy for what that no longer does."""

import asyncio
import base64
import contextlib
import json
import subprocess

import pytest
from aioesphomeapi import APIClient
from zeroconf import ServiceInfo, Zeroconf

from harness import PATIENCE, until
from harness.client import Gateway
from harness.esphome import BATTERY, DEVICE, ECHO, KEY, NEEDS_PAIRING, Rig, through
from harness.network import cable
from harness.proxy import BATTERY_HANDLE, ECHO_HANDLE, FIRMWARES, PERIPHERAL, SLOTS, ScriptedProxy

MDNS = "_esphomelib._tcp.local."
OTHER_KEY = base64.b64encode(bytes(range(32))).decode()


def listening(host, binary, *proxies):
    gateway = Gateway(host, binary, through(*proxies))
    assert temperature(gateway) == 21.5
    return gateway


def temperature(gateway):
    def reading():
        return gateway.call("bmahs_read", device=DEVICE, action="read").get("readings", {}).get("temperature")

    return until(reading, "a reading")["value"]


def radios(gateway):
    return {radio["name"]: radio for radio in gateway.call("ble__doctor")["radios"]}


def best_radios(gateway):
    return [found.get("radio") for found in gateway.ok("ble__scan", seconds=0.5)["peripherals"]]


def read(gateway, characteristic):
    return gateway.call("ble__read", peripheral=DEVICE, characteristic=characteristic)


def write(gateway, value, **more):
    return gateway.call("ble__write", peripheral=DEVICE, characteristic=ECHO, hex=value, **more)


def check_gatt(gateway):
    assert read(gateway, BATTERY)["data"]["hex"] == "57"
    ends = {"write_characteristic": ECHO, "notify_characteristic": ECHO}
    echoed = gateway.ok("ble__exchange", peripheral=DEVICE, hex="c0ffee", count=1, seconds=20, **ends)
    assert [notification["data"]["hex"] for notification in echoed["notifications"]] == ["c0ffee"]


@contextlib.asynccontextmanager
async def home_assistant(address, key=None):
    """Home Assistant's own client, once it has subscribed. It gives the client and a queue of what that hears."""
    host, port = address.split(":")
    client = APIClient(host, int(port), None, noise_psk=key)
    heard = asyncio.Queue()
    async with asyncio.timeout(2 * PATIENCE):
        await client.connect(login=True)
        if (await client.device_info()).bluetooth_proxy_feature_flags:
            client.subscribe_bluetooth_le_raw_advertisements(lambda batch: heard.put_nowait(batch.advertisements[0]))
        else:
            client.subscribe_bluetooth_le_advertisements(heard.put_nowait)
        assert (await heard.get()).address == PERIPHERAL
        yield client, heard
        await client.disconnect()


@pytest.mark.esphome
@pytest.mark.parametrize("kind", ["plain", "noise"])
def test_a_reading_a_read_an_exchange_and_a_pairing(binary, near, far, tmp_path, kind):
    rig = Rig(far, tmp_path, kind)
    gateway = listening(near, binary, rig.setting)
    check_gatt(gateway)
    assert rig.writes() == ["c0ffee"]
    assert read(gateway, NEEDS_PAIRING)["code"] == "needs-pairing"
    gateway.ok("ble__pair", peripheral=DEVICE)
    assert read(gateway, NEEDS_PAIRING)["data"]["hex"] == "57"


@pytest.mark.esphome
@pytest.mark.parametrize("kinds", [("plain", "noise"), ("noise", "plain")], ids="-".join)
def test_a_write_goes_once_through_the_nearer_proxy_and_the_other_takes_over(binary, near, far, tmp_path, kinds):
    nearer = Rig(far, tmp_path, kinds[0], number=1, rssi=-50)
    farther = Rig(far, tmp_path, kinds[1], number=2, rssi=-85)
    gateway = listening(near, binary, farther.setting, nearer.setting)
    until(lambda: best_radios(gateway) == [nearer.address], "both proxies to hear it")
    assert write(gateway, "01")["ok"]
    assert (nearer.writes(), farther.writes()) == (["01"], [])

    nearer.kill()
    until(lambda: radios(gateway)[nearer.address]["state"] == "down", "the loss to be noticed")
    assert write(gateway, "02")["ok"]
    assert (nearer.writes(), farther.writes()) == (["01"], ["02"])

    nearer.start()
    until(lambda: radios(gateway)[nearer.address]["state"] == "scanning", "the gateway to reconnect")


@pytest.mark.esphome
@pytest.mark.parametrize("fault", ["dropped", "unplugged"])
def test_a_write_that_the_network_held_up_does_not_arrive_after_the_next(binary, network, near, far, tmp_path, fault):
    room = network.host()
    cable(near, room, 1)
    room.address = "10.77.1.2"
    nearer = Rig(room, tmp_path, "plain", number=1, rssi=-50)
    farther = Rig(far, tmp_path, "noise", number=2, rssi=-85)
    gateway = listening(near, binary, farther.setting, nearer.setting)
    until(lambda: best_radios(gateway) == [nearer.address], "both proxies to hear it")
    assert write(gateway, "01")["ok"]

    drop = "table inet cut { chain input { type filter hook input priority 0; policy drop; }; }"
    cut, mend = {
        "dropped": (["nft", drop], ["nft", "delete table inet cut"]),
        "unplugged": (["ip", "link", "set", "eth1", "down"], ["ip", "link", "set", "eth1", "up"]),
    }[fault]
    assert room.run(*cut).returncode == 0
    assert write(gateway, "02", timeout=2)["code"] == "outcome-unknown"
    assert write(gateway, "03")["ok"]
    assert room.run(*mend).returncode == 0
    farther.kill()
    until(lambda: read(gateway, BATTERY)["ok"], "the nearer proxy to be used again", 90)
    assert (nearer.writes(), farther.writes()) == (["01"], ["03"])


def test_two_gateways_with_a_proxy_each_take_turns_with_a_peripheral(binary, near):
    proxies = [ScriptedProxy(near, "2025.5", mac=f"02:00:00:00:00:0{number}") for number in (1, 2)]
    first, second = [listening(near, binary, proxy.address) for proxy in proxies]
    assert write(first, "01")["ok"]
    assert write(second, "02", timeout=2)["code"] == "busy"
    assert first.close() == 0
    assert write(second, "03")["ok"]
    assert [proxy.writes for proxy in proxies] == [["01"], ["03"]]


@pytest.mark.esphome
@pytest.mark.parametrize(
    ("kind", "key", "words"),
    [("noise", OTHER_KEY, "wrong key"), ("noise", None, "needs its key"), ("plain", KEY, "no encryption")],
    ids=["wrong", "missing", "needless"],
)
def test_a_fault_of_the_key_is_named_and_the_key_is_not_shown(binary, near, far, tmp_path, kind, key, words):
    rig = Rig(far, tmp_path, kind)
    env = through(f"{key}@{rig.address}" if key else rig.address) | {"BMAHS_LOG_LEVEL": "debug"}
    doctor = near.run(binary, "ble", "doctor", "--json", env=env)
    assert doctor.returncode != 0
    assert words in json.loads(doctor.stdout)["radios"][0]["problem"]
    assert not key or key.rstrip("=") not in doctor.stdout + doctor.stderr


@pytest.mark.esphome
def test_a_proxy_is_added_with_its_key_and_a_running_gateway_takes_it_up(binary, near, far, tmp_path):
    rig = Rig(far, tmp_path, "noise")
    env = through() | {"BMAHS_STATE_DIR": str(tmp_path / "state")}
    del env["BMAHS_BLE_PROXIES"]

    def add(key):
        command = [binary, "ble", "proxy", "add", rig.address, "--name", "Shed"]
        process = near.start(*command, env=env, stdin=subprocess.PIPE, stderr=subprocess.STDOUT)
        output = process.communicate(f"{key}\n".encode(), PATIENCE)[0].decode()
        assert key not in output
        return process.returncode, output

    gateway = Gateway(near, binary, env)
    status, output = add(OTHER_KEY)
    assert status != 0 and "wrong key" in output
    status, output = add(KEY)
    assert status == 0 and "Home Assistant" in output
    assert temperature(gateway) == 21.5
    assert radios(gateway)["Shed"]["free_slots"] == 3


@pytest.mark.esphome
def test_a_proxy_that_is_taken_is_reported_as_missed_and_left_until_it_is_added_again(binary, near, far, tmp_path):
    rig = Rig(far, tmp_path, "noise")
    env = through(rig.setting) | {"BMAHS_STATE_DIR": str(tmp_path / "state")}
    gateway = Gateway(near, binary, env)
    assert temperature(gateway) == 21.5
    cursor = gateway.ok("bmahs_wait", device=DEVICE, seconds=0)["cursor"]

    def is_given_up():
        return "taken it over" in json.dumps(gateway.call("ble__doctor"))

    async def take():
        async with home_assistant(rig.address, rig.key) as (_, heard):
            await asyncio.to_thread(until, is_given_up, "the gateway to notice", 60)
            # Each of these calls has the gateway try its radio again.
            assert not (await asyncio.to_thread(read, gateway, BATTERY))["ok"]
            while not heard.empty():
                heard.get_nowait()
            for _ in range(5):
                await heard.get()

    near.inside(lambda: asyncio.run(take()))
    events = gateway.ok("bmahs_wait", device=DEVICE, seconds=2, cursor=cursor, kinds=["reported"])["events"]
    assert "missed" in [event["event"] for event in events]

    assert is_given_up()
    added = near.run(binary, "ble", "proxy", "add", rig.address, env=env)
    assert added.returncode == 0 and "Home Assistant" in added.stderr
    until(lambda: read(gateway, BATTERY)["ok"], "the gateway to take it back")


@pytest.mark.esphome
def test_an_added_proxy_is_followed_to_a_new_address(binary, near, far, tmp_path):
    rig = Rig(far, tmp_path, "plain")
    env = through() | {"BMAHS_STATE_DIR": str(tmp_path / "state")}
    del env["BMAHS_BLE_PROXIES"], env["BMAHS_DISCOVERY"]
    assert near.run(binary, "ble", "proxy", "add", rig.address, "--name", "Shed", env=env).returncode == 0
    file = tmp_path / "state" / "proxies.json"
    [stored] = json.loads(file.read_text())["proxies"]

    # Another node has got the address that the proxy had.
    other = ScriptedProxy(near, "2025.5")
    file.write_text(file.read_text().replace(rig.address, other.address))
    zeroconf = far.cleanup.enter_context(far.inside(lambda: Zeroconf([far.address])))
    text = {"mac": stored["mac"].replace(":", "").lower()}
    record = ServiceInfo(MDNS, f"shed.{MDNS}", 6053, properties=text, parsed_addresses=[far.address])
    zeroconf.register_service(record, cooperating_responders=True)
    [listed] = json.loads(near.run(binary, "ble", "proxy", "list", "--json", env=env).stdout)["proxies"]
    assert (listed["name"], listed["address"], listed["added"]) == ("Shed", rig.address, True)

    gateway = Gateway(near, binary, env)
    assert temperature(gateway) == 21.5
    assert json.loads(file.read_text())["proxies"] == [stored]
    assert other.subscriptions == 0


@pytest.mark.parametrize("version", FIRMWARES)
def test_home_assistants_client_accepts_the_scripted_proxy(near, version):
    proxy = ScriptedProxy(near, version)

    async def use():
        async with home_assistant(proxy.address) as (client, _):
            info = await client.device_info()
            features = info.bluetooth_proxy_feature_flags_compat(client.api_version)
            await client.bluetooth_device_connect(PERIPHERAL, lambda *_: None, feature_flags=features, address_type=1)
            table = await client.bluetooth_gatt_get_services(PERIPHERAL)
            assert table.services[1].characteristics[0].uuid == ECHO
            assert await client.bluetooth_gatt_read(PERIPHERAL, BATTERY_HANDLE) == bytes([87])
            await client.bluetooth_gatt_write(PERIPHERAL, ECHO_HANDLE, b"\1", True)
            await client.bluetooth_device_disconnect(PERIPHERAL)

    near.inside(lambda: asyncio.run(use()))
    assert (proxy.writes, proxy.links) == (["01"], set())


@pytest.mark.parametrize("version", FIRMWARES)
def test_older_firmware_works_and_is_left_as_it_was_found(binary, near, version):
    proxy = ScriptedProxy(near, version)
    gateway = listening(near, binary, proxy.address)
    check_gatt(gateway)
    assert proxy.is_active == bool(proxy.firmware.features)
    assert gateway.close() == 0
    until(lambda: not proxy.subscriber, "the gateway to leave")
    assert (proxy.is_active, proxy.subscriptions) == (False, 1)


def test_older_firmware_that_has_a_client_is_used_once_that_has_left(binary, near):
    proxy = ScriptedProxy(near, "2025.5")

    async def hold():
        async with home_assistant(proxy.address):
            yield

    with asyncio.Runner() as runner:
        holding = hold()
        near.inside(lambda: runner.get_loop().run_until_complete(anext(holding)))
        gateway = Gateway(near, binary, through(proxy.address))
        until(lambda: "is using it" in json.dumps(gateway.call("ble__doctor")), "the refusal")
        assert not proxy.is_active
        near.inside(lambda: runner.get_loop().run_until_complete(anext(holding, None)))
    assert temperature(gateway) == 21.5


def test_neighbours_toothbrushes_come_after_the_other_devices(binary, near):
    proxy = ScriptedProxy(near, "2025.5")
    gateway = listening(near, binary, proxy.address)
    for number in range(60):
        proxy.hear(0x5811_0000_0000 + number, bytes.fromhex("0effdc00 06326b0332010501021004"))
    until(lambda: gateway.ok("bmahs_devices", type="toothbrush")["total"] == 60, "the toothbrushes")
    assert DEVICE in [device["id"] for device in gateway.ok("bmahs_devices")["devices"]]


@pytest.mark.esphome
def test_a_proxy_of_the_settings_keeps_its_bonds_under_another_address(binary, near, far, tmp_path):
    rig = Rig(far, tmp_path, "plain")
    far.ip("address add 10.77.0.8/24 dev eth0")
    for address, action in ((rig.address, "pair"), ("10.77.0.8", "unpair")):
        gateway = Gateway(near, binary, through(address) | {"BMAHS_STATE_DIR": str(tmp_path / "state")})
        temperature(gateway)
        assert gateway.ok(f"ble__{action}", peripheral=DEVICE)["changed"]
        assert gateway.close() == 0


def test_with_no_free_slot_nothing_is_written(binary, near):
    proxy = ScriptedProxy(near, "2025.5")
    proxy.stuck_slots = SLOTS
    gateway = listening(near, binary, proxy.address)
    assert radios(gateway)[proxy.address]["free_slots"] == 0
    refused = write(gateway, "01", timeout=3)
    assert not refused["ok"] and refused["code"] != "outcome-unknown"
    assert proxy.writes == []


def test_a_write_whose_reply_is_lost_is_not_repeated_and_frees_its_slot(binary, near):
    proxy = ScriptedProxy(near, "2025.5")
    gateway = listening(near, binary, proxy.address)
    proxy.lost = {"BluetoothGATTWriteResponse"}
    assert write(gateway, "01", timeout=3)["code"] == "outcome-unknown"
    until(lambda: not proxy.links, "the slot to be freed")
    proxy.lost = set()
    assert write(gateway, "02")["ok"]
    assert proxy.writes == ["01", "02"]
    assert proxy.subscriptions == 1, "a proxy that answers keeps its connection"


def test_a_proxy_that_stops_answering_is_down_until_it_answers_and_gets_no_write(binary, near):
    proxy = ScriptedProxy(near, "2025.5")
    gateway = listening(near, binary, proxy.address)
    assert write(gateway, "01")["ok"]
    proxy.lost = {"PingResponse"}
    until(lambda: "does not answer" in json.dumps(gateway.call("ble__doctor")), "the hang to be noticed")
    refused = write(gateway, "02")
    assert refused["code"] == "offline" and proxy.address in refused["error"]
    proxy.lost = set()
    until(lambda: write(gateway, "03")["ok"], "the proxy to be used again", 60)
    assert proxy.writes == ["01", "03"]


def test_a_link_whose_table_never_ends_is_not_used_and_frees_its_slot(binary, near):
    proxy = ScriptedProxy(near, "2025.5")
    gateway = listening(near, binary, proxy.address)
    proxy.lost = {"BluetoothGATTGetServicesDoneResponse"}
    assert not write(gateway, "01", timeout=2)["ok"]
    assert proxy.links == {PERIPHERAL}
    until(lambda: not proxy.links, "the slot to be freed")
    assert proxy.writes == []
