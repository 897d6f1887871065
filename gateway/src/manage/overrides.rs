//! Saying what keeps a stored setting from taking effect.

use std::time::Duration;

use crate::{
    change::{DeviceChange, Edit},
    session::Session,
};

/// Returns a sentence for each part of a saved change that does not hold.
pub(super) fn find(session: &Session, id: &str, change: &DeviceChange) -> Vec<String> {
    let settings = session.policy.settings();
    let devices = &settings.devices;
    let radio_table = devices.radio_table(id).cloned().unwrap_or_default();
    let differs = |edit: &Edit<String>, in_force| !edit.is_keep() && edit.text() != in_force;
    let interval = change.read_every.value().map(|seconds| Duration::from_secs(seconds.get().into()));
    let writes_differ = change.allow_writes.is_some_and(|is_allowed| is_allowed != devices.allows_writes(id));
    let settings_in_file = [
        ("name", differs(&change.name, devices.name(id))),
        ("room", differs(&change.room, devices.room(id))),
        ("note", differs(&change.note, devices.note(id))),
        ("key", !change.key.is_keep() && radio_table.has_key),
        ("read_every", !change.read_every.is_keep() && interval != devices.read_every(id)),
        ("allow_writes", writes_differ && radio_table.allow_writes.is_some()),
        ("hidden", change.hidden == Some(false) && session.policy.is_hidden(id)),
    ];

    let file = file_name(session);
    let mut sentences = Vec::new();
    for (key, is_overridden) in settings_in_file {
        if is_overridden {
            sentences.push(format!("The device's `{key}` in {file} overrides it. Remove that line."));
        }
    }
    if writes_differ && radio_table.allow_writes.is_none() && devices.peripheral_ids().is_peripheral(id) {
        sentences.push(format!("Writes are still allowed by {}.", devices.write_list.place));
    }
    sentences
}

/// Returns how a message names the config file.
pub(super) fn file_name(session: &Session) -> String {
    match &session.config().source {
        Some(source) => source.file.display().to_string(),
        None => "the config file".to_owned(),
    }
}
