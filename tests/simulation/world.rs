//! What is true, and all that has happened. The promises are judged from this, never from the gateway's own state.

use std::{
    collections::BTreeMap,
    net::SocketAddr,
    ops::Range,
    sync::{LazyLock, OnceLock},
    time::Duration,
};

use parking_lot::{Mutex, MutexGuard};
use serde_json::Value;
use tokio::{sync::mpsc, time::Instant};

use crate::{device::Unit, network::Down};

/// A line of the story.
macro_rules! tell {
    ($($words:tt)*) => { println!("{:8.3} {}", $crate::world::now().as_secs_f64(), format_args!($($words)*)) };
}

macro_rules! promise {
    ($number:expr, $holds:expr, $($words:tt)*) => {
        assert!($holds, "promise {} is broken at {:.3?}: {}", $number, $crate::world::now(), format_args!($($words)*))
    };
}

#[derive(Default)]
pub struct World {
    pub units: Vec<Unit>,
    pub connections: Vec<Connection>,
    pub requests: Vec<Request>,
    /// A call's place here is its argument `n`, by which a device's requests are traced to it.
    pub calls: Vec<Call>,
    /// Each token, with the id of the device that issued it and the agent that got it.
    pub tokens: BTreeMap<String, (String, String)>,
    /// When each owner that has left began to.
    pub departures: BTreeMap<String, Duration>,
    /// When the gateway said that a device had left its list.
    pub delistings: Vec<(String, Duration)>,
    /// All that the operator has ordered, whether or not it still stands.
    pub orders: Vec<Order>,
    /// The address of the static device, if there is one.
    pub fixed: Option<SocketAddr>,
    /// Nothing more goes wrong.
    pub is_calm: bool,
    pub tally: BTreeMap<String, usize>,
}

#[derive(Debug)]
pub struct Order {
    pub measure: Measure,
    pub since: Duration,
    pub until: Option<Duration>,
}

#[derive(Debug)]
pub enum Measure {
    Pause,
    /// A device's id, and its action.
    Deny(String, &'static str),
    Approve(String, &'static str),
    /// The token of this agent.
    Revoke(String),
}

/// Its times are those at the gateway's end.
pub struct Connection {
    pub unit: usize,
    pub address: SocketAddr,
    pub epoch: u32,
    /// What the hello of this connection declared.
    pub actions: Vec<&'static str>,
    pub max_level: u64,
    pub opened: Duration,
    pub closed: Option<Duration>,
    /// Whether closing it ends the retransmissions.
    pub discards: bool,
    pub down: Option<mpsc::UnboundedSender<Down>>,
}

/// A line that the gateway wrote, whether or not it arrived.
#[derive(Clone, Debug)]
pub struct Request {
    pub connection: usize,
    pub unit: usize,
    pub sent: Duration,
    pub id: Value,
    pub action: String,
    pub agent: String,
    pub token: Option<String>,
    pub args: Value,
    /// Whether the device carried it out, or the code with which it refused.
    pub verdict: Option<Result<(), &'static str>>,
}

/// What an owner asked for.
#[derive(Clone, Debug, Default)]
pub struct Call {
    pub owner: String,
    /// The device that was meant.
    pub id: String,
    pub action: &'static str,
    /// The arguments as the device must get them.
    pub args: Value,
    /// The promise by which nothing may be sent.
    pub barred_by: Option<u8>,
    pub may_occupy: bool,
    pub is_repaired: bool,
    /// The seconds that it may wait for a holder.
    pub wait: u64,
    /// The call before it on the same device, in a batch.
    pub after: Option<usize>,
    pub began: Duration,
    /// When a person answered the question for which it waited. This is zero if there was none.
    pub answered: Duration,
    pub is_approved: bool,
    pub cancelled: Option<Duration>,
    pub ended: Option<Duration>,
}

/// There is one thread and one seed in the process, so this is never contended.
pub fn world() -> MutexGuard<'static, World> {
    static WORLD: LazyLock<Mutex<World>> = LazyLock::new(Mutex::default);
    WORLD.try_lock().expect("the world is not locked twice")
}

pub fn now() -> Duration {
    static START: OnceLock<Instant> = OnceLock::new();
    START.get_or_init(Instant::now).elapsed()
}

pub fn chance(percent: u8) -> bool {
    fastrand::u8(..100) < percent
}

pub fn millis(range: Range<u64>) -> Duration {
    Duration::from_millis(fastrand::u64(range))
}

pub fn pick<T: Copy>(choices: &[T]) -> T {
    choices[fastrand::usize(..choices.len())]
}

impl World {
    pub fn count(&mut self, what: &str) {
        *self.tally.entry(what.into()).or_default() += 1;
    }

    /// Returns the number of the new order.
    pub fn order(&mut self, measure: Measure) -> usize {
        tell!("the operator orders {measure:?}");
        self.orders.push(Order { measure, since: now(), until: None });
        self.orders.len() - 1
    }

    pub fn lift(&mut self, order: usize) {
        tell!("the operator lifts {:?}", self.orders[order].measure);
        self.orders[order].until = Some(now());
    }

    pub fn is_revoked(&self, agent: &str) -> bool {
        self.orders.iter().any(|order| matches!(&order.measure, Measure::Revoke(revoked) if revoked == agent))
    }

    pub fn requests_of(&self, call: usize) -> impl Iterator<Item = &Request> {
        self.requests.iter().filter(move |request| request.call() == Some(call))
    }

    pub fn has_twin(&self, id: &str) -> bool {
        self.units.iter().filter(|unit| unit.id == id).count() > 1
    }

    /// The device that has the id from the start. Any other is its twin.
    pub fn original(&self, id: &str) -> Option<&Unit> {
        self.units.iter().find(|unit| unit.id == id)
    }
}

impl Request {
    pub fn call(&self) -> Option<usize> {
        self.args.get("n")?.as_u64().map(|n| n as usize)
    }

    pub fn is_done(&self) -> bool {
        self.verdict == Some(Ok(()))
    }
}
