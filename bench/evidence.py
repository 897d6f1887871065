"""Times `ble diff` and `ble replay` against BLEA's as whole processes, on made-up captures of several lengths."""

import argparse
import os
import statistics
import subprocess
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from compare import figure, positive
from harness import clean_env
from harness.blea import BLEA, HEART_RATE, pulse, strap, write_capture

Command = list[str | Path]


def main() -> None:
    parser = argparse.ArgumentParser(prog="bench/run evidence", description=__doc__)
    parser.add_argument("binary", type=Path, help=argparse.SUPPRESS)
    parser.add_argument("--rounds", type=positive, default=3, help="samples for each figure (default 3)")
    parser.add_argument("--sizes", type=positive, nargs="+", default=[10, 10_000, 100_000, 1_000_000])
    parser.add_argument("--blea-up-to", type=positive, default=100_000, help="it needs gigabytes for a million")
    options = parser.parse_args()

    print(f"Median of {options.rounds}; {os.cpu_count()} processors, load {os.getloadavg()[0]:.1f} at the start.\n")
    print("| | Notifications | BLEA 0.7.0 | bmahs-mcp | Ratio | CPU ratio |\n|---|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for size in options.sizes:
            for label, words, proof in commands(folder, size):
                ours = measure([options.binary, "ble", *words], proof, folder, options.rounds)
                cells = ["", describe(ours), "", ""]
                if size <= options.blea_up_to:
                    theirs = measure([BLEA, *words], proof, folder, options.rounds)
                    cells = [describe(theirs), describe(ours), *(f"{figure(theirs[i] / ours[i])}x" for i in (0, 1))]
                print(f"| {label} | {size:,} | {' | '.join(cells)} |", flush=True)


def commands(folder: Path, size: int) -> Iterator[tuple[str, Command, str]]:
    """Each with something that only the right answer holds."""
    before = write_capture(folder / "before.blea.jsonl", strap(size))
    after = write_capture(folder / "after.blea.jsonl", strap(size, lambda index: pulse(index + (index % 10 == 0))))
    yield "`diff`, a tenth changed", ["diff", before, after, "--json"], f'"changed":{(size + 9) // 10},'
    yield "`replay read`", ["replay", before, "read", "--characteristic", "2a19", "--json"], '"hex":"57"'
    everything = ["--characteristic", HEART_RATE, "--duration", "86400", "--json"]
    yield "`replay subscribe`, all", ["replay", before, "subscribe", *everything], f'"notification_count":{size},'


def measure(command: Command, proof: str, folder: Path, rounds: int) -> list[float]:
    """The medians of elapsed seconds, processor seconds and peak megabytes."""
    samples = []
    for _ in range(rounds):
        with (folder / "output").open("w+") as output:
            start = time.perf_counter()
            process = subprocess.Popen(command, stdout=output, env=clean_env(folder, BMAHS_DISCOVERY="off"))
            _, status, usage = os.wait4(process.pid, 0)
            samples.append((time.perf_counter() - start, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1e3))
            output.seek(0)
            assert status == 0 and proof in output.read(4096), command
    return [statistics.median(column) for column in zip(*samples, strict=True)]


def describe(figures: list[float]) -> str:
    return f"{figure(figures[0] * 1e3)} ms, {figures[2]:,.0f} MB"


if __name__ == "__main__":
    main()
