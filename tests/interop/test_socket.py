"""The local socket and another user of the machine. `tests/gateway/shared/socket.rs` has the rest."""

import json
import multiprocessing
import os
import socket
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

import pytest

from harness import PATIENCE, until

OTHER_USER = 65534

pytestmark = pytest.mark.needs_root


@pytest.fixture
def state():
    """A state folder that is open to everyone, so that its mode hides nothing."""
    with tempfile.TemporaryDirectory() as folder:
        os.chmod(folder, 0o777)
        yield Path(folder)


@pytest.fixture
def settings(env, state):
    return env | {"BMAHS_STATE_DIR": str(state), "BMAHS_BLE": "sim", "BMAHS_HTTP_PORT": "0"}


@contextmanager
def as_other_user(work):
    """Runs `work(report)` in a process of another user, and gives a function that returns its next report."""
    context = multiprocessing.get_context("fork")
    reports = context.Queue()

    def run():
        os.setuid(OTHER_USER)
        work(reports.put)

    process = context.Process(target=run)
    process.start()
    try:
        yield lambda: reports.get(timeout=PATIENCE)
    finally:
        process.kill()
        process.join()


@contextmanager
def running(binary, settings):
    with subprocess.Popen([binary, "http"], env=settings) as gateway:
        try:
            until(lambda: run(binary, settings, "console").returncode == 0, "the socket")
            yield
        finally:
            gateway.terminate()


def run(binary, settings, *command):
    return subprocess.run([binary, *command], env=settings, capture_output=True, text=True, timeout=PATIENCE)


def test_promise_7_another_user_cannot_use_the_socket(binary, settings, state):
    file = state / "gateway.sock"

    def ask_for_a_link(report):
        with socket.socket(socket.AF_UNIX) as client:
            try:
                client.connect(str(file))
            except PermissionError:
                return report("not connected")
            try:
                client.sendall(b'"sign_in_link"\n')
                report(client.recv(4096))
            except ConnectionError:
                report(b"")

    with running(binary, settings):
        with as_other_user(ask_for_a_link) as next_report:
            assert next_report() == "not connected"
        file.chmod(0o777)
        with as_other_user(ask_for_a_link) as next_report:
            assert next_report() == b""
        own_users = []
        ask_for_a_link(own_users.append)
        assert b"mcp_url" in own_users[0]


@pytest.mark.parametrize("file_is_ours", [False, True])
def test_a_socket_that_another_user_planted_is_told_nothing_and_replaced(binary, settings, state, file_is_ours):
    file = state / "gateway.sock"

    def listen(report):
        with socket.socket(socket.AF_UNIX) as server:
            server.bind(str(file))
            server.listen()
            report("listening")
            while True:
                client, _ = server.accept()
                if heard := client.recv(4096):
                    report(heard)
                    return
                report("hung up")

    with as_other_user(listen) as next_report:
        assert next_report() == "listening"
        if file_is_ours:
            os.chown(file, os.getuid(), -1)
        done = run(binary, settings, "ctl", "ble", "files")
        assert json.loads(done.stdout)["ok"] and "not this user's" in done.stderr
        assert run(binary, settings, "console").returncode == 1
        if file_is_ours:
            assert [next_report(), next_report()] == ["hung up"] * 2
        with running(binary, settings):
            assert run(binary, settings, "ctl", "ble", "files").stderr == ""
