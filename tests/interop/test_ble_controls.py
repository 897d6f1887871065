"""The Python libraries on the virtual peripherals that the Rust tests operate with our profiles.

Both are held to the same bytes and the same readings. The file of peripherals says how to read it.
"""

import asyncio
import logging
import re
from pathlib import Path
from types import SimpleNamespace

import airthings_ble.parser
import eq3btsmart.thermostat
import fjaraskupan
import HueBLE.light
import ld2410_ble.ld2410_ble
import led_ble.led_ble
import medcom_ble.parser
import pynecil.client
import pytest
import switchbot
import yaml
from bleak import BleakError
from bleak.backends.device import BLEDevice
from bleak.uuids import normalize_uuid_str
from bledom.device import BleLedDevice
from eq3btsmart.const import OperationMode
from idasen import IdasenDesk
from pysnooz.api import SnoozDeviceApi
from switchbot.adv_parser import parse_advertisement_data

from ble_list import Entry, check_section

BLE = Path(__file__).parents[2] / "devices/ble"
PERIPHERALS = yaml.safe_load((BLE / "tests/data/peripherals.yaml").read_text(encoding="utf-8"))


class Client:
    """Stands in for bleak's client, and behaves as a peripheral of the file does in one of its cases."""

    address = "C2:00:00:00:00:01"
    is_connected = True
    backend_id = "virtual"

    def __init__(self, peripheral, case):
        self.peripheral = peripheral
        self.case = case
        self.device = BLEDevice(self.address, peripheral.get("name"), {"props": {"Paired": True}})
        self.names = {normalize_uuid_str(uuid): name for name, uuid in peripheral["characteristics"].items()}
        self.characteristics = [SimpleNamespace(uuid=uuid) for uuid in self.names]
        self.services = self
        self.values = {}
        self.answers = {}
        self.listeners = {}
        self.unheard = []
        self.queries = set()
        self.controls = []
        self.behave(peripheral)
        self.behave(case.get("before", {}))

    def behave(self, behaviour):
        self.values.update(split(packet) for packet in behaviour.get("values", []))
        self.answers.update(behaviour.get("answers", {}))

    def __iter__(self):
        """It is its own only service."""
        return iter([self])

    def get_characteristic(self, uuid):
        return next((it for it in self.characteristics if it.uuid == str(uuid)), None)

    def name(self, characteristic):
        uuid = str(getattr(characteristic, "uuid", characteristic))
        if uuid not in self.names:
            raise BleakError(f"there is no {uuid}")
        return self.names[uuid]

    async def connect(self, *_, **__):
        return self

    async def disconnect(self):
        pass

    async def read_gatt_char(self, characteristic, **_):
        return bytearray.fromhex(self.values[self.name(characteristic)])

    async def write_gatt_char(self, characteristic, value, response=None):
        write = (self.name(characteristic), bytes(value).hex())
        queries = self.peripheral.get("queries", []) + self.peripheral.get("library_queries", [])
        if fitting := {query for query in queries if fit(query, write) is not None}:
            self.queries |= fitting
        elif not (self.peripheral.get("repeats") and self.controls[-1:] == [write]):
            self.controls.append(write)
        if len(self.controls) >= len(self.case.get("writes", [])):
            self.behave(self.case.get("after", {}))
        if pattern := max((it for it in self.answers if fit(it, write) is not None), key=len, default=None):
            for packet in self.answers[pattern]:
                name, digits = split(packet)
                for byte in fit(pattern, write):
                    digits = digits.replace("..", byte, 1)
                self.unheard.append((name, bytearray.fromhex(digits)))
        self.notify()

    async def start_notify(self, char_specifier, callback):
        self.listeners[self.name(char_specifier)] = callback
        for name, digits in map(split, self.peripheral.get("notifies", [])):
            self.unheard.append((name, bytearray.fromhex(digits)))
        self.notify()

    async def stop_notify(self, characteristic):
        del self.listeners[self.name(characteristic)]

    def notify(self):
        while self.unheard and self.unheard[0][0] in self.listeners:
            name, value = self.unheard.pop(0)
            self.listeners[name](None, value)


def split(packet):
    name, digits = packet.split(" ", 1)
    return name, digits.replace(" ", "")


def fit(pattern, write):
    """Returns the bytes that the pattern leaves open, or None if the write does not fit it."""
    name, digits = split(pattern)
    match = re.match(digits.replace("..", "(..)"), write[1])
    return match.groups() if match and name == write[0] else None


# Each of these does with its library what `call` does with our profile, and returns the readings under our names.


async def operate_switchbot(client, call, args):
    peripheral = client.peripheral
    model = {
        "SwitchBot Bot": switchbot.Switchbot,
        "SwitchBot Plug Mini": switchbot.SwitchbotPlugMini,
        "SwitchBot Blind Tilt": switchbot.SwitchbotBlindTilt,
        "SwitchBot Roller Shade": switchbot.SwitchbotRollerShade,
        "SwitchBot Color Bulb": switchbot.SwitchbotBulb,
        "SwitchBot Light Strip": switchbot.SwitchbotLightStrip,
        "SwitchBot Humidifier": switchbot.SwitchbotHumidifier,
    }[peripheral["profile"]]
    device = model(client.device)
    advertisement = SimpleNamespace(
        service_data={normalize_uuid_str(it): bytes.fromhex(data) for it, data in peripheral["service_data"].items()},
        manufacturer_data={it: bytes.fromhex(data) for it, data in peripheral.get("manufacturer_data", {}).items()},
        rssi=-60,
    )
    device.update_from_advertisement(parse_advertisement_data(client.device, advertisement))
    await {
        "press": lambda: device.press(),
        "switch": lambda: device.turn_on() if args.state == "on" else device.turn_off(),
        "on": device.turn_on,
        "off": device.turn_off,
        "tilt": lambda: device.set_position(args.tilt),
        # It counts how far a shade is open.
        "move": lambda: device.set_position(100 - args.position),
        "stop": lambda: device.stop(),
        "brightness": lambda: device.set_brightness(args.level) if args.level else device.turn_off(),
        "color": lambda: device.set_rgb(device.brightness, args.red, args.green, args.blue),
        "white": lambda: device.set_color_temp(device.brightness, args.kelvin),
        "level": lambda: device.set_level(args.level),
        "auto": lambda: device.async_set_auto(),
    }[call]()
    # Their readings come from advertisements, which the tests of the decoders compare.
    return None


async def operate_led_controller(client, call, args):
    light = led_ble.LEDBLE(client.device)
    await light.update()
    if call == "brightness":
        await light.set_brightness(round(args.level * 2.55))
    elif call == "color":
        await light.set_rgb((args.red, args.green, args.blue), light.brightness)
    if call == "off":
        await light.turn_off()
    elif call != "read" and not light.on:
        await light.turn_on()
    await light.update()
    return {"power_on": light.on, "brightness": round(light.brightness / 2.55)}


async def operate_bledom(client, call, args):
    light = BleLedDevice(client, client.characteristics)
    if call == "brightness":
        await light.set_brightness(args.level)
    elif call == "color":
        await light.set_color(args.red, args.green, args.blue)
    await (light.power_off() if call == "off" else light.power_on())
    return {}


async def operate_hue(client, call, args):
    light = HueBLE.HueBleLight(client.device)
    await light.connect()
    if call != "read" and await light.poll_power_state() == (call == "off"):
        await light.set_power(call != "off")
    if call == "brightness":
        await light.set_brightness(round(args.level * 2.54))
    elif call == "white":
        await light.set_colour_temp(1_000_000 / args.kelvin)
    elif call == "color":
        # This is the red of sRGB.
        await light.set_colour_xy(0.4124 / 0.6443, 0.2126 / 0.6443)
    await light.poll_state()
    return {
        "power_on": light.power_state,
        "brightness": round(light.brightness / 2.54),
        "color_temperature": 1_000_000 / light.colour_temp,
    }


async def operate_valve(client, call, args):
    valve = eq3btsmart.thermostat.Thermostat(None, client.device)
    await valve.async_connect()
    await {
        "read": valve.async_get_status,
        "set": lambda: valve.async_set_temperature(args.target),
        "mode": lambda: valve.async_set_mode(OperationMode[args.mode.upper()]),
        "boost": lambda: valve.async_set_boost(args.on),
        "child_lock": lambda: valve.async_set_locked(args.on),
    }[call]()
    status = valve.status
    return {
        "target_temperature": status.target_temperature.value,
        "valve": status.valve,
        "mode": status.operation_mode.name.lower(),
        "boost": status.is_boost,
        "window": status.is_window_open,
        "child_lock": status.is_locked,
        "battery_low": status.is_low_battery,
    }


async def operate_snooz(client, call, args):
    snooz = SnoozDeviceApi(client)
    await snooz.async_authenticate_connection(client.peripheral["key"])
    if call == "volume":
        await snooz.async_set_volume(args.level)
    elif call != "read":
        await snooz.async_set_power(call == "on")
    state = await snooz.async_read_state()
    return {"power_on": state.on, "volume": state.volume}


async def operate_desk(client, call, args):
    desk = IdasenDesk(client.address, client=client)
    if call == "move":
        await desk.connect()
        await desk.move_to_target(args.height / 100)
    elif call == "stop":
        await desk.stop()
    height, speed = await desk.get_height_and_speed()
    return {"height": height * 100, "speed": speed * 100}


async def operate_ld2410(client, call, args):
    radar = ld2410_ble.LD2410BLE(client.device)
    await radar.initialise()
    return {
        "occupancy": radar.is_moving or radar.is_static,
        "motion": radar.is_moving,
        "moving_distance": radar.moving_target_distance,
        "moving_energy": radar.moving_target_energy,
        "still_distance": radar.static_target_distance,
        "still_energy": radar.static_target_energy,
    }


async def operate_airthings(client, call, args):
    reader = airthings_ble.AirthingsBluetoothDeviceData(logging.getLogger())
    sensors = (await reader.update_device(client.device)).sensors
    names = {
        "radon_1day_avg": "radon",
        "radon_longterm_avg": "radon_long_term",
        "radon_year_avg": "radon_long_term",
        "co2": "carbon_dioxide",
        "voc": "volatile_organic_compounds",
        "lux": "illuminance",
        "battery": "voltage",
    }
    return {names.get(name, name): value for name, value in sensors.items()}


async def operate_geiger_counter(client, call, args):
    counter = await medcom_ble.MedcomBleDeviceData(logging.getLogger()).update_device(client.device)
    return {"count_rate": int(counter.sensors["cpm"])}


async def operate_soldering_iron(client, call, args):
    live = await pynecil.Pynecil(client.device).get_live_data()
    return {
        "tip_temperature": live.live_temp,
        "voltage": live.dc_voltage,
        "handle_temperature": live.handle_temp,
        "power": live.estimated_power,
    }


async def operate_hood(client, call, args):
    hood = fjaraskupan.Device(client.address)
    hood._client = client
    await (hood.send_fan_speed(args.level) if call == "fan" else hood.send_command(fjaraskupan.COMMAND_STOP_FAN))
    await hood.update()
    assert hood.state.fan_speed == getattr(args, "level", 0)
    # Its readings come from advertisements, which the tests of the decoders compare.
    return None


OPERATORS = {
    "PySwitchbot": operate_switchbot,
    "led-ble": operate_led_controller,
    "bledom": operate_bledom,
    "HueBLE": operate_hue,
    "eq3btsmart": operate_valve,
    "pysnooz": operate_snooz,
    "idasen": operate_desk,
    "ld2410-ble": operate_ld2410,
    "airthings-ble": operate_airthings,
    "medcom-ble": operate_geiger_counter,
    "pynecil": operate_soldering_iron,
    "fjaraskupan": operate_hood,
}


@pytest.mark.parametrize("peripheral", PERIPHERALS, ids=lambda peripheral: peripheral["profile"])
def test_the_library_writes_and_reads_what_we_do(peripheral, monkeypatch):
    # It turns the voltage into a percentage, which we do not.
    monkeypatch.setattr(airthings_ble.AirthingsDeviceType, "battery_percentage", lambda _, voltage: voltage)
    queries = set()
    for case in peripheral["cases"]:
        client = Client(peripheral, case)
        for module in (
            switchbot.devices.device,
            led_ble.led_ble,
            HueBLE.light,
            ld2410_ble.ld2410_ble,
            airthings_ble.parser,
            medcom_ble.parser,
            pynecil.client,
        ):
            monkeypatch.setattr(module, "establish_connection", client.connect)
        monkeypatch.setattr(eq3btsmart.thermostat, "BleakClient", lambda *_, client=client, **__: client)
        operate = OPERATORS[peripheral["library"]]
        readings = asyncio.run(operate(client, case["call"], SimpleNamespace(**case.get("args", {}))))

        assert client.controls == [split(packet) for packet in case.get("writes", [])], case
        if readings is not None:
            expected = case.get("readings", {})
            assert {name: readings[name] for name in expected} == pytest.approx(expected), case
        queries |= client.queries
    # So the queries that our profile may send are the library's too.
    assert queries == {*peripheral.get("queries", []), *peripheral.get("library_queries", [])}


def test_the_list_in_the_docs_is_current():
    checked = {peripheral["profile"]: peripheral for peripheral in PERIPHERALS}
    entries = []
    for path in BLE.glob("profiles/*.md"):
        text = path.read_text(encoding="utf-8")
        profile = yaml.load(text.split("\n---\n")[0], yaml.BaseLoader)
        controls = {it["name"] for it in profile.get("operations", []) if "read_only" not in it}
        check = "not compared"
        if peripheral := checked.get(profile["name"]):
            check = peripheral["library"]
            assert controls <= {case["call"] for case in peripheral["cases"]}, "a control has no case"
        # A script need not declare a reading that only some models have.
        readings = declared_readings(profile) | set(re.findall(r'(?:keep\(|take\("\w+", )"(\w+)"', text))
        entries.append(Entry(profile["name"], readings | {f"{name}()" for name in controls}, check))
    check_section("Operated through a profile", entries)


def declared_readings(profile):
    steps = [step for operation in profile.get("operations", []) for step in operation.get("steps", [])]
    sources = profile.get("advertisement", []) + profile.get("readings", []) + [it for it in steps if "keep" in it]
    fields = profile.get("keeps", []) + [field for source in sources for field in source.get("fields", [])]
    return {field["name"] for field in fields}
