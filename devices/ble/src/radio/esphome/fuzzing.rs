//! Lets the fuzzer play a proxy, without a socket.

use bytes::BytesMut;
use tokio::sync::broadcast;
use tokio_util::codec::Decoder;

use super::{
    codec::{Codec, Handshake},
    links::Expected,
    messages::{DeviceInfo, Frame, id},
    node::NodeInfo,
    outbox::Outbox,
    settings::ProxyKey,
    subscriber::Subscriber,
};
use crate::{clock::Time, radio::Report};

/// No message has this id, so here it stands for the passing of time.
const TICK_ID: u16 = 0;
/// The client keeps trying to use the peripheral with this address.
const PERIPHERAL: u64 = 1;

/// Decodes bytes that arrive in pieces of this size, in plaintext or as a handshake. Returns the ids and bodies up to
/// the first fault.
pub fn frames(bytes: &[u8], piece_size: usize, is_handshake: bool) -> Vec<(u16, Vec<u8>)> {
    let mut codec = if is_handshake { Codec::Handshake } else { Codec::Plaintext };
    let mut input = BytesMut::new();
    let mut frames = Vec::new();
    for piece in bytes.chunks(piece_size) {
        input.extend_from_slice(piece);
        while let Some(decoded) = codec.decode(&mut input).transpose() {
            let Ok(frame) = decoded else { return frames };
            frames.push((frame.id, frame.body.to_vec()));
        }
    }
    frames
}

/// Returns true if the bytes complete a Noise handshake.
pub fn completes_handshake(answer: &[u8]) -> bool {
    Handshake::begin(&ProxyKey([1; 32])).is_ok_and(|(handshake, _)| handshake.finish(answer).is_ok())
}

/// Gives the messages to a subscriber that connects and makes requests meanwhile, and returns its reports. The first
/// message is the node's device information.
pub fn converse(messages: Vec<(u16, Vec<u8>)>) -> Option<Vec<Report>> {
    let mut frames = messages.into_iter().map(|(id, body)| Frame { id, body: body.into() });
    let node = NodeInfo::new(&frames.next()?.decode::<DeviceInfo>().ok()?).ok()?;
    let (outbox, mut outgoing) = Outbox::new();
    let mut subscriber = Subscriber::new(node, false, outbox, Time::from(0));
    let mut receiver = subscriber.listen().ok()?;
    let mut reports = Vec::new();
    let mut requests =
        [Expected(id::SERVICES_DONE, 0), Expected(id::VALUE, 3), Expected(id::PAIRED, 0)].into_iter().cycle();
    let mut pending = None;
    for (step, frame) in (0..).zip(frames) {
        let now = Time::from(100 * step);
        if pending.is_none() {
            let Subscriber { links, outbox, .. } = &mut subscriber;
            pending = match links.find(PERIPHERAL) {
                Some(link) => links.request(link, Frame::empty(id::READ), requests.next()?, outbox).ok(),
                None => links.connect(PERIPHERAL, 0, broadcast::Sender::new(1), now, outbox).ok().map(|made| made.1),
            };
        }
        match frame.id {
            TICK_ID => subscriber.tick(),
            _ => subscriber.receive(frame, now),
        }
        pending.take_if(|reply| !matches!(reply.try_recv(), Err(tokio::sync::oneshot::error::TryRecvError::Empty)));
        while outgoing.try_recv().is_ok() {}
        while let Ok(report) = receiver.try_recv() {
            reports.push(report);
        }
    }
    Some(reports)
}
