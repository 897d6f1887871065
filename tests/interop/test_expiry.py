"""The list is true after a power cut. The shortest expiry is a minute, so this file is run beside the others."""

import time

from harness import PATIENCE, until
from harness.client import Gateway

EXPIRY = 60


def test_a_silent_device_expires_and_its_twin_gets_the_id(binary, near, lan):
    static, slow, first, twin = (lan.device(device_id) for device_id in ("static", "slow", "lamp", "lamp"))
    gateway = Gateway(near, binary, {"BMAHS_STATIC_DEVICES": static.control})
    lan.hear(kind="query")
    for device, heartbeat in ((static, 5), (slow, 150), (first, 5)):
        device.announce(hb=heartbeat)
        gateway.await_tool(f"{device.id}__on")
    twin.announce(hb=5)
    gateway.await_device("lamp", id_conflict=True)
    first.stop()

    def inherited():
        time.sleep(1)
        twin.announce(hb=5)
        return gateway.devices().get("lamp", {}).get("control") == twin.control

    until(inherited, "the twin to get the id", EXPIRY + PATIENCE)
    gateway.await_device("lamp", id_conflict=False, ops_ready=True)
    assert gateway.devices().keys() == {"static", "slow", "lamp"}
    gateway.ok("lamp__on")
    assert (first.controls, twin.controls) == ([], ["on"])
