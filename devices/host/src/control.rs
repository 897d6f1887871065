//! The socket and the lines of a control connection.
//!
//! A device needs these to serve requests and to join a stream. They are public so that other clients keep the same
//! limits and socket options. A maker has no need to call them.

use std::io;

use bmahs_protocol::{Address, MAX_LINE, Malformed};
use futures_util::StreamExt;
use tokio::{io::AsyncRead, net::TcpStream};
use tokio_util::{
    bytes::{Bytes, BytesMut},
    codec::{AnyDelimiterCodec, AnyDelimiterCodecError, FramedRead},
};

use crate::{Input, port};

/// Most requests and replies are shorter than this. The buffer grows for a longer line.
const USUAL_LINE: usize = 1024;

/// Connects to a device's control port.
pub async fn connect(address: &Address) -> io::Result<TcpStream> {
    let stream = match address {
        Address::Ip(socket) => TcpStream::connect(socket).await?,
        Address::Name(host, port) => TcpStream::connect((&**host, *port)).await?,
    };
    port::tune(&stream)?;
    Ok(stream)
}

/// Reads the lines of a control connection, and skips the blank ones.
pub struct Lines<R = Box<Input<'static>>>(FramedRead<R, AnyDelimiterCodec>);

impl<R: AsyncRead + Unpin> Lines<R> {
    pub fn new(reader: R) -> Self {
        let codec = AnyDelimiterCodec::new_with_max_length(b"\n".into(), Vec::new(), MAX_LINE);
        Self(FramedRead::with_capacity(reader, codec, 0))
    }

    /// Returns the next line. An error means that the connection has ended, and says why.
    pub async fn next(&mut self) -> Result<Bytes, Malformed> {
        loop {
            // A peer that floods us must not keep the thread from everyone else.
            tokio::task::coop::consume_budget().await;
            // A connection mostly waits, and must not hold the room that its longest line once needed.
            if self.0.read_buffer().is_empty() {
                *self.0.read_buffer_mut() = BytesMut::with_capacity(USUAL_LINE);
            }
            let line = match self.0.next().await {
                Some(Ok(line)) => line,
                Some(Err(AnyDelimiterCodecError::Io(error))) => {
                    return Err(Malformed(format!("the connection broke: {error}")));
                }
                Some(Err(_)) => return Err(Malformed::new("it sent a line of over 1 MiB")),
                None => return Err(Malformed::new("it closed the connection")),
            };
            if !line.trim_ascii().is_empty() {
                return Ok(line);
            }
        }
    }
}
