//! Rules: calls that are made later, at a time or when a device does something.
//!
//! A rule is its maker calling later. Each run opens a session with the rights that the maker has then, and sends a
//! batch through it. This file has what a front end calls, and `runner.rs` has what happens unasked.

mod add;
mod clock;
mod crossing;
mod events;
mod heartbeat;
mod info;
mod launch;
mod queue;
mod rights;
mod rule;
mod run;
mod runner;
mod schedule;
mod store;
#[cfg(test)]
mod tests;
mod trigger;
mod watch;
mod when;

use std::{
    any::Any,
    io,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

pub use add::{AddedRule, NewRule};
use bmahs_device::{Context, async_trait};
use bmahs_protocol::{Failure, Fields, GatewayReason, fields, secrets::Secrets};
pub use clock::{Clock, Moment, SystemClock};
use heartbeat::Heartbeat;
pub use info::{RuleInfo, RuleList, RunInfo};
use parking_lot::Mutex;
use queue::DeviceQueues;
pub use rights::Credentials;
pub use rule::RunOutcome;
use rule::{Rule, RuleState, Run};
use runner::Runner;
use schedule::Now;
use store::{RuleStore, Snapshot, Writer};
use tokio::{
    sync::{mpsc, oneshot},
    time::timeout,
};
use tokio_util::{sync::CancellationToken, task::TaskTracker};

use crate::{
    audit, failures,
    gateway::{Gateway, Service},
    policy::Rights,
    session::{CallReport, Session},
    text::{self, fold},
};

pub const MAX_RULES: usize = 1000;
/// Runs get this long to give back their leases when the gateway stops.
const STOP_TIMEOUT: Duration = Duration::from_millis(1200);
const MAX_PROBLEMS: usize = 10;
const MAX_CANDIDATES: usize = 8;

/// The rules of a state folder, as one gateway has them.
pub struct Rules {
    store: Arc<RuleStore>,
    options: Arc<RulesOptions>,
    runner_requests: mpsc::UnboundedSender<oneshot::Sender<()>>,
    /// This is true while the runner cannot read or write the folder.
    is_blocked: AtomicBool,
    runs: TaskTracker,
    queues: DeviceQueues,
    heartbeat: Mutex<Heartbeat>,
    stopping: CancellationToken,
}

/// What the program tells the rules.
pub struct RulesOptions {
    pub role: Role,
    pub clock: Arc<dyn Clock>,
    pub credentials: Arc<dyn Credentials>,
    /// This is the same for two gateways only if their policies come from the same file and variables.
    pub settings_origin: String,
    /// Files are read and written on the gateway's own thread. A simulation needs that in order to repeat exactly.
    pub blocks_on_files: bool,
}

/// How long a gateway is expected to run.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    Lasting,
    /// It ends with its client, and runs the rules only while no lasting gateway does.
    WithClient,
    /// It runs no rules, since it serves one command or reaches only some of the devices.
    Command,
}

impl Rules {
    /// Gives a gateway the rules of its state folder. Fails only if it has no such folder.
    pub fn start(gateway: &Arc<Gateway>, options: RulesOptions) -> io::Result<()> {
        let (runner_requests, requests) = mpsc::unbounded_channel();
        let rules = Arc::new(Self {
            store: RuleStore::new(&gateway.config.state()?, options.blocks_on_files),
            options: Arc::new(options),
            runner_requests,
            is_blocked: AtomicBool::new(false),
            runs: TaskTracker::new(),
            queues: DeviceQueues::default(),
            heartbeat: Mutex::default(),
            stopping: CancellationToken::new(),
        });
        if gateway.rules.set(rules.clone()).is_ok() && rules.options.role != Role::Command {
            gateway.spawn(Runner::new(rules, gateway.clone()).work(requests));
        }
        Ok(())
    }

    pub fn of(gateway: &Gateway) -> Result<&Self, Failure> {
        let rules = gateway.rules.get().and_then(|service| (&**service as &dyn Any).downcast_ref());
        rules.ok_or_else(|| failures::own("storage", "This gateway has no state folder, so it keeps no rules."))
    }

    /// Returns the rules that the owner may know of. It changes nothing, so a page can ask again and again.
    pub async fn list(&self, session: &Session, context: &Context) -> Result<RuleList, Failure> {
        let snapshot = self.snapshot().await?;
        let mut rules: Vec<_> = snapshot.rules.values().filter(|rule| Self::may_see(session, rule, context)).collect();
        rules.sort_by_key(|rule| rule.added.date);
        let now = self.now();
        let rules = rules.into_iter().map(|rule| RuleInfo::new(rule, &now)).collect();
        Ok(RuleList { rules, damaged: describe_damage(&snapshot).collect() })
    }

    /// Notes that the owner has been shown the problems of these rules. One that has come up since stays unseen, and so
    /// does one that only a guest has seen: a limited token that is not the maker's.
    pub async fn mark_seen(&self, session: &Session, shown: &[RuleInfo]) -> Result<(), Failure> {
        let is_limited = session.policy.rights != Rights::default();
        let snapshot = self.snapshot().await?;
        for info in shown {
            let Some(problem) = info.problem.clone() else { continue };
            let Some(rule) = snapshot.rules.values().find(|rule| rule.name == info.name) else { continue };
            if is_limited && rule.maker.credential_id != session.options().credential_id {
                continue;
            }
            let zone = self.options.clock.zone();
            let clearing = move |rule: &mut Rule| rule.state.unseen.take_if(|run| RunInfo::new(run, &zone) == problem);
            self.store.update(&rule.id, clearing).await.map_err(storage_failure)?;
        }
        Ok(())
    }

    /// Returns a line for each of the latest problems that the owner may know of, and that nobody has seen.
    pub async fn problems(&self, session: &Session) -> Vec<String> {
        let snapshot = match self.store.latest() {
            Some(snapshot) => snapshot,
            None => self.store.current().await.unwrap_or_default(),
        };
        let mut runs = Vec::new();
        for rule in snapshot.rules.values() {
            if let Some(run) = &rule.state.unseen
                && rule.is_within_rights_of(session)
            {
                runs.push((&rule.name, run));
            }
        }
        runs.sort_by_key(|(_, run)| -run.at);
        let describe = |(name, run): (&String, &Run)| {
            let at = clock::show(run.at, &self.options.clock.zone());
            format!("The rule {name:?}: {} at {at}. {}", run.outcome.name(), run.why)
        };
        let mut problems = Vec::new();
        if self.is_blocked.load(Relaxed) {
            problems
                .push("Timed rules do not run, because their folder cannot be written. Is the disk full?".to_owned());
        }
        problems.extend(runs.into_iter().map(describe).chain(describe_damage(&snapshot)).take(MAX_PROBLEMS));
        problems
    }

    /// Removes a rule. A run of it that is waiting sends nothing more. The operator can also name a damaged one.
    pub async fn cancel(&self, session: &Session, name: &str, context: &Context) -> Result<(), Failure> {
        let is_damaged = self.snapshot().await?.damaged.contains_key(name);
        let rule = if is_damaged && session.is_operator(context) {
            None
        } else {
            Some(self.find(session, name, context).await?)
        };
        session.with_owner_check(context.clone()).last_check.check()?;
        let id = rule.as_ref().map_or(name, |rule| &rule.id).to_owned();
        let removing = move |writer: &mut Writer<'_>| match writer.remove(&id) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
            outcome => outcome,
        };
        self.store.write(removing).await.map_err(storage_failure)?;
        self.wake_runner().await;
        if let Some(rule) = rule {
            self.audit(session, "cancel", &RuleInfo::new(&rule, &self.now()), context);
        }
        Ok(())
    }

    /// Makes a rule's calls now, as a batch of this owner. What needs approval is asked for again.
    pub async fn run(&self, session: &Session, name: &str, context: &Context) -> Result<Vec<CallReport>, Failure> {
        let rule = self.find(session, name, context).await?;
        // The arguments are the maker's, and may hold a PIN that is to be of no use once the maker may not give it.
        let maker = rule.open_session(&session.gateway, &self.options, Duration::ZERO);
        if !maker.is_ok_and(|maker| rule.is_within_rights_of(&maker)) {
            let message = "Its maker may no longer make these calls, so nothing was sent. Cancel it, and add it again.";
            return Err(Failure::gateway(GatewayReason::Policy, message));
        }
        let began = self.options.clock.now().date;
        // A refusal here may be a question that the client will answer, so it is no outcome of the rule.
        let reports = run::call_by_id(session, &rule.steps(), context).await?;
        self.audit(session, "run", &RuleInfo::new(&rule, &self.now()), context);
        let (outcome, why) = run::judge(&rule, &run::failures_among(0.., &reports));
        // The caller sees how it went, so it is no problem to be shown later.
        let noting = move |state: &mut RuleState| {
            if !state.is_running() && !state.is_off {
                state.last = Some(Run::new(began, outcome, why));
            }
        };
        self.save_state(&rule, noting).await;
        Ok(reports)
    }

    async fn find(&self, session: &Session, name: &str, context: &Context) -> Result<Arc<Rule>, Failure> {
        let snapshot = self.snapshot().await?;
        let visible: Vec<_> = snapshot.rules.values().filter(|rule| Self::may_see(session, rule, context)).collect();
        let wanted = fold(name);
        if let Some(rule) = visible.iter().find(|rule| fold(&rule.name) == wanted) {
            return Ok(Arc::clone(rule));
        }
        let names = visible.iter().map(|rule| ([rule.name.as_str()], rule.name.as_str()));
        let message =
            format!("No rule is named {:?}. Use a candidate only if it is what you mean.", text::cut(name, 80));
        Err(Failure::bad_arg(message).with("candidates", text::nearest(name, names, MAX_CANDIDATES)))
    }

    fn may_see(session: &Session, rule: &Rule, context: &Context) -> bool {
        session.is_operator(context) || rule.is_within_rights_of(session)
    }

    async fn snapshot(&self) -> Result<Arc<Snapshot>, Failure> {
        self.store.current().await.map_err(storage_failure)
    }

    fn now(&self) -> Now {
        let clock = &self.options.clock;
        Now { moment: clock.now(), zone: clock.zone(), knows_date: clock.knows_date() }
    }

    /// Does what [`Heartbeat::beat`] does, by this gateway's clock.
    fn beat(&self) -> i64 {
        self.heartbeat.lock().beat(self.options.clock.now().uptime)
    }

    /// Has this gateway's runner take in a change, and waits for that.
    async fn wake_runner(&self) {
        let (request, answered) = oneshot::channel();
        let _ = self.runner_requests.send(request);
        let _ = answered.await;
    }

    /// Records in the audit trail that an owner has done something to a rule.
    fn audit(&self, session: &Session, verb: &str, rule: &RuleInfo, context: &Context) {
        let Some(trail) = &session.gateway.directory.audit else { return };
        let args = fields! { "action": verb, "name": rule.name, "when": rule.when, "calls": rule.calls };
        let call = audit::Call {
            owner: &session.owner,
            actor: Some(session.actor(context)),
            device: "*",
            action: "rules",
            args,
            secrets: Secrets::default(),
        };
        trail.record(call, &Ok(Fields::new()), Duration::ZERO);
    }
}

#[async_trait]
impl Service for Rules {
    async fn stop(&self) {
        self.stopping.cancel();
        self.runs.close();
        let _ = timeout(STOP_TIMEOUT, self.runs.wait()).await;
    }
}

fn describe_damage(snapshot: &Snapshot) -> impl Iterator<Item = String> {
    let describe = |(id, why)| {
        format!("The stored rule {id} does not run, because {why}. `bmahs-mcp rules cancel {id}` removes it.")
    };
    snapshot.damaged.iter().map(describe)
}

fn storage_failure(error: io::Error) -> Failure {
    failures::own("storage", format!("The rules cannot be read or saved: {error}"))
}
