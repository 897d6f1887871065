"""The Python gateway as a client of our devices."""

import base64
import json

import pytest

from harness.client import Gateway, simulate
from harness.reference import PYTHON_GATEWAY

DIALECTS = ["bmahs/1", "bmahs/1.0", "bmahs/1.1", "bmahs/1.2"]


@pytest.fixture(scope="module")
def houses(binary, module_network, tmp_path_factory):
    """One network for each dialect, all started together because the Python gateway takes seconds to list a device."""
    houses = {}
    settings = {"BMAHS_CAPTURE_DIR": str(tmp_path_factory.mktemp("captures"))}
    for dialect in DIALECTS:
        near, far = module_network.pair()
        controls = simulate(far, binary, "--protocol", dialect)
        houses[dialect] = near, controls, Gateway(near, PYTHON_GATEWAY, settings)
    return houses


@pytest.mark.parametrize("dialect", DIALECTS)
def test_the_python_gateway_operates_our_devices(houses, dialect):
    _, controls, gateway = houses[dialect]
    for device, control in controls.items():
        gateway.await_device(device, ops_ready=True, control=control, id_conflict=False)
    gateway.await_tool("demo-light__brightness")
    assert gateway.devices()["demo-light"]["protocol"] == dialect

    assert gateway.ok("demo-light__brightness", level=35)["level"] == 35
    assert gateway.ok("demo-light__status")["level"] == 35
    assert gateway.call("demo-light__brightness", level=101)["code"] == "bad-arg"
    assert gateway.ok("demo-thermostat__set", target=23)["target"] == 23
    gateway.ok("demo-switch__on")
    assert gateway.ok("demo-switch__status")["on"] is True
    assert gateway.ok("demo-lock__unlock")["locked"] is False
    assert gateway.ok("bmahs_call", device="demo-lock", action="who")["holder"].startswith("bmahs-mcp-")
    gateway.ok("bmahs_release", device="demo-lock")
    assert gateway.ok("bmahs_call", device="demo-lock", action="who").get("holder") is None

    screenshot = gateway.request("tools/call", name="bmahs_screenshot", arguments={"device": "demo-panel"})
    (image,) = [block for block in screenshot["content"] if block["type"] == "image"]
    assert base64.b64decode(image["data"]).startswith(b"\xff\xd8\xff")
    assert gateway.close() == 0


@pytest.mark.parametrize("dialect", DIALECTS)
def test_the_python_ctl_operates_our_devices(houses, dialect):
    done = houses[dialect][0].run(PYTHON_GATEWAY, "ctl", "demo-thermostat", "set", "--arg", "target=19")
    assert done.returncode == 0, done
    assert json.loads(done.stdout)["target"] == 19
