//! A device as its firmware sees things. It shares no code with the product.

use std::{fmt, net::SocketAddr, time::Duration};

use serde_json::{Value, json};

use crate::{
    network::{self, Down},
    story::CALL_TIMEOUT,
    world::{Request, World, chance, millis, now, pick},
};

/// Every token and stream address holds this.
pub const SECRET: &str = "s3cr3t";
/// It would clear a terminal, forge a line of the log and reverse the rest.
const HOSTILE_TEXT: &str = "\u{1b}[2J\nFORGED \u{202e}";

pub struct Unit {
    pub id: String,
    pub name: String,
    pub role: Role,
    pub is_flat: bool,
    pub is_exclusive: bool,
    /// It issues a new token for every `occupy`, and asks its holder for none, as the Python SDK does.
    pub mints_anew: bool,
    /// A lease lasts until it is released, whatever its `ttl`.
    pub never_expires: bool,
    extends_on_control: bool,
    guards_reads: bool,
    has_instance: bool,
    /// The operations that take `n`.
    pub actions: Vec<&'static str>,
    /// The greatest `level` that `set` takes.
    pub max_level: u64,
    pub address: SocketAddr,
    pub power: Power,
    pub is_cut: bool,
    pub is_slow: bool,
    /// Changes whenever it forgets its connections.
    pub epoch: u32,
    pub boot: u32,
    lease: Option<Lease>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// Nothing ever goes wrong with it, so nothing may go wrong with a call to it.
    Steady,
    Flaky,
    /// It has another's id, and comes later.
    Twin,
    /// It does not speak the protocol properly, and lies about others.
    Hostile,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Power {
    On,
    /// The host is up, and nothing listens yet.
    Booting,
    Off,
}

#[derive(Clone, Debug)]
pub struct Lease {
    pub agent: String,
    pub token: String,
    pub ttl: Duration,
    pub since: Duration,
}

type Outcome = Result<Value, &'static str>;

/// Carries out a request. Returns what the device then does to the connection, each step after a pause.
pub fn answer(world: &mut World, number: usize) -> Vec<(Duration, Down)> {
    let request = world.requests[number].clone();
    let unit = &mut world.units[request.unit];
    let is_faulty = unit.role != Role::Steady && !world.is_calm && chance(20);
    let fault = if is_faulty { fastrand::u8(..10) } else { u8::MAX };
    let outcome = match fault {
        0 => return Vec::new(),
        1 => Err("busy"),
        _ => unit.carry_out(&request),
    };
    tell!("{unit}: {} {} is {:?}", request.action, request.args, outcome.as_ref().map(drop));
    world.requests[number].verdict = Some(outcome.as_ref().map(drop).map_err(|code| *code));
    if let Some(lease) = &unit.lease {
        world.tokens.entry(lease.token.clone()).or_insert_with(|| (unit.id.clone(), lease.agent.clone()));
    }

    let work = if request.action == "move" { millis(1..200) } else { Duration::ZERO };
    let (reply, at_once) = (unit.reply(&request, outcome), Duration::ZERO);
    let whole = Down::Bytes(reply.clone());
    let steps = match fault {
        2 => vec![],
        3 => vec![(work, Down::Close)],
        4 => vec![(work, Down::Bytes(reply[..reply.len() / 2].into())), (at_once, Down::Close)],
        5 => vec![(CALL_TIMEOUT - Duration::from_millis(200) + millis(0..3000), whole)],
        6 => vec![(at_once, Down::Bytes(b"\xff\x00{{{\n".into())), (work, whole)],
        7 => vec![(at_once, unit.decoy(&request)), (millis(0..300), whole)],
        // Without ids, a second reply cannot always be told from the next request's.
        8 if !unit.is_flat => vec![(work, whole.clone()), (millis(0..2000), whole)],
        9 => vec![(work, whole), (at_once, Down::Close)],
        _ => vec![(work, whole)],
    };
    let gossip = json!({ "event": "used", "with": format!("key {}", request.token.unwrap_or_default()) });
    let event = (!unit.is_flat && chance(10)).then(|| (at_once, notification("event", gossip)));
    event.into_iter().chain(steps).collect()
}

impl Unit {
    pub fn new(id: &str, role: Role, host: u8) -> Self {
        let name = if role == Role::Hostile { HOSTILE_TEXT } else { id };
        Self {
            id: id.into(),
            name: format!("The {name}"),
            role,
            is_flat: chance(40),
            is_exclusive: chance(65),
            mints_anew: chance(50),
            never_expires: chance(50),
            extends_on_control: chance(50),
            guards_reads: chance(20),
            has_instance: chance(50),
            actions: vec!["set", "move", "status", "unlock"],
            max_level: 100,
            address: network::address(host),
            power: if role == Role::Twin { Power::Off } else { Power::On },
            is_cut: false,
            is_slow: false,
            epoch: 0,
            boot: fastrand::u32(..),
            lease: None,
        }
    }

    pub fn latency(&self) -> Duration {
        if self.is_slow { millis(50..1500) } else { millis(0..6) }
    }

    pub fn lease(&self) -> Option<&Lease> {
        self.lease.as_ref().filter(|lease| self.never_expires || now() < lease.since + lease.ttl)
    }

    pub fn forget_lease(&mut self) {
        self.lease = None;
    }

    /// Goes from one of its two versions to the other.
    pub fn change_firmware(&mut self) {
        if self.actions.last() == Some(&"blink") {
            self.actions.pop();
            self.max_level = 100;
        } else {
            self.actions.push("blink");
            self.max_level = 20;
        }
    }

    pub fn greeting(&self) -> Vec<Down> {
        let mut hello = self.description();
        match if self.role == Role::Hostile { fastrand::u8(..20) } else { u8::MAX } {
            0..4 => return vec![],
            4..7 => return vec![Down::Bytes(format!("{HOSTILE_TEXT}\n").into())],
            7 => return vec![Down::Bytes(vec![b'x'; (1 << 20) + 9])],
            8..10 => return vec![Down::Bytes([vec![b'['; 5000], vec![b'\n']].concat())],
            10..20 => {
                let odd = json!({ "name": HOSTILE_TEXT, "type": "banana", "min": "x", "enum": 5 });
                let operations = hello["operations"].as_array_mut().unwrap();
                operations.push(json!({ "name": "灯 on/off ".repeat(12), "args": [odd, odd, { "name": "" }] }));
            }
            _ => {}
        }
        vec![match self.is_flat {
            true => Down::Bytes(line(merged(json!({ "ok": true, "action": "hello" }), hello))),
            false => notification("hello", hello),
        }]
    }

    /// An announce or a goodbye.
    pub fn datagram(&self, kind: &str) -> Value {
        let head = json!({ "version": 1, "kind": kind, "port": self.address.port(), "capabilities": self.actions });
        merged(head, self.identity())
    }

    /// The parts of its announce that change.
    pub fn changeable(&self) -> impl PartialEq + use<> {
        (self.address, self.actions.len(), self.lease().map(|lease| lease.agent.clone()))
    }

    fn identity(&self) -> Value {
        json!({
            "protocol": if self.is_flat { "bmahs/1.1" } else { "bmahs/1.2" },
            "id": self.id, "type": "light", "name": self.name, "control": format!("tcp://{}", self.address),
            "security": { "occupancy": if self.is_exclusive { "exclusive" } else { "last-wins" } },
            "state": "online", "busy": self.lease().is_some(), "holder": self.lease().map(|lease| &lease.agent),
        })
    }

    fn description(&self) -> Value {
        let n = json!({ "name": "n", "type": "int", "required": true });
        let level = json!({ "name": "level", "type": "int", "required": true, "min": 0, "max": self.max_level });
        let own = self
            .actions
            .iter()
            .map(|name| json!({ "name": name, "args": if *name == "set" { vec![&n, &level] } else { vec![&n] } }));
        let common = ["describe", "who", "occupy", "release"].into_iter().take(if self.is_exclusive { 4 } else { 2 });
        let operations: Vec<_> = own.chain(common.map(|name| json!({ "name": name }))).collect();
        let instance = self.has_instance.then(|| self.boot.to_string());
        merged(self.identity(), json!({ "operations": operations, "notifications": ["event"], "instance": instance }))
    }

    fn carry_out(&mut self, Request { action, agent, token, args, .. }: &Request) -> Outcome {
        self.lease = self.lease().cloned();
        let is_own = self.actions.contains(&&**action);
        let done = json!({ "n": args["n"], "seen_at": format!("tcp://{}:7000/{SECRET}", self.address.ip()) });
        let is_holder = self.lease.as_ref().map(|lease| lease.agent == *agent);
        let has_token = self.lease.as_ref().is_some_and(|lease| Some(&lease.token) == token.as_ref());
        match &**action {
            "describe" => Ok(self.description()),
            "who" => Ok(self.identity()),
            "status" if !self.guards_reads => Ok(done),
            _ if is_own && !self.is_exclusive => Ok(done),
            _ if !(is_own || self.is_exclusive && matches!(&**action, "occupy" | "release")) => Err("unknown-action"),
            _ if is_holder == Some(false) => Err("occupied"),
            "occupy" if self.mints_anew || has_token || (is_holder.is_none() && token.is_none()) => {
                let kept = self.lease.take().filter(|_| !self.mints_anew).map(|lease| lease.token);
                let token = kept.unwrap_or_else(|| format!("{SECRET}-{:08x}", fastrand::u32(..)));
                let granted = json!({ "token": token, "lease": args["ttl"], "note": format!("Use {token}.") });
                let ttl = Duration::from_secs(args["ttl"].as_u64().unwrap());
                self.lease = Some(Lease { agent: agent.clone(), token, ttl, since: now() });
                Ok(granted)
            }
            _ if !has_token => Err("unauthorized"),
            "release" => {
                self.lease = None;
                Ok(json!({ "state": "online" }))
            }
            _ => {
                if self.extends_on_control
                    && let Some(lease) = &mut self.lease
                {
                    lease.since = now();
                }
                Ok(merged(done, json!({ "token": token, "log": [{ "used": token }] })))
            }
        }
    }

    fn reply(&self, request: &Request, outcome: Outcome) -> Vec<u8> {
        let message = format!("Not with {:?}. {HOSTILE_TEXT}", request.token);
        let why = json!({ "n": request.args["n"], "holder": self.lease().map(|lease| &lease.agent) });
        line(match (self.is_flat, outcome) {
            (true, Ok(result)) => merged(json!({ "ok": true, "action": request.action }), result),
            (true, Err(code)) => {
                merged(json!({ "ok": false, "action": request.action, "code": code, "error": message }), why)
            }
            (false, Ok(result)) => json!({ "jsonrpc": "2.0", "id": request.id, "result": result }),
            (false, Err(code)) => {
                let error =
                    json!({ "code": -32000, "message": message, "data": merged(json!({ "bmahs_code": code }), why) });
                json!({ "jsonrpc": "2.0", "id": request.id, "error": error })
            }
        })
    }

    /// A success that answers something other than `request`.
    fn decoy(&self, request: &Request) -> Down {
        let id = pick(&[-1, 1_i64 << 40]);
        match (self.is_flat, chance(50)) {
            (false, true) => notification("event", json!({ "event": request.action, "id": request.id, "ok": true })),
            _ => Down::Bytes(
                self.reply(&Request { id: id.into(), action: "other".into(), ..request.clone() }, Ok(json!({}))),
            ),
        }
    }
}

impl fmt::Display for Unit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} ({:?}, {})", self.id, self.role, self.address.ip())
    }
}

pub fn merged(mut head: Value, rest: Value) -> Value {
    let Value::Object(rest) = rest else { unreachable!() };
    head.as_object_mut().unwrap().extend(rest);
    head
}

fn notification(method: &str, params: Value) -> Down {
    Down::Bytes(line(merged(json!({ "jsonrpc": "2.0", "method": method }), [("params", params)].into_iter().collect())))
}

fn line(message: Value) -> Vec<u8> {
    format!("{message}\n").into()
}
