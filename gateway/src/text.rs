//! Keeping a device's text from acting on whatever shows it.

use std::fmt::Write;

use bmahs_protocol::text::is_active;
pub use bmahs_protocol::{
    fold,
    text::{brief, cut, plain},
    unify,
};
use serde::Serialize;

/// JSON for a terminal. serde_json escapes only the first 32 control characters, and this escapes the rest.
pub fn json(value: &impl Serialize, pretty: bool) -> String {
    let raw = if pretty { serde_json::to_string_pretty(value) } else { serde_json::to_string(value) };
    raw.unwrap_or_default().chars().fold(String::new(), |mut safe, c| {
        let _ = if c != '\n' && is_active(c) { write!(safe, "\\u{:04x}", u32::from(c)) } else { safe.write_char(c) };
        safe
    })
}

/// As [`json`] on one line, for a value too large to be held as text.
pub fn write_json(output: impl std::io::Write, value: &impl Serialize) -> std::io::Result<()> {
    use std::io;

    struct Inert;
    impl serde_json::ser::Formatter for Inert {
        fn write_string_fragment<W: ?Sized + io::Write>(&mut self, output: &mut W, text: &str) -> io::Result<()> {
            if text.bytes().all(|byte| byte < 0x7f) {
                return output.write_all(text.as_bytes());
            }
            text.chars().try_for_each(|c| {
                if is_active(c) {
                    write!(output, "\\u{:04x}", u32::from(c))
                } else {
                    output.write_all(c.encode_utf8(&mut [0; 4]).as_bytes())
                }
            })
        }
    }
    Ok(value.serialize(&mut serde_json::Serializer::with_formatter(output, Inert))?)
}

/// The length of `value` as compact JSON.
pub fn json_len(value: &impl Serialize) -> usize {
    serde_json::to_vec(value).map_or(0, |json| json.len())
}

/// The `most` candidates whose texts are nearest to `wanted`, best first.
pub fn nearest<'a, T, const N: usize>(
    wanted: &str,
    candidates: impl Iterator<Item = ([&'a str; N], T)>,
    most: usize,
) -> Vec<T> {
    let fold = |text: &str| fold(&cut(text, 64));
    let wanted = fold(wanted);
    let score = |text: &str| {
        let text = fold(text);
        strsim::jaro_winkler(&wanted, &text) + if text.contains(&wanted) { 1.0 } else { 0.0 }
    };
    let mut scored: Vec<_> =
        candidates.map(|(texts, item)| (texts.map(score).into_iter().fold(0.0, f64::max), item)).collect();
    scored.sort_by(|a, b| b.0.total_cmp(&a.0));
    scored.into_iter().take(most).map(|(_, item)| item).collect()
}
