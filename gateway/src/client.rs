//! One control connection to a device, shared by any number of callers.

use std::{
    io,
    net::SocketAddr,
    sync::Arc,
    time::{Duration, SystemTime},
};

use bmahs_device::{
    Input,
    control::{self, Lines},
};
use bmahs_protocol::{
    Address, Call, DeviceId, Envelope, Event, Failure, Hello, Incoming, Malformed, Reply, ReplyTo, Token,
};
use parking_lot::Mutex;
use tokio::{
    io::{AsyncWrite, AsyncWriteExt},
    net::tcp::OwnedWriteHalf,
    sync::{Semaphore, oneshot},
    time::{Instant, sleep, sleep_until, timeout, timeout_at},
};
use tokio_util::sync::CancellationToken;

/// Small devices have few sockets, so we keep none for longer than this without a request.
pub const IDLE: Duration = Duration::from_secs(10);
const MAX_PIPELINED: usize = 32;
/// The device gets this long to close its end, so that it never sees our next connection beside this one.
const CLOSE_TIMEOUT: Duration = Duration::from_millis(100);
/// A device that closes this soon after its first reply may be one that takes a single request on each connection.
const CLOSE_AFTER_REPLY: Duration = Duration::from_millis(100);

/// A connection whose hello has been read. It closes when idle, broken or told to.
#[derive(Clone)]
pub struct Connection(Arc<ConnectionInner>);

/// Keeps a connection from closing as idle, for the sake of its events.
pub struct Kept {
    connection: Connection,
}

/// The two halves of a stream to a control port.
pub struct Socket {
    pub peer: SocketAddr,
    pub reader: Box<Input<'static>>,
    pub writer: Box<dyn Writer>,
}

pub trait Writer: AsyncWrite + Send + Unpin {
    /// Makes the closing of the socket throw away whatever the device has not received by then.
    fn discard_on_close(&self);
}

/// What a connection learns unasked.
pub enum Notice {
    Event(Event),
    /// The device has closed or broken the connection.
    HungUp {
        /// It did so just after its first reply on this connection.
        follows_first_reply: bool,
    },
}

#[derive(Debug, thiserror::Error)]
pub enum DialError {
    #[error("{0}")]
    Connect(io::Error),
    #[error("it accepted the connection but sent no hello")]
    Silent,
    #[error("{0}")]
    Malformed(Malformed),
}

#[derive(Debug)]
pub enum CallError {
    /// This dialect cannot carry the call. Nothing was sent.
    Unfit(Failure),
    /// The caller's last check failed. Nothing was sent.
    Withheld(Failure),
    /// Nothing was sent, so trying again is safe.
    NotSent(Interruption),
    /// The request was sent but not answered. The device may have acted.
    Unanswered(Interruption),
}

#[derive(Clone, Debug, thiserror::Error)]
pub enum Interruption {
    #[error("no answer came in time")]
    Timeout,
    #[error("the call was cancelled")]
    Cancelled,
    #[error("{0}")]
    Broken(Malformed),
}

/// Who sends a call, and for how long they wait.
#[derive(Clone, Copy)]
pub struct Caller<'a> {
    pub agent: &'a str,
    pub token: Option<&'a Token>,
    /// The caller waits this long for a turn on the connection, and this long again for the reply.
    pub timeout: Duration,
    pub cancel: &'a CancellationToken,
}

struct ConnectionInner {
    peer: SocketAddr,
    envelope: Envelope,
    /// Each request in flight holds a permit. Flat replies carry no id, so a flat connection has only one.
    turns: Semaphore,
    writer: tokio::sync::Mutex<Option<Box<dyn Writer>>>,
    state: Mutex<ConnectionState>,
    closing: CancellationToken,
    closed: CancellationToken,
}

struct ConnectionState {
    last_id: u64,
    pending: Vec<PendingRequest>,
    /// How many callers wait for a turn or a reply.
    callers: usize,
    keep_open_guards: usize,
    last_used: Instant,
    last_reply: Option<Instant>,
    replies: u64,
    /// When the connection was made, by the wall clock.
    opened_wall: SystemTime,
    /// When the connection was made, by a clock that stops while this machine sleeps.
    opened_monotonic: std::time::Instant,
    /// A request was given up, so the connection closes once the others are answered.
    has_abandoned_request: bool,
    /// The device has fallen silent or left, so no further request is sent on this connection.
    retired: bool,
}

struct PendingRequest {
    id: u64,
    action: String,
    reply: oneshot::Sender<Result<Reply, Malformed>>,
}

impl Socket {
    pub async fn connect(address: &Address) -> io::Result<Self> {
        let stream = control::connect(address).await?;
        let peer = stream.peer_addr()?;
        let (reader, writer) = stream.into_split();
        Ok(Self { peer, reader: Box::new(reader), writer: Box::new(writer) })
    }
}

impl Writer for OwnedWriteHalf {
    fn discard_on_close(&self) {
        let _ = self.as_ref().set_zero_linger();
    }
}

impl Connection {
    /// Connects and reads the hello, all within `hello_timeout`. The caller must check the hello's id before any call.
    pub async fn dial(
        address: &Address,
        hello_timeout: Duration,
        on_notice: impl Fn(&DeviceId, Notice) + Send + 'static,
    ) -> Result<(Self, Hello), DialError> {
        Self::over(Socket::connect(address), hello_timeout, on_notice).await
    }

    /// Does what [`dial`](Self::dial) does, over whatever `connecting` yields.
    pub async fn over(
        connecting: impl Future<Output = io::Result<Socket>>,
        hello_timeout: Duration,
        on_notice: impl Fn(&DeviceId, Notice) + Send + 'static,
    ) -> Result<(Self, Hello), DialError> {
        let deadline = Instant::now() + hello_timeout;
        let Socket { peer, reader, writer } = match timeout_at(deadline, connecting).await {
            Ok(Ok(socket)) => socket,
            Ok(Err(error)) => return Err(DialError::Connect(error)),
            Err(elapsed) => return Err(DialError::Connect(elapsed.into())),
        };

        let mut lines = Lines::new(reader);
        let first = timeout_at(deadline, lines.next()).await.map_err(|_| DialError::Silent)?;
        let hello = first.and_then(|line| Hello::parse(&line)).map_err(DialError::Malformed)?;
        let envelope = hello.dialect.envelope();
        let inner = Arc::new(ConnectionInner {
            peer,
            envelope,
            turns: Semaphore::new(if envelope == Envelope::Flat { 1 } else { MAX_PIPELINED }),
            writer: tokio::sync::Mutex::new(Some(writer)),
            state: Mutex::new(ConnectionState::new()),
            closing: CancellationToken::new(),
            closed: CancellationToken::new(),
        });
        let id = hello.id().clone();
        tokio::spawn(inner.clone().read(lines, move |notice| on_notice(&id, notice)));
        Ok((Self(inner), hello))
    }

    /// Sends `call` once, and waits for the reply to it.
    pub async fn call(&self, call: &Call, caller: Caller<'_>) -> Result<Reply, CallError> {
        self.call_if(call, caller, || Ok(())).await
    }

    /// Does what [`call`](Self::call) does, if `last_check` passes when the call has its turn and nothing is left but
    /// to write it.
    pub async fn call_if(
        &self,
        call: &Call,
        caller: Caller<'_>,
        last_check: impl FnOnce() -> Result<(), Failure>,
    ) -> Result<Reply, CallError> {
        let inner = &*self.0;
        let mut guard = CallGuard::begin(inner);
        let line = call.to_line(inner.envelope, guard.id, caller.agent, caller.token).map_err(CallError::Unfit)?;
        let interrupted = async || {
            tokio::select! {
                () = caller.cancel.cancelled() => Interruption::Cancelled,
                () = sleep(caller.timeout) => Interruption::Timeout,
            }
        };
        let closed = || Interruption::Broken(Malformed::new("the connection closed"));

        let queueing = async { (inner.turns.acquire().await, inner.writer.lock().await) };
        let (_turn, mut writer) = tokio::select! {
            biased;
            queued = queueing => queued,
            why = interrupted() => return Err(CallError::NotSent(why)),
        };
        if caller.cancel.is_cancelled() {
            return Err(CallError::NotSent(Interruption::Cancelled));
        }
        // The device may have dropped the connection meanwhile, and the outcome of a control would then be unknown.
        if inner.state.lock().has_slept() {
            self.retire();
        }
        if !self.is_open() {
            return Err(CallError::NotSent(closed()));
        }
        last_check().map_err(CallError::Withheld)?;
        let reply = guard.expect_reply(call.action());
        let sent = Instant::now();
        let exchange = async {
            // Part of a line would garble the next request, so a write that does not finish closes the connection.
            let unfinished = inner.closing.drop_guard_ref();
            let writing = writer.as_mut()?.write_all(&line);
            let Some(Ok(())) = inner.closing.run_until_cancelled(writing).await else { return None };
            unfinished.disarm();
            drop(writer);
            reply.await.ok()
        };
        let why = tokio::select! {
            biased;
            answer = exchange => match answer {
                Some(Ok(reply)) => return Ok(reply),
                Some(Err(malformed)) => Interruption::Broken(malformed),
                None => closed(),
            },
            why = interrupted() => why,
        };
        if matches!(why, Interruption::Timeout) {
            inner.state.lock().retire_if_silent_since(sent);
        }
        // The guard must go before the turn passes on, or a late flat reply could answer the next request.
        drop(guard);
        Err(CallError::Unanswered(why))
    }

    pub fn peer(&self) -> SocketAddr {
        self.0.peer
    }

    /// Returns true if it takes requests.
    pub fn is_open(&self) -> bool {
        !self.0.closing.is_cancelled() && !self.0.state.lock().retired
    }

    /// Returns true if no caller is using it.
    pub fn is_idle(&self) -> bool {
        self.0.state.lock().callers == 0
    }

    /// Keeps the connection from closing as idle, until the guard is dropped.
    pub fn keep(&self) -> Kept {
        self.0.state.lock().keep_open_guards += 1;
        Kept { connection: self.clone() }
    }

    /// Returns true if it can be closed without anyone losing a reply or an event.
    pub fn is_spare(&self) -> bool {
        self.0.state.lock().is_spare()
    }

    /// Starts to close it. Requests in flight go unanswered.
    pub fn close(&self) {
        self.0.closing.cancel();
    }

    /// Takes no further request, and closes once those in flight are answered.
    pub fn retire(&self) {
        let mut state = self.0.state.lock();
        state.retired = true;
        if state.pending.is_empty() {
            self.close();
        }
    }

    /// Finishes when the socket is gone.
    pub async fn closed(&self) {
        self.0.closed.cancelled().await;
    }
}

impl Kept {
    pub async fn closed(&self) {
        self.connection.closed().await;
    }
}

impl Drop for Kept {
    fn drop(&mut self) {
        let mut state = self.connection.0.state.lock();
        state.keep_open_guards -= 1;
        state.last_used = Instant::now();
    }
}

impl ConnectionState {
    fn new() -> Self {
        Self {
            last_id: 0,
            pending: Vec::new(),
            callers: 0,
            keep_open_guards: 0,
            last_used: Instant::now(),
            last_reply: None,
            replies: 0,
            opened_wall: SystemTime::now(),
            opened_monotonic: std::time::Instant::now(),
            has_abandoned_request: false,
            retired: false,
        }
    }

    fn is_spare(&self) -> bool {
        self.callers == 0 && self.keep_open_guards == 0
    }

    fn has_just_sent_first_reply(&self) -> bool {
        self.replies == 1 && self.last_reply.is_some_and(|time| time.elapsed() < CLOSE_AFTER_REPLY)
    }

    /// Returns the earliest time at which the connection can close as idle.
    fn idle_deadline(&self) -> Instant {
        if self.is_spare() { self.last_used + IDLE } else { Instant::now() + IDLE }
    }

    /// Returns true if this machine has slept since the connection was made, or its clock was set forward.
    fn has_slept(&self) -> bool {
        self.opened_wall.elapsed().unwrap_or_default() > self.opened_monotonic.elapsed() + IDLE
    }

    /// Retires the connection, unless the device has answered some request since `sent`.
    fn retire_if_silent_since(&mut self, sent: Instant) {
        if self.last_reply.is_none_or(|last_reply| last_reply < sent) {
            self.retired = true;
        }
    }
}

impl ConnectionInner {
    /// Reads the device's lines until the connection ends, and then closes it.
    async fn read(self: Arc<Self>, mut lines: Lines, on_notice: impl Fn(Notice)) {
        let mut idle = std::pin::pin!(sleep_until(Instant::now() + IDLE));
        let mut closing = std::pin::pin!(self.closing.cancelled());
        let reason = loop {
            tokio::select! {
                biased;
                () = &mut closing => break Malformed::new("the connection was closed"),
                () = &mut idle => {
                    let deadline = self.state.lock().idle_deadline();
                    if deadline <= Instant::now() {
                        break Malformed::new("the connection was idle");
                    }
                    idle.as_mut().reset(deadline);
                }
                line = lines.next() => match line.and_then(|line| Incoming::parse(self.envelope, &line)) {
                    Ok(Incoming::Reply(to, reply)) => self.deliver(&to, reply),
                    Ok(Incoming::Event(event)) => on_notice(Notice::Event(event)),
                    Ok(Incoming::Other) => {}
                    Err(malformed) => {
                        let follows_first_reply = self.state.lock().has_just_sent_first_reply();
                        on_notice(Notice::HungUp { follows_first_reply });
                        break malformed;
                    }
                },
            }
        };
        self.close_writer(&reason).await;
        let _ = timeout(CLOSE_TIMEOUT, async { while lines.next().await.is_ok() {} }).await;
        drop(lines);
        self.closed.cancel();
    }

    /// Fails the requests in flight with `reason`, and closes our half of the socket.
    async fn close_writer(&self, reason: &Malformed) {
        self.closing.cancel();
        let pending = std::mem::take(&mut self.state.lock().pending);
        let has_given_up = !pending.is_empty() || self.state.lock().has_abandoned_request;
        for request in pending {
            let _ = request.reply.send(Err(reason.clone()));
        }
        let Some(writer) = self.writer.lock().await.take() else { return };
        if has_given_up {
            // The kernel would go on sending the request, and the device could act long after the caller has read its
            // state.
            writer.discard_on_close();
        }
    }

    fn deliver(&self, to: &ReplyTo, reply: Result<Reply, Malformed>) {
        let mut state = self.state.lock();
        match state.pending.iter().position(|request| to.answers(request.id, &request.action)) {
            Some(index) => {
                state.last_reply = Some(Instant::now());
                state.replies += 1;
                let _ = state.pending.swap_remove(index).reply.send(reply);
            }
            // The device is out of step. The next such line could be taken for the answer to a request of ours.
            None if self.envelope == Envelope::Flat && state.pending.is_empty() => self.closing.cancel(),
            None => {}
        }
    }
}

/// One caller's use of a connection. Dropping it cleans up, however the call ended.
struct CallGuard<'a> {
    inner: &'a ConnectionInner,
    id: u64,
}

impl<'a> CallGuard<'a> {
    fn begin(inner: &'a ConnectionInner) -> Self {
        let mut state = inner.state.lock();
        state.callers += 1;
        state.last_id += 1;
        Self { inner, id: state.last_id }
    }

    fn expect_reply(&mut self, action: &str) -> oneshot::Receiver<Result<Reply, Malformed>> {
        let (reply, receiver) = oneshot::channel();
        self.inner.state.lock().pending.push(PendingRequest { id: self.id, action: action.to_owned(), reply });
        receiver
    }
}

impl Drop for CallGuard<'_> {
    fn drop(&mut self) {
        let mut state = self.inner.state.lock();
        state.callers -= 1;
        state.last_used = Instant::now();
        if let Some(index) = state.pending.iter().position(|pending| pending.id == self.id) {
            state.pending.swap_remove(index);
            state.has_abandoned_request = true;
        }
        if (state.has_abandoned_request || state.retired) && state.pending.is_empty() {
            self.inner.closing.cancel();
        }
    }
}

#[cfg(test)]
mod tests {
    use bmahs_protocol::common;
    use tokio::net::TcpListener;

    use super::*;

    #[tokio::test]
    async fn nothing_is_sent_on_a_connection_from_before_a_sleep() {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let address = listener.local_addr().unwrap().into();
        let device = async {
            let (mut stream, _) = listener.accept().await.unwrap();
            let hello =
                r#"{"ok":true,"action":"hello","protocol":"bmahs/1.1","id":"lamp","type":"light","name":"Lamp"}"#;
            stream.write_all(format!("{hello}\n").as_bytes()).await.unwrap();
            Lines::new(stream).next().await
        };
        let calling = async {
            let (connection, _) = Connection::dial(&address, IDLE, |_, _| {}).await.unwrap();
            connection.0.state.lock().opened_wall -= Duration::from_secs(3600);
            let caller = Caller { agent: "ann", token: None, timeout: IDLE, cancel: &CancellationToken::new() };
            connection.call(&common::who(), caller).await
        };
        let (received, called) = tokio::join!(device, calling);
        assert!(matches!(called, Err(CallError::NotSent(Interruption::Broken(_)))), "{called:?}");
        assert!(received.is_err());
    }
}
