//! What a command works through: a gateway in this process, or with `--gateway` a shared one.

mod local;
mod remote;

use std::{error::Error, process::ExitCode, time::Duration};

use bmahs_device::{Context, Progress, async_trait};
use bmahs_protocol::{Failure, Fields, Hello, Token};

use super::{INTERRUPTED, Setup, output};
use crate::{front::stall, session::Args};

/// For an interrupted call to say whether it had been sent.
const LAST_WORDS: Duration = Duration::from_millis(500);

#[async_trait(?Send)]
pub trait Caller {
    fn context(&self, progress: Progress) -> Context;

    /// Runs one action. The result is in the form that a model gets, and has `token` if a lease was kept.
    async fn call(&self, device: &str, action: &str, args: Args<'_>, context: &Context) -> Fields;

    /// The device's hello, with only the operations that we may call, and with those marked that only read.
    async fn menu(&self, device: &str, context: &Context) -> Result<Hello, Failure>;

    /// Finishes when no further device is to be expected. On a network that is never.
    async fn listen(&self);

    /// The devices of these types, which commas separate.
    async fn devices(&self, kinds: &str) -> Result<Vec<Fields>, Failure>;

    /// What has happened after `cursor` to devices of these types and names, and the next cursor. It waits a while for some.
    async fn events(&self, kinds: &str, devices: &[String], cursor: &str) -> Result<(Vec<Fields>, String), Failure>;

    /// Gives back the leases that were not kept.
    async fn close(&self);
}

/// How a command's calls treat leases.
#[derive(Default)]
pub struct Hold {
    pub ttl: Option<u32>,
    /// Seconds to wait for a device that someone else holds.
    pub wait: u32,
    pub timeout: Option<Duration>,
    /// Whether a lease outlasts the command.
    pub keep: bool,
    /// What an earlier command printed when it kept one.
    pub token: Option<Token>,
    /// How long a device that is not known yet may take to turn up.
    pub search: Duration,
}

impl Setup {
    pub(super) fn caller(mut self, hold: Hold) -> Result<Box<dyn Caller>, Box<dyn Error>> {
        Ok(match self.gateway.take() {
            Some(url) => Box::new(remote::Shared::new(url, &self.front, hold)?),
            None => Box::new(local::Local::start(self, hold)?),
        })
    }
}

impl dyn Caller {
    /// Runs `work`, noting its progress, until it is done or `stop` finishes. Then closes.
    pub async fn attend(
        &self,
        stop: impl Future<Output = ()>,
        work: impl AsyncFnOnce(&Context) -> ExitCode,
    ) -> ExitCode {
        let (progress, messages) = Progress::channel();
        let context = self.context(progress);
        let mut working = Box::pin(stall::guard(work(&context)));
        let exit = tokio::select! {
            exit = &mut working => exit,
            never = output::narrate(messages) => never,
            () = stop => {
                context.cancel.cancel();
                let _ = tokio::time::timeout(LAST_WORDS, &mut working).await;
                ExitCode::from(INTERRUPTED)
            }
        };
        drop(working);
        self.close().await;
        exit
    }
}

pub fn is_ok(result: &Fields) -> bool {
    result.get("ok") == Some(&true.into())
}
