"""More devices than descriptors, and more datagrams than are read one by one."""

import subprocess
import time

import pytest

from harness import until
from harness.client import Gateway
from harness.crowd import Crowd, confined, dim_all


@pytest.mark.parametrize("static", [False, True])
def test_more_devices_than_descriptors_all_obey(binary, network, static):
    crowd = Crowd(network, 300)
    settings = {"BMAHS_STATIC_DEVICES": crowd.addresses(), "BMAHS_DISCOVERY": "off"} if static else {}
    gateway = Gateway(crowd.near, binary, settings, preexec_fn=confined(128), stderr=subprocess.PIPE)
    crowd.await_all(gateway)
    dim_all(gateway, crowd.ids)
    assert gateway.close() == 0
    assert b"Too many open files" not in gateway.process.stderr.read()


def test_promise_10_no_announce_in_a_steady_stream_is_lost(gateway, lan):
    ghost = lan.device("ghost")
    ghost.stop()
    for number in range(150):
        ghost.announce(id=f"ghost-{number}")
        time.sleep(0.001)
    until(lambda: gateway.ok("bmahs_devices", limit=1, detail=True)["total"] == 150, "every announce")
