//! One control connection, read and written line by line.

use std::{io, net::SocketAddr, time::Duration};

use bmahs_device::{
    Output,
    control::{self, Lines},
};
use bmahs_protocol::{Address, Dialect, Envelope, Fields};
use serde_json::Value;
use tokio::{
    io::AsyncWriteExt,
    time::{self, Instant},
};

use crate::{
    exchange::{Exchange, RawRequest},
    json::{ReadFields, expand_short_keys},
    point::{CheckResult, NotPassed, TranscriptLine},
};

/// A transcript keeps at most this many of the lines that a device sends before its reply.
const MAX_OTHER_LINES: usize = 4;
const CLOSE_TIMEOUT: Duration = Duration::from_millis(200);

/// A connection that sends whatever it is given, and repairs nothing that it reads.
pub struct RawConnection {
    pub address: SocketAddr,
    pub hello: CheckResult<RawHello>,
    /// This holds the first line, if there was one.
    pub hello_transcript: Vec<TranscriptLine>,
    /// This request waits for its reply. It outlives a dropped future, so that a token in the reply is not lost.
    pending: Option<Exchange>,
    sent_at: Instant,
    lines: Lines,
    writer: Box<Output<'static>>,
}

#[derive(Clone)]
pub struct RawHello {
    pub dialect: Dialect,
    /// Any short keys are already expanded.
    pub fields: Fields,
    pub flaw: Option<&'static str>,
}

/// A line or datagram, read as far as it can be.
pub struct ParsedMessage {
    pub line: TranscriptLine,
    pub fields: Option<Fields>,
    pub flaw: Option<&'static str>,
}

impl RawConnection {
    /// Connects, and reads the first line.
    pub async fn dial(address: &Address, timeout: Duration) -> io::Result<Self> {
        let stream = time::timeout(timeout, control::connect(address)).await??;
        let peer = stream.peer_addr()?;
        let (reader, writer) = stream.into_split();
        let mut connection = Self {
            address: peer,
            hello: Err(NotPassed::fault("It accepted the connection, but sent no line.")),
            hello_transcript: Vec::new(),
            pending: None,
            sent_at: Instant::now(),
            lines: Lines::new(Box::new(reader)),
            writer: Box::new(writer),
        };
        if let Ok(first) = time::timeout(timeout, connection.next_message()).await {
            if let Ok(message) = &first {
                connection.hello_transcript.push(message.line.clone());
            }
            connection.hello = first.and_then(RawHello::read);
        }
        Ok(connection)
    }

    /// Returns the id in the hello, if the first line was one.
    pub fn device_id(&self) -> Option<&str> {
        self.hello.as_ref().ok().map(|hello| hello.fields.text("id"))
    }

    /// Writes `lines`, which may be several requests. [`reply`](Self::reply) then waits for the first answer.
    pub async fn send(&mut self, request: RawRequest, lines: &str, label: Option<Value>) {
        let transcript = lines.lines().map(TranscriptLine::sent).collect();
        self.expect_reply(request, label, transcript);
        // A connection that is broken shows that when it is read.
        let _ = self.writer.write_all(format!("{lines}\n").as_bytes()).await;
    }

    /// Prepares for a further reply to what was sent.
    pub fn expect_reply(&mut self, request: RawRequest, label: Option<Value>, transcript: Vec<TranscriptLine>) {
        let why = NotPassed::untested("It is not answered yet.");
        let exchange = Exchange::without_reply(request, self.dialect().envelope(), why);
        self.pending = Some(Exchange { label, transcript, ..exchange });
        self.sent_at = Instant::now();
    }

    /// Waits for the next reply, whatever its label. Returns `None` if no request is waiting for one.
    pub async fn reply(&mut self, timeout: Duration) -> Option<Exchange> {
        let name = self.pending.as_ref()?.name();
        let reply = match time::timeout(timeout, self.next_reply()).await {
            Ok(reply) => reply,
            Err(_) => Err(NotPassed::Fault(format!("No reply to {name} came within {:.1} s.", timeout.as_secs_f64()))),
        };
        let pending = self.pending.take()?;
        Some(Exchange { reply, took: self.sent_at.elapsed(), ..pending })
    }

    /// Finishes when the device closes the connection.
    pub async fn closed(&mut self) {
        while self.next_message().await.is_ok() {}
    }

    /// Closes the connection and lets the device do so too, so that it never counts this one beside the next.
    pub async fn close(mut self) {
        let _ = self.writer.shutdown().await;
        let _ = time::timeout(CLOSE_TIMEOUT, self.closed()).await;
    }

    fn dialect(&self) -> Dialect {
        self.hello.as_ref().map(|hello| hello.dialect).unwrap_or_default()
    }

    async fn next_reply(&mut self) -> CheckResult<Fields> {
        let dialect = self.dialect();
        for other_lines in 0.. {
            let message = self.next_message().await?;
            let is_event = message.fields.as_ref().is_some_and(|fields| fields.text("method") == "event");
            let reply = message.fields.filter(|fields| is_reply(fields, dialect.envelope()));
            if let Some(pending) = &mut self.pending {
                pending.flaw = pending.flaw.or(message.flaw);
                if is_event {
                    pending.event = Some(message.line.clone());
                }
                if reply.is_some() || other_lines < MAX_OTHER_LINES {
                    pending.transcript.push(message.line);
                }
            }
            if let Some(reply) = reply {
                return Ok(if dialect == Dialect::Legacy { expand_short_keys(reply) } else { reply });
            }
        }
        Err(NotPassed::fault("It sends lines without end."))
    }

    async fn next_message(&mut self) -> CheckResult<ParsedMessage> {
        match self.lines.next().await {
            Ok(line) => Ok(ParsedMessage::new(&line)),
            Err(why) => Err(NotPassed::Fault(format!("No line could be read: {why}."))),
        }
    }
}

impl RawHello {
    fn read(first: ParsedMessage) -> CheckResult<Self> {
        let mut flaw = first.flaw;
        let Some(message) = first.fields else { return Err(not_a_hello("it is not a JSON object")) };
        let has_method = message.text("method") == "hello";
        if has_method && let Some(params) = message.at("params").as_object() {
            if message.at("jsonrpc") != "2.0" || message.contains_key("id") {
                flaw = Some("is no notification: it needs `jsonrpc` \"2.0\" and no `id`");
            }
            return Ok(Self { dialect: Dialect::V1_2, fields: params.clone(), flaw });
        }
        if message.text("action") != "hello" {
            let why = if has_method { "it has no `params` object" } else { "it has no `method` \"hello\"" };
            return Err(not_a_hello(why));
        }
        if flaw.is_none() && message.at("ok") != true {
            flaw = Some("lacks `ok`: true");
        }
        // An older numbering of the dialects used the same labels, so the keys decide before `protocol` does.
        if message.has("ops") {
            return Ok(Self { dialect: Dialect::Legacy, fields: expand_short_keys(message), flaw });
        }
        let has_modes = message.at("security").has("occupancy") || message.text("protocol") == "bmahs/1.1";
        let dialect = if has_modes { Dialect::V1_1 } else { Dialect::V1_0 };
        Ok(Self { dialect, fields: message, flaw })
    }
}

impl ParsedMessage {
    pub fn new(bytes: &[u8]) -> Self {
        let text = String::from_utf8_lossy(bytes);
        let fields: Option<Fields> = serde_json::from_str(text.trim_start_matches('\u{feff}')).ok();
        let flaw = if str::from_utf8(bytes).is_err() {
            Some("is not UTF-8")
        } else if text.starts_with('\u{feff}') {
            Some("starts with a byte order mark")
        } else if fields.is_none() {
            Some("is not a JSON object")
        } else {
            None
        };
        Self { line: TranscriptLine::received(text.trim_end()), fields, flaw }
    }
}

/// Returns true if a message is a reply, and not an event.
fn is_reply(message: &Fields, envelope: Envelope) -> bool {
    match envelope {
        Envelope::JsonRpc => !message.has("method"),
        Envelope::Flat => message.has("ok") || !message.has("event"),
    }
}

fn not_a_hello(why: &str) -> NotPassed {
    NotPassed::Fault(format!("Its first line is not a hello: {why}."))
}
