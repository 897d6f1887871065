//! The tool `bmahs_wait`.

use std::time::Duration;

use bmahs_device::Context;
use bmahs_gateway::{
    journal::Happening,
    registry::TypeFilter,
    session::{CallReport, Session},
    wait::{self, EventFilter, Threshold},
};
use bmahs_protocol::{Arg, Call, Failure, Kind, Operation, fields};

const DEFAULT_SECONDS: u32 = 30;
/// Clients give up on a call after a minute.
const MAX_SECONDS: u32 = 50;
const MAX_DEVICES: usize = 32;

pub(super) fn operation() -> Operation {
    let about = "Waits for events, or returns those after `cursor`. Name a device to hear its own events. \
        A `reading` that is already `above` or `below` returns at once.";
    let kinds = Arg::new("kinds", Kind::Array, "`reported` is a device's own event, such as a press.");
    let cursor = Arg::string("cursor", "From the last wait, so that nothing is lost. \"0\" is all that is kept.");
    Operation::new("bmahs_wait", about)
        .arg(Arg::string("device", "").optional())
        .arg(Arg::new("devices", Kind::Array, "").optional())
        .arg(Arg::string("type", "").optional())
        .arg(kinds.choices(Happening::ALL.map(Happening::name)).optional())
        .arg(Arg::string("name", "Of a reported event.").optional())
        .arg(Arg::string("reading", "").optional())
        .arg(Arg::number("above", "").optional())
        .arg(Arg::number("below", "").optional())
        .arg(cursor.optional())
        .arg(Arg::number("seconds", "").range(0..=MAX_SECONDS).defaults_to(DEFAULT_SECONDS))
        .read_only()
}

pub(super) async fn call(session: &Session, call: &Call, context: &Context) -> Result<CallReport, Failure> {
    let cursor = call.optional::<String>("cursor")?;
    let seconds = call.optional("seconds")?.unwrap_or(DEFAULT_SECONDS.into());
    let filter = read_filter(call)?;
    let page = wait::events(session, &filter, cursor.as_deref(), Duration::from_secs_f64(seconds), context).await?;

    let mut result = fields! { "count": page.events.len(), "cursor": page.cursor, "events": page.events };
    if page.more {
        result.extend(fields! { "more": true, "note": "More are waiting. Call again with this `cursor`." });
    } else if page.events.is_empty() && !page.mute.is_empty() {
        let note =
            format!("No event came. {:?} declares none of its own, so read it, or wait for a `reading`.", page.mute);
        result.insert("note".into(), note.into());
    } else if page.events.is_empty() && filter.threshold.is_some() && filter.devices.is_empty() {
        let note = "No event came. A LAN device is followed only if it is named. To go on waiting, pass this `cursor`.";
        result.insert("note".into(), note.into());
    } else if page.events.is_empty() {
        result.insert("note".into(), "Nothing happened. To go on waiting, call again with this `cursor`.".into());
    }
    Ok(CallReport::new("wait", Ok(result)))
}

fn read_filter(call: &Call) -> Result<EventFilter, Failure> {
    let devices = read_devices(call)?;
    let threshold = read_threshold(call)?;
    let kind_names: Vec<String> = call.optional("kinds")?.unwrap_or_default();
    let kinds = Happening::ALL.into_iter().filter(|kind| kind_names.iter().any(|name| name == kind.name())).collect();
    let types: String = call.optional("type")?.unwrap_or_default();
    Ok(EventFilter { devices, types: TypeFilter::new(&types), kinds, name: call.optional("name")?, threshold })
}

/// Returns the names in both `device` and `devices`.
fn read_devices(call: &Call) -> Result<Vec<String>, Failure> {
    let Ok(listed) = call.optional::<Vec<String>>("devices") else {
        return Err(Failure::bad_arg("`devices` must hold strings."));
    };
    let mut devices = listed.unwrap_or_default();
    if let Some(device) = call.optional("device")? {
        devices.insert(0, device);
    }
    if devices.len() > MAX_DEVICES {
        return Err(Failure::bad_arg(format!("A wait can name {MAX_DEVICES} devices at most.")));
    }
    Ok(devices)
}

fn read_threshold(call: &Call) -> Result<Option<Threshold>, Failure> {
    let reading = call.optional("reading")?;
    let above = call.optional("above")?;
    let below = call.optional("below")?;
    match reading {
        Some(reading) => Ok(Some(Threshold { reading, above, below })),
        None if above.is_none() && below.is_none() => Ok(None),
        None => Err(Failure::bad_arg("`above` and `below` need the name of a `reading`.")),
    }
}
