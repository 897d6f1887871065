"""The gateway's stated limits, just under and far over, under caps. `-rP` shows what each case costs."""

import base64
import http.client
import itertools
import json
import socket
import struct
import threading
import time
from contextlib import suppress
from functools import partial

import pytest

from harness import until
from harness.caps import Caps, show_cost
from harness.client import Gateway
from harness.lan import LAMP, operation
from harness.shared import PORT, HttpSession, start_http

MIB = 1 << 20
# What is left of a line for one large value.
ROOM = MIB - 2000
heavy = pytest.mark.heavy


def listen(host, serve, address="127.0.0.1"):
    """Runs `serve` on a thread for each connection, and returns the port."""
    listener = host.socket(socket.AF_INET, socket.SOCK_STREAM)
    listener.bind((address, 0))
    listener.listen(1024)

    def converse(connection):
        with connection, suppress(OSError):
            serve(connection)

    def accept():
        with suppress(OSError):
            while True:
                threading.Thread(target=converse, args=[listener.accept()[0]], daemon=True).start()

    threading.Thread(target=accept, daemon=True).start()
    host.cleanup.callback(listener.shutdown, socket.SHUT_RDWR)
    return listener.getsockname()[1]


def compact(value):
    return json.dumps(value, separators=(",", ":")).encode()


def speak(connection, hello, answers):
    """An answer is a result, or the chunks of its JSON."""
    hello = {"protocol": "bmahs/1.2", "type": "light", "occupancy": "last-wins", "operations": LAMP} | hello
    connection.sendall(compact({"jsonrpc": "2.0", "method": "hello", "params": hello}) + b"\n")
    for request in map(json.loads, connection.makefile("rb")):
        answer = answers.get(request["method"], hello if request["method"] == "describe" else {})
        connection.sendall(b'{"jsonrpc":"2.0","id":%d,"result":' % request["id"])
        for chunk in [compact(answer)] if isinstance(answer, dict) else answer:
            connection.sendall(chunk)
        connection.sendall(b"}\n")


class Room:
    """One machine, with scripted devices on its loopback, and a gateway that has to live through the test."""

    def __init__(self, host, binary):
        self.host, self.binary, self.addresses = host, binary, []

    def device(self, device_id, answers=None, **hello):
        port = listen(self.host, lambda connection: speak(connection, {"id": device_id} | hello, answers or {}))
        self.addresses.append(f"tcp://127.0.0.1:{port}")

    def serve(self, caps=None, *, known=None):
        settings = {"BMAHS_DISCOVERY": "off", "BMAHS_STATIC_DEVICES": ",".join(self.addresses)}
        gateway = Gateway(self.host, self.binary, settings)
        self.watch(gateway.process, caps)
        expected = known or len(self.addresses)
        until(lambda: gateway.ok("bmahs_devices", limit=1, detail=True)["total"] == expected, "the devices")
        return gateway

    def demo(self):
        gateway = Gateway(self.host, self.binary, {"BMAHS_BLE": "sim"}, flags=["--demo"])
        self.watch(gateway.process, None)
        return gateway

    def http(self, caps=None):
        self.watch(start_http(self.host, self.binary, "--demo", "--token", "secret"), caps)

    def watch(self, process, caps):
        (caps or Caps()).apply(process)
        self.host.cleanup.callback(show_cost, process)


@pytest.fixture
def room(network, binary, monkeypatch):
    # It is for the caps to end a case that takes too long, however busy the machine is.
    monkeypatch.setattr("harness.client.PATIENCE", 500)
    return Room(network.host(), binary)


def fill(item, room=ROOM):
    """As many of `item(0)`, `item(1)` and so on as fit in a line."""
    return [item(number) for number in range(room // (len(compact(item(99_999))) + 1))]


def nested(depth, value):
    return value if depth == 0 else {"in": nested(depth - 1, value)}


def on(*args, **declaration):
    return [operation("on", *args) | declaration]


def endpoint(name, direction):
    return {"id": name, "dir": direction, "kind": "byte", "media": ["text/plain"]}


FULL_HELLOS = {
    "512 operations": lambda: {"operations": on() + [operation(f"op{n}", *map(str, range(250))) for n in range(511)]},
    "like names": lambda: {"operations": on() + [operation("x" * 240 + f"{n:b}") for n in range(511)]},
    "arguments": lambda: {"operations": on(*fill(lambda n: f"a {n}"))},
    "endpoints": lambda: {"endpoints": fill(lambda n: endpoint(f"e{n}", "output"))},
    "addresses": lambda: {"summary": "tcp://" * (ROOM // 6)},
    "lists": lambda: {
        "operations": on() + [operation(f"op{n}") for n in range(511)],
        "capabilities": fill(str, ROOM // 2),
        "security": dict.fromkeys(["deny", "confirm"], [*map(str, range(1024))]),
    },
}


@pytest.mark.parametrize(
    "shape", [name if name in ("addresses", "endpoints") else pytest.param(name, marks=heavy) for name in FULL_HELLOS]
)
def test_a_hello_that_fills_its_line(room, shape):
    room.device("lamp", **FULL_HELLOS[shape]())
    gateway = room.serve()
    assert "bmahs_call" in gateway.tools()
    assert len(compact(gateway.ok("bmahs_describe", device="lamp"))) <= 64 << 10
    gateway.ok("lamp__on")


FULL_REPLIES = {
    "text": lambda: {"text": "\n" * (ROOM // 2)},
    "addresses": lambda: {"text": "tcp://" * (ROOM // 6)},
    "depth": lambda: nested(124, {"text": "x" * ROOM}),
    "keys": lambda: dict(fill(lambda n: (f"k{n}", 0))),
    "secrets": lambda: dict(fill(lambda n: (f"{n}token", f"secret{n}"))),
    "numbers": lambda: {"list": [0] * (ROOM // 2)},
}


@pytest.mark.parametrize(
    "shape", [name if name in ("addresses", "text") else pytest.param(name, marks=heavy) for name in FULL_REPLIES]
)
def test_a_reply_that_fills_its_line_is_cut(room, shape):
    room.device("lamp", {"on": FULL_REPLIES[shape]()})
    result = room.serve().ok("lamp__on")
    assert "truncated" in result
    assert len(json.dumps(result, separators=(",", ":"), ensure_ascii=False).encode()) <= 64 << 10


def test_a_device_far_past_a_limit_fails_with_the_reason(room):
    room.device("endless", {"on": itertools.repeat(b" " * MIB)})
    room.device("deep", {"on": [b"[" * ROOM]})
    room.device("crowded", operations=fill(lambda n: {"name": f"op{n}"}))
    gateway = room.serve(Caps(megabytes=128), known=2)
    assert "over 1 MiB" in gateway.call("endless__on")["error"]
    assert "recursion limit" in gateway.call("deep__on")["error"]
    assert "crowded" not in gateway.devices()
    gateway.ok("deep__brightness", level=1)


def test_many_items_are_checked_against_many_choices(room):
    days = {"name": "days", "type": "array", "enum": [str(n) for n in range(30_000)]}
    room.device("lamp", operations=on(days))
    gateway = room.serve()
    gateway.ok("lamp__on", days=list(range(30_000)))
    assert gateway.call("lamp__on", days=[*range(30_000), -1])["code"] == "bad-arg"


FULL_MESSAGES = {
    "text": lambda: {"text": "x" * (4 * MIB - 500)},
    "addresses": lambda: {"text": "tcp://" * (4 * MIB // 6 - 100)},
    "keys": lambda: {f"k{n}": 0 for n in range(4 * MIB // 15)},
}


@pytest.mark.parametrize(
    "shape", [name if name == "text" else pytest.param(name, marks=heavy) for name in FULL_MESSAGES]
)
def test_a_message_just_under_4_mib_is_read(room, shape):
    room.device("lamp")
    gateway = room.serve(Caps(megabytes=512))
    assert "has no argument" in gateway.call("lamp__on", **FULL_MESSAGES[shape]())["error"]


@heavy
def test_a_message_far_over_4_mib_is_not_kept(room):
    room.device("lamp")
    gateway = room.serve(Caps(megabytes=128, seconds=60))
    with pytest.raises(RuntimeError, match="error"):
        gateway.call("lamp__on", text="x" * 256 * MIB)
    gateway.ok("lamp__on")


@heavy
def test_a_full_batch_of_large_results_keeps_every_outcome(room):
    room.device("lamp", {"on": {"text": "x" * 500_000}})
    gateway, call = room.serve(Caps(seconds=200)), {"device": "lamp", "action": "on"}
    assert [result["ok"] for result in gateway.ok("bmahs_batch", calls=[call] * 1000)["results"]] == [True] * 1000
    assert "1000" in gateway.call("bmahs_batch", calls=[call] * 100_000)["error"]


def grey_jpeg(width, height, length=0):
    """Each block takes two zero bits. Comments bring it up to `length` bytes."""

    def segment(marker, body):
        return struct.pack(">BBH", 0xFF, marker, len(body) + 2) + body

    tables = segment(0xDB, b"\0" + b"\1" * 64) + b"".join(segment(0xC4, bytes([n, 1]) + bytes(16)) for n in (0, 16))
    frame = segment(0xC0, struct.pack(">BHHB", 8, height, width, 1) + b"\1\x11\0")
    scan = segment(0xDA, b"\1\1\0\0\x3f\0") + bytes(min(width * height // 256 + 999, MIB))
    padding = segment(0xFE, bytes(60_000)) * (max(length - len(scan) - 999, 0) // 60_004)
    return b"\xff\xd8" + padding + tables + frame + scan + b"\xff\xd9"


def panel(room, name, picture, claimed=None):
    def show(viewer):
        viewer.recv(256)
        viewer.sendall(b"\0" + struct.pack(">IHHBB", claimed or len(picture), 64, 64, 1, 1) + picture)
        viewer.recv(1)

    answers = {
        "occupy": {"token": "0123456789abcdef"},
        "ui.start": {"ui": f"tcp://127.0.0.1:{listen(room.host, show)}"},
    }
    methods = [operation("occupy", {"name": "ttl"}), *map(operation, ["release", "ui.start", "ui.stop"])]
    room.device(name, answers, occupancy="exclusive", operations=methods)


def screenshot(gateway, name):
    text, *image = gateway.request("tools/call", name="bmahs_screenshot", arguments={"device": name})["content"]
    return json.loads(text["text"]), b"".join(base64.b64decode(each["data"]) for each in image)


def test_a_frame_of_32_mib_is_shown_and_one_of_4_gib_or_4_billion_pixels_is_not(room):
    panel(room, "full", grey_jpeg(64, 64, 32 * MIB))
    panel(room, "huge", b"", claimed=2**32 - 1)
    panel(room, "vast", grey_jpeg(65_535, 65_535))
    gateway = room.serve()
    assert 0 < len(screenshot(gateway, "full")[1]) <= 700_000
    assert "32 MiB" in screenshot(gateway, "huge")[0]["error"]
    result, image = screenshot(gateway, "vast")
    assert (image, "64 million pixels" in result["note"]) == (b"", True), result


@heavy
@pytest.mark.parametrize(("width", "height"), [(8000, 8000), (16_000, 8)])
def test_the_largest_picture_is_scaled_to_what_a_model_takes(room, width, height):
    panel(room, "wall", grey_jpeg(width, height))
    result, image = screenshot(room.serve(Caps(seconds=120)), "wall")
    down, across = struct.unpack_from(">HH", image, image.index(b"\xff\xc0") + 5)
    assert max(across, down) <= 1568 and across * down <= 1_150_000, result


def test_an_owner_has_32_streams(room):
    def end(name, direction, method):
        port = listen(room.host, lambda connection: connection.recv(1))
        opened = {"stream": f"tcp://127.0.0.1:{port}", "format": {"mode": "raw", "media": "text/plain"}}
        methods = [operation(method), operation("stream.stop")]
        room.device(name, {method: opened}, operations=methods, endpoints=[endpoint("line", direction)])

    sinks = [f"sink-{number}" for number in range(33)]
    end("source", "output", "stream.start")
    for sink in sinks:
        end(sink, "input", "stream.accept")
    gateway = room.serve()

    def connect(to):
        return gateway.call("bmahs_stream", **{"action": "connect", "from": "source", "to": to})

    assert "32" in connect([f"sink-{number}" for number in range(50_000)])["error"]
    assert connect(sinks[:32])["ok"]
    assert "32" in connect(sinks[32:])["error"]
    assert len(gateway.ok("bmahs_stream", action="list")["streams"]) == 32


def test_a_flood_of_events_is_kept_within_bounds(room):
    event = b'{"jsonrpc":"2.0","method":"event","params":{"event":"e","text":"%s"}}\n'
    flood = [b"{}}\n", *[event % b"x"] * 2000, event % (b"x" * ROOM), b'{"end":{}']
    room.device("lamp", {"on": flood}, notifications=["event"])
    gateway = room.serve(Caps(megabytes=128))
    gateway.ok("lamp__on")
    gateway.ok("lamp__brightness", level=1)
    first = gateway.ok("bmahs_wait", cursor="0", kinds=["reported"])
    assert len(first["events"]) <= 201 and first["more"]
    events = first["events"] + gateway.ok("bmahs_wait", cursor=first["cursor"], kinds=["reported"])["events"]
    assert [each["event"] for each in events] == ["missed"] + ["reported"] * 256
    assert len(compact(events[-1])) < 4500


# A tool, its arguments, and of one more argument its name, its greatest value, and one far beyond.
BOUNDS = [
    ("bmahs_wait", {"cursor": "0"}, "seconds", 50, 10**12),
    ("bmahs_wait", {"cursor": "0", "kinds": ["arrived"]}, "devices", ["demo-light"] * 32, ["demo-light"] * 20_000),
    ("bmahs_occupy", {"device": "demo-lock"}, "wait", 50, 10**12),
    ("ble-c2de00000004__watch", {"count": 1}, "seconds", 25, 1e300),
    ("ble-c2de00000004__watch", {"seconds": 1}, "count", 200, 10**12),
    ("ble-c2de00000001__history", {"reading": "temperature"}, "points", 200, 10**12),
]


def test_each_bounded_argument_is_taken_at_its_bound_and_refused_past_it(room):
    gateway = room.demo()
    for peripheral in ("ble-c2de00000001", "ble-c2de00000004"):
        gateway.await_device(peripheral)
    for tool, arguments, name, most, far in BOUNDS:
        gateway.ok(tool, **arguments | {name: most})
        for value in (most + (most[:1] if isinstance(most, list) else 1), far):
            assert gateway.call(tool, **arguments | {name: value})["code"] == "bad-arg", (tool, name)
    assert (
        gateway.call("bmahs_stream", **{"action": "record", "from": "demo-microphone", "seconds": 46})["code"]
        == "bad-arg"
    )


@heavy
def test_a_clip_of_45_seconds_is_whole(room):
    gateway = room.demo()
    clip = gateway.ok("bmahs_stream", **{"action": "record", "from": "demo-microphone", "seconds": 45})
    assert "note" not in clip and clip["seconds"] == pytest.approx(45, abs=1)


def post(host, body, **headers):
    connection = http.client.HTTPConnection("127.0.0.1", PORT)
    host.inside(connection.connect)
    kinds = {"Accept": "application/json, text/event-stream", "Content-Type": "application/json"}
    # The gateway may refuse before it has read everything.
    with suppress(ConnectionError):
        connection.request("POST", "/mcp", body, {"Authorization": "Bearer secret"} | kinds | headers)
    with connection.getresponse() as response:
        return response.status, response.read().decode()


def test_over_http_a_message_just_under_4_mib_is_read_and_an_endless_one_is_not(room):
    room.http(Caps(megabytes=128))
    assert post(room.host, itertools.repeat(b" " * MIB))[0] == 413
    assert HttpSession(room.host, "secret").ok("demo-panel__show", message="x" * (4 * MIB - 500))["message"] == "x" * 46


@heavy
def test_over_http_there_are_1024_sessions_and_4096_owners(room):
    room.http(Caps(megabytes=512, seconds=120))
    client = {"protocolVersion": "2025-11-25", "capabilities": {}, "clientInfo": {"name": "n", "version": "1"}}
    opening = compact({"jsonrpc": "2.0", "id": 1, "method": "initialize", "params": client})
    assert [post(room.host, opening)[0] for _ in range(3000)] == [200] * 1024 + [503] * 1976
    meta = {"io.modelcontextprotocol/protocolVersion": "2026-07-28", "io.modelcontextprotocol/clientCapabilities": {}}
    listing = compact({"jsonrpc": "2.0", "id": 1, "method": "tools/list", "params": {"_meta": meta}})
    modern = {"MCP-Protocol-Version": "2026-07-28", "Mcp-Method": "tools/list"}
    statuses = [post(room.host, listing, **modern, **{"Bmahs-Client": f"c{n}"})[0] for n in range(6000)]
    assert statuses == [200] * 3072 + [503] * 2928
    assert post(room.host, listing, **modern, **{"Bmahs-Client": "c0"})[0] == 200


@heavy
def test_20000_devices_work_and_more_push_out_none_of_them(gateway, near, far, lan):
    Room(near, None).watch(gateway.process, Caps(megabytes=512, seconds=400))
    far.ip("route add local 10.78.0.0/16 dev lo")

    def name(address):
        return "lamp-" + address.replace(".", "-")

    def greet(connection):
        address = connection.getsockname()[0]
        greeted.add(address)
        speak(connection, {"id": name(address)}, {})

    greeted, port = set(), listen(far, greet, "0.0.0.0")
    addresses = [f"10.78.{number // 250}.{number % 250 + 1}" for number in range(40_000)]

    def announce(some):
        for address in some:
            lan.send("announce", name(address), type="light", control=f"tcp://{address}:{port}", hb=150)

    def knows(count):
        # A datagram may be lost, so each device announces until it has been visited.
        announce(address for address in addresses[count - 250 : count] if address not in greeted)
        time.sleep(0.2)
        return len(greeted) == count and gateway.ok("bmahs_devices", limit=1, detail=True)["total"] == count

    # The Bluetooth adapter takes the last place.
    for count in [*range(250, 20_000, 250), 19_999]:
        until(partial(knows, count), f"{count} hellos")
    for start in range(20_000, 40_000, 250):
        announce(addresses[start : start + 250])
        gateway.ok(f"{name(addresses[start - 20_000])}__on")
    assert knows(19_999)
    for address in addresses[:20_000:50]:
        gateway.ok(f"{name(address)}__on")
