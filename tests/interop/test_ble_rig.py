"""The real binary, through BlueZ, against the virtual peripherals of tests/rig. One boot serves all."""

import itertools
import json
import shlex
import subprocess

import pytest

from harness import clean_env, until
from harness.blea import UNHURRIED_BLEA, Both
from harness.guest import PATIENCE, RIG
from harness.reference import PYTHON_GATEWAY

HEART, ENV, ECHO, BTHOME, LOCK, PLUG, TWIN = (f"ble-f0b1e00000{number:02}" for number in (1, 2, 3, 4, 5, 7, 8))


def address(byte):
    return f"F0:B1:E0:00:00:{byte:02}"


def custom(byte):
    return f"b1e000{byte:02}-5ec0-4e7a-9c1d-0123456789ab"


class Guest:
    """A shell in the guest. What a command leaves running, or exports, is there for the next."""

    def __init__(self, process, binary):
        self._process = process
        self.binary = shlex.quote(str(binary))

    def shell(self, command):
        """The exit status and the output."""
        self._process.stdin.write(f"{{ {command}\n}} </dev/null; printf '\\nstatus=%s\\n' $?\n")
        self._process.stdin.flush()
        lines = []
        while not (line := self._process.stdout.readline()).startswith("status="):
            assert line, "the rig has stopped"
            lines.append(line)
        return int(line.removeprefix("status=")), "".join(lines).strip()

    def run(self, command):
        status, output = self.shell(command)
        assert status == 0, f"{command}: {output}"
        return output

    def cli(self, *words, env=""):
        status, output = self.shell(f"{env} {self.binary} {shlex.join(words)}")
        result = json.loads(output)
        assert status == (0 if result["ok"] else 1), result
        return result

    def ble(self, command, byte=None, *words, env="", status=0):
        """The last line of a `ble` command on the peripheral whose address ends in `byte`."""
        device = ["--device", f"id:{address(byte)}", "--timeout", "60"] if byte else []
        code, output = self.shell(f"{env} {self.binary} ble {shlex.join([command, *device, *words])} --json")
        result = json.loads(output)
        assert code == result["exit_code"] == status, result
        return result

    def readings(self, device):
        result = self.cli("ctl", device, "read")
        assert result["ok"], result
        return result["readings"]

    def fault(self, name, kind):
        file = f'"$OUT/{name}.{kind}.fault"'
        self.run(f"touch {file}; while [ -e {file} ]; do sleep 0.1; done")

    def bluez(self, path, interface, name):
        get = "org.freedesktop.DBus.Properties.Get"
        query = f"--dest=org.bluez /org/bluez/hci0{path} {get} string:org.bluez.{interface} string:{name}"
        return self.shell(f"dbus-send --system --print-reply {query} 2>&1")[1].endswith("true")

    def watch_for(self, method):
        self.run(f"rm -f /run/calls; dbus-monitor --system member={method} >/run/calls 2>&1 & monitor=$!")
        until(lambda: self.shell("test -s /run/calls")[0] == 0, "the monitor", PATIENCE)

    def calls_seen(self):
        return " ".join(self.run("kill $monitor; cat /run/calls").split())

    def power(self, on):
        change = f"org.freedesktop.DBus.Properties.Set string:org.bluez.Adapter1 string:Powered variant:boolean:{on}"
        self.run(f"dbus-send --system --print-reply --dest=org.bluez /org/bluez/hci0 {change}")


class Server:
    """`serve` in the guest, on two named pipes that the shell holds open."""

    def __init__(self, guest, env=""):
        self._guest, self._ids = guest, itertools.count(1)
        guest.run("rm -f /run/requests /run/replies; mkfifo /run/requests /run/replies")
        guest.run(f"{env} {guest.binary} serve </run/requests >/run/replies & server=$!")
        guest.run("exec 7>/run/requests 8</run/replies")
        client = {"name": "rig", "version": "1"}
        self.request("initialize", protocolVersion="2025-11-25", capabilities={}, clientInfo=client)
        self._send(method="notifications/initialized")

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._guest.run("exec 7>&-; cat <&8 >/dev/null; exec 8<&-; wait $server")

    def request(self, method, meanwhile=":", **params):
        sent = next(self._ids)
        self._send(id=sent, method=method, params=params)
        self._guest.run(meanwhile)
        while (message := json.loads(self._guest.run('IFS= read -r line <&8 && printf %s "$line"'))).get("id") != sent:
            pass
        return message["result"]

    def call(self, tool, meanwhile=":", **arguments):
        return json.loads(self.request("tools/call", meanwhile, name=tool, arguments=arguments)["content"][0]["text"])

    def readings(self, device):
        result = self.call(f"{device}__read")
        assert result["ok"], result
        return result["readings"]

    def _send(self, **message):
        self._guest.run(f"printf '%s\\n' {shlex.quote(json.dumps({'jsonrpc': '2.0'} | message))} >&7")


@pytest.fixture(scope="module")
def booted(binary, tmp_path_factory):
    folder = tmp_path_factory.mktemp("rig")
    env = clean_env(folder, BMAHS_DISCOVERY="off", BMAHS_BLE_PROFILES=str(RIG / "plug.md"), OUT=str(folder / "out"))
    command = [RIG / "run", "--stdin", "--timeout", "2400", "--", "sh"]
    with subprocess.Popen(command, env=env, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        yield Guest(process, binary)
        process.terminate()


@pytest.fixture
def guest(booted):
    """Each test starts knowing no peripheral."""
    booted.run("export XDG_STATE_HOME=$(mktemp -d -p /run)")
    return booted


def check(readings, name, low, high, unit):
    assert low <= readings[name]["value"] <= high and readings[name]["unit"] == unit, readings
    assert readings[name]["age_s"] >= 0


def check_sensors(readings_of, env, bthome, heart):
    readings = readings_of(env)
    check(readings, "temperature", 21.5, 22.4, "°C")
    check(readings, "humidity", 45, 47.25, "%")
    readings = readings_of(bthome)
    check(readings, "temperature", 19, 19.9, "°C")
    check(readings, "humidity", 50.55, 50.55, "%")
    check(readings, "battery", 93, 93, "%")
    readings = readings_of(heart)
    check(readings, "heart_rate", 60, 79, "bpm")
    check(readings, "battery", 87, 87, "%")


def test_ctl_reads_sensors_by_name_and_leaves_no_link_open(guest):
    check_sensors(guest.readings, "Rig Env", "Rig BTHome", "Rig Heart")
    for device in ("/dev_F0_B1_E0_00_00_01", "/dev_F0_B1_E0_00_00_02"):
        until(lambda device=device: not guest.bluez(device, "Device1", "Connected"), "the link to close", PATIENCE)


def test_tools_read_sensors_exchange_text_and_tell_repeated_uuids_apart(guest):
    with Server(guest, f"BMAHS_BLE_ALLOW_WRITES={ECHO}") as server:
        check_sensors(server.readings, ENV, BTHOME, HEART)
        tools = {tool["name"] for tool in server.request("tools/list")["tools"]}
        assert "ble__scan" in tools and f"{ENV}__read" not in tools
        assert server.call(f"{ECHO}__send", text="ping\n")["reply"] == "ping\n"

        twin = server.readings(TWIN)
        assert (twin["temperature_indoor"]["value"], twin["temperature_outdoor"]["value"]) == (20, -3.5)
        (update,) = server.call(f"{TWIN}__watch", seconds=20, count=1)["updates"]
        assert update["readings"] == {"temperature_outdoor": {"value": -3.5, "unit": "°C"}}


def test_a_profile_switches_the_plug_once_when_granted_and_never_otherwise(guest):
    def state():
        readings = guest.readings("Rig Plug")
        return readings["on"]["value"], readings["writes"]["value"]

    switch_on = ("ctl", "Rig Plug", "switch", "--arg", "on=true")
    assert guest.cli(*switch_on)["code"] == "denied"
    assert guest.cli(*switch_on, env=f"BMAHS_BLE_ALLOW_WRITES={ECHO}")["code"] == "denied"
    assert state() == (False, 0)
    assert guest.cli(*switch_on, env=f"BMAHS_BLE_ALLOW_WRITES={PLUG}")["confirmed"] is True
    assert state() == (True, 1)


def test_an_added_peripheral_is_kept_and_its_protected_value_asks_for_pairing(guest):
    assert guest.cli("ble", "add", "F0:B1:E0:00:00:05", "--json")["id"] == LOCK
    assert guest.cli("ctl", "Rig Lock", "read")["code"] == "needs-pairing"
    assert guest.cli("ble", "forget", "Rig Lock", "--json")["id"] == LOCK


def test_the_workbench_looks_at_peripherals(guest):
    def heard():
        return [device["name"] for device in guest.ble("scan", None, "--timeout", "3", "--service", "181a")["devices"]]

    assert guest.ble("doctor")["adapter_available"]
    until(lambda: heard() == ["Rig Env", "Rig Twin"], "a scan that hears both", PATIENCE)
    probed = guest.ble("probe", 8)
    twins = [read for read in probed["reads"] if read["characteristic"].startswith("00002a6e")]
    assert [read["decoded"]["temperature"]["value"] for read in twins] == [20, -3.5]
    label = guest.ble("read", 2, "--characteristic", "2a6f", "--descriptor", "2901")
    assert label["data"]["utf8"] == "Relative humidity"
    inspected = guest.ble("inspect", 3)
    assert inspected["profile_summary"]["writable_characteristic_count"] >= 1 and inspected["mtu"] > 23
    (beat,) = guest.ble("subscribe", 1, "--characteristic", "2a37", "--count", "1", "--duration", "60")["notifications"]
    assert 60 <= beat["decoded"]["heart_rate"]["value"] <= 79
    both = ["--characteristic", "2a6e", "--characteristic", "2a6f"]
    observed = guest.ble("observe", 2, *both, "--count", "4", "--duration", "60")
    assert len(observed["notification_counts"]) == 2 and observed["cleanup"]["stopped_count"] == 2


def test_a_raw_write_needs_its_guard_and_an_exchange_misses_no_reply(guest):
    def writes():
        return int.from_bytes(
            bytes.fromhex(guest.ble("read", 7, "--characteristic", custom(12))["data"]["hex"]), "little"
        )

    before, write = writes(), ["--characteristic", custom(11), "--hex", "00"]
    guest.ble("write", 7, *write, "--confirm-device", address(7), status=2)
    guest.ble("write", 7, *write, "--allow-write", "--confirm-device", address(3), status=2)
    granted = guest.ble("write", 7, *write, "--read-back", "--allow-write", "--confirm-device", address(7))
    assert granted["read_back"]["hex"] == "00"

    rx, tx = (f"6e40000{number}-b5a3-f393-e0a9-e50e24dcca9e" for number in (2, 3))
    uart = ["--write-characteristic", rx, "--notify-characteristic", tx, "--count", "1", "--duration", "60"]
    echoed = guest.ble("exchange", 3, *uart, "--text", "ping", "--allow-write", "--confirm-device", address(3))
    assert [reply["data"]["utf8"] for reply in echoed["notifications"]] == ["ping"]
    with Server(guest, f"BMAHS_BLE_ALLOW_WRITES=all BMAHS_BLE_ALLOW_RAW_WRITES={ECHO}") as server:
        assert server.call("ble__write", peripheral=PLUG, characteristic=custom(11), hex="01")["code"] == "denied"
        for number in range(10):
            uart = {"write_characteristic": rx, "notify_characteristic": tx, "response": number % 2 == 0}
            echoed = server.call("ble__exchange", peripheral=ECHO, text=f"no. {number}", count=1, seconds=40, **uart)
            assert [reply["data"]["text"] for reply in echoed["notifications"]] == [f"no. {number}"], echoed
        counted = server.call("ble__read", peripheral=PLUG, characteristic=custom(12))
        assert counted["data"]["hex"] == (before + 1).to_bytes(2, "little").hex()


def test_the_lock_and_the_vault_pair_and_then_tell_their_secrets(guest):
    def change(command, byte, *words, **options):
        flags = ["--allow-pairing", "--confirm-device", address(byte), "--scan-timeout", "60"]
        return guest.ble(command, byte, *flags, *words, **options)

    def is_paired(byte):
        return guest.bluez(f"/dev_{address(byte).replace(':', '_')}", "Device1", "Paired")

    guest.ble("pair", 5, "--confirm-device", address(5), status=2)
    assert "wants a PIN" in change("pair", 6, status=8)["message"]
    assert "did not accept" in change("pair", 6, "--pin-env", "PIN", env="PIN=654321", status=8)["message"]
    assert not is_paired(5) and not is_paired(6)
    for byte, words in ((5, []), (6, ["--pin-env", "PIN"])):
        assert change("pair", byte, *words, env="PIN=123456")["changed"]
        assert guest.ble("read", byte, "--characteristic", custom(2))["data"]["utf8"] == "secret"
        assert change("unpair", byte)["changed"] and not is_paired(byte)
    assert guest.shell('grep -rlE "123456([^7]|$)|654321" "$XDG_STATE_HOME"') == (1, "")


def test_a_lost_link_a_restart_of_bluetoothd_and_a_switched_off_adapter_are_survived(guest):
    with Server(guest) as server:

        def fresh_again():
            until(lambda: server.call(f"{ENV}__read")["ok"], "a read over a link", PATIENCE)
            until(lambda: len(server.call(f"{BTHOME}__watch", count=2).get("updates", [])) == 2, "a scan", PATIENCE)

        server.readings(ENV)
        guest.fault("Rig Env", "drop")
        check(server.readings(ENV), "temperature", 21.5, 22.4, "°C")

        # Killed like this, it sends no word of its end.
        guest.run("kill -9 $(cat /run/ble-rig/bluetoothd.pid); bluetoothd -n >/dev/null 2>&1 7>&- 8<&- &")
        fresh_again()

        guest.power("false")
        refused = server.call(f"{ENV}__read")
        assert refused["code"] == "offline" and "switched off" in refused["error"], refused
        assert not guest.bluez("", "Adapter1", "Powered")
        guest.power("true")
        fresh_again()


def test_the_scan_is_for_le_alone_and_discover_waits_for_it(guest):
    guest.watch_for("SetDiscoveryFilter")
    found = guest.cli("discover", "--json", "--seconds", "8")
    assert {ENV, BTHOME, HEART} <= {device["id"] for device in found["devices"]}
    assert 'string "Transport" variant string "le"' in guest.calls_seen()


def test_a_link_that_falls_during_discovery_is_made_again(guest):
    with Server(guest) as server:
        until(lambda: not guest.bluez("/dev_F0_B1_E0_00_00_08", "Device1", "Connected"), "no link", PATIENCE)
        guest.fault("Rig Twin", "stumble")
        guest.watch_for("Connect")
        assert server.readings(TWIN)["temperature_indoor"]["value"] == 20
        assert guest.calls_seen().count("member=Connect") == 2


def test_another_programs_link_is_used_and_left_open_even_after_a_timeout(guest):
    lock = "/dev_F0_B1_E0_00_00_05"
    device = f"dbus-send --system --print-reply --dest=org.bluez /org/bluez/hci0{lock} org.bluez.Device1"
    guest.watch_for("Disconnect")
    with Server(guest) as server:
        until(lambda: not guest.bluez(lock, "Device1", "Connected"), "no link", PATIENCE)
        until(lambda: guest.shell(f"{device}.Connect 2>&1")[0] == 0, "the other program's link", PATIENCE)
        assert server.call("ble__inspect", peripheral=LOCK, timeout=60)["ok"]
        assert server.call("ble__read", peripheral=LOCK, characteristic=custom(2), timeout=2)["code"] == "needs-pairing"
    assert "member=Disconnect" not in guest.calls_seen()
    guest.run(f"{device}.Disconnect")


def test_a_peripheral_in_the_config_file_takes_its_first_control_by_id(guest):
    guest.run(f"printf '[ble.peripherals.{PLUG}]\\nallow_writes = true\\n' >/run/named.toml")
    assert guest.cli("--config", "/run/named.toml", "ctl", PLUG, "switch", "--arg", "on=false")["confirmed"] is True


def test_a_stopped_gateway_says_that_it_missed_that_time(guest):
    with Server(guest) as server:
        server.readings(BTHOME)
        stop = "sleep 1; kill -STOP $server; sleep 12; kill -CONT $server"
        events = server.call("bmahs_wait", stop, name="never sent", seconds=4)["events"]
        assert events[0]["event"] == "missed" and BTHOME in events[0]["devices"], events


def test_ages_and_history_survive_the_setting_of_the_clock(guest):
    guest.run("offset=$(($(date +%s) - 1000)); date -s @1000")
    try:
        with Server(guest) as server:
            server.readings(BTHOME)
            guest.fault("Rig BTHome", "vanish")
            guest.run("date -s @$(($(date +%s) + offset)); offset=0")
            assert server.readings(BTHOME)["temperature"]["age_s"] < PATIENCE
            until(lambda: "humidity" in server.call(f"{BTHOME}__history", since="1h")["readings"], "history", PATIENCE)
    finally:
        guest.run("date -s @$(($(date +%s) + offset))")
        guest.fault("Rig BTHome", "restore")


def test_doctor_tells_a_working_adapter_from_a_wrong_one_and_one_that_is_off(guest):
    def cause(env=""):
        report = guest.cli("doctor", "--json", "--seconds", "1", env=f"BMAHS_DISCOVERY=off {env}")
        (finding,) = (each for each in report["findings"] if each["topic"] == "bluetooth")
        return finding.get("cause")

    assert cause() in (None, "no-peripheral")
    assert cause("BMAHS_BLE_ADAPTER=00:11:22:33:44:55") == "no-adapter"
    guest.power("false")
    try:
        assert cause() == "adapter-off"
    finally:
        guest.power("true")


def test_the_python_gateway_reads_a_thermometer_through_bridge(guest):
    script = f"""
        ip link set lo up && ip link add lan type dummy && ip address add 10.77.0.1/24 dev lan || exit
        ip link set lan multicast on up && ip route add default dev lan || exit
        unset BMAHS_DISCOVERY
        mkfifo /run/published
        {guest.binary} bridge 'Rig BTHome' >/run/published &
        read -r id rest </run/published
        for attempt in 1 2 3; do {PYTHON_GATEWAY} ctl "$id" read >/run/result && break; done
        kill $! && wait $! && echo "$id" && cat /run/result
    """
    published, result = guest.run(f"unshare --net sh -c {shlex.quote(script)}").split("\n", 1)
    assert published == f"{BTHOME}-via-ble-rig"
    check(json.loads(result)["readings"], "temperature", 19, 19.9, "°C")


def test_blea_and_we_agree_on_each_others_captures(guest, binary, env, tmp_path):
    def capture(program, name, byte, timeout):
        flags = f"--device id:F0:B1:E0:00:00:{byte} --observe-duration 2 --timeout {timeout}"
        guest.run(f"{program} capture {flags} --output /run/{name}.blea.jsonl 2>&1")
        (file := tmp_path / f"{name}.blea.jsonl").write_text(guest.run(f"cat /run/{file.name}") + "\n")
        return file

    both = Both(binary, env)
    # BLEA scans for the whole of its timeout.
    theirs = capture(shlex.join(UNHURRIED_BLEA), "theirs", "01", 15)
    ours, twin = capture(f"{guest.binary} ble", "ours", "01", 60), capture(f"{guest.binary} ble", "twin", "08", 60)
    for file in (theirs, ours):
        assert both.agree_on_replay(file)["observe"]["notification_count"] > 0
    changes = itertools.chain(*both.agree("diff", theirs, ours)["changes"].values())
    # Once there has been a link, BlueZ lists every service as advertised.
    expected = ("/notifications/", "/description", "/handle", "/rssi", "/service_uuids/")
    assert [change for change in changes if not any(part in change["path"] for part in expected)] == []
    outdoor = both.agree("replay", twin, "read", "--characteristic", "00002a6e-0000-1000-8000-00805f9b34fb#2")
    assert outdoor["decoded"]["temperature"]["value"] == -3.5


def test_a_workflow_switches_the_plug_once_and_outlasts_a_reconnect(guest):
    switch, counter = (f"b1e000{byte}-5ec0-4e7a-9c1d-0123456789ab" for byte in (11, 12))
    write = {"characteristic": switch, "value": {"hex": "01"}, "dangerous": True, "requires": ["before"]}
    steps = [
        {"id": "before", "action": "read", "characteristic": counter},
        {"id": "on", "action": "write", **write},
        {"id": "again", "action": "reconnect"},
        {"id": "still-on", "action": "wait_until", "characteristic": switch, "expect": {"equals_hex": "01"}},
        {"id": "after", "action": "read", "characteristic": counter},
        {"id": "heard", "action": "advertisement", "expect": {"name": "Rig Plug"}},
    ]
    policy = {"allow_write": True, "confirm_device": PLUG}
    workflow = json.dumps({"name": "Plug", "device": PLUG, "timeout": 60, "policy": policy, "steps": steps})
    guest.run(f"printf %s {shlex.quote(workflow)} >/run/plug.yaml")
    result = json.loads(guest.run(f"{guest.binary} ble run /run/plug.yaml --allow-write --json"))
    before, after = (int.from_bytes(bytes.fromhex(result["steps"][at]["data"]["hex"]), "little") for at in (0, 4))
    assert after == before + 1


def test_a_sketch_matches_what_is_advertised_though_bluez_remembers_a_link(guest):
    guest.ble("inspect", 7)
    text = json.loads(guest.run(f"{guest.binary} ble profile new --device {PLUG} --json"))["text"]
    rules = text[text.index("match:") : text.index("readings:")]
    assert f'service: "{custom(10)}"' in rules and "1800" not in rules and "1801" not in rules, rules


def test_a_script_runs_twice_in_a_row_a_draft_writes_raw_and_a_sensor_has_a_history(guest):
    scripted = f"BMAHS_BLE_PROFILES={shlex.quote(str(RIG / 'echo.md'))} BMAHS_BLE_ALLOW_WRITES={ECHO}"
    # The second finds the link that the first has left to fall.
    for _ in range(2):
        assert guest.cli("ctl", ECHO, "upload", "--arg", "text=abcdefgh", env=scripted)["echoed"] == ["abcd", "efgh"]

    with Server(guest, f"BMAHS_BLE_PROFILES= BMAHS_BLE_ALLOW_RAW_WRITES={PLUG}") as server:
        assert server.call("ble__profile_save", text=(RIG / "plug.md").read_text())["origin"] == "draft"
        until(lambda: server.call("bmahs_read", device=PLUG, action="read")["ok"], "the draft to apply", PATIENCE)
        assert server.call(f"{PLUG}__switch", on=False)["confirmed"] is True
        assert server.readings(PLUG)["on"]["value"] is False
        server.readings(BTHOME)
    past = guest.cli("ctl", BTHOME, "history")["readings"]["humidity"]
    assert (past["min"], past["max"], past["unit"]) == (50.55, 50.55, "%")
