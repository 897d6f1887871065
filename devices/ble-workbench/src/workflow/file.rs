//! A workflow as it is written, and the checks that turn it into one that can run.

use std::collections::{BTreeMap, HashSet};

use bmahs_ble_decode::{Field, yaml::Flaw};
use serde::Deserialize;

use super::{
    Action, Named, Overrides, Source, Step, Workflow,
    expect::{ExpectKeys, Yield},
    vars::{Scalar, Variables, flaw},
};
use crate::payload::{Payload, Write};

/// Counting every round of every `repeat`.
const MAX_STEPS: u64 = 100_000;

pub fn parse(text: &str, overrides: &Overrides) -> Result<Workflow, Flaw> {
    bmahs_ble_decode::yaml::parse::<WorkflowKeys>(text, false)?.check(overrides)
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
    fn check(self, overrides: &Overrides) -> Result<Workflow, Flaw> {
        let declared = self.vars.unwrap_or_default();
        let defaults = declared.iter().filter_map(|(name, value)| Some((name.clone(), value.clone()?)));
        let vars = Variables::new(defaults.chain(overrides.vars.clone()).collect());
        let device = match (&overrides.device, &self.device) {
            (Some(device), _) => device.clone(),
            (None, Some(device)) => vars.word(device, "device")?,
            (None, None) => return Err((None, "it names no `device`, and --device is not given".into())),
        };
        let policy = self.policy.unwrap_or_default();
        let workflow = Workflow {
            name: vars.word(&self.name, "name")?,
            device,
            timeout: vars.seconds(self.timeout, 10.0)?,
            allow_write: policy.allow_write,
            confirm_device: policy.confirm_device.map(|device| vars.text(&device)).transpose()?,
            steps: check_steps(self.steps, &self.name, &vars, &mut HashSet::new())?,
        };
        if !(0.001..=600.0).contains(&workflow.timeout.as_secs_f64()) {
            return Err((None, "`timeout` must be 0.001 to 600 seconds".into()));
        }
        if rounds(&workflow.steps) > MAX_STEPS {
            return Err((None, format!("with its repeats it has more than {MAX_STEPS} steps")));
        }
        let is_stray = |name: &&String| !declared.contains_key(*name) && !vars.was_used(name);
        match overrides.vars.keys().find(is_stray) {
            Some(name) => Err((None, format!("it has no variable {name:?}"))),
            None => Ok(workflow),
        }
    }
}

impl StepKeys {
    fn check(mut self, vars: &Variables, ids: &mut HashSet<String>) -> Result<Step, Flaw> {
        let id = vars.word(&self.id, "id")?;
        let earlier = |required: &Scalar| {
            let name = vars.text(required)?;
            let unknown = || flaw(required, format!("step {id:?} requires {name:?}, which is not an earlier step"));
            ids.get(&name).cloned().ok_or_else(unknown)
        };
        let requires = self.requires.iter().map(earlier).collect::<Result<_, _>>()?;
        let action = self.action(vars, ids)?;
        let yields = Yield::of(&action);
        let fields = self.fields.take_if(|_| yields.value || yields.notifications).unwrap_or_default();
        if let Some(key) = self.stray_key() {
            return Err(flaw(&self.id, format!("step {id:?} has `{key}`, which `{}` does not take", action.name())));
        }
        for field in &fields {
            let named = if field.name.is_empty() { Err("it needs a name".into()) } else { Ok(()) };
            let sound = named.and(field.check().map_err(|error| error.to_string()));
            sound.map_err(|why: String| flaw(&self.id, format!("a field of step {id:?} is unusable: {why}")))?;
        }
        let expect = self.expect.map(|keys| keys.check(vars, yields, &self.id)).transpose()?.unwrap_or_default();
        if matches!(action, Action::WaitUntil { .. }) && expect.is_empty() {
            return Err(flaw(&self.id, format!("step {id:?} needs an `expect` to wait for")));
        }
        if !ids.insert(id.clone()) {
            return Err(flaw(&self.id, format!("two steps have the id {id:?}")));
        }
        Ok(Step { id, action, requires, expect, fields, continue_on_failure: self.continue_on_failure })
    }

    fn action(&mut self, vars: &Variables, ids: &mut HashSet<String>) -> Result<Action, Flaw> {
        let id = self.id.clone();
        let need = |scalar: Option<Scalar>, key: &str| scalar.ok_or_else(|| missing(&id, key));
        let target = |scalar, key| vars.target(&need(scalar, key)?);
        Ok(match &*self.action.value.clone() {
            "inspect" => Action::Inspect,
            "read" => Action::Read(target(self.characteristic.take(), "characteristic")?),
            "subscribe" => Action::Subscribe(
                target(self.characteristic.take(), "characteristic")?,
                vars.seconds(self.duration.take(), 5.0)?,
            ),
            "write" => {
                let to = target(self.characteristic.take(), "characteristic")?;
                Action::Write(self.write(to, vars)?)
            }
            "exchange" => {
                let to = target(self.write_characteristic.take(), "write_characteristic")?;
                let from = target(self.notify_characteristic.take(), "notify_characteristic")?;
                Action::Exchange(self.write(to, vars)?, from, vars.seconds(self.duration.take(), 5.0)?)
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
                Action::Repeat(times, check_steps(steps, &id, vars, ids)?)
            }
            other => {
                let known =
                    "inspect, read, subscribe, write, exchange, sleep, reconnect, advertisement, wait_until, repeat";
                return Err(flaw(&self.action, format!("{other:?} is not an action: use one of {known}")));
            }
        })
    }

    fn write(&mut self, to: Named, vars: &Variables) -> Result<Write, Flaw> {
        if !self.dangerous || self.requires.is_empty() {
            let guards = "`dangerous: true`, and `requires` with at least one earlier step";
            return Err(flaw(&self.id, format!("step {:?} writes, so it needs {guards}", self.id.value)));
        }
        let ValueKeys { hex, text, base64 } = self.value.take().ok_or_else(|| missing(&self.id, "value"))?;
        let fill = |scalar: Option<Scalar>| scalar.map(|scalar| vars.text(&scalar)).transpose();
        let payload = Payload { hex: fill(hex)?, text: fill(text)?, base64: fill(base64)? };
        let value = payload.bytes().map_err(|problem| flaw(&self.id, problem))?;
        let (response, read_back) = (self.response.take().unwrap_or(true), self.read_back.take().unwrap_or(false));
        Ok(Write { characteristic: to.selector, value, response: Some(response), read_back })
    }

    fn stray_key(&self) -> Option<&'static str> {
        macro_rules! first_set {
            ($($key:ident)*) => { None$(.or(self.$key.as_ref().map(|_| stringify!($key))))* };
        }
        first_set!(fields characteristic write_characteristic notify_characteristic value response read_back duration
            timeout interval from times steps)
    }
}

fn check_steps(
    steps: Vec<StepKeys>,
    owner: &Scalar,
    vars: &Variables,
    ids: &mut HashSet<String>,
) -> Result<Vec<Step>, Flaw> {
    if steps.is_empty() {
        return Err(flaw(owner, "`steps` must not be empty"));
    }
    steps.into_iter().map(|step| step.check(vars, ids)).collect()
}

fn missing(id: &Scalar, key: &str) -> Flaw {
    flaw(id, format!("step {:?} needs `{key}`", id.value))
}

fn rounds(steps: &[Step]) -> u64 {
    let within = |step: &Step| match &step.action {
        Action::Repeat(times, steps) => rounds(steps).saturating_mul(times.get().into()),
        _ => 0,
    };
    steps.iter().fold(0, |sum: u64, step| sum.saturating_add(within(step)).saturating_add(1))
}
