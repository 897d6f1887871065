"""The console in a real browser. The steps are in the folder `console`."""

import base64
import itertools
import json
import os
import re
import resource
import shutil
import subprocess
import threading
import time
from pathlib import Path

import pytest
from cryptography.hazmat.primitives.ciphers.aead import AESCCM

from harness.lan import LAMP, LEVEL, operation

BTHOME = "0000fcd2-0000-1000-8000-00805f9b34fb"
HOSTILE = "<img src=x onerror=alert(1)>"


def with_status(lan, name, status, operations=()):
    """Returns a device that has arrived, and answers `status` with whatever the dictionary then holds."""
    device = lan.device(name, operations=[*operations, operation("status")])
    usual = device._answer

    def answer(method, params):
        if method == "status":
            return status
        if method == "on":
            status["on"] = True
        return usual(method, params)

    device._answer = answer
    return device.arrive()


def plug_in(lan, device):
    device.listen(lan.host.address, device.port)
    device.arrive()


@pytest.fixture
def browse(binary, near):
    def run(scenario, command, meanwhile=lambda: None, orders=None, firefox=False, **settings):
        def start():
            gateway = near.start(binary, command, env=settings, stderr=subprocess.STDOUT)
            links = (re.search(r"http\S+#code=\w+", line.decode()) for line in gateway.stdout)
            return gateway, next(found[0] for found in links if found)

        gateway, link = start()
        meanwhile()
        tools = {"INTEROP_TOOLS": os.environ["INTEROP_TOOLS"], "CHROMIUM": shutil.which("chromium")}
        if firefox:
            tools["FIREFOX"] = shutil.which("firefox-esr")
        script = Path(__file__).with_name("console") / "main.mjs"
        url = "http://127.0.0.1:9530/mcp"
        browser = near.start("node", script, scenario, link, url, env=tools, stdin=subprocess.PIPE)
        watchdog = threading.Timer(300, browser.kill)
        watchdog.start()
        near.cleanup.callback(watchdog.cancel)
        for line in browser.stdout:
            if line == b"crash the gateway\n":
                gateway.kill()
                gateway.wait()
                gateway, link = start()
                browser.stdin.write(f"{link}\n".encode())
                browser.stdin.flush()
            elif order := (orders or {}).get(line.decode().strip()):
                browser.stdin.write(f"{order()}\n".encode())
                browser.stdin.flush()
            else:
                print(line.decode(), end="")
        assert browser.wait() == 0

    return run


@pytest.mark.parametrize("browser", ["chromium", "firefox"])
def test_a_person_dims_watches_approves_and_pauses(browse, browser):
    browse("oversight", "demo", firefox=browser == "firefox", BMAHS_APPROVE="unlock")


@pytest.mark.parametrize("browser", ["chromium", "firefox"])
def test_a_person_names_a_device_runs_a_rule_and_filters_the_feed(browse, browser):
    browse("setup", "demo", firefox=browser == "firefox")


def test_a_person_keeps_no_lease_and_a_screen_is_given_back_when_its_tab_closes(browse):
    browse("leases", "demo")


def test_on_a_phone_a_tap_reads_a_plot_and_the_paused_header_fits(browse):
    browse("phone", "demo", BMAHS_BLE="sim")


def test_cards_on_a_desk_and_a_phone_follow_devices_that_lag_leave_and_change(browse, lan):
    def bring_back_off():
        lamp_status["on"] = False
        plug_in(lan, lamp)

    def clear_alarm():
        del alarm_status["alarm"]
        alarm_status["temperature"] = None

    lamp_status = {"on": False, "bri": 80}
    alarm_status = {"temperature": 21.5, "alarm": "smoke"}
    lamp = with_status(lan, "lamp", lamp_status, LAMP)
    with_status(lan, "alarm", alarm_status)
    for name in ("slow", "slower"):
        with_status(lan, name, {}).unanswered = {"status"}
    orders = {
        "clear the alarm": clear_alarm,
        "make smoke": lambda: alarm_status.update(smoke=True),
        "air the room": lambda: alarm_status.update(smoke=False),
        "unplug the lamp": lamp.stop,
        "plug the lamp in": bring_back_off,
        "take the lamp away": lamp.leave,
    }
    browse("cards", "http", orders=orders)
    assert lamp.controls == ["on"]


def test_a_devices_page_follows_it_and_its_form_says_what_it_needs(browse, lan):
    def bring_back_locked():
        status.update(locked=True, battery=3)
        plug_in(lan, lock)

    texts = [{"name": name, "type": "string", "required": False, "description": ""} for name in ("pin", "country_code")]
    enrol = operation("enrol", *texts) | {"any_of": ["pin", "country_code"]}
    status = {"locked": True, "battery": 77}
    lock = with_status(lan, "lock", status, [enrol])
    orders = {
        "turn the knob": lambda: status.update(locked=False),
        "unplug the lock": lock.stop,
        "plug the lock in": bring_back_locked,
        "take the lock away": lock.leave,
    }
    browse("devicePage", "http", orders=orders)
    assert lock.controls == ["enrol"]


def test_an_empty_house_says_what_to_do_and_long_names_stay_apart(browse, lan):
    def plug_in_namesakes():
        for side in ("left", "right"):
            lan.device(side, name=f"The reading lamp in the guest bedroom upstairs, {side}").arrive()

    browse("emptyHouse", "http", orders={"plug in two namesakes": plug_in_namesakes})


def test_a_sensor_refuses_a_wrong_key_and_is_read_with_its_own(browse, binary, near, tmp_path):
    # The demo has no sensor that encrypts, so a capture of another is given a BTHome packet that says 12.5 °C.
    capture = tmp_path / "sensor.blea.jsonl"
    record = ["capture", "--device", "Heart rate strap", "--output", capture, "--observe-duration", "0"]
    assert near.run(binary, "--demo", "ble", *record, env={"BMAHS_BLE": "sim"}).returncode == 0
    events = [json.loads(line) for line in capture.read_text().splitlines()]
    device = next(event["device"] for event in events if event["kind"] == "advertisement")
    counter = bytes([1, 0, 0, 0])
    nonce = bytes.fromhex(device["identifier"].replace(":", "") + "d2fc41") + counter
    sealed = AESCCM(b"\x5a" * 16, 4).encrypt(nonce, b"\x02" + (1250).to_bytes(2, "little"), None)
    packet = b"\x41" + sealed[:-4] + counter + sealed[-4:]
    value = {"hex": packet.hex(), "base64": base64.b64encode(packet).decode(), "length": len(packet)}
    value["utf8"] = packet.decode(errors="replace")
    device.update(name="Cellar sensor", local_name="Cellar sensor", service_uuids=[], service_data={BTHOME: value})
    capture.write_text("".join(json.dumps(event) + "\n" for event in events))
    browse("key", "http", BMAHS_BLE=f"replay:{capture}")


def test_screens_forms_plots_and_bluetooth_on_a_desk_and_a_phone(browse):
    browse("details", "demo", BMAHS_BLE="sim")


def test_promise_9_a_devices_text_stays_text_in_the_console(browse, lan):
    argument = {"name": HOSTILE, "type": "string", "description": HOSTILE, "unit": HOSTILE, "enum": [HOSTILE]}
    operations = [operation(HOSTILE, argument)]
    words = dict.fromkeys(("name", "summary", "model", "type", "holder", "state"), HOSTILE)
    device = lan.device("evil", operations=operations, **words).arrive()
    browse("hostile", "http", BMAHS_APPROVE="evil")
    assert device.controls == [HOSTILE, HOSTILE]


def test_a_sensor_that_reports_nothing_is_plotted_while_its_page_is_open(browse, lan):
    status = operation("status") | {"returns": [{"name": "depth", "type": "int", "unit": "cm"}]}
    probe, depths = lan.device("probe", operations=[status]), itertools.count(1)
    usual = probe._answer
    probe._answer = lambda method, params: {"depth": next(depths)} if method == "status" else usual(method, params)
    probe.arrive()
    browse("sensor", "http")


def test_promise_1_after_a_crash_a_card_approves_only_the_call_that_it_shows(browse):
    browse("crash", "demo", BMAHS_APPROVE="demo-switch__on,unlock")


def test_a_scroll_that_starts_on_a_slider_sends_nothing_and_a_drag_does(browse, lan):
    dim = operation("dim", LEVEL | {"required": False})
    lamp = lan.device("lamp", operations=[*LAMP, dim]).arrive()
    browse("scroll", "http")
    assert lamp.controls == ["brightness"]


def test_promise_2_a_double_click_or_a_held_key_acts_once(browse, lan):
    lamp = lan.device("lamp").arrive()
    browse("doubleClick", "http")
    assert lamp.controls == ["on", "on", "on", "brightness", "brightness"]


def test_slow_calls_hold_up_neither_the_pause_nor_another_device(browse, lan):
    lamp = lan.device("lamp").arrive()
    slow = [lan.device(f"slow-{number}").arrive() for number in range(8)]
    # A call that waits for its approval is as slow as the scenario likes.
    browse("slowCalls", "http", BMAHS_APPROVE="slow-*")
    assert (lamp.controls, [control for device in slow for control in device.controls]) == (["on"], ["on"])


def test_promise_1_a_tap_that_was_meant_for_a_question_does_not_reach_the_card_beneath(browse):
    browse("lateTap", "demo", BMAHS_APPROVE="unlock")


def test_a_sliders_waiting_value_is_not_sent_after_a_later_press(browse):
    browse("lateSlider", "demo")


def test_a_second_press_does_not_undo_the_pause(browse):
    browse("secondPress", "demo")


def test_every_tab_follows_a_sign_out_and_a_sign_in(browse):
    browse("tabs", "demo")


def test_the_header_says_why_a_gateway_that_answers_lets_nobody_in(browse, binary, near, tmp_path):
    state = {"BMAHS_STATE_DIR": str(tmp_path / "state")}
    orders = {
        "make a token": lambda: near.run(binary, "token", "add", "ann", "--operator", env=state).stdout.strip(),
        "damage the tokens": lambda: (tmp_path / "state/tokens.json").write_text("{"),
    }
    browse("damagedTokens", "http", orders=orders, **state)


def test_among_a_thousand_devices_the_one_that_is_clicked_acts(browse, lan):
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    lamps = [lan.device(f"lamp-{number:03}") for number in range(1000)]

    def announce():
        lan.hear(kind="query")
        while unheard := [lamp for lamp in lamps if not lamp.connections]:
            for lamp in unheard[:100]:
                lamp.announce()
            time.sleep(0.2)

    browse("crowd", "http", announce)
    assert {lamp.id: lamp.controls for lamp in lamps if lamp.controls} == {"lamp-999": ["on"]}
