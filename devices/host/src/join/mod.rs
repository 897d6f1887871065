//! `stream.join`: a sink fetches a stream from a source, as an agent of its own.

mod connection;

use std::{convert::Infallible, fmt::Display, net::IpAddr, time::Duration};

use bmahs_protocol::{
    Address, Call, Code, Direction, Endpoint, Failure, Fields, Format, Hello, Opened, Reply, Token, common, ttl,
};
use serde_json::Value;
use tokio::{
    net::TcpStream,
    time::{sleep, timeout},
};

use crate::{Context, dial_stream};
use connection::SourceConnection;

/// The source has this long to send its hello, and this long for each reply.
const SOURCE_TIMEOUT: Duration = Duration::from_secs(5);
const RENEWAL_INTERVAL: Duration = Duration::from_secs(ttl::DEFAULT as u64 / 3);

/// A stream that is flowing from a source.
pub(crate) struct Joined {
    pub socket: TcpStream,
    pub format: Format,
    pub source: SourceGuard,
}

/// Gives back any lease on the source when it is dropped.
pub(crate) struct SourceGuard(SourceClient);

/// Makes the sink's calls to one source, and keeps the token that they bring.
#[derive(Clone)]
struct SourceClient {
    id: String,
    address: Address,
    agent: String,
    token: Option<Token>,
}

/// Opens the source that `call` names, in one of the formats of `input`. `may_dial` says which hosts are neighbours.
pub(crate) async fn pull(
    agent: &str,
    input: &Endpoint,
    call: &Call,
    may_dial: impl Fn(IpAddr) -> bool,
    context: &Context,
) -> Result<Joined, Failure> {
    let peer: Fields = call.get("peer")?;
    let text = |key| peer.get(key).and_then(Value::as_str);
    let unnamed = || Failure::bad_arg("`peer` needs the source's `id`, and its `control` as tcp://host:port.");
    let id = text("id").ok_or_else(unnamed)?;
    let address: Address = text("control").and_then(|control| control.parse().ok()).ok_or_else(unnamed)?;
    // Anyone may ask, so this must not become a way to reach other networks.
    if !address.socket().is_some_and(|socket| may_dial(socket.ip())) {
        return Err(Failure::new(Code::Denied, "The source must have an IP address on the local network."));
    }
    let mut guard = SourceGuard(SourceClient { id: id.into(), address, agent: agent.into(), token: None });
    let source = &mut guard.0;
    let (mut connection, hello) = source.connect().await?;
    let output = hello.find_endpoint(Direction::Output, text("endpoint"))?;
    let Some(open_operation) = hello.operation(&output.open) else {
        return Err(join_failed("it lacks the method that opens its endpoint"));
    };
    let format = output.agree(&[input], None)?;
    let open = open_operation.bind(&output.open_args(open_operation, &format))?;

    let confirmation = hello.security.confirmation(&output.open).unwrap_or_default();
    if hello.is_exclusive() {
        let occupy = common::occupy(ttl::DEFAULT + confirmation.as_secs() as u32);
        context.may_send()?;
        source.call(&mut connection, &occupy, SOURCE_TIMEOUT).await?;
    }
    context.may_send()?;
    let result = source.call(&mut connection, &open, confirmation + SOURCE_TIMEOUT).await?;
    let opened = Opened::read(&result).map_err(join_failed)?;
    let Some(stream_address) = opened.address.on_host(connection.peer) else {
        return Err(join_failed("its stream is on another host"));
    };
    let handshake = if hello.has_media_handshake() { source.token.as_ref() } else { None };
    // Connecting first, even to a stream of no use, lets the source see it end at once.
    let socket = dial_stream(stream_address, handshake).await.map_err(join_failed)?;
    if !input.admits(&opened.format) {
        return Err(Failure::bad_arg("The source sends a format that this endpoint does not take."));
    }
    // Unless the stream ends with the lease, the source need not stay held.
    if source.token.is_some() && !output.close_on_release {
        let _ = source.call(&mut connection, &common::release(), SOURCE_TIMEOUT).await;
        source.token = None;
    }
    Ok(Joined { socket, format: opened.format, source: guard })
}

impl SourceGuard {
    /// Renews the lease, if there is one, for as long as this is polled.
    pub async fn keep_lease(&mut self) -> Infallible {
        while self.0.token.is_some() {
            sleep(RENEWAL_INTERVAL).await;
            self.0.connect_and_call(&common::occupy(ttl::DEFAULT)).await;
        }
        std::future::pending().await
    }
}

impl Drop for SourceGuard {
    fn drop(&mut self) {
        if self.0.token.is_some()
            && let Ok(runtime) = tokio::runtime::Handle::try_current()
        {
            let mut source = self.0.clone();
            runtime.spawn(async move { source.connect_and_call(&common::release()).await });
        }
    }
}

impl SourceClient {
    async fn connect(&self) -> Result<(SourceConnection, Hello), Failure> {
        let Ok(Some((connection, hello))) = timeout(SOURCE_TIMEOUT, SourceConnection::open(&self.address)).await else {
            return Err(join_failed("no device answers at its address"));
        };
        if **hello.id() != self.id {
            return Err(Failure::bad_arg("Another device answers at the source's address."));
        }
        Ok((connection, hello))
    }

    /// Makes one call on a connection of its own, and ignores a failure.
    async fn connect_and_call(&mut self, call: &Call) {
        if let Ok((mut connection, _)) = self.connect().await {
            let _ = self.call(&mut connection, call, SOURCE_TIMEOUT).await;
        }
    }

    async fn call(
        &mut self,
        connection: &mut SourceConnection,
        call: &Call,
        limit: Duration,
    ) -> Result<Fields, Failure> {
        let Some(Reply { outcome, token }) = connection.call(call, &self.agent, self.token.as_ref(), limit).await
        else {
            return Err(join_failed("it did not answer"));
        };
        if token.is_some() {
            self.token = token;
        }
        outcome.map_err(|refusal| source_refused(call, &refusal))
    }
}

/// Rewords the source's refusal. Its occupancy codes would be taken for the sink's own, and it may quote our token.
fn source_refused(call: &Call, refusal: &Failure) -> Failure {
    let code = match refusal.code {
        Code::Denied => Code::Denied,
        Code::BadArg => Code::BadArg,
        _ => Code::Busy,
    };
    let message = format!("The source refused `{}`: {}.", call.action(), refusal.code);
    Failure::new(code, message).retryable(refusal.retryable)
}

fn join_failed(why: impl Display) -> Failure {
    Failure::new(Code::Busy, format!("The source could not be joined: {why}."))
}
