//! The format of the store's file, and what is saved from a damaged one.

use bmahs_ble_decode::Address;
use bmahs_source::history::TIERS;
use bmahs_sqlite::{DamagedFile, Error, Format, as_text, insert_if_sound, is_json};
use rusqlite::{Connection, types::Value};

use super::{archive, records};
use crate::record::Description;

pub static FORMAT: Format = Format {
    version: 1,
    schema: &[records::SCHEMA, archive::SCHEMA],
    check,
    salvage,
    contents: "names, added or forgotten peripherals and last readings",
};

/// In a row of `peripherals` and in one of `facts`, these columns hold the address and the JSON.
const ADDRESS_COLUMN: usize = 0;
const JSON_COLUMN: usize = 3;

fn check(db: &Connection) -> Result<(), Error> {
    // Preparing this shows that the tables of history have their columns.
    db.prepare("SELECT id, address, name, unit, width, start, series, min, mean, max, weight FROM series, history")?;
    records::load(db)?;
    Ok(())
}

fn salvage(damaged: &DamagedFile, new: &Connection) -> Result<String, Error> {
    let mut peripherals = 0;
    damaged.scan("rowid", "address, choice, given_name, description, heard FROM peripherals WHERE", |mut row| {
        // A user's choice is worth keeping even without the rest.
        if as_text(&row[JSON_COLUMN]).is_none_or(|json| serde_json::from_str::<Description>(json).is_err()) {
            row[JSON_COLUMN] = Value::Text("{}".into());
        }
        if as_text(&row[ADDRESS_COLUMN]).is_some_and(|address| address.parse::<Address>().is_ok()) {
            peripherals += insert_if_sound(new, "INSERT INTO peripherals VALUES (?, ?, ?, ?, ?)", row)?;
        }
        Ok(())
    })?;
    damaged.scan("rowid", "address, sort, name, value, unit, at FROM facts WHERE", |row| {
        if is_json(&row[JSON_COLUMN]) {
            insert_if_sound(new, "INSERT INTO facts VALUES (?, ?, ?, ?, ?, ?)", row)?;
        }
        Ok(())
    })?;
    damaged.copy_rows(
        "rowid",
        "id, address, name, unit FROM series WHERE",
        new,
        "INSERT INTO series VALUES (?, ?, ?, ?)",
    )?;
    // The id of a series that is lost will be given out again, and its periods would then pass for another's.
    let insert_period = "INSERT INTO history SELECT ?1, ?2, id, ?4, ?5, ?6, ?7 FROM series WHERE id = ?3";
    let mut periods = 0;
    for tier in TIERS {
        let rows =
            format!("width, start, series, min, mean, max, weight FROM history WHERE width = {} AND", tier.width);
        periods += damaged.copy_rows("start", &rows, new, insert_period)?;
    }
    Ok(format!("{peripherals} peripherals and {periods} periods of history"))
}
