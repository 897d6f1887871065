//! Watching the device of a trigger. Each rule follows one device, so other devices' calls and packets cost it nothing.

use std::{sync::Arc, time::Duration};

use bmahs_protocol::DeviceId;
use bmahs_source::{TroubleKind, clock::Time};
use tokio::{
    sync::{
        Notify,
        broadcast::{self, error::RecvError},
    },
    time::{Instant, sleep_until, timeout_at},
};
use tokio_util::{sync::CancellationToken, task::TaskTracker};

use super::{
    Rules,
    crossing::{Crossing, Side},
    events::EventWatch,
    launch::{Launcher, keep_in_step},
    rule::{ReadingTrigger, Rule, RunOutcome, When},
};
use crate::{
    look::{Look, ReadCost, may_see_values},
    registry::Entry,
    session::Session,
    values::{Measurement, StoredValue, Update, read_operation},
};

/// A device without events is read this often.
const READ_INTERVAL: Duration = Duration::from_secs(5);
/// A device with events is read this often all the same, since its events may not tell every value.
const READ_INTERVAL_WITH_EVENTS: Duration = Duration::from_secs(30);
/// A device that has to be woken is read this seldom, for the sake of its battery.
const WAKING_READ_INTERVAL: Duration = Duration::from_secs(900);

/// Follows one reading for one rule.
struct ReadingWatch {
    launcher: Launcher,
    /// This session reads and listens for all rules. Each run checks that its maker may know what it has learnt.
    viewer: Arc<Session>,
    id: DeviceId,
    trigger: ReadingTrigger,
    crossing: Crossing,
    /// This is what the rule's file says of the crossing, or soon will.
    saved_as_armed: Option<bool>,
    /// This is when the latest value was measured that could be acted on.
    last_measured: Option<Time>,
    /// This has the device read before its interval is over.
    read_request: Arc<Notify>,
}

/// Watches a rule's device until `stop` is cancelled. It misses nothing that happens after it has returned.
pub(super) fn start(rules: &Arc<Rules>, viewer: &Arc<Session>, rule: &Arc<Rule>, stop: &CancellationToken) {
    let Some(id) = rule.when.watched_id() else { return };
    viewer.listen(id.clone(), TaskTracker::new().token(), stop.clone());
    let launcher = Launcher::new(rules, &viewer.gateway, rule, stop);
    match &rule.when {
        When::Reading(trigger) => {
            let mut watch = ReadingWatch {
                launcher,
                viewer: viewer.clone(),
                id: id.clone(),
                trigger: trigger.clone(),
                crossing: Crossing::new(trigger),
                saved_as_armed: rules.store.was_armed(rule),
                last_measured: None,
                read_request: Arc::default(),
            };
            let updates = watch.subscribe();
            spawn_until(viewer, stop, keep_reading(viewer.clone(), id, watch.read_request.clone()));
            spawn_until(viewer, stop, watch.follow(updates));
        }
        When::Event(trigger) => {
            let watch = EventWatch::new(launcher, viewer.clone(), id, &trigger.event);
            spawn_until(viewer, stop, watch.follow());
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

/// Returns what keeps a device from being watched, in words that can follow its id.
pub(super) fn obstacle(viewer: &Session, id: &str) -> Option<&'static str> {
    let has_failed = viewer.gateway.directory.values.with(id, |values| values.failure().is_some());
    match viewer.registry().get(id).filter(|entry| entry.hello.is_some()) {
        None => Some("the gateway that runs the rules had not found"),
        Some(entry) if !may_see_values(viewer, entry) => Some("the gateway that runs the rules may not read"),
        Some(_) if has_failed => Some("did not answer"),
        Some(entry) if entry.trouble().is_some_and(|trouble| trouble.kind == TroubleKind::RadioDown) => {
            Some("could not be heard, since its radio was down")
        }
        Some(_) => None,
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

/// Has a device read if its values are doubtful or older than `max_age`, even if that means waking it.
pub(super) async fn refresh(session: &Session, id: &DeviceId, max_age: Duration) {
    Look::new(session, max_age).naming(id.clone()).refresh(std::slice::from_ref(id)).await;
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

async fn keep_reading(viewer: Arc<Session>, id: DeviceId, read_request: Arc<Notify>) {
    let interval_once_described = || {
        let registry = viewer.registry();
        let entry = registry.get(&id).filter(|entry| entry.hello.is_some())?;
        Some(read_interval(entry))
    };
    loop {
        let interval = viewer.until(interval_once_described).await;
        let next_read = Instant::now() + interval.unwrap_or(READ_INTERVAL_WITH_EVENTS);
        if let Some(interval) = interval {
            // A read that someone else has just made will do.
            refresh(&viewer, &id, interval / 2).await;
        }
        let _ = timeout_at(next_read, read_request.notified()).await;
    }
}

impl ReadingWatch {
    /// Takes the value that is known, if it is sure to be the present one, and returns the updates that follow.
    fn subscribe(&mut self) -> broadcast::Receiver<Update> {
        let values = &self.viewer.gateway.directory.values;
        // The last read may be from before a crossing that is older than the rule, or on which another gateway has acted.
        let is_polled = self.viewer.registry().get(&self.id).and_then(read_interval).is_some();
        if is_polled {
            values.doubt(&self.id);
        }
        let updates = values.subscribe(&self.id);
        self.take_stored();
        updates
    }

    async fn follow(mut self, mut updates: broadcast::Receiver<Update>) {
        loop {
            let deadline = self.crossing.deadline();
            tokio::select! {
                biased;
                update = updates.recv() => match update {
                    Ok(update) => {
                        self.take_update(update);
                        keep_in_step().await;
                    }
                    Err(RecvError::Lagged(_)) => {
                        // The updates that are left are older than what the store has.
                        updates = updates.resubscribe();
                        self.crossing.interrupt();
                        self.take_stored();
                    }
                    Err(RecvError::Closed) => return,
                },
                () = sleep_until(deadline.unwrap_or_else(Instant::now)), if deadline.is_some() => {
                    refresh(&self.viewer, &self.id, READ_INTERVAL).await;
                    // An update that has come meanwhile may show that the condition did not hold throughout.
                    if updates.is_empty() {
                        if usable_value(&self.viewer, &self.id, &self.trigger.reading).is_none() {
                            let why = "Its condition had begun to hold, but the value was in doubt when the time was up.";
                            self.launcher.report(RunOutcome::Missed, why);
                        }
                        self.take_stored();
                    }
                }
            }
        }
    }

    fn take_update(&mut self, update: Update) {
        let reading = &self.trigger.reading;
        match update {
            Update::Measured(measurement) if measurement.value.name() == reading => self.take_measurement(&measurement),
            Update::Doubted(value) if value.name() == reading => self.read_request.notify_one(),
            Update::Gone(value) if value.name() == reading => self.crossing.interrupt(),
            _ => {}
        }
    }

    fn take_measurement(&mut self, measurement: &Measurement) {
        let value = &measurement.value;
        let max_age = measurement.lifetime.unwrap_or_else(|| max_age(&self.viewer, &self.id));
        if self.last_measured.is_some_and(|last| last.age(value.measured) > max_age) {
            self.crossing.interrupt();
        }
        if value.is_doubtful || value.measured.is_restored() || value.measured.elapsed() > max_age {
            return;
        }
        if measurement.is_announced && self.crossing.is_armed().is_none() {
            // Such a device speaks when it changes, so it has come from where it last was, however long ago that was.
            let side_before = measurement.previous.as_ref().and_then(|value| self.trigger.condition.side_of(value));
            if let Some(was_armed) = self.saved_as_armed.or(side_before.map(|side| side != Side::Holds)) {
                self.crossing.resume(was_armed);
            }
        }
        self.take_value(value, value.measured);
    }

    fn take_stored(&mut self) {
        match usable_value(&self.viewer, &self.id, &self.trigger.reading) {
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
        if self.crossing.is_armed().is_none() {
            self.resume(side);
        }
        let has_crossed = self.crossing.observe(side, Instant::now());
        let is_armed = self.crossing.is_armed();
        if has_crossed {
            self.launcher.mark_spent();
            self.launcher.fire(due);
        } else if is_armed != self.saved_as_armed {
            self.launcher.save_side(is_armed == Some(true));
        }
        self.saved_as_armed = is_armed;
    }

    /// Goes on where an earlier gateway left off, now that the first value is on this `side`.
    fn resume(&mut self, side: Side) {
        let Some(was_armed) = self.saved_as_armed else { return };
        // Nobody knows how long ago it crossed. With `for` that does not matter, since the wait begins anew.
        let is_missed = was_armed && side == Side::Holds && self.trigger.hold == 0;
        if is_missed {
            self.launcher.report(RunOutcome::Missed, "Its condition came to hold while no gateway was watching.");
            self.saved_as_armed = Some(false);
        }
        self.crossing.resume(was_armed && !is_missed);
    }
}
