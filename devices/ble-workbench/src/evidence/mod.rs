//! Captures: BLEA's evidence files, read, written, compared and played back. Nothing here touches a radio.

mod answer;
mod capture;
mod diff;
mod files;
mod read;
mod recording;
mod redact;
mod replay;
#[cfg(test)]
pub(crate) mod tests;
mod write;

use std::collections::HashMap;

use serde::{Deserialize, Serialize};
use serde_json::Value;

pub use answer::{Answer, Shown};
pub use capture::{Attribute, Capture, Cleanup, Device, Incident, Note, Read, Subscribed};
pub use diff::{Change, Diff, Rules, Side, diff, load_both};
pub(crate) use files::flawed;
pub use files::{Files, Folder};
pub use read::MAX_EVENTS;
pub use recording::Recording;
pub use replay::Query;
pub use write::{Parameters, Writer};

use bmahs_ble_decode::parse_uuid;

/// The version of the file format, and of the results of `diff` and `replay`.
const SCHEMA: &str = "1.0";

/// What a line of a file records.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Kind {
    Manifest,
    Advertisement,
    Profile,
    Read,
    Notification,
    Error,
    Summary,
}

/// The one spelling of a UUID, with any `#2` kept.
fn canonical(text: &str) -> String {
    let (uuid, number) = text.split_at(text.find('#').unwrap_or(text.len()));
    parse_uuid(uuid).map_or_else(|| text.trim().to_lowercase(), |uuid| format!("{uuid}{}", number.trim()))
}

/// The names, with `#1`, `#2` and so on after any that occurs more than once.
fn numbered<'a>(names: impl Iterator<Item = &'a str> + Clone) -> Vec<String> {
    let mut counts = HashMap::<&str, (usize, usize)>::new();
    names.clone().for_each(|name| counts.entry(name).or_default().0 += 1);
    let number = |name| {
        let (total, seen) = counts.entry(name).or_default();
        *seen += 1;
        if *total > 1 { format!("{name}#{seen}") } else { name.to_owned() }
    };
    names.map(number).collect()
}

fn is_bytes(value: &Value) -> bool {
    ["length", "hex", "base64", "utf8"].iter().all(|key| value.get(key).is_some())
}
