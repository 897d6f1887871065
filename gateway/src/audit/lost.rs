//! The count of records that a process could not write before it ended.
//!
//! It is kept in the name of an empty file, which a full disk still takes. The next process that can write turns that
//! into a record.

use std::{
    ffi::OsStr,
    fs::{self, File},
    io,
    path::{Path, PathBuf},
};

use super::{FORMAT_VERSION, now};

const PREFIX: &str = "audit-lost-";

/// Leaves word in `dir` that this many records were lost.
pub(super) fn leave_count(dir: &Path, count: u64) -> io::Result<()> {
    File::create_new(dir.join(format!("{PREFIX}{count}-{:08x}", fastrand::u32(..))))?;
    Ok(())
}

/// Returns each count that has been left in `dir`, with its file.
pub(super) fn counts(dir: &Path) -> Vec<(u64, PathBuf)> {
    let Ok(entries) = fs::read_dir(dir) else { return Vec::new() };
    let mut counts = Vec::new();
    for entry in entries.flatten() {
        if let Some(count) = count_in(&entry.file_name()) {
            counts.push((count, entry.path()));
        }
    }
    counts
}

fn count_in(file_name: &OsStr) -> Option<u64> {
    let (count, _) = file_name.to_str()?.strip_prefix(PREFIX)?.split_once('-')?;
    count.parse().ok()
}

/// Returns how many records were lost that the trail does not tell of yet.
pub fn unrecorded(dir: &Path) -> u64 {
    counts(dir).iter().fold(0, |sum, (count, _)| sum.saturating_add(*count))
}

/// Returns the line of the trail that says that this many records were lost.
pub(super) fn record(count: u64) -> Vec<u8> {
    format!("{}\n", serde_json::json!({ "v": FORMAT_VERSION, "time": now(), "lost": count })).into()
}
