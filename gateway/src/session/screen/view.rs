//! A screen stream that stays open for a while, so that the next look or touch need not start one.

use std::{
    io,
    sync::{Arc, Weak},
    time::Duration,
};

use bmahs_device::Context;
use bmahs_protocol::{Call, Codec, FrameHeader, fields};
use tokio::{
    io::AsyncReadExt,
    net::TcpStream,
    sync::watch,
    time::{Instant, sleep_until, timeout},
};
use tokio_util::task::AbortOnDropHandle;

use super::Screen;
use crate::{
    directory::QUICK_TIMEOUT,
    lease::{AUTOMATIC, Lease, unless_ended},
};

/// An older frame may be the last of a device that has died.
const MAX_AGE: Duration = Duration::from_secs(1);

pub(super) struct View {
    /// What was asked of the device.
    pub max_width: Option<u64>,
    /// Closed when the stream has ended.
    frames: watch::Receiver<Option<Result<Arc<Frame>, String>>>,
    used: Instant,
    _reading: AbortOnDropHandle<()>,
}

pub(super) struct Frame {
    pub header: FrameHeader,
    pub payload: Vec<u8>,
    arrived: Instant,
    /// It was drawn after this. The frame that follows a control may have been on its way already, so this is when
    /// the one before it arrived.
    not_before: Instant,
}

impl View {
    pub fn new(socket: TcpStream, max_width: Option<u64>) -> Self {
        let (sender, frames) = watch::channel(None);
        let reading = tokio::spawn(async move {
            let Err(error) = read(socket, &sender).await;
            // A device may send one frame and close, and that frame is still the answer.
            sender.send_if_modified(|latest| latest.is_none() && latest.replace(Err(error.to_string())).is_none());
        });
        Self { max_width, frames, used: Instant::now(), _reading: AbortOnDropHandle::new(reading) }
    }

    /// The first frame, or why none came.
    pub async fn first(&mut self, patience: Duration) -> Result<Arc<Frame>, String> {
        let waited = timeout(patience, self.frames.wait_for(Option::is_some)).await;
        waited.ok().and_then(|first| first.ok()?.clone()).unwrap_or_else(|| Err("none came in time".into()))
    }

    /// A recent picture that was drawn after `since`, if the stream brings one within `patience`.
    pub async fn fresh(&mut self, since: Instant, patience: Duration) -> Option<Arc<Frame>> {
        self.latest()?;
        let is_fresh = |frame: &Arc<Frame>| frame.not_before >= since && frame.arrived.elapsed() < MAX_AGE;
        let waiting = self.frames.wait_for(|latest| latest.iter().flatten().any(is_fresh));
        let frame = timeout(patience, waiting).await.ok()?.ok()?.clone()?.ok()?;
        // Any other codec's frame means nothing without those before it.
        (frame.header.codec == Codec::JPEG).then_some(frame)
    }

    /// The device's current frame, while the stream lasts.
    pub fn latest(&mut self) -> Option<Arc<Frame>> {
        self.used = Instant::now();
        self.frames.has_changed().ok()?;
        self.frames.borrow().clone()?.ok()
    }

    /// Stops the lease's stream once it has gone unused for `linger`, unless it has ended or been replaced by then.
    pub fn stop_when_idle(
        &self,
        lease: Weak<Lease>,
        screen: Weak<tokio::sync::Mutex<Screen>>,
        stop: Option<Call>,
        linger: Duration,
    ) -> impl Future<Output = ()> + use<> {
        let (mut frames, mut due) = (self.frames.clone(), self.used + linger);
        async move {
            loop {
                let has_ended =
                    tokio::select! { () = sleep_until(due) => false, _ = frames.wait_for(|_| false) => true };
                let Some(screen) = screen.upgrade() else { return };
                let mut screen = screen.lock().await;
                let Some(view) = screen.view.as_ref().filter(|view| view.frames.same_channel(&frames)) else { return };
                due = view.used + linger;
                if has_ended || due <= Instant::now() {
                    screen.view = None;
                    if let Some(lease) = lease.upgrade() {
                        stop_stream(&lease, stop, if has_ended { "the stream ended" } else { "it was idle" }).await;
                    }
                    return;
                }
            }
        }
    }
}

/// Like a release, this needs no leave. Without a token the stream has ended already.
pub(super) async fn stop_stream(lease: &Lease, stop: Option<Call>, why: &str) {
    if let (Some(stop), Some(token)) = (stop, lease.token()) {
        let context = Context::new(lease.owner.clone(), QUICK_TIMEOUT);
        let recorder = lease.recorder(stop.action(), fields! { AUTOMATIC: why });
        let reply = lease.peer.control(&stop, Some(&token), QUICK_TIMEOUT, &recorder, &context).await;
        recorder.finish(&unless_ended(reply.and_then(|reply| reply.outcome)));
    }
}

async fn read(
    mut socket: TcpStream,
    frames: &watch::Sender<Option<Result<Arc<Frame>, String>>>,
) -> io::Result<std::convert::Infallible> {
    let mut not_before = Instant::now();
    loop {
        let mut header = [0; FrameHeader::LEN];
        socket.read_exact(&mut header).await?;
        let (header, began) = (FrameHeader::parse(header).map_err(io::Error::other)?, Instant::now());
        let mut payload = vec![0; header.length as usize];
        socket.read_exact(&mut payload).await?;
        frames.send_replace(Some(Ok(Arc::new(Frame { header, payload, arrived: Instant::now(), not_before }))));
        not_before = began;
    }
}
