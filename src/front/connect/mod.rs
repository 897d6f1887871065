//! MCP on standard input and output, relayed to a gateway in another process. The process is the owner, as on plain stdio.
//!
//! It passes messages on as they are, so both eras work, and approvals and progress too. A request is sent again only
//! when it is certain that the gateway did not serve it.

mod legacy;
mod questions;
mod relay;

use std::sync::Arc;

use tokio::time::timeout;

use self::relay::Relay;
use super::{
    remote::Remote,
    stdio::{ClientMessage, FLUSH_TIMEOUT, Input, Output, Streams},
};

/// Serves until the client has gone or `stop` finishes, and then gives every lease back.
pub async fn serve(remote: Arc<dyn Remote>, (reader, writer): Streams, stop: impl Future<Output = ()>) {
    let (output, writing) = Output::spawn(writer);
    let mut input = Input::new(reader, output.clone());
    let end = input.end();
    let relay = Relay::new(remote, output.clone());
    let relaying = async {
        while let Some(incoming) = input.next().await {
            match incoming {
                ClientMessage::Request(request, permit) => relay.accept_request(request, permit),
                ClientMessage::Other(message) => relay.accept_other(message),
            }
        }
        // The last requests are still being served. `drained` decides how long they get.
        std::future::pending::<()>().await;
    };
    tokio::select! {
        () = relaying => {}
        () = stop => {}
        () = end.drained() => {}
        () = output.broken() => {}
    }
    relay.close().await;
    // The writer ends once every clone of the output has gone.
    drop((relay, input, output));
    let _ = timeout(FLUSH_TIMEOUT, writing).await;
}
