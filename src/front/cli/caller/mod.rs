//! What a command works through: this user's gateway, which may be in this process, or with `--gateway` a shared one.

mod local;
mod remote;
mod tool_client;

use std::{error::Error, process::ExitCode};

use bmahs_device::{Context, Progress, async_trait};
use bmahs_gateway::{manage::DeviceRequest, session::CallArgs};
use bmahs_protocol::{Failure, Fields, Hello};
use serde_json::Value;

use self::{local::LocalCaller, remote::RemoteCaller};
use super::{CommandEnv, INTERRUPTED, output};
pub use crate::front::command::CallerOptions;
use crate::front::{command::CANCEL_TIMEOUT, stall};

#[async_trait(?Send)]
pub trait Caller {
    fn context(&self, progress: Progress) -> Context;

    /// Runs one action. The result is in the form that a model gets, and has `token` if a lease was kept.
    async fn call(&self, device: &str, action: &str, args: CallArgs<'_>, context: &Context) -> Fields;

    /// Calls one of the tools that a model has. Only a gateway that `--gateway` names cuts the result.
    async fn tool(&self, name: &str, args: Fields, context: &Context) -> Fields;

    /// Makes a request that only the operator may make. With `--gateway` that takes an operator's token.
    async fn manage(&self, request: DeviceRequest, context: &Context) -> Fields;

    /// Returns the device's hello. It has only the operations that we may call, and marks those that only read.
    async fn describe(&self, device: &str, context: &Context) -> Result<Hello, Failure>;

    /// Finishes when no further device is to be expected. On a network that is never.
    async fn wait_for_discovery(&self);

    /// Lists the devices of these `types`, which commas separate.
    async fn devices(&self, types: &str, reads_values: bool) -> Result<Vec<Fields>, Failure>;

    /// Returns what has happened after `cursor` to devices of these types and names. It waits a while if nothing has.
    async fn events(&self, types: &str, devices: &[String], cursor: &str) -> Result<EventBatch, Failure>;

    /// Gives back the leases that were not kept.
    async fn close(&self);
}

pub struct EventBatch {
    pub events: Vec<Fields>,
    /// The next batch begins after this.
    pub cursor: String,
}

impl EventBatch {
    fn from_result(mut result: Fields) -> Self {
        let cursor = result.get("cursor").and_then(Value::as_str).unwrap_or_default().to_owned();
        Self { events: take_objects(&mut result, "events"), cursor }
    }
}

impl CommandEnv {
    pub(super) async fn caller(mut self, options: CallerOptions) -> Result<Box<dyn Caller>, Box<dyn Error>> {
        Ok(match self.gateway.take() {
            Some(url) => Box::new(RemoteCaller::new(url, &self.front, options)?),
            None => Box::new(LocalCaller::new(self, options).await?),
        })
    }

    /// Joins the running gateway, if there is one with these settings. It starts none.
    #[cfg(feature = "ble")]
    pub(super) async fn running_caller(&self) -> Option<Box<dyn Caller>> {
        let remote = self.join_running_gateway(super::AGENT, Some(CallerOptions::default())).await?;
        Some(Box::new(LocalCaller::Joined(tool_client::ToolClient::local(remote))))
    }
}

impl dyn Caller {
    /// Runs `work` and shows its progress, until it is done or `stop` finishes. Then it closes the caller.
    pub async fn run_and_close(
        &self,
        stop: impl Future<Output = ()>,
        work: impl AsyncFnOnce(&Context) -> ExitCode,
    ) -> ExitCode {
        let (progress, messages) = Progress::channel();
        let context = self.context(progress);
        let mut working = Box::pin(stall::guard(work(&context)));
        let exit = tokio::select! {
            exit = &mut working => exit,
            never = output::show_progress(messages) => never,
            () = stop => {
                context.cancel.cancel();
                let _ = tokio::time::timeout(CANCEL_TIMEOUT, &mut working).await;
                ExitCode::from(INTERRUPTED)
            }
        };
        drop(working);
        self.close().await;
        exit
    }
}

pub fn is_ok(result: &Fields) -> bool {
    result.get("ok") == Some(&Value::Bool(true))
}

pub fn take_objects(result: &mut Fields, key: &str) -> Vec<Fields> {
    let list = result.shift_remove(key).unwrap_or_default();
    serde_json::from_value(list).unwrap_or_default()
}
