"""Listens to the proxy at HOST with Home Assistant's libraries, as Home Assistant does, and decodes BTHome.

For each line on standard input it prints how many sensors it has read.
"""

import asyncio
import sys

import habluetooth
from bleak_esphome import APIConnectionManager
from bthome_ble.parser import BTHomeBluetoothDeviceData

sensors: dict[str, BTHomeBluetoothDeviceData] = {}


class Manager(habluetooth.BluetoothManager):
    def _discover_service_info(self, service_info: habluetooth.BluetoothServiceInfoBleak) -> None:
        if service_info.address not in sensors:
            sensors[service_info.address] = BTHomeBluetoothDeviceData()
        assert sensors[service_info.address].update(service_info).entity_values


async def main(host: str) -> None:
    await Manager().async_setup()
    await APIConnectionManager({"address": host, "noise_psk": None}).start()
    while await asyncio.to_thread(sys.stdin.readline):
        print(len(sensors), flush=True)


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1]))
