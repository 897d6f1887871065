"""Seeded advertisements in each maker's format, with values that a working sensor could send."""

import binascii
import struct
from dataclasses import dataclass, field
from random import Random

from bthome_ble.const import MEAS_TYPES
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from cryptography.hazmat.primitives.ciphers.aead import AESCCM


@dataclass
class Packet:
    address: bytes
    name: str = ""
    services: dict[int, bytes] = field(default_factory=dict)
    companies: dict[int, bytes] = field(default_factory=dict)
    uuids: list[int | str] = field(default_factory=list)
    key: bytes | None = None

    def line(self) -> dict[str, object]:
        """The input of `ble decode`."""
        return {
            "address": self.address.hex(":"),
            "local_name": self.name,
            "service_uuids": [uuid if isinstance(uuid, str) else f"{uuid:04x}" for uuid in self.uuids],
            "service_data": {f"{uuid:04x}": data.hex() for uuid, data in self.services.items()},
            "manufacturer_data": {f"{company:#06x}": data.hex() for company, data in self.companies.items()},
            "key": self.key.hex() if self.key else None,
        }


def bthome(rng: Random) -> Packet:
    """Any object id that bthome-ble knows, so that one which it learns later fails here."""
    # bthome-ble lets two objects of one name overwrite each other unless their units match too.
    by_name = {_bthome_name(id): id for id in rng.sample(sorted(MEAS_TYPES), rng.randint(1, 5))}
    ids = sorted(id for id in by_name.values() for _ in range(1 if id == 0 else rng.choice([1, 1, 1, 2, 3])))
    body = b"".join(bytes([id]) + _bthome_value(rng, id) for id in ids)
    packet = Packet(rng.randbytes(6))
    info = 0x40 | rng.randrange(8)
    if info & 1:
        packet.key, counter = rng.randbytes(16), rng.randbytes(4)
        sealed = AESCCM(packet.key, 4).encrypt(packet.address + bytes([0xD2, 0xFC, info]) + counter, body, None)
        body = sealed[:-4] + counter + sealed[-4:]
    packet.services[0xFCD2] = bytes([info]) + (packet.address[::-1] if info & 2 else b"") + body
    return packet


def _bthome_name(id: int) -> str:
    kind = MEAS_TYPES[id].meas_format
    return str(getattr(kind, "device_class", kind))


def _bthome_value(rng: Random, id: int) -> bytes:
    if id in (0x53, 0x54):
        text = "".join(rng.choices("az09 é温", k=rng.randint(1, 6))).encode()
        return bytes([len(text)]) + text
    if id == 0x3A:
        return bytes([rng.choice([0, 1, 2, 3, 4, 5, 6, 0x80, 0x81])])
    if id == 0x3B:
        length = rng.randrange(3)
        return bytes([length, rng.randrange(5)]) + rng.randbytes(length)
    if id == 0x3C:
        return bytes([rng.randrange(3), rng.randrange(256)])
    if 0x15 <= id <= 0x2D or id in (0x0F, 0x10, 0x11):
        return bytes([rng.randrange(2)])
    return rng.randbytes(MEAS_TYPES[id].data_length)


def xiaomi(rng: Random) -> Packet:
    product, id, value = _xiaomi_object(rng)
    body = struct.pack("<HB", id, len(value)) + value
    packet = Packet(rng.randbytes(6))
    address, extension = packet.address[::-1], rng.randbytes(3)
    # Only the early objects were ever sent with the early cipher.
    version = rng.choice([2, 3, 4, 5] if id < 0x2000 else [4, 5])
    control = version << 12 | 0x40 | rng.randrange(8) << 3
    head = struct.pack("<HHB", control, product, rng.randrange(256))
    if control & 0x08 and version >= 4:
        packet.key = rng.randbytes(16)
        sealed = AESCCM(packet.key, 4).encrypt(address + head[2:] + extension, body, b"\x11")
        body = sealed[:-4] + extension + sealed[-4:]
    elif control & 0x08:
        packet.key = rng.randbytes(12)
        key = packet.key[:6] + bytes.fromhex("8d3d3c97") + packet.key[6:]
        body = AESCCM(key, 4).encrypt(head + extension + address[:5], body, b"\x11")[:-4] + extension + b"\0"
    capability = rng.choice([b"\x08", b"\x28\x01"]) if control & 0x20 else b""
    packet.services[0xFE95] = head + (address if control & 0x10 else b"") + capability + body
    return packet


def _xiaomi_object(rng: Random) -> tuple[int, int, bytes]:
    def byte(low: int, high: int) -> bytes:
        return bytes([rng.randint(low, high)])

    def little(high: int, size: int) -> bytes:
        return rng.randint(0, high).to_bytes(size, "little")

    def single(low: int, high: int) -> bytes:
        return struct.pack("<f", rng.randint(low * 10, high * 10) / 10)

    temperature, humidity = struct.pack("<h", rng.randint(-400, 850)), little(1000, 2)
    choices: list[tuple[list[int], list[int], bytes]] = [
        ([0x01AA], [0x1004], temperature),
        ([0x01AA, 0x055B, 0x0387], [0x1006], humidity),
        ([0x01AA], [0x100D], temperature + humidity),
        ([0x0391], [0x000A], struct.pack("<h", rng.randint(3000, 4200))),
        ([0x0083], [0x1005], byte(0, 1) + byte(0, 100)),
        ([0x0098], [0x1007], rng.randbytes(3)),
        ([0x098B, 0x07F6], [0x1007], rng.choice([b"\x01\0\0", b"\x64\0\0"])),
        ([0x0A83, 0x0A8D, 0x07F6], [0x000F], little(300, 3)),
        ([0x0098], [0x1008, 0x100A, 0x1013, 0x4802, 0x4803, 0x4C02, 0x4C03, 0x5003, 0x4851, 0x4852], byte(0, 100)),
        ([0x02DF], [0x1009, 0x1010], rng.randbytes(2)),
        ([0x0863], [0x1012, 0x1014, 0x1015, 0x1018, 0x101B, 0x4806, 0x483C, 0x4A01, 0x4E01, 0x480C], byte(0, 1)),
        ([0x0A8D], [0x1017, 0x483D, 0x483E], little(60, 4)),
        ([0x2AEB], [0x4818], little(60, 2)),
        ([0x098B], [0x1019, 0x0008, 0x0003], byte(0, 1)),
        ([0x1889], [0x4804, 0x4A12, 0x1019], byte(1, 2)),
        ([0x1889], [0x4A0F, 0x4A13, 0x4A1A], b"\x01"),
        ([0x069E], [0x0007], byte(0, 5) + bytes(4)),
        ([0x09B0], [0x100F], byte(0, 1)),
        ([0x2832], [0x5810, 0x6461], byte(0, 1)),
        ([0x4683, 0x50FB], [0x484E], byte(0, 2)),
        ([0x0489], [0x0010], byte(0, 1) + byte(0, 100)),
        ([0x0806], [0x3003], byte(0, 1) + little(10**9, 4) + byte(0, 100)),
        ([0x2832], [0x4801, 0x4C01], single(-40, 85)),
        ([0x2832], [0x4805, 0x4808, 0x4A08, 0x4C08], single(0, 100)),
        ([0x45C9], [0x4E16], byte(0, 9) + struct.pack("<II", rng.randint(1, 15000), 0)),
        ([0x30D9], [0x6E16], byte(0, 9) + struct.pack("<II", rng.randrange(1 << 18, 1 << 32) | 1, 0)),
        ([0x07BF, 0x0A8D, 0x1568], [0x1001], b"\0\0" + byte(0, 2)),
        ([0x0153, 0x068E, 0x04E6, 0x03BF, 0x0DFD], [0x1001], byte(2, 5) + b"\0" + byte(0, 2)),
        ([0x068E, 0x04E6, 0x03BF, 0x0DFD, 0x1569, 0x04E1], [0x1001], byte(0, 1) + b"\0" + byte(0, 2)),
        ([0x03B6], [0x1001], byte(0, 1) + byte(1, 255) + b"\x03"),
        ([0x03B6], [0x1001], rng.choice([b"\0" + byte(1, 255), byte(1, 255) + b"\0"]) + b"\x04"),
        ([0x5968, 0x38BB], [0x4A0C, 0x4A0D, 0x4A0E], byte(0, 1)),
        ([0x1949, 0x2387], [0x4E0C, 0x4E0D, 0x4E0E], byte(1, 3)),
        ([0x1C10], [0x4E0C], rng.choice([b"\x01", b"\x08", b"\x0f"])),
        ([0x3A61, 0x3E17, 0x520B], [0x560C, 0x560D, 0x560E], byte(1, 4)),
    ]
    products, ids, value = rng.choice(choices)
    return rng.choice(products), rng.choice(ids), value


def govee(rng: Random) -> Packet:
    # Some temperatures are out of range, and some packets have the fault bit.
    tenths, permille, battery = rng.randint(-450, 1050), rng.randrange(1000), rng.randint(0, 100)
    packed = (abs(tenths) * 1000 + permille | (tenths < 0) << 23).to_bytes(3)
    status = bytes([battery | (rng.random() < 0.1) << 7])
    plain = struct.pack("<hHB", rng.randint(-4000, 8000), rng.randint(0, 10000), battery)
    air = (rng.randint(0, 400) * 10**6 + rng.randrange(10**6) | rng.randrange(2) << 31).to_bytes(4)
    probes = [struct.pack(">HH", rng.randrange(30000), rng.randrange(30000)) for _ in range(2)]
    pair = bytes(6) + bytes([rng.choice([0x01, 0x42, 0x81, 0xC2]), 0])
    choices: list[tuple[str, int, bytes]] = [
        ("5072 5075 5129", 0xEC88, b"\0" + packed + status + b"\0"),
        ("5100 5101 5102 5103 5104 5105 5110 5174 5177", 1, b"\1\1" + packed + status),
        ("5108", 1, b"\1\1" + packed + status + bytes(2)),
        ("5074", 0xEC88, b"\0" + plain + b"\2"),
        ("5051 5052 5071", 0xEC88, b"\0" + plain + bytes(3)),
        ("5179", 0x8801, b"\xec\0\1\1" + plain),
        ("5112", 1, b"\1\1" + packed + status + bytes([0, rng.choice([0x41, 0x82])])),
        ("5178", 1, bytes([1, 1, rng.randrange(2)]) + packed + status + bytes(2)),
        ("5106", 1, b"\1\1" + air),
        ("5140", 1, b"\1\1" + packed + rng.randbytes(2) + b"\0"),
        ("5127", 0x8803, bytes([0xEC, 0, 1, 1, rng.randrange(2), rng.choice([0x01, 0x11])])),
        ("5181 5183", 0x1234, pair + probes[0] + bytes(2)),
        ("5182 5184", 0x1234, pair + probes[0] + b"\0" + probes[1]),
        ("5185 5198", 0x1234, pair + probes[0] + bytes(2) + probes[1] + bytes(2)),
        ("5191", 0x1234, pair + probes[0] + bytes(2) + probes[1] + bytes(2)),
        ("5055", 0x1234, bytes([0, 0, battery, rng.randrange(192), 0]) + struct.pack("<h5xh6x", tenths, permille)),
        ("", 0xEF88, _govee_triggered(rng, battery)),
    ]
    models, company, data = rng.choice(choices)
    model = rng.choice(models.split(" "))
    return Packet(rng.randbytes(6), f"GVH{model}_0000", {}, {company: data}, [0x5550] if model == "5055" else [])


def _govee_triggered(rng: Random, battery: int) -> bytes:
    time = rng.randbytes(4)
    model = rng.choice([2, 3, 8, 9, 10, 11, 13])
    # The remotes send the number of one of their buttons.
    states = {8: range(1), 10: range(6), 11: range(2)}.get(model, [0, 1, 2, 0x10, 0x11])
    plain = bytes([1, 0, model, 0, battery, rng.choice(states)]) + bytes(10)
    block = Cipher(algorithms.AES((time + bytes(12))[::-1]), modes.ECB()).encryptor().update(plain[::-1])[::-1]
    return rng.randbytes(2) + time + block + binascii.crc_hqx(block, 0x1D0F).to_bytes(2)


def ruuvi(rng: Random) -> Packet:
    format, length = rng.choice([(3, 14), (5, 24), (6, 20), (0xE1, 40)])
    data = bytearray([format]) + rng.randbytes(length - 1)
    # "Not available" in one of the first fields.
    if format != 3 and rng.random() < 0.3:
        offset = rng.choice([1, 3, 5])
        data[offset : offset + 2] = b"\x80\0" if offset == 1 else b"\xff\xff"
    # ruuvitag-ble reports this marker as a count.
    if format == 5:
        data[15] %= 255
    return Packet(rng.randbytes(6), companies={0x0499: bytes(data)})


def inkbird(rng: Random) -> Packet:
    tenths, permille, battery = rng.randint(-400, 600), rng.randint(1, 1000), rng.randint(0, 100)
    probes = [rng.randint(0, 3000) for _ in range(rng.choice([1, 2, 4, 6]))]
    air = struct.pack(">BhHHx", rng.choice([0, 2]), tenths, permille, rng.randint(400, 5000))
    names, data = rng.choice(
        [
            ("sps tps", struct.pack("<hH3xBx", tenths * 10 + 3, permille * 10, battery)),
            ("IBS-P02B ITH-11-B ITH-13-B ITH-21-B", b"I$" + struct.pack("<4xhHB7x", tenths, permille, battery)),
            ("iBBQ xBBQ", bytes(10) + struct.pack(f"<{len(probes)}h", *probes)),
            ("Ink@IAM-T2", b"T2\0b" + bytes(5) + air),
        ]
    )
    return _in_company_id(rng, names, data)


def thermopro(rng: Random) -> Packet:
    probe, millivolts = rng.randrange(2), rng.randint(2000, 2800)
    floats = [rng.uniform(90, 260) for _ in range(3)]
    names, data = rng.choice(
        [
            ("TP357 TP358 TP393", struct.pack("<BhBBx", 0xC2, rng.randint(-200, 600), rng.randint(10, 99), 2)),
            ("TP960R TP962R TP970R", struct.pack("<BHHH", probe, rng.randint(0, 130), millivolts, rng.randint(0, 330))),
            ("TP972S", struct.pack("<BHHfff6x", probe, 86 + 9 * rng.randrange(50), millivolts, *floats)),
        ]
    )
    return _in_company_id(rng, names, data)


def _in_company_id(rng: Random, names: str, data: bytes) -> Packet:
    return Packet(rng.randbytes(6), rng.choice(names.split()), {}, {int.from_bytes(data[:2], "little"): data[2:]})


def qingping(rng: Random) -> Packet:
    records = {
        0x01: struct.pack("<hH", rng.randint(-400, 850), rng.randint(0, 1000)),
        0x02: bytes([rng.randint(0, 100)]),
        0x04: bytes([rng.randrange(3)]),
        0x07: struct.pack("<H", rng.randint(3000, 11000)),
        rng.choice([0x08, 0x09]): bytes([rng.randrange(2)]) + rng.randbytes(3),
        0x11: bytes([rng.randrange(2)]),
        0x12: struct.pack("<HH", rng.randrange(1000), rng.randrange(1000)),
        0x13: struct.pack("<H", rng.randint(400, 9999)),
        0x15: struct.pack("<H", rng.randrange(500)),
        0x19: bytes([rng.randint(30, 120)]),
    }
    body = b"".join(bytes([id, len(value)]) + value for id, value in rng.sample(sorted(records.items()), 3))
    address = rng.randbytes(6)
    head = bytes([rng.choice([0x08, 0x48]), rng.choice([0x01, 0x04, 0x0E, 0x12, 0x33, 0x52])])
    return Packet(address, services={0xFDCD: head + address[::-1] + body})


def switchbot(rng: Random) -> Packet:
    address, battery = rng.randbytes(6), bytes([0, rng.randint(0, 100)])
    climate = bytes([rng.randrange(16) << 4 | rng.randrange(10), rng.randrange(256), rng.randint(1, 99) | 0x80])
    models, service, extra = rng.choice(
        [
            (b"TtIi", battery + climate, b""),
            (b"Ww4\x14", battery, bytes(2) + climate + bytes(1)),
            (b"5\x15", battery, bytes(2) + climate + bytes(2) + rng.randint(400, 9999).to_bytes(2) + bytes(1)),
            (b"Vv%\x05", bytes(1), bytes(7) + climate + bytes(1)),
            (b"\0", bytes.fromhex("0064 0010b940"), bytes(7) + climate + bytes(2)),
        ]
    )
    return Packet(address, "", {0xFD3D: bytes([rng.choice(models)]) + service}, {0x0969: address + extra})


def switchbot_motor(rng: Random) -> Packet:
    """A Bot or a Curtain. Each of its entries has a state of its own, as entries that linger do."""

    def motion() -> bytes:
        return bytes([rng.randint(0, 100) | rng.randrange(2) << 7, rng.randrange(256), 4])

    def state(model: int) -> bytes:
        return bytes([model, rng.randrange(256), rng.randint(0, 100)]) + (b"" if model == ord("H") else motion())

    packet, model = Packet(rng.randbytes(6)), rng.choice(b"HcC{")
    for uuid in rng.choice([[0xFD3D], [0x0D00, 0xFD3D]] + ([] if model == ord("{") else [[0x0D00]])):
        packet.services[uuid] = state(model)
    if model != ord("H") and rng.random() < 0.5:
        battery = bytes([0, rng.randint(0, 100)]) if model == ord("{") else b""
        packet.companies[0x0969] = packet.address + bytes(2) + motion() + battery
    return packet
