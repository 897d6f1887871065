//! The tool `bmahs_describe`.

use bmahs_device::Context;
use bmahs_gateway::{
    session::{CallArgs, CallReport, CallTarget, Intent, Session},
    text::json_len,
};
use bmahs_protocol::{Arg, Call, Failure, Fields, Operation, Repair, common, fields};
use serde_json::Value;

use super::{args::device_arg, devices};
use crate::config::ToolConfig;

/// A page ends early rather than be cut at 64 KiB.
const PAGE_BYTES: usize = 48_000;

pub(super) fn operation() -> Operation {
    Operation::new("bmahs_describe", "Shows all of a device's actions, endpoints and limits.")
        .arg(device_arg().optional())
        .arg(Arg::string("action", "").optional())
        .arg(devices::offset_arg())
        .read_only()
}

pub(super) async fn call(
    session: &Session,
    config: &ToolConfig,
    call: &Call,
    repairs: &mut Vec<Repair>,
    context: &Context,
) -> Result<CallReport, Failure> {
    let offset = call.optional("offset")?.unwrap_or(0);
    let device = match call.optional::<String>("device")? {
        Some(device) => device,
        None if !config.describe_optional => return Err(Failure::bad_arg("`device` is required.")),
        None => {
            session.settled().await;
            let mut page = devices::first_page(session, devices::name_entry);
            let Some(id) = only_device(&page) else {
                page.insert("note".into(), "Say which `device` to describe. bmahs_devices can search.".into());
                return Ok(CallReport::new(common::DESCRIBE, Ok(page)));
            };
            repairs.push(Repair { arg: "device".into(), from: Value::Null, to: id.into(), note: "the only device" });
            id.to_owned()
        }
    };
    let action = call.optional::<String>("action")?;
    let no_args = Fields::new();
    let target = CallTarget::Named(&device);
    let mut report = session.call(target, common::DESCRIBE, CallArgs::Json(&no_args), Intent::OnlyRead, context).await;
    if let Ok(result) = &mut report.outcome {
        select_operations(result, action.as_deref(), offset)?;
        if let Some(id) = &report.device
            && let Some(name) = session.policy.settings().devices.name(id)
        {
            result.insert("name".into(), name.into());
        }
    }
    Ok(report)
}

/// Returns the id of the device in a page of the device list, if there is no other.
fn only_device(page: &Fields) -> Option<&str> {
    if page["total"] == 1 { page["devices"][0]["id"].as_str() } else { None }
}

/// Cuts the operations in a device's description down to `action`, if that is given, and to one page from `offset` on.
fn select_operations(result: &mut Fields, action: Option<&str>, offset: usize) -> Result<(), Failure> {
    let key = if result.contains_key("ops") { "ops" } else { "operations" };
    let Some(Value::Array(operations)) = result.get_mut(key) else { return Ok(()) };
    if let Some(action) = action {
        operations.retain(|operation| operation["name"] == action);
        if operations.is_empty() {
            return Err(Failure::bad_arg("The device has no such action. Leave `action` out to see them all."));
        }
    }
    operations.drain(..operations.len().min(offset));
    // A page holds at least one, however large that is.
    let shown = count_fitting(operations).max(1);
    if shown < operations.len() {
        let omitted = operations.len() - shown;
        operations.truncate(shown);
        let next_offset = offset + shown;
        let note = format!("{omitted} more actions follow. Pass `offset`: {next_offset}, or name one `action`.");
        result.extend(fields! { "omitted": omitted, "next_offset": next_offset, "note": note });
    }
    Ok(())
}

fn count_fitting(operations: &[Value]) -> usize {
    let mut bytes = 0;
    for (index, operation) in operations.iter().enumerate() {
        bytes += json_len(operation);
        if bytes > PAGE_BYTES {
            return index;
        }
    }
    operations.len()
}
