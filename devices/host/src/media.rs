//! The device's end of media streams.

use std::{net::SocketAddr, sync::Arc, time::Duration};

use bmahs_protocol::{
    Arg, Call, Code, Dialect, Direction, Endpoint, Failure, Fields, Format, Hello, Kind, Operation, Token, common,
    fields,
};
use serde_json::Value;
use tokio::{
    io::AsyncReadExt,
    net::{TcpListener, TcpStream},
    time::timeout,
};
use tokio_util::task::AbortOnDropHandle;

use crate::{Device, Stream, port, random_hex, unix_time};

/// An address that nobody has dialled by then is void.
const CONNECT_WITHIN: Duration = Duration::from_secs(10);

/// A device's open streams, oldest first. Dropping one ends it.
#[derive(Default)]
pub(crate) struct Sessions(Vec<Session>);

pub(crate) struct Session {
    pub id: String,
    pub endpoint: String,
    pub agent: Arc<str>,
    /// The lease under which it was opened.
    pub token: Option<Token>,
    pub ends_with_lease: bool,
    pub task: Option<AbortOnDropHandle<()>>,
    since: u64,
}

impl Session {
    pub fn new(endpoint: &Endpoint, agent: Arc<str>, token: Option<Token>) -> Self {
        let (id, ends_with_lease) = (format!("s-{}", random_hex::<4>()), endpoint.close_on_release);
        Self { id, endpoint: endpoint.id.clone(), agent, token, ends_with_lease, task: None, since: unix_time() }
    }
}

impl Sessions {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn iter(&self) -> impl Iterator<Item = &Session> {
        self.0.iter()
    }

    /// The stream that must end before `endpoint` takes another.
    pub fn in_the_way(&self, endpoint: &Endpoint, dialect: Dialect) -> Result<Option<String>, Failure> {
        let open: Vec<_> = self.iter().filter(|session| session.endpoint == endpoint.id).collect();
        match open.first().filter(|_| open.len() >= endpoint.max_sessions as usize) {
            Some(oldest) if endpoint.preempt && dialect >= Dialect::V1_1 => Ok(Some(oldest.id.clone())),
            Some(_) => Err(Failure::new(Code::Busy, "The endpoint has as many streams as it can carry.")),
            None => Ok(None),
        }
    }

    pub fn push(&mut self, session: Session) {
        self.0.push(session);
    }

    pub fn remove(&mut self, ends: impl Fn(&Session) -> bool) -> Vec<Session> {
        self.0.extract_if(.., |session| ends(session)).collect()
    }

    pub fn to_value(&self, dialect: Dialect) -> Value {
        let opener = if dialect >= Dialect::V1_1 { "agent" } else { "holder" };
        let show = |Session { id, endpoint, agent, since, .. }: &Session| {
            fields! { "id": id, "endpoint": endpoint, opener: agent, "since": since }
        };
        self.iter().map(show).collect()
    }
}

/// The methods that the endpoints of `hello` need.
pub(crate) fn operations(hello: &Hello) -> Vec<Operation> {
    let ids = |direction: Option<Direction>| {
        let endpoints = hello.endpoints.iter().filter(|endpoint| direction.is_none_or(|way| way == endpoint.direction));
        endpoints.map(|endpoint| endpoint.id.clone()).collect::<Vec<_>>()
    };
    let streams = || Arg::new("streams", Kind::Array, "The streams that are open now.");
    let opening = |name, description, direction| {
        let endpoint = Arg::string("endpoint", "Which endpoint.").choices(ids(Some(direction)));
        Operation::new(name, description)
            .arg(Arg { required: endpoint.choices.len() > 1, ..endpoint })
            .arg(Arg::string("media", "The media type, if not the endpoint's first.").optional())
            .arg(Arg::new("format", Kind::Object, "The format wanted, in whole or in part.").optional())
            .result("The stream is open, in this format.")
            .returns(Arg::string("stream_id", "Names the stream to `stream.stop`."))
            .returns(Arg::new("format", Kind::Object, "How the bytes are to be read."))
            .returns(streams())
    };
    let address = || Arg::string("stream", "The address to connect to, at once.");
    let has = |direction| !ids(Some(direction)).is_empty();
    let mut operations = Vec::new();
    if has(Direction::Output) {
        let start = opening(common::STREAM_START, "Opens a stream from the device.", Direction::Output);
        operations.push(start.returns(address()));
    }
    if has(Direction::Input) {
        let accept = opening(common::STREAM_ACCEPT, "Opens a stream into the device.", Direction::Input);
        operations.push(accept.returns(address()));
    }
    if has(Direction::Input) && hello.dialect >= Dialect::V1_1 {
        let peer = Arg::new("peer", Kind::Object, "The source: its `id`, `control` address and `endpoint`.");
        let join = opening(common::STREAM_JOIN, "Pulls a stream from another device.", Direction::Input);
        operations.push(join.arg(peer));
    }
    if !hello.endpoints.is_empty() {
        operations.push(
            Operation::new(common::STREAM_STOP, "Ends the caller's streams, or the one named.")
                .arg(Arg::string("stream_id", "Only this stream.").optional())
                .arg(Arg::string("endpoint", "Only on this endpoint.").choices(ids(None)).optional())
                .result("How many streams ended, and those that go on.")
                .returns(Arg::int("stopped", "How many streams ended."))
                .returns(streams()),
        );
    }
    operations
}

/// The endpoint that an open or join call means, with only the formats that the call allows. One is always left.
pub(crate) fn choose(hello: &Hello, call: &Call) -> Result<Endpoint, Failure> {
    let direction = if call.action() == common::STREAM_START { Direction::Output } else { Direction::Input };
    let mut endpoint = hello.find_endpoint(direction, call.optional::<String>("endpoint")?.as_deref())?.clone();
    let offered: Vec<_> = endpoint.formats.iter().cloned().map(Value::from).collect();
    let (media, wanted) = (call.optional::<String>("media")?, call.optional::<Fields>("format")?.unwrap_or_default());
    endpoint.formats.retain(|own| {
        let asked = Format::of(media.as_deref().unwrap_or(own.media()));
        let in_full = wanted.iter().fold(asked.clone(), |format, (name, value)| format.with(name, value.clone()));
        own.conflict(&asked).or(own.conflict(&in_full)).is_none()
    });
    if endpoint.formats.is_empty() {
        return Err(Failure::bad_arg("The endpoint has no such format.").with("formats", offered));
    }
    Ok(endpoint)
}

/// Opens a fresh port for one connection. The future carries the stream, and says why it ended.
pub(crate) fn offer(
    device: Arc<dyn Device>,
    endpoint: &Endpoint,
    at: SocketAddr,
    handshake: Option<Token>,
) -> Result<(Fields, impl Future<Output = &'static str> + use<>), Failure> {
    let (address, listener) = port::open(at)?;
    let (direction, stream) = (endpoint.direction, Stream::new(endpoint, endpoint.formats[0].clone()));
    let result = fields! { "stream": address.to_string(), "format": Value::from(stream.format.clone()) };
    let carrying = async move {
        let Some(socket) = admit(listener, handshake).await else { return "nobody connected" };
        let _ = port::tune(&socket);
        match direction {
            Direction::Output => provide(&*device, stream, socket).await,
            Direction::Input => consume(&*device, stream, socket).await,
        }
    };
    Ok((result, carrying))
}

pub(crate) async fn consume(device: &dyn Device, stream: Stream, mut socket: TcpStream) -> &'static str {
    if device.consume(stream, &mut socket).await.is_ok() { "finished" } else { "the stream broke" }
}

async fn provide(device: &dyn Device, stream: Stream, mut socket: TcpStream) -> &'static str {
    let (mut reader, mut writer) = socket.split();
    // A source with nothing to say would otherwise never learn that its listener has gone.
    let leaving = async { while reader.read(&mut [0; 256]).await.is_ok_and(|read| read > 0) {} };
    tokio::select! {
        provided = device.provide(stream, &mut writer) => if provided.is_ok() { "finished" } else { "the stream broke" },
        () = leaving => "the peer left",
    }
}

/// Closes the port behind the first connection. With a handshake there is no time limit.
async fn admit(listener: TcpListener, handshake: Option<Token>) -> Option<TcpStream> {
    match handshake {
        Some(token) => port::admit(&listener, &token).await,
        None => Some(timeout(CONNECT_WITHIN, listener.accept()).await.ok()?.ok()?.0),
    }
}
