//! The history that earlier versions kept in the store, until the gateway has moved it into its own.

use std::{io, path::PathBuf};

use bmahs_ble_decode::Address;
use bmahs_source::history::{Archive, Archived, ArchivedSeries, Summary};
use bmahs_sqlite::{Database, Error, Mode};
use rusqlite::{Connection, Row};

use super::format::FORMAT;
use crate::past::series_of;

/// Nothing is added to these tables any more. They stay, since they are part of the format.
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

/// A series is of a state if its latest value is true or false.
const SELECT_SERIES: &str = "
    SELECT id, address, series.name, series.unit, given_name, description ->> 'name' AS own_name,
        EXISTS (
            SELECT 1 FROM facts WHERE facts.address = series.address AND facts.name = series.name
            AND value IN ('true', 'false')
        ) AS is_state
    FROM series LEFT JOIN peripherals USING (address) ORDER BY id";

/// The history in the store at this path.
pub struct StoreArchive(pub PathBuf);

impl Archive for StoreArchive {
    fn is_empty(&self) -> io::Result<bool> {
        Ok(!self.0.exists() || !self.transact(Mode::Read, |db| Ok(db.prepare("SELECT 1 FROM series")?.exists([])?))?)
    }

    fn read(&self, take: &mut dyn FnMut(Archived) -> io::Result<()>) -> io::Result<()> {
        let mut database = Database::new(self.0.clone(), &FORMAT);
        database.with_file(|file| file.transact(Mode::Read, |db| read_all(db, take))).map_err(io::Error::other)
    }

    fn discard(&self) -> io::Result<()> {
        self.transact(Mode::Write, |db| Ok(db.execute_batch("DELETE FROM history; DELETE FROM series")?))
    }
}

impl StoreArchive {
    fn transact<T>(&self, mode: Mode, work: impl Fn(&Connection) -> Result<T, Error>) -> io::Result<T> {
        Database::new(self.0.clone(), &FORMAT).transact(mode, work).map_err(io::Error::other)
    }
}

/// Deletes the history of one peripheral.
pub fn erase(db: &Connection, address: &str) -> Result<(), Error> {
    db.execute("DELETE FROM history WHERE series IN (SELECT id FROM series WHERE address = ?)", [address])?;
    db.execute("DELETE FROM series WHERE address = ?", [address])?;
    Ok(())
}

fn read_all(db: &Connection, take: &mut dyn FnMut(Archived) -> io::Result<()>) -> Result<(), Error> {
    let mut select = db.prepare(SELECT_SERIES)?;
    let mut rows = select.query([])?;
    while let Some(row) = rows.next()? {
        if let Ok(address) = row.get::<_, String>("address")?.parse() {
            take(Archived::Series(read_series(address, row)?))?;
        }
    }
    let mut select = db.prepare("SELECT series, width, start, min, mean, max, weight FROM history")?;
    let mut rows = select.query([])?;
    while let Some(row) = rows.next()? {
        let summary = Summary { min: row.get(3)?, mean: row.get(4)?, max: row.get(5)?, weight: row.get(6)? };
        take(Archived::Period { series: row.get(0)?, width: row.get(1)?, start: row.get(2)?, summary })?;
    }
    Ok(())
}

fn read_series(address: Address, row: &Row) -> Result<ArchivedSeries, Error> {
    let names: [Option<String>; 2] = [row.get("given_name")?, row.get("own_name")?];
    let name: String = row.get("name")?;
    let unit: String = row.get("unit")?;
    let series = series_of(address, row.get("id")?, names.into_iter().flatten().collect(), &name, &unit);
    Ok(ArchivedSeries { is_state: row.get("is_state")?, ..series })
}
