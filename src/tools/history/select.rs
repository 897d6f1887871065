//! Which devices a question about the past means, among those whose history the owner may see.

use std::collections::BTreeMap;

use bmahs_device::Context;
use bmahs_gateway::{
    failures,
    history::Description,
    look,
    policy::HISTORY_ACTIONS,
    registry::Entry,
    session::Session,
    text::{self, fold},
};
use bmahs_protocol::{Call, DeviceId, Failure};
use bmahs_source::history::ACTION;

const MAX_NAMED: usize = 32;
const MAX_SHOWN_NAME_BYTES: usize = 80;

pub(super) struct Selection {
    /// This has each device with the name that is shown for it.
    pub names: BTreeMap<DeviceId, String>,
    /// This is false if the question is about the whole house.
    pub is_named: bool,
}

type Described = BTreeMap<DeviceId, Description>;

pub(super) async fn devices(session: &Session, call: &Call, context: &Context) -> Result<Selection, Failure> {
    let listed =
        call.optional::<Vec<String>>("devices").map_err(|_| Failure::bad_arg("`devices` must hold strings."))?;
    let wanted: Vec<String> = call.optional("device")?.into_iter().chain(listed.unwrap_or_default()).collect();
    if wanted.len() > MAX_NAMED {
        return Err(Failure::bad_arg(format!("Name {MAX_NAMED} devices at most.")));
    }

    session.settled().await;
    let known = readable_devices(session).await?;
    let mut selected = Described::new();
    for name in &wanted {
        selected.extend(find(session, &known, name, context).await?);
    }
    let is_named = !wanted.is_empty();
    Ok(Selection { names: shown_names(session, if is_named { selected } else { known }), is_named })
}

/// Returns the name of each device whose history the owner may see.
pub(crate) async fn readable_names(session: &Session) -> Result<BTreeMap<DeviceId, String>, Failure> {
    Ok(shown_names(session, readable_devices(session).await?))
}

async fn readable_devices(session: &Session) -> Result<Described, Failure> {
    let mut known = session.gateway.directory.history.devices().await?;
    known.retain(|id, description| may_see(session, id, description));
    for (id, description) in &mut known {
        // The name or the actions may have changed since they were stored. Both the old and the new must allow it.
        if let Some(present) = describe_present(session, id) {
            *description = present;
        }
    }
    known.retain(|id, description| may_see(session, id, description));
    Ok(known)
}

fn shown_names(session: &Session, devices: Described) -> BTreeMap<DeviceId, String> {
    let settings = session.policy.settings();
    let mut names = BTreeMap::new();
    for (id, description) in devices {
        let name = settings.devices.name(&id).unwrap_or(description.name());
        names.insert(id.clone(), text::brief(name, MAX_SHOWN_NAME_BYTES));
    }
    names
}

/// Returns the device with this id or name, or else those in the room of this name. One that is present comes before
/// a namesake that has left.
async fn find(session: &Session, known: &Described, name: &str, context: &Context) -> Result<Described, Failure> {
    if let Some(device) = session.find_now(name)? {
        return readable(session, known, &device.id).await;
    }
    let settings = session.policy.settings();
    let is_called = |other: &str| fold(other) == fold(name);
    let matching = |fits: &dyn Fn(&DeviceId, &Description) -> bool| -> Described {
        let found = known.iter().filter(|(id, description)| fits(id, description));
        found.map(|(id, description)| (id.clone(), description.clone())).collect()
    };

    let wanted_id = settings.devices.aliased(name).unwrap_or(name);
    let mut found = matching(&|id, _| fold(id) == fold(wanted_id));
    if found.is_empty() {
        found = matching(&|id, description| {
            settings.devices.name(id).is_some_and(is_called) || description.names.iter().any(|own| is_called(own))
        });
    }
    if found.len() > 1 {
        let candidates: Vec<_> = found.keys().take(MAX_NAMED).map(|id| &**id).collect();
        let message = format!("{} devices had that name. Give the id of the one you mean.", found.len());
        return Err(Failure::bad_arg(message).with("candidates", candidates));
    }
    if found.is_empty() {
        found = matching(&|id, _| settings.devices.room(id).is_some_and(is_called));
    }
    if !found.is_empty() {
        return Ok(found);
    }
    let not_found = match session.resolve(name, context).await {
        Ok(device) => return readable(session, known, &device.id).await,
        Err(failure) => failure,
    };
    // A question moves nothing and its answer names its devices, so one word such as "door" will do.
    found = matching(&|id, description| {
        settings.devices.name(id).unwrap_or(description.name()).split_whitespace().any(is_called)
    });
    if found.is_empty() { Err(not_found) } else { Ok(found) }
}

/// Returns a device that is present, unless its history is not for this owner. It may have none yet.
async fn readable(session: &Session, known: &Described, id: &DeviceId) -> Result<Described, Failure> {
    if let Some(description) = known.get(id) {
        return Ok([(id.clone(), description.clone())].into());
    }
    let stored = session.gateway.directory.history.devices().await?.remove(id);
    match describe_present(session, id).or(stored.clone()) {
        Some(description) if stored.iter().chain([&description]).all(|it| may_see(session, id, it)) => {
            Ok([(id.clone(), description)].into())
        }
        _ => Err(failures::forbidden(ACTION)),
    }
}

fn describe_present(session: &Session, id: &str) -> Option<Description> {
    session.gateway.registry().get(id).and_then(Entry::history_description)
}

/// Returns true if the owner may read the device under each of its names.
fn may_see(session: &Session, id: &str, description: &Description) -> bool {
    // The hello of a device that is present may withhold more than the names of its actions show.
    let is_withheld = |entry: &Entry| entry.hello.is_some() && !look::may_see_values(session, entry);
    if session.registry().get(id).is_some_and(is_withheld) {
        return false;
    }
    let actions = || description.actions.iter().map(String::as_str);
    // An allow list has to name `history` only for a device that has such an action.
    let has_own_history = actions().any(|action| action == ACTION);
    description.names.iter().map(String::as_str).chain([""]).all(|name| {
        let policy = session.policy.for_device_named(name);
        policy.sees(id, actions())
            && policy.may_read(id, actions())
            && HISTORY_ACTIONS.iter().all(|name| !policy.is_denied(id, name) && !policy.needs_approval(id, name))
            && (!has_own_history || policy.permits_unasked(id, ACTION))
    })
}
