//! Lets the fuzzer play a proxy, without a socket.

use bytes::BytesMut;
use tokio::sync::broadcast;
use tokio_util::codec::Decoder;

use super::{
    codec::{Codec, HANDSHAKE_BYTES, Handshake, NOISE_PROLOGUE, NOISE_PROTOCOL, NOISE_TAG_BYTES, put_noise},
    error::ProxyError,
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
const KEY: ProxyKey = ProxyKey([1; 32]);

/// This is a node that has completed a Noise handshake with a client.
pub struct NoiseNode {
    keys: snow::StatelessTransportState,
    client: Codec,
}

impl Default for NoiseNode {
    fn default() -> Self {
        Self::shake_hands().expect("both sides have the same key")
    }
}

impl NoiseNode {
    fn shake_hands() -> Result<Self, ProxyError> {
        let (client, [_, opening]) = Handshake::begin(&KEY)?;
        let builder = snow::Builder::new(NOISE_PROTOCOL.parse()?);
        let mut node = builder.prologue(NOISE_PROLOGUE)?.psk(0, &KEY.0)?.build_responder()?;
        node.read_message(&opening.body[1..], &mut [])?;
        let mut answer = [0; 1 + HANDSHAKE_BYTES];
        node.write_message(&[], &mut answer[1..])?;
        Ok(Self { client: client.finish(&answer)?, keys: node.into_stateless_transport_mode()? })
    }

    /// Returns the frame in which the node sends that content, if it has sent `number` frames before.
    pub fn seal(&self, number: u64, content: &[u8]) -> Vec<u8> {
        let mut sealed = vec![0; content.len() + NOISE_TAG_BYTES];
        self.keys.write_message(number, content, &mut sealed).expect("the content fits in a frame");
        let mut frame = BytesMut::new();
        put_noise(&sealed, &mut frame);
        frame.into()
    }

    /// Does what [`frames`] does, for the bytes that follow the handshake.
    pub fn frames(&self, bytes: &[u8], piece_size: usize) -> Vec<(u16, Vec<u8>)> {
        decode(self.client.clone(), bytes, piece_size)
    }
}

/// Decodes bytes that arrive in pieces of this size, in plaintext or as a handshake. Returns the ids and bodies up to
/// the first fault.
pub fn frames(bytes: &[u8], piece_size: usize, is_handshake: bool) -> Vec<(u16, Vec<u8>)> {
    decode(if is_handshake { Codec::Handshake } else { Codec::Plaintext }, bytes, piece_size)
}

fn decode(mut codec: Codec, bytes: &[u8], piece_size: usize) -> Vec<(u16, Vec<u8>)> {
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
    Handshake::begin(&KEY).is_ok_and(|(handshake, _)| handshake.finish(answer).is_ok())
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
        let now = Time::from(1000 * step);
        if pending.is_none() {
            let Subscriber { links, outbox, .. } = &mut subscriber;
            pending = match links.find(PERIPHERAL) {
                Some(link) => links.request(link, Frame::empty(id::READ), requests.next()?, outbox).ok(),
                None => links.connect(PERIPHERAL, 0, broadcast::Sender::new(1), now, outbox).ok().map(|made| made.1),
            };
        }
        match frame.id {
            TICK_ID => {
                subscriber.tick(now);
                subscriber.measure_delay(now);
            }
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
