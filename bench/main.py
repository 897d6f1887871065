"""Measures bmahs-mcp in private networks, checking every reply, and prints Markdown tables."""

import argparse
import os
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from pathlib import Path

import advertisements
import evidence
import growth
import house
import listing
import media
import proxies
import rules
import scale
import sharing
from harness.network import Network
from measure import Run

PARTS: dict[str, Callable[[Run], None]] = {
    "house": house.run,
    "hundreds": scale.hundreds,
    "thousands": scale.thousands,
    "listing": listing.run,
    "growth": growth.run,
    "sharing": sharing.run,
    "media": media.run,
    "evidence": evidence.run,
    "advertisements": advertisements.run,
    "proxies": proxies.run,
    "rules": rules.run,
}


def main() -> int:
    parser = argparse.ArgumentParser(prog="bench/run", description=__doc__)
    parser.add_argument("binary", type=Path, help=argparse.SUPPRESS)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=list(PARTS), help="the parts to run")
    parser.add_argument("--rounds", type=positive, default=3, help="samples for each figure (default 3)")
    parser.add_argument("--calls", type=positive, default=1000, help="calls in a sample (default 1000)")
    parser.add_argument("--size", type=positive, default=100, help="devices at the usual size (default 100)")
    parser.add_argument("--alone", action="store_true", help="leave out the Python gateway and BLEA")
    options = parser.parse_args()

    failed = []
    for name in options.only:
        print(f"<!-- {name}: {os.cpu_count()} processors, load {os.getloadavg()[0]:.1f} -->\n", flush=True)
        began = time.monotonic()
        try:
            with tempfile.TemporaryDirectory() as folder, Network(Path(folder)) as network:
                sizes = options.rounds, options.calls, options.size
                PARTS[name](Run(options.binary, network, Path(folder), *sizes, options.alone))
        except Exception:
            # The other parts are still worth having.
            traceback.print_exc()
            failed.append(name)
        print(f"{name} took {time.monotonic() - began:.0f} s", file=sys.stderr)
    if failed:
        print("failed:", *failed, file=sys.stderr)
    return bool(failed)


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


if __name__ == "__main__":
    sys.exit(main())
