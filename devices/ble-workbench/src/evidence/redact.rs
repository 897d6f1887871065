//! Takes a peripheral's address out of a capture, wherever it is spelt.

use std::sync::LazyLock;

use bmahs_ble_decode::Address;
use bmahs_protocol::Fields;
use regex_lite::Regex;
use serde_json::Value;

use crate::blea::{self, is_bytes};

/// This is what BLEA calls the first device that it hides.
const TOKEN: &str = "redacted:device-1";
/// This takes the place of the address inside values. A replay has this address too, so a packet that names its
/// sender still fits it.
pub const PLACEHOLDER_ADDRESS: [u8; 6] = [0x02, 0, 0, 0, 0, 0x01];

/// This matches anyone's address, as systems and our own messages write it.
static ANY_ADDRESS: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r"(?i)([0-9a-f]{2}[:_-]){5}[0-9a-f]{2}|ble-[0-9a-f]{32}|ble-[0-9a-f]{12}").expect("a valid pattern")
});

/// A redactor has pairs of what to find and what to put in its place. The two are equally long, so layouts still hold.
pub struct Redactor {
    /// These are compared as they are.
    raw: Vec<(Vec<u8>, Vec<u8>)>,
    /// These are compared without regard to case.
    spelt: Vec<(String, String)>,
    /// These spell the last three and two bytes, with which many names end.
    endings: Vec<(String, String)>,
}

impl Redactor {
    pub fn new(address: Option<Address>) -> Self {
        let mut redactor = Self { raw: Vec::new(), spelt: Vec::new(), endings: Vec::new() };
        match address {
            Some(Address::Mac(mac)) => {
                let reversed = |bytes: [u8; 6]| bytes.into_iter().rev().collect::<Vec<_>>();
                for (from, to) in
                    [(mac.to_vec(), PLACEHOLDER_ADDRESS.to_vec()), (reversed(mac), reversed(PLACEHOLDER_ADDRESS))]
                {
                    // A System ID is the address with two bytes between its halves.
                    for gap in [&[][..], &[0xff, 0xfe], &[0xfe, 0xff], &[0, 0]] {
                        redactor.raw.push(([&from[..3], gap, &from[3..]].concat(), [&to[..3], gap, &to[3..]].concat()));
                    }
                    redactor.spelt.extend(spellings(&from, &to));
                }
                for start in [3, 4] {
                    redactor.endings.extend(spellings(&mac[start..], &PLACEHOLDER_ADDRESS[start..]));
                }
            }
            Some(Address::Platform(id)) => {
                let nil = uuid::Uuid::nil();
                redactor.spelt =
                    vec![(id.to_string(), nil.to_string()), (id.simple().to_string(), nil.simple().to_string())];
            }
            None => {}
        }
        redactor
    }

    /// Redacts an event, or a result that quotes one.
    pub fn scrub_fields(&self, fields: &mut Fields) {
        let is_attribute = fields.contains_key("uuid");
        for (mut key, mut member) in std::mem::take(fields) {
            match (&*key, &mut member) {
                ("identifier", _) => member = TOKEN.into(),
                // It may be an address in any spelling, or a name that holds one.
                ("selector", _) if !is_attribute => member = format!("id:{TOKEN}").into(),
                // They name the peripheral, and its neighbours too.
                ("details", Value::Object(details)) => details.retain(|key, _| key == "characteristic"),
                ("message", Value::String(text)) => *text = ANY_ADDRESS.replace_all(text, "(redacted)").into(),
                ("name" | "local_name", Value::String(name)) => edit_bytes(name, |bytes| self.scrub_text(bytes)),
                _ => {}
            }
            self.scrub(&mut member);
            edit_bytes(&mut key, |bytes| self.scrub_whole_address(bytes));
            fields.insert(key, member);
        }
    }

    fn scrub(&self, value: &mut Value) {
        if is_bytes(value) {
            let mut bytes = value["hex"].as_str().and_then(|text| hex::decode(text).ok()).unwrap_or_default();
            for (from, to) in &self.raw {
                replace(&mut bytes, from, to, <[u8]>::eq);
            }
            self.scrub_text(&mut bytes);
            *value = blea::bytes(&bytes);
            return;
        }
        match value {
            Value::Object(fields) => self.scrub_fields(fields),
            Value::Array(items) => {
                for item in items {
                    self.scrub(item);
                }
            }
            Value::String(text) => edit_bytes(text, |bytes| self.scrub_whole_address(bytes)),
            _ => {}
        }
    }

    fn scrub_whole_address(&self, text: &mut [u8]) {
        for (from, to) in &self.spelt {
            replace(text, from.as_bytes(), to.as_bytes(), <[u8]>::eq_ignore_ascii_case);
        }
    }

    /// Redacts a name, or a value, which may be the name or a serial number. Either may end in part of the address.
    fn scrub_text(&self, text: &mut [u8]) {
        self.scrub_whole_address(text);
        let end = text.iter().rposition(u8::is_ascii_alphanumeric).map_or(0, |last| last + 1);
        for (from, to) in &self.endings {
            let start = end.saturating_sub(from.len());
            replace(&mut text[start..end], from.as_bytes(), to.as_bytes(), <[u8]>::eq_ignore_ascii_case);
        }
    }
}

fn edit_bytes(text: &mut String, edit: impl FnOnce(&mut [u8])) {
    let mut bytes = std::mem::take(text).into_bytes();
    edit(&mut bytes);
    *text = String::from_utf8_lossy(&bytes).into();
}

fn spellings(from: &[u8], to: &[u8]) -> [(String, String); 4] {
    let spell =
        |bytes: &[u8], between| bytes.iter().map(|byte| format!("{byte:02x}")).collect::<Vec<_>>().join(between);
    ["", ":", "-", "_"].map(|between| (spell(from, between), spell(to, between)))
}

fn replace(bytes: &mut [u8], from: &[u8], to: &[u8], same: fn(&[u8], &[u8]) -> bool) {
    for end in from.len()..=bytes.len() {
        let window = &mut bytes[end - from.len()..end];
        if same(window, from) {
            window.copy_from_slice(to);
        }
    }
}
