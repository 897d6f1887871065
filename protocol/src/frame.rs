//! The screen stream: a token handshake, then frames.

use crate::{Malformed, Token};

pub const MAX_FRAME: u32 = 32 << 20;

/// The ten bytes before each frame.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct FrameHeader {
    pub length: u32,
    pub width: u16,
    pub height: u16,
    pub codec: Codec,
    pub key_frame: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Codec(pub u8);

impl Codec {
    pub const JPEG: Self = Self(1);
    pub const H264: Self = Self(2);
}

impl FrameHeader {
    pub const LEN: usize = 10;
    /// The device's answer to a good handshake.
    pub const ACCEPTED: u8 = 0;

    pub fn parse(bytes: [u8; Self::LEN]) -> Result<Self, Malformed> {
        let [l0, l1, l2, l3, w0, w1, h0, h1, codec, flags] = bytes;
        let length = u32::from_be_bytes([l0, l1, l2, l3]);
        if length > MAX_FRAME {
            return Err(Malformed(format!("its frame has {length} bytes; the limit is 32 MiB")));
        }
        let width = u16::from_be_bytes([w0, w1]);
        let height = u16::from_be_bytes([h0, h1]);
        Ok(Self { length, width, height, codec: Codec(codec), key_frame: flags & 1 != 0 })
    }

    pub fn to_bytes(self) -> [u8; Self::LEN] {
        let [l0, l1, l2, l3] = self.length.to_be_bytes();
        let [w0, w1] = self.width.to_be_bytes();
        let [h0, h1] = self.height.to_be_bytes();
        [l0, l1, l2, l3, w0, w1, h0, h1, self.codec.0, self.key_frame.into()]
    }
}

/// Converts the coordinate `at` from a picture that is `from` pixels across to one that is `to` pixels across.
/// Returns `None` if it lies outside the picture.
pub fn rescale(at: u64, from: u32, to: u32) -> Option<u64> {
    if at >= u64::from(from) {
        return None;
    }
    // The pixel's centre is what is scaled, so that neither edge is favoured.
    Some((2 * at + 1) * u64::from(to) / (2 * u64::from(from)))
}

impl Token {
    /// Returns what a client sends first on a screen stream: a length byte, then the token.
    pub fn handshake(&self) -> Result<Vec<u8>, Malformed> {
        let length = u8::try_from(self.expose().len()).map_err(|_| Malformed::new("its token is over 255 bytes"))?;
        Ok([&[length], self.expose().as_bytes()].concat())
    }
}
