"""MCP Inspector's portability check, and the stricter rules of model providers, on the tools that we publish."""

import json
import re

import pytest

from harness import until
from harness.lan import operation
from harness.reference import TOOLS

INSPECTOR = TOOLS / "node_modules/.bin/mcp-inspector"
UNPORTABLE = {"anyOf", "oneOf", "allOf", "$ref", "$schema", "const", "examples", "exclusiveMinimum", "propertyNames"}


def argument(name, kind="string", **rest):
    return {"name": name, "type": kind, "description": "An argument."} | rest


AWKWARD = {
    "names": [operation(name) for name in ("go.home", "go_home", "go-home", "开灯", "关灯", "a b/c", "x" * 90)],
    "L" * 63: [operation("on"), operation("off")],
    "argument-names": [
        operation("odd", *map(argument, ("亮度", "a b", "$ref", "k" * 80, "properties", "action"))),
        operation("twice", argument("a", required=True), argument("a", "int", required=True)),
        operation("bare", "level", "hue"),
        operation("either", argument("a"), argument("b")) | {"any_of": ["a", "b", "missing"]},
    ],
    "argument-types": [
        operation("nested", argument("list", "array"), argument("map", "object")),
        operation("unknown", argument("a", "uuid"), argument("b", None), argument("c", ["int", "null"])),
        operation("bounds", argument("a", "int", min=9, max=1), argument("b", "float", min="low", max=1e308)),
        operation("choices", argument("a", "int", enum=[1, 2]), argument("b", enum=[]), argument("c", enum=["x", "x"])),
        operation("defaults", argument("a", "bool", default="yes", example={}, required="true")),
        operation("wordy") | {"description": "\x1b[2J很长\n" * 3000},
        {"name": "nothing"},
    ],
}


def inspect(host, binary, *options, **settings):
    # Inspector hands a server only the variables that it is told to.
    env = {name: value for name, value in host.env(settings).items() if name.startswith(("BMAHS_", "XDG_"))}
    variables = [word for name, value in env.items() for word in ("-e", f"{name}={value}")]
    done = host.run(INSPECTOR, "--cli", binary, *options, *variables, env={"HOME": env["XDG_DATA_HOME"]})
    assert done.returncode == 0, done
    return json.loads(done.stdout)


def check_schema(schema):
    assert not UNPORTABLE & schema.keys(), schema
    assert isinstance(schema["type"], str), schema
    assert all(isinstance(choice, str) for choice in schema.get("enum", [])), schema
    assert set(schema.get("required", [])) <= schema.get("properties", {}).keys(), schema
    if schema["type"] == "array":
        check_schema(schema["items"])
    for name, inner in schema.get("properties", {}).items():
        assert re.fullmatch(r"[A-Za-z0-9_.-]{1,64}", name)
        check_schema(inner)


@pytest.mark.parametrize("era", ["legacy", "modern"])
def test_one_bad_device_cannot_put_a_schema_in_the_list_that_a_client_rejects(binary, near, lan, era):
    for device_id, operations in AWKWARD.items():
        lan.device(device_id, operations=operations, capabilities=[], name="Odd one", summary=device_id).arrive()
    declared = sum(map(len, AWKWARD.values()))

    def whole_list():
        """On a busy machine the first list can go out before every hello is in."""
        tools = inspect(near, binary, "--method", "tools/list", "--strict", "--protocol-era", era)["tools"]
        return tools if sum(not tool["name"].startswith("bmahs_") for tool in tools) == declared else None

    tools = until(whole_list, f"a list with {declared} device tools")
    # Some clients read a hyphen as an underscore.
    assert len({tool["name"].replace("-", "_") for tool in tools}) == len(tools)
    for tool in tools:
        assert re.fullmatch(r"[A-Za-z0-9_-]{1,46}", tool["name"])
        assert len(tool["description"].encode()) <= 2048
        check_schema(tool["inputSchema"])


def test_inspector_operates_a_device(binary, near, lan):
    lamp = lan.device("lamp")
    call = ["--method", "tools/call", "--tool-name", "bmahs_call"]
    arguments = ["--tool-arg", "device=lamp", "action=brightness", 'args={"level":7}']
    result = inspect(near, binary, *call, *arguments, BMAHS_STATIC_DEVICES=lamp.control)
    assert json.loads(result["content"][0]["text"])["level"] == 7
    assert lamp.controls == ["brightness"]
