//! iBeacon and Eddystone.

use uuid::Uuid;

use super::{DecodeError, Decoder, Field, Frame, Input, Outcome, Packet, Role, Type::*, bytes_at, temperature};

pub fn ibeacon(data: &[u8]) -> Option<Frame<'_>> {
    let body = data.strip_prefix(&[0x02, 0x15])?;
    // Every Govee sensor also sends one with this UUID, to wake the maker's app.
    if body.len() < 21 || body.starts_with(b"INTELLI_ROCKS") {
        return None;
    }
    Some(frame("ibeacon", "iBeacon", body, decode_ibeacon))
}

pub fn eddystone(data: &[u8]) -> Option<Frame<'_>> {
    // Trackers share the UUID, with other frame types.
    let decoder: Decoder = match data {
        [0x00, ..] => |input, packet| packet.decoded.put_fields(UID, input.data),
        [0x10, ..] => decode_url,
        [0x20, 0, ..] => |input, packet| packet.decoded.put_fields(TELEMETRY, input.data),
        [0x30, ..] => |input, packet| packet.decoded.put_fields(EPHEMERAL, input.data),
        _ => return None,
    };
    Some(frame("eddystone", "Eddystone beacon", data, decoder))
}

const IBEACON: &[Field] = &[
    Field::new("major", 16, U16, "").big_endian(),
    Field::new("minor", 18, U16, "").big_endian(),
    Field::new("measured_power", 20, I8, "dBm"),
];

const TX_POWER: Field = Field::new("tx_power", 1, I8, "dBm");
const UID: &[Field] =
    &[Field::new("namespace", 2, Hex, "").length(10), Field::new("instance", 12, Hex, "").length(6), TX_POWER];
const EPHEMERAL: &[Field] = &[Field::new("ephemeral_id", 2, Hex, "").length(8), TX_POWER];

const TELEMETRY: &[Field] = &[
    Field::new("voltage", 2, U16, "V").big_endian().scale(0.001).unavailable(0),
    temperature(4, 1.0 / 256.0).big_endian().unavailable(0x8000),
    Field::new("advertisement_count", 6, U32, "").big_endian(),
    Field::new("uptime", 10, U32, "s").big_endian().scale(0.1),
];

fn frame<'a>(format: &'static str, model: &'static str, data: &'a [u8], decoder: Decoder) -> Frame<'a> {
    Frame { role: Role::Beacon, ..Frame::new(format, model, "beacon", data, decoder) }
}

fn decode_ibeacon(input: &Input, packet: &mut Packet) -> Outcome {
    packet.decoded.set("uuid", Uuid::from_bytes(bytes_at(input.data, 0)?).to_string(), "");
    packet.decoded.put_fields(IBEACON, input.data)
}

fn decode_url(input: &Input, packet: &mut Packet) -> Outcome {
    const SCHEMES: [&str; 4] = ["http://www.", "https://www.", "http://", "https://"];
    const ENDINGS: [&str; 7] = [".com", ".org", ".edu", ".net", ".info", ".biz", ".gov"];
    const RESERVED: DecodeError = DecodeError::Malformed("the URL holds a reserved code");

    let [_, _, scheme, encoded @ ..] = input.data else { return Err(DecodeError::Truncated) };
    let mut url = SCHEMES.get(usize::from(*scheme)).ok_or(RESERVED)?.to_string();
    for &code in encoded {
        match usize::from(code) {
            index @ 0..7 => url.extend([ENDINGS[index], "/"]),
            index @ 7..14 => url.push_str(ENDINGS[index - 7]),
            _ if code.is_ascii_graphic() => url.push(code.into()),
            _ => return Err(RESERVED),
        }
    }
    packet.decoded.set("url", url, "");
    packet.decoded.put_fields(&[TX_POWER], input.data)
}
