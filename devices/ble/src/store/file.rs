//! The store's file: making it, checking it, and starting it anew when it is damaged.
//!
//! A damaged file is copied aside and then emptied in place, through SQLite. It is not renamed, because other processes
//! may have it open: Windows would refuse, and elsewhere they would go on with the old file and the new one's journal.

use std::{
    fs::{self, File, TryLockError},
    io,
    path::{Path, PathBuf},
    thread,
    time::{Duration, Instant},
};

use rusqlite::{Connection, OpenFlags, TransactionBehavior, config::DbConfig};

use super::{StoreErrorKind, history, records, salvage};
use crate::folder::create_private_dir;

/// This is the version of the format, which SQLite keeps as `user_version`.
const VERSION: i64 = 1;
/// A process waits this long for another to be done with the file.
const BUSY_TIMEOUT: Duration = Duration::from_secs(5);
const LOCK_RETRY_DELAY: Duration = Duration::from_millis(10);
const DAMAGED_SUFFIX: &str = ".damaged";

/// Opens the file, and makes it first if there is none.
pub fn open(path: &Path) -> Result<Connection, StoreErrorKind> {
    if !path.exists() {
        create_private_dir(folder(path))?;
        let _lock = lock(path, File::try_lock)?;
        if !path.exists() {
            private_file_options().create_new(true).open(path)?;
            if let Err(error) = initialise(path, |_| Ok(())) {
                // An empty file would be taken for a damaged one.
                _ = fs::remove_file(path);
                return Err(error);
            }
        }
    }
    connect(path)
}

/// Returns the random mark that the file got when it was made, after checking that its format is ours.
pub fn generation(db: &Connection) -> Result<i32, StoreErrorKind> {
    match db.pragma_query_value(None, "user_version", |row| row.get(0))? {
        VERSION => Ok(db.pragma_query_value(None, "application_id", |row| row.get(0))?),
        ..VERSION => Err(StoreErrorKind::Empty),
        newer => Err(StoreErrorKind::Newer(newer)),
    }
}

/// Does `work` in one transaction, which is committed only if that succeeds.
pub fn transact<T>(
    connection: &mut Connection,
    path: &Path,
    behavior: TransactionBehavior,
    work: impl FnOnce(&Connection) -> Result<T, StoreErrorKind>,
) -> Result<T, StoreErrorKind> {
    // A write that came between a repair's copying and its emptying would be lost.
    let _lock = match behavior {
        TransactionBehavior::Deferred => None,
        _ => Some(lock(path, File::try_lock_shared)?),
    };
    let transaction = connection.transaction_with_behavior(behavior)?;
    let result = work(&transaction)?;
    transaction.commit()?;
    Ok(result)
}

/// If the file is damaged, sets a copy aside and starts the file anew with whatever can still be read.
pub fn repair(path: &Path) -> Result<(), StoreErrorKind> {
    let _lock = lock(path, File::try_lock)?;
    if !path.exists() {
        return Ok(());
    }
    // Another process may have repaired it while this one waited.
    let damage = match check(path) {
        Err(cause) if cause.suggests_damage() => cause,
        outcome => return outcome,
    };
    let copy = copy_aside(path)?;
    let outcome = rebuild(path, &copy);
    match &outcome {
        Ok(salvaged) => tracing::error!(
            "{} was damaged ({damage}), so it was set aside as {} and started anew with what could be read: {salvaged}. \
             Some names, added or forgotten peripherals and history may be lost. Delete the damaged file once you \
             have checked",
            path.display(),
            copy.display(),
        ),
        // The next try makes its own copy of a file that is still as it was.
        Err(_) if fs::read(path)? == fs::read(&copy)? => fs::remove_file(&copy)?,
        Err(_) => tracing::error!("{} was damaged ({damage}), and was set aside as {}", path.display(), copy.display()),
    }
    outcome.map(drop)
}

/// Returns the copies that repairs have left beside the file.
pub fn damaged_copies(path: &Path) -> Vec<PathBuf> {
    let prefix = name_with_suffix(path, DAMAGED_SUFFIX);
    let Ok(entries) = fs::read_dir(folder(path)) else { return Vec::new() };
    let copies = entries.flatten().filter(|entry| entry.file_name().to_string_lossy().starts_with(&prefix));
    copies.map(|copy| copy.path()).collect()
}

/// Gives an empty file its tables, and lets `work` add to them in the same transaction.
pub fn initialise<T>(
    path: &Path,
    work: impl FnOnce(&Connection) -> Result<T, StoreErrorKind>,
) -> Result<T, StoreErrorKind> {
    let mut connection = connect(path)?;
    let transaction = connection.transaction_with_behavior(TransactionBehavior::Immediate)?;
    transaction.execute_batch(records::SCHEMA)?;
    transaction.execute_batch(history::SCHEMA)?;
    transaction.pragma_update(None, "user_version", VERSION)?;
    transaction.pragma_update(None, "application_id", getrandom::u32().map_err(io::Error::other)?.cast_signed())?;
    let result = work(&transaction)?;
    transaction.commit()?;
    Ok(result)
}

pub fn connect(path: &Path) -> Result<Connection, StoreErrorKind> {
    let connection = Connection::open_with_flags(path, OpenFlags::default() - OpenFlags::SQLITE_OPEN_CREATE)?;
    connection.busy_timeout(BUSY_TIMEOUT)?;
    connection.pragma_update(None, "foreign_keys", true)?;
    Ok(connection)
}

pub fn folder(path: &Path) -> &Path {
    match path.parent() {
        Some(folder) if !folder.as_os_str().is_empty() => folder,
        _ => Path::new("."),
    }
}

/// Empties the file, and fills it with what can be read from its damaged copy.
fn rebuild(path: &Path, copy: &Path) -> Result<salvage::SalvageCounts, StoreErrorKind> {
    let damaged = salvage::DamagedStore::open(copy)?;
    empty(path)?;
    initialise(path, |db| damaged.copy_to(db))
}

/// Reads the whole file, and fails if any of it is damaged.
fn check(path: &Path) -> Result<(), StoreErrorKind> {
    let db = connect(path)?;
    generation(&db)?;
    if db.query_row("PRAGMA integrity_check(1)", [], |row| row.get::<_, String>(0))? != "ok" {
        return Err(StoreErrorKind::Broken);
    }
    // Preparing this shows that the tables of history have their columns.
    db.prepare("SELECT id, address, name, unit, width, start, series, min, mean, max, weight FROM series, history")?;
    records::load(&db)?;
    Ok(())
}

/// Copies the file to a new one beside it whose name has the date and time, and returns the path of that.
fn copy_aside(path: &Path) -> io::Result<PathBuf> {
    let time = jiff::Timestamp::now().to_string().replace(['-', ':'], "");
    let prefix = name_with_suffix(path, &format!("{DAMAGED_SUFFIX}-{time:.15}-"));
    let mut copy = tempfile::Builder::new().prefix(&prefix).rand_bytes(4).tempfile_in(folder(path))?;
    io::copy(&mut File::open(path)?, copy.as_file_mut())?;
    copy.as_file().sync_all()?;
    let (_file, copy_path) = copy.keep()?;
    Ok(copy_path)
}

/// Empties a file in the way that SQLite documents, which works however badly it is damaged.
fn empty(path: &Path) -> Result<(), StoreErrorKind> {
    let db = connect(path)?;
    db.set_db_config(DbConfig::SQLITE_DBCONFIG_RESET_DATABASE, true)?;
    Ok(db.execute_batch("VACUUM")?)
}

/// Takes the lock that writers share, and that a process which makes or repairs the file has alone. It is held until
/// the result is dropped.
fn lock(path: &Path, try_lock: fn(&File) -> Result<(), TryLockError>) -> io::Result<File> {
    let file = private_file_options().create(true).open(path.with_file_name(name_with_suffix(path, ".lock")))?;
    let began = Instant::now();
    loop {
        match try_lock(&file) {
            Ok(()) => return Ok(file),
            Err(TryLockError::WouldBlock) if began.elapsed() < BUSY_TIMEOUT => thread::sleep(LOCK_RETRY_DELAY),
            Err(error) => return Err(error.into()),
        }
    }
}

/// Returns options that make a file private from the start, since readings tell when someone is at home.
fn private_file_options() -> fs::OpenOptions {
    let mut options = fs::OpenOptions::new();
    #[cfg(unix)]
    std::os::unix::fs::OpenOptionsExt::mode(&mut options, 0o600);
    options.read(true).write(true);
    options
}

/// Returns the file's name with a suffix added.
fn name_with_suffix(path: &Path, suffix: &str) -> String {
    format!("{}{suffix}", path.file_name().unwrap_or_default().to_string_lossy())
}
