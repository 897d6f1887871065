//! What has happened since history was last saved. It is bounded, and it uses no disk.

use std::{
    collections::{HashMap, VecDeque},
    mem,
    ops::Range,
    time::Duration,
};

use bmahs_protocol::{
    DeviceId,
    secrets::{HIDDEN, is_code_name},
};
use bmahs_source::clock::Time;
use parking_lot::Mutex;
use tokio::sync::Notify;

use super::{
    Description, Entry, Kind, MAX_NAMES_PER_DEVICE, Periods, SeriesName, Timing, Topic,
    coverage::Coverage,
    reading::{Calendar, FollowedReading},
};
use crate::{
    text,
    values::{CompactValue, Measurement, Observer, Update},
};

/// No more devices and readings than these are followed at a time.
const MAX_DEVICES: usize = 2048;
const MAX_READINGS: usize = 2048;
/// Between two saves a topic keeps its latest entries up to this number, and counts the others.
const MAX_ENTRIES_PER_TOPIC: usize = 100;
/// Once a topic has this many entries, a state that is only confirmed again and again keeps its latest confirmation.
const MAX_ENTRIES_WITH_REPEATS: usize = 20;
/// Past this many entries in all, a topic can only replace its own, and a device that has none gets one.
const MAX_ENTRIES: usize = 8192;
const MAX_TOPIC_BYTES: usize = 100;
/// An entry that is never saved is kept for this long.
const MAX_UNSAVED_AGE: Duration = Duration::from_secs(24 * 3600);

/// This takes in what happens. It may be used from any thread, and also while the registry is locked.
pub struct UnsavedHistory {
    inner: Mutex<Inner>,
    pub(super) new_entries: Notify,
}

struct Inner {
    devices: HashMap<DeviceId, Box<UnsavedDevice>>,
    calendar: Calendar,
    reading_count: usize,
    entry_count: usize,
    /// The task that saves has been woken, and has not taken the entries yet.
    is_save_due: bool,
    /// This is the time of the latest entry that found no room, and that no other entry counts.
    last_dropped: Option<Time>,
}

struct UnsavedDevice {
    description: Option<Description>,
    has_left: bool,
    /// Nothing that it holds is from before this.
    since: Time,
    /// This tells one time of listening to its events from the next.
    listening: Option<u64>,
    coverage: Coverage,
    readings: Vec<FollowedReading>,
    topics: Vec<(Topic, VecDeque<Entry>)>,
}

/// What is unsaved of one device.
#[derive(Clone, Debug)]
pub(super) struct DeviceBatch {
    pub id: DeviceId,
    pub description: Description,
    /// Nothing in the batch is from before this.
    pub since: Time,
    pub series: Vec<(SeriesName, Periods)>,
    pub topics: Vec<(Topic, VecDeque<Entry>)>,
    /// The device was watched during these. They alone may begin before `since`.
    pub watched: Vec<Range<Time>>,
}

/// A device counts as watched until this is dropped.
pub(crate) struct Listener<'a> {
    history: &'a UnsavedHistory,
    id: &'a DeviceId,
}

/// What has become of an entry.
enum Pushed {
    Added,
    /// It has taken the place of a repeat, or of the oldest of its topic, which is counted.
    Replaced,
    Dropped,
}

/// How much a save takes.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Scope {
    Timeline,
    Everything,
}

impl UnsavedHistory {
    /// Adds an entry to a device's timeline.
    pub fn record(&self, id: &DeviceId, kind: Kind, name: &str, entry: Entry) {
        let mut inner = self.inner.lock();
        inner.push(id, kind, name, entry);
        self.request_save(&mut inner);
    }

    /// Says what a device is, if anything of it is unsaved. A device that the registry lacks needs this after each entry.
    pub fn describe(&self, id: &str, describe: impl FnOnce() -> Option<Description>) {
        if !self.inner.lock().devices.contains_key(id) {
            return;
        }
        // Describing takes locks under which a device may report its values.
        let description = describe();
        if let Some(device) = self.inner.lock().devices.get_mut(id) {
            device.has_left = description.is_none();
            device.description = description.or(device.description.take());
        }
    }

    /// Notes that a device's values may have changed unseen.
    pub fn note_outage(&self, id: &str) {
        if let Some(device) = self.inner.lock().devices.get_mut(id) {
            device.interrupt();
            device.coverage.note_outage(Time::now());
        }
    }

    /// Notes that a device which should have announced itself has not for this long, so its network was probably down.
    pub(crate) fn note_silence(&self, id: &str, length: Duration) {
        if let Some(device) = self.inner.lock().devices.get_mut(id) {
            let now = Time::now();
            device.interrupt();
            device.coverage.note_silence(now.earlier_by(length), now);
        }
    }

    /// Notes that a device's events are being heard.
    pub(crate) fn listen<'a>(&'a self, id: &'a DeviceId) -> Listener<'a> {
        if let Some(device) = self.inner.lock().device(id) {
            device.coverage.add_listener(Time::now());
        }
        Listener { history: self, id }
    }

    /// Notes in which time of listening an event has come, if in any. Between two such times, changes went unheard.
    pub(crate) fn note_listening(&self, id: &DeviceId, listening: Option<u64>) {
        let mut inner = self.inner.lock();
        let Some(device) = inner.device(id) else { return };
        if listening.is_none() || device.listening != listening {
            device.listening = listening;
            device.interrupt();
        }
    }

    pub(super) fn last_dropped(&self) -> Option<Time> {
        self.inner.lock().last_dropped
    }

    pub(super) fn ids(&self) -> Vec<DeviceId> {
        self.inner.lock().devices.keys().cloned().collect()
    }

    pub(super) fn descriptions(&self) -> Vec<(DeviceId, Description)> {
        let inner = self.inner.lock();
        inner.devices.iter().filter_map(|(id, device)| Some((id.clone(), device.description.clone()?))).collect()
    }

    /// Returns a copy of all that is unsaved of these devices.
    pub(super) fn copy(&self, ids: &[DeviceId], now: Time) -> Vec<DeviceBatch> {
        let mut inner = self.inner.lock();
        inner.count_until(now);
        ids.iter().filter_map(|id| inner.devices.get(id)?.batch(id, Scope::Everything)).collect()
    }

    /// Counts the time for which values have held, and lets the next entry wake the task that saves.
    pub(super) fn prepare_save(&self, now: Time) {
        let mut inner = self.inner.lock();
        inner.is_save_due = false;
        inner.count_until(now);
    }

    /// Removes what is to be saved. That of a transient device stays, since it may yet turn out to live here.
    pub(super) fn take(&self, scope: Scope, now: Time) -> Vec<DeviceBatch> {
        let mut inner = self.inner.lock();
        let mut batches = Vec::new();
        for (id, device) in &mut inner.devices {
            if let Some(batch) = device.batch(id, scope)
                && !batch.description.is_transient
            {
                device.clear(scope, now);
                batches.push(batch);
            }
        }
        inner.recount();
        batches
    }

    /// Takes back what could not be saved.
    pub(super) fn restore(&self, batches: Vec<DeviceBatch>) {
        let mut inner = self.inner.lock();
        for batch in batches {
            let Some(device) = inner.devices.get_mut(&batch.id) else { continue };
            device.since = batch.since;
            for spell in batch.watched {
                device.coverage.keep(spell);
            }
            for (name, periods) in batch.series {
                let Some(reading) = device.readings.iter_mut().find(|it| it.series_name() == name) else { continue };
                for (start, summary) in periods.0 {
                    reading.periods.add(start, summary);
                }
            }
            let newer = mem::replace(&mut device.topics, batch.topics);
            for (topic, entries) in newer {
                for entry in entries {
                    device.push(topic.kind, &topic.name, entry, true);
                }
            }
        }
        inner.recount();
    }

    /// Drops what is too old to keep unsaved, and stops following what has left. If room is short, it also stops
    /// following whatever has nothing more to add.
    pub(super) fn prune(&self, is_saving: bool, now: Time) {
        let mut inner = self.inner.lock();
        let is_crowded = inner.devices.len() > MAX_DEVICES / 2 || inner.reading_count > MAX_READINGS / 2;
        inner.devices.retain(|_, device| {
            for (_, entries) in &mut device.topics {
                entries.retain(|entry| entry.at.age(now) < MAX_UNSAVED_AGE);
            }
            device.topics.retain(|(_, entries)| !entries.is_empty());
            let will_be_saved = is_saving && device.description.as_ref().is_some_and(|it| !it.is_transient);
            if device.has_left && !will_be_saved {
                return false;
            }
            if is_crowded || device.has_left || device.readings.len() >= MAX_NAMES_PER_DEVICE {
                device.readings.retain(|it| !it.has_expired(now) || (will_be_saved && !it.periods.0.is_empty()));
            }
            let is_watched = device.coverage.is_heard() && !is_crowded;
            let has_spells = will_be_saved && !device.coverage.unsaved().is_empty();
            !device.readings.is_empty() || !device.topics.is_empty() || is_watched || has_spells
        });
        inner.recount();
    }

    pub(super) fn erase(&self, id: &str) {
        let mut inner = self.inner.lock();
        inner.devices.remove(id);
        inner.recount();
    }

    fn request_save(&self, inner: &mut Inner) {
        if !inner.is_save_due {
            inner.is_save_due = true;
            self.new_entries.notify_one();
        }
    }
}

impl Drop for Listener<'_> {
    fn drop(&mut self) {
        if let Some(device) = self.history.inner.lock().devices.get_mut(self.id) {
            device.coverage.remove_listener(Time::now());
        }
    }
}

impl Default for UnsavedHistory {
    fn default() -> Self {
        let inner = Inner {
            devices: HashMap::new(),
            calendar: Calendar::new(Time::now()),
            reading_count: 0,
            entry_count: 0,
            is_save_due: false,
            last_dropped: None,
        };
        Self { inner: Mutex::new(inner), new_entries: Notify::new() }
    }
}

impl Observer for UnsavedHistory {
    fn update(&self, id: &DeviceId, update: &Update) {
        let mut inner = self.inner.lock();
        match update {
            // Whichever process heard a value that comes from a file has recorded it.
            Update::Measured(measurement) if measurement.value.measured.is_restored() => {
                // A sensor that reports only changes may be silent for hours, although it would be heard.
                if let Some(lifetime) = measurement.lifetime.filter(|_| measurement.is_announced)
                    && let Some(device) = inner.device(id)
                {
                    device.coverage.note_report(measurement.value.measured, lifetime, Time::now());
                }
            }
            Update::Measured(measurement) => {
                if let Some(entry) = inner.measure(id, measurement) {
                    inner.push(id, Kind::State, measurement.value.name(), entry);
                    self.request_save(&mut inner);
                }
            }
            Update::Doubted(value) | Update::Gone(value) => {
                inner.end_reading(id, value.name());
                let Some(device) = inner.devices.get_mut(id) else { return };
                match update {
                    Update::Gone(_) => device.coverage.note_gone(Time::now()),
                    _ => device.coverage.note_doubt(),
                }
            }
        }
    }
}

impl Inner {
    /// Returns what is unsaved of a device, unless it is new and there is no room for it.
    fn device(&mut self, id: &DeviceId) -> Option<&mut UnsavedDevice> {
        if self.devices.len() >= MAX_DEVICES {
            return self.devices.get_mut(id).map(|device| &mut **device);
        }
        Some(self.devices.entry(id.clone()).or_insert_with(|| Box::new(UnsavedDevice::new(Time::now()))))
    }

    /// Takes in a measurement. Returns an entry if a state has changed, or is seen for the first time.
    fn measure(&mut self, id: &DeviceId, measurement: &Measurement) -> Option<Entry> {
        let calendar = self.calendar;
        let has_room = self.reading_count < MAX_READINGS;
        let device = self.device(id)?;
        let stored = &measurement.value;
        match measurement.lifetime {
            Some(lifetime) => device.coverage.note_report(stored.measured, lifetime, stored.measured),
            None => device.coverage.note_read(stored.measured),
        }
        if let Some(reading) = device.readings.iter_mut().find(|it| it.is_continued_by(stored)) {
            return reading.measure(measurement, calendar);
        }
        // A lock may report the code that it was given.
        if is_code_name(stored.name()) && !matches!(stored.value, CompactValue::Bool(_)) {
            return None;
        }
        let (reading, entry) = FollowedReading::begin(measurement, calendar);
        // Any namesake had another unit, and its value no longer holds.
        for namesake in device.readings.iter_mut().filter(|known| known.name() == reading.name()) {
            namesake.interrupt();
        }
        if has_room && device.readings.len() < MAX_NAMES_PER_DEVICE {
            device.readings.reserve_exact(1);
            device.readings.push(reading);
            self.reading_count += 1;
        } else if measurement.previous.is_some() && !measurement.is_change {
            return None;
        }
        entry
    }

    fn end_reading(&mut self, id: &DeviceId, name: &str) {
        let Some(device) = self.devices.get_mut(id) else { return };
        for reading in &mut device.readings {
            if !reading.is_interrupted() && reading.name() == name {
                reading.count_until(Time::now(), self.calendar);
                reading.interrupt();
            }
        }
    }

    fn push(&mut self, id: &DeviceId, kind: Kind, name: &str, entry: Entry) {
        let has_room = self.entry_count < MAX_ENTRIES;
        let at = entry.at;
        let pushed = match self.device(id) {
            Some(device) => device.push(kind, &text::cut(name, MAX_TOPIC_BYTES), entry, has_room),
            None => Pushed::Dropped,
        };
        match pushed {
            Pushed::Added => self.entry_count += 1,
            Pushed::Replaced => {}
            Pushed::Dropped => self.last_dropped = Some(at),
        }
    }

    /// Counts the time for which each value has held, after dating all periods anew if the clock has been set.
    fn count_until(&mut self, now: Time) {
        let shift = self.calendar.follow_clock();
        for device in self.devices.values_mut() {
            device.coverage.advance(now);
            for reading in &mut device.readings {
                if shift != 0 {
                    reading.shift(shift);
                }
                reading.count_until(now, self.calendar);
            }
        }
    }

    fn recount(&mut self) {
        self.reading_count = self.devices.values().map(|device| device.readings.len()).sum();
        let topics = self.devices.values().flat_map(|device| &device.topics);
        self.entry_count = topics.map(|(_, entries)| entries.len()).sum();
    }
}

impl UnsavedDevice {
    fn new(since: Time) -> Self {
        Self {
            description: None,
            has_left: false,
            since,
            listening: None,
            coverage: Coverage::default(),
            readings: Vec::new(),
            topics: Vec::new(),
        }
    }

    /// Adds an entry, or puts it in place of the oldest of its topic.
    fn push(&mut self, kind: Kind, name: &str, entry: Entry, has_room: bool) -> Pushed {
        let known = self.topics.iter_mut().find(|(topic, _)| topic.kind == kind && topic.name == name);
        let Some((_, entries)) = known else {
            let is_admitted = self.topics.is_empty() || (has_room && self.topics.len() < 2 * MAX_NAMES_PER_DEVICE);
            if !is_admitted {
                return Pushed::Dropped;
            }
            self.topics.reserve_exact(1);
            self.topics.push((Topic { kind, name: name.to_owned() }, VecDeque::from([entry])));
            return Pushed::Added;
        };
        // A flood of controls that change nothing must not push out the change itself.
        if kind == Kind::State && entries.len() >= MAX_ENTRIES_WITH_REPEATS {
            let last = entries.len() - 1;
            let is_repeat = entries[last].value == entries[last - 1].value && entries[last].timing != Timing::Exact;
            if is_repeat && entry.value == entries[last].value {
                entries[last] = entry;
                return Pushed::Replaced;
            }
        }
        if has_room && entries.len() < MAX_ENTRIES_PER_TOPIC {
            entries.push_back(entry);
            return Pushed::Added;
        }
        let skipped = entries.pop_front().map_or(0, |oldest| oldest.skipped.saturating_add(1));
        entries.push_back(entry);
        entries[0].skipped = entries[0].skipped.saturating_add(skipped);
        Pushed::Replaced
    }

    fn interrupt(&mut self) {
        for reading in &mut self.readings {
            reading.interrupt();
        }
    }

    /// Returns a copy of what is unsaved, unless that is nothing or the device was never described.
    fn batch(&self, id: &DeviceId, scope: Scope) -> Option<DeviceBatch> {
        let mut series = Vec::new();
        let mut topics = self.topics.clone();
        if scope == Scope::Everything {
            for reading in &self.readings {
                if !reading.periods.0.is_empty() {
                    series.push((reading.series_name(), reading.periods.clone()));
                }
                if let Some(entry) = reading.confirmation() {
                    let name = text::cut(reading.name(), MAX_TOPIC_BYTES).into_owned();
                    let topic = Topic { kind: Kind::State, name };
                    match topics.iter_mut().find(|(known, _)| *known == topic) {
                        Some((_, entries)) => entries.push_back(entry),
                        None => topics.push((topic, VecDeque::from([entry]))),
                    }
                }
            }
        }
        let watched = self.coverage.unsaved();
        if series.is_empty() && topics.is_empty() && (watched.is_empty() || scope == Scope::Timeline) {
            return None;
        }
        let description = self.description.clone()?;
        for (topic, entries) in &mut topics {
            if topic.kind == Kind::State && description.free_texts.contains(&topic.name) {
                for entry in entries.iter_mut().filter(|entry| entry.value.starts_with('"')) {
                    entry.value = format!("\"{HIDDEN}\"");
                }
            }
        }
        Some(DeviceBatch { id: id.clone(), description, since: self.since, series, topics, watched })
    }

    fn clear(&mut self, scope: Scope, now: Time) {
        self.topics = Vec::new();
        self.coverage.mark_saved();
        if scope == Scope::Everything {
            self.since = now;
            for reading in &mut self.readings {
                reading.periods = Periods::default();
                reading.is_confirmed = false;
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::values::Cause;

    #[test]
    fn an_entry_that_finds_no_room_is_not_lost_in_silence() {
        let history = UnsavedHistory::default();
        let now = Time::now();
        for number in 0..=MAX_DEVICES {
            assert_eq!(history.last_dropped(), None);
            let id = DeviceId::from_name(&format!("lamp-{number}"));
            history.record(&id, Kind::Control, "on", Entry::new(now, "{}".into(), Cause::Device));
        }
        assert_eq!(history.last_dropped(), Some(now));
    }
}
