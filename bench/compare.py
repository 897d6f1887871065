"""Runs each scenario with our gateway and with Python's in turn, and prints a Markdown table of the medians."""

import argparse
import os
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import scenarios
import sharing
from harness.network import Network
from harness.reference import PYTHON_GATEWAY
from scenarios import House, Row, Trial

# A device answers one query a second from each sender, and mDNS repeats a record no more often.
REST_SECONDS = 1.2

COMPARED = scenarios.SCENARIOS | {"http": sharing.http}
# Run only when named, and for our gateway alone: Python's would take many minutes.
LONG = {"endurance": sharing.endurance, "crowd": sharing.crowd}
SCENARIOS = COMPARED | LONG


def main() -> None:
    parser = argparse.ArgumentParser(prog="bench/run", description=__doc__)
    parser.add_argument("binary", type=Path, help=argparse.SUPPRESS)
    parser.add_argument("--rounds", type=positive, default=5, help="samples for each figure (default 5)")
    parser.add_argument("--calls", type=positive, default=1000, help="calls in a CPU sample (default 1000)")
    parser.add_argument("--only", nargs="+", choices=SCENARIOS, default=list(COMPARED), help="scenarios to run")
    options = parser.parse_args()

    load = os.getloadavg()[0]
    python: dict[Row, list[float]] = defaultdict(list)
    ours: dict[Row, list[float]] = defaultdict(list)
    with tempfile.TemporaryDirectory() as folder, Network(Path(folder)) as network:
        house = House(network)
        for number in range(options.rounds):
            print(f"round {number + 1} of {options.rounds}", file=sys.stderr)
            for name in options.only:
                for binary, samples in ((PYTHON_GATEWAY, python), (options.binary, ours)):
                    if name in LONG and samples is python:
                        continue
                    time.sleep(REST_SECONDS)
                    trial = Trial(binary, options.calls, phase=(number + 0.5) / options.rounds)
                    for row, sample in SCENARIOS[name](house, trial):
                        samples[row].append(sample)

    print(f"Median (least to most) of {options.rounds}; {os.cpu_count()} processors, load {load:.1f} at the start.\n")
    print("| | Python 1.4.0 | bmahs-mcp | Ratio |\n|---|---|---|---|")
    for row in sorted(ours, key=lambda row: row.label):
        if not python[row]:
            print(f"| {row.label} | | {summary(ours[row], row.unit)} | |")
            continue
        ratio = statistics.median(python[row]) / statistics.median(ours[row])
        print(f"| {row.label} | {summary(python[row], row.unit)} | {summary(ours[row], row.unit)} | {figure(ratio)}x |")


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def summary(samples: list[float], unit: str) -> str:
    return f"{figure(statistics.median(samples))} {unit} ({figure(min(samples))} to {figure(max(samples))})"


def figure(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.1f}"


if __name__ == "__main__":
    main()
