//! Records on disk, in an SQLite file that several processes may share. Every call to a [`Store`] blocks.

mod archive;
mod format;
mod records;
#[cfg(test)]
mod test_damage;
#[cfg(test)]
mod tests;

use std::{collections::HashMap, path::PathBuf, sync::Arc};

use bmahs_ble_decode::Address;
pub use bmahs_sqlite::FileError as StoreError;
use bmahs_sqlite::{Database, Error, Mode};
use rusqlite::Connection;
use tokio::sync::{Mutex, OwnedMutexGuard};

pub(crate) use self::archive::StoreArchive;
use crate::record::{Choice, PeripheralRecord};

/// The store of this process, if it has one.
pub(crate) struct SharedStore(Arc<Mutex<Option<Store>>>);

pub(crate) struct Store {
    /// A machine without Bluetooth never gets a file.
    database: Database,
    /// This is the connection by which the records were last read, and SQLite's `data_version` as it was then.
    loaded_version: Option<(u64, i64)>,
    /// Past this many peripherals that no user chose, passers-by and those long gone are dropped.
    max_unchosen: usize,
    /// This is the mark of the file as it was last seen. A file that is made anew gets another.
    generation: Option<i32>,
    /// The users' choices are kept here as they were last seen, to be put back if the file loses them.
    choices: HashMap<Address, Choice>,
    was_replaced: bool,
}

impl SharedStore {
    pub fn new(store: Option<Store>) -> Self {
        Self(Arc::new(store.into()))
    }

    /// Does blocking work on another thread. If there is no store, the result is the default. The lock is handed back
    /// still held, so that the caller can make the same change in memory before anyone looks.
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
            database: Database::new(path, &format::FORMAT),
            loaded_version: None,
            max_unchosen,
            generation: None,
            choices: HashMap::new(),
            was_replaced: false,
        }
    }

    /// Returns every record if another process has changed any since the last call, and otherwise none.
    pub fn changes(&mut self) -> Result<Vec<PeripheralRecord>, StoreError> {
        if !self.database.exists() {
            return Ok(Vec::new());
        }
        let data_version =
            self.transact(Mode::Read, |db| Ok(db.pragma_query_value(None, "data_version", |row| row.get(0))?))?;
        let version = (self.database.openings(), data_version);
        if self.loaded_version == Some(version) {
            return Ok(Vec::new());
        }
        let records = self.transact(Mode::Read, records::load)?;
        self.loaded_version = Some(version);
        let chosen = records.iter().filter(|record| record.choice != Choice::None);
        self.choices = chosen.map(|record| (record.address, record.choice.clone())).collect();
        Ok(records)
    }

    /// Returns true once after the file was made anew, when whatever is in memory should be saved again.
    pub fn take_replaced(&mut self) -> bool {
        std::mem::take(&mut self.was_replaced)
    }

    /// Saves what was learnt. Whatever another process learnt later, and every user's choice, stays as it is.
    pub fn save(&mut self, records: &[PeripheralRecord]) -> Result<(), StoreError> {
        let max_unchosen = self.max_unchosen;
        self.transact(Mode::Write, |db| {
            for record in records {
                records::save(db, record)?;
            }
            records::prune(db, max_unchosen)
        })
    }

    /// Undoes `forget` for peripherals that the operator has since named in the configuration.
    pub fn undo_forget(&mut self, addresses: &[Address]) -> Result<(), StoreError> {
        self.transact(Mode::Write, |db| {
            for address in addresses {
                records::undo_forget(db, *address)?;
            }
            Ok(())
        })?;
        self.choices.retain(|address, choice| *choice != Choice::Forgotten || !addresses.contains(address));
        Ok(())
    }

    /// Saves a record with the user's choice. Of a forgotten peripheral only the address is kept.
    pub fn choose(&mut self, record: &PeripheralRecord) -> Result<(), StoreError> {
        self.transact(Mode::Write, |db| records::replace(db, record))?;
        self.choices.insert(record.address, record.choice.clone());
        Ok(())
    }

    /// Forgets a peripheral, and erases any history that an earlier version left here.
    pub fn erase(&mut self, address: Address) -> Result<(), StoreError> {
        self.transact(Mode::Write, |db| {
            archive::erase(db, &address.to_string())?;
            records::replace(db, &PeripheralRecord::forgotten(address))
        })?;
        self.choices.insert(address, Choice::Forgotten);
        Ok(())
    }

    /// Puts back the users' choices if the file was made anew, and does `work` in one transaction.
    fn transact<T>(&mut self, mode: Mode, work: impl Fn(&Connection) -> Result<T, Error>) -> Result<T, StoreError> {
        self.database.with_file(|file| {
            if self.generation.is_some_and(|known| known != file.generation) {
                file.transact(Mode::Write, |db| {
                    for (address, choice) in &self.choices {
                        records::put_choice(db, *address, choice)?;
                    }
                    Ok(())
                })?;
                self.loaded_version = None;
                self.was_replaced = true;
            }
            self.generation = Some(file.generation);
            file.transact(mode, &work)
        })
    }
}
