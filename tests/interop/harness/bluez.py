"""A stand-in for BlueZ on a bus of its own, whose adapters only scan. The rig in tests/rig has the real one."""

import asyncio
import subprocess
import threading
from collections.abc import Coroutine
from pathlib import Path
from typing import Any

from dbus_fast import Message, MessageType, Variant
from dbus_fast.aio import MessageBus

from harness import PATIENCE
from harness.network import Host

ADAPTER, DEVICE = "org.bluez.Adapter1", "org.bluez.Device1"
MANAGER = "org.freedesktop.DBus.ObjectManager"
BTHOME = "0000fcd2-0000-1000-8000-00805f9b34fb"


class FakeBluez:
    """Adapter number N has the address 00:00:00:00:00:0N, and alone hears the thermometer C2:00:00:00:00:0N."""

    def __init__(self, host: Host, folder: Path, adapters: list[int]) -> None:
        self.address = f"unix:path={folder / 'bus'}"
        command = ["dbus-daemon", "--session", "--nofork", "--print-address", f"--address={self.address}"]
        daemon = host.start(*command, stdout=subprocess.PIPE)
        assert daemon.stdout and daemon.stdout.readline()
        self._adapters = set(adapters)
        self._loop = asyncio.new_event_loop()
        threading.Thread(target=self._loop.run_forever, daemon=True).start()
        host.cleanup.callback(self._loop.call_soon_threadsafe, self._loop.stop)
        self._run(self._serve())

    def plug_in(self, number: int) -> None:
        self._adapters.add(number)
        self._run(self._signal("InterfacesAdded", "oa{sa{sv}}", [_path(number), _adapter(number)]))

    def unplug(self, number: int) -> None:
        self._adapters.remove(number)
        self._run(self._signal("InterfacesRemoved", "oas", [_path(number), [ADAPTER]]))

    def _run(self, work: Coroutine[Any, Any, None]) -> None:
        asyncio.run_coroutine_threadsafe(work, self._loop).result(PATIENCE)

    async def _serve(self) -> None:
        self._bus = await MessageBus(self.address).connect()
        self._bus.add_message_handler(self._answer)
        await self._bus.request_name("org.bluez")

    async def _signal(self, name: str, signature: str, body: list[Any]) -> None:
        await self._bus.send(Message.new_signal("/", MANAGER, name, signature, body))

    def _answer(self, call: Message) -> Message | None:
        if call.message_type != MessageType.METHOD_CALL:
            return None
        if call.member == "GetManagedObjects":
            objects = {_path(number): _adapter(number) for number in list(self._adapters)}
            return Message.new_method_return(call, "a{oa{sa{sv}}}", [objects])
        number = {_path(number): number for number in list(self._adapters)}.get(call.path or "")
        if number is None:
            return Message.new_error(call, "org.freedesktop.DBus.Error.UnknownObject", "no such adapter")
        if call.member == "Get":
            return Message.new_method_return(call, "v", [Variant("b", True)])
        if call.member == "StartDiscovery":
            self._bus.send(Message.new_signal("/", MANAGER, "InterfacesAdded", "oa{sa{sv}}", _thermometer(number)))
        return Message.new_method_return(call)


def _path(number: int) -> str:
    return f"/org/bluez/hci{number}"


def _adapter(number: int) -> dict[str, Any]:
    return {ADAPTER: {"Address": Variant("s", f"00:00:00:00:00:0{number}"), "Powered": Variant("b", True)}}


def _thermometer(number: int) -> list[Any]:
    properties = {
        "Address": Variant("s", f"C2:00:00:00:00:0{number}"),
        "RSSI": Variant("n", -60),
        "ServiceData": Variant("a{sv}", {BTHOME: Variant("ay", bytes.fromhex("40026608"))}),
    }
    return [f"{_path(number)}/dev_C2_00_00_00_00_0{number}", {DEVICE: properties}]
