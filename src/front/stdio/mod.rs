//! MCP on standard input and output. The process is the owner.
//!
//! `connect` reads and writes its client's messages with the same [`Input`] and [`Output`], and the local
//! socket serves each of its clients as this module serves its one.

mod input;
mod lines;
mod output;
#[cfg(unix)]
mod socket_writer;
mod streams;

use std::{
    collections::{HashMap, VecDeque},
    io,
    sync::Arc,
    time::Duration,
};

use bmahs_gateway::{
    Gateway,
    owner::Owner,
    session::{Session, SessionOptions},
};
use rmcp::{
    RoleServer, ServiceExt,
    model::{ClientJsonRpcMessage, ClientNotification, JsonRpcMessage, RequestId, ServerJsonRpcMessage},
    transport::Transport,
};
use serde::Deserialize;
use tokio::time::timeout;

pub use self::streams::{Reader, Streams, Writer, standard};
pub(super) use self::{
    input::{ClientMessage, Input, RequestPermit},
    output::Output,
};
use super::mcp::{McpServer, wire};
use crate::{config::ToolConfig, tools::Toolbox};

/// The last replies get this long to leave.
pub(super) const FLUSH_TIMEOUT: Duration = Duration::from_millis(100);
const MAX_CANCELLED: usize = 256;

/// Says what becomes of the requests that are unanswered when the input ends.
#[derive(Clone, Copy)]
pub(super) enum AfterInput {
    /// They get a moment to finish, as when a shell has piped them in.
    Drain,
    /// They are cancelled at once, since the end of a socket means that its client has gone.
    Cancel,
}

/// Serves until the client has gone or `stop` finishes, and then gives every lease back.
pub async fn serve(
    gateway: &Arc<Gateway>,
    tools: ToolConfig,
    streams: Streams,
    stop: impl Future<Output = ()>,
) -> io::Result<()> {
    let agent_id = &gateway.config.agent_id;
    let options = SessionOptions { client: Some(agent_id.clone()), ..SessionOptions::default() };
    let owner = Owner::new(gateway, agent_id, options);
    serve_owner(McpServer::new(Toolbox::new(owner, tools)), streams, AfterInput::Drain, stop).await
}

/// Does what [`serve`] does, for the owner that `server` stands for.
pub(super) async fn serve_owner(
    server: McpServer,
    (reader, writer): Streams,
    after_input: AfterInput,
    stop: impl Future<Output = ()>,
) -> io::Result<()> {
    let toolbox = server.toolbox.clone();
    let session = toolbox.session().clone();
    let (output, writing) = Output::spawn(writer);
    let mut input = Input::new(reader, output.clone());
    input.on_dropped(move |request| {
        let params = &request["params"];
        if request["method"] == "tools/call"
            && let Some(name) = params["name"].as_str()
        {
            toolbox.record_unserved(name, &params["arguments"]);
        }
    });
    let end = input.end();
    let transport = StdioTransport {
        session,
        input,
        output: output.clone(),
        unanswered: HashMap::new(),
        cancelled: VecDeque::new(),
    };
    let service = server.clone();
    let mut serving = tokio::spawn(async move {
        // The server is boxed, because rmcp copies the future of each request several times, and it is large.
        let running = service.into_dyn().serve(transport).await.map_err(io::Error::other)?;
        running.waiting().await.map_err(io::Error::other)
    });

    let ended = async {
        match after_input {
            AfterInput::Drain => end.drained().await,
            AfterInput::Cancel => end.reached().await,
        }
    };
    let mut outcome = Ok(());
    tokio::select! {
        () = stop => {}
        () = ended => {}
        () = output.broken() => {}
        served = &mut serving => {
            // rmcp takes it for a failure if the input ends before the first request.
            if !end.is_reached() {
                outcome = served.map_err(io::Error::other).flatten().map(drop);
            }
        }
    }
    server.close().await;
    drop(output);
    let _ = timeout(FLUSH_TIMEOUT, writing).await;
    outcome
}

struct StdioTransport {
    session: Arc<Session>,
    input: Input,
    output: Output,
    unanswered: HashMap<RequestId, RequestPermit>,
    /// These are the requests that were cancelled last. One may still be running, and rmcp would give its reply to a
    /// new request that had its id.
    cancelled: VecDeque<RequestId>,
}

impl Transport<RoleServer> for StdioTransport {
    type Error = io::Error;

    fn send(&mut self, message: ServerJsonRpcMessage) -> impl Future<Output = io::Result<()>> + Send + 'static {
        let answered = match &message {
            JsonRpcMessage::Response(response) => Some(&response.id),
            JsonRpcMessage::Error(error) => error.id.as_ref(),
            _ => None,
        };
        let permit = answered.and_then(|id| self.unanswered.remove(id));
        let sending = self.output.send(&message);
        async move {
            let sent = sending.await;
            drop(permit);
            sent
        }
    }

    async fn receive(&mut self) -> Option<ClientJsonRpcMessage> {
        loop {
            let incoming = tokio::select! {
                biased;
                () = self.session.left() => {
                    self.input.drop_waiting();
                    return None;
                }
                incoming = self.input.next() => incoming?,
            };
            match incoming {
                ClientMessage::Request(request, permit) => match wire::read_request(request) {
                    Ok((id, _)) if self.unanswered.contains_key(&id) || self.cancelled.contains(&id) => {
                        self.output.refuse(&wire::id_in_use(&id.into_json_value()), permit);
                    }
                    Ok((id, request)) => {
                        self.unanswered.insert(id.clone(), permit);
                        return Some(JsonRpcMessage::request(request, id));
                    }
                    Err(refusal) => self.output.refuse(&refusal, permit),
                },
                ClientMessage::Other(message) => {
                    // JSON-RPC forbids answering these, even when they are malformed.
                    let Ok(message) = ClientJsonRpcMessage::deserialize(message) else { continue };
                    // rmcp sends no reply to a request that has been cancelled.
                    if let Some(id) = cancelled_request(&message)
                        && self.unanswered.remove(id).is_some()
                    {
                        self.cancelled.truncate(MAX_CANCELLED - 1);
                        self.cancelled.push_front(id.clone());
                    }
                    return Some(message);
                }
            }
        }
    }

    async fn close(&mut self) -> io::Result<()> {
        Ok(())
    }
}

fn cancelled_request(message: &ClientJsonRpcMessage) -> Option<&RequestId> {
    let JsonRpcMessage::Notification(message) = message else { return None };
    let ClientNotification::CancelledNotification(cancelled) = &message.notification else { return None };
    cancelled.params.request_id.as_ref()
}
