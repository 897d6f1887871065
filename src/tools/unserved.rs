//! Tool calls that were cancelled before their turn came, or whose turn came too late.

use std::time::Duration;

use bmahs_gateway::{
    batch::MAX_BATCH,
    failures,
    session::{CallArgs, CallReport},
    text,
};
use bmahs_protocol::{Failure, Fields, GatewayReason, common};
use serde_json::Value;

use super::{
    ToolResult, Toolbox,
    fixed::{self, FixedKind, FixedTool},
};

impl Toolbox {
    /// Refuses a call that has `waited` in its client's queue for longer than a call may wait for its turn.
    pub fn refuse_if_overdue(&self, name: &str, args: Option<&Fields>, waited: Duration) -> Option<ToolResult> {
        if waited <= self.session().config().call_timeout || is_never_too_late(name, args) {
            return None;
        }
        self.record_unserved(name, &args.cloned().into());
        let message = format!(
            "The call waited {} s behind earlier ones, so nothing was sent. Call again if it is still wanted.",
            waited.as_secs()
        );
        let failure = Failure::gateway(GatewayReason::Cancelled, message).retryable(true);
        Some(CallReport::new(&text::cut(name, 80), Err(failure)).into())
    }

    /// Records a call that will never be served, unless its tool only looks at the gateway.
    pub fn record_unserved(&self, name: &str, args: &Value) {
        match fixed::find(name) {
            Some(tool) => self.record_fixed_tool(tool, args),
            None => self.record_device_tool(name, args),
        }
    }

    fn record_device_tool(&self, name: &str, args: &Value) {
        let known = self.session().registry().tool(name).map(|(entry, action)| (entry.id().clone(), action.to_owned()));
        if let Some((device, action)) = known {
            self.record_cancelled(&device, &action, args);
        } else if let Some((device, action)) = name.split_once("__") {
            self.record_cancelled(device, action, args);
        }
    }

    fn record_fixed_tool(&self, tool: &FixedTool, args: &Value) {
        if matches!(tool.kind, FixedKind::Call | FixedKind::Read) {
            self.record_step(tool, args);
        } else if tool.kind == FixedKind::Batch
            && let Some(steps) = args["calls"].as_array()
        {
            for step in steps.iter().take(MAX_BATCH) {
                self.record_step(tool, step);
            }
        } else if tool.is_audited() {
            self.record_cancelled(args["device"].as_str().unwrap_or("*"), tool.action(), &Value::Null);
        }
    }

    fn record_step(&self, tool: &FixedTool, step: &Value) {
        let device = step["device"].as_str().unwrap_or("*");
        let action = step["action"].as_str().unwrap_or(tool.action());
        self.record_cancelled(device, action, &step["args"]);
    }

    fn record_cancelled(&self, device: &str, action: &str, args: &Value) {
        // Arguments that are no object are left out, since a secret in them might not be recognised.
        let args = args.as_object().cloned().unwrap_or_default();
        self.session().record_refusal(device, action, CallArgs::Json(&args), failures::cancelled());
    }
}

/// Returns true for a call that only looks at the gateway, gives a device back, or stops one.
fn is_never_too_late(name: &str, args: Option<&Fields>) -> bool {
    let action = match fixed::find(name) {
        Some(tool) if !tool.is_audited() => return true,
        Some(tool) => args.and_then(|args| args.get("action")?.as_str()).unwrap_or(tool.action()),
        None => name.rsplit("__").next().unwrap_or(name),
    };
    matches!(action, common::RELEASE | "stop")
}

#[cfg(test)]
mod tests {
    use bmahs_protocol::fields;

    use super::*;

    #[test]
    fn only_a_look_a_release_and_a_stop_are_served_however_late() {
        for name in ["bmahs_devices", "bmahs_release", "lock__release", "desk__stop"] {
            assert!(is_never_too_late(name, None), "{name}");
        }
        for name in ["bmahs_batch", "bmahs_call", "bmahs_occupy", "bmahs_rules", "bmahs_stream", "stop__on"] {
            assert!(!is_never_too_late(name, None), "{name}");
        }
        assert!(is_never_too_late("bmahs_call", Some(&fields! { "action": "release" })));
    }
}
