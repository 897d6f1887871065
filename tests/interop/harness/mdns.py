"""mDNS through python-zeroconf, an implementation independent of ours."""

from zeroconf import ServiceBrowser, ServiceInfo, ServiceStateChange, Zeroconf

from harness.lan import Mock
from harness.network import Host

SERVICE = "_bmahs._tcp.local."


class Mdns:
    def __init__(self, host: Host) -> None:
        self._zeroconf = host.cleanup.enter_context(host.inside(lambda: Zeroconf([host.address])))
        self._names: set[str] = set()

    def publish(self, device: Mock, *addresses: str) -> ServiceInfo:
        """Registers the device, or updates its record."""
        text = {key: device.hello[key] for key in ("protocol", "type", "service", "id", "name", "state")}
        text |= {"txtvers": "1", "capabilities": "on,brightness", "security": "lan,none,last-wins", "busy": "0"}
        name, server = f"{text['name']}.{SERVICE}", f"{device.id}.local."
        record = ServiceInfo(SERVICE, name, device.port, properties=text, server=server, parsed_addresses=[*addresses])
        if self._zeroconf.registry.async_get_info_name(record.key):
            self._zeroconf.update_service(record)
        else:
            self._zeroconf.register_service(record, cooperating_responders=True)
        return record

    def withdraw(self, record: ServiceInfo) -> None:
        self._zeroconf.unregister_service(record)

    def browse(self) -> "Mdns":
        def changed(name: str, state_change: ServiceStateChange, **_: object) -> None:
            (self._names.discard if state_change is ServiceStateChange.Removed else self._names.add)(name)

        self._browser = ServiceBrowser(self._zeroconf, SERVICE, handlers=[changed])
        return self

    def find(self, device_id: str) -> ServiceInfo | None:
        records = (self._zeroconf.get_service_info(SERVICE, name, timeout=300) for name in self._names.copy())
        return next((each for each in records if each and each.decoded_properties.get("id") == device_id), None)
