//! Streams that the gateway copies.

use std::{
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use bmahs_device::Context;
use bmahs_protocol::{Failure, Fields, Format, fields};
use futures_util::future::join_all;
use serde_json::Value;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
    time::timeout,
};
use tokio_util::sync::CancellationToken;

use super::{
    super::Session,
    Stream, Streams, Via,
    end::End,
    feed::{Feed, Tap},
};

/// How long a sink that has been sent everything gets to close its end.
const LAST_BYTES: Duration = Duration::from_secs(2);

/// A source that the gateway is reading.
pub(super) struct Source {
    pub end: End,
    pub feed: Arc<Feed>,
    closed: CancellationToken,
}

impl Session {
    pub(super) async fn relay(
        &self,
        source: End,
        mut sinks: Vec<End>,
        wanted: &Format,
        context: &Context,
    ) -> Result<Vec<Arc<Stream>>, Failure> {
        let (source, taps) = self.tap(source, wanted, sinks.len(), context).await?;
        let format = &source.feed.format;
        let opening: Vec<_> = sinks.iter_mut().map(|sink| self.open_sink(&source, sink, context)).collect();
        let sockets = join_all(opening).await;
        if let Some(failure) = sockets.iter().find_map(|socket| socket.as_ref().err()).cloned() {
            let opened: Vec<_> =
                sinks.iter().zip(sockets).filter(|(_, socket)| socket.is_ok()).map(|(sink, _)| sink).collect();
            drop(taps);
            tokio::join!(join_all(opened.into_iter().map(|sink| self.streams.abandon(sink))), source.settled());
            return Err(failure);
        }
        let start = |((sink, socket), tap)| {
            let (streams, source) = (self.streams.clone(), source.clone());
            self.run_stream((source.end.clone(), sink), Via::Relay, format.clone(), |stream| async move {
                let reason = carry(&stream, tap, socket, &streams).await;
                source.settled().await;
                reason
            })
        };
        Ok(sinks.into_iter().zip(sockets.into_iter().flatten()).zip(taps).map(start).collect())
    }

    /// `count` shares of what `end` sends. If this owner is reading it already, it is not opened again.
    pub(super) async fn tap(
        &self,
        mut end: End,
        wanted: &Format,
        count: usize,
        context: &Context,
    ) -> Result<(Arc<Source>, Vec<Tap>), Failure> {
        let running = self.streams.sources.lock().iter().rfind(|source| source.end.is(&end)).cloned();
        if let Some(source) = running {
            // Nothing is written to a source that is shared, so the last check is made here.
            let shared = end.clone();
            self.guarded(context.clone(), move |_| shared.check()).may_send()?;
            if let Some(taps) = (0..count).map(|_| source.feed.tap()).collect() {
                end.record_use(fields! { "shared": true });
                return Ok((source, taps));
            }
            source.settled().await;
        }
        let (socket, format) = self.open(&mut end, wanted, context).await?;
        let (feed, first) = Feed::new(format);
        let taps = std::iter::once(first).chain((1..count).filter_map(|_| feed.tap())).collect();
        let source = Arc::new(Source { end, feed, closed: CancellationToken::new() });
        self.streams.sources.lock().push(source.clone());
        let (streams, reading) = (self.streams.clone(), source.clone());
        self.gateway.spawn(self.streams.tasks.track_future(async move {
            let Source { end, feed, closed } = &*reading;
            tokio::select! {
                () = feed.pump(socket) => {}
                reason = end.hold() => feed.end(reason),
            }
            if feed.was_given_up() {
                streams.hang_up(end).await;
            }
            end.record_close(Fields::new(), feed.reason(), &Ok(Fields::new()));
            streams.sources.lock().retain(|source| !Arc::ptr_eq(source, &reading));
            closed.cancel();
        }));
        Ok((source, taps))
    }

    async fn open_sink(&self, source: &Source, sink: &mut End, context: &Context) -> Result<TcpStream, Failure> {
        let format = &source.feed.format;
        if !sink.endpoint.admits(format) {
            return Err(self.mismatch(&source.end, sink, format, sink.endpoint.media.clone().into()));
        }
        let (socket, own) = self.open(sink, format, context).await?;
        if own.conflict(format).is_none() && own.is_framed() == format.is_framed() {
            return Ok(socket);
        }
        drop(socket);
        self.streams.abandon(sink).await;
        Err(self.mismatch(&source.end, sink, format, own.into()))
    }

    fn mismatch(&self, source: &End, sink: &End, format: &Format, takes: Value) -> Failure {
        let failure = Failure::bad_arg("The sink does not take the source's format, and nothing is converted.");
        let failure = failure.with("source_format", format.clone()).with("sink_format", takes);
        self.about(sink.peer(), self.about(source.peer(), failure))
    }
}

impl Source {
    /// If it has lost its last tap, waits until the device has been told.
    pub async fn settled(&self) {
        if self.feed.has_ended() {
            self.closed.cancelled().await;
        }
    }
}

/// Writes what `tap` gives to the sink until either side closes, and then closes the other.
async fn carry(stream: &Stream, mut tap: Tap, mut socket: TcpStream, streams: &Streams) -> &'static str {
    const SINK_CLOSED: &str = "the sink closed";
    let ((mut reader, mut writer), lagging) = (socket.split(), tap.lagging());
    let mut closing = Box::pin(async { while reader.read(&mut [0; 1024]).await.is_ok_and(|read| read > 0) {} });
    let copying = async {
        loop {
            let chunk = match tap.next().await {
                Ok(chunk) => chunk,
                Err(reason) => return writer.shutdown().await.map_or(SINK_CLOSED, |()| reason),
            };
            if writer.write_all(&chunk).await.is_err() {
                return SINK_CLOSED;
            }
            stream.bytes.fetch_add(chunk.len() as u64, Relaxed);
        }
    };
    let cutting = async {
        tokio::select! {
            () = stream.ending.cancelled() => "its owner left",
            reason = lagging => reason,
            reason = stream.sink.hold() => reason,
        }
    };
    let (reason, is_cut) = tokio::select! {
        biased;
        reason = copying => (reason, false),
        () = &mut closing => return SINK_CLOSED,
        reason = cutting => (reason, true),
    };
    drop(tap);
    if !is_cut {
        // A `stream.stop` now could throw away the end of what was sent.
        stream.ending.run_until_cancelled(timeout(LAST_BYTES, closing)).await;
        return reason;
    }
    drop(closing);
    drop(socket);
    let _ = stream.reason.set(reason);
    streams.hang_up(&stream.sink).await;
    reason
}
