//! Keeps a peripheral's key out of whatever its script says.

use base64::{
    Engine,
    engine::general_purpose::{STANDARD_NO_PAD, URL_SAFE_NO_PAD},
};
use regex_lite::Regex;
use serde_json::Value;

const HIDDEN: &str = "[hidden]";
/// A message is searched this far. That is well past where it will be cut, so the cut cannot leave part of a key.
const MAX_MESSAGE_CHARS: usize = 8192;
/// Fewer bytes of a key than this could be ordinary text.
const MIN_PARTIAL_KEY_SIZE: usize = 4;

/// Recognises one key in the usual encodings: bytes, hex, decimal numbers and base64, in either byte order.
///
/// It guards against a careless script. One that sets out to disguise the key can do so.
pub struct KeyMask {
    byte_orders: [Vec<u8>; 2],
    spellings: Regex,
}

impl KeyMask {
    pub fn new(key: &[u8]) -> Self {
        let byte_orders = [key.to_vec(), key.iter().rev().copied().collect()];
        let mut spellings = Vec::new();
        for bytes in &byte_orders {
            spellings.push(hex_pattern(bytes));
            spellings.push(decimal_pattern(bytes));
            spellings.push(regex_lite::escape(&STANDARD_NO_PAD.encode(bytes)));
            spellings.push(regex_lite::escape(&URL_SAFE_NO_PAD.encode(bytes)));
            spellings.push(regex_lite::escape(&String::from_utf8_lossy(bytes)));
        }
        // Lua ends an error's message at the first zero byte.
        if let Some(end) = key.iter().position(|byte| *byte == 0)
            && end >= MIN_PARTIAL_KEY_SIZE
        {
            spellings.push(regex_lite::escape(&String::from_utf8_lossy(&key[..end])));
        }
        Self { byte_orders, spellings: Regex::new(&spellings.join("|")).expect("every part is digits, or is escaped") }
    }

    /// Returns a message without the key. It may be cut, but not within its first thousand characters or so.
    pub fn hide_in_message(&self, message: &str) -> String {
        self.hide_in_text(&format!("{message:.MAX_MESSAGE_CHARS$}"))
    }

    pub fn hide_in_value(&self, value: Value) -> Value {
        match value {
            Value::String(text) => self.hide_in_text(&text).into(),
            Value::Array(items) if self.contains_key(&items) => HIDDEN.into(),
            Value::Array(items) => items.into_iter().map(|item| self.hide_in_value(item)).collect(),
            Value::Object(fields) => {
                fields.into_iter().map(|(name, value)| (self.hide_in_text(&name), self.hide_in_value(value))).collect()
            }
            other => other,
        }
    }

    fn hide_in_text(&self, text: &str) -> String {
        self.spellings.replace_all(text, HIDDEN).into_owned()
    }

    fn contains_key(&self, numbers: &[Value]) -> bool {
        self.byte_orders.iter().any(|bytes| numbers.windows(bytes.len()).any(|run| run == &bytes[..]))
    }
}

/// Matches the bytes as hex digits in either case, with or without leading zeros, prefixes and separators.
fn hex_pattern(bytes: &[u8]) -> String {
    let digits = |byte: &u8| if *byte < 0x10 { format!("0?{byte:x}") } else { format!("{byte:x}") };
    let separator = r"[\s,:_-]{0,2}(?:0x|\\x)?";
    format!("(?i:{})", bytes.iter().map(digits).collect::<Vec<_>>().join(separator))
}

/// Matches the bytes as decimal numbers, with or without leading zeros, with anything short between them.
fn decimal_pattern(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("0{{0,2}}{byte}")).collect::<Vec<_>>().join(r"\D{1,3}")
}
