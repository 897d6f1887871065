//! The frames that wait to be written to a proxy.

use tokio::sync::mpsc;

use super::messages::{Action, Frame};

/// A link has one request under way, so only a proxy that has stopped reading can have this many frames waiting.
const CAPACITY: usize = 256;

pub struct Outbox {
    /// This is gone once the outbox is closed.
    sender: Option<mpsc::Sender<Frame>>,
}

impl Outbox {
    pub fn new() -> (Self, mpsc::Receiver<Frame>) {
        let (sender, receiver) = mpsc::channel(CAPACITY);
        (Self { sender: Some(sender) }, receiver)
    }

    /// Queues a frame. A full outbox closes, and so ends the connection, since nothing may follow a frame that was lost.
    pub fn send(&mut self, frame: Frame) {
        if let Some(sender) = &self.sender
            && sender.try_send(frame).is_err()
        {
            self.close();
        }
    }

    pub fn send_action(&mut self, address: u64, action: Action) {
        self.send(Frame::device_request(address, action, None));
    }

    /// Lets the writer end once it has written what is waiting.
    pub fn close(&mut self) {
        self.sender = None;
    }
}
