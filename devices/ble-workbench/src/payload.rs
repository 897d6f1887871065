//! What a caller or a workflow asks to be written.

use base64::{Engine, prelude::BASE64_STANDARD};
use bmahs_ble_decode::{MAX_VALUE, Selector, parse_hex};

use crate::problem::Problem;

/// This describes one raw write.
#[derive(Clone, Debug)]
pub(crate) struct Write {
    pub characteristic: Selector,
    pub value: Vec<u8>,
    /// If this is `None`, a response is asked for wherever the characteristic gives one.
    pub response: Option<bool>,
    pub read_back: bool,
}

/// A caller gives bytes in exactly one of these three encodings.
#[derive(Clone, Debug, Default, serde::Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Payload {
    pub hex: Option<String>,
    pub text: Option<String>,
    pub base64: Option<String>,
}

impl Payload {
    /// Returns the bytes, if they are well formed and fit in one write.
    pub fn bytes(&self) -> Result<Vec<u8>, Problem> {
        let bytes = match (&self.hex, &self.text, &self.base64) {
            (Some(digits), None, None) => {
                let bytes = parse_hex(digits).filter(|bytes| !bytes.is_empty());
                bytes.ok_or_else(|| Problem::config("The hex must be one or more bytes, of two digits each."))?
            }
            (None, Some(text), None) => text.clone().into_bytes(),
            (None, None, Some(text)) => {
                BASE64_STANDARD.decode(text.trim()).map_err(|_| Problem::config("That is not valid base64."))?
            }
            _ => return Err(Problem::config("Give exactly one of hex, text and base64.")),
        };
        if bytes.len() > MAX_VALUE {
            return Err(Problem::config(format!("That is {} bytes, and one write holds {MAX_VALUE}.", bytes.len())));
        }
        Ok(bytes)
    }
}
