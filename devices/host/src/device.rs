//! What a device maker implements.

use std::{
    any::Any,
    io,
    net::{IpAddr, Ipv4Addr, SocketAddr, SocketAddrV6},
    sync::Arc,
    time::Duration,
};

use bmahs_protocol::{Call, Code, Endpoint, Event, Failure, Format, Hello, Outcome};
use futures_util::stream::BoxStream;
use tokio::{
    io::{AsyncRead, AsyncWrite},
    sync::watch,
    time::Instant,
};
use tokio_util::sync::CancellationToken;

#[async_trait::async_trait]
pub trait Device: Send + Sync + 'static {
    /// Describes the device and its own operations; the host adds the common ones.
    /// Call [`Host::refresh`](crate::Host::refresh) when the answer changes.
    fn hello(&self) -> Hello;

    /// Carries out a declared operation. The arguments fit, and the caller may control the device.
    /// The points of a `tap` or `swipe` are in the pixels of the screen that the hello declares.
    /// Calls start in the order in which they arrived, and may overlap wherever this awaits.
    /// A device that waits before it acts, for its turn or for a link, asks [`Context::may_send`] after the wait.
    async fn call(&self, call: Call, context: Context) -> Outcome;

    /// Asks a person at the device to approve an action that the hello lists under `confirm`.
    /// The host drops this future when `confirm_timeout` has passed.
    async fn confirm(&self, _call: &Call, _context: &Context) -> bool {
        false
    }

    /// Returns what the screen shows now, if the hello declares one, at most `max_width` pixels wide.
    fn frame(&self, _max_width: u16) -> Option<Frame> {
        None
    }

    /// Writes one stream of an output endpoint. Returning ends it, and the host drops this future when it ends.
    async fn provide(&self, _stream: Stream, _output: &mut Output<'_>) -> io::Result<()> {
        Err(io::ErrorKind::Unsupported.into())
    }

    /// Reads one stream of an input endpoint. Returning ends it, and the host drops this future when it ends.
    async fn consume(&self, _stream: Stream, _input: &mut Input<'_>) -> io::Result<()> {
        Err(io::ErrorKind::Unsupported.into())
    }

    /// Returns the stream of what the device reports unasked, which a [`Notifier`](crate::Notifier) can make.
    /// The host calls this once.
    fn events(&self) -> Option<Events> {
        None
    }

    /// Runs while anyone waits for the device's events, and is dropped when nobody does. Do costly measuring here.
    async fn listen(&self) {}
}

pub type Events = BoxStream<'static, Event>;

pub type Output<'a> = dyn AsyncWrite + Send + Unpin + 'a;
pub type Input<'a> = dyn AsyncRead + Send + Unpin + 'a;

/// What one media stream carries.
#[derive(Clone, Debug)]
pub struct Stream {
    pub endpoint: String,
    pub format: Format,
}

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
    /// When the caller asked for it. That may be long ago, if it was queued or put to a person.
    pub asked: Instant,
    /// When the caller stops waiting.
    pub deadline: Instant,
    pub cancel: CancellationToken,
    /// The gateway in this process sets it, so that its policy and its pause hold however long the call waits.
    pub last_check: crate::LastCheck,
    pub progress: Progress,
    /// What a gateway in this process knows of the caller. The crate `bmahs-source` reads it, and a device on the LAN
    /// has no use for it.
    pub attachment: Option<Arc<dyn Any + Send + Sync>>,
    /// The address of this machine that the caller reached, where streams are opened for it.
    pub local_ip: IpAddr,
    /// The interface of `local_ip` if that is a link-local IPv6 address, and otherwise 0.
    pub local_scope_id: u32,
}

/// Whose rights a call has.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Grants {
    /// The call has passed the policy of the gateway in this process, so the operator's grants apply.
    Operator,
    /// The call came over the LAN, where nobody is authenticated.
    Network,
}

/// Where a slow call says what it is doing. The default goes nowhere.
#[derive(Clone, Debug, Default)]
pub struct Progress(Option<watch::Sender<String>>);

impl Stream {
    pub(crate) fn new(endpoint: &Endpoint, format: Format) -> Self {
        Self { endpoint: endpoint.id.clone(), format }
    }
}

impl Context {
    /// Returns the context of a call from inside this process.
    pub fn new(owner: impl Into<Arc<str>>, timeout: Duration) -> Self {
        Self {
            owner: owner.into(),
            grants: Grants::Operator,
            asked: Instant::now(),
            deadline: Instant::now() + timeout,
            cancel: CancellationToken::new(),
            last_check: crate::LastCheck::default(),
            progress: Progress::default(),
            attachment: None,
            local_ip: Ipv4Addr::LOCALHOST.into(),
            local_scope_id: 0,
        }
    }

    /// Returns the address to bind for a stream to this caller.
    pub(crate) fn stream_address(&self) -> SocketAddr {
        match self.local_ip {
            IpAddr::V4(ip) => (ip, 0).into(),
            IpAddr::V6(ip) => SocketAddrV6::new(ip, 0, 0, self.local_scope_id).into(),
        }
    }

    /// Makes the last check. Ask it after every wait, just before each write, and return its refusal as the outcome.
    ///
    /// The refusal says that nothing was sent. After an earlier write of the same call, return `outcome-unknown`.
    pub fn may_send(&self) -> Result<(), Failure> {
        self.last_check.check()?;
        if self.cancel.is_cancelled() {
            return Err(Failure::new(Code::Busy, "The caller stopped waiting, so nothing was sent.").retryable(true));
        }
        Ok(())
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
