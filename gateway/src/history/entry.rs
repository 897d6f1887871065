//! The entries of the timeline, and what history knows of a device.

use std::sync::Arc;

use bmahs_protocol::{Hello, common, secrets::Secrets};
use bmahs_source::{LocalDevice, clock::Time};

use crate::{text, values::Cause};

const MAX_NAME_BYTES: usize = 256;
/// The names of a device's actions are kept up to this length in all.
const MAX_ACTIONS_BYTES: usize = 512;

/// One thing that happened. Its name and its kind are those of its [`Topic`].
#[derive(Clone, Debug, PartialEq)]
pub struct Entry {
    pub at: Time,
    pub timing: Timing,
    /// This is JSON: a state's value, an event's data or a control's arguments. It must hold no secret.
    pub value: String,
    pub cause: Cause,
    /// This is set if it did not end well, such as to `outcome-unknown`.
    pub outcome: Option<Box<str>>,
    /// This many entries of its topic came just before it, too fast to be kept.
    pub skipped: u32,
    /// This tells which process has stored a caller as its cause. Two processes may give their callers the same id.
    pub writer: Option<i32>,
}

/// What the entries of one device are about. Each topic has its own room, so that none pushes out another.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Topic {
    pub kind: Kind,
    pub name: String,
}

/// Entries of the same moment are shown in this order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Kind {
    /// A rule ran, failed or was missed.
    Run,
    Control,
    /// The device sent an event, such as a press or a message.
    Event,
    /// A reading took a new value. A number counts only if it is a setting.
    State,
}

/// How well the time of an entry is known.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Timing {
    Exact,
    /// The change was only noticed at the entry's time. The old value was last seen at this one.
    After(Time),
    /// The value was seen, and nothing is known of the one before.
    FirstSeen,
}

/// What is needed to find a device after it has left, and to decide who may see its history.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Description {
    /// The first name is the one in its hello.
    pub names: Vec<String>,
    pub actions: Vec<String>,
    /// It is a passer-by or a replay, whose history stays in memory.
    pub is_transient: bool,
    /// A state of one of these names may repeat free text that a control was given. They are not stored.
    pub free_texts: Vec<String>,
}

impl Entry {
    /// Returns an entry whose time is exact, and that ended well.
    pub fn new(at: Time, value: String, cause: Cause) -> Self {
        Self { at, timing: Timing::Exact, value, cause, outcome: None, skipped: 0, writer: None }
    }
}

impl Kind {
    const ALL: [Self; 4] = [Self::Run, Self::Control, Self::Event, Self::State];

    /// Returns the word that the file and results use.
    pub fn name(self) -> &'static str {
        match self {
            Self::Run => "run",
            Self::Control => "control",
            Self::Event => "event",
            Self::State => "state",
        }
    }

    pub(super) fn from_name(name: &str) -> Option<Self> {
        Self::ALL.into_iter().find(|kind| kind.name() == name)
    }
}

impl Description {
    pub fn new(hello: &Hello, secrets: &Secrets, local_device: Option<&Arc<dyn LocalDevice>>) -> Self {
        let mut own_name = hello.identity.name.trim().to_owned();
        secrets.hide_in_text(&mut own_name);
        let mut names = vec![text::cut(&own_name, MAX_NAME_BYTES).into_owned()];
        for name in local_device.map(|device| device.other_names()).unwrap_or_default() {
            if !names.contains(&name) {
                names.push(name);
            }
        }

        let mut actions = Vec::new();
        let mut bytes = 0;
        for operation in hello.operations.iter().filter(|operation| !common::contains(&operation.name)) {
            bytes += operation.name.len();
            // The actions that guard a device's values are never left out.
            if bytes <= MAX_ACTIONS_BYTES || super::is_guarding_action(&operation.name) {
                actions.push(operation.name.clone());
            }
        }
        let is_transient = local_device.is_some_and(|device| device.is_transient());
        Self { names, actions, is_transient, free_texts: super::redact::free_text_names(hello) }
    }

    pub fn name(&self) -> &str {
        self.names.first().map_or("", String::as_str)
    }
}
