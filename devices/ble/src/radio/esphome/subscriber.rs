//! What we know and do as a proxy's subscriber, for the life of one connection. It opens no socket and reads no clock.
//!
//! A proxy sends its Bluetooth messages to one subscriber, and tells nobody when another takes its place. So whenever
//! it has been quiet, we ask something whose answer only the subscriber gets. If it answers pings but not that, the
//! subscription is lost.

use std::{mem, time::Duration};

use tokio::sync::mpsc;
use tokio_util::sync::CancellationToken;

use super::{
    advertisements::Advertisers,
    error::ProxyError,
    links::Links,
    messages::{Attribute, Frame, Number, RawAdvertisements, ScannerState, SlotState, feature, id},
    node::NodeInfo,
    outbox::Outbox,
};
use crate::{
    clock::Time,
    radio::{REPORT_BACKLOG, Report},
};

/// [`Subscriber::tick`] is called this often. Ticks are counted, so a suspended process takes no proxy for silent.
pub const TICK: Duration = Duration::from_secs(5);
/// A proxy that has sent nothing at all for this many ticks is gone.
const MAX_SILENT_TICKS: u32 = 4;
/// A proxy drops a reply when its buffer is full, so it takes this many unanswered probes to show a lost subscription.
const MAX_UNANSWERED_PROBES: u32 = 3;
/// A proxy that only listens cannot be probed. After this many ticks without an advertisement, it may be lost.
const MAX_QUIET_TICKS: u32 = 9;
/// The probe reads from this address, which no peripheral has, since a random address is never all ones.
const NOBODY: u64 = 0xFFFF_FFFF_FFFF;
const RAW_ADVERTISEMENTS_FLAG: u32 = 1;
const PASSIVE_MODE: u32 = 0;
const ACTIVE_MODE: u32 = 1;
const SCANNER_RUNNING: u32 = 2;

pub struct Subscriber {
    pub node: NodeInfo,
    pub links: Links,
    pub advertisers: Advertisers,
    pub outbox: Outbox,
    /// This is cancelled once the proxy has shown that we are its subscriber, or the connection has ended.
    pub settled: CancellationToken,
    /// We found the scanner passive, on this connection or an earlier one, and have to leave it so.
    pub was_passive: bool,
    has_asked_for_active: bool,
    has_seen_slots: bool,
    is_scanner_running: bool,
    reports: Option<mpsc::Sender<Report>>,
    /// This many ticks have passed since the last message of any kind.
    silent_ticks: u32,
    /// This many ticks have passed since the last message that only a subscriber gets.
    quiet_ticks: u32,
    /// A probe has been sent since then, and no pong has followed it yet.
    is_probing: bool,
    /// This many probes have been followed by a pong, but not by their own answer.
    unanswered_probes: u32,
    /// This is cancelled by the next pong.
    next_pong: CancellationToken,
    last_heard: Time,
    /// The connection has been stalled since then, so what comes until the next pong may be that old.
    stalled_since: Option<Time>,
    ended: Option<ProxyError>,
}

impl Subscriber {
    /// Subscribes, which takes the proxy from any other client.
    pub fn new(node: NodeInfo, was_passive: bool, outbox: Outbox, now: Time) -> Self {
        let mut subscriber = Self {
            links: Links::new(&node),
            node,
            advertisers: Advertisers::default(),
            outbox,
            settled: CancellationToken::new(),
            was_passive,
            has_asked_for_active: false,
            has_seen_slots: false,
            is_scanner_running: true,
            reports: None,
            silent_ticks: 0,
            quiet_ticks: 0,
            is_probing: false,
            unanswered_probes: 0,
            next_pong: CancellationToken::new(),
            last_heard: now,
            stalled_since: None,
            ended: None,
        };
        let flags = if subscriber.node.has(feature::RAW_ADVERTISEMENTS) { RAW_ADVERTISEMENTS_FLAG } else { 0 };
        subscriber.outbox.send(Frame::new(id::SUBSCRIBE, &Number { value: flags }));
        subscriber.probe();
        subscriber
    }

    /// Returns true if the proxy shows at once that it has accepted a subscriber.
    pub fn expects_confirmation(&self) -> bool {
        self.node.has(feature::CONNECTIONS) || self.node.has(feature::SCANNER_STATE)
    }

    /// Returns why the connection has ended, if it has.
    pub fn ended(&self) -> Option<&ProxyError> {
        self.ended.as_ref()
    }

    /// Returns a channel for the reports from now on. It closes when the connection ends, or too many are waiting.
    pub fn listen(&mut self) -> Result<mpsc::Receiver<Report>, ProxyError> {
        if let Some(reason) = &self.ended {
            return Err(reason.clone());
        }
        let (sender, receiver) = mpsc::channel(REPORT_BACKLOG);
        self.reports = Some(sender);
        Ok(receiver)
    }

    /// Returns how many reports are waiting to be taken.
    pub fn backlog(&self) -> usize {
        self.reports.as_ref().map_or(0, |reports| REPORT_BACKLOG - reports.capacity())
    }

    /// Sends a ping. The token is cancelled when the proxy has answered one, or the connection has ended.
    pub fn ping(&mut self) -> CancellationToken {
        self.outbox.send(Frame::empty(id::PING));
        self.next_pong.clone()
    }

    pub fn receive(&mut self, frame: Frame, now: Time) {
        if self.ended.is_some() {
            return;
        }
        self.silent_ticks = 0;
        self.last_heard = now;
        if let Err(error) = self.dispatch(frame, self.stalled_since.unwrap_or(now)) {
            self.end(error);
        }
    }

    pub fn tick(&mut self) {
        if self.silent_ticks >= MAX_SILENT_TICKS {
            return self.end(ProxyError::silent());
        }
        // The ping of the last tick has not been answered.
        if self.silent_ticks >= 2 && self.stalled_since.is_none() {
            self.stalled_since = Some(self.last_heard);
        }
        let may_be_lost = self.quiet_ticks >= MAX_QUIET_TICKS;
        if may_be_lost && !self.is_confirmed() {
            return self.end(ProxyError::Busy);
        }
        if may_be_lost || self.unanswered_probes > 0 || self.stalled_since.is_some() || !self.is_scanner_running {
            self.report(Report::Gap);
        }
        if self.quiet_ticks > 0 || self.stalled_since.is_some() {
            self.probe();
        }
        // Until we are the subscriber, the links are another client's.
        if self.is_confirmed() && self.unanswered_probes == 0 {
            self.links.sweep(&mut self.outbox);
        }
        self.silent_ticks += 1;
        self.quiet_ticks = self.quiet_ticks.saturating_add(1);
    }

    /// Frees our slots, puts the scan mode back and says goodbye, as far as the connection still carries that.
    pub fn end(&mut self, reason: ProxyError) {
        if self.ended.is_some() {
            return;
        }
        self.links.close(&mut self.outbox);
        // A client that has taken over has set the mode that it wants.
        if self.is_confirmed() && reason != ProxyError::Taken {
            if self.was_passive {
                self.outbox.send(Frame::new(id::SET_SCAN_MODE, &Number { value: PASSIVE_MODE }));
            }
            self.outbox.send(Frame::empty(id::UNSUBSCRIBE));
        }
        self.outbox.send(Frame::empty(id::GOODBYE_REQUEST));
        self.outbox.close();
        self.reports = None;
        self.ended = Some(reason);
        self.settled.cancel();
        self.next_pong.cancel();
    }

    fn is_confirmed(&self) -> bool {
        self.settled.is_cancelled()
    }

    fn dispatch(&mut self, frame: Frame, heard_at: Time) -> Result<(), ProxyError> {
        match frame.id {
            id::RAW_ADVERTISEMENTS => {
                for raw in &frame.decode::<RawAdvertisements>()?.advertisements {
                    if let Some(sighting) = self.advertisers.hear_raw(raw, heard_at) {
                        self.report(Report::Sighting(sighting));
                    }
                }
            }
            id::PARSED_ADVERTISEMENT => {
                if let Some(sighting) = self.advertisers.hear_parsed(&frame.decode()?, heard_at) {
                    self.report(Report::Sighting(sighting));
                }
            }
            id::SCANNER_STATE => self.update_scanner(&frame.decode()?),
            id::PING | id::PONG | id::GOODBYE_REQUEST | id::SLOTS => return self.dispatch_common(frame),
            _ => {
                if !self.links.receive(frame, &mut self.outbox)? {
                    return Ok(());
                }
            }
        }
        self.quiet_ticks = 0;
        self.is_probing = false;
        self.unanswered_probes = 0;
        if !self.is_confirmed() {
            self.settled.cancel();
            if self.node.can_connect() {
                self.outbox.send(Frame::empty(id::SLOTS_REQUEST));
            }
        }
        Ok(())
    }

    /// Takes a message that any client may get.
    fn dispatch_common(&mut self, frame: Frame) -> Result<(), ProxyError> {
        match frame.id {
            id::PING => self.outbox.send(Frame::empty(id::PONG)),
            id::PONG => self.take_pong()?,
            id::SLOTS => self.take_slots(frame.decode()?),
            _ => {
                self.outbox.send(Frame::empty(id::GOODBYE));
                return Err(ProxyError::hung_up());
            }
        }
        Ok(())
    }

    /// The first list after we have subscribed shows the links that the last subscriber has left, which fill slots.
    fn take_slots(&mut self, state: SlotState) {
        self.links.update_slots(state);
        if self.is_confirmed() && !mem::replace(&mut self.has_seen_slots, true) {
            self.links.free_strays(&mut self.outbox);
        }
    }

    fn take_pong(&mut self) -> Result<(), ProxyError> {
        mem::take(&mut self.next_pong).cancel();
        if self.stalled_since.take().is_some() {
            self.report(Report::Gap);
        }
        if !mem::take(&mut self.is_probing) {
            return Ok(());
        }
        self.unanswered_probes += 1;
        if self.unanswered_probes >= MAX_UNANSWERED_PROBES {
            return Err(if self.is_confirmed() { ProxyError::Taken } else { ProxyError::Busy });
        }
        Ok(())
    }

    /// Sends the question that only the subscriber gets an answer to, if there is one, and then a ping.
    fn probe(&mut self) {
        if self.node.has(feature::CONNECTIONS) {
            self.outbox.send(Frame::new(id::READ, &Attribute { address: NOBODY, handle: 1 }));
            self.is_probing = true;
        }
        self.outbox.send(Frame::empty(id::PING));
    }

    /// Names and some sensors' data come only in scan responses, so a passive scanner is asked to be active. It is
    /// asked once, since some cannot be, and another client may have its reasons.
    fn update_scanner(&mut self, scanner: &ScannerState) {
        self.is_scanner_running = scanner.state == SCANNER_RUNNING;
        if scanner.mode == PASSIVE_MODE && !self.has_asked_for_active {
            self.has_asked_for_active = true;
            self.was_passive = true;
            self.outbox.send(Frame::new(id::SET_SCAN_MODE, &Number { value: ACTIVE_MODE }));
        }
    }

    fn report(&mut self, report: Report) {
        if let Some(reports) = &self.reports
            && reports.try_send(report).is_err()
        {
            self.reports = None;
        }
    }
}
