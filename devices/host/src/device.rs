//! What a device maker implements.

use std::{
    net::{IpAddr, Ipv4Addr},
    sync::Arc,
    time::Duration,
};

use bmahs_protocol::{Call, Event, Hello, Outcome};
use futures_util::stream::BoxStream;
use tokio::{sync::watch, time::Instant};
use tokio_util::sync::CancellationToken;

#[async_trait::async_trait]
pub trait Device: Send + Sync + 'static {
    /// Describes the device and its own operations; the host adds the common ones.
    /// Call [`Host::refresh`](crate::Host::refresh) when the answer changes.
    fn hello(&self) -> Hello;

    /// Carries out a declared operation. The arguments fit, and the caller may control the device.
    /// Calls start in the order in which they arrived, and may overlap wherever this awaits.
    async fn call(&self, call: Call, context: Context) -> Outcome;

    /// Asks a person at the device to approve an action that the hello lists under `confirm`.
    /// The host drops this future when `confirm_timeout` has passed.
    async fn confirm(&self, _call: &Call, _context: &Context) -> bool {
        false
    }

    /// What the screen shows now, if the hello declares one, at most `max_width` pixels wide.
    fn frame(&self, _max_width: u16) -> Option<Frame> {
        None
    }

    /// What the device reports unasked. The host takes this once.
    fn events(&self) -> Option<Events> {
        None
    }

    /// An owner in this process has gone, so whatever was kept for it can be let go.
    async fn owner_left(&self, _owner: &str) {}
}

pub type Events = BoxStream<'static, Event>;

/// One picture of a screen.
pub struct Frame {
    pub width: u16,
    pub height: u16,
    pub jpeg: Vec<u8>,
}

/// The circumstances of a call. The gateway's session or the TCP host builds it, and never from arguments.
#[derive(Clone, Debug)]
pub struct Context {
    /// The caller's agent id.
    pub owner: Arc<str>,
    pub grants: Grants,
    /// When the caller stops waiting.
    pub deadline: Instant,
    pub cancel: CancellationToken,
    pub progress: Progress,
    /// The address of this machine that the caller reached, where streams are opened for it.
    pub local_ip: IpAddr,
}

/// Whose rights a call has.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Grants {
    /// It has passed the policy of the gateway in this process, so the operator's grants apply.
    Operator,
    /// It came over the LAN, where nobody is authenticated.
    Network,
}

/// Where a slow call says what it is doing. The default goes nowhere.
#[derive(Clone, Debug, Default)]
pub struct Progress(Option<watch::Sender<String>>);

impl Context {
    /// For a call from inside this process.
    pub fn new(owner: impl Into<Arc<str>>, timeout: Duration) -> Self {
        Self {
            owner: owner.into(),
            grants: Grants::Operator,
            deadline: Instant::now() + timeout,
            cancel: CancellationToken::new(),
            progress: Progress::default(),
            local_ip: Ipv4Addr::LOCALHOST.into(),
        }
    }
}

impl Progress {
    pub fn channel() -> (Self, watch::Receiver<String>) {
        let (sender, receiver) = watch::channel(String::new());
        (Self(Some(sender)), receiver)
    }

    pub fn report(&self, message: impl Into<String>) {
        if let Some(sender) = &self.0 {
            sender.send_replace(message.into());
        }
    }
}
