//! `bmahs_describe`.

use bmahs_device::Context;
use bmahs_protocol::{Call, Failure, Fields, Repair, common, fields};
use serde_json::Value;

use super::{
    Filter,
    devices::{self, PAGE},
};
use crate::{
    config::ToolConfig,
    session::{Args, Intent, Report, Session, Target},
    text::json_len,
};

/// A page ends early rather than be cut at 64 KiB.
const OPERATIONS_BYTES: usize = 48_000;

pub(super) async fn call(
    session: &Session,
    config: &ToolConfig,
    call: &Call,
    repairs: &mut Vec<Repair>,
    context: &Context,
) -> Result<Report, Failure> {
    let offset = call.optional("offset")?.unwrap_or(0);
    let device = match call.optional::<String>("device")? {
        Some(device) => device,
        None if !config.describe_optional => return Err(Failure::bad_arg("`device` is required.")),
        None => {
            session.settled().await;
            let mut all = devices::page(session, &Filter::default(), 0, PAGE, devices::name_entry);
            let Some(only) = all["devices"][0]["id"].as_str().filter(|_| all["total"] == 1) else {
                all.insert("note".into(), "Say which `device` to describe. bmahs_devices can search.".into());
                return Ok(Report::new(common::DESCRIBE, Ok(all)));
            };
            repairs.push(Repair { arg: "device".into(), from: Value::Null, to: only.into(), note: "the only device" });
            only.to_owned()
        }
    };
    let only = call.optional::<String>("action")?;
    let mut report = session
        .call(Target::Named(&device), common::DESCRIBE, Args::Json(&Fields::new()), Intent::OnlyRead, context)
        .await;
    let Ok(result) = &mut report.outcome else { return Ok(report) };
    let key = if result.contains_key("ops") { "ops" } else { "operations" };
    let Some(Value::Array(operations)) = result.get_mut(key) else { return Ok(report) };
    operations.retain(|operation| only.as_ref().is_none_or(|only| operation["name"] == **only));
    if only.is_some() && operations.is_empty() {
        return Err(Failure::bad_arg("The device has no such action. Leave `action` out to see them all."));
    }
    operations.drain(..operations.len().min(offset));
    let mut bytes = 0;
    let fitting = operations.iter().take_while(|operation| {
        bytes += json_len(operation);
        bytes <= OPERATIONS_BYTES
    });
    let shown = fitting.count().max(1);
    if shown < operations.len() {
        let omitted = operations.split_off(shown).len();
        let note = format!("{omitted} more actions follow. Pass `offset`: {}, or name one `action`.", offset + shown);
        result.extend(fields! { "omitted": omitted, "next_offset": offset + shown, "note": note });
    }
    Ok(report)
}
