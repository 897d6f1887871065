//! The timeline on disk. What several processes have seen is stored once.
//!
//! Processes save in any order, so a state that looks like no change may turn out to be one when another process stores
//! what came just before it. It therefore waits among the repeats for a while, with its cause.

use std::{
    ops::{ControlFlow, Range},
    sync::Arc,
};

use bmahs_source::{Actor, Origin, clock::Time, history::DAY};
use bmahs_sqlite::Error;
use rusqlite::{Connection, OptionalExtension, Row, params};

use crate::history::{Cause, Entry, Kind, Timing, Topic};

pub const MAX_ENTRIES_PER_TOPIC: i64 = 10_000;
const MAX_ENTRIES: i64 = 200_000;
const MAX_AGE_MS: i64 = 400 * DAY * 1000;
/// Two processes date the same thing at most this far apart.
const TOLERANCE_MS: i64 = 1500;
/// A process saves a state within this time, so an older repeat stays one.
const MAX_SAVE_LAG_MS: i64 = 360_000;
/// The column `earliest` has this for a value that was seen for the first time.
const FIRST_SEEN: i64 = 0;
const INSERT_ENTRY: &str = "INSERT INTO entries VALUES (NULL, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)";
const INSERT_REPEAT: &str = "INSERT OR REPLACE INTO repeats VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)";

/// An entry as it is in the file.
struct StoredEntry {
    id: i64,
    writer: i32,
    entry: Entry,
}

pub struct StoredTopic {
    pub id: i64,
    pub topic: Topic,
    pub first: Time,
}

/// Adds the entries that are not stored yet, and returns how many those were.
pub fn append<'a>(
    db: &Connection,
    topic: i64,
    kind: Kind,
    entries: impl IntoIterator<Item = &'a Entry>,
    writer: i32,
) -> Result<usize, Error> {
    let mut added = 0;
    let mut matched_events = Vec::new();
    for entry in entries {
        let timing = match kind {
            Kind::State => place_state(db, topic, entry, writer)?,
            Kind::Event if match_event(db, topic, entry, writer, &mut matched_events)? => None,
            _ => Some(entry.timing),
        };
        if let Some(timing) = timing {
            insert(db, INSERT_ENTRY, topic, entry, timing, writer)?;
            added += 1;
        }
        let update = "UPDATE topics SET first = min(first, ?2), last = max(last, ?2) WHERE id = ?1";
        db.prepare_cached(update)?.execute([topic, entry.at.millis()])?;
    }
    let count: i64 =
        db.prepare_cached("SELECT count FROM topics WHERE id = ?")?.query_row([topic], |row| row.get(0))?;
    delete_oldest(db, topic, count - MAX_ENTRIES_PER_TOPIC)?;
    Ok(added)
}

/// Deletes entries that are too old or too many, after `added` have come. Returns true if a topic has gone with them.
pub fn trim(db: &Connection, added: usize, now: i64) -> Result<bool, Error> {
    // Each new entry pushes out two expired ones and no more, so a clock that leaps ahead wipes nothing.
    let expire = "DELETE FROM entries WHERE id IN (SELECT id FROM entries WHERE at < ? ORDER BY at LIMIT ?)";
    let expired = db.prepare_cached(expire)?.execute([now - MAX_AGE_MS, 2 * added as i64])?;
    trim_to(db, MAX_ENTRIES)?;
    db.prepare_cached("DELETE FROM repeats WHERE at NOT BETWEEN ?1 - ?2 AND ?1 + ?2")?
        .execute([now, MAX_SAVE_LAG_MS])?;
    Ok(expired > 0 && db.execute("DELETE FROM topics WHERE count <= 0", [])? > 0)
}

/// Takes entries from the largest topics until no more than `limit` are left, so that a flood costs only its own.
pub fn trim_to(db: &Connection, limit: i64) -> Result<(), Error> {
    let total: i64 = db.prepare_cached("SELECT ifnull(sum(count), 0) FROM topics")?.query_row([], |row| row.get(0))?;
    let mut surplus = total - limit;
    while surplus > 0 {
        let mut select = db.prepare_cached("SELECT id, count FROM topics ORDER BY count DESC LIMIT 1")?;
        let (topic, count): (i64, i64) = select.query_row([], |row| Ok((row.get(0)?, row.get(1)?)))?;
        let deleted = delete_oldest(db, topic, surplus.min(count / 4 + 1))?;
        if deleted == 0 {
            // The count was damaged.
            db.execute("UPDATE topics SET count = 0 WHERE id = ?", [topic])?;
            break;
        }
        surplus -= deleted as i64;
    }
    Ok(())
}

/// Returns a device's topics. Those of a kind that a later version has added are left out.
pub fn topics(db: &Connection, device: &str) -> Result<Vec<StoredTopic>, Error> {
    let mut topics = Vec::new();
    let mut select = db.prepare_cached("SELECT id, kind, name, first FROM topics WHERE device = ? ORDER BY id")?;
    let mut rows = select.query([device])?;
    while let Some(row) = rows.next()? {
        if let Some(kind) = Kind::from_name(&row.get::<_, String>("kind")?) {
            let topic = Topic { kind, name: row.get("name")? };
            topics.push(StoredTopic { id: row.get("id")?, topic, first: row.get::<_, i64>("first")?.into() });
        }
    }
    Ok(topics)
}

/// Returns how many entries a topic has in a span of milliseconds, and the time of the latest.
pub fn count(db: &Connection, topic: i64, span: &Range<i64>) -> Result<(usize, i64), Error> {
    let select = "SELECT count(*), ifnull(max(at), 0) FROM entries WHERE topic = ? AND at >= ? AND at < ?";
    let read = |row: &Row| Ok((row.get::<_, i64>(0)? as usize, row.get(1)?));
    Ok(db.prepare_cached(select)?.query_row([topic, span.start, span.end], read)?)
}

/// Returns the last `limit` entries of a topic in a span of milliseconds, oldest first.
pub fn last(db: &Connection, topic: i64, span: &Range<i64>, limit: usize) -> Result<Vec<Entry>, Error> {
    let select = "SELECT * FROM entries WHERE topic = ? AND at >= ? AND at < ? ORDER BY at DESC, id DESC LIMIT ?";
    let limit = i64::try_from(limit).unwrap_or(i64::MAX);
    let mut select = db.prepare_cached(select)?;
    let mut entries =
        select.query_map([topic, span.start, span.end, limit], read_entry)?.collect::<Result<Vec<_>, _>>()?;
    entries.reverse();
    Ok(entries)
}

/// Shows `visit` each entry in a span of milliseconds whose topic `find_topic` knows, until it has seen enough.
pub fn visit_newest_first<T>(
    db: &Connection,
    span: &Range<i64>,
    find_topic: impl Fn(i64) -> Option<T>,
    mut visit: impl FnMut(T, Entry) -> ControlFlow<()>,
) -> Result<(), Error> {
    let mut select = db.prepare_cached("SELECT * FROM entries WHERE at >= ? AND at < ? ORDER BY at DESC, id DESC")?;
    let mut rows = select.query([span.start, span.end])?;
    while let Some(row) = rows.next()? {
        if let Some(topic) = find_topic(row.get("topic")?)
            && visit(topic, read_entry(row)?).is_break()
        {
            break;
        }
    }
    Ok(())
}

/// Compares a state with those that are stored around its time. Returns its timing, or `None` if it is no change.
fn place_state(db: &Connection, topic: i64, entry: &Entry, writer: i32) -> Result<Option<Timing>, Error> {
    let at = entry.at.millis();
    let select_before = "SELECT * FROM entries WHERE topic = ? AND at <= ? ORDER BY at DESC, id DESC LIMIT 1";
    let select_after = "SELECT * FROM entries WHERE topic = ? AND at > ? ORDER BY at, id LIMIT 1";
    let before = neighbour(db, select_before, topic, at)?;
    if let Some(before) = &before
        && before.entry.value == entry.value
        && entry.skipped == 0
    {
        if at - before.entry.at.millis() <= TOLERANCE_MS {
            add_cause(db, before.id, entry, writer)?;
        }
        insert(db, INSERT_REPEAT, topic, entry, entry.timing, writer)?;
        return Ok(None);
    }

    let after = neighbour(db, select_after, topic, at)?;
    let next_change = after.as_ref().map_or(i64::MAX, |after| after.entry.at.millis());
    if !promote_repeat(db, topic, entry, next_change, writer)?
        && let Some(after) = after
        && after.entry.value == entry.value
        && after.entry.skipped == 0
    {
        // Another process has seen this change too. A device may tell of it just before it answers the control.
        if entry.cause == Cause::Device && is_certain_cause(&after.entry) && next_change - at <= TOLERANCE_MS {
            return Ok(None);
        }
        db.prepare_cached("DELETE FROM entries WHERE id = ?")?.execute([after.id])?;
        insert(db, INSERT_REPEAT, topic, &after.entry, after.entry.timing, after.writer)?;
    }

    let Some(before) = before else { return Ok(Some(entry.timing)) };
    let last_heard: i64 =
        db.prepare_cached("SELECT last FROM topics WHERE id = ?")?.query_row([topic], |row| row.get(0))?;
    let mut old_value_seen = before.entry.at;
    if last_heard < at {
        old_value_seen = old_value_seen.max(last_heard.into());
    }
    Ok(Some(timing_after(entry.timing, old_value_seen)))
}

/// Makes a change of the first repeat that follows `entry` and comes before the next change. Another process has taken
/// that for no change, since `entry` was not saved yet. Returns true if there was such a repeat.
fn promote_repeat(db: &Connection, topic: i64, entry: &Entry, next_change: i64, writer: i32) -> Result<bool, Error> {
    let select = "SELECT 0 AS id, * FROM repeats
        WHERE topic = ? AND at > ? AND at < ? AND value != ? AND writer != ? ORDER BY at LIMIT 1";
    let params = params![topic, entry.at.millis(), next_change, entry.value, writer];
    let Some(repeat) = db.prepare_cached(select)?.query_row(params, read_stored).optional()? else { return Ok(false) };
    let delete = "DELETE FROM repeats WHERE topic = ? AND at = ? AND writer = ?";
    db.prepare_cached(delete)?.execute(params![topic, repeat.entry.at.millis(), repeat.writer])?;
    insert(db, INSERT_ENTRY, topic, &repeat.entry, timing_after(repeat.entry.timing, entry.at), repeat.writer)?;
    Ok(true)
}

/// Returns the timing of a change, now that the old value is known to have been seen at this time.
fn timing_after(timing: Timing, old_value_seen: Time) -> Timing {
    match timing {
        Timing::Exact => Timing::Exact,
        Timing::After(seen) => Timing::After(seen.max(old_value_seen)),
        Timing::FirstSeen => Timing::After(old_value_seen),
    }
}

fn neighbour(db: &Connection, select: &str, topic: i64, at: i64) -> Result<Option<StoredEntry>, Error> {
    Ok(db.prepare_cached(select)?.query_row([topic, at], read_stored).optional()?)
}

/// Returns true if a caller has made this change, and has not perhaps only confirmed it.
fn is_certain_cause(entry: &Entry) -> bool {
    entry.cause != Cause::Device && entry.timing == Timing::Exact
}

/// Names the cause of a change that is stored as merely reported, if `entry` is certain of it.
fn add_cause(db: &Connection, id: i64, entry: &Entry, writer: i32) -> Result<(), Error> {
    if is_certain_cause(entry) {
        let [origin, agent, token, client, rule] = cause_columns(&entry.cause);
        let update = "UPDATE entries SET origin = ?, agent = ?, token = ?, client = ?, rule = ?, writer = ?,
            earliest = NULL WHERE id = ? AND origin IS NULL";
        db.prepare_cached(update)?.execute(params![origin, agent, token, client, rule, writer, id])?;
    }
    Ok(())
}

/// Returns true if another process has stored this event. Each stored event stands for only one of ours.
fn match_event(db: &Connection, topic: i64, entry: &Entry, writer: i32, matched: &mut Vec<i64>) -> Result<bool, Error> {
    let select = "SELECT id FROM entries WHERE topic = ?1 AND at BETWEEN ?2 - ?3 AND ?2 + ?3
        AND value = ?4 AND writer != ?5 ORDER BY at";
    let mut select = db.prepare_cached(select)?;
    let mut rows = select.query(params![topic, entry.at.millis(), TOLERANCE_MS, entry.value, writer])?;
    while let Some(row) = rows.next()? {
        let id = row.get(0)?;
        if !matched.contains(&id) {
            matched.push(id);
            return Ok(true);
        }
    }
    Ok(false)
}

fn insert(
    db: &Connection,
    statement: &str,
    topic: i64,
    entry: &Entry,
    timing: Timing,
    writer: i32,
) -> Result<(), Error> {
    let earliest = match timing {
        Timing::Exact => None,
        Timing::After(time) => Some(time.millis()),
        Timing::FirstSeen => Some(FIRST_SEEN),
    };
    let [origin, agent, token, client, rule] = cause_columns(&entry.cause);
    let at = entry.at.millis();
    let outcome = entry.outcome.as_deref();
    let Entry { value, skipped, .. } = entry;
    let mut insert = db.prepare_cached(statement)?;
    insert
        .execute(params![topic, at, earliest, value, outcome, skipped, writer, origin, agent, token, client, rule])?;
    Ok(())
}

fn delete_oldest(db: &Connection, topic: i64, count: i64) -> Result<usize, Error> {
    if count <= 0 {
        return Ok(0);
    }
    let delete = "DELETE FROM entries WHERE id IN (SELECT id FROM entries WHERE topic = ? ORDER BY at LIMIT ?)";
    Ok(db.prepare_cached(delete)?.execute([topic, count])?)
}

/// Returns the columns `origin`, `agent`, `token`, `client` and `rule`.
fn cause_columns(cause: &Cause) -> [Option<&str>; 5] {
    let Cause::Actor(actor) = cause else { return [None; 5] };
    let Actor { agent_id, origin, token_name, client_name, rule } = &**actor;
    [Some(origin.name()), Some(agent_id), token_name.as_deref(), client_name.as_deref(), rule.as_deref()]
}

fn read_cause(row: &Row) -> rusqlite::Result<Cause> {
    let origin: Option<String> = row.get("origin")?;
    let Some(origin) = origin.as_deref().and_then(Origin::from_name) else { return Ok(Cause::Device) };
    Ok(Cause::Actor(Arc::new(Actor {
        agent_id: row.get::<_, Option<String>>("agent")?.unwrap_or_default(),
        origin,
        token_name: row.get("token")?,
        client_name: row.get("client")?,
        rule: row.get("rule")?,
    })))
}

fn read_stored(row: &Row) -> rusqlite::Result<StoredEntry> {
    Ok(StoredEntry { id: row.get("id")?, writer: row.get("writer").unwrap_or_default(), entry: read_entry(row)? })
}

fn read_entry(row: &Row) -> rusqlite::Result<Entry> {
    let timing = match row.get::<_, Option<i64>>("earliest")? {
        None => Timing::Exact,
        Some(FIRST_SEEN) => Timing::FirstSeen,
        Some(millis) => Timing::After(millis.into()),
    };
    let cause = read_cause(row)?;
    let writer = if cause == Cause::Device { None } else { row.get("writer").ok() };
    Ok(Entry {
        at: row.get::<_, i64>("at")?.into(),
        timing,
        value: row.get("value")?,
        cause,
        writer,
        outcome: row.get::<_, Option<String>>("outcome")?.map(Into::into),
        skipped: u32::try_from(row.get::<_, i64>("skipped")?).unwrap_or_default(),
    })
}
