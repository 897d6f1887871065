//! Carries out a workflow's steps, on a live peripheral or on a recording.

use std::{collections::HashSet, ops::ControlFlow, time::Duration};

use async_trait::async_trait;
use bmahs_device::Progress;
use tokio::time::Instant;

use super::{Action, NamedSelector, Source, Step, Workflow, check::first_mismatch};
use crate::{
    payload::Write,
    problem::{Problem, Reason},
    results::{Advertiser, Output, StepOutcome, StepResult, WorkflowRun, step_label},
};

/// A condition returns true for the output that is waited for.
pub type Condition<'c> = &'c (dyn Fn(&Output) -> bool + Sync);

/// A backend is what a workflow runs on: a live peripheral or a recording.
#[async_trait]
pub trait Backend<'a>: Send {
    fn device(&self) -> Advertiser;
    /// Returns true if the same question can get another answer later.
    fn is_live(&self) -> bool;
    /// Refuses a write unless the caller allows them, and the peripheral is the one confirmed.
    fn may_write(&self, confirmed: &str) -> Result<(), Problem>;
    async fn connect(&mut self) -> Result<(), Problem>;
    async fn disconnect(&mut self) -> Result<(), Problem>;
    async fn sleep(&mut self, time: Duration);
    async fn inspect(&mut self) -> Result<Output<'a>, Problem>;
    async fn read(&mut self, from: &NamedSelector) -> Result<Output<'a>, Problem>;
    async fn subscribe(&mut self, to: &NamedSelector, duration: Duration) -> Result<Output<'a>, Problem>;
    async fn write(&mut self, write: &Write) -> Result<Output<'a>, Problem>;
    async fn exchange(
        &mut self,
        write: &Write,
        from: &NamedSelector,
        duration: Duration,
    ) -> Result<Output<'a>, Problem>;
    /// Returns the first notification that meets the condition, or else the last that came, if any did.
    async fn notification(
        &mut self,
        of: &NamedSelector,
        limit: Duration,
        condition: Condition<'_>,
    ) -> Result<Option<Output<'a>>, Problem>;
    /// Returns the next advertisement, unless none comes in time.
    async fn advertisement(&mut self, limit: Duration) -> Result<Option<Output<'a>>, Problem>;
}

struct Runner<'a, 'r> {
    workflow: &'r Workflow,
    backend: &'r mut dyn Backend<'a>,
    progress: &'r Progress,
    results: Vec<StepResult<'a>>,
    /// These are the ids of the steps that have passed.
    passed: HashSet<&'r str>,
    /// This has the round of each `repeat` that is under way, outermost first.
    rounds: Vec<u32>,
}

/// Runs a workflow. A step that fails is part of the result, so this fails only if the first connection does.
pub async fn run<'a>(
    workflow: &Workflow,
    backend: &mut dyn Backend<'a>,
    session: &str,
    progress: &Progress,
) -> Result<WorkflowRun<'a>, Problem> {
    if workflow.steps.first().is_some_and(|step| step.action.needs_link()) {
        backend.connect().await?;
    }
    let device = backend.device();
    let mut runner =
        Runner { workflow, backend, progress, results: Vec::new(), passed: HashSet::new(), rounds: Vec::new() };
    let not_reached = match runner.run_steps(&workflow.steps).await {
        ControlFlow::Continue(()) => Vec::new(),
        ControlFlow::Break(rest) => rest.iter().map(|step| step.id.clone()).collect(),
    };
    Ok(WorkflowRun { name: workflow.name.clone(), device, session: session.into(), steps: runner.results, not_reached })
}

impl<'a, 'r> Runner<'a, 'r> {
    /// Runs steps in order. If a failure stops them, it breaks with those that were not reached.
    async fn run_steps(&mut self, steps: &'r [Step]) -> ControlFlow<&'r [Step]> {
        for (index, step) in steps.iter().enumerate() {
            self.progress.report(format!("Step {}", step.id));
            let began = Instant::now();
            let outcome = self.run_step(step).await;
            let has_passed = outcome.problem().is_none();
            self.results.push(StepResult {
                id: step.id.clone(),
                action: step.action.name(),
                rounds: self.rounds.clone(),
                took: self.backend.is_live().then(|| began.elapsed()),
                outcome,
            });
            if has_passed {
                self.passed.insert(&step.id);
            } else if !step.continue_on_failure {
                return ControlFlow::Break(&steps[index + 1..]);
            }
        }
        ControlFlow::Continue(())
    }

    async fn run_step(&mut self, step: &'r Step) -> StepOutcome<'a> {
        let missing: Vec<_> = step.requires.iter().filter(|id| !self.passed.contains(id.as_str())).cloned().collect();
        if !missing.is_empty() {
            return StepOutcome::Blocked(missing);
        }
        let output = match self.run_action(step).await {
            Ok(output) => output,
            Err(problem) => return StepOutcome::Failed(problem),
        };
        let mut mismatch = None;
        if output.problem().is_none() {
            mismatch = first_mismatch(&output, &step.expect, &step.fields);
        }
        if let Some(message) = &mut mismatch
            && let Action::WaitUntil { timeout, .. } = &step.action
        {
            *message = format!("after {} s, still {message}", timeout.as_secs_f64());
        }
        StepOutcome::Ran { output: Box::new(output), mismatch }
    }

    async fn run_action(&mut self, step: &'r Step) -> Result<Output<'a>, Problem> {
        match &step.action {
            Action::Inspect => self.backend.inspect().await,
            Action::Read(from) => self.backend.read(from).await,
            Action::Subscribe(to, duration) => self.backend.subscribe(to, *duration).await,
            Action::Write(write) => {
                self.check_write_policy()?;
                self.backend.write(write).await
            }
            Action::Exchange(write, from, duration) => {
                self.check_write_policy()?;
                self.backend.exchange(write, from, *duration).await
            }
            Action::Sleep(time) => {
                self.backend.sleep(*time).await;
                Ok(Output::Nothing)
            }
            Action::Reconnect(pause) => {
                self.backend.disconnect().await?;
                self.backend.sleep(*pause).await;
                self.backend.connect().await?;
                Ok(Output::Nothing)
            }
            Action::Advertisement => self.wait(&Source::Advertisements, self.workflow.timeout, &|_| true).await,
            Action::WaitUntil { source, timeout } => {
                let passes = |output: &Output| first_mismatch(output, &step.expect, &step.fields).is_none();
                self.wait(source, *timeout, &passes).await
            }
            Action::Repeat(times, steps) => {
                Box::pin(self.repeat(times.get(), steps)).await?;
                Ok(Output::Nothing)
            }
        }
    }

    fn check_write_policy(&self) -> Result<(), Problem> {
        let Workflow { allow_write: true, confirm_device: Some(confirmed), .. } = self.workflow else {
            let needs = "`allow_write: true` and `confirm_device`";
            let refusal = Problem::denied(format!("The workflow's `policy` needs {needs}. Nothing was sent."));
            return Err(refusal.with("expected_device", self.backend.device().identifier));
        };
        self.backend.may_write(confirmed)
    }

    /// Returns the first output that meets the condition, or the last one before the time ran out.
    async fn wait(
        &mut self,
        source: &Source,
        limit: Duration,
        condition: Condition<'_>,
    ) -> Result<Output<'a>, Problem> {
        let deadline = Instant::now() + limit;
        let time_left = || deadline.saturating_duration_since(Instant::now());
        let mut last = None;
        loop {
            let next = match source {
                Source::Reads(from, _) => Some(self.backend.read(from).await?),
                Source::Advertisements => self.backend.advertisement(time_left()).await?,
                Source::Notifications(of) => {
                    // The backend does all the waiting, on one subscription.
                    last = self.backend.notification(of, limit, condition).await?;
                    break;
                }
            };
            last = next.or(last);
            if time_left().is_zero() || !self.backend.is_live() || last.as_ref().is_some_and(condition) {
                break;
            }
            if let Source::Reads(_, interval) = source {
                self.backend.sleep(time_left().min(*interval)).await;
            }
        }
        last.ok_or_else(|| {
            let message = format!("nothing was heard within {} s", limit.as_secs_f64());
            Problem::new(Reason::AssertionFailed, message)
        })
    }

    /// Runs the rounds of a `repeat`, which fails as the first of its steps that failed.
    async fn repeat(&mut self, times: u32, steps: &'r [Step]) -> Result<(), Problem> {
        let first = self.results.len();
        for round in 1..=times {
            self.forget_passes(steps);
            self.rounds.push(round);
            let flow = self.run_steps(steps).await;
            self.rounds.pop();
            if flow.is_break() {
                break;
            }
        }
        for result in &self.results[first..] {
            if let Some(problem) = result.outcome.problem() {
                let label = step_label(&result.id, &result.rounds);
                return Err(problem.with_message(format!("its step {label} failed")));
            }
        }
        Ok(())
    }

    /// What passed in the last round must not let a write through in this one.
    fn forget_passes(&mut self, steps: &[Step]) {
        for step in steps {
            self.passed.remove(step.id.as_str());
            if let Action::Repeat(_, steps) = &step.action {
                self.forget_passes(steps);
            }
        }
    }
}
