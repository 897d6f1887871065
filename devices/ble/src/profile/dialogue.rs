//! Requests and replies in one turn, as steps and scripts both make them.

use std::collections::VecDeque;

use tokio::time::{Instant, timeout_at};
use tokio_util::sync::DropGuard;

use crate::{
    central::{Connection, Subscription},
    radio::{Error, Handle, Notification},
};

/// No more than this many notifications wait while another characteristic is listened to.
const MAX_BACKLOG: usize = 1024;

pub struct Dialogue<'a> {
    pub connection: &'a mut Connection,
    replies: Subscription,
    backlog: VecDeque<Notification>,
    /// This is set once a reply is overdue, and ends the link when the dialogue ends.
    closes_link: Option<DropGuard>,
}

impl<'a> Dialogue<'a> {
    /// Subscribes to all that replies may come from, so that none is missed.
    pub async fn open(connection: &'a mut Connection, handles: &[Handle]) -> Result<Self, Error> {
        let mut replies = connection.subscription();
        for handle in handles {
            connection.subscribe(&mut replies, *handle).await?;
        }
        Ok(Self { connection, replies, backlog: VecDeque::new(), closes_link: None })
    }

    /// Forgets what has come so far, which cannot be the reply to what is sent next.
    pub fn discard(&mut self) {
        self.replies.discard_pending();
        self.backlog.clear();
    }

    /// Returns the oldest notification of `handle` that has not been taken, unless there is none by `deadline`.
    pub async fn receive(&mut self, handle: Handle, deadline: Instant) -> Result<Option<Vec<u8>>, Error> {
        // If this fails or is cancelled, the reply may still come, and the next caller must not get it.
        let closes_link = self.connection.retire_unless_disarmed();
        let value = loop {
            if self.replies.dropped() > 0 || self.backlog.len() > MAX_BACKLOG {
                return Err(Error::Unexpected("notifications came faster than they could be taken".into()));
            }
            if let Some(index) = self.backlog.iter().position(|waiting| waiting.handle == handle) {
                break self.backlog.remove(index).map(|notification| notification.value);
            }
            let Ok(notification) = timeout_at(deadline, self.replies.next()).await else { break None };
            self.backlog.push_back(notification?);
        };
        closes_link.disarm();
        Ok(value)
    }

    /// Notes that a reply has not come, which is a failure unless it is optional. It may still be due when the turn
    /// ends, so the link ends then too, and the next caller cannot get it.
    pub fn note_missing_reply(&mut self, is_optional: bool) -> Result<(), Error> {
        if self.closes_link.is_none() {
            self.closes_link = Some(self.connection.retire_unless_disarmed());
        }
        if is_optional { Ok(()) } else { Err(Error::TimedOut("waiting for the reply")) }
    }
}
