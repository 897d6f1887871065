//! The rules, as the page lists, runs and cancels them.

use axum::{Json, response::Response};
use bmahs_device::{Context, Progress};
use bmahs_gateway::{
    look,
    rules::{RuleInfo, Rules},
    session::{CallReport, Session},
};
use bmahs_protocol::{Failure, Fields, fields, fold};
use serde::Deserialize;
use serde_json::{Value, json};

use super::{
    agents::describe_actor,
    calls::{cancel_on_hang_up, check_in_time, respond},
    logins::Operator,
};
use crate::tools::{history::state_meaning, summarise_batch};

#[derive(Deserialize)]
#[serde(tag = "action", rename_all = "snake_case", deny_unknown_fields)]
pub(super) enum RulesRequest {
    List,
    /// `once` and `view_time` mark the request, as they do a call.
    Run {
        name: String,
        /// The page has shown these calls. An agent may have replaced the rule since.
        calls: Vec<String>,
        once: String,
        view_time: Option<i64>,
    },
    Cancel {
        name: String,
    },
    /// The person has seen this rule's problem.
    Dismiss {
        name: String,
    },
}

pub(super) async fn serve(operator: Operator, Json(request): Json<RulesRequest>) -> Response {
    cancel_on_hang_up(operator.owner.session.context(Progress::default()), |context| async move {
        let report = carry_out(&operator, request, &context).await;
        respond(report.unwrap_or_else(|failure| CallReport::new("rules", Err(failure))))
    })
    .await
}

/// Returns true if a rule has gone wrong, and nobody has seen that yet.
pub(super) async fn has_problems(session: &Session) -> bool {
    match Rules::of(&session.gateway) {
        Ok(rules) => !rules.problems(session).await.is_empty(),
        Err(_) => false,
    }
}

async fn carry_out(operator: &Operator, request: RulesRequest, context: &Context) -> Result<CallReport, Failure> {
    let session = &operator.owner.session;
    let rules = Rules::of(&session.gateway)?;
    let mut result = Fields::new();
    match request {
        RulesRequest::List => {
            let list = rules.list(session, context).await?;
            let described: Vec<_> = list.rules.iter().map(|rule| describe_rule(session, rule)).collect();
            result =
                fields! { "names": device_names(session, &list.rules), "rules": described, "damaged": list.damaged };
        }
        RulesRequest::Run { name, calls, once, view_time } => {
            operator.recent_calls.lock().admit(&once)?;
            check_in_time(view_time)?;
            let list = rules.list(session, context).await?;
            if list.rules.iter().any(|rule| fold(&rule.name) == fold(&name) && rule.calls != calls) {
                return Err(Failure::bad_arg(
                    "This rule has just been replaced, so nothing was sent. Look at it again.",
                ));
            }
            return Ok(summarise_batch("rules", rules.run(session, &name, context).await?));
        }
        RulesRequest::Cancel { name } => rules.cancel(session, &name, context).await?,
        RulesRequest::Dismiss { name } => {
            let mut seen = rules.list(session, context).await?.rules;
            seen.retain(|rule| rule.name == name);
            rules.mark_seen(session, &seen).await?;
        }
    }
    Ok(CallReport::new("rules", Ok(result)))
}

fn describe_rule(session: &Session, rule: &RuleInfo) -> Value {
    let mut described = json!(rule);
    described["maker"] = describe_actor(&rule.made_by);
    if let Some((device, reading)) = &rule.watched {
        described["reading"] = describe_reading(session, device, reading).into();
    }
    described
}

/// Returns what the page needs to put a value of a reading into words.
fn describe_reading(session: &Session, device: &str, name: &str) -> Fields {
    if !session.registry().get(device).is_some_and(|entry| look::may_see_values(session, entry)) {
        return Fields::new();
    }
    let unit = session.gateway.directory.values.with(device, |values| Some(values.get(name)?.unit().to_owned()));
    let meaning = |state: bool| state_meaning(session, device, name, &state.into());
    fields! { "unit": unit, "true_means": meaning(true), "false_means": meaning(false) }
}

/// Returns the name of each device whose id is a word in the rules' descriptions.
fn device_names(session: &Session, rules: &[RuleInfo]) -> Fields {
    let lines = rules.iter().flat_map(|rule| rule.calls.iter().chain([&rule.when]));
    let mut names = Fields::new();
    for word in lines.flat_map(|line| line.split(' ')) {
        let mut name = session.shown_name(word);
        if let Some(device) = session.gateway.directory.handle(word) {
            device.secrets().hide_in_text(&mut name);
        }
        if !name.is_empty() {
            names.insert(word.into(), name.into());
        }
    }
    names
}
