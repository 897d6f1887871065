"""The Python project's devices, in every protocol and occupancy, found each way and operated from another machine."""

import json
import signal
from contextlib import contextmanager
from dataclasses import dataclass

import anyio
import pytest
from anyio.from_thread import start_blocking_portal
from mcp import Client, StdioServerParameters

from harness import PATIENCE, until
from harness.client import Gateway
from harness.lan import Lan
from harness.network import Host, Network
from harness.reference import EXAMPLES, Example, start_examples

ERAS = {"legacy": "2025-11-25", "auto": "2026-07-28"}


@dataclass
class House:
    near: Host
    far: Host
    source: str
    examples: list[Example]
    settings: dict[str, str]


@pytest.fixture(scope="module", params=["multicast", "bonjour", "static"])
def house(request, tmp_path_factory):
    """Devices that can be found in one way only."""
    source = request.param
    examples = [example for example in EXAMPLES if example.has_mdns or source != "bonjour"]
    with Network(tmp_path_factory.mktemp(source), BMAHS_BLE="off") as network:
        near, far = network.pair()
        lan = Lan(near)
        start_examples(far, examples, multicast=source == "multicast", mdns=source == "bonjour")
        settings = {"BMAHS_MAX_TOOLS": "100"}
        if source == "static":
            settings["BMAHS_STATIC_DEVICES"] = ",".join(f"tcp://{far.address}:{each.port}" for each in examples)
        yield House(near, far, source, examples, settings)
        assert bool(lan.heard(kind="announce")) == (source == "multicast")


@contextmanager
def sdk_client(host, binary, mode, settings=None, **options):
    """The official SDK's client, with its event loop, and so the server that it starts, inside `host`."""
    portal = host.inside(lambda: host.cleanup.enter_context(start_blocking_portal()))
    server = StdioServerParameters(command=str(binary), args=["serve"], env=host.env(settings))
    with portal.wrap_async_context_manager(Client(server, mode=mode, read_timeout_seconds=PATIENCE, **options)) as sdk:
        assert sdk.protocol_version == ERAS[mode]
        yield portal, sdk


def listed(portal, sdk):
    return {tool.name for tool in portal.call(sdk.list_tools).tools}


def ctl(house, binary, *arguments):
    done = house.near.run(binary, "ctl", *arguments, env=house.settings)
    assert done.returncode == 0, done
    return json.loads(done.stdout)


def test_every_device_is_found_and_described(house, binary):
    gateway = Gateway(house.near, binary, house.settings)
    for example in house.examples:
        gateway.await_tool(f"{example.id}__on")
    fields = ("name", "protocol", "occupancy", "control", "source", "online", "id_conflict")
    assert {id: [device[field] for field in fields] for id, device in gateway.devices().items()} == {
        each.id: [
            each.name,
            each.protocol,
            each.occupancy,
            f"tcp://{house.far.address}:{each.port}",
            house.source,
            True,
            False,
        ]
        for each in house.examples
    }
    assert gateway.close() == 0


@pytest.mark.parametrize("mode", ERAS)
def test_the_official_sdk_operates_every_device_and_leases_are_given_back(house, binary, mode):
    with sdk_client(house.near, binary, mode, house.settings) as (portal, sdk):

        def call(tool, **arguments):
            result = portal.call(sdk.call_tool, tool, arguments)
            assert not result.is_error, result
            return json.loads(result.content[0].text)

        until(lambda: {f"{each.id}__on" for each in house.examples} <= listed(portal, sdk), "every device's tools")
        for level, example in enumerate(house.examples, start=10 + len(mode)):
            if example.program == "demo_switch":
                # Its status does not follow its commands under last-wins.
                assert call(f"{example.id}__on")["on"] is True
                assert call(f"{example.id}__off")["on"] is False
            else:
                assert call(f"{example.id}__brightness", level=level)["level"] == level
                assert call(f"{example.id}__status")["level"] == level
            assert call("bmahs_call", device=example.name, action="who")["holder"].startswith("bmahs-mcp-")

    gateway = Gateway(house.near, binary, house.settings)
    for example in house.examples:
        if example.occupancy == "exclusive":
            gateway.await_tool(f"{example.id}__on")
            assert gateway.ok("bmahs_call", device=example.id, action="who").get("holder") is None
    assert gateway.close() == 0


def test_ctl_operates_a_device_by_its_chinese_name(house, binary):
    reply = ctl(house, binary, "客厅灯", "brightness", "--arg", "level=80")
    assert (reply["ok"], reply["action"], reply["level"]) == (True, "brightness", 80)
    assert ctl(house, binary, "light-12", "status")["level"] == 80


def test_ctl_operates_every_device_and_leases_are_given_back(house, binary):
    for example in house.examples:
        reply = ctl(house, binary, example.id, "on")
        assert reply.get("on") is True or reply["state"] == "on"
    gateway = Gateway(house.near, binary, house.settings)
    for example in house.examples:
        gateway.await_tool(f"{example.id}__on")
        holder = gateway.ok("bmahs_call", device=example.id, action="who").get("holder")
        assert holder == (None if example.occupancy == "exclusive" else "bmahs-mcp-cli")
    assert gateway.close() == 0


def test_the_list_is_true_for_a_legacy_client_told_by_notification(binary, near, far):
    changes = []

    async def record(message):
        changes.append(getattr(message, "method", None))

    with sdk_client(near, binary, "legacy", message_handler=record) as (portal, sdk):
        assert sdk.server_capabilities.tools.list_changed

        def await_change():
            until(lambda: "notifications/tools/list_changed" in changes, "a notification")
            changes.remove("notifications/tools/list_changed")

        follow_a_light(far, await_change, lambda: listed(portal, sdk))


def test_the_list_is_true_for_a_modern_client_told_by_subscription(binary, near, far):
    with (
        sdk_client(near, binary, "auto") as (portal, sdk),
        portal.wrap_async_context_manager(sdk.listen(tools_list_changed=True)) as subscription,
    ):

        async def change():
            with anyio.fail_after(PATIENCE):
                await anext(subscription)

        follow_a_light(far, lambda: portal.call(change), lambda: listed(portal, sdk))


def follow_a_light(host, await_change, tools):
    assert "light-12__on" not in tools()
    light = EXAMPLES[0].start(host, mdns=False)
    await_change()
    while "light-12__on" not in tools():
        await_change()
    light.send_signal(signal.SIGINT)
    await_change()
    while "light-12__on" in tools():
        await_change()
