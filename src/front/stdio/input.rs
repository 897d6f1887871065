//! Reading the client's messages, no faster than it reads the replies.
//!
//! A reply may be a thousand times the size of its request, so only so many requests are served at once and the rest
//! wait here as they came. Reading goes on meanwhile, since a cancellation or the end of input must not wait.

use std::{collections::VecDeque, sync::Arc, time::Duration};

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
    lines::{Line, Lines},
    streams::is_output_closed,
};
use crate::front::mcp::{MAX_MESSAGE, WAITED_KEY, wire};

/// A result has at most 64 KiB, so the unread ones take about 16 MiB.
const MAX_SERVED: usize = 256;
/// Past this, nothing more is read until the client has read some replies.
const MAX_WAITING_BYTES: usize = 2 * MAX_MESSAGE;
/// How long requests that came before the end of input get to finish. Releasing must fit in the same two seconds.
const DRAIN: Duration = Duration::from_millis(500);
const CLOSED_POLL: Duration = Duration::from_millis(5);

pub struct Input {
    lines: Lines,
    output: Output,
    places: Arc<Semaphore>,
    waiting: VecDeque<Waiting>,
    waiting_bytes: usize,
    end: End,
    on_dropped: Box<dyn Fn(&Value) + Send + Sync>,
}

pub enum Incoming {
    Request(Value, Ticket),
    /// A notification, or the answer to a question of ours.
    Other(Value),
}

/// A request's place among those being served. It is kept until the reply has been handed to the [`Output`].
pub struct Ticket {
    _place: OwnedSemaphorePermit,
    _unanswered: Option<TaskTrackerToken>,
}

/// The end of the input.
#[derive(Clone, Default)]
pub struct End {
    reached: CancellationToken,
    unanswered: TaskTracker,
}

struct Waiting {
    id: Value,
    line: Line,
    since: Instant,
    bytes: usize,
    unanswered: Option<TaskTrackerToken>,
}

enum Parsed {
    Request(Value),
    /// The line is no message, and this error answers it.
    Invalid(Value),
    Other(Value),
}

impl Input {
    pub fn new(reader: Reader, output: Output) -> Self {
        Self {
            lines: Lines::new(reader),
            output,
            places: Arc::new(Semaphore::new(MAX_SERVED)),
            waiting: VecDeque::new(),
            waiting_bytes: 0,
            end: End::default(),
            on_dropped: Box::new(|_| {}),
        }
    }

    /// Has `listener` told of each request that is dropped while it waits, and so is never served.
    pub fn on_dropped(&mut self, listener: impl Fn(&Value) + Send + Sync + 'static) {
        self.on_dropped = Box::new(listener);
    }

    /// Drops every request that is waiting.
    pub fn drop_waiting(&mut self) {
        while let Some(waiting) = self.waiting.pop_front() {
            self.discard(&waiting);
        }
    }

    pub fn end(&self) -> End {
        self.end.clone()
    }

    /// Returns `None` once the input has ended and no request is waiting. Dropping the future loses nothing.
    pub async fn next(&mut self) -> Option<Incoming> {
        loop {
            let may_read = !self.end.is_reached() && self.waiting_bytes < MAX_WAITING_BYTES;
            let incoming = tokio::select! {
                biased;
                Ok(place) = self.places.clone().acquire_owned(), if !self.waiting.is_empty() => self.admit_next(place),
                line = self.lines.next(), if may_read => match line {
                    Ok(Some(line)) => self.accept(line),
                    ended => {
                        if let Err(error) = ended {
                            tracing::error!("cannot read standard input: {error}");
                        }
                        self.end.unanswered.close();
                        self.end.reached.cancel();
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

    /// Answers a request with an error, without waiting for the client to read it.
    pub fn refuse(&self, error: &Value, ticket: Ticket) {
        let sending = self.output.send(error);
        tokio::spawn(async move {
            let _ = sending.await;
            drop(ticket);
        });
    }

    fn accept(&mut self, line: Line) -> Option<Incoming> {
        let parsed = parse(&line)?;
        let message = match parsed {
            Parsed::Request(ref message) | Parsed::Invalid(ref message) => message,
            Parsed::Other(message) => {
                if let Some(id) = wire::cancelled_id(&message) {
                    self.withdraw(id);
                }
                return Some(Incoming::Other(message));
            }
        };
        // A subscription is never answered, so the end of input does not wait for it.
        let unanswered = (message["method"] != wire::LISTEN).then(|| self.end.unanswered.token());
        if self.waiting.is_empty()
            && let Ok(place) = self.places.clone().try_acquire_owned()
        {
            return self.admit(parsed, Ticket { _place: place, _unanswered: unanswered });
        }
        let bytes = match &line {
            Line::Whole(text) => size_of::<Waiting>() + text.capacity(),
            Line::TooLong { .. } => size_of::<Waiting>(),
        };
        self.waiting_bytes += bytes;
        self.waiting.push_back(Waiting { id: wire::id_of(message), line, since: Instant::now(), bytes, unanswered });
        None
    }

    fn withdraw(&mut self, id: &Value) {
        let index = self.waiting.iter().position(|waiting| waiting.id == *id);
        if let Some(withdrawn) = index.and_then(|index| self.waiting.remove(index)) {
            self.discard(&withdrawn);
        }
    }

    fn discard(&mut self, waiting: &Waiting) {
        self.waiting_bytes -= waiting.bytes;
        if let Some(Parsed::Request(request)) = parse(&waiting.line) {
            (self.on_dropped)(&request);
        }
    }

    fn admit_next(&mut self, place: OwnedSemaphorePermit) -> Option<Incoming> {
        let Waiting { line, since, bytes, unanswered, .. } = self.waiting.pop_front()?;
        self.waiting_bytes -= bytes;
        let mut parsed = parse(&line)?;
        if let Parsed::Request(request) = &mut parsed {
            note_wait(request, since.elapsed());
        }
        self.admit(parsed, Ticket { _place: place, _unanswered: unanswered })
    }

    fn admit(&self, parsed: Parsed, ticket: Ticket) -> Option<Incoming> {
        match parsed {
            Parsed::Request(request) => Some(Incoming::Request(request, ticket)),
            Parsed::Other(message) => Some(Incoming::Other(message)),
            Parsed::Invalid(error) => {
                self.refuse(&error, ticket);
                None
            }
        }
    }
}

impl End {
    pub fn is_reached(&self) -> bool {
        self.reached.is_cancelled()
    }

    /// Finishes when the input has ended and the last requests have had their time. A client that has closed our
    /// output as well is dead, so its requests get no time at all.
    pub async fn drained(&self) {
        self.reached.cancelled().await;
        let died = async {
            while !is_output_closed() {
                sleep(CLOSED_POLL).await;
            }
        };
        tokio::select! {
            () = died => {}
            _ = timeout(DRAIN, self.unanswered.wait()) => {}
        }
    }
}

/// The time travels in the request, since the gateway that serves it may be another process.
fn note_wait(request: &mut Value, waited: Duration) {
    if request["method"] != "tools/call" || !request["params"].is_object() {
        return;
    }
    let meta = &mut request["params"]["_meta"];
    if meta.is_object() || meta.is_null() {
        meta[WAITED_KEY] = (waited.as_millis() as u64).into();
    }
}

/// Returns `None` for a blank line.
fn parse(line: &Line) -> Option<Parsed> {
    let text = match line {
        Line::Whole(text) => text.strip_prefix("\u{feff}".as_bytes()).unwrap_or(text).trim_ascii(),
        Line::TooLong { id } => {
            let why = format!("The message is over the limit of {} MiB.", MAX_MESSAGE >> 20);
            return Some(Parsed::Invalid(wire::error(id, ErrorCode::INVALID_REQUEST, &why)));
        }
    };
    if text.is_empty() {
        return None;
    }
    let Ok(mut message @ Value::Object(_)) = serde_json::from_slice(text) else {
        let why = "A message is one JSON object on a line.";
        return Some(Parsed::Invalid(wire::error(&Value::Null, ErrorCode::PARSE_ERROR, why)));
    };
    wire::mend(&mut message);
    let is_answer = message.get("result").is_some() || message.get("error").is_some();
    Some(match (message["method"].is_string(), message.get("id")) {
        (true, Some(_)) => Parsed::Request(message),
        (true, None) => Parsed::Other(message),
        (false, _) if is_answer => Parsed::Other(message),
        (false, _) => Parsed::Invalid(wire::invalid_request(&message)),
    })
}
