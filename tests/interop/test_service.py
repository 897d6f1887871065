"""`service`, under a real `systemd --user`."""

import re
import socket

import pytest

from harness import until
from harness.login import Login

pytestmark = pytest.mark.needs_root

AWKWARD = '/run/it\'s "my" $HOME 5%h \\n ü'
HTTP = "bmahs-mcp --gateway http://127.0.0.1:9530"


def process(user):
    """The service's process, once `status` is content."""
    said = until(lambda: (done := user.run("bmahs-mcp service status")).returncode == 0 and done.stdout, "the service")
    return re.search(r"as process (\d+)", said)[1]


def refusal(user, script, **variables):
    done = user.run(script, **variables)
    assert done.returncode == 1, done
    return done.stdout + done.stderr


def test_the_service_has_the_users_settings_and_outlives_a_cache_a_crash_and_a_restart(network, binary):
    settings = {"BMAHS_BLE": "sim", "BMAHS_STATE_DIR": "my state", "BMAHS_CONFIG": "my.toml"}
    ann = Login(network.host(), binary, "ann", AWKWARD, **settings, BMAHS_TOOL_DENY="ble-c2de00000002")
    ann.ok("echo 'http_path = \"/mine\"' >my.toml")
    assert "not installed" in refusal(ann, "bmahs-mcp service status")
    said = ann.ok("mkdir .cache; cp -p /run/bin/bmahs-mcp .cache; .cache/bmahs-mcp service install; rm -r .cache")
    assert "at http://127.0.0.1:9530/mine." in said

    # Without polkit, lingering takes a right that she lacks.
    ann.sudo(re.search(r"It stops when you log out.*sudo (.*)", said)[1])
    assert "goes on when you log out" in ann.ok("bmahs-mcp service status")

    first = process(ann)
    ann.ok(f"kill -KILL {first}")
    assert process(ann) != first
    ann.restart_systemd()
    process(ann)

    assert "needs a valid token" in refusal(ann, f"{HTTP}/mine discover")
    token = ann.ok("bmahs-mcp token add me").strip()
    ann.ok(f"{HTTP}/mine ctl ble-c2de00000001 read", BMAHS_GATEWAY_TOKEN=token)
    assert '"policy"' in refusal(ann, f"{HTTP}/mine ctl ble-c2de00000002 read", BMAHS_GATEWAY_TOKEN=token)
    for value, change in [("", "lose"), ("other", "change")]:
        assert f"would {change} BMAHS_TOOL_DENY." in refusal(ann, "bmahs-mcp service install", BMAHS_TOOL_DENY=value)
    assert "would gain BMAHS_TOOL_ALLOW." in refusal(ann, "bmahs-mcp service install", BMAHS_TOOL_ALLOW="read")
    assert "do not reach it" in refusal(ann, "bmahs-mcp service status", BMAHS_STATE_DIR="other")

    ann.ok("bmahs-mcp service uninstall")
    assert "me" in ann.ok("bmahs-mcp token list").split()
    assert ann.ok("find .config .local/share -name 'bmahs-mcp*'") == ""
    ann.restart_systemd()
    assert "no gateway is running" in refusal(ann, "bmahs-mcp console")


def test_installing_again_upgrades_and_keeps_the_flags(network, binary):
    host = network.host()
    ann = Login(host, binary, "ann", BMAHS_BLE="off")
    with host.socket(socket.AF_INET, socket.SOCK_STREAM) as taken:
        taken.bind(("127.0.0.1", 9600))
        taken.listen()
        assert "give another with --port" in refusal(ann, "bmahs-mcp service install --port 9600")
    assert "cannot be reached" in refusal(ann, "bmahs-mcp service install", XDG_RUNTIME_DIR="/run/none")
    assert "not installed" in refusal(ann, "bmahs-mcp service status")

    # An upgrade from a shell that lacks these would lose the policy, or the tokens.
    moved = {"XDG_CONFIG_HOME": "/run/home/config", "XDG_STATE_HOME": "/run/home/state"}
    ann.ok("bmahs-mcp service install --port 9600", **moved)
    assert "would lose XDG_CONFIG_HOME, lose XDG_STATE_HOME." in refusal(ann, "bmahs-mcp service install")

    ann.ok("bmahs-mcp service install --lan --new-variables")
    first = process(ann)
    for file in [".local/state/bmahs-mcp/devices.json", ".local/state/bmahs-mcp/tokens.json"]:
        assert f"{file}: it is damaged" in refusal(ann, f"echo '{{' >{file}; bmahs-mcp service install")
        assert "could not start again" in refusal(ann, "bmahs-mcp service status")
        ann.ok(f"rm {file}")
    certificate = ".local/state/bmahs-mcp/lan.pem"
    assert "lan.pem" in refusal(ann, f"echo >{certificate}; bmahs-mcp service install")
    ann.ok(f"rm {certificate}")
    assert process(ann) == first
    ann.sudo("touch /run/bin/bmahs-mcp")
    assert "older than this program" in refusal(ann, "bmahs-mcp service status")
    upgraded = ann.ok("bmahs-mcp service install 2>&1")
    # It is still the same build, so the clients go on using the service.
    assert "at https://0.0.0.0:9600/mcp." in upgraded and "Restart" not in upgraded
    assert process(ann) != first
    assert "http_host" in refusal(ann, "BMAHS_HTTP_HOST=0.0.0.0 bmahs-mcp service install --no-lan --new-variables")
    assert "at http://127.0.0.1:9600/mcp." in ann.ok("bmahs-mcp service install --no-lan")
