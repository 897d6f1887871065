//! This takes in what devices report unasked.

use std::sync::{Arc, atomic::Ordering};

use bmahs_protocol::{Address, DeviceId, Event, Fields, Hello, Status, common, fields};
use bmahs_source::clock::Time;

use super::{DeviceHandle, Directory};
use crate::{
    history::{Cause, Entry, Kind, redact},
    journal::{Audience, Happening, Lane},
    text,
    values::READ_ACTIONS,
};

/// An event's JSON may be this long. Thousands of events are kept.
const MAX_EVENT: usize = 4096;
const MAX_EVENT_NAME: usize = 100;

impl Directory {
    /// Takes an event from the connection at `address`, unless the device of that id is another by now.
    pub(super) fn on_event(self: &Arc<Self>, id: &DeviceId, address: &Address, event: Event) {
        let device = match self.registry().get(id) {
            Some(entry) if entry.address() == Some(address) => DeviceHandle::new(self, entry),
            _ => return,
        };
        // Any other event may use these names for something else.
        if event.fields.contains_key("holder") || event.name == common::RELEASE {
            device.set_status(Status::read(&event.fields));
        }
        self.record(&device, event);
    }

    /// Notes that the device has broken its connection. It may be restarting, which its next hello need not show.
    pub(super) fn on_hang_up(&self, id: &DeviceId, address: &Address, follows_first_reply: bool) {
        let registry = self.registry();
        let Some(entry) = registry.get(id).filter(|entry| entry.address() == Some(address)) else { return };
        // Some devices close after every reply. Only a second time in a row tells one of those from a device that died.
        let did_so_before = entry.link.closed_after_first_reply.swap(follows_first_reply, Ordering::Relaxed);
        if !(follows_first_reply && did_so_before) {
            self.values.record_lost_contact(id);
        }
    }

    /// Journals an event from `device`. It changes no tool, so only those who wait for events are woken.
    pub fn record(&self, device: &DeviceHandle, event: Event) {
        let Event { mut name, mut fields } = event;
        let Ok((Some(hello), is_on_lan)) = device.entry(|entry| (entry.hello.clone(), entry.address().is_some()))
        else {
            return;
        };
        let has = |key| fields.contains_key(key);
        // These are journalled as changes of holder.
        if matches!(&*name, common::OCCUPY | common::RELEASE) && (has("holder") || has("state") || has("busy")) {
            return;
        }
        if name.contains("stream") {
            device.link.note_streams_changed();
        }
        if name == Event::MISSED {
            if is_on_lan {
                self.history.unsaved.note_outage(&device.id);
            }
            if has("gap") {
                device.note_gap();
            } else {
                let journal = &mut self.registry().journal;
                journal.lose(Lane::Reported, &device.id);
                journal.lose(Lane::Readings, &device.id);
            }
            return;
        }
        let mut secrets = device.secrets();
        secrets.hide(&mut fields);
        secrets.hide_in_text(&mut name);
        let now = Time::now();
        if name != Event::READINGS {
            let entry = Entry::new(now, redact::event_data(&fields), Cause::Device);
            self.history.unsaved.record(&device.id, Kind::Event, &name, entry);
        } else if is_on_lan {
            self.history.unsaved.note_listening(&device.id, device.link.listening_since());
        }
        self.values.record_event(&hello, &name, &fields, now);
        let (happening, fields) = journal_entry(&text::cut(&name, MAX_EVENT_NAME), fields);
        self.registry().journal.push_for(audience(&hello), happening, &device.id, fields);
    }
}

/// Returns the form in which the journal keeps an event.
fn journal_entry(name: &str, mut fields: Fields) -> (Happening, Fields) {
    if text::json_len(&fields) > MAX_EVENT {
        return (Happening::Reported, fields! { "name": name, "note": "Its data was over 4 KiB." });
    }
    if name == Event::READINGS
        && let Some(readings) = fields.get_mut(Event::READINGS)
        && readings.is_object()
    {
        return (Happening::Readings, Fields::from_iter([(Event::READINGS.into(), readings.take())]));
    }
    (Happening::Reported, fields! { "name": name, "data": fields })
}

/// Returns who may see a device's events. They tell what reading the device would, so they go only to those who may
/// read it.
fn audience(hello: &Hello) -> Audience {
    match READ_ACTIONS.map(|action| hello.operation(action).is_some()) {
        [true, true] => Audience::Allowed(&READ_ACTIONS),
        [true, false] => Audience::Allowed(&READ_ACTIONS[..1]),
        [false, true] => Audience::Allowed(&READ_ACTIONS[1..]),
        [false, false] => Audience::Anyone,
    }
}
