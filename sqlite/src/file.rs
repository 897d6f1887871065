//! Making a file, opening it, and locking it against other processes.

use std::{
    fs::{self, File, TryLockError},
    io,
    path::Path,
    thread,
    time::{Duration, Instant},
};

use rusqlite::{Connection, OpenFlags, TransactionBehavior};

use super::{Error, Format};

/// A process waits this long for another to be done with the file.
const BUSY_TIMEOUT: Duration = Duration::from_secs(5);
const LOCK_RETRY_DELAY: Duration = Duration::from_millis(10);
/// This many prepared statements are kept, which is more than any format has.
const CACHED_STATEMENTS: usize = 64;

/// Opens the file, and makes it first if there is none.
pub fn open(path: &Path, format: &Format) -> Result<Connection, Error> {
    if !path.exists() {
        create_private_dir(folder(path))?;
        let _lock = lock_alone(path)?;
        if !path.exists() {
            private_file_options().create_new(true).open(path)?;
            if let Err(error) = initialise(path, format, |_| Ok(())) {
                // An empty file would be taken for a damaged one.
                _ = fs::remove_file(path);
                return Err(error);
            }
        }
    }
    connect(path)
}

/// Returns the random mark that the file got when it was made, after checking its format.
pub fn generation(db: &Connection, format: &Format) -> Result<i32, Error> {
    let version = db.pragma_query_value(None, "user_version", |row| row.get(0))?;
    if version > format.version {
        return Err(Error::Newer(version));
    }
    if version < format.version {
        return Err(Error::Empty);
    }
    Ok(db.pragma_query_value(None, "application_id", |row| row.get(0))?)
}

/// Gives an empty file its tables, and lets `work` add to them in the same transaction.
pub fn initialise<T>(
    path: &Path,
    format: &Format,
    work: impl FnOnce(&Connection) -> Result<T, Error>,
) -> Result<T, Error> {
    let mut connection = connect(path)?;
    let transaction = connection.transaction_with_behavior(TransactionBehavior::Immediate)?;
    format.make_tables(&transaction)?;
    transaction.pragma_update(None, "user_version", format.version)?;
    transaction.pragma_update(None, "application_id", fastrand::i32(..))?;
    let result = work(&transaction)?;
    transaction.commit()?;
    Ok(result)
}

pub fn connect(path: &Path) -> Result<Connection, Error> {
    let connection = Connection::open_with_flags(path, OpenFlags::default() - OpenFlags::SQLITE_OPEN_CREATE)?;
    connection.busy_timeout(BUSY_TIMEOUT)?;
    connection.set_prepared_statement_cache_capacity(CACHED_STATEMENTS);
    connection.pragma_update(None, "foreign_keys", true)?;
    Ok(connection)
}

/// Takes the lock that writers share. It is held until the result is dropped.
pub fn lock_shared(path: &Path) -> io::Result<File> {
    lock(path, File::try_lock_shared)
}

/// Takes the lock for making or repairing the file. It is held until the result is dropped.
pub fn lock_alone(path: &Path) -> io::Result<File> {
    lock(path, File::try_lock)
}

pub fn folder(path: &Path) -> &Path {
    match path.parent() {
        Some(folder) if !folder.as_os_str().is_empty() => folder,
        _ => Path::new("."),
    }
}

/// Returns the file's name with a suffix added.
pub fn name_with_suffix(path: &Path, suffix: &str) -> String {
    format!("{}{suffix}", path.file_name().unwrap_or_default().to_string_lossy())
}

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

fn create_private_dir(path: &Path) -> io::Result<()> {
    let mut folder = fs::DirBuilder::new();
    #[cfg(unix)]
    std::os::unix::fs::DirBuilderExt::mode(&mut folder, 0o700);
    folder.recursive(true).create(path)
}
