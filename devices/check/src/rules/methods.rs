//! The device's own methods: that they work, check their arguments, and are refused where `deny` says so.

use std::collections::HashSet;

use bmahs_protocol::{Arg, Envelope, Failure, Fields, Kind, Operation, common};
use serde_json::{Value, json};

use super::declarations::is_of;
use crate::{
    answer::{Answer, Ask},
    endpoint::opens_a_stream,
    point::{Judged, Miss, ensure, points},
    probe::Probe,
    shape::Read,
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

const UNKNOWN: &str = "bmahs_check.no_such_method";
/// Of each method. Enough to show whether a device checks at all.
const MAX_ARGUMENTS: usize = 8;

pub async fn examine(probe: &Probe) {
    strangers(probe).await;
    let security = &probe.hello.security;
    let longest = probe.calls.iter().filter_map(|call| security.confirmation(&call.action)).max();
    let held = if probe.calls.is_empty() { Ok(()) } else { probe.hold(longest.unwrap_or_default()).await };
    let calls = probe.given(&[WORKS], held).map_or(&[][..], |()| &probe.calls);

    let mut validated = HashSet::new();
    for ask in calls.iter().cloned().chain(reads(probe)) {
        let Some(operation) = probe.hello.operation(&ask.action) else { continue };
        let answer = probe.ask(probe.as_holder(ask.clone())).await;
        if security.denies(&ask.action) {
            probe.judge(ENFORCES_DENY, &answer.said, || answer.expect_refusal(&answer.name(), &["denied"]));
            continue;
        }
        judge_call(probe, operation, &answer);
        if security.confirmation(&ask.action).is_some() {
            // With wrong arguments too it might ask the person, again and again.
            let _ = probe.hold(longest.unwrap_or_default()).await;
        } else if validated.insert(&operation.name) {
            for (what, args) in wrong_arguments(operation, &ask.args) {
                let answer = probe.ask(probe.as_holder(Ask { args, ..ask.clone() })).await;
                probe.judge(VALIDATES, &answer.said, || {
                    answer.expect_refusal(&format!("`{}` with {what}", ask.action), &["bad-arg"])
                });
            }
        }
    }
    probe.let_go().await;

    let left = |is_wanted: &dyn Fn(&Operation) -> bool, none: &str| {
        let is_own = |op: &&Operation| !common::contains(&op.name) && !opens_a_stream(&probe.greeting.fields, &op.name);
        let left: Vec<_> = probe.hello.operations.iter().filter(is_own).filter(|op| is_wanted(op)).collect();
        let names: Vec<_> = left.iter().map(|op| &*op.name).collect();
        match &*names {
            [] => Miss::exempt(none),
            _ => Miss::Unseen(format!("Needs --allow-call for {}.", names.join(", "))),
        }
    };
    let is_plain = |op: &Operation| !security.denies(&op.name) && security.confirmation(&op.name).is_none();
    let is_unchecked = |op: &Operation| is_plain(op) && !op.args.is_empty() && !validated.contains(&op.name);
    probe.skip(&[VALIDATES], left(&is_unchecked, "None of its own methods takes an argument."));
    let is_untried = |op: &Operation| security.denies(&op.name) && !calls.iter().any(|call| call.action == op.name);
    probe.skip(&[ENFORCES_DENY], left(&is_untried, "`deny` names no listed method."));
}

/// A method works if any stage has seen it succeed.
pub fn review(probe: &Probe) {
    let history = probe.history.lock();
    let tried: HashSet<_> = history.answers.iter().filter(|a| a.result().is_ok()).map(|a| &a.ask.action).collect();
    let operations = probe.hello.operations.iter().map(|operation| &operation.name);
    let (done, left): (Vec<_>, Vec<_>) =
        operations.filter(|name| !probe.hello.security.denies(name)).partition(|name| tried.contains(name));
    if !done.is_empty() {
        probe.pass(WORKS, &[]);
    }
    if !left.is_empty() {
        let names: Vec<_> = left.into_iter().map(String::as_str).collect();
        probe.skip(&[WORKS], Miss::Unseen(format!("Not allowed, or not seen to succeed: {}.", names.join(", "))));
    }
    for answer in history.answers.iter().filter(|answer| probe.lists(&answer.ask.action)) {
        if answer.code().is_some_and(|code| code == "unknown-action") && !answer.ask.args.contains_key("action") {
            probe.judge(WORKS, &answer.said, || answer.result().map(drop));
        }
        let (Ok(result), Some(operation)) = (answer.result(), probe.hello.operation(&answer.ask.action)) else {
            continue;
        };
        for field in operation.returns.iter().filter(|field| field.kind != Kind::Untyped && result.has(&field.name)) {
            probe.judge(RETURNS, &answer.said, || {
                let (name, kind) = (&field.name, field.kind.name());
                ensure!(
                    is_of(kind, result.at(name)),
                    "{} returned `{name}` in another type than {kind}.",
                    answer.name()
                );
                Ok(())
            });
        }
    }
    probe.skip(&[RETURNS], Miss::exempt("No result held a declared field."));
}

/// The arguments that a method cannot do without, as far as its declaration suggests values.
pub(super) fn least_arguments(operation: &Operation, mut args: Fields) -> Judged<Fields> {
    let needed = operation.args.iter().filter(|arg| arg.required || operation.any_of.first() == Some(&arg.name));
    for arg in needed {
        let suggested = [&arg.default, &arg.example].into_iter().flatten().chain(&arg.choices).next().cloned();
        if let Some(value) = suggested.or_else(|| arg.min.clone().map(Value::from)) {
            args.entry(&arg.name).or_insert(value);
        }
    }
    let why = |failure: Failure| format!("`{}` could not be called: {}", operation.name, failure.message);
    operation.bind(&args).map(|_| args).map_err(|failure| Miss::Unseen(why(failure)))
}

async fn strangers(probe: &Probe) {
    let unknown = probe.ask(Ask::new(UNKNOWN).by(&probe.agents[0])).await;
    probe.judge(UNKNOWN_METHOD, &unknown.said, || unknown.expect_refusal("An unlisted method", &["unknown-action"]));

    // A device that merges `params` into a flat message lets this one replace the method.
    let is_flat = probe.dialect().envelope() == Envelope::Flat;
    for name in ["bmahs_check", "action"].into_iter().take(if is_flat { 1 } else { 2 }) {
        let answer = probe.ask(Ask::new(common::WHO).by(&probe.agents[1]).with(name, UNKNOWN)).await;
        probe.judge(UNDECLARED_ARGUMENT, &answer.said, || match answer.code() {
            Some(_) => answer.expect_refusal(&format!("`who` with the argument `{name}`"), &["bad-arg"]),
            None => answer.granted().map(drop),
        });
    }
}

/// The methods that say that they change nothing, which need no permission.
fn reads(probe: &Probe) -> impl Iterator<Item = Ask> {
    let is_free = |op: &&Operation| {
        op.read_only
            && probe.hello.security.confirmation(&op.name).is_none()
            && probe.config.oversight.offers(&probe.hello, &op.name)
            && !(common::contains(&op.name) || opens_a_stream(&probe.greeting.fields, &op.name))
            && !probe.calls.iter().any(|call| call.action == op.name)
    };
    let ask = |op: &Operation| Some(Ask { args: least_arguments(op, Fields::new()).ok()?, ..Ask::new(&op.name) });
    probe.hello.operations.iter().filter(is_free).filter_map(ask).collect::<Vec<_>>().into_iter()
}

fn judge_call(probe: &Probe, operation: &Operation, answer: &Answer) {
    // Only the device knows which free text, or which combination, makes sense.
    let is_plain = |arg: &Arg| matches!(arg.kind, Kind::Int | Kind::Number | Kind::Bool) || !arg.choices.is_empty();
    let is_judgeable = operation.args.len() < 2 && operation.args.iter().all(is_plain);
    probe.judge(WORKS, &answer.said, || match answer.code().as_deref() {
        None | Some("internal-error") => answer.result().map(drop),
        Some("bad-arg") if is_judgeable => answer.result().map(drop),
        Some(code) => Err(Miss::Unseen(format!("{} was refused as `{code}`.", answer.name()))),
    });
}

/// Each way in which `good` can be made to break the declaration, and how to say it.
fn wrong_arguments(operation: &Operation, good: &Fields) -> Vec<(String, Fields)> {
    let mut all = Vec::new();
    let without = |names: &[String]| good.clone().into_iter().filter(|(name, _)| !names.contains(name)).collect();
    for arg in operation.args.iter().filter(|arg| arg.kind != Kind::Untyped && arg.name != "action").take(MAX_ARGUMENTS)
    {
        let past = |bound: &Option<serde_json::Number>, step: i64| match bound.as_ref()?.as_i64() {
            _ if !matches!(arg.kind, Kind::Int | Kind::Number) => None,
            Some(whole) => whole.checked_add(step).map(Value::from),
            None => Some((bound.as_ref()?.as_f64()? + step as f64).into()),
        };
        let values = [
            ("of a wrong type", Some(if arg.kind == Kind::String { json!({}) } else { json!("wrong") })),
            ("below `min`", past(&arg.min, -1)),
            ("above `max`", past(&arg.max, 1)),
            ("outside `enum`", (arg.kind == Kind::String && !arg.choices.is_empty()).then(|| json!("bmahs-check"))),
        ];
        for (how, value) in values {
            let mut args = good.clone();
            args.extend(value.map(|value| (arg.name.clone(), value)));
            all.push((format!("`{}` {how}", arg.name), args));
        }
        all.push((format!("`{}` missing", arg.name), without(std::slice::from_ref(&arg.name))));
    }
    all.push(("none of `any_of`".into(), without(&operation.any_of)));
    let mut seen = HashSet::new();
    all.retain(|(_, args)| operation.bind(args).is_err() && seen.insert(args.clone()));
    all
}
