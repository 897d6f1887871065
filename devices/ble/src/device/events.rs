//! What a peripheral reports unasked, and what may have been missed of it.

use std::{
    future::pending,
    sync::atomic::{AtomicBool, Ordering},
    time::Duration,
};

use bmahs_protocol::{Event, Fields, fields};
use tokio::time::sleep;

use super::{
    Peripheral,
    state::{NEWS_LASTS, Route, Update},
};
use crate::{
    radio::Error,
    record::{Fact, Sort},
};

/// Between a lost link and the next try. The first link gets as long before its absence is a gap.
const RETUNE: Duration = Duration::from_secs(3);
/// A gap is reported this often while it lasts, so that each wait within it learns of it.
const GAP_EVERY: Duration = Duration::from_secs(1);

/// A link is subscribed for as long as this lives. However it ends, a gap begins.
struct Tuned<'a>(&'a Peripheral, &'a AtomicBool);

impl Peripheral {
    pub(super) fn publish(&self, update: &Update) {
        if update.is_old {
            // It came too late to pass for an event, so whoever waits has missed it.
            if update.changed {
                self.report_gap();
            }
            return;
        }
        if !update.fields.is_empty() {
            _ = self.updates.send(update.clone());
        }
        if update.notable {
            events(update.fields.clone()).into_iter().for_each(|event| self.notifier.send(event));
        }
    }

    /// Reports the presses that have just happened. Those of a newcomer came before anyone could hear it.
    pub fn publish_events(&self) {
        let show = |(name, fact): (&str, &Fact)| (name.to_owned(), fact.show(Sort::Event));
        let is_new = |(_, fact): &(&str, &Fact)| fact.at.elapsed() < NEWS_LASTS;
        let happened: Fields = self.state.lock().record.facts.of(Sort::Event).filter(is_new).map(show).collect();
        events(fields! { "events": happened }).into_iter().for_each(|event| self.notifier.send(event));
    }

    /// Tells those who wait for its events of a gap in the scan, unless it says all that it has to over a link.
    pub fn report_gap_in_scan(&self) {
        let state = self.state.lock();
        let may_broadcast = state.route() == Route::Advertisements || state.live || state.record.heard.is_none();
        drop(state);
        if may_broadcast {
            self.report_gap();
        }
    }

    /// Runs while someone waits for its events.
    pub(super) async fn attend(&self) {
        while self.await_first_sighting().await.is_err() {
            sleep(RETUNE).await;
        }
        let is_tuned = AtomicBool::new(false);
        let report_gaps = async {
            sleep(RETUNE).await;
            loop {
                if self.route() == Route::Link && !is_tuned.load(Ordering::Relaxed) {
                    self.report_gap();
                }
                sleep(GAP_EVERY).await;
            }
        };
        tokio::select! {
            () = self.stay_tuned(&is_tuned) => {}
            () = report_gaps => {}
        }
    }

    /// Keeps a link subscribed, for a peripheral that reports only over one. Returns if it has no notifications.
    async fn stay_tuned(&self, is_tuned: &AtomicBool) {
        while self.route() == Route::Link {
            match self.tune_in().await {
                Ok((channels, mut subscription)) => {
                    is_tuned.store(true, Ordering::Relaxed);
                    let (_tuned, mut dropped) = (Tuned(self, is_tuned), 0);
                    // It may turn out to be a sensor that advertises, and its link then means nothing.
                    while let Ok(notification) = subscription.next().await
                        && self.route() == Route::Link
                    {
                        let count = subscription.dropped() - std::mem::replace(&mut dropped, subscription.dropped());
                        if count > 0 {
                            self.notifier.send(Event::new(Event::MISSED, fields! { "count": count }));
                        }
                        if let Some(channel) = channels.iter().find(|channel| channel.handle == notification.handle) {
                            _ = self.take(channel, &notification.value, self.central.heard_at());
                        }
                    }
                }
                Err(Error::Unexpected(_)) => return,
                Err(_) => {}
            }
            sleep(RETUNE).await;
        }
        pending().await
    }

    fn report_gap(&self) {
        self.notifier.send(Event::new(Event::MISSED, fields! { "gap": true }));
    }
}

impl Drop for Tuned<'_> {
    fn drop(&mut self) {
        self.1.store(false, Ordering::Relaxed);
        self.0.report_gap();
    }
}

/// One event for each button or dial, named after it, and one called `readings` for the rest.
fn events(mut fields: Fields) -> Vec<Event> {
    let happened = fields.remove(Sort::Event.key()).and_then(|events| serde_json::from_value::<Fields>(events).ok());
    let happened = happened.into_iter().flatten().map(|(name, details)| {
        let mut fields: Fields = serde_json::from_value(details).unwrap_or_default();
        // `event` is the envelope's own key.
        let what = fields.remove("event");
        fields.insert("what".into(), what.into());
        Event { name, fields }
    });
    happened.chain((!fields.is_empty()).then(|| Event { name: Sort::Reading.key().into(), fields })).collect()
}
