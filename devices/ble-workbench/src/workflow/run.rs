//! Carries out a workflow's steps, on a live peripheral or on a recording.

use std::{collections::HashSet, time::Duration};

use async_trait::async_trait;
use bmahs_device::Progress;
use bmahs_protocol::{Fields, fields};
use serde_json::Value;
use tokio::time::Instant;

use super::{Action, Named, Source, Step, Workflow, check::Seen};
use crate::{
    blea,
    evidence::Answer,
    payload::Write,
    problem::{Problem, Reason},
};

pub type Outcome<'a> = Result<Answer<'a>, Problem>;
/// Whether a result is the one that is waited for.
pub type Test<'t> = &'t (dyn Fn(&Answer) -> bool + Sync);

/// What a workflow runs on. Each method gives the result of the command of its name.
#[async_trait]
pub trait Subject<'a>: Send {
    /// BLEA's device object.
    fn device(&self) -> Fields;
    /// Whether the same question can get another answer later.
    fn is_live(&self) -> bool;
    /// Refuses a write unless the caller allows them, and the peripheral is the one confirmed.
    fn may_write(&self, confirmed: &str) -> Result<(), Problem>;
    async fn connect(&mut self) -> Result<(), Problem>;
    async fn disconnect(&mut self) -> Result<(), Problem>;
    async fn sleep(&mut self, time: Duration);
    async fn inspect(&mut self) -> Outcome<'a>;
    async fn read(&mut self, from: &Named) -> Outcome<'a>;
    async fn subscribe(&mut self, to: &Named, duration: Duration) -> Outcome<'a>;
    /// With `reply`, an exchange.
    async fn write(&mut self, write: &Write, reply: Option<(&Named, Duration)>) -> Outcome<'a>;
    /// The first notification that passes, or else the last that came, if any did.
    async fn notification(&mut self, of: &Named, limit: Duration, test: Test<'_>) -> Result<Option<Fields>, Problem>;
    /// The next one, as the key `device`, unless none comes in time.
    async fn advertisement(&mut self, limit: Duration) -> Result<Option<Fields>, Problem>;
}

struct Runner<'a, 'r> {
    workflow: &'r Workflow,
    subject: &'r mut dyn Subject<'a>,
    session: &'r str,
    progress: &'r Progress,
    results: Vec<Answer<'a>>,
    passed: HashSet<&'r str>,
    /// The round of each `repeat` that is under way, outermost first.
    rounds: Vec<u32>,
}

/// Fails only if the first connection does.
pub async fn run<'a>(
    workflow: &Workflow,
    subject: &mut dyn Subject<'a>,
    session: &str,
    progress: &Progress,
) -> Outcome<'a> {
    if workflow.steps.first().is_some_and(|step| step.action.needs_link()) {
        subject.connect().await?;
    }
    let device = subject.device();
    let mut runner = Runner {
        workflow,
        subject,
        session,
        progress,
        results: Vec::new(),
        passed: HashSet::new(),
        rounds: Vec::new(),
    };
    let reached = runner.steps(&workflow.steps).await.err().unwrap_or(workflow.steps.len());
    let failed = runner.results.iter().find(|result| !result.is_ok()).map(|result| &result.fields);
    let mut fields = fields! {
        "ok": failed.is_none(),
        "operation": "workflow",
        "name": workflow.name,
        "device": device,
        "failed_step": failed.map(|step| &step["id"]),
        "exit_code": failed.map_or(&0.into(), |step| &step["exit_code"]),
    };
    let left: Vec<_> = workflow.steps[reached..].iter().map(|step| &*step.id).collect();
    fields.extend((!left.is_empty()).then(|| ("not_reached".to_owned(), left.into())));
    Ok(Answer { fields, notifications: None, steps: Some(runner.results) })
}

impl<'a, 'r> Runner<'a, 'r> {
    /// If a failure stops them, how many were reached.
    async fn steps(&mut self, steps: &'r [Step]) -> Result<(), usize> {
        for (index, step) in steps.iter().enumerate() {
            self.progress.report(format!("Step {}", step.id));
            let began = Instant::now();
            let mut answer = self.step(step).await.unwrap_or_else(|problem| problem.to_fields().into());
            let mut result = fields! { "id": step.id, "action": step.action.name() };
            result.extend((!self.rounds.is_empty()).then(|| ("round".to_owned(), self.rounds.clone().into())));
            result.append(&mut answer.fields);
            // A result that was cut short has its error inside, and a step has it at the top.
            if let Some(Value::Object(error)) = result.shift_remove("error") {
                result.extend(error);
            }
            result.shift_remove("duration_ms");
            if self.subject.is_live() {
                result.insert("duration_ms".into(), blea::millis(began.elapsed()).into());
            }
            answer.fields = result;
            let is_ok = answer.is_ok();
            self.results.push(answer);
            if is_ok {
                self.passed.insert(&step.id);
            } else if !step.continue_on_failure {
                return Err(index + 1);
            }
        }
        Ok(())
    }

    async fn step(&mut self, step: &'r Step) -> Outcome<'a> {
        let missing: Vec<_> = step.requires.iter().filter(|id| !self.passed.contains(&***id)).collect();
        if !missing.is_empty() {
            let mut refusal = Problem::denied("A step that this one requires did not pass.").to_fields();
            refusal.extend(fields! { "missing": missing });
            return Ok(refusal.into());
        }
        let done = || Answer::from(fields! { "ok": true, "exit_code": 0 });
        let judge = |answer: &Answer| Seen::new(answer).judge(&step.expect, &step.fields);
        let mut answer = match &step.action {
            Action::Inspect => self.subject.inspect().await?,
            Action::Read(from) => self.subject.read(from).await?,
            Action::Subscribe(to, duration) => self.subject.subscribe(to, *duration).await?,
            Action::Write(write) => self.write(write, None).await?,
            Action::Exchange(write, from, duration) => self.write(write, Some((from, *duration))).await?,
            Action::Sleep(time) => {
                self.subject.sleep(*time).await;
                done()
            }
            Action::Reconnect(pause) => {
                self.subject.disconnect().await?;
                self.subject.sleep(*pause).await;
                self.subject.connect().await.map(|()| done())?
            }
            Action::Advertisement => self.wait(&Source::Advertisements, self.workflow.timeout, &|_| true).await?,
            Action::WaitUntil { source, timeout } => self.wait(source, *timeout, &|it| judge(it).is_ok()).await?,
            Action::Repeat(times, steps) => return Box::pin(self.repeat(times.get(), steps)).await.map(|()| done()),
        };
        if let Some(operation) = answer.fields.get("operation").and_then(Value::as_str) {
            answer.fields.extend(fields! { "operation": format!("session_{operation}"), "session_id": self.session });
        }
        if let Some(mut message) = answer.is_ok().then(|| judge(&answer).err()).flatten() {
            if let Action::WaitUntil { timeout, .. } = &step.action {
                message = format!("after {} s, still {message}", timeout.as_secs_f64());
            }
            let mut failure = Problem::new(Reason::AssertionFailed, message).to_fields();
            failure.shift_remove("details");
            answer.fields.extend(failure);
        }
        Ok(answer)
    }

    async fn write(&mut self, write: &Write, reply: Option<(&Named, Duration)>) -> Outcome<'a> {
        let Workflow { allow_write: true, confirm_device: Some(confirmed), .. } = self.workflow else {
            let needs = "`allow_write: true` and `confirm_device`";
            let refusal = Problem::denied(format!("The workflow's `policy` needs {needs}. Nothing was sent."));
            return Err(refusal.with("expected_device", self.subject.device()["identifier"].clone()));
        };
        self.subject.may_write(confirmed)?;
        self.subject.write(write, reply).await
    }

    /// The first result that passes, or the last one before the time ran out.
    async fn wait(&mut self, source: &Source, limit: Duration, test: Test<'_>) -> Outcome<'a> {
        let (end, mut last) = (Instant::now() + limit, None);
        let left = || end.saturating_duration_since(Instant::now());
        let passed = |fields: Fields| {
            Answer::from(fields! { "ok": true, "exit_code": 0 }.into_iter().chain(fields).collect::<Fields>())
        };
        loop {
            let (next, is_over) = match source {
                Source::Reads(from, _) => (Some(self.subject.read(from).await?), false),
                Source::Notifications(of) => (self.subject.notification(of, limit, test).await?.map(passed), true),
                Source::Advertisements => (self.subject.advertisement(left()).await?.map(passed), false),
            };
            last = next.or(last);
            if is_over || left().is_zero() || !self.subject.is_live() || last.as_ref().is_some_and(test) {
                let silence = || format!("nothing was heard within {} s", limit.as_secs_f64());
                return last.ok_or_else(|| Problem::new(Reason::AssertionFailed, silence()));
            }
            if let Source::Reads(_, interval) = source {
                self.subject.sleep(left().min(*interval)).await;
            }
        }
    }

    async fn repeat(&mut self, times: u32, steps: &'r [Step]) -> Result<(), Problem> {
        let first = self.results.len();
        for round in 1..=times {
            self.forget(steps);
            self.rounds.push(round);
            let stopped = self.steps(steps).await.is_err();
            self.rounds.pop();
            if stopped {
                break;
            }
        }
        let Some(failed) = self.results[first..].iter().find(|result| !result.is_ok()) else { return Ok(()) };
        let message = format!("its step {} failed", super::junit::label(&failed.fields));
        Err(Problem::from_fields(&failed.fields).saying(message))
    }

    /// What passed in the last round does not let a write through in this one.
    fn forget(&mut self, steps: &[Step]) {
        for step in steps {
            self.passed.remove(&*step.id);
            if let Action::Repeat(_, steps) = &step.action {
                self.forget(steps);
            }
        }
    }
}
