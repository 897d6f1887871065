//! How each source of values changes the store: reads, controls, events, and the reports of a device in this process.
//!
//! The caller has hidden the device's secrets in whatever it passes.

use std::{sync::Arc, time::Duration};

use bmahs_protocol::{Call, DeviceId, Event, Failure, Fields, Hello};
use bmahs_source::{Actor, ReportedValue, ValueReport, clock::Time};

use super::{
    Cause, ReadFailure, Request, StoredValue, Ticket, Values,
    device::Editor,
    read_operation,
    reply::{asks_for, switch_state_in, values_in},
};
use crate::text;

/// A device gives the age of a value to a tenth of a second, so two reads place one measurement this far apart at most.
const AGE_TOLERANCE: Duration = Duration::from_secs(1);
/// A control is taken to have met a value that was measured this recently. Someone else may have changed an older one.
pub(crate) const CERTAIN_FOR: Duration = Duration::from_secs(3);
const MAX_FAILURE_BYTES: usize = 300;

impl Values {
    /// Takes the result of a full read. A value that it lacks is gone.
    pub(crate) fn record_read(&self, hello: &Hello, request: Request, result: &Fields) {
        self.edit(hello.id(), |editor, _| {
            if request.ticket < editor.device.oldest_valid_read {
                return;
            }
            editor.device.oldest_valid_read = request.ticket;
            editor.device.read_at = Some(request.sent);
            editor.device.needs_read = false;
            editor.device.failure = None;
            if editor.device.uses_sink {
                return;
            }
            editor.follow_hello(hello);
            let values = values_in(result, read_operation(hello), request.sent);
            editor.retain(|known| known.ticket > request.ticket || values.clone().any(|new| new.name == known.name()));
            for new in values {
                match editor.device.get(new.name) {
                    Some(known) if known.ticket > request.ticket => {}
                    Some(known) if new.measured < request.sent && repeats(known, new) => {}
                    _ => editor.set(new, request.ticket, Cause::Device),
                }
            }
            editor.doubt_if_contact_lost(request.ticket);
        });
    }

    /// Notes that a full read has failed. The values stay, and show their age.
    pub(crate) fn record_failed_read(&self, id: &DeviceId, failure: &Failure, now: Time) {
        let message = text::cut(&failure.message, MAX_FAILURE_BYTES).into_owned();
        self.edit(id, |editor, ticket| {
            editor.device.failure = Some(Arc::new(ReadFailure { at: now, message }));
            editor.device.last_failure = ticket;
        });
    }

    /// Takes the result of a control that was carried out. The values that it does not report become doubtful.
    pub(crate) fn record_control(&self, hello: &Hello, request: Request, control: &Control<'_>, now: Time) {
        let read = read_operation(hello);
        if read.is_none() {
            self.doubt(hello.id());
            return;
        }
        self.edit(hello.id(), |editor, ended| {
            editor.device.oldest_valid_read = ended;
            editor.device.controls = editor.device.controls.wrapping_add(1);
            if editor.device.uses_sink {
                editor.doubt(|known| known.ticket < request.ticket);
                return;
            }
            editor.follow_hello(hello);
            let is_declared = |name: &str| read.is_some_and(|read| read.returns.iter().any(|field| field.name == name));
            for new in values_in(control.result, read, now).chain(switch_state_in(control.result, now)) {
                match editor.device.get(new.name) {
                    // A later request or an event has overtaken this reply, and it is unknown which is right.
                    Some(known) if known.ticket > request.ticket && !known.value.equals(new.value) => {}
                    Some(known) if !known.value.is_same_type(new.value) => {}
                    None if !is_declared(new.name) => {}
                    known => {
                        editor.is_confirmation = known.is_some_and(|known| was_so_already(known, new, request));
                        editor.set(new, request.ticket, control.cause_of(new));
                    }
                }
            }
            editor.doubt(|known| known.ticket != request.ticket);
            editor.doubt_if_contact_lost(request.ticket);
            editor.device.needs_read |= editor.device.values.is_empty();
        });
    }

    /// Takes an event. Only `readings` gives values. Any other may use their names for something else, so a field of it
    /// that differs from the value of that name only makes the value doubtful.
    pub(crate) fn record_event(&self, hello: &Hello, name: &str, fields: &Fields, now: Time) {
        let has_readings = fields.get(Event::READINGS).is_some_and(|readings| readings.is_object());
        if name != Event::READINGS || !has_readings {
            let differs = |known: &StoredValue| fields.get(known.name()).is_some_and(|new| !known.value.equals(new));
            self.edit_existing(hello.id(), |editor, ticket| {
                if !editor.device.uses_sink && editor.device.values.iter().any(differs) {
                    editor.device.oldest_valid_read = ticket;
                    editor.doubt(differs);
                }
            });
            return;
        }
        self.edit(hello.id(), |editor, ticket| {
            if editor.device.uses_sink {
                return;
            }
            editor.follow_hello(hello);
            editor.is_announced = true;
            for new in values_in(fields, read_operation(hello), now) {
                editor.set(new, ticket, Cause::Device);
            }
        });
    }

    /// Takes the hello of a device in this process, whose reports come without one.
    pub(crate) fn record_hello(&self, hello: &Hello) {
        self.edit_existing(hello.id(), |editor, _| editor.follow_hello(hello));
    }

    /// Takes all the values of a device in this process.
    pub(crate) fn record_report(&self, id: &DeviceId, report: &ValueReport<'_>) {
        self.edit(id, |editor, ticket| {
            editor.device.uses_sink = true;
            editor.device.lifetime = report.lifetime;
            editor.is_announced = report.announces_changes;
            editor.retain(|known| report.values.iter().any(|new| new.name == known.name()));
            for new in &report.values {
                set_unless_repeated(editor, *new, ticket);
            }
            editor.device.needs_read &= editor.device.values.iter().any(|value| value.is_doubtful);
        });
    }
}

/// A control that a device has carried out.
pub(crate) struct Control<'a> {
    pub actor: &'a Arc<Actor>,
    pub call: &'a Call,
    pub result: &'a Fields,
}

impl Control<'_> {
    fn cause_of(&self, new: ReportedValue<'_>) -> Cause {
        if asks_for(self.call, new.name, new.value) { Cause::Actor(self.actor.clone()) } else { Cause::Device }
    }
}

/// Returns true if a control has only confirmed a value. One that changed in an event just before the reply is its work.
fn was_so_already(known: &StoredValue, new: ReportedValue<'_>, request: Request) -> bool {
    let has_just_changed = known.ticket > request.ticket && known.changed.is_some_and(|time| time >= request.sent);
    let is_certain = !known.is_doubtful && known.measured.age(new.measured) <= CERTAIN_FOR;
    is_certain && known.value.equals(new.value) && !has_just_changed
}

/// Returns true if a value that came with its age is the measurement that is known already.
fn repeats(known: &StoredValue, new: ReportedValue<'_>) -> bool {
    !known.is_doubtful && known.value.equals(new.value) && known.measured.age(new.measured) < AGE_TOLERANCE
}

fn set_unless_repeated(editor: &mut Editor<'_>, new: ReportedValue<'_>, ticket: Ticket) {
    let known = editor.device.get(new.name);
    if !known.is_some_and(|known| known.measured == new.measured && known.value.equals(new.value)) {
        editor.set(new, ticket, Cause::Device);
    } else if new.is_doubtful {
        editor.doubt(|known| known.name() == new.name);
    }
}
