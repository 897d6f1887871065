//! The operations that choose which peripherals are devices: `add` and `forget`.

use bmahs_ble::{
    device::{Peripheral, PeripheralState, Route, tidy_name},
    record::Choice,
    store::StoreError,
};
use bmahs_protocol::{Arg, Kind, fields};
use bmahs_source::{Access, ContextExt};

use super::{Op, Reply, Request, args::on_peripheral};
use crate::{
    problem::{Problem, Reason},
    selector::PeripheralSelector,
};

pub fn ops() -> Vec<Op> {
    let add = on_peripheral("add", "Makes a peripheral a device with operations from its GATT table, or renames one.")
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
    let is_agent = !request.context.scope().is_operator;
    peripheral.read_state(|state| choice_on_add(state, name.clone(), is_agent))?;
    check_rename(request, &peripheral, name.as_deref())?;
    if peripheral.route() == Route::Link {
        request.context.progress.report("Reading its GATT table");
        peripheral.read_table().await?;
    }
    // The operator may have named it while the link was being made.
    let choice = peripheral.read_state(|state| choice_on_add(state, name.clone(), is_agent))?;
    check_rename(request, &peripheral, name.as_deref())?;
    request.context.may_send()?;
    fleet.choose(peripheral.clone(), choice).await.map_err(not_saved)?;
    let device = fleet.member(peripheral.address()).unwrap_or(peripheral.clone());
    let mut result =
        fields! { "id": device.address().device_id(), "name": device.name(), "operations": device.actions() };
    if peripheral.read_state(|state| state.seems_to_rotate()) {
        result.insert("note".into(), "Its address is a private one. When that changes, it must be added again.".into());
    }
    Ok(result)
}

async fn run_forget(request: &Request) -> Reply {
    let peripheral = request.fleet.member(request.address().await?).ok_or_else(no_member)?;
    if request.fleet.is_configured(peripheral.address()) {
        return Err(Problem::denied("The configuration file names this peripheral. Remove it there first."));
    }
    let mut result = fields! { "id": peripheral.address().device_id(), "name": peripheral.name() };
    if request.context.scope().is_operator {
        request.fleet.erase(peripheral.address()).await.map_err(not_saved)?;
        return Ok(result);
    }
    if peripheral.read_state(|state| state.record().operators_name().is_some()) {
        return Err(Problem::denied("The operator named this device, so only the operator can forget it."));
    }
    check_may_remove_name(request, &peripheral)?;
    request.fleet.forget_keeping_history(peripheral).await.map_err(not_saved)?;
    result.insert("note".into(), "Its stored history is kept, and returns if it is added again.".into());
    Ok(result)
}

fn check_rename(request: &Request, peripheral: &Peripheral, name: Option<&str>) -> Result<(), Problem> {
    match name {
        Some(name) if name != peripheral.name() => {
            check_may_remove_name(request, peripheral)?;
            check_name_is_free(request, peripheral, name)
        }
        _ => Ok(()),
    }
}

/// A name that two devices have selects neither, and selects the wrong one while the other is away.
fn check_name_is_free(request: &Request, peripheral: &Peripheral, name: &str) -> Result<(), Problem> {
    let scope = request.context.scope();
    let address = peripheral.address();
    let is_anothers_address = matches!(name.parse(), Ok(PeripheralSelector::Address(other)) if other != address);
    let is_taken =
        scope.visibility.as_ref().is_some_and(|visibility| visibility.selects_another(name, &address.device_id()));
    if !scope.is_operator && (is_anothers_address || is_taken) {
        return Err(Problem::denied(format!("{name:?} already selects another device. Choose another name.")));
    }
    Ok(())
}

/// An agent must not get round a rule by taking away the name that the rule goes by.
fn check_may_remove_name(request: &Request, peripheral: &Peripheral) -> Result<(), Problem> {
    let scope = request.context.scope();
    let given = peripheral.read_state(|state| state.given_name().map(str::to_owned));
    if let (Some(visibility), Some(given)) = (&scope.visibility, given)
        && !scope.is_operator
        && visibility.restricts_by_name(&given, &peripheral.actions())
    {
        let message = format!("The operator has a rule for {given:?}, so only the operator can rename or forget it.");
        return Err(Problem::denied(message));
    }
    Ok(())
}

/// Returns the choice that adding makes, unless that name is not the caller's to give.
fn choice_on_add(state: &PeripheralState, name: Option<String>, is_agent: bool) -> Result<Choice, Problem> {
    let Some(name) = name else {
        let unnamed = Choice::Added { name: None, is_named_by_agent: false };
        return Ok(if state.record().is_added() { state.record().choice.clone() } else { unnamed });
    };
    if let Some(configured) = &state.settings().name
        && *configured != name
    {
        let message = format!("The configuration file names this peripheral {configured:?}. Change its `name` there.");
        return Err(Problem::denied(message));
    }
    match state.record().operators_name() {
        Some(given) if is_agent && given != name => Err(Problem::denied(format!(
            "The operator named this device {given:?}, so only the operator can rename it."
        ))),
        given => Ok(Choice::Added { name: Some(name), is_named_by_agent: is_agent && given.is_none() }),
    }
}

/// Finds what `forget` names. Only a device can be forgotten, so no stranger is listened for.
fn member_selector(request: &Request) -> Result<Option<PeripheralSelector>, Problem> {
    let selector = request.resolve_alias(request.call.get::<String>("peripheral")?.parse()?);
    let mut members = request.fleet.members();
    members.retain(|member| selector.matches(member.address(), &member.name()) && request.sees(member.address()));
    match &members[..] {
        [] => Err(no_member()),
        [only] => Ok(Some(PeripheralSelector::Address(only.address()))),
        _ => Ok(Some(selector)),
    }
}

fn no_member() -> Problem {
    Problem::config("No Bluetooth device has that address, id or name.")
}

fn not_saved(error: StoreError) -> Problem {
    tracing::warn!("{error}");
    let message = "That could not be saved, so nothing has changed. The gateway's log says why.";
    Problem::new(Reason::UnexpectedError, message)
}
