//! The device's end of media streams.

use std::{io, net::SocketAddr, sync::Arc, time::Duration};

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
const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);

/// A device's open streams, oldest first. Dropping one ends it.
#[derive(Default)]
pub(crate) struct OpenStreams(Vec<OpenStream>);

pub(crate) struct OpenStream {
    pub id: String,
    pub endpoint: String,
    pub agent: Arc<str>,
    /// The token of the lease under which it was opened.
    pub token: Option<Token>,
    pub ends_with_lease: bool,
    pub task: Option<AbortOnDropHandle<()>>,
    since: u64,
}

impl OpenStream {
    pub fn new(endpoint: &Endpoint, agent: Arc<str>, token: Option<Token>) -> Self {
        Self {
            id: format!("s-{}", random_hex::<4>()),
            endpoint: endpoint.id.clone(),
            agent,
            token,
            ends_with_lease: endpoint.close_on_release,
            task: None,
            since: unix_time(),
        }
    }
}

impl OpenStreams {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn iter(&self) -> impl Iterator<Item = &OpenStream> {
        self.0.iter()
    }

    /// Returns the id of the stream that must end before `endpoint` takes another. Fails if it is full and none may.
    pub fn stream_to_preempt(&self, endpoint: &Endpoint, dialect: Dialect) -> Result<Option<String>, Failure> {
        let open: Vec<_> = self.iter().filter(|stream| stream.endpoint == endpoint.id).collect();
        let Some(oldest) = open.first() else { return Ok(None) };
        if open.len() < endpoint.max_sessions as usize {
            return Ok(None);
        }
        if endpoint.preempt && dialect >= Dialect::V1_1 {
            return Ok(Some(oldest.id.clone()));
        }
        Err(Failure::new(Code::Busy, "The endpoint has as many streams as it can carry."))
    }

    pub fn push(&mut self, stream: OpenStream) {
        self.0.push(stream);
    }

    pub fn remove(&mut self, ends: impl Fn(&OpenStream) -> bool) -> Vec<OpenStream> {
        self.0.extract_if(.., |stream| ends(stream)).collect()
    }

    pub fn to_value(&self, dialect: Dialect) -> Value {
        let opener = if dialect >= Dialect::V1_1 { "agent" } else { "holder" };
        let show = |OpenStream { id, endpoint, agent, since, .. }: &OpenStream| {
            fields! { "id": id, "endpoint": endpoint, opener: agent, "since": since }
        };
        self.iter().map(show).collect()
    }
}

/// Returns the methods that the endpoints of `hello` need.
pub(crate) fn operations(hello: &Hello) -> Vec<Operation> {
    let ids = |direction| -> Vec<&str> {
        let endpoints = hello.endpoints.iter().filter(|endpoint| endpoint.direction == direction);
        endpoints.map(|endpoint| endpoint.id.as_str()).collect()
    };
    let outputs = ids(Direction::Output);
    let inputs = ids(Direction::Input);
    let address = || Arg::string("stream", "The address to connect to, at once.");
    let mut operations = Vec::new();
    if !outputs.is_empty() {
        let start = open_operation(common::STREAM_START, "Opens a stream from the device.", &outputs);
        operations.push(start.returns(address()));
    }
    if !inputs.is_empty() {
        let accept = open_operation(common::STREAM_ACCEPT, "Opens a stream into the device.", &inputs);
        operations.push(accept.returns(address()));
    }
    if !inputs.is_empty() && hello.dialect >= Dialect::V1_1 {
        let peer = Arg::new("peer", Kind::Object, "The source: its `id`, `control` address and `endpoint`.");
        let join = open_operation(common::STREAM_JOIN, "Pulls a stream from another device.", &inputs);
        operations.push(join.arg(peer));
    }
    if !hello.endpoints.is_empty() {
        let all = hello.endpoints.iter().map(|endpoint| endpoint.id.as_str());
        operations.push(
            Operation::new(common::STREAM_STOP, "Ends the caller's streams, or the one named.")
                .arg(Arg::string("stream_id", "Only this stream.").optional())
                .arg(Arg::string("endpoint", "Only on this endpoint.").choices(all).optional())
                .result("How many streams ended, and those that go on.")
                .returns(Arg::int("stopped", "How many streams ended."))
                .returns(streams_field()),
        );
    }
    operations
}

/// Declares a method that opens a stream on one of the endpoints with these ids.
fn open_operation(name: &str, description: &str, endpoint_ids: &[&str]) -> Operation {
    let endpoint = Arg::string("endpoint", "Which endpoint.").choices(endpoint_ids.iter().copied());
    Operation::new(name, description)
        .arg(Arg { required: endpoint_ids.len() > 1, ..endpoint })
        .arg(Arg::string("media", "The media type, if not the endpoint's first.").optional())
        .arg(Arg::new("format", Kind::Object, "The format wanted, in whole or in part.").optional())
        .result("The stream is open, in this format.")
        .returns(Arg::string("stream_id", "Names the stream to `stream.stop`."))
        .returns(Arg::new("format", Kind::Object, "How the bytes are to be read."))
        .returns(streams_field())
}

fn streams_field() -> Arg {
    Arg::new("streams", Kind::Array, "The streams that are open now.")
}

/// Returns the endpoint that an open or join call means, with only the formats that the call allows.
/// Fails if no format is left.
pub(crate) fn choose_endpoint(hello: &Hello, call: &Call) -> Result<Endpoint, Failure> {
    let direction = if call.action() == common::STREAM_START { Direction::Output } else { Direction::Input };
    let id: Option<String> = call.optional("endpoint")?;
    let mut endpoint = hello.find_endpoint(direction, id.as_deref())?.clone();
    let offered = endpoint.formats.clone();
    let media: Option<String> = call.optional("media")?;
    let properties: Fields = call.optional("format")?.unwrap_or_default();
    endpoint.formats.retain(|own| {
        let mut wanted = Format::of(media.as_deref().unwrap_or(own.media()));
        // The argument `format` may name a media type too, and both must fit.
        if own.conflict(&wanted).is_some() {
            return false;
        }
        for (name, value) in &properties {
            wanted = wanted.with(name, value.clone());
        }
        own.conflict(&wanted).is_none()
    });
    if endpoint.formats.is_empty() {
        return Err(Failure::bad_arg("The endpoint has no such format.").with("formats", offered));
    }
    Ok(endpoint)
}

/// Opens a fresh port for one connection. Returns the call's result, and a future that transfers the stream and then
/// says why it ended.
pub(crate) fn open_port(
    device: Arc<dyn Device>,
    endpoint: &Endpoint,
    at: SocketAddr,
    handshake: Option<Token>,
) -> Result<(Fields, impl Future<Output = &'static str> + use<>), Failure> {
    let (address, listener) = port::open(at)?;
    let direction = endpoint.direction;
    let stream = Stream::new(endpoint, endpoint.formats[0].clone());
    let result = fields! { "stream": address.to_string(), "format": Value::from(stream.format.clone()) };
    let transfer = async move {
        let Some(socket) = accept_one(listener, handshake).await else { return "nobody connected" };
        let _ = port::tune(&socket);
        match direction {
            Direction::Output => provide(&*device, stream, socket).await,
            Direction::Input => consume(&*device, stream, socket).await,
        }
    };
    Ok((result, transfer))
}

pub(crate) async fn consume(device: &dyn Device, stream: Stream, mut socket: TcpStream) -> &'static str {
    end_reason(&device.consume(stream, &mut socket).await)
}

async fn provide(device: &dyn Device, stream: Stream, mut socket: TcpStream) -> &'static str {
    let (mut reader, mut writer) = socket.split();
    // A source with nothing to say would otherwise never learn that its listener has gone.
    let leaving = async { while reader.read(&mut [0; 256]).await.is_ok_and(|read| read > 0) {} };
    tokio::select! {
        provided = device.provide(stream, &mut writer) => end_reason(&provided),
        () = leaving => "the peer left",
    }
}

fn end_reason(transferred: &io::Result<()>) -> &'static str {
    if transferred.is_ok() { "finished" } else { "the stream broke" }
}

/// Accepts one connection, and closes the port behind it. With a handshake there is no time limit.
async fn accept_one(listener: TcpListener, handshake: Option<Token>) -> Option<TcpStream> {
    if let Some(token) = handshake {
        return port::accept_with_token(&listener, &token).await;
    }
    match timeout(CONNECT_TIMEOUT, listener.accept()).await {
        Ok(Ok((socket, _))) => Some(socket),
        _ => None,
    }
}
