//! A rule as it is stored. Dates are milliseconds since 1970.

use std::{collections::BTreeMap, sync::Arc};

use bmahs_protocol::{DeviceId, Fields};
use bmahs_source::Actor;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::Moment;
use crate::{agent::OwnerKind, batch::BatchStep};

/// It has no `Debug`, since its calls may hold secrets.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Rule {
    /// This is the name of its file. A rule that is made again under an old name has a new id.
    #[serde(skip)]
    pub id: String,
    pub name: String,
    pub when: When,
    pub calls: Arc<[StoredCall]>,
    /// This has each device that it calls or watches, by its id.
    pub devices: Arc<BTreeMap<String, KnownDevice>>,
    pub maker: Maker,
    pub added: Moment,
    pub state: RuleState,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum When {
    /// It runs only on request.
    Scene,
    /// It runs once, this many milliseconds after it was added.
    Timer(i64),
    /// It runs once, at this date.
    At(i64),
    Cron(String),
    Reading(ReadingTrigger),
    Event(EventTrigger),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct ReadingTrigger {
    pub device: String,
    pub reading: String,
    pub condition: Condition,
    /// The condition has to hold for this many milliseconds.
    pub hold: u64,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Condition {
    Above(f64),
    Below(f64),
    Equals(Value),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct EventTrigger {
    pub device: String,
    pub event: String,
}

#[derive(Serialize, Deserialize)]
pub(super) struct StoredCall {
    /// This is the device's exact id.
    pub device: String,
    pub action: String,
    /// These may hold secrets, and go only to the device.
    pub args: Fields,
    /// These are the arguments without their secrets, if they have any.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub redacted_args: Option<Fields>,
    /// The call reaches the device with this id through `device`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub subject: Option<String>,
    /// A person approved this call when the rule was added.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_approved: bool,
}

/// What a device was when the rule was added. Policy and history go by this while the device is away.
#[derive(Serialize, Deserialize)]
pub(super) struct KnownDevice {
    pub names: Vec<String>,
    pub actions: Vec<String>,
}

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Maker {
    pub agent_id: String,
    #[serde(default)]
    pub actor: Actor,
    /// The program finds the rights of the maker's token by this. A maker without a token has none.
    pub credential_id: Option<String>,
    /// This says where the settings of the maker's gateway came from. Under other settings the two lists below hold too.
    pub settings_origin: String,
    pub allow: Vec<String>,
    pub deny: Vec<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct RuleState {
    pub next: Option<i64>,
    /// These are the latest dates of a schedule that have been run or missed in a pause.
    pub taken: Vec<i64>,
    pub last: Option<Run>,
    /// This is the latest run that went wrong, until someone has seen it.
    pub unseen: Option<Run>,
    pub is_off: bool,
    /// A reading's trigger would run if its condition came to hold. This is unknown until it has seen a value.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub is_armed: Option<bool>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Run {
    pub at: i64,
    pub outcome: RunOutcome,
    /// This says in whole sentences what went wrong.
    pub why: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum RunOutcome {
    Running,
    Ok,
    Failed,
    Missed,
    SwitchedOff,
}

impl Rule {
    /// Returns true if a gateway has to keep time for the rule, or watch a device.
    pub fn is_active(&self) -> bool {
        self.when != When::Scene && !self.state.is_off && !self.has_had_its_turn()
    }

    /// Returns true if it was to run once, and that is over.
    pub fn is_finished(&self) -> bool {
        self.has_had_its_turn() && !self.state.is_running()
    }

    fn has_had_its_turn(&self) -> bool {
        matches!(self.when, When::Timer(_) | When::At(_) | When::Cron(_)) && self.state.next.is_none()
    }

    /// Returns the agent id under which it calls.
    pub fn agent_id(&self) -> String {
        OwnerKind::Rule(&self.name).agent_id(&self.maker.agent_id)
    }

    pub fn actor(&self) -> Actor {
        Actor { agent_id: self.agent_id(), rule: Some(self.name.clone()), ..self.maker.actor.clone() }
    }

    pub fn steps(&self) -> Vec<BatchStep> {
        self.calls.iter().map(StoredCall::step).collect()
    }

    /// Returns the id of each device that it calls, once.
    pub fn called_devices(&self) -> Vec<&str> {
        let mut ids: Vec<_> = self.calls.iter().map(|call| call.device.as_str()).collect();
        ids.sort_unstable();
        ids.dedup();
        ids
    }
}

impl When {
    pub fn watched_device(&self) -> Option<&str> {
        match self {
            Self::Reading(trigger) => Some(&trigger.device),
            Self::Event(trigger) => Some(&trigger.device),
            _ => None,
        }
    }

    /// Returns what [`watched_device`](Self::watched_device) does, once that has been fixed by its id.
    pub fn watched_id(&self) -> Option<DeviceId> {
        DeviceId::parse(self.watched_device()?).ok()
    }
}

impl StoredCall {
    pub fn step(&self) -> BatchStep {
        BatchStep { device: self.device.clone(), action: self.action.clone(), args: self.args.clone() }
    }

    pub fn shown_args(&self) -> &Fields {
        self.redacted_args.as_ref().unwrap_or(&self.args)
    }
}

impl RuleState {
    pub fn is_running(&self) -> bool {
        self.last.as_ref().is_some_and(|run| run.outcome == RunOutcome::Running)
    }

    pub fn note(&mut self, run: Run) {
        // A run that was still under way must not hide why the rule is off.
        if self.is_off {
            return;
        }
        if run.outcome == RunOutcome::SwitchedOff {
            self.is_off = true;
            self.next = None;
        }
        if run.outcome.is_problem() {
            self.unseen = Some(run.clone());
        }
        self.last = Some(run);
    }
}

impl Run {
    pub fn new(at: i64, outcome: RunOutcome, why: impl Into<String>) -> Self {
        Self { at, outcome, why: why.into() }
    }
}

impl RunOutcome {
    pub fn name(self) -> &'static str {
        match self {
            Self::Running => "running",
            Self::Ok => "ok",
            Self::Failed => "failed",
            Self::Missed => "missed",
            Self::SwitchedOff => "switched-off",
        }
    }

    pub fn is_problem(self) -> bool {
        !matches!(self, Self::Running | Self::Ok)
    }
}
