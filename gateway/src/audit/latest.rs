//! The newest records, for a reader who would rather skip some than fall behind.

use std::{fs, io, path::Path};

use bmahs_protocol::{Fields, fields};
use serde::{Deserialize, Serialize};

use super::{Query, files, query::Picker};

/// Of each file: some hundreds of records.
const MAX_BYTES: u64 = 128 << 10;

/// A file's number, and an offset in it. The default is before everything.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Place(u64, u64);

#[derive(Default)]
pub struct Latest {
    /// Oldest first.
    pub records: Vec<Fields>,
    pub place: Place,
    /// This is true if some were skipped.
    pub has_gap: bool,
}

impl Latest {
    pub(super) fn read(dir: &Path, after: Place) -> io::Result<Self> {
        let mut numbers = files::numbers(dir)?;
        // A trail that was deleted begins again at 1.
        let Place(first, offset) =
            if numbers.last().is_some_and(|last| *last >= after.0) { after } else { Place(0, 0) };
        numbers.retain(|number| *number >= first);
        let mut latest = Self { has_gap: numbers.len() > 2, ..Self::default() };
        let all = Query::default();
        for number in numbers.split_off(numbers.len().saturating_sub(2)) {
            let length = fs::metadata(files::path(dir, number))?.len();
            let wanted = if number == first && offset <= length { offset } else { 0 };
            let start = wanted.max(length.saturating_sub(MAX_BYTES));
            let lines = files::whole_lines(dir, number, start)?;
            // A start of our own choosing is probably in the middle of a line.
            let first_whole = if start > wanted { memchr::memchr(b'\n', &lines).unwrap_or(0) } else { 0 };
            let mut picker = Picker::new(&all);
            latest.records.extend(picker.pick_all(&lines[first_whole..]));
            if picker.damaged > 0 {
                latest.records.push(fields! { "damaged": picker.damaged });
            }
            latest.place = Place(number, start + lines.len() as u64);
            latest.has_gap |= start > wanted;
        }
        Ok(latest)
    }
}

#[cfg(test)]
mod tests {
    use std::ops::Range;

    use super::*;

    fn append(dir: &Path, numbers: Range<u64>, max_bytes: u64) {
        let lines: String = numbers.map(|n| format!("{{\"n\":{n}}}\n")).collect();
        files::Writer::lock(dir, files::Limit { bytes: max_bytes, may_shrink: true })
            .unwrap()
            .append(&mut lines.into_bytes())
            .unwrap();
    }

    fn numbers(latest: &Latest) -> Vec<u64> {
        latest.records.iter().map(|record| record["n"].as_u64().unwrap()).collect()
    }

    #[test]
    fn a_reader_who_keeps_up_misses_nothing_as_files_turn_over() {
        let (dir, mut place) = (tempfile::tempdir().unwrap(), Place::default());
        for first in (0..300).step_by(3) {
            append(dir.path(), first..first + 3, 800);
            let latest = Latest::read(dir.path(), place).unwrap();
            assert_eq!((numbers(&latest), latest.has_gap), ((first..first + 3).collect(), false));
            place = latest.place;
        }
    }

    #[test]
    fn one_who_does_not_gets_the_newest_and_is_told() {
        let dir = tempfile::tempdir().unwrap();
        append(dir.path(), 0..50_000, 64 << 20);
        let latest = Latest::read(dir.path(), Place::default()).unwrap();
        assert!(latest.has_gap && latest.records.len() < 12_000);
        assert_eq!(numbers(&latest), Vec::from_iter(50_000 - latest.records.len() as u64..50_000));
    }
}
