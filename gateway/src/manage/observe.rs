//! One look at devices, from a series of which `device identify` tells which of them is being handled.

use std::time::Duration;

use bmahs_device::Context;
use bmahs_protocol::{DeviceId, Failure, Fields, Outcome, fields, fold};

use crate::{
    journal::Happening,
    look::{Look, may_see_values},
    session::Session,
    wait::{self, EventFilter},
};

/// Each device on the LAN is read at every look, so no more than this many are watched.
const MAX_DEVICES: usize = 256;
const MAX_AGE: Duration = Duration::from_millis(500);

/// Returns the values and the signal of each device that has `words` in its id, names or type, and what they have
/// reported since `cursor`.
pub(super) async fn observe(session: &Session, words: &str, cursor: Option<&str>, context: &Context) -> Outcome {
    session.settled().await;
    let ids = matching_ids(session, &fold(words));
    if ids.len() > MAX_DEVICES {
        let message = format!("{} devices are too many to watch. Give part of their name or type.", ids.len());
        return Err(Failure::bad_arg(message));
    }
    Look::new(session, MAX_AGE).refresh(&ids).await;
    let filter = EventFilter { kinds: vec![Happening::Reported], ..EventFilter::default() };
    let page = wait::events(session, &filter, cursor, Duration::ZERO, context).await?;

    let mut devices = Vec::new();
    for id in &ids {
        let Some(device) = session.gateway.directory.handle(id) else { continue };
        let mut name = session.shown_name(id);
        device.secrets().hide_in_text(&mut name);
        let local_device = device.entry(|entry| entry.device.clone()).unwrap_or_default();
        let reported = page.events.iter().filter(|event| event.get("device").is_some_and(|device| *device == **id));
        devices.push(fields! {
            "id": id,
            "name": name,
            "values": values(session, id),
            "controls": session.gateway.directory.values.with(id, |values| values.controls),
            "signal": local_device.and_then(|device| device.signal()),
            "events": reported.filter_map(|event| event.get("name")).collect::<Vec<_>>(),
        });
    }
    Ok(fields! { "devices": devices, "cursor": page.cursor })
}

fn matching_ids(session: &Session, words: &str) -> Vec<DeviceId> {
    let settings = session.policy.settings();
    let devices = &settings.devices;
    let mut ids = Vec::new();
    for entry in session.visible(&session.registry()) {
        let identity = entry.identity();
        let texts = [&*identity.id, &identity.name, &identity.kind, devices.shown_name(identity)];
        if texts.iter().any(|text| fold(text).contains(words))
            && !devices.peripheral_ids().is_adapter(entry.id())
            && may_see_values(session, entry)
        {
            ids.push(entry.id().clone());
        }
    }
    ids.sort();
    ids
}

/// Returns the values that are not in doubt.
fn values(session: &Session, id: &str) -> Vec<Fields> {
    let known = session.gateway.directory.values.of(id);
    let mut shown = Vec::new();
    for value in known.all().iter().filter(|value| !value.is_doubtful) {
        shown.push(fields! {
            "name": value.name(),
            "value": value.value.to_json(),
            "unit": value.unit(),
            "age_s": value.measured.elapsed().as_secs_f64(),
        });
    }
    shown
}
