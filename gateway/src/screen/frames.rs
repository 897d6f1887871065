//! Reading the frames of a screen's stream, and keeping the latest.

use std::{convert::Infallible, io, sync::Arc, time::Duration};

use bmahs_protocol::{Codec, FrameHeader};
use tokio::{
    io::AsyncReadExt,
    net::TcpStream,
    sync::watch,
    time::{self, Instant},
};
use tokio_util::task::AbortOnDropHandle;

use super::PixelSize;

/// An older frame may be the last of a device that has died.
const MAX_FRAME_AGE: Duration = Duration::from_secs(1);

/// Reads a stream in the background until it ends, or until this is dropped.
pub(super) struct FrameReader {
    /// The device was asked for frames no wider than this.
    pub max_width: Option<u64>,
    pub last_used: Instant,
    /// This channel closes when the stream ends.
    latest: watch::Receiver<LatestFrame>,
    _task: AbortOnDropHandle<()>,
}

/// Follows a [`FrameReader`] without keeping its stream open.
pub(super) struct ReaderWatch(watch::Receiver<LatestFrame>);

pub(super) struct ReceivedFrame {
    pub header: FrameHeader,
    pub payload: Vec<u8>,
    arrived: Instant,
    /// The frame was drawn after this. The frame that follows a control may have been on its way already, so this is
    /// when the frame before it began to arrive.
    drawn_after: Instant,
}

#[derive(Clone)]
enum LatestFrame {
    NoneYet,
    Received(Arc<ReceivedFrame>),
    /// The stream ended before its first frame, for this reason.
    Failed(String),
}

impl FrameReader {
    pub fn new(socket: TcpStream, max_width: Option<u64>) -> Self {
        let (sender, latest) = watch::channel(LatestFrame::NoneYet);
        let task = tokio::spawn(async move {
            let Err(error) = read_frames(socket, &sender).await;
            // A device may send one frame and close, and that frame is still the answer.
            if matches!(*sender.borrow(), LatestFrame::NoneYet) {
                sender.send_replace(LatestFrame::Failed(error.to_string()));
            }
        });
        Self { max_width, last_used: Instant::now(), latest, _task: AbortOnDropHandle::new(task) }
    }

    /// Returns the first frame, or why none came.
    pub async fn first(&mut self, timeout: Duration) -> Result<Arc<ReceivedFrame>, String> {
        match self.wait_for(timeout, |latest| !matches!(latest, LatestFrame::NoneYet)).await {
            Some(LatestFrame::Received(frame)) => Ok(frame),
            Some(LatestFrame::Failed(why)) => Err(why),
            Some(LatestFrame::NoneYet) | None => Err("none came in time".into()),
        }
    }

    /// Returns a recent JPEG frame that was drawn after `since`, if the stream brings one within `timeout`.
    pub async fn drawn_after(&mut self, since: Instant, timeout: Duration) -> Option<Arc<ReceivedFrame>> {
        // The stream must still be open, and have brought a frame.
        self.latest()?;
        let is_fresh = |latest: &LatestFrame| match latest {
            LatestFrame::Received(frame) => frame.drawn_after >= since && frame.arrived.elapsed() < MAX_FRAME_AGE,
            LatestFrame::NoneYet | LatestFrame::Failed(_) => false,
        };
        match self.wait_for(timeout, is_fresh).await? {
            // Any other codec's frame means nothing without those before it.
            LatestFrame::Received(frame) if frame.header.codec == Codec::JPEG => Some(frame),
            _ => None,
        }
    }

    /// Returns the device's current frame, while the stream lasts. This counts as a use of the stream.
    pub fn latest(&mut self) -> Option<Arc<ReceivedFrame>> {
        self.last_used = Instant::now();
        let has_ended = self.latest.has_changed().is_err();
        match &*self.latest.borrow() {
            LatestFrame::Received(frame) if !has_ended => Some(frame.clone()),
            _ => None,
        }
    }

    pub fn watch(&self) -> ReaderWatch {
        ReaderWatch(self.latest.clone())
    }

    /// Returns `None` if the stream ends or the time runs out first.
    async fn wait_for(&mut self, timeout: Duration, is_wanted: impl Fn(&LatestFrame) -> bool) -> Option<LatestFrame> {
        match time::timeout(timeout, self.latest.wait_for(is_wanted)).await {
            Ok(Ok(latest)) => Some(latest.clone()),
            Ok(Err(_)) | Err(_) => None,
        }
    }
}

impl ReaderWatch {
    pub fn is_of(&self, reader: &FrameReader) -> bool {
        self.0.same_channel(&reader.latest)
    }

    /// Finishes when the stream has ended.
    pub async fn ended(&mut self) {
        while self.0.changed().await.is_ok() {}
    }
}

impl ReceivedFrame {
    pub fn size(&self) -> PixelSize {
        PixelSize { width: self.header.width.into(), height: self.header.height.into() }
    }
}

async fn read_frames(mut socket: TcpStream, latest: &watch::Sender<LatestFrame>) -> io::Result<Infallible> {
    let mut drawn_after = Instant::now();
    loop {
        let mut header = [0; FrameHeader::LEN];
        socket.read_exact(&mut header).await?;
        let header = FrameHeader::parse(header).map_err(io::Error::other)?;
        let began = Instant::now();
        let mut payload = vec![0; header.length as usize];
        socket.read_exact(&mut payload).await?;
        let frame = ReceivedFrame { header, payload, arrived: Instant::now(), drawn_after };
        latest.send_replace(LatestFrame::Received(Arc::new(frame)));
        drawn_after = began;
    }
}
