//! Workflows: BLEA's YAML steps and assertions, with more of both for hardware tests.

mod check;
mod expect;
mod file;
pub mod junit;
mod replay;
mod run;
#[cfg(test)]
mod tests;
mod vars;

use std::{collections::BTreeMap, fs::File, io::Read, num::NonZeroU32, path::Path, time::Duration};

pub(crate) use run::{Subject, Test, run};

use bmahs_ble_decode::{Field, Selector};

use crate::{evidence::flawed, payload::Write, problem::Problem};

const MAX_BYTES: u64 = 1 << 20;

/// One that has been checked from end to end.
#[derive(Debug)]
pub struct Workflow {
    pub name: String,
    /// A selector.
    pub device: String,
    pub timeout: Duration,
    /// This and `confirm_device` can only hold a write back.
    allow_write: bool,
    pub confirm_device: Option<String>,
    steps: Vec<Step>,
}

/// What the caller adds to the file.
#[derive(Clone, Debug, Default)]
pub struct Overrides {
    pub device: Option<String>,
    pub vars: BTreeMap<String, String>,
}

/// A characteristic, and how it was typed.
#[derive(Debug)]
pub(crate) struct Named {
    pub selector: Selector,
    pub text: String,
}

#[derive(Debug)]
struct Step {
    id: String,
    action: Action,
    requires: Vec<String>,
    expect: Vec<check::Check>,
    /// The layout of a value that no standard describes.
    fields: Vec<Field>,
    continue_on_failure: bool,
}

#[derive(Debug)]
enum Action {
    Inspect,
    Read(Named),
    Subscribe(Named, Duration),
    Write(Write),
    Exchange(Write, Named, Duration),
    Sleep(Duration),
    Reconnect(Duration),
    Advertisement,
    WaitUntil { source: Source, timeout: Duration },
    Repeat(NonZeroU32, Vec<Step>),
}

#[derive(Debug)]
enum Source {
    /// With the pause between them.
    Reads(Named, Duration),
    Notifications(Named),
    Advertisements,
}

impl Workflow {
    pub fn load(path: &Path, overrides: &Overrides) -> Result<Self, Problem> {
        let mut text = String::new();
        let parsed = match File::open(path).and_then(|file| file.take(MAX_BYTES + 1).read_to_string(&mut text)) {
            Ok(length) if length as u64 > MAX_BYTES => Err((None, "it is larger than 1 MiB".into())),
            Ok(_) => file::parse(&text, overrides),
            Err(error) => Err((None, bmahs_ble::text::unreadable(&error))),
        };
        parsed.map_err(|flaw| flawed("workflow", path, flaw))
    }

    /// No run takes longer.
    pub fn longest(&self) -> Duration {
        longest(&self.steps, self.timeout).saturating_add(self.timeout * 3)
    }
}

impl Action {
    fn name(&self) -> &'static str {
        match self {
            Self::Inspect => "inspect",
            Self::Read(_) => "read",
            Self::Subscribe(..) => "subscribe",
            Self::Write(_) => "write",
            Self::Exchange(..) => "exchange",
            Self::Sleep(_) => "sleep",
            Self::Reconnect(_) => "reconnect",
            Self::Advertisement => "advertisement",
            Self::WaitUntil { .. } => "wait_until",
            Self::Repeat(..) => "repeat",
        }
    }

    fn needs_link(&self) -> bool {
        match self {
            Self::Repeat(_, steps) => steps.first().is_some_and(|step| step.action.needs_link()),
            Self::WaitUntil { source, .. } => !matches!(source, Source::Advertisements),
            _ => !matches!(self, Self::Sleep(_) | Self::Reconnect(_) | Self::Advertisement),
        }
    }
}

/// A step makes at most a connection and five requests.
fn longest(steps: &[Step], request: Duration) -> Duration {
    let own = |step: &Step| match &step.action {
        Action::Subscribe(_, time) | Action::Exchange(_, _, time) | Action::Sleep(time) | Action::Reconnect(time) => {
            *time
        }
        Action::WaitUntil { timeout, .. } => *timeout,
        Action::Repeat(times, steps) => longest(steps, request).saturating_mul(times.get()),
        _ => Duration::ZERO,
    };
    steps.iter().map(|step| own(step) + request * 6).sum()
}
