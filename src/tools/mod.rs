//! A session as tools: the fixed ones, and one for each operation of each device.

mod batch;
mod describe;
mod devices;
mod fixed;
mod guard;
mod questions;
mod schema;
mod shelf;
mod stream;
mod unserved;
mod wait;

use std::{sync::Arc, time::Duration};

use bmahs_device::Context;
use bmahs_protocol::{Failure, Fields, GatewayReason};
pub(crate) use devices::{Filter, describe_entry};
pub use fixed::INSTRUCTIONS;
use parking_lot::Mutex;
pub(crate) use schema::argument_notes;

use crate::{
    config::ToolConfig,
    session::{Args, Intent, Picture, Report, Session, Target},
};

/// Devices come in crowds, and a client answers each notice by listing again.
const NOTICE_GAP: Duration = Duration::from_millis(100);

pub struct Toolbox {
    pub session: Arc<Session>,
    config: ToolConfig,
    pub(crate) questions: Mutex<questions::Questions>,
    shelf: Mutex<shelf::Shelf>,
    guard: Mutex<guard::Guard>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Tool {
    pub name: String,
    pub description: String,
    pub schema: Arc<Fields>,
    pub read_only: bool,
}

/// What a tool returns.
pub struct Answer {
    pub fields: Fields,
    pub picture: Option<Picture>,
    /// Why the gateway itself failed the call, if it did.
    pub reason: Option<GatewayReason>,
}

impl Toolbox {
    pub fn new(session: Arc<Session>, config: ToolConfig) -> Arc<Self> {
        Arc::new(Self {
            session,
            config,
            questions: Mutex::default(),
            shelf: Mutex::default(),
            guard: Mutex::default(),
        })
    }

    /// The fixed tools, then as many devices' as the budget holds.
    pub async fn list(&self) -> Vec<Tool> {
        self.session.settled().await;
        let mut shelf = self.shelf.lock();
        shelf.restock(&self.session, &self.config);
        fixed::tools(&self.config).chain(shelf.tools().cloned()).collect()
    }

    /// Calls `notify` after each change of the list, until it returns false or the owner leaves.
    pub async fn follow<F: Future<Output = bool>>(&self, mut notify: impl FnMut() -> F) {
        let version = || self.shelf.lock().restock(&self.session, &self.config);
        let following = async {
            // Any list waits for the first round, so what arrives during it is no change.
            self.session.settled().await;
            let mut told = version();
            loop {
                told =
                    self.session.gateway.directory.until(|| Some(version()).filter(|version| *version != told)).await;
                if !notify().await {
                    return;
                }
                tokio::time::sleep(NOTICE_GAP).await;
            }
        };
        tokio::select! { () = following => {} () = self.session.left() => {} }
    }

    /// `None` if there is no such tool.
    pub async fn call(&self, name: &str, args: &Fields, context: &Context) -> Option<Answer> {
        let mut answer = match fixed::find(name) {
            Some(tool) => Box::pin(tool.call(&self.session, &self.config, args, context)).await,
            None => {
                let Some((peer, action)) = self.session.resolve_tool(name, context).await else {
                    if let Some((device, action)) = name.split_once("__") {
                        self.session.record_refusal(
                            device,
                            action,
                            Args::Tool(args),
                            Failure::bad_arg("No such tool."),
                        );
                    }
                    return None;
                };
                self.session.call(Target::Resolved(&peer), &action, Args::Tool(args), Intent::Any, context).await.into()
            }
        };
        if self.config.loop_guard {
            self.guard.lock().review(name, args, &mut answer, self.config.loop_guard_max);
        }
        Some(answer)
    }
}

impl Answer {
    pub fn is_ok(&self) -> bool {
        self.fields.get("ok") == Some(&true.into())
    }
}

impl From<Report> for Answer {
    fn from(report: Report) -> Self {
        let reason = report.outcome.as_ref().err().and_then(Failure::gateway_reason);
        Self { fields: report.into_fields(), picture: None, reason }
    }
}
