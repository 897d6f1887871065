"""`bmahs-mcp ble proxy list`, against the mDNS records of python-zeroconf."""

import json
import socket
import threading

from zeroconf import ServiceInfo, Zeroconf

from harness import until

SERVICE = "_esphomelib._tcp.local."
SUBSCRIBE = 66


def message_ids(plaintext):
    while plaintext:
        yield plaintext[2]
        plaintext = plaintext[3 + plaintext[1] :]


def test_a_node_is_found_and_asked_what_it_is_but_not_subscribed_to(binary, near, far):
    server = far.socket(socket.AF_INET, socket.SOCK_STREAM)
    server.bind((far.address, 6053))
    server.listen()
    received = []

    def answer():
        with server.accept()[0] as client:
            # These are its hello, what it is (a proxy that only listens), and nothing more.
            info = b"\x1a\x0c020000000001\x78\x21"
            client.sendall(b"\x00\x04\x02\x08\x01\x10\x0a" + bytes([0, len(info), 10]) + info)
            received.append(client.makefile("rb").read())

    threading.Thread(target=answer, daemon=True).start()
    zeroconf = far.cleanup.enter_context(far.inside(lambda: Zeroconf([far.address])))
    text = {"mac": "020000000001", "friendly_name": "Shed proxy"}
    record = ServiceInfo(SERVICE, f"shed.{SERVICE}", 6053, properties=text, parsed_addresses=[far.address])
    zeroconf.register_service(record, cooperating_responders=True)

    [found] = json.loads(near.run(binary, "ble", "proxy", "list", "--json").stdout)["proxies"]
    expected = {"address": f"{far.address}:6053", "name": "Shed proxy", "added": False, "is_proxy": True, "slots": 0}
    assert expected.items() <= found.items()
    asked = list(message_ids(until(lambda: received, "the command to hang up")[0]))
    assert asked
    assert SUBSCRIBE not in asked
