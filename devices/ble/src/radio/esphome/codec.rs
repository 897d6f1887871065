//! Frames on the wire, in plaintext or inside Noise.

use std::sync::Arc;

use bytes::{Buf, BufMut, Bytes, BytesMut};
use prost::encoding::{decode_varint, encode_varint};
use snow::{HandshakeState, StatelessTransportState};
use tokio_util::codec::{Decoder, Encoder};

use super::{error::ProxyError, messages::Frame, settings::ProxyKey};

/// A node itself takes no longer frame, and sends none near as long.
const MAX_FRAME_BYTES: usize = 32_768;
/// This is the marker and two varints of 32 bits.
const MAX_PLAINTEXT_HEADER: usize = 11;
const PLAINTEXT_MARKER: u8 = 0;
const NOISE_MARKER: u8 = 1;
pub const NOISE_PROTOCOL: &str = "Noise_NNpsk0_25519_ChaChaPoly_SHA256";
pub const NOISE_PROLOGUE: &[u8] = b"NoiseAPIInit\0\0";
pub const NOISE_TAG_BYTES: usize = 16;
pub const HANDSHAKE_BYTES: usize = 48;

/// A codec serves one direction of a connection, since each direction counts its own nonces.
#[derive(Clone)]
pub enum Codec {
    Plaintext,
    /// The keys are not agreed yet. A frame has no id, and its body goes as it is.
    Handshake,
    Noise {
        keys: Arc<StatelessTransportState>,
        nonce: u64,
    },
}

/// This is the client's side of the Noise handshake.
pub struct Handshake(HandshakeState);

impl Handshake {
    /// Returns the handshake, and the frames with which it opens.
    pub fn begin(key: &ProxyKey) -> Result<(Self, [Frame; 2]), ProxyError> {
        let builder = snow::Builder::new(NOISE_PROTOCOL.parse()?);
        let mut state = builder.prologue(NOISE_PROLOGUE)?.psk(0, &key.0)?.build_initiator()?;
        // A first byte of zero says that nothing is wrong.
        let mut body = vec![0; 1 + HANDSHAKE_BYTES];
        state.write_message(&[], &mut body[1..])?;
        Ok((Self(state), [Frame::empty(0), Frame { id: 0, body: body.into() }]))
    }

    /// Takes the node's answer, and returns the codec for all that follows.
    pub fn finish(mut self, answer: &[u8]) -> Result<Codec, ProxyError> {
        match answer {
            [0, message @ ..] => self.0.read_message(message, &mut []).map_err(|_| ProxyError::WrongKey)?,
            [_, reason @ ..] if reason == b"Handshake MAC failure" => return Err(ProxyError::WrongKey),
            _ => return Err(ProxyError::Protocol("it refused the Noise handshake".into())),
        };
        Ok(Codec::Noise { keys: Arc::new(self.0.into_stateless_transport_mode()?), nonce: 0 })
    }
}

impl Decoder for Codec {
    type Item = Frame;
    type Error = ProxyError;

    fn decode(&mut self, input: &mut BytesMut) -> Result<Option<Frame>, ProxyError> {
        let Some(&marker) = input.first() else { return Ok(None) };
        match (self, marker) {
            (Self::Plaintext, PLAINTEXT_MARKER) => take_plaintext(input),
            (Self::Plaintext, NOISE_MARKER) => Err(ProxyError::KeyNeeded),
            (Self::Handshake, PLAINTEXT_MARKER) => Err(ProxyError::NotEncrypted),
            (Self::Handshake, NOISE_MARKER) => Ok(take_noise(input)?.map(|body| Frame { id: 0, body })),
            (Self::Noise { keys, nonce }, NOISE_MARKER) => {
                let Some(sealed) = take_noise(input)? else { return Ok(None) };
                let mut opened = vec![0; sealed.len()];
                let length = keys.read_message(*nonce, &sealed, &mut opened)?;
                *nonce += 1;
                opened.truncate(length);
                let mut body = Bytes::from(opened);
                // The id is followed by a length, which only repeats what the frame has said.
                match (body.try_get_u16(), body.try_get_u16()) {
                    (Ok(id), Ok(_)) => Ok(Some(Frame { id, body })),
                    _ => Err(malformed()),
                }
            }
            _ => Err(malformed()),
        }
    }
}

impl Encoder<Frame> for Codec {
    type Error = ProxyError;

    fn encode(&mut self, frame: Frame, output: &mut BytesMut) -> Result<(), ProxyError> {
        check_length(frame.body.len() as u64)?;
        match self {
            Self::Plaintext => {
                output.put_u8(PLAINTEXT_MARKER);
                encode_varint(frame.body.len() as u64, output);
                encode_varint(frame.id.into(), output);
                output.put(frame.body);
            }
            Self::Handshake => put_noise(&frame.body, output),
            Self::Noise { keys, nonce } => {
                let length = frame.body.len() as u16;
                let opened = [&frame.id.to_be_bytes()[..], &length.to_be_bytes(), &frame.body].concat();
                let mut sealed = vec![0; opened.len() + NOISE_TAG_BYTES];
                keys.write_message(*nonce, &opened, &mut sealed)?;
                *nonce += 1;
                put_noise(&sealed, output);
            }
        }
        Ok(())
    }
}

fn take_plaintext(input: &mut BytesMut) -> Result<Option<Frame>, ProxyError> {
    let mut rest = &input[1..];
    let (Ok(length), Ok(id)) = (decode_varint(&mut rest), decode_varint(&mut rest)) else {
        return if input.len() < MAX_PLAINTEXT_HEADER { Ok(None) } else { Err(malformed()) };
    };
    let length = check_length(length)?;
    let id = u16::try_from(id).map_err(|_| malformed())?;
    let header_length = input.len() - rest.len();
    if header_length > MAX_PLAINTEXT_HEADER {
        return Err(malformed());
    }
    Ok(take_body(input, header_length, length).map(|body| Frame { id, body }))
}

fn take_noise(input: &mut BytesMut) -> Result<Option<Bytes>, ProxyError> {
    let [_, high, low, ..] = input[..] else { return Ok(None) };
    let length = check_length(u16::from_be_bytes([high, low]).into())?;
    Ok(take_body(input, 3, length))
}

/// Takes a frame out of `input` if all of it has come, and returns its body.
fn take_body(input: &mut BytesMut, header_length: usize, length: usize) -> Option<Bytes> {
    if input.len() < header_length + length {
        return None;
    }
    input.advance(header_length);
    Some(input.split_to(length).freeze())
}

pub fn put_noise(body: &[u8], output: &mut BytesMut) {
    output.put_u8(NOISE_MARKER);
    output.put_u16(body.len() as u16);
    output.put(body);
}

fn check_length(length: u64) -> Result<usize, ProxyError> {
    if length > MAX_FRAME_BYTES as u64 {
        return Err(ProxyError::Protocol(format!("a message of {length} bytes")));
    }
    Ok(length as usize)
}

fn malformed() -> ProxyError {
    ProxyError::Protocol("a malformed frame".into())
}
