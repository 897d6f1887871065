//! A session as tools: the fixed ones, and one for each operation of each device.

mod args;
mod audit;
mod batch;
mod describe;
mod description;
mod detail;
mod devices;
mod filter;
mod fixed;
mod glance;
pub(crate) mod history;
mod label;
mod list;
mod loop_guard;
mod questions;
mod rules;
mod schema;
mod stream;
mod unserved;
mod values;
mod wait;

use std::{sync::Arc, time::Duration};

pub(crate) use batch::summarise as summarise_batch;
use bmahs_device::Context;
use bmahs_gateway::{
    owner::Owner,
    screen::Picture,
    session::{CallArgs, CallReport, CallTarget, Intent, Session},
};
use bmahs_protocol::{Failure, Fields, GatewayReason};
pub(crate) use detail::{describe_entry, shows_conflict};
pub(crate) use devices::{DEFAULT_MAX_AGE, look_at_all};
pub(crate) use filter::DeviceFilter;
pub(crate) use history::EXPORT_TOOL;
pub(crate) use label::LABEL_TOOL;
use list::ToolList;
use loop_guard::LoopGuard;
use parking_lot::Mutex;
use questions::QuestionTickets;
pub(crate) use schema::argument_notes;
pub(crate) use values::{ShownValues, has_low_battery};

use crate::config::ToolConfig;

/// Notices of a changed list are at least this far apart. Devices come in crowds, and a client answers each notice by
/// listing again.
const MIN_NOTICE_INTERVAL: Duration = Duration::from_millis(100);

/// One owner's tools.
pub struct Toolbox {
    pub(crate) questions: Mutex<QuestionTickets>,
    owner: Owner,
    config: ToolConfig,
    list: Mutex<ToolList>,
    loop_guard: Mutex<LoopGuard>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Tool {
    pub name: String,
    pub description: String,
    pub schema: Arc<Fields>,
    pub effect: Effect,
}

/// What a tool may do to a device. Clients decide by this whether to ask their user first.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Effect {
    ReadOnly,
    /// It changes only who holds a device, or its labels.
    NonDestructive,
    Destructive,
}

pub struct ToolResult {
    pub fields: Fields,
    pub picture: Option<Picture>,
    /// This says why the gateway itself failed the call, if it did.
    reason: Option<GatewayReason>,
    is_ok: bool,
}

impl Toolbox {
    pub fn new(owner: Owner, config: ToolConfig) -> Arc<Self> {
        Arc::new(Self {
            questions: Mutex::default(),
            owner,
            config,
            list: Mutex::default(),
            loop_guard: Mutex::default(),
        })
    }

    pub fn session(&self) -> &Arc<Session> {
        &self.owner.session
    }

    /// Returns what a model is told once about all the tools.
    pub fn instructions(&self) -> String {
        fixed::instructions(self.session().config().auto_occupy)
    }

    /// Returns the fixed tools, and then as many device tools as the budget holds.
    pub async fn list(&self) -> Vec<Tool> {
        self.session().settled().await;
        let mut list = self.list.lock();
        list.update(self.session(), &self.config);
        fixed::tools(&self.config).chain(list.tools().cloned()).collect()
    }

    /// Calls `notify` after each change of the list, until that returns false or the owner leaves.
    pub async fn follow<F: Future<Output = bool>>(&self, mut notify: impl FnMut() -> F) {
        let session = self.session();
        let current_version = || self.list.lock().update(session, &self.config);
        let following = async {
            // Any list waits for the first round of discovery, so what arrives during that is no change.
            session.settled().await;
            let mut notified_version = current_version();
            loop {
                let new_version = || {
                    let version = current_version();
                    if version == notified_version { None } else { Some(version) }
                };
                notified_version = session.until(new_version).await;
                if !notify().await {
                    return;
                }
                tokio::time::sleep(MIN_NOTICE_INTERVAL).await;
            }
        };
        tokio::select! {
            () = following => {}
            () = session.left() => {}
        }
    }

    /// Calls a tool. Returns `None` if there is no such tool.
    pub async fn call(&self, name: &str, args: &Fields, context: &Context) -> Option<ToolResult> {
        let session = self.session();
        let mut result = if let Some(tool) = fixed::find(name) {
            Box::pin(tool.call(&self.owner, &self.config, args, context)).await
        } else if let Some((device, action)) = session.resolve_tool(name, context).await {
            let target = CallTarget::Resolved(&device);
            session.call(target, &action, CallArgs::Tool(args), Intent::Any, context).await.into()
        } else {
            if let Some((device, action)) = name.split_once("__") {
                session.record_refusal(device, action, CallArgs::Tool(args), Failure::bad_arg("No such tool."));
            }
            return None;
        };
        if self.config.loop_guard {
            self.loop_guard.lock().warn_if_repeated(name, args, &mut result, self.config.loop_guard_max);
        }
        Some(result)
    }
}

impl ToolResult {
    pub fn is_ok(&self) -> bool {
        self.is_ok
    }
}

impl From<CallReport> for ToolResult {
    fn from(report: CallReport) -> Self {
        let is_ok = report.outcome.is_ok();
        let reason = report.outcome.as_ref().err().and_then(Failure::gateway_reason);
        Self { fields: report.into_fields(), picture: None, reason, is_ok }
    }
}
