//! Many requests at once on one connection, with a line of JSON for each message.

use std::{
    collections::HashMap,
    sync::Arc,
    task::{Context, Poll},
};

use bmahs_device::random_hex;
use futures_util::{
    StreamExt,
    stream::{self, BoxStream},
};
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::{
    io::{AsyncBufReadExt, AsyncWriteExt, BufReader},
    sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel},
};
use tokio_util::sync::CancellationToken;

use super::RemoteError;
use crate::front::{
    mcp::wire::{self, ASKER_KEY, CANCELLED},
    stdio::{Reader, Streams, Writer},
};

const PROGRESS: &str = "notifications/progress";
/// A notification names the request that subscribed to it under this key of `_meta`.
const SUBSCRIPTION_KEY: &str = "io.modelcontextprotocol/subscriptionId";

/// The queues have no bounds of their own, since a client has only so many requests open.
pub(super) struct Connection {
    /// This tells the connection from earlier ones, whose questions and sessions have ended.
    pub id: String,
    /// This is cancelled when the gateway has closed the connection.
    pub closed: CancellationToken,
    outgoing: UnboundedSender<Vec<u8>>,
    /// This has each request that is still unanswered, by its id.
    requests: Mutex<HashMap<Value, OpenRequest>>,
    /// This has the messages that belong to no request, until someone listens for them.
    unrelated: Mutex<Option<UnboundedReceiver<Value>>>,
}

struct OpenRequest {
    progress_token: Value,
    messages: UnboundedSender<Value>,
}

/// Receives the messages of one request, and cancels it if it is dropped before the answer has come.
struct RequestReceiver {
    connection: Arc<Connection>,
    id: Value,
    messages: UnboundedReceiver<Value>,
}

impl Connection {
    pub fn open((reader, writer): Streams) -> Arc<Self> {
        let (outgoing, lines) = unbounded_channel();
        let (unrelated_sender, unrelated) = unbounded_channel();
        let connection = Arc::new(Self {
            id: random_hex::<8>(),
            closed: CancellationToken::new(),
            outgoing,
            requests: Mutex::default(),
            unrelated: Mutex::new(Some(unrelated)),
        });
        tokio::spawn(connection.closed.clone().run_until_cancelled_owned(write_lines(writer, lines)));
        tokio::spawn(connection.clone().read_messages(reader, unrelated_sender));
        connection
    }

    pub fn is_open(&self) -> bool {
        !self.closed.is_cancelled()
    }

    /// Sends a notification, or the answer to a question of the gateway's.
    pub fn send(&self, message: &Value) {
        let mut line = serde_json::to_vec(message).expect("a value is JSON");
        line.push(b'\n');
        // If writing has failed, the reader is about to see the connection end.
        let _ = self.outgoing.send(line);
    }

    /// Sends a request, and returns its progress, its notifications and its answer.
    pub fn request(self: &Arc<Self>, request: &Value) -> Result<BoxStream<'static, Value>, RemoteError> {
        // The gateway refuses an id of the wrong type under the id null.
        let id = wire::id_of(request);
        let mut requests = self.requests.lock();
        if !self.is_open() {
            return Err(RemoteError::Unreachable("it has stopped".into()));
        }
        if requests.contains_key(&id) {
            return Err(RemoteError::Refused("an earlier request has the same id.".into()));
        }
        let (sender, messages) = unbounded_channel();
        let progress_token = request["params"]["_meta"]["progressToken"].clone();
        requests.insert(id.clone(), OpenRequest { progress_token, messages: sender });
        self.send(request);
        let mut receiver = RequestReceiver { connection: self.clone(), id, messages };
        Ok(stream::poll_fn(move |context| receiver.poll_next(context)).boxed())
    }

    /// Returns the messages that belong to no request. Only the first caller gets any.
    pub fn listen(&self) -> BoxStream<'static, Value> {
        match self.unrelated.lock().take() {
            Some(mut messages) => stream::poll_fn(move |context| messages.poll_recv(context)).boxed(),
            None => stream::empty().boxed(),
        }
    }

    async fn read_messages(self: Arc<Self>, reader: Reader, unrelated: UnboundedSender<Value>) {
        let mut lines = BufReader::new(reader).split(b'\n');
        while let Ok(Some(line)) = lines.next_segment().await {
            // A gateway that is killed may leave half a line.
            let Ok(message) = serde_json::from_slice(&line) else { break };
            self.deliver(message, &unrelated);
        }
        self.closed.cancel();
        self.requests.lock().clear();
    }

    /// Hands a message to the request that it belongs to. It is dropped if that has been cancelled.
    fn deliver(&self, message: Value, unrelated: &UnboundedSender<Value>) {
        let mut requests = self.requests.lock();
        if message.get("method").is_none() {
            if let Some(request) = requests.remove(&message["id"]) {
                let _ = request.messages.send(message);
            }
            return;
        }
        let params = &message["params"];
        let recipient = if message["method"] == PROGRESS {
            let request = requests.values().find(|request| request.progress_token == params["progressToken"]);
            request.map(|request| &request.messages)
        } else if let Some(id) = params["_meta"].get(SUBSCRIPTION_KEY) {
            requests.get(id).map(|request| &request.messages)
        } else if let Some(asker) = params["_meta"].get(ASKER_KEY) {
            requests.get(&asker["request"]).map(|request| &request.messages)
        } else {
            Some(unrelated)
        };
        if let Some(recipient) = recipient {
            let _ = recipient.send(message);
        }
    }
}

impl RequestReceiver {
    fn poll_next(&mut self, context: &mut Context<'_>) -> Poll<Option<Value>> {
        self.messages.poll_recv(context)
    }
}

impl Drop for RequestReceiver {
    fn drop(&mut self) {
        let mut requests = self.connection.requests.lock();
        // The answer takes the sender away. After that the id may be another request's.
        if !self.messages.is_closed() {
            requests.remove(&self.id);
            self.connection.send(&json!({ "jsonrpc": "2.0", "method": CANCELLED, "params": { "requestId": self.id } }));
        }
    }
}

async fn write_lines(mut writer: Writer, mut lines: UnboundedReceiver<Vec<u8>>) -> std::io::Result<()> {
    while let Some(line) = lines.recv().await {
        writer.write_all(&line).await?;
    }
    Ok(())
}
