//! Telling a model that repeats a failing call to stop. This never blocks the call.

use bmahs_protocol::{Fields, GatewayReason, fields};
use serde_json::Value;

use super::ToolResult;

#[derive(Default)]
pub(super) struct LoopGuard {
    /// This is the latest call, if that failed.
    last_failure: Option<FailedCall>,
    /// It has failed this many times in a row.
    count: u32,
}

#[derive(PartialEq)]
struct FailedCall {
    tool: String,
    args: Fields,
    code: Value,
}

impl LoopGuard {
    /// Counts a call's result. If it is a repeated failure, adds a hint to it, or from `stop_at` on an order to stop.
    pub fn warn_if_repeated(&mut self, tool: &str, args: &Fields, result: &mut ToolResult, stop_at: u32) {
        if result.is_ok() {
            self.last_failure = None;
            return;
        }
        // With some clients that is only the first half of a call, which comes again with the person's answer.
        if result.reason == Some(GatewayReason::Approval) {
            return;
        }
        let code = result.fields.get("code").cloned().unwrap_or_default();
        let failure = FailedCall { tool: tool.to_owned(), args: args.clone(), code };
        if self.last_failure.as_ref() != Some(&failure) {
            self.last_failure = Some(failure);
            self.count = 1;
            return;
        }
        self.count += 1;

        let count = self.count;
        // The cause stays in the message, since it may say that the device has acted.
        let cause = result.fields.get("error").and_then(Value::as_str).unwrap_or_default();
        let warning = if count >= stop_at {
            let error = format!("Stop: this same call has failed {count} times in a row. Tell the user. {cause}");
            fields! { "error": error, "repeat_count": count, "directive": "stop" }
        } else {
            let error = format!("This same call has failed {count} times in a row. {cause}");
            let hint = "Change the arguments, or check the device with bmahs_describe.";
            fields! { "error": error, "repeat_count": count, "hint": hint }
        };
        result.fields.extend(warning);
    }
}
