//! Reads what is left in a damaged store.

use std::{
    fmt,
    fs::{self, File},
    io::{self, Seek, SeekFrom},
    ops::Range,
    path::Path,
};

use bmahs_ble_decode::Address;
use rusqlite::{
    Connection, ErrorCode, Row, params_from_iter,
    types::{Value, ValueRef},
};
use tempfile::NamedTempFile;

use super::{StoreErrorKind, file};
use crate::{history::TIERS, record::Description};

/// These bytes of SQLite's header hold the number of pages. With zero there, it goes by the file's size.
const PAGE_COUNT_BYTES: Range<usize> = 28..32;
/// No sound row has a key beyond this, be it a row id or seconds since 1970.
const MAX_KEY: i64 = 1 << 40;

/// A scratch copy of a damaged file, with a sound first page.
pub struct DamagedStore {
    db: Connection,
    _scratch: NamedTempFile,
}

/// Counts what was saved.
pub struct SalvageCounts {
    peripherals: usize,
    periods: usize,
}

type RowValues = Vec<Value>;

/// In a row of `peripherals` and in one of `facts`, these columns hold the address and the JSON.
const ADDRESS_COLUMN: usize = 0;
const JSON_COLUMN: usize = 3;

impl DamagedStore {
    /// Opens a scratch copy of a damaged file.
    ///
    /// SQLite reads nothing from a file whose first page is lost, or that is shorter than that page says. The page
    /// holds only the header and the schema, and every store has its tables in the same places, so that of a new store
    /// is put in its place.
    pub fn open(damaged: &Path) -> Result<Self, StoreErrorKind> {
        let mut scratch = NamedTempFile::new_in(file::folder(damaged))?;
        let page_size: u32 =
            file::initialise(scratch.path(), |db| Ok(db.pragma_query_value(None, "page_size", |row| row.get(0))?))?;
        let mut first_page = fs::read(scratch.path())?;
        first_page.truncate(page_size as usize);
        first_page[PAGE_COUNT_BYTES].fill(0);

        // Where the damaged file is too short to have a table, the new store's empty one remains.
        io::copy(&mut File::open(damaged)?, scratch.as_file_mut())?;
        scratch.seek(SeekFrom::Start(0))?;
        io::copy(&mut &first_page[..], scratch.as_file_mut())?;
        let db = file::connect(scratch.path())?;
        db.pragma_update(None, "cell_size_check", true)?;
        Ok(Self { db, _scratch: scratch })
    }

    /// Adds every row that can be read and makes sense to a new store.
    pub fn copy_to(&self, new: &Connection) -> Result<SalvageCounts, StoreErrorKind> {
        let mut counts = SalvageCounts { peripherals: 0, periods: 0 };
        self.scan("rowid", "address, choice, given_name, description, heard FROM peripherals WHERE", |mut row| {
            // A user's choice is worth keeping even without the rest.
            if as_text(&row[JSON_COLUMN]).is_none_or(|json| serde_json::from_str::<Description>(json).is_err()) {
                row[JSON_COLUMN] = Value::Text("{}".into());
            }
            if as_text(&row[ADDRESS_COLUMN]).is_some_and(|address| address.parse::<Address>().is_ok()) {
                counts.peripherals += insert(new, "INSERT INTO peripherals VALUES (?, ?, ?, ?, ?)", row)?;
            }
            Ok(())
        })?;
        self.scan("rowid", "address, sort, name, value, unit, at FROM facts WHERE", |row| {
            if as_text(&row[JSON_COLUMN]).is_some_and(|json| serde_json::from_str::<serde_json::Value>(json).is_ok()) {
                insert(new, "INSERT INTO facts VALUES (?, ?, ?, ?, ?, ?)", row)?;
            }
            Ok(())
        })?;
        self.scan("rowid", "id, address, name, unit FROM series WHERE", |row| {
            insert(new, "INSERT INTO series VALUES (?, ?, ?, ?)", row)?;
            Ok(())
        })?;
        // The id of a series that is lost will be given out again, and its periods would then pass for another's.
        let period = "INSERT INTO history SELECT ?1, ?2, id, ?4, ?5, ?6, ?7 FROM series WHERE id = ?3";
        for tier in TIERS {
            let rows =
                format!("width, start, series, min, mean, max, weight FROM history WHERE width = {} AND", tier.width);
            self.scan("start", &rows, |row| {
                counts.periods += insert(new, period, row)?;
                Ok(())
            })?;
        }
        Ok(counts)
    }

    /// Visits rows in the order of a whole-number key, and goes on behind each damaged stretch.
    ///
    /// `rows` is the middle of a `SELECT`, from its columns up to the place for one more condition.
    fn scan(
        &self,
        key: &str,
        rows: &str,
        mut visit: impl FnMut(RowValues) -> Result<(), StoreErrorKind>,
    ) -> Result<(), StoreErrorKind> {
        let mut select = self.db.prepare(&format!("SELECT {key}, {rows} {key} >= ? ORDER BY {key}"))?;
        let columns = select.column_count();
        let mut from = Some(0);
        while let Some(mut reached) = from {
            let mut found = select.query([reached])?;
            loop {
                let row = match found.next() {
                    Ok(Some(row)) => row,
                    Ok(None) => return Ok(()),
                    Err(_) => break,
                };
                if let Ok(key @ 0..MAX_KEY) = row.get(0) {
                    reached = reached.max(key);
                }
                if (1..columns).all(|column| is_legible(row, column)) {
                    let values = (1..columns).map(|column| row.get(column)).collect::<Result<_, _>>()?;
                    visit(values)?;
                }
            }
            drop(found);
            from = first_readable(reached, |key| select.exists([key]).is_ok());
        }
        Ok(())
    }
}

impl fmt::Display for SalvageCounts {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} peripherals and {} periods of history", self.peripherals, self.periods)
    }
}

/// Finds where a damaged stretch ends, by doubling the step until it is passed and then halving back.
fn first_readable(damaged_after: i64, mut is_readable: impl FnMut(i64) -> bool) -> Option<i64> {
    let mut bad = damaged_after;
    let mut good = damaged_after + 1;
    while !is_readable(good) {
        if good > MAX_KEY {
            return None;
        }
        bad = good;
        good += good - damaged_after;
    }
    while good - bad > 1 {
        let middle = bad.midpoint(good);
        if is_readable(middle) {
            good = middle;
        } else {
            bad = middle;
        }
    }
    Some(good)
}

/// Returns the number of rows added, which is 0 for one that does not fit its table.
fn insert(db: &Connection, statement: &str, row: RowValues) -> Result<usize, StoreErrorKind> {
    match db.prepare_cached(statement)?.execute(params_from_iter(row)) {
        Err(error)
            if matches!(error.sqlite_error_code(), Some(ErrorCode::ConstraintViolation | ErrorCode::TypeMismatch)) =>
        {
            Ok(0)
        }
        outcome => Ok(outcome?),
    }
}

/// Returns false for text that is not UTF-8, which cannot be taken as a value.
fn is_legible(row: &Row, column: usize) -> bool {
    match row.get_ref(column) {
        Ok(ValueRef::Text(bytes)) => str::from_utf8(bytes).is_ok(),
        _ => true,
    }
}

fn as_text(value: &Value) -> Option<&str> {
    match value {
        Value::Text(text) => Some(text),
        _ => None,
    }
}
