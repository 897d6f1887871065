"""Run a command against real BlueZ and virtual BLE peripherals. See README.md."""

import argparse
import contextlib
import ctypes
import os
import select
import shlex
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Collection, Sequence
from pathlib import Path

from image import RigError, bumble_folder, cpio, say, system_folder

BOOT_LIMIT = 180
TIMED_OUT, RIG_FAILED = 124, 125

HERE = Path(__file__).resolve().parent


def job_files(command: list[str], system: Path, out: Path) -> dict[str, bytes]:
    env = {k: v for k, v in os.environ.items() if not k.startswith("DBUS_")}
    env.update(OUT=str(out), BLE_RIG="1", PATH=f"{system}/bin:{env.get('PATH', os.defpath)}")
    settings = {"SYSTEM": system, "OUT": out}
    job = (
        f"cd {shlex.quote(os.getcwd())} || exit {RIG_FAILED}\n"
        f"exec /usr/bin/env -i {shlex.join(f'{k}={v}' for k, v in env.items())} "
        f"/bin/sh -c 'exec \"$@\"' ble-rig {shlex.join(command)}\n"
    )
    return {
        "init": (HERE / "guest-init").read_bytes(),
        "settings": "".join(f"{k}={shlex.quote(str(v))}\n" for k, v in settings.items()).encode(),
        "job": os.fsencode(job),
    }


def qemu_command(system: Path, initrd: Path, out: Path, logs: Path, ends: dict[str, socket.socket]) -> list[str]:
    def escaped(path: Path) -> str:
        return str(path).replace(",", ",,")

    argv = [
        f"{system}/bin/qemu-system-x86_64", "-nodefaults", "-no-user-config", "-no-reboot",
        "-display", "none", "-nic", "none", "-accel", "tcg", "-cpu", "max", "-m", "1536",
        "-L", f"{system}/root/usr/share/qemu", "-L", f"{system}/root/usr/share/seabios",
        "-kernel", f"{system}/kernel", "-initrd", str(initrd),
        "-append", "console=ttyS0 quiet panic=-1 mitigations=off cryptomgr.notests tsc=reliable"
        " no_timer_check",
        "-chardev", f"file,id=console,path={escaped(logs)}/guest.log", "-serial", "chardev:console",
        "-virtfs", "local,path=/,mount_tag=host,security_model=none,readonly=on,multidevs=remap",
        "-virtfs", f"local,path={escaped(out)},mount_tag=out,security_model=none",
        "-device", "virtio-serial-pci",
    ]  # fmt: skip
    for name, end in ends.items():
        kind = "virtconsole" if name == "hci" else "virtserialport"
        argv += ["-chardev", f"socket,id={name},fd={end.fileno()}"]
        argv += ["-device", f"{kind},chardev={name},name={name}"]
    return argv


def pump(source: int, target: int, when_done: Callable[[], object] | None = None) -> threading.Thread:
    """Copy between two descriptors in the background."""

    def copy() -> None:
        with contextlib.suppress(OSError):
            while data := os.read(source, 65536):
                while data:
                    data = data[os.write(target, data) :]
        if when_done:
            with contextlib.suppress(OSError):
                when_done()

    thread = threading.Thread(target=copy, daemon=True)
    thread.start()
    return thread


def die_with_parent() -> None:
    """Have the kernel end this child if we are killed before we can do it."""
    pr_set_pdeathsig = 1
    ctypes.CDLL(None).prctl(pr_set_pdeathsig, ctypes.c_ulong(signal.SIGKILL))


def run(
    args: argparse.Namespace,
    system: Path,
    venv: Path,
    scratch: Path,
    out: Path,
    logs: Path,
    stack: contextlib.ExitStack,
) -> int:
    def start(
        name: str, argv: Sequence[str | Path], passed: Collection[socket.socket], **env: str
    ) -> subprocess.Popen[bytes]:
        with open(logs / f"{name}.log", "wb") as log:
            process = subprocess.Popen(
                argv,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                process_group=0,
                pass_fds=[end.fileno() for end in passed],
                env={**os.environ, **env},
                preexec_fn=die_with_parent,
            )
        stack.callback(process.wait)
        stack.callback(process.kill)
        for end in passed:
            end.close()
        return process

    def expect(end: socket.socket, limit: float) -> str | None:
        """The next line from end: None once limit has passed, '' if it closed."""
        deadline, line = time.monotonic() + limit, b""
        while not line.endswith(b"\n"):
            if not select.select([end], [], [], 0.2)[0]:
                if radio.poll() is not None:
                    raise RigError("the peripherals stopped")
                if time.monotonic() > deadline:
                    return None
            elif byte := end.recv(1):
                line += byte
            else:
                return ""
        return line.decode().strip()

    began = time.monotonic()
    ours, theirs = {}, {}
    for name in ("hci", "control", "stdin", "stdout", "stderr"):
        ours[name], theirs[name] = socket.socketpair()
    ready, radio_ready = socket.socketpair()
    radio = start(
        "radio",
        [
            venv / "bin/python",
            "-B",
            "-u",
            HERE / "radio.py",
            args.peripherals,
            str(ours["hci"].fileno()),
            str(radio_ready.fileno()),
        ],
        [ours["hci"], radio_ready],
        OUT=str(out),
    )
    initrd = scratch / "initrd"
    initrd.write_bytes((system / "base.cpio").read_bytes() + cpio(job_files(args.command, system, out)))
    if expect(ready, BOOT_LIMIT) != "ready":
        raise RigError("the peripherals did not start")
    qemu = start(
        "qemu",
        qemu_command(system, initrd, out, logs, theirs),
        theirs.values(),
        QEMU_MODULE_DIR=f"{system}/root/usr/lib/x86_64-linux-gnu/qemu",
    )
    if expect(ours["control"], BOOT_LIMIT) != "ready":
        raise RigError("the guest did not bring up its adapter")
    booted = time.monotonic()
    if args.verbose:
        say(f"adapter powered after {booted - began:.1f} s")

    def finish(name: str) -> Callable[[], None]:
        return lambda: ours[name].shutdown(socket.SHUT_RDWR if name != "stdin" else socket.SHUT_WR)

    if args.stdin:
        pump(0, ours["stdin"].fileno(), finish("stdin"))
    else:
        finish("stdin")()

    def discard(name: str) -> Callable[[], object]:
        # If our reader leaves early, the guest must not block on a full port.
        return lambda: [None for _ in iter(lambda: ours[name].recv(65536), b"")]

    outputs = [pump(ours[n].fileno(), fd, discard(n)) for n, fd in (("stdout", 1), ("stderr", 2))]
    status = expect(ours["control"], args.timeout)
    qemu.kill()
    for thread in outputs:
        thread.join()
    if status is None:
        say(f"time limit of {args.timeout:g} s reached")
        return TIMED_OUT
    if not status.isdigit():
        raise RigError("the guest stopped before the command ended")
    if args.verbose:
        say(f"exit status {status} after {time.monotonic() - booted:.1f} s")
    return int(status)


def main() -> int:
    parser = argparse.ArgumentParser(prog="run", usage="%(prog)s [options] -- COMMAND...", description=__doc__)
    parser.add_argument("--peripherals", type=Path, default=HERE / "peripherals.py", metavar="FILE.py")
    parser.add_argument(
        "--timeout",
        type=float,
        default=300,
        metavar="SECONDS",
        help="limit for COMMAND, not counting the boot (default 300)",
    )
    parser.add_argument("--logs", type=Path, metavar="DIR", help="keep the rig's own logs here")
    parser.add_argument("-i", "--stdin", action="store_true", help="pass standard input to COMMAND")
    parser.add_argument("-v", "--verbose", action="store_true", help="print timings")
    parser.add_argument("command", nargs="+", metavar="COMMAND")
    args = parser.parse_args()
    if not args.peripherals.is_file():
        parser.error(f"no such file: {args.peripherals}")
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda number, _: sys.exit(128 + number))

    system, venv = system_folder(), bumble_folder()
    # The guest's timeouts run by the real clock, so it fails if other work takes its share of the processor.
    with contextlib.suppress(PermissionError):
        os.nice(-10)

    with contextlib.ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="ble-rig-")))
        logs = (args.logs or scratch).resolve()
        out = Path(os.environ.get("OUT") or tempfile.mkdtemp(prefix="ble-rig-out-")).resolve()
        if not os.environ.get("OUT"):
            stack.callback(lambda: say(f"$OUT is {out}") if any(out.iterdir()) else out.rmdir())
        for folder in (logs, out):
            folder.mkdir(parents=True, exist_ok=True)
        try:
            return run(args, system, venv, scratch, out, logs, stack)
        except RigError:
            for log in (logs / f"{name}.log" for name in ("qemu", "guest", "radio")):
                if log.exists() and (lines := log.read_text(errors="replace").splitlines()):
                    say("\n  ".join([f"end of {log.name}:", *lines[-25:]]))
            raise


if __name__ == "__main__":
    try:
        sys.exit(main())
    except (RigError, OSError) as error:
        say(error)
        sys.exit(RIG_FAILED)
