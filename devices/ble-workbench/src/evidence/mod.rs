//! Captures: BLEA's evidence files, read, written, compared and played back. Nothing here touches a radio.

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

use bmahs_ble_decode::parse_uuid;
use serde::{Deserialize, Serialize};

use capture::{Attribute, Cleanup, RecordedError, Subscribed};
pub use capture::{Capture, Device, Read};
pub use diff::{Change, ChangeCounts, Changes, Diff, DiffOptions, Side, diff, load_both};
pub use files::Files;
pub(crate) use files::{Folder, unusable_file};
pub(crate) use read::MAX_EVENTS;
pub use recording::Recording;
pub use replay::Query;
pub use write::{Aborted, Completed, Parameters, Writer};

use crate::blea::tally;

/// This is the version of the file format, and of the results of `diff` and `replay`.
const SCHEMA: &str = "1.0";

/// A kind says what a line of a file records.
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

/// Returns the one spelling of a UUID, with any `#2` kept.
fn canonical(text: &str) -> String {
    let (uuid, number) = text.split_at(text.find('#').unwrap_or(text.len()));
    match parse_uuid(uuid) {
        Some(uuid) => format!("{uuid}{}", number.trim()),
        None => text.trim().to_lowercase(),
    }
}

/// Returns the names, with `#1`, `#2` and so on after any that occurs more than once.
fn numbered<'a>(names: impl Iterator<Item = &'a str> + Clone) -> Vec<String> {
    let totals = tally(names.clone());
    let mut seen = HashMap::<&str, usize>::new();
    let mut numbered = Vec::new();
    for name in names {
        let number = seen.entry(name).or_default();
        *number += 1;
        numbered.push(if totals[name] > 1 { format!("{name}#{number}") } else { name.to_owned() });
    }
    numbered
}
