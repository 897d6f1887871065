//! Xiaomi's MiBeacon, versions 2 to 5: a header that names the product, then objects of id, length and value.

mod buttons;
mod objects;
mod products;

use super::{Counter, DecodeError, Frame, Input, Outcome, Packet, Role, SENSOR, bytes_at, cipher, reversed};

pub fn find(data: &[u8]) -> Option<Frame<'_>> {
    let header = Header::parse(data)?;
    let has_objects = header.control & HAS_OBJECTS != 0;
    let (model, kind) = match products::describe(header.product) {
        Some((model, kind)) => (format!("Xiaomi {model}"), kind),
        // Without objects it is more likely a phone or an appliance than a sensor.
        None if !has_objects => return None,
        None => (format!("Xiaomi product {:#06x}", header.product), SENSOR),
    };
    let frame = Frame { address: header.address, ..Frame::new("mibeacon", model, kind, data, decode) };
    if !has_objects {
        return Some(Frame { role: Role::Idle, ..frame });
    }
    Some(frame.encrypted(header.control & ENCRYPTED != 0))
}

const ENCRYPTED: u16 = 0x08;
const HAS_ADDRESS: u16 = 0x10;
const HAS_CAPABILITY: u16 = 0x20;
const HAS_OBJECTS: u16 = 0x40;
const MESH: u16 = 0x80;

struct Header<'a> {
    control: u16,
    product: u16,
    frame_counter: u8,
    address: Option<[u8; 6]>,
    body: &'a [u8],
}

impl<'a> Header<'a> {
    fn parse(data: &'a [u8]) -> Option<Self> {
        let (&[c0, c1, p0, p1, frame_counter], mut body) = data.split_first_chunk()?;
        let control = u16::from_le_bytes([c0, c1]);
        if version(control) < 2 || control & MESH != 0 {
            return None;
        }
        let mut address = None;
        if control & HAS_ADDRESS != 0 {
            address = Some(reversed(body.split_off(..6)?.try_into().ok()?));
        }
        // One bit of the capability announces a further byte.
        if control & HAS_CAPABILITY != 0 {
            let capability = body.split_off_first()?;
            if capability & 0x20 != 0 {
                body.split_off_first()?;
            }
        }
        Some(Self { control, product: u16::from_le_bytes([p0, p1]), frame_counter, address, body })
    }
}

fn decode(input: &Input, packet: &mut Packet) -> Outcome {
    let header = Header::parse(input.data).ok_or(DecodeError::Truncated)?;
    if header.address.is_some_and(|stated| Some(stated) != input.address) {
        return Err(DecodeError::Malformed("the packet carries another device's address"));
    }
    packet.sequence = Some(header.frame_counter.into());
    if header.control & ENCRYPTED == 0 {
        return decode_objects(header.product, header.body, packet);
    }
    let address = reversed(input.address.ok_or(DecodeError::NeedsAddress)?);
    let is_legacy = version(header.control) < 4;
    let (rest, tag) = split_tail(header.body, if is_legacy { 1 } else { 4 })?;
    let (ciphertext, extension) = split_tail(rest, 3)?;
    let counter = u32::from_le_bytes([header.frame_counter, extension[0], extension[1], extension[2]]);
    let plaintext = if is_legacy {
        packet.sequence = Some(counter);
        let nonce = [&input.data[..5], extension, &address[..5]].concat();
        decrypt_legacy(input.key, &nonce, ciphertext)?
    } else {
        packet.counter = Some(Counter::Word(counter));
        let nonce = [&address, &input.data[2..5], extension].concat();
        cipher::decrypt(input.key, &nonce, &[0x11], ciphertext, tag)?
    };
    decode_objects(header.product, &plaintext, packet)
}

fn version(control: u16) -> u16 {
    control >> 12
}

/// Decrypts the payload of version 2 or 3, whose key may have only 12 bytes.
fn decrypt_legacy(key: &[u8], nonce: &[u8], ciphertext: &[u8]) -> Outcome<Vec<u8>> {
    let full_key = match key.split_at_checked(6) {
        Some((front, back)) if back.len() == 6 => [front, &[0x8d, 0x3d, 0x3c, 0x97], back].concat(),
        _ => key.to_vec(),
    };
    let plaintext = cipher::decrypt_unchecked(&full_key, nonce, ciphertext)?;
    // With no tag to check, only the shape shows a wrong key: one object, of an early id, that fills the payload.
    let [_, group, length] = bytes_at(&plaintext, 0)?;
    if !matches!(group, 0x00 | 0x10) || usize::from(length) + 3 != plaintext.len() {
        return Err(DecodeError::WrongKey);
    }
    Ok(plaintext)
}

/// Splits off the last `length` bytes.
fn split_tail(data: &[u8], length: usize) -> Outcome<(&[u8], &[u8])> {
    Ok(data.split_at(data.len().checked_sub(length).ok_or(DecodeError::Truncated)?))
}

/// Decodes every whole object, and fails if there is none.
fn decode_objects(product: u16, data: &[u8], packet: &mut Packet) -> Outcome {
    let mut rest = data;
    while let [low, high, length, tail @ ..] = rest
        && let Some((value, tail)) = tail.split_at_checked((*length).into())
    {
        let id = u16::from_le_bytes([*low, *high]);
        objects::decode(product, id, value, &mut packet.decoded)?;
        buttons::decode(product, id, value, &mut packet.decoded);
        rest = tail;
    }
    if rest.len() == data.len() { Err(DecodeError::Truncated) } else { Ok(()) }
}
