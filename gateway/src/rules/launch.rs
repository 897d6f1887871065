//! Starting the runs of one trigger, and keeping its stored state in step with them.

use std::{collections::VecDeque, sync::Arc, time::Duration};

use bmahs_source::clock::Time;
use tokio::{sync::Mutex, time::Instant};
use tokio_util::sync::CancellationToken;

use super::{
    Rules,
    queue::Place,
    rule::{Rule, RuleState, Run, RunOutcome, When},
    run,
};
use crate::gateway::Gateway;

/// A rule that fires more often than this within [`RUNAWAY_WINDOW`] is switched off.
const MAX_FIRINGS: usize = 20;
const RUNAWAY_WINDOW: Duration = Duration::from_secs(60);

/// Starts the runs of one rule, and switches it off if it runs away.
pub(super) struct Launcher {
    shared: Arc<Shared>,
    firings: VecDeque<Instant>,
    /// This ends the watch.
    stop: CancellationToken,
}

/// What the tasks of one rule share.
struct Shared {
    rules: Arc<Rules>,
    gateway: Arc<Gateway>,
    rule: Arc<Rule>,
    /// This lock keeps the changes to the rule's file in their order.
    saving: Mutex<()>,
}

impl Launcher {
    pub fn new(rules: &Arc<Rules>, gateway: &Arc<Gateway>, rule: &Arc<Rule>, stop: &CancellationToken) -> Self {
        let shared =
            Shared { rules: rules.clone(), gateway: gateway.clone(), rule: rule.clone(), saving: Mutex::default() };
        Self { shared: Arc::new(shared), firings: VecDeque::new(), stop: stop.clone() }
    }

    /// Starts a run for something that happened at `due`.
    pub fn fire(&mut self, due: Time) {
        if self.stop.is_cancelled() {
            return;
        }
        let now = Instant::now();
        self.firings.retain(|firing| now - *firing < RUNAWAY_WINDOW);
        self.firings.push_back(now);
        if self.firings.len() <= MAX_FIRINGS {
            let due = due.earlier_by(Duration::from_millis(self.shared.rules.beat().unsigned_abs()));
            let places = self.shared.rules.queues.enter(&self.shared.rule, self.shared.gateway.pause.now());
            self.spawn(self.shared.clone().run(due, places));
            return;
        }
        self.stop.cancel();
        let why = format!("It fired more than {MAX_FIRINGS} times in a minute, as rules do that trigger each other.");
        self.report(RunOutcome::SwitchedOff, why);
    }

    /// Records a firing that led to no run.
    pub fn report(&self, outcome: RunOutcome, why: impl Into<String>) {
        let shared = self.shared.clone();
        let run = Run::new(shared.rules.options.clock.now().date, outcome, why);
        self.spawn(async move {
            shared.note_firing(run).await;
        });
    }

    /// Keeps the next gateway from acting on the same crossing, even if this one is killed as its first call goes out.
    pub fn mark_spent(&self) {
        let Shared { rules, rule, .. } = &*self.shared;
        if let Err(error) = rules.store.mark_spent(&rule.id) {
            tracing::error!("the firing of the rule {:?} cannot be noted: {error}", rule.name);
        }
    }

    /// Stores which side of its condition the reading is on, for the gateway that watches it next.
    pub fn save_side(&self, is_armed: bool) {
        let shared = self.shared.clone();
        if is_armed {
            shared.rules.store.unmark_spent(&shared.rule.id);
        }
        self.spawn(async move {
            let _turn = shared.saving.lock().await;
            shared.rules.save_state(&shared.rule, move |state| state.is_armed = Some(is_armed)).await;
        });
    }

    fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) {
        self.shared.gateway.spawn(self.shared.rules.runs.track_future(task));
    }
}

impl Shared {
    async fn run(self: Arc<Self>, due: Time, places: Vec<Place>) {
        let lateness = || due.elapsed().as_millis() as i64;
        let running = Run::new(self.rules.options.clock.now().date - lateness(), RunOutcome::Running, "");
        let marking = self.note_firing(running);
        let calling = async { self.rules.run_due(&self.gateway, &self.rule, lateness(), places).await };
        // The next gateway would carry on with the wait of `for`, so it has to know of this run. Such a rule is in no hurry.
        let is_resumable = matches!(&self.rule.when, When::Reading(trigger) if trigger.hold > 0);
        let run = if is_resumable {
            marking.await;
            calling.await
        } else {
            let (run, ()) = tokio::join!(biased; calling, marking);
            run
        };
        let _turn = self.saving.lock().await;
        self.rules.record(&self.gateway, &self.rule, run).await;
    }

    /// Stores that the rule has fired, and what has come of that so far.
    async fn note_firing(&self, run: Run) {
        let _turn = self.saving.lock().await;
        run::report(&self.gateway, &self.rule, &run);
        let has_sides = matches!(self.rule.when, When::Reading(_));
        let noting = move |state: &mut RuleState| {
            state.is_armed = has_sides.then_some(false);
            state.note(run);
        };
        self.rules.save_state(&self.rule, noting).await;
    }
}

/// Lets the other rules of a device take the same report before this one takes the next. In a burst of reports, the
/// rules then fire in the order of those.
pub(super) async fn keep_in_step() {
    tokio::task::yield_now().await;
}
