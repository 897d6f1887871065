//! Private SQLite files that several processes share, and that mend themselves when they are damaged.
//!
//! A [`Format`] describes one kind of file, and a [`Database`] is one such file. Every call blocks.

mod error;
mod file;
mod repair;
mod salvage;

use std::{
    path::{Path, PathBuf},
    time::{Duration, Instant, SystemTime},
};

pub use error::{Error, FileError};
pub use repair::{damaged_copies, repair};
use rusqlite::{Connection, TransactionBehavior};
pub use salvage::{DamagedFile, RowValues, as_text, insert_if_sound, is_json};

/// A repair reads and copies the whole file, so one that did not help is not repeated sooner than this.
const MIN_REPAIR_INTERVAL: Duration = Duration::from_secs(60);

/// One kind of file.
pub struct Format {
    /// SQLite keeps this as `user_version`.
    pub version: i64,
    /// These statements make the tables. Their text must fit on the file's first page, which a repair replaces.
    pub schema: &'static [&'static str],
    /// This fails if a file whose structure is sound has rows or columns that make no sense.
    pub check: fn(&Connection) -> Result<(), Error>,
    /// This adds what can be read of a damaged file to a new one, and says how much that was.
    pub salvage: fn(&DamagedFile, &Connection) -> Result<String, Error>,
    /// This says what damage may cost, for the log.
    pub contents: &'static str,
}

/// A file that is opened, and made if need be, when it is first used.
pub struct Database {
    path: PathBuf,
    format: &'static Format,
    connection: Option<Connection>,
    openings: u64,
    last_failed_repair: Option<Instant>,
}

/// A file that is open, and has the right format.
pub struct OpenFile<'a> {
    /// This is the random mark that the file got when it was made. A file that is made anew gets another.
    pub generation: i32,
    path: &'a Path,
    connection: &'a mut Connection,
}

/// What a transaction does.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mode {
    Read,
    Write,
    /// It may write, but only it sees its changes, which are undone at its end.
    Trial,
}

impl Database {
    pub fn new(path: PathBuf, format: &'static Format) -> Self {
        Self { path, format, connection: None, openings: 0, last_failed_repair: None }
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Returns how often the file has been opened, which tells one connection from the next.
    pub fn openings(&self) -> u64 {
        self.openings
    }

    pub fn exists(&self) -> bool {
        self.connection.is_some() || self.path.exists()
    }

    /// Returns when the file was last found damaged, for as long as the operator keeps the damaged copy.
    pub fn last_damage(&self) -> Option<SystemTime> {
        damaged_copies(&self.path).iter().filter_map(|copy| copy.metadata().ok()?.modified().ok()).max()
    }

    /// Does `work` in one transaction. If that meets damage, the file is repaired and `work` is done again.
    pub fn transact<T>(&mut self, mode: Mode, work: impl Fn(&Connection) -> Result<T, Error>) -> Result<T, FileError> {
        self.with_file(|file| file.transact(mode, &work))
    }

    /// Lets `work` use the file. If that meets damage, the file is repaired and `work` is done again.
    pub fn with_file<T>(&mut self, mut work: impl FnMut(&mut OpenFile) -> Result<T, Error>) -> Result<T, FileError> {
        let mut outcome = self.attempt(&mut work);
        let may_repair = self.last_failed_repair.is_none_or(|when| when.elapsed() >= MIN_REPAIR_INTERVAL);
        if may_repair && outcome.as_ref().is_err_and(Error::suggests_damage) {
            self.connection = None;
            outcome = repair(&self.path, self.format).and_then(|()| self.attempt(&mut work));
            self.last_failed_repair = if outcome.is_err() { Some(Instant::now()) } else { None };
        }
        outcome.map_err(|cause| FileError { path: self.path.clone(), cause })
    }

    fn attempt<T>(&mut self, work: &mut impl FnMut(&mut OpenFile) -> Result<T, Error>) -> Result<T, Error> {
        let connection = match &mut self.connection {
            Some(connection) => connection,
            closed => {
                self.openings += 1;
                closed.insert(file::open(&self.path, self.format)?)
            }
        };
        let generation = file::generation(connection, self.format)?;
        work(&mut OpenFile { generation, path: &self.path, connection })
    }
}

impl OpenFile<'_> {
    /// Does `work` in one transaction, of which nothing remains if that fails.
    pub fn transact<T>(&mut self, mode: Mode, work: impl FnOnce(&Connection) -> Result<T, Error>) -> Result<T, Error> {
        // A write that came between a repair's copying and its emptying would be lost.
        let (behavior, _lock) = match mode {
            Mode::Read => (TransactionBehavior::Deferred, None),
            Mode::Write | Mode::Trial => (TransactionBehavior::Immediate, Some(file::lock_shared(self.path)?)),
        };
        let transaction = self.connection.transaction_with_behavior(behavior)?;
        let result = work(&transaction)?;
        if mode == Mode::Trial {
            transaction.rollback()?;
        } else {
            transaction.commit()?;
        }
        Ok(result)
    }
}

impl Format {
    /// Returns an empty database of this format that has no file.
    pub fn in_memory(&self) -> Result<Connection, Error> {
        let connection = Connection::open_in_memory()?;
        self.make_tables(&connection)?;
        Ok(connection)
    }

    fn make_tables(&self, db: &Connection) -> Result<(), Error> {
        for statements in self.schema {
            db.execute_batch(statements)?;
        }
        Ok(())
    }
}
