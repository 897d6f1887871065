//! The streams that one owner has running.

use std::{
    collections::BTreeMap,
    sync::{
        Arc, OnceLock,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use bmahs_device::Context;
use bmahs_protocol::{Failure, Fields, Format, Outcome, fields};
use futures_util::future::join_all;
use parking_lot::Mutex;
use serde_json::Value;
use tokio::time::{Instant, timeout};
use tokio_util::{sync::CancellationToken, task::TaskTracker};

use super::{EndReason, StreamEnd, Streams, Via, relay::RelaySource};
use crate::{
    failures,
    journal::{Audience, Happening},
};

/// An owner can have this many streams. Each may hold 8 MiB for a slow sink.
const MAX_STREAMS: usize = 32;
/// An owner has about a second to leave in. Its streams get this much of that, and its leases the rest.
const SHUTDOWN_TIMEOUT: Duration = Duration::from_millis(500);

#[derive(Default)]
pub(crate) struct StreamTable {
    running: Mutex<BTreeMap<u64, Arc<RunningStream>>>,
    /// The gateway is reading these sources, each once however many sinks it has.
    pub(super) relay_sources: Mutex<Vec<Arc<RelaySource>>>,
    numbers: StreamNumbers,
    /// Streams are opened one at a time, since two opens of one endpoint at once would preempt each other.
    opening: tokio::sync::Mutex<()>,
    pub(super) tasks: TaskTracker,
}

/// Counts from a random number. A client outlives its owner when the gateway restarts, and the id that it kept must not
/// come to mean another stream.
#[derive(Default)]
struct StreamNumbers(OnceLock<AtomicU64>);

impl StreamNumbers {
    fn next(&self) -> u64 {
        self.0.get_or_init(|| AtomicU64::new(fastrand::u64(1..1_000_000_000))).fetch_add(1, Relaxed)
    }
}

/// A stream from one source to one sink.
pub(super) struct RunningStream {
    number: u64,
    pub source: StreamEnd,
    pub sink: StreamEnd,
    pub via: Via,
    format: Format,
    began: Instant,
    /// A relay counts here what it has written to the sink.
    pub bytes: AtomicU64,
    /// The first reason that is given stands.
    pub end_reason: OnceLock<EndReason>,
    /// This is set if the sink of a joined stream could not be told to stop.
    pub close_failure: OnceLock<Failure>,
    /// Cancelling this asks the stream to end.
    pub ending: CancellationToken,
    /// This is cancelled once the stream has ended and is off the list.
    pub ended: CancellationToken,
}

impl Streams<'_> {
    /// Lists a stream, and runs `carry` in the background. That must finish soon after `ending` is cancelled.
    pub(super) fn spawn_stream<F: Future<Output = EndReason> + Send + 'static>(
        &self,
        source: StreamEnd,
        sink: StreamEnd,
        via: Via,
        format: Format,
        carry: impl FnOnce(Arc<RunningStream>) -> F,
    ) -> Arc<RunningStream> {
        let stream = Arc::new(RunningStream {
            number: self.table.numbers.next(),
            source,
            sink,
            via,
            format,
            began: Instant::now(),
            bytes: AtomicU64::new(0),
            end_reason: OnceLock::new(),
            close_failure: OnceLock::new(),
            ending: self.session.cancelled_on_leaving(),
            ended: CancellationToken::new(),
        });
        self.table.running.lock().insert(stream.number, stream.clone());
        let carrying = carry(stream.clone());
        let table = self.table.clone();
        let running = stream.clone();
        self.session.spawn(self.table.tasks.track_future(async move {
            let reason = carrying.await;
            table.remove_ended(&running, reason);
        }));
        stream
    }
}

impl StreamTable {
    /// Waits for the streams of an owner that is leaving to end.
    pub(crate) async fn close(&self) {
        self.tasks.close();
        let _ = timeout(SHUTDOWN_TIMEOUT, self.tasks.wait()).await;
    }

    pub(super) fn all(&self) -> Vec<Arc<RunningStream>> {
        self.running.lock().values().cloned().collect()
    }

    pub(super) async fn lock_opening(&self, context: &Context) -> Result<tokio::sync::MutexGuard<'_, ()>, Failure> {
        context.cancel.run_until_cancelled(self.opening.lock()).await.ok_or_else(failures::cancelled)
    }

    /// Drops the joined streams that their sinks no longer have.
    pub(super) async fn drop_ended_joins(&self) {
        join_all(self.all().into_iter().map(RunningStream::end_if_gone_from_sink)).await;
    }

    pub(super) fn check_room(&self, more: usize) -> Result<(), Failure> {
        if self.running.lock().len() + more > MAX_STREAMS {
            return Err(Failure::bad_arg(format!("An owner can have {MAX_STREAMS} streams at most. Stop some first.")));
        }
        Ok(())
    }

    pub(super) fn check_not_connected(&self, source: &StreamEnd, sinks: &[StreamEnd]) -> Result<(), Failure> {
        for stream in self.all() {
            if stream.source.is_same_endpoint(source) && sinks.iter().any(|sink| sink.is_same_endpoint(&stream.sink)) {
                return Err(Failure::bad_arg("These ends are connected already.").with("id", stream.id()));
            }
        }
        Ok(())
    }

    /// Refuses to open `source` once more if that would end one of this owner's joined streams.
    pub(super) fn check_source_capacity(&self, source: &StreamEnd) -> Result<(), Failure> {
        let mut joined = self.all();
        joined.retain(|stream| stream.via == Via::Join && stream.source.is_same_endpoint(source));
        if joined.len() < source.endpoint.max_sessions as usize {
            return Ok(());
        }
        let message = "The source can carry no more than your joined streams. Stop them, then connect all its sinks \
            at once or with `via`: relay, which any number of sinks and a recording can share.";
        let ids: Vec<_> = joined.iter().map(|stream| stream.id()).collect();
        Err(Failure::bad_arg(message).with("ids", ids))
    }

    /// Closes an end that was opened for a stream that never began.
    pub(super) async fn abandon(&self, end: &StreamEnd) {
        self.close_if_harmless(end).await;
        end.record_close(Fields::new(), EndReason::NeverBegan, &Ok(Fields::new()));
    }

    /// Tells a device that the gateway's connection to `end` is over. Closing the socket has said so already, so this
    /// is left out wherever it could do harm.
    pub(super) async fn close_if_harmless(&self, end: &StreamEnd) {
        let could_end_another = !end.can_close_alone() && self.has_live_end_on_device_of(end);
        let would_occupy_anew = end.hello.is_exclusive() && !end.lease.is_held();
        if !could_end_another && !would_occupy_anew {
            let _ = end.close().await;
        }
    }

    fn has_live_end_on_device_of(&self, end: &StreamEnd) -> bool {
        let is_there = |other: &StreamEnd| other.device().id == end.device().id;
        self.all().iter().any(|stream| stream.end_reason.get().is_none() && is_there(&stream.sink))
            || self.relay_sources.lock().iter().any(|source| !source.fanout.has_ended() && is_there(&source.end))
    }

    /// Records the end of a stream, takes it off the list, and tells its owner by an event.
    fn remove_ended(&self, stream: &RunningStream, reason: EndReason) {
        let reason = *stream.end_reason.get_or_init(|| reason);
        let outcome = match stream.close_failure.get() {
            Some(failure) => Err(failure.clone()),
            None => Ok(Fields::new()),
        };
        stream.record_end(reason, &outcome);
        self.running.lock().remove(&stream.number);

        let mut event = stream.to_fields();
        event.shift_remove("format");
        let audience = Audience::Owner(stream.source.lease.owner.clone());
        let source = stream.source.device();
        source.directory().registry().journal.push_for(audience, Happening::StreamEnded, &source.id, event);
        stream.ended.cancel();
    }
}

impl RunningStream {
    pub fn id(&self) -> String {
        format!("stream-{}", self.number)
    }

    /// Asks the stream to end, and waits until it has.
    pub async fn end(&self, reason: EndReason) {
        let _ = self.end_reason.set(reason);
        self.ending.cancel();
        self.ended.cancelled().await;
    }

    /// Records the end in the audit trail. A relay's source may have other sinks, so that is recorded only when it is
    /// no longer read.
    pub fn record_end(&self, reason: EndReason, outcome: &Outcome) {
        self.sink.record_close(fields! { "from": self.source.device().id }, reason, outcome);
        if self.via == Via::Join {
            self.source.record_close(fields! { "joined_by": self.sink.device().id }, reason, outcome);
        }
    }

    /// Returns the stream as its owner is shown it.
    pub fn to_fields(&self) -> Fields {
        let mut fields = fields! {
            "id": self.id(),
            "from": self.source.device().id,
            "from_endpoint": self.source.endpoint.id,
            "to": self.sink.device().id,
            "to_endpoint": self.sink.endpoint.id,
            "via": if self.via == Via::Join { "join" } else { "relay" },
            "format": Value::from(self.format.clone()),
            "seconds": self.began.elapsed().as_secs(),
        };
        if self.via == Via::Relay {
            fields.insert("bytes".into(), self.bytes.load(Relaxed).into());
        }
        if let Some(reason) = self.end_reason.get() {
            fields.insert("reason".into(), reason.text().into());
        }
        self.source.device().secrets().hide(&mut fields);
        self.sink.device().secrets().hide(&mut fields);
        fields
    }

    async fn end_if_gone_from_sink(self: Arc<Self>) {
        if self.via == Via::Join && self.sink.is_listed().await == Some(false) {
            self.end(EndReason::GoneFromSink).await;
        }
    }
}
