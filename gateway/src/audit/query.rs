//! Reading the audit trail.

use std::{
    borrow::Cow,
    collections::HashSet,
    io,
    path::{Path, PathBuf},
    time::{Duration, SystemTime},
};

use bmahs_protocol::Fields;
use serde::Deserialize;

use super::{OK, SENT, files};
use crate::config::Glob;

/// The start of 2025, since 1970. An earlier time comes from a clock that had not been set.
const EARLIEST: Duration = Duration::from_secs(1_735_689_600);

/// Which records are wanted. The default wants all.
#[derive(Default)]
pub struct Query {
    /// An owner, to the letter. A pattern ignores case, and so could match another's records.
    pub exact_owner: Option<String>,
    pub owner: Option<Glob>,
    pub device: Option<Glob>,
    pub action: Option<Glob>,
    pub only_failed: bool,
    pub since: Option<SystemTime>,
}

/// A place in the trail: its end when it was opened, and later wherever reading on has got to.
pub struct Tail {
    dir: PathBuf,
    number: u64,
    offset: u64,
    /// How many of the lines that were read were no records.
    pub damaged: u64,
}

/// Picks records from lines, which it must be given newest first.
pub(super) struct Picker<'a> {
    query: &'a Query,
    /// The calls whose end has been seen, and whose `sent` record therefore adds nothing.
    ended: HashSet<String>,
    /// The time of the last record seen that has a true one.
    later: Option<SystemTime>,
    pub damaged: u64,
}

/// What a query looks at, read without building the rest.
#[derive(Default, Deserialize)]
#[serde(default)]
struct Head<'a> {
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

    /// The last `most` matching records before this place, oldest first.
    pub fn last(&mut self, query: &Query, most: usize) -> io::Result<Vec<Fields>> {
        let mut picker = Picker::new(query);
        let mut found = Vec::new();
        for number in files::numbers(&self.dir)?.into_iter().rev().filter(|number| *number <= self.number) {
            let mut end = if number == self.number { self.offset } else { u64::MAX };
            while end > 0 && found.len() < most {
                let lines;
                (end, lines) = files::lines_before(&self.dir, number, end)?;
                let picked = lines.rsplit(|b| *b == b'\n').filter_map(|line| picker.pick(line));
                found.extend(picked.take(most - found.len()));
            }
        }
        self.damaged += picker.damaged;
        found.reverse();
        Ok(found)
    }

    pub fn rewind(&mut self) {
        (self.number, self.offset) = (0, 0);
    }

    /// The matching records of the next stretch, at most a file. `None` at the end of the trail.
    pub fn read_on(&mut self, query: &Query) -> io::Result<Option<Vec<Fields>>> {
        // Listed first: once a later file exists, an earlier one is complete.
        let next = files::numbers(&self.dir)?.into_iter().find(|number| *number > self.number);
        let lines = files::whole_lines(&self.dir, self.number, self.offset)?;
        self.offset += lines.len() as u64;
        if let Some(next) = next {
            (self.number, self.offset) = (next, 0);
        }
        let mut picker = Picker::new(query);
        let records = picker.pick_all(&lines);
        self.damaged += picker.damaged;
        Ok((next.is_some() || !lines.is_empty()).then_some(records))
    }
}

impl<'a> Picker<'a> {
    pub fn new(query: &'a Query) -> Self {
        Self { query, ended: HashSet::new(), later: None, damaged: 0 }
    }

    /// Returns the wanted records among `lines`, oldest first.
    pub fn pick_all(&mut self, lines: &[u8]) -> Vec<Fields> {
        let mut records: Vec<_> = lines.rsplit(|b| *b == b'\n').filter_map(|line| self.pick(line)).collect();
        records.reverse();
        records
    }

    fn pick(&mut self, line: &[u8]) -> Option<Fields> {
        if line.trim_ascii().is_empty() {
            return None;
        }
        let Ok(head) = serde_json::from_slice::<Head>(line) else {
            self.damaged += 1;
            return None;
        };
        if let Some(call) = head.call {
            if head.outcome != SENT {
                self.ended.insert(call.to_owned());
            } else if self.ended.remove(call) {
                return None;
            }
        }
        // What was lost might have matched any query.
        if !self.is_recent(&head) || (head.lost.is_none() && !self.query.matches(&head)) {
            return None;
        }
        let record = serde_json::from_slice(line).ok();
        if record.is_none() {
            self.damaged += 1;
        }
        record
    }

    /// A record from before the clock was set is taken to be as recent as the next that has a true time.
    fn is_recent(&mut self, head: &Head) -> bool {
        let Some(since) = self.query.since else { return true };
        if let Ok(time) = humantime::parse_rfc3339(head.time)
            && time >= SystemTime::UNIX_EPOCH + EARLIEST
        {
            self.later = Some(time);
        }
        self.later.is_none_or(|time| time >= since)
    }
}

impl Query {
    fn matches(&self, head: &Head) -> bool {
        let fits = |glob: &Option<Glob>, text: &str| glob.as_ref().is_none_or(|glob| glob.matches(text));
        // An owner's id ends in the names of its token and client.
        let is_in_owner = |name: &Glob| format!("{}-", head.owner).contains(&format!("-{}-", name.as_str()));
        self.exact_owner.as_ref().is_none_or(|owner| *owner == head.owner)
            && (fits(&self.owner, &head.owner) || self.owner.as_ref().is_some_and(is_in_owner))
            && fits(&self.device, &head.device)
            && fits(&self.action, &head.action)
            && !(self.only_failed && head.outcome == OK)
    }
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
