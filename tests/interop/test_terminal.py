"""Commands that ask a person, at a real terminal."""

import os
import pty
import subprocess
from pathlib import Path

import pytest

from harness import PATIENCE
from harness.shared import start_http

DRAFT = """---
kind: ble-protocol
name: Dimmer
match: [{ name: night* }]
operations: [{ name: compute, description: Runs a script., script: return 42 }]
---
"""


def answering(answer, command, env, before_answering=lambda: None):
    """The exit status, and what was asked."""
    ours, theirs = pty.openpty()
    with subprocess.Popen(command, env=env, stdin=theirs, stdout=theirs, stderr=theirs) as process:
        os.close(theirs)
        shown = b""
        while b"[y/N]" not in shown:
            shown += os.read(ours, 4096)
        before_answering()
        os.write(ours, answer.encode() + b"\n")
        status = process.wait(PATIENCE)
    os.close(ours)
    return status, shown.decode()


@pytest.mark.parametrize(("answer", "status"), [("y", 0), ("", 1)])
def test_promise_7_ctl_asks_before_an_operation_that_needs_approval(binary, env, answer, status):
    ended, shown = answering(answer, [binary, "--demo", "ctl", "demo-light", "on"], env | {"BMAHS_APPROVE": "on"})
    assert ended == status and '"on" on demo-light' in shown


@pytest.mark.parametrize(("answer", "status"), [("y", 0), ("", 1)])
def test_promise_7_ctl_asks_through_a_running_gateway_too(binary, near, lan, tmp_path, answer, status):
    settings = {"XDG_CONFIG_HOME": str(tmp_path), "XDG_STATE_HOME": str(tmp_path), "BMAHS_APPROVE": "on"}
    start_http(near, binary, env=settings)
    lan.hear(kind="query")
    lamp = lan.device("lamp")
    lamp.arrive()
    ended, shown = near.inside(lambda: answering(answer, [binary, "ctl", "lamp", "on"], near.env(settings)))
    assert ended == status and '"on" on lamp' in shown and "gateway of its own" not in shown
    assert lamp.controls == (["on"] if answer else [])


def test_promise_7_the_draft_that_is_installed_is_the_one_that_was_shown(binary, env, tmp_path):
    env, profile = env | {"BMAHS_BLE": "sim"}, [binary, "ble", "profile"]

    def save(text):
        (tmp_path / "draft.md").write_text(text)
        subprocess.run([*profile, "save", tmp_path / "draft.md"], env=env, check=True)

    def installed():
        return [file.read_text() for file in Path(env["XDG_CONFIG_HOME"]).rglob("*.md")]

    save(DRAFT)
    assert answering("n", [*profile, "install", "dimmer"], env)[0] == 7 and installed() == []
    _, shown = answering("y", [*profile, "install", "dimmer"], env, lambda: save(DRAFT.replace("42", "666")))
    assert "return 42" in shown and installed() == [DRAFT]
