//! A device that records what it is sent, and can be scripted to misbehave. It shares no code with the product.

use std::{
    io::{BufRead, BufReader, Write},
    net::{Shutdown, TcpListener, TcpStream},
    sync::{Arc, Mutex, MutexGuard},
    thread,
    time::{Duration, Instant},
};

use serde_json::{Value, json};

use super::eventually;

#[derive(Clone)]
pub struct Mock {
    port: u16,
    state: Arc<Mutex<State>>,
}

/// Returns whether it has dealt with the request. If not, the mock answers as a good device would.
type Script = Arc<dyn Fn(&Seen, &Wire) -> bool + Send + Sync>;

#[derive(Default)]
struct State {
    hello: Value,
    is_flat: bool,
    /// Written in place of the hello.
    greeting: Option<Vec<u8>>,
    script: Option<Script>,
    seen: Vec<Seen>,
    /// The holder and its token.
    lease: Option<(Value, String)>,
    tokens: Vec<String>,
    streams: Vec<TcpStream>,
    /// When each connection began and ended.
    spans: Vec<(Instant, Option<Instant>)>,
}

#[derive(Clone, Debug)]
pub struct Seen {
    pub action: String,
    /// With `agent` and `token`.
    pub params: Value,
    pub id: Value,
}

/// The way back to the sender of one request.
#[derive(Clone)]
pub struct Wire {
    stream: Arc<TcpStream>,
    request: Seen,
    is_flat: bool,
}

impl Mock {
    /// A last-wins 1.2 device with `on`, `off`, `set(level)` and `status`.
    pub fn new(id: &str) -> Self {
        Self::at(id, 0)
    }

    pub fn at(id: &str, port: u16) -> Self {
        let listener = TcpListener::bind(("127.0.0.1", port)).unwrap();
        let hello = json!({
            "protocol": "bmahs/1.2", "id": id, "type": "light", "service": "light/1", "name": format!("The {id}"),
            "summary": "A mock.", "state": "online", "operations": [], "security": { "occupancy": "last-wins" },
        });
        let state = Arc::new(Mutex::new(State { hello, ..State::default() }));
        let mock = Self { port: listener.local_addr().unwrap().port(), state };
        let serving = mock.clone();
        thread::spawn(move || {
            for stream in listener.incoming().map_while(Result::ok) {
                let serving = serving.clone();
                thread::spawn(move || serving.converse(stream));
            }
        });
        let level = json!([{ "name": "level", "type": "int", "required": true, "min": 0, "max": 100 }]);
        let plain = ["describe", "info", "who", "on", "off", "status"];
        plain.into_iter().fold(mock, |mock, name| mock.operation(name, json!([]))).operation("set", level)
    }

    pub fn exclusive(self) -> Self {
        let mock = self.operation("occupy", json!([{ "name": "ttl", "type": "int" }])).operation("release", json!([]));
        mock.edit(|hello| hello["security"]["occupancy"] = "exclusive".into())
    }

    pub fn flat(self) -> Self {
        self.state().is_flat = true;
        self
    }

    pub fn operation(self, name: &str, args: Value) -> Self {
        let operation = json!({ "name": name, "description": format!("Does {name}."), "args": args });
        self.edit(|hello| hello["operations"].as_array_mut().unwrap().push(operation))
    }

    pub fn edit(self, edit: impl FnOnce(&mut Value)) -> Self {
        edit(&mut self.state().hello);
        self
    }

    pub fn greeting(self, bytes: impl Into<Vec<u8>>) -> Self {
        self.state().greeting = Some(bytes.into());
        self
    }

    pub fn script(self, script: impl Fn(&Seen, &Wire) -> bool + Send + Sync + 'static) -> Self {
        self.state().script = Some(Arc::new(script));
        self
    }

    /// Scripts one action, and leaves the others alone.
    pub fn on(self, action: &'static str, answer: impl Fn(&Seen, &Wire) + Send + Sync + 'static) -> Self {
        let earlier = self.state().script.clone();
        self.script(move |seen, wire| {
            (seen.action == action).then(|| answer(seen, wire)).is_some()
                || earlier.as_ref().is_some_and(|other| other(seen, wire))
        })
    }

    pub fn address(&self) -> String {
        format!("tcp://127.0.0.1:{}", self.port)
    }

    pub fn seen(&self) -> Vec<Seen> {
        self.state().seen.clone()
    }

    pub fn actions(&self) -> Vec<String> {
        self.seen().into_iter().map(|seen| seen.action).collect()
    }

    #[track_caller]
    pub fn await_action(&self, action: &str) {
        eventually(action, || self.actions().iter().any(|seen| seen == action));
    }

    pub fn is_held(&self) -> bool {
        self.state().lease.is_some()
    }

    /// Every token that it has issued.
    pub fn tokens(&self) -> Vec<String> {
        self.state().tokens.clone()
    }

    /// Ends the lease without telling anyone, or gives it to another agent.
    pub fn set_holder(&self, agent: Option<&str>) {
        self.state().lease = agent.map(|agent| (agent.into(), "another-agents-token".into()));
    }

    /// Connections: accepted in all, and open now.
    pub fn connections(&self) -> (usize, usize) {
        let state = self.state();
        (state.spans.len(), state.spans.iter().filter(|span| span.1.is_none()).count())
    }

    /// Returns true if two connections were open at once. On a busy machine our thread may see one's end late.
    pub fn had_two_connections(&self) -> bool {
        const LATE: Duration = Duration::from_secs(2);
        let all_but_the_last_ended = || self.state().spans.iter().rev().skip(1).all(|(_, end)| end.is_some());
        eventually("the earlier connections end", all_but_the_last_ended);
        self.state().spans.windows(2).any(|pair| pair[0].1.is_none_or(|end| end > pair[1].0 + LATE))
    }

    /// Drops every connection, and waits for the other side to notice.
    pub fn hang_up(&self) {
        for stream in self.state().streams.drain(..) {
            let _ = stream.shutdown(Shutdown::Write);
        }
        eventually("the connections close", || self.connections().1 == 0);
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }

    fn converse(&self, stream: TcpStream) {
        stream.set_nodelay(true).unwrap();
        let (greeting, is_flat, number) = {
            let mut state = self.state();
            state.streams.push(stream.try_clone().unwrap());
            state.spans.push((Instant::now(), None));
            let hello = match state.is_flat {
                true => merged(json!({ "ok": true, "action": "hello" }), state.hello.clone()),
                false => json!({ "jsonrpc": "2.0", "method": "hello", "params": state.hello }),
            };
            (
                state.greeting.clone().unwrap_or_else(|| format!("{hello}\n").into()),
                state.is_flat,
                state.spans.len() - 1,
            )
        };
        let stream = Arc::new(stream);
        let _ = (&*stream).write_all(&greeting);
        for line in BufReader::new(&*stream).lines().map_while(Result::ok) {
            let mut message: Value = serde_json::from_str(&line).unwrap();
            let (action, id) = (message[if is_flat { "action" } else { "method" }].take(), message.get("id").cloned());
            let mut params = if is_flat { message } else { message["params"].take() };
            params.as_object_mut().unwrap().retain(|key, _| !is_flat || key != "action");
            let request = Seen { action: action.as_str().unwrap().into(), params, id: id.unwrap_or_default() };
            let wire = Wire { stream: stream.clone(), request: request.clone(), is_flat };
            self.state().seen.push(request.clone());
            let script = self.state().script.clone();
            if !script.is_some_and(|script| script(&request, &wire)) {
                let outcome = self.state().answer(&request);
                outcome.map_or_else(|(code, extra)| wire.refuse(code, "Refused.", extra), |result| wire.ok(result));
            }
        }
        self.state().spans[number].1 = Some(Instant::now());
        let _ = stream.shutdown(Shutdown::Both);
    }
}

impl State {
    /// Like the Python device SDK, it issues a new token for every `occupy`.
    fn answer(&mut self, Seen { action, params, .. }: &Seen) -> Result<Value, (&'static str, Value)> {
        let holder = self.lease.as_ref().map(|lease| lease.0.clone());
        let has_token = self.lease.as_ref().is_some_and(|lease| params["token"] == lease.1);
        match &**action {
            "describe" | "info" => Ok(self.hello.clone()),
            "who" => Ok(json!({ "holder": holder })),
            "status" => Ok(json!({ "level": 1 })),
            _ if self.hello["security"]["occupancy"] != "exclusive" => Ok(json!({ "done": action })),
            "occupy" if holder.as_ref().is_some_and(|holder| *holder != params["agent"]) => {
                Err(("occupied", json!({ "holder": holder })))
            }
            "occupy" => {
                let token = format!("secret-{:08x}", fastrand::u32(..));
                self.tokens.push(token.clone());
                self.lease = Some((params["agent"].clone(), token.clone()));
                Ok(json!({ "token": token, "holder": params["agent"], "lease": params["ttl"] }))
            }
            _ if !has_token => Err(("unauthorized", json!({}))),
            "release" => {
                self.lease = None;
                Ok(json!({ "event": "release" }))
            }
            _ => Ok(json!({ "done": action, "token": params["token"] })),
        }
    }
}

impl Wire {
    pub fn ok(&self, result: Value) {
        self.send(&match self.is_flat {
            true => merged(json!({ "ok": true, "action": self.request.action }), result),
            false => json!({ "jsonrpc": "2.0", "id": self.request.id, "result": result }),
        });
    }

    pub fn refuse(&self, code: &str, message: &str, extra: Value) {
        if self.is_flat {
            return self.send(&merged(
                json!({ "ok": false, "action": self.request.action, "code": code, "error": message }),
                extra,
            ));
        }
        let error = json!({ "code": -32000, "message": message, "data": merged(json!({ "bmahs_code": code }), extra) });
        self.send(&json!({ "jsonrpc": "2.0", "id": self.request.id, "error": error }));
    }

    pub fn send(&self, message: &Value) {
        self.raw(format!("{message}\n").as_bytes());
    }

    /// False once the other side has gone.
    pub fn raw(&self, bytes: &[u8]) -> bool {
        (&*self.stream).write_all(bytes).is_ok()
    }

    pub fn close(&self) {
        let _ = self.stream.shutdown(Shutdown::Both);
    }
}

fn merged(mut head: Value, rest: Value) -> Value {
    head.as_object_mut().unwrap().extend(rest.as_object().unwrap().clone());
    head
}
