//! Streams that the gateway copies.

use std::{
    pin::pin,
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use bmahs_device::Context;
use bmahs_protocol::{Failure, Fields, Format, fields};
use futures_util::future::join_all;
use serde_json::Value;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{
        TcpStream,
        tcp::{ReadHalf, WriteHalf},
    },
    time::{sleep, timeout},
};
use tokio_util::sync::CancellationToken;

use super::{
    EndReason, RunningStream, StreamEnd, StreamTable, Streams, Via, failure_at,
    fanout::{Fanout, FanoutReader},
};

/// Once the source has closed, this is how long a sink may take nothing, or keep its end open after the last byte.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(25);

/// A source that the gateway is reading.
pub(super) struct RelaySource {
    pub end: StreamEnd,
    pub fanout: Arc<Fanout>,
    /// This is cancelled once the device has been told of the end, and that has been recorded.
    closed: CancellationToken,
}

/// How the copying to one sink came to its end.
enum RelayEnd {
    /// The sink has had all the bytes, or has closed by itself.
    Finished(EndReason),
    /// The gateway cut the stream off, so the sink has yet to be told.
    CutOff(EndReason),
}

impl Streams<'_> {
    /// Starts a stream from `source` to each of `sinks`, or to none.
    pub(super) async fn relay(
        &self,
        source: StreamEnd,
        mut sinks: Vec<StreamEnd>,
        wanted: &Format,
        context: &Context,
    ) -> Result<Vec<Arc<RunningStream>>, Failure> {
        let (source, readers) = self.read_source(source, wanted, sinks.len(), context).await?;
        let opening: Vec<_> = sinks.iter_mut().map(|sink| self.open_sink(&source, sink, context)).collect();
        let results = join_all(opening).await;
        let mut opened = Vec::new();
        let mut first_failure = None;
        for (sink, result) in sinks.into_iter().zip(results) {
            match result {
                Ok(socket) => opened.push((sink, socket)),
                Err(failure) => first_failure = first_failure.or(Some(failure)),
            }
        }
        // An end may have been denied while another was opening, and the readers hold what the source sent meanwhile.
        if let Some(failure) = first_failure.or_else(|| context.last_check.check().err()) {
            // The sockets close here, before their devices are told.
            let opened_sinks: Vec<_> = opened.into_iter().map(|(sink, _)| sink).collect();
            drop(readers);
            let abandoning = join_all(opened_sinks.iter().map(|sink| self.table.abandon(sink)));
            tokio::join!(abandoning, source.wait_if_closing());
            return Err(failure);
        }

        let mut streams = Vec::new();
        for ((sink, socket), reader) in opened.into_iter().zip(readers) {
            let table = self.table.clone();
            let shared_source = source.clone();
            let carry = |stream: Arc<RunningStream>| async move {
                let reason = carry(&stream, reader, socket, &table).await;
                shared_source.wait_if_closing().await;
                reason
            };
            streams.push(self.spawn_stream(source.end.clone(), sink, Via::Relay, source.fanout.format.clone(), carry));
        }
        Ok(streams)
    }

    /// Returns `count` readers of what `end` sends. If this owner is reading it already, it is not opened again.
    pub(super) async fn read_source(
        &self,
        mut end: StreamEnd,
        wanted: &Format,
        count: usize,
        context: &Context,
    ) -> Result<(Arc<RelaySource>, Vec<FanoutReader>), Failure> {
        let running = self.table.relay_sources.lock().iter().rfind(|source| source.end.is_same_endpoint(&end)).cloned();
        if let Some(source) = running {
            // Nothing is written to a source that is shared, so the last check is made here.
            let checked = end.clone();
            self.session.with_check(context.clone(), move |_| checked.check()).may_send()?;
            let readers: Option<Vec<_>> = (0..count).map(|_| source.fanout.add_reader()).collect();
            if let Some(readers) = readers {
                end.record_use(fields! { "shared": true });
                return Ok((source, readers));
            }
            source.wait_if_closing().await;
        }

        let (socket, format) = self.open(&mut end, wanted, context).await?;
        let (fanout, first_reader) = Fanout::new(format);
        let mut readers = vec![first_reader];
        readers.extend((1..count).filter_map(|_| fanout.add_reader()));
        let source = Arc::new(RelaySource { end, fanout, closed: CancellationToken::new() });
        self.table.relay_sources.lock().push(source.clone());
        self.session.spawn(self.table.tasks.track_future(source.clone().run(socket, self.table.clone())));
        Ok((source, readers))
    }

    async fn open_sink(
        &self,
        source: &RelaySource,
        sink: &mut StreamEnd,
        context: &Context,
    ) -> Result<TcpStream, Failure> {
        let format = &source.fanout.format;
        if !sink.endpoint.admits(format) {
            return Err(format_mismatch(source, sink, sink.endpoint.media.clone().into()));
        }
        let (socket, sink_format) = self.open(sink, format, context).await?;
        if sink_format.conflict(format).is_none() && sink_format.is_framed() == format.is_framed() {
            return Ok(socket);
        }
        drop(socket);
        self.table.abandon(sink).await;
        Err(format_mismatch(source, sink, sink_format.into()))
    }
}

impl RelaySource {
    /// If the source is no longer read, waits until its device has been told.
    pub async fn wait_if_closing(&self) {
        if self.fanout.has_ended() {
            self.closed.cancelled().await;
        }
    }

    /// Reads the source until it closes or is no longer wanted, and then takes it off the table.
    async fn run(self: Arc<Self>, socket: TcpStream, table: Arc<StreamTable>) {
        tokio::select! {
            () = self.fanout.pump(socket) => {}
            reason = self.end.keep_lease_alive() => self.fanout.end(reason),
        }
        let reason = self.fanout.end_reason();
        let has_device_ended_it = matches!(reason, EndReason::SourceClosed | EndReason::SourceBroke);
        if !has_device_ended_it {
            table.close_if_harmless(&self.end).await;
        }
        self.end.record_close(Fields::new(), reason, &Ok(Fields::new()));
        table.relay_sources.lock().retain(|source| !Arc::ptr_eq(source, &self));
        self.closed.cancel();
    }
}

fn format_mismatch(source: &RelaySource, sink: &StreamEnd, sink_format: Value) -> Failure {
    let failure = Failure::bad_arg("The sink does not take the source's format, and nothing is converted.")
        .with("source_format", source.fanout.format.clone())
        .with("sink_format", sink_format);
    // It holds words of both devices, so the secrets of both are hidden.
    failure_at(sink.device(), failure_at(source.end.device(), failure))
}

/// Writes what `reader` gives to the sink until either side closes, and then closes the other.
async fn carry(
    stream: &RunningStream,
    mut reader: FanoutReader,
    mut socket: TcpStream,
    table: &StreamTable,
) -> EndReason {
    let end = tokio::select! {
        biased;
        // These come first, so that nothing is written ahead of them and a busy stream cannot starve them.
        reason = stream.source.until_forbidden() => RelayEnd::CutOff(reason),
        reason = stream.sink.until_forbidden() => RelayEnd::CutOff(reason),
        end = copy_and_drain(stream, &mut reader, &mut socket) => end,
        () = stream.ending.cancelled() => RelayEnd::CutOff(EndReason::OwnerLeft),
        reason = stream.sink.keep_lease_alive() => RelayEnd::CutOff(reason),
    };
    drop(reader);
    drop(socket);
    match end {
        RelayEnd::Finished(reason) => reason,
        RelayEnd::CutOff(reason) => {
            let _ = stream.end_reason.set(reason);
            table.close_if_harmless(&stream.sink).await;
            reason
        }
    }
}

async fn copy_and_drain(stream: &RunningStream, reader: &mut FanoutReader, socket: &mut TcpStream) -> RelayEnd {
    let overflowed = reader.overflowed();
    let source_ended = reader.source_ended();
    let (from_sink, mut to_sink) = socket.split();
    let mut sink_closed = pin!(until_closed(from_sink));
    let stalled = async {
        source_ended.await;
        until_stalled(stream).await;
    };
    let reason = tokio::select! {
        biased;
        reason = copy(stream, reader, &mut to_sink) => reason,
        () = &mut sink_closed => return RelayEnd::Finished(EndReason::SinkClosed),
        () = overflowed => return RelayEnd::CutOff(EndReason::SinkFellBehind),
        () = stalled => return RelayEnd::CutOff(EndReason::SinkStalled),
    };
    // The last bytes are still on their way. Closing the socket, releasing the sink or a `stream.stop` could throw
    // them away, so the stream lasts until the sink has closed its end.
    let _ = timeout(DRAIN_TIMEOUT, sink_closed).await;
    RelayEnd::Finished(reason)
}

/// Copies to the sink, and returns why there is no more to write.
async fn copy(stream: &RunningStream, reader: &mut FanoutReader, to_sink: &mut WriteHalf<'_>) -> EndReason {
    loop {
        let mut chunk = match reader.next().await {
            Ok(chunk) => chunk,
            Err(reason) => return if to_sink.shutdown().await.is_ok() { reason } else { EndReason::SinkClosed },
        };
        // Each part is counted, so that a slow sink is seen to make progress.
        while !chunk.is_empty() {
            let written = match to_sink.write_buf(&mut chunk).await {
                Ok(0) | Err(_) => return EndReason::SinkClosed,
                Ok(written) => written,
            };
            stream.bytes.fetch_add(written as u64, Relaxed);
        }
    }
}

/// Discards what the sink sends, until it closes its end.
async fn until_closed(mut from_sink: ReadHalf<'_>) {
    let mut discarded = [0; 1024];
    while from_sink.read(&mut discarded).await.is_ok_and(|length| length > 0) {}
}

/// Finishes when the sink has taken nothing for a whole [`DRAIN_TIMEOUT`].
async fn until_stalled(stream: &RunningStream) {
    loop {
        let before = stream.bytes.load(Relaxed);
        sleep(DRAIN_TIMEOUT).await;
        if stream.bytes.load(Relaxed) == before {
            return;
        }
    }
}
