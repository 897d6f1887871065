//! The short texts that people type: addresses, ids, UUIDs, selectors, bytes and the lines of `ble decode`.

use std::{fmt::Debug, str::FromStr};

use bmahs_ble::{Settings, radio::Passkey};
use bmahs_ble_decode::{Address, Key, Selector, brief_uuid, read_uuid};
use bmahs_ble_workbench::{decode_lines, payload::Payload, selector::PeripheralSelector};
use bmahs_protocol::{DeviceId, Dialect, Fields};

use crate::samples;

pub fn run(input: &[u8]) -> bool {
    let text = &*String::from_utf8_lossy(input);
    let id = DeviceId::from_name(text);
    assert!(id.conforms() && DeviceId::from_name(&id) == id && DeviceId::parse(&id).is_ok());
    [
        round_trips::<Address>(text),
        round_trips::<bmahs_protocol::Address>(text),
        round_trips::<Selector>(text),
        text.parse::<PeripheralSelector>().is_ok_and(|wanted| wanted.to_string().parse::<PeripheralSelector>().is_ok()),
        dialect(text),
        uuid(text),
        passkey(text),
        text.parse::<Key>().is_ok(),
        bytes(text),
        decoded(input),
    ]
    .contains(&true)
}

fn round_trips<T: FromStr<Err: Debug> + ToString + PartialEq + Debug>(text: &str) -> bool {
    let Ok(value) = text.parse::<T>() else { return false };
    assert_eq!(value.to_string().parse::<T>().unwrap(), value);
    true
}

fn dialect(text: &str) -> bool {
    let Ok(dialect) = text.parse::<Dialect>() else { return false };
    assert_eq!(dialect.label().parse(), Ok(dialect));
    true
}

fn uuid(text: &str) -> bool {
    let Ok(uuid) = read_uuid(text) else { return false };
    assert_eq!(read_uuid(&brief_uuid(uuid)), Ok(uuid));
    true
}

fn passkey(text: &str) -> bool {
    let Ok(passkey) = text.parse::<Passkey>() else { return false };
    assert!(passkey.expose() <= 999_999);
    true
}

/// Checks that each byte that would be written stands in the text, as two digits side by side.
fn bytes(text: &str) -> bool {
    let Ok(bytes) = (Payload { hex: Some(text.into()), ..Payload::default() }).bytes() else { return false };
    assert!((1..=512).contains(&bytes.len()));
    assert!(bytes.iter().all(|byte| text.to_ascii_lowercase().contains(&format!("{byte:02x}"))));
    true
}

/// Checks that each line that is not blank gets one answer.
fn decoded(input: &[u8]) -> bool {
    let mut output = Vec::new();
    decode_lines(input, &mut output, &Settings::default()).unwrap();
    let is_blank = |line: &[u8]| line.strip_prefix("\u{feff}".as_bytes()).unwrap_or(line).trim_ascii().is_empty();
    let answers: Vec<Fields> =
        str::from_utf8(&output).unwrap().lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    assert_eq!(answers.len(), input.split(|byte| *byte == b'\n').filter(|line| !is_blank(line)).count());
    assert!(answers.iter().all(|answer| answer.contains_key("readings") != answer.contains_key("error")));
    answers.iter().any(|answer| answer.contains_key("readings"))
}

pub fn seeds() -> Vec<Vec<u8>> {
    samples::lines(include_str!("../seeds/names.txt"))
}
