"""Prints the licences of everything in a released binary: python3 packaging/notices.py > THIRD-PARTY-NOTICES.txt"""

import itertools
import json
import re
import subprocess
import sys
import tomllib
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
NOTICE = re.compile(r"(?i)(un)?licen[cs]e|copying|copyright|notice")

HEADING = """\
bmahs-mcp holds the work of others, under the terms below. The list covers every system that it is built for, and
what is used only to build it. The source of each crate, with any C library in it, is at
https://crates.io/crates/NAME/VERSION.

Where there is a choice of licences, a permissive one is taken: for libdbus, which the Linux binary holds, the Academic
Free License 2.1. SQLite is in the public domain. Rust's standard library is under the MIT or the Apache 2.0 licence.
"""


def crates() -> list[dict[str, Any]]:
    """The packages from outside this repository that a release is built with."""
    targets = tomllib.loads((ROOT / "deny.toml").read_text(encoding="utf-8"))["graph"]["targets"]

    def cargo(*args: str) -> str:
        return subprocess.check_output(["cargo", *args, "--locked"], cwd=ROOT, encoding="utf-8")

    tree = cargo("tree", "--edges=no-dev", "--prefix=none", *(f"--target={target}" for target in targets))
    used = {tuple(line.split()[:2]) for line in tree.splitlines()}
    packages = json.loads(cargo("metadata", "--format-version=1"))["packages"]
    return [each for each in packages if each["source"] and (each["name"], f"v{each['version']}") in used]


def texts(crate: dict[str, Any]) -> Iterator[str]:
    """Its licence files, and those of the libraries that it bundles."""
    folder = Path(crate["manifest_path"]).parent
    for file in sorted(folder.rglob("*")):
        is_notice = any(NOTICE.match(part) for part in file.relative_to(folder).parts)
        if is_notice and file.is_file() and file.suffix != ".rs":
            yield file.read_text(encoding="utf-8", errors="replace").strip()
    # Lua keeps its notice at the end of a header.
    for header in folder.glob("lua-5.4.*/lua.h"):
        source = header.read_text(encoding="utf-8")
        yield source[source.rindex("* Copyright") : source.rindex("*/")].strip()


def uuid_names() -> str:
    lines = (ROOT / "devices/ble-decode/src/gatt/names.tsv").read_text(encoding="utf-8").splitlines()
    return "\n".join(line[2:] for line in itertools.takewhile(lambda line: line.startswith("#"), lines))


def main() -> None:
    users: dict[str, list[str]] = defaultdict(list)
    users[uuid_names()].append("The names of Bluetooth UUIDs (BSD-3-Clause)")
    for crate in crates():
        authors = ", ".join(crate["authors"]) or "its contributors"
        bare = (
            f"By {authors}. The crate has no licence file; the standard text of its licence is elsewhere in this one."
        )
        for text in dict.fromkeys(texts(crate)) or [bare]:
            users[text].append(f"{crate['name']} {crate['version']} ({crate['license']})")
    sections = ("\n".join(["=" * 80, *names, "-" * 80, text, ""]) for text, names in users.items())
    sys.stdout.buffer.write("\n".join([HEADING, *sections]).encode())


if __name__ == "__main__":
    main()
