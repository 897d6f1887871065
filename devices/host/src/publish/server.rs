//! The device's end of control connections.

use std::{io, net::SocketAddr, sync::Arc, time::Duration};

use bmahs_protocol::{Envelope, Event, Reply, Request, common, fields};
use futures_util::{
    StreamExt,
    stream::{self, FuturesUnordered},
};
use socket2::{SockRef, TcpKeepalive};
use tokio::{
    io::AsyncWriteExt,
    net::{TcpListener, TcpStream},
    sync::watch,
    task::JoinSet,
    time::timeout,
};
use tokio_util::{bytes::Bytes, sync::CancellationToken};

use crate::{Context, Events, Grants, Host, control::Lines, follow, lan::Lan};

const MAX_CONNECTIONS: usize = 256;
const MAX_PIPELINED: usize = 64;
/// The protocol carries no deadline, so a device is told the one that clients use by default.
const CALL_TIMEOUT: Duration = Duration::from_secs(30);
const WRITE_TIMEOUT: Duration = Duration::from_secs(10);

/// Accepts connections until `stop` is cancelled. With a `lan`, only this machine and its neighbours are served, since
/// the listener is then bound to every address.
pub(super) async fn serve(
    host: Arc<Host>,
    listener: TcpListener,
    lan: Option<watch::Receiver<Arc<Lan>>>,
    stop: CancellationToken,
) {
    if let Some(lan) = &lan {
        let _ = host.lan.set(lan.clone());
    }
    let mut connections = JoinSet::new();
    loop {
        tokio::select! {
            () = stop.cancelled() => return host.stop(),
            Some(_) = connections.join_next() => {}
            accepted = listener.accept(), if connections.len() < MAX_CONNECTIONS => match accepted {
                Ok((stream, peer)) => {
                    if is_served(peer, lan.as_ref()) {
                        connections.spawn(serve_connection(host.clone(), stream));
                    }
                }
                // The process is probably out of descriptors, which retrying at once would not mend.
                Err(_) => tokio::time::sleep(Duration::from_millis(50)).await,
            },
        }
    }
}

fn is_served(peer: SocketAddr, lan: Option<&watch::Receiver<Arc<Lan>>>) -> bool {
    let Some(lan) = lan else { return true };
    let lan = lan.borrow();
    let ip = peer.ip().to_canonical();
    lan.is_own(ip) || lan.is_neighbour(ip)
}

async fn serve_connection(host: Arc<Host>, stream: TcpStream) -> io::Result<()> {
    stream.set_nodelay(true)?;
    // The protocol has no heartbeat, and clients that vanish would use up the connections.
    SockRef::from(&stream).set_tcp_keepalive(&TcpKeepalive::new().with_time(Duration::from_secs(120)))?;
    let local = stream.local_addr()?;
    let (reader, mut writer) = stream.into_split();

    let mut hello = host.hello();
    // The scope id is left out, since it names an interface only on this machine.
    hello.control = Some(SocketAddr::new(local.ip(), local.port()).into());
    let event = fields! { "event": host.transition().name(hello.dialect) };
    writer.write_all(hello.to_line(event).as_bytes()).await?;

    let envelope = hello.dialect.envelope();
    let max_running = if envelope == Envelope::Flat { 1 } else { MAX_PIPELINED };
    let mut lines = Lines::new(reader);
    // A disconnect changes nothing, so requests that have started run to their end.
    let mut running = FuturesUnordered::new();
    let mut can_read = true;
    let mut can_write = true;
    let mut events = stream::empty().boxed().fuse();
    let mut is_subscribed = false;
    // The Python gateway takes the first line after its request for the reply, so events wait until that is sent.
    let mut has_replied = false;
    let mut listener = None;
    loop {
        let is_connected = can_read && can_write;
        let line: String = tokio::select! {
            biased;
            Some(Answered { line, is_who }) = running.next() => {
                has_replied = true;
                // The protocol has no way to subscribe. A client that asks `who` and stays is taken to be waiting.
                if is_who && hello.notifies {
                    listener.get_or_insert_with(|| host.listen());
                }
                line
            }
            request = lines.next(), if is_connected && running.len() < max_running => {
                if hello.notifies && !is_subscribed {
                    is_subscribed = true;
                    events = notifications(&host).fuse();
                }
                match request {
                    Ok(request) => running.push(answer(&host, envelope, request, local)),
                    Err(_) => can_read = false,
                }
                continue;
            }
            Some(event) = events.next(), if is_connected && has_replied => event.to_line(),
            else => return Ok(()),
        };
        if can_write {
            let written = timeout(WRITE_TIMEOUT, writer.write_all(line.as_bytes())).await;
            can_write = matches!(written, Ok(Ok(())));
        }
    }
}

struct Answered {
    line: String,
    is_who: bool,
}

/// Answers one request line, which came in at this machine's address `local`.
async fn answer(host: &Host, envelope: Envelope, line: Bytes, local: SocketAddr) -> Answered {
    let (id, request) = Request::parse(envelope, &line);
    let Request { action, agent, token, args } = match request {
        Ok(request) => request,
        Err(failure) => return Answered { line: Reply::new(Err(failure)).to_line(&id), is_who: false },
    };
    let mut context = Context::new(agent.as_deref().unwrap_or("anonymous"), CALL_TIMEOUT);
    context.grants = Grants::Network;
    context.local_ip = local.ip().to_canonical();
    if let SocketAddr::V6(local) = local {
        context.local_scope_id = local.scope_id();
    }
    let reply = host.call(&action, &args, token.as_ref(), context).await;
    Answered { line: reply.to_line(&id), is_who: action == common::WHO }
}

/// Returns the device's events, and an event for each change of its holder.
fn notifications(host: &Arc<Host>) -> Events {
    let holder_in = |event: &Event| event.fields.get("holder").cloned();
    let start = (host.clone(), host.changes(), holder_in(&host.holder_event()));
    let holder_changes = stream::unfold(start, move |(host, mut changes, last_holder)| async move {
        loop {
            changes.changed().await.ok()?;
            let event = host.holder_event();
            let holder = holder_in(&event);
            if holder != last_holder {
                return Some((event, (host, changes, holder)));
            }
        }
    });
    stream::select(follow(host.events()), holder_changes).boxed()
}
