//! One seed: a quarter of an hour of trouble, and then a calm in which rules must work again.

use std::{
    fs,
    path::PathBuf,
    sync::Arc,
    time::{Duration, UNIX_EPOCH},
};

use bmahs_device::Progress;
use bmahs_gateway::{
    batch::BatchStep,
    owner::Owner,
    rules::{Credentials, NewRule, RuleInfo, Rules},
    session::{Session, SessionOptions},
};
use bmahs_protocol::{Fields, fields};
use jiff::Timestamp;
use tokio::time::{Instant, sleep};

use super::{
    house::Process,
    truth::{MINUTE, PlannedRule, RuleKind, SCHEDULE, SharedTruth, Token},
};
use crate::world::{chance, millis, pick};

const STORM: Duration = Duration::from_secs(15 * 60);
/// This is time enough for a watched device to be read, and for the wait of `for`.
const SETTLING: Duration = Duration::from_secs(20);
const TOKENS: [&str; 3] = ["ann", "bob", "cleo"];

struct Story {
    truth: SharedTruth,
    state_dir: PathBuf,
    processes: [Option<Process>; 2],
    /// The bell and the tank wait until then and for the lamp, so that each run can be traced to one ring or filling.
    next_stimulus: Instant,
}

pub async fn play() -> SharedTruth {
    let scratch = tempfile::tempdir().unwrap();
    let truth = SharedTruth::new();
    truth.lock().tokens = TOKENS.iter().map(|name| ((*name).to_owned(), Token::Full)).collect();
    let began = Instant::now();
    let state_dir = scratch.path().to_owned();
    let mut story = Story { truth: truth.clone(), state_dir, processes: [None, None], next_stimulus: began };
    story.start(0);
    story.add(RuleKind::Event).await;
    story.add(RuleKind::Reading).await;
    while began.elapsed() < STORM {
        sleep(millis(1..pick(&[300, 4000, 15_000]))).await;
        story.take_turn().await;
        story.count_outcomes().await;
    }
    story.calm().await;
    truth
}

impl Story {
    async fn take_turn(&mut self) {
        let slot = fastrand::usize(..self.processes.len());
        if !self.truth.lock().knows_date && chance(15) {
            self.synchronise();
        }
        match fastrand::u8(..100) {
            0..12 => self.add_any().await,
            12..14 => self.cancel().await,
            14..34 => self.start(slot),
            34..41 => self.kill(slot),
            41..45 => self.stop(slot).await,
            45..58 => self.set_pause(chance(25)),
            58..68 => self.change_rights(),
            68..72 => self.disturb_clock(),
            _ => self.stimulate(),
        }
    }

    fn start(&mut self, slot: usize) {
        if self.processes[slot].is_none() {
            self.truth.lock().tell(format!("gateway {slot} starts"));
            self.processes[slot] = Some(Process::start(&self.state_dir, &self.truth));
        }
    }

    fn kill(&mut self, slot: usize) {
        if let Some(process) = self.processes[slot].take() {
            self.truth.lock().tell(format!("gateway {slot} is killed"));
            process.kill();
        }
    }

    async fn stop(&mut self, slot: usize) {
        if let Some(process) = self.processes[slot].take() {
            self.truth.lock().tell(format!("gateway {slot} stops"));
            process.gateway.stop().await;
            process.kill();
        }
    }

    /// Opens a session with this token in any gateway that runs.
    fn session(&self, token: &str) -> Option<Arc<Session>> {
        let running: Vec<_> = self.processes.iter().flatten().collect();
        let process = fastrand::choice(running)?;
        let rights = self.truth.rights(token).ok()?;
        let options = SessionOptions { rights, credential_id: Some(token.to_owned()), ..SessionOptions::default() };
        Some(Owner::new(&process.gateway, token, options).session)
    }

    async fn add_any(&self) {
        let delay = fastrand::i64(1..pick(&[5000, 4 * MINUTE]));
        let date = self.truth.lock().date() + delay;
        let timed = [RuleKind::Timer(delay), RuleKind::Date(date)];
        let repeating = [RuleKind::Schedule, RuleKind::Schedule, RuleKind::Event, RuleKind::Reading];
        self.add(if chance(75) { pick(&timed) } else { pick(&repeating) }).await;
    }

    /// Returns the number of the rule, unless it was refused.
    async fn add(&self, kind: RuleKind) -> Option<usize> {
        let token = pick(&TOKENS);
        let session = self.session(token)?;
        let n = {
            let mut truth = self.truth.lock();
            let added = truth.now();
            truth.rules.push(PlannedRule { kind, token: token.to_owned(), added, is_cancelled: false });
            truth.rules.len() - 1
        };
        let step = |action: &str| BatchStep { device: "lamp".into(), action: action.into(), args: fields! { "n": n } };
        let new = NewRule { name: n.to_string(), when: when(kind), calls: vec![step("first"), step("second")] };
        let context = session.context(Progress::default());
        let added = Rules::of(&session.gateway).unwrap().add(&session, new, &context).await;
        let mut truth = self.truth.lock();
        truth.tell(format!("{token} adds rule {n}, {kind:?}: {:?}", added.as_ref().err()));
        truth.rules[n].is_cancelled = added.is_err();
        added.is_ok().then_some(n)
    }

    async fn cancel(&self) {
        let Some(session) = self.session(pick(&TOKENS)) else { return };
        let n = fastrand::usize(..self.truth.lock().rules.len());
        let context = session.context(Progress::default());
        if Rules::of(&session.gateway).unwrap().cancel(&session, &n.to_string(), &context).await.is_ok() {
            let mut truth = self.truth.lock();
            truth.tell(format!("rule {n} is cancelled"));
            truth.rules[n].is_cancelled = true;
        }
    }

    /// Does what `pause` and `resume` do, by the simulated clock.
    fn set_pause(&self, is_paused: bool) {
        let mut truth = self.truth.lock();
        if truth.is_paused() == is_paused {
            return;
        }
        truth.tell(format!("paused: {is_paused}"));
        let now = truth.now();
        let path = self.state_dir.join("paused");
        let file = fs::File::create(&path).unwrap();
        if is_paused {
            truth.pauses.push(now..i64::MAX);
        } else {
            truth.pauses.last_mut().unwrap().end = now;
            file.set_modified(UNIX_EPOCH + Duration::from_millis(truth.date() as u64)).unwrap();
            drop(file);
            fs::rename(&path, path.with_file_name("resumed")).unwrap();
        }
    }

    fn change_rights(&self) {
        let mut truth = self.truth.lock();
        truth.is_lamp_denied = chance(10);
        let token = truth.tokens.get_mut(pick(&TOKENS)).unwrap();
        if *token != Token::Revoked {
            *token = match fastrand::u8(..100) {
                0..4 => Token::Revoked,
                4..25 => Token::WithoutLamp,
                _ => Token::Full,
            };
        }
        let rights = format!("the lamp is denied: {}; {:?}", truth.is_lamp_denied, truth.tokens);
        truth.tell(rights);
        drop(truth);
        for process in self.processes.iter().flatten() {
            process.load_settings();
        }
    }

    fn disturb_clock(&mut self) {
        let length = fastrand::i64(1..pick(&[20_000, 4 * MINUTE, 20 * MINUTE]));
        let is_reboot = chance(20);
        if is_reboot {
            self.kill(0);
            self.kill(1);
        }
        let mut truth = self.truth.lock();
        let error = truth.clock_error();
        if is_reboot {
            // The machine boots with the time at which it was switched off.
            truth.skipped += length;
            truth.booted = truth.now();
            truth.knows_date = false;
            truth.tell("the machine has rebooted");
            truth.set_clock(error - length);
        } else if chance(30) {
            truth.skipped += length;
            truth.tell("the machine has slept");
        } else {
            truth.set_clock(error + pick(&[length, -length]));
        }
    }

    fn synchronise(&self) {
        let mut truth = self.truth.lock();
        truth.knows_date = true;
        truth.set_clock(0);
    }

    fn stimulate(&mut self) {
        if Instant::now() < self.next_stimulus || !self.truth.lock().is_lamp_idle() {
            return;
        }
        self.next_stimulus = Instant::now() + SETTLING;
        let mut truth = self.truth.lock();
        let now = truth.now();
        truth.rings.push(now);
        truth.is_tank_full = !truth.is_tank_full;
        if truth.is_tank_full {
            truth.fillings.push(now);
        }
        let news = format!("the bell rings, and the tank is full: {}", truth.is_tank_full);
        truth.tell(news);
        for process in self.processes.iter().flatten() {
            process.hear_bell();
        }
    }

    /// Returns all rules as the operator sees them, who thereby has seen their problems.
    async fn list(&self) -> Vec<RuleInfo> {
        let Some(process) = self.processes.iter().flatten().next() else { return Vec::new() };
        let options = SessionOptions { is_operator: true, ..SessionOptions::default() };
        let session = Owner::new(&process.gateway, "operator", options).session;
        let rules = Rules::of(&process.gateway).unwrap();
        let list = rules.list(&session, &session.context(Progress::default())).await.unwrap();
        assert!(list.damaged.is_empty(), "{:?}", list.damaged);
        rules.mark_seen(&session, &list.rules).await.unwrap();
        list.rules
    }

    async fn count_outcomes(&self) {
        if !chance(10) {
            return;
        }
        let causes = [
            ("in time", "late"),
            ("paused", "paused"),
            ("may or may not", "interrupted"),
            ("revoked", "revoked"),
            ("not allowed", "denied"),
        ];
        for problem in self.list().await.into_iter().filter_map(|rule| rule.problem) {
            let cause = causes.iter().find(|(words, _)| problem.why.contains(words));
            self.truth.lock().count(cause.map_or("other problem", |(_, cause)| cause));
        }
    }

    /// Waits until the watched devices have been read, and no run is left.
    async fn settle(&self) {
        sleep(SETTLING).await;
        while !self.truth.lock().is_lamp_idle() {
            sleep(Duration::from_secs(1)).await;
        }
    }

    /// Puts everything right. Then new rules must run, and no earlier one may have ended without a word.
    async fn calm(&mut self) {
        self.set_pause(false);
        self.synchronise();
        {
            let mut truth = self.truth.lock();
            truth.tell("the calm begins");
            truth.is_lamp_denied = false;
            truth.is_tank_full = false;
            truth.tokens = TOKENS.iter().map(|name| ((*name).to_owned(), Token::Full)).collect();
        }
        for slot in 0..self.processes.len() {
            self.start(slot);
            self.processes[slot].as_ref().unwrap().load_settings();
        }
        sleep(SETTLING * 3).await;
        let mut added = Vec::new();
        for kind in [RuleKind::Timer(1000), RuleKind::Event, RuleKind::Reading] {
            added.push(self.add(kind).await.expect("a rule can be added in the calm"));
        }
        self.settle().await;
        self.stimulate();
        self.settle().await;

        let listed = self.list().await;
        self.stop(0).await;
        self.stop(1).await;
        let mut truth = self.truth.lock();
        for n in 0..truth.rules.len() {
            let has_run = truth.runs.keys().any(|(rule, _)| *rule == n);
            truth.require(has_run || !added.contains(&n), n, "did not run in the calm");
            let info = listed.iter().find(|rule| rule.name == n.to_string());
            let is_cancelled = truth.rules[n].is_cancelled;
            truth.require(info.is_none() == is_cancelled, n, "is lost, or has come back");
            if let Some(info) = info
                && matches!(truth.rules[n].kind, RuleKind::Timer(_) | RuleKind::Date(_))
            {
                let is_reported = info.last.as_ref().is_some_and(|run| run.outcome.is_problem());
                truth.require(has_run || is_reported || info.next.is_some(), n, "neither ran nor was reported");
            }
        }
    }
}

fn when(kind: RuleKind) -> Fields {
    match kind {
        RuleKind::Timer(delay) => fields! { "in": format!("{delay}ms") },
        RuleKind::Date(date) => fields! { "at": Timestamp::from_millisecond(date).unwrap().to_string() },
        RuleKind::Schedule => fields! { "cron": SCHEDULE },
        RuleKind::Event => fields! { "device": "bell", "event": "ring" },
        RuleKind::Reading if chance(50) => fields! { "device": "tank", "reading": "level", "above": 50, "for": "3s" },
        RuleKind::Reading => fields! { "device": "tank", "reading": "level", "above": 50 },
    }
}
