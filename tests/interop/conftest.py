import os
from pathlib import Path

import pytest

from harness import clean_env
from harness.client import Gateway
from harness.lan import Lan
from harness.network import Network

# Whoever is not root runs these tests in a user namespace, which has one user.
IS_ROOT = Path("/proc/self/uid_map").read_text().split()[2] != "1"
# The tests with each of these markers need something from outside the repository, which the variable names.
NEEDS_VARIABLE = {
    "ble_vectors": "BMAHS_BLE_VECTORS",
    "ble_breadth": "BMAHS_BLE_BREADTH",
    "esphome": "BMAHS_ESPHOME_RIG",
}


def pytest_report_header(config):
    lines = [f"binary: {os.environ.get('BMAHS_MCP')}"]
    if config.option.markexpr == "not heavy":
        lines.append("tests marked heavy are deselected: run them with -m heavy")
    for marker, variable in NEEDS_VARIABLE.items():
        if not os.environ.get(variable):
            lines.append(f"{variable} is not set: tests marked {marker} are deselected")
    if not IS_ROOT:
        lines.append("not run as root: tests marked needs_root are deselected")
    return lines


def pytest_collection_modifyitems(config, items):
    is_given = {marker: os.environ.get(variable) for marker, variable in NEEDS_VARIABLE.items()}
    for marker, can_run in (is_given | {"needs_root": IS_ROOT}).items():
        if not can_run:
            config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker(marker)])
            items[:] = [item for item in items if not item.get_closest_marker(marker)]


@pytest.fixture(scope="session")
def binary():
    """The bmahs-mcp under test."""
    return Path(os.environ["BMAHS_MCP"])


@pytest.fixture
def env(tmp_path):
    """The environment for a process started outside a namespace, where it must not multicast."""
    return clean_env(tmp_path, BMAHS_DISCOVERY="off")


@pytest.fixture
def network(tmp_path):
    # A namespace does not hide the machine's Bluetooth adapter.
    with Network(tmp_path, BMAHS_BLE="off") as network:
        yield network


@pytest.fixture(scope="module")
def module_network(tmp_path_factory):
    """For devices that are slow to start, and that a module's tests can share."""
    with Network(tmp_path_factory.mktemp("network"), BMAHS_BLE="off") as network:
        yield network


@pytest.fixture
def hosts(network):
    return network.pair()


@pytest.fixture
def near(hosts):
    """The machine that runs the gateway."""
    return hosts[0]


@pytest.fixture
def far(hosts):
    """The machine at the other end of the cable."""
    return hosts[1]


@pytest.fixture
def lan(far):
    return Lan(far)


@pytest.fixture
def gateway(binary, near, lan):
    """`serve` with default settings, once it has joined the group."""
    gateway = Gateway(near, binary)
    lan.hear(kind="query")
    return gateway
