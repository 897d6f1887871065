//! Wording of errors and names.

use std::{fmt::Display, io};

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

/// Returns a peripheral's words as a name that is safe in any tool or key.
pub fn slug(text: &str) -> Option<String> {
    let words: Vec<_> = text.split(|c: char| !c.is_ascii_alphanumeric()).filter(|word| !word.is_empty()).collect();
    let slug = format!("{:.32}", words.join("_").to_ascii_lowercase());
    (!slug.is_empty()).then_some(slug)
}
