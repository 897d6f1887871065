//! Sending events, and hearing them.

use bmahs_protocol::{Event, fields};
use futures_util::{StreamExt, stream};
use tokio::sync::broadcast::{self, error::RecvError};

use crate::Events;

/// Where a device puts its events. It never blocks, and may be cloned and used from any thread.
#[derive(Clone)]
pub struct Notifier(broadcast::Sender<Event>);

impl Notifier {
    pub fn send(&self, event: Event) {
        let _ = self.0.send(event);
    }

    /// Returns the stream that [`Device::events`](crate::Device::events) should return.
    pub fn events(&self) -> Events {
        follow(self.0.subscribe())
    }
}

impl Default for Notifier {
    fn default() -> Self {
        Self(broadcast::Sender::new(64))
    }
}

/// Turns a channel into a stream of events. Any that came too fast to be taken are counted in a `missed` event.
pub fn follow(receiver: broadcast::Receiver<Event>) -> Events {
    let events = stream::unfold(receiver, async |mut receiver| match receiver.recv().await {
        Ok(event) => Some((event, receiver)),
        Err(RecvError::Lagged(count)) => Some((Event::new(Event::MISSED, fields! { "count": count }), receiver)),
        Err(RecvError::Closed) => None,
    });
    events.boxed()
}
