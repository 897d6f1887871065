//! Records on disk, in an SQLite file that several processes may share. Every call to a [`Store`] blocks.

mod file;
mod history;
mod records;
mod salvage;
#[cfg(test)]
mod test_damage;
#[cfg(test)]
mod tests;

use std::{
    collections::HashMap,
    io,
    path::PathBuf,
    sync::Arc,
    time::{Duration, Instant, SystemTime},
};

use bmahs_ble_decode::Address;
use rusqlite::{Connection, ErrorCode, TransactionBehavior, ffi::SQLITE_READONLY_DBMOVED};
use tokio::sync::{Mutex, OwnedMutexGuard};

pub(crate) use self::history::MAX_SERIES;
use crate::record::{Choice, PeripheralRecord};

/// A repair reads and copies the whole file, so one that did not help is not repeated sooner than this.
const MIN_REPAIR_INTERVAL: Duration = Duration::from_secs(60);

/// The store of this process, if it has one.
pub(crate) struct SharedStore(Arc<Mutex<Option<Store>>>);

pub(crate) struct Store {
    path: PathBuf,
    /// There is none until the file exists. A machine without Bluetooth never gets one.
    connection: Option<Connection>,
    /// This is SQLite's `data_version` as it was when the records were last read.
    loaded_version: Option<i64>,
    /// Past this many peripherals that no user chose, passers-by and those long gone are dropped.
    max_unchosen: usize,
    /// This is the mark of the file as it was last seen. A file that is made anew gets another.
    generation: Option<i32>,
    /// The users' choices are kept here as they were last seen, to be put back if the file loses them.
    choices: HashMap<Address, Choice>,
    was_replaced: bool,
    last_failed_repair: Option<Instant>,
}

#[derive(Debug, thiserror::Error)]
#[error("{}: {cause}", path.display())]
pub struct StoreError {
    path: PathBuf,
    cause: StoreErrorKind,
}

#[derive(Debug, thiserror::Error)]
enum StoreErrorKind {
    #[error("a newer version of this program wrote it (format {0}); upgrade, or move the file away")]
    Newer(i64),
    #[error("the file is empty")]
    Empty,
    #[error("its structure is broken")]
    Broken,
    #[error(transparent)]
    Io(#[from] io::Error),
    #[error(transparent)]
    Sql(#[from] rusqlite::Error),
    #[error(transparent)]
    Json(#[from] serde_json::Error),
}

impl SharedStore {
    pub fn new(store: Option<Store>) -> Self {
        Self(Arc::new(store.into()))
    }

    /// Does blocking work on another thread. If there is no store, the result is the default.
    pub async fn run<T: Default + Send + 'static>(
        &self,
        work: impl FnOnce(&mut Store) -> Result<T, StoreError> + Send + 'static,
    ) -> Result<T, StoreError> {
        let (_lock, result) = self.run_and_keep_lock(work).await;
        result
    }

    /// Does as [`Self::run`], and hands back the lock still held, so that the caller can make the same change in memory
    /// before anyone looks.
    pub async fn run_and_keep_lock<T: Default + Send + 'static>(
        &self,
        work: impl FnOnce(&mut Store) -> Result<T, StoreError> + Send + 'static,
    ) -> (OwnedMutexGuard<Option<Store>>, Result<T, StoreError>) {
        let mut lock = self.0.clone().lock_owned().await;
        if lock.is_none() {
            return (lock, Ok(T::default()));
        }
        let task = tokio::task::spawn_blocking(move || {
            let result = work(lock.as_mut().expect("it was there when the lock was taken"));
            (lock, result)
        });
        task.await.expect("the store does not panic")
    }
}

impl Store {
    pub fn new(path: PathBuf, max_unchosen: usize) -> Self {
        Self {
            path,
            connection: None,
            loaded_version: None,
            max_unchosen,
            generation: None,
            choices: HashMap::new(),
            was_replaced: false,
            last_failed_repair: None,
        }
    }

    /// Returns every record if another process has changed any since the last call, and otherwise none.
    pub fn changes(&mut self) -> Result<Vec<PeripheralRecord>, StoreError> {
        if !self.exists() {
            return Ok(Vec::new());
        }
        let version = self.transact(TransactionBehavior::Deferred, |db| {
            Ok(db.pragma_query_value(None, "data_version", |row| row.get(0))?)
        })?;
        if self.loaded_version == Some(version) {
            return Ok(Vec::new());
        }
        let records = self.transact(TransactionBehavior::Deferred, records::load)?;
        self.loaded_version = Some(version);
        let chosen = records.iter().filter(|record| record.choice != Choice::None);
        self.choices = chosen.map(|record| (record.address, record.choice.clone())).collect();
        Ok(records)
    }

    /// Returns true once after the file was made anew, when whatever is in memory should be saved again.
    pub fn take_replaced(&mut self) -> bool {
        std::mem::take(&mut self.was_replaced)
    }

    /// Returns when the file was last found damaged, for as long as the operator keeps the damaged copy.
    pub fn last_damage(&self) -> Option<SystemTime> {
        file::damaged_copies(&self.path).iter().filter_map(|copy| copy.metadata().ok()?.modified().ok()).max()
    }

    /// Saves what was learnt. Whatever another process learnt later, and every user's choice, stays as it is.
    pub fn save(&mut self, records: &[PeripheralRecord]) -> Result<(), StoreError> {
        let max_unchosen = self.max_unchosen;
        self.transact(TransactionBehavior::Immediate, |db| {
            for record in records {
                records::save(db, record)?;
            }
            records::prune(db, max_unchosen)
        })
    }

    /// Undoes `forget` for peripherals that the operator has since named in the configuration.
    pub fn undo_forget(&mut self, addresses: &[Address]) -> Result<(), StoreError> {
        self.transact(TransactionBehavior::Immediate, |db| {
            for address in addresses {
                records::undo_forget(db, *address)?;
            }
            Ok(())
        })?;
        self.choices.retain(|address, choice| *choice != Choice::Forgotten || !addresses.contains(address));
        Ok(())
    }

    /// Saves a record with the user's choice. Of a forgotten peripheral the address and the history are kept.
    pub fn choose(&mut self, record: &PeripheralRecord) -> Result<(), StoreError> {
        self.transact(TransactionBehavior::Immediate, |db| records::replace(db, record))?;
        self.choices.insert(record.address, record.choice.clone());
        Ok(())
    }

    /// Forgets a peripheral, and erases its history too.
    pub fn erase(&mut self, address: Address) -> Result<(), StoreError> {
        self.transact(TransactionBehavior::Immediate, |db| {
            history::erase(db, &address.to_string())?;
            records::replace(db, &PeripheralRecord::forgotten(address))
        })?;
        self.choices.insert(address, Choice::Forgotten);
        Ok(())
    }

    fn exists(&self) -> bool {
        self.connection.is_some() || self.path.exists()
    }

    /// Does `work` in one transaction. If that meets damage, the file is repaired and `work` is done again.
    fn transact<T>(
        &mut self,
        behavior: TransactionBehavior,
        work: impl Fn(&Connection) -> Result<T, StoreErrorKind>,
    ) -> Result<T, StoreError> {
        let mut outcome = self.attempt(behavior, &work);
        let may_repair = self.last_failed_repair.is_none_or(|when| when.elapsed() >= MIN_REPAIR_INTERVAL);
        if may_repair && outcome.as_ref().is_err_and(StoreErrorKind::suggests_damage) {
            self.connection = None;
            outcome = file::repair(&self.path).and_then(|()| self.attempt(behavior, &work));
            self.last_failed_repair = if outcome.is_err() { Some(Instant::now()) } else { None };
        }
        outcome.map_err(|cause| StoreError { path: self.path.clone(), cause })
    }

    /// Opens the file if need be, puts back the users' choices if it was made anew, and does `work` in one transaction.
    fn attempt<T>(
        &mut self,
        behavior: TransactionBehavior,
        work: &impl Fn(&Connection) -> Result<T, StoreErrorKind>,
    ) -> Result<T, StoreErrorKind> {
        let connection = match &mut self.connection {
            Some(connection) => connection,
            closed => {
                self.loaded_version = None;
                closed.insert(file::open(&self.path)?)
            }
        };
        let generation = file::generation(connection)?;
        if self.generation.is_some_and(|known| known != generation) {
            file::transact(connection, &self.path, TransactionBehavior::Immediate, |db| {
                for (address, choice) in &self.choices {
                    records::put_choice(db, *address, choice)?;
                }
                Ok(())
            })?;
            self.loaded_version = None;
            self.was_replaced = true;
        }
        self.generation = Some(generation);
        file::transact(connection, &self.path, behavior, work)
    }
}

impl StoreErrorKind {
    /// Returns false for a failure that a sound file can have too, such as a full disk or a busy neighbour.
    fn suggests_damage(&self) -> bool {
        match self {
            Self::Newer(_) | Self::Io(_) => false,
            Self::Empty | Self::Broken | Self::Json(_) => true,
            Self::Sql(error) => {
                // An error that is not SQLite's own is about a row that does not hold what it should.
                let Some(error) = error.sqlite_error() else { return true };
                let is_corrupt = matches!(
                    error.code,
                    ErrorCode::DatabaseCorrupt
                        | ErrorCode::NotADatabase
                        | ErrorCode::ConstraintViolation
                        | ErrorCode::Unknown
                );
                is_corrupt || error.extended_code.get() == SQLITE_READONLY_DBMOVED
            }
        }
    }
}
