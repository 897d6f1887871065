//! The tool `bmahs_rules`.

use bmahs_device::Context;
use bmahs_gateway::{
    rules::{NewRule, RuleInfo, Rules},
    session::{CallReport, Session},
    text::{fold, json_len},
};
use bmahs_protocol::{Arg, Call, Failure, Fields, Kind, Operation, Repair, fields};
use bmahs_source::ContextExt;
use serde_json::Value;

use super::batch;
use crate::notify;

/// A model's list ends early rather than be cut at 64 KiB.
const LIST_BYTES: usize = 56_000;

pub(super) fn operation() -> Operation {
    let about = "Saves calls to run later, on a schedule or on a trigger, even after this conversation. Without `when` \
        it saves a scene, for `run`. To alert the user, call device notify, action send, args {text}.";
    let when = "{in:\"20m\"}, {at:\"23:00\"}, {cron:\"0 23 * * *\"}, {device,event}, or \
        {device,reading,above|below|equals,for?}";
    Operation::new("bmahs_rules", about)
        .arg(Arg::string("action", "").choices(["add", "list", "cancel", "run"]))
        .arg(Arg::string("name", "Needed except for list.").optional())
        .arg(Arg::new("when", Kind::Object, when).optional())
        .arg(Arg::new("calls", Kind::Array, "").optional())
}

pub(super) async fn call(
    session: &Session,
    call: &Call,
    repairs: &mut Vec<Repair>,
    context: &Context,
) -> Result<CallReport, Failure> {
    let rules = Rules::of(&session.gateway)?;
    let action: String = call.get("action")?;
    let name: String = call.optional("name")?.unwrap_or_default();
    let when: Fields = call.optional("when")?.unwrap_or_default();
    let has_calls = call.optional::<Vec<Value>>("calls")?.is_some_and(|calls| !calls.is_empty());
    // Running a scene at once is not what a caller wants who gives a time with it.
    if action != "add" && (has_calls || !when.is_empty()) {
        return Err(Failure::bad_arg("`when` and `calls` go only with the action add. Nothing was done."));
    }
    let result = match action.as_str() {
        "add" if !has_calls => return Err(Failure::bad_arg("A rule needs `calls`.")),
        "add" => {
            let calls = batch::read_steps(session, call, repairs)?;
            add(rules, session, NewRule { name, when, calls }, repairs, context).await?
        }
        "cancel" => {
            rules.cancel(session, &name, context).await?;
            fields! { "cancelled": name }
        }
        "run" => return Ok(batch::summarise("rules", rules.run(session, &name, context).await?)),
        _ => list(rules, session, &name, context).await?,
    };
    Ok(CallReport::new("rules", Ok(result)))
}

async fn add(
    rules: &Rules,
    session: &Session,
    new: NewRule,
    repairs: &mut Vec<Repair>,
    context: &Context,
) -> Result<Fields, Failure> {
    let mut added = rules.add(session, new, context).await?;
    repairs.append(&mut added.repairs);
    let lacks_url =
        session.registry().get(notify::ID).is_some_and(|entry| entry.identity().summary == notify::WITHOUT_URL);
    if lacks_url && added.called_devices.iter().any(|id| id == notify::ID) {
        added.notes.push(notify::WITHOUT_URL.to_owned());
    }
    let RuleInfo { name, when, calls, next, .. } = added.rule;
    let mut result = fields! { "added": name, "when": when, "calls": calls };
    if let Some(next) = next {
        result.insert("next".into(), next.into());
    }
    if !added.notes.is_empty() {
        result.insert("note".into(), added.notes.join(" ").into());
    }
    Ok(result)
}

/// Lists the rules whose names contain `query`. Their problems have then been seen.
async fn list(rules: &Rules, session: &Session, query: &str, context: &Context) -> Result<Fields, Failure> {
    let mut list = rules.list(session, context).await?;
    let query = fold(query);
    list.rules.retain(|rule| fold(&rule.name).contains(&query));
    list.rules.sort_by_key(|rule| rule.problem.is_none());
    let total = list.rules.len();
    if !context.scope().is_operator {
        let mut bytes = 0;
        list.rules.retain(|rule| {
            bytes += json_len(rule) + 1;
            bytes <= LIST_BYTES
        });
    }
    if let Err(failure) = rules.mark_seen(session, &list.rules).await {
        tracing::warn!("{}", failure.message);
    }
    let mut result = fields! { "rules": list.rules };
    if list.rules.len() < total {
        let note = format!("{} of {total} are shown. Give part of a `name` to find others.", list.rules.len());
        result.insert("note".into(), note.into());
    }
    if !list.damaged.is_empty() {
        result.insert("damaged".into(), list.damaged.into());
    }
    Ok(result)
}
