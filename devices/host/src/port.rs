//! The ports that screen and media streams use, from both ends.

use std::{io, net::SocketAddr, time::Duration};

use bmahs_protocol::{Address, Code, Failure, FrameHeader, Token};
use futures_util::{StreamExt, stream::FuturesUnordered};
use socket2::{SockRef, TcpKeepalive};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{TcpListener, TcpStream},
    time::timeout,
};

const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(5);
const HANDSHAKE_REFUSED: u8 = 1;
const MAX_HANDSHAKES: usize = 16;
/// The protocol has no heartbeat. With these probes, a quiet connection whose peer has lost power breaks in 30 s.
#[cfg(not(windows))]
const KEEPALIVE: TcpKeepalive =
    TcpKeepalive::new().with_time(Duration::from_secs(15)).with_interval(Duration::from_secs(5)).with_retries(3);
/// Windows sends ten probes, and not every version lets that be changed.
#[cfg(windows)]
const KEEPALIVE: TcpKeepalive =
    TcpKeepalive::new().with_time(Duration::from_secs(15)).with_interval(Duration::from_millis(1500));
/// Without this limit Linux accepts megabytes for a slow reader, and the writer cannot tell how much had arrived.
#[cfg(target_os = "linux")]
const MAX_UNSENT: u32 = 128 << 10;

/// Connects to a stream that a device has opened, showing `token` if that stream wants one.
pub async fn dial_stream(address: SocketAddr, token: Option<&Token>) -> io::Result<TcpStream> {
    let dialling = async {
        let mut stream = TcpStream::connect(address).await?;
        tune(&stream)?;
        if let Some(token) = token {
            stream.write_all(&token.handshake().map_err(io::Error::other)?).await?;
            if stream.read_u8().await.ok() != Some(FrameHeader::ACCEPTED) {
                return Err(io::Error::other("the device refused the stream"));
            }
        }
        Ok(stream)
    };
    timeout(HANDSHAKE_TIMEOUT, dialling).await.unwrap_or_else(|_| Err(io::Error::other("the stream did not answer")))
}

/// Sets the options of a stream's socket, or of a control connection's.
pub(crate) fn tune(stream: &TcpStream) -> io::Result<()> {
    stream.set_nodelay(true)?;
    #[cfg(target_os = "linux")]
    SockRef::from(stream).set_tcp_notsent_lowat(MAX_UNSENT)?;
    SockRef::from(stream).set_tcp_keepalive(&KEEPALIVE)
}

/// Listens on a free port, and returns the address to give to the caller.
pub(crate) fn open(at: SocketAddr) -> Result<(Address, TcpListener), Failure> {
    let listen = || {
        let listener = std::net::TcpListener::bind(at)?;
        listener.set_nonblocking(true)?;
        // The scope id is left out, since it names an interface only on this machine.
        let public = SocketAddr::new(at.ip(), listener.local_addr()?.port());
        io::Result::Ok((Address::from(public), TcpListener::from_std(listener)?))
    };
    listen().map_err(|error| Failure::new(Code::Busy, format!("No port can be opened for the stream: {error}.")))
}

/// Returns the next connection that shows the token. Handshakes overlap, so that a silent one keeps nobody out.
pub(crate) async fn accept_with_token(listener: &TcpListener, token: &Token) -> Option<TcpStream> {
    let expected = token.handshake().ok()?;
    let mut handshakes = FuturesUnordered::new();
    loop {
        tokio::select! {
            accepted = listener.accept(), if handshakes.len() < MAX_HANDSHAKES => {
                let (stream, _) = accepted.ok()?;
                handshakes.push(timeout(HANDSHAKE_TIMEOUT, check_handshake(stream, &expected)));
            }
            Some(checked) = handshakes.next() => {
                if let Ok(Some(stream)) = checked {
                    return Some(stream);
                }
            }
        }
    }
}

/// Reads a length byte and a token, and answers. Returns the stream if they are as `expected`.
async fn check_handshake(mut stream: TcpStream, expected: &[u8]) -> Option<TcpStream> {
    let length = stream.read_u8().await.ok()?;
    let mut received = vec![0; 1 + usize::from(length)];
    received[0] = length;
    stream.read_exact(&mut received[1..]).await.ok()?;
    let is_accepted = received == expected;
    stream.write_u8(if is_accepted { FrameHeader::ACCEPTED } else { HANDSHAKE_REFUSED }).await.ok()?;
    is_accepted.then_some(stream)
}
