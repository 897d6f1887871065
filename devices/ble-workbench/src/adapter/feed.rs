//! A subscription that collects between its owner's calls.

use std::{collections::VecDeque, sync::Arc};

use bmahs_ble_decode::Address;
use serde_json::Value;
use tokio::{sync::watch, time::Instant};
use tokio_util::sync::{CancellationToken, DropGuard};

use super::{ListenLimit, Listening};
use crate::{blea, results::Ending};

/// A feed keeps this many bytes of JSON, which is some thousands of short notifications. The oldest make room.
const MAX_BUFFER_BYTES: usize = 1 << 20;
/// A page must fit in a result, with room to spare for the rest of it.
const MAX_PAGE_BYTES: usize = 40_000;

/// A feed keeps the notifications of a subscription until its owner fetches them.
pub struct Feed {
    pub id: u64,
    pub address: Address,
    buffer: watch::Receiver<Buffer>,
    stop: CancellationToken,
}

/// A page has the notifications after a cursor.
pub struct Page {
    /// They are kept as JSON, and so are given as that.
    pub notifications: Vec<Value>,
    /// The next page starts here.
    pub cursor: u64,
    /// This many more have come already.
    pub waiting: u64,
    /// This many were pushed out of the buffer before they were fetched.
    pub dropped: u64,
    /// It comes with the last page of a feed that has ended.
    pub ending: Option<Ending>,
}

#[derive(Default)]
struct Buffer {
    /// They are kept as the text of their JSON, which takes a fraction of the memory.
    notifications: VecDeque<String>,
    bytes: usize,
    /// This many came before the first that is kept.
    evicted: u64,
    ending: Option<Ending>,
}

impl Feed {
    /// Collects until the limit is reached, the link is lost, or the feed is stopped or dropped.
    pub fn start(id: u64, address: Address, mut listening: Listening, limit: ListenLimit) -> Arc<Self> {
        let (sender, buffer) = watch::channel(Buffer::default());
        let stop = CancellationToken::new();
        let stopped = stop.clone();
        tokio::spawn(async move {
            let running = listening.run(limit, |notification| {
                let json = Value::from(blea::notification(&notification)).to_string();
                sender.send_modify(|buffer| buffer.push(json));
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

    /// Returns how many notifications have come, which is the cursor after the last.
    pub fn received(&self) -> u64 {
        self.buffer.borrow().end()
    }

    /// Finishes once `count` notifications have come in all, or the feed has ended, or at `deadline`.
    pub async fn wait(&self, count: u64, deadline: Instant) {
        let mut buffer = self.buffer.clone();
        _ = tokio::time::timeout_at(deadline, buffer.wait_for(|it| it.ending.is_some() || it.end() >= count)).await;
    }

    /// Returns a guard that stops the feed when it is dropped.
    pub fn stop_unless_disarmed(&self) -> DropGuard {
        self.stop.clone().drop_guard()
    }

    /// Ends the subscription. What has come stays to be read.
    pub async fn stop(&self) {
        self.stop.cancel();
        _ = self.buffer.clone().wait_for(|buffer| buffer.ending.is_some()).await;
    }

    /// Returns up to `limit` notifications from `cursor` on.
    pub fn page(&self, cursor: u64, limit: usize) -> Page {
        let buffer = self.buffer.borrow();
        let start = cursor.clamp(buffer.evicted, buffer.end());
        let mut notifications = Vec::new();
        let mut bytes = 0;
        for json in buffer.notifications.iter().skip((start - buffer.evicted) as usize).take(limit) {
            if bytes >= MAX_PAGE_BYTES {
                break;
            }
            bytes += json.len();
            if let Ok(notification) = serde_json::from_str(json) {
                notifications.push(notification);
            }
        }
        let next = start + notifications.len() as u64;
        let waiting = buffer.end() - next;
        let ending = if waiting == 0 { buffer.ending.clone() } else { None };
        Page { notifications, cursor: next, waiting, dropped: start.saturating_sub(cursor), ending }
    }
}

impl Drop for Feed {
    fn drop(&mut self) {
        self.stop.cancel();
    }
}

impl Buffer {
    fn end(&self) -> u64 {
        self.evicted + self.notifications.len() as u64
    }

    fn push(&mut self, json: String) {
        self.bytes += json.len();
        self.notifications.push_back(json);
        while self.bytes > MAX_BUFFER_BYTES
            && let Some(oldest) = self.notifications.pop_front()
        {
            self.bytes -= oldest.len();
            self.evicted += 1;
        }
    }
}
