//! A subscription that collects between its owner's calls.

use std::{collections::VecDeque, sync::Arc};

use bmahs_ble_decode::Address;
use serde_json::Value;
use tokio::{sync::watch, time::Instant};
use tokio_util::sync::{CancellationToken, DropGuard};

use super::{Listening, Span};
use crate::{blea, results::Ending};

/// What one feed keeps, as JSON: some thousands of short notifications. The oldest make room.
const BUFFER: usize = 1 << 20;
/// A page must fit in a result, with room to spare for the rest of it.
const PAGE: usize = 40_000;

pub struct Feed {
    pub id: u64,
    pub address: Address,
    buffer: watch::Receiver<Buffer>,
    stop: CancellationToken,
}

/// The notifications after a cursor.
pub struct Page {
    /// They are kept as JSON, and so are given as that.
    pub notifications: Vec<Value>,
    /// The next page starts here.
    pub cursor: u64,
    /// How many more there are already.
    pub waiting: u64,
    /// How many were pushed out of the buffer before they were fetched.
    pub dropped: u64,
    /// It comes with the last page of a feed that has ended.
    pub ending: Option<Ending>,
}

#[derive(Default)]
struct Buffer {
    /// As JSON, which takes a fraction of the memory.
    notes: VecDeque<String>,
    bytes: usize,
    /// How many came before the first that is kept.
    gone: u64,
    ending: Option<Ending>,
}

impl Feed {
    /// Collects until the span is over, the link is lost, or the feed is stopped or dropped.
    pub fn start(id: u64, address: Address, mut listening: Listening, span: Span) -> Arc<Self> {
        let ((sender, buffer), stop) = (watch::channel(Buffer::default()), CancellationToken::new());
        let stopped = stop.clone();
        tokio::spawn(async move {
            let running = listening.run(span, |notification| {
                let note = Value::from(blea::notification(&notification)).to_string();
                sender.send_modify(|buffer| buffer.push(note));
            });
            let cut_short = stopped.run_until_cancelled(running).await.and_then(Result::err);
            let ending = listening.stop(cut_short).await;
            sender.send_modify(|buffer| buffer.ending = Some(ending));
        });
        Arc::new(Self { id, address, buffer, stop })
    }

    pub fn has_ended(&self) -> bool {
        self.buffer.borrow().ending.is_some()
    }

    /// How many notifications have come, which is the cursor after the last.
    pub fn received(&self) -> u64 {
        self.buffer.borrow().end()
    }

    /// Finishes once `count` notifications have come in all, or the feed has ended, or at `deadline`.
    pub async fn wait(&self, count: u64, deadline: Instant) {
        let mut buffer = self.buffer.clone();
        _ = tokio::time::timeout_at(deadline, buffer.wait_for(|it| it.ending.is_some() || it.end() >= count)).await;
    }

    pub fn stop_unless_disarmed(&self) -> DropGuard {
        self.stop.clone().drop_guard()
    }

    /// What has come stays to be read.
    pub async fn stop(&self) {
        self.stop.cancel();
        _ = self.buffer.clone().wait_for(|buffer| buffer.ending.is_some()).await;
    }

    pub fn page(&self, cursor: u64, limit: usize) -> Page {
        let buffer = self.buffer.borrow();
        let (start, mut bytes) = (cursor.clamp(buffer.gone, buffer.end()), 0);
        let notes = buffer.notes.iter().skip((start - buffer.gone) as usize).take(limit).take_while(|note| {
            bytes += note.len();
            bytes - note.len() < PAGE
        });
        let notes: Vec<_> = notes.filter_map(|note| serde_json::from_str(note).ok()).collect();
        let next = start + notes.len() as u64;
        let waiting = buffer.end() - next;
        let ending = if waiting == 0 { buffer.ending.clone() } else { None };
        Page { notifications: notes, cursor: next, waiting, dropped: start.saturating_sub(cursor), ending }
    }
}

impl Drop for Feed {
    fn drop(&mut self) {
        self.stop.cancel();
    }
}

impl Buffer {
    fn end(&self) -> u64 {
        self.gone + self.notes.len() as u64
    }

    fn push(&mut self, note: String) {
        self.bytes += note.len();
        self.notes.push_back(note);
        while self.bytes > BUFFER
            && let Some(oldest) = self.notes.pop_front()
        {
            (self.bytes, self.gone) = (self.bytes - oldest.len(), self.gone + 1);
        }
    }
}
