//! Takes secrets, and anything that could act on a terminal, out of the text of a report.

use bmahs_protocol::{
    Address, Fields,
    secrets::{HIDDEN, Secrets},
    text,
};
use serde_json::Value;

pub const MAX_PROSE_LEN: usize = 600;
const MAX_LINE_LEN: usize = 2000;
/// Hiding a shorter secret everywhere would shred the text. It is still hidden under its name.
const MIN_SECRET_LEN: usize = 4;

pub struct Redactor {
    /// The longest come first, since one may begin with another.
    known: Vec<String>,
    secrets: Secrets,
}

impl Redactor {
    /// Makes a redactor that hides the `known` secrets and any that it recognises, but not the `public` addresses.
    pub fn new(mut known: Vec<String>, public: Vec<Address>) -> Self {
        known.retain(|secret| secret.len() >= MIN_SECRET_LEN);
        known.sort_by(|a, b| b.len().cmp(&a.len()).then(a.cmp(b)));
        known.dedup();
        Self { known, secrets: Secrets::default().except(public) }
    }

    pub fn prose(&self, prose: &str) -> String {
        text::brief(&self.hide(prose.to_owned()), MAX_PROSE_LEN)
    }

    /// Redacts a line of a transcript, and learns the secrets that it holds.
    pub fn line(&mut self, line: &str) -> String {
        let safe = match serde_json::from_str::<Fields>(line.trim_start_matches('\u{feff}')) {
            Ok(mut fields) => {
                // The line is written afresh, so that no escape disguises a secret.
                self.secrets.hide(&mut fields);
                Value::from(fields).to_string()
            }
            // In a garbled line there is no telling where a token ends.
            Err(_) => match line.to_ascii_lowercase().find("token") {
                Some(start) => format!("{}token{HIDDEN}", &line[..start]),
                None => line.to_owned(),
            },
        };
        text::brief(&self.hide(safe), MAX_LINE_LEN)
    }

    fn hide(&self, mut text: String) -> String {
        self.secrets.hide_in_text(&mut text);
        for secret in &self.known {
            text = text.replace(secret, HIDDEN);
        }
        text
    }
}
