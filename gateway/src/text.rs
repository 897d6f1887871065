//! Keeping a device's text from acting on whatever shows it.

use std::io;

use bmahs_protocol::text::is_active;
pub use bmahs_protocol::{
    fold,
    text::{brief, cut, plain},
    unify,
};
use serde::Serialize;

/// Only this much of a name is compared when the nearest is looked for.
const MAX_COMPARED: usize = 64;

/// Returns JSON that is safe for a terminal. serde_json escapes only the first 32 control characters.
pub fn json(value: &impl Serialize, pretty: bool) -> String {
    let raw = if pretty { serde_json::to_string_pretty(value) } else { serde_json::to_string(value) };
    escape_active(&raw.unwrap_or_default())
}

/// Writes what [`json`] returns, on one line, for a value that is too large to be held as text.
pub fn write_json(output: impl io::Write, value: &impl Serialize) -> io::Result<()> {
    value.serialize(&mut serde_json::Serializer::with_formatter(output, TerminalFormatter))?;
    Ok(())
}

/// Returns the length of `value` as compact JSON.
pub fn json_len(value: &impl Serialize) -> usize {
    serde_json::to_vec(value).map_or(0, |json| json.len())
}

/// Returns up to `limit` candidates, best first. Each comes with its names, of which the nearest to `wanted` counts.
pub fn nearest<'a, T, const N: usize>(
    wanted: &str,
    candidates: impl Iterator<Item = ([&'a str; N], T)>,
    limit: usize,
) -> Vec<T> {
    let wanted = fold(&cut(wanted, MAX_COMPARED));
    let mut scored = Vec::new();
    for (names, candidate) in candidates {
        let best_score = names.iter().map(|name| similarity(&wanted, name)).fold(0.0, f64::max);
        scored.push((best_score, candidate));
    }
    scored.sort_by(|(a, _), (b, _)| b.total_cmp(a));
    scored.into_iter().take(limit).map(|(_, candidate)| candidate).collect()
}

/// Returns a score from 0 to 2. A name that contains `wanted`, which is already folded, beats any that does not.
fn similarity(wanted: &str, name: &str) -> f64 {
    let name = fold(&cut(name, MAX_COMPARED));
    let bonus = if name.contains(wanted) { 1.0 } else { 0.0 };
    strsim::jaro_winkler(wanted, &name) + bonus
}

/// Escapes each character of a JSON text that could act on a terminal. A line break there is only layout, and stays.
fn escape_active(json: &str) -> String {
    let mut escaped = String::with_capacity(json.len());
    for c in json.chars() {
        if c != '\n' && is_active(c) {
            escaped += &format!("\\u{:04x}", u32::from(c));
        } else {
            escaped.push(c);
        }
    }
    escaped
}

struct TerminalFormatter;

impl serde_json::ser::Formatter for TerminalFormatter {
    fn write_string_fragment<W: ?Sized + io::Write>(&mut self, output: &mut W, fragment: &str) -> io::Result<()> {
        // Most text is plain ASCII, and needs no copy.
        if fragment.bytes().all(|byte| byte < 0x7f) {
            return output.write_all(fragment.as_bytes());
        }
        output.write_all(escape_active(fragment).as_bytes())
    }
}
