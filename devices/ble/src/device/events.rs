//! What a peripheral reports unasked, and what may have been missed of it.
//!
//! A gap is a time in which an event could have gone unheard. Whoever waits for events is told of each.

use std::{
    future::pending,
    sync::atomic::{AtomicBool, Ordering},
    time::Duration,
};

use bmahs_protocol::{Event, fields};
use tokio::time::sleep;

use super::{Peripheral, Route, Update, channel::SubscribedChannels};
use crate::radio::Error;

/// This is the pause between a lost link and the next try. The first link gets as long before its absence is a gap.
const RECONNECT_DELAY: Duration = Duration::from_secs(3);
/// A gap is reported this often while it lasts, so that each wait within it learns of it.
const GAP_REPORT_INTERVAL: Duration = Duration::from_secs(1);

/// Marks a link as subscribed for as long as this lives. However it ends, a gap begins.
struct SubscribedGuard<'a> {
    peripheral: &'a Peripheral,
    is_subscribed: &'a AtomicBool,
}

impl Peripheral {
    /// Passes an update to every `watch`, and sends it as events if it is notable.
    pub(super) fn publish(&self, update: &Update) {
        if update.is_old {
            // It came too late to pass for an event, so whoever waits has missed it.
            if update.is_change {
                self.report_gap();
            }
            return;
        }
        if !update.decoded.is_empty() && self.updates.receiver_count() > 0 {
            _ = self.updates.send(update.clone());
        }
        if update.is_notable {
            self.publish_button_events(update);
            if let Some(event) = update.readings_event() {
                self.notifier.send(event);
            }
        }
    }

    /// Sends an event for each press or turn in an update, unless that is too old to be happening now.
    pub(crate) fn publish_button_events(&self, update: &Update) {
        if update.is_old {
            return;
        }
        for event in update.button_events() {
            self.notifier.send(event);
        }
    }

    /// Tells those who wait for its events of a gap in the scan, unless it reports only over a link.
    pub(crate) fn report_gap_in_scan(&self) {
        let state = self.state.lock();
        let may_advertise_readings = state.route() == Route::Advertisements
            || state.has_advertised_readings()
            || state.record().last_heard.is_none();
        drop(state);
        if may_advertise_readings {
            self.report_gap();
        }
    }

    /// Runs while someone waits for its events. It returns only if the peripheral can send none.
    pub(super) async fn listen_for_events(&self) {
        while self.await_first_sighting().await.is_err() {
            sleep(RECONNECT_DELAY).await;
        }
        let is_subscribed = AtomicBool::new(false);
        tokio::select! {
            () = self.stay_subscribed(&is_subscribed) => {}
            () = self.report_gaps_in_link(&is_subscribed) => {}
        }
    }

    /// Keeps a link subscribed, for a peripheral that reports only over one. Returns if it has no notifications.
    async fn stay_subscribed(&self, is_subscribed: &AtomicBool) {
        while self.route() == Route::Link {
            match self.subscribe().await {
                Ok(mut link) => {
                    let _guard = SubscribedGuard::new(self, is_subscribed);
                    self.receive_notifications(&mut link).await;
                }
                Err(Error::Unexpected(_)) => return,
                Err(_) => {}
            }
            sleep(RECONNECT_DELAY).await;
        }
        pending::<()>().await;
    }

    /// Takes in notifications until the link is lost.
    async fn receive_notifications(&self, link: &mut SubscribedChannels) {
        let mut reported_drops = 0;
        // It may turn out to be a sensor that advertises, and its link then means nothing.
        while let Ok(notification) = link.subscription.next().await
            && self.route() == Route::Link
        {
            let drops = link.subscription.dropped();
            if drops > reported_drops {
                self.notifier.send(Event::new(Event::MISSED, fields! { "count": drops - reported_drops }));
                reported_drops = drops;
            }
            self.learn_notification(link, &notification);
        }
    }

    async fn report_gaps_in_link(&self, is_subscribed: &AtomicBool) {
        sleep(RECONNECT_DELAY).await;
        loop {
            if self.route() == Route::Link && !is_subscribed.load(Ordering::Relaxed) {
                self.report_gap();
            }
            sleep(GAP_REPORT_INTERVAL).await;
        }
    }

    fn report_gap(&self) {
        self.notifier.send(Event::new(Event::MISSED, fields! { "gap": true }));
    }
}

impl<'a> SubscribedGuard<'a> {
    fn new(peripheral: &'a Peripheral, is_subscribed: &'a AtomicBool) -> Self {
        is_subscribed.store(true, Ordering::Relaxed);
        Self { peripheral, is_subscribed }
    }
}

impl Drop for SubscribedGuard<'_> {
    fn drop(&mut self) {
        self.is_subscribed.store(false, Ordering::Relaxed);
        self.peripheral.report_gap();
    }
}
