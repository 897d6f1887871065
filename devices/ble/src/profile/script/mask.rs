//! Keeps a peripheral's key out of whatever its script says.

use base64::{
    Engine,
    engine::general_purpose::{STANDARD_NO_PAD, URL_SAFE_NO_PAD},
};
use regex_lite::Regex;
use serde_json::Value;

const HIDDEN: &str = "[hidden]";
/// A message is searched this far past where it will be cut, so that the cut cannot leave part of a key.
const MARGIN: usize = 8192;
/// Fewer bytes of a key than this could be ordinary text.
const SHORTEST_PART: usize = 4;

/// Recognises one key in the usual encodings: bytes, hex, decimal numbers and base64, in either byte order.
///
/// It guards against a careless script. One that sets out to disguise the key can do so.
pub struct KeyMask {
    orders: [Vec<u8>; 2],
    spellings: Regex,
}

impl KeyMask {
    pub fn new(key: &[u8]) -> Self {
        let orders = [key.to_vec(), key.iter().rev().copied().collect()];
        let mut spellings = Vec::new();
        for bytes in &orders {
            let hex: Vec<_> =
                bytes.iter().map(|byte| format!("{}{byte:x}", if *byte < 16 { "0?" } else { "" })).collect();
            spellings.push(format!("(?i:{})", hex.join(r"[\s,:_-]{0,2}(?:0x|\\x)?")));
            let decimal: Vec<_> = bytes.iter().map(|byte| format!("0{{0,2}}{byte}")).collect();
            spellings.push(decimal.join(r"\D{1,3}"));
            spellings.push(regex_lite::escape(&STANDARD_NO_PAD.encode(bytes)));
            spellings.push(regex_lite::escape(&URL_SAFE_NO_PAD.encode(bytes)));
            spellings.push(regex_lite::escape(&String::from_utf8_lossy(bytes)));
        }
        // Lua ends an error's message at the first zero byte.
        if let Some(end @ SHORTEST_PART..) = key.iter().position(|byte| *byte == 0) {
            spellings.push(regex_lite::escape(&String::from_utf8_lossy(&key[..end])));
        }
        Self { orders, spellings: Regex::new(&spellings.join("|")).expect("every part is digits, or is escaped") }
    }

    /// Returns a message without the key. It may be cut, but not within its first thousand characters or so.
    pub fn hide_in_message(&self, message: &str) -> String {
        self.hide_in_text(&format!("{message:.MARGIN$}"))
    }

    pub fn hide_in_value(&self, value: Value) -> Value {
        match value {
            Value::String(text) => self.hide_in_text(&text).into(),
            Value::Array(items) if self.is_among(&items) => HIDDEN.into(),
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

    fn is_among(&self, numbers: &[Value]) -> bool {
        self.orders.iter().any(|bytes| numbers.windows(bytes.len()).any(|run| run == &bytes[..]))
    }
}
