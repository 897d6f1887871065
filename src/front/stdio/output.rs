//! Writing messages to the client, one to a line.

use std::io;

use serde::Serialize;
use serde_json::Value;
use tokio::{io::AsyncWriteExt, sync::mpsc, task::JoinHandle};

use super::{RequestPermit, Writer};

const QUEUED_LINES: usize = 16;

/// A task does the writing, so that a sender that is dropped never leaves half a line.
#[derive(Clone)]
pub struct Output(mpsc::Sender<Vec<u8>>);

impl Output {
    /// Starts the task, which ends when writing fails, or when every clone is dropped and all has been written.
    pub fn spawn(mut writer: Writer) -> (Self, JoinHandle<io::Result<()>>) {
        let (sender, mut lines) = mpsc::channel::<Vec<u8>>(QUEUED_LINES);
        let writing = tokio::spawn(async move {
            while let Some(line) = lines.recv().await {
                writer.write_all(&line).await?;
                writer.flush().await?;
            }
            Ok(())
        });
        (Self(sender), writing)
    }

    /// Queues a message. The future waits for as long as the client does not read.
    pub fn send<M: Serialize>(&self, message: &M) -> impl Future<Output = io::Result<()>> + Send + use<M> {
        let line = serde_json::to_vec(message);
        let sender = self.0.clone();
        async move {
            let mut line = line?;
            line.push(b'\n');
            sender.send(line).await.map_err(|_| io::ErrorKind::BrokenPipe.into())
        }
    }

    /// Answers a request with an error, without waiting for the client to read it.
    pub fn refuse(&self, error: &Value, permit: RequestPermit) {
        let sending = self.send(error);
        tokio::spawn(async move {
            let _ = sending.await;
            drop(permit);
        });
    }

    /// Finishes when a write has failed.
    pub async fn broken(&self) {
        self.0.closed().await;
    }
}
