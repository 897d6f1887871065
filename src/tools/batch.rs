//! The tool `bmahs_batch`.

use bmahs_device::Context;
use bmahs_gateway::{
    batch::{self, BatchStep, MAX_BATCH, TakenLeases},
    failures,
    session::{CallReport, Session},
};
use bmahs_protocol::{Arg, Call, Code, Failure, Kind, Operation, Repair, fields};

use super::args::{bind, read_step, step_args};

pub(super) fn operation() -> Operation {
    let about = "Runs up to 1000 calls: in order on one device, where a failure skips the rest, and in parallel across \
        devices.";
    Operation::new("bmahs_batch", about)
        .arg(Arg::new("calls", Kind::Array, ""))
        .arg(Arg::bool("keep", "Keep the devices that it occupies.").optional())
}

pub(super) async fn call(
    session: &Session,
    call: &Call,
    repairs: &mut Vec<Repair>,
    context: &Context,
) -> Result<CallReport, Failure> {
    let steps = read_steps(session, call, repairs)?;
    let leases = if call.optional("keep")? == Some(true) { TakenLeases::Keep } else { TakenLeases::GiveBack };
    Ok(match batch::run(session, &steps, leases, context).await {
        Ok(reports) => summarise("batch", reports),
        // Each step has been recorded with this refusal.
        Err(refusal) => CallReport::new("batch", Err(refusal)),
    })
}

/// Returns the one report of a tool's `action` that has made all these calls.
pub(crate) fn summarise(action: &str, reports: Vec<CallReport>) -> CallReport {
    let failed = reports.iter().filter(|report| report.outcome.is_err()).count();
    let message = failure_summary(&reports, failed);
    let results: Vec<_> = reports.into_iter().map(CallReport::into_fields).collect();
    let result = fields! { "count": results.len(), "failed": failed, "results": results };
    let outcome = if failed == 0 {
        Ok(result)
    } else {
        Err(Failure { extra: Box::new(result), ..failures::own("batch", message) })
    };
    CallReport::new(action, outcome)
}

/// Reads all the steps before any is sent, so that a malformed batch does nothing.
pub(super) fn read_steps(session: &Session, call: &Call, repairs: &mut Vec<Repair>) -> Result<Vec<BatchStep>, Failure> {
    let items = call.args()["calls"].as_array().map(Vec::as_slice).unwrap_or_default();
    if !(1..=MAX_BATCH).contains(&items.len()) {
        return Err(Failure::bad_arg(format!("A batch holds from 1 to {MAX_BATCH} calls, not {}.", items.len())));
    }
    let step_operation = Operation { args: step_args().into(), ..Operation::new("a call", "") };
    let mut steps = Vec::new();
    for (index, item) in items.iter().enumerate() {
        let refusal = |why: &str| Failure::bad_arg(format!("Nothing was sent. calls[{index}]: {why}"));
        let args = item.as_object().ok_or_else(|| refusal("It must be an object."))?;
        let step = bind(&step_operation, args, session, repairs).and_then(|call| read_step(&call));
        steps.push(step.map_err(|failure| refusal(&failure.message))?);
    }
    Ok(steps)
}

/// Says what must not be repeated of a batch in which some calls failed.
fn failure_summary(reports: &[CallReport], failed: usize) -> String {
    let mut summary = format!("{failed} of {} calls failed.", reports.len());
    if failed < reports.len() {
        summary += " The others were carried out: do not repeat them.";
    }
    if reports.iter().any(|report| matches!(&report.outcome, Err(failure) if failure.code == Code::OutcomeUnknown)) {
        summary += " Those that ended `outcome-unknown` may have been carried out: read the state first.";
    }
    summary
}
