//! What every `ble` subcommand does: call the adapter, here or on a shared gateway, and print what came of it.

use std::process::ExitCode;

use bmahs_ble::ADAPTER_ID;
use bmahs_ble_workbench::{
    blea::parsed::Status,
    problem::{Problem, Reason},
};
use bmahs_device::{Context, Progress, stop_signal};
use bmahs_gateway::{session::CallArgs, text};
use bmahs_protocol::{Code, Failure, Fields, fields};
use serde::de::DeserializeOwned;
use serde_json::Value;
use tempfile::TempPath;

use super::show;
use crate::front::cli::{
    CommandEnv, Exit,
    caller::{Caller, CallerOptions, is_ok},
    output,
};

/// A front has what every subcommand needs: where to find the adapter, and how to print.
pub struct Front {
    pub env: CommandEnv,
    pub format: Format,
    pub options: CallerOptions,
    /// These copies of pipes are deleted when the command ends.
    pub copies: Vec<TempPath>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Format {
    Text,
    Json,
    Lines,
}

/// An adapter makes calls to the device `ble`.
pub struct Adapter<'a> {
    caller: &'a dyn Caller,
    pub context: Context,
}

/// These flags say which peripheral, and how long it may take.
#[derive(clap::Args)]
pub struct PeripheralFlags {
    /// The peripheral: id:ADDRESS, name:NAME, or either without its prefix
    #[arg(long, value_name = "SELECTOR")]
    pub device: String,
    /// For each search, connection and request, and not for the whole command [default: 10]
    #[arg(long, value_name = "SECONDS", allow_negative_numbers = true)]
    pub timeout: Option<f64>,
}

impl Front {
    pub fn new(env: CommandEnv, format: Format) -> Self {
        Self {
            env,
            format,
            options: CallerOptions { needs_own_id: true, ..CallerOptions::default() },
            copies: Vec::new(),
        }
    }

    /// Runs one operation. `show` prints its result for a person.
    pub async fn call<T: DeserializeOwned>(self, action: &str, args: Fields, show: impl FnOnce(T)) -> Exit {
        self.work(async |adapter| adapter.call(action, args).await, show).await
    }

    /// Runs whatever operations `work` calls, as one owner, and prints the result that it gives.
    pub async fn work<T: DeserializeOwned>(
        self,
        work: impl AsyncFnOnce(&Adapter) -> Value,
        show: impl FnOnce(T),
    ) -> Exit {
        let Self { env, format, options, copies: _copies } = self;
        let stop = stop_signal()?;
        let caller = env.caller(options).await?;
        let exit = caller.run_and_close(stop, async |context| {
            let progress = if format == Format::Text { context.progress.clone() } else { Progress::default() };
            let adapter = Adapter { caller: &*caller, context: Context { progress, ..context.clone() } };
            format.finish(&work(&adapter).await, show)
        });
        Ok(exit.await)
    }
}

impl Adapter<'_> {
    /// Returns the result as BLEA would give it, be it a success or a failure. Arguments that are null are left out.
    pub async fn call(&self, action: &str, mut args: Fields) -> Value {
        args.retain(|_, value| !value.is_null());
        let report = self.caller.call(ADAPTER_ID, action, CallArgs::Json(&args), &self.context).await;
        unwrapped(action, report).into()
    }
}

impl Format {
    /// With `--jsonl`, prints one thing that has happened. Returns false if nobody reads any more.
    pub fn event(self, kind: &str, event: &Value) -> bool {
        if self != Self::Lines {
            return true;
        }
        let mut line = fields! { "type": kind };
        line.extend(event.as_object().cloned().unwrap_or_default());
        output::line(text::json(&line, false))
    }

    /// Prints a result, and gives its exit status. `show` also gets a result that failed but has something to show.
    pub fn finish<T: DeserializeOwned>(self, result: &Value, show: impl FnOnce(T)) -> ExitCode {
        let status = Status::of(result);
        let is_result = status.operation.is_some();
        match self {
            Self::Lines if is_result => _ = self.event("result", result),
            Self::Lines | Self::Json => _ = output::line(text::json(result, false)),
            Self::Text => {
                if is_result {
                    show::parsed(result, show);
                }
                show::failure(status.error.as_deref().unwrap_or(&status));
            }
        }
        status.exit_code.map_or(ExitCode::FAILURE, ExitCode::from)
    }
}

impl PeripheralFlags {
    /// Returns the arguments for these flags, and then `more`.
    pub fn args(&self, more: Fields) -> Fields {
        let mut args = fields! { "peripheral": self.device, "timeout": self.timeout, "full": true };
        args.extend(more);
        args
    }
}

/// Takes off what the gateway puts around a device's result.
fn unwrapped(action: &str, mut report: Fields) -> Fields {
    let succeeded = is_ok(&report);
    let was_truncated = report.shift_remove("truncated").is_some_and(|note| !note.is_null());
    for key in ["ok", "action", "device", "coerced"] {
        report.shift_remove(key);
    }
    if succeeded && was_truncated {
        let message = "It was done, but its result is too long to pass through the gateway. Ask for less at a time.";
        return Problem::new(Reason::UnexpectedError, message).to_fields();
    }
    if succeeded {
        let mut result = fields! { "ok": true, "operation": action };
        for (key, value) in report {
            // The gateway puts this prefix on a key of the result that it uses itself.
            result.insert(key.strip_prefix("result_").unwrap_or(&key).to_owned(), value);
        }
        result.entry("exit_code").or_insert(0.into());
        return result;
    }
    let code = report.shift_remove("code").unwrap_or_default();
    let error = report.shift_remove("error").unwrap_or_default();
    let result = report.shift_remove("result");
    report.shift_remove("retryable");
    if was_truncated {
        // What is left of a result that was cut is not in BLEA's shape, but the failure around it is whole.
        report.insert("truncated".into(), true.into());
    } else if let Some(Value::Object(result)) = result {
        return result;
    }
    let failure = Failure::new(Code::from_name(code.as_str().unwrap_or_default()), error.as_str().unwrap_or_default());
    Problem::from(Failure { extra: Box::new(report), ..failure }).to_fields()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_failure_whose_result_was_cut_keeps_its_reason_and_its_doubt() {
        let report = fields! {
            "ok": false,
            "code": "outcome-unknown",
            "error": "The link fell.",
            "reason": "timeout",
            "exit_code": 5,
            "result": { "steps": [] },
            "truncated": "Some of it was left out.",
        };
        let error = unwrapped("run", report);
        assert_eq!([&error["reason"], &error["message"]], ["timeout", "The link fell."]);
        assert_eq!(error["exit_code"], 5);
        assert_eq!(error["details"], serde_json::json!({ "truncated": true, "outcome_unknown": true }));
    }
}
