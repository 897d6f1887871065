//! The spells in which any process has watched a device, and the blind spells between them.

use std::ops::Range;

use bmahs_sqlite::Error;
use rusqlite::{Connection, params};

use crate::history::coverage::MIN_SPELL;

/// The time before the oldest of these counts as blind.
const MAX_SPELLS_PER_DEVICE: i64 = 1000;

/// A stretch of time, in milliseconds since 1970.
pub type Spell = Range<i64>;

/// Adds a spell of a device that has a history, and joins it with those that it touches.
pub fn add(db: &Connection, device: &str, spell: Spell) -> Result<(), Error> {
    if spell.is_empty() || !db.prepare_cached("SELECT 1 FROM devices WHERE id = ?")?.exists([device])? {
        return Ok(());
    }
    let mut joined = spell.clone();
    let mut delete =
        db.prepare_cached("DELETE FROM watches WHERE device = ? AND last >= ? AND first <= ? RETURNING first, last")?;
    let mut touched = delete.query(params![device, spell.start, spell.end])?;
    while let Some(row) = touched.next()? {
        joined = joined.start.min(row.get("first")?)..joined.end.max(row.get("last")?);
    }
    db.prepare_cached("INSERT INTO watches VALUES (?, ?, ?)")?.execute(params![device, joined.start, joined.end])?;
    let trim = "DELETE FROM watches
        WHERE rowid IN (SELECT rowid FROM watches WHERE device = ? ORDER BY last DESC LIMIT -1 OFFSET ?)";
    db.prepare_cached(trim)?.execute(params![device, MAX_SPELLS_PER_DEVICE])?;
    Ok(())
}

/// Returns the spells of a device that reach into `span`, oldest first.
pub fn of_device(db: &Connection, device: &str, span: &Spell) -> Result<Vec<Spell>, Error> {
    let select = "SELECT first, last FROM watches WHERE device = ? AND last > ? AND first < ? ORDER BY last";
    let mut select = db.prepare_cached(select)?;
    let rows = select.query_map(params![device, span.start, span.end], |row| Ok(row.get(0)?..row.get(1)?))?;
    Ok(rows.collect::<Result<_, _>>()?)
}

/// Returns the parts of `span` that lie in none of the `watched` spells, oldest first.
pub fn blind_spells(mut watched: Vec<Spell>, span: &Spell) -> Vec<Spell> {
    watched.sort_by_key(|spell| spell.start);
    watched.push(span.end..span.end);
    let mut blind = Vec::new();
    let mut watched_until = span.start;
    for spell in watched {
        if spell.start.saturating_sub(watched_until) >= MIN_SPELL.as_millis() as i64 {
            blind.push(watched_until..spell.start);
        }
        watched_until = watched_until.max(spell.end);
    }
    blind
}
