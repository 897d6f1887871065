//! The queue sets the order in which hellos are read. Senders take turns, so that one that floods us delays only itself.

use std::{
    collections::{HashMap, VecDeque},
    net::SocketAddr,
};

use bmahs_protocol::{Address, DeviceId};
use tokio::time::Instant;

/// This leaves most of the usual 1,024 descriptors to calls.
const MAX_RUNNING: usize = 256;
const MAX_RUNNING_IN_LANE: usize = 64;

/// A job is to find out whether device `id` is at `address`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Job {
    pub id: DeviceId,
    pub address: Address,
    /// This is the sender who said so. It is `None` for mDNS.
    pub(super) lane: Option<SocketAddr>,
}

#[derive(Default)]
pub(super) struct Queue {
    lanes: HashMap<Option<SocketAddr>, Lane>,
    /// These lanes have a job waiting and room to run it.
    turns: VecDeque<Option<SocketAddr>>,
    waiting: usize,
    running: usize,
    finished: usize,
    pub blocked: HashMap<Address, Blocked>,
}

/// This says why an address must not be dialled now.
pub(super) enum Blocked {
    Dialling,
    /// It was something else than was claimed, and is left alone until then.
    Until(Instant),
}

/// A lane holds the jobs that one sender has caused.
#[derive(Default)]
struct Lane {
    jobs: VecDeque<Job>,
    running: usize,
    has_turn: bool,
}

impl Queue {
    pub fn push(&mut self, job: Job) {
        let key = job.lane;
        self.lanes.entry(key).or_default().jobs.push_back(job);
        self.waiting += 1;
        self.reschedule(key);
    }

    /// Returns the next job that there is room to run. The caller must [`finish`](Self::finish) it.
    pub fn pop(&mut self) -> Option<Job> {
        while self.running < MAX_RUNNING {
            let key = self.turns.pop_front()?;
            let lane = self.lanes.get_mut(&key)?;
            lane.has_turn = false;
            // The newest comes first, because an old claim that is still true will be repeated.
            let Some(job) = lane.jobs.pop_back() else {
                self.reschedule(key);
                continue;
            };
            lane.running += 1;
            self.running += 1;
            self.waiting -= 1;
            self.reschedule(key);
            return Some(job);
        }
        None
    }

    pub fn finish(&mut self, job: &Job) {
        if let Some(lane) = self.lanes.get_mut(&job.lane) {
            lane.running -= 1;
        }
        self.running -= 1;
        self.finished += 1;
        self.reschedule(job.lane);
    }

    pub fn retain(&mut self, keep: impl Fn(&Job) -> bool) {
        for lane in self.lanes.values_mut() {
            lane.jobs.retain(&keep);
        }
        self.lanes.retain(|_, lane| lane.running > 0 || !lane.jobs.is_empty());
        self.turns.retain(|key| self.lanes.contains_key(key));
        self.waiting = self.lanes.values().map(|lane| lane.jobs.len()).sum();
    }

    pub fn waiting(&self) -> usize {
        self.waiting
    }

    pub fn is_empty(&self) -> bool {
        self.waiting + self.running == 0
    }

    pub fn finished(&self) -> usize {
        self.finished
    }

    /// Gives a lane a turn if it can use one, and removes it if it has nothing left to do.
    fn reschedule(&mut self, key: Option<SocketAddr>) {
        let Some(lane) = self.lanes.get_mut(&key) else { return };
        if lane.has_turn {
            return;
        }
        if lane.jobs.is_empty() && lane.running == 0 {
            self.lanes.remove(&key);
        } else if !lane.jobs.is_empty() && lane.running < MAX_RUNNING_IN_LANE {
            lane.has_turn = true;
            self.turns.push_back(key);
        }
    }
}
