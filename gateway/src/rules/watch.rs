//! Watching the device of a trigger. Each rule follows one device, so other devices' calls and packets cost it nothing.

use std::{collections::VecDeque, sync::Arc, time::Duration};

use bmahs_protocol::{DeviceId, Fields};
use bmahs_source::clock::Time;
use serde_json::Value;
use tokio::{
    sync::broadcast::{self, error::RecvError},
    time::{Instant, sleep, sleep_until},
};
use tokio_util::{sync::CancellationToken, task::TaskTracker};

use super::{
    Rules,
    crossing::Crossing,
    rule::{EventTrigger, ReadingTrigger, Rule, Run, RunOutcome, When},
};
use crate::{
    journal::Record,
    look::{Look, ReadCost},
    registry::Entry,
    session::Session,
    text::fold,
    values::{StoredValue, Update, read_operation},
};

/// A rule that fires more often than this within [`RUNAWAY_WINDOW`] is switched off.
const MAX_FIRINGS: usize = 20;
const RUNAWAY_WINDOW: Duration = Duration::from_secs(60);
/// A device without events is read this often.
const READ_INTERVAL: Duration = Duration::from_secs(5);
/// A device with events is read this often all the same, since its events may not tell every value.
const READ_INTERVAL_WITH_EVENTS: Duration = Duration::from_secs(30);
/// A device that has to be woken is read this seldom, for the sake of its battery.
const WAKING_READ_INTERVAL: Duration = Duration::from_secs(900);

/// Starts the runs of one rule, one after another, and switches it off if it runs away.
struct Launcher {
    rules: Arc<Rules>,
    /// This session reads and listens for all rules. Each run checks that its maker may know what it has learnt.
    viewer: Arc<Session>,
    rule: Arc<Rule>,
    firings: VecDeque<Instant>,
    turn: Arc<tokio::sync::Mutex<()>>,
    /// This ends the watch.
    stop: CancellationToken,
}

/// Follows one reading for one rule.
struct ReadingWatch {
    launcher: Launcher,
    id: DeviceId,
    trigger: ReadingTrigger,
    crossing: Crossing,
    /// This is when the latest value was measured that could be acted on.
    last_measured: Option<Time>,
}

/// Watches a rule's device until `stop` is cancelled. It misses nothing that happens after it has returned.
pub(super) fn start(rules: &Arc<Rules>, viewer: &Arc<Session>, rule: &Arc<Rule>, stop: &CancellationToken) {
    let Some(id) = rule.when.watched_id() else { return };
    viewer.listen(id.clone(), TaskTracker::new().token(), stop.clone());
    let launcher = Launcher {
        rules: rules.clone(),
        viewer: viewer.clone(),
        rule: rule.clone(),
        firings: VecDeque::new(),
        turn: Arc::default(),
        stop: stop.clone(),
    };
    match &rule.when {
        When::Reading(trigger) => {
            let updates = viewer.gateway.directory.values.subscribe(&id);
            let crossing = Crossing::new(trigger);
            let mut watch =
                ReadingWatch { launcher, id: id.clone(), trigger: trigger.clone(), crossing, last_measured: None };
            watch.take_stored();
            spawn_until(viewer, stop, watch.follow(updates));
            spawn_until(viewer, stop, keep_reading(viewer.clone(), id));
        }
        When::Event(trigger) => {
            let events = viewer.registry().journal.subscribe(&id);
            spawn_until(viewer, stop, follow_events(launcher, trigger.clone(), events));
        }
        _ => {}
    }
}

/// Returns how often a watched device is read, or `None` if it reports by itself or cannot be read.
pub(super) fn read_interval(entry: &Entry) -> Option<Duration> {
    let hello = entry.hello.as_ref()?;
    match ReadCost::of(entry, read_operation(hello)?) {
        ReadCost::Cheap if hello.notifies => Some(READ_INTERVAL_WITH_EVENTS),
        ReadCost::Cheap => Some(READ_INTERVAL),
        ReadCost::Wakes => Some(WAKING_READ_INTERVAL),
        ReadCost::Pointless => None,
    }
}

/// Returns the latest value of a reading, if it can be acted on.
pub(super) fn usable_value(session: &Session, id: &str, reading: &str) -> Option<StoredValue> {
    let max_age = max_age(session, id);
    let values = &session.gateway.directory.values;
    let value = values.with(id, |values| values.fresh(reading, max_age, Time::now()).cloned())?;
    // What an earlier process stored may have changed since, and a restart is no crossing.
    (!value.measured.is_restored()).then_some(value)
}

/// Returns the names by which an event can be asked for. A Bluetooth button also says `what` was done to it.
pub(super) fn event_names(event: &Fields) -> impl Iterator<Item = &str> {
    let what = event.get("data").and_then(|data| data.get("what"));
    [event.get("name"), what].into_iter().flatten().filter_map(Value::as_str)
}

/// Returns the age up to which a value counts, if its device gives it no lifetime. One read may fail within it.
fn max_age(session: &Session, id: &str) -> Duration {
    let interval = session.registry().get(id).and_then(read_interval);
    interval.unwrap_or(READ_INTERVAL_WITH_EVENTS) * 5 / 2
}

fn spawn_until(viewer: &Session, stop: &CancellationToken, task: impl Future<Output = ()> + Send + 'static) {
    let stop = stop.clone();
    viewer.spawn(async move {
        stop.run_until_cancelled(task).await;
    });
}

async fn keep_reading(viewer: Arc<Session>, id: DeviceId) {
    let interval_once_described = || {
        let registry = viewer.registry();
        let entry = registry.get(&id).filter(|entry| entry.hello.is_some())?;
        Some(read_interval(entry))
    };
    loop {
        let interval = viewer.until(interval_once_described).await;
        if let Some(interval) = interval {
            // A read that someone else has just made will do.
            Look::new(&viewer, interval / 2).naming(id.clone()).refresh_in_background(&id);
        }
        sleep(interval.unwrap_or(READ_INTERVAL_WITH_EVENTS)).await;
    }
}

async fn follow_events(mut launcher: Launcher, trigger: EventTrigger, mut events: broadcast::Receiver<Record>) {
    let wanted = fold(&trigger.event);
    loop {
        match events.recv().await {
            Ok(event) if event_names(&event.fields).any(|name| fold(name) == wanted) => launcher.fire(event.time),
            Ok(_) | Err(RecvError::Lagged(_)) => {}
            Err(RecvError::Closed) => return,
        }
    }
}

impl ReadingWatch {
    async fn follow(mut self, mut updates: broadcast::Receiver<Update>) {
        loop {
            let deadline = self.crossing.deadline();
            tokio::select! {
                biased;
                update = updates.recv() => match update {
                    Ok(update) => self.take_update(update),
                    Err(RecvError::Lagged(_)) => {
                        // The updates that are left are older than what the store has.
                        updates = updates.resubscribe();
                        self.crossing.interrupt();
                        self.take_stored();
                    }
                    Err(RecvError::Closed) => return,
                },
                () = sleep_until(deadline.unwrap_or_else(Instant::now)), if deadline.is_some() => {
                    self.look().refresh(std::slice::from_ref(&self.id)).await;
                    // An update that has come meanwhile may show that the condition did not hold throughout.
                    if updates.is_empty() {
                        self.take_stored();
                    }
                }
            }
        }
    }

    fn take_update(&mut self, update: Update) {
        let reading = &self.trigger.reading;
        match update {
            Update::Measured(measurement) if measurement.value.name() == reading => {
                let value = measurement.value;
                let max_age =
                    measurement.lifetime.unwrap_or_else(|| max_age(&self.launcher.viewer, &self.trigger.device));
                if self.last_measured.is_some_and(|last| last.age(value.measured) > max_age) {
                    self.crossing.interrupt();
                }
                if !value.is_doubtful && !value.measured.is_restored() && value.measured.elapsed() <= max_age {
                    self.take_value(&value, value.measured);
                }
            }
            Update::Doubted(value) if value.name() == reading => {
                self.look().refresh_in_background(&self.trigger.device);
            }
            Update::Gone(value) if value.name() == reading => self.crossing.interrupt(),
            _ => {}
        }
    }

    fn take_stored(&mut self) {
        match usable_value(&self.launcher.viewer, &self.trigger.device, &self.trigger.reading) {
            Some(value) => self.take_value(&value, Time::now()),
            None => self.crossing.interrupt(),
        }
    }

    /// Takes a value that can be acted on. A run that it starts was due at `due`.
    fn take_value(&mut self, value: &StoredValue, due: Time) {
        self.last_measured = Some(value.measured);
        let Some(side) = self.trigger.condition.side_of(value) else {
            self.crossing.interrupt();
            return;
        };
        if self.crossing.observe(side, Instant::now()) {
            self.launcher.fire(due);
        }
    }

    fn look(&self) -> Look<'_> {
        Look::new(&self.launcher.viewer, READ_INTERVAL)
    }
}

impl Launcher {
    fn fire(&mut self, due: Time) {
        if self.stop.is_cancelled() {
            return;
        }
        let now = Instant::now();
        self.firings.retain(|firing| now - *firing < RUNAWAY_WINDOW);
        self.firings.push_back(now);
        let has_run_away = self.firings.len() > MAX_FIRINGS;
        if has_run_away {
            self.stop.cancel();
        }

        let rules = self.rules.clone();
        let gateway = self.viewer.gateway.clone();
        let rule = self.rule.clone();
        let turn = self.turn.clone();
        self.viewer.spawn(self.rules.runs.track_future(async move {
            let _turn = turn.lock().await;
            if has_run_away {
                let why =
                    format!("It fired more than {MAX_FIRINGS} times in a minute, as rules do that trigger each other.");
                let run = Run::new(rules.options.clock.now().date, RunOutcome::SwitchedOff, why);
                rules.record(&gateway, &rule, run).await;
            } else {
                rules.run_due(&gateway, &rule, due.elapsed().as_millis() as i64).await;
            }
        }));
    }
}
