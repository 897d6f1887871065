//! The operations `run` and `verify`: a workflow on a live peripheral.
//!
//! They are two so that the gateway knows, before a file is opened, whether raw bytes may be written.

use std::{sync::Arc, time::Duration};

use bmahs_protocol::{Arg, Call, Fields, Kind, Operation};
use bmahs_source::Access;
use serde_json::Value;
use uuid::Uuid;

use super::{Op, Reply, Request, blocking, live::LiveBackend};
use crate::{
    blea,
    evidence::{Files, Folder},
    problem::Problem,
    workflow::{self, Overrides, Workflow, WorkflowText},
};

const RUN: &str = "run";
/// A run is given up after this, whatever its steps add up to.
const MAX_DURATION: Duration = Duration::from_secs(30 * 86_400);
/// A short result shows this many notifications of each step.
const SHOWN_NOTIFICATIONS: usize = 20;

pub fn ops() -> Vec<Op> {
    let operation = |name, about| {
        Operation::new(name, about)
            .arg(Arg::string("workflow", "A name in the workflows folder; `files` lists them.").example("smoke-test"))
            .arg(Arg::string("peripheral", "An address, id or exact name, in place of the file's.").optional())
            .arg(vars_arg())
            .result("Every step passed. Otherwise the call fails, with the steps under `result`.")
            .returns(Arg::new("steps", Kind::Array, "Each with its id and what it saw."))
    };
    let run = operation(RUN, "Runs one of the operator's workflows. Its writes need the operator's grant.");
    let verify = operation("verify", "Runs one of the operator's workflows, and refuses any write in it.");
    let op = |operation| {
        Op::new(operation, |it| Box::pin(run_workflow(it)))
            .with_selector(|it| load(it)?.device.parse().map(Some))
            .with_extra_time(|it| load(it).map_or(Duration::ZERO, |workflow| workflow.max_duration().min(MAX_DURATION)))
            .with_timeout_arg()
            .with_full_arg()
    };
    vec![op(run).access(Access::RawWrites), op(verify)]
}

pub(super) fn vars_arg() -> Arg {
    Arg::new("vars", Kind::Object, "The workflow's variables, by name.").optional()
}

/// Loads the workflow that the call names, with its variables.
pub(super) fn load(request: &Request) -> Result<Workflow, Problem> {
    let call = &request.call;
    let mut vars = std::collections::BTreeMap::new();
    for (name, value) in call.optional::<Fields>("vars")?.unwrap_or_default() {
        let text = match value {
            Value::String(text) => text,
            other => other.to_string(),
        };
        vars.insert(name, text);
    }
    match &request.workflow {
        Some(Ok(text)) => text.parse(&Overrides { device: call.optional("peripheral")?, vars }),
        Some(Err(problem)) => Err(problem.clone()),
        None => Err(Problem::config("Say which workflow.")),
    }
}

/// Reads the file of the workflow that the call names, if it names one. A file that stalls holds up only this call.
pub(super) async fn read(call: &Call, files: Arc<Files>) -> Option<Result<WorkflowText, Problem>> {
    let name = call.args().get("workflow")?.as_str()?.to_owned();
    Some(blocking(move || WorkflowText::read(&files.existing(Folder::Workflows, &name)?)).await)
}

async fn run_workflow(request: &Request) -> Reply {
    let workflow = load(request)?;
    let allows_writes = request.call.action() == RUN;
    let mut backend = LiveBackend::new(request.target().await?, workflow.timeout, allows_writes);
    let session = Uuid::new_v4().simple().to_string();
    let run = workflow::run(&workflow, &mut backend, &session, &request.context.progress).await?;
    let mut document = blea::workflow(&run);
    if request.wants_full() {
        return Ok(document.truncated(usize::MAX));
    }
    document.shorten_steps();
    Ok(document.truncated(SHOWN_NOTIFICATIONS))
}
