//! History on disk. Rows are in order of time, so a save for every sensor touches only the last few pages.

use std::collections::BTreeSet;

use bmahs_ble_decode::Address;
use bmahs_sqlite::{Error, Mode};
use rusqlite::{Connection, OptionalExtension, params};

use super::{Store, StoreError};
use crate::history::{Chart, FINEST, Summary, TIERS, Tier, Track, floor};

pub const SCHEMA: &str = "
    CREATE TABLE series (
        id INTEGER PRIMARY KEY AUTOINCREMENT,
        address TEXT NOT NULL,
        name TEXT NOT NULL,
        unit TEXT NOT NULL,
        UNIQUE (address, name, unit)
    ) STRICT;
    CREATE TABLE history (
        width INTEGER NOT NULL,
        start INTEGER NOT NULL,
        series INTEGER NOT NULL,
        min REAL NOT NULL,
        mean REAL NOT NULL,
        max REAL NOT NULL,
        weight INTEGER NOT NULL,
        PRIMARY KEY (width, start, series)
    ) STRICT, WITHOUT ROWID;";
/// No more than this many readings of all sensors together have a history. With the tiers, this bounds the file.
pub const MAX_SERIES: i64 = 1024;

impl Store {
    /// Adds to the finest tier, and works out the others from it.
    pub fn append_history(&mut self, sensors: &[(Address, Vec<Track>)]) -> Result<(), StoreError> {
        self.transact(Mode::Write, |db| {
            let mut rows = Vec::new();
            for (address, tracks) in sensors {
                for track in tracks {
                    let Some(series) = open_series(db, *address, track)? else { continue };
                    rows.extend(track.periods.iter().map(|(start, summary)| (*start, series, *summary)));
                }
            }
            rows.sort_by_key(|(start, series, _)| (*start, *series));
            // This goes a period at a time, so that no finer row expires before the coarser ones have been made from it.
            let coarsest = TIERS[TIERS.len() - 1].width;
            for period in rows.chunk_by(|(one, ..), (other, ..)| floor(*one, coarsest) == floor(*other, coarsest)) {
                append(db, period)?;
            }
            Ok(())
        })
    }

    /// Adds what is stored for the chart's span to each track. Returns false if a track has no series and finds no room.
    pub fn read_history(&mut self, address: Address, chart: &Chart, tracks: &mut [Track]) -> Result<bool, StoreError> {
        if !self.database.exists() {
            return Ok(true);
        }
        let (room, counted) = self.transact(Mode::Read, |db| {
            let mut room = true;
            // A copy is filled, since a transaction that meets damage begins again.
            let mut counted = tracks.to_vec();
            for track in &mut counted {
                let Some(series) = find_series(db, address, track)? else {
                    room = has_room(db)?;
                    continue;
                };
                for start in (chart.from..chart.to).step_by(chart.width as usize) {
                    if let Some(summary) = get(db, chart.width, start, series)? {
                        track.add(start, summary);
                    }
                }
            }
            Ok((room, counted))
        })?;
        tracks.clone_from_slice(&counted);
        Ok(room)
    }
}

pub fn erase(db: &Connection, address: &str) -> Result<(), Error> {
    db.execute("DELETE FROM history WHERE series IN (SELECT id FROM series WHERE address = ?)", [address])?;
    db.execute("DELETE FROM series WHERE address = ?", [address])?;
    Ok(())
}

fn append(db: &Connection, rows: &[(i64, i64, Summary)]) -> Result<(), Error> {
    for &(start, series, mut summary) in rows {
        if let Some(stored) = get(db, FINEST, start, series)? {
            summary.join(stored);
        }
        // Two processes may have heard the same five minutes, which must not then count double.
        summary.weight = summary.weight.min(FINEST * 1000);
        put(db, TIERS[0], start, series, summary)?;
    }
    for [finer, tier] in TIERS.array_windows() {
        let touched: BTreeSet<_> = rows.iter().map(|(start, series, _)| (floor(*start, tier.width), *series)).collect();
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
    let mut select =
        db.prepare_cached("SELECT min, mean, max, weight FROM history WHERE width = ? AND start = ? AND series = ?")?;
    let found = select.query_row([width, start, series], |row| {
        Ok(Summary { min: row.get(0)?, mean: row.get(1)?, max: row.get(2)?, weight: row.get(3)? })
    });
    Ok(found.optional()?)
}

fn put(db: &Connection, tier: Tier, start: i64, series: i64, summary: Summary) -> Result<(), Error> {
    // Each new period pushes out one expired period and no more, so a clock that leaps ahead wipes nothing.
    if !db.prepare_cached("SELECT 1 FROM history WHERE width = ? AND start = ?")?.exists([tier.width, start])? {
        let expire = "DELETE FROM history WHERE width = ?1 AND start < ?2
            AND start = (SELECT min(start) FROM history WHERE width = ?1)";
        db.prepare_cached(expire)?.execute([tier.width, start - tier.retention])?;
    }
    let Summary { min, mean, max, weight } = summary;
    db.prepare_cached("INSERT OR REPLACE INTO history VALUES (?, ?, ?, ?, ?, ?, ?)")?
        .execute(params![tier.width, start, series, min, mean, max, weight])?;
    Ok(())
}

fn find_series(db: &Connection, address: Address, track: &Track) -> Result<Option<i64>, Error> {
    let mut select = db.prepare_cached("SELECT id FROM series WHERE address = ? AND name = ? AND unit = ?")?;
    Ok(select.query_row([&address.to_string(), &track.name, &track.unit], |row| row.get(0)).optional()?)
}

/// Finds or makes the series of a track. Returns `None` if there is no room, or another process has forgotten
/// the sensor.
fn open_series(db: &Connection, address: Address, track: &Track) -> Result<Option<i64>, Error> {
    let known = find_series(db, address, track)?;
    if known.is_some() || !has_room(db)? {
        return Ok(known);
    }
    let insert = "INSERT INTO series (address, name, unit)
        SELECT address, ?2, ?3 FROM peripherals WHERE address = ?1 AND choice != 'forgotten'";
    db.execute(insert, [&address.to_string(), &track.name, &track.unit])?;
    find_series(db, address, track)
}

fn has_room(db: &Connection) -> Result<bool, Error> {
    Ok(db.query_row("SELECT count(*) < ? FROM series", [MAX_SERIES], |row| row.get(0))?)
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use jiff::tz::TimeZone;
    use serde_json::{Value, json};

    use super::{
        super::tests::{record, two_stores},
        *,
    };
    use crate::{
        history::{DAY, HOUR},
        record::{Choice, PeripheralRecord},
    };

    const START: i64 = 20_000 * DAY;
    const SENSOR: Address = Address::Mac([2, 0, 0, 0, 0, 1]);

    fn track(name: &str, periods: impl IntoIterator<Item = (i64, f64)>) -> Track {
        let mut track = Track::new(name, None);
        for (offset, value) in periods {
            track.add(START + offset, Summary::of(value, Duration::from_secs(300)));
        }
        track
    }

    fn append(store: &mut Store, periods: impl IntoIterator<Item = (i64, f64)>) {
        store.save(&[record(1, 0.0, 1)]).unwrap();
        store.append_history(&[(SENSOR, vec![track("level", periods)])]).unwrap();
    }

    /// Returns the minimum, mean and maximum from the start until `now`.
    fn figures(store: &mut Store, now: i64) -> Value {
        let chart = Chart::new(START, START + now, 1, START + now, TimeZone::UTC).unwrap();
        let mut tracks = [track("level", [])];
        store.read_history(SENSOR, &chart, &mut tracks).unwrap();
        chart.draw(&tracks[0]).map_or(Value::Null, |drawn| json!([drawn["min"], drawn["mean"], drawn["max"]]))
    }

    fn rows(store: &Store, width: i64) -> i64 {
        let count = "SELECT count(*) FROM history WHERE width = ?";
        Connection::open(store.database.path()).unwrap().query_row(count, [width], |row| row.get(0)).unwrap()
    }

    #[test]
    fn time_that_two_processes_both_heard_counts_once_in_every_tier() {
        let (_folder, mut first, mut second) = two_stores(10);
        append(&mut first, [(0, 10.0), (300, 20.0), (HOUR, 30.0)]);
        append(&mut second, [(0, 10.0)]);
        for now in [2 * HOUR, 10 * DAY, 100 * DAY] {
            assert_eq!(figures(&mut first, now), json!([10.0, 20.0, 30.0]), "{now}");
        }
    }

    #[test]
    fn old_periods_make_room_and_live_on_in_coarser_tiers() {
        let (_folder, mut store, _) = two_stores(10);
        append(&mut store, (0..4 * DAY).step_by(300).map(|offset| (offset, (offset / DAY) as f64)));
        assert_eq!(TIERS.map(|tier| rows(&store, tier.width)), [3 * 288 + 1, 96, 16]);
        assert_eq!(figures(&mut store, 4 * DAY), json!([0.0, 1.5, 3.0]));
    }

    #[test]
    fn a_clock_that_leaps_ahead_costs_one_period() {
        let (_folder, mut store, _) = two_stores(10);
        append(&mut store, (0..DAY).step_by(300).map(|offset| (offset, 1.0)));
        append(&mut store, [(9000 * DAY, 5.0)]);
        assert_eq!(TIERS.map(|tier| rows(&store, tier.width)), [288, 24, 4]);
    }

    #[test]
    fn only_erasing_takes_a_history_and_it_does_so_for_every_process() {
        let (_folder, mut first, mut second) = two_stores(10);
        append(&mut first, [(0, 1.0)]);
        second
            .choose(&PeripheralRecord {
                choice: Choice::Added { name: None, is_named_by_agent: false },
                ..PeripheralRecord::new(SENSOR)
            })
            .unwrap();
        assert_eq!(figures(&mut first, HOUR), json!([1.0, 1.0, 1.0]));
        second.choose(&PeripheralRecord::forgotten(SENSOR)).unwrap();
        second.undo_forget(&[SENSOR]).unwrap();
        assert_eq!(second.changes().unwrap()[0].choice, Choice::None);
        assert_eq!(figures(&mut first, HOUR), json!([1.0, 1.0, 1.0]));
        second.erase(SENSOR).unwrap();
        append(&mut first, [(300, 2.0)]);
        assert_eq!(TIERS.map(|tier| rows(&first, tier.width)), [0; 3]);
    }

    #[test]
    fn past_the_limit_known_readings_go_on_and_new_ones_are_turned_away() {
        let (_folder, mut store, _) = two_stores(10);
        append(&mut store, [(0, 1.0)]);
        let mut others: Vec<_> = (0..MAX_SERIES).map(|number| track(&format!("n{number}"), [])).collect();
        store.append_history(&[(SENSOR, others.clone())]).unwrap();
        append(&mut store, [(300, 3.0)]);
        assert_eq!(figures(&mut store, HOUR), json!([1.0, 2.0, 3.0]));
        let chart = Chart::new(START, START + 1, 1, START, TimeZone::UTC).unwrap();
        assert!(!store.read_history(SENSOR, &chart, &mut others).unwrap());
    }
}
