"""The virtual air: one Bumble controller for the guest's kernel, and one per peripheral.

Started by boot.py as: radio.py PERIPHERALS.py HCI_FD READY_FD

The subclasses fill link-layer gaps that show when Bumble's controller meets Linux.
Above that, L2CAP, ATT, GATT and SMP are Bumble's own, but for `enforce_permissions`.
"""

# Bumble lives in the rig's own environment, where mypy does not look.
# mypy: disable-error-code="import-not-found, misc, has-type"

import asyncio
import dataclasses
import inspect
import logging
import os
import runpy
import socket
import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from bumble import att, data_types, hci
from bumble.controller import Controller, LegacyAdvertiser
from bumble.core import AdvertisingData
from bumble.device import AdvertisingType, Device, DeviceConfiguration
from bumble.gatt import Characteristic
from bumble.link import LocalLink
from bumble.pairing import PairingConfig, PairingDelegate
from bumble.transport.common import AsyncPipeSink, PacketParser

ADAPTER_ADDRESS = "00:B1:E0:00:00:00"
OK = hci.HCI_ErrorCode.SUCCESS
Report = hci.HCI_LE_Advertising_Report_Event.Report
Kind = hci.HCI_LE_Advertising_Report_Event.EventType


class Link(LocalLink):
    def send_acl_data(
        self, sender_controller: "RigController", destination_address: hci.Address, transport: Any, data: bytes
    ) -> None:
        # LocalLink labels data with the sender's random address; Linux uses its public one.
        connection = sender_controller.le_connections.get(destination_address)
        receiver = self.find_le_controller(destination_address)
        if connection and receiver and not (sender_controller.muted or receiver.muted):
            asyncio.get_running_loop().call_soon(receiver.on_link_acl_data, connection.self_address, transport, data)


@dataclasses.dataclass
class Advert:
    address: hci.Address
    kind: int
    data: bytes
    scan_response: bytes
    rssi: int


class Advertiser(LegacyAdvertiser):
    """Also sends non-connectable advertisements and scan responses."""

    def send_advertising_data(self) -> None:
        if self.enabled and self.controller.in_range:
            kind = Kind(self.advertising_type)
            advert = Advert(
                self.address,
                kind,
                self.advertising_data,
                self.scan_response_data,
                self.controller.rssi,
            )
            self.controller.send_advertising_pdu(advert)


class RigController(Controller):
    """An LE-only controller with legacy advertising, which claims only what it implements."""

    rssi = -50
    in_range = True
    muted = False
    held: list[tuple[Any, ...]] | None = None  # data that waits for `release`
    le_acl_data_packet_length = 251
    le_features = hci.LeFeatureMask.LE_ENCRYPTION | hci.LeFeatureMask.PERIPHERAL_INITIATED_FEATURE_EXCHANGE

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.le_legacy_advertiser = Advertiser(self)
        self.reported: set[object] = set()
        self.supported_commands = {
            code
            for code in self.supported_commands
            if hasattr(self, f"on_{hci.HCI_Command.command_name(code).lower()}")
        }

    def on_ll_advertising_pdu(self, packet: Any) -> Any:
        if not isinstance(packet, Advert):
            return super().on_ll_advertising_pdu(packet)
        seen = (packet.address, packet.data, packet.scan_response)
        if self.le_scan_enable and not (self.filter_duplicates and seen in self.reported):
            self.reported.add(seen)
            self.report(packet, packet.kind, packet.data)
            if self.le_scan_type and packet.kind in (Kind.ADV_IND, Kind.ADV_SCAN_IND):
                self.report(packet, Kind.SCAN_RSP, packet.scan_response)
        wanted = self.pending_le_connection
        if wanted and wanted.peer_address == packet.address and packet.kind == Kind.ADV_IND:
            self.create_le_connection(packet.address)

    def report(self, advert: Advert, kind: int, data: bytes) -> None:
        report = Report(
            event_type=kind,
            address_type=advert.address.address_type,
            address=advert.address,
            data=data,
            rssi=advert.rssi,
        )
        self.send_hci_packet(hci.HCI_LE_Advertising_Report_Event([report]))

    def on_le_encryption_change(self, connection: Any, status: int) -> None:
        # On the air, a peripheral's keys come some connection events after encryption starts.
        # If they come at once, BlueZ often never retries the request that set off the pairing.
        if connection.role == hci.Role.CENTRAL and self.held is None:
            self.held = []
            asyncio.get_running_loop().call_later(0.25, self.release)
        super().on_le_encryption_change(connection, status)

    def on_link_acl_data(self, *packet: Any) -> None:
        if self.held is None:
            super().on_link_acl_data(*packet)
        else:
            self.held.append(packet)

    def release(self) -> None:
        held, self.held = self.held, None
        for packet in held or []:
            self.on_link_acl_data(*packet)

    def on_hci_le_set_scan_enable_command(self, command: Any) -> Any:
        self.reported.clear()
        return super().on_hci_le_set_scan_enable_command(command)

    def on_hci_le_create_connection_cancel_command(self, command: Any) -> Any:
        wanted, self.pending_le_connection = self.pending_le_connection, None
        if not wanted:
            return hci.HCI_StatusReturnParameters(hci.HCI_ErrorCode.COMMAND_DISALLOWED_ERROR)
        failure = hci.HCI_LE_Connection_Complete_Event(
            status=hci.HCI_ErrorCode.UNKNOWN_CONNECTION_IDENTIFIER_ERROR,
            connection_handle=0,
            role=hci.Role.CENTRAL,
            peer_address_type=wanted.peer_address.address_type,
            peer_address=wanted.peer_address,
            connection_interval=0,
            peripheral_latency=0,
            supervision_timeout=0,
            central_clock_accuracy=0,
        )
        asyncio.get_running_loop().call_soon(self.send_hci_packet, failure)
        return hci.HCI_StatusReturnParameters(OK)

    def on_hci_reset_command(self, command: Any) -> Any:
        self.le_scan_enable = False
        self.pending_le_connection = None
        return super().on_hci_reset_command(command)


def enforce_permissions(device: Device) -> None:
    """Refuse what firmware would refuse.

    Bumble's server lets a client read or write any characteristic, whatever its
    properties, and counts a Just Works pairing as authenticated.
    """
    server, serve = device.gatt_server, device.gatt_server.on_gatt_pdu
    can = Characteristic.Properties
    read = (can.READ, Characteristic.READ_REQUIRES_AUTHENTICATION, att.ATT_READ_NOT_PERMITTED_ERROR)
    write = (
        can.WRITE | can.WRITE_WITHOUT_RESPONSE,
        Characteristic.WRITE_REQUIRES_AUTHENTICATION,
        att.ATT_WRITE_NOT_PERMITTED_ERROR,
    )
    rules = {
        att.ATT_Read_Request: read,
        att.ATT_Read_Blob_Request: read,
        att.ATT_Write_Request: write,
        att.ATT_Prepare_Write_Request: write,
        att.ATT_Write_Command: write,
    }
    authenticated = {}  # by peer address

    def on_connection(connection: Any) -> None:
        def on_pairing(keys: Any) -> None:
            key = keys.ltk or keys.ltk_peripheral or keys.ltk_central
            authenticated[connection.peer_address] = bool(key and key.authenticated)

        connection.on(connection.EVENT_PAIRING, on_pairing)

    def refusal(connection: Any, pdu: Any) -> Any:
        if type(pdu) in rules:
            properties, needs_authentication, not_permitted = rules[type(pdu)]
            target = server.get_attribute(pdu.attribute_handle)
            if isinstance(target, Characteristic):
                if not target.properties & properties:
                    return not_permitted
                trusted = authenticated.get(connection.peer_address)
                if target.permissions & needs_authentication and not trusted:
                    return att.ATT_INSUFFICIENT_AUTHENTICATION_ERROR
        return None

    def on_gatt_pdu(connection: Any, pdu: Any) -> None:
        if not (error := refusal(connection, pdu)):
            serve(connection, pdu)
        elif not isinstance(pdu, att.ATT_Write_Command):
            response = att.ATT_Error_Response(
                request_opcode_in_error=pdu.op_code,
                attribute_handle_in_error=pdu.attribute_handle,
                error_code=error,
            )
            server.send_response(connection, response)

    device.on(device.EVENT_CONNECTION, on_connection)
    server.on_gatt_pdu = on_gatt_pdu


class Radio:
    """What a peripherals file's `async def setup(radio)` is given."""

    def __init__(self) -> None:
        self.link = Link()
        self.tasks: set[asyncio.Task[None]] = set()
        self.peripherals: dict[str, tuple[Device, RigController]] = {}
        self.ended = asyncio.get_running_loop().create_future()

    async def add(
        self,
        name: str,
        address: str,
        services: Iterable[Any] = (),
        *,
        advertise: Iterable[Any] = (),
        connectable: bool = True,
        rssi: int = -50,
        pairing: PairingDelegate | None = None,
    ) -> Device:
        """Start a peripheral and return its `bumble.device.Device`.

        address: a static random address (first byte C0 or above).
        advertise: `bumble.data_types` items, 28 bytes at most. The name goes in the scan
            response, or in the advertisement itself if the device isn't connectable.
        pairing: a `bumble.pairing.PairingDelegate`; Just Works by default.
        """
        controller = RigController(name, link=self.link)
        controller.rssi = rssi
        config = DeviceConfiguration(name=name, address=hci.Address(address), irk=os.urandom(16))
        device = Device.from_config_with_hci(config, controller, AsyncPipeSink(controller))
        delegate = pairing or PairingDelegate()
        device.pairing_config_factory = lambda _: PairingConfig(
            mitm=delegate.io_capability != PairingDelegate.NO_OUTPUT_NO_INPUT,
            delegate=delegate,
            identity_address_type=PairingConfig.AddressType.RANDOM,
        )
        device.add_services(services)
        enforce_permissions(device)
        self.peripherals[name] = device, controller
        await device.power_on()
        await device.start_advertising(
            advertising_type=(
                AdvertisingType.UNDIRECTED_CONNECTABLE_SCANNABLE if connectable else AdvertisingType.UNDIRECTED
            ),
            advertising_data=self.payload(advertise, None if connectable else name),
            scan_response_data=bytes(AdvertisingData([data_types.CompleteLocalName(name)])),
            advertising_interval_min=100,
            advertising_interval_max=100,
            auto_restart=True,
        )
        return device

    async def advertise(self, device: Device, items: Iterable[Any]) -> None:
        """Replace what a device advertises."""
        connectable = device.legacy_advertiser.advertising_type.is_connectable
        device.advertising_data = self.payload(items, None if connectable else device.name)
        await device.send_sync_command(
            hci.HCI_LE_Set_Advertising_Data_Command(advertising_data=device.advertising_data)
        )

    def every(self, seconds: float, action: Callable[[int], object]) -> None:
        """Call action(1), action(2), ... at that interval. An exception fails the run."""

        async def repeat() -> None:
            count = 0
            try:
                while True:
                    await asyncio.sleep(seconds)
                    count += 1
                    if inspect.isawaitable(result := action(count)):
                        await result
            except Exception as error:
                self.ended.set_exception(error)

        self.tasks.add(asyncio.create_task(repeat()))

    async def fault(self, name: str, kind: str) -> None:
        """Make a peripheral "drop" its link, "stumble" on the next, go "mute", "vanish", or "restore" it."""
        if name not in self.peripherals or kind not in ("drop", "stumble", "mute", "vanish", "restore"):
            raise ValueError(f"no such peripheral or fault: {name!r}, {kind!r}")
        device, controller = self.peripherals[name]
        controller.muted = kind in ("mute", "stumble")
        controller.in_range = kind != "vanish"
        if kind == "stumble":
            device.once(device.EVENT_CONNECTION, lambda _: self.tasks.add(asyncio.create_task(self.drop_soon(name))))
        reason = {
            "drop": hci.HCI_ErrorCode.REMOTE_USER_TERMINATED_CONNECTION_ERROR,
            "vanish": hci.HCI_ErrorCode.CONNECTION_TIMEOUT_ERROR,
        }.get(kind)
        if reason:
            for connection in list(device.connections.values()):
                await connection.disconnect(reason)

    async def drop_soon(self, name: str) -> None:
        await asyncio.sleep(1.5)
        await self.fault(name, "drop")

    async def requested_faults(self, _count: int) -> None:
        """Act on each file $OUT/NAME.KIND.fault, then remove it to say that it's done."""
        for request in Path(os.environ["OUT"]).glob("*.fault"):
            name, _, kind = request.stem.rpartition(".")
            try:
                await self.fault(name, kind)
            finally:
                request.unlink(missing_ok=True)

    @staticmethod
    def payload(items: Iterable[Any], name: str | None) -> bytes:
        flags = AdvertisingData.Flags
        items = [
            data_types.Flags(flags.LE_GENERAL_DISCOVERABLE_MODE | flags.BR_EDR_NOT_SUPPORTED),
            *items,
            *([data_types.CompleteLocalName(name)] if name else []),
        ]
        data = bytes(AdvertisingData(items))
        if len(data) > 31:
            raise ValueError(f"an advertisement holds 31 bytes, not {len(data)}")
        return data


class Wire(asyncio.Protocol):
    """HCI packets in H4 framing, to and from the guest's kernel."""

    def __init__(self, radio: Radio) -> None:
        self.radio = radio
        self.parser = PacketParser(
            RigController("adapter", host_sink=self, link=radio.link, public_address=ADAPTER_ADDRESS)
        )

    def connection_made(self, transport: Any) -> None:
        self.on_packet = transport.write

    def data_received(self, data: bytes) -> None:
        self.parser.feed_data(data)

    def connection_lost(self, error: Exception | None) -> None:
        self.radio.ended.set_result(None)


async def main(peripherals: str, hci_fd: str, ready_fd: str) -> None:
    logging.basicConfig(level=os.environ.get("BUMBLE_LOGLEVEL", "WARNING").upper())
    radio = Radio()
    await asyncio.get_running_loop().create_connection(lambda: Wire(radio), sock=socket.socket(fileno=int(hci_fd)))
    await runpy.run_path(peripherals)["setup"](radio)
    radio.every(0.1, radio.requested_faults)
    os.write(int(ready_fd), b"ready\n")
    await radio.ended


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
