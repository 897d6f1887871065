//! The `watch` operation.

use std::time::Duration;

use bmahs_protocol::{Arg, Fields, Kind, Operation, Outcome};
use serde_json::Value;
use tokio::{
    sync::broadcast::error::RecvError,
    time::{Instant, timeout_at},
};

use super::{Peripheral, Route, Update};
use crate::{clock::Time, radio::Error, record::seconds};

pub const NAME: &str = "watch";
pub const DEFAULT_SECONDS: u32 = 5;
/// Clients wait for 30 s, and connecting takes some of that.
const MAX_SECONDS: f64 = 25.0;
/// One result holds this many updates at most.
const MAX_UPDATES: usize = 200;

/// When a `watch` stops.
#[derive(Clone, Copy)]
struct WatchLimits {
    /// This is counted from the moment at which listening begins.
    duration: Duration,
    deadline: Instant,
    max_updates: usize,
}

/// What a `watch` has gathered so far.
struct Collector {
    began: Instant,
    end: Instant,
    max_updates: usize,
    updates: Vec<Value>,
    /// This counts the updates that came too fast to be taken, or could not be decoded.
    dropped: u64,
    notes: Vec<String>,
}

pub fn operation(route: Route) -> Operation {
    let source = if route == Route::Link { "notifications" } else { "readings and events" };
    let duration = Arg::number("seconds", "How long to listen.").unit("s").range(0.1..=MAX_SECONDS);
    Operation::new(NAME, format!("Collects its {source} for some seconds."))
        .arg(duration.defaults_to(DEFAULT_SECONDS))
        .arg(Arg::int("count", "Stop after this many updates.").range(1..=MAX_UPDATES).optional())
        .result("What came, oldest first. An empty list means that nothing did.")
        .returns(Arg::new("updates", Kind::Array, "Each has `after_s`, and `readings` or `events`."))
        .read_only()
}

impl Peripheral {
    /// Listens for `duration` once it can, but returns by `deadline`.
    pub(super) async fn watch(&self, duration: Duration, count: Option<usize>, deadline: Instant) -> Outcome {
        self.await_first_sighting().await?;
        self.await_sensor_data().await;
        let limits = WatchLimits { duration, deadline, max_updates: count.unwrap_or(MAX_UPDATES) };
        let mut collector = match self.route() {
            Route::Advertisements => self.watch_advertisements(limits).await?,
            Route::Link => self.watch_link(limits).await?,
        };
        if count.is_none() && collector.is_full() && collector.notes.is_empty() {
            collector.notes.push(format!("It stopped early, at {MAX_UPDATES} updates."));
        }
        Ok(collector.into_result())
    }

    async fn watch_advertisements(&self, limits: WatchLimits) -> Result<Collector, Error> {
        let mut updates = self.updates.subscribe();
        self.central.ready().await?;
        let mut collector = Collector::start(limits);
        let began = Time::now();
        while !collector.is_full()
            && let Ok(received) = timeout_at(collector.end, updates.recv()).await
        {
            match received {
                // A sensor sends each packet many times, but the first that comes is news to this caller.
                Ok(update) if update.is_change || collector.updates.is_empty() => collector.push(&update),
                Ok(_) => {}
                Err(RecvError::Lagged(count)) => collector.dropped += count,
                Err(RecvError::Closed) => break,
            }
        }
        if let Some(problem) = self.state.lock().problem() {
            collector.notes.push(format!("A packet was not used: {problem}."));
        }
        if self.central.has_gap_since(self.address, began) {
            collector.notes.push("The radio could not hear for part of the time; some updates may be missing.".into());
        }
        Ok(collector)
    }

    async fn watch_link(&self, limits: WatchLimits) -> Result<Collector, Error> {
        let mut link = self.subscribe().await?;
        let mut collector = Collector::start(limits);
        let mut last_loss = None;
        while !collector.is_full()
            && let Ok(received) = timeout_at(collector.end, link.subscription.next()).await
        {
            if let Ok(notification) = received {
                match self.learn_notification(&link, &notification) {
                    Some(update) => collector.push(&update),
                    None => collector.dropped += 1,
                }
                continue;
            }
            let lost_after = seconds(collector.began.elapsed());
            let Ok(Ok(new_link)) = timeout_at(collector.end, self.subscribe()).await else {
                last_loss = Some(format!("The link was lost after {lost_after} s, and nothing later was heard."));
                break;
            };
            last_loss =
                Some(format!("The link was lost after {lost_after} s and made again; some updates may be missing."));
            collector.dropped += link.subscription.dropped();
            link = new_link;
        }
        collector.dropped += link.subscription.dropped();
        collector.notes.extend(last_loss);
        Ok(collector)
    }
}

impl Collector {
    fn start(limits: WatchLimits) -> Self {
        let began = Instant::now();
        Self {
            began,
            end: limits.deadline.min(began + limits.duration),
            max_updates: limits.max_updates,
            updates: Vec::new(),
            dropped: 0,
            notes: Vec::new(),
        }
    }

    fn is_full(&self) -> bool {
        self.updates.len() >= self.max_updates
    }

    fn push(&mut self, update: &Update) {
        let mut fields = Fields::new();
        fields.insert("after_s".into(), seconds(self.began.elapsed()));
        fields.extend(update.to_json());
        self.updates.push(fields.into());
    }

    fn into_result(self) -> Fields {
        let mut result = Fields::new();
        result.insert("updates".into(), self.updates.into());
        result.insert("seconds".into(), seconds(self.began.elapsed()));
        if self.dropped > 0 {
            result.insert("dropped".into(), self.dropped.into());
        }
        if !self.notes.is_empty() {
            result.insert("note".into(), self.notes.join(" ").into());
        }
        result
    }
}
