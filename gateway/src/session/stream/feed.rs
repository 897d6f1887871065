//! Moving one source's bytes to any number of sinks.
//!
//! The source is read as fast as the fastest sink takes it. No byte is ever skipped: a sink that falls too far behind
//! the others is cut off instead.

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

/// Of one read. Larger ones moved no more between two local sockets.
const CHUNK: usize = 128 << 10;
/// The source waits while every sink has this much queued.
const AHEAD: usize = 2 * CHUNK;
const MAX_BEHIND: usize = 8 << 20;
/// What a queued chunk costs beside its bytes, so that a source of single bytes is bounded too.
const OVERHEAD: usize = 64;
const CLOSED: &str = "the source closed";
const BROKE: &str = "the source's connection broke";

pub(super) struct Feed {
    pub format: Format,
    /// `None` once it has ended.
    taps: Mutex<Option<Vec<Inlet>>>,
    /// A sink has taken a chunk, come or gone.
    changed: Notify,
    ended: CancellationToken,
    reason: OnceLock<&'static str>,
}

/// One sink's share of a feed. The feed ends when its last tap is dropped.
pub(super) struct Tap {
    feed: Arc<Feed>,
    chunks: mpsc::UnboundedReceiver<Bytes>,
    backlog: Arc<Backlog>,
}

struct Inlet {
    chunks: mpsc::UnboundedSender<Bytes>,
    backlog: Arc<Backlog>,
    /// A sink that comes late starts with a whole sample or message.
    has_begun: bool,
}

#[derive(Default)]
struct Backlog {
    bytes: AtomicUsize,
    overflowed: CancellationToken,
}

/// Finds where samples or messages begin, without holding any byte back.
enum Units {
    Fixed { size: usize, into: usize },
    Framed { header: Vec<u8>, left: usize },
}

impl Feed {
    pub fn new(format: Format) -> (Arc<Self>, Tap) {
        let (changed, ended, reason) = Default::default();
        let feed = Arc::new(Self { format, taps: Mutex::new(Some(Vec::new())), changed, ended, reason });
        let first = feed.tap().expect("a new feed has not ended");
        (feed, first)
    }

    /// `None` if it has ended.
    pub fn tap(self: &Arc<Self>) -> Option<Tap> {
        let ((sender, chunks), backlog) = (mpsc::unbounded_channel(), Arc::<Backlog>::default());
        self.taps.lock().as_mut()?.push(Inlet { chunks: sender, backlog: backlog.clone(), has_begun: false });
        self.changed.notify_one();
        Some(Tap { feed: self.clone(), chunks, backlog })
    }

    /// Copies until the source closes, or the feed is ended or loses its last tap.
    pub async fn pump(&self, mut source: impl AsyncRead + Unpin) {
        let (mut units, mut buffer) = (Units::of(&self.format), BytesMut::new());
        let pumping = async {
            loop {
                while !self.has_room() {
                    self.changed.notified().await;
                }
                if buffer.capacity() < CHUNK / 8 {
                    buffer.reserve(CHUNK);
                }
                match source.read_buf(&mut buffer).await {
                    Ok(0) => return CLOSED,
                    Err(_) => return BROKE,
                    Ok(_) => self.share(buffer.split().freeze(), &mut units),
                }
            }
        };
        if let Some(reason) = self.ended.run_until_cancelled(pumping).await {
            self.end(reason);
        }
    }

    /// Its taps still get what is queued for them.
    pub fn end(&self, reason: &'static str) {
        let _ = self.reason.set(reason);
        *self.taps.lock() = None;
        self.ended.cancel();
    }

    pub fn has_ended(&self) -> bool {
        self.ended.is_cancelled()
    }

    /// Whether it ended from our side, so that the device has yet to be told.
    pub fn was_given_up(&self) -> bool {
        ![CLOSED, BROKE].contains(&self.reason())
    }

    /// Why it has ended.
    pub fn reason(&self) -> &'static str {
        self.reason.get().unwrap_or(&"nothing reads it any more")
    }

    fn has_room(&self) -> bool {
        self.taps.lock().iter().flatten().any(|tap| tap.backlog.bytes.load(Relaxed) < AHEAD)
    }

    fn share(&self, chunk: Bytes, units: &mut Units) {
        let boundary = units.first_boundary(&chunk);
        for tap in self.taps.lock().iter_mut().flatten() {
            let Some(start) = tap.has_begun.then_some(0).or(boundary) else { continue };
            tap.has_begun = true;
            if tap.backlog.bytes.load(Relaxed) > MAX_BEHIND {
                tap.backlog.overflowed.cancel();
            } else if !tap.backlog.overflowed.is_cancelled() {
                tap.backlog.bytes.fetch_add(chunk.len() - start + OVERHEAD, Relaxed);
                let _ = tap.chunks.send(chunk.slice(start..));
            }
        }
    }
}

impl Tap {
    /// The next bytes, or why there are no more.
    pub async fn next(&mut self) -> Result<Bytes, &'static str> {
        let chunk = self.chunks.recv().await.ok_or_else(|| self.feed.reason())?;
        self.backlog.bytes.fetch_sub(chunk.len() + OVERHEAD, Relaxed);
        self.feed.changed.notify_one();
        Ok(chunk)
    }

    /// Finishes when its sink has fallen too far behind the others to be kept.
    pub fn overflowed(&self) -> impl Future<Output = ()> + use<> {
        self.backlog.overflowed.clone().cancelled_owned()
    }

    /// Finishes when the feed has ended. The tap may still have bytes to give.
    pub fn source_ended(&self) -> impl Future<Output = ()> + use<> {
        self.feed.ended.clone().cancelled_owned()
    }
}

impl Drop for Tap {
    fn drop(&mut self) {
        let mut taps = self.feed.taps.lock();
        taps.iter_mut().for_each(|taps| taps.retain(|tap| !Arc::ptr_eq(&tap.backlog, &self.backlog)));
        if taps.take_if(|taps| taps.is_empty()).is_some() {
            self.feed.ended.cancel();
        }
        self.feed.changed.notify_one();
    }
}

impl Units {
    fn of(format: &Format) -> Self {
        if format.is_framed() {
            return Self::Framed { header: Vec::new(), left: 0 };
        }
        Self::Fixed { size: format.as_pcm().map_or(1, |pcm| pcm.frame_bytes()), into: 0 }
    }

    /// Takes the next bytes of the stream, and says where in them a unit first begins.
    fn first_boundary(&mut self, chunk: &[u8]) -> Option<usize> {
        match self {
            Self::Fixed { size, into } => {
                let first = (*size - *into) % *size;
                *into = (*into + chunk.len()) % *size;
                (first < chunk.len()).then_some(first)
            }
            Self::Framed { header, left } => {
                let (mut at, mut first) = (0, None);
                while at < chunk.len() {
                    if *left > 0 {
                        let passed = (*left).min(chunk.len() - at);
                        (at, *left) = (at + passed, *left - passed);
                        continue;
                    }
                    first = first.or(header.is_empty().then_some(at));
                    header.push(chunk[at]);
                    at += 1;
                    if let Ok(length) = header[..].try_into() {
                        *left = u32::from_be_bytes(length) as usize;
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
            let (mut bytes, mut starts) = (Vec::new(), Vec::new());
            for _ in 0..500 {
                starts.push(bytes.len());
                let length = if format.is_framed() { rng.u32(..20) } else { 2 };
                bytes.extend(length.to_be_bytes().into_iter().chain((0..length).map(|_| rng.u8(..))));
            }
            let (mut units, mut at) = (Units::of(&format), 0);
            while at < bytes.len() {
                let end = (at + rng.usize(1..30)).min(bytes.len());
                let expected = starts.iter().find(|start| (at..end).contains(start)).map(|start| start - at);
                assert_eq!(units.first_boundary(&bytes[at..end]), expected);
                at = end;
            }
        }
    }

    #[tokio::test]
    async fn promise_8_a_stuck_sink_costs_bounded_memory_and_stalls_no_other() {
        let (feed, mut quick) = Feed::new(Format::raw("application/octet-stream"));
        let stuck = feed.tap().unwrap();
        let taking = async {
            let mut taken = 0;
            while let Ok(chunk) = quick.next().await {
                taken += chunk.len();
            }
            taken
        };
        let (_, taken) = tokio::join!(feed.pump(tokio::io::repeat(7).take(40 << 20)), taking);
        assert_eq!(taken, 40 << 20);
        assert!(stuck.backlog.bytes.load(Relaxed) <= MAX_BEHIND + 2 * CHUNK);
        assert!(stuck.backlog.overflowed.is_cancelled());
    }
}
