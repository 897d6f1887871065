//! Records on disk, in an SQLite file that several processes may share. Every call blocks.

mod file;
mod history;
mod salvage;
#[cfg(test)]
mod test_damage;

use std::{
    collections::{BTreeMap, HashMap},
    io,
    path::PathBuf,
    sync::Arc,
    time::{Duration, Instant, SystemTime},
};

use rusqlite::{Connection, TransactionBehavior, params};
use tokio::sync::{Mutex, OwnedMutexGuard};

pub use history::MAX_SERIES;

use bmahs_ble_decode::Address;

use crate::{
    clock::Time,
    record::{Choice, Fact, LONG_GONE, Record, Sort},
};

const VERSION: i64 = 1;
const SCHEMA: &str = "
    CREATE TABLE peripherals (
        address TEXT PRIMARY KEY,
        choice TEXT NOT NULL DEFAULT 'none',
        given_name TEXT,
        description TEXT NOT NULL,
        heard INTEGER
    ) STRICT;
    CREATE TABLE facts (
        address TEXT NOT NULL REFERENCES peripherals ON DELETE CASCADE,
        sort TEXT NOT NULL,
        name TEXT NOT NULL,
        value TEXT NOT NULL,
        unit TEXT,
        at INTEGER NOT NULL,
        UNIQUE (address, sort, name)
    ) STRICT;";
/// It spares whatever lives here, since another process may have a higher limit, and a history goes with its record.
const PRUNE: &str = "
    DELETE FROM peripherals WHERE address IN (
        SELECT address FROM peripherals WHERE choice = 'none' AND description ->> 'configured' IS NOT 1
        ORDER BY description ->> 'settled' DESC, heard DESC LIMIT -1 OFFSET ?1
    ) AND NOT (
        (description ->> 'settled' IS 1 OR description ->> '$.identity.sleepy' IS 1) AND ifnull(heard, 0) > ?2
    )";
/// A repair reads and copies the whole file, so one that did not help is not repeated sooner than this.
const REPAIR_AGAIN_AFTER: Duration = Duration::from_secs(60);

/// The store of this process, if it has one.
pub struct SharedStore(Arc<Mutex<Option<Store>>>);

pub struct Store {
    path: PathBuf,
    /// None until the file exists. A machine without Bluetooth never gets one.
    connection: Option<Connection>,
    loaded: Option<i64>,
    /// Past this many peripherals that no user chose, passers-by and those long gone are dropped.
    limit: usize,
    /// The mark of the file as it was last seen. A file that is made anew gets another.
    generation: Option<i32>,
    /// The users' choices as they were last seen, to be put back if the file loses them.
    choices: HashMap<Address, Choice>,
    was_replaced: bool,
    failed_repair: Option<Instant>,
}

#[derive(Debug, thiserror::Error)]
#[error("{}: {cause}", path.display())]
pub struct StoreError {
    path: PathBuf,
    cause: Cause,
}

#[derive(Debug, thiserror::Error)]
enum Cause {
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

    /// Does blocking work on another thread, and hands back the lock still held, so that the caller can make the same
    /// change in memory before anyone looks.
    pub async fn with<T: Default + Send + 'static>(
        &self,
        work: impl FnOnce(&mut Store) -> Result<T, StoreError> + Send + 'static,
    ) -> (OwnedMutexGuard<Option<Store>>, Result<T, StoreError>) {
        let mut store = self.0.clone().lock_owned().await;
        if store.is_none() {
            return (store, Ok(T::default()));
        }
        let task = tokio::task::spawn_blocking(move || {
            let result = store.as_mut().map_or(Ok(T::default()), work);
            (store, result)
        });
        task.await.expect("the store does not panic")
    }
}

impl Store {
    pub fn new(path: PathBuf, limit: usize) -> Self {
        Self {
            path,
            connection: None,
            loaded: None,
            limit,
            generation: None,
            choices: HashMap::new(),
            was_replaced: false,
            failed_repair: None,
        }
    }

    /// Returns every record if another process has changed any since the last call, and otherwise none.
    pub fn changes(&mut self) -> Result<Vec<Record>, StoreError> {
        if !self.exists() {
            return Ok(Vec::new());
        }
        let version = self.transact(TransactionBehavior::Deferred, |db| {
            Ok(db.pragma_query_value(None, "data_version", |row| row.get(0))?)
        })?;
        if self.loaded == Some(version) {
            return Ok(Vec::new());
        }
        let records = self.transact(TransactionBehavior::Deferred, load)?;
        self.loaded = Some(version);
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
    pub fn save(&mut self, records: &[Record]) -> Result<(), StoreError> {
        let (limit, long_ago) = (self.limit as i64, Time::now().millis() - LONG_GONE.as_millis() as i64);
        self.transact(TransactionBehavior::Immediate, |db| {
            records.iter().try_for_each(|record| save(db, record))?;
            if db.execute(PRUNE, [limit, long_ago])? > 0 {
                // Their rows of history expire in time.
                db.execute("DELETE FROM series WHERE address NOT IN (SELECT address FROM peripherals)", [])?;
            }
            Ok(())
        })
    }

    /// Undoes `forget` for peripherals that the operator has since named in the configuration.
    pub fn recall(&mut self, addresses: &[Address]) -> Result<(), StoreError> {
        self.transact(TransactionBehavior::Immediate, |db| {
            // The row stays, and is marked so that it is not pruned, since a history may depend on it.
            let recall = "UPDATE peripherals SET choice = 'none', description = json_object('configured', json('true'))
                WHERE address = ? AND choice = 'forgotten'";
            for address in addresses {
                db.execute(recall, [address.to_string()])?;
            }
            Ok(())
        })?;
        self.choices.retain(|address, choice| *choice != Choice::Forgotten || !addresses.contains(address));
        Ok(())
    }

    /// Saves a record with the user's choice. Of a forgotten peripheral the address and the history are kept.
    pub fn choose(&mut self, record: &Record) -> Result<(), StoreError> {
        self.replace(record, |_| Ok(()))
    }

    /// Forgets a peripheral, and erases its history too.
    pub fn erase(&mut self, address: Address) -> Result<(), StoreError> {
        let record = Record { choice: Choice::Forgotten, ..Record::new(address) };
        self.replace(&record, |db| history::erase(db, &address.to_string()))
    }

    fn replace(&mut self, record: &Record, also: impl Fn(&Connection) -> Result<(), Cause>) -> Result<(), StoreError> {
        self.transact(TransactionBehavior::Immediate, |db| {
            db.execute("DELETE FROM peripherals WHERE address = ?", [record.address.to_string()])?;
            also(db)?;
            put_choice(db, record.address, &record.choice)?;
            save(db, record)
        })?;
        self.choices.insert(record.address, record.choice.clone());
        Ok(())
    }

    fn exists(&self) -> bool {
        self.connection.is_some() || self.path.exists()
    }

    /// Does `work` in one transaction. If that meets damage, the file is repaired and `work` is done again.
    fn transact<T>(
        &mut self,
        behavior: TransactionBehavior,
        work: impl Fn(&Connection) -> Result<T, Cause>,
    ) -> Result<T, StoreError> {
        let mut outcome = self.attempt(behavior, &work);
        let may_repair = self.failed_repair.is_none_or(|when| when.elapsed() >= REPAIR_AGAIN_AFTER);
        if may_repair && outcome.as_ref().is_err_and(Cause::suggests_damage) {
            self.connection = None;
            outcome = file::repair(&self.path).and_then(|()| self.attempt(behavior, &work));
            self.failed_repair = outcome.is_err().then(Instant::now);
        }
        outcome.map_err(|cause| StoreError { path: self.path.clone(), cause })
    }

    fn attempt<T>(
        &mut self,
        behavior: TransactionBehavior,
        work: &impl Fn(&Connection) -> Result<T, Cause>,
    ) -> Result<T, Cause> {
        let connection = match &mut self.connection {
            Some(connection) => connection,
            closed => {
                self.loaded = None;
                closed.insert(file::open(&self.path)?)
            }
        };
        let generation = file::generation(connection)?;
        if self.generation.is_some_and(|known| known != generation) {
            file::transact(connection, &self.path, TransactionBehavior::Immediate, |db| {
                self.choices.iter().try_for_each(|(address, choice)| put_choice(db, *address, choice))
            })?;
            self.loaded = None;
            self.was_replaced = true;
        }
        self.generation = Some(generation);
        file::transact(connection, &self.path, behavior, work)
    }
}

impl Cause {
    /// Returns false for a failure that a sound file can have too, such as a full disk or a busy neighbour.
    fn suggests_damage(&self) -> bool {
        use rusqlite::{ErrorCode::*, ffi::SQLITE_READONLY_DBMOVED};
        match self {
            Self::Newer(_) | Self::Io(_) => false,
            Self::Empty | Self::Broken | Self::Json(_) => true,
            Self::Sql(error) => error.sqlite_error().is_none_or(|error| {
                matches!(error.code, DatabaseCorrupt | NotADatabase | ConstraintViolation | Unknown)
                    || error.extended_code.get() == SQLITE_READONLY_DBMOVED
            }),
        }
    }
}

/// Stores a choice, unless the peripheral has one already.
fn put_choice(db: &Connection, address: Address, choice: &Choice) -> Result<(), Cause> {
    let (choice, name) = match choice {
        Choice::None => ("none", None),
        Choice::Added { name, is_named_by_agent: false } => ("added", name.as_deref()),
        Choice::Added { name, is_named_by_agent: true } => ("named_by_agent", name.as_deref()),
        Choice::Forgotten => ("forgotten", None),
    };
    let upsert = "INSERT INTO peripherals (address, choice, given_name, description) VALUES (?1, ?2, ?3, '{}')
        ON CONFLICT DO UPDATE SET choice = ?2, given_name = ?3 WHERE choice = 'none'";
    db.execute(upsert, params![address.to_string(), choice, name])?;
    Ok(())
}

fn load(db: &Connection) -> Result<Vec<Record>, Cause> {
    let (mut records, now) = (BTreeMap::new(), Time::now());
    let mut peripherals = db.prepare("SELECT address, choice, given_name, description, heard FROM peripherals")?;
    let mut rows = peripherals.query([])?;
    while let Some(row) = rows.next()? {
        let key: String = row.get(0)?;
        let address: Address = serde_json::from_value(key.clone().into())?;
        let choice = match &*row.get::<_, String>(1)? {
            "added" => Choice::Added { name: row.get(2)?, is_named_by_agent: false },
            "named_by_agent" => Choice::Added { name: row.get(2)?, is_named_by_agent: true },
            "forgotten" => Choice::Forgotten,
            _ => Choice::None,
        };
        let description = serde_json::from_str(&row.get::<_, String>(3)?)?;
        let heard = row.get::<_, Option<i64>>(4)?.map(Time::from);
        records.insert(key, Record { choice, description, heard, ..Record::new(address) });
    }
    let mut facts = db.prepare("SELECT address, sort, name, value, unit, at FROM facts ORDER BY rowid")?;
    let mut rows = facts.query([])?;
    while let Some(row) = rows.next()? {
        let sort: String = row.get(1)?;
        let sort = Sort::ALL.into_iter().find(|known| known.key() == sort);
        if let (Some(record), Some(sort)) = (records.get_mut(&row.get::<_, String>(0)?), sort) {
            let value = serde_json::from_str(&row.get::<_, String>(3)?)?;
            let fact = Fact { value, unit: row.get(4)?, at: Time::from(row.get::<_, i64>(5)?) };
            record.facts.merge(sort, &row.get::<_, String>(2)?, fact, now);
        }
    }
    Ok(records.into_values().collect())
}

/// A stored time that is in the future was stamped before the clock was set back, and gives way.
fn save(db: &Connection, record: &Record) -> Result<(), Cause> {
    let (address, now) = (record.address.to_string(), Time::now().millis());
    let description = serde_json::to_string(&record.description)?;
    db.prepare_cached(
        "INSERT INTO peripherals (address, description, heard) VALUES (?1, ?2, ?3)
         ON CONFLICT DO UPDATE SET description = ?2, heard = ?3
         WHERE choice != 'forgotten' AND (heard IS NULL OR heard <= ?3 OR heard > ?4)",
    )?
    .execute(params![address, description, record.heard.map(Time::millis), now])?;
    if let Some(void) = record.description.void_until {
        db.prepare_cached("DELETE FROM facts WHERE address = ? AND sort = ? AND at <= ?")?.execute(params![
            address,
            Sort::Reading.key(),
            void.millis()
        ])?;
    }
    let mut upsert = db.prepare_cached(
        "INSERT INTO facts SELECT ?1, ?2, ?3, ?4, ?5, ?6 FROM peripherals WHERE address = ?1 AND choice != 'forgotten'
         ON CONFLICT DO UPDATE SET value = ?4, unit = ?5, at = ?6 WHERE at <= ?6 OR at > ?7",
    )?;
    for (sort, name, fact) in record.facts.iter() {
        upsert.execute(params![address, sort.key(), name, fact.value.to_string(), fact.unit, fact.at.millis(), now])?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    pub fn record(number: u8, temperature: f64, at: i64) -> Record {
        let mut record = Record { heard: Some(Time::from(at)), ..Record::new(Address::Mac([2, 0, 0, 0, 0, number])) };
        let fact = Fact { value: temperature.into(), unit: Some("°C".into()), at: Time::from(at) };
        record.facts.merge(Sort::Reading, "temperature", fact, Time::from(at));
        record
    }

    pub fn two_stores(limit: usize) -> (tempfile::TempDir, Store, Store) {
        let folder = tempfile::tempdir().unwrap();
        let store = || Store::new(folder.path().join("state/ble.sqlite"), limit);
        let (first, second) = (store(), store());
        (folder, first, second)
    }

    #[test]
    fn no_file_is_made_until_there_is_something_to_keep() {
        let (_folder, mut store, _) = two_stores(10);
        assert_eq!(store.changes().unwrap(), []);
        assert!(!store.path.exists());
        store.save(&[record(1, 21.5, 1000)]).unwrap();
        #[cfg(unix)]
        assert_eq!(std::os::unix::fs::MetadataExt::mode(&store.path.metadata().unwrap()) & 0o777, 0o600);
    }

    #[test]
    fn of_two_processes_the_later_reading_is_kept() {
        let (_folder, mut first, mut second) = two_stores(10);
        first.save(&[record(1, 22.0, 2000)]).unwrap();
        second.save(&[record(1, 21.0, 1000)]).unwrap();
        assert_eq!(second.changes().unwrap(), [record(1, 22.0, 2000)]);
        assert_eq!(second.changes().unwrap(), []);
    }

    #[test]
    fn a_process_that_still_hears_a_forgotten_peripheral_does_not_bring_it_back() {
        let (_folder, mut first, mut second) = two_stores(10);
        first.save(&[record(1, 21.0, 1000)]).unwrap();
        let forgotten = Record { choice: Choice::Forgotten, ..Record::new(record(1, 0.0, 0).address) };
        second.choose(&forgotten).unwrap();
        first.save(&[record(1, 22.0, 2000)]).unwrap();
        assert_eq!(first.changes().unwrap(), [forgotten]);
    }

    #[test]
    fn passers_by_are_pruned_before_anything_chosen_or_settled() {
        let (_folder, mut store, _) = two_stores(2);
        let added = Record {
            choice: Choice::Added { name: Some("Lamp".into()), is_named_by_agent: true },
            ..record(1, 0.0, 1)
        };
        let mut settled = record(2, 0.0, 2);
        settled.description.settled = true;
        store.choose(&added).unwrap();
        store.save(&[settled.clone(), record(3, 0.0, 3), record(4, 0.0, 4)]).unwrap();
        assert_eq!(store.changes().unwrap(), [added, settled, record(4, 0.0, 4)]);
    }

    #[test]
    fn a_low_limit_drops_nothing_that_lives_here() {
        let (_folder, mut store, _) = two_stores(0);
        let now = Time::now().millis();
        let [mut configured, mut settled, mut sleepy, mut gone, passing] =
            [(1, 1), (2, now), (3, now), (4, 1), (5, now)].map(|(number, heard)| record(number, 0.0, heard));
        (configured.description.configured, settled.description.settled, gone.description.settled) = (true, true, true);
        let door = serde_json::json!({"format": "", "model": "", "kind": "", "sleepy": true, "encrypted": false});
        sleepy.description.identity = serde_json::from_value(door).unwrap();
        store.save(&[configured.clone(), settled.clone(), sleepy.clone(), gone, passing]).unwrap();
        assert_eq!(store.changes().unwrap(), [configured, settled, sleepy]);
    }

    #[test]
    fn a_file_from_a_newer_program_is_named_and_left_alone() {
        let (_folder, mut first, mut second) = two_stores(10);
        first.save(&[record(1, 21.0, 1000)]).unwrap();
        first.connection.take().unwrap().pragma_update(None, "user_version", 99).unwrap();
        let before = std::fs::read(&first.path).unwrap();
        assert!(second.save(&[]).unwrap_err().to_string().contains("ble.sqlite: a newer version"));
        assert_eq!(std::fs::read(&first.path).unwrap(), before);
        assert_eq!(second.last_damage(), None);
    }
}
