//! The `watch` operation.

use std::time::Duration;

use bmahs_protocol::{Fields, Outcome};
use serde_json::Value;
use tokio::{
    sync::broadcast::error::RecvError,
    time::{Instant, timeout_at},
};

use super::{
    Channel, Peripheral,
    state::{Route, Update},
};
use crate::{
    central::{Connection, LinkOptions, Subscription},
    clock::Time,
    radio::Error,
    record::seconds,
};

/// In seconds. Clients wait 30, and connecting takes some of that.
pub const LONGEST: f64 = 25.0;
pub const USUAL: u32 = 5;
/// Updates in one result.
pub const MOST: usize = 200;

struct Collector {
    began: Instant,
    end: Instant,
    wanted: usize,
    updates: Vec<Value>,
    /// Updates that came too fast to be taken, or could not be decoded.
    dropped: u64,
    note: Option<String>,
}

impl Peripheral {
    /// Listens for `duration` once it can, but returns by `deadline`.
    pub(super) async fn watch(&self, duration: Duration, count: Option<usize>, deadline: Instant) -> Outcome {
        self.await_first_sighting().await?;
        self.await_sensor_data().await;
        let collector = || {
            let began = Instant::now();
            let (end, wanted) = (deadline.min(began + duration), count.unwrap_or(MOST));
            Collector { began, end, wanted, updates: Vec::new(), dropped: 0, note: None }
        };
        let collected = match self.route() {
            Route::Advertisements => self.watch_advertisements(collector).await,
            Route::Link => self.watch_link(collector).await,
        };
        let Collector { began, updates, dropped, note, .. } = collected?;
        let full = (count.is_none() && updates.len() == MOST).then(|| format!("It stopped early, at {MOST} updates."));
        let mut result = Fields::new();
        result.insert("updates".into(), updates.into());
        result.insert("seconds".into(), seconds(began.elapsed()));
        result.extend((dropped > 0).then(|| ("dropped".into(), dropped.into())));
        result.extend(note.or(full).map(|note| ("note".into(), note.into())));
        Ok(result)
    }

    async fn watch_advertisements(&self, collector: impl FnOnce() -> Collector) -> Result<Collector, Error> {
        let mut updates = self.updates.subscribe();
        self.central.ready().await?;
        let mut collector = collector();
        let began = Time::now();
        while !collector.is_full() {
            match timeout_at(collector.end, updates.recv()).await {
                // A sensor sends each packet many times, but the first that comes is news to this caller.
                Ok(Ok(update)) if update.changed || collector.updates.is_empty() => collector.push(update),
                Ok(Ok(_)) => {}
                Ok(Err(RecvError::Lagged(count))) => collector.dropped += count,
                Ok(Err(RecvError::Closed)) | Err(_) => break,
            }
        }
        collector.note = self.state.lock().problem.as_ref().map(|problem| format!("A packet was not used: {problem}."));
        if self.central.has_gap_since(began) {
            let gap = "The radio could not hear for part of the time; some updates may be missing.";
            collector.note = Some(collector.note.map_or(gap.into(), |note| format!("{note} {gap}")));
        }
        Ok(collector)
    }

    async fn watch_link(&self, collector: impl FnOnce() -> Collector) -> Result<Collector, Error> {
        let (mut channels, mut subscription) = self.tune_in().await?;
        let mut collector = collector();
        while !collector.is_full()
            && let Ok(next) = timeout_at(collector.end, subscription.next()).await
        {
            if let Ok(notification) = next {
                let channel = channels.iter().find(|channel| channel.handle == notification.handle);
                match channel.map(|channel| self.take(channel, &notification.value, self.central.heard_at())) {
                    Some(Ok(update)) => collector.push(update),
                    _ => collector.dropped += 1,
                }
                continue;
            }
            let lost = seconds(collector.began.elapsed());
            let Ok(Ok(again)) = timeout_at(collector.end, self.tune_in()).await else {
                collector.note = Some(format!("The link was lost after {lost} s, and nothing later was heard."));
                break;
            };
            collector.note =
                Some(format!("The link was lost after {lost} s and made again; some updates may be missing."));
            collector.dropped += subscription.dropped();
            (channels, subscription) = again;
        }
        collector.dropped += subscription.dropped();
        Ok(collector)
    }

    /// Subscribes, and gives up the turn so that other calls can go on meanwhile.
    pub(super) async fn tune_in(&self) -> Result<(Vec<Channel>, Subscription), Error> {
        let mut connection = self.central.open(self.address, LinkOptions::reading()).await?;
        match self.subscribe_all(&mut connection).await {
            Err(error) => self.subscribe_all(&mut connection.again_after(error).await?).await,
            done => done,
        }
    }

    async fn subscribe_all(&self, connection: &mut Connection) -> Result<(Vec<Channel>, Subscription), Error> {
        let (mut subscribed, mut subscription) = (Vec::new(), connection.subscription());
        let mut refusal = Error::Unexpected("this peripheral sends no notifications; use `read`".into());
        for channel in self.channels(connection).await?.into_iter().filter(|channel| channel.properties.subscribable())
        {
            match connection.subscribe(&mut subscription, channel.handle).await {
                Ok(()) => subscribed.push(channel),
                Err(error) if error.is_refusal() => refusal = error,
                Err(error) => return Err(error),
            }
        }
        if subscribed.is_empty() { Err(refusal) } else { Ok((subscribed, subscription)) }
    }
}

impl Collector {
    fn is_full(&self) -> bool {
        self.updates.len() >= self.wanted
    }

    fn push(&mut self, update: Update) {
        let when = ("after_s".to_owned(), seconds(self.began.elapsed()));
        self.updates.push(std::iter::once(when).chain(update.fields).collect::<Fields>().into());
    }
}
