//! Keeping time for the rules, in the one gateway of a state folder that runs them.
//!
//! That gateway holds a lock, so only it watches devices. A timed run is also written to the disk before its first
//! call, so that neither a restart nor the next holder of the lock repeats it.

use std::{
    collections::HashMap,
    io,
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use bmahs_protocol::GatewayReason;
use tokio::{
    sync::{mpsc, oneshot},
    time::sleep,
};
use tokio_util::sync::DropGuard;

use super::{
    Role, Rules,
    rule::{Rule, Run, RunOutcome},
    run::{self, TOO_LATE},
    schedule::Now,
    store::{HeldLock, Snapshot, Writer},
    watch,
};
use crate::{
    agent::OwnerKind,
    gateway::{Gateway, STORED_POLL_INTERVAL},
    owner::Owner,
    polling::time_to_next_poll,
    session::{Session, SessionOptions},
};

const RUNNER_LOCK: &str = "runner.lock";
/// A lasting gateway holds this lock. A gateway that ends with its client leaves the rules to that one.
pub(super) const LASTING_LOCK: &str = "lasting.lock";
const UPKEEP_INTERVAL_MS: i64 = 60_000;
/// The two clocks are taken to have been set against each other if they move apart by more than this.
const CLOCK_STEP_MS: i64 = 1000;
/// A rule that was to run once is listed for this long afterwards, and for as long as its failure is unseen.
const FINISHED_KEPT_MS: i64 = 24 * 3_600_000;
/// After the folder has failed, it is left alone for this long.
const RETRY_DELAY: Duration = Duration::from_secs(5);

pub(super) struct Runner {
    rules: Arc<Rules>,
    gateway: Arc<Gateway>,
    lasting_lock: Option<HeldLock>,
    duty: Option<Duty>,
}

/// What a gateway has while it is the one that runs the rules.
struct Duty {
    /// Each watch ends when it is dropped from here, which happens before the lock is freed.
    watches: HashMap<String, DropGuard>,
    _lock: HeldLock,
    viewer: Arc<Session>,
    /// The watches were last brought in step with this.
    followed: Arc<Snapshot>,
    last_upkeep: Option<Upkeep>,
    /// This counts for how many upkeeps in a row each trigger has been unable to watch its device.
    blind_upkeeps: HashMap<String, u32>,
}

#[derive(Clone, Copy)]
struct Upkeep {
    uptime: i64,
    /// This changes only when the clock is set.
    boot_date: i64,
    knew_date: bool,
}

impl Runner {
    pub fn new(rules: Arc<Rules>, gateway: Arc<Gateway>) -> Self {
        Self { rules, gateway, lasting_lock: None, duty: None }
    }

    /// Works until the gateway stops. Each of `requests` has it look at once, and is answered when it has.
    pub async fn work(mut self, mut requests: mpsc::UnboundedReceiver<oneshot::Sender<()>>) {
        let stopping = self.rules.stopping.clone();
        let mut request = None;
        while !stopping.is_cancelled() {
            self.rules.beat();
            let stepped = self.step().await;
            let was_blocked = self.rules.is_blocked.swap(stepped.is_err(), Relaxed);
            if !was_blocked && let Err(error) = &stepped {
                tracing::error!("rules cannot be run: {error}");
            }
            let delay = stepped.unwrap_or(RETRY_DELAY);
            // Dropping a request answers it.
            drop(request.take());
            tokio::select! {
                () = sleep(delay) => {}
                () = stopping.cancelled() => {}
                next = requests.recv() => request = next,
            }
        }
        drop(requests);
        if let Some(duty) = &mut self.duty {
            duty.watches.clear();
        }
        // The lock is kept until the runs have been recorded, or the next gateway would take them for interrupted.
        self.rules.runs.close();
        self.rules.runs.wait().await;
    }

    /// Does whatever is due, and returns how long to wait before the next step.
    async fn step(&mut self) -> io::Result<Duration> {
        let snapshot = self.rules.store.current().await?;
        if !snapshot.has_folder() {
            self.lasting_lock = None;
            self.duty = None;
            return Ok(time_to_next_poll(STORED_POLL_INTERVAL));
        }
        let has_taken_over = self.take_or_leave_duty(&snapshot);
        if self.duty.is_none() {
            return Ok(time_to_next_poll(STORED_POLL_INTERVAL));
        }
        // The last holder of the lock may have written since the snapshot was made.
        let snapshot = if has_taken_over { self.rules.store.current().await? } else { snapshot };
        self.follow_triggers(&snapshot);
        if has_taken_over {
            self.close_interrupted_runs(&snapshot).await;
        }

        let now = self.rules.now();
        self.start_all_due(&snapshot, &now).await?;
        if self.is_upkeep_due(&now) {
            self.report_blind_triggers(&snapshot, &now).await;
            self.keep_up(&snapshot).await?;
        }
        let waits = snapshot.rules.values().filter_map(|rule| rule.time_left(&now.moment));
        Ok(waits.fold(time_to_next_poll(STORED_POLL_INTERVAL), Duration::min))
    }

    /// Returns true if this gateway has just become the one that runs the rules.
    fn take_or_leave_duty(&mut self, snapshot: &Snapshot) -> bool {
        let store = &self.rules.store;
        let is_lasting = self.rules.options.role == Role::Lasting;
        if is_lasting && self.lasting_lock.is_none() {
            self.lasting_lock = store.try_lock(LASTING_LOCK);
        }
        let is_wanted = !snapshot.rules.is_empty() && (is_lasting || !store.is_locked(LASTING_LOCK));
        if !is_wanted && self.rules.runs.is_empty() {
            self.duty = None;
        }
        if !is_wanted || self.duty.is_some() {
            return false;
        }
        let Some(lock) = store.try_lock(RUNNER_LOCK) else { return false };
        let agent_id = OwnerKind::Viewer.agent_id(&self.gateway.config.agent_id);
        let viewer = Owner::new(&self.gateway, &agent_id, SessionOptions::default()).session;
        self.duty = Some(Duty {
            watches: HashMap::new(),
            _lock: lock,
            viewer,
            followed: Arc::default(),
            last_upkeep: None,
            blind_upkeeps: HashMap::new(),
        });
        true
    }

    fn follow_triggers(&mut self, snapshot: &Arc<Snapshot>) {
        let Some(duty) = &mut self.duty else { return };
        if Arc::ptr_eq(&duty.followed, snapshot) {
            return;
        }
        duty.followed = snapshot.clone();
        duty.watches.retain(|id, _| snapshot.rules.get(id).is_some_and(|rule| rule.is_active()));
        for rule in snapshot.rules.values() {
            if rule.when.watched_device().is_none() || !rule.is_active() || duty.watches.contains_key(&rule.id) {
                continue;
            }
            let stop = self.rules.stopping.child_token();
            watch::start(&self.rules, &duty.viewer, rule, &stop);
            duty.watches.insert(rule.id.clone(), stop.drop_guard());
        }
    }

    async fn close_interrupted_runs(&self, snapshot: &Snapshot) {
        for rule in snapshot.rules.values() {
            if let Some(run) = &rule.state.last
                && run.outcome == RunOutcome::Running
            {
                let why = "The gateway stopped during the run, so its calls may or may not have been carried out.";
                self.rules.record(&self.gateway, rule, Run::new(run.at, RunOutcome::Failed, why)).await;
            }
        }
    }

    /// Starts the runs that are due in the order of their dates, since a restart can make several due together.
    async fn start_all_due(&self, snapshot: &Snapshot, now: &Now) -> io::Result<()> {
        let mut due: Vec<_> = snapshot.rules.values().filter(|rule| rule.is_due(now)).collect();
        due.sort_by_cached_key(|rule| (Rule::clone(rule).take_due(now).run, rule.added.date));
        for rule in due {
            self.start_due(rule).await?;
        }
        Ok(())
    }

    /// Writes down that a rule's date has come, and only then starts its run.
    async fn start_due(&self, rule: &Arc<Rule>) -> io::Result<()> {
        let rules = self.rules.clone();
        if rules.stopping.is_cancelled() {
            return Ok(());
        }
        let now = rules.now();
        let moment = now.moment.clone();
        let taking = move |rule: &mut Rule| {
            let due = rule.take_due(&now);
            let missed = due.missed.map(|date| Run::new(date, RunOutcome::Missed, TOO_LATE));
            if let Some(missed) = &missed {
                rule.state.note(missed.clone());
            }
            if let Some(date) = due.run {
                rule.state.note(Run::new(date, RunOutcome::Running, ""));
            }
            (missed, due.run)
        };
        let (missed, due) = rules.store.update(&rule.id, taking).await?.unwrap_or_default();
        if let Some(missed) = missed {
            run::report(&self.gateway, rule, &missed);
        }
        let Some(due) = due else { return Ok(()) };
        let places = rules.queues.enter(rule, self.gateway.pause.now());
        let gateway = self.gateway.clone();
        let rule = rule.clone();
        self.gateway.spawn(self.rules.runs.track_future(async move {
            let lateness = moment.date - due + rules.options.clock.now().uptime - moment.uptime;
            let run = rules.run_due(&gateway, &rule, lateness, places).await;
            rules.record(&gateway, &rule, run).await;
        }));
        Ok(())
    }

    /// Returns true once a minute, and whenever the clock has been set.
    fn is_upkeep_due(&mut self, now: &Now) -> bool {
        let Some(duty) = &mut self.duty else { return false };
        let uptime = now.moment.uptime;
        let this = Upkeep { uptime, boot_date: now.moment.date - uptime, knew_date: now.knows_date };
        let is_due = duty.last_upkeep.is_none_or(|last| {
            uptime - last.uptime >= UPKEEP_INTERVAL_MS
                || (this.boot_date - last.boot_date).abs() > CLOCK_STEP_MS
                || this.knew_date != last.knew_date
        });
        if is_due {
            duty.last_upkeep = Some(this);
        }
        is_due
    }

    /// Makes a problem of each trigger that has been unable to watch its device since the last upkeep, once for each gap.
    async fn report_blind_triggers(&mut self, snapshot: &Snapshot, now: &Now) {
        let Some(duty) = &mut self.duty else { return };
        let earlier = std::mem::take(&mut duty.blind_upkeeps);
        for rule in snapshot.rules.values().filter(|rule| rule.is_active()) {
            let Some(device) = rule.when.watched_device() else { continue };
            let Some(obstacle) = watch::obstacle(&duty.viewer, device) else { continue };
            let count = earlier.get(&rule.id).map_or(1, |count| count.saturating_add(1));
            duty.blind_upkeeps.insert(rule.id.clone(), count);
            if count == 2 {
                let why = format!("It could not watch {device}, which {obstacle}. It goes on when it can.");
                tracing::warn!("rule {:?}: {why}", rule.name);
                let problem = Run::new(now.moment.date, RunOutcome::Failed, why);
                self.rules.save_state(rule, |state| state.unseen = Some(problem)).await;
            }
        }
    }

    /// Switches off the rules of revoked tokens, follows the clock and the time zone, and drops what is long finished.
    async fn keep_up(&self, snapshot: &Snapshot) -> io::Result<()> {
        let now = self.rules.now();
        for rule in snapshot.rules.values() {
            if rule.is_active()
                && let Err(refusal) = rule.maker.rights(&self.rules.options)
                && refusal.gateway_reason() == Some(GatewayReason::Revoked)
            {
                let (outcome, why) = run::judge_refusal(&refusal);
                self.rules.record(&self.gateway, rule, Run::new(now.moment.date, outcome, why)).await;
            }
        }
        self.rules.store.write(move |writer| tidy(writer, &now)).await
    }
}

fn tidy(writer: &mut Writer<'_>, now: &Now) -> io::Result<()> {
    for rule in writer.snapshot.rules.clone().into_values() {
        let is_long_ago = rule.state.last.as_ref().is_some_and(|run| now.moment.date - run.at > FINISHED_KEPT_MS);
        if rule.is_finished() && rule.state.unseen.is_none() && is_long_ago {
            writer.remove(&rule.id)?;
        } else if let Some(next) = rule.corrected_next(now) {
            let mut rule = Rule::clone(&rule);
            rule.state.next = Some(next);
            writer.save(rule)?;
        }
    }
    Ok(())
}
