//! What is true, and the judging of each call by it. All times are milliseconds.

use std::{
    collections::{BTreeMap, BTreeSet},
    ops::Range,
    sync::Arc,
    time::Duration,
};

use bmahs_gateway::{
    config::{Glob, Setting},
    failures,
    policy::Rights,
    rules::{Clock, Credentials, Moment, Role, RulesOptions},
};
use bmahs_protocol::Failure;
use jiff::tz::TimeZone;
use parking_lot::{Mutex, MutexGuard};
use tokio::time::Instant;

pub const MINUTE: i64 = 60_000;
/// The runs of a schedule are further apart than a run may be late, so each call belongs to one of them.
pub const SCHEDULE: &str = "*/6 * * * *";
const PERIOD: i64 = 6 * MINUTE;
const MAX_LATENESS: i64 = 5 * MINUTE;
const FIRST_DATE: i64 = 1_800_000_000_000;

#[derive(Clone)]
pub struct SharedTruth(Arc<Mutex<Truth>>);

pub struct Truth {
    began: Instant,
    /// The machine was asleep or off for this long, which no timer of a process has noticed.
    pub skipped: i64,
    pub booted: i64,
    settings: Vec<ClockSetting>,
    pub knows_date: bool,
    pub pauses: Vec<Range<i64>>,
    pub tokens: BTreeMap<String, Token>,
    /// The operator's settings deny the lamp.
    pub is_lamp_denied: bool,
    /// A rule's place here is the argument `n` of its calls.
    pub rules: Vec<PlannedRule>,
    /// The bell rang at these times.
    pub rings: Vec<i64>,
    /// The tank became full at these times.
    pub fillings: Vec<i64>,
    pub is_tank_full: bool,
    /// The lamp has had one call after another for this time, in which further runs may have waited for their turn.
    lamp_busy: Range<Instant>,
    /// Each key is a rule, and the date, ring or filling for which it ran. Its value has all that the run could be for.
    pub runs: BTreeMap<(usize, i64), Vec<i64>>,
    pub story: Vec<String>,
    pub faults: Vec<String>,
    pub tally: BTreeMap<String, usize>,
}

struct ClockSetting {
    at: i64,
    instant: Instant,
    /// The clock was wrong by this much from then on.
    error: i64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Token {
    Full,
    WithoutLamp,
    Revoked,
}

#[derive(Clone, Debug)]
pub struct PlannedRule {
    pub kind: RuleKind,
    pub token: String,
    pub added: i64,
    pub is_cancelled: bool,
}

#[derive(Clone, Copy, Debug)]
pub enum RuleKind {
    Timer(i64),
    Date(i64),
    Schedule,
    Event,
    Reading,
}

impl SharedTruth {
    pub fn new() -> Self {
        Self(Arc::new(Mutex::new(Truth {
            began: Instant::now(),
            skipped: 0,
            booted: 0,
            settings: vec![ClockSetting { at: 0, instant: Instant::now(), error: 0 }],
            knows_date: true,
            pauses: Vec::new(),
            tokens: BTreeMap::new(),
            is_lamp_denied: false,
            rules: Vec::new(),
            rings: Vec::new(),
            fillings: Vec::new(),
            is_tank_full: false,
            lamp_busy: Instant::now()..Instant::now(),
            runs: BTreeMap::new(),
            story: Vec::new(),
            faults: Vec::new(),
            tally: BTreeMap::new(),
        })))
    }

    pub fn rules_options(&self, role: Role) -> RulesOptions {
        let truth = Arc::new(self.clone());
        RulesOptions {
            role,
            clock: truth.clone(),
            credentials: truth,
            settings_origin: String::new(),
            blocks_on_files: true,
        }
    }

    pub fn lock(&self) -> MutexGuard<'_, Truth> {
        self.0.lock()
    }
}

impl Truth {
    /// Returns the true time since the story began.
    pub fn now(&self) -> i64 {
        self.began.elapsed().as_millis() as i64 + self.skipped
    }

    pub fn clock_error(&self) -> i64 {
        self.settings.last().unwrap().error
    }

    /// Returns the date that the machine's clock shows.
    pub fn date(&self) -> i64 {
        FIRST_DATE + self.now() + self.clock_error()
    }

    pub fn set_clock(&mut self, error: i64) {
        self.tell(format!("the clock is now wrong by {error}"));
        let now = self.now();
        self.settings.push(ClockSetting { at: now, instant: Instant::now(), error });
    }

    pub fn is_paused(&self) -> bool {
        self.pauses.last().is_some_and(|pause| pause.end == i64::MAX)
    }

    pub fn tell(&mut self, what: impl AsRef<str>) {
        self.story.push(format!("{:9} {}", self.now(), what.as_ref()));
    }

    pub fn count(&mut self, what: &str) {
        *self.tally.entry(what.to_owned()).or_default() += 1;
    }

    pub fn require(&mut self, holds: bool, n: usize, fault: &str) {
        if !holds {
            self.faults.push(format!("at {}, rule {n} {fault}: {:?}", self.now(), self.rules[n]));
        }
    }

    /// Notes that the lamp has been given a call that takes this long.
    pub fn occupy_lamp(&mut self, duration: Duration) {
        let now = Instant::now();
        if self.is_lamp_idle() {
            self.lamp_busy.start = now;
        }
        self.lamp_busy.end = self.lamp_busy.end.max(now + duration);
    }

    /// Returns true if no run can be waiting for the lamp.
    pub fn is_lamp_idle(&self) -> bool {
        Instant::now() > self.lamp_busy.end + Duration::from_millis(10)
    }

    /// Judges any call of rule `n` at the moment at which the lamp acts.
    pub fn judge_call(&mut self, n: usize, owner: &str) {
        let rule = self.rules[n].clone();
        self.require(!self.is_paused(), n, "called in a pause");
        self.require(self.tokens[&rule.token] == Token::Full && !self.is_lamp_denied, n, "went beyond its rights");
        self.require(!rule.is_cancelled, n, "called after it was cancelled");
        self.require(owner == format!("{}--rule:{n}", rule.token), n, "called under another name");
    }

    /// Judges the first call of a run.
    pub fn judge_run(&mut self, n: usize) {
        let rule = self.rules[n].clone();
        let (what, occasions) = match rule.kind {
            RuleKind::Timer(delay) => ("timer", Vec::from_iter(self.timer_is_due(rule.added, delay).then_some(0))),
            RuleKind::Date(date) => ("date", self.due_dates(|_| date)),
            RuleKind::Schedule => ("schedule", self.due_dates(|shown| shown - shown % PERIOD)),
            RuleKind::Event => ("event", last_since(&self.rings, rule.added)),
            RuleKind::Reading => ("reading", last_since(&self.fillings, rule.added)),
        };
        self.count(what);
        self.require(!occasions.is_empty(), n, "ran early, too late, or for what was due in a pause");
        if !occasions.is_empty() {
            let is_first = self.assign_run(n, occasions, &mut BTreeSet::new());
            self.require(is_first, n, "ran twice");
        }
    }

    /// Gives a run one of its possible `occasions` to itself, and returns false if that cannot be done. After a setting
    /// of the clock a run may have been for either of two dates, so an earlier run may have to take its other one.
    fn assign_run(&mut self, n: usize, occasions: Vec<i64>, tried: &mut BTreeSet<i64>) -> bool {
        for occasion in occasions.clone() {
            if !tried.insert(occasion) {
                continue;
            }
            let earlier_run = self.runs.get(&(n, occasion)).cloned();
            if earlier_run.is_none_or(|its_occasions| self.assign_run(n, its_occasions, tried)) {
                self.runs.insert((n, occasion), occasions);
                return true;
            }
        }
        false
    }

    fn timer_is_due(&self, added: i64, delay: i64) -> bool {
        let due = added + delay;
        if added >= self.booted {
            return (0..=MAX_LATENESS).contains(&(self.now() - due)) && !self.was_plainly_paused(due);
        }
        // After a reboot it can only go by a date, which the clock gave it at some time since it was added.
        let is_due_by = |shown_error: i64, stored_error: i64| {
            (0..=MAX_LATENESS + 2000).contains(&(self.now() + shown_error - due - stored_error))
        };
        self.knows_date
            && self.recent_errors().any(|shown| self.settings.iter().any(|stored| is_due_by(shown, stored.error)))
    }

    /// Returns the dates for which a rule may call now. `latest` gives its latest date by what the clock shows.
    fn due_dates(&self, latest: impl Fn(i64) -> i64) -> Vec<i64> {
        let now = self.now();
        let mut dates = Vec::new();
        for error in self.recent_errors() {
            let shown = FIRST_DATE + now + error;
            let lateness = shown - latest(shown);
            if self.knows_date && (0..=MAX_LATENESS).contains(&lateness) && !self.was_plainly_paused(now - lateness) {
                dates.push(latest(shown));
            }
        }
        dates
    }

    /// Returns each error that the clock may have had when a run began that calls only now.
    fn recent_errors(&self) -> impl Iterator<Item = i64> {
        // No run outlasts a reboot.
        let is_before_any_run =
            |setting: &ClockSetting| setting.instant < self.lamp_busy.start || setting.at <= self.booted;
        let first = self.settings.iter().rposition(is_before_any_run).unwrap_or(0);
        self.settings[first..].iter().map(|setting| setting.error)
    }

    /// Returns true if a pause was on at `time`, and the clock has not been set since, which would blur that.
    fn was_plainly_paused(&self, time: i64) -> bool {
        self.pauses.iter().any(|pause| pause.contains(&time)) && self.settings.last().unwrap().at < time
    }
}

impl Clock for SharedTruth {
    fn now(&self) -> Moment {
        let truth = self.lock();
        Moment { date: truth.date(), boot: truth.booted.to_string(), uptime: truth.now() - truth.booted }
    }

    fn zone(&self) -> TimeZone {
        TimeZone::UTC
    }

    fn knows_date(&self) -> bool {
        self.lock().knows_date
    }
}

impl Credentials for SharedTruth {
    fn rights(&self, credential_id: &str) -> Result<Rights, Failure> {
        match self.lock().tokens[credential_id] {
            Token::Full => Ok(Rights::default()),
            Token::WithoutLamp => Ok(Rights { deny: lamp_patterns(), ..Rights::default() }),
            Token::Revoked => Err(failures::revoked()),
        }
    }
}

/// Returns the last of `times`, unless that is before `since`.
fn last_since(times: &[i64], since: i64) -> Vec<i64> {
    Vec::from_iter(times.last().copied().filter(|time| *time >= since))
}

pub fn lamp_patterns() -> Vec<Glob> {
    vec![Glob::from_text("lamp__*").unwrap()]
}
