"""The default peripherals. Another set is a file with its own `async def setup(radio)`."""

# Bumble lives in the rig's own environment, where mypy does not look.
# mypy: disable-error-code="import-not-found, misc"

import struct
from typing import Any

from bumble import att, data_types, gatt
from bumble.core import UUID
from bumble.gatt import Characteristic, CharacteristicValue, Descriptor, Service
from bumble.pairing import PairingDelegate
from bumble.profiles.battery_service import BatteryService
from bumble.profiles.device_information_service import DeviceInformationService
from bumble.profiles.heart_rate_service import HeartRateService
from radio import Radio

Can = Characteristic.Properties
PASSKEY = 123456


def short(number: int) -> UUID:
    return UUID.from_16_bits(number)


async def heart_rate_strap(radio: Radio) -> None:
    rate = 60
    heart = HeartRateService(
        read_heart_rate_measurement=lambda _: HeartRateService.HeartRateMeasurement(
            heart_rate=rate, sensor_contact_detected=True, rr_intervals=[60 / rate]
        ),
        body_sensor_location=HeartRateService.BodySensorLocation.CHEST,
        reset_energy_expended=lambda _: None,
    )
    battery = BatteryService(lambda _: 87)
    about = DeviceInformationService(
        manufacturer_name="BLE Rig",
        model_number="HR-1",
        serial_number="0001",
        firmware_revision="1.0.0",
    )
    device = await radio.add(
        "Rig Heart",
        "F0:B1:E0:00:00:01",
        [heart, battery, about],
        rssi=-48,
        advertise=[data_types.CompleteListOf16BitServiceUUIDs([heart.uuid, battery.uuid])],
    )

    async def beat(count: int) -> None:
        nonlocal rate
        rate = 60 + count % 20
        await device.notify_subscribers(heart.heart_rate_measurement_characteristic)

    radio.every(1, beat)


async def environmental_sensor(radio: Radio) -> None:
    def reading(uuid: int, label: bytes, value: bytes) -> Characteristic:
        description = Descriptor(gatt.GATT_CHARACTERISTIC_USER_DESCRIPTION_DESCRIPTOR, Descriptor.READABLE, label)
        return Characteristic(short(uuid), Can.READ | Can.NOTIFY, Characteristic.READABLE, value, [description])

    # Both are in hundredths: of a degree Celsius, and of a percent.
    temperature = reading(0x2A6E, b"Air temperature", struct.pack("<h", 2150))
    humidity = reading(0x2A6F, b"Relative humidity", struct.pack("<H", 4500))
    service = Service(short(0x181A), [temperature, humidity])
    device = await radio.add(
        "Rig Env",
        "F0:B1:E0:00:00:02",
        [service],
        rssi=-60,
        advertise=[data_types.CompleteListOf16BitServiceUUIDs([service.uuid])],
    )

    async def drift(count: int) -> None:
        temperature.value = struct.pack("<h", 2150 + 10 * (count % 10))
        humidity.value = struct.pack("<H", 4500 + 25 * (count % 10))
        await device.notify_subscribers(temperature)
        await device.notify_subscribers(humidity)

    radio.every(1, drift)


async def uart_echo(radio: Radio) -> None:
    async def echo(connection: Any, data: bytes) -> None:
        # This goes out before the response to the write, as it may on real firmware.
        await device.notify_subscriber(connection, tx, data)

    rx = Characteristic(
        "6E400002-B5A3-F393-E0A9-E50E24DCCA9E",
        Can.WRITE | Can.WRITE_WITHOUT_RESPONSE,
        Characteristic.WRITEABLE,
        CharacteristicValue(write=echo),
    )
    tx = Characteristic("6E400003-B5A3-F393-E0A9-E50E24DCCA9E", Can.NOTIFY, Characteristic.Permissions(0), b"")
    service = Service("6E400001-B5A3-F393-E0A9-E50E24DCCA9E", [rx, tx])
    device = await radio.add(
        "Rig Echo",
        "F0:B1:E0:00:00:03",
        [service],
        rssi=-55,
        advertise=[data_types.CompleteListOf128BitServiceUUIDs([service.uuid])],
    )


async def bthome_thermometer(radio: Radio) -> None:
    def measurement(count: int) -> list[Any]:
        # BTHome v2, not encrypted: packet id, battery %, 0.01 degrees Celsius, 0.01 %.
        data = struct.pack(
            "<B BB BB Bh BH",
            0x40,
            0x00,
            count % 256,
            0x01,
            93,
            0x02,
            1900 + 10 * (count % 10),
            0x03,
            5055,
        )
        return [data_types.ServiceData16BitUUID(short(0xFCD2), data)]

    device = await radio.add("Rig BTHome", "F0:B1:E0:00:00:04", connectable=False, rssi=-72, advertise=measurement(0))
    radio.every(1, lambda count: radio.advertise(device, measurement(count)))


class FixedPasskey(PairingDelegate):
    def __init__(self) -> None:
        super().__init__(PairingDelegate.DISPLAY_OUTPUT_ONLY)

    async def generate_passkey(self) -> int:
        return PASSKEY


async def protected(radio: Radio, name: str, address: str, needs: int, pairing: PairingDelegate | None = None) -> None:
    secret = Characteristic(
        "B1E00002-5EC0-4E7A-9C1D-0123456789AB", Can.READ, Characteristic.READABLE | needs, b"secret"
    )
    service = Service("B1E00001-5EC0-4E7A-9C1D-0123456789AB", [secret])
    await radio.add(
        name,
        address,
        [service],
        pairing=pairing,
        advertise=[data_types.CompleteListOf128BitServiceUUIDs([service.uuid])],
    )


async def smart_plug(radio: Radio) -> None:
    state, writes = b"\x00", 0

    async def switch_to(_: Any, data: bytes) -> None:
        nonlocal state, writes
        writes += 1  # before the check, so that a write which is refused still shows
        if len(data) != 1:
            raise att.ATT_Error(att.ATT_INVALID_ATTRIBUTE_LENGTH_ERROR)
        state = bytes(data)
        await device.notify_subscribers(switch)

    switch = Characteristic(
        "B1E00011-5EC0-4E7A-9C1D-0123456789AB",
        Can.READ | Can.WRITE | Can.NOTIFY,
        Characteristic.READABLE | Characteristic.WRITEABLE,
        CharacteristicValue(read=lambda _: state, write=switch_to),
    )
    counter = Characteristic(
        "B1E00012-5EC0-4E7A-9C1D-0123456789AB",
        Can.READ,
        Characteristic.READABLE,
        CharacteristicValue(read=lambda _: struct.pack("<H", writes % 65536)),
    )
    service = Service("B1E00010-5EC0-4E7A-9C1D-0123456789AB", [switch, counter])
    device = await radio.add(
        "Rig Plug",
        "F0:B1:E0:00:00:07",
        [service],
        rssi=-52,
        advertise=[data_types.CompleteListOf128BitServiceUUIDs([service.uuid])],
    )


async def twin_thermometer(radio: Radio) -> None:
    """Two characteristics with one UUID in one service, of which btleplug would show one."""

    def temperature(label: bytes, hundredths: int) -> Characteristic:
        description = Descriptor(gatt.GATT_CHARACTERISTIC_USER_DESCRIPTION_DESCRIPTOR, Descriptor.READABLE, label)
        value = struct.pack("<h", hundredths)
        return Characteristic(short(0x2A6E), Can.READ | Can.NOTIFY, Characteristic.READABLE, value, [description])

    outdoor = temperature(b"Outdoor", -350)
    service = Service(short(0x181A), [temperature(b"Indoor", 2000), outdoor])
    device = await radio.add(
        "Rig Twin",
        "F0:B1:E0:00:00:08",
        [service],
        advertise=[data_types.CompleteListOf16BitServiceUUIDs([service.uuid])],
    )
    radio.every(1, lambda _: device.notify_subscribers(outdoor))


async def setup(radio: Radio) -> None:
    await heart_rate_strap(radio)
    await environmental_sensor(radio)
    await uart_echo(radio)
    await bthome_thermometer(radio)
    await protected(radio, "Rig Lock", "F0:B1:E0:00:00:05", Characteristic.READ_REQUIRES_ENCRYPTION)
    await protected(
        radio,
        "Rig Vault",
        "F0:B1:E0:00:00:06",
        Characteristic.READ_REQUIRES_AUTHENTICATION,
        FixedPasskey(),
    )
    await smart_plug(radio)
    await twin_thermometer(radio)
