//! TCP and multicast in memory, with delays, partitions and peers that vanish.

use std::{
    io::{self, ErrorKind},
    net::{Ipv4Addr, SocketAddr},
    pin::Pin,
    sync::{Arc, LazyLock},
    task::{Context, Poll},
    time::Duration,
};

use bmahs_device::lan::{Interface, Lan};
use bmahs_gateway::Gateway;
use bmahs_gateway::client::{Socket, Writer};
use bmahs_protocol::{Address, Datagram};
use serde_json::Value;
use tokio::{
    io::{AsyncBufReadExt, AsyncWrite, AsyncWriteExt, BufReader, DuplexStream, duplex},
    sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel},
    time::{Instant, sleep, sleep_until},
};

use crate::{
    device::{self, Power},
    judge, trouble,
    world::{Connection, Request, chance, millis, now, world},
};

const WINDOW: usize = 1 << 16;
const RETRANSMIT: Duration = Duration::from_millis(400);

/// What a device does to a connection.
#[derive(Clone)]
pub enum Down {
    Bytes(Vec<u8>),
    Close,
}

/// The gateway's writing end of a connection.
struct Outlet(usize, DuplexStream);

/// The control port of a host on the gateway's network, whose range is one kept for documentation.
pub fn address(host: u8) -> SocketAddr {
    (Ipv4Addr::new(192, 0, 2, host), 9527).into()
}

pub fn multicast(gateway: &Arc<Gateway>, from: SocketAddr, datagram: Datagram) {
    static LAN: LazyLock<Lan> = LazyLock::new(|| {
        let nets = vec!["192.0.2.1/24".parse().unwrap()];
        Lan { interfaces: vec![Interface { index: 2, name: "eth0".into(), nets, is_lan: true }] }
    });
    gateway.hear(&datagram, from, &LAN);
}

pub fn datagram(message: &Value) -> Datagram {
    Datagram::parse(message.to_string().as_bytes()).unwrap()
}

pub async fn connect(to: &Address) -> io::Result<Socket> {
    let peer = to.socket().filter(|peer| (2..=254).any(|host| address(host).ip() == peer.ip()));
    promise!(11, peer.is_some(), "{to} was dialled");
    let peer = peer.unwrap();
    let unit = loop {
        sleep(millis(1..8)).await;
        let there = world().units.iter().enumerate().find_map(|(index, unit)| {
            (unit.address == peer && unit.power != Power::Off && !unit.is_cut).then_some((index, unit.power))
        });
        match there {
            Some((unit, Power::On)) => break unit,
            Some(_) => return Err(ErrorKind::ConnectionRefused.into()),
            None if chance(15) => return Err(ErrorKind::HostUnreachable.into()),
            None => sleep(Duration::from_secs(1)).await,
        }
    };
    let ((writer, from_gateway), (to_gateway, reader)) = (duplex(WINDOW), duplex(WINDOW));
    let ((up, arriving), (down, leaving)) = (unbounded_channel(), unbounded_channel());
    let world = &mut *world();
    let (number, epoch) = (world.connections.len(), world.units[unit].epoch);
    tell!("connection {number} to {}", world.units[unit]);
    for greeting in world.units[unit].greeting() {
        let _ = down.send(greeting);
    }
    let (opened, kept) = (now(), Some(down.clone()));
    world.connections.push(Connection {
        unit,
        address: peer,
        epoch,
        actions: world.units[unit].actions.clone(),
        max_level: world.units[unit].max_level,
        opened,
        closed: None,
        discards: false,
        down: kept,
    });
    tokio::spawn(overhear(number, from_gateway, up));
    tokio::spawn(carry_up(number, arriving, down));
    tokio::spawn(carry_down(number, leaving, to_gateway));
    Ok(Socket { peer, reader: Box::new(reader), writer: Box::new(Outlet(number, writer)) })
}

impl Writer for Outlet {
    fn discard_on_close(&self) {
        world().connections[self.0].discards = true;
    }
}

impl AsyncWrite for Outlet {
    fn poll_write(mut self: Pin<&mut Self>, context: &mut Context, bytes: &[u8]) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.1).poll_write(context, bytes)
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.1).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.1).poll_shutdown(context)
    }
}

/// Notes each request at the moment when it is written.
async fn overhear(connection: usize, from_gateway: DuplexStream, up: UnboundedSender<(usize, Instant)>) {
    let mut lines = BufReader::new(from_gateway).lines();
    while let Ok(Some(line)) = lines.next_line().await {
        tell!("connection {connection} > {line}");
        let world = &mut *world();
        let unit = world.connections[connection].unit;
        let mut message: Value = serde_json::from_str(&line).unwrap();
        let take = |from: &mut Value, key| from.as_object_mut().unwrap().shift_remove(key).unwrap_or_default();
        let text = |value: Value| value.as_str().map(str::to_owned);
        let (id, action, mut args) = match world.units[unit].is_flat {
            true => (Value::Null, take(&mut message, "action"), message),
            false => (take(&mut message, "id"), take(&mut message, "method"), take(&mut message, "params")),
        };
        let (action, agent) = (text(action).unwrap(), text(take(&mut args, "agent")).unwrap());
        let token = text(take(&mut args, "token"));
        let request = Request { connection, unit, sent: now(), id, action, agent, token, args, verdict: None };
        judge::request(world, &request);
        trouble::ambush(world, unit);
        let _ = up.send((world.requests.len(), Instant::now() + world.units[unit].latency()));
        world.requests.push(request);
    }
    tell!("connection {connection} is closed");
    let connection = &mut world().connections[connection];
    (connection.closed, connection.down) = (Some(now()), None);
}

/// What was written before the gateway closed its end still arrives, as it does over TCP.
async fn carry_up(connection: usize, mut arriving: UnboundedReceiver<(usize, Instant)>, down: UnboundedSender<Down>) {
    while let Some((request, due)) = arriving.recv().await {
        sleep_until(due).await;
        if !passes(connection).await || !is_remembered(connection) {
            break;
        }
        judge::arrival(&world(), request);
        let (answer, down) = (device::answer(&mut world(), request), down.clone());
        let answering = async move {
            for (pause, step) in answer {
                sleep(pause).await;
                if is_remembered(connection) {
                    let _ = down.send(step);
                }
            }
        };
        let is_flat = world().requests[request].id.is_null();
        if is_flat { answering.await } else { drop(tokio::spawn(answering)) }
    }
    let _ = down.send(Down::Close);
}

async fn carry_down(connection: usize, mut leaving: UnboundedReceiver<Down>, mut to_gateway: DuplexStream) {
    let unit = world().connections[connection].unit;
    while let Some(step) = leaving.recv().await {
        let latency = world().units[unit].latency();
        sleep(latency).await;
        if !passes(connection).await {
            return;
        }
        let Down::Bytes(bytes) = step else { return tell!("connection {connection} is closed by the device") };
        tell!("connection {connection} < {:.150}", String::from_utf8_lossy(&bytes[..bytes.len().min(150)]).trim());
        // A line may come in two segments.
        let (head, tail) = bytes.split_at(if chance(10) { fastrand::usize(..bytes.len()) } else { 0 });
        if !head.is_empty() {
            let _ = to_gateway.write_all(head).await;
            sleep(millis(1..5)).await;
        }
        let _ = to_gateway.write_all(tail).await;
    }
}

/// Waits until a packet finds a host at the connection's address, unless the gateway's kernel gives up first.
async fn passes(connection: usize) -> bool {
    let finds_a_host = || {
        let world = world();
        let address = world.connections[connection].address;
        world.units.iter().any(|unit| unit.address == address && unit.power != Power::Off && !unit.is_cut)
    };
    while !finds_a_host() {
        sleep(RETRANSMIT).await;
        let Connection { closed, discards, .. } = world().connections[connection];
        if closed.is_some_and(|closed| discards || now() > closed + Duration::from_secs(30)) {
            return false;
        }
    }
    true
}

/// Whether the device still has the connection. If not, whoever has its address answers with a reset.
fn is_remembered(connection: usize) -> bool {
    let world = world();
    let Connection { unit, epoch, .. } = world.connections[connection];
    world.units[unit].epoch == epoch
}
