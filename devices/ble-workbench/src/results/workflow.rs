//! What came of a workflow and of each of its steps.

use std::time::Duration;

use bmahs_ble_decode::Decoded;

use super::{
    Advertiser, Collected, Data, Ending, Exchange, Finished, Inspection, Notification, Read, ReplayedNotification,
    Subscribed, Written,
};
use crate::problem::{Problem, Reason};

/// This is the result of a workflow. If it ran on a capture, it borrows that capture's notifications.
pub struct WorkflowRun<'a> {
    pub(crate) name: String,
    pub(crate) device: Advertiser,
    pub(crate) session: String,
    /// They are in the order in which they ended, so a `repeat` comes after its own steps.
    pub(crate) steps: Vec<StepResult<'a>>,
    /// These are the ids of the steps that a failure kept from running.
    pub(crate) not_reached: Vec<String>,
}

pub struct StepResult<'a> {
    pub id: String,
    pub action: &'static str,
    /// This has the round of each `repeat` around the step, outermost first.
    pub rounds: Vec<u32>,
    /// A replay has none.
    pub took: Option<Duration>,
    pub outcome: StepOutcome<'a>,
}

pub enum StepOutcome<'a> {
    /// The step did not run, since these steps that it requires had not passed.
    Blocked(Vec<String>),
    /// The action failed and gave nothing.
    Failed(Problem),
    /// The action gave this output. `mismatch` tells of the first assertion that does not hold for it.
    Ran { output: Box<Output<'a>>, mismatch: Option<String> },
}

/// An output is what the action of a step gives to its assertions.
pub enum Output<'a> {
    Nothing,
    Inspection(Finished<Inspection>),
    Read(Finished<Read>),
    Write(Finished<Written>),
    Subscription(Collected<Subscribed>),
    Exchange(Collected<Exchange>),
    Notification(Notification),
    Advertisement(Advertiser, Option<Decoded>),
    ReplayedSubscription(Finished<Subscribed>, Vec<ReplayedNotification<'a>>),
    ReplayedNotification(ReplayedNotification<'a>),
}

impl WorkflowRun<'_> {
    /// Returns true if every step passed.
    pub fn is_ok(&self) -> bool {
        self.steps.iter().all(|step| step.outcome.problem().is_none())
    }
}

impl StepOutcome<'_> {
    /// Returns why the step did not pass, if it did not.
    pub fn problem(&self) -> Option<Problem> {
        match self {
            Self::Blocked(_) => Some(Problem::denied("A step that this one requires did not pass.")),
            Self::Failed(problem) => Some(problem.clone()),
            Self::Ran { mismatch: Some(message), .. } => Some(Problem::new(Reason::AssertionFailed, message)),
            Self::Ran { output, mismatch: None } => output.problem().cloned(),
        }
    }
}

impl Output<'_> {
    /// Returns why the action failed part of the way through, if it did.
    pub fn problem(&self) -> Option<&Problem> {
        if let Some(Ending { cut_short: Some(problem), .. }) = self.ending() {
            return Some(problem);
        }
        self.read_back()?.as_ref().err()
    }

    /// Returns how a live subscription or exchange ended.
    pub fn ending(&self) -> Option<&Ending> {
        match self {
            Self::Subscription(collected) => Some(&collected.ending),
            Self::Exchange(collected) => Some(&collected.ending),
            _ => None,
        }
    }

    /// Returns what a write or an exchange read back, if it was asked to.
    pub fn read_back(&self) -> Option<&Result<Data, Problem>> {
        match self {
            Self::Write(write) => write.body.read_back.as_ref(),
            Self::Exchange(collected) => collected.start.body.written.read_back.as_ref(),
            _ => None,
        }
    }
}

/// Returns a step's id with its round in each `repeat` around it, such as `read[2][1]`.
pub fn step_label(id: &str, rounds: &[u32]) -> String {
    let mut label = id.to_owned();
    for round in rounds {
        label += &format!("[{round}]");
    }
    label
}
