"""Machines on a private network: each is a network namespace, and a veth pair is the cable between two.

A namespace belongs to one thread of this process. It has no name to clash with another run's, it has no link to the
real network, and it goes away with the process. Sockets and programs made on that thread are inside it.
"""

import ctypes
import itertools
import os
import socket
import subprocess
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from harness import PATIENCE, T, clean_env, until

CLONE_NEWUTS = 0x04000000
CLONE_NEWNET = 0x40000000


class Host:
    """One machine. `address` and `address6` are those of its interface `eth0`."""

    address: str
    address6: str

    def __init__(self, folder: Path, settings: dict[str, str]) -> None:
        self.cleanup = ExitStack()
        self._folder = folder
        self._settings = settings
        self._serial = itertools.count(1)
        self._thread = self.cleanup.enter_context(ThreadPoolExecutor(1))
        self.thread_id = self.inside(_leave_the_real_network)
        self.ip("link set lo up")

    def inside(self, function: Callable[[], T]) -> T:
        return self._thread.submit(function).result()

    def ip(self, *commands: str) -> str:
        """Runs ip(8) commands, such as `link set eth0 down`."""
        script = "\n".join(commands)
        return self.inside(lambda: subprocess.check_output(["ip", "-batch", "-"], input=script, text=True))

    def socket(self, family: socket.AddressFamily, kind: socket.SocketKind) -> socket.socket:
        return self.cleanup.enter_context(self.inside(lambda: socket.socket(family, kind)))

    def start(self, *command: str | Path, env: dict[str, str] | None = None, **streams: Any) -> subprocess.Popen[bytes]:
        """Starts a program that is killed when the host closes. Its standard error is ours unless redirected."""
        options: dict[str, Any] = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "env": self.env(env)}
        process: subprocess.Popen[bytes] = self.inside(lambda: subprocess.Popen(command, **options | streams))
        self.cleanup.enter_context(process)
        self.cleanup.callback(process.kill)
        return process

    def run(self, *command: str | Path, env: dict[str, str] | None = None) -> subprocess.CompletedProcess[str]:
        process = self.start(*command, env=env, stderr=subprocess.PIPE)
        output, errors = process.communicate(timeout=2 * PATIENCE)
        return subprocess.CompletedProcess(command, process.returncode, output.decode(), errors.decode())

    def env(self, settings: dict[str, str] | None = None) -> dict[str, str]:
        return clean_env(self._folder / f"process-{next(self._serial)}", **(self._settings | (settings or {})))

    def listens_on(self, port: int) -> bool:
        sockets = ["ss", "--no-header", "--listening", "--tcp", "--numeric", f"sport = {port}"]
        return bool(self.inside(lambda: subprocess.check_output(sockets)))


class Network(ExitStack):
    """Makes hosts, and closes them with everything that they started. `settings` go to every program."""

    def __init__(self, folder: Path, **settings: str) -> None:
        super().__init__()
        self._folder = folder
        self._settings = settings
        self._serial = itertools.count(1)

    def host(self) -> Host:
        """A machine with nothing but loopback."""
        host = Host(self._folder / f"host-{next(self._serial)}", self._settings)
        self.enter_context(host.cleanup)
        return host

    def pair(self, *, ipv4: bool = True, ipv6: bool = False) -> tuple[Host, Host]:
        near, far = self.host(), self.host()
        cable(near, far, ipv4=ipv4, ipv6=ipv6)
        return near, far


def cable(near: Host, far: Host, number: int = 0, *, ipv4: bool = True, ipv6: bool = False) -> None:
    """Joins two hosts by `eth<number>`, as 10.77.<number>.1 and .2, and as fd77:<number>::1 and ::2.

    `eth0` carries the default route, which the Python programs need to find their own address.
    """
    name = f"eth{number}"
    near.ip(f"link add name {name} type veth peer name {name} netns {far.thread_id}")
    for host, own, other in ((near, 1, 2), (far, 2, 1)):
        address, address6 = f"10.77.{number}.{own}", f"fd77:{number:x}::{own}"
        host.ip(f"address add {address6}/64 dev {name}" if ipv6 else f"link set {name} addrgenmode none")
        host.ip(f"link set {name} up")
        if ipv4:
            host.ip(f"address add {address}/24 brd + dev {name}")
        if number == 0:
            host.address, host.address6 = address, f"fd77::{own}"
            if ipv4:
                host.ip(f"route add default via 10.77.0.{other}")

    def ready(host: Host) -> bool:
        shown = host.ip(f"address show dev {name}")
        return "state UP" in shown and "tentative" not in shown and (not ipv6 or "fe80::" in shown)

    until(lambda: ready(near) and ready(far), f"{name} to come up")


def _leave_the_real_network() -> int:
    if ctypes.CDLL(None, use_errno=True).unshare(CLONE_NEWNET | CLONE_NEWUTS) != 0:
        raise OSError(ctypes.get_errno(), f"cannot make a network namespace: {os.strerror(ctypes.get_errno())}")
    # The Python gateway looks up the host's name, which must not depend on this machine's hosts file or DNS.
    socket.sethostname("localhost")
    # Duplicate address detection would keep each new IPv6 address unusable for a second or two.
    Path("/proc/sys/net/ipv6/conf/default/accept_dad").write_text("0")
    return threading.get_native_id()
