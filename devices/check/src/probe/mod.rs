//! The device under test: the way to it, and everything that it has said.

mod leases;

use std::{net::SocketAddr, ops::Deref, sync::Arc, time::Duration};

use bmahs_device::{lan::Lan, random_hex};
use bmahs_protocol::{Address, Code, Dialect, Failure, Fields, Hello, common};
use futures_util::FutureExt;
use parking_lot::Mutex;
use serde_json::Value;
use tokio::{
    io::AsyncWriteExt,
    net::TcpStream,
    sync::watch,
    time::{Instant, timeout},
};

use crate::{
    Config, FinishedCall, Oversight, Permit, Plan,
    air::Air,
    answer::{Answer, Ask},
    endpoint::opens_a_stream,
    locate::Found,
    plan::AGENT,
    point::{Judged, Ledger, Miss, Said, ensure},
    shape::{Read, leaves},
    wire::Wire,
};
use leases::Leases;

/// After this many requests in a row without a reply, the rest are not worth their timeouts.
const MAX_SILENCES: usize = 4;

/// It derefs to its ledger, where judgements go.
pub struct Probe {
    pub plan: Plan,
    pub config: Config,
    /// The first hello as the gateway would understand it.
    pub hello: Hello,
    /// And as it was sent.
    pub greeting: Arc<Shown>,
    /// The calls that the user allows, checked against their declarations.
    pub calls: Vec<Ask>,
    /// The agent that holds the device, and its rival.
    pub agents: [String; 2],
    pub lan: watch::Receiver<Arc<Lan>>,
    pub air: Option<Air>,
    pub leases: Mutex<Leases>,
    pub history: Mutex<History>,
    /// The one connection in use. Small devices take only two.
    pub wire: tokio::sync::Mutex<Option<Wire>>,
    pub ledger: Ledger,
}

pub struct History {
    pub peer: SocketAddr,
    pub answers: Vec<Answer>,
    pub shown: Vec<Arc<Shown>>,
    /// Tokens and stream addresses.
    pub secrets: Vec<String>,
    /// When a request was last sent that may cause an announce.
    pub stirred: Vec<Instant>,
    pub silences: usize,
    last_id: u64,
}

/// Something that the device tells anyone: a hello, or the result of a common query.
pub struct Shown {
    pub place: String,
    pub fields: Fields,
    pub said: Vec<Said>,
}

impl Probe {
    pub fn new(found: Found, hello: Hello, plan: Plan, config: &Config, ledger: Ledger) -> Result<Self, String> {
        let Found { wire, lan, air, .. } = found;
        if plan.may_hold() && config.oversight.is_paused() {
            return Err("control is paused; check without the --allow flags, or run `bmahs-mcp resume`".into());
        }
        let greeting = Arc::new(Shown::hello(&wire));
        let calls = plan
            .may_call
            .iter()
            .map(|permit| bind(permit, &hello, &greeting, &*config.oversight))
            .collect::<Result<_, _>>()?;
        let agent = format!("{AGENT}-{}", random_hex::<3>());
        let history = History {
            peer: wire.peer,
            answers: Vec::new(),
            shown: vec![greeting.clone()],
            secrets: Vec::new(),
            stirred: Vec::new(),
            silences: 0,
            last_id: 0,
        };
        Ok(Self {
            plan,
            config: config.clone(),
            hello,
            greeting,
            calls,
            agents: [format!("{agent}-a"), format!("{agent}-b")],
            lan,
            air,
            leases: Mutex::default(),
            history: history.into(),
            wire: Some(wire).into(),
            ledger,
        })
    }

    pub fn dialect(&self) -> Dialect {
        self.hello.dialect
    }

    pub fn peer(&self) -> SocketAddr {
        self.history.lock().peer
    }

    pub fn lists(&self, action: &str) -> bool {
        self.hello.operation(action).is_some()
    }

    pub fn endpoints(&self) -> &[Value] {
        self.greeting.fields.list("endpoints")
    }

    /// Whether `agent` is one of this run's.
    pub fn is_ours(&self, agent: &str) -> bool {
        agent.starts_with(self.agents[0].trim_end_matches("-a"))
    }

    /// The groups, once the device has been heard on them.
    pub fn on_air(&self) -> Judged<&Air> {
        let air = self.air.as_ref().ok_or_else(|| Miss::unseen("Discovery is turned off on this machine."))?;
        let is_heard = air.read(|log| log.source.is_some());
        if is_heard { Ok(air) } else { Err(Miss::unseen("None of its announces was heard.")) }
    }

    pub fn slow(&self) -> Judged {
        if self.plan.slow { Ok(()) } else { Err(Miss::unseen("Needs --slow.")) }
    }

    /// An allowed call that takes the device and asks nobody, for the rules of occupancy.
    pub fn control(&self) -> Judged<Ask> {
        let is_plain = |ask: &&Ask| {
            let (security, operation) = (&self.hello.security, self.hello.operation(&ask.action));
            operation.is_some_and(|operation| !self.config.oversight.is_read_only(&self.hello, operation))
                && security.confirmation(&ask.action).is_none()
                && !security.denies(&ask.action)
        };
        let why = "Needs --allow-call with an action that is not read-only and needs no confirmation.";
        self.calls.iter().find(is_plain).cloned().ok_or_else(|| Miss::unseen(why))
    }

    /// A common query as a stranger sends it. Before 1.1 every request names its agent.
    pub async fn query(&self, action: &str) -> Answer {
        let ask = Ask::new(action);
        self.ask(if self.dialect() < Dialect::V1_1 { ask.by(&self.agents[1]) } else { ask }).await
    }

    /// Sends a request once, and waits for the reply.
    pub async fn ask(&self, ask: Ask) -> Answer {
        let (line, label) = self.line(&ask);
        self.exchange(ask, &line, Some(label)).await
    }

    /// The line for `ask` under a new id, and the label of its reply.
    pub fn line(&self, ask: &Ask) -> (String, Value) {
        let mut history = self.history.lock();
        history.last_id += 1;
        ask.to_line(self.dialect(), history.last_id.into())
    }

    pub async fn exchange(&self, ask: Ask, line: &str, label: Option<Value>) -> Answer {
        self.pipeline(ask, line, label, 1).await.remove(0)
    }

    /// Sends `lines` in one write, and waits for that many `replies`.
    pub async fn pipeline(&self, ask: Ask, lines: &str, label: Option<Value>, replies: usize) -> Vec<Answer> {
        let mut slot = self.wire.lock().await;
        let wire = match self.connect(&mut slot, &ask).await {
            Ok(wire) => wire,
            Err(miss) => return vec![Answer::without(ask, self.dialect().envelope(), miss.excused())],
        };
        let (patience, mut answers) = (self.patience_for(&ask.action), Vec::<Answer>::new());
        if !common::is_query(&ask.action) {
            self.history.lock().stirred.push(Instant::now());
        }
        wire.send(ask.clone(), lines, label).await;
        while let Some(answer) = wire.reply(patience).await {
            self.note(&answer);
            if answer.message.is_ok() && answers.len() + 1 < replies {
                wire.expect(ask.clone(), None, answer.said.clone());
            }
            answers.push(answer);
        }
        // A late or stray reply must not be taken for the next request's.
        if !answers.iter().all(Answer::is_labelled) {
            *slot = None;
        }
        answers
    }

    /// A further connection, whose hello shows the same id.
    pub async fn dial(&self, address: SocketAddr) -> Judged<Wire> {
        let wire = Wire::dial(&Address::Ip(address), self.plan.patience).await;
        let wire = wire.map_err(|error| Miss::Broken(format!("Connecting to {address} failed: {error}.")))?;
        let id = wire.greeting.as_ref().map_err(Miss::clone)?.fields.at("id");
        ensure!(*id == **self.hello.id(), "The hello at {address} has another id: {id}.");
        self.history.lock().shown.push(Shown::hello(&wire).into());
        Ok(wire)
    }

    /// Closes the connection in use and opens another. Returns its hello.
    pub async fn reconnect(&self) -> Judged<Shown> {
        let mut slot = self.wire.lock().await;
        if let Some(wire) = slot.take() {
            wire.hang_up().await;
        }
        Ok(Shown::hello(slot.insert(self.dial(self.peer()).await?)))
    }

    /// Connects to a stream, and sends the handshake if there is a `token`. `None` means that it was refused.
    pub async fn dial_stream(&self, address: SocketAddr, token: Option<&str>) -> Option<TcpStream> {
        let mut stream = timeout(self.plan.patience, TcpStream::connect(address)).await.ok()?.ok()?;
        if let Some(token) = token {
            stream.write_all(&bmahs_protocol::Token::new(token).handshake().ok()?).await.ok()?;
        }
        Some(stream)
    }

    /// Where a result says that its stream is. Only the device's own host is dialled.
    pub fn stream_address(&self, result: &Fields, key: &str) -> Judged<SocketAddr> {
        let address = result.text(key).parse::<Address>().ok().and_then(|address| address.socket());
        let address = address.ok_or_else(|| Miss::Broken(format!("`{key}` is not of the form tcp://ip:port.")))?;
        let mut peer = self.peer();
        if address.ip() != peer.ip().to_canonical() {
            return Err(Miss::unseen("The stream is not at the address that is being checked, so it was not dialled."));
        }
        peer.set_port(address.port());
        Ok(peer)
    }

    /// Keeps an answer for the rules that hold for all of them, and any token in it for giving the device back.
    pub fn note(&self, answer: &Answer) {
        self.leases.lock().note(answer);
        self.record(answer);
        let mut history = self.history.lock();
        history.silences = if answer.message.is_ok() { 0 } else { history.silences + 1 };
        for (key, value) in answer.message.iter().flat_map(leaves) {
            let is_secret = |text: &&str| key == "token" || (matches!(key, "ui" | "stream") && text.contains("://"));
            let secret = value.as_str().filter(is_secret).filter(|secret| !secret.is_empty());
            history.secrets.extend(secret.map(String::from));
        }
        if let Some(fields) = answer.result().ok().filter(|_| common::is_query(&answer.ask.action)) {
            history
                .shown
                .push(Shown { place: answer.name(), fields: fields.clone(), said: answer.said.clone() }.into());
        }
        history.answers.push(answer.clone());
    }

    /// Whatever may have operated the device goes into the audit trail, as any other call does.
    pub fn record(&self, answer: &Answer) {
        let Ask { action, agent, args, .. } = &answer.ask;
        if !self.lists(action) || common::is_query(action) {
            return;
        }
        let outcome = answer.result().map(|_| Fields::new()).map_err(|_| {
            Failure::new(answer.code().map_or(Code::OutcomeUnknown, |code| Code::from_name(&code)), String::new())
        });
        let agent = agent.as_ref().unwrap_or(&self.agents[0]);
        let call = FinishedCall { agent, device: self.hello.id(), action, args, outcome, took: answer.took };
        self.config.oversight.record(call);
    }

    async fn connect<'a>(&self, slot: &'a mut Option<Wire>, ask: &Ask) -> Judged<&'a mut Wire> {
        ensure!(self.history.lock().silences < MAX_SILENCES, "The device had stopped answering.");
        if self.lists(&ask.action) && !self.config.oversight.allows(&self.hello, &ask.action) {
            return Err(Miss::Unseen(format!("The configuration denies `{}`, or wants it approved.", ask.action)));
        }
        // A device may close a connection that was idle. Nothing has been sent yet, so another will do.
        let open = slot.take().and_then(|mut wire| wire.closed().now_or_never().is_none().then_some(wire));
        let wire = match open {
            Some(wire) => wire,
            None => self.dial(self.peer()).await.inspect_err(|_| self.history.lock().silences += 1)?,
        };
        let wire = slot.insert(wire);
        // This comes last, since dialling may take seconds.
        if self.plan.may_hold() && ask.action != common::RELEASE && self.config.oversight.is_paused() {
            return Err(Miss::Unseen("The operator paused all control.".into()));
        }
        Ok(wire)
    }

    fn patience_for(&self, action: &str) -> Duration {
        let is_own = self.lists(action) && !common::contains(action);
        let patience = if is_own { self.config.call_timeout.max(self.plan.patience) } else { self.plan.patience };
        self.hello.security.confirmation(action).unwrap_or_default() + patience
    }
}

impl Deref for Probe {
    type Target = Ledger;

    fn deref(&self) -> &Ledger {
        &self.ledger
    }
}

impl Shown {
    pub fn hello(wire: &Wire) -> Self {
        let fields = wire.greeting.as_ref().map(|greeting| greeting.fields.clone()).unwrap_or_default();
        Self { place: "the hello".into(), fields, said: wire.said.clone() }
    }
}

fn bind(permit: &Permit, hello: &Hello, greeting: &Shown, oversight: &dyn Oversight) -> Result<Ask, String> {
    let action = &permit.action;
    let refuse = |why: &str| format!("--allow-call {action}: {why}");
    let operation = hello.operation(action).ok_or_else(|| refuse("the device lists no such action"))?;
    if common::contains(action) || opens_a_stream(&greeting.fields, action) {
        return Err(refuse("the protocol's own methods need --allow-occupy, --allow-screen or --allow-streams"));
    }
    if !oversight.allows(hello, action) {
        return Err(refuse("the configuration denies it, or wants each call approved"));
    }
    let call = operation.bind(&operation.typed(&permit.args)).map_err(|failure| refuse(&failure.message))?;
    call.fits(hello.dialect.envelope()).map_err(|failure| refuse(&failure.message))?;
    Ok(Ask { args: call.args().clone(), ..Ask::new(action) })
}
