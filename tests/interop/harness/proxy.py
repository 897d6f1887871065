"""A scripted ESPHome proxy, for what ESPHome's current code does not do: older firmware, full slots and lost replies.

It speaks plaintext, with the messages of aioesphomeapi. Its peripheral is like that of `harness.esphome`.
"""

import contextlib
import socket
import threading
import time
import uuid
from dataclasses import dataclass
from typing import Any, BinaryIO

from aioesphomeapi.core import MESSAGE_TYPE_TO_PROTO

from harness.esphome import ADDRESS, ECHO
from harness.network import Host

TYPES: dict[int, Any] = dict(MESSAGE_TYPE_TO_PROTO)
IDS = {kind.__name__: number for number, kind in TYPES.items()}
PERIPHERAL = int(ADDRESS.replace(":", ""), 16)
BATTERY_HANDLE, ECHO_HANDLE, CONFIGURATION_HANDLE = 3, 7, 8
THERMOMETER = bytes.fromhex("40026608")
DISCONNECT, CONNECT_AND_DISCOVER = 1, 5
SLOTS = 3


@dataclass(frozen=True)
class Firmware:
    """Each of these ignores a second subscriber, needs the empty password, and sends UUIDs in full."""

    api_minor: int
    legacy_version: int
    features: int


FIRMWARES = {"2023.5": Firmware(8, 5, 0), "2025.5": Firmware(10, 5, 0x7F)}


class ScriptedProxy:
    def __init__(self, host: Host, version: str, mac: str = "02:00:00:00:60:53") -> None:
        self.version, self.firmware = version, FIRMWARES[version]
        self._mac = mac
        self.subscriber: socket.socket | None = None
        self.subscriptions = 0
        self.is_active = False
        self.links: set[int] = set()
        # This many slots are stuck, and cannot be freed.
        self.stuck_slots = 0
        # Messages with these names are not sent.
        self.lost: set[str] = set()
        self.writes: list[str] = []
        self._notifies = False
        self._lock = threading.RLock()
        self._listener = host.socket(socket.AF_INET, socket.SOCK_STREAM)
        self._listener.bind(("127.0.0.1", 0))
        self._listener.listen()
        self.port: int = self._listener.getsockname()[1]
        self.address = f"127.0.0.1:{self.port}"
        host.cleanup.callback(self._listener.shutdown, socket.SHUT_RDWR)
        threading.Thread(target=self._accept, daemon=True).start()

    def hear(self, address: int, data: bytes) -> None:
        """Passes on one advertisement of another peripheral."""
        heard = {"address": address, "rssi": -80, "data": data}
        self._tell("BluetoothLERawAdvertisementsResponse", advertisements=[heard])

    def _accept(self) -> None:
        with contextlib.suppress(OSError):
            while True:
                threading.Thread(target=self._serve, args=[self._listener.accept()[0]], daemon=True).start()

    def _serve(self, client: socket.socket) -> None:
        is_authenticated = False
        with client, client.makefile("rb") as stream, contextlib.suppress(OSError):
            while stream.read(1) == b"\0":
                length, number = _read_varint(stream), _read_varint(stream)
                request = TYPES[number].FromString(stream.read(length))
                is_authenticated |= number == IDS["AuthenticationRequest"]
                with self._lock:
                    if not self._answer_anyone(client, request):
                        assert is_authenticated
                        self._answer_bluetooth(client, request)
        with self._lock:
            self._unsubscribe(client)

    def _answer_anyone(self, client: socket.socket, request: Any) -> bool:
        match type(request).__name__:
            case "HelloRequest":
                self._send(client, "HelloResponse", api_version_major=1, api_version_minor=self.firmware.api_minor)
            case "AuthenticationRequest":
                self._send(client, "AuthenticationResponse")
            case "DeviceInfoRequest":
                self._send(
                    client,
                    "DeviceInfoResponse",
                    name="scripted",
                    mac_address=self._mac,
                    esphome_version=self.version,
                    legacy_bluetooth_proxy_version=self.firmware.legacy_version,
                    bluetooth_proxy_feature_flags=self.firmware.features,
                )
            case "PingRequest":
                self._send(client, "PingResponse")
            case "DisconnectRequest":
                self._unsubscribe(client)
                self._send(client, "DisconnectResponse")
            case _:
                return False
        return True

    def _answer_bluetooth(self, client: socket.socket, request: Any) -> None:
        match type(request).__name__:
            case "SubscribeBluetoothLEAdvertisementsRequest":
                self.subscriptions += 1
                if not self.subscriber:
                    self.subscriber = client
                    self._tell_scanner()
                    threading.Thread(target=self._advertise, args=[client, request.flags], daemon=True).start()
            case "UnsubscribeBluetoothLEAdvertisementsRequest":
                self._unsubscribe(client)
            case "BluetoothScannerSetModeRequest":
                self.is_active = request.mode == 1
                self._tell_scanner()
            case "SubscribeBluetoothConnectionsFreeRequest":
                self._tell_slots(client)
            case "BluetoothDeviceRequest":
                self._change_link(request)
            case name if name.startswith("BluetoothGATT"):
                self._answer_gatt(name, request)

    def _change_link(self, request: Any) -> None:
        if request.request_type == DISCONNECT:
            self.links.discard(request.address)
            self._notifies = False
        elif request.request_type != CONNECT_AND_DISCOVER:
            return
        elif self.stuck_slots < SLOTS and request.has_address_type and request.address_type == 1:
            self.links.add(request.address)
        is_up = request.address in self.links
        self._tell("BluetoothDeviceConnectionResponse", address=request.address, connected=is_up, mtu=247 * is_up)
        self._tell_slots(self.subscriber)

    def _answer_gatt(self, name: str, request: Any) -> None:
        about = {"address": request.address, "handle": getattr(request, "handle", 0)}
        if request.address not in self.links:
            return self._tell("BluetoothGATTErrorResponse", error=-1, **about)
        match name:
            case "BluetoothGATTGetServicesRequest":
                for service in _services():
                    self._tell("BluetoothGATTGetServicesResponse", address=request.address, services=[service])
                self._tell("BluetoothGATTGetServicesDoneResponse", address=request.address)
            case "BluetoothGATTReadRequest":
                self._tell("BluetoothGATTReadResponse", data=bytes([87]), **about)
            case "BluetoothGATTNotifyRequest":
                self._tell("BluetoothGATTNotifyResponse", **about)
            case "BluetoothGATTWriteDescriptorRequest":
                self._notifies = request.data == b"\1\0"
                self._tell("BluetoothGATTWriteResponse", **about)
            case "BluetoothGATTWriteRequest":
                self.writes.append(request.data.hex())
                if self._notifies:
                    self._tell("BluetoothGATTNotifyDataResponse", data=request.data, **about)
                self._tell("BluetoothGATTWriteResponse", **about)

    def _advertise(self, client: socket.socket, wants_raw: int) -> None:
        heard = {"address": PERIPHERAL, "rssi": -61, "address_type": 1}
        while self.subscriber is client:
            if wants_raw and self.firmware.features:
                data = b"\x07\x16\xd2\xfc" + THERMOMETER + b"\x04\x09Rig"
                self._tell("BluetoothLERawAdvertisementsResponse", advertisements=[heard | {"data": data}])
            else:
                entry = {"uuid": "0xFCD2", "data": THERMOMETER}
                self._tell("BluetoothLEAdvertisementResponse", name=b"Rig", service_data=[entry], **heard)
            time.sleep(0.1)

    def _unsubscribe(self, client: socket.socket) -> None:
        if self.subscriber is client:
            self.subscriber = None
            self.links.clear()

    def _tell_scanner(self) -> None:
        if self.firmware.features:
            self._tell("BluetoothScannerStateResponse", state=2, mode=int(self.is_active))

    def _tell_slots(self, client: socket.socket | None) -> None:
        free = SLOTS - self.stuck_slots - len(self.links)
        listed = sorted(self.links) if self.firmware.features else []
        self._send(client, "BluetoothConnectionsFreeResponse", free=free, limit=SLOTS, allocated=listed)

    def _tell(self, kind: str, /, **fields: Any) -> None:
        self._send(self.subscriber, kind, **fields)

    def _send(self, client: socket.socket | None, kind: str, /, **fields: Any) -> None:
        body = TYPES[IDS[kind]](**fields).SerializeToString()
        if client and kind not in self.lost:
            with self._lock, contextlib.suppress(OSError):
                client.sendall(b"\0" + _varint(len(body)) + _varint(IDS[kind]) + body)


def _services() -> list[dict[str, Any]]:
    def attribute(text: str, handle: int, **more: Any) -> dict[str, Any]:
        whole = uuid.UUID(f"0000{text}-0000-1000-8000-00805f9b34fb" if len(text) == 4 else text)
        return {"uuid": divmod(whole.int, 1 << 64), "handle": handle, **more}

    battery = attribute("2a19", BATTERY_HANDLE, properties=0x02)
    echo = attribute(ECHO, ECHO_HANDLE, properties=0x1C, descriptors=[attribute("2902", CONFIGURATION_HANDLE)])
    return [attribute("180f", 1, characteristics=[battery]), attribute("fff0", 5, characteristics=[echo])]


def _varint(number: int) -> bytes:
    return bytes([number]) if number < 0x80 else bytes([number & 0x7F | 0x80]) + _varint(number >> 7)


def _read_varint(stream: BinaryIO) -> int:
    byte = stream.read(1)[0]
    return byte if byte < 0x80 else byte & 0x7F | _read_varint(stream) << 7
