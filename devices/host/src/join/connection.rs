//! A sink's control connection to a source. It carries one request at a time.

use std::{net::SocketAddr, time::Duration};

use bmahs_protocol::{Address, Call, Envelope, Hello, Incoming, Reply, Token};
use tokio::{
    io::AsyncWriteExt,
    net::tcp::{OwnedReadHalf, OwnedWriteHalf},
    time::timeout,
};

use crate::control::{self, Lines};

/// A connection whose hello has been read. Dropping it closes it.
pub(super) struct SourceConnection {
    pub peer: SocketAddr,
    envelope: Envelope,
    lines: Lines<OwnedReadHalf>,
    writer: OwnedWriteHalf,
    last_id: u64,
    is_awaiting_reply: bool,
}

impl SourceConnection {
    /// Connects and reads the hello. Returns `None` if that fails.
    pub async fn open(address: &Address) -> Option<(Self, Hello)> {
        let stream = control::connect(address).await.ok()?;
        let peer = stream.peer_addr().ok()?;
        let (reader, writer) = stream.into_split();
        let mut lines = Lines::new(reader);
        let first_line = lines.next().await.ok()?;
        let hello = Hello::parse(&first_line).ok()?;
        let envelope = hello.dialect.envelope();
        Some((Self { peer, envelope, lines, writer, last_id: 0, is_awaiting_reply: false }, hello))
    }

    /// Sends `call` once. Returns `None` if no readable reply comes in time, after which nothing more may be sent.
    pub async fn call(&mut self, call: &Call, agent: &str, token: Option<&Token>, limit: Duration) -> Option<Reply> {
        self.last_id += 1;
        let line = call.to_line(self.envelope, self.last_id, agent, token).ok()?;
        self.is_awaiting_reply = true;
        let reply = timeout(limit, self.exchange(&line, call.action())).await.ok()??;
        self.is_awaiting_reply = false;
        Some(reply)
    }

    async fn exchange(&mut self, request: &[u8], action: &str) -> Option<Reply> {
        self.writer.write_all(request).await.ok()?;
        loop {
            let line = self.lines.next().await.ok()?;
            let incoming = Incoming::parse(self.envelope, &line).ok()?;
            if let Incoming::Reply(to, reply) = incoming
                && to.answers(self.last_id, action)
            {
                return reply.ok();
            }
        }
    }
}

impl Drop for SourceConnection {
    fn drop(&mut self) {
        if self.is_awaiting_reply {
            // The kernel would go on sending the request, and the source could act long after the join has failed.
            let _ = self.writer.as_ref().set_zero_linger();
        }
    }
}
