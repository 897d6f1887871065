//! Reading what is left in a damaged file.

use std::{
    fs::{self, File},
    io::{self, Read, Seek, SeekFrom, Write},
    ops::Range,
    path::Path,
};

use rusqlite::{
    Connection, ErrorCode, Row, params_from_iter,
    types::{Value, ValueRef},
};
use tempfile::NamedTempFile;

use super::{Error, Format, file};

/// These bytes of SQLite's header hold the number of pages. With zero there, it goes by the file's size.
const PAGE_COUNT_BYTES: Range<usize> = 28..32;
/// No sound row has a key beyond this, be it a row id or seconds since 1970.
const MAX_KEY: i64 = 1 << 40;
/// A page that holds rows begins with one of these bytes. The second is for tables without row ids, and for indexes.
const TABLE_LEAF: u8 = 0x0d;
const INDEX_LEAF: u8 = 0x0a;

/// A scratch copy of a damaged file, with a sound first page.
pub struct DamagedFile {
    db: Connection,
    scratch: NamedTempFile,
    page_size: u32,
}

pub type RowValues = Vec<Value>;

impl DamagedFile {
    /// Opens a scratch copy of a damaged file.
    ///
    /// SQLite reads nothing from a file whose first page is lost, or that is shorter than that page says. The page
    /// holds only the header and the schema, and every file of a format has its tables in the same places, so that of a
    /// new file is put in its place.
    pub(crate) fn open(damaged: &Path, format: &Format) -> Result<Self, Error> {
        let mut scratch = NamedTempFile::new_in(file::folder(damaged))?;
        let page_size: u32 = file::initialise(scratch.path(), format, |db| {
            Ok(db.pragma_query_value(None, "page_size", |row| row.get(0))?)
        })?;
        let mut first_page = fs::read(scratch.path())?;
        first_page.truncate(page_size as usize);
        first_page[PAGE_COUNT_BYTES].fill(0);

        // Where the damaged file is too short to have a table, the new file's empty one remains.
        io::copy(&mut File::open(damaged)?, scratch.as_file_mut())?;
        scratch.seek(SeekFrom::Start(0))?;
        io::copy(&mut &first_page[..], scratch.as_file_mut())?;
        Ok(Self { db: connect(scratch.path())?, scratch, page_size })
    }

    /// Runs the statement `insert` on a new file for each row that [`Self::scan`] finds. Returns how many were added.
    pub fn copy_rows(&self, key: &str, rows: &str, new: &Connection, insert: &str) -> Result<usize, Error> {
        let mut count = 0;
        self.scan(key, rows, |row| {
            count += insert_if_sound(new, insert, row)?;
            Ok(())
        })?;
        Ok(count)
    }

    /// Visits rows in the order of a whole-number key, and goes on behind each damaged stretch.
    ///
    /// `rows` is the middle of a `SELECT`, from its columns up to the place for one more condition.
    pub fn scan(
        &self,
        key: &str,
        rows: &str,
        mut visit: impl FnMut(RowValues) -> Result<(), Error>,
    ) -> Result<(), Error> {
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
                if let Some(values) = legible_values(row, 1..columns)? {
                    visit(values)?;
                }
            }
            drop(found);
            from = first_readable(reached, |key| select.exists([key]).is_ok());
        }
        Ok(())
    }

    /// Visits the rows of a query up to the first damage.
    pub fn read_until_damage(
        &self,
        select: &str,
        visit: impl FnMut(RowValues) -> Result<(), Error>,
    ) -> Result<(), Error> {
        read_until_damage(&self.db, select, visit)
    }

    /// If a table is damaged, reads each page of the file as if it were the whole of that table. This finds the rows that
    /// only a lost page led to. It also finds those that a scan has found, and those of other tables, so `visit` must
    /// check them. The table cannot be scanned afterwards.
    pub fn scan_leaves_if_damaged(
        &self,
        table: &str,
        columns: &str,
        mut visit: impl FnMut(RowValues) -> Result<(), Error>,
    ) -> Result<(), Error> {
        let count = format!("SELECT count(*) FROM {table} NOT INDEXED");
        if self.db.query_row(&count, [], |_| Ok(())).is_ok() {
            return Ok(());
        }
        let find = "SELECT rootpage, sql LIKE '%WITHOUT ROWID' FROM sqlite_schema WHERE name = ?";
        let (root, lacks_row_ids): (u32, bool) =
            self.db.query_row(find, [table], |row| Ok((row.get(0)?, row.get(1)?)))?;
        let leaf_type = if lacks_row_ids { INDEX_LEAF } else { TABLE_LEAF };
        let select = format!("SELECT {columns} FROM {table} NOT INDEXED");

        let mut pages = self.scratch.reopen()?;
        let mut scratch = self.scratch.as_file();
        let mut page = vec![0; self.page_size as usize];
        while pages.read_exact(&mut page).is_ok() {
            if page[0] == leaf_type {
                scratch.seek(SeekFrom::Start(u64::from(root - 1) * u64::from(self.page_size)))?;
                scratch.write_all(&page)?;
                // An open connection would remember the page before.
                read_until_damage(&connect(self.scratch.path())?, &select, &mut visit)?;
            }
        }
        Ok(())
    }
}

fn connect(path: &Path) -> Result<Connection, Error> {
    let db = file::connect(path)?;
    db.pragma_update(None, "cell_size_check", true)?;
    Ok(db)
}

fn read_until_damage(
    db: &Connection,
    select: &str,
    mut visit: impl FnMut(RowValues) -> Result<(), Error>,
) -> Result<(), Error> {
    let mut select = db.prepare(select)?;
    let columns = select.column_count();
    let mut rows = select.query([])?;
    while let Ok(Some(row)) = rows.next() {
        if let Some(values) = legible_values(row, 0..columns)? {
            visit(values)?;
        }
    }
    Ok(())
}

/// Returns the values in these columns, unless one of them cannot be read.
fn legible_values(row: &Row, columns: Range<usize>) -> Result<Option<RowValues>, Error> {
    if !columns.clone().all(|column| is_legible(row, column)) {
        return Ok(None);
    }
    Ok(Some(columns.map(|column| row.get(column)).collect::<Result<_, _>>()?))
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
pub fn insert_if_sound(db: &Connection, statement: &str, row: RowValues) -> Result<usize, Error> {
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

/// Returns true for a column that holds well-formed JSON.
pub fn is_json(value: &Value) -> bool {
    as_text(value).is_some_and(|json| serde_json::from_str::<serde_json::Value>(json).is_ok())
}

pub fn as_text(value: &Value) -> Option<&str> {
    match value {
        Value::Text(text) => Some(text),
        _ => None,
    }
}
