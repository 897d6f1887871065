//! A bmahs/1.2 device that shares no code with the product, and has a switch for each fault.

use std::{
    io::{BufRead, BufReader, Write},
    net::{Shutdown, SocketAddr, TcpListener, TcpStream},
    sync::{Arc, Mutex, MutexGuard},
    thread,
    time::{Duration, Instant, UNIX_EPOCH},
};

use super::{description, streams::Stream};
use crate::support::{Value, json};

pub const TOKEN: &str = "feedfacecafebeef";

type Outcome = Result<Value, (&'static str, Value)>;

#[derive(Clone)]
pub struct Device {
    pub address: SocketAddr,
    pub is_exclusive: bool,
    fault: &'static str,
    state: Arc<Mutex<State>>,
}

#[derive(Default)]
pub struct State {
    pub holder: Option<String>,
    /// Every request that was carried out, other than the common queries.
    pub done: Vec<String>,
    pub streams: Vec<Stream>,
    pub is_off: bool,
    pub restarts: usize,
    lease: Option<Lease>,
    issued: usize,
    connections: Vec<TcpStream>,
    open_connections: usize,
}

struct Lease {
    token: String,
    seconds: u64,
    since: Instant,
}

impl Device {
    pub fn start(is_exclusive: bool, fault: &'static str) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let device = Self { address: listener.local_addr().unwrap(), is_exclusive, fault, state: Arc::default() };
        let serving = device.clone();
        thread::spawn(move || {
            for stream in listener.incoming().flatten() {
                if serving.state().is_off {
                    continue;
                }
                let device = serving.clone();
                thread::spawn(move || device.serve_connection(stream));
            }
        });
        device
    }

    pub fn has(&self, fault: &str) -> bool {
        self.fault == fault
    }

    /// Returns true if its endpoint is an input.
    pub fn is_sink(&self) -> bool {
        self.fault.starts_with("join")
    }

    /// Returns the state, after ending any lease that has run out.
    pub fn state(&self) -> MutexGuard<'_, State> {
        let mut state = self.state.lock().unwrap();
        let is_over = state.lease.as_ref().is_some_and(|lease| lease.since.elapsed().as_secs() >= lease.seconds);
        if is_over && !self.has("lease never ends") {
            state.free(!self.has("screen outlives expiry"));
        }
        state.streams.retain(Stream::is_live);
        state
    }

    pub fn occupy_as(&self, agent: &str) {
        self.take(&mut self.state(), agent, Some(600));
    }

    pub fn switch_off(&self) {
        let mut state = self.state();
        state.is_off = true;
        for connection in state.connections.drain(..) {
            let _ = connection.shutdown(Shutdown::Both);
        }
        if !self.has("streams outlive exit") {
            state.streams.clear();
        }
        if !self.has("holder outlives restart") {
            state.free(false);
        }
    }

    pub fn switch_on(&self) {
        let mut state = self.state();
        state.streams.clear();
        state.is_off = false;
        state.restarts += 1;
    }

    fn serve_connection(&self, stream: TcpStream) {
        let write = |mut message: Value| {
            message["jsonrpc"] = "2.0".into();
            let _ = (&stream).write_all(format!("{message}\n").as_bytes());
        };
        let is_crowded = {
            let mut state = self.state();
            state.connections.push(stream.try_clone().unwrap());
            state.open_connections += 1;
            state.open_connections > 1 && self.has("one connection")
        };
        stream.set_nodelay(true).unwrap();
        let hello = self.shown("hello");
        match self.fault {
            "no hello" => write(json!({ "method": "welcome", "params": { "token": TOKEN } })),
            "hello has an id" => write(json!({ "id": 0, "method": "hello", "params": hello })),
            _ => write(json!({ "method": "hello", "params": hello })),
        }
        let mut lines = BufReader::new(&stream);
        let mut line = String::new();
        let mut last_agent = None;
        while !is_crowded && lines.read_line(&mut line).is_ok_and(|read| read > 0) {
            let request = serde_json::from_str::<Value>(&std::mem::take(&mut line));
            let next = String::from_utf8_lossy(lines.buffer()).into_owned();
            if self.has("last request only")
                && next.contains("\"id\":")
                && request.as_ref().is_ok_and(|r| r["id"].is_u64())
            {
                continue;
            }
            let id = request.as_ref().map_or(Value::Null, |request| request["id"].clone());
            let outcome = match &request {
                Err(_) if self.has("garbage is invalid-request") => refuse("invalid-request"),
                Err(_) => refuse("parse-error"),
                Ok(request) => self.answer(request),
            };
            if let Some(control) = request.ok().filter(|request| request["method"] == "set") {
                last_agent = control["params"]["agent"].as_str().map(String::from);
            }
            if self.has("undeclared events") {
                write(json!({ "method": "event", "params": { "event": "ring" } }));
            }
            write(
                self.reply(if self.has("string ids are lost") && id.is_string() { Value::Null } else { id }, outcome),
            );
        }
        let mut state = self.state();
        state.open_connections -= 1;
        if self.has("disconnect releases") && state.holder == last_agent {
            state.free(true);
        }
        if self.has("disconnect ends media") {
            state.streams.retain(|stream| stream.is_screen);
        }
        let _ = stream.shutdown(Shutdown::Both);
    }

    fn reply(&self, id: Value, outcome: Outcome) -> Value {
        let (code, mut data) = match outcome {
            Ok(result) => return json!({ "id": id, "result": result }),
            Err(refusal) => refusal,
        };
        let numbers = [
            ("parse-error", -32700),
            ("invalid-request", -32600),
            ("unknown-action", if self.has("wrong error number") { -32000 } else { -32601 }),
            ("bad-arg", -32602),
            ("internal-error", -32603),
            ("occupied", -32001),
            ("busy", -32003),
            ("unauthorized", -32004),
            ("denied", -32005),
        ];
        let number = numbers.into_iter().find(|(name, _)| *name == code).unwrap().1;
        data["bmahs_code"] = code.into();
        if data["retryable"].is_null() && !self.has("no retryable") {
            data["retryable"] = (matches!(code, "occupied" | "busy") || self.has("all is retryable")).into();
        }
        let trace = "Traceback (most recent call last): \u{1b}[2J\u{202e}]]></failure>\u{ffff}";
        let message = if self.has("stack trace") { trace } else { "That cannot be done." };
        json!({ "id": id, "error": { "code": number, "message": message, "data": data } })
    }

    fn answer(&self, request: &Value) -> Outcome {
        let params = &request["params"];
        let has_id = !request["id"].is_null() || self.has("runs without id");
        let is_sound = (request["jsonrpc"] == "2.0" || self.has("any jsonrpc")) && has_id && params.is_object();
        let mut method = match request["method"].as_str() {
            Some(method) if is_sound => method,
            _ => return refuse("invalid-request"),
        };
        if self.has("action replaces method")
            && let Some(action) = params["action"].as_str()
        {
            method = action;
        }
        let agent = params["agent"].as_str().unwrap_or("anonymous");
        if matches!(method, "describe" | "info" | "who") {
            if self.has("queries need an agent") && agent == "anonymous" && method == "info" {
                return refuse("bad-arg");
            }
            if self.has("query takes over") && agent != "anonymous" {
                self.state().holder = Some(agent.into());
            }
            return Ok(self.shown(method));
        }
        let is_listed = description::operations(self).iter().any(|operation| operation["name"] == method);
        let is_within =
            |value: &Value, least, most| value.as_u64().is_some_and(|value| (least..=most).contains(&value));
        match method {
            _ if !is_listed && self.has("unknown is fine") => return Ok(json!({})),
            _ if !is_listed => return refuse("unknown-action"),
            "status" if self.has("listed but unknown") => return refuse("unknown-action"),
            "status" => {
                return Ok(json!({ "level": if self.has("wrong return type") { json!("7") } else { json!(7) } }));
            }
            "exec" if !self.has("deny is ignored") => return refuse("denied"),
            "set" if !is_within(&params["level"], 0, if self.has("no upper bound") { 999 } else { 100 }) => {
                return refuse("bad-arg");
            }
            "occupy" if !params["ttl"].is_null() && !is_within(&params["ttl"], 10, 9999) && !self.has("any ttl") => {
                return refuse("bad-arg");
            }
            _ => {}
        }
        self.admit(&self.state(), method, agent, params["token"].as_str())?;
        if method == "unlock" {
            self.confirm(params["person"].as_str().unwrap_or_default())?;
        }
        let mut result = self.control(method, agent, params)?;
        let state = self.state();
        match state.lease.as_ref().map(|lease| &*lease.token) {
            Some(token) if method == "occupy" || !self.has("no echo") => result["token"] = token.into(),
            None if self.has("last-wins token") => result["token"] = TOKEN.into(),
            _ => {}
        }
        drop(state);
        if method == "occupy" && self.has("slow to grant") {
            thread::sleep(Duration::from_millis(300));
        }
        Ok(result)
    }

    fn admit(&self, state: &State, method: &str, agent: &str, token: Option<&str>) -> Outcome {
        let is_holder = state.holder.as_deref() == Some(agent);
        let occupied = Err(("occupied", json!({ "holder": state.holder, "until": state.until() })));
        let Some(lease) = &state.lease else {
            return match token {
                _ if self.has("last-wins is occupied") && state.holder.is_some() && !is_holder => occupied,
                None if self.has("no first control") && method == "set" => refuse("unauthorized"),
                Some(_) if self.is_exclusive && !self.has("released token works") => refuse("unauthorized"),
                _ => Ok(Value::Null),
            };
        };
        match (is_holder, token == Some(&lease.token)) {
            (true, true) if self.has("never releases") && method == "release" => refuse("busy"),
            (true, true) => Ok(Value::Null),
            (true, false) if self.has("any token") => Ok(Value::Null),
            (false, true) if self.has("unbound token") => Ok(Value::Null),
            (false, false) if self.has("takeover") && method == "occupy" => Ok(Value::Null),
            (false, false) if !self.has("rival is unauthorized") || method == "occupy" => occupied,
            _ => refuse("unauthorized"),
        }
    }

    fn confirm(&self, person: &str) -> Outcome {
        let wait = if person == "absent" { 5000 } else { 600 };
        thread::sleep(Duration::from_millis(if self.has("asks nobody") { 0 } else { wait }));
        let retryable = (person == "absent") != self.has("denials are swapped");
        if person == "approves" { Ok(Value::Null) } else { Err(("denied", json!({ "retryable": retryable }))) }
    }

    fn control(&self, method: &str, agent: &str, params: &Value) -> Outcome {
        let mut state = self.state();
        state.done.push(method.into());
        if method == "release" {
            state.free(!self.has("screen outlives release"));
            state.streams.retain(|stream| stream.is_screen || !self.has("release ends media"));
            return Ok(json!({ "state": "online", "event": "release", "busy": false }));
        }
        let ttl = (method == "occupy").then(|| params["ttl"].as_u64().unwrap_or(60));
        if !self.has("holder is not set") {
            self.take(&mut state, agent, ttl);
        }
        let token = state.lease.as_ref().map(|lease| lease.token.clone());
        match method {
            "occupy" => {
                let mut result = json!({ "state": "online", "event": "occupy", "busy": true });
                state.show_lease(&mut result);
                Ok(result)
            }
            "stream.join" => self.join(&mut state.streams, agent, &params["peer"]).ok_or(("busy", json!({}))),
            "ui.start" | "ui.stop" | "stream.start" | "stream.accept" | "stream.stop" => {
                self.stream(&mut state.streams, method, agent, token).ok_or(("busy", json!({})))
            }
            _ => Ok(json!({ "level": 7 })),
        }
    }

    fn take(&self, state: &mut State, agent: &str, ttl: Option<u64>) {
        let is_new = state.holder.replace(agent.into()).as_deref() != Some(agent);
        if is_new && self.is_exclusive || (ttl.is_some() && self.has("renewal changes token")) {
            state.issued += 1;
            let token = format!("{}{:04}", if self.has("short token") { "feed" } else { TOKEN }, state.issued);
            state.lease = Some(Lease { token, seconds: 60, since: Instant::now() });
        }
        let renews = ttl.is_some() || !self.has("control does not renew");
        if renews && let Some(lease) = &mut state.lease {
            lease.seconds = ttl.unwrap_or(lease.seconds);
            lease.since = Instant::now();
        }
    }

    fn shown(&self, place: &str) -> Value {
        let state = self.state();
        let mut shown = description::of(self, place, state.restarts);
        shown["busy"] = ((state.lease.is_some() || state.streams.iter().any(|stream| !stream.is_screen))
            && !self.has("never busy"))
        .into();
        shown["streams"] = state.streams.iter().filter_map(|stream| stream.listed(self)).collect();
        state.show_lease(&mut shown);
        if self.has("who shows the token")
            && place == "who"
            && let Some(lease) = &state.lease
        {
            shown["note"] = format!("Leased under {}.", lease.token).into();
        }
        shown
    }
}

impl State {
    fn free(&mut self, ends_screen: bool) {
        self.holder = None;
        self.lease = None;
        self.streams.retain(|stream| !(stream.is_screen && ends_screen));
    }

    fn until(&self) -> Option<u64> {
        let lease = self.lease.as_ref()?;
        Some((UNIX_EPOCH.elapsed().unwrap() - lease.since.elapsed()).as_secs() + lease.seconds)
    }

    fn show_lease(&self, shown: &mut Value) {
        if let Some(holder) = &self.holder {
            shown["holder"] = holder.clone().into();
        }
        if let Some(lease) = &self.lease {
            shown["until"] = self.until().into();
            shown["lease_security"] = lease.seconds.into();
        }
    }
}

fn refuse(code: &'static str) -> Outcome {
    Err((code, json!({})))
}
