//! Reading the client's messages, no faster than it reads the replies.
//!
//! A reply may be a thousand times the size of its request, so only so many requests are served at once and the rest
//! wait here as they came. Reading goes on meanwhile, since a cancellation or the end of input must not wait.

use std::{collections::VecDeque, io, sync::Arc, time::Duration};

use rmcp::model::ErrorCode;
use serde_json::Value;
use tokio::{
    sync::{OwnedSemaphorePermit, Semaphore},
    time::{Instant, sleep, timeout},
};
use tokio_util::{
    sync::CancellationToken,
    task::{TaskTracker, task_tracker::TaskTrackerToken},
};

use super::{
    Output, Reader,
    lines::{InputLine, LineReader, request_id},
    streams::is_output_closed,
};
use crate::front::mcp::{MAX_MESSAGE, WAITED_KEY, wire};

/// A result has at most 64 KiB, so the unread ones take about 16 MiB.
const MAX_SERVED: usize = 256;
/// Past this, nothing more is read until the client has read some replies.
const MAX_WAITING_BYTES: usize = 2 * MAX_MESSAGE;
/// Requests that came before the end of input get this long to finish. Clients kill a server two seconds after they
/// close its input, and the leases have to be released in that time too.
const DRAIN_TIMEOUT: Duration = Duration::from_millis(500);
const CLOSED_POLL_INTERVAL: Duration = Duration::from_millis(5);

pub struct Input {
    lines: LineReader,
    output: Output,
    slots: Arc<Semaphore>,
    waiting: VecDeque<WaitingRequest>,
    waiting_bytes: usize,
    end: EndOfInput,
    on_dropped: Box<dyn Fn(&Value) + Send + Sync>,
}

pub enum ClientMessage {
    Request(Value, RequestPermit),
    /// This is a notification, or the answer to a question of ours.
    Other(Value),
}

/// A request needs this to be served. It is kept until the reply has been handed to the [`Output`].
pub struct RequestPermit {
    _slot: OwnedSemaphorePermit,
    _unanswered: Option<TaskTrackerToken>,
}

/// Tells when the input has ended, and when the requests before its end have been answered.
#[derive(Clone, Default)]
pub struct EndOfInput {
    reached: CancellationToken,
    unanswered: TaskTracker,
}

struct WaitingRequest {
    id: Value,
    line: InputLine,
    since: Instant,
    bytes: usize,
    unanswered: Option<TaskTrackerToken>,
}

enum ParsedLine {
    Request(Value),
    /// The line is no message, and this error answers it.
    Invalid(Value),
    Other(Value),
}

impl Input {
    pub fn new(reader: Reader, output: Output) -> Self {
        Self {
            lines: LineReader::new(reader),
            output,
            slots: Arc::new(Semaphore::new(MAX_SERVED)),
            waiting: VecDeque::new(),
            waiting_bytes: 0,
            end: EndOfInput::default(),
            on_dropped: Box::new(|_| {}),
        }
    }

    /// Sets the function that is told of each request that is dropped while it waits, and so is never served.
    pub fn on_dropped(&mut self, listener: impl Fn(&Value) + Send + Sync + 'static) {
        self.on_dropped = Box::new(listener);
    }

    /// Drops every request that is waiting.
    pub fn drop_waiting(&mut self) {
        while let Some(waiting) = self.waiting.pop_front() {
            self.discard(&waiting);
        }
    }

    pub fn end(&self) -> EndOfInput {
        self.end.clone()
    }

    /// Returns `None` once the input has ended and no request is waiting. Dropping the future loses nothing.
    pub async fn next(&mut self) -> Option<ClientMessage> {
        loop {
            let may_read = !self.end.is_reached() && self.waiting_bytes < MAX_WAITING_BYTES;
            let incoming = tokio::select! {
                biased;
                Ok(slot) = self.slots.clone().acquire_owned(), if !self.waiting.is_empty() => self.admit_next(slot),
                line = self.lines.next(), if may_read => match line {
                    Ok(Some(line)) => self.accept(line),
                    Ok(None) => {
                        self.end.mark_reached();
                        None
                    }
                    Err(error) => {
                        // A client that dies with replies unread resets its socket.
                        if error.kind() != io::ErrorKind::ConnectionReset {
                            tracing::error!("cannot read a client's input: {error}");
                        }
                        self.end.mark_reached();
                        None
                    }
                },
                else => return None,
            };
            if incoming.is_some() {
                return incoming;
            }
        }
    }

    /// Returns the line's message if it can be served now. A request that cannot be is queued.
    fn accept(&mut self, line: InputLine) -> Option<ClientMessage> {
        let parsed = parse(&line)?;
        let message = match parsed {
            ParsedLine::Request(ref message) | ParsedLine::Invalid(ref message) => message,
            ParsedLine::Other(message) => {
                if let Some(id) = wire::cancelled_id(&message) {
                    self.withdraw(id);
                } else if message["method"] == wire::LEAVE {
                    self.end.mark_reached();
                    return None;
                }
                return Some(ClientMessage::Other(message));
            }
        };
        // A subscription is never answered, so the end of input does not wait for it.
        let unanswered = if message["method"] == wire::LISTEN { None } else { Some(self.end.unanswered.token()) };
        if self.waiting.is_empty()
            && let Ok(slot) = self.slots.clone().try_acquire_owned()
        {
            return self.admit(parsed, RequestPermit { _slot: slot, _unanswered: unanswered });
        }
        let bytes = match &line {
            InputLine::Whole(text) => size_of::<WaitingRequest>() + text.capacity(),
            InputLine::TooLong { .. } => size_of::<WaitingRequest>(),
        };
        self.waiting_bytes += bytes;
        self.waiting.push_back(WaitingRequest {
            id: wire::id_of(message),
            line,
            since: Instant::now(),
            bytes,
            unanswered,
        });
        None
    }

    fn withdraw(&mut self, id: &Value) {
        if let Some(index) = self.waiting.iter().position(|waiting| waiting.id == *id)
            && let Some(withdrawn) = self.waiting.remove(index)
        {
            self.discard(&withdrawn);
        }
    }

    fn discard(&mut self, waiting: &WaitingRequest) {
        self.waiting_bytes -= waiting.bytes;
        if let Some(ParsedLine::Request(request)) = parse(&waiting.line) {
            (self.on_dropped)(&request);
        }
    }

    fn admit_next(&mut self, slot: OwnedSemaphorePermit) -> Option<ClientMessage> {
        let WaitingRequest { line, since, bytes, unanswered, .. } = self.waiting.pop_front()?;
        self.waiting_bytes -= bytes;
        let mut parsed = parse(&line)?;
        if let ParsedLine::Request(request) = &mut parsed {
            record_wait(request, since.elapsed());
        }
        self.admit(parsed, RequestPermit { _slot: slot, _unanswered: unanswered })
    }

    fn admit(&self, parsed: ParsedLine, permit: RequestPermit) -> Option<ClientMessage> {
        match parsed {
            ParsedLine::Request(request) => Some(ClientMessage::Request(request, permit)),
            ParsedLine::Other(message) => Some(ClientMessage::Other(message)),
            ParsedLine::Invalid(error) => {
                self.output.refuse(&error, permit);
                None
            }
        }
    }
}

impl EndOfInput {
    pub fn is_reached(&self) -> bool {
        self.reached.is_cancelled()
    }

    pub async fn reached(&self) {
        self.reached.cancelled().await;
    }

    /// Finishes when the input has ended and the last requests have had their time. A client that has closed our
    /// output as well is dead, so its requests get no time at all.
    pub async fn drained(&self) {
        self.reached().await;
        let died = async {
            while !is_output_closed() {
                sleep(CLOSED_POLL_INTERVAL).await;
            }
        };
        tokio::select! {
            () = died => {}
            _ = timeout(DRAIN_TIMEOUT, self.unanswered.wait()) => {}
        }
    }

    fn mark_reached(&self) {
        self.unanswered.close();
        self.reached.cancel();
    }
}

/// Adds to a call how long it was queued. The time travels in the request, since the gateway that serves it may be
/// another process.
fn record_wait(request: &mut Value, waited: Duration) {
    if request["method"] != "tools/call" || !request["params"].is_object() {
        return;
    }
    let meta = &mut request["params"]["_meta"];
    if meta.is_object() || meta.is_null() {
        let earlier = meta[WAITED_KEY].as_u64().unwrap_or_default();
        meta[WAITED_KEY] = earlier.saturating_add(waited.as_millis() as u64).into();
    }
}

/// Returns `None` for a blank line.
fn parse(line: &InputLine) -> Option<ParsedLine> {
    let text = match line {
        InputLine::Whole(text) => text.strip_prefix("\u{feff}".as_bytes()).unwrap_or(text).trim_ascii(),
        InputLine::TooLong { id } => {
            let why = format!("The message is over the limit of {} MiB.", MAX_MESSAGE >> 20);
            return Some(ParsedLine::Invalid(wire::error(id, ErrorCode::INVALID_REQUEST, &why)));
        }
    };
    if text.is_empty() {
        return None;
    }
    let mut message = match serde_json::from_slice(text) {
        Ok(message @ Value::Object(_)) => message,
        unusable => {
            let mut why = "A message is one JSON object on a line.".to_owned();
            if let Err(error) = unusable {
                why.push_str(&format!(" This one cannot be read: {error}."));
            }
            // Without its id the client would wait for ever, after sending half an emoji or a number such as 1e400.
            return Some(ParsedLine::Invalid(wire::error(&request_id(text, &[]), ErrorCode::PARSE_ERROR, &why)));
        }
    };
    wire::normalize(&mut message);
    let has_method = message["method"].is_string();
    if has_method && message.get("id").is_some() {
        Some(ParsedLine::Request(message))
    } else if has_method || message.get("result").is_some() || message.get("error").is_some() {
        Some(ParsedLine::Other(message))
    } else {
        Some(ParsedLine::Invalid(wire::invalid_request(&message)))
    }
}
