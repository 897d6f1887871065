//! The registry learns here what dialling has found. A hello proves a claim, and settles moves and twins.

use std::{
    net::SocketAddr,
    sync::{Arc, atomic::Ordering},
    time::Duration,
};

use bmahs_protocol::{Address, DeviceId, Hello, Identity, fields};
use tokio::time::Instant;

use super::{
    Entry, Job, MAX_DEVICES, Registry, Route,
    entry::{HelloState, Rival, RivalKind},
    introduction,
    memory::outline,
    queue::Blocked,
};
use crate::{journal::Happening, link::HelloError};

/// An address is left alone for this long after it turned out to be something else than was claimed.
const COOLDOWN: Duration = Duration::from_secs(1);

impl Registry {
    /// Returns the next hello to read, if there is room. The caller must hand the job back to [`finish`](Self::finish).
    pub fn next_job(&mut self, now: Instant) -> Option<Job> {
        loop {
            let job = self.queue.pop()?;
            let is_live = self.entries.get(&job.id).is_some_and(|entry| is_needed(entry, &job));
            let is_blocked = match self.queue.blocked.get(&job.address) {
                Some(Blocked::Until(until)) => *until > now && self.residents.get(&job.address) != Some(&job.id),
                Some(Blocked::Dialling) => true,
                None => false,
            };
            if is_live && !is_blocked {
                self.queue.blocked.insert(job.address.clone(), Blocked::Dialling);
                return Some(job);
            }
            // Many ids that claim one address must not become many connections to it.
            self.queue.finish(&job);
            // Made-up ids are tried ever more rarely, but a known device must not use up its retries in waiting.
            let is_known = self.entries.get(&job.id).is_some_and(|entry| entry.hello.is_some());
            self.postpone(&job, !is_known, now);
        }
    }

    /// Ends a job, whose findings have been reported already.
    pub fn finish(&mut self, job: &Job, error: Option<&HelloError>, now: Instant) {
        self.queue.finish(job);
        if let Some(HelloError::Unusable(_) | HelloError::Stranger(_)) = error {
            self.queue.blocked.insert(job.address.clone(), Blocked::Until(now + COOLDOWN));
        } else {
            self.queue.blocked.remove(&job.address);
        }
        if let Some(error) = error {
            self.missed(&job.id, &job.address, error, now);
            self.postpone(job, true, now);
            return;
        }
        let Some(entry) = self.entries.get_mut(&job.id) else { return };
        if entry.address() != Some(&job.address) {
            return;
        }
        // The state is `Failed` if another read was put off while this job had the address. That one is still due.
        let HelloState::Queued { again, .. } = entry.hello_state else { return };
        entry.hello_state = HelloState::Current;
        if again {
            self.reread(&job.id);
        }
    }

    /// Returns true if no hello is being read or waiting to be.
    pub fn is_settled(&self) -> bool {
        self.queue.is_empty()
    }

    /// Returns the device that last gave a hello at `address`.
    pub fn resident(&self, address: &Address) -> Option<&Entry> {
        self.get(self.residents.get(address)?)
    }

    /// Returns true if there is memory for `hello`. The caller must not report a hello that does not fit.
    pub fn has_room_for(&self, hello: &Hello) -> bool {
        self.memory.has_room(hello, self.get(hello.id()).and_then(|entry| entry.hello.as_deref()))
    }

    /// Has the hello of `id` read in the background.
    pub fn reread(&mut self, id: &DeviceId) {
        let Some(entry) = self.entries.get_mut(id) else { return };
        let Some(address) = entry.address().cloned() else { return };
        let failures = match &mut entry.hello_state {
            HelloState::Queued { again, .. } => {
                *again = true;
                return;
            }
            HelloState::Failed { failures, .. } => *failures,
            HelloState::Current => 0,
        };
        entry.hello_state = HelloState::Queued { failures, again: false };
        let lane = entry.senders.first().copied();
        self.enqueue(Job { id: id.clone(), address, lane });
    }

    /// Has every hello read again, and announced second addresses proved again. One that only mDNS has told of is left
    /// alone, since nothing would bring it back after a single failed dial.
    pub fn reread_all(&mut self) {
        self.reread_where(|_| true);
        let mut jobs = Vec::new();
        for entry in self.entries.values_mut() {
            let named = entry.hello.as_ref().and_then(|hello| hello.control.clone());
            jobs.extend(recheck_rivals(entry, |rival| {
                rival.kind == RivalKind::Alias && rival.heard.is_some() && named.as_ref() != Some(&rival.address)
            }));
        }
        for job in jobs {
            self.enqueue(job);
        }
    }

    /// Has the hellos read again of the devices at the addresses that `is_doubtful` picks.
    pub fn reread_where(&mut self, is_doubtful: impl Fn(&Address) -> bool) {
        let doubtful = self.entries.values().filter(|entry| entry.address().is_some_and(&is_doubtful));
        let ids: Vec<_> = doubtful.map(|entry| entry.id().clone()).collect();
        for id in &ids {
            self.reread(id);
        }
    }

    /// Adopts a hello read at `address`, if that is where its device is known to be.
    pub fn answered(&mut self, address: &Address, hello: Hello, now: Instant) {
        if self.entries.get(hello.id()).is_some_and(|entry| entry.address() == Some(address)) {
            self.residents.insert(address.clone(), hello.id().clone());
            self.adopt(hello, now);
        }
    }

    /// Records that `address` did not give the hello of `id`.
    pub fn missed(&mut self, id: &DeviceId, address: &Address, error: &HelloError, now: Instant) {
        if let HelloError::Stranger(hello) = error {
            self.vacate(address, id);
            self.answered(address, (**hello).clone(), now);
        }
        let Some(entry) = self.entries.get_mut(id) else { return };
        if entry.address() != Some(address) {
            return;
        }
        if entry.is_static && matches!(error, HelloError::Stranger(_)) {
            self.remove(id, "replaced");
            return;
        }
        entry.fault = Some(error.explain(address));
        entry.link.closed_after_first_reply.store(false, Ordering::Relaxed);
        self.values.doubt(id);
        if entry.hello_state == HelloState::Current {
            // Its next announce then has the hello read, which shows whether it is back.
            entry.hello_state = HelloState::Failed { failures: HelloState::UNPROMPTED_RETRIES, at: now };
        }
        // One of its other addresses may still work. With a twin about, one that was never tried could be the twin's.
        let has_twin = entry.has_twin();
        let may_work = |rival: &Rival| rival.kind == RivalKind::Alias || (rival.kind == RivalKind::Spare && !has_twin);
        for job in recheck_rivals(entry, may_work) {
            self.enqueue(job);
        }
    }

    /// Settles a claim: `hello` was read at the new `address`, and the old one has just given `old`, or nothing.
    pub fn contested(&mut self, address: &Address, hello: Hello, old: Option<&Hello>, now: Instant) {
        let id = hello.id().clone();
        let Some(entry) = self.entries.get_mut(&id) else { return };
        let kind = match old {
            Some(old) if is_same_device(old, &hello) => RivalKind::Alias,
            Some(_) => RivalKind::Twin,
            // A twin gains nothing by moving while the first device is silent.
            None if entry.twin_that_gave(&hello).is_some() => RivalKind::Twin,
            None => {
                self.relocate(address, hello, now);
                return;
            }
        };
        if kind == RivalKind::Twin {
            forget_sender_of_twin(entry, address);
        }
        self.edit_rivals(&id, |rivals| {
            if let Some(rival) = rivals.iter_mut().find(|rival| rival.address == *address) {
                rival.kind = kind;
                rival.instance = hello.instance;
                rival.failures = 0;
            }
        });
    }

    /// Adopts the hello read at one of the operator's addresses. That beats an announced address, but not an earlier
    /// entry of the operator's or a device of this process. Returns true if the device is now reached there.
    pub fn pin(&mut self, address: &Address, hello: Hello, now: Instant) -> bool {
        let id = hello.id().clone();
        match self.entries.get(&id) {
            None => {
                self.make_room();
                self.insert(Entry::new(&hello.identity, Route::Tcp(address.clone()), now));
            }
            Some(entry) if entry.address() == Some(address) => {}
            Some(entry) if entry.address().is_none() => return false,
            Some(entry) if entry.is_static && entry.fault.is_none() => {
                let is_alias = entry.hello.as_ref().is_some_and(|first| is_same_device(first, &hello));
                let kind = if is_alias { RivalKind::Alias } else { RivalKind::Twin };
                self.edit_rivals(&id, |rivals| {
                    rivals.retain(|rival| rival.address != *address);
                    rivals.push(Rival { instance: hello.instance, ..Rival::new(address.clone(), kind) });
                });
                return false;
            }
            Some(_) => self.relocate(address, hello.clone(), now),
        }
        self.answered(address, hello, now);
        let Some(entry) = self.entries.get_mut(&id) else { return false };
        entry.is_static = true;
        true
    }

    /// Makes `hello` the current one of its device, and tells the journal and the index what has changed.
    pub(super) fn adopt(&mut self, mut hello: Hello, now: Instant) {
        let id = hello.id().clone();
        let status = std::mem::take(&mut hello.status);
        hello.operations = self.memory.share(hello.operations);
        self.set_status(&id, status);
        let Some(entry) = self.entries.get_mut(&id) else { return };
        note_if_replaced(entry, &hello, now);
        entry.last_seen = now;
        entry.fault = None;
        if matches!(entry.hello_state, HelloState::Failed { .. }) {
            entry.hello_state = HelloState::Current;
        }
        self.memory.replace(entry.hello.as_deref(), Some(&hello));
        if entry.device.is_some() {
            self.values.record_hello(&hello);
        }
        if entry.address().is_some() && entry.hello.as_deref().is_some_and(|old| *old != hello) {
            entry.link.closed_after_first_reply.store(false, Ordering::Relaxed);
            self.values.doubt(&id);
        }
        let event = match &mut entry.hello {
            None => Happening::Arrived,
            Some(old) if **old == hello => return,
            // A restart or a new address alone changes no tool.
            Some(old) if differs_only_in_address_or_instance(old, &hello) => {
                *old = Arc::new(hello);
                return;
            }
            Some(old) => {
                // The announce that we last heard may be of the firmware before or after this one, so the next differs.
                if old.operations != hello.operations {
                    entry.invalidate_fingerprints();
                }
                Happening::Changed
            }
        };
        if entry.is_visible() {
            self.journal.push(event, &id, introduction(&hello));
        }
        self.own_names.set(&id, &hello.identity.name, entry.device.as_ref());
        self.index.remove(entry);
        entry.hello = Some(Arc::new(hello));
        entry.announced = None;
        self.index.insert(entry);
        self.note_tools_changed(&id);
    }

    /// Changes the rivals of `id`, and makes it known if a conflict began or ended.
    pub(super) fn edit_rivals(&mut self, id: &DeviceId, edit: impl FnOnce(&mut Vec<Rival>)) {
        let Some(entry) = self.entries.get_mut(id) else { return };
        let had_twin = entry.has_twin();
        edit(&mut entry.rivals);
        if entry.has_twin() != had_twin {
            self.journal.push(Happening::Conflict, id, fields! { "id_conflict": !had_twin });
            self.note_tools_changed(id);
        }
    }

    pub(super) fn enqueue(&mut self, job: Job) {
        self.queue.push(job);
        if self.queue.waiting() > 10 * MAX_DEVICES {
            self.queue.retain(|job| self.entries.get(&job.id).is_some_and(|entry| is_needed(entry, job)));
        }
    }

    /// Moves a device to `address`. Its token stays, because a lease follows the device and not its address.
    fn relocate(&mut self, address: &Address, hello: Hello, now: Instant) {
        let id = hello.id().clone();
        let Some(entry) = self.entries.get_mut(&id) else { return };
        let old = match entry.address() {
            Some(old) if old != address => old.clone(),
            _ => return,
        };
        let claim = entry.rival(address);
        let sender = claim.as_ref().and_then(|claim| claim.sender);
        let expires = claim.as_ref().and_then(|claim| claim.expires);
        let is_from_mdns = claim.is_some() && expires.is_none();
        // Calls that wait, and approvals of them, were meant for the device that was known. They end with its entry.
        if is_plainly_another(entry.identity(), &hello.identity) {
            let mut successor = Entry::new(&hello.identity, Route::Tcp(address.clone()), now);
            successor.rivals = entry.rivals.extract_if(.., |rival| rival.kind == RivalKind::Twin).collect();
            self.remove(&id, "replaced");
            self.insert(successor);
        }
        let Some(entry) = self.entries.get_mut(&id) else { return };
        entry.route = Route::Tcp(address.clone());
        entry.link.moved.notify_waiters();
        entry.own_sender = sender;
        entry.senders.clear();
        if let Some(ip) = sender {
            entry.senders.push(SocketAddr::new(ip, 0));
        }
        if let Some(expires) = expires {
            entry.lifetime = entry.lifetime.max(expires.saturating_duration_since(now));
        }
        entry.is_static = false;
        entry.in_mdns = is_from_mdns;
        entry.hello_state = HelloState::Current;
        // What was announced for the old address says nothing of this hello, which may be seconds old as well.
        entry.invalidate_fingerprints();
        if entry.hello.is_some() {
            self.journal.push(Happening::Moved, &id, fields! { "from": old.to_string(), "to": address.to_string() });
        }
        self.vacate(&old, &id);
        self.edit_rivals(&id, |rivals| {
            rivals.retain(|rival| rival.address != *address && rival.kind != RivalKind::Alias);
        });
        self.answered(address, hello, now);
    }

    /// Leaves a job that came to nothing for later. The more failures have been counted, the later that is.
    fn postpone(&mut self, job: &Job, counts_as_failure: bool, now: Instant) {
        let Some(entry) = self.entries.get_mut(&job.id) else { return };
        if let Some(rival) = entry.rival(&job.address)
            && rival.kind == RivalKind::Unchecked
        {
            rival.kind = RivalKind::Absent(now);
            rival.failures += u32::from(counts_as_failure);
        } else if entry.address() == Some(&job.address)
            && let HelloState::Queued { failures, .. } = entry.hello_state
        {
            entry.hello_state = HelloState::Failed { failures: failures + u32::from(counts_as_failure), at: now };
        }
    }
}

/// Returns true if the job's address is still the device's, or is a claim that has yet to be checked.
fn is_needed(entry: &Entry, job: &Job) -> bool {
    let is_unchecked = |rival: &Rival| rival.address == job.address && rival.kind == RivalKind::Unchecked;
    entry.address() == Some(&job.address) || entry.rivals.iter().any(is_unchecked)
}

/// Marks the rivals that `pick` accepts as unchecked, and returns the jobs that check them.
fn recheck_rivals(entry: &mut Entry, pick: impl Fn(&Rival) -> bool) -> Vec<Job> {
    let id = entry.id().clone();
    let mut jobs = Vec::new();
    for rival in &mut entry.rivals {
        if pick(rival) {
            rival.kind = RivalKind::Unchecked;
            jobs.push(Job { id: id.clone(), address: rival.address.clone(), lane: None });
        }
    }
    jobs
}

/// Keeps a twin's goodbye from counting as the device's, since the twin's address may once have been the device's.
fn forget_sender_of_twin(entry: &mut Entry, twin: &Address) {
    let twin_ip = entry.rival(twin).and_then(|twin| twin.sender);
    if twin_ip != entry.own_sender {
        entry.senders.retain(|sender| Some(sender.ip()) != twin_ip);
    }
}

/// Notes if the hello at a known address may be of another device, as it is when twins swap their addresses.
fn note_if_replaced(entry: &mut Entry, hello: &Hello, now: Instant) {
    // A device in this process gets its name and type as it is identified.
    let (Some(known), Some(_)) = (entry.hello.clone(), entry.address()) else { return };
    if !known.instance.is_empty() && known.instance == hello.instance {
        return;
    }
    // People rename their devices, so a new name alone counts only where a twin is about.
    let is_twins_name = entry.has_twin() && known.identity.name != hello.identity.name;
    if let Some(twin) = entry.twin_that_gave(hello) {
        twin.instance = known.instance.clone();
        entry.replaced_at = Some(now);
    } else if is_twins_name || known.identity.kind != hello.identity.kind {
        entry.replaced_at = Some(now);
    }
}

fn differs_only_in_address_or_instance(old: &Hello, new: &Hello) -> bool {
    let moved = Hello { control: new.control.clone(), instance: new.instance.clone(), ..old.clone() };
    moved == *new
}

/// Returns true if a hello is not of the known device, as far as a restart lets anyone tell.
fn is_plainly_another(known: &Identity, new: &Identity) -> bool {
    // The known device may only have been announced. Then its texts have been cut short, or were left out.
    let known = outline(known);
    let new = outline(new);
    let differs = |known: &str, new: &str| !known.is_empty() && known != new;
    differs(&known.name, &new.name) || differs(&known.kind, &new.kind)
}

/// Returns true if two hellos with one id, read at two addresses, came from one device.
fn is_same_device(a: &Hello, b: &Hello) -> bool {
    if a.instance.is_empty() && b.instance.is_empty() {
        a.control.is_some() && a.control == b.control && !is_plainly_another(&a.identity, &b.identity)
    } else {
        a.instance == b.instance
    }
}
