"""What an advertisement costs over D-Bus, with a real dbus-daemon and a stand-in for BlueZ that counts its calls."""

import asyncio
import signal
import struct
from typing import Any

from dbus_fast import Message, MessageType, Variant
from dbus_fast.aio import MessageBus

from harness.client import Gateway, Lines
from harness.network import Host
from measure import Run, cpu_seconds, resident_mb
from report import figure, table

SENSORS, PER_SECOND = 50, 1000
ADAPTER = "/org/bluez/hci0"
BTHOME = "0000fcd2-0000-1000-8000-00805f9b34fb"
PROPERTIES = "org.freedesktop.DBus.Properties"
BUS_CONFIG = """<busconfig><listen>unix:path={socket}</listen><auth>EXTERNAL</auth>
<policy context="default"><allow own="*"/><allow send_destination="*"/><allow receive_sender="*"/></policy></busconfig>
"""


def properties(**typed: tuple[str, Any]) -> dict[str, Variant]:
    return {name: Variant(signature, value) for name, (signature, value) in typed.items()}


class Bluez:
    """One adapter, and thermometers that it already knows."""

    def __init__(self, host: Host, address: str, bus: MessageBus) -> None:
        self.host, self.address, self.bus = host, address, bus
        self.calls = 0
        self.sent = 0
        off = {"Discoverable", "Pairable", "Discovering", "Paired", "Bonded", "Connected", "Trusted", "Blocked"}
        flags = dict.fromkeys(off | {"LegacyPairing", "ServicesResolved"}, ("b", False))
        common = {"AddressType": ("s", "public"), "Name": ("s", "Bench"), "Alias": ("s", "Bench"), **flags}
        adapter = properties(
            Address=("s", "00:00:00:00:00:01"), Modalias=("s", "usb:v1D6Bp0246d0542"), Powered=("b", True), **common
        )
        self.objects = {ADAPTER: {"org.bluez.Adapter1": adapter}}
        for number in range(SENSORS):
            device = properties(Address=("s", f"A4:00:00:00:00:{number:02X}"), **common)
            self.objects[f"{ADAPTER}/dev_A4_00_00_00_00_{number:02X}"] = {"org.bluez.Device1": device}
        bus.add_message_handler(self.answer)

    @classmethod
    async def start(cls, run: Run) -> "Bluez":
        host = run.network.host()
        config = run.folder / "bus.conf"
        config.write_text(BUS_CONFIG.format(socket=run.folder / "bus"))
        address = Lines(host.start("dbus-daemon", "--config-file", config, "--print-address").stdout).next()
        bluez = cls(host, address, await MessageBus(address).connect())
        await bluez.bus.request_name("org.bluez")
        return bluez

    def answer(self, call: Message) -> Message | None:
        if call.message_type != MessageType.METHOD_CALL:
            return None
        self.calls += 1
        match call.member:
            case "GetManagedObjects":
                return Message.new_method_return(call, "a{oa{sa{sv}}}", [self.objects])
            case "GetAll":
                return Message.new_method_return(call, "a{sv}", [self.objects[str(call.path)][call.body[0]]])
            case "Get":
                return Message.new_method_return(call, "v", [self.objects[str(call.path)][call.body[0]][call.body[1]]])
            case _:
                return Message.new_method_return(call)

    async def send(self, sensor: int, hundredths_of_a_degree: int) -> None:
        packet = Variant("ay", struct.pack("<BBh", 0x40, 0x02, hundredths_of_a_degree))
        changed = properties(RSSI=("n", -60 - self.sent % 7), ServiceData=("a{sv}", {BTHOME: packet}))
        path = f"{ADAPTER}/dev_A4_00_00_00_00_{sensor:02X}"
        body = ["org.bluez.Device1", changed, []]
        await self.bus.send(Message.new_signal(path, PROPERTIES, "PropertiesChanged", "sa{sv}as", body))

    async def advertise(self, count: int, pause: float) -> None:
        """Each sensor in turn sends a new temperature."""
        for _ in range(count):
            self.sent += 1
            await self.send(self.sent % SENSORS, self.sent % 3000)
            await asyncio.sleep(pause)
            if self.sent % SENSORS == 0:
                # dbus-fast fails if its socket fills up, so the daemon gets time to empty it.
                await self.bus.call(Message("org.freedesktop.DBus", "/", "org.freedesktop.DBus.Peer", "Ping"))

    async def await_reading(self, gateway: Gateway, *, repeat: bool = False) -> None:
        """Returns when the gateway shows the latest packet."""
        while True:
            device = f"ble-a400000000{self.sent % SENSORS:02x}"
            read = await asyncio.to_thread(gateway.call, "bmahs_read", device=device, action="read")
            if read["ok"] and read["readings"]["temperature"]["value"] == self.sent % 3000 / 100:
                return
            await asyncio.sleep(0.05)
            if repeat:
                await self.advertise(SENSORS, 1 / PER_SECOND)


async def listening(run: Run, bluez: Bluez, settings: dict[str, str]) -> Gateway:
    """A gateway that has heard every sensor."""
    env = {"DBUS_SYSTEM_BUS_ADDRESS": bluez.address, "BMAHS_DISCOVERY": "off"} | settings
    gateway = await asyncio.to_thread(Gateway, bluez.host, run.binary, env)
    await asyncio.to_thread(gateway.ok, "ble__doctor")
    await bluez.advertise(10 * SENSORS, 1 / PER_SECOND)
    await bluez.await_reading(gateway)
    return gateway


def run(run: Run) -> None:
    table([f"{SENSORS} sensors over D-Bus", "bmahs-mcp"], asyncio.run(_measure(run)))


async def _measure(run: Run) -> list[list[str]]:
    bluez = await Bluez.start(run)
    gateway = await listening(run, bluez, {})
    pid = gateway.process.pid
    count = 5 * run.calls
    cpu_before, calls_before = cpu_seconds(pid), bluez.calls
    await bluez.advertise(count, 1 / PER_SECOND)
    await bluez.await_reading(gateway)
    rows = [
        ["gateway CPU for an advertisement", f"{figure((cpu_seconds(pid) - cpu_before) / count * 1e6)} µs"],
        ["calls to BlueZ for an advertisement", figure((bluez.calls - calls_before) / count)],
    ]

    memory_before = resident_mb(pid)
    gateway.process.send_signal(signal.SIGSTOP)
    await bluez.advertise(10 * count, 0)
    gateway.process.send_signal(signal.SIGCONT)
    await bluez.await_reading(gateway, repeat=True)
    grown = f"{figure(resident_mb(pid) - memory_before)} MB"
    return [*rows, [f"more resident memory after a backlog of {10 * count:,}", grown]]
