//! Moving one source's bytes to any number of readers. A reader is a sink or a recording.
//!
//! The source is read as fast as the fastest reader takes it. No byte is ever skipped: a reader that falls too far
//! behind the others is cut off instead.

use std::sync::{
    Arc, OnceLock,
    atomic::{AtomicUsize, Ordering::Relaxed},
};

use bmahs_protocol::Format;
use parking_lot::Mutex;
use tokio::{
    io::{AsyncRead, AsyncReadExt},
    sync::{Notify, mpsc},
};
use tokio_util::{
    bytes::{Bytes, BytesMut},
    sync::CancellationToken,
};

use super::EndReason;

/// One read takes this many bytes at most. Larger reads moved no more between two local sockets.
const CHUNK_BYTES: usize = 128 << 10;
/// The source waits while every reader has this much queued.
const READ_AHEAD: usize = 2 * CHUNK_BYTES;
const MAX_BACKLOG: usize = 8 << 20;
/// A queued chunk counts this much beside its bytes, so that a source of single bytes is bounded too.
const CHUNK_OVERHEAD: usize = 64;

pub(super) struct Fanout {
    pub format: Format,
    /// There is one queue for each reader. This is `None` once the fanout has ended.
    queues: Mutex<Option<Vec<ReaderQueue>>>,
    /// This is notified when a reader has taken a chunk, come or gone.
    changed: Notify,
    ended: CancellationToken,
    end_reason: OnceLock<EndReason>,
}

/// One reader's share of the bytes. The fanout ends when its last reader is dropped.
pub(super) struct FanoutReader {
    fanout: Arc<Fanout>,
    chunks: mpsc::UnboundedReceiver<Bytes>,
    backlog: Arc<Backlog>,
}

/// The sending side of one reader.
struct ReaderQueue {
    chunks: mpsc::UnboundedSender<Bytes>,
    backlog: Arc<Backlog>,
    /// A reader that comes late gets nothing until a whole sample or message begins.
    has_begun: bool,
}

#[derive(Default)]
struct Backlog {
    bytes: AtomicUsize,
    overflowed: CancellationToken,
}

/// Finds where samples or messages begin, without holding any byte back.
enum BoundaryFinder {
    /// Each sample has `size` bytes, and `offset` bytes of the current one have passed.
    Fixed { size: usize, offset: usize },
    /// Each message begins with its length. Either a part of that `header` has passed, or `body_left` bytes are to come.
    Framed { header: Vec<u8>, body_left: usize },
}

impl Fanout {
    /// Returns a fanout and its first reader.
    pub fn new(format: Format) -> (Arc<Self>, FanoutReader) {
        let fanout = Arc::new(Self {
            format,
            queues: Mutex::new(Some(Vec::new())),
            changed: Notify::new(),
            ended: CancellationToken::new(),
            end_reason: OnceLock::new(),
        });
        let first_reader = fanout.add_reader().expect("a new fanout has not ended");
        (fanout, first_reader)
    }

    /// Returns `None` if the fanout has ended.
    pub fn add_reader(self: &Arc<Self>) -> Option<FanoutReader> {
        let (sender, receiver) = mpsc::unbounded_channel();
        let backlog = Arc::<Backlog>::default();
        self.queues.lock().as_mut()?.push(ReaderQueue { chunks: sender, backlog: backlog.clone(), has_begun: false });
        self.changed.notify_one();
        Some(FanoutReader { fanout: self.clone(), chunks: receiver, backlog })
    }

    /// Copies until the source closes, or the fanout is ended or loses its last reader.
    pub async fn pump(&self, source: impl AsyncRead + Unpin) {
        if let Some(reason) = self.ended.run_until_cancelled(self.read_to_end(source)).await {
            self.end(reason);
        }
    }

    /// Ends the fanout. Its readers still get what is queued for them.
    pub fn end(&self, reason: EndReason) {
        let _ = self.end_reason.set(reason);
        *self.queues.lock() = None;
        self.ended.cancel();
    }

    pub fn has_ended(&self) -> bool {
        self.ended.is_cancelled()
    }

    /// Returns why the fanout has ended, once it has.
    pub fn end_reason(&self) -> EndReason {
        self.end_reason.get().copied().unwrap_or(EndReason::NoReaders)
    }

    async fn read_to_end(&self, mut source: impl AsyncRead + Unpin) -> EndReason {
        let mut boundaries = BoundaryFinder::new(&self.format);
        let mut buffer = BytesMut::new();
        loop {
            while !self.has_room() {
                self.changed.notified().await;
            }
            if buffer.capacity() < CHUNK_BYTES / 8 {
                buffer.reserve(CHUNK_BYTES);
            }
            match source.read_buf(&mut buffer).await {
                Ok(0) => return EndReason::SourceClosed,
                Err(_) => return EndReason::SourceBroke,
                Ok(_) => self.distribute(buffer.split().freeze(), &mut boundaries),
            }
        }
    }

    fn has_room(&self) -> bool {
        match &*self.queues.lock() {
            Some(queues) => queues.iter().any(|queue| queue.backlog.bytes.load(Relaxed) < READ_AHEAD),
            None => false,
        }
    }

    fn distribute(&self, chunk: Bytes, boundaries: &mut BoundaryFinder) {
        let first_boundary = boundaries.first_in(&chunk);
        let Some(queues) = &mut *self.queues.lock() else { return };
        for queue in queues {
            if queue.has_begun {
                queue.push(chunk.clone());
            } else if let Some(start) = first_boundary {
                queue.has_begun = true;
                queue.push(chunk.slice(start..));
            }
        }
    }
}

impl ReaderQueue {
    fn push(&self, chunk: Bytes) {
        if self.backlog.bytes.load(Relaxed) > MAX_BACKLOG {
            self.backlog.overflowed.cancel();
        } else if !self.backlog.overflowed.is_cancelled() {
            self.backlog.bytes.fetch_add(chunk.len() + CHUNK_OVERHEAD, Relaxed);
            let _ = self.chunks.send(chunk);
        }
    }
}

impl FanoutReader {
    /// Returns the next bytes, or why there are no more.
    pub async fn next(&mut self) -> Result<Bytes, EndReason> {
        let chunk = self.chunks.recv().await.ok_or_else(|| self.fanout.end_reason())?;
        self.backlog.bytes.fetch_sub(chunk.len() + CHUNK_OVERHEAD, Relaxed);
        self.fanout.changed.notify_one();
        Ok(chunk)
    }

    /// Finishes when this reader has fallen too far behind the others to be kept.
    pub fn overflowed(&self) -> impl Future<Output = ()> + use<> {
        self.backlog.overflowed.clone().cancelled_owned()
    }

    /// Finishes when the fanout has ended. This reader may still have bytes to give.
    pub fn source_ended(&self) -> impl Future<Output = ()> + use<> {
        self.fanout.ended.clone().cancelled_owned()
    }
}

impl Drop for FanoutReader {
    fn drop(&mut self) {
        let mut queues = self.fanout.queues.lock();
        if let Some(remaining) = &mut *queues {
            remaining.retain(|queue| !Arc::ptr_eq(&queue.backlog, &self.backlog));
            if remaining.is_empty() {
                *queues = None;
                self.fanout.ended.cancel();
            }
        }
        self.fanout.changed.notify_one();
    }
}

impl BoundaryFinder {
    fn new(format: &Format) -> Self {
        if format.is_framed() {
            return Self::Framed { header: Vec::new(), body_left: 0 };
        }
        Self::Fixed { size: format.as_pcm().map_or(1, |pcm| pcm.frame_bytes()), offset: 0 }
    }

    /// Takes the next bytes of the stream, and returns where in them a sample or message first begins.
    fn first_in(&mut self, chunk: &[u8]) -> Option<usize> {
        match self {
            Self::Fixed { size, offset } => {
                let first = (*size - *offset) % *size;
                *offset = (*offset + chunk.len()) % *size;
                if first < chunk.len() { Some(first) } else { None }
            }
            Self::Framed { header, body_left } => {
                let mut first = None;
                let mut position = 0;
                while position < chunk.len() {
                    if *body_left > 0 {
                        let skipped = (*body_left).min(chunk.len() - position);
                        position += skipped;
                        *body_left -= skipped;
                        continue;
                    }
                    if first.is_none() && header.is_empty() {
                        first = Some(position);
                    }
                    header.push(chunk[position]);
                    position += 1;
                    if let Ok(length) = header[..].try_into() {
                        *body_left = u32::from_be_bytes(length) as usize;
                        header.clear();
                    }
                }
                first
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_late_sink_starts_at_a_unit_however_the_bytes_arrive() {
        let mut rng = fastrand::Rng::with_seed(6);
        for format in [Format::pcm(8000, 3), Format::framed("video/x-motion-jpeg")] {
            let mut bytes = Vec::new();
            let mut starts = Vec::new();
            for _ in 0..500 {
                starts.push(bytes.len());
                let length = if format.is_framed() { rng.u32(..20) } else { 2 };
                bytes.extend(length.to_be_bytes().into_iter().chain((0..length).map(|_| rng.u8(..))));
            }
            let mut boundaries = BoundaryFinder::new(&format);
            let mut at = 0;
            while at < bytes.len() {
                let end = (at + rng.usize(1..30)).min(bytes.len());
                let expected = starts.iter().find(|start| (at..end).contains(start)).map(|start| start - at);
                assert_eq!(boundaries.first_in(&bytes[at..end]), expected);
                at = end;
            }
        }
    }

    #[tokio::test]
    async fn promise_8_a_stuck_sink_costs_bounded_memory_and_stalls_no_other() {
        let (fanout, mut quick) = Fanout::new(Format::raw("application/octet-stream"));
        let stuck = fanout.add_reader().unwrap();
        let taking = async {
            let mut taken = 0;
            while let Ok(chunk) = quick.next().await {
                taken += chunk.len();
            }
            taken
        };
        let (_, taken) = tokio::join!(fanout.pump(tokio::io::repeat(7).take(40 << 20)), taking);
        assert_eq!(taken, 40 << 20);
        assert!(stuck.backlog.bytes.load(Relaxed) <= MAX_BACKLOG + 2 * CHUNK_BYTES);
        assert!(stuck.backlog.overflowed.is_cancelled());
    }
}
