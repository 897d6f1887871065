//! What dialling tells the registry: a hello proves a claim, and settles moves and twins.

use std::{sync::Arc, time::Duration};

use bmahs_protocol::{Address, DeviceId, Hello, fields};
use tokio::time::Instant;

use super::{
    Entry, Job, MAX_DEVICES, Registry, Route,
    entry::{Reading, Rival, Standing},
    introduction,
};
use crate::{journal::Happening, link::Miss};

/// How long an address is left alone after it turned out to be something else than was claimed.
const REST: Duration = Duration::from_secs(1);

impl Registry {
    /// The next hello to read, if there is room. Hand it back to [`finish`](Self::finish).
    pub fn next_job(&mut self, now: Instant) -> Option<Job> {
        loop {
            let job = self.queue.pop()?;
            let is_live = self.entries.get(&job.id).is_some_and(|entry| wants(entry, &job));
            let is_resting = match self.queue.resting.get(&job.address) {
                Some(Some(until)) => *until > now && self.residents.get(&job.address) != Some(&job.id),
                dialling => dialling.is_some(),
            };
            if is_live && !is_resting {
                self.queue.resting.insert(job.address.clone(), None);
                return Some(job);
            }
            // Many ids that claim one address must not become many connections to it.
            self.queue.finish(&job);
            self.postpone(&job, now);
        }
    }

    /// Ends a job, whose findings have been reported already.
    pub fn finish(&mut self, job: &Job, miss: Option<&Miss>, now: Instant) {
        self.queue.finish(job);
        match miss {
            Some(Miss::Unusable(_) | Miss::Stranger(_)) => {
                self.queue.resting.insert(job.address.clone(), Some(now + REST))
            }
            _ => self.queue.resting.remove(&job.address),
        };
        if let Some(miss) = miss {
            self.missed(&job.id, &job.address, miss, now);
            return self.postpone(job, now);
        }
        let Some(entry) = self.entries.get_mut(&job.id) else { return };
        if entry.address() == Some(&job.address)
            && let Reading::Queued { again, .. } = std::mem::replace(&mut entry.reading, Reading::Current)
            && again
        {
            self.reread(&job.id);
        }
    }

    /// Whether no hello is being read or waiting to be.
    pub fn is_settled(&self) -> bool {
        self.queue.is_empty()
    }

    /// The device that last gave a hello at `address`.
    pub fn resident(&self, address: &Address) -> Option<&Entry> {
        self.entries.get(self.residents.get(address)?)
    }

    /// Whether there is memory for `hello`. One that there is none for must not be reported.
    pub fn has_room_for(&self, hello: &Hello) -> bool {
        self.memory.has_room(hello, self.get(hello.id()).and_then(|entry| entry.hello.as_deref()))
    }

    /// Has the hello of `id` read in the background.
    pub fn reread(&mut self, id: &DeviceId) {
        let Some(entry) = self.entries.get_mut(id) else { return };
        let Some(address) = entry.address().cloned() else { return };
        let failures = match &mut entry.reading {
            Reading::Queued { again, .. } => return *again = true,
            Reading::Failed { failures, .. } => *failures,
            Reading::Current => 0,
        };
        entry.reading = Reading::Queued { failures, again: false };
        let lane = entry.senders.first().copied();
        self.enqueue(Job { id: id.clone(), address, lane });
    }

    pub fn reread_all(&mut self) {
        self.reread_where(|_| true);
    }

    /// Has the hellos read again of the devices at the addresses that `is_doubtful` picks.
    pub fn reread_where(&mut self, is_doubtful: impl Fn(&Address) -> bool) {
        let doubtful = self.entries.values().filter(|entry| entry.address().is_some_and(&is_doubtful));
        let ids: Vec<_> = doubtful.map(|entry| entry.id().clone()).collect();
        ids.iter().for_each(|id| self.reread(id));
    }

    /// Adopts a hello read at `address`, if that is where its device is known to be.
    pub fn answered(&mut self, address: &Address, hello: Hello, now: Instant) {
        if self.entries.get(hello.id()).is_some_and(|entry| entry.address() == Some(address)) {
            self.residents.insert(address.clone(), hello.id().clone());
            self.adopt(hello, now);
        }
    }

    /// Records that `address` did not give the hello of `id`.
    pub fn missed(&mut self, id: &DeviceId, address: &Address, miss: &Miss, now: Instant) {
        if let Miss::Stranger(hello) = miss {
            self.vacate(address, id);
            self.answered(address, (**hello).clone(), now);
        }
        let Some(entry) = self.entries.get_mut(id).filter(|entry| entry.address() == Some(address)) else { return };
        if entry.is_static && matches!(miss, Miss::Stranger(_)) {
            return self.remove(id, "replaced");
        }
        entry.fault = Some(miss.explain(address));
        if entry.reading == Reading::Current {
            // So that its next announce shows whether it is back.
            entry.reading = Reading::Failed { failures: 3, at: now };
        }
        // One of its other addresses may still work. With a twin about, one that was never tried could be the twin's.
        let (mut jobs, has_twin) = (Vec::new(), entry.has_twin());
        let is_its_own = |standing| standing == Standing::Alias || (standing == Standing::Spare && !has_twin);
        for alias in entry.rivals.iter_mut().filter(|rival| is_its_own(rival.standing)) {
            alias.standing = Standing::Unchecked;
            jobs.push(Job { id: id.clone(), address: alias.address.clone(), lane: None });
        }
        jobs.into_iter().for_each(|job| self.enqueue(job));
    }

    /// Settles a claim: `hello` was read at the new `address`, and the old one has just given `old`, or nothing.
    pub fn contested(&mut self, address: &Address, hello: Hello, old: Option<&Hello>, now: Instant) {
        let id = hello.id().clone();
        let Some(old) = old else { return self.relocate(address, hello, now) };
        let standing = if is_same_device(old, &hello) { Standing::Alias } else { Standing::Twin };
        self.edit_rivals(&id, |rivals| {
            rivals.iter_mut().filter(|rival| rival.address == *address).for_each(|rival| rival.standing = standing);
        });
    }

    /// Adopts the hello read at one of the operator's addresses. That beats an announced address, but not an earlier
    /// entry of the operator's or a device of this process. Returns whether the device is now reached there.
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
                let standing = if is_alias { Standing::Alias } else { Standing::Twin };
                self.edit_rivals(&id, |rivals| {
                    rivals.retain(|rival| rival.address != *address);
                    rivals.push(Rival { address: address.clone(), standing, sender: None, expires: None });
                });
                return false;
            }
            Some(_) => self.relocate(address, hello.clone(), now),
        }
        self.answered(address, hello, now);
        self.entries.get_mut(&id).map(|entry| entry.is_static = true).is_some()
    }

    pub(super) fn adopt(&mut self, mut hello: Hello, now: Instant) {
        let (id, status) = (hello.id().clone(), std::mem::take(&mut hello.status));
        hello.operations = self.memory.share(hello.operations);
        self.set_status(&id, status);
        let Some(entry) = self.entries.get_mut(&id) else { return };
        (entry.last_seen, entry.fault) = (now, None);
        if matches!(entry.reading, Reading::Failed { .. }) {
            entry.reading = Reading::Current;
        }
        self.memory.replace(entry.hello.as_deref(), Some(&hello));
        let event = match &mut entry.hello {
            None => Happening::Arrived,
            Some(old) if **old == hello => return,
            // A restart or a new address alone changes no tool.
            Some(old)
                if Hello { control: hello.control.clone(), instance: hello.instance.clone(), ..(**old).clone() }
                    == hello =>
            {
                return *old = Arc::new(hello);
            }
            Some(old) => {
                // The announce that we last heard may be of the firmware before or after this one, so the next differs.
                if old.operations != hello.operations {
                    entry.fingerprints.iter_mut().flatten().for_each(|fingerprint| *fingerprint = 0);
                }
                Happening::Changed
            }
        };
        if entry.is_visible() {
            self.journal.push(event, &id, introduction(&hello));
        }
        self.own_names.set(&id, &hello.identity.name, entry.device.as_ref());
        self.index.remove(entry);
        (entry.hello, entry.announced) = (Some(Arc::new(hello)), None);
        self.index.insert(entry);
        self.reorder(&id);
    }

    /// Changes the rivals of `id`, and makes it known if a conflict began or ended.
    pub(super) fn edit_rivals(&mut self, id: &DeviceId, edit: impl FnOnce(&mut Vec<Rival>)) {
        let Some(entry) = self.entries.get_mut(id) else { return };
        let had_twin = entry.has_twin();
        edit(&mut entry.rivals);
        if entry.has_twin() != had_twin {
            self.journal.push(Happening::Conflict, id, fields! { "id_conflict": !had_twin });
            self.reorder(id);
        }
    }

    pub(super) fn enqueue(&mut self, job: Job) {
        self.queue.push(job);
        if self.queue.waiting() > 10 * MAX_DEVICES {
            self.queue.retain(|job| self.entries.get(&job.id).is_some_and(|entry| wants(entry, job)));
        }
    }

    /// The token stays, because a lease follows the device and not its address.
    fn relocate(&mut self, address: &Address, hello: Hello, now: Instant) {
        let id = hello.id().clone();
        let Some(entry) = self.entries.get_mut(&id) else { return };
        let Some(old) = entry.address().filter(|old| *old != address).cloned() else { return };
        let (sender, by_mdns) = entry.rival(address).map_or((None, false), |r| (r.sender, r.expires.is_none()));
        entry.route = Route::Tcp(address.clone());
        entry.link.moved.notify_waiters();
        entry.senders = sender.map(|ip| (ip, 0).into()).into_iter().collect();
        (entry.is_static, entry.in_mdns, entry.reading) = (false, by_mdns, Reading::Current);
        if entry.hello.is_some() {
            self.journal.push(Happening::Moved, &id, fields! { "from": old.to_string(), "to": address.to_string() });
        }
        self.vacate(&old, &id);
        self.edit_rivals(&id, |rivals| {
            rivals.retain(|rival| rival.address != *address && rival.standing != Standing::Alias)
        });
        self.answered(address, hello, now);
    }

    /// Leaves a job that came to nothing for later.
    fn postpone(&mut self, job: &Job, now: Instant) {
        let Some(entry) = self.entries.get_mut(&job.id) else { return };
        if let Some(rival) = entry.rival(&job.address).filter(|rival| rival.standing == Standing::Unchecked) {
            rival.standing = Standing::Absent(now);
        } else if let (Reading::Queued { failures, .. }, true) = (entry.reading, entry.address() == Some(&job.address))
        {
            entry.reading = Reading::Failed { failures: failures + 1, at: now };
        }
    }
}

fn wants(entry: &Entry, job: &Job) -> bool {
    let is_unchecked = |rival: &Rival| rival.address == job.address && rival.standing == Standing::Unchecked;
    entry.address() == Some(&job.address) || entry.rivals.iter().any(is_unchecked)
}

/// Whether two hellos with one id, read at two addresses, came from one device.
pub fn is_same_device(a: &Hello, b: &Hello) -> bool {
    if a.instance.is_empty() && b.instance.is_empty() {
        a.control.is_some() && a.control == b.control
    } else {
        a.instance == b.instance
    }
}
