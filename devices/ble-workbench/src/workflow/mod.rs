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

use std::{
    collections::BTreeMap,
    fs::File,
    io::Read,
    num::NonZeroU32,
    path::{Path, PathBuf},
    time::Duration,
};

pub(crate) use run::{Backend, Condition, run};

use bmahs_ble_decode::{Field, Selector};

use crate::{evidence::unusable_file, payload::Write, problem::Problem};

const MAX_BYTES: u64 = 1 << 20;

/// This is a workflow that has been checked from end to end.
#[derive(Debug)]
pub struct Workflow {
    name: String,
    /// This selects the peripheral.
    pub(crate) device: String,
    pub timeout: Duration,
    /// This and `confirm_device` can only hold a write back.
    allow_write: bool,
    pub confirm_device: Option<String>,
    steps: Vec<Step>,
}

/// Overrides are what the caller adds to the file.
#[derive(Clone, Debug, Default)]
pub struct Overrides {
    pub device: Option<String>,
    pub vars: BTreeMap<String, String>,
}

/// This selects a characteristic, and keeps how it was typed.
#[derive(Debug)]
pub(crate) struct NamedSelector {
    pub selector: Selector,
    pub text: String,
}

#[derive(Debug)]
struct Step {
    id: String,
    action: Action,
    requires: Vec<String>,
    expect: Vec<check::Check>,
    /// They give the layout of a value that no standard describes.
    fields: Vec<Field>,
    continue_on_failure: bool,
}

#[derive(Debug)]
enum Action {
    Inspect,
    Read(NamedSelector),
    Subscribe(NamedSelector, Duration),
    Write(Write),
    Exchange(Write, NamedSelector, Duration),
    Sleep(Duration),
    Reconnect(Duration),
    Advertisement,
    WaitUntil { source: Source, timeout: Duration },
    Repeat(NonZeroU32, Vec<Step>),
}

#[derive(Debug)]
enum Source {
    /// The duration is the pause between two reads.
    Reads(NamedSelector, Duration),
    Notifications(NamedSelector),
    Advertisements,
}

/// This is a workflow's file as it was read. A pipe can be read only once.
pub struct WorkflowText {
    path: PathBuf,
    pub text: String,
}

impl WorkflowText {
    /// Reads a file, which may block for any time.
    pub fn read(path: &Path) -> Result<Self, Problem> {
        let mut text = String::new();
        let why = match File::open(path).and_then(|file| file.take(MAX_BYTES + 1).read_to_string(&mut text)) {
            Ok(length) if length as u64 > MAX_BYTES => "it is larger than 1 MiB".into(),
            Ok(_) => return Ok(Self { path: path.to_owned(), text }),
            Err(error) => bmahs_ble::text::unreadable(&error),
        };
        Err(unusable_file("workflow", path, (None, why)))
    }

    pub fn parse(&self, overrides: &Overrides) -> Result<Workflow, Problem> {
        file::parse(&self.text, overrides).map_err(|flaw| unusable_file("workflow", &self.path, flaw))
    }
}

impl Workflow {
    /// Reads and checks a workflow's file.
    pub fn load(path: &Path, overrides: &Overrides) -> Result<Self, Problem> {
        WorkflowText::read(path)?.parse(overrides)
    }

    /// Returns a time that no run exceeds.
    pub fn max_duration(&self) -> Duration {
        max_duration(&self.steps, self.timeout).saturating_add(self.timeout * 3)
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
            Self::Sleep(_) | Self::Reconnect(_) | Self::Advertisement => false,
            Self::Inspect | Self::Read(_) | Self::Subscribe(..) | Self::Write(_) | Self::Exchange(..) => true,
        }
    }
}

fn max_duration(steps: &[Step], timeout: Duration) -> Duration {
    let mut total = Duration::ZERO;
    for step in steps {
        // A step makes at most a connection and five requests.
        total += timeout * 6;
        total += match &step.action {
            Action::Subscribe(_, time)
            | Action::Exchange(_, _, time)
            | Action::Sleep(time)
            | Action::Reconnect(time) => *time,
            Action::WaitUntil { timeout, .. } => *timeout,
            Action::Repeat(times, steps) => max_duration(steps, timeout).saturating_mul(times.get()),
            _ => Duration::ZERO,
        };
    }
    total
}
