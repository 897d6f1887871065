//! The operations `run` and `verify`: a workflow on a live peripheral.
//!
//! They are two so that the gateway knows, before a file is opened, whether raw bytes may be written.

use std::time::Duration;

use async_trait::async_trait;
use bmahs_ble::{Time, central::Hold, radio::Error};
use bmahs_protocol::{Arg, Fields, Kind, Operation, fields};
use bmahs_source::Access;
use serde_json::Value;
use tokio::time::{Instant, sleep, timeout_at};
use uuid::Uuid;

use super::{Op, Reply, Request, Span, Target};
use crate::{
    blea,
    evidence::{Answer, Folder},
    meaning,
    payload::Write,
    problem::{Problem, Reason},
    results::Advertiser,
    wanted::Wanted,
    workflow::{self, Named, Overrides, Subject, Test, Workflow},
};

const RUN: &str = "run";
/// A run is given up after this, whatever its steps add up to.
const LONGEST: Duration = Duration::from_secs(30 * 86_400);
/// Of each step, in a short result.
const SHOWN_NOTIFICATIONS: usize = 20;
const LOOK_EVERY: Duration = Duration::from_millis(100);

struct Live<'r> {
    request: &'r Request,
    target: Target,
    timeout: Duration,
    /// The link that the steps share.
    link: Option<Hold>,
}

pub fn ops() -> Vec<Op> {
    let operation = |name, about| {
        Operation::new(name, about)
            .arg(Arg::string("workflow", "A name in the workflows folder; `files` lists them.").example("smoke-test"))
            .arg(Arg::string("peripheral", "An address, id or exact name, in place of the file's.").optional())
            .arg(vars_arg())
            .result("Every step passed. Otherwise the call fails, with the steps under `result`.")
            .returns(Arg::new("steps", Kind::Array, "Each with its id and what it saw."))
    };
    let run = operation(RUN, "Runs one of the operator's workflows. Its writes need the operator's grant.");
    let verify = operation("verify", "Runs one of the operator's workflows, and refuses any write in it.");
    let op = |operation| {
        Op::new(operation, |it| Box::pin(run_workflow(it)))
            .naming(|it| load(it)?.device.parse().map(Some))
            .lasting(|it| load(it).map_or(Duration::ZERO, |workflow| workflow.longest().min(LONGEST)))
            .timed()
            .shaped()
    };
    vec![op(run).access(Access::RawWrites), op(verify)]
}

pub(super) fn vars_arg() -> Arg {
    Arg::new("vars", Kind::Object, "The workflow's variables, by name.").optional()
}

pub(super) fn load(request: &Request) -> Result<Workflow, Problem> {
    let call = &request.call;
    let text = |(name, value): (String, Value)| (name, value.as_str().map_or_else(|| value.to_string(), str::to_owned));
    let vars = call.optional::<Fields>("vars")?.unwrap_or_default().into_iter().map(text).collect();
    let name = call.optional::<String>("workflow")?.ok_or_else(|| Problem::config("Say which workflow."))?;
    let path = request.files.existing(Folder::Workflows, &name)?;
    Workflow::load(&path, &Overrides { device: call.optional("peripheral")?, vars })
}

/// Without what every step repeats.
pub(super) fn trimmed(mut answer: Answer) -> Answer {
    for step in answer.steps.iter_mut().flatten() {
        let is_about_device = step.fields.get("operation").is_none();
        step.fields.retain(|key, _| match &**key {
            "device" => is_about_device,
            key => !["session_id", "profile", "cleanup"].contains(&key),
        });
    }
    answer
}

async fn run_workflow(request: &Request) -> Reply {
    let workflow = load(request)?;
    let mut target = request.target().await?;
    target.timeout = Some(workflow.timeout);
    let mut live = Live { request, target, timeout: workflow.timeout, link: None };
    let session = Uuid::new_v4().simple().to_string();
    let answer = workflow::run(&workflow, &mut live, &session, &request.context.progress).await?;
    Ok(if request.flag("full") { answer.outline(usize::MAX) } else { trimmed(answer).outline(SHOWN_NOTIFICATIONS) })
}

impl Live<'_> {
    /// Does `work` on the shared link. A link that has fallen fails one step, so that a restart does not pass unseen.
    async fn on_link<T>(&mut self, work: impl AsyncFnOnce(&Target) -> Result<T, Problem>) -> Result<T, Problem> {
        let outcome = match &self.link {
            None => self.connect().await,
            Some(link) => match self.target.open().await {
                Ok(connection) if connection.linked_at() != link.linked_at() => Err(Error::Lost.into()),
                opened => opened.map(drop),
            },
        };
        let outcome = match outcome {
            Ok(()) => work(&self.target).await,
            Err(problem) => Err(problem),
        };
        self.link.take_if(|link| outcome.is_err() && !link.is_up());
        outcome
    }

    async fn answer<'a>(&mut self, work: impl AsyncFnOnce(&Target) -> Reply) -> Result<Answer<'a>, Problem> {
        let mut result = self.on_link(work).await?;
        result.shift_remove("reconnected");
        self.link.take_if(|link| result["ok"] != true && !link.is_up());
        Ok(result.into())
    }

    async fn let_go(&mut self) {
        self.link = None;
        self.target.disconnect().await;
    }
}

#[async_trait]
impl<'a> Subject<'a> for Live<'_> {
    fn device(&self) -> Fields {
        blea::device(&Advertiser::from(&self.target.sighting))
    }

    fn is_live(&self) -> bool {
        true
    }

    fn may_write(&self, confirmed: &str) -> Result<(), Problem> {
        let address = self.target.sighting.address;
        let refusal = if self.request.call.action() != RUN {
            Problem::denied(
                "This run may not write: that takes --allow-write, or the operation `run`. Nothing was sent.",
            )
        } else if confirmed.parse().ok() != Some(Wanted::Address(address)) {
            let message = format!("The peripheral is {address}, not the one in `confirm_device`. Nothing was sent.");
            Problem::denied(message).with("received_confirmation", confirmed)
        } else {
            return Ok(());
        };
        Err(refusal.with("expected_device", address.to_string()))
    }

    async fn connect(&mut self) -> Result<(), Problem> {
        self.link = Some(self.target.open().await?.hold());
        Ok(())
    }

    async fn disconnect(&mut self) -> Result<(), Problem> {
        self.let_go().await;
        let end = Instant::now() + self.timeout;
        while self.request.fleet.central.is_connected(self.target.sighting.address).await {
            if Instant::now() >= end {
                return Err(Problem::new(Reason::Timeout, "The link did not end: another caller or program keeps it."));
            }
            sleep(LOOK_EVERY).await;
        }
        Ok(())
    }

    async fn sleep(&mut self, time: Duration) {
        sleep(time).await;
    }

    async fn inspect(&mut self) -> Result<Answer<'a>, Problem> {
        self.answer(async |target| Ok(blea::result(&target.inspect().await?))).await
    }

    async fn read(&mut self, from: &Named) -> Result<Answer<'a>, Problem> {
        let selector = from.selector;
        let mut read = self.on_link(async move |target| target.read(&selector, None).await).await?;
        // The workbench tries a read again on a new link, which here would hide that the old one fell.
        if std::mem::take(&mut read.reconnected) && self.link.take_if(|link| !link.is_up()).is_some() {
            return Err(Error::Lost.into());
        }
        Ok(blea::result(&read).into())
    }

    async fn subscribe(&mut self, to: &Named, duration: Duration) -> Result<Answer<'a>, Problem> {
        let selector = to.selector;
        self.answer(async move |target| {
            let (start, listening) = target.start_subscribe(&selector).await?;
            Ok(blea::collected(&listening.collect(start, Span { duration, count: None }).await))
        })
        .await
    }

    async fn write(&mut self, write: &Write, reply: Option<(&Named, Duration)>) -> Result<Answer<'a>, Problem> {
        let (write, reply) =
            (write.clone(), reply.map(|(from, duration)| (from.selector, Span { duration, count: None })));
        self.answer(async move |target| match reply {
            Some((from, span)) => {
                let (start, listening) = target.start_exchange(&write, &from).await?;
                Ok(blea::collected(&listening.collect(start, span).await))
            }
            None => Ok(blea::result(&target.write(&write).await?)),
        })
        .await
    }

    async fn notification(&mut self, of: &Named, limit: Duration, test: Test<'_>) -> Result<Option<Fields>, Problem> {
        let selector = of.selector;
        let (_, mut listening) = self.on_link(async move |target| target.start_subscribe(&selector).await).await?;
        let (end, mut last) = (Instant::now() + limit, None);
        while let Ok(note) = timeout_at(end, listening.next()).await {
            let answer = Answer::from(blea::notification(&note.inspect_err(|_| self.link = None)?));
            let is_last = test(&answer) || Instant::now() >= end;
            last = Some(answer.fields);
            if is_last {
                break;
            }
        }
        listening.stop(None).await;
        Ok(last)
    }

    async fn advertisement(&mut self, limit: Duration) -> Result<Option<Fields>, Problem> {
        self.let_go().await;
        let (central, address, since) = (&self.request.fleet.central, self.target.sighting.address, Some(Time::now()));
        let fresh = || central.nearby().get(address).filter(|it| it.heard > since).map(|it| it.sighting.clone());
        self.target.sighting = match central.listen_until(limit, fresh).await {
            Err(Error::NotHeard) => return Ok(None),
            heard => heard?,
        };
        let decoded = meaning::of_advertisement(&self.target.sighting.advertisement);
        let mut heard = fields! { "device": self.device() };
        blea::put_decoded(&mut heard, decoded.as_ref());
        Ok(Some(heard))
    }
}
