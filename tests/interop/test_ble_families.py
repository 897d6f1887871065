"""Every reading that we give for the smaller families against their libraries, and the list of devices that results."""

import json
import os
from collections import Counter
from importlib import import_module
from importlib.metadata import version
from pathlib import Path
from random import Random
from types import SimpleNamespace

import pytest
from aranet4.client import Aranet4Advertisement
from mopeka_iot_ble import MediumType
from switchbot.adv_parser import parse_advertisement_data
from victron_ble.devices import VEBus

import ble_families
from ble_names import agree, translate
from test_ble_decode import decode, info  # noqa: F401

LIST = Path(__file__).parents[2] / "docs/ble-devices.md"
HEAD = """# Checked BLE models

This list is generated. For each model here, our readings agreed with those of the library beside it on generated packets.
None has been tried with real hardware. [BLE sensors](ble-sensors.md) has the other families, and how they were checked.

| Model | `format` | Readings | Agrees with |
|---|---|---|---|
"""
LIBRARIES = {
    name: f"{name}-ble"
    for name in [
        "bluemaestro",
        "chefiq",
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
    "mopeka": "mopeka-iot-ble",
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
        if "status" in values:
            return values | {"unlocked": values["status"].name == "UNLOCKED"}
        return values
    if family == "aranet":
        return vars(Aranet4Advertisement(device, info(packet)).readings)
    if family == "tags":
        return ask_bleparser(packet)
    module = import_module(LIBRARIES[family].replace("-", "_"))
    library = next(getattr(module, name) for name in dir(module) if name.endswith("BluetoothDeviceData"))
    arguments = [packet.key.hex() if family == "victron" else packet.key] if packet.key else []
    if family == "mopeka":
        medium = "AIR" if "distance" in readings else "FRESH_WATER" if "water_depth" in readings else "PROPANE"
        arguments = [MediumType[medium]]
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
    if family == "tilt":
        values["temperature"] = (values["temperature"] - 32) / 1.8
    return values


def ask_bleparser(packet):
    [(id, data)] = (packet.services | packet.companies).items()
    entry = bytes([len(data) + 3, 0x16 if packet.services else 0xFF]) + id.to_bytes(2, "little") + data
    names = {0x181A: "bparasite", 0xAA20: "relsib", 0xACC0: "acconeer", 0x2A6E: "teltonika"}
    name = names.get(id, "inode")
    parse = getattr(import_module(f"bleparser.{name}"), f"parse_{name}")
    state = import_module("bleparser").BleParser()
    local_name = [packet.name] if name == "teltonika" else []
    values = parse(state, entry, *local_name, packet.address, -60)
    assert values, packet
    return values


def test_every_reading_agrees_and_the_list_of_devices_is_current(decode):  # noqa: F811
    faults, rows = {}, []
    for family, library in LIBRARIES.items():
        rng = Random(1)
        packets = [
            getattr(ble_families, family)(rng) for _ in range({"switchbot": 8000, "oralb": 3000}.get(family, 600))
        ]
        given, compared = {}, set()
        for packet, answer in zip(packets, decode(packet.line() for packet in packets), strict=True):
            if "error" in answer:
                # PySwitchbot knows some models that we do not.
                assert family == "switchbot", (packet, answer)
                continue
            model = answer["model"], answer["format"]
            theirs = translate(family, answer["model"], ask_library(family, packet, answer["readings"]))
            for name, entry in answer["readings"].items():
                given.setdefault(model, set()).add(name)
                if entry["value"] is None or name not in theirs:
                    continue
                compared.add((model, name))
                tolerance = 0.551 if name == "battery" else TOLERANCES.get(family, 0.0101)
                if not agree(theirs[name], entry["value"], tolerance):
                    faults[model, name] = (theirs[name], entry["value"], packet.line())
        assert given, family
        for model, names in sorted(given.items()):
            unchecked = {name for name in names if (model, name) not in compared}
            if unchecked:
                faults[model] = unchecked
            readings = ", ".join(f"`{name}`" for name in sorted(names))
            rows.append(f"| {model[0]} | `{model[1]}` | {readings} | {library} {version(library)} |\n")
    assert not faults, "\n".join(map(str, faults.items()))
    text = HEAD + "".join(sorted(rows, key=str.lower))
    if os.environ.get("UPDATE_DOCS"):
        LIST.write_text(text, encoding="utf-8")
    assert LIST.read_text(encoding="utf-8") == text, "run this test with UPDATE_DOCS=1"


# These are what a household reads. The libraries also give counters, settings and guesses, which a case need not have.
MAIN = set(
    [
        "temperature",
        "humidity",
        "pressure",
        "battery",
        "voltage",
        "current",
        "power",
        "energy",
        "carbon_dioxide",
        "pm25",
        "pm10",
        "illuminance",
        "moisture",
        "conductivity",
        "mass",
        "impedance",
        "motion",
        "occupancy",
        "opening",
        "door",
        "wet",
        "lock_state",
        "power_on",
        "brightness",
        "position",
        "tilt",
        "brushing",
        "brushing_time",
        "state",
        "specific_gravity",
        "propane_level",
        "state_of_charge",
        "food_temperature",
        "radon",
        "dose_rate",
        "heart_rate",
        "volume_dispensed",
        "button",
        "major",
    ]
)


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
        shared = {name for name in theirs if ours.get(name) is not None} - set(disputed(case))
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


def disputed(case):
    """Returns the readings on which the source contradicts another library, or means something else by our name."""
    if case["family"] == "oralb" and "ble_monitor" in case["source"]:
        return ["sector"]
    return []
