//! The format of `history.sqlite`, and what is saved from a damaged one.

use bmahs_source::history::TIERS;
use bmahs_sqlite::{DamagedFile, Error, Format, RowValues, insert_if_sound, is_json};
use rusqlite::Connection;

pub static FORMAT: Format = Format { version: 1, schema: &[SCHEMA], check, salvage, contents: "history" };

/// Times are in milliseconds since 1970, except that a period's `width` and `start` are in seconds.
///
/// Periods are in order of time, so a save for every sensor touches only the last few pages. In a series and a topic,
/// `first` and `last` say when it was heard of. An entry's `earliest` is null if its time is exact, and 0 if the value
/// was seen for the first time. Its `writer` is a random number that tells processes apart. Its last five
/// columns say who acted, and are null if the device reported it. A repeat has the columns of an entry.
///
/// The index `devices_copy` serves only as a second copy, since nobody may see the history of a device that has no row.
const SCHEMA: &str = "
CREATE TABLE devices (id TEXT PRIMARY KEY, names TEXT NOT NULL, actions TEXT NOT NULL) STRICT;
CREATE INDEX devices_copy ON devices (id, names, actions);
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
CREATE TABLE repeats (
 topic INTEGER, at INTEGER, earliest INTEGER, value TEXT NOT NULL, outcome TEXT, skipped INTEGER NOT NULL, writer INTEGER,
 origin TEXT, agent TEXT, token TEXT, client TEXT, rule TEXT, PRIMARY KEY (topic, at, writer)
) STRICT, WITHOUT ROWID;
CREATE TABLE watches (device TEXT NOT NULL, first INTEGER NOT NULL, last INTEGER NOT NULL) STRICT;
CREATE INDEX watches_by_device ON watches (device, last);
CREATE TRIGGER device_deleted AFTER DELETE ON devices BEGIN DELETE FROM watches WHERE device = old.id; END;
CREATE TRIGGER entry_added AFTER INSERT ON entries BEGIN UPDATE topics SET count = count + 1 WHERE id = new.topic; END;
CREATE TRIGGER entry_deleted AFTER DELETE ON entries BEGIN UPDATE topics SET count = count - 1 WHERE id = old.topic; END;
CREATE TRIGGER topic_deleted AFTER DELETE ON topics BEGIN
 DELETE FROM entries WHERE topic = old.id; DELETE FROM repeats WHERE topic = old.id;
END;";

const ENTRY_COLUMNS: &str =
    "id, topic, at, earliest, value, outcome, skipped, writer, origin, agent, token, client, rule";
/// This is the place of `value` among the [`ENTRY_COLUMNS`].
const VALUE_COLUMN: usize = 4;
const PERIOD_COLUMNS: &str = "width, start, series, min, mean, max, weight";

/// Each has a query that reads the rows of a table from its index alone, and the statement that adds such a row.
/// A single page of these tables may be all that leads to the entries and the periods.
const FROM_INDEXES: [(&str, &str); 3] = [
    (
        "SELECT id, names, actions FROM devices INDEXED BY devices_copy ORDER BY id",
        "INSERT INTO devices VALUES (?, ?, ?)",
    ),
    (
        "SELECT id, device, kind, name FROM topics INDEXED BY sqlite_autoindex_topics_1 ORDER BY device",
        "INSERT INTO topics VALUES (?, ?, ?, ?, 0, 0, 0)",
    ),
    (
        "SELECT id, device, name, unit FROM series INDEXED BY sqlite_autoindex_series_1 ORDER BY device",
        "INSERT INTO series VALUES (?, ?, ?, ?, 0, 0, 0)",
    ),
];

/// This works out what the indexes lack, for the rows that have come from them.
const COMPLETE_ROWS: &str = "
UPDATE topics SET (first, last) = (SELECT ifnull(min(at), 0), ifnull(max(at), 0) FROM entries WHERE topic = topics.id)
 WHERE first = 0;
UPDATE series SET first = known.first, last = known.last, is_state = EXISTS (
  SELECT 1 FROM topics JOIN entries ON topic = topics.id
  WHERE device = series.device AND kind = 'state' AND name = series.name AND value IN ('true', 'false')
 )
 FROM (SELECT series AS id, min(start) * 1000 AS first, max(start) * 1000 AS last FROM periods GROUP BY series) AS known
 WHERE series.id = known.id AND series.first = 0;
DELETE FROM topics WHERE first = 0;
DELETE FROM series WHERE first = 0;";

/// Fails if the tables differ from the schema, or a row has text that cannot be read.
fn check(db: &Connection) -> Result<(), Error> {
    if definitions(db)? != definitions(&FORMAT.in_memory()?)? {
        return Err(Error::Broken);
    }
    for table in ["devices", "series", "topics", "entries", "repeats"] {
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
        ("watches", "device, first, last", "?, ?, ?"),
    ];
    for (table, columns, places) in tables {
        let insert = format!("INSERT INTO {table} ({columns}) VALUES ({places})");
        damaged.copy_rows("rowid", &format!("{columns} FROM {table} WHERE"), new, &insert)?;
    }
    for (select, insert) in FROM_INDEXES {
        damaged.read_until_damage(select, |row| insert_if_sound(new, insert, row).map(drop))?;
    }

    // The id of a series or a topic that is lost will be given out again, and its rows would then pass for another's.
    let insert_period = "INSERT INTO periods SELECT ?1, ?2, id, ?4, ?5, ?6, ?7 FROM series WHERE id = ?3";
    let mut periods = 0;
    for tier in TIERS {
        let rows = format!("{PERIOD_COLUMNS} FROM periods WHERE width = {} AND", tier.width);
        periods += damaged.copy_rows("start", &rows, new, insert_period)?;
    }
    damaged.scan_leaves_if_damaged("periods", PERIOD_COLUMNS, |row| {
        if TIERS.iter().any(|tier| row[0] == tier.width.into()) {
            periods += insert_if_sound(new, insert_period, row)?;
        }
        Ok(())
    })?;

    let insert_entry = format!(
        "INSERT INTO entries ({ENTRY_COLUMNS})
        SELECT ?1, id, ?3, ?4, ?5, ?6, ?7, ?8, ?9, ?10, ?11, ?12, ?13 FROM topics WHERE id = ?2"
    );
    let mut entries = 0;
    let mut add_entry = |row: RowValues| {
        if is_json(&row[VALUE_COLUMN]) {
            entries += insert_if_sound(new, &insert_entry, row)?;
        }
        Ok(())
    };
    damaged.scan("rowid", &format!("{ENTRY_COLUMNS} FROM entries WHERE"), &mut add_entry)?;
    damaged.scan_leaves_if_damaged("entries", ENTRY_COLUMNS, &mut add_entry)?;
    new.execute_batch(COMPLETE_ROWS)?;
    Ok(format!("{periods} periods and {entries} entries"))
}
