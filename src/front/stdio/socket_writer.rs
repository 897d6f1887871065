//! Writing to a Unix socket, without being woken each time that the other end has read.

use std::{
    io::{self, Write},
    os::unix::net::UnixStream,
    pin::Pin,
    task::{Context, Poll},
};

use tokio::io::AsyncWrite;

/// Linux wakes whoever watches a Unix socket for room whenever its peer reads, even if it was never full. tokio's own
/// stream is always watched, so each reply would wake the process once more. This one is watched only while it is full.
pub(super) struct SocketWriter {
    /// This is `None` if the socket was lost in changing its state.
    socket: Option<Socket>,
}

enum Socket {
    Unwatched(UnixStream),
    Watched(tokio::net::UnixStream),
}

impl SocketWriter {
    /// Takes a socket that is in non-blocking mode.
    pub fn new(socket: UnixStream) -> Self {
        Self { socket: Some(Socket::Unwatched(socket)) }
    }
}

impl AsyncWrite for SocketWriter {
    fn poll_write(mut self: Pin<&mut Self>, context: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        let mut watched = match self.socket.take().ok_or(io::ErrorKind::BrokenPipe)? {
            Socket::Watched(watched) => watched,
            Socket::Unwatched(mut socket) => match socket.write(bytes) {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => tokio::net::UnixStream::from_std(socket)?,
                outcome => {
                    self.socket = Some(Socket::Unwatched(socket));
                    return Poll::Ready(outcome);
                }
            },
        };
        let outcome = Pin::new(&mut watched).poll_write(context, bytes);
        let socket = if outcome.is_ready() { Socket::Unwatched(watched.into_std()?) } else { Socket::Watched(watched) };
        self.socket = Some(socket);
        outcome
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    /// Leaves the socket open, as standard output is until the process ends.
    fn poll_shutdown(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }
}

#[cfg(test)]
mod tests {
    use tokio::io::{AsyncReadExt, AsyncWriteExt};

    use super::*;

    fn pair() -> (SocketWriter, tokio::net::UnixStream) {
        let (ours, theirs) = UnixStream::pair().unwrap();
        ours.set_nonblocking(true).unwrap();
        theirs.set_nonblocking(true).unwrap();
        (SocketWriter::new(ours), tokio::net::UnixStream::from_std(theirs).unwrap())
    }

    #[tokio::test]
    async fn more_than_the_socket_holds_arrives_whole_and_in_order() {
        let (mut writer, mut reader) = pair();
        let sent: Vec<u8> = (0..1_000_000_u32).flat_map(u32::to_le_bytes).collect();
        let mut received = Vec::new();
        let write = async {
            writer.write_all(&sent).await.unwrap();
            assert!(matches!(writer.socket, Some(Socket::Unwatched(_))));
            drop(writer);
        };
        let ((), length) = tokio::join!(write, reader.read_to_end(&mut received));
        assert_eq!(length.unwrap(), sent.len());
        assert!(received == sent);
    }

    #[tokio::test]
    async fn a_write_that_waits_for_room_fails_when_the_peer_goes() {
        let (mut writer, reader) = pair();
        let sent = vec![0; 4_000_000];
        let (outcome, ()) = tokio::join!(biased; writer.write_all(&sent), async { drop(reader) });
        assert!(outcome.is_err());
    }
}
