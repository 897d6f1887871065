//! Watches the connection of a stream. The bytes that arrive are thrown away.

use std::time::Duration;

use tokio::{io::AsyncReadExt, net::TcpStream, sync::watch, time};
use tokio_util::task::AbortOnDropHandle;

/// A stream has survived an event if it stays open for this long afterwards.
const SURVIVAL_TIME: Duration = Duration::from_millis(300);

/// Tells whether a stream has carried data, and whether it has closed. Dropping it closes the connection.
pub struct StreamMonitor {
    status: watch::Receiver<StreamStatus>,
    _draining: AbortOnDropHandle<()>,
}

#[derive(Clone, Copy, Default)]
struct StreamStatus {
    has_data: bool,
    is_closed: bool,
}

impl StreamMonitor {
    pub fn new(mut stream: TcpStream) -> Self {
        let (sender, status) = watch::channel(StreamStatus::default());
        let draining = tokio::spawn(async move {
            let mut buffer = vec![0; 64 * 1024];
            while let Ok(1..) = stream.read(&mut buffer).await {
                if !sender.borrow().has_data {
                    sender.send_modify(|status| status.has_data = true);
                }
            }
            sender.send_modify(|status| status.is_closed = true);
        });
        Self { status, _draining: AbortOnDropHandle::new(draining) }
    }

    pub async fn has_data_within(&self, timeout: Duration) -> bool {
        self.wait_for(timeout, |status| status.has_data || status.is_closed).await.has_data
    }

    pub async fn closes_within(&self, timeout: Duration) -> bool {
        self.wait_for(timeout, |status| status.is_closed).await.is_closed
    }

    pub async fn stays_open(&self) -> bool {
        !self.closes_within(SURVIVAL_TIME).await
    }

    async fn wait_for(&self, timeout: Duration, condition: impl FnMut(&StreamStatus) -> bool) -> StreamStatus {
        let _ = time::timeout(timeout, self.status.clone().wait_for(condition)).await;
        *self.status.borrow()
    }
}
