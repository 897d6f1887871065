//! Runs a subscriber on its connection.

use std::{collections::HashSet, sync::Arc, time::Duration};

use futures_util::{SinkExt, StreamExt};
use parking_lot::{Mutex, MutexGuard};
use tokio::{
    sync::mpsc,
    task::yield_now,
    time::{sleep, timeout},
};
use tokio_util::sync::CancellationToken;

use super::{
    error::ProxyError,
    messages::{Frame, id},
    node::{NodeInfo, Wire},
    outbox::Outbox,
    pings::PING_INTERVAL,
    subscriber::{Subscriber, TICK},
};
use crate::{clock::Time, radio::Report};

/// A proxy that has accepted our subscription shows it within this.
const CONFIRMATION_TIMEOUT: Duration = Duration::from_secs(3);
/// A proxy has this long to take our goodbye. Closing the socket at once could discard it.
const GOODBYE_TIMEOUT: Duration = Duration::from_secs(1);
/// A proxy that has left a write unanswered has this long to show that it is still there.
const LAST_PING_TIMEOUT: Duration = Duration::from_millis(3500);
/// Linux keeps packets for 3 s while it asks the network where their receiver is, even after their socket has closed.
const QUEUED_PACKET_LIFE: Duration = Duration::from_millis(3500);
/// With this many reports waiting, the reader lets their receiver and the other radios have a turn.
const YIELD_AT_BACKLOG: usize = 64;

/// A session is one connection to a proxy, on which we have subscribed.
pub struct Session {
    subscriber: Mutex<Subscriber>,
    /// The last write to each of these peripherals may still be on its way.
    pub unanswered_writes: Mutex<HashSet<u64>>,
    /// This is cancelled when the session is to end.
    ending: CancellationToken,
    /// This is cancelled when the connection is closed.
    finished: CancellationToken,
}

impl Session {
    /// Subscribes, and starts the task that serves the connection until the session ends.
    pub fn start(wire: Wire, node: NodeInfo, was_passive: bool) -> Arc<Self> {
        let (outbox, outgoing) = Outbox::new();
        let session = Arc::new(Self {
            subscriber: Mutex::new(Subscriber::new(node, was_passive, outbox, Time::now())),
            unanswered_writes: Mutex::default(),
            ending: CancellationToken::new(),
            finished: CancellationToken::new(),
        });
        tokio::spawn(session.clone().serve(wire, outgoing));
        session
    }

    pub fn lock(&self) -> MutexGuard<'_, Subscriber> {
        self.subscriber.lock()
    }

    /// Returns a channel for the reports, once the proxy has shown that we are its subscriber.
    pub async fn listen(&self) -> Result<mpsc::Receiver<Report>, ProxyError> {
        let reports = self.lock().listen()?;
        let settled = self.lock().settled.clone();
        if self.lock().expects_confirmation() && !settled.is_cancelled() {
            let pong = self.lock().ping(Time::now());
            if timeout(CONFIRMATION_TIMEOUT, settled.cancelled()).await.is_err() {
                // Only a proxy that answers other things is ignoring us.
                self.end(if pong.is_cancelled() { ProxyError::Busy } else { ProxyError::silent() });
            }
        }
        match self.lock().ended() {
            Some(reason) => Err(reason.clone()),
            None => Ok(reports),
        }
    }

    pub fn end(&self, reason: ProxyError) {
        self.lock().end(reason);
        self.ending.cancel();
    }

    /// Returns once this machine no longer holds an unanswered write to the peripheral. Either the proxy shows that it
    /// has read the write or ended the link, or we drop the connection.
    pub async fn outwait_write(&self, address: u64) {
        if !self.unanswered_writes.lock().remove(&address) {
            return;
        }
        let pong = self.lock().ping(Time::now());
        let is_answered = timeout(LAST_PING_TIMEOUT, pong.cancelled()).await.is_ok();
        if !is_answered && self.lock().links.has_slot(address) {
            self.end(ProxyError::silent());
        }
        let Some(reason) = self.lock().ended().cloned() else { return };
        self.finished().await;
        if reason == ProxyError::silent() {
            sleep(QUEUED_PACKET_LIFE).await;
        }
    }

    /// Returns when the goodbye has been said, or given up.
    pub async fn finished(&self) {
        self.finished.cancelled().await;
    }

    /// Reads and writes side by side, since a proxy drops replies while we do not read.
    async fn serve(self: Arc<Self>, wire: Wire, mut outgoing: mpsc::Receiver<Frame>) {
        let _finished = self.finished.drop_guard_ref();
        let Wire { mut reader, mut writer } = wire;
        // After we have given up or been killed, the system would go on sending for minutes. A write could then arrive
        // long after its call has ended.
        _ = writer.get_ref().as_ref().set_zero_linger();
        let write = async {
            while let Some(frame) = outgoing.recv().await {
                if let Err(error) = writer.send(frame).await {
                    return self.end(error);
                }
            }
            // Either the subscriber has ended for a reason of its own, or the outbox has overflowed.
            self.end(ProxyError::silent());
        };
        let read = async {
            loop {
                match reader.next().await {
                    Some(Ok(frame)) if frame.id != id::GOODBYE => self.receive(frame).await,
                    Some(Err(error)) => return self.end(error),
                    _ => return self.end(ProxyError::hung_up()),
                }
            }
        };
        let keep_time = async {
            let mut since_tick = Duration::ZERO;
            while self.lock().ended().is_none() && timeout(PING_INTERVAL, self.ending.cancelled()).await.is_err() {
                since_tick += PING_INTERVAL;
                if since_tick >= TICK {
                    since_tick = Duration::ZERO;
                    self.lock().tick(Time::now());
                }
                self.lock().measure_delay(Time::now());
            }
            sleep(GOODBYE_TIMEOUT).await;
        };
        tokio::select! {
            _ = async { tokio::join!(write, read) } => {}
            () = keep_time => {}
        }
    }

    async fn receive(&self, frame: Frame) {
        let backlog = {
            let mut subscriber = self.lock();
            subscriber.receive(frame, Time::now());
            subscriber.backlog()
        };
        if backlog >= YIELD_AT_BACKLOG {
            yield_now().await;
        }
    }
}
