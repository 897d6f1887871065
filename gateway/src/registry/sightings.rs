//! The registry learns here what discovery has heard: claims that a device is somewhere, or that it has gone.

use std::{
    net::{IpAddr, SocketAddr},
    time::Duration,
};

use bmahs_protocol::{Address, Announce, DeviceId, Goodbye};
use tokio::time::Instant;

use super::{
    Entry, Job, MAX_DEVICES, Registry, Route,
    entry::{HelloState, Rival, RivalKind},
    queue::Blocked,
};

const MAX_RIVALS: usize = 8;
const MAX_SENDERS: usize = 4;
/// An address that did not answer for an id is tried again after this long. While the device is in order at its known
/// address, the delay doubles with each failure, up to about a minute.
const RIVAL_RETRY: Duration = Duration::from_secs(1);
const MAX_RETRY_DOUBLINGS: u32 = 6;

/// A sighting is an unproven claim that a device is at an address that we may dial.
pub struct Sighting<'a> {
    pub announce: &'a Announce,
    pub address: Address,
    /// This is who multicast it. It is `None` for mDNS.
    pub sender: Option<SocketAddr>,
}

impl Registry {
    /// Takes in a sighting, and has a hello read if the sighting gives a reason to.
    pub fn observe(&mut self, sighting: Sighting<'_>, now: Instant) {
        let Sighting { announce, address, sender } = sighting;
        let id = announce.identity.id.clone();
        let lifetime = announce.lifetime().min(self.max_silence);
        let is_new = !self.entries.contains_key(&id);
        if is_new && self.make_room() {
            self.insert(Entry::new(&announce.identity, Route::Tcp(address.clone()), now));
        }
        let Some(entry) = self.entries.get_mut(&id) else { return };
        // No claim takes the id of a device in this process.
        if entry.address().is_none() {
            return;
        }

        // A single lost announce is common, and does not count.
        let long_silence = announce.heartbeat * 3;
        let is_changed = entry.note_announced(&announce.identity, &address, sender.is_some());
        let mut has_gone_quiet = false;
        if entry.address() != Some(&address) {
            let mut claim = Rival::new(address, RivalKind::Unchecked);
            let mut was_silent = false;
            if let Some(sender) = sender {
                claim.sender = Some(sender.ip());
                claim.expires = Some(now + lifetime);
                claim.heard = Some(now);
                let last_heard = entry.rival(&claim.address).and_then(|known| known.heard);
                was_silent = last_heard.is_some_and(|heard| now > heard + long_silence);
            }
            match weigh_claim(entry, claim, is_changed || was_silent, now) {
                // Heard on another of its networks only, it may have lost the one that we use.
                ClaimOutcome::SameDevice => {
                    if entry.overdue.is_some_and(|overdue| now >= overdue) {
                        entry.overdue = None;
                        has_gone_quiet = true;
                    }
                }
                ClaimOutcome::Ignored => return,
                ClaimOutcome::Check(address) => {
                    self.enqueue(Job { id, address, lane: sender });
                    return;
                }
            }
        } else if let Some(sender) = sender {
            entry.own_sender = Some(sender.ip());
            entry.overdue = Some(now + announce.heartbeat * 3 / 2);
        }

        let silence = now.saturating_duration_since(entry.last_seen);
        if sender.is_some() && !entry.senders.is_empty() && silence > long_silence {
            self.history.note_silence(&id, silence);
            entry.hello_state.shorten_delay();
        }
        entry.last_seen = now;
        match sender {
            Some(sender) => {
                entry.lifetime = lifetime;
                entry.senders.retain(|known| known.ip() != sender.ip());
                entry.senders.insert(0, sender);
                entry.senders.truncate(MAX_SENDERS);
            }
            None => entry.in_mdns = true,
        }
        if is_new || is_changed || has_gone_quiet || entry.hello_state.is_due(now) {
            self.reread(&id);
        }
        // Devices do not keep TXT up to date, so it only fills the gap until the hello.
        if sender.is_some() || is_new {
            self.set_status(&id, announce.status.clone());
        }
    }

    /// Takes in an mDNS record, whose `addresses` have the likeliest first. They need not be one device's: twins share
    /// a host name, and a cache keeps the address that a device has just left.
    pub fn mdns_resolved(&mut self, announce: Announce, addresses: &[Address], now: Instant) {
        let id = announce.identity.id.clone();
        let in_use = self.get(&id).and_then(Entry::address);
        let Some(main) = addresses.iter().find(|at| Some(*at) == in_use).or(addresses.first()) else { return };
        self.observe(Sighting { announce: &announce, address: main.clone(), sender: None }, now);

        let is_ipv6 = |address: &Address| address.socket().is_some_and(|socket| socket.is_ipv6());
        for address in addresses.iter().filter(|address| *address != main).take(MAX_RIVALS / 2) {
            let Some(entry) = self.entries.get_mut(&id) else { continue };
            if entry.address().is_none_or(|own| own == address) {
                continue;
            }
            // Most devices have addresses of both families, and would pay a connection for each.
            let kind = if is_ipv6(address) { RivalKind::Spare } else { RivalKind::Unchecked };
            let claim = Rival::new(address.clone(), kind);
            if let ClaimOutcome::Check(address) = weigh_claim(entry, claim, false, now) {
                self.enqueue(Job { id: id.clone(), address, lane: None });
            }
        }
    }

    /// Takes in a goodbye. Anyone can say goodbye for any id, so it counts only from where that device was heard.
    pub fn goodbye(&mut self, goodbye: &Goodbye, sender: IpAddr, now: Instant) {
        let Some(entry) = self.entries.get_mut(&goodbye.id) else { return };
        let means = |address: &Address, was_announced_by_sender: bool| {
            let Some(socket) = address.socket() else { return false };
            let is_its_port = goodbye.port.is_none_or(|port| port == socket.port());
            is_its_port && (was_announced_by_sender || socket.ip() == sender)
        };
        let is_its_sender = entry.senders.iter().any(|known| known.ip() == sender);
        let means_it = entry.address().is_some_and(|address| means(address, is_its_sender));
        let means_twin = |rival: &Rival| {
            matches!(rival.kind, RivalKind::Unchecked | RivalKind::Twin)
                && means(&rival.address, rival.sender == Some(sender))
        };
        if entry.rivals.iter().any(means_twin) {
            // If it could be either, the twin's next announce has both checked again.
            self.edit_rivals(&goodbye.id, |rivals| rivals.retain(|rival| !means_twin(rival)));
        } else if means_it && !entry.is_static {
            self.leave(&goodbye.id, "goodbye", now);
        }
    }

    /// Notes that the mDNS record for `id` at `addresses` has gone.
    pub fn mdns_removed(&mut self, id: &DeviceId, addresses: &[Address], now: Instant) {
        self.edit_rivals(id, |rivals| {
            rivals.retain(|rival| rival.expires.is_some() || !addresses.contains(&rival.address));
        });
        let Some(entry) = self.entries.get_mut(id) else { return };
        if entry.address().is_some_and(|address| addresses.contains(address)) {
            entry.in_mdns = false;
            // One that also announces says its own goodbye, or falls silent.
            if entry.senders.is_empty() && !entry.is_static {
                self.leave(id, "goodbye", now);
            }
        }
    }

    /// Forgets what has been silent for too long, and retries what failed. It must be called about once a second.
    pub fn tick(&mut self, now: Instant) {
        let is_expired = |rival: &Rival| rival.expires.is_some_and(|expires| expires <= now);
        let mut silent = Vec::new();
        let mut due = Vec::new();
        let mut with_expired_rivals = Vec::new();
        for (id, entry) in self.entries.iter().filter(|(_, entry)| entry.address().is_some()) {
            let is_kept = entry.is_static || entry.in_mdns;
            let is_worth_a_retry = match entry.hello_state {
                HelloState::Failed { at, failures } => {
                    at <= entry.last_seen || failures < HelloState::UNPROMPTED_RETRIES
                }
                _ => false,
            };
            if !is_kept && now >= entry.last_seen + entry.lifetime {
                silent.push(id.clone());
            } else if entry.hello_state.is_due(now) && (is_worth_a_retry || (entry.in_mdns && entry.hello.is_none())) {
                due.push(id.clone());
            }
            if entry.rivals.iter().any(is_expired) {
                with_expired_rivals.push(id.clone());
            }
        }
        for id in &with_expired_rivals {
            self.edit_rivals(id, |rivals| rivals.retain(|rival| !is_expired(rival)));
        }
        for id in &silent {
            self.history.note_silence(id, self.entries[id].lifetime);
            self.leave(id, "silent", now);
        }
        for id in &due {
            self.reread(id);
        }
        self.queue.blocked.retain(|_, blocked| match blocked {
            Blocked::Dialling => true,
            Blocked::Until(until) => *until > now,
        });
        self.memory.sweep();
    }

    /// Removes a device. A twin that only mDNS knows will not speak again, so it takes over now.
    fn leave(&mut self, id: &DeviceId, reason: &str, now: Instant) {
        let successor = self.entries.get(id).and_then(|entry| {
            let twin = entry.rivals.iter().find(|rival| rival.kind == RivalKind::Twin && rival.expires.is_none())?;
            Some(Entry { in_mdns: true, ..Entry::new(entry.identity(), Route::Tcp(twin.address.clone()), now) })
        });
        self.remove(id, reason);
        if let Some(successor) = successor {
            self.insert(successor);
            self.reread(id);
        }
    }

    /// Returns true if there is room for another device. To make some, it evicts one that never gave a hello.
    pub(super) fn make_room(&mut self) -> bool {
        if self.entries.len() >= MAX_DEVICES
            && let Some((_, oldest)) = self.undescribed.pop_first()
        {
            self.remove(&oldest, "evicted");
        }
        self.entries.len() < MAX_DEVICES
    }
}

/// This is what follows from a claim that a known id is at another address.
enum ClaimOutcome {
    SameDevice,
    Check(Address),
    Ignored,
}

/// Weighs a claim that `entry`'s id is at another address. It `is_unusual` if it differs from the last one for that
/// address, or follows a silence there.
fn weigh_claim(entry: &mut Entry, mut claim: Rival, is_unusual: bool, now: Instant) -> ClaimOutcome {
    let named_by_hello = entry.hello.as_ref().is_some_and(|hello| hello.control.as_ref() == Some(&claim.address));
    let is_in_order = entry.fault.is_none() && entry.overdue.is_none_or(|overdue| now < overdue);
    if let Some(known) = entry.rival(&claim.address) {
        known.sender = claim.sender.or(known.sender);
        known.expires = claim.expires.or(known.expires);
        known.heard = claim.heard.or(known.heard);
        let needs_check = match known.kind {
            // A twin may have been given an address that used to be a second one of this device.
            RivalKind::Alias if is_unusual && !named_by_hello => true,
            RivalKind::Alias => return ClaimOutcome::SameDevice,
            RivalKind::Spare => true,
            // mDNS does not repeat a claim, so one of its own must not be put off.
            RivalKind::Absent(since) if is_in_order && !is_unusual && claim.sender.is_some() => {
                let doublings = known.failures.saturating_sub(1).min(MAX_RETRY_DOUBLINGS);
                now >= since + RIVAL_RETRY * 2_u32.pow(doublings)
            }
            RivalKind::Absent(since) => now >= since + RIVAL_RETRY,
            RivalKind::Unchecked | RivalKind::Twin => false,
        };
        if !needs_check || claim.kind == RivalKind::Spare {
            return ClaimOutcome::Ignored;
        }
        known.kind = RivalKind::Unchecked;
        return ClaimOutcome::Check(claim.address);
    }
    if entry.rivals.len() == MAX_RIVALS {
        entry.rivals.retain(|rival| !matches!(rival.kind, RivalKind::Absent(_) | RivalKind::Spare));
    }
    if entry.rivals.len() == MAX_RIVALS {
        return ClaimOutcome::Ignored;
    }
    let outcome = if named_by_hello && entry.fault.is_none() {
        claim.kind = RivalKind::Alias;
        ClaimOutcome::SameDevice
    } else if claim.kind == RivalKind::Spare {
        ClaimOutcome::Ignored
    } else {
        ClaimOutcome::Check(claim.address.clone())
    };
    entry.rivals.push(claim);
    outcome
}
