//! The audit records of tool calls that were cancelled before their turn came.

use serde_json::Value;

use super::{Toolbox, fixed};
use crate::{batch::MAX_BATCH, failures, session::Args};

impl Toolbox {
    /// Records a call that will never be served, unless its tool only looks at the gateway.
    pub fn record_unserved(&self, name: &str, args: &Value) {
        let Some(tool) = fixed::find(name) else {
            let known = self
                .session
                .gateway
                .registry()
                .tool(name)
                .map(|(entry, action)| (entry.id().clone(), action.to_owned()));
            if let Some((device, action)) = known {
                self.record_cancelled(&device, &action, args);
            } else if let Some((device, action)) = name.split_once("__") {
                self.record_cancelled(device, action, args);
            }
            return;
        };
        match (name.trim_start_matches("bmahs_"), args["calls"].as_array()) {
            (verb @ ("call" | "read"), _) => self.record_step(args, verb),
            ("batch", Some(steps)) => {
                for step in steps.iter().take(MAX_BATCH) {
                    self.record_step(step, "batch");
                }
            }
            _ if tool.is_read_only() => {}
            (verb, _) => self.record_cancelled(args["device"].as_str().unwrap_or("*"), verb, &Value::Null),
        }
    }

    fn record_step(&self, step: &Value, verb: &str) {
        let device = step["device"].as_str().unwrap_or("*");
        self.record_cancelled(device, step["action"].as_str().unwrap_or(verb), &step["args"]);
    }

    /// Arguments that are no object are left out, since a secret in them might not be recognised.
    fn record_cancelled(&self, device: &str, action: &str, args: &Value) {
        let args = args.as_object().cloned().unwrap_or_default();
        self.session.record_refusal(device, action, Args::Json(&args), failures::cancelled());
    }
}
