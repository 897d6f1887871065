"""Fetches and unpacks what the guest is made of, once, into the user's cache."""

import contextlib
import fcntl
import hashlib
import lzma
import os
import re
import shlex
import shutil
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

BUMBLE = "bumble==0.0.236"  # radio.py extends its internals: retest after a bump
WITH_DEPENDENCIES = ["qemu-system-x86", "dbus-daemon", "dbus-bin", "busybox-static"]
MODULES = [
    "virtio_pci",
    "virtio_console",
    "9pnet_virtio",
    "9p",
    "overlay",
    "ecb",
    "cmac",
    "ctr",
    "sha512_generic",
    "sha3_generic",
    "jitterentropy_rng",
    "drbg",
    "algif_hash",
    "algif_skcipher",
    "hci_uart",
    "dummy",
]
TOOLS = [
    "qemu-system-x86_64",
    "dbus-daemon",
    "dbus-send",
    "dbus-monitor",
    "bluetoothd",
    "bluetoothctl",
    "btattach",
    "btmgmt",
    "btmon",
    "gatttool",
    "hcitool",
]
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache").resolve() / "ble-rig"


class RigError(Exception):
    pass


def system_folder() -> Path:
    """QEMU, a kernel, D-Bus and BlueZ."""
    recipe = (str(CACHE), 1, WITH_DEPENDENCIES, MODULES, TOOLS)  # bump 1 when build_system changes
    return cached("system", recipe, build_system)


def bumble_folder() -> Path:
    """A virtual environment for the peripherals."""
    return cached("bumble", (str(CACHE), BUMBLE, sys.version_info[:2]), build_venv)


def say(text: object) -> None:
    print(f"ble-rig: {text}", file=sys.stderr, flush=True)


def call(*words: str | Path, cwd: Path | None = None) -> str:
    argv = [str(word) for word in words]
    try:
        done = subprocess.run(
            argv,
            cwd=cwd,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            env={**os.environ, "LC_ALL": "C"},
        )
    except FileNotFoundError:
        raise RigError(f"{argv[0]} not found: the rig needs Debian on x86-64") from None
    if done.returncode:
        raise RigError(f"{shlex.join(argv)} failed:\n{done.stdout[-2000:]}{done.stderr[-2000:]}")
    return done.stdout


def cached(name: str, recipe: object, build: Callable[[Path], None]) -> Path:
    """A cache folder made by build(folder), once per recipe."""
    folder = CACHE / f"{name}-{hashlib.sha256(repr(recipe).encode()).hexdigest()[:10]}"
    if not (folder / "done").exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        with open(CACHE / "lock", "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not (folder / "done").exists():
                say(f"first use: setting up {folder}")
                shutil.rmtree(folder, ignore_errors=True)
                folder.mkdir()
                build(folder)
                (folder / "done").touch()
    return folder


def build_venv(folder: Path) -> None:
    call(sys.executable, "-m", "venv", folder)
    call(folder / "bin/python", "-m", "pip", "install", "--quiet", "--no-cache-dir", BUMBLE)


def build_system(folder: Path) -> None:
    """Unpack Debian's packages privately. Nothing is installed, so root isn't needed."""
    work, root = folder / "work", folder / "root"
    debs = work / "archives"
    for path in (work / "lists/partial", debs / "partial"):
        path.mkdir(parents=True)
    (work / "status").touch()
    (work / "apt.conf").write_text(
        f'Dir::State "{work}"; Dir::State::status "{work}/status"; Dir::Cache "{work}";\n'
        'Debug::NoLocking "true"; APT::Install-Recommends "false";\n'
        # The host's hooks act on the host's own apt folders.
        "#clear APT::Update::Pre-Invoke;\n#clear APT::Update::Post-Invoke;\n"
        "#clear APT::Update::Post-Invoke-Success;\n"
    )
    conf = ("-c", work / "apt.conf")

    def depends(package: str, prefix: str) -> list[str]:
        return re.findall(rf"Depends: ({prefix}\S+)", call("apt-cache", *conf, "depends", package))

    call("apt-get", *conf, "update")
    kernels = depends("linux-image-amd64", "linux-image-")
    if not kernels:
        raise RigError("apt offers no linux-image-amd64: the rig needs Debian on x86-64")
    call("apt-get", *conf, "install", "--download-only", "--yes", *WITH_DEPENDENCIES, *depends("bluez", "lib"))
    call("apt-get", *conf, "download", "bluez", kernels[0], cwd=debs)
    packages = sorted(debs.glob("*.deb"))
    for deb in packages:
        call("dpkg-deb", "-x", deb, work / "kernel" if deb.name.startswith("linux-image") else root)
    (folder / "packages.txt").write_text("".join(f"{deb.name}\n" for deb in packages))

    # Booting the kernel already decompressed saves seconds of emulation.
    image = next(work.glob("kernel/boot/vmlinuz-*")).read_bytes()
    if (start := image.find(b"\xfd7zXZ\0")) >= 0:
        with contextlib.suppress(lzma.LZMAError):
            image = lzma.LZMADecompressor().decompress(image[start:])
    (folder / "kernel").write_bytes(image)

    available = {p.name.split(".")[0].replace("-", "_"): p for p in work.glob("kernel/**/*.ko*")}
    ordered: dict[str, bytes] = {}

    def add(name: str) -> None:
        if name in ordered or name not in available:  # not available: built in
            return
        data = available[name].read_bytes()
        if available[name].suffix == ".xz":
            data = lzma.decompress(data)
        for other in re.findall(rb"\0depends=([^\0]*)", data)[0].decode().split(","):
            add(other.replace("-", "_"))
        ordered[name] = data

    for name in MODULES:
        add(name)
    files = {f"{i:02}-{name}.ko": data for i, (name, data) in enumerate(ordered.items())}
    files["busybox"] = first(root, "bin/busybox", "usr/bin/busybox").read_bytes()
    (folder / "base.cpio").write_bytes(cpio(files))

    # Each tool runs on the unpacked libraries, whatever the host has.
    libs = [root / "usr/lib/x86_64-linux-gnu", root / "lib/x86_64-linux-gnu"]
    loader = next(p for lib in libs if (p := lib / "ld-linux-x86-64.so.2").exists())
    (folder / "bin").mkdir()
    for tool in TOOLS:
        program = first(root, f"usr/bin/{tool}", f"usr/libexec/bluetooth/{tool}")
        line = shlex.join([str(loader), "--library-path", ":".join(map(str, libs)), str(program)])
        (folder / "bin" / tool).write_text(f'#!/bin/sh\nexec {line} "$@"\n')
        (folder / "bin" / tool).chmod(0o755)
    shutil.rmtree(work)


def first(root: Path, *names: str) -> Path:
    for name in names:
        if (root / name).exists():
            return root / name
    raise RigError(f"{names[0]} is missing from the unpacked packages")


def cpio(files: dict[str, bytes]) -> bytes:
    """A flat 'newc' archive of executable files, as the kernel takes for an initramfs."""
    out = bytearray()
    for inode, (name, data) in enumerate([*files.items(), ("TRAILER!!!", b"")], 1):
        fields = (inode, 0o100755, 0, 0, 1, 0, len(data), 0, 0, 0, 0, len(name) + 1, 0)
        out += b"070701" + b"".join(b"%08x" % f for f in fields) + name.encode() + b"\0"
        out += bytes(-len(out) % 4) + data
        out += bytes(-len(out) % 4)
    return bytes(out)
