//! `stream.join`: a sink fetches a stream from a source, as an agent of its own.

use std::{fmt::Display, net::IpAddr, time::Duration};

use bmahs_protocol::{
    Address, Call, Code, Direction, Endpoint, Failure, Fields, Format, Hello, Opened, Reply, Token, common, ttl,
};
use serde_json::Value;
use tokio::{net::TcpStream, time::sleep};
use tokio_util::sync::CancellationToken;

use crate::{
    Context,
    client::{Caller, Connection},
    dial_stream,
};

const PATIENCE: Duration = Duration::from_secs(5);

/// A stream that is flowing from a source.
pub(crate) struct Joined {
    pub socket: TcpStream,
    pub format: Format,
    pub lease: Lease,
}

/// Any lease on the source, which is given back when this is dropped.
pub(crate) struct Lease(Source);

#[derive(Clone)]
struct Source {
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
    let (Some(id), Some(Ok(address))) = (text("id"), text("control").map(str::parse::<Address>)) else {
        return Err(Failure::bad_arg("`peer` needs the source's `id`, and its `control` as tcp://host:port."));
    };
    // Anyone may ask, so this must not become a way to reach other networks.
    if !address.socket().is_some_and(|socket| may_dial(socket.ip())) {
        return Err(Failure::new(Code::Denied, "The source must have an IP address on the local network."));
    }
    let mut lease = Lease(Source { id: id.into(), address, agent: agent.into(), token: None });
    let source = &mut lease.0;
    let (connection, hello) = source.dial().await?;
    let _closing = Closing(&connection);
    let output = hello.find_endpoint(Direction::Output, text("endpoint"))?;
    let open = hello.operation(&output.open).ok_or_else(|| broken("it lacks the method that opens its endpoint"))?;
    let open = open.bind(&output.open_args(open, &output.agree(&[input], None)?))?;

    let confirmation = hello.security.confirmation(&output.open).unwrap_or_default();
    if hello.is_exclusive() {
        context.may_send()?;
        source.ask(&connection, &common::occupy(ttl::DEFAULT + confirmation.as_secs() as u32), PATIENCE).await?;
    }
    context.may_send()?;
    let opened = Opened::read(&source.ask(&connection, &open, confirmation + PATIENCE).await?).map_err(broken)?;
    let at = opened.address.on_host(connection.peer()).ok_or_else(|| broken("its stream is on another host"))?;
    // Connecting first, even to a stream of no use, lets the source see it end at once.
    let socket =
        dial_stream(at, source.token.as_ref().filter(|_| hello.has_media_handshake())).await.map_err(broken)?;
    if !input.admits(&opened.format) {
        return Err(Failure::bad_arg("The source sends a format that this endpoint does not take."));
    }
    // Other streams outlive the lease, so the source need not stay held.
    if source.token.is_some() && !output.close_on_release {
        let _ = source.ask(&connection, &common::release(), PATIENCE).await;
        source.token = None;
    }
    Ok(Joined { socket, format: opened.format, lease })
}

impl Lease {
    /// Renews the lease, if there is one, for as long as this is polled.
    pub async fn hold(&mut self) -> std::convert::Infallible {
        while self.0.token.is_some() {
            sleep(Duration::from_secs((ttl::DEFAULT / 3).into())).await;
            self.0.visit(&common::occupy(ttl::DEFAULT)).await;
        }
        std::future::pending().await
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        if let (Some(_), Ok(runtime)) = (&self.0.token, tokio::runtime::Handle::try_current()) {
            let mut source = self.0.clone();
            runtime.spawn(async move { source.visit(&common::release()).await });
        }
    }
}

impl Source {
    async fn dial(&self) -> Result<(Connection, Hello), Failure> {
        let dialled = Connection::dial(&self.address, PATIENCE, |_, _| {}).await;
        let (connection, hello) = dialled.map_err(|_| broken("no device answers at its address"))?;
        if **hello.id() != self.id {
            connection.close();
            return Err(Failure::bad_arg("Another device answers at the source's address."));
        }
        Ok((connection, hello))
    }

    async fn visit(&mut self, call: &Call) {
        if let Ok((connection, _)) = self.dial().await {
            let _closing = Closing(&connection);
            let _ = self.ask(&connection, call, PATIENCE).await;
        }
    }

    async fn ask(&mut self, connection: &Connection, call: &Call, timeout: Duration) -> Result<Fields, Failure> {
        let cancel = CancellationToken::new();
        let caller = Caller { agent: &self.agent, token: self.token.as_ref(), timeout, cancel: &cancel };
        let Reply { outcome, token } = connection.call(call, caller).await.map_err(|_| broken("it did not answer"))?;
        self.token = token.or(self.token.take());
        // The source's occupancy codes would be taken for the sink's own, and its words may quote our token.
        outcome.map_err(|refusal| {
            let code = if matches!(refusal.code, Code::Denied | Code::BadArg) { &refusal.code } else { &Code::Busy };
            Failure::new(code.clone(), format!("The source refused `{}`: {}.", call.action(), refusal.code))
                .retryable(refusal.retryable)
        })
    }
}

struct Closing<'a>(&'a Connection);

impl Drop for Closing<'_> {
    fn drop(&mut self) {
        self.0.close();
    }
}

fn broken(why: impl Display) -> Failure {
    Failure::new(Code::Busy, format!("The source could not be joined: {why}."))
}
