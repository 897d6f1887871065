//! The local socket on Unix. It is a file in the state folder, and each end asks the system who the other is.

use std::{
    fs::{self, Permissions},
    io::{self, ErrorKind},
    os::unix::fs::{FileTypeExt, MetadataExt, PermissionsExt, symlink},
    path::{Path, PathBuf},
};

use tempfile::TempDir;
use tokio::net::{UnixListener, UnixStream};

use super::SocketError;
use crate::front::stdio::Streams;

const FILE_NAME: &str = "gateway.sock";
/// A socket's address holds a path of this many bytes on macOS, and a few more on Linux.
const MAX_ADDRESS: usize = 103;

pub struct Listener {
    listener: UnixListener,
    file: PathBuf,
}

/// A connection whose other end may be anyone.
pub struct Unverified(UnixStream);

/// A path to the socket that is short enough for an address.
struct ShortPath {
    path: PathBuf,
    /// If the state folder's own path is too long, this private folder has a link to it.
    _link_dir: Option<TempDir>,
}

impl Listener {
    /// Replaces whatever has the socket's name. The caller holds the lock, so that is no live gateway's socket.
    pub fn bind(state_dir: &Path) -> io::Result<Self> {
        let file = state_dir.join(FILE_NAME);
        match fs::remove_file(&file) {
            Err(error) if error.kind() != ErrorKind::NotFound => return Err(error),
            _ => {}
        }
        let listener = UnixListener::bind(&ShortPath::new(state_dir)?.path)?;
        fs::set_permissions(&file, Permissions::from_mode(0o600))?;
        Ok(Self { listener, file })
    }

    pub async fn accept(&mut self) -> io::Result<Unverified> {
        let (stream, _) = self.listener.accept().await?;
        Ok(Unverified(stream))
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.file);
    }
}

impl Unverified {
    /// Fails unless the other end runs as this user. The modes of files are not relied on, since root passes them and
    /// some file systems have none.
    #[expect(clippy::unused_async, reason = "on Windows the ends exchange keys")]
    pub async fn verify(self) -> Result<Streams, SocketError> {
        if self.0.peer_cred()?.uid() != own_user()? {
            return Err(SocketError::Foreign);
        }
        let (reader, writer) = self.0.into_split();
        Ok((Box::new(reader), Box::new(writer)))
    }
}

/// Returns `None` if there is no socket, or only one that a gateway left behind.
pub async fn connect(state_dir: &Path) -> Result<Option<Streams>, SocketError> {
    let Ok(metadata) = fs::symlink_metadata(state_dir.join(FILE_NAME)) else { return Ok(None) };
    // A link is refused too, since it could lead to any other socket of this user's.
    if metadata.uid() != own_user()? || !metadata.file_type().is_socket() {
        return Err(SocketError::Foreign);
    }
    let address = ShortPath::new(state_dir)?;
    match UnixStream::connect(&address.path).await {
        Ok(stream) => Ok(Some(Unverified(stream).verify().await?)),
        Err(error) if matches!(error.kind(), ErrorKind::ConnectionRefused | ErrorKind::NotFound) => Ok(None),
        Err(error) => Err(error.into()),
    }
}

impl ShortPath {
    fn new(state_dir: &Path) -> io::Result<Self> {
        let path = state_dir.join(FILE_NAME);
        if path.as_os_str().len() <= MAX_ADDRESS {
            return Ok(Self { path, _link_dir: None });
        }
        // `TMPDIR` is not heeded, because it may be as long.
        let link_dir = tempfile::Builder::new().permissions(Permissions::from_mode(0o700)).tempdir_in("/tmp")?;
        let link = link_dir.path().join("state");
        symlink(std::path::absolute(state_dir)?, &link)?;
        Ok(Self { path: link.join(FILE_NAME), _link_dir: Some(link_dir) })
    }
}

/// Returns this process's user, as the other end of a socket sees it.
fn own_user() -> io::Result<u32> {
    let (one, _other) = UnixStream::pair()?;
    Ok(one.peer_cred()?.uid())
}
