//! The count of records that a process could not write before it ended.
//!
//! It is kept in the name of an empty file, which a full disk still takes. The next process that can write turns that
//! into a record.

use std::{
    fs::{self, File},
    io,
    path::{Path, PathBuf},
};

use super::{FORMAT, now};

const PREFIX: &str = "audit-lost-";

pub(super) fn leave_count(dir: &Path, count: u64) -> io::Result<()> {
    File::create_new(dir.join(format!("{PREFIX}{count}-{:08x}", fastrand::u32(..)))).map(drop)
}

/// Returns each count that has been left in `dir`, with its file.
pub(super) fn counts(dir: &Path) -> Vec<(u64, PathBuf)> {
    let count = |entry: fs::DirEntry| {
        let name = entry.file_name();
        let (count, _) = name.to_str()?.strip_prefix(PREFIX)?.split_once('-')?;
        Some((count.parse().ok()?, entry.path()))
    };
    fs::read_dir(dir).into_iter().flatten().flatten().filter_map(count).collect()
}

/// Returns how many records were lost that the trail does not tell of yet.
pub fn unrecorded(dir: &Path) -> u64 {
    counts(dir).iter().fold(0, |sum, (count, _)| sum.saturating_add(*count))
}

pub(super) fn record(count: u64) -> Vec<u8> {
    format!("{}\n", serde_json::json!({ "v": FORMAT, "time": now(), "lost": count })).into()
}
