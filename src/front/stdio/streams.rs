//! This process's standard input and output.

use tokio::io::{AsyncRead, AsyncWrite};

pub type Reader = Box<dyn AsyncRead + Send + Unpin>;
pub type Writer = Box<dyn AsyncWrite + Send + Unpin>;
pub type Streams = (Reader, Writer);

/// Opens both streams, without a thread for each where that can be had.
pub fn standard() -> Streams {
    #[cfg(unix)]
    if let Ok(reader) = socket(std::io::stdin()).and_then(tokio::net::UnixStream::from_std)
        && let Ok(writer) = socket(std::io::stdout())
    {
        return (Box::new(reader), Box::new(super::socket_writer::SocketWriter::new(writer)));
    }
    let (reader, writer) = rmcp::transport::io::stdio_pipes();
    (Box::new(reader), Box::new(writer))
}

/// Returns true if the other end of standard output has been closed, as it is when the client dies.
#[cfg(unix)]
pub(super) fn is_output_closed() -> bool {
    use rustix::event::{PollFd, PollFlags, Timespec, poll};

    let stdout = std::io::stdout();
    let mut watched = [PollFd::new(&stdout, PollFlags::OUT)];
    poll(&mut watched, Some(&Timespec::default())).is_ok()
        && watched[0].revents().intersects(PollFlags::ERR | PollFlags::HUP)
}

/// Always returns false, since Windows tells only a writer that a pipe has been closed.
#[cfg(not(unix))]
pub(super) fn is_output_closed() -> bool {
    false
}

/// Opens a standard stream as a socket. Node gives its children socket pairs, for which rmcp would use threads.
#[cfg(unix)]
fn socket(stream: impl std::os::fd::AsFd) -> std::io::Result<std::os::unix::net::UnixStream> {
    let socket = std::os::unix::net::UnixStream::from(stream.as_fd().try_clone_to_owned()?);
    // This fails if the stream is no socket.
    socket.local_addr()?;
    socket.set_nonblocking(true)?;
    Ok(socket)
}
