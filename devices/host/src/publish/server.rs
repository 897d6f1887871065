//! The device's end of control connections.

use std::{io, sync::Arc, time::Duration};

use bmahs_protocol::{Envelope, Event, Fields, Hello, Reply, Request, common};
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
use tokio_util::sync::CancellationToken;

use crate::{Context, Events, Grants, Host, client::Lines, follow, lan::Lan};

const MAX_CONNECTIONS: usize = 256;
const MAX_PIPELINED: usize = 64;
/// The protocol carries no deadline, so a device is told the one that clients use by default.
const CALL_TIMEOUT: Duration = Duration::from_secs(30);
const WRITE_TIMEOUT: Duration = Duration::from_secs(10);

/// With a `lan`, the listener is bound to every address so that it follows changes, and serves only neighbours.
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
                    let peer = peer.ip().to_canonical();
                    if lan.as_ref().map(|lan| lan.borrow()).is_none_or(|lan| lan.is_own(peer) || lan.is_neighbour(peer)) {
                        connections.spawn(converse(host.clone(), stream));
                    }
                }
                // Probably out of descriptors, which retrying at once would not mend.
                Err(_) => tokio::time::sleep(Duration::from_millis(50)).await,
            },
        }
    }
}

async fn converse(host: Arc<Host>, stream: TcpStream) -> io::Result<()> {
    stream.set_nodelay(true)?;
    // The protocol has no heartbeat, and clients that vanish would use up the connections.
    SockRef::from(&stream).set_tcp_keepalive(&TcpKeepalive::new().with_time(Duration::from_secs(120)))?;
    let local = stream.local_addr()?;
    let local_scope_id = match local {
        std::net::SocketAddr::V4(_) => 0,
        std::net::SocketAddr::V6(local) => local.scope_id(),
    };
    let (reader, mut writer) = stream.into_split();

    let hello =
        Hello { control: Some((std::net::SocketAddr::from((local.ip(), local.port()))).into()), ..host.hello() };
    let envelope = hello.dialect.envelope();
    let event = Fields::from_iter([("event".to_owned(), host.transition().name(hello.dialect).into())]);
    writer.write_all(hello.to_line(event).as_bytes()).await?;

    let answer = async |line: tokio_util::bytes::Bytes| {
        let (id, request) = Request::parse(envelope, &line);
        let is_who = request.as_ref().is_ok_and(|request| request.action == common::WHO);
        let reply = match request {
            Ok(Request { action, agent, token, args }) => {
                let context = Context::new(agent.as_deref().unwrap_or("anonymous"), CALL_TIMEOUT);
                let context =
                    Context { grants: Grants::Network, local_ip: local.ip().to_canonical(), local_scope_id, ..context };
                host.call(&action, &args, token.as_ref(), context).await
            }
            Err(failure) => Reply::new(Err(failure)),
        };
        (reply.to_line(&id), is_who)
    };
    let room = if envelope == Envelope::Flat { 1 } else { MAX_PIPELINED };
    let (mut lines, mut running) = (Lines::new(reader), FuturesUnordered::new());
    // A disconnect changes nothing, so requests that have started run to their end.
    let (mut reading, mut writing) = (true, true);
    // The Python gateway takes the first line after its request for the reply, so events wait until that is sent.
    let (mut events, mut has_asked, mut has_replied) = (stream::empty().boxed().fuse(), false, false);
    let mut listener = None;
    loop {
        let line: String = tokio::select! {
            biased;
            Some((reply, is_who)) = running.next() => {
                has_replied = true;
                // The protocol has no way to subscribe. A client that asks `who` and stays is taken to be waiting.
                if is_who && hello.notifies {
                    listener.get_or_insert_with(|| host.listen());
                }
                reply
            }
            line = lines.next(), if reading && writing && running.len() < room => {
                if hello.notifies && !std::mem::replace(&mut has_asked, true) {
                    events = notifications(&host).fuse();
                }
                match line {
                    Ok(line) => running.push(answer(line)),
                    Err(_) => reading = false,
                }
                continue;
            }
            Some(event) = events.next(), if reading && writing && has_replied => event.to_line(),
            else => return Ok(()),
        };
        writing = writing && matches!(timeout(WRITE_TIMEOUT, writer.write_all(line.as_bytes())).await, Ok(Ok(())));
    }
}

/// The device's events, and each change of its holder.
fn notifications(host: &Arc<Host>) -> Events {
    let holder = |event: &Event| event.fields.get("holder").cloned();
    let start = (host.clone(), host.changes(), holder(&host.holder_event()));
    let holders = stream::unfold(start, move |(host, mut changes, last)| async move {
        loop {
            changes.changed().await.ok()?;
            let event = host.holder_event();
            let now = holder(&event);
            if now != last {
                return Some((event, (host, changes, now)));
            }
        }
    });
    stream::select(follow(host.events()), holders).boxed()
}
