"""Every reading that we give for the smaller families against their libraries, and the list of devices that results."""

import asyncio
import json
import os
import struct
from collections import Counter
from dataclasses import replace
from importlib import import_module
from pathlib import Path
from random import Random
from types import SimpleNamespace

import fjaraskupan
import pytest
from aranet4.client import Aranet4Advertisement
from eufylife_ble_client import EufyLifeBLEDevice
from jaalee_ble.parser import SensorModel
from mopeka_iot_ble import MediumType
from switchbot import SwitchbotHumidifier, SwitchbotModel
from switchbot.adv_parser import parse_advertisement_data
from victron_ble.devices import VEBus
from xiaomi_ble.devices import DEVICE_TYPES

import ble_families
import ble_packets
from ble_list import Entry, check_section
from ble_names import UNITS, agree, translate
from test_ble_decode import PACKETS, decode, info  # noqa: F401

SEEDS = Path(__file__).parents[2] / "fuzz/seeds/advertisements.txt"
LIBRARIES = {
    name: f"{name}-ble"
    for name in [
        "bluemaestro",
        "chefiq",
        "jaalee",
        "kegtron",
        "leaone",
        "moat",
        "oralb",
        "rapt",
        "sensirion",
        "sensorpro",
        "sensorpush",
        "thermobeacon",
        "tilt",
        "xiaomi",
    ]
} | {
    "aranet": "aranet4",
    "bthome_v1": "bthome-ble",
    "eufy": "eufylife-ble-client",
    "fjaraskupan": "fjaraskupan",
    "mopeka": "mopeka-iot-ble",
    "okok": "okokscale",
    "switchbot": "PySwitchbot",
    "tags": "bleparser",
    "victron": "victron-ble-ha-parser",
}
# These libraries round to one decimal.
TOLERANCES = {"aranet": 0.0551, "sensirion": 0.0551}


def ask_library(family, packet, readings):
    device = SimpleNamespace(address=packet.address.hex(":"), name=packet.name)
    if family == "switchbot":
        parsed = parse_advertisement_data(device, info(packet))
        values = parsed.data["data"] if parsed else {}
        if 2 in values:
            return {f"power_on_{number}": values[number]["isOn"] for number in (1, 2)}
        if parsed and parsed.data.get("modelName") == SwitchbotModel.HUMIDIFIER:
            humidifier = SwitchbotHumidifier(device)
            humidifier.update_from_advertisement(parsed)
            return values | {"mode": "auto" if humidifier.is_auto() else "manual"}
        if "status" in values:
            return values | {"unlocked": values["status"].name == "UNLOCKED"}
        return values
    if family == "aranet":
        return vars(Aranet4Advertisement(device, info(packet)).readings)
    if family == "eufy":
        return asyncio.run(ask_eufy(packet))
    if family == "fjaraskupan":
        hood = fjaraskupan.Device(device.address)
        hood.detection_callback(device, info(packet))
        return vars(hood.state)
    if family == "tags":
        return ask_bleparser(packet)
    module = import_module("okokscale.parser" if family == "okok" else LIBRARIES[family].replace("-", "_"))
    library = next(getattr(module, name) for name in dir(module) if name.endswith("BluetoothDeviceData"))
    arguments = [packet.key.hex() if family == "victron" else packet.key] if packet.key else []
    if family == "mopeka":
        medium = "AIR" if "distance" in readings else "FRESH_WATER" if "water_depth" in readings else "PROPANE"
        arguments = [MediumType[medium]]
    if family == "jaalee":
        arguments = [SensorModel.SHT31]
        # The library looks for the short format in manufacturer data. Recorded packets have it in service data.
        packet = replace(packet, companies=packet.companies | packet.services)
    update = library(*arguments).update(info(packet))
    values = {key.key: it.native_value for key, it in (update.entity_values | update.binary_entity_values).items()}
    if family == "mopeka":
        values["distance"] = values["water_depth"] = values["tank_level"]
    if family in ("moat", "sensirion"):
        values["humidity"] = min(max(values["humidity"], 0), 100)
    if family == "victron" and packet.companies[0x02E1][4] == 0x0C:
        # The wrapper leaves out two values that victron-ble has.
        record = VEBus(packet.key.hex()).parse(packet.companies[0x02E1])
        values |= {"error_code": record.get_error(), "alarm_level": record.get_alarm()}
    if family == "okok" and any(it.native_unit_of_measurement == "lb" for it in update.entity_descriptions.values()):
        values["mass"] *= 0.45359237
    if family == "okok":
        values["live_mass"] = values["mass"]
    if family == "tilt":
        values["temperature"] = (values["temperature"] - 32) / 1.8
    return values


async def ask_eufy(packet):
    scale = EufyLifeBLEDevice(packet.name)
    scale.update_state_from_advertisement_data(info(packet))
    return vars(scale.state)


def ask_bleparser(packet):
    entries = packet.services | packet.companies
    kind = 0x16 if packet.services else 0xFF
    sent = b"".join(struct.pack("<BBH", len(data) + 3, kind, id) + data for id, data in entries.items())
    names = {
        0x181A: "bparasite",
        0xAA20: "relsib",
        0xACC0: "acconeer",
        0x2A6E: "teltonika",
        0xFEAA: "ruuvitag",
        0x06E8: "almendo",
    }
    name = names.get(min(entries), "jinou" if packet.uuids else "inode")
    parse = getattr(import_module(f"bleparser.{name}"), f"parse_{name}")
    state = import_module("bleparser").BleParser()
    local_name = [packet.name] if name == "teltonika" else []
    values = parse(state, sent, *local_name, packet.address, -60)
    assert values, packet
    return values


def test_every_reading_agrees_and_the_list_of_devices_is_current(decode):  # noqa: F811
    entries = {}
    for family, library in LIBRARIES.items():
        for (model, format), names in compare(family, decode).items():
            # Both versions of BTHome have the same name for their model.
            entries[model, format] = Entry("BTHome 1" if format == "bthome_v1" else model, names, library)
    entries |= larger_families(decode)
    others = other_formats(decode, listed={format for _, format in entries})
    check_section("Read from advertisements", [*entries.values(), *others])


def compare(family, decode):  # noqa: F811
    """Compares every reading with the library's, and returns the names of the readings for each model and format."""
    rng = Random(1)
    count = {"switchbot": 8000, "oralb": 3000, "victron": 2000}.get(family, 600)
    packets = [getattr(ble_families, family)(rng) for _ in range(count)]
    given, compared, faults = {}, set(), {}
    unproven = 0
    for packet, answer in zip(packets, decode(packet.line() for packet in packets), strict=True):
        if family == "victron" and "another packet" in answer.get("error", ""):
            unproven += 1
            continue
        assert "error" not in answer, packet
        model = answer["model"], answer["format"]
        theirs = translate(family, answer["model"], ask_library(family, packet, answer["readings"]))
        for name, entry in answer["readings"].items():
            given.setdefault(model, set()).add(name)
            if entry["value"] is None or name not in theirs:
                continue
            compared.add((model, name))
            assert name not in UNITS or entry["unit"] == UNITS[name], (model, name)
            tolerance = 0.551 if name == "battery" else TOLERANCES.get(family, 0.0101)
            if not agree(theirs[name], entry["value"], tolerance):
                faults[model, name] = (theirs[name], entry["value"], packet.line())
    assert given and unproven < count / 2, family
    assert not faults, "\n".join(map(str, faults.items()))
    assert {(model, name) for model, names in given.items() for name in names} == compared
    return given


def larger_families(decode):  # noqa: F811
    """Returns an entry for each model and format that test_ble_decode.py compares, from the packets that it uses."""
    entries = {}
    for family in ["bthome", "xiaomi", "govee", "ruuvi", "inkbird", "thermopro", "qingping"]:
        rng = Random(1)
        answers = decode(getattr(ble_packets, family)(rng).line() for _ in range(PACKETS))
        check = "ruuvitag-ble" if family == "ruuvi" else f"{family}-ble"
        # These packets name their own contents, so one decoder serves all models.
        is_open_ended = family in ("bthome", "xiaomi", "qingping")
        if is_open_ended:
            check += "; whatever the model sends"
        if family == "xiaomi":
            answers = decode({"service_data": {"fe95": f"0050{id & 255:02x}{id >> 8:02x}00"}} for id in DEVICE_TYPES)
            answers = [answer for answer in answers if "model" in answer]
            check += ", but locks and some other objects are not compared"
        for answer in answers:
            entry = entries.setdefault((answer["model"], answer["format"]), Entry(answer["model"], set(), check))
            if not is_open_ended:
                entry.names.update(answer["readings"])
    return entries


RECORDED = "recorded packets"
ONCE = "ble_monitor, once"
# These formats have no current library on PyPI. Each has its models, and what it was checked against.
OTHER_FORMATS = {
    "atc1441": ("ATC1441 firmware for thermometers", RECORDED),
    "blustream": ("Blustream", ONCE),
    "eddystone": ("Eddystone beacons", "our own packets"),
    "holyiot": ("HolyIOT tracker", ONCE),
    "ibeacon": ("iBeacons", RECORDED),
    "kkm": ("KKM K6", ONCE),
    "mocreo": ("MOCREO MS1, MS2, MS3, ST5, ST6, ST8, ST9, ST10, SW2", ONCE),
    "pvvx": ("pvvx firmware for thermometers", RECORDED),
    "teltonika_eye": ("Teltonika EYE", ONCE),
}


def other_formats(decode, listed):  # noqa: F811
    """Returns an entry for each format that the fuzzer has a seed for and that is not listed yet."""
    lines = []
    for seed in SEEDS.read_text(encoding="utf-8").splitlines():
        line = {"service_data": {}, "manufacturer_data": {}, "service_uuids": []}
        for packet in seed.split(";"):
            kind, id, name, data = (part.strip() for part in packet.split("|"))
            line["local_name"] = name
            if kind == "service":
                line["service_uuids"].append(id)
                line["service_data"][id] = data.replace(" ", "")
            else:
                line["manufacturer_data"][f"0x{id}"] = data.replace(" ", "")
        lines.append(line)
    given = {}
    for answer in decode(lines):
        if "format" in answer and answer["format"] not in listed:
            given.setdefault(answer["format"], set()).update(answer["readings"])
    assert set(given) == set(OTHER_FORMATS)
    return [Entry(models, given[format], check) for format, (models, check) in OTHER_FORMATS.items()]


# These are what a household reads. The libraries also give counters, settings and guesses, which a case need not have.
MAIN = """
temperature humidity pressure battery voltage current power energy carbon_dioxide pm25 pm10 illuminance moisture
conductivity mass impedance motion occupancy opening door wet lock_state power_on brightness position tilt brushing
brushing_time state specific_gravity propane_level state_of_charge food_temperature radon dose_rate heart_rate
volume_dispensed button major
""".split()  # noqa: SIM905


@pytest.mark.ble_breadth
def test_other_projects_packets(decode):  # noqa: F811
    cases = [json.loads(line) for line in Path(os.environ["BMAHS_BLE_BREADTH"]).read_bytes().splitlines()]
    counts, wrong = Counter(), []
    for case, answer in zip(cases, decode(case["input"] for case in cases), strict=True):
        ours = {name: it.get("value", it.get("event")) for name, it in answer.get("readings", {}).items()}
        theirs = {name: expected_value(it) for name, it in case["expect"].items()}
        theirs = translate(case["family"], answer.get("model", ""), theirs)
        if "null is right too" in case.get("note", ""):
            theirs = {name: value for name, value in theirs.items() if value or ours.get(name) is not None}
        if case["family"] == "oralb" and (theirs["sector"] or 0) > 7:
            # ble_monitor gives a byte that it cannot decode as it is, such as sector 55 of 4. oralb-ble decodes it.
            theirs["sector"] = ask_oralb_for_sector(case["input"])
        shared = {name for name in theirs if ours.get(name) is not None}
        for name in shared:
            if not agree(theirs[name], ours[name], rounding(name, theirs[name])):
                wrong.append((case["source"], name, theirs[name], ours[name]))
        missing = {name for name, value in theirs.items() if value is not None} - shared
        has_main = not any(name in MAIN or name.startswith("temperature_probe") for name in missing)
        counts["whole"] += bool(ours) and not missing
        counts["main"] += bool(ours) and has_main and (bool(shared) or not missing)
    print(f"of {len(cases)}: {dict(counts)}")
    assert not wrong, "\n".join(map(str, wrong))
    assert counts["main"] >= 0.9 * len(cases)


def ask_oralb_for_sector(line):
    packet = ble_packets.Packet(bytes(6), companies={0x00DC: bytes.fromhex(line["manufacturer_data"]["0x00dc"])})
    return translate("oralb", "", ask_library("oralb", packet, {}))["sector"]


def expected_value(entry):
    value = entry.get("value", entry.get("event"))
    return round((value - 32) / 1.8, 2) if entry.get("unit") == "°F" else value


def rounding(name, value):
    """Returns how far a library may have moved a number that it gave with so few decimals."""
    # Ruuvi's accelerations were rounded in m/s², and ThermoPro's ambient temperature is cut to whole degrees.
    if name.startswith(("acceleration_", "ambient_temperature_probe")):
        return 0.6
    if not isinstance(value, float):
        return 0.5
    return 0.0551 if round(value, 1) == value else 0.0101
