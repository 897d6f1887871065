//! Moving history that was gathered elsewhere into the file.

use std::{collections::HashMap, io};

use bmahs_source::{
    clock::Time,
    history::{Archive, Archived, ArchivedSeries},
};
use bmahs_sqlite::{Database, Error, FileError, Mode};

use super::{
    series::{self, Period},
    timeline,
    watches::{self, Spell},
    writer::Writer,
};
use crate::history::{Cause, Description, Entry, Kind, SeriesName, Topic};

/// A series of the archive that has found room in the file.
struct ImportedSeries {
    id: i64,
    device: String,
    name: String,
    /// These are the starts of its first and last periods so far.
    span: Option<(i64, i64)>,
    /// The device was heard throughout these.
    watched: Vec<Spell>,
}

/// Adds an archive in one transaction, and only then discards it. If the process dies in between, adding it again
/// changes nothing.
pub fn move_archive(
    archive: &dyn Archive,
    database: &mut Database,
    writer_id: i32,
    now: Time,
) -> Result<(), FileError> {
    let path = database.path().to_owned();
    let in_archive = |error: io::Error| FileError { path: path.clone(), cause: error.into() };
    if archive.is_empty().map_err(in_archive)? {
        return Ok(());
    }
    let is_whole = database.transact(Mode::Write, |db| {
        let mut writer = Writer::new(db, writer_id, now);
        import(archive, &mut writer)?;
        Ok(!writer.has_refused)
    })?;
    // What found no room stays where it is, for a later gateway to try again.
    if is_whole {
        archive.discard().map_err(in_archive)?;
    }
    Ok(())
}

fn import(archive: &dyn Archive, writer: &mut Writer) -> Result<(), Error> {
    let mut imported = HashMap::new();
    // The archive passes on only an I/O error, and ours must keep its type to show whether the file is damaged.
    let mut our_error = None;
    let outcome = archive.read(&mut |item| {
        import_item(item, writer, &mut imported).map_err(|error| {
            our_error = Some(error);
            io::ErrorKind::Other.into()
        })
    });
    if let Some(error) = our_error {
        return Err(error);
    }
    outcome?;
    for series in imported.values() {
        if let Some((first, last)) = series.span {
            series::note_span(writer.db, series.id, first, last)?;
        }
        for spell in &series.watched {
            watches::add(writer.db, &series.device, spell.clone())?;
        }
    }
    Ok(())
}

fn import_item(item: Archived, writer: &mut Writer, imported: &mut HashMap<i64, ImportedSeries>) -> Result<(), Error> {
    match item {
        Archived::Series(ArchivedSeries { key, device, device_names, actions, name, unit, is_state }) => {
            let series_name = SeriesName { name: name.clone(), unit, is_state };
            let Some(id) = writer.open_series(&device, &series_name)? else { return Ok(()) };
            // A description that is stored already is the later one.
            if !writer.db.prepare_cached("SELECT 1 FROM devices WHERE id = ?")?.exists([&device])? {
                writer.put_device(&device, &Description { names: device_names, actions, ..Description::default() })?;
            }
            imported.insert(key, ImportedSeries { id, device, name, span: None, watched: Vec::new() });
        }
        Archived::Period { series, width, start, summary } => {
            let Some(series) = imported.get_mut(&series) else { return Ok(()) };
            let (first, last) = series.span.unwrap_or((start, start));
            series.span = Some((first.min(start), last.max(start)));
            // A period does not say which part of it was heard, so it counts only if nearly all of it was.
            if summary.weight >= width.saturating_mul(900) {
                let spell = start.saturating_mul(1000)..start.saturating_add(width).saturating_mul(1000);
                match series.watched.last_mut() {
                    Some(last) if last.end == spell.start => last.end = spell.end,
                    _ => series.watched.push(spell),
                }
            }
            series::import(writer.db, series.id, Period { width, start, summary })?;
        }
        Archived::Change { series, at, value } => {
            let Some(series) = imported.get(&series) else { return Ok(()) };
            let topic = Topic { kind: Kind::State, name: series.name.clone() };
            let Some(topic) = writer.open_topic(&series.device, &topic)? else { return Ok(()) };
            let entry = Entry::new(at, value.to_string(), Cause::Device);
            timeline::append(writer.db, topic, Kind::State, [&entry], writer.id)?;
        }
    }
    Ok(())
}
