//! The tool `bmahs_audit`.

use bmahs_gateway::{
    failures,
    session::{CallReport, Session},
};
use bmahs_protocol::{Arg, Call, Failure, GatewayReason, Operation, fields};
use bmahs_source::clock::Time;
use jiff::Timestamp;
use serde_json::Value;

const DEFAULT_LIMIT: usize = 20;

pub(super) fn operation() -> Operation {
    Operation::new("bmahs_audit", "Lists your own recent calls and how each ended.")
        .arg(Arg::string("device", "An id.").optional())
        .arg(Arg::int("limit", "").range(1..=200).defaults_to(DEFAULT_LIMIT))
        .read_only()
}

pub(super) async fn call(session: &Session, call: &Call) -> Result<CallReport, Failure> {
    let device = call.optional::<String>("device")?;
    let limit = call.optional("limit")?.unwrap_or(DEFAULT_LIMIT);
    let (mut records, damaged_lines) = match session.recent_calls(device.as_deref(), limit).await {
        Some(Ok(found)) => found,
        Some(Err(error)) => return Err(failures::own("internal", format!("The audit trail cannot be read: {error}."))),
        None => return Err(Failure::gateway(GatewayReason::Policy, "The operator keeps no audit trail.")),
    };
    for record in &mut records {
        record.retain(|key, _| !matches!(key.as_str(), "v" | "owner" | "token_name" | "client_name" | "call"));
        // The trail keeps UTC, and results show local time.
        if let Some(Value::String(time)) = record.get_mut("time")
            && let Ok(timestamp) = time.parse::<Timestamp>()
        {
            *time = Time::from(timestamp.as_millisecond()).to_local_string();
        }
    }
    let mut result = fields! { "count": records.len(), "calls": records };
    if damaged_lines > 0 {
        result.insert("damaged_lines".into(), damaged_lines.into());
    }
    Ok(CallReport::new("audit", Ok(result)))
}
