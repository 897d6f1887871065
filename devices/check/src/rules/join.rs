//! The method `stream.join`.
//!
//! The check plays the source, with a device of its own that is announced to nobody and whose stream stays empty.

use std::{
    io,
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket},
    sync::Arc,
};

use bmahs_device::{Context, Device, Host, Output, Publisher, Reach, Stream, async_trait};
use bmahs_protocol::{Call, Dialect, Endpoint, Fields, Format, Hello, Outcome, common::STREAM_JOIN};
use serde_json::{Value, json};
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;

use super::{
    endpoints,
    media::{self, SessionRequest},
};
use crate::{
    endpoint::is_output,
    json::{
        JsonType::{List, Object},
        ReadFields,
    },
    point::{CheckResult, NotPassed, ensure, points},
    probe::Probe,
};

points! {
    22 Must JOINS "On `stream.join`, open the `peer`'s stream and connect to it. Answer with `format` and `streams`, \
        and no address."
    22 Must JOINS_AS_ITSELF "Open a peer's stream with the device's own `id` as `agent`."
    23 Must STOPS_JOINED "Close the connection to the peer when a joined session's opener stops it."
}

const OUTPUT_ID: &str = "nothing";

struct EmptySource {
    hello: Hello,
    connected: CancellationToken,
    closed: CancellationToken,
}

pub(super) fn is_offered(probe: &Probe, endpoint: &Value) -> bool {
    !is_output(endpoint) && probe.dialect() >= Dialect::V1_1 && probe.lists(STREAM_JOIN)
}

/// Has `endpoint` join the check's source. `format` is one that the endpoint has been seen to take.
pub(super) async fn examine(probe: &Probe, endpoint: &Value, format: &Value) -> CheckResult {
    let format = Format::read(format).ok_or_else(|| NotPassed::fault("It named no format."))?;
    let output = Endpoint::output(OUTPUT_ID, endpoint.text("kind"), "Sends nothing.").format(format);
    let source = Arc::new(EmptySource {
        hello: Hello::new(&probe.rival, "source", "Check", "The source of a check's `stream.join`.").endpoint(output),
        connected: CancellationToken::new(),
        closed: CancellationToken::new(),
    });
    let no_port = |error| NotPassed::Untested(format!("This machine could not open a port for a source: {error}."));
    let ip = own_ip(probe.address()).map_err(no_port)?;
    let publisher = Publisher::start(Reach::At(ip)).await.map_err(no_port)?;
    let host = Host::with_dialect(source.clone(), None);
    let (control, _) = publisher.publish(host.clone(), 0).map_err(no_port)?;

    let peer = json!({ "id": source.hello.id(), "control": control.to_string(), "endpoint": OUTPUT_ID });
    let SessionRequest { opening: joined, stop } =
        media::request_session(probe, endpoint, STREAM_JOIN, Some(peer), 0).await?;
    let is_connected = joined.result().is_ok() && happens_in_time(probe, &source.connected).await;
    let agent = host.hello().status.holder;
    if joined.result().is_err() && agent.is_none() {
        let why = "It did not open the check's stream. A firewall on this machine may be keeping it out.";
        return Err(NotPassed::untested(why));
    }
    probe.judge(JOINS, &joined.transcript, || {
        let result = joined.result()?;
        ensure!(is_connected, "It answered with success, but did not connect to the source.");
        ensure!(!result.has("stream"), "The result of {} has an address.", joined.name());
        result.expect(&joined.name(), &[("format", Object), ("streams", List)])?;
        endpoints::expect_format(endpoint, result.at("format"))
    });
    ensure!(is_connected, "It did not connect to the source.");
    probe.judge(JOINS_AS_ITSELF, &joined.transcript, || {
        ensure!(agent.as_deref() == Some(probe.hello.id()), "Its `agent` was {}.", json!(agent));
        Ok(())
    });
    if source.closed.is_cancelled() {
        return Err(NotPassed::untested("It left the empty stream by itself."));
    }
    let stopped = media::stop(probe, &stop).await;
    let is_closed = happens_in_time(probe, &source.closed).await;
    probe.judge(STOPS_JOINED, &stopped.transcript, || {
        ensure!(is_closed, "The connection to the source stayed open after {}.", stopped.name());
        Ok(())
    });
    Ok(())
}

/// Returns this machine's address as `peer` sees it. Connecting a UDP socket sends nothing.
fn own_ip(peer: SocketAddr) -> io::Result<IpAddr> {
    let any: IpAddr = if peer.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
    let socket = UdpSocket::bind((any, 0))?;
    socket.connect(peer)?;
    Ok(socket.local_addr()?.ip())
}

async fn happens_in_time(probe: &Probe, event: &CancellationToken) -> bool {
    timeout(probe.plan.timeout, event.cancelled()).await.is_ok()
}

#[async_trait]
impl Device for EmptySource {
    fn hello(&self) -> Hello {
        self.hello.clone()
    }

    /// The source has no operations of its own, so this is never called.
    async fn call(&self, _: Call, _: Context) -> Outcome {
        Ok(Fields::new())
    }

    async fn provide(&self, _: Stream, _: &mut Output<'_>) -> io::Result<()> {
        self.connected.cancel();
        let _closing = self.closed.drop_guard_ref();
        std::future::pending().await
    }
}
