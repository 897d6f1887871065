"""Measures a relay against socat, and how soon an event reaches a waiting client. Prints a Markdown table."""

import argparse
import json
import os
import socket
import statistics
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from compare import positive
from harness.client import Gateway
from harness.network import Host, Network

BLOCK = 1 << 20
FORMAT = {"mode": "raw", "media": "audio/L16", "sample_rate": 48000, "channels": 2, "bits": 16, "endian": "le"}
# 20 ms of that audio.
PACKET = 3840
PAUSE_SECONDS = 0.004

Pair = tuple[socket.socket, socket.socket]


class Device:
    """A 1.2 device with one endpoint, whose stream socket belongs to the caller."""

    def __init__(self, host: Host, name: str, direction: str) -> None:
        self.control, self.media = listen(host), listen(host)
        self.connection: socket.socket | None = None
        methods = ["who", "stream.start" if direction == "output" else "stream.accept", "stream.stop"]
        self._hello = {
            "protocol": "bmahs/1.2",
            "id": name,
            "security": {"occupancy": "last-wins"},
            "notifications": ["event"],
            "operations": [{"name": method} for method in methods],
            "endpoints": [{"id": "line", "dir": direction, "kind": "audio", "media": [FORMAT["media"]]}],
        }
        threading.Thread(target=self._serve, daemon=True).start()

    def send(self, **message: Any) -> None:
        assert self.connection
        self.connection.sendall(json.dumps({"jsonrpc": "2.0"} | message).encode() + b"\n")

    def _serve(self) -> None:
        while True:
            with accept(self.control) as self.connection, self.connection.makefile("rb") as lines:
                self.send(method="hello", params=self._hello)
                for line in lines:
                    opened = {"stream": f"tcp://{place(self.media)}", "format": FORMAT}
                    self.send(id=json.loads(line)["id"], result=opened)


class Bench:
    def __init__(self, host: Host, binary: Path) -> None:
        self.host = host
        self.source, self.sink = Device(host, "source", "output"), Device(host, "sink", "input")
        devices = ",".join(f"tcp://{place(device.control)}" for device in (self.source, self.sink))
        settings = {"BMAHS_STATIC_DEVICES": devices, "BMAHS_DISCOVERY": "off", "BMAHS_BLE": "off"}
        self.gateway = Gateway(host, binary, settings)

    @contextmanager
    def direct(self) -> Iterator[Pair]:
        with self.host.socket(socket.AF_INET, socket.SOCK_STREAM) as sink:
            sink.connect(self.source.media.getsockname())
            with accept(self.source.media) as source:
                yield source, sink

    @contextmanager
    def socat(self, *options: str) -> Iterator[Pair]:
        ends = (f"TCP:{place(device.media)},nodelay" for device in (self.source, self.sink))
        process = self.host.start("socat", "-u", *options, *ends)
        with accept(self.source.media) as source, accept(self.sink.media) as sink:
            yield source, sink
        process.wait()

    @contextmanager
    def relay(self) -> Iterator[Pair]:
        self.gateway.ok("bmahs_stream", action="connect", to=["sink"], **{"from": "source"})
        with accept(self.source.media) as source, accept(self.sink.media) as sink:
            yield source, sink
        self.gateway.ok("bmahs_stream", action="stop")

    def event_delays(self, count: int) -> Iterator[float]:
        """From before the device writes its notification until the client has parsed the wait's result."""
        cursor = self.gateway.ok("bmahs_wait", device="source", seconds=0)["cursor"]

        def ring(number: int) -> float:
            time.sleep(PAUSE_SECONDS)
            sent = time.perf_counter()
            self.source.send(method="event", params={"event": "ring", "number": number})
            return sent

        with ThreadPoolExecutor(1) as device:
            for number in range(count):
                ringing = device.submit(ring, number)
                result = self.gateway.ok("bmahs_wait", device="source", name="ring", cursor=cursor)
                heard = time.perf_counter()
                assert [event["data"] for event in result["events"]] == [{"number": number}], result
                cursor = result["cursor"]
                yield (heard - ringing.result()) * 1000


def main() -> None:
    parser = argparse.ArgumentParser(prog="bench/run media", description=__doc__)
    parser.add_argument("binary", type=Path, help=argparse.SUPPRESS)
    parser.add_argument("--rounds", type=positive, default=7, help="samples of throughput (default 7)")
    parser.add_argument("--mebibytes", type=positive, default=1024, help="moved in each (default 1024)")
    parser.add_argument("--packets", type=positive, default=500, help="samples of each delay (default 500)")
    options = parser.parse_args()

    load = os.getloadavg()[0]
    with tempfile.TemporaryDirectory() as folder, Network(Path(folder)) as network:
        bench = Bench(network.host(), options.binary)
        ways: dict[str, Callable[[], Any]] = {
            "socat": bench.socat,
            "socat -b 131072": lambda: bench.socat("-b", "131072"),
            "relay": bench.relay,
        }
        rates: dict[str, list[float]] = {name: [] for name in ways}
        for _ in range(options.rounds):
            for name, way in ways.items():
                with way() as pair:
                    rates[name].append(throughput(pair, options.mebibytes))
        delays = {}
        for name, way in {"no relay": bench.direct, "socat": bench.socat, "relay": bench.relay}.items():
            with way() as pair:
                delays[f"a packet, {name}"] = [packet_delay(pair) for _ in range(options.packets)]
        delays["an event"] = list(bench.event_delays(options.packets))
        bench.gateway.close()

    print(f"{os.cpu_count()} processors, load {load:.1f} at the start.\n")
    print("| Throughput, MiB/s | Median | Least to most |\n|---|---|---|")
    for name, samples in rates.items():
        print(f"| {name} | {statistics.median(samples):,.0f} | {min(samples):,.0f} to {max(samples):,.0f} |")
    print("\n| Delay, ms | Median | 99th percentile |\n|---|---|---|")
    for name, samples in delays.items():
        print(f"| {name} | {statistics.median(samples):.3f} | {sorted(samples)[len(samples) * 99 // 100]:.3f} |")


def throughput(pair: Pair, blocks: int) -> float:
    source, sink = pair
    block, buffer, received = os.urandom(BLOCK), bytearray(BLOCK), 0

    def send() -> None:
        for _ in range(blocks):
            source.sendall(block)
        source.shutdown(socket.SHUT_WR)

    with ThreadPoolExecutor(1) as sender:
        began = time.perf_counter()
        sending = sender.submit(send)
        while count := sink.recv_into(buffer):
            received += count
        elapsed = time.perf_counter() - began
        sending.result()
    assert received == blocks * BLOCK, received
    return blocks / elapsed


def packet_delay(pair: Pair) -> float:
    source, sink = pair
    packet = os.urandom(PACKET)
    time.sleep(PAUSE_SECONDS)
    began = time.perf_counter()
    source.sendall(packet)
    received = sink.recv(PACKET, socket.MSG_WAITALL)
    elapsed = time.perf_counter() - began
    assert received == packet
    return elapsed * 1000


def listen(host: Host) -> socket.socket:
    listener = host.socket(socket.AF_INET, socket.SOCK_STREAM)
    listener.bind(("127.0.0.1", 0))
    listener.listen()
    return listener


def accept(listener: socket.socket) -> socket.socket:
    connection, _ = listener.accept()
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return connection


def place(listener: socket.socket) -> str:
    return "{}:{}".format(*listener.getsockname())


if __name__ == "__main__":
    main()
