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
const MAX_HANDSHAKES: usize = 16;
/// The protocol has no heartbeat. With these probes, a quiet connection whose peer has lost power breaks in 30 s.
const KEEPALIVE: TcpKeepalive =
    TcpKeepalive::new().with_time(Duration::from_secs(15)).with_interval(Duration::from_secs(5)).with_retries(3);
/// Linux would otherwise accept megabytes for a slow reader, and the writer could not tell how much had arrived.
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

pub(crate) fn open(at: SocketAddr) -> Result<(Address, TcpListener), Failure> {
    let listen = || {
        let listener = std::net::TcpListener::bind(at)?;
        listener.set_nonblocking(true)?;
        // The scope id is left out, since it names an interface only on this machine.
        let told = SocketAddr::new(at.ip(), listener.local_addr()?.port());
        io::Result::Ok((Address::from(told), TcpListener::from_std(listener)?))
    };
    listen().map_err(|error| Failure::new(Code::Busy, format!("No port can be opened for the stream: {error}.")))
}

/// The next connection that shows the token. Handshakes overlap, so that a silent one keeps nobody out.
pub(crate) async fn admit(listener: &TcpListener, token: &Token) -> Option<TcpStream> {
    let expected = token.handshake().ok()?;
    let shake = async |mut stream: TcpStream| {
        let mut shown = vec![stream.read_u8().await.ok()?];
        shown.resize(usize::from(shown[0]) + 1, 0);
        stream.read_exact(&mut shown[1..]).await.ok()?;
        let accepted = shown == expected;
        stream.write_u8(if accepted { FrameHeader::ACCEPTED } else { 1 }).await.ok()?;
        accepted.then_some(stream)
    };
    let mut handshakes = FuturesUnordered::new();
    loop {
        tokio::select! {
            accepted = listener.accept(), if handshakes.len() < MAX_HANDSHAKES => {
                handshakes.push(timeout(HANDSHAKE_TIMEOUT, shake(accepted.ok()?.0)));
            }
            Some(shaken) = handshakes.next() => if let Ok(Some(viewer)) = shaken {
                return Some(viewer);
            },
        }
    }
}
