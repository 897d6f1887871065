//! A workflow as it is written, and the checks that turn it into one that can run.

use std::collections::{BTreeMap, HashSet};

use bmahs_ble_decode::{Field, yaml::Flaw};
use serde::Deserialize;

use super::{
    Action, NamedSelector, Overrides, Source, Step, Workflow,
    expect::{ExpectKeys, OutputParts},
    vars::{Scalar, Variables, flaw},
};
use crate::payload::{Payload, Write};

/// A workflow may have this many steps, counting every round of every `repeat`.
const MAX_STEPS: u64 = 100_000;

pub fn parse(text: &str, overrides: &Overrides) -> Result<Workflow, Flaw> {
    bmahs_ble_decode::yaml::parse::<WorkflowKeys>(text, false)?.into_workflow(overrides)
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct WorkflowKeys {
    name: Scalar,
    device: Option<Scalar>,
    timeout: Option<Scalar>,
    policy: Option<PolicyKeys>,
    vars: Option<BTreeMap<String, Option<String>>>,
    steps: Vec<StepKeys>,
}

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields)]
struct PolicyKeys {
    #[serde(default)]
    allow_write: bool,
    confirm_device: Option<Scalar>,
}

/// An action takes out the keys that are its own. Any that remain are a mistake.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct StepKeys {
    id: Scalar,
    action: Scalar,
    #[serde(default)]
    requires: Vec<Scalar>,
    #[serde(default)]
    continue_on_failure: bool,
    #[serde(default)]
    dangerous: bool,
    expect: Option<ExpectKeys>,
    fields: Option<Vec<Field>>,
    characteristic: Option<Scalar>,
    write_characteristic: Option<Scalar>,
    notify_characteristic: Option<Scalar>,
    value: Option<ValueKeys>,
    response: Option<bool>,
    read_back: Option<bool>,
    duration: Option<Scalar>,
    timeout: Option<Scalar>,
    interval: Option<Scalar>,
    from: Option<Scalar>,
    times: Option<Scalar>,
    steps: Option<Vec<StepKeys>>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct ValueKeys {
    hex: Option<Scalar>,
    text: Option<Scalar>,
    base64: Option<Scalar>,
}

impl WorkflowKeys {
    fn into_workflow(self, overrides: &Overrides) -> Result<Workflow, Flaw> {
        let declared = self.vars.unwrap_or_default();
        let mut values = BTreeMap::new();
        for (name, default) in &declared {
            if let Some(default) = default {
                values.insert(name.clone(), default.clone());
            }
        }
        values.extend(overrides.vars.clone());
        let vars = Variables::new(values);
        let device = match (&overrides.device, &self.device) {
            (Some(device), _) => device.clone(),
            (None, Some(device)) => vars.non_empty(device, "device")?,
            (None, None) => return Err((None, "it names no `device`, and --device is not given".into())),
        };
        let policy = self.policy.unwrap_or_default();
        let workflow = Workflow {
            name: vars.non_empty(&self.name, "name")?,
            device,
            timeout: vars.seconds(self.timeout, 10.0)?,
            allow_write: policy.allow_write,
            confirm_device: policy.confirm_device.map(|device| vars.text(&device)).transpose()?,
            steps: into_steps(self.steps, &self.name, &vars, &mut HashSet::new())?,
        };
        if !(0.001..=600.0).contains(&workflow.timeout.as_secs_f64()) {
            return Err((None, "`timeout` must be 0.001 to 600 seconds".into()));
        }
        if count_steps(&workflow.steps) > MAX_STEPS {
            return Err((None, format!("with its repeats it has more than {MAX_STEPS} steps")));
        }
        for name in overrides.vars.keys() {
            if !declared.contains_key(name) && !vars.was_used(name) {
                return Err((None, format!("it has no variable {name:?}")));
            }
        }
        Ok(workflow)
    }
}

impl StepKeys {
    /// Checks the step. `ids` has those of the earlier steps, and gains this one's.
    fn into_step(mut self, vars: &Variables, ids: &mut HashSet<String>) -> Result<Step, Flaw> {
        let id = vars.non_empty(&self.id, "id")?;
        let mut requires = Vec::new();
        for required in &self.requires {
            let name = vars.text(required)?;
            if !ids.contains(&name) {
                return Err(flaw(required, format!("step {id:?} requires {name:?}, which is not an earlier step")));
            }
            requires.push(name);
        }
        let action = self.take_action(vars, ids)?;
        let parts = OutputParts::of(&action);
        let mut fields = Vec::new();
        if parts.value || parts.notifications {
            fields = self.fields.take().unwrap_or_default();
        }
        if let Some(key) = self.unused_key() {
            return Err(flaw(&self.id, format!("step {id:?} has `{key}`, which `{}` does not take", action.name())));
        }
        for field in &fields {
            check_field(field).map_err(|why| flaw(&self.id, format!("a field of step {id:?} is unusable: {why}")))?;
        }
        let expect = match &self.expect {
            Some(keys) => keys.to_checks(vars, parts, &self.id)?,
            None => Vec::new(),
        };
        if matches!(action, Action::WaitUntil { .. }) && expect.is_empty() {
            return Err(flaw(&self.id, format!("step {id:?} needs an `expect` to wait for")));
        }
        if !ids.insert(id.clone()) {
            return Err(flaw(&self.id, format!("two steps have the id {id:?}")));
        }
        Ok(Step { id, action, requires, expect, fields, continue_on_failure: self.continue_on_failure })
    }

    fn take_action(&mut self, vars: &Variables, ids: &mut HashSet<String>) -> Result<Action, Flaw> {
        let id = self.id.clone();
        let need = |scalar: Option<Scalar>, key: &str| scalar.ok_or_else(|| missing(&id, key));
        let target = |scalar, key| vars.characteristic(&need(scalar, key)?);
        Ok(match self.action.value.clone().as_str() {
            "inspect" => Action::Inspect,
            "read" => Action::Read(target(self.characteristic.take(), "characteristic")?),
            "subscribe" => Action::Subscribe(
                target(self.characteristic.take(), "characteristic")?,
                vars.seconds(self.duration.take(), 5.0)?,
            ),
            "write" => {
                let to = target(self.characteristic.take(), "characteristic")?;
                Action::Write(self.take_write(to, vars)?)
            }
            "exchange" => {
                let to = target(self.write_characteristic.take(), "write_characteristic")?;
                let from = target(self.notify_characteristic.take(), "notify_characteristic")?;
                Action::Exchange(self.take_write(to, vars)?, from, vars.seconds(self.duration.take(), 5.0)?)
            }
            "sleep" => Action::Sleep(vars.seconds(Some(need(self.duration.take(), "duration")?), 0.0)?),
            "reconnect" => Action::Reconnect(vars.seconds(self.duration.take(), 0.0)?),
            "advertisement" => Action::Advertisement,
            "wait_until" => {
                let from = self.from.take();
                let source = match from.as_ref().map_or("read", |from| &from.value) {
                    "read" => Source::Reads(
                        target(self.characteristic.take(), "characteristic")?,
                        vars.seconds(self.interval.take(), 0.5)?,
                    ),
                    "notification" => Source::Notifications(target(self.characteristic.take(), "characteristic")?),
                    "advertisement" => Source::Advertisements,
                    _ => return Err(flaw(&id, "`from` must be read, notification or advertisement")),
                };
                Action::WaitUntil { source, timeout: vars.seconds(self.timeout.take(), 30.0)? }
            }
            "repeat" => {
                let times = vars.parse(&need(self.times.take(), "times")?, "a count of 1 or more")?;
                let steps = self.steps.take().ok_or_else(|| missing(&id, "steps"))?;
                Action::Repeat(times, into_steps(steps, &id, vars, ids)?)
            }
            other => {
                let known =
                    "inspect, read, subscribe, write, exchange, sleep, reconnect, advertisement, wait_until, repeat";
                return Err(flaw(&self.action, format!("{other:?} is not an action: use one of {known}")));
            }
        })
    }

    fn take_write(&mut self, to: NamedSelector, vars: &Variables) -> Result<Write, Flaw> {
        if !self.dangerous || self.requires.is_empty() {
            let guards = "`dangerous: true`, and `requires` with at least one earlier step";
            return Err(flaw(&self.id, format!("step {:?} writes, so it needs {guards}", self.id.value)));
        }
        let ValueKeys { hex, text, base64 } = self.value.take().ok_or_else(|| missing(&self.id, "value"))?;
        let fill = |scalar: Option<Scalar>| scalar.map(|scalar| vars.text(&scalar)).transpose();
        let payload = Payload { hex: fill(hex)?, text: fill(text)?, base64: fill(base64)? };
        let value = payload.bytes().map_err(|problem| flaw(&self.id, problem))?;
        let response = self.response.take().unwrap_or(true);
        let read_back = self.read_back.take().unwrap_or(false);
        Ok(Write { characteristic: to.selector, value, response: Some(response), read_back })
    }

    /// Returns the first key that the action did not take.
    fn unused_key(&self) -> Option<&'static str> {
        let keys = [
            ("fields", self.fields.is_some()),
            ("characteristic", self.characteristic.is_some()),
            ("write_characteristic", self.write_characteristic.is_some()),
            ("notify_characteristic", self.notify_characteristic.is_some()),
            ("value", self.value.is_some()),
            ("response", self.response.is_some()),
            ("read_back", self.read_back.is_some()),
            ("duration", self.duration.is_some()),
            ("timeout", self.timeout.is_some()),
            ("interval", self.interval.is_some()),
            ("from", self.from.is_some()),
            ("times", self.times.is_some()),
            ("steps", self.steps.is_some()),
        ];
        keys.into_iter().find(|(_, is_set)| *is_set).map(|(key, _)| key)
    }
}

fn check_field(field: &Field) -> Result<(), String> {
    if field.name.is_empty() {
        return Err("it needs a name".into());
    }
    field.check().map_err(|error| error.to_string())
}

fn into_steps(
    steps: Vec<StepKeys>,
    owner: &Scalar,
    vars: &Variables,
    ids: &mut HashSet<String>,
) -> Result<Vec<Step>, Flaw> {
    if steps.is_empty() {
        return Err(flaw(owner, "`steps` must not be empty"));
    }
    steps.into_iter().map(|step| step.into_step(vars, ids)).collect()
}

fn missing(id: &Scalar, key: &str) -> Flaw {
    flaw(id, format!("step {:?} needs `{key}`", id.value))
}

/// Counts the steps that a run takes, with every round of every `repeat`.
fn count_steps(steps: &[Step]) -> u64 {
    let mut count: u64 = 0;
    for step in steps {
        count = count.saturating_add(1);
        if let Action::Repeat(times, steps) = &step.action {
            count = count.saturating_add(count_steps(steps).saturating_mul(times.get().into()));
        }
    }
    count
}
