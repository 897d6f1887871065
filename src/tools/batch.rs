//! `bmahs_batch`.

use bmahs_device::Context;
use bmahs_protocol::{Call, Code, Failure, Operation, Repair, fields};
use serde_json::Value;

use super::fixed::{bind, step, step_args};
use crate::{
    batch::{self, MAX_BATCH},
    failures,
    session::{Report, Session},
};

pub(super) async fn call(
    session: &Session,
    call: &Call,
    repairs: &mut Vec<Repair>,
    context: &Context,
) -> Result<Report, Failure> {
    let calls = call.args()["calls"].as_array().map_or(&[][..], Vec::as_slice);
    if !(1..=MAX_BATCH).contains(&calls.len()) {
        return Err(Failure::bad_arg(format!("A batch holds from 1 to {MAX_BATCH} calls, not {}.", calls.len())));
    }
    let shape = step_args().into_iter().fold(Operation::new("a call", ""), Operation::arg);
    let mut read = |item: &Value| {
        let item = item.as_object().ok_or_else(|| Failure::bad_arg("It must be an object."))?;
        step(&bind(&shape, item, session, repairs)?)
    };
    let refuse =
        |index, failure: Failure| Failure::bad_arg(format!("Nothing was sent. calls[{index}]: {}", failure.message));
    let steps = calls.iter().enumerate().map(|(index, item)| read(item).map_err(|failure| refuse(index, failure)));
    let steps = steps.collect::<Result<Vec<_>, _>>()?;
    let reports = match batch::run(session, &steps, context).await {
        Ok(reports) => reports,
        // Each step has been recorded with this refusal.
        Err(refusal) => return Ok(Report::new("batch", Err(refusal))),
    };

    let failed = reports.iter().filter(|report| report.outcome.is_err()).count();
    let message = summary(&reports, failed);
    let results: Vec<_> = reports.into_iter().map(Report::into_fields).collect();
    let result = fields! { "count": results.len(), "failed": failed, "results": results };
    let outcome = if failed == 0 {
        Ok(result)
    } else {
        Err(Failure { extra: Box::new(result), ..failures::own("batch", message) })
    };
    Ok(Report::new("batch", outcome))
}

/// Says what must not be repeated of a batch in which some calls failed.
fn summary(reports: &[Report], failed: usize) -> String {
    let mut summary = format!("{failed} of {} calls failed.", reports.len());
    if failed < reports.len() {
        summary += " The others were carried out: do not repeat them.";
    }
    let is_in_doubt = |report: &Report| matches!(&report.outcome, Err(failure) if failure.code == Code::OutcomeUnknown);
    if reports.iter().any(is_in_doubt) {
        summary += " Those that ended `outcome-unknown` may have been carried out: read the state first.";
    }
    summary
}
