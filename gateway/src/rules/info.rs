//! A rule as it is shown. Nothing here holds a secret.

use bmahs_source::Actor;
use jiff::tz::TimeZone;
use serde::Serialize;

use super::{
    clock,
    rule::{Rule, Run, RunOutcome, StoredCall, When},
    schedule::Now,
};
use crate::text;

/// Further calls of a rule are only counted.
const MAX_SHOWN_CALLS: usize = 12;
const MAX_ARGS_BYTES: usize = 200;

#[derive(Clone, Debug, Serialize)]
pub struct RuleInfo {
    pub name: String,
    /// This says in words when it runs.
    pub when: String,
    /// If a reading triggers the rule, these are the id of its device and its name.
    #[serde(skip)]
    pub watched: Option<(String, String)>,
    /// This has a line for each call.
    pub calls: Vec<String>,
    pub maker: String,
    /// This has the names by which a person knows the maker.
    #[serde(skip)]
    pub made_by: Actor,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub next: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub last: Option<RunInfo>,
    /// This is the latest run that went wrong, if nobody has seen it yet.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub problem: Option<RunInfo>,
    #[serde(rename = "off", skip_serializing_if = "std::ops::Not::not")]
    pub is_off: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct RunInfo {
    pub at: String,
    pub outcome: RunOutcome,
    #[serde(skip_serializing_if = "String::is_empty")]
    pub why: String,
}

#[derive(Clone, Debug, Default, Serialize)]
pub struct RuleList {
    /// These are in the order in which they were added.
    pub rules: Vec<RuleInfo>,
    /// This has a sentence for each stored rule that cannot be read.
    pub damaged: Vec<String>,
}

impl RuleInfo {
    pub(super) fn new(rule: &Rule, now: &Now) -> Self {
        let mut calls: Vec<_> = rule.calls.iter().take(MAX_SHOWN_CALLS).map(describe_call).collect();
        if rule.calls.len() > MAX_SHOWN_CALLS {
            calls.push(format!("and {} more", rule.calls.len() - MAX_SHOWN_CALLS));
        }
        let watched = match &rule.when {
            When::Reading(trigger) => Some((trigger.device.to_string(), trigger.reading.clone())),
            _ => None,
        };
        Self {
            name: rule.name.clone(),
            when: rule.when.describe(&now.zone),
            watched,
            calls,
            maker: rule.maker.agent_id.clone(),
            made_by: Actor { agent_id: rule.maker.agent_id.clone(), ..rule.maker.actor.clone() },
            next: rule.next_run(&now.moment).map(|next| clock::show(next, &now.zone)),
            last: rule.state.last.as_ref().map(|run| RunInfo::new(run, &now.zone)),
            problem: rule.state.unseen.as_ref().map(|run| RunInfo::new(run, &now.zone)),
            is_off: rule.state.is_off,
        }
    }
}

impl RunInfo {
    pub(super) fn new(run: &Run, zone: &TimeZone) -> Self {
        Self { at: clock::show(run.at, zone), outcome: run.outcome, why: run.why.clone() }
    }
}

fn describe_call(call: &StoredCall) -> String {
    let mut line = format!("{} {}", call.device, call.action);
    if !call.args.is_empty() {
        line += " ";
        line += &text::brief(&text::json(call.shown_args(), false), MAX_ARGS_BYTES);
    }
    text::plain(&line).into_owned()
}
