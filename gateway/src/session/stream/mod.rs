//! Media between devices. An owner sees and stops only its own streams, and they end when it leaves.

mod clip;
mod end;
mod feed;
mod join;
mod relay;

use std::{
    collections::BTreeMap,
    sync::{
        Arc, OnceLock,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use bmahs_device::Context;
use bmahs_protocol::{Direction, Failure, Fields, Format, Outcome, fields};
pub use clip::LONGEST_CLIP;
use end::End;
use futures_util::future::join_all;
use parking_lot::Mutex;
use relay::Source;
use serde_json::Value;
use tokio::time::{Instant, timeout};
use tokio_util::{sync::CancellationToken, task::TaskTracker};

use super::Session;
use crate::{
    failures,
    journal::{Audience, Happening},
};

/// Of one owner. Each may hold 8 MiB for a slow sink.
const MAX_STREAMS: usize = 32;
/// Of the second that an owner has to leave in. The rest is for its leases.
const FAREWELL: Duration = Duration::from_millis(500);
/// The reason for an end that the owner asked for.
const STOPPED: &str = "stopped";

/// An endpoint, as a caller names it.
pub struct Place {
    pub device: String,
    /// It may be left out where the device has only one that goes this way.
    pub endpoint: Option<String>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Via {
    /// The sink fetches from the source.
    Join,
    /// The gateway copies.
    Relay,
}

/// Opens, lists and stops one owner's streams, by calls through its session.
pub struct Streams<'a> {
    pub(super) session: &'a Session,
    pub(super) table: &'a Arc<StreamTable>,
}

/// What one owner has running.
#[derive(Default)]
pub(super) struct StreamTable {
    running: Mutex<BTreeMap<u64, Arc<Stream>>>,
    /// The sources that the gateway is reading, each once however many sinks it has.
    sources: Mutex<Vec<Arc<Source>>>,
    last_number: AtomicU64,
    /// Two opens of one endpoint at once would preempt each other.
    opening: tokio::sync::Mutex<()>,
    tasks: TaskTracker,
}

/// From one source to one sink.
struct Stream {
    number: u64,
    source: End,
    sink: End,
    via: Via,
    format: Format,
    began: Instant,
    /// Given to the sink so far, by a relay.
    bytes: AtomicU64,
    reason: OnceLock<&'static str>,
    /// Why the sink of a joined stream could not be told that it is over.
    untold: OnceLock<Failure>,
    ending: CancellationToken,
    ended: CancellationToken,
}

impl Streams<'_> {
    /// Connects a source to all of `sinks`, or to none. Without `via` it joins where it can, and else relays.
    pub async fn connect(
        &self,
        from: &Place,
        sinks: &[Place],
        media: Option<&str>,
        via: Option<Via>,
        context: &Context,
    ) -> Outcome {
        self.check_room(sinks.len())?;
        let source = self.end(from, Direction::Output, context).await?;
        let mut ends: Vec<End> = Vec::new();
        for place in sinks {
            let end = self.end(place, Direction::Input, context).await?;
            if ends.iter().any(|other| other.is(&end)) {
                return Err(self.about(end.peer(), Failure::bad_arg("This sink is named twice.")));
            }
            ends.push(end);
        }
        let inputs: Vec<_> = ends.iter().map(|end| &end.endpoint).collect();
        let format = source.endpoint.agree(&inputs, media).map_err(|failure| self.about(source.peer(), failure))?;

        let (_opening, _awaited) = (self.table.turn(context).await?, self.table.tasks.token());
        self.check_room(sinks.len())?;
        let is_repeat =
            |stream: &&Arc<Stream>| stream.source.is(&source) && ends.iter().any(|end| end.is(&stream.sink));
        self.table.verify().await;
        if let Some(stream) = self.table.all().iter().find(is_repeat) {
            return Err(Failure::bad_arg("These ends are connected already.").with("id", stream.id()));
        }
        self.table.spare(&source)?;
        let peer = match (&ends[..], via) {
            (_, Some(Via::Relay)) => Err("a relay was asked for"),
            ([sink], _) => self.joinable(&source, sink).await,
            _ => Err("there are several sinks"),
        };
        if let (Err(why), Some(Via::Join)) = (&peer, via) {
            return Err(Failure::bad_arg(format!("These cannot be joined: {why}. Leave `via` out to relay.")));
        }
        let context = self.approve_stream(&source, &ends, &format, peer.is_ok(), context).await?;
        // No end is opened once any of them has been denied.
        let all: Vec<_> = ends.iter().chain([&source]).cloned().collect();
        let context = &self.session.guarded(context, move |_| all.iter().try_for_each(End::check));
        if let Ok(peer) = peer {
            match self.join(&source, ends[0].clone(), peer, &format, context).await {
                Err(refusal) if via.is_none() && join::leaves_relay(&refusal) => {}
                joined => return Ok(fields! { "streams": [joined?.show()] }),
            }
        }
        let streams = self.relay(source, ends, &format, context).await?;
        Ok(fields! { "streams": streams.iter().map(|stream| stream.show()).collect::<Vec<_>>() })
    }

    pub async fn list(&self) -> Fields {
        self.table.verify().await;
        let streams: Vec<_> = self.table.all().iter().map(|stream| stream.show()).collect();
        fields! { "count": streams.len(), "streams": streams }
    }

    /// Stops the stream of this id, or all.
    pub async fn stop(&self, id: Option<&str>) -> Outcome {
        let all = self.table.all();
        let meant: Vec<_> = all.iter().filter(|stream| id.is_none_or(|id| id.trim() == stream.id())).collect();
        if id.is_some() && meant.is_empty() {
            let ids: Vec<_> = all.iter().map(|stream| stream.id()).collect();
            return Err(Failure::bad_arg("You have no such stream. It may have ended.").with("candidates", ids));
        }
        let stopping: Vec<_> = meant.into_iter().map(|stream| self.stop_stream(stream)).collect();
        let stopped = join_all(stopping).await.into_iter().collect::<Result<Vec<_>, Failure>>()?;
        Ok(fields! { "stopped": stopped })
    }

    async fn stop_stream(&self, stream: &Stream) -> Outcome {
        // Only the sink can end a joined stream, so until it has said so the stream stays on the list.
        if stream.via == Via::Join
            && let Err(failure) = stream.sink.close().await
        {
            stream.record_end(STOPPED, &Err(failure.clone()));
            return Err(self.about(stream.sink.peer(), failure).with("id", stream.id()));
        }
        stream.end(STOPPED).await;
        Ok(stream.show())
    }

    /// Asks a person once for whatever of this needs approval, before anything is opened.
    async fn approve_stream(
        &self,
        source: &End,
        sinks: &[End],
        format: &Format,
        may_join: bool,
        context: &Context,
    ) -> Result<Context, Failure> {
        let opens = [source].into_iter().chain(sinks).map(|end| (end, &*end.endpoint.open));
        let calls =
            opens.chain(sinks.iter().filter(|_| may_join).map(|end| (end, bmahs_protocol::common::STREAM_JOIN)));
        let to: Vec<_> = sinks.iter().map(|sink| &sink.peer().id).collect();
        let shown = fields! { "from": source.peer().id, "to": to, "media": format.media() };
        self.session
            .approve(&calls.map(|(end, action)| (end.peer(), action, &shown)).collect::<Vec<_>>(), context)
            .await
    }

    fn check_room(&self, more: usize) -> Result<(), Failure> {
        if self.table.running.lock().len() + more > MAX_STREAMS {
            return Err(Failure::bad_arg(format!("An owner can have {MAX_STREAMS} streams at most. Stop some first.")));
        }
        Ok(())
    }

    /// Lists a stream, and runs `carry` to its end. That must finish soon after `ending` is cancelled.
    fn run_stream<F: Future<Output = &'static str> + Send + 'static>(
        &self,
        (source, sink): (End, End),
        via: Via,
        format: Format,
        carry: impl FnOnce(Arc<Stream>) -> F,
    ) -> Arc<Stream> {
        let (number, ending) = (self.table.last_number.fetch_add(1, Relaxed) + 1, self.session.leaving.child_token());
        let (began, (bytes, reason, untold, ended)) = (Instant::now(), Default::default());
        let stream =
            Arc::new(Stream { number, source, sink, via, format, began, bytes, reason, untold, ending, ended });
        self.table.running.lock().insert(number, stream.clone());
        let (carrying, streams, running) = (carry(stream.clone()), self.table.clone(), stream.clone());
        let audience = Audience::Owner(self.session.owner.clone());
        self.session.gateway.spawn(self.table.tasks.track_future(async move {
            let reason = carrying.await;
            let outcome = running.untold.get().cloned().map_or_else(|| Ok(Fields::new()), Err);
            running.record_end(running.reason.get_or_init(|| reason), &outcome);
            streams.running.lock().remove(&number);
            let (source, mut shown) = (running.source.peer(), running.show());
            shown.shift_remove("format");
            source.directory().registry().journal.push_for(audience, Happening::StreamEnded, &source.id, shown);
            running.ended.cancel();
        }));
        stream
    }
}

impl StreamTable {
    /// Waits for the streams of an owner that is leaving to end.
    pub(super) async fn close(&self) {
        self.tasks.close();
        let _ = timeout(FAREWELL, self.tasks.wait()).await;
    }

    fn all(&self) -> Vec<Arc<Stream>> {
        self.running.lock().values().cloned().collect()
    }

    async fn turn(&self, context: &Context) -> Result<tokio::sync::MutexGuard<'_, ()>, Failure> {
        context.cancel.run_until_cancelled(self.opening.lock()).await.ok_or_else(failures::cancelled)
    }

    /// Drops the joined streams that their sinks no longer have.
    async fn verify(&self) {
        join_all(self.all().into_iter().map(Stream::verify)).await;
    }

    /// Refuses to open `source` once more if that would end one of this owner's joined streams.
    fn spare(&self, source: &End) -> Result<(), Failure> {
        let joined: Vec<_> = self.all().into_iter().filter(|s| s.via == Via::Join && s.source.is(source)).collect();
        if joined.len() < source.endpoint.max_sessions as usize {
            return Ok(());
        }
        let message = "The source can carry no more than your joined streams. Stop them, then connect all its sinks \
            at once or with `via`: relay, which any number of sinks and a recording can share.";
        Err(Failure::bad_arg(message).with("ids", joined.iter().map(|stream| stream.id()).collect::<Vec<_>>()))
    }

    /// Closes an end that was opened for a stream that never began.
    async fn abandon(&self, end: &End) {
        self.hang_up(end).await;
        end.record_close(Fields::new(), "the stream could not begin", &Ok(Fields::new()));
    }

    /// Tells a device that the gateway's connection to `end` is over. Closing the socket has said so already, so this
    /// is left out wherever it could do harm: take a lease anew, or end another of this owner's streams.
    async fn hang_up(&self, end: &End) {
        let is_there = |other: &End| other.peer().id == end.peer().id;
        let as_sink = self.all().iter().any(|stream| stream.reason.get().is_none() && is_there(&stream.sink));
        let as_source = self.sources.lock().iter().any(|source| !source.feed.has_ended() && is_there(&source.end));
        if (end.closes_exactly() || !(as_sink || as_source)) && (!end.hello.is_exclusive() || end.lease.is_held()) {
            let _ = end.close().await;
        }
    }
}

impl Stream {
    fn id(&self) -> String {
        format!("stream-{}", self.number)
    }

    async fn end(&self, reason: &'static str) {
        let _ = self.reason.set(reason);
        self.ending.cancel();
        self.ended.cancelled().await;
    }

    /// A relay's source may have other sinks, and is recorded when it is no longer read.
    fn record_end(&self, reason: &str, outcome: &Outcome) {
        self.sink.record_close(fields! { "from": self.source.peer().id }, reason, outcome);
        if self.via == Via::Join {
            self.source.record_close(fields! { "joined_by": self.sink.peer().id }, reason, outcome);
        }
    }

    async fn verify(self: Arc<Self>) {
        if self.via == Via::Join && self.sink.is_listed().await == Some(false) {
            self.end(join::ENDED).await;
        }
    }

    fn show(&self) -> Fields {
        let mut shown = fields! {
            "id": self.id(),
            "from": self.source.peer().id,
            "from_endpoint": self.source.endpoint.id,
            "to": self.sink.peer().id,
            "to_endpoint": self.sink.endpoint.id,
            "via": if self.via == Via::Join { "join" } else { "relay" },
            "format": Value::from(self.format.clone()),
            "seconds": self.began.elapsed().as_secs(),
        };
        shown.extend((self.via == Via::Relay).then(|| ("bytes".to_owned(), self.bytes.load(Relaxed).into())));
        shown.extend(self.reason.get().map(|reason| ("reason".to_owned(), (*reason).into())));
        [&self.source, &self.sink].iter().for_each(|end| end.peer().secrets().hide(&mut shown));
        shown
    }
}
