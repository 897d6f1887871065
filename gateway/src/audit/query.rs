//! Reading the audit trail.

use std::{
    borrow::Cow,
    collections::HashSet,
    io,
    path::{Path, PathBuf},
};

use bmahs_protocol::Fields;
use jiff::Timestamp;
use serde::Deserialize;

use super::{OK, SENT, files};
use crate::{agent, config::Glob};

/// This is the start of 2025, counted from 1970. An earlier time comes from a clock that had not been set.
const EARLIEST: Timestamp = Timestamp::constant(1_735_689_600, 0);

/// Says which records are wanted. The default wants all.
#[derive(Default)]
pub struct Query {
    /// The owner must be this, to the letter. A pattern ignores case, and so could match another's records.
    pub exact_owner: Option<String>,
    pub owner: Option<Glob>,
    pub device: Option<Glob>,
    pub action: Option<Glob>,
    pub only_failed: bool,
    /// Only the records are wanted for which [`is_notable`] holds.
    pub only_notable: bool,
    pub since: Option<Timestamp>,
}

/// A place in the trail: its end when it was opened, and later wherever reading on has got to.
pub struct Tail {
    dir: PathBuf,
    number: u64,
    offset: u64,
    /// This many of the lines that were read were no records.
    pub damaged: u64,
}

/// Picks records from lines, which it must be given newest first.
pub(super) struct RecordFilter<'a> {
    query: &'a Query,
    /// The end of each of these calls has been seen, so its `sent` record adds nothing.
    ended: HashSet<String>,
    /// This is the time of the nearest later record that was made with the clock set.
    next_true_time: Option<Timestamp>,
    pub damaged: u64,
}

/// The fields of a record that a query looks at. They are read without building the rest.
#[derive(Default, Deserialize)]
#[serde(default)]
struct RecordHeader<'a> {
    time: &'a str,
    #[serde(borrow)]
    owner: Cow<'a, str>,
    #[serde(borrow)]
    device: Cow<'a, str>,
    #[serde(borrow)]
    action: Cow<'a, str>,
    #[serde(borrow)]
    outcome: Cow<'a, str>,
    call: Option<&'a str>,
    lost: Option<u64>,
}

impl Tail {
    pub fn open(dir: &Path) -> io::Result<Self> {
        let number = files::numbers(dir)?.pop().unwrap_or(0);
        let (start, lines) = files::lines_before(dir, number, u64::MAX)?;
        Ok(Self { dir: dir.to_owned(), number, offset: start + lines.len() as u64, damaged: 0 })
    }

    /// Returns the last `limit` matching records before this place, oldest first.
    pub fn last(&mut self, query: &Query, limit: usize) -> io::Result<Vec<Fields>> {
        let mut filter = RecordFilter::new(query);
        let mut found = Vec::new();
        let mut numbers = files::numbers(&self.dir)?;
        numbers.retain(|number| *number <= self.number);
        for number in numbers.into_iter().rev() {
            let mut end = if number == self.number { self.offset } else { u64::MAX };
            while end > 0 && found.len() < limit {
                let (start, lines) = files::lines_before(&self.dir, number, end)?;
                let missing = limit - found.len();
                found.extend(newest_first(&lines).filter_map(|line| filter.pick(line)).take(missing));
                end = start;
            }
        }
        self.damaged += filter.damaged;
        found.reverse();
        Ok(found)
    }

    /// Goes back to the start of the trail.
    pub fn rewind(&mut self) {
        self.number = 0;
        self.offset = 0;
    }

    /// Returns the matching records in the rest of the present file, or `None` at the end of the trail.
    pub fn read_on(&mut self, query: &Query) -> io::Result<Option<Vec<Fields>>> {
        // The files are listed before the reading, because a file is complete only once a later one exists.
        let next_number = files::numbers(&self.dir)?.into_iter().find(|number| *number > self.number);
        let lines = files::whole_lines(&self.dir, self.number, self.offset)?;
        match next_number {
            Some(number) => {
                self.number = number;
                self.offset = 0;
            }
            None if lines.is_empty() => return Ok(None),
            None => self.offset += lines.len() as u64,
        }
        let mut filter = RecordFilter::new(query);
        let records = filter.pick_all(&lines);
        self.damaged += filter.damaged;
        Ok(Some(records))
    }
}

impl<'a> RecordFilter<'a> {
    pub fn new(query: &'a Query) -> Self {
        Self { query, ended: HashSet::new(), next_true_time: None, damaged: 0 }
    }

    /// Returns the wanted records among `lines`, oldest first.
    pub fn pick_all(&mut self, lines: &[u8]) -> Vec<Fields> {
        let mut records: Vec<_> = newest_first(lines).filter_map(|line| self.pick(line)).collect();
        records.reverse();
        records
    }

    fn pick(&mut self, line: &[u8]) -> Option<Fields> {
        if line.trim_ascii().is_empty() {
            return None;
        }
        let Ok(header) = serde_json::from_slice::<RecordHeader>(line) else {
            self.damaged += 1;
            return None;
        };
        if let Some(call) = header.call {
            if header.outcome != SENT {
                self.ended.insert(call.to_owned());
            } else if self.ended.remove(call) {
                return None;
            }
        }
        if !self.is_recent(&header) {
            return None;
        }
        // A count of lost records is always wanted, since they might have matched any query.
        if header.lost.is_none() && !self.query.matches(&header) {
            return None;
        }
        let record = serde_json::from_slice(line).ok();
        if record.is_none() {
            self.damaged += 1;
        }
        record
    }

    /// Returns true if the record is recent enough for the query. One from before the clock was set is taken to be as
    /// recent as the next that has a true time.
    fn is_recent(&mut self, header: &RecordHeader) -> bool {
        let Some(since) = self.query.since else { return true };
        if let Ok(time) = header.time.parse::<Timestamp>()
            && time >= EARLIEST
        {
            self.next_true_time = Some(time);
        }
        self.next_true_time.is_none_or(|time| time >= since)
    }
}

impl Query {
    fn matches(&self, header: &RecordHeader) -> bool {
        if self.only_failed && header.outcome == OK {
            return false;
        }
        if self.only_notable && !is_notable(&header.owner, &header.device, &header.action, &header.outcome) {
            return false;
        }
        self.exact_owner.as_ref().is_none_or(|owner| *owner == header.owner)
            && self.owner.as_ref().is_none_or(|glob| matches_owner(glob, &header.owner))
            && self.device.as_ref().is_none_or(|glob| glob.matches(&header.device))
            && self.action.as_ref().is_none_or(|glob| glob.matches(&header.action))
    }
}

/// Returns true if a record tells what the history of devices does not: a call that was refused or has no end, a
/// change of settings, or something that was done to the gateway itself.
pub fn is_notable(owner: &str, device: &str, action: &str, outcome: &str) -> bool {
    let is_in_history = matches!(outcome, OK | "outcome-unknown");
    let is_setup = matches!(action, "add" | "configure" | "forget" | "label");
    !agent::is_viewer(owner) && (!is_in_history || device == "*" || is_setup)
}

/// Returns true if the pattern fits an owner's whole id, or is the name of the token or the client that it ends in.
fn matches_owner(glob: &Glob, owner: &str) -> bool {
    glob.matches(owner) || format!("{owner}-").contains(&format!("-{}-", glob.as_str()))
}

fn newest_first(lines: &[u8]) -> impl Iterator<Item = &[u8]> {
    lines.rsplit(|byte| *byte == b'\n')
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_last_records_are_whole_however_they_fall_across_blocks() {
        let dir = tempfile::tempdir().unwrap();
        let line =
            |n: usize| format!("{{\"n\":{n},\"args\":\"{}\"}}\n", "x".repeat(if n == 70 { 200_000 } else { 1000 }));
        let unfinished = "{\"n\":".to_owned();
        std::fs::write(files::path(dir.path(), 1), (0..200).map(line).chain([unfinished]).collect::<String>()).unwrap();
        for most in [1, 150, 999] {
            let last = Tail::open(dir.path()).unwrap().last(&Query::default(), most).unwrap();
            let numbers: Vec<_> = last.iter().map(|record| record["n"].as_u64().unwrap() as usize).collect();
            assert_eq!(numbers, Vec::from_iter(200 - most.min(200)..200));
        }
    }
}
