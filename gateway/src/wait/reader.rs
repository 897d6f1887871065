//! Reading the journal for one wait: the events that its owner wants and may see, and notices of those it missed.

use bmahs_protocol::{DeviceId, Fields, fields, secrets::Secrets};
use bmahs_source::clock::Time;
use serde_json::Value;
use tokio::task::yield_now;

use super::EventFilter;
use crate::{
    journal::{Audience, Happening, Lane, Record},
    registry::Registry,
    session::Session,
    text,
};

const MAX_EVENTS: usize = 200;
/// A page ends early rather than be cut at 64 KiB.
const PAGE_BYTES: usize = 48_000;
/// Parsing this much of the journal holds other calls up for a few milliseconds.
const MAX_PARSED_BYTES: usize = 1 << 20;
/// A notice of missed events names this many of their devices at most.
const MAX_NAMED_DEVICES: usize = 10;

pub(super) struct JournalReader<'a> {
    session: &'a Session,
    filter: &'a EventFilter,
    /// The filter names these devices. If there are none, it is for all.
    devices: &'a [DeviceId],
    start: u64,
    position: u64,
    /// Arrivals before this position are left out.
    first_arrival: u64,
}

impl<'a> JournalReader<'a> {
    pub fn new(session: &'a Session, filter: &'a EventFilter, devices: &'a [DeviceId], start: u64) -> Self {
        Self { session, filter, devices, start, position: start, first_arrival: 0 }
    }

    pub fn skip_arrivals_before(&mut self, position: u64) {
        self.first_arrival = position;
    }

    /// Returns the position at which the next page begins.
    pub fn position(&self) -> u64 {
        self.position
    }

    /// Adds a page of wanted events to `events`. Returns true if more may be left.
    pub async fn read_page(&mut self, events: &mut Vec<Fields>) -> bool {
        loop {
            let has_more = self.read_part(events);
            if !has_more || !events.is_empty() {
                return has_more;
            }
            yield_now().await;
        }
    }

    /// Reads until the page is full, or it is time to let other calls have a turn. Returns true if records are left.
    fn read_part(&mut self, events: &mut Vec<Fields>) -> bool {
        let registry = self.session.registry();
        for lane in Lane::ALL {
            if let Some(notice) = self.overflow_notice(&registry, lane) {
                events.push(notice);
            }
        }
        let mut bytes = 0;
        let mut parsed_bytes = 0;
        for (position, record) in registry.journal.from(self.position) {
            let is_skipped = record.event == Happening::Arrived && position < self.first_arrival;
            if is_skipped || !self.admits(&registry, record) {
                continue;
            }
            if parsed_bytes > MAX_PARSED_BYTES {
                self.position = position;
                return true;
            }
            parsed_bytes += record.json_len();
            let details = record.fields();
            if !self.filter.admits_fields(&details) {
                continue;
            }
            let mut event = to_event(&registry, record, details);
            if matches!(record.event, Happening::Arrived | Happening::Changed)
                && let Some(name) = self.session.policy.settings().devices.name(&record.device)
            {
                event.insert("name".into(), name.into());
            }
            bytes += text::json_len(&event);
            if events.len() >= MAX_EVENTS || (bytes > PAGE_BYTES && !events.is_empty()) {
                self.position = position;
                return true;
            }
            events.push(event);
        }
        self.position = registry.journal.end();
        false
    }

    /// Returns a notice if a device's own events are wanted, and some could not be heard since the start.
    pub fn gap_notice(&self, registry: &Registry, continues_earlier_wait: bool, was_suspended: bool) -> Option<Fields> {
        if !self.filter.admits_kind(Happening::Reported) && !self.filter.admits_kind(Happening::Readings) {
            return None;
        }
        let mut unheard = self.unheard_on_lan(registry, continues_earlier_wait);
        unheard.extend(self.unheard_in_process(registry, was_suspended));
        if unheard.is_empty() {
            return None;
        }
        let why = "they could not be heard for part of the time, so anything reported then is lost";
        Some(missed_event(why, name_devices(&unheard)))
    }

    /// Returns the named LAN devices that may send events, and that were not listened to all the time.
    fn unheard_on_lan<'r>(&self, registry: &'r Registry, continues_earlier_wait: bool) -> Vec<&'r DeviceId> {
        let mut unheard = Vec::new();
        for id in self.devices {
            if let Some(entry) = registry.get(id)
                && entry.address().is_some()
                && entry.hello.as_ref().is_none_or(|hello| hello.notifies)
                && entry.link.has_gap(self.start, continues_earlier_wait)
            {
                unheard.push(entry.id());
            }
        }
        unheard
    }

    /// Returns the devices in this process that had a gap since the start. They report even when nobody names them.
    /// A process that has just woken up may not have noticed its gap yet, so then all of them count.
    fn unheard_in_process<'r>(&self, registry: &'r Registry, was_suspended: bool) -> Vec<&'r DeviceId> {
        if !was_suspended && !registry.journal.has_gap_since(self.start) {
            return Vec::new();
        }
        let mut entries: Vec<_> = match self.devices {
            [] => registry.visible().collect(),
            named => named.iter().filter_map(|id| registry.get(id)).collect(),
        };
        entries.retain(|entry| {
            entry.address().is_none()
                && (was_suspended || entry.link.broke_since(self.start))
                && self.follows(registry, entry.id(), "")
        });
        entries.iter().map(|entry| entry.id()).collect()
    }

    /// Returns a notice if the journal has dropped events of this lane that may have been wanted.
    fn overflow_notice(&self, registry: &Registry, lane: Lane) -> Option<Fields> {
        let mut kinds = Vec::new();
        for kind in Happening::ALL {
            if kind.lane() == lane && self.filter.admits_kind(kind) {
                kinds.push(kind.name());
            }
        }
        if kinds.is_empty() {
            return None;
        }
        let mut devices = Vec::new();
        let mut has_unnamed_loss = false;
        for loss in registry.journal.losses(lane, self.position) {
            match loss {
                Some((id, device_type)) if self.follows(registry, id, device_type) => devices.push(id),
                Some(_) => {}
                None => has_unnamed_loss = true,
            }
        }
        if devices.is_empty() && !has_unnamed_loss {
            return None;
        }
        let mut details = fields! { "kinds": kinds };
        details.extend(name_devices(&devices));
        Some(missed_event("more happened than could be kept", details))
    }

    /// Returns true if the record's kind, device and audience pass. Its fields take longer to look at.
    fn admits(&self, registry: &Registry, record: &Record) -> bool {
        self.filter.admits_kind(record.event)
            && (self.follows(registry, &record.device, &record.kind) || self.follows_sink(record))
            && self.is_in_audience(record)
    }

    /// Returns true if the wait is for this device, and its owner may know of it. A device that has left is judged by
    /// the type that it had.
    fn follows(&self, registry: &Registry, id: &DeviceId, past_type: &str) -> bool {
        if !self.devices.is_empty() && !self.devices.contains(id) {
            return false;
        }
        match registry.get(id) {
            Some(entry) => self.filter.types.admits(&entry.identity().kind) && self.session.sees(entry),
            None => self.filter.types.admits(past_type) && could_see(self.session, registry, id),
        }
    }

    /// Returns true if the record is the end of a stream to a named device. A stream is recorded under its source, but
    /// concerns its sink as much.
    fn follows_sink(&self, record: &Record) -> bool {
        record.event == Happening::StreamEnded
            && record.fields().get("to").is_some_and(|sink| self.devices.iter().any(|id| sink == &**id))
    }

    fn is_in_audience(&self, record: &Record) -> bool {
        match &record.audience {
            Audience::Anyone => true,
            Audience::Allowed(actions) => self.session.policy.may_read(&record.device, actions.iter().copied()),
            Audience::Owner(owner) => *owner == self.session.owner,
        }
    }
}

/// Returns true if this owner could know of a device that has left.
pub(super) fn could_see(session: &Session, registry: &Registry, id: &str) -> bool {
    session.policy.sees(id, registry.journal.last_actions(id))
}

/// Returns the event that tells a caller that it has missed others.
pub(super) fn missed_event(why: &str, details: Fields) -> Fields {
    let mut event = fields! { "event": "missed", "time": Time::now().to_local_string(), "reason": why };
    event.extend(details);
    event
}

/// Returns a record as a caller is shown it. `details` are its fields.
fn to_event(registry: &Registry, record: &Record, mut details: Fields) -> Fields {
    // Secrets are hidden again, since one may have become known after the event. A move is left as it is: it holds only
    // control addresses, which are no secrets although they look like the addresses of streams.
    if record.event != Happening::Moved {
        let mut secrets = match registry.get(&record.device) {
            Some(entry) => entry.secrets(),
            None => Secrets::default(),
        };
        secrets.hide(&mut details);
    }
    for value in details.values_mut() {
        if let Value::String(text) = value {
            *text = text::cut(text, 600).into_owned();
        }
    }
    let mut event =
        fields! { "event": record.event.name(), "device": record.device, "time": record.time.to_local_string() };
    event.extend(details);
    event
}

pub(super) fn name_devices(devices: &[&DeviceId]) -> Fields {
    let named = &devices[..devices.len().min(MAX_NAMED_DEVICES)];
    fields! { "devices": named, "device_count": devices.len() }
}
