//! Looking at a device's screen, and touching what was seen.
//!
//! A device shows its screen as a stream of frames. The gateway keeps that stream open for a while, so that the next
//! screenshot or touch need not start one.

mod aim;
mod capture;
mod frames;
mod picture;
mod saved;
mod seen;
mod start_stop;

use std::{
    fmt::Display,
    sync::{Arc, Weak},
};

use bmahs_device::Context;
use bmahs_protocol::Failure;
use frames::{FrameReader, ReceivedFrame};
pub use picture::Picture;
use tokio::sync::{Mutex, OwnedMutexGuard};

use crate::{failures, lease::Lease, session::Session};

/// Takes one owner's screenshots and aims its touches, by calls through its session.
pub struct Screens<'a> {
    session: &'a Session,
    table: &'a ScreenTable,
}

/// The screens that one owner has used, each with the lease under which it did.
#[derive(Default)]
pub(crate) struct ScreenTable(parking_lot::Mutex<Vec<(Weak<Lease>, SharedScreen)>>);

/// Callers take turns, because a device has one screen stream and a second would end the first.
type SharedScreen = Arc<Mutex<ScreenState>>;

/// One owner's use of one screen.
#[derive(Default)]
struct ScreenState {
    /// This is set while the screen's stream is open.
    reader: Option<FrameReader>,
    last_picture: Option<LastPicture>,
}

/// The size of the last picture that the owner was given. The owner gives its touches in those pixels.
#[derive(Clone, Copy)]
struct LastPicture {
    size: PixelSize,
    /// The owner asked for a picture no wider than this.
    max_width: Option<u64>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
struct PixelSize {
    width: u32,
    height: u32,
}

impl<'a> Screens<'a> {
    pub(crate) fn new(session: &'a Session, table: &'a ScreenTable) -> Self {
        Self { session, table }
    }
}

impl ScreenTable {
    /// Returns the screen of a lease. A device that has left and come back has another lease, and so starts anew.
    fn get_or_create(&self, lease: &Arc<Lease>) -> SharedScreen {
        let mut screens = self.0.lock();
        screens.retain(|(lease, _)| lease.strong_count() > 0);
        let lease = Arc::downgrade(lease);
        if let Some((_, screen)) = screens.iter().find(|(known, _)| known.ptr_eq(&lease)) {
            return screen.clone();
        }
        let screen = SharedScreen::default();
        screens.push((lease, screen.clone()));
        screen
    }

    async fn lock(&self, lease: &Arc<Lease>, context: &Context) -> Result<OwnedMutexGuard<ScreenState>, Failure> {
        let locking = self.get_or_create(lease).lock_owned();
        context.cancel.run_until_cancelled(locking).await.ok_or_else(failures::cancelled)
    }
}

impl ScreenState {
    /// Returns the current frame, if a stream is open.
    fn latest_frame(&mut self) -> Option<Arc<ReceivedFrame>> {
        self.reader.as_mut()?.latest()
    }
}

fn no_frame(why: impl Display) -> Failure {
    failures::own("ui-stream", format!("No frame was read: {why}.")).retryable(true)
}
