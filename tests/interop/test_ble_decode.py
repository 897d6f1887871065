"""`ble decode` against other projects' test vectors, and against their decoders on generated packets."""

import json
import os
import subprocess
from datetime import datetime
from pathlib import Path
from random import Random
from types import SimpleNamespace

import pytest
from bthome_ble import BTHomeBluetoothDeviceData
from govee_ble import GoveeBluetoothDeviceData
from home_assistant_bluetooth import BluetoothServiceInfoBleak
from inkbird_ble import INKBIRDBluetoothDeviceData
from qingping_ble import QingpingBluetoothDeviceData
from ruuvitag_ble import RuuvitagBluetoothDeviceData
from switchbot.adv_parser import parse_advertisement_data
from thermopro_ble import ThermoProBluetoothDeviceData
from xiaomi_ble import XiaomiBluetoothDeviceData

import ble_packets

PACKETS = 3000
# Sources round to two decimals.
TOLERANCE = 0.00501
# From our unit to theirs.
FACTORS = {("hPa", "mbar"): 1, ("V", "mV"): 1000, ("mG", "m/s²"): 0.00980665, ("Ω", "ohm"): 1}


@pytest.fixture
def decode(binary, env):
    def run(lines):
        text = "".join(json.dumps(line) + "\n" for line in lines)
        done = subprocess.run([binary, "ble", "decode"], input=text.encode(), capture_output=True, env=env, check=True)
        return [json.loads(line) for line in done.stdout.splitlines()]

    return run


@pytest.mark.ble_vectors
def test_every_vector(decode):
    cases = [json.loads(line) for line in Path(os.environ["BMAHS_BLE_VECTORS"]).read_bytes().splitlines()]
    assert cases
    faults = []
    for case, answer in zip(cases, decode(case["input"] for case in cases), strict=True):
        if case["outcome"] == "rejected":
            right = "error" in answer and "readings" not in answer
        else:
            right = answer.get("format") == case["format"] and not differences(case["expect"], answer["readings"])
        if not right:
            faults.append((case["id"], answer))
    assert not faults


@pytest.mark.parametrize(
    ("generate", "library", "derived", "tolerances"),
    [
        # It rounds steps of 0.35 °C to one decimal.
        (ble_packets.bthome, BTHomeBluetoothDeviceData, (), {"temperature": 0.0501}),
        # `derived` is what a library works out and no packet carries, here a voltage from the battery's percentage.
        (ble_packets.xiaomi, XiaomiBluetoothDeviceData, ("voltage", "stabilized"), {}),
        (ble_packets.govee, GoveeBluetoothDeviceData, (), {}),
        (ble_packets.ruuvi, RuuvitagBluetoothDeviceData, ("acceleration_total", "iaqs"), {"illuminance": 0.501}),
        (ble_packets.inkbird, INKBIRDBluetoothDeviceData, (), {}),
        (ble_packets.thermopro, ThermoProBluetoothDeviceData, ("battery",), {"internal": 0.0551}),
        (ble_packets.qingping, QingpingBluetoothDeviceData, (), {}),
    ],
    ids=["bthome", "xiaomi", "govee", "ruuvi", "inkbird", "thermopro", "qingping"],
)
def test_agreement(decode, generate, library, derived, tolerances):
    rng = Random(1)
    packets = [generate(rng) for _ in range(PACKETS)]
    faults, compared = [], 0
    for packet, answer in zip(packets, decode(packet.line() for packet in packets), strict=True):
        parser = library(bindkey=packet.key) if packet.key else library()
        expected = {name: entry for name, entry in entries(parser.update(info(packet))) if not name.startswith(derived)}
        # Alarm settings of Govee's meat thermometers that we leave out.
        unread = ("low_temperature_alarm",) + (("temperature_alarm",) if "5055" in packet.name else ())
        expected = {name: entry for name, entry in expected.items() if not name.startswith(unread)}
        readings = answer.get("readings", {})
        wrong = differences(expected, readings, tolerances)
        wrong += [name for name, entry in readings.items() if "event" in entry and name not in expected]
        if wrong or "error" in answer:
            faults.append((wrong, packet.line(), expected, answer))
        compared += len(expected)
    assert not faults[:3], f"{len(faults)} packets differ"
    assert compared >= PACKETS


def test_agreement_with_pyswitchbot(decode):
    rng = Random(1)
    packets = [ble_packets.switchbot(rng) for _ in range(PACKETS)]
    for packet, answer in zip(packets, decode(packet.line() for packet in packets), strict=True):
        theirs = parse_advertisement_data(SimpleNamespace(address=packet.address.hex(":")), info(packet)).data["data"]
        theirs["carbon_dioxide"] = theirs.get("co2")
        for name in ("temperature", "humidity", "battery", "carbon_dioxide"):
            assert answer["readings"].get(name, {}).get("value") == pytest.approx(theirs.get(name)), packet


def test_switchbot_profiles_agree_with_pyswitchbot_whichever_entries_are_listed(decode):
    rng = Random(1)
    packets = [ble_packets.switchbot_motor(rng) for _ in range(PACKETS)]
    for packet, answer in zip(packets, decode(packet.line() for packet in packets), strict=True):
        theirs = parse_advertisement_data(SimpleNamespace(address=packet.address.hex(":")), info(packet)).data["data"]
        ours = {name: entry["value"] for name, entry in answer["readings"].items()}
        if answer["profile"] == "SwitchBot Bot":
            translated = {"switchMode": ours["switch_mode"], "isOn": ours["switch_mode"] and not ours["switched_off"]}
        else:
            translated = {
                "calibration": ours["calibrated"],
                "inMotion": ours["moving"],
                "position": 100 - ours["position"],
                "lightLevel": ours["light_level"],
            }
        translated["battery"] = ours["battery"]
        assert translated == {name: theirs[name] for name in translated}, packet


def test_damaged_packets_get_an_answer_and_damaged_encrypted_ones_no_readings(decode):
    rng = Random(2)
    makers = [ble_packets.bthome, ble_packets.xiaomi, ble_packets.govee, ble_packets.ruuvi, ble_packets.qingping]
    packets = [rng.choice(makers)(rng) for _ in range(PACKETS)]
    for packet in packets:
        for entry in (packet.services, packet.companies):
            for id, data in entry.items():
                entry[id] = rng.choice([data[: rng.randrange(len(data))], data[:-1] + bytes([data[-1] ^ 1])])
    for packet, answer in zip(packets, decode(packet.line() for packet in packets), strict=True):
        assert ("error" in answer) != ("readings" in answer)
        if packet.key and len(packet.key) == 16:
            assert not answer.get("readings"), packet


def info(packet):
    def full(uuid):
        return uuid if isinstance(uuid, str) else f"0000{uuid:04x}-0000-1000-8000-00805f9b34fb"

    return BluetoothServiceInfoBleak(
        name=packet.name,
        address=packet.address.hex(":").upper(),
        rssi=-60,
        manufacturer_data=packet.companies,
        service_data={full(uuid): data for uuid, data in packet.services.items()},
        service_uuids=[full(uuid) for uuid in packet.uuids],
        source="",
        device=None,
        advertisement=None,
        connectable=False,
        time=0,
        tx_power=None,
    )


def entries(update):
    """A library's result in the shape of our readings."""

    def name(key):
        text = key.key[-1] if isinstance(key.key, tuple) else key.key
        text = {"sound_pressure": "noise"}.get(text, text)
        return text.lower() + ("_remote" if key.device_id == "remote" else "")

    for key, sensor in update.entity_values.items():
        value, unit = sensor.native_value, update.entity_descriptions[key].native_unit_of_measurement
        value = value.isoformat() if isinstance(value, datetime) else None if value == "error" else value
        if key.key != "signal_strength":
            yield name(key), {"value": value, "unit": unit}
    for key, sensor in update.binary_entity_values.items():
        yield name(key), {"value": bool(sensor.native_value)}
    for key, event in update.events.items():
        yield name(key), {"event": event.event_type, **(event.event_properties or {})}


def differences(expected, readings, tolerances=None):
    """The names in `expected` that `readings` lacks or gets wrong."""

    def agree(name, theirs, ours):
        if "event" in theirs:
            return theirs == ours
        if theirs["value"] is None:
            return ours == {"value": None}
        # The micro sign and the Greek letter look alike.
        units = tuple((entry.get("unit") or "").replace("\u03bc", "\u00b5") for entry in (ours, theirs))
        if "value" not in ours or (units[0] != units[1] and units not in FACTORS):
            return False
        value, wanted = ours["value"], theirs["value"]
        if value is None or isinstance(wanted, str | bool) or isinstance(value, bool):
            return (type(value), value) == (type(wanted), wanted)
        tolerance = (tolerances or {}).get(name.split("_")[0], TOLERANCE)
        return (value * FACTORS[units] if units in FACTORS else value) == pytest.approx(wanted, abs=tolerance, rel=0)

    # The libraries have other names for these, which mostly also name a thing or hide what true means.
    aliases = {
        "battery_low": "battery",
        "brushing": "toothbrush",
        "gas_detected": "gas",
        "mass": "weight",
        "power_on": "power",
        "unlocked": "lock",
        "wet": "moisture",
    }
    readings = dict(readings)
    for name, entry in list(readings.items()):
        for ours, theirs in aliases.items():
            if name.startswith(ours):
                alias = theirs + name.removeprefix(ours)
                if "value" not in readings.get(alias, {}):
                    readings[alias] = entry | readings.get(alias, {})
    return [name for name, entry in expected.items() if not agree(name, entry, readings.get(name, {}))]
