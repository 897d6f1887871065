//! All that is stored, as the rows that `history --csv` and `--json` print. This tool is the operator's, and unlisted.

use std::ops::Range;

use bmahs_device::Context;
use bmahs_gateway::{
    failures,
    history::{Cause, Caveat, DeviceEntry, Period, Query, SeriesName},
    session::{CallReport, Session},
};
use bmahs_protocol::{Arg, Call, Failure, Fields, Operation, fields};
use bmahs_source::{ContextExt, clock::Time};
use serde_json::Value;

use super::{
    requested_span, select,
    show::{actor_fields, number, period_time, qualifiers},
};

pub const EXPORT_TOOL: &str = "bmahs_history_export";
/// A row has some of these keys.
pub const COLUMNS: [&str; 19] = [
    "time",
    "device",
    "device_name",
    "kind",
    "name",
    "value",
    "unit",
    "min",
    "max",
    "seconds",
    "by",
    "calls_itself",
    "rule",
    "agent_id",
    "outcome",
    "changed_sometime_after",
    "first_seen",
    "may_have_been_so_already",
    "earlier_not_kept",
];

pub fn operation() -> Operation {
    let mut operation = super::operation().arg(Arg::string("after", "The `cursor` of the result before.").optional());
    operation.name = EXPORT_TOOL.into();
    operation
}

/// Returns the rows of one device, since those of a whole house would fill the memory. The last result has no `cursor`.
pub async fn call(session: &Session, call: &Call, context: &Context) -> Result<CallReport, Failure> {
    if !context.scope().is_operator {
        return Err(failures::forbidden(EXPORT_TOOL));
    }
    let span = span(call)?;
    let selection = select::devices(session, call, context).await?;
    let after = call.optional::<String>("after")?.unwrap_or_default();
    let Some((id, device_name)) = selection.names.iter().find(|(id, _)| ***id > *after) else {
        return Ok(CallReport::new("history", Ok(Fields::new())));
    };
    let query = Query { devices: vec![id.clone()], span: span.clone(), reading: call.optional("reading")? };
    let (export, caveats) = session.gateway.directory.history.export(query).await?;

    let mut rows = Vec::new();
    let mut add_row = |time: String, rest: Fields| {
        let mut row = fields! { "time": time, "device": id, "device_name": device_name };
        row.extend(rest);
        rows.push(Value::Object(row));
    };
    for entry in &export.entries {
        add_row(entry.entry.at.to_local_string(), entry_fields(entry));
    }
    for (_, spell) in &export.watched {
        let seconds = spell.end.saturating_sub(spell.start) / 1000;
        add_row(Time::from(spell.start).to_local_string(), fields! { "kind": "watched", "seconds": seconds });
    }
    for (_, name, periods) in &export.series {
        for period in periods {
            add_row(period_time(period.start), period_fields(name, period));
        }
    }
    let mut result = fields! { "cursor": id, "notes": Caveat::sentences(&caveats, span.start.into()) };
    result.insert("rows".into(), rows.into());
    Ok(CallReport::new("history", Ok(result)))
}

/// Returns the span that was asked for, which by default is all time.
fn span(call: &Call) -> Result<Range<i64>, Failure> {
    let requested = requested_span(call)?;
    let start = if call.args().contains_key("since") { requested.start } else { 0 };
    let end = if call.args().contains_key("until") { requested.end } else { i64::MAX };
    Ok(start..end)
}

fn period_fields(name: &SeriesName, period: &Period) -> Fields {
    let mut fields = fields! { "kind": "number", "name": name.name, "value": number(period.summary.mean) };
    if !name.unit.is_empty() {
        fields.insert("unit".into(), name.unit.clone().into());
    }
    fields.extend(
        fields! { "min": number(period.summary.min), "max": number(period.summary.max), "seconds": period.width },
    );
    fields
}

fn entry_fields(stored: &DeviceEntry) -> Fields {
    let DeviceEntry { topic, entry, .. } = stored;
    let value: Value = serde_json::from_str(&entry.value).unwrap_or_default();
    let mut fields = fields! { "kind": topic.kind.name(), "name": topic.name, "value": value };
    if let Cause::Actor(actor) = &entry.cause {
        fields.extend(actor_fields(actor));
        fields.insert("agent_id".into(), actor.agent_id.clone().into());
    }
    fields.extend(qualifiers(entry));
    fields
}
