"""ESPHome's own API server and Bluetooth proxy, built for this machine around a made-up radio.

That code is under the GPL, so neither it nor its build is in this repository. BMAHS_ESPHOME_RIG names a folder whose
script `build plain|noise` prints the program's path.
"""

import functools
import os
import subprocess
from pathlib import Path

from harness import until
from harness.network import Host

PORTS = {"plain": 6053, "noise": 6054}
KEY = "AQIDBAUGBwgJCgsMDQ4PEBESExQVFhcYGRobHB0eHyA="
# ESPHome compiles a node's MAC address in, and this is the one that it gives a program for Linux.
BUILT_IN_MAC = bytes.fromhex("983569abf679")

# The one peripheral that the radio can connect to: a BTHome thermometer at 21.5 °C.
ADDRESS, DEVICE = "F0:B1:E0:00:00:01", "ble-f0b1e0000001"
BATTERY, ECHO, NEEDS_PAIRING = "2a19", "6e400002-b5a3-f393-e0a9-e50e24dcca9e", "fff1"


@functools.cache
def program(kind: str) -> Path:
    build = Path(os.environ["BMAHS_ESPHOME_RIG"], "build")
    return Path(subprocess.check_output([build, kind], text=True).strip())


class Rig:
    """One node, which listens on every address of its host. `number` tells it from the others."""

    def __init__(
        self, host: Host, folder: Path, kind: str, *, number: int = 0, rssi: int = -61, crowd: int = 0
    ) -> None:
        self.address = f"{host.address}:{PORTS[kind]}"
        self.key = KEY if kind == "noise" else None
        self.setting = f"{KEY}@{self.address}" if self.key else self.address
        self._host, self._port = host, PORTS[kind]
        self._folder = folder / f"rig-{number}"
        self._folder.mkdir()
        self._env = {"ESPHOME_PREFDIR": str(self._folder), "RIG_RSSI": str(rssi), "RIG_CROWD": str(crowd)}
        built = program(kind).read_bytes()
        assert BUILT_IN_MAC in built
        (self._folder / "proxy").write_bytes(built.replace(BUILT_IN_MAC, BUILT_IN_MAC[:4] + bytes([0, number])))
        (self._folder / "proxy").chmod(0o700)
        self.start()

    def start(self) -> None:
        with (self._folder / "log").open("ab") as log:
            self._process = self._host.start(self._folder / "proxy", env=self._env, stdout=log)
        until(lambda: self._host.listens_on(self._port), "the proxy to listen")

    def kill(self) -> None:
        self._process.kill()
        self._process.wait()

    def writes(self) -> list[str]:
        """Each value that has reached the peripheral, in hex."""
        lines = (self._folder / "log").read_text(errors="replace").splitlines()
        return [line.split()[-1] for line in lines if "RIG write" in line]


def through(*proxies: str) -> dict[str, str]:
    """The settings of a gateway whose only radios are these proxies."""
    radios = {"BMAHS_BLE": "auto", "BMAHS_BLE_ADAPTER": "none", "BMAHS_BLE_PROXIES": ",".join(proxies)}
    return radios | {"BMAHS_DISCOVERY": "off", "BMAHS_BLE_ALLOW_WRITES": DEVICE}
