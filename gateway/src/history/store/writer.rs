//! Adding to the history within one transaction, and keeping the numbers of series and topics within their limits.

use bmahs_source::{
    clock::Time,
    history::{DAY, HOUR},
};
use bmahs_sqlite::Error;
use rusqlite::{Connection, OptionalExtension, params};

use super::{series, timeline, watches};
use crate::history::{Description, MAX_NAMES_PER_DEVICE, SeriesName, Topic, unsaved::DeviceBatch};

/// With the tiers, this bounds the numbers in the file.
pub const MAX_SERIES: i64 = 1024;
const MAX_TOPICS: i64 = 8192;

/// When a table is full, a row can make room if it has been silent for an hour and was heard for less than a day, as
/// made-up devices are. So can any that has been silent for a month.
const EVICTABLE: &str = "last < ?1 - ?2 AND (last - first < ?3 OR last < ?1 - 30 * ?3)";

pub struct Writer<'a> {
    pub db: &'a Connection,
    pub id: i32,
    now: i64,
    /// Some series or topic has found no room.
    pub has_refused: bool,
    /// These tables are full, and have no row that could make room.
    full_tables: Vec<&'static str>,
    has_evicted: bool,
    added_entries: usize,
}

/// A table in which each device has some rows.
#[derive(Clone, Copy)]
struct Table {
    name: &'static str,
    max_rows: i64,
    max_rows_per_device: usize,
}

const SERIES: Table = Table { name: "series", max_rows: MAX_SERIES, max_rows_per_device: MAX_NAMES_PER_DEVICE };
const TOPICS: Table = Table { name: "topics", max_rows: MAX_TOPICS, max_rows_per_device: 4 * MAX_NAMES_PER_DEVICE };

impl<'a> Writer<'a> {
    pub fn new(db: &'a Connection, id: i32, now: Time) -> Self {
        let now = now.millis();
        Self { db, id, now, has_refused: false, full_tables: Vec::new(), has_evicted: false, added_entries: 0 }
    }

    pub fn write(&mut self, batches: &[DeviceBatch]) -> Result<(), Error> {
        let mut periods = Vec::new();
        for batch in batches {
            let erased_at = self.erasure_since(&batch.id, batch.since.millis())?;
            let mut is_stored = false;
            // A period cannot be split into what came before an erasure and what came after it.
            let kept_series = if erased_at.is_some() { &[] } else { &batch.series[..] };
            for (name, unsaved) in kept_series {
                let Some(series) = self.open_series(&batch.id, name)? else { continue };
                is_stored = true;
                periods.extend(unsaved.0.iter().map(|(start, summary)| (*start, series, *summary)));
                if let (Some(first), Some(last)) = (unsaved.0.keys().next(), unsaved.0.keys().next_back()) {
                    series::note_span(self.db, series, *first, *last)?;
                }
            }
            for (topic, entries) in &batch.topics {
                let entries: Vec<_> = entries.iter().filter(|entry| Some(entry.at.millis()) > erased_at).collect();
                if entries.is_empty() {
                    continue;
                }
                let Some(topic_id) = self.open_topic(&batch.id, topic)? else { continue };
                is_stored = true;
                self.added_entries += timeline::append(self.db, topic_id, topic.kind, entries, self.id)?;
            }
            if is_stored {
                self.put_device(&batch.id, &batch.description)?;
            }
            for spell in &batch.watched {
                let start = spell.start.millis();
                let start = self.erasure_since(&batch.id, start)?.unwrap_or(start);
                watches::add(self.db, &batch.id, start..spell.end.millis())?;
            }
        }
        series::append(self.db, periods)
    }

    /// Deletes the entries that there is no room for, and whatever is then left without a purpose.
    pub fn trim(&mut self) -> Result<(), Error> {
        let has_dropped_topics = timeline::trim(self.db, self.added_entries, self.now)?;
        if has_dropped_topics || self.has_evicted {
            let delete = "DELETE FROM devices
                WHERE id NOT IN (SELECT device FROM series) AND id NOT IN (SELECT device FROM topics)";
            self.db.execute(delete, [])?;
        }
        Ok(())
    }

    /// Stores a description, and leaves the page as it is if nothing has changed.
    pub fn put_device(&self, id: &str, description: &Description) -> Result<(), Error> {
        let upsert = "INSERT INTO devices VALUES (?1, ?2, ?3)
            ON CONFLICT DO UPDATE SET names = ?2, actions = ?3 WHERE names != ?2 OR actions != ?3";
        let names = serde_json::to_string(&description.names)?;
        let actions = serde_json::to_string(&description.actions)?;
        self.db.prepare_cached(upsert)?.execute([id, &names, &actions])?;
        Ok(())
    }

    /// Finds or makes a series. Returns `None` if there is no room for it.
    pub fn open_series(&mut self, device: &str, series: &SeriesName) -> Result<Option<i64>, Error> {
        let SeriesName { name, unit, is_state } = series;
        let select = "SELECT id FROM series WHERE device = ? AND name = ? AND unit = ?";
        let known = self.db.prepare_cached(select)?.query_row([device, name, unit], |row| row.get(0)).optional()?;
        if known.is_some() || !self.make_room(SERIES, device)? {
            return Ok(known);
        }
        let insert = "INSERT INTO series (device, name, unit, is_state, first, last) VALUES (?1, ?2, ?3, ?4, ?5, ?5)";
        Ok(Some(self.db.prepare_cached(insert)?.insert(params![device, name, unit, is_state, self.now])?))
    }

    /// Finds or makes a topic. Returns `None` if there is no room for it.
    pub fn open_topic(&mut self, device: &str, topic: &Topic) -> Result<Option<i64>, Error> {
        let key = [device, topic.kind.name(), &topic.name];
        let select = "SELECT id FROM topics WHERE device = ? AND kind = ? AND name = ?";
        let known = self.db.prepare_cached(select)?.query_row(key, |row| row.get(0)).optional()?;
        if known.is_some() || !self.make_room(TOPICS, device)? {
            return Ok(known);
        }
        let insert = "INSERT INTO topics (device, kind, name, first, last) VALUES (?, ?, ?, ?, 0)";
        Ok(Some(self.db.prepare_cached(insert)?.insert(params![key[0], key[1], key[2], self.now])?))
    }

    /// Returns when another process has erased the device since then, if one has. A time that is still to come was stamped
    /// before the clock was set back, and does not count.
    fn erasure_since(&self, device: &str, since: i64) -> Result<Option<i64>, Error> {
        let mut select = self.db.prepare_cached("SELECT at FROM erasures WHERE device = ? AND at > ? AND at <= ?")?;
        Ok(select.query_row(params![device, since, self.now], |row| row.get(0)).optional()?)
    }

    /// Returns true if the table can take another row of this device, perhaps after one has been evicted.
    fn make_room(&mut self, table: Table, device: &str) -> Result<bool, Error> {
        let Table { name, max_rows, max_rows_per_device } = table;
        let count_own = format!("SELECT count(*) FROM {name} WHERE device = ?");
        let own_rows: i64 = self.db.prepare_cached(&count_own)?.query_row([device], |row| row.get(0))?;
        let has_room = if own_rows >= max_rows_per_device as i64 {
            self.evict(name, Some(device))?
        } else if self.full_tables.contains(&name) {
            false
        } else {
            let count = format!("SELECT count(*) FROM {name}");
            let rows: i64 = self.db.prepare_cached(&count)?.query_row([], |row| row.get(0))?;
            let has_room = rows < max_rows || self.evict(name, None)?;
            if !has_room {
                self.full_tables.push(name);
            }
            has_room
        };
        self.has_refused |= !has_room;
        Ok(has_room)
    }

    /// Deletes the row that will be missed least, if any may go. The periods of a series expire in time.
    fn evict(&mut self, table: &str, device: Option<&str>) -> Result<bool, Error> {
        let of_device = if device.is_some() { "device = ?4" } else { "?4 IS NULL" };
        let delete = format!(
            "DELETE FROM {table} WHERE id = (SELECT id FROM {table} WHERE {of_device} AND {EVICTABLE} ORDER BY last - first LIMIT 1)"
        );
        let deleted = self.db.prepare_cached(&delete)?.execute(params![self.now, HOUR * 1000, DAY * 1000, device])?;
        self.has_evicted |= deleted > 0;
        Ok(deleted > 0)
    }
}
