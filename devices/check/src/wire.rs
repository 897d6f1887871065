//! One control connection, line by line.

use std::{io, net::SocketAddr, time::Duration};

use bmahs_device::{
    Output,
    client::{Lines, Socket},
};
use bmahs_protocol::{Address, Dialect, Envelope, Fields};
use serde_json::Value;
use tokio::{
    io::AsyncWriteExt,
    time::{Instant, timeout},
};

use crate::{
    answer::{Answer, Ask},
    point::{Judged, Miss, Said},
    shape::{Read, lengthen},
};

/// How many lines are kept of a device that talks without answering.
const MAX_ASIDES: usize = 4;

pub struct Wire {
    pub peer: SocketAddr,
    pub greeting: Judged<Greeting>,
    /// The first line, if there was one.
    pub said: Vec<Said>,
    /// The request that waits for its reply. It outlives a dropped future, so that a token in the reply is not lost.
    pending: Option<Answer>,
    asked: Instant,
    lines: Lines,
    writer: Box<Output<'static>>,
}

#[derive(Clone)]
pub struct Greeting {
    pub dialect: Dialect,
    /// With the long keys.
    pub fields: Fields,
    pub flaw: Option<&'static str>,
}

/// A line or datagram, read as far as it can be.
pub struct Parsed {
    pub said: Said,
    pub fields: Option<Fields>,
    pub flaw: Option<&'static str>,
}

impl Wire {
    /// Connects, and reads the first line.
    pub async fn dial(address: &Address, patience: Duration) -> io::Result<Self> {
        let Socket { peer, reader, writer } = timeout(patience, Socket::connect(address)).await??;
        let lines = Lines::new(reader);
        let greeting = Err(Miss::broken("It accepted the connection, but sent no line."));
        let mut wire = Self { peer, greeting, said: Vec::new(), pending: None, asked: Instant::now(), lines, writer };
        if let Ok(line) = timeout(patience, wire.next()).await {
            wire.said.extend(line.iter().map(|line| line.said.clone()));
            wire.greeting = line.and_then(Greeting::read);
        }
        Ok(wire)
    }

    /// Writes `line`, which may be several requests. [`reply`](Self::reply) then waits for the first answer.
    pub async fn send(&mut self, ask: Ask, line: &str, label: Option<Value>) {
        let said = line.lines().map(Said::sent).collect();
        self.expect(ask, label, said);
        // A connection that is broken shows that when it is read.
        let _ = self.writer.write_all(format!("{line}\n").as_bytes()).await;
    }

    /// Prepares for a further reply to what was sent.
    pub fn expect(&mut self, ask: Ask, label: Option<Value>, said: Vec<Said>) {
        let answer = Answer::without(ask, self.dialect().envelope(), Miss::unseen("It is not answered yet."));
        (self.pending, self.asked) = (Some(Answer { label, said, ..answer }), Instant::now());
    }

    /// The next reply, whatever its label. `None` if nothing was asked.
    pub async fn reply(&mut self, patience: Duration) -> Option<Answer> {
        let name = self.pending.as_ref()?.name();
        let silence = Miss::Broken(format!("No reply to {name} came within {:.1} s.", patience.as_secs_f64()));
        let message = timeout(patience, self.next_reply()).await.unwrap_or(Err(silence));
        self.pending.take().map(|answer| Answer { message, took: self.asked.elapsed(), ..answer })
    }

    /// Finishes when the device closes the connection.
    pub async fn closed(&mut self) {
        while self.next().await.is_ok() {}
    }

    /// Closes, and lets the device do so too, so that it never counts this connection beside the next.
    pub async fn hang_up(mut self) {
        let _ = self.writer.shutdown().await;
        let _ = timeout(Duration::from_millis(200), self.closed()).await;
    }

    fn dialect(&self) -> Dialect {
        self.greeting.as_ref().map(|greeting| greeting.dialect).unwrap_or_default()
    }

    async fn next_reply(&mut self) -> Judged<Fields> {
        let dialect = self.dialect();
        for asides in 0.. {
            let line = self.next().await?;
            let reply = line.fields.filter(|fields| match dialect.envelope() {
                Envelope::JsonRpc => !fields.has("method"),
                Envelope::Flat => fields.has("ok") || !fields.has("event"),
            });
            if let Some(pending) = &mut self.pending {
                pending.flaw = pending.flaw.or(line.flaw);
                pending.said.extend((reply.is_some() || asides < MAX_ASIDES).then_some(line.said));
            }
            if let Some(reply) = reply {
                return Ok(if dialect == Dialect::Legacy { lengthen(reply) } else { reply });
            }
        }
        Err(Miss::broken("It sends lines without end."))
    }

    async fn next(&mut self) -> Judged<Parsed> {
        let line = self.lines.next().await.map_err(|why| Miss::Broken(format!("No line could be read: {why}.")))?;
        Ok(Parsed::new(&line))
    }
}

fn no_hello(why: &str) -> Miss {
    let example = r#"{"jsonrpc":"2.0","method":"hello","params":{"protocol":"bmahs/1.2","id":"my-lamp",...}}"#;
    Miss::Broken(format!("Its first line is not a hello: {why}. A hello begins like {example}."))
}

impl Greeting {
    fn read(line: Parsed) -> Judged<Self> {
        let mut flaw = line.flaw;
        let Some(message) = line.fields else { return Err(no_hello("it is not a JSON object")) };
        if let (Some(params), "hello") = (message.at("params").as_object(), message.text("method")) {
            if message.at("jsonrpc") != "2.0" || message.contains_key("id") {
                flaw = Some("is no notification: it needs `jsonrpc` \"2.0\" and no `id`");
            }
            return Ok(Self { dialect: Dialect::V1_2, fields: params.clone(), flaw });
        }
        if message.text("action") != "hello" {
            let has_method = message.text("method") == "hello";
            return Err(no_hello(if has_method {
                "it has no `params` object"
            } else {
                "it has no `method` \"hello\""
            }));
        }
        flaw = flaw.or((message.at("ok") != true).then_some("lacks `ok`: true"));
        // An older numbering reused the labels, so the keys decide first.
        let has_modes = message.at("security").has("occupancy") || message.text("protocol") == "bmahs/1.1";
        Ok(match (message.has("ops"), has_modes) {
            (true, _) => Self { dialect: Dialect::Legacy, fields: lengthen(message), flaw },
            (false, true) => Self { dialect: Dialect::V1_1, fields: message, flaw },
            (false, false) => Self { dialect: Dialect::V1_0, fields: message, flaw },
        })
    }
}

impl Parsed {
    pub fn new(bytes: &[u8]) -> Self {
        let text = String::from_utf8_lossy(bytes);
        let fields: Option<Fields> = serde_json::from_str(text.trim_start_matches('\u{feff}')).ok();
        let flaws = [
            (str::from_utf8(bytes).is_err(), "is not UTF-8"),
            (text.starts_with('\u{feff}'), "starts with a byte order mark"),
            (fields.is_none(), "is not a JSON object"),
        ];
        let flaw = flaws.into_iter().find_map(|(is_so, flaw)| is_so.then_some(flaw));
        Self { said: Said::received(text.trim_end()), fields, flaw }
    }
}
