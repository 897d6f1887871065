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
    net::{TcpStream, tcp::WriteHalf},
    time::{sleep, timeout},
};
use tokio_util::sync::CancellationToken;

use super::{
    Stream, StreamTable, Streams, Via,
    end::End,
    feed::{Feed, Tap},
};

/// Once the source has closed, this is how long a sink may take nothing, or keep its end open after the last byte.
const DRAIN: Duration = Duration::from_secs(25);
const SINK_CLOSED: &str = "the sink closed";

/// A source that the gateway is reading.
pub(super) struct Source {
    pub end: End,
    pub feed: Arc<Feed>,
    closed: CancellationToken,
}

impl Streams<'_> {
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
        let failure = sockets.iter().find_map(|socket| socket.as_ref().err()).cloned();
        // An end may have been denied while another was opening, and the taps hold what the source sent meanwhile.
        if let Some(failure) = failure.or_else(|| context.last_check.check().err()) {
            let opened: Vec<_> =
                sinks.iter().zip(sockets).filter(|(_, socket)| socket.is_ok()).map(|(sink, _)| sink).collect();
            drop(taps);
            tokio::join!(join_all(opened.into_iter().map(|sink| self.table.abandon(sink))), source.settled());
            return Err(failure);
        }
        let start = |((sink, socket), tap)| {
            let (streams, source) = (self.table.clone(), source.clone());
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
        let running = self.table.sources.lock().iter().rfind(|source| source.end.is(&end)).cloned();
        if let Some(source) = running {
            // Nothing is written to a source that is shared, so the last check is made here.
            let shared = end.clone();
            self.session.guarded(context.clone(), move |_| shared.check()).may_send()?;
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
        self.table.sources.lock().push(source.clone());
        let (streams, reading) = (self.table.clone(), source.clone());
        self.session.gateway.spawn(self.table.tasks.track_future(async move {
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
        self.table.abandon(sink).await;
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
async fn carry(stream: &Stream, mut tap: Tap, mut socket: TcpStream, streams: &StreamTable) -> &'static str {
    let overflowed = tap.overflowed();
    let source_ended = tap.source_ended();
    let relaying = async {
        let (mut reader, mut writer) = socket.split();
        let mut closing =
            std::pin::pin!(async { while reader.read(&mut [0; 1024]).await.is_ok_and(|read| read > 0) {} });
        let stalling = async {
            source_ended.await;
            until_stalled(stream).await;
        };
        let reason = tokio::select! {
            biased;
            reason = copy(stream, &mut tap, &mut writer) => reason,
            () = &mut closing => return Ok(SINK_CLOSED),
            () = overflowed => return Err("the sink fell 8 MiB behind the others"),
            () = stalling => return Err("the source closed, and the sink did not take the rest"),
        };
        // The last bytes are still on their way. Closing the socket, releasing the sink or a `stream.stop` could throw
        // them away, so the stream lasts until the sink has closed its end.
        let _ = timeout(DRAIN, closing).await;
        Ok(reason)
    };
    let finished = tokio::select! {
        biased;
        // These come first, so that nothing is written ahead of them and a busy stream cannot starve them.
        reason = stream.source.forbidden() => Err(reason),
        reason = stream.sink.forbidden() => Err(reason),
        finished = relaying => finished,
        () = stream.ending.cancelled() => Err("its owner left"),
        reason = stream.sink.hold() => Err(reason),
    };
    drop(tap);
    drop(socket);
    match finished {
        Ok(reason) => reason,
        Err(cut) => {
            let _ = stream.reason.set(cut);
            streams.hang_up(&stream.sink).await;
            cut
        }
    }
}

/// Returns why there is no more to write.
async fn copy(stream: &Stream, tap: &mut Tap, writer: &mut WriteHalf<'_>) -> &'static str {
    loop {
        let mut chunk = match tap.next().await {
            Ok(chunk) => chunk,
            Err(reason) => return writer.shutdown().await.map_or(SINK_CLOSED, |()| reason),
        };
        // Each part is counted, so that a slow sink is seen to make progress.
        while !chunk.is_empty() {
            match writer.write_buf(&mut chunk).await {
                Ok(0) | Err(_) => return SINK_CLOSED,
                Ok(written) => stream.bytes.fetch_add(written as u64, Relaxed),
            };
        }
    }
}

async fn until_stalled(stream: &Stream) {
    loop {
        let before = stream.bytes.load(Relaxed);
        sleep(DRAIN).await;
        if stream.bytes.load(Relaxed) == before {
            return;
        }
    }
}
