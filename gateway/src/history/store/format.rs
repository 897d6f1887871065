//! The format of `history.sqlite`, and what is saved from a damaged one.

use bmahs_source::history::TIERS;
use bmahs_sqlite::{DamagedFile, Error, Format, insert_if_sound, is_json};
use rusqlite::Connection;

pub static FORMAT: Format = Format { version: 1, schema: &[SCHEMA], check, salvage, contents: "history" };

/// Times are in milliseconds since 1970, except that a period's `width` and `start` are in seconds.
///
/// Periods are in order of time, so a save for every sensor touches only the last few pages. In a series and a topic,
/// `first` and `last` say when it was heard of. An entry's `earliest` is null if its time is exact, and 0 if the value
/// was seen for the first time. Its `writer` is a random number that tells processes apart. Its last five
/// columns say who acted, and are null if the device reported it.
const SCHEMA: &str = "
CREATE TABLE devices (id TEXT PRIMARY KEY, names TEXT NOT NULL, actions TEXT NOT NULL) STRICT;
CREATE TABLE erasures (device TEXT PRIMARY KEY, at INTEGER NOT NULL) STRICT;
CREATE TABLE series (
 id INTEGER PRIMARY KEY AUTOINCREMENT, device TEXT NOT NULL, name TEXT NOT NULL, unit TEXT NOT NULL,
 is_state INTEGER NOT NULL, first INTEGER NOT NULL, last INTEGER NOT NULL, UNIQUE (device, name, unit)
) STRICT;
CREATE TABLE periods (
 width INTEGER NOT NULL, start INTEGER NOT NULL, series INTEGER NOT NULL,
 min REAL NOT NULL, mean REAL NOT NULL, max REAL NOT NULL, weight INTEGER NOT NULL,
 PRIMARY KEY (width, start, series)
) STRICT, WITHOUT ROWID;
CREATE TABLE topics (
 id INTEGER PRIMARY KEY AUTOINCREMENT, device TEXT NOT NULL, kind TEXT NOT NULL, name TEXT NOT NULL,
 first INTEGER NOT NULL, last INTEGER NOT NULL, count INTEGER NOT NULL DEFAULT 0, UNIQUE (device, kind, name)
) STRICT;
CREATE TABLE entries (
 id INTEGER PRIMARY KEY, topic INTEGER NOT NULL, at INTEGER NOT NULL, earliest INTEGER, value TEXT NOT NULL,
 outcome TEXT, skipped INTEGER NOT NULL, writer INTEGER NOT NULL,
 origin TEXT, agent TEXT, token TEXT, client TEXT, rule TEXT
) STRICT;
CREATE INDEX entries_by_topic ON entries (topic, at);
CREATE INDEX entries_by_time ON entries (at);
CREATE TRIGGER entry_added AFTER INSERT ON entries BEGIN UPDATE topics SET count = count + 1 WHERE id = new.topic; END;
CREATE TRIGGER entry_deleted AFTER DELETE ON entries BEGIN UPDATE topics SET count = count - 1 WHERE id = old.topic; END;
CREATE TRIGGER topic_deleted AFTER DELETE ON topics BEGIN DELETE FROM entries WHERE topic = old.id; END;";

const ENTRY_COLUMNS: &str = "topic, at, earliest, value, outcome, skipped, writer, origin, agent, token, client, rule";
/// This is the place of `value` among the [`ENTRY_COLUMNS`].
const VALUE_COLUMN: usize = 3;

/// Fails if the tables differ from the schema, or a row has text that cannot be read.
fn check(db: &Connection) -> Result<(), Error> {
    if definitions(db)? != definitions(&FORMAT.in_memory()?)? {
        return Err(Error::Broken);
    }
    for table in ["devices", "series", "topics", "entries"] {
        let mut select = db.prepare(&format!("SELECT * FROM {table}"))?;
        let columns = select.column_count();
        let mut rows = select.query([])?;
        while let Some(row) = rows.next()? {
            for column in 0..columns {
                if let rusqlite::types::ValueRef::Text(bytes) = row.get_ref(column)?
                    && str::from_utf8(bytes).is_err()
                {
                    return Err(Error::Broken);
                }
            }
        }
    }
    Ok(())
}

fn definitions(db: &Connection) -> Result<Vec<String>, Error> {
    let mut select = db.prepare("SELECT sql FROM sqlite_schema WHERE sql NOT NULL ORDER BY name")?;
    Ok(select.query_map([], |row| row.get(0))?.collect::<Result<_, _>>()?)
}

fn salvage(damaged: &DamagedFile, new: &Connection) -> Result<String, Error> {
    let tables = [
        ("devices", "id, names, actions", "?, ?, ?"),
        ("erasures", "device, at", "?, ?"),
        ("series", "id, device, name, unit, is_state, first, last", "?, ?, ?, ?, ?, ?, ?"),
        ("topics", "id, device, kind, name, first, last", "?, ?, ?, ?, ?, ?"),
    ];
    for (table, columns, places) in tables {
        let insert = format!("INSERT INTO {table} ({columns}) VALUES ({places})");
        damaged.copy_rows("rowid", &format!("{columns} FROM {table} WHERE"), new, &insert)?;
    }

    // The id of a series or a topic that is lost will be given out again, and its rows would then pass for another's.
    let insert_period = "INSERT INTO periods SELECT ?1, ?2, id, ?4, ?5, ?6, ?7 FROM series WHERE id = ?3";
    let mut periods = 0;
    for tier in TIERS {
        let rows =
            format!("width, start, series, min, mean, max, weight FROM periods WHERE width = {} AND", tier.width);
        periods += damaged.copy_rows("start", &rows, new, insert_period)?;
    }
    let insert_entry = format!(
        "INSERT INTO entries ({ENTRY_COLUMNS}) SELECT id, ?2, ?3, ?4, ?5, ?6, ?7, ?8, ?9, ?10, ?11, ?12 FROM topics WHERE id = ?1"
    );
    let mut entries = 0;
    damaged.scan("rowid", &format!("{ENTRY_COLUMNS} FROM entries WHERE"), |row| {
        if is_json(&row[VALUE_COLUMN]) {
            entries += insert_if_sound(new, &insert_entry, row)?;
        }
        Ok(())
    })?;
    Ok(format!("{periods} periods and {entries} entries"))
}
