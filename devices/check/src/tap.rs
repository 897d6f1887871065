//! Watching a stream's connection. What flows is counted and thrown away.

use std::time::Duration;

use tokio::{io::AsyncReadExt, net::TcpStream, sync::watch, time::timeout};
use tokio_util::task::AbortOnDropHandle;

/// How long a stream has to stay open to have survived something.
const GRACE: Duration = Duration::from_millis(300);

/// Dropping it closes the connection.
pub struct Tap {
    flow: watch::Receiver<Flow>,
    _draining: AbortOnDropHandle<()>,
}

#[derive(Clone, Copy, Default)]
struct Flow {
    has_flowed: bool,
    is_closed: bool,
}

impl Tap {
    pub fn new(mut stream: TcpStream) -> Self {
        let (sender, flow) = watch::channel(Flow::default());
        let draining = tokio::spawn(async move {
            let mut buffer = vec![0; 1 << 16];
            while let Ok(1..) = stream.read(&mut buffer).await {
                sender.send_if_modified(|flow| !std::mem::replace(&mut flow.has_flowed, true));
            }
            sender.send_modify(|flow| flow.is_closed = true);
        });
        Self { flow, _draining: AbortOnDropHandle::new(draining) }
    }

    pub async fn flows(&self, patience: Duration) -> bool {
        self.until(patience, |flow| flow.has_flowed || flow.is_closed).await.has_flowed
    }

    pub async fn closes(&self, patience: Duration) -> bool {
        self.until(patience, |flow| flow.is_closed).await.is_closed
    }

    pub async fn stays_open(&self) -> bool {
        !self.closes(GRACE).await
    }

    async fn until(&self, patience: Duration, is_met: impl FnMut(&Flow) -> bool) -> Flow {
        let _ = timeout(patience, self.flow.clone().wait_for(is_met)).await;
        *self.flow.borrow()
    }
}
