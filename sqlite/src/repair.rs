//! Checking a file, and starting it anew when it is damaged.
//!
//! A damaged file is copied aside and then emptied in place, through SQLite. It is not renamed, because other processes
//! may have it open: Windows would refuse, and elsewhere they would go on with the old file and the new one's journal.

use std::{
    fs::{self, File},
    io,
    path::{Path, PathBuf},
};

use rusqlite::config::DbConfig;

use super::{DamagedFile, Error, Format, file};

const DAMAGED_SUFFIX: &str = ".damaged";

/// If the file is damaged, sets a copy aside and starts the file anew with whatever can still be read.
pub fn repair(path: &Path, format: &Format) -> Result<(), Error> {
    let _lock = file::lock_alone(path)?;
    if !path.exists() {
        return Ok(());
    }
    // Another process may have repaired it while this one waited.
    let damage = match check(path, format) {
        Err(cause) if cause.suggests_damage() => cause,
        outcome => return outcome,
    };
    let copy = copy_aside(path)?;
    let outcome = rebuild(path, format, &copy);
    match &outcome {
        Ok(salvaged) => tracing::error!(
            "{} was damaged ({damage}), so it was set aside as {} and started anew with what could be read: {salvaged}. \
             Some {} may be lost. Delete the damaged file once you have checked",
            path.display(),
            copy.display(),
            format.contents,
        ),
        // The next try makes its own copy of a file that is still as it was.
        Err(_) if fs::read(path)? == fs::read(&copy)? => fs::remove_file(&copy)?,
        Err(_) => tracing::error!("{} was damaged ({damage}), and was set aside as {}", path.display(), copy.display()),
    }
    outcome.map(drop)
}

/// Returns the copies that repairs have left beside the file.
pub fn damaged_copies(path: &Path) -> Vec<PathBuf> {
    let prefix = file::name_with_suffix(path, DAMAGED_SUFFIX);
    let Ok(entries) = fs::read_dir(file::folder(path)) else { return Vec::new() };
    let copies = entries.flatten().filter(|entry| entry.file_name().to_string_lossy().starts_with(&prefix));
    copies.map(|copy| copy.path()).collect()
}

/// Reads the whole file, and fails if any of it is damaged.
fn check(path: &Path, format: &Format) -> Result<(), Error> {
    let db = file::connect(path)?;
    file::generation(&db, format)?;
    if db.query_row("PRAGMA integrity_check(1)", [], |row| row.get::<_, String>(0))? != "ok" {
        return Err(Error::Broken);
    }
    (format.check)(&db)
}

/// Copies the file to a new one beside it whose name has the date and time, and returns the path of that.
fn copy_aside(path: &Path) -> io::Result<PathBuf> {
    let time = jiff::Timestamp::now().to_string().replace(['-', ':'], "");
    let prefix = file::name_with_suffix(path, &format!("{DAMAGED_SUFFIX}-{time:.15}-"));
    let mut copy = tempfile::Builder::new().prefix(&prefix).rand_bytes(4).tempfile_in(file::folder(path))?;
    io::copy(&mut File::open(path)?, copy.as_file_mut())?;
    copy.as_file().sync_all()?;
    let (_file, copy_path) = copy.keep()?;
    Ok(copy_path)
}

/// Empties the file, and fills it with what can be read from its damaged copy.
fn rebuild(path: &Path, format: &Format, copy: &Path) -> Result<String, Error> {
    let damaged = DamagedFile::open(copy, format)?;
    empty(path)?;
    file::initialise(path, format, |db| (format.salvage)(&damaged, db))
}

/// Empties a file in the way that SQLite documents, which works however badly it is damaged.
fn empty(path: &Path) -> Result<(), Error> {
    let db = file::connect(path)?;
    db.set_db_config(DbConfig::SQLITE_DBCONFIG_RESET_DATABASE, true)?;
    Ok(db.execute_batch("VACUUM")?)
}
