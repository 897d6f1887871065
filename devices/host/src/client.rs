//! One control connection to a device, shared by any number of callers.

use std::{
    io,
    net::SocketAddr,
    sync::Arc,
    time::{Duration, SystemTime},
};

use bmahs_protocol::{
    Address, Call, DeviceId, Envelope, Event, Failure, Hello, Incoming, MAX_LINE, Malformed, Reply, ReplyTo, Token,
};
use futures_util::StreamExt;
use parking_lot::Mutex;
use tokio::{
    io::{AsyncRead, AsyncWrite, AsyncWriteExt},
    net::{TcpStream, tcp::OwnedWriteHalf},
    sync::{Semaphore, oneshot},
    time::{Instant, sleep, sleep_until, timeout, timeout_at},
};
use tokio_util::{
    codec::{AnyDelimiterCodec, AnyDelimiterCodecError, FramedRead},
    sync::CancellationToken,
};

use crate::{Input, port};

/// Small devices have few sockets, so we keep none for longer than this without a request.
pub const IDLE: Duration = Duration::from_secs(10);
const MAX_PIPELINED: usize = 32;
/// How long the device gets to close its end, so that it never sees our next connection beside this one.
const FAREWELL: Duration = Duration::from_millis(100);

/// A connection whose hello has been read. It closes when idle, broken or told to.
#[derive(Clone)]
pub struct Connection(Arc<Shared>);

/// Keeps a connection from closing as idle, for the sake of its events.
pub struct Kept(Connection);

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
    /// Sent but not answered. The device may have acted.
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
    /// For a turn on the connection, and again for the reply.
    pub timeout: Duration,
    pub cancel: &'a CancellationToken,
}

struct Shared {
    peer: SocketAddr,
    envelope: Envelope,
    /// Flat replies carry no id, so there only one request may be in flight.
    turns: Semaphore,
    writer: tokio::sync::Mutex<Option<Box<dyn Writer>>>,
    state: Mutex<State>,
    closing: CancellationToken,
    closed: CancellationToken,
}

struct State {
    last_id: u64,
    pending: Vec<Pending>,
    /// Callers that wait for a turn or a reply.
    users: usize,
    keepers: usize,
    last_used: Instant,
    last_reply: Option<Instant>,
    /// When the connection was made, by the wall clock and by the one that stops while this machine sleeps.
    opened: (SystemTime, std::time::Instant),
    /// A request was given up, so the connection closes once the others are answered.
    suspect: bool,
    /// The device has fallen silent or left, so no further request is sent on this connection.
    retired: bool,
}

struct Pending {
    id: u64,
    action: String,
    reply: oneshot::Sender<Result<Reply, Malformed>>,
}

impl Socket {
    pub async fn connect(address: &Address) -> io::Result<Self> {
        let stream = match address {
            Address::Ip(socket) => TcpStream::connect(socket).await?,
            Address::Name(host, port) => TcpStream::connect((&**host, *port)).await?,
        };
        port::tune(&stream)?;
        let (peer, (reader, writer)) = (stream.peer_addr()?, stream.into_split());
        Ok(Self { peer, reader: Box::new(reader), writer: Box::new(writer) })
    }
}

impl Writer for OwnedWriteHalf {
    fn discard_on_close(&self) {
        let _ = self.as_ref().set_zero_linger();
    }
}

impl Connection {
    /// Connects and reads the hello, all within `patience`. The caller must check the hello's id before any call.
    pub async fn dial(
        address: &Address,
        patience: Duration,
        on_event: impl Fn(&DeviceId, Event) + Send + 'static,
    ) -> Result<(Self, Hello), DialError> {
        Self::over(Socket::connect(address), patience, on_event).await
    }

    /// As [`dial`](Self::dial), over whatever `connecting` yields.
    pub async fn over(
        connecting: impl Future<Output = io::Result<Socket>>,
        patience: Duration,
        on_event: impl Fn(&DeviceId, Event) + Send + 'static,
    ) -> Result<(Self, Hello), DialError> {
        let deadline = Instant::now() + patience;
        let connected = timeout_at(deadline, connecting).await.unwrap_or_else(|elapsed| Err(elapsed.into()));
        let Socket { peer, reader, writer } = connected.map_err(DialError::Connect)?;

        let mut lines = Lines::new(reader);
        let first = timeout_at(deadline, lines.next()).await.map_err(|_| DialError::Silent)?;
        let hello = first.and_then(|line| Hello::parse(&line)).map_err(DialError::Malformed)?;
        let envelope = hello.dialect.envelope();
        let shared = Arc::new(Shared {
            peer,
            envelope,
            turns: Semaphore::new(if envelope == Envelope::Flat { 1 } else { MAX_PIPELINED }),
            writer: Some(writer).into(),
            state: Mutex::new(State {
                last_id: 0,
                pending: Vec::new(),
                users: 0,
                keepers: 0,
                last_used: Instant::now(),
                last_reply: None,
                opened: (SystemTime::now(), std::time::Instant::now()),
                suspect: false,
                retired: false,
            }),
            closing: CancellationToken::new(),
            closed: CancellationToken::new(),
        });
        let id = hello.id().clone();
        tokio::spawn(shared.clone().read(lines, move |event| on_event(&id, event)));
        Ok((Self(shared), hello))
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
        let shared = &*self.0;
        let mut usage = Usage::begin(shared);
        let line = call.to_line(shared.envelope, usage.id, caller.agent, caller.token).map_err(CallError::Unfit)?;
        let interrupted = async || {
            tokio::select! {
                () = caller.cancel.cancelled() => Interruption::Cancelled,
                () = sleep(caller.timeout) => Interruption::Timeout,
            }
        };
        let closed = || Interruption::Broken(Malformed::new("the connection closed"));

        let queueing = async { (shared.turns.acquire().await, shared.writer.lock().await) };
        let (_turn, mut writer) = tokio::select! {
            biased;
            queued = queueing => queued,
            why = interrupted() => return Err(CallError::NotSent(why)),
        };
        if caller.cancel.is_cancelled() {
            return Err(CallError::NotSent(Interruption::Cancelled));
        }
        // The device may have dropped the connection meanwhile, and the outcome of a control would then be unknown.
        if shared.state.lock().has_slept() {
            self.retire();
        }
        if !self.is_open() {
            return Err(CallError::NotSent(closed()));
        }
        last_check().map_err(CallError::Withheld)?;
        let reply = usage.expect_reply(call.action());
        let sent = Instant::now();
        let exchange = async {
            // Part of a line would garble the next request.
            let unfinished = shared.closing.drop_guard_ref();
            shared.closing.run_until_cancelled(writer.as_mut()?.write_all(&line)).await?.ok()?;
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
        let mut state = shared.state.lock();
        state.retired |= matches!(why, Interruption::Timeout) && state.last_reply.is_none_or(|heard| heard < sent);
        drop(state);
        // Before the turn passes on, or a late flat reply could answer the next request.
        drop(usage);
        Err(CallError::Unanswered(why))
    }

    pub fn peer(&self) -> SocketAddr {
        self.0.peer
    }

    /// Whether it takes requests.
    pub fn is_open(&self) -> bool {
        !self.0.closing.is_cancelled() && !self.0.state.lock().retired
    }

    /// Whether no caller is using it.
    pub fn is_idle(&self) -> bool {
        self.0.state.lock().users == 0
    }

    pub fn keep(&self) -> Kept {
        self.0.state.lock().keepers += 1;
        Kept(self.clone())
    }

    /// Whether it can be closed without anyone losing a reply or an event.
    pub fn is_spare(&self) -> bool {
        let state = self.0.state.lock();
        state.users + state.keepers == 0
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
        self.0.closed().await;
    }
}

impl Drop for Kept {
    fn drop(&mut self) {
        let mut state = self.0.0.state.lock();
        state.keepers -= 1;
        state.last_used = Instant::now();
    }
}

impl State {
    /// Returns true if this machine has slept since the connection was made, or its clock was set forward.
    fn has_slept(&self) -> bool {
        let (by_wall, awake) = self.opened;
        by_wall.elapsed().unwrap_or_default() > awake.elapsed() + IDLE
    }
}

impl Shared {
    async fn read(self: Arc<Self>, mut lines: Lines, on_event: impl Fn(Event)) {
        let mut idle = std::pin::pin!(sleep_until(Instant::now() + IDLE));
        let mut closing = std::pin::pin!(self.closing.cancelled());
        let reason = loop {
            tokio::select! {
                biased;
                () = &mut closing => break Malformed::new("the connection was closed"),
                () = &mut idle => {
                    let state = self.state.lock();
                    let due = if state.users + state.keepers == 0 { state.last_used } else { Instant::now() } + IDLE;
                    if due <= Instant::now() {
                        break Malformed::new("the connection was idle");
                    }
                    idle.as_mut().reset(due);
                }
                line = lines.next() => match line.and_then(|line| Incoming::parse(self.envelope, &line)) {
                    Ok(Incoming::Reply(to, reply)) => self.deliver(&to, reply),
                    Ok(Incoming::Event(event)) => on_event(event),
                    Ok(Incoming::Other) => {}
                    Err(malformed) => break malformed,
                },
            }
        };
        self.closing.cancel();
        let pending = std::mem::take(&mut self.state.lock().pending);
        let has_given_up = !pending.is_empty() || self.state.lock().suspect;
        for pending in pending {
            let _ = pending.reply.send(Err(reason.clone()));
        }
        // The kernel would go on sending it, and the device could act long after the caller has read its state.
        if let Some(writer) = self.writer.lock().await.take()
            && has_given_up
        {
            writer.discard_on_close();
        }
        let _ = timeout(FAREWELL, async { while lines.next().await.is_ok() {} }).await;
        drop(lines);
        self.closed.cancel();
    }

    fn deliver(&self, to: &ReplyTo, reply: Result<Reply, Malformed>) {
        let mut state = self.state.lock();
        let answers = |pending: &Pending| match to {
            ReplyTo::Id(id) => *id == pending.id,
            ReplyTo::Action(action) => *action == pending.action,
            ReplyTo::Unnamed => true,
        };
        match state.pending.iter().position(answers) {
            Some(index) => {
                state.last_reply = Some(Instant::now());
                let _ = state.pending.swap_remove(index).reply.send(reply);
            }
            // Out of step: the next such line could be taken for the answer to a request of ours.
            None if self.envelope == Envelope::Flat && state.pending.is_empty() => self.closing.cancel(),
            None => {}
        }
    }
}

/// One caller's use of a connection. Dropping it cleans up, however the call ended.
struct Usage<'a> {
    shared: &'a Shared,
    id: u64,
}

impl<'a> Usage<'a> {
    fn begin(shared: &'a Shared) -> Self {
        let mut state = shared.state.lock();
        state.users += 1;
        state.last_id += 1;
        Self { shared, id: state.last_id }
    }

    fn expect_reply(&mut self, action: &str) -> oneshot::Receiver<Result<Reply, Malformed>> {
        let (reply, receiver) = oneshot::channel();
        self.shared.state.lock().pending.push(Pending { id: self.id, action: action.to_owned(), reply });
        receiver
    }
}

impl Drop for Usage<'_> {
    fn drop(&mut self) {
        let mut state = self.shared.state.lock();
        state.users -= 1;
        state.last_used = Instant::now();
        if let Some(index) = state.pending.iter().position(|pending| pending.id == self.id) {
            state.pending.swap_remove(index);
            state.suspect = true;
        }
        if (state.suspect || state.retired) && state.pending.is_empty() {
            self.shared.closing.cancel();
        }
    }
}

/// The lines of a control connection, less the blank ones.
pub struct Lines<R = Box<Input<'static>>>(FramedRead<R, AnyDelimiterCodec>);

impl<R: AsyncRead + Unpin> Lines<R> {
    pub fn new(reader: R) -> Self {
        Self(FramedRead::new(reader, AnyDelimiterCodec::new_with_max_length(b"\n".into(), Vec::new(), MAX_LINE)))
    }

    /// An error ends the connection, and says why.
    pub async fn next(&mut self) -> Result<tokio_util::bytes::Bytes, Malformed> {
        loop {
            // A peer that floods us must not keep the thread from everyone else.
            tokio::task::coop::consume_budget().await;
            return match self.0.next().await {
                Some(Ok(line)) if line.trim_ascii().is_empty() => continue,
                Some(Ok(line)) => Ok(line),
                Some(Err(AnyDelimiterCodecError::Io(error))) => {
                    Err(Malformed(format!("the connection broke: {error}")))
                }
                Some(Err(_)) => Err(Malformed::new("it sent a line of over 1 MiB")),
                None => Err(Malformed::new("it closed the connection")),
            };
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
            connection.0.state.lock().opened.0 -= Duration::from_secs(3600);
            let caller = Caller { agent: "ann", token: None, timeout: IDLE, cancel: &CancellationToken::new() };
            connection.call(&common::who(), caller).await
        };
        let (received, called) = tokio::join!(device, calling);
        assert!(matches!(called, Err(CallError::NotSent(Interruption::Broken(_)))), "{called:?}");
        assert!(received.is_err());
    }
}
