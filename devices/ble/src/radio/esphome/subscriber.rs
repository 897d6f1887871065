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
    messages::{Attribute, Frame, Number, ScannerState, SlotState, feature, id},
    node::NodeInfo,
    outbox::Outbox,
    pings::{PING_INTERVAL, PING_TIMEOUT, Pings},
};
use crate::{
    clock::Time,
    radio::{REPORT_BACKLOG, Report, Sighting},
};

/// [`Subscriber::tick`] is called this often. Ticks are counted, so a suspended process takes no proxy for silent.
pub const TICK: Duration = Duration::from_secs(5);
/// A proxy that has had a ping to answer for all of this many ticks is gone, or too far behind to be of use.
const MAX_TICKS_BEHIND: u32 = 4;
/// A proxy that may be this far behind has stalled. That is a gap, and its packets get the greatest age they can have.
const STALL_THRESHOLD: Duration = Duration::from_secs(10);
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
const SCANNER_FAILED: u32 = 3;
/// A proxy restarts its scanner every few minutes, which takes less than this. A longer pause is a gap.
const MAX_HARMLESS_PAUSE: Duration = Duration::from_secs(1);
/// A proxy stops its scanner while it connects, but not for this long.
const MAX_SCANNER_PAUSE: Duration = Duration::from_secs(60);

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
    /// The scanner has not been running since this time.
    scanner_stopped: Option<Time>,
    /// The scanner has failed, and has not run since.
    has_scanner_failed: bool,
    reports: Option<mpsc::Sender<Report>>,
    pings: Pings,
    /// This many ticks have passed since every ping was last answered.
    ticks_behind: u32,
    /// This many ticks have passed since the last message that only a subscriber gets.
    quiet_ticks: u32,
    /// This many probes have been followed by a pong since then, but not by their own answer.
    unanswered_probes: u32,
    /// The last packet was given this time.
    last_heard: Time,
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
            scanner_stopped: None,
            has_scanner_failed: false,
            reports: None,
            pings: Pings::new(now),
            ticks_behind: 0,
            quiet_ticks: 0,
            unanswered_probes: 0,
            last_heard: now,
            ended: None,
        };
        let flags = if subscriber.node.has(feature::RAW_ADVERTISEMENTS) { RAW_ADVERTISEMENTS_FLAG } else { 0 };
        subscriber.outbox.send(Frame::new(id::SUBSCRIBE, &Number { value: flags }));
        subscriber.probe(now);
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

    pub fn is_scanner_broken(&self, now: Time) -> bool {
        self.has_scanner_failed || self.has_scanner_paused_for(MAX_SCANNER_PAUSE, now)
    }

    /// Returns true if a ping has gone unanswered for too long.
    pub fn is_hung(&self, now: Time) -> bool {
        self.pings.waiting_since().is_some_and(|sent| sent.age(now) >= PING_TIMEOUT)
    }

    /// Returns how many reports are waiting to be taken.
    pub fn backlog(&self) -> usize {
        self.reports.as_ref().map_or(0, |reports| REPORT_BACKLOG - reports.capacity())
    }

    /// Sends a ping. The token is cancelled when the proxy has answered it, or the connection has ended.
    pub fn ping(&mut self, now: Time) -> CancellationToken {
        let answered = self.pings.send(false, now, &mut self.outbox);
        if self.ended.is_some() {
            self.pings.give_up();
        }
        answered
    }

    /// This is called at each [`PING_INTERVAL`]. A proxy that is behind gets no more to do.
    pub fn measure_delay(&mut self, now: Time) {
        if self.pings.are_all_answered() {
            self.ping(now);
        }
    }

    pub fn receive(&mut self, frame: Frame, now: Time) {
        if self.ended.is_some() {
            return;
        }
        if let Err(error) = self.dispatch(frame, now) {
            self.end(error);
        }
    }

    pub fn tick(&mut self, now: Time) {
        if self.ticks_behind >= MAX_TICKS_BEHIND {
            return self.end(ProxyError::silent());
        }
        let may_be_lost = self.quiet_ticks >= MAX_QUIET_TICKS;
        if may_be_lost && !self.is_confirmed() {
            return self.end(ProxyError::Busy);
        }
        if may_be_lost
            || self.unanswered_probes > 0
            || self.is_stalled(now)
            || self.has_scanner_paused_for(MAX_HARMLESS_PAUSE, now)
        {
            self.report(Report::Gap);
        }
        if self.quiet_ticks > 0 {
            self.probe(now);
        }
        // Until we are the subscriber, the links are another client's.
        if self.is_confirmed() && self.unanswered_probes == 0 {
            self.links.sweep(&mut self.outbox);
        }
        if !self.pings.are_all_answered() {
            self.ticks_behind += 1;
        }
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
        self.pings.give_up();
    }

    fn is_confirmed(&self) -> bool {
        self.settled.is_cancelled()
    }

    fn has_scanner_paused_for(&self, length: Duration, now: Time) -> bool {
        self.scanner_stopped.is_some_and(|since| since.age(now) >= length)
    }

    fn is_stalled(&self, now: Time) -> bool {
        self.pings.caught_up_to().age(now) >= STALL_THRESHOLD
    }

    /// Returns the time to give a packet that arrives now. It never runs backwards, since they come in order.
    fn date_packet(&mut self, now: Time) -> Time {
        self.last_heard = if self.is_stalled(now) { self.last_heard.max(self.pings.caught_up_to()) } else { now };
        self.last_heard
    }

    fn dispatch(&mut self, frame: Frame, now: Time) -> Result<(), ProxyError> {
        match frame.id {
            id::RAW_ADVERTISEMENTS => {
                let heard_at = self.date_packet(now);
                for raw in &frame.decode_advertisements()? {
                    if let Some(sighting) = self.advertisers.hear_raw(raw, heard_at) {
                        self.report_sighting(sighting);
                    }
                }
            }
            id::PARSED_ADVERTISEMENT => {
                let heard_at = self.date_packet(now);
                if let Some(sighting) = self.advertisers.hear_parsed(&frame.decode()?, heard_at) {
                    self.report_sighting(sighting);
                }
            }
            id::SCANNER_STATE => self.update_scanner(&frame.decode()?, now),
            id::PING | id::PONG | id::GOODBYE_REQUEST | id::SLOTS => return self.dispatch_common(frame, now),
            _ => {
                if !self.links.receive(frame, &mut self.outbox)? {
                    return Ok(());
                }
            }
        }
        self.quiet_ticks = 0;
        self.pings.settle_probes();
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
    fn dispatch_common(&mut self, frame: Frame, now: Time) -> Result<(), ProxyError> {
        match frame.id {
            id::PING => self.outbox.send(Frame::empty(id::PONG)),
            id::PONG => self.take_pong(now)?,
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

    fn take_pong(&mut self, now: Time) -> Result<(), ProxyError> {
        if self.is_stalled(now) {
            self.report(Report::Gap);
        }
        let Some(ping) = self.pings.take_pong() else { return Ok(()) };
        if self.pings.are_all_answered() {
            self.ticks_behind = 0;
        }
        // After a delay, only a new ping can show that it is over.
        if ping.sent.age(now) > PING_INTERVAL {
            self.measure_delay(now);
        }
        if !ping.is_probe {
            return Ok(());
        }
        self.unanswered_probes += 1;
        if self.unanswered_probes >= MAX_UNANSWERED_PROBES {
            return Err(if self.is_confirmed() { ProxyError::Taken } else { ProxyError::Busy });
        }
        Ok(())
    }

    /// Sends the question that only the subscriber gets an answer to, if there is one, and then a ping.
    fn probe(&mut self, now: Time) {
        let can_ask = self.node.has(feature::CONNECTIONS);
        if can_ask {
            self.outbox.send(Frame::new(id::READ, &Attribute { address: NOBODY, handle: 1 }));
        }
        self.pings.send(can_ask, now, &mut self.outbox);
    }

    /// Names and some sensors' data come only in scan responses, so a passive scanner is asked to be active. It is
    /// asked once, since some cannot be, and another client may have its reasons.
    fn update_scanner(&mut self, scanner: &ScannerState, now: Time) {
        if scanner.state == SCANNER_FAILED || self.has_scanner_paused_for(MAX_HARMLESS_PAUSE, now) {
            self.report(Report::Gap);
        }
        if scanner.state == SCANNER_RUNNING {
            self.scanner_stopped = None;
            self.has_scanner_failed = false;
        } else {
            self.scanner_stopped.get_or_insert(now);
            self.has_scanner_failed |= scanner.state == SCANNER_FAILED;
        }
        if scanner.mode == PASSIVE_MODE && !self.has_asked_for_active {
            self.has_asked_for_active = true;
            self.was_passive = true;
            self.outbox.send(Frame::new(id::SET_SCAN_MODE, &Number { value: ACTIVE_MODE }));
        }
    }

    fn report_sighting(&mut self, sighting: Sighting) {
        self.report(Report::Sighting(Sighting { not_before: Some(self.pings.caught_up_to()), ..sighting }));
    }

    fn report(&mut self, report: Report) {
        if let Some(reports) = &self.reports
            && reports.try_send(report).is_err()
        {
            self.reports = None;
        }
    }
}
