//! Records on disk, in an SQLite file that several processes may share. Every call blocks.

mod history;

use std::{
    collections::BTreeMap,
    fs, io,
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use rusqlite::{Connection, TransactionBehavior, params};
use tokio::sync::{Mutex, OwnedMutexGuard};

pub use history::MAX_SERIES;

use crate::{
    clock::Time,
    radio::Address,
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
const BUSY: Duration = Duration::from_secs(5);

/// The store of this process, if it has one.
pub struct SharedStore(Arc<Mutex<Option<Store>>>);

pub struct Store {
    path: PathBuf,
    /// None until the file exists. A machine without Bluetooth never gets one.
    connection: Option<Connection>,
    loaded: Option<i64>,
    /// Past this many peripherals that no user chose, passers-by and those long gone are dropped.
    limit: usize,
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
        Self { path, connection: None, loaded: None, limit }
    }

    /// Every record, if another process has changed any since the last call; otherwise none.
    pub fn changes(&mut self) -> Result<Vec<Record>, StoreError> {
        if !self.exists() {
            return Ok(Vec::new());
        }
        let loaded = self.loaded;
        let (version, records) = self.transact(TransactionBehavior::Deferred, |db| {
            let version = db.pragma_query_value(None, "data_version", |row| row.get(0))?;
            Ok((version, if loaded == Some(version) { Vec::new() } else { load(db)? }))
        })?;
        self.loaded = Some(version);
        Ok(records)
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
            let mut delete = db.prepare("DELETE FROM peripherals WHERE address = ? AND choice = 'forgotten'")?;
            Ok(addresses.iter().try_for_each(|address| delete.execute([address.to_string()]).map(drop))?)
        })
    }

    /// Saves a record with the user's choice. Of a forgotten peripheral only the address is kept.
    pub fn choose(&mut self, record: &Record) -> Result<(), StoreError> {
        let (choice, name) = match &record.choice {
            Choice::None => ("none", None),
            Choice::Added { name } => ("added", name.as_deref()),
            Choice::Forgotten => ("forgotten", None),
        };
        self.transact(TransactionBehavior::Immediate, |db| {
            let address = record.address.to_string();
            db.execute("DELETE FROM peripherals WHERE address = ?", [&address])?;
            if record.choice == Choice::Forgotten {
                history::erase(db, &address)?;
            }
            let insert = "INSERT INTO peripherals (address, choice, given_name, description) VALUES (?, ?, ?, '{}')";
            db.execute(insert, params![address, choice, name])?;
            save(db, record)
        })
    }

    fn exists(&self) -> bool {
        self.connection.is_some() || self.path.exists()
    }

    fn transact<T>(
        &mut self,
        behavior: TransactionBehavior,
        work: impl FnOnce(&Connection) -> Result<T, Cause>,
    ) -> Result<T, StoreError> {
        let attempt = || {
            let connection = match &mut self.connection {
                Some(connection) => connection,
                closed => closed.insert(open(&self.path)?),
            };
            let transaction = connection.transaction_with_behavior(behavior)?;
            let result = work(&transaction)?;
            transaction.commit()?;
            Ok(result)
        };
        attempt().map_err(|cause| StoreError { path: self.path.clone(), cause })
    }
}

/// Makes a folder and its parents, readable by this user alone.
pub fn create_private_dir(path: &Path) -> io::Result<()> {
    let mut folder = fs::DirBuilder::new();
    #[cfg(unix)]
    std::os::unix::fs::DirBuilderExt::mode(&mut folder, 0o700);
    folder.recursive(true).create(path)
}

fn open(path: &Path) -> Result<Connection, Cause> {
    // Readings tell when someone is at home, so the file is private from the start.
    let mut file = fs::OpenOptions::new();
    #[cfg(unix)]
    std::os::unix::fs::OpenOptionsExt::mode(&mut file, 0o600);
    path.parent().map(create_private_dir).transpose()?;
    if !path.exists() {
        file.create(true).append(true).open(path)?;
    }

    let mut connection = Connection::open(path)?;
    connection.busy_timeout(BUSY)?;
    connection.pragma_update(None, "foreign_keys", true)?;
    let version = |db: &Connection| db.pragma_query_value(None, "user_version", |row| row.get::<_, i64>(0));
    if version(&connection)? != VERSION {
        let transaction = connection.transaction_with_behavior(TransactionBehavior::Immediate)?;
        match version(&transaction)? {
            0 => {
                transaction.execute_batch(&format!("{SCHEMA} {} PRAGMA user_version = {VERSION};", history::SCHEMA))?
            }
            VERSION => {}
            other => return Err(Cause::Newer(other)),
        }
        transaction.commit()?;
    }
    Ok(connection)
}

fn load(db: &Connection) -> Result<Vec<Record>, Cause> {
    let (mut records, now) = (BTreeMap::new(), Time::now());
    let mut peripherals = db.prepare("SELECT address, choice, given_name, description, heard FROM peripherals")?;
    let mut rows = peripherals.query([])?;
    while let Some(row) = rows.next()? {
        let key: String = row.get(0)?;
        let address: Address = serde_json::from_value(key.clone().into())?;
        let choice = match &*row.get::<_, String>(1)? {
            "added" => Choice::Added { name: row.get(2)? },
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
        let added = Record { choice: Choice::Added { name: Some("Lamp".into()) }, ..record(1, 0.0, 1) };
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
    fn a_file_that_cannot_be_understood_is_named_and_left_alone() {
        let (_folder, mut first, mut second) = two_stores(10);
        first.save(&[record(1, 21.0, 1000)]).unwrap();
        first.connection.take().unwrap().pragma_update(None, "user_version", 2).unwrap();
        assert!(second.save(&[]).unwrap_err().to_string().contains("ble.sqlite: a newer version"));

        fs::write(&first.path, "not a database, but somebody's notes").unwrap();
        assert!(second.save(&[]).unwrap_err().to_string().contains("not a database"));
        assert_eq!(fs::read_to_string(&first.path).unwrap(), "not a database, but somebody's notes");
    }
}
