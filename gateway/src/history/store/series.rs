//! The numbers on disk: a series for each reading, and its periods in each tier.

use std::collections::BTreeSet;

use bmahs_source::{
    clock::Time,
    history::{Summary, TIERS, Tier, floor},
};
use bmahs_sqlite::Error;
use rusqlite::{Connection, OptionalExtension, Row, params};

use crate::history::{Chart, Periods, SeriesName};

/// The start of a period of the finest tier, the id of its series, and its summary.
type NewPeriod = (i64, i64, Summary);

pub struct StoredSeries {
    pub id: i64,
    pub name: SeriesName,
    pub first: Time,
}

/// One stored period. Its times are in seconds.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Period {
    pub width: i64,
    pub start: i64,
    pub summary: Summary,
}

/// Adds to the finest tier, and works out the others from it.
pub fn append(db: &Connection, mut periods: Vec<NewPeriod>) -> Result<(), Error> {
    periods.sort_by_key(|(start, series, _)| (*start, *series));
    // This goes a period at a time, so that no finer row expires before the coarser ones have been made from it.
    let coarsest = TIERS[TIERS.len() - 1].width;
    for chunk in periods.chunk_by(|(one, ..), (other, ..)| floor(*one, coarsest) == floor(*other, coarsest)) {
        append_to_all_tiers(db, chunk)?;
    }
    Ok(())
}

/// Adds a period from an archive to its own tier alone. Adding the same one again changes nothing.
pub fn import(db: &Connection, series: i64, period: Period) -> Result<(), Error> {
    let Period { width, start, mut summary } = period;
    match get(db, width, start, series)? {
        Some(stored) if stored == summary => return Ok(()),
        Some(stored) => summary.join(stored),
        None => {}
    }
    summary.weight = summary.weight.min(width * 1000);
    replace(db, width, start, series, summary)
}

/// Notes that a series has periods that start at these two times.
pub fn note_span(db: &Connection, series: i64, first: i64, last: i64) -> Result<(), Error> {
    let update = "UPDATE series SET first = min(first, ?2 * 1000), last = max(last, ?3 * 1000) WHERE id = ?1";
    db.prepare_cached(update)?.execute([series, first, last])?;
    Ok(())
}

pub fn of_device(db: &Connection, device: &str) -> Result<Vec<StoredSeries>, Error> {
    let mut select =
        db.prepare_cached("SELECT id, name, unit, is_state, first FROM series WHERE device = ? ORDER BY id")?;
    let rows = select.query_map([device], |row| {
        let name = SeriesName { name: row.get("name")?, unit: row.get("unit")?, is_state: row.get("is_state")? };
        Ok(StoredSeries { id: row.get("id")?, name, first: row.get::<_, i64>("first")?.into() })
    })?;
    Ok(rows.collect::<Result<_, _>>()?)
}

/// Returns the periods that a chart needs.
pub fn read(db: &Connection, series: i64, chart: &Chart) -> Result<Periods, Error> {
    let mut periods = Periods::default();
    for start in (chart.from..chart.to).step_by(chart.width as usize) {
        if let Some(summary) = get(db, chart.width, start, series)? {
            periods.add(start, summary);
        }
    }
    Ok(periods)
}

/// Returns the periods of every tier of a device's series, each with the id of its series.
pub fn read_all(db: &Connection, device: &str) -> Result<Vec<(i64, Period)>, Error> {
    let select = "SELECT min, mean, max, weight, width, start, series FROM periods
        WHERE series IN (SELECT id FROM series WHERE device = ?) ORDER BY width, start";
    let mut select = db.prepare_cached(select)?;
    let rows = select.query_map([device], |row| {
        let period = Period { width: row.get("width")?, start: row.get("start")?, summary: read_summary(row)? };
        Ok((row.get("series")?, period))
    })?;
    Ok(rows.collect::<Result<_, _>>()?)
}

fn append_to_all_tiers(db: &Connection, periods: &[NewPeriod]) -> Result<(), Error> {
    let finest = TIERS[0];
    for &(start, series, mut summary) in periods {
        if let Some(stored) = get(db, finest.width, start, series)? {
            summary.join(stored);
        }
        // Two processes may have heard the same five minutes, which must not then count double.
        summary.weight = summary.weight.min(finest.width * 1000);
        put(db, finest, start, series, summary)?;
    }
    for [finer, tier] in TIERS.array_windows() {
        let touched: BTreeSet<_> =
            periods.iter().map(|(start, series, _)| (floor(*start, tier.width), *series)).collect();
        for (start, series) in touched {
            let mut parts = Vec::new();
            for part_start in (start..start + tier.width).step_by(finer.width as usize) {
                parts.extend(get(db, finer.width, part_start, series)?);
            }
            let Some((&first, rest)) = parts.split_first() else { continue };
            let mut whole = first;
            for part in rest {
                whole.join(*part);
            }
            put(db, *tier, start, series, whole)?;
        }
    }
    Ok(())
}

fn get(db: &Connection, width: i64, start: i64, series: i64) -> Result<Option<Summary>, Error> {
    let select = "SELECT min, mean, max, weight FROM periods WHERE width = ? AND start = ? AND series = ?";
    Ok(db.prepare_cached(select)?.query_row([width, start, series], read_summary).optional()?)
}

fn put(db: &Connection, tier: Tier, start: i64, series: i64, summary: Summary) -> Result<(), Error> {
    // Each new period pushes out one expired period and no more, so a clock that leaps ahead wipes nothing.
    if !db.prepare_cached("SELECT 1 FROM periods WHERE width = ? AND start = ?")?.exists([tier.width, start])? {
        let expire = "DELETE FROM periods WHERE width = ?1 AND start < ?2
            AND start = (SELECT min(start) FROM periods WHERE width = ?1)";
        db.prepare_cached(expire)?.execute([tier.width, start - tier.retention])?;
    }
    replace(db, tier.width, start, series, summary)
}

fn replace(db: &Connection, width: i64, start: i64, series: i64, summary: Summary) -> Result<(), Error> {
    let Summary { min, mean, max, weight } = summary;
    let mut insert = db.prepare_cached("INSERT OR REPLACE INTO periods VALUES (?, ?, ?, ?, ?, ?, ?)")?;
    insert.execute(params![width, start, series, min, mean, max, weight])?;
    Ok(())
}

fn read_summary(row: &Row) -> rusqlite::Result<Summary> {
    Ok(Summary { min: row.get(0)?, mean: row.get(1)?, max: row.get(2)?, weight: row.get(3)? })
}
