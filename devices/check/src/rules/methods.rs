//! The device's own methods: that they work, check their arguments, and are refused where `deny` says so.

use std::collections::HashSet;

use bmahs_protocol::{Arg, Envelope, Fields, Kind, Operation, common};
use serde_json::{Number, Value, json};

use super::declarations::has_type;
use crate::{
    exchange::{Exchange, RawRequest},
    json::ReadFields,
    point::{CheckResult, NotPassed, ensure, points},
    probe::Probe,
};

points! {
    11 Must UNKNOWN_METHOD "Refuse a method that is not listed as `unknown-action`."
    11 Must UNDECLARED_ARGUMENT "Ignore an argument that is not declared, or refuse it as `bad-arg`."
    11 Must WORKS "Carry out every listed method when its arguments fit."
    11 Should RETURNS "Return each field in the type that `returns` declares."
    11 Must VALIDATES "Refuse as `bad-arg` a missing argument, a wrong type, a value outside `min`, `max` or `enum`, \
        and an unmet `any_of`."
    13 Must ENFORCES_DENY "Refuse a method that `deny` names as `denied`."
}

const UNLISTED_METHOD: &str = "bmahs_check.no_such_method";
/// The check gets at most this many arguments of a method wrong. That is enough to show whether a device checks at all.
const MAX_ARGUMENTS: usize = 8;

pub async fn examine(probe: &Probe) {
    examine_unknown_names(probe).await;
    let security = &probe.hello.security;
    let confirmations = probe.calls.iter().filter_map(|call| security.confirmation(&call.action));
    let longest_confirmation = confirmations.max().unwrap_or_default();
    let mut calls = probe.calls.as_slice();
    if !calls.is_empty()
        && let Err(why) = probe.ensure_held(longest_confirmation).await
    {
        probe.skip(&[WORKS], why);
        calls = &[];
    }

    let mut validated = HashSet::new();
    for request in calls.iter().cloned().chain(free_reads(probe)) {
        let Some(operation) = probe.hello.operation(&request.action) else { continue };
        let exchange = probe.send_as_holder(request.clone()).await;
        if security.denies(&request.action) {
            probe.judge(ENFORCES_DENY, &exchange.transcript, || exchange.expect_refusal(&exchange.name(), &["denied"]));
            continue;
        }
        judge_call(probe, operation, &exchange);
        if security.confirmation(&request.action).is_some() {
            // It gets no wrong arguments, since it might ask the person again for each. The wait has used up some of
            // the lease, which is therefore renewed.
            let _ = probe.ensure_held(longest_confirmation).await;
        } else if validated.insert(&operation.name) {
            examine_validation(probe, operation, &request).await;
        }
    }
    probe.release_all().await;

    let is_unvalidated = |operation: &Operation| {
        let name = &operation.name;
        let takes_wrong_arguments = !security.denies(name) && security.confirmation(name).is_none();
        takes_wrong_arguments && !operation.args.is_empty() && !validated.contains(name)
    };
    probe.skip(&[VALIDATES], why_skipped(probe, is_unvalidated, "None of its own methods takes an argument."));
    let is_untried_denial = |operation: &Operation| {
        security.denies(&operation.name) && !calls.iter().any(|call| call.action == operation.name)
    };
    probe.skip(&[ENFORCES_DENY], why_skipped(probe, is_untried_denial, "`deny` names no listed method."));
}

/// Judges the results of all stages. A method works if any stage has seen it succeed.
pub fn review(probe: &Probe) {
    let history = probe.history.lock();
    let mut unproven = Vec::new();
    for operation in probe.hello.operations.iter() {
        if probe.hello.security.denies(&operation.name) {
            continue;
        }
        let mut calls = history.exchanges.iter().filter(|exchange| exchange.request.action == operation.name);
        if calls.any(|call| call.result().is_ok()) {
            probe.pass(WORKS, &[]);
        } else {
            unproven.push(operation.name.as_str());
        }
    }
    if !unproven.is_empty() {
        let why = format!("Not allowed, or not seen to succeed: {}.", unproven.join(", "));
        probe.skip(&[WORKS], NotPassed::Untested(why));
    }
    for exchange in &history.exchanges {
        let Some(operation) = probe.hello.operation(&exchange.request.action) else { continue };
        // An argument named `action` may have replaced the method, which is a fault of another point.
        if exchange.is_refused_as(&["unknown-action"]) && !exchange.request.args.contains_key("action") {
            probe.judge(WORKS, &exchange.transcript, || exchange.result().map(drop));
        }
        judge_returned_fields(probe, operation, exchange);
    }
    probe.skip(&[RETURNS], NotPassed::not_applicable("No result held a declared field."));
}

/// Adds to `args` those that the method cannot do without, as far as its declaration suggests values for them.
pub(super) fn minimal_arguments(operation: &Operation, mut args: Fields) -> CheckResult<Fields> {
    for arg in &operation.args {
        let is_needed = arg.required || operation.any_of.first() == Some(&arg.name);
        if is_needed && let Some(value) = suggested_value(arg) {
            args.entry(&arg.name).or_insert(value);
        }
    }
    match operation.bind(&args) {
        Ok(_) => Ok(args),
        Err(failure) => {
            Err(NotPassed::Untested(format!("`{}` could not be called: {}", operation.name, failure.message)))
        }
    }
}

fn suggested_value(arg: &Arg) -> Option<Value> {
    let named = arg.default.as_ref().or(arg.example.as_ref()).or(arg.choices.first());
    named.cloned().or_else(|| arg.min.clone().map(Value::from))
}

/// Says why a point is not fully judged: it names the device's own methods that are `is_left`, if there are any.
fn why_skipped(probe: &Probe, is_left: impl Fn(&Operation) -> bool, if_none: &str) -> NotPassed {
    let left =
        probe.hello.operations.iter().filter(|operation| probe.is_own_method(&operation.name) && is_left(operation));
    let names: Vec<_> = left.map(|operation| operation.name.as_str()).collect();
    if names.is_empty() {
        NotPassed::not_applicable(if_none)
    } else {
        NotPassed::Untested(format!("Needs --allow-call for {}.", names.join(", ")))
    }
}

async fn examine_unknown_names(probe: &Probe) {
    let unknown = probe.send(RawRequest::new(UNLISTED_METHOD).by(&probe.agent)).await;
    probe.judge(UNKNOWN_METHOD, &unknown.transcript, || {
        unknown.expect_refusal("An unlisted method", &["unknown-action"])
    });

    let mut undeclared = vec!["bmahs_check"];
    if probe.dialect().envelope() == Envelope::JsonRpc {
        // A device that merges `params` into a flat message lets this argument replace the method.
        undeclared.push("action");
    }
    for name in undeclared {
        let exchange = probe.send(RawRequest::new(common::WHO).by(&probe.rival).with_arg(name, UNLISTED_METHOD)).await;
        probe.judge(UNDECLARED_ARGUMENT, &exchange.transcript, || match exchange.code() {
            Some(_) => exchange.expect_refusal(&format!("`who` with the argument `{name}`"), &["bad-arg"]),
            None => exchange.result_or_skip().map(drop),
        });
    }
}

/// Returns requests for the methods that say that they change nothing, and so need no permission.
fn free_reads(probe: &Probe) -> Vec<RawRequest> {
    let mut reads = Vec::new();
    for operation in probe.hello.operations.iter() {
        let name = &operation.name;
        let is_free = operation.read_only
            && probe.hello.security.confirmation(name).is_none()
            && probe.config.oversight.offers(&probe.hello, name)
            && probe.is_own_method(name);
        let is_called_anyway = probe.calls.iter().any(|call| call.action == *name);
        if is_free
            && !is_called_anyway
            && let Ok(args) = minimal_arguments(operation, Fields::new())
        {
            reads.push(RawRequest { args, ..RawRequest::new(name) });
        }
    }
    reads
}

/// Sends the `valid` request again with each kind of wrong argument.
async fn examine_validation(probe: &Probe, operation: &Operation, valid: &RawRequest) {
    for (what, args) in wrong_arguments(operation, &valid.args) {
        let exchange = probe.send_as_holder(RawRequest { args, ..valid.clone() }).await;
        probe.judge(VALIDATES, &exchange.transcript, || {
            exchange.expect_refusal(&format!("`{}` with {what}", valid.action), &["bad-arg"])
        });
    }
}

fn judge_returned_fields(probe: &Probe, operation: &Operation, exchange: &Exchange) {
    let Ok(result) = exchange.result() else { return };
    for field in &operation.returns {
        let name = &field.name;
        if field.kind == Kind::Untyped || !result.has(name) {
            continue;
        }
        probe.judge(RETURNS, &exchange.transcript, || {
            let kind = field.kind.name();
            ensure!(
                has_type(kind, result.at(name)),
                "{} returned `{name}` in another type than {kind}.",
                exchange.name()
            );
            Ok(())
        });
    }
}

fn judge_call(probe: &Probe, operation: &Operation, exchange: &Exchange) {
    // Only the device knows which free text, or which combination, makes sense.
    let is_plain = |arg: &Arg| matches!(arg.kind, Kind::Int | Kind::Number | Kind::Bool) || !arg.choices.is_empty();
    let is_judgeable = operation.args.len() < 2 && operation.args.iter().all(is_plain);
    probe.judge(WORKS, &exchange.transcript, || match exchange.code().as_deref() {
        None | Some("internal-error") => exchange.result().map(drop),
        Some("bad-arg") if is_judgeable => exchange.result().map(drop),
        Some(code) => Err(NotPassed::Untested(format!("{} was refused as `{code}`.", exchange.name()))),
    });
}

/// Returns each way in which the `valid` arguments can be made to break the declaration, with the words for it.
fn wrong_arguments(operation: &Operation, valid: &Fields) -> Vec<(String, Fields)> {
    let without = |names: &[String]| valid.clone().into_iter().filter(|(name, _)| !names.contains(name)).collect();
    let typed = operation.args.iter().filter(|arg| arg.kind != Kind::Untyped && arg.name != "action");
    let mut cases = Vec::new();
    for arg in typed.take(MAX_ARGUMENTS) {
        for (how, value) in wrong_values(arg) {
            let mut args = valid.clone();
            args.insert(arg.name.clone(), value);
            cases.push((format!("`{}` {how}", arg.name), args));
        }
        cases.push((format!("`{}` missing", arg.name), without(std::slice::from_ref(&arg.name))));
    }
    cases.push(("none of `any_of`".into(), without(&operation.any_of)));
    // Some of these fit the declaration after all, and some come to the same arguments.
    let mut seen = HashSet::new();
    cases.retain(|(_, args)| operation.bind(args).is_err() && seen.insert(args.clone()));
    cases
}

fn wrong_values(arg: &Arg) -> Vec<(&'static str, Value)> {
    let wrong_type = if arg.kind == Kind::String { json!({}) } else { json!("wrong") };
    let mut values = vec![("of a wrong type", wrong_type)];
    match arg.kind {
        Kind::Int | Kind::Number => {
            for (how, bound, step) in [("below `min`", &arg.min, -1), ("above `max`", &arg.max, 1)] {
                if let Some(value) = bound.as_ref().and_then(|bound| add(bound, step)) {
                    values.push((how, value));
                }
            }
        }
        Kind::String if !arg.choices.is_empty() => values.push(("outside `enum`", json!("bmahs-check"))),
        _ => {}
    }
    values
}

/// Adds `step` to a number, which stays whole if it was. Returns `None` if that would overflow.
fn add(number: &Number, step: i64) -> Option<Value> {
    match number.as_i64() {
        Some(whole) => whole.checked_add(step).map(Value::from),
        None => Some((number.as_f64()? + step as f64).into()),
    }
}
