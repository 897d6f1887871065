//! Telling a model that repeats a failing call to stop. It never blocks the call.

use bmahs_protocol::{Fields, GatewayReason};
use serde_json::Value;

use super::Answer;

#[derive(Default)]
pub(super) struct Guard {
    /// The tool, arguments and code of the latest call, if that failed.
    last: Option<(String, Fields, Value)>,
    count: u32,
}

impl Guard {
    pub fn review(&mut self, tool: &str, args: &Fields, answer: &mut Answer, stop_at: u32) {
        if answer.is_ok() {
            self.last = None;
            return;
        }
        // With some clients that is only the first half of a call, which comes again with the person's answer.
        if answer.reason == Some(GatewayReason::Approval) {
            return;
        }
        let fields = &mut answer.fields;
        let failure = (tool.to_owned(), args.clone(), fields.get("code").cloned().unwrap_or_default());
        self.count = if self.last.as_ref() == Some(&failure) { self.count + 1 } else { 1 };
        self.last = Some(failure);
        if self.count < 2 {
            return;
        }
        // The cause stays, since it may say that the device has acted.
        let (count, cause) = (self.count, fields.get("error").and_then(Value::as_str).unwrap_or_default());
        let (error, key, value) = if count >= stop_at {
            (
                format!("Stop: this same call has failed {count} times in a row. Tell the user. {cause}"),
                "directive",
                "stop",
            )
        } else {
            let hint = "Change the arguments, or check the device with bmahs_describe.";
            (format!("This same call has failed {count} times in a row. {cause}"), "hint", hint)
        };
        fields.extend([
            ("error".into(), error.into()),
            ("repeat_count".into(), count.into()),
            (key.into(), value.into()),
        ]);
    }
}
