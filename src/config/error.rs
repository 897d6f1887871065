//! Saying what is wrong with a setting, and how to mend it, without showing a secret.

use std::{io, path::Path};

use bmahs_gateway::{PeripheralIds, config::BACKSLASH_HINT};

use super::FullConfig;
use crate::ble_ids::BleIds;

/// Text that is pasted from a page or a chat often has these, and the library's words would mislead.
const PASTED_MARKS: [(&str, &str); 4] =
    [("\u{a0}", "a no-break space"), ("“", "curly quotes"), ("‘", "curly quotes"), ("```", "a Markdown fence")];
/// The shortest key has this many characters, and a PIN this many digits.
const KEY_LENGTH: usize = 24;
const PIN_DIGITS: usize = 6;

#[derive(Debug, thiserror::Error)]
#[error("{place}: {problem}")]
pub struct ConfigError {
    pub place: String,
    pub problem: String,
}

impl ConfigError {
    pub fn unreadable(file: &Path, error: &io::Error) -> Self {
        let problem = match error.kind() {
            io::ErrorKind::InvalidData => "it is not UTF-8 text. Save it as UTF-8, with Save As in Notepad or with \
                                           `Set-Content -Encoding utf8` in PowerShell"
                .to_owned(),
            _ => error.to_string(),
        };
        Self { place: file.display().to_string(), problem }
    }

    /// Describes a mistake in the `text` of `file`. The library's own report is not used, since it quotes the line.
    pub(super) fn in_toml(file: &Path, text: &str, error: &toml::de::Error) -> Self {
        let start = error.span().map_or(0, |span| span.start);
        let line_number = text.bytes().take(start).filter(|byte| *byte == b'\n').count() + 1;
        let line = text.lines().nth(line_number - 1).unwrap_or_default();
        let mut problem = without_secrets(error.message());
        if let Some(hint) = hint(line, error.message()) {
            problem = format!("{problem}; {hint}");
        }
        Self { place: format!("{}, line {line_number}", file.display()), problem }
    }
}

/// Returns the likely cause of the mistake on this line, if it is a common one.
fn hint(line: &str, message: &str) -> Option<String> {
    if let Some((_, name)) = PASTED_MARKS.iter().find(|(mark, _)| line.contains(mark)) {
        return Some(format!("the line has {name}"));
    }
    if line.contains('\0') {
        return Some("part of the file is UTF-16, as PowerShell's `>>` writes it. Save all of it as UTF-8".into());
    }
    if line.contains('\\') && line.contains('"') && (message.contains("escape") || message.contains("unicode")) {
        return Some(BACKSLASH_HINT.into());
    }
    if line.trim_start().starts_with("key") && !line.contains(['"', '\'']) {
        return Some("put the key in quotes".into());
    }
    if message.contains("expected struct Peripheral") {
        return Some("each peripheral has a table: [ble.peripherals.\"ADDRESS\"], with key = \"...\" below it".into());
    }
    let key = message.strip_prefix("unknown field `")?.split('`').next()?;
    if FullConfig::keys().any(|known| known.name == key) {
        return Some(format!("`{key}` belongs at the top of the file, above the first [table]"));
    }
    let key = key.strip_prefix("ble_")?;
    Some(format!("the file has Bluetooth's settings under a line [ble], where this one would be `{key}`"))
}

/// Hides the values that a message quotes if they could be a key or a PIN, which a slip can put under any setting.
pub fn without_secrets(message: &str) -> String {
    if let Some(reworded) = reword_invalid_type(message) {
        return reworded;
    }
    let mut shown = String::new();
    let mut rest = message;
    while let Some(start) = rest.find(['"', '`']) {
        let quote = &rest[start..=start];
        let quoted = &rest[start + 1..];
        // A quoted value may hold quotes of its own, and is the only thing between double quotes in its message.
        let end = if quote == "\"" { quoted.rfind(quote) } else { quoted.find(quote) };
        let Some(end) = end else { break };
        let value = if may_be_secret(&quoted[..end]) { "[hidden]" } else { &quoted[..end] };
        shown.extend([&rest[..start], quote, value, quote]);
        rest = &quoted[end + 1..];
    }
    shown + rest
}

/// Rewords serde's message about a value of the wrong type, which quotes the value whatever it is.
fn reword_invalid_type(message: &str) -> Option<String> {
    let (found, expected) = message.strip_prefix("invalid type: ")?.rsplit_once(", expected ")?;
    let kind = found.split(['"', '`']).next().unwrap_or_default().trim();
    if expected.starts_with("struct ") || expected == "a map" {
        Some(format!("expected a table, not this {kind}"))
    } else {
        Some(format!("this {kind} cannot be used here; if it is a key or a token, put it in quotes"))
    }
}

/// Returns true if `value` could be a key or a PIN.
///
/// An address or a pattern with a slip in it has to be shown, so that it can be found.
fn may_be_secret(value: &str) -> bool {
    if value.len() >= KEY_LENGTH {
        let is_pattern = value.contains("__") && value.split(['-', '_', ' ']).all(|word| word.len() < KEY_LENGTH / 2);
        return !is_pattern;
    }
    let is_address = value.contains([':', '.']) || BleIds.is_peripheral(value);
    !is_address && value.bytes().filter(u8::is_ascii_digit).count() >= PIN_DIGITS
}
