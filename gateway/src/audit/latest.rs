//! The newest records, for a reader who would rather skip some than fall behind.

use std::{fs, io, path::Path};

use bmahs_protocol::{Fields, fields};
use serde::{Deserialize, Serialize};

use super::{Query, files, query::RecordFilter};

/// Only this many of the newest files are read.
const MAX_FILES: usize = 2;
/// Only this much of the end of each file is read, which is some hundreds of records.
const MAX_BYTES: u64 = 128 << 10;
/// A first reading looks this far back in each file, since notable records are few among the others.
const MAX_FIRST_BYTES: u64 = 4 << 20;

/// A file's number, and an offset in it. The default is before everything.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Place(u64, u64);

#[derive(Default)]
pub struct Latest {
    /// The oldest comes first.
    pub records: Vec<Fields>,
    /// The next reading goes on from here.
    pub place: Place,
    /// This is true if some records were skipped.
    pub has_gap: bool,
}

impl Latest {
    pub(super) fn read(dir: &Path, after: Option<Place>) -> io::Result<Self> {
        let query = Query { only_notable: after.is_none(), ..Query::default() };
        let max_bytes = if after.is_none() { MAX_FIRST_BYTES } else { MAX_BYTES };
        let after = after.unwrap_or_default();
        let mut numbers = files::numbers(dir)?;
        // A trail that was deleted begins again at 1.
        let is_same_trail = numbers.last().is_some_and(|last| *last >= after.0);
        let Place(first_number, first_offset) = if is_same_trail { after } else { Place::default() };
        numbers.retain(|number| *number >= first_number);

        let skipped_files = numbers.len().saturating_sub(MAX_FILES);
        let mut latest = Self { has_gap: skipped_files > 0, ..Self::default() };
        for &number in &numbers[skipped_files..] {
            let offset = if number == first_number { first_offset } else { 0 };
            latest.read_file(dir, number, offset, max_bytes, &query)?;
        }
        Ok(latest)
    }

    /// Adds the newest of the records that one file has after `offset`.
    fn read_file(&mut self, dir: &Path, number: u64, offset: u64, max_bytes: u64, query: &Query) -> io::Result<()> {
        let length = fs::metadata(files::path(dir, number))?.len();
        // A file that is shorter than the offset is a new one with the old number.
        let offset = if offset <= length { offset } else { 0 };
        let start = offset.max(length.saturating_sub(max_bytes));
        let lines = files::whole_lines(dir, number, start)?;
        let mut first_whole = 0;
        if start > offset {
            self.has_gap = true;
            // A start of our own choosing is probably in the middle of a line.
            first_whole = memchr::memchr(b'\n', &lines).unwrap_or(0);
        }

        let mut filter = RecordFilter::new(query);
        self.records.extend(filter.pick_all(&lines[first_whole..]));
        if filter.damaged > 0 {
            self.records.push(fields! { "damaged": filter.damaged });
        }
        self.place = Place(number, start + lines.len() as u64);
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::ops::Range;

    use super::*;

    fn append(dir: &Path, numbers: Range<u64>, max_bytes: u64) {
        let lines: String = numbers.map(|n| format!("{{\"n\":{n}}}\n")).collect();
        files::TrailWriter::lock(dir, files::SizeLimit { bytes: max_bytes, may_shrink: true })
            .unwrap()
            .append(&mut lines.into_bytes())
            .unwrap();
    }

    fn numbers(latest: &Latest) -> Vec<u64> {
        latest.records.iter().map(|record| record["n"].as_u64().unwrap()).collect()
    }

    #[test]
    fn a_reader_who_keeps_up_misses_nothing_as_files_turn_over() {
        let dir = tempfile::tempdir().unwrap();
        let mut place = Place::default();
        for first in (0..300).step_by(3) {
            append(dir.path(), first..first + 3, 800);
            let latest = Latest::read(dir.path(), Some(place)).unwrap();
            assert_eq!((numbers(&latest), latest.has_gap), ((first..first + 3).collect(), false));
            place = latest.place;
        }
    }

    #[test]
    fn one_who_does_not_gets_the_newest_and_is_told() {
        let dir = tempfile::tempdir().unwrap();
        append(dir.path(), 0..50_000, 64 << 20);
        let latest = Latest::read(dir.path(), Some(Place::default())).unwrap();
        assert!(latest.has_gap && latest.records.len() < 12_000);
        assert_eq!(numbers(&latest), Vec::from_iter(50_000 - latest.records.len() as u64..50_000));
    }
}
