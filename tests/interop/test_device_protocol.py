"""The messages in docs/device-protocol.md: a lamp that is made of them alone must work, and pass `check`."""

import asyncio
import json
import re
import time
from pathlib import Path

from harness.client import Gateway
from harness.lan import Lan
from test_check import TIMED, check
from test_our_python_device import INTERPRETERS, Client, gate  # noqa: F401

PAGE = (Path(__file__).parents[2] / "docs/device-protocol.md").read_text()
CODES = {"parse-error": -32700, "invalid-request": -32600, "unknown-action": -32601, "bad-arg": -32602}
NAMES = "hello request result who bad_arg parse_error announce query goodbye event occupy lease occupied released"


def messages(address="192.168.1.20"):
    blocks = re.findall(r"```json\n(.*?)```", PAGE.replace("192.168.1.20", address), re.DOTALL)
    return dict(zip(NAMES.split(), map(json.loads, blocks), strict=True))


class Lamp:
    """Does what the page says, and no more."""

    def __init__(self, host):
        self.page, self.lan = messages(host.address), Lan(host)
        self.level, self.holder, self.listeners, self.answered = 0, {}, set(), {}
        self.lan.on_datagram = self.hear
        self.lan.run(asyncio.start_server(self.serve, host.address, 9527))

    def send(self, message):
        self.lan.send_bytes(json.dumps(message).encode())

    def announce(self):
        self.send(self.page["announce"] | self.holder)

    def hear(self, datagram):
        query = datagram.message
        wanted = {word.strip() for word in query.get("want", "*").lower().split(",")}
        is_for_us = query.get("kind") == "query" and query["version"] == 1 and wanted & {"*", "bmahs", "light"}
        if is_for_us and time.monotonic() >= self.answered.get(query["id"], 0):
            self.answered[query["id"]] = time.monotonic() + 1
            asyncio.get_running_loop().call_later(0.05, self.announce)

    async def report(self):
        self.level = 70
        for writer in self.listeners:
            write(writer, self.page["event"])

    async def serve(self, reader, writer):
        write(writer, self.page["hello"] | {"params": self.page["hello"]["params"] | self.holder})
        async for line in reader:
            write(writer, self.reply(line))
            self.listeners.add(writer)
        self.listeners.discard(writer)
        writer.close()

    def reply(self, line):
        try:
            request = json.loads(line)
        except ValueError:
            return self.page["parse_error"]
        if not isinstance(request, dict) or request.get("id") is None:
            return {"jsonrpc": "2.0", "id": None} | self.error("invalid-request")
        is_sound = request.get("jsonrpc") == "2.0" and "method" in request and isinstance(request["params"], dict)
        outcome = self.call(request["method"], request["params"]) if is_sound else self.error("invalid-request")
        return {"jsonrpc": "2.0", "id": request["id"]} | outcome

    def call(self, method, params):
        if method == "brightness":
            if type(params.get("level")) is not int or not 0 <= params["level"] <= 100:
                return self.error("bad-arg")
            self.level, self.holder = params["level"], {"holder": params.get("agent", "anonymous")}
            self.announce()
        identity = {key: value for key, value in self.page["who"]["result"].items() if key != "holder"} | self.holder
        results = dict.fromkeys(("brightness", "status"), self.page["result"]["result"] | {"level": self.level})
        results |= {"describe": self.page["hello"]["params"] | self.holder, "info": identity, "who": identity}
        return {"result": results[method]} if method in results else self.error("unknown-action")

    def error(self, name):
        assert f"| `{name}` | {CODES[name]} |" in PAGE
        error = self.page["bad_arg"]["error"]
        return {"error": error | {"code": CODES[name], "data": error["data"] | {"bmahs_code": name}}}


def write(writer, message):
    writer.write(json.dumps(message).encode() + b"\n")


def test_the_lamp_passes_check(binary, near, far):
    Lamp(far)
    report = check(binary, near, "my-lamp", "--allow-call=brightness:level=40", "--timeout=20")
    assert report.broken.keys() - TIMED == {"D7 registered?"}, report.broken
    assert [report.rules[rule] for rule in ("D8", "D9", "D12", "D16")] == ["pass"] * 4


def test_the_gateway_finds_the_lamp_operates_it_hears_it_and_sees_it_go(binary, near, far):
    lamp = Lamp(far)
    gateway = Gateway(near, binary)
    gateway.await_tool("my-lamp__brightness")
    assert gateway.ok("my-lamp__brightness", level=40)["level"] == lamp.level == 40
    assert lamp.lan.hear(kind="query")[0].message.keys() == lamp.page["query"].keys()

    cursor = gateway.ok("bmahs_wait", device="my-lamp", seconds=0)["cursor"]
    lamp.lan.run(lamp.report())
    waited = gateway.ok("bmahs_wait", device="my-lamp", reading="level", above=50, cursor=cursor, seconds=30)
    assert waited["events"][0]["readings"] == lamp.page["event"]["params"]["readings"]

    lamp.lan.on_datagram = lambda _: None
    lamp.send(lamp.page["goodbye"])
    gateway.await_tool("my-lamp__brightness", listed=False)


def test_an_exclusive_device_answers_as_the_page_shows(network, gate):  # noqa: F811
    host = network.host()
    host.start(*INTERPRETERS["CPython"], gate, env={"BMAHS_DISCOVERY": "off"})
    client, page = Client(host, "127.0.0.1"), messages()
    lease = client.ok("occupy", **page["occupy"]["params"])
    changing = {"until": lease["until"], "token": lease["token"]}
    assert (page["lease"]["result"] | changing).items() <= lease.items()
    refusal, shown = client.error("open", agent="other"), page["occupied"]["error"]
    assert refusal == shown | {"data": shown["data"] | {"until": refusal["data"]["until"]}}
    assert page["released"]["result"].items() <= client.ok("release", agent="hub", token=lease["token"]).items()
