"""Seeded advertisements of the smaller families. Bytes that no layout constrains are random."""

import struct
from base64 import urlsafe_b64encode
from functools import reduce
from operator import xor
from random import Random

from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from cryptography.hazmat.primitives.ciphers.aead import AESCCM
from switchbot.adv_parser import SUPPORTED_TYPES  # type: ignore[import-untyped]

from ble_packets import Packet

SENSORPUSH = "ef090000-11d6-42ba-93b8-9dd7ec090a"


def _company(rng: Random, id: int, data: bytes, name: str = "", uuids: tuple[int | str, ...] = ()) -> Packet:
    return Packet(rng.randbytes(6), name, {}, {id: data}, list(uuids))


def _service(rng: Random, id: int, data: bytes, name: str = "") -> Packet:
    return Packet(rng.randbytes(6), name, {id: data})


def _pack(rng: Random, layout: str, *limits: int) -> bytes:
    return struct.pack(layout, *(rng.randint(1, limit) for limit in limits))


def switchbot(rng: Random) -> Packet:
    code = rng.choice([code for code in SUPPORTED_TYPES if code not in ("H", "c", "C", "{", "[", b"\x0f")])
    code = code.encode() if isinstance(code, str) else code
    status = bytes([rng.randrange(256), rng.randint(0, 100)])
    service = code + status + rng.randbytes(6) if len(code) == 1 else b"\0" + status + code
    state = bytearray(rng.randbytes(18))
    if code in b"gGjJ":
        state[7] &= 0x80
    has_state = rng.random() < 0.8 or code not in b"dDsS"
    return Packet(rng.randbytes(6), "", {0xFD3D: service}, {0x0969: bytes(state)} if has_state else {})


def oralb(rng: Random) -> Packet:
    head = bytes([6, rng.randrange(120), 0, rng.choice([2, 3, 3, 4, 8, 9, 115]), rng.randrange(256)])
    return _company(rng, 0xDC, head + _pack(rng, "BBB", 9, 59, 11) + rng.randbytes(rng.choice([1, 3])))


def bthome_v1(rng: Random) -> Packet:
    objects = [(0x23, 2), (3, 3), (4, 4), (4, 5), (3, 6), (2, 9), (4, 10), (4, 11), (3, 12), (3, 13), (3, 18), (3, 20)]
    body = b"".join(bytes([head, id]) + rng.randbytes((head & 31) - 1) for head, id in rng.sample(objects, 3))
    packet = _service(rng, 0x181C, body)
    if rng.random() < 0.5:
        packet.key, counter = rng.randbytes(16), rng.randbytes(4)
        sealed = AESCCM(packet.key, 4).encrypt(packet.address + b"\x1e\x18" + counter, body, b"\x11")
        packet.services = {0x181E: sealed[:-4] + counter + sealed[-4:]}
    return packet


def xiaomi(rng: Random) -> Packet:
    date, unit, flags = bytes([0xEA, 7, 1, 2, 3, 4, 5]), rng.randrange(2), rng.randrange(256)
    choices = [
        (0x181D, bytes([flags & 0xB0 | unit]) + rng.randbytes(2) + date),
        (0x181B, bytes([2 | unit, flags]) + date + _pack(rng, "<HH", 2999, 40000)),
        (0xFD50, _pack(rng, ">BHxHBH", 100, 600, 65535, 100, 5000)),
    ]
    return _service(rng, *rng.choice(choices))


def leaone(rng: Random) -> Packet:
    address = rng.randbytes(6)
    data = _pack(rng, ">HHH", 65535, 32767, 65535) + bytes([rng.choice([0x20, 0x21, 0x24, 0x25, 0x30, 0x31])]) + address
    return Packet(address, companies={rng.randrange(256) << 8 | 0xC0: data})


def okok(rng: Random) -> Packet:
    """The library gives nothing for a weighing that has not settled. It leaves the last byte out of each checksum."""
    if rng.random() < 0.5:
        display = rng.randrange(3) << 1 | rng.randrange(4) << 3
        data = b"\0\1" + rng.randbytes(7) + bytes([display]) + rng.randbytes(5) + b"\0"
        return _company(rng, 0x11CA, data + bytes([reduce(xor, data, 0x11 ^ 0xCA)]) + rng.randbytes(6))
    data = rng.randbytes(6) + bytes([rng.choice([1, 5])]) + rng.randbytes(5)
    return _company(rng, 0x20CA, data + bytes([reduce(xor, data[:-1], 0x20)]) + rng.randbytes(6))


def eufy(rng: Random) -> Packet:
    model = rng.choice([9130, 9146, 9147, 9148, 9149, 9150])
    weighing = b"\xcf" + rng.randbytes(8) + bytes([rng.randrange(3)])
    if model in (9146, 9147):
        data = rng.randbytes(4) + weighing + bytes([reduce(xor, weighing)]) + rng.randbytes(3)
    elif model in (9148, 9149):
        data = rng.randbytes(6) + weighing + rng.randbytes(3)
    else:
        data = rng.randbytes(10) + bytes([rng.choice([1, 5])]) + rng.randbytes(rng.randint(7, 12))
    return _company(rng, rng.randrange(65536), data, f"eufy T{model}")


def fjaraskupan(rng: Random) -> Packet:
    return _company(rng, 0x4F48, b"ODFJAR" + _pack(rng, "B", 8) + rng.randbytes(6))


def thermobeacon(rng: Random) -> Packet:
    values = struct.pack("<HhH4x", rng.randrange(3400), rng.randint(-600, 1000), rng.randrange(1600))
    data = b"\0" + rng.randbytes(7) + values
    return _company(rng, rng.choice([16, 17, 20, 21, 24, 27, 48]), data, uuids=(0xFFF0,))


def sensorpro(rng: Random) -> Packet:
    return _company(rng, 0xAA55, bytes([1, rng.choice([1, 5]), 0xA4, 0xC1]) + rng.randbytes(13))


def sensirion(rng: Random) -> Packet:
    return _company(rng, 0x06D5, bytes([0, rng.choice([4, 6, 8])]) + _pack(rng, "<HHBBH", 9, 65535, 255, 200, 9999))


def bluemaestro(rng: Random) -> Packet:
    model = rng.choice([8, 13, 22, 23, 27, 41, 42, 43])
    rest = _pack(rng, ">B4xhHH2x", 100, 600, 1000, 11000) if model < 40 else b""
    return _company(rng, 0x0133, bytes([model]) + (rest or _pack(rng, "<B13xhhi", 100, 6000, 10000, 110000)))


def jaalee(rng: Random) -> Packet:
    address, climate, battery = rng.randbytes(6), rng.randbytes(4), _pack(rng, "B", 100)
    if rng.random() < 0.5:
        return Packet(address, services={0xF525: battery + address[::-1] + climate})
    return _company(rng, 0x004C, bytes.fromhex("0215ebefd08370a247c89837e7b5634df525") + climate + b"\xcc" + battery)


def moat(rng: Random) -> Packet:
    return _service(rng, 0x1000, rng.randbytes(18), "Moat_S2")


def sensorpush(rng: Random) -> Packet:
    model, length, service = rng.choice([(0, 5, "b0"), (4, 3, "b0"), (8, 2, "b0"), (None, 2, "a9")])
    if model is None:
        data = rng.randbytes(3) + bytes([4 | rng.randrange(4)])
    else:
        data = bytes([model]) + rng.randbytes(length + 1)
    name = "s" if model is None else ""
    return _company(rng, int.from_bytes(data[:2], "little"), data[2:], name, (SENSORPUSH + service,))


def aranet(rng: Random) -> Packet:
    head = rng.choice([b"\x21", b"\x01\x21", b"\x02\x21", b"\x03\x21"])
    values = _pack(rng, "<HHHH", 5000, 1200, 11000, 100)
    if len(head) == 1:
        return _company(rng, 0x0702, head + bytes(7) + values[:7] + _pack(rng, "<BBHHx", 100, 3, 600, 600))
    return _company(rng, 0x0702, head + bytes(6) + values + _pack(rng, "<xBBHHx", 100, 3, 600, 600))


def mopeka(rng: Random) -> Packet:
    head = bytes([rng.choice([3, 4, 5, 6, 8, 9, 10, 11, 12, 18]), rng.randrange(128)])
    return _company(rng, 0x0059, head + rng.randbytes(8), uuids=(0xFEE5,))


def tilt(rng: Random) -> Packet:
    uuid = bytes.fromhex(f"0215a495bb{rng.randint(1, 8)}0c5b14b44b5121370f02d74de")
    scale = rng.choice([1, 10])
    numbers = struct.pack(">HHx", rng.randint(32 * scale, 200 * scale), rng.randint(990 * scale, 1200 * scale))
    return _company(rng, 0x004C, uuid + numbers)


def rapt(rng: Random) -> Packet:
    values = (rng.randint(1, 2), rng.random() < 0.8, rng.uniform(-9, 9), rng.randrange(65536), rng.uniform(990, 1200))
    return _company(rng, 0x4152, b"PT" + struct.pack(">Bx?fHf6xBx", *values, rng.randint(0, 100)))


def kegtron(rng: Random) -> Packet:
    return _company(rng, 0xFFFF, rng.randbytes(6) + bytes([rng.choice([0, 1, 0x41, 0x51])]) + b"Ale".ljust(20, b"\0"))


def chefiq(rng: Random) -> Packet:
    address, probes = rng.randbytes(6), _pack(rng, "<6h", *[3000] * 6)
    status = _pack(rng, "BB", 100, 60)
    early = bytes([1, rng.choice([0x20, 0x30])]) + address + status + probes[:6]
    data = rng.choice([early, b"\1\x40" + status + probes, b"\1\x50" + probes, b"\3\x50" + address + status])
    return Packet(address, "CQ60", companies={0x05CD: data})


# Each record is a run of values, written as a width in bits and the largest value to send.
VICTRON = {
    0x01: "8:7 8:0 16:6000 16:65535 16:65535 16:5000 9:511",
    0x02: "16:65535 16:6000 16:2 16:9000 2:1 22:4194302 20:1048575 10:1000",
    0x03: "8:7 16:2 16:6000 16:65535 15:32767 11:2047",
    0x04: "8:7 8:0 16:6000 16:6000 32:2",
    0x08: "8:7 8:0 13:8191 11:2047 13:8191 11:2047 13:8191 11:2047 7:127 9:511",
    0x09: "8:7 8:1 8:0 16:2 16:2 16:6000 16:6000 32:2",
    0x0A: "8:0 16:65535 16:6000 16:65535 16:9 18:9 10:1000 20:1048575 7:127",
    0x0C: "8:7 8:0 16:65535 14:6000 2:3 19:524287 19:524287 2:2 7:127 7:100",
    0x0D: "16:1 16:6000 16:2 16:9000 2:0 22:4194302",
    0x0F: "8:7 8:0 16:6000 16:1000 16:6000 16:1000 32:2",
}


def victron(rng: Random) -> Packet:
    record = rng.choice(sorted(VICTRON))
    number = position = 0
    for item in VICTRON[record].split():
        width, largest = map(int, item.split(":"))
        # Most values are small or missing, as real ones are, since a packet of only odd ones does not prove its key.
        number |= rng.choice([largest, *(rng.randint(0, largest) >> shift for shift in (0, 4, 8))]) << position
        position += width
    # An energy meter starts with what it measures, which is never 0.
    number |= record == 0x0D
    product = b"\x89\xa3"
    if record in (0x02, 0x0D) and rng.random() < 0.5:
        # The auxiliary input is a thermometer, as it always is in a Battery Sense.
        number = number & ~(0x3FFFF << 48) | (2 << 16 | rng.randint(25000, 33000)) << 48
        product = rng.choice([product, b"\xa4\xa3"]) if record == 0x02 else product
    key, counter = rng.randbytes(16), rng.randbytes(2)
    stream = Cipher(algorithms.AES(key), modes.ECB()).encryptor().update(counter + bytes(14))
    sealed = (number ^ int.from_bytes(stream, "little")).to_bytes(16, "little")
    packet = _company(rng, 0x02E1, b"\x10\x02" + product + bytes([record]) + counter + key[:1] + sealed)
    packet.key = key
    return packet


def tags(rng: Random) -> Packet:
    parasite = bytes([0x21, 0]) + _pack(rng, ">HhHH6xH", 3300, 6000, 65535, 65535, 65535)
    climate = struct.pack("<xB4xHH12x", rng.randint(1, 15) << 4, rng.randint(2000, 10000), rng.randint(1000, 13000))
    address = rng.randbytes(6)
    jinou = _pack(rng, "BxBBB", 9, 99, 9, 100) + address
    ruuvi = bytes([rng.choice([2, 4])]) + _pack(rng, ">BBBH", 200, 255, 99, 65535)
    choices = [
        _service(rng, 0x181A, parasite),
        _service(rng, 0x2A6E, _pack(rng, "<h", 6000), rng.choice(["PUCK_T1", "C T 1"])),
        Packet(rng.randbytes(6), "PUCK_TH", {0x2A6E: _pack(rng, "<h", 6000), 0x2A6F: _pack(rng, "B", 100)}),
        _service(rng, 0xFEAA, b"\x10\0\x03ruu.vi/#" + urlsafe_b64encode(ruuvi)),
        _service(rng, 0xAA20, _pack(rng, "<4xHHH3xB8x", 6000, 10000, 5000, 100), "ECo"),
        _company(rng, 0xACC0, b"\x80" + _pack(rng, "<Hh", 100, 60) + bytes([rng.randrange(2)]) + bytes(9)),
        _company(rng, 0x06E8, b"\1\n\n" + _pack(rng, "<4xhHHHB", 6000, 10000, 5000, 2000, 5)),
        Packet(address, "", {}, {rng.randrange(2) | rng.randrange(60) << 8: jinou}, [0xAA20]),
        _company(rng, 0x9B90, climate),
        _company(rng, 0x8290, _pack(rng, "<HIHB2x", 500, 10**7, 16383, 255)),
    ]
    return rng.choice(choices)
