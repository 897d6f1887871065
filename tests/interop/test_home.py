"""The commands of docs/home.md, run as written on a hub and a laptop."""

import json
import re
import shlex
import tomllib
from pathlib import Path

import pytest

from harness import until
from harness.client import Gateway, simulate
from harness.login import Login

pytestmark = pytest.mark.needs_root

PAGE = (Path(__file__).parents[2] / "docs/home.md").read_text()
DEVICES = 12
CLIENT_FILES = {"claude-code": ".claude.json", "cursor": ".cursor/mcp.json", "codex": ".codex/config.toml"}


def commands(*headings):
    """Each command under these headings, with the machine that its block names."""
    found = []
    for heading in headings:
        section = PAGE.split(f"\n## {heading}\n")[1].split("\n## ")[0]
        for machine, block in re.findall(r"```sh\n# On the (.*?)\n(.*?)```", section, re.DOTALL):
            found += [(machine, line) for line in block.replace("\\\n", "").splitlines()]
    return found


def computer(host, binary, **settings):
    """A login whose home folder has an unpacked release, and whose PATH does not have the program yet."""
    login = Login(host, binary, "root", **settings)
    login.ok("mkdir bmahs-mcp-release; mv /run/bin/bmahs-mcp bmahs-mcp-release")
    return login


def run(login, command):
    done = login.run(f'sudo() {{ "$@"; }}\n{command}')
    assert done.returncode == 0, done
    assert "gateway of its own" not in done.stderr
    return done


def start_client(laptop, name):
    text = (laptop.home / CLIENT_FILES[name]).read_text()
    servers = tomllib.loads(text)["mcp_servers"] if name == "codex" else json.loads(text)["mcpServers"]
    program, *flags = laptop.command(servers["bmahs"]["command"], *servers["bmahs"]["args"])
    return Gateway(laptop.host, program, command=flags[0], flags=flags[1:])


def names(client):
    return {device["name"] for device in client.call("bmahs_devices").get("devices", [])}


def test_the_whole_journey(binary, near, far):
    simulate(far, binary)
    hub = computer(near, binary, BMAHS_BLE="sim")
    laptop = computer(far, binary)
    machines = {"hub": hub, "laptop": laptop}

    journey = commands("Start the gateway", "Name your devices", "Connect the laptop", "Open the console")
    settings = [shlex.split(line) for _, line in journey if " device set " in line]
    assert len(journey) - len(settings) == 7
    said = ""
    for machine, line in journey:
        if " setup " in line:
            shown = shlex.split(line)
            printed = re.search(r"^(bmahs-mcp setup .*) CLIENT$", said, re.MULTILINE)[1]
            assert [word.startswith("--") and word for word in shlex.split(printed)] == [
                word.startswith("--") and word for word in shown[: -len(CLIENT_FILES)]
            ]
            assert f"https://{near.address}:9530/mcp#sha256=" in printed
            line = " ".join([printed, *shown[-len(CLIENT_FILES) :]])
        done = run(machines[machine], line)
        said += done.stdout + done.stderr
    assert "goes on when you log out" in said
    assert re.search(r"^https://127\.0\.0\.1:9530/.*#code=", said, re.MULTILINE)

    clients = [start_client(laptop, name) for name in CLIENT_FILES]
    given = {words[3]: words[5] for words in settings}
    until(lambda: len(clients[0].devices()) > DEVICES, "twelve devices and the adapter")
    for device in [each for each in clients[0].devices() if each not in (*given, "ble")][: DEVICES - len(given)]:
        given[device] = f"Sensor {len(given)}"
        run(hub, f"bmahs-mcp device set {device} --name '{given[device]}' --room hall")
    assert len(given) == DEVICES
    for client in clients:
        assert set(given.values()) <= names(client)
        assert "temperature" in client.devices(room="nursery")["ble-c2de00000001"]["values"]
    clients[0].ok("bmahs_call", device="Office curtain", action="stop")
    until(lambda: "laptop--claude-code" in hub.ok("bmahs-mcp audit --json"), "the call's record")

    for _, line in commands("Upgrading"):
        run(hub, line)
    until(lambda: set(given.values()) <= names(clients[1]), "the upgraded gateway")

    backing_up = commands("Backing up")
    for line in [line for machine, line in backing_up if machine == "hub"]:
        run(hub, line)
    new_hub = computer(near, binary, BMAHS_BLE="sim")
    (new_hub.home / "bmahs-backup.tar.gz").write_bytes((hub.home / "bmahs-backup.tar.gz").read_bytes())
    run(hub, "bmahs-mcp service uninstall")
    for line in [line for machine, line in backing_up if machine == "new hub"]:
        run(new_hub, line)
    until(lambda: set(given.values()) <= names(clients[2]), "the restored gateway")
    clients[2].ok("bmahs_call", device="Office curtain", action="stop")
