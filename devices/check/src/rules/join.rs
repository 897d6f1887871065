//! `stream.join`. The check is the source: a device of its own, announced to nobody, whose stream stays empty.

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

use super::{endpoints, media};
use crate::{
    endpoint::is_output,
    point::{Judged, Miss, ensure, points},
    probe::Probe,
    shape::{Read, Shape::*},
};

points! {
    22 Must JOINS "On `stream.join`, open the `peer`'s stream and connect to it. Answer with `format` and `streams`, \
        and no address."
    22 Must JOINS_AS_ITSELF "Open a peer's stream with the device's own `id` as `agent`."
    23 Must STOPS_JOINED "Close the connection to the peer when a joined session's opener stops it."
}

const OUTPUT: &str = "nothing";

struct Source {
    hello: Hello,
    connected: CancellationToken,
    closed: CancellationToken,
}

pub(super) fn is_offered(probe: &Probe, endpoint: &Value) -> bool {
    !is_output(endpoint) && probe.dialect() >= Dialect::V1_1 && probe.lists(STREAM_JOIN)
}

/// `format` is one that the endpoint has been seen to take.
pub(super) async fn examine(probe: &Probe, endpoint: &Value, format: &Value) -> Judged {
    let format = Format::read(format).ok_or_else(|| Miss::broken("It named no format."))?;
    let output = Endpoint::output(OUTPUT, endpoint.text("kind"), "Sends nothing.").format(format);
    let source = Arc::new(Source {
        hello: Hello::new(&probe.agents[1], "source", "Check", "The source of a check's `stream.join`.")
            .endpoint(output),
        connected: CancellationToken::new(),
        closed: CancellationToken::new(),
    });
    let no_port = |error| Miss::Unseen(format!("This machine could not open a port for a source: {error}."));
    let publisher = Publisher::start(Reach::At(own_ip(probe.peer()).map_err(no_port)?)).await.map_err(no_port)?;
    let host = Host::with_dialect(source.clone(), None);
    let (control, _) = publisher.publish(host.clone(), 0).map_err(no_port)?;

    let peer = json!({ "id": source.hello.id(), "control": control.to_string(), "endpoint": OUTPUT });
    let (joined, stop) = media::begin(probe, endpoint, STREAM_JOIN, Some(peer), 0).await?;
    let is_connected = joined.result().is_ok() && happens(probe, &source.connected).await;
    let agent = host.hello().status.holder;
    if joined.result().is_err() && agent.is_none() {
        let why = "It did not open the check's stream. A firewall on this machine may be keeping it out.";
        return Err(Miss::unseen(why));
    }
    probe.judge(JOINS, &joined.said, || {
        let result = joined.result()?;
        ensure!(is_connected, "It answered with success, but did not connect to the source.");
        ensure!(!result.has("stream"), "The result of {} has an address.", joined.name());
        result.expect(&joined.name(), &[("format", Object), ("streams", List)])?;
        endpoints::expect_format(endpoint, result.at("format"))
    });
    ensure!(is_connected, "It did not connect to the source.");
    probe.judge(JOINS_AS_ITSELF, &joined.said, || {
        ensure!(agent.as_deref() == Some(probe.hello.id()), "Its `agent` was {}.", json!(agent));
        Ok(())
    });
    if source.closed.is_cancelled() {
        return Err(Miss::unseen("It left the empty stream by itself."));
    }
    let stopped = media::stop(probe, &stop).await;
    let is_closed = happens(probe, &source.closed).await;
    probe.judge(STOPS_JOINED, &stopped.said, || {
        ensure!(is_closed, "The connection to the source stayed open after {}.", stopped.name());
        Ok(())
    });
    Ok(())
}

/// This machine's address as `peer` sees it. Connecting a UDP socket sends nothing.
fn own_ip(peer: SocketAddr) -> io::Result<IpAddr> {
    let any: IpAddr = if peer.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
    let socket = UdpSocket::bind((any, 0))?;
    socket.connect(peer)?;
    Ok(socket.local_addr()?.ip())
}

async fn happens(probe: &Probe, event: &CancellationToken) -> bool {
    timeout(probe.plan.patience, event.cancelled()).await.is_ok()
}

#[async_trait]
impl Device for Source {
    fn hello(&self) -> Hello {
        self.hello.clone()
    }

    /// It has no operations of its own.
    async fn call(&self, _: Call, _: Context) -> Outcome {
        Ok(Fields::new())
    }

    async fn provide(&self, _: Stream, _: &mut Output<'_>) -> io::Result<()> {
        self.connected.cancel();
        let _closing = self.closed.drop_guard_ref();
        std::future::pending().await
    }
}
