//! The operations that choose which peripherals are devices: `add` and `forget`.

use std::sync::Arc;

use bmahs_ble::{
    device::{Peripheral, Route, tidy_name},
    record::Choice,
};
use bmahs_protocol::{Arg, Kind, fields};
use bmahs_source::{Access, ContextExt, Labels};

use super::{Op, Reply, Request, args::on_peripheral};
use crate::{
    problem::{Problem, Reason},
    selector::PeripheralSelector,
};

pub fn ops() -> Vec<Op> {
    let add = on_peripheral("add", "Makes a peripheral a device with operations from its GATT table.")
        .arg(Arg::string("name", "What to call it.").optional())
        .result("The device can be called at once. Adding it grants no writes.")
        .returns(Arg::string("id", "The new device's id."))
        .returns(Arg::new("operations", Kind::Array, "The names of its operations."));
    let about = "Hides a Bluetooth device until it is added again. Only the operator's forget erases its history.";
    let forget =
        on_peripheral("forget", about).result("The device is gone.").returns(Arg::string("id", "The id that it had."));
    vec![
        Op::new(add, |it| Box::pin(run_add(it))).access(Access::None),
        Op::new(forget, |it| Box::pin(run_forget(it))).access(Access::None).with_selector(member_selector),
    ]
}

async fn run_add(request: &Request) -> Reply {
    let name = match request.call.optional::<String>("name")? {
        Some(name) => Some(tidy_name(&name).ok_or_else(|| Problem::config("`name` must not be empty."))?),
        None => None,
    };
    let fleet = &request.fleet;
    let peripheral = match fleet.member(request.address().await?) {
        Some(member) => member,
        None => fleet.device_for(&request.target().await?.sighting),
    };
    if peripheral.route() == Route::Link {
        request.context.progress.report("Reading its GATT table");
        peripheral.read_table().await?;
    }
    request.context.may_send()?;
    if let Some(name) = &name {
        let labels = labels(request).ok_or_else(|| Problem::config("Only a gateway keeps names."))?;
        labels.give_name(&peripheral.address().device_id(), name, &request.context).await?;
    }
    let choice = match peripheral.read_state(|state| state.record().choice.clone()) {
        added @ Choice::Added { .. } => added,
        Choice::None | Choice::Forgotten => Choice::Added { name: None, is_named_by_agent: false },
    };
    fleet.choose(peripheral.clone(), choice).await.map_err(not_saved)?;
    let device = fleet.member(peripheral.address()).unwrap_or(peripheral.clone());
    let mut result = fields! { "id": device.address().device_id(), "name": shown_name(request, &device), "operations": device.actions() };
    if peripheral.read_state(|state| state.seems_to_rotate()) {
        result.insert("note".into(), "Its address is a private one. When that changes, it must be added again.".into());
    }
    Ok(result)
}

async fn run_forget(request: &Request) -> Reply {
    let peripheral = request.fleet.member(request.address().await?).ok_or_else(no_member)?;
    let id = peripheral.address().device_id();
    if request.fleet.is_configured(peripheral.address()) {
        return Err(Problem::denied(format!(
            "The operator has settings for this peripheral. Remove any from the configuration file, and run \
             `bmahs-mcp device forget {id}`."
        )));
    }
    let mut result = fields! { "id": id, "name": shown_name(request, &peripheral) };
    if let Some(labels) = labels(request) {
        labels.forget(&id, &request.context).await?;
    }
    if request.context.scope().is_operator {
        request.fleet.erase(peripheral.address()).await.map_err(not_saved)?;
        return Ok(result);
    }
    // A name that the gateway could not take over would be lost with the record, and a rule may go by it.
    if peripheral.read_state(|state| state.given_name().is_some()) {
        return Err(Problem::denied("The operator named this device, so only the operator can forget it."));
    }
    request.fleet.forget_keeping_history(peripheral).await.map_err(not_saved)?;
    result.insert("note".into(), "Its stored history is kept, and returns if it is added again.".into());
    Ok(result)
}

fn labels(request: &Request) -> Option<Arc<dyn Labels>> {
    request.context.scope().labels.as_ref()?.upgrade()
}

fn shown_name(request: &Request, peripheral: &Peripheral) -> String {
    request.given_name(peripheral.address()).unwrap_or_else(|| peripheral.name())
}

/// Finds what `forget` names. Only a device can be forgotten, so no stranger is listened for.
fn member_selector(request: &Request) -> Result<Option<PeripheralSelector>, Problem> {
    let selector = request.resolve_alias(request.call.get::<String>("peripheral")?.parse()?);
    let mut members = request.fleet.members();
    let named = request.named(&selector);
    members.retain(|member| named.contains(&member.address()) || selector.matches(member.address(), &member.name()));
    members.retain(|member| request.sees(member.address()));
    match &members[..] {
        [] => Err(no_member()),
        [only] => Ok(Some(PeripheralSelector::Address(only.address()))),
        _ => Ok(Some(selector)),
    }
}

fn no_member() -> Problem {
    Problem::config("No Bluetooth device has that address, id or name.")
}

fn not_saved(error: impl std::fmt::Display) -> Problem {
    tracing::warn!("{error}");
    let message = "That could not be saved, so nothing has changed. The gateway's log says why.";
    Problem::new(Reason::UnexpectedError, message)
}
