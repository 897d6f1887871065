//! Following a device's events for a rule. It reads them from the journal, so a burst needs no queue of its own.

use std::{sync::Arc, time::Duration};

use bmahs_protocol::{DeviceId, Fields};
use serde_json::Value;
use tokio::{
    sync::watch,
    time::{Instant, sleep_until},
};

use super::{
    launch::{Launcher, keep_in_step},
    rule::RunOutcome,
};
use crate::{session::Session, text::fold};

/// A flood loses events all the time, and each report of that is a write to the rule's file.
const MIN_LOSS_REPORT_INTERVAL: Duration = Duration::from_secs(60);

pub(super) struct EventWatch {
    launcher: Launcher,
    viewer: Arc<Session>,
    id: DeviceId,
    /// This is the folded name of the event.
    wanted: String,
    changes: watch::Receiver<()>,
    /// The events before this position of the journal have been looked at.
    position: u64,
    /// The losses before this position have been noticed.
    lost_until: u64,
    has_unreported_loss: bool,
    /// A loss is reported no sooner than this.
    next_loss_report: Instant,
}

impl EventWatch {
    /// Begins with the device's next event.
    pub fn new(launcher: Launcher, viewer: Arc<Session>, id: DeviceId, event: &str) -> Self {
        let changes = viewer.registry().journal.subscribe(&id);
        let position = viewer.registry().journal.end();
        Self {
            launcher,
            viewer,
            id,
            wanted: fold(event),
            changes,
            position,
            lost_until: 0,
            has_unreported_loss: false,
            next_loss_report: Instant::now(),
        }
    }

    pub async fn follow(mut self) {
        loop {
            self.notice_loss();
            if self.take_next() {
                keep_in_step().await;
                continue;
            }
            tokio::select! {
                biased;
                Ok(()) = self.changes.changed() => {}
                () = sleep_until(self.next_loss_report), if self.has_unreported_loss => {}
                else => return,
            }
        }
    }

    /// Looks at the next event, and returns false if there is none.
    fn take_next(&mut self) -> bool {
        let registry = self.viewer.registry();
        let Some((position, event)) = registry.journal.next_reported(&self.id, self.position) else { return false };
        let is_wanted = event_names(&event.fields()).any(|name| fold(name) == self.wanted);
        let time = event.time;
        drop(registry);
        self.position = position + 1;
        if is_wanted {
            self.launcher.fire(time);
        }
        true
    }

    fn notice_loss(&mut self) {
        let lost_until = self.viewer.registry().journal.reported_lost_until(&self.id);
        if lost_until > self.position.max(self.lost_until) {
            self.lost_until = lost_until;
            self.has_unreported_loss = true;
        }
        if self.has_unreported_loss && Instant::now() >= self.next_loss_report {
            self.has_unreported_loss = false;
            self.next_loss_report = Instant::now() + MIN_LOSS_REPORT_INTERVAL;
            self.launcher
                .report(RunOutcome::Missed, "Some of its device's events were lost, and one may have been for it.");
        }
    }
}

/// Returns the names by which an event can be asked for. A Bluetooth button also says `what` was done to it.
pub(super) fn event_names(event: &Fields) -> impl Iterator<Item = &str> {
    let what = event.get("data").and_then(|data| data.get("what"));
    [event.get("name"), what].into_iter().flatten().filter_map(Value::as_str)
}
