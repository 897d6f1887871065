"""Captures, `diff`, `replay` and workflows against PyPI's BLEA 0.7.0. Those from the rig are in test_ble_rig.py."""

import itertools
import os
import random
from pathlib import Path

import pytest

from harness.blea import BATTERY, HEART_RATE, Both, spelt, strap, write_capture

WORKFLOW = f"""
name: Strap
device: "name:strap"
policy: {{allow_write: true, confirm_device: "C2:00:00:00:00:01"}}
steps:
  - {{id: table, action: inspect, expect: {{service_count_at_least: 1}}}}
  - {{id: battery, action: read, characteristic: "2a19", expect: {{equals_hex: "0x57", min_length: 1}}}}
  - id: pulse
    action: subscribe
    characteristic: "{HEART_RATE}"
    duration: 0.025
    continue_on_failure: true
    expect: EXPECT
  - {{id: needy, action: inspect, requires: [pulse], continue_on_failure: true}}
  - {{id: missing, action: read, characteristic: "2a00", continue_on_failure: true}}
  - {{id: write, action: write, characteristic: "2a19", value: {{text: x}}, dangerous: true, requires: [table]}}
"""


@pytest.fixture
def both(binary, env):
    return Both(binary, env)


@pytest.fixture
def samples():
    return Path(os.environ["BMAHS_BLE_VECTORS"]).parent / "blea"


@pytest.mark.ble_vectors
def test_diff_agrees_on_the_samples(both, samples):
    files = sorted(samples.glob("*.blea.jsonl"))
    assert len(files) >= 5
    complete = samples / "complete.blea.jsonl"
    for file in files:
        both.agree("diff", complete, file, "--fail-on-change")
        both.agree("diff", file, complete, "--allow-different-devices", "--strict-rssi")
    assert both.agree("diff", complete, complete)["summary"]["unchanged"] == 24


@pytest.mark.ble_vectors
def test_replay_agrees_on_the_samples(both, samples):
    complete, partial = samples / "complete.blea.jsonl", samples / "partial-failure.blea.jsonl"
    for file in (complete, partial, samples / "button-after.blea.jsonl"):
        both.agree_on_replay(file)
        both.agree("replay", file, "subscribe", "--characteristic", "2A19", "--duration", "0")
    assert both.agree("replay", complete, "run", samples / "replay-read-only.yaml")["ok"]
    assert both.agree("replay", partial, "run", samples / "guarded-write.yaml")["failed_step"] == "inspect"
    assert (
        both.agree("replay", partial, "read", "--characteristic", "12345678-1234-1234-1234-1234567890ab")["exit_code"]
        == 8
    )
    assert both.agree("replay", samples / "damaged-missing-summary.blea.jsonl", "scan")["exit_code"] == 7


@pytest.mark.parametrize("device", ["Night light", "Balcony weather station"])
def test_blea_takes_our_captures(both, tmp_path, device):
    plain, redacted = tmp_path / "plain.blea.jsonl", tmp_path / "redacted.blea.jsonl"
    for flags in (["--output", plain], ["--output", redacted, "--redact-identifiers"]):
        assert both.ours("--demo", "capture", "--device", device, "--observe-duration", "1.2", *flags)[-1]["ok"]
    assert both.agree("diff", plain, redacted, "--allow-different-devices")["has_changes"]
    assert both.agree_on_replay(redacted)["probe"]["status"] == "complete"


def test_diff_agrees_on_random_changes(both, tmp_path):
    chance = random.Random(5)

    def events():
        for event in strap(chance.randrange(25), lambda _: chance.choice([b"", b"\xff\xe2\x80\xa8", b"a"])):
            if event["kind"] == "advertisement":
                event["device"] |= {"rssi": chance.choice([None, -60, -65, -66]), "name": chance.choice([None, "é"])}
                event["device"]["service_data"] = {chance.choice(["FCD2", "a/b~"]): spelt(b"\x40")}
            if event["kind"] == "profile":
                listed = event["data"]["services"][0]["characteristics"]
                twin = {"handle": chance.choice([1, 9]), "descriptors": [{"uuid": "2902", "handle": 10}]}
                listed += [listed[1] | twin] * chance.randrange(2)
            yield from [event] * (chance.randrange(3) if event["kind"] == "read" else 1)
        for _ in range(chance.randrange(3)):
            error = {"reason": chance.choice(["timeout", "new_reason"]), "message": "No.", "exit_code": 5}
            yield {"kind": "error", "data": {"operation": "subscribe", "error": error}}
            yield {"kind": "read", "data": {"characteristic": "2a00", "ok": False, "error": error}}

    files = [write_capture(tmp_path / f"{number}.blea.jsonl", events()) for number in range(9)]
    for before, after in itertools.pairwise(files):
        assert both.agree("diff", before, after)["has_changes"]


def test_replay_agrees_on_flags_and_mistakes(both, tmp_path):
    file = write_capture(tmp_path / "strap.blea.jsonl", strap(20))
    for words, status in [
        (["scan", "--name-contains", "TRA", "--service", "180d"], 0),
        (["scan", "--service", "180f"], 0),
        (["probe", "--read-offset", "5", "--no-include-profile", "--timeout", "3"], 0),
        (["probe", "--max-reads", "0"], 7),
        (["inspect", "--device", "name:Other"], 4),
        (["read", "--characteristic", "2a37", "--device", "c2:00:00:00:00:01"], 4),
        (["subscribe", "--characteristic", "2a37", "--duration", "0.05", "--jsonl"], 0),
        (["subscribe", "--characteristic", BATTERY], 7),
        (["observe", "--characteristic", BATTERY, "--characteristic", HEART_RATE], 0),
        (["--speed", "50", "observe", "--jsonl"], 0),
        (["--speed", "-1", "scan"], 7),
    ]:
        assert both.agree("replay", file, *words)["exit_code"] == status


@pytest.mark.parametrize(
    ("expect", "failed"),
    [
        (
            '{notification_count: 3, notifications_contain_hex: ["103c", "3e"], final_notification: {hex: "103e5a02"}}',
            "missing",
        ),
        ('{notification_utf8_counts: {"<": 1, "\\x10": 3}, notification_contains_utf8: "=Y"}', "missing"),
        ("{notifications_at_most: 2}", "pulse"),
        ("{final_notification: {utf8_endswith: Z}}", "pulse"),
    ],
)
def test_workflows_agree(both, tmp_path, expect, failed):
    file = write_capture(tmp_path / "strap.blea.jsonl", strap(20))
    (tmp_path / "test.yaml").write_text(WORKFLOW.replace("EXPECT", expect))
    assert both.agree("replay", file, "run", tmp_path / "test.yaml")["failed_step"] == failed
