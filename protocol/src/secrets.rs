//! Keeping tokens, stream addresses and keys out of what a device says.

use std::{collections::VecDeque, net::SocketAddr};

use serde_json::Value;

use crate::{Address, Fields, Token};

pub const HIDDEN: &str = "[hidden]";
/// A shorter secret is hidden only where it is a whole value, or every digit 1 would go with it.
const MIN_EMBEDDED: usize = 4;
const REMEMBERED: usize = 32;
/// Names that end in one of these, such as `wifi_password`, hold secrets.
const SECRET_ENDINGS: [&str; 10] =
    ["token", "password", "passphrase", "passkey", "passcode", "secret", "apikey", "bindkey", "privatekey", "psk"];

/// The secrets of one device that are known so far.
#[derive(Clone, Default)]
pub struct Secrets {
    known: VecDeque<Token>,
    /// Its control addresses, the only `tcp://` ones that are no stream.
    public: Vec<Address>,
}

impl Secrets {
    pub fn remember(&mut self, secret: &Token) {
        // The latest goes first, so that a token in use is never the one forgotten.
        self.known.retain(|known| known != secret);
        self.known.push_front(secret.clone());
        self.known.truncate(REMEMBERED);
    }

    pub fn except(mut self, public: impl IntoIterator<Item = Address>) -> Self {
        self.public.extend(public);
        self
    }

    /// Hides values under a secret's name at any depth, and every secret wherever else it stands.
    pub fn hide(&mut self, fields: &mut Fields) {
        self.hide_by_key(fields, 2 * REMEMBERED);
        self.hide_in_fields(fields);
    }

    pub fn hide_in_text(&self, text: &mut String) {
        for secret in self.known.iter().map(Token::expose) {
            if text == secret || (secret.len() >= MIN_EMBEDDED && text.contains(secret)) {
                *text = text.replace(secret, HIDDEN);
            }
        }
        if text.contains("://") {
            *text = self.without_streams(text);
        }
    }

    fn hide_by_key(&mut self, fields: &mut Fields, most: usize) {
        for (key, value) in fields {
            if !is_secret(key, value) {
                self.descend(value, most);
            } else if let Value::String(secret) = std::mem::replace(value, HIDDEN.into())
                && secret.len() >= MIN_EMBEDDED
                && self.known.len() < most
            {
                self.known.push_back(Token::new(&secret));
            }
        }
    }

    fn descend(&mut self, value: &mut Value, most: usize) {
        match value {
            Value::Object(fields) => self.hide_by_key(fields, most),
            Value::Array(items) => items.iter_mut().for_each(|item| self.descend(item, most)),
            _ => {}
        }
    }

    fn hide_in_fields(&self, fields: &mut Fields) {
        fields.values_mut().for_each(|value| self.hide_in(value));
        let is_known = |key: &String| self.known.iter().any(|secret| key.contains(secret.expose()));
        if fields.keys().any(|key| is_known(key) || key.contains("://")) {
            let rename = |(mut key, value)| {
                self.hide_in_text(&mut key);
                (key, value)
            };
            *fields = std::mem::take(fields).into_iter().map(rename).collect();
        }
    }

    fn hide_in(&self, value: &mut Value) {
        match value {
            Value::String(text) => self.hide_in_text(text),
            Value::Object(fields) => self.hide_in_fields(fields),
            Value::Array(items) => items.iter_mut().for_each(|item| self.hide_in(item)),
            _ => {}
        }
    }

    /// A media stream has no handshake, so its address is all that guards it.
    fn without_streams(&self, text: &str) -> String {
        let (mut safe, mut done) = (String::new(), 0);
        // Each word is measured once, however often it says "tcp://".
        let (mut end, mut has_credentials) = (0, false);
        for (start, _) in text.to_ascii_lowercase().match_indices("tcp://") {
            if start < done {
                continue;
            }
            if start >= end {
                let length = text[start..].find(|c: char| !c.is_ascii_graphic() || "\"'<>(),;".contains(c));
                let word = text[start..length.map_or(text.len(), |length| start + length)].trim_end_matches(['.', ':']);
                (end, has_credentials) = (start + word.len(), word.contains(['?', '@']));
            }
            // What does not parse is prose, such as "tcp://host:port".
            if has_credentials || text[start..end].parse().is_ok_and(|address| !self.public.contains(&address)) {
                safe.extend([&text[done..start], HIDDEN]);
                done = end;
            }
        }
        safe + &text[done..]
    }
}

/// Whether a value's name marks it as a secret.
pub fn is_secret(key: &str, value: &Value) -> bool {
    let letters = || key.bytes().filter(u8::is_ascii_alphanumeric).map(|b| b.to_ascii_lowercase());
    let ends_in = |ending: &str| letters().rev().take(ending.len()).eq(ending.bytes().rev());
    let is = |name: &str| letters().eq(name.bytes());
    match value {
        Value::Null | Value::Bool(_) => false,
        Value::String(text) if text.is_empty() => false,
        Value::String(text) if is("ui") || is("stream") => text.contains("://") || text.parse::<SocketAddr>().is_ok(),
        // A short `key` is a button.
        Value::String(text) if is("key") => text.len() >= 24 && text.bytes().all(|b| b.is_ascii_hexdigit()),
        _ if (ends_in("pin") && !ends_in("spin")) || ends_in("pincode") => is_pin(value),
        // The caller needs these back, to ask for the next page.
        _ if ends_in("pagetoken") || is("nexttoken") => false,
        _ => SECRET_ENDINGS.into_iter().any(ends_in),
    }
}

/// Four digits or more, as text, as a number, or in a list. A shorter `pin` is a contact on a board.
pub fn is_pin(value: &Value) -> bool {
    let is_digits = |text: &str| text.len() >= 4 && text.bytes().all(|b| b.is_ascii_digit());
    match value {
        Value::String(text) => is_digits(text.trim()),
        Value::Number(number) => number.as_f64().is_some_and(|pin| pin >= 1000.0 && pin.fract() == 0.0),
        Value::Array(items) => items.iter().any(is_pin),
        _ => false,
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fields;

    #[test]
    fn a_secret_found_under_its_name_is_hidden_elsewhere_too() {
        let mut result = fields! { "note": "use s3cr3t", "lease": [{ "Token": "s3cr3t" }], "s3cr3t": 1, "PIN": "0123" };
        Secrets::default().hide(&mut result);
        assert_eq!(
            result,
            fields! { "note": "use [hidden]", "lease": [{ "Token": HIDDEN }], HIDDEN: 1, "PIN": HIDDEN }
        );
    }

    #[test]
    fn stream_addresses_go_and_the_control_address_stays() {
        let mut secrets = Secrets::default().except(["tcp://10.0.0.2:9527".parse().unwrap()]);
        let mut result =
            fields! { "control": "tcp://10.0.0.2:9527", "at": "见TCP://10.0.0.2:9532/x。", "ui": "rtsp://a/b" };
        secrets.hide(&mut result);
        assert_eq!(result, fields! { "control": "tcp://10.0.0.2:9527", "at": "见[hidden]。", "ui": HIDDEN });
    }

    #[test]
    fn ordinary_values_stay() {
        let ordinary = fields! { "pin": 13, "key": "enter", "stream": "idle", "auth": "token", "password": false };
        let mut result = ordinary.clone();
        Secrets::default().hide(&mut result);
        assert_eq!(result, ordinary);
    }
}
