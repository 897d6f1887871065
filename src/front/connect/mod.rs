//! MCP on standard input and output, relayed to a shared gateway. The process is the owner, as on plain stdio.
//!
//! It passes messages on as they are, so both eras work, and approvals and progress too. A request is sent again only
//! when it is certain that the gateway did not serve it.

mod legacy;
mod relay;

use std::{io, sync::Arc};

use rmcp::model::ErrorCode;
use serde_json::Value;
use tokio::{
    io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader},
    sync::mpsc,
    time::timeout,
};

use self::relay::{Relay, error};
use super::{
    mcp::MAX_MESSAGE,
    remote::Remote,
    stdio::{DRAIN, FLUSH, Reader, Writer},
};

/// Serves until the input ends or `stop` finishes, and then gives every lease back.
pub async fn serve(
    remote: Remote,
    (reader, writer): (Reader, Writer),
    stop: impl Future<Output = ()>,
) -> io::Result<()> {
    let (output, lines) = mpsc::channel(16);
    let relay = Relay::new(remote, output);
    let mut writing = tokio::spawn(write(lines, writer));
    let reading = async {
        read(reader, &relay).await?;
        relay.requests.close();
        let _ = timeout(DRAIN, relay.requests.wait()).await;
        Ok(())
    };
    let ended = tokio::select! {
        ended = reading => ended,
        () = stop => Ok(()),
        // The client has stopped reading.
        _ = &mut writing => Ok(()),
    };
    relay.close().await;
    drop(relay);
    if !writing.is_finished() {
        let _ = timeout(FLUSH, writing).await;
    }
    ended
}

async fn read(reader: Reader, relay: &Arc<Relay>) -> io::Result<()> {
    let (mut reader, mut line, mut is_overlong) = (BufReader::new(reader), Vec::new(), false);
    while (&mut reader).take(MAX_MESSAGE as u64).read_until(b'\n', &mut line).await? > 0 {
        let is_cut = line.len() == MAX_MESSAGE && !line.ends_with(b"\n");
        let text = line.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&line).trim_ascii();
        let refuse = |code, why: &str| relay.emit(error(&Value::Null, code, why));
        match serde_json::from_slice(text) {
            _ if is_overlong => {}
            _ if is_cut => refuse(ErrorCode::INVALID_REQUEST, "The message is over the limit of 4 MiB.").await,
            _ if text.is_empty() => {}
            Ok(message @ Value::Object(_)) => relay.accept(message),
            _ => refuse(ErrorCode::PARSE_ERROR, "A message is one JSON object on a line.").await,
        }
        is_overlong = is_cut;
        line.clear();
    }
    Ok(())
}

async fn write(mut messages: mpsc::Receiver<Value>, mut writer: Writer) -> io::Result<()> {
    while let Some(message) = messages.recv().await {
        writer.write_all(format!("{message}\n").as_bytes()).await?;
        writer.flush().await?;
    }
    Ok(())
}
