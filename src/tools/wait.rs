//! `bmahs_wait`.

use std::time::Duration;

use bmahs_device::Context;
use bmahs_protocol::{Arg, Call, Failure, Kind, Operation, fields};

use crate::{
    journal::Happening,
    registry::TypeFilter,
    session::{Report, Session},
    wait::{self, Threshold, Wanted},
};

const USUAL: u32 = 30;
/// Clients give up on a call after a minute.
const LONGEST: u32 = 50;
const MAX_DEVICES: usize = 32;

pub(super) fn operation() -> Operation {
    let kinds = Arg::new("kinds", Kind::Array, "Only these. `reported` is a device's own event, such as a press.");
    Operation::new(
        "bmahs_wait",
        "Waits for the next events, or returns those after `cursor`. Name a device to hear its own events. \
         `above` and `below` wait for a crossing: for a value that may be past them already, read the device.",
    )
    .arg(Arg::string("device", "Only this device, by its exact id or name.").optional())
    .arg(Arg::new("devices", Kind::Array, "Only these devices.").optional())
    .arg(Arg::string("type", "Only devices of this type.").optional())
    .arg(kinds.choices(Happening::ALL.map(Happening::name)).optional())
    .arg(Arg::string("name", "Only reported events of this name.").optional())
    .arg(Arg::string("reading", "Only events with this reading, such as temperature.").optional())
    .arg(Arg::number("above", "Only if the reading is above this.").optional())
    .arg(Arg::number("below", "Only if the reading is below this.").optional())
    .arg(
        Arg::string("cursor", "From the last wait, so that nothing between is lost. \"0\" is all that is kept.")
            .optional(),
    )
    .arg(Arg::number("seconds", "How long to wait if there is nothing yet.").range(0..=LONGEST).defaults_to(USUAL))
    .read_only()
}

pub(super) async fn call(session: &Session, call: &Call, context: &Context) -> Result<Report, Failure> {
    let (cursor, seconds) = (call.optional::<String>("cursor")?, call.optional("seconds")?.unwrap_or(USUAL.into()));
    let page =
        wait::events(session, &wanted(call)?, cursor.as_deref(), Duration::from_secs_f64(seconds), context).await?;
    let mut result = fields! { "count": page.events.len(), "cursor": page.cursor, "events": page.events };
    if page.more {
        result.extend(fields! { "more": true, "note": "More are waiting. Call again with this `cursor`." });
    } else if page.events.is_empty() && !page.mute.is_empty() {
        let note = format!("Nothing happened. {:?} declares no events of its own, so read it instead.", page.mute);
        result.insert("note".into(), note.into());
    } else if page.events.is_empty() {
        result.insert("note".into(), "Nothing happened. To go on waiting, call again with this `cursor`.".into());
    }
    Ok(Report::new("wait", Ok(result)))
}

fn wanted(call: &Call) -> Result<Wanted, Failure> {
    let listed =
        call.optional::<Vec<String>>("devices").map_err(|_| Failure::bad_arg("`devices` must hold strings."))?;
    let devices: Vec<_> = call.optional("device")?.into_iter().chain(listed.unwrap_or_default()).collect();
    if devices.len() > MAX_DEVICES {
        return Err(Failure::bad_arg(format!("A wait can name {MAX_DEVICES} devices at most.")));
    }
    let threshold = match (call.optional("reading")?, call.optional("above")?, call.optional("below")?) {
        (Some(reading), above, below) => Some(Threshold { reading, above, below }),
        (None, None, None) => None,
        _ => return Err(Failure::bad_arg("`above` and `below` need the name of a `reading`.")),
    };
    let kinds = call.optional::<Vec<String>>("kinds")?.unwrap_or_default();
    Ok(Wanted {
        devices,
        types: TypeFilter::new(&call.optional::<String>("type")?.unwrap_or_default()),
        kinds: Happening::ALL.into_iter().filter(|kind| kinds.iter().any(|name| name == kind.name())).collect(),
        name: call.optional("name")?,
        threshold,
    })
}
