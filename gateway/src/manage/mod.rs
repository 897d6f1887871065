//! The operator's requests about single devices. The command line and the console both come in through [`serve`].

mod list;
mod observe;
mod overrides;

use std::time::Duration;

use bmahs_device::Context;
use bmahs_protocol::{Code, Failure, Outcome, fields, fold};
use bmahs_source::KeyTrial;
pub use list::one as describe;
use serde::{Deserialize, Serialize};
use tokio::time::sleep;

use crate::{
    change::DeviceChange,
    config::{devices::Devices, stored::DeviceKey},
    failures,
    gateway::STORED_POLL_INTERVAL,
    policy::affected::AffectedRule,
    registry::Found,
    session::{CallReport, Session},
};

/// Every other gateway of the state folder has followed a change after this time, unless it is stalled.
const FOLLOW_TIME: Duration = STORED_POLL_INTERVAL.saturating_add(Duration::from_millis(50));

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(tag = "action", rename_all = "snake_case", deny_unknown_fields)]
pub enum DeviceRequest {
    /// The result has `devices`: those that are there, hidden ones too, and those that only have settings.
    List,
    /// The result has the device as `List` shows it, and `notes` for a person.
    Set { device: String, change: DeviceChange },
    /// This drops all that is stored of the device. The result has its `id`, its `name` and `notes`.
    Forget { device: String },
    /// The result has the `devices` with these words in their names, as they are now, and the next `cursor`.
    Observe { words: String, cursor: Option<String> },
}

/// Serves one request. A change ends in the audit trail, whatever refuses it.
pub async fn serve(session: &Session, request: DeviceRequest, context: &Context) -> CallReport {
    if !session.is_operator(context) {
        return CallReport::new("device", Err(failures::forbidden("device")));
    }
    session.gateway.update_from_stored().await;
    let (device, action, change) = match request {
        DeviceRequest::List => return CallReport::new("list", Ok(list::all(session))),
        DeviceRequest::Observe { words, cursor } => {
            return CallReport::new("observe", observe::observe(session, &words, cursor.as_deref(), context).await);
        }
        DeviceRequest::Set { device, change } => (device, "configure", Some(change)),
        DeviceRequest::Forget { device } => (device, "forget", None),
    };
    let mut args = change.as_ref().map(DeviceChange::to_fields).unwrap_or_default();
    let selected = match change {
        Some(_) => select(session, &device, context).await,
        None => select_to_forget(session, &device, context).await,
    };
    let id = match selected {
        Ok(id) => id,
        Err(failure) => return session.record(&device, action, args, Err(failure)),
    };
    let outcome = match change {
        Some(change) => set(session, &id, change, context).await,
        None => {
            // Nothing else will say by which name the device was known.
            if let Some(name) = session.policy.settings().devices.name(&id) {
                args.insert("name".into(), name.into());
            }
            forget(session, &id, context).await
        }
    };
    session.record(&id, action, args, outcome)
}

/// Returns the id of the device that the operator means. Unlike one that is called, it may be hidden or away.
async fn select(session: &Session, wanted: &str, context: &Context) -> Result<String, Failure> {
    let settings = session.policy.settings();
    let devices = &settings.devices;
    let wanted = wanted.trim();
    if devices.stored(wanted).is_some() || session.registry().get(wanted).is_some() {
        return Ok(wanted.to_owned());
    }
    let peripheral_ids = devices.peripheral_ids();
    if let Some(id) = peripheral_ids.id_for(wanted)
        && (peripheral_ids.is_peripheral(wanted) || peripheral_ids.is_unmistakable(wanted))
    {
        return Ok(id);
    }
    if let Some(id) = out_of_sight(session, devices, wanted) {
        return Ok(id);
    }
    match session.resolve(wanted, context).await {
        Ok(device) => Ok(device.id.to_string()),
        // The search may have found a hidden device.
        Err(failure) => out_of_sight(session, devices, wanted).ok_or(failure),
    }
}

/// Does what [`select`] does, and also finds a device of which nothing is left but its history.
async fn select_to_forget(session: &Session, wanted: &str, context: &Context) -> Result<String, Failure> {
    let past = session.gateway.directory.history.devices().await?;
    if past.contains_key(wanted.trim()) {
        return Ok(wanted.trim().to_owned());
    }
    let selected = select(session, wanted, context).await;
    let is_wanted = |name: &str| fold(name) == fold(wanted);
    let mut ids = Vec::new();
    for (id, description) in &past {
        if is_wanted(id) || description.names.iter().any(|name| is_wanted(name)) {
            ids.push(&**id);
        }
    }
    match &selected {
        Ok(id) if is_wanted(id) || session.policy.settings().devices.name(id).is_some_and(is_wanted) => {
            return selected;
        }
        // The operator more likely means the one that has left than its namesake that is here.
        Ok(id) if !ids.contains(&id.as_str()) => ids.push(id),
        // Namesakes that are here may have no history, and then one that has would pass for the only one.
        Err(_) if matches!(session.registry().find(wanted), Found::Several(_)) => return selected,
        _ => {}
    }
    match ids[..] {
        [] => selected,
        [id] => Ok(id.to_owned()),
        _ => {
            let message = format!("{} devices have had that name. Give the id of the one you mean.", ids.len());
            Err(Failure::bad_arg(message).with("candidates", ids))
        }
    }
}

/// Returns the id of the only device that `wanted` could mean, if no call could select that device.
fn out_of_sight(session: &Session, devices: &Devices, wanted: &str) -> Option<String> {
    let registry = session.registry();
    let mut ids: Vec<&str> = devices.named(wanted).iter().map(String::as_str).chain(devices.aliased(wanted)).collect();
    match registry.find(wanted) {
        Found::ById(entry) | Found::ByName(entry) => ids.push(entry.id()),
        Found::Several(_) => return None,
        Found::Nothing => {}
    }
    ids.dedup();
    match ids[..] {
        [id] if !registry.get(id).is_some_and(|entry| session.sees(entry)) => Some(id.to_owned()),
        _ => None,
    }
}

async fn set(session: &Session, id: &str, change: DeviceChange, context: &Context) -> Outcome {
    let change = change.checked()?;
    let is_peripheral = session.policy.settings().devices.peripheral_ids().is_local_peripheral(id);
    if !is_peripheral && (change.key.value().is_some() || change.allow_writes == Some(true)) {
        let message = "Only a Bluetooth peripheral in range of this gateway takes a key, or needs a grant of writes.";
        return Err(Failure::bad_arg(message));
    }
    let mut notes = Vec::new();
    if let Some(key) = change.key.value() {
        notes.push(try_key(session, id, key, context).await?.to_owned());
    }
    let affected_rules = session.change_device(id, change.clone(), context).await?;
    notes.extend(note_on_rules(&affected_rules));
    sleep(FOLLOW_TIME).await;

    let overrides = overrides::find(session, id, &change);
    if !overrides.is_empty() {
        let message = format!("The change is saved, but not all of it takes effect. {}", overrides.join(" "));
        return Err(failures::own("overridden", message));
    }
    if session.registry().get(id).is_none() {
        notes.push("No device with this id is here now. The settings hold once it is.".to_owned());
    }
    let mut result = list::one(session, id);
    result.insert("notes".into(), notes.into());
    Ok(result)
}

fn note_on_rules(affected: &[AffectedRule]) -> Option<String> {
    if affected.is_empty() {
        return None;
    }
    Some(format!("This can change who may do what: {}.", AffectedRule::list(affected)))
}

/// Refuses a key that is seen not to fit. For any other it returns what to tell the operator.
async fn try_key(session: &Session, id: &str, key: &DeviceKey, context: &Context) -> Result<&'static str, Failure> {
    context.progress.report("Listening for the sensor, to try the key.");
    for provider in &session.gateway.directory.providers {
        let trial = context.cancel.run_until_cancelled(provider.try_key(id, key.expose())).await;
        match trial.ok_or_else(failures::cancelled)?? {
            Some(KeyTrial::Fits) => return Ok("The key fits the sensor's packets."),
            Some(KeyTrial::Untried) => {
                return Ok("No encrypted packet came, so the key has not been tried. If it turns out to be wrong, \
                           `bmahs-mcp device list` says so.");
            }
            Some(KeyTrial::UsedInCalls) => {
                return Ok("The key has not been tried, because the device's profile uses it only in calls. Read the \
                           device to try it.");
            }
            None => {}
        }
    }
    Err(Failure::bad_arg("This gateway has no Bluetooth, so it takes no key."))
}

async fn forget(session: &Session, id: &str, context: &Context) -> Outcome {
    let settings = session.policy.settings();
    let devices = &settings.devices;
    if devices.radio_table(id).is_some() || devices.read_every_in_file(id).is_some() {
        let message = format!("This device has a table in {}. Remove that first.", overrides::file_name(session));
        return Err(Failure::new(Code::Denied, message));
    }
    let name = session.shown_name(id);
    let has_history = session.gateway.directory.history.devices().await?.contains_key(id);
    let is_known = has_history || devices.stored(id).is_some() || session.registry().get(id).is_some();
    let affected_rules = session.drop_stored(id, context).await?;
    // A gateway that still had a key for a peripheral would bring it back.
    sleep(FOLLOW_TIME).await;

    let mut is_gone = false;
    for provider in &session.gateway.directory.providers {
        is_gone |= provider.forget(id).await?;
    }
    if let Err(error) = session.gateway.directory.history.erase(id).await {
        return Err(Failure::new(Code::BadState, format!("Its history could not be erased: {error}")));
    }
    let mut notes = Vec::from_iter(note_on_rules(&affected_rules));
    if devices.get(id).is_some() {
        notes.push(format!("Its table in {} still holds.", overrides::file_name(session)));
    }
    if !is_gone && devices.peripheral_ids().is_local_peripheral(id) {
        let message = "Its settings are dropped, but this gateway has no Bluetooth radio. Its readings are not erased, and \
                       it will be a device again when it is heard.";
        return Err(Failure::new(Code::BadState, message));
    }
    if !is_known {
        notes.push("No device with this id was here or had settings. Check the address.".to_owned());
    }
    if !is_gone {
        notes.push("It is listed whenever it is found. `bmahs-mcp device set` with --hidden prevents that.".to_owned());
    }
    Ok(fields! { "id": id, "name": name, "notes": notes })
}
