//! History on disk, in an SQLite file that several processes may share. Every call blocks.

mod format;
mod import;
pub mod series;
#[cfg(test)]
mod tests;
pub mod timeline;
pub mod watches;
mod writer;

use std::{path::PathBuf, sync::Arc};

use bmahs_protocol::DeviceId;
use bmahs_source::{clock::Time, history::Archive};
use bmahs_sqlite::{Database, Error, FileError, Mode};
use jiff::Timestamp;
use rusqlite::{Connection, params};

use self::{format::FORMAT, writer::Writer};
use super::{Caveat, Description, unsaved::DeviceBatch};

pub struct Store {
    /// There is none if history is kept only in memory.
    database: Option<Database>,
    /// These have yet to be moved into the file.
    pub archives: Vec<Arc<dyn Archive>>,
    /// This tells the entries of this process from those of others.
    pub writer_id: i32,
    last_warning: Option<String>,
    /// At this time a save last found no room for a reading or an event.
    pub last_refusal: Option<Time>,
}

impl Store {
    pub fn new(path: Option<PathBuf>) -> Self {
        let database = path.map(|path| Database::new(path, &FORMAT));
        Self { database, archives: Vec::new(), writer_id: fastrand::i32(..), last_warning: None, last_refusal: None }
    }

    pub fn has_file(&self) -> bool {
        self.database.is_some()
    }

    /// Adds the batches in one transaction. Returns false if that failed, which is logged.
    pub fn save(&mut self, batches: &[DeviceBatch], now: Time) -> bool {
        let Some(database) = &mut self.database else { return false };
        let saved = database.transact(Mode::Write, |db| {
            let mut writer = Writer::new(db, self.writer_id, now);
            writer.write(batches)?;
            writer.trim()?;
            Ok(writer.has_refused)
        });
        let Some(has_refused) = self.report(saved) else { return false };
        if has_refused {
            self.last_refusal = Some(now);
        }
        true
    }

    /// Lets `look` see the history as it would be with `unsaved` added, and says what it could not see.
    pub fn read<T>(
        &mut self,
        unsaved: &[DeviceBatch],
        now: Time,
        look: impl Fn(&Connection) -> Result<T, Error>,
    ) -> Result<(T, Vec<Caveat>), Error> {
        let writer_id = self.writer_id;
        let look_with_unsaved = |db: &Connection| {
            let mut writer = Writer::new(db, writer_id, now);
            writer.write(unsaved)?;
            let caveats = if writer.has_refused { vec![Caveat::Full] } else { Vec::new() };
            Ok((look(db)?, caveats))
        };
        let mut is_file_unreadable = false;
        if let Some(database) = &mut self.database
            && database.exists()
        {
            let mode = if unsaved.is_empty() { Mode::Read } else { Mode::Trial };
            let mut outcome = database.transact(mode, look_with_unsaved);
            if outcome.is_err() && mode == Mode::Trial {
                outcome = database.transact(Mode::Read, |db| Ok((look(db)?, vec![Caveat::Unwritable])));
            }
            let damaged_at = database.last_damage().and_then(|time| Timestamp::try_from(time).ok());
            if let Some((result, mut caveats)) = self.report(outcome) {
                caveats.extend(damaged_at.map(|time| Caveat::Damaged(time.as_millisecond().into())));
                return Ok((result, caveats));
            }
            is_file_unreadable = true;
        }
        let (result, mut caveats) = look_with_unsaved(&FORMAT.in_memory()?)?;
        if is_file_unreadable {
            caveats.push(Caveat::Unreadable);
        }
        Ok((result, caveats))
    }

    /// Deletes all that is stored of a device, and has other processes drop what they have not saved of it yet.
    pub fn erase(&mut self, id: &str, now: Time) -> Result<(), FileError> {
        let Some(database) = &mut self.database else { return Ok(()) };
        database.transact(Mode::Write, |db| {
            // SQLite would otherwise leave the rows readable in its free pages.
            db.pragma_update(None, "secure_delete", true)?;
            db.execute("DELETE FROM periods WHERE series IN (SELECT id FROM series WHERE device = ?)", [id])?;
            db.execute("DELETE FROM series WHERE device = ?", [id])?;
            db.execute("DELETE FROM topics WHERE device = ?", [id])?;
            db.execute("DELETE FROM devices WHERE id = ?", [id])?;
            db.execute("INSERT OR REPLACE INTO erasures VALUES (?, ?)", params![id, now.millis()])?;
            Ok(())
        })
    }

    /// Moves the archives into the file. One that fails is tried again the next time.
    pub fn import_archives(&mut self, now: Time) {
        for archive in std::mem::take(&mut self.archives) {
            let Some(database) = &mut self.database else { return };
            let moved = import::move_archive(&*archive, database, self.writer_id, now);
            if self.report(moved).is_none() {
                self.archives.push(archive);
            }
        }
    }

    /// Logs a failure unless it is the same as the last. History that fails stops nothing else.
    fn report<T>(&mut self, outcome: Result<T, FileError>) -> Option<T> {
        let message = match outcome {
            Ok(result) => return Some(result),
            Err(error) => error.to_string(),
        };
        if self.last_warning.as_ref() != Some(&message) {
            tracing::warn!("history is not being kept: {message}");
            self.last_warning = Some(message);
        }
        None
    }
}

/// Returns every device that has a history. One whose row makes no sense is left out, since nobody could be kept from it.
pub fn devices(db: &Connection) -> Result<Vec<(DeviceId, Description)>, Error> {
    let mut devices = Vec::new();
    let mut select = db.prepare_cached("SELECT id, names, actions FROM devices ORDER BY rowid")?;
    let mut rows = select.query([])?;
    while let Some(row) = rows.next()? {
        if let Ok(id) = DeviceId::parse(&row.get::<_, String>("id")?)
            && let Ok(names) = serde_json::from_str(&row.get::<_, String>("names")?)
            && let Ok(actions) = serde_json::from_str(&row.get::<_, String>("actions")?)
        {
            devices.push((id, Description { names, actions, ..Description::default() }));
        }
    }
    Ok(devices)
}
