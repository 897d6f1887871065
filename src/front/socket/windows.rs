//! The local socket on Windows. It is a named pipe, whose name is in a file in the state folder.
//!
//! All users share the names of pipes, so another could take the name of a gateway that was killed. The file therefore
//! has a key for each end too, by which it proves that it can read the state folder.

use std::{
    fs,
    io::{self, ErrorKind, Write},
    mem,
    path::{Path, PathBuf},
    time::Duration,
};

use bmahs_device::random_hex;
use serde::{Deserialize, Serialize};
use subtle::ConstantTimeEq;
use tokio::{
    io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt},
    net::windows::named_pipe::{ClientOptions, NamedPipeServer, ServerOptions},
};

use super::SocketError;
use crate::front::stdio::Streams;

const FILE_NAME: &str = "gateway.pipe";
const FILE_VERSION: u32 = 1;
const PIPE_PREFIX: &str = r"\\.\pipe\bmahs-mcp-";
/// Windows gives this error between two clients, before the gateway has made the pipe's next instance.
const ERROR_PIPE_BUSY: i32 = 231;
const BUSY_RETRY_DELAY: Duration = Duration::from_millis(2);

pub struct Listener {
    next: NamedPipeServer,
    pipe: PipeFile,
    file: PathBuf,
}

/// A connection whose other end may be anyone.
pub struct Unverified {
    stream: NamedPipeServer,
    pipe: PipeFile,
}

#[derive(Clone, Serialize, Deserialize)]
struct PipeFile {
    version: u32,
    id: String,
    client_key: String,
    gateway_key: String,
}

impl Listener {
    /// Replaces the file of any earlier gateway. The caller holds the lock, so that one has ended.
    pub fn bind(state_dir: &Path) -> io::Result<Self> {
        let pipe = PipeFile {
            version: FILE_VERSION,
            id: random_hex::<16>(),
            client_key: random_hex::<32>(),
            gateway_key: random_hex::<32>(),
        };
        let next = ServerOptions::new().first_pipe_instance(true).create(pipe.name())?;
        let file = state_dir.join(FILE_NAME);
        let mut draft = tempfile::NamedTempFile::new_in(state_dir)?;
        draft.write_all(&serde_json::to_vec(&pipe)?)?;
        draft.persist(&file)?;
        Ok(Self { next, pipe, file })
    }

    pub async fn accept(&mut self) -> io::Result<Unverified> {
        let connected = self.next.connect().await;
        let stream = mem::replace(&mut self.next, ServerOptions::new().create(self.pipe.name())?);
        connected?;
        Ok(Unverified { stream, pipe: self.pipe.clone() })
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.file);
    }
}

impl Unverified {
    /// Fails unless the other end has read the file.
    pub async fn verify(mut self) -> Result<Streams, SocketError> {
        expect_key(&mut self.stream, &self.pipe.client_key).await?;
        self.stream.write_all(self.pipe.gateway_key.as_bytes()).await?;
        Ok(split(self.stream))
    }
}

impl PipeFile {
    fn name(&self) -> String {
        format!("{PIPE_PREFIX}{}", self.id)
    }
}

/// Returns `None` if there is no file, or only one that a gateway left behind.
pub async fn connect(state_dir: &Path) -> Result<Option<Streams>, SocketError> {
    let Ok(bytes) = fs::read(state_dir.join(FILE_NAME)) else { return Ok(None) };
    let pipe: PipeFile = serde_json::from_slice(&bytes).map_err(io::Error::from)?;
    let mut stream = loop {
        match ClientOptions::new().open(pipe.name()) {
            Ok(stream) => break stream,
            Err(error) if error.raw_os_error() == Some(ERROR_PIPE_BUSY) => tokio::time::sleep(BUSY_RETRY_DELAY).await,
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
            Err(error) => return Err(error.into()),
        }
    };
    stream.write_all(pipe.client_key.as_bytes()).await?;
    expect_key(&mut stream, &pipe.gateway_key).await?;
    Ok(Some(split(stream)))
}

async fn expect_key(stream: &mut (impl AsyncRead + Unpin), key: &str) -> Result<(), SocketError> {
    let mut given = vec![0; key.len()];
    stream.read_exact(&mut given).await?;
    if bool::from(given.as_slice().ct_eq(key.as_bytes())) { Ok(()) } else { Err(SocketError::Foreign) }
}

fn split(stream: impl AsyncRead + AsyncWrite + Send + 'static) -> Streams {
    let (reader, writer) = tokio::io::split(stream);
    (Box::new(reader), Box::new(writer))
}
