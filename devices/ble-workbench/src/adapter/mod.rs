//! The adapter as the device `ble`. Its operations are the workbench, for the command line and for a model alike.
//!
//! A group of operations is one module with an `ops` function, and one line in `GROUPS`. An operation finds its
//! peripheral with `Request::target`, gets a typed result from the `Target`, and has [`blea`](crate::blea) write it.

mod args;
mod capture;
mod drafting;
mod evidence;
mod feed;
mod gatt;
mod listen;
mod live;
mod membership;
mod op;
mod owners;
mod pair;
mod profiles;
mod scan;
mod select;
mod subscriptions;
mod target;
mod workflow;
mod write;

use std::sync::Arc;

use bmahs_ble::{ADAPTER_ID, AdapterDevice, central::Sent, fleet::Fleet};
use bmahs_device::{Context, Device, Grants, async_trait};
use bmahs_protocol::{Call, Code, Failure, Hello, Outcome};
use bmahs_source::{ContextExt, Hosted, LocalDevice, Plan};
use tokio::time::{Instant, timeout_at};

use crate::{
    evidence::Files,
    problem::{Problem, Reason},
};
use listen::{ListenLimit, Listening};
use op::{Op, Reply, Request};
use owners::Owners;
use target::Target;

/// These operations are tools of their own if the adapter is pinned. Otherwise only the first is.
const LISTED: &[&str] = &["scan", "inspect", "read", "subscribe", "write", "exchange", "add", "profile_save"];

const GROUPS: &[fn() -> Vec<Op>] = &[
    scan::ops,
    gatt::ops,
    subscriptions::ops,
    pair::ops,
    membership::ops,
    profiles::ops,
    drafting::ops,
    capture::ops,
    evidence::ops,
    workflow::ops,
];

/// A workbench gives a [`Bridge`](bmahs_ble::Bridge) the device `ble`. The default allows its operations no files.
#[derive(Clone, Debug, Default)]
pub struct Workbench {
    pub files: Files,
}

struct Adapter {
    fleet: Arc<Fleet>,
    owners: Arc<Owners>,
    files: Arc<Files>,
    ops: Vec<Op>,
}

impl AdapterDevice for Workbench {
    fn host(&self, fleet: Arc<Fleet>) -> Hosted {
        let ops = GROUPS.iter().flat_map(|group| group()).collect();
        Hosted::new(Arc::new(Adapter { fleet, files: Arc::new(self.files.clone()), owners: Arc::default(), ops }))
    }

    fn listed(&self) -> &'static [&'static str] {
        LISTED
    }
}

impl Adapter {
    async fn request(&self, call: Call, context: Context) -> Result<(&Op, Request), Failure> {
        if context.grants != Grants::Operator {
            return Err(Failure::new(Code::Denied, "The adapter is not for callers on the network."));
        }
        let op = self.ops.iter().find(|op| op.operation.name == call.action());
        let op = op.ok_or_else(|| Failure::new(Code::UnknownAction, "The adapter has no such operation."))?;
        let began = Instant::now();
        // Another process may have added or forgotten something a moment ago. A failing store is logged elsewhere.
        _ = timeout_at(context.deadline, self.fleet.load()).await;
        let mut files = self.files.clone();
        if context.scope().takes_paths {
            Arc::make_mut(&mut files).takes_paths = true;
        }
        let request = Request {
            workflow: workflow::read(&call, files.clone()).await,
            sent: Sent::new(&context),
            call,
            context,
            fleet: self.fleet.clone(),
            files,
            owners: self.owners.clone(),
            began,
            find_selector: op.find_selector,
        };
        Ok((op, request))
    }
}

#[async_trait]
impl Device for Adapter {
    fn hello(&self) -> Hello {
        let summary = "Explores Bluetooth LE peripherals, and makes them devices.";
        let mut hello = Hello::new(ADAPTER_ID, "bridge", "Bluetooth adapter", summary);
        hello.security.notes = "Only this gateway can call it.".into();
        hello
            .constraint("Recognised peripherals are devices by themselves; prefer their typed operations to raw ones.")
            .constraint("It connects as needed.")
            .operations(self.ops.iter().map(|op| op.operation.clone()))
    }

    async fn call(&self, call: Call, context: Context) -> Outcome {
        let (op, request) = self.request(call, context).await?;
        let reply = request.sent.within(request.context.deadline, &request.context, (op.run)(&request)).await;
        op.present(&request, reply.unwrap_or_else(|error| Err(error.into())))
    }
}

#[async_trait]
impl LocalDevice for Adapter {
    async fn plan(&self, call: &Call, context: &Context) -> Result<Plan, Failure> {
        if bmahs_protocol::common::contains(call.action()) {
            return Ok(Plan::default());
        }
        let (op, request) = self.request(call.clone(), context.clone()).await?;
        Ok(Plan { subject: request.subject(op.access).await?, lasts: (op.extra_time)(&request), equivalent_to: None })
    }

    async fn owner_left(&self, owner: &str) {
        self.owners.leave(owner);
    }
}

/// Does `work` on another thread, since a large file must not hold up the calls to other devices.
async fn blocking<T: Send + 'static>(work: impl FnOnce() -> Result<T, Problem> + Send + 'static) -> Result<T, Problem> {
    let finished = tokio::task::spawn_blocking(work).await;
    finished.map_err(|error| Problem::new(Reason::UnexpectedError, error.to_string()))?
}
