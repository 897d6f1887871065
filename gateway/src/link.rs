//! A link is what the gateway keeps about its way to one device: the connection, the secrets seen on it, and the gaps
//! in its events. The registry holds a link for each device, and a [`DeviceHandle`](crate::directory::DeviceHandle)
//! makes calls over it.

use std::sync::{OnceLock, atomic::AtomicBool};

use bmahs_protocol::{Address, Hello, Token, secrets::Secrets};
use parking_lot::Mutex;
use tokio::{
    sync::{Notify, watch},
    time::Instant,
};
use tokio_util::sync::CancellationToken;

use crate::client::Connection;

/// A link lives as long as the device is known.
#[derive(Default)]
pub struct Link {
    /// Whoever dials holds this lock, so that a device never gets two connections.
    pub connection: tokio::sync::Mutex<ConnectionCache>,
    /// A call holds this lock until it has a connection, also while it waits to learn of a move. So calls get
    /// their connection in order, and only one of them dials an address that the device may have left.
    pub connecting: tokio::sync::Mutex<()>,
    /// This is cancelled when the device says goodbye, expires or is replaced.
    pub gone: CancellationToken,
    /// This is notified when the device is reached at another address.
    pub moved: Notify,
    /// The device ended its last connection just after the first reply, and has not been seen to fail or restart since.
    pub closed_after_first_reply: AtomicBool,
    /// This is made when it is first watched, since it is large and few devices have streams.
    streams_changed: OnceLock<watch::Sender<()>>,
    secrets: Mutex<Secrets>,
    listening: Mutex<Listening>,
}

/// This holds the one connection to a device, or the failure of the last attempt to make it.
#[derive(Default)]
pub struct ConnectionCache {
    pub open: Option<(Address, Connection)>,
    /// Callers that waited for a dial share its failure, instead of each trying in turn.
    pub failed: Option<(Address, Instant, HelloError)>,
}

/// This says whether the device's events have been reaching us. Its times are positions in the journal.
#[derive(Default)]
struct Listening {
    /// This is the connection that was last listened to, and since when.
    connection: Option<(Connection, u64)>,
    /// This is when a connection last closed during a wait, or the device last told of a gap.
    last_gap: Option<u64>,
}

impl Link {
    pub fn secrets(&self) -> Secrets {
        self.secrets.lock().clone()
    }

    pub fn remember(&self, secret: &Token) {
        self.secrets.lock().remember(secret);
    }

    /// Marks the device as gone. Its connection goes too, or one that comes back would get a second beside it.
    pub fn end(&self) {
        self.gone.cancel();
        if let Ok(cache) = self.connection.try_lock()
            && let Some((_, connection)) = &cache.open
        {
            connection.retire();
        }
    }

    /// Returns a receiver that changes when the device's streams may not be what they were.
    pub fn watch_streams(&self) -> watch::Receiver<()> {
        self.streams_changed.get_or_init(watch::Sender::default).subscribe()
    }

    pub fn note_streams_changed(&self) {
        if let Some(streams_changed) = self.streams_changed.get() {
            streams_changed.send_replace(());
        }
    }

    /// Notes that events are heard on `connection` from `position` in the journal onward.
    pub fn start_listening(&self, connection: Connection, position: u64) {
        self.listening.lock().connection = Some((connection, position));
    }

    /// Returns the position since which events have been heard, if their connection is still open.
    pub fn listening_since(&self) -> Option<u64> {
        match &self.listening.lock().connection {
            Some((connection, since)) if connection.is_open() => Some(*since),
            _ => None,
        }
    }

    /// Notes that events may have been lost at `position`.
    pub fn note_gap(&self, position: u64) {
        self.listening.lock().last_gap = Some(position);
    }

    /// Returns true if events may have been lost since `position`. If the caller `is_owed` every event since then,
    /// listening that began later counts as a gap too.
    pub fn has_gap(&self, position: u64, is_owed: bool) -> bool {
        match self.listening_since() {
            Some(since) => (is_owed && since >= position) || self.broke_since(position),
            None => true,
        }
    }

    /// Returns true if a gap was noted since `position`. A device in this process needs no connection from us, so
    /// nothing else shows a gap in its events.
    pub fn broke_since(&self, position: u64) -> bool {
        self.listening.lock().last_gap.is_some_and(|gap| gap >= position)
    }
}

impl ConnectionCache {
    /// Returns the connection, if it is open and leads to `address`.
    pub fn usable(&self, address: &Address) -> Option<Connection> {
        match &self.open {
            Some((at, connection)) if at == address && connection.is_open() => Some(connection.clone()),
            _ => None,
        }
    }
}

/// This says why an address did not give the hello that was expected.
#[derive(Clone, Debug)]
pub enum HelloError {
    /// Nothing accepted the connection.
    Unreachable(String),
    /// Something did, but it is not a working device.
    Unusable(String),
    /// Another device answered.
    Stranger(Box<Hello>),
}

impl HelloError {
    /// Returns the same without a stranger's hello, whose size nothing bounds.
    pub fn brief(&self, address: &Address) -> Self {
        if let Self::Stranger(_) = self { Self::Unusable(self.explain(address)) } else { self.clone() }
    }

    pub fn explain(&self, address: &Address) -> String {
        match self {
            Self::Unreachable(why) | Self::Unusable(why) => why.clone(),
            // It is not named, since whoever reads this may not be allowed to know of it.
            Self::Stranger(_) => format!("another device now answers at {address}"),
        }
    }
}
