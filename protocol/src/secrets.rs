//! Keeping tokens, stream addresses and keys out of what a device says.

use std::{collections::VecDeque, net::SocketAddr};

use serde_json::Value;

use crate::{Address, Fields, Token};

pub const HIDDEN: &str = "[hidden]";
/// A shorter secret is hidden only where it is a whole value, or every digit 1 would go with it.
const MIN_EMBEDDED: usize = 4;
/// How many secrets are remembered for one device.
const MAX_REMEMBERED: usize = 32;
/// Secrets that are found by their names are added until this many are known.
const MAX_KNOWN: usize = 2 * MAX_REMEMBERED;
/// Only this many letters at the end of a name are compared, which is more than any name that we look for has.
const NAME_TAIL: usize = 16;
/// Names that end in one of these, such as `wifi_password`, hold secrets.
const SECRET_ENDINGS: [&str; 10] =
    ["token", "password", "passphrase", "passkey", "passcode", "secret", "apikey", "bindkey", "privatekey", "psk"];
/// These are the Chinese words for password, passphrase, token and key, for makers who name their fields so.
const CHINESE_SECRET_ENDINGS: [&str; 4] = ["密码", "口令", "令牌", "密钥"];
/// Names that end in one of these, such as `door_code`, may hold what is typed to open something.
const CODE_ENDINGS: [&str; 8] = ["code", "pin", "combination", "digit", "digits", "pass", "passwd", "pwd"];
/// Names with these endings only look as if they did.
const ORDINARY_ENDINGS: [&str; 10] = [
    "errorcode",
    "faultcode",
    "statuscode",
    "statecode",
    "weathercode",
    "countrycode",
    "gpiopin",
    "spin",
    "bypass",
    "compass",
];

/// The secrets of one device that are known so far.
#[derive(Clone, Default)]
pub struct Secrets {
    known: VecDeque<Token>,
    /// The device's control addresses. Any other `tcp://` address is taken for a stream's, and hidden.
    public: Vec<Address>,
}

impl Secrets {
    pub fn remember(&mut self, secret: &Token) {
        // The latest goes first, so that a token in use is never the one forgotten.
        self.known.retain(|known| known != secret);
        self.known.push_front(secret.clone());
        self.known.truncate(MAX_REMEMBERED);
    }

    /// Lets these addresses be shown.
    pub fn except(mut self, public: impl IntoIterator<Item = Address>) -> Self {
        self.public.extend(public);
        self
    }

    /// Hides values under a secret's name at any depth, and every secret wherever else it stands.
    pub fn hide(&mut self, fields: &mut Fields) {
        self.hide_by_name(fields);
        self.hide_in_fields(fields);
    }

    pub fn hide_in_text(&self, text: &mut String) {
        for secret in self.known.iter().map(Token::expose) {
            if text == secret || (secret.len() >= MIN_EMBEDDED && text.contains(secret)) {
                *text = text.replace(secret, HIDDEN);
            }
        }
        if text.contains("://") {
            *text = without_url_credentials(&self.without_streams(text));
        }
    }

    /// Hides each value whose name marks it as a secret, and learns it so that it is hidden elsewhere too.
    fn hide_by_name(&mut self, fields: &mut Fields) {
        for (key, value) in fields {
            if !is_secret(key, value) {
                self.hide_by_name_inside(value);
                continue;
            }
            let removed = std::mem::replace(value, HIDDEN.into());
            if let Value::String(secret) = removed
                && secret.len() >= MIN_EMBEDDED
                && self.known.len() < MAX_KNOWN
            {
                self.known.push_back(Token::new(&secret));
            }
        }
    }

    fn hide_by_name_inside(&mut self, value: &mut Value) {
        match value {
            Value::Object(fields) => self.hide_by_name(fields),
            Value::Array(items) => {
                for item in items {
                    self.hide_by_name_inside(item);
                }
            }
            _ => {}
        }
    }

    fn hide_in_fields(&self, fields: &mut Fields) {
        for value in fields.values_mut() {
            self.hide_in_value(value);
        }
        let may_hold_secret =
            |key: &String| key.contains("://") || self.known.iter().any(|secret| key.contains(secret.expose()));
        if fields.keys().any(may_hold_secret) {
            for (mut key, value) in std::mem::take(fields) {
                self.hide_in_text(&mut key);
                fields.insert(key, value);
            }
        }
    }

    fn hide_in_value(&self, value: &mut Value) {
        match value {
            Value::String(text) => self.hide_in_text(text),
            Value::Object(fields) => self.hide_in_fields(fields),
            Value::Array(items) => {
                for item in items {
                    self.hide_in_value(item);
                }
            }
            _ => {}
        }
    }

    /// Hides the addresses of streams. A media stream has no handshake, so its address is all that guards it.
    fn without_streams(&self, text: &str) -> String {
        let mut safe = String::new();
        let mut copied_to = 0;
        let mut word_end = 0;
        let mut has_credentials = false;
        for (start, _) in text.to_ascii_lowercase().match_indices("tcp://") {
            if start < copied_to {
                continue;
            }
            // Each word is measured once, however often it says "tcp://".
            if start >= word_end {
                let word = first_word(&text[start..]);
                word_end = start + word.len();
                has_credentials = word.contains(['?', '@']);
            }
            if has_credentials || self.is_stream_address(&text[start..word_end]) {
                safe.push_str(&text[copied_to..start]);
                safe.push_str(HIDDEN);
                copied_to = word_end;
            }
        }
        safe + &text[copied_to..]
    }

    fn is_stream_address(&self, word: &str) -> bool {
        // What does not parse is prose, such as "tcp://host:port".
        word.parse().is_ok_and(|address| !self.public.contains(&address))
    }
}

/// Hides the user and the password of each URL in `text`, and the parameters whose names mark them as secrets.
fn without_url_credentials(text: &str) -> String {
    let mut safe = String::new();
    for word in text.split_inclusive(|c: char| c.is_whitespace() || c == '"') {
        let Some((scheme, mut rest)) = word.split_once("://") else {
            safe.push_str(word);
            continue;
        };
        safe.push_str(scheme);
        safe.push_str("://");
        if let Some(end) = credentials_end(rest) {
            safe.push_str(HIDDEN);
            rest = &rest[end..];
        }
        for part in rest.split_inclusive(['?', '&', '#', ';']) {
            let parameter = part.trim_end_matches(|c: char| c.is_whitespace() || "?&#;\"".contains(c));
            match parameter.split_once('=') {
                Some((name, value)) if is_secret_parameter(name, value) => {
                    safe.extend([name, "=", HIDDEN, &part[parameter.len()..]]);
                }
                _ => safe.push_str(part),
            }
        }
    }
    safe
}

/// Returns the place of the `@` that ends the user and the password, in a URL without its scheme.
fn credentials_end(url: &str) -> Option<usize> {
    let authority = url.split(['/', '?', '#']).next()?;
    // People do not escape their passwords, so one may hold a slash. What follows the colon is then no port.
    let has_password = authority.split_once(':').is_some_and(|(_, port)| port.parse::<u16>().is_err());
    if authority.contains('@') || (has_password && !authority.starts_with('[')) { url.rfind('@') } else { None }
}

fn is_secret_parameter(name: &str, value: &str) -> bool {
    let is_usual_name = ["key", "auth", "sig", "signature"].iter().any(|usual| usual.eq_ignore_ascii_case(name));
    !value.is_empty() && (is_usual_name || is_code_name(name) || is_secret(name, &value.into()))
}

/// Returns the start of `text`, up to the first space or punctuation that cannot be part of an address.
fn first_word(text: &str) -> &str {
    let end = text.find(|c: char| !c.is_ascii_graphic() || "\"'<>(),;".contains(c)).unwrap_or(text.len());
    text[..end].trim_end_matches(['.', ':'])
}

/// Returns true if a value's name marks it as a secret. The name's case and punctuation do not count.
pub fn is_secret(key: &str, value: &Value) -> bool {
    let mut buffer = [0; NAME_TAIL];
    let letters = last_letters(key, &mut buffer);
    let ends_in = |ending: &str| letters.ends_with(ending.as_bytes());
    let is_named = |name: &str| letters == name.as_bytes();
    match value {
        Value::Null | Value::Bool(_) => false,
        Value::String(text) if text.is_empty() => false,
        Value::String(text) if is_named("ui") || is_named("stream") => {
            text.contains("://") || text.parse::<SocketAddr>().is_ok()
        }
        // A short `key` is a button.
        Value::String(text) if is_named("key") => text.len() >= 24 && text.bytes().all(|b| b.is_ascii_hexdigit()),
        _ if !key.is_ascii() && CHINESE_SECRET_ENDINGS.iter().any(|ending| key.ends_with(ending)) => true,
        _ if (ends_in("pin") && !ends_in("spin")) || ends_in("pincode") => is_pin(value),
        // The caller needs these back, to ask for the next page.
        _ if ends_in("pagetoken") || is_named("nexttoken") => false,
        _ => SECRET_ENDINGS.into_iter().any(ends_in),
    }
}

/// Returns true for a name such as `pin`, `doorCode` or `code_2`. A result may show what it holds, since that can as well be
/// a status or a contact on a board, but no record that lasts may, however short the value is.
pub fn is_code_name(name: &str) -> bool {
    let mut buffer = [0; 2 * NAME_TAIL];
    let letters = last_letters(name.trim_end_matches(|c: char| !c.is_ascii_alphabetic()), &mut buffer);
    let letters = letters.strip_suffix(b"number").unwrap_or(letters);
    let ends_in = |ending: &str| letters.ends_with(ending.as_bytes());
    CODE_ENDINGS.into_iter().any(ends_in) && !ORDINARY_ENDINGS.into_iter().any(ends_in)
}

/// Returns the last letters and digits of `key` in lower case, as many as `buffer` holds.
fn last_letters<'a>(key: &str, buffer: &'a mut [u8]) -> &'a [u8] {
    let mut start = buffer.len();
    for letter in key.bytes().rev().filter(u8::is_ascii_alphanumeric).take(buffer.len()) {
        start -= 1;
        buffer[start] = letter.to_ascii_lowercase();
    }
    &buffer[start..]
}

/// Returns true for four digits or more, as text, as a number, or in a list. A shorter `pin` is a contact on a board.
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
    fn a_url_loses_its_credentials_and_keeps_the_rest() {
        for (text, expected) in [
            ("play rtsp://ann:s3cr3t@cam:554/live now", "play rtsp://[hidden]@cam:554/live now"),
            ("http://ann:a/b@c@cam/live", "http://[hidden]@cam/live"),
            ("http://cam/a?user=ann&pwd=abc&api_key=k#top", "http://cam/a?user=ann&pwd=[hidden]&api_key=[hidden]#top"),
            ("https://host:8080/@ann?page=2 ann@host", "https://host:8080/@ann?page=2 ann@host"),
            ("http://[fe80::1]/@ann", "http://[fe80::1]/@ann"),
        ] {
            let mut text = text.to_owned();
            for _ in 0..2 {
                Secrets::default().hide_in_text(&mut text);
                assert_eq!(text, expected);
            }
        }
    }

    #[test]
    fn a_code_is_known_by_its_name() {
        for name in ["pin", "door_code", "doorCode", "code_2", "PIN number", "combination"] {
            assert!(is_code_name(name), "{name}");
        }
        for name in ["", "spin", "error_code", "mode", "ping", "compass", "number"] {
            assert!(!is_code_name(name), "{name}");
        }
    }

    #[test]
    fn ordinary_values_stay() {
        let ordinary = fields! { "pin": 13, "key": "enter", "stream": "idle", "auth": "token", "password": false };
        let mut result = ordinary.clone();
        Secrets::default().hide(&mut result);
        assert_eq!(result, ordinary);
    }
}
