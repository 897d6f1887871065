//! Wording of errors and names.

use std::{fmt::Display, io};

const MAX_SLUG_CHARS: usize = 32;

/// Returns the error's own words, or the cure if the file is in another encoding.
pub fn unreadable(error: &io::Error) -> String {
    match error.kind() {
        io::ErrorKind::InvalidData => "it is not UTF-8 text. Save it as UTF-8, with Save As in Notepad or with \
                                       `Set-Content -Encoding utf8` in PowerShell"
            .to_owned(),
        _ => error.to_string(),
    }
}

/// Returns an error's text with a capital and a full stop.
pub fn sentence(error: impl Display) -> String {
    let mut text = error.to_string();
    if let Some(first) = text.get_mut(..1) {
        first.make_ascii_uppercase();
    }
    text + "."
}

/// Returns a peripheral's words as a name that is safe in any tool or key, unless it has no letters or digits.
pub(crate) fn slug(text: &str) -> Option<String> {
    let words: Vec<_> = text.split(|c: char| !c.is_ascii_alphanumeric()).filter(|word| !word.is_empty()).collect();
    if words.is_empty() {
        return None;
    }
    Some(format!("{:.MAX_SLUG_CHARS$}", words.join("_").to_ascii_lowercase()))
}
