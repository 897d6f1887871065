//! The tables that hold records, and the statements that read and write them.

use std::collections::BTreeMap;

use bmahs_ble_decode::Address;
use bmahs_sqlite::Error;
use rusqlite::{Connection, Row, params};

use crate::{
    clock::Time,
    record::{Choice, PeripheralRecord, SETTLED_EXPIRY, TimedValue, ValueKind},
};

/// The table `facts` holds the latest values, and its column `sort` has the key of their [`ValueKind`].
pub const SCHEMA: &str = "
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
/// This spares whatever lives here, since another process may have a higher limit.
const PRUNE: &str = "
    DELETE FROM peripherals WHERE address IN (
        SELECT address FROM peripherals WHERE choice = 'none' AND description ->> 'configured' IS NOT 1
        ORDER BY description ->> 'settled' DESC, heard DESC LIMIT -1 OFFSET ?1
    ) AND NOT (
        (description ->> 'settled' IS 1 OR description ->> '$.identity.sleepy' IS 1) AND ifnull(heard, 0) > ?2
    )";

/// Reads every record, in the order of their addresses.
pub fn load(db: &Connection) -> Result<Vec<PeripheralRecord>, Error> {
    let mut records = BTreeMap::new();
    let mut select = db.prepare("SELECT address, choice, given_name, description, heard FROM peripherals")?;
    let mut rows = select.query([])?;
    while let Some(row) = rows.next()? {
        records.insert(row.get::<_, String>("address")?, read_record(row)?);
    }

    let now = Time::now();
    let mut select = db.prepare("SELECT address, sort, name, value, unit, at FROM facts ORDER BY rowid")?;
    let mut rows = select.query([])?;
    while let Some(row) = rows.next()? {
        let kind_key: String = row.get("sort")?;
        if let Some(record) = records.get_mut(&row.get::<_, String>("address")?)
            && let Some(kind) = ValueKind::ALL.into_iter().find(|kind| kind.key() == kind_key)
        {
            let value = read_value(row)?;
            record.values.merge(kind, &row.get::<_, String>("name")?, value, now);
        }
    }
    Ok(records.into_values().collect())
}

/// Saves what is newer than the stored record, and nothing of a peripheral that is forgotten. A stored time that is in
/// the future was stamped before the clock was set back, and gives way.
pub fn save(db: &Connection, record: &PeripheralRecord) -> Result<(), Error> {
    let address = record.address.to_string();
    let now = Time::now().millis();
    let description = serde_json::to_string(&record.description)?;
    let mut upsert_record = db.prepare_cached(
        "INSERT INTO peripherals (address, description, heard) VALUES (?1, ?2, ?3)
         ON CONFLICT DO UPDATE SET description = ?2, heard = ?3
         WHERE choice != 'forgotten' AND (heard IS NULL OR heard <= ?3 OR heard > ?4)",
    )?;
    upsert_record.execute(params![address, description, record.last_heard.map(Time::millis), now])?;

    if let Some(invalid_until) = record.description.readings_invalid_until {
        let mut delete = db.prepare_cached("DELETE FROM facts WHERE address = ? AND sort = ? AND at <= ?")?;
        delete.execute(params![address, ValueKind::Reading.key(), invalid_until.millis()])?;
    }
    let mut upsert_value = db.prepare_cached(
        "INSERT INTO facts SELECT ?1, ?2, ?3, ?4, ?5, ?6 FROM peripherals WHERE address = ?1 AND choice != 'forgotten'
         ON CONFLICT DO UPDATE SET value = ?4, unit = ?5, at = ?6 WHERE at <= ?6 OR at > ?7",
    )?;
    for (kind, name, TimedValue { value, unit, at }) in record.values.iter() {
        upsert_value.execute(params![address, kind.key(), name, value.to_string(), unit, at.millis(), now])?;
    }
    Ok(())
}

/// Saves a record with its choice, in place of all that was stored of the peripheral.
pub fn replace(db: &Connection, record: &PeripheralRecord) -> Result<(), Error> {
    db.execute("DELETE FROM peripherals WHERE address = ?", [record.address.to_string()])?;
    put_choice(db, record.address, &record.choice)?;
    save(db, record)
}

/// Stores a choice, unless the peripheral has one already.
pub fn put_choice(db: &Connection, address: Address, choice: &Choice) -> Result<(), Error> {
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

/// Takes back the choice to forget a peripheral that the configuration names.
pub fn undo_forget(db: &Connection, address: Address) -> Result<(), Error> {
    let update = "UPDATE peripherals SET choice = 'none', description = json_object('configured', json('true'))
        WHERE address = ? AND choice = 'forgotten'";
    db.execute(update, [address.to_string()])?;
    Ok(())
}

/// Deletes passers-by and those long gone, where more than `max_unchosen` peripherals were chosen by nobody.
pub fn prune(db: &Connection, max_unchosen: usize) -> Result<(), Error> {
    let long_ago = Time::now().millis() - SETTLED_EXPIRY.as_millis() as i64;
    db.execute(PRUNE, [max_unchosen as i64, long_ago])?;
    Ok(())
}

/// Reads a row of `peripherals` as a record that has no values yet.
fn read_record(row: &Row) -> Result<PeripheralRecord, Error> {
    let address = serde_json::from_value(row.get::<_, String>("address")?.into())?;
    let choice = match row.get::<_, String>("choice")?.as_str() {
        "added" => Choice::Added { name: row.get("given_name")?, is_named_by_agent: false },
        "named_by_agent" => Choice::Added { name: row.get("given_name")?, is_named_by_agent: true },
        "forgotten" => Choice::Forgotten,
        _ => Choice::None,
    };
    let description = serde_json::from_str(&row.get::<_, String>("description")?)?;
    let last_heard = row.get::<_, Option<i64>>("heard")?.map(Time::from);
    Ok(PeripheralRecord { choice, description, last_heard, ..PeripheralRecord::new(address) })
}

fn read_value(row: &Row) -> Result<TimedValue, Error> {
    Ok(TimedValue {
        value: serde_json::from_str(&row.get::<_, String>("value")?)?,
        unit: row.get("unit")?,
        at: Time::from(row.get::<_, i64>("at")?),
    })
}
