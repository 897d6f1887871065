"""A mixed house that writes down what really happened, one JSON object to a line of $OUT/air.jsonl."""

# Bumble lives in the rig's own environment, where mypy does not look.
# mypy: disable-error-code="import-not-found, misc"

import asyncio
import json
import os
import struct
import time
from functools import partial
from pathlib import Path
from typing import Any

from bumble import data_types
from bumble.gatt import Characteristic, CharacteristicValue, Service
from peripherals import Can, bthome_thermometer, environmental_sensor, short, uart_echo
from radio import Radio

# A press is five advertisements. Between presses the button is silent.
PRESS_SECONDS = 0.5
PAUSE_SECONDS = 1.5


def record(what: str, **details: object) -> None:
    with open(Path(os.environ["OUT"]) / "air.jsonl", "a") as log:
        print(json.dumps({"what": what, "at": time.monotonic(), **details}), file=log)


def record_link(name: str, connection: Any) -> None:
    record("link", name=name)
    connection.on(connection.EVENT_DISCONNECTION, lambda _: record("unlink", name=name))


async def button(radio: Radio) -> None:
    """It is a dial, so that its steps can number its presses."""

    def packet(number: int) -> list[Any]:
        return [data_types.ServiceData16BitUUID(short(0xFCD2), bytes([0x44, 0x00, number, 0x3C, 0x01, number]))]

    device = await radio.add("Rig Button", "F0:B1:E0:00:00:09", connectable=False, advertise=packet(0))
    controller = radio.peripherals["Rig Button"][1]
    controller.in_range = False

    async def press(count: int) -> None:
        await radio.advertise(device, packet(count % 256))
        controller.in_range = True
        began = time.monotonic()
        await asyncio.sleep(PRESS_SECONDS)
        controller.in_range = False
        record("press", number=count % 256, began=began)

    radio.every(PAUSE_SECONDS, press)


async def counter(radio: Radio) -> None:
    value = Characteristic("B1E00021-5EC0-4E7A-9C1D-0123456789AB", Can.NOTIFY, Characteristic.Permissions(0), b"")
    service = Service("B1E00020-5EC0-4E7A-9C1D-0123456789AB", [value])
    device = await radio.add("Rig Counter", "F0:B1:E0:00:00:10", [service])
    radio.every(0.5, lambda count: device.notify_subscribers(value, struct.pack(">I", count)))


async def plug(radio: Radio) -> None:
    switch = Characteristic(
        "B1E00011-5EC0-4E7A-9C1D-0123456789AB",
        Can.WRITE,
        Characteristic.WRITEABLE,
        CharacteristicValue(write=lambda _, data: record("switch", on=data == b"\x01")),
    )
    service = Service("B1E00010-5EC0-4E7A-9C1D-0123456789AB", [switch])
    advertised = [data_types.CompleteListOf128BitServiceUUIDs([service.uuid])]
    await radio.add("Rig Plug", "F0:B1:E0:00:00:07", [service], advertise=advertised)


async def setup(radio: Radio) -> None:
    for add in (environmental_sensor, uart_echo, bthome_thermometer, button, counter, plug):
        await add(radio)
    for name, (device, _) in radio.peripherals.items():
        device.on(device.EVENT_CONNECTION, partial(record_link, name))
