//! The device under test: the connection to it, and everything that it has said.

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
    AllowedCall, CheckConfig, CheckPlan, FinishedCall, Oversight,
    connection::RawConnection,
    endpoint::is_stream_method,
    exchange::{Exchange, RawRequest},
    json::{ReadFields, all_strings, is_secret_field},
    listener::Listener,
    locate::LocatedDevice,
    plan::AGENT_PREFIX,
    point::{CheckResult, NotPassed, Observations, TranscriptLine, ensure},
};
use leases::HeldLeases;

/// After this many requests in a row without a reply, the rest are not worth their timeouts.
const MAX_UNANSWERED: usize = 4;

/// What every stage of a check works with. It derefs to the [`Observations`] that take its judgements.
pub struct Probe {
    pub plan: CheckPlan,
    pub config: CheckConfig,
    /// This is the first hello as the gateway would understand it.
    pub hello: Hello,
    /// This is the first hello as the device sent it.
    pub raw_hello: Arc<PublicMessage>,
    /// The user allows these calls, and they fit their declarations.
    pub calls: Vec<RawRequest>,
    /// The check holds the device under this agent id.
    pub agent: String,
    /// The check uses this agent id to play somebody else.
    pub rival: String,
    pub lan: watch::Receiver<Arc<Lan>>,
    pub listener: Option<Listener>,
    pub leases: Mutex<HeldLeases>,
    pub history: Mutex<ProbeHistory>,
    /// Only one connection is in use at a time, because small devices take no more than two.
    pub connection: tokio::sync::Mutex<Option<RawConnection>>,
    observations: Observations,
}

pub struct ProbeHistory {
    /// The device's control port is here now.
    pub address: SocketAddr,
    pub exchanges: Vec<Exchange>,
    pub public_messages: Vec<Arc<PublicMessage>>,
    /// These are the tokens and stream addresses that the device has given out.
    pub secrets: Vec<String>,
    /// At these times the check sent something other than a query, which may cause an announce.
    pub control_times: Vec<Instant>,
    unanswered_in_a_row: usize,
    last_id: u64,
}

/// Something that the device tells anyone: a hello, or the result of a common query.
pub struct PublicMessage {
    /// A sentence calls the message by this name.
    pub place: String,
    pub fields: Fields,
    pub transcript: Vec<TranscriptLine>,
}

impl Probe {
    pub fn new(
        device: LocatedDevice,
        hello: Hello,
        plan: CheckPlan,
        config: &CheckConfig,
        observations: Observations,
    ) -> Result<Self, String> {
        let LocatedDevice { connection, lan, listener, .. } = device;
        if plan.may_hold() && config.oversight.is_paused() {
            return Err("control is paused; check without the --allow flags, or run `bmahs-mcp resume`".into());
        }
        let raw_hello = Arc::new(PublicMessage::hello(&connection));
        let mut calls = Vec::new();
        for allowed in &plan.may_call {
            calls.push(bind(allowed, &hello, &raw_hello, &*config.oversight)?);
        }
        let run_id = format!("{AGENT_PREFIX}-{}", random_hex::<3>());
        let history = ProbeHistory {
            address: connection.address,
            exchanges: Vec::new(),
            public_messages: vec![raw_hello.clone()],
            secrets: Vec::new(),
            control_times: Vec::new(),
            unanswered_in_a_row: 0,
            last_id: 0,
        };
        Ok(Self {
            plan,
            config: config.clone(),
            hello,
            raw_hello,
            calls,
            agent: format!("{run_id}-a"),
            rival: format!("{run_id}-b"),
            lan,
            listener,
            leases: Mutex::default(),
            history: history.into(),
            connection: Some(connection).into(),
            observations,
        })
    }

    pub fn dialect(&self) -> Dialect {
        self.hello.dialect
    }

    pub fn address(&self) -> SocketAddr {
        self.history.lock().address
    }

    pub fn lists(&self, action: &str) -> bool {
        self.hello.operation(action).is_some()
    }

    /// Returns true unless `action` is one of the protocol's common methods, or opens or closes a stream.
    pub fn is_own_method(&self, action: &str) -> bool {
        !common::contains(action) && !is_stream_method(&self.raw_hello.fields, action)
    }

    pub fn endpoints(&self) -> &[Value] {
        self.raw_hello.fields.list("endpoints")
    }

    /// Returns true if `agent` is one of this run's.
    pub fn is_ours(&self, agent: &str) -> bool {
        agent.starts_with(self.agent.trim_end_matches("-a"))
    }

    /// Returns the listener, once it has heard an announce of the device.
    pub fn active_listener(&self) -> CheckResult<&Listener> {
        match &self.listener {
            Some(listener) if listener.read(|log| log.source.is_some()) => Ok(listener),
            Some(_) => Err(NotPassed::untested("None of its announces was heard.")),
            None => Err(NotPassed::untested("Discovery is turned off on this machine.")),
        }
    }

    /// Succeeds if the check may wait for the protocol's timers.
    pub fn may_wait(&self) -> CheckResult {
        if self.plan.slow { Ok(()) } else { Err(NotPassed::untested("Needs --slow.")) }
    }

    /// Returns an allowed call that occupies the device and needs no confirmation, for the rules of occupancy.
    pub fn plain_control(&self) -> CheckResult<RawRequest> {
        let security = &self.hello.security;
        for call in &self.calls {
            if let Some(operation) = self.hello.operation(&call.action)
                && !self.config.oversight.is_read_only(&self.hello, operation)
                && security.confirmation(&call.action).is_none()
                && !security.denies(&call.action)
            {
                return Ok(call.clone());
            }
        }
        Err(NotPassed::untested("Needs --allow-call with an action that is not read-only and needs no confirmation."))
    }

    /// Sends a common query as a stranger would. Before 1.1 every request names its agent.
    pub async fn query(&self, action: &str) -> Exchange {
        let mut request = RawRequest::new(action);
        if self.dialect() < Dialect::V1_1 {
            request = request.by(&self.rival);
        }
        self.send(request).await
    }

    /// Sends a request once, and waits for the reply.
    pub async fn send(&self, request: RawRequest) -> Exchange {
        let (line, label) = self.encode(&request);
        self.send_line(request, &line, Some(label)).await
    }

    /// Returns the line for `request` under a new id, and the label that its reply has to carry.
    pub fn encode(&self, request: &RawRequest) -> (String, Value) {
        let mut history = self.history.lock();
        history.last_id += 1;
        request.to_line(self.dialect(), history.last_id.into())
    }

    /// Sends `line` as it is, and waits for one reply.
    pub async fn send_line(&self, request: RawRequest, line: &str, label: Option<Value>) -> Exchange {
        self.pipeline(request, line, label, 1).await.remove(0)
    }

    /// Sends `lines` in one write, and waits for that many `replies`.
    pub async fn pipeline(
        &self,
        request: RawRequest,
        lines: &str,
        label: Option<Value>,
        replies: usize,
    ) -> Vec<Exchange> {
        let mut current = self.connection.lock().await;
        let connection = match self.connection_for(&mut current, &request).await {
            Ok(connection) => connection,
            Err(why) => return vec![Exchange::without_reply(request, self.dialect().envelope(), why.into_skip())],
        };
        let reply_timeout = self.reply_timeout(&request.action);
        if !common::is_query(&request.action) {
            self.history.lock().control_times.push(Instant::now());
        }
        connection.send(request.clone(), lines, label).await;
        let mut exchanges = Vec::new();
        while let Some(exchange) = connection.reply(reply_timeout).await {
            self.remember(&exchange);
            if exchange.reply.is_ok() && exchanges.len() + 1 < replies {
                connection.expect_reply(request.clone(), None, exchange.transcript.clone());
            }
            exchanges.push(exchange);
        }
        // A late or stray reply must not be taken for the next request's.
        if !exchanges.iter().all(Exchange::is_labelled) {
            *current = None;
        }
        exchanges
    }

    /// Opens a further connection, whose hello has to show the same id.
    pub async fn dial(&self, address: SocketAddr) -> CheckResult<RawConnection> {
        let dialled = RawConnection::dial(&Address::Ip(address), self.plan.timeout).await;
        let connection =
            dialled.map_err(|error| NotPassed::Fault(format!("Connecting to {address} failed: {error}.")))?;
        let id = connection.hello.as_ref()?.fields.at("id");
        ensure!(*id == **self.hello.id(), "The hello at {address} has another id: {id}.");
        self.history.lock().public_messages.push(PublicMessage::hello(&connection).into());
        Ok(connection)
    }

    /// Closes the connection in use, opens another, and returns its hello.
    pub async fn reconnect(&self) -> CheckResult<PublicMessage> {
        let mut current = self.connection.lock().await;
        if let Some(old) = current.take() {
            old.close().await;
        }
        let new = self.dial(self.address()).await?;
        let hello = PublicMessage::hello(&new);
        *current = Some(new);
        Ok(hello)
    }

    /// Connects to a stream, and sends the handshake if there is a `token`. Returns `None` if it was refused.
    pub async fn dial_stream(&self, address: SocketAddr, token: Option<&str>) -> Option<TcpStream> {
        let Ok(Ok(mut stream)) = timeout(self.plan.timeout, TcpStream::connect(address)).await else { return None };
        if let Some(token) = token {
            let handshake = bmahs_protocol::Token::new(token).handshake().ok()?;
            stream.write_all(&handshake).await.ok()?;
        }
        Some(stream)
    }

    /// Returns the address of the stream that a result names under `key`. Only the device's own host is dialled.
    pub fn stream_address(&self, result: &Fields, key: &str) -> CheckResult<SocketAddr> {
        let named =
            result.socket(key).ok_or_else(|| NotPassed::Fault(format!("`{key}` is not of the form tcp://ip:port.")))?;
        let mut address = self.address();
        if named.ip() != address.ip().to_canonical() {
            let why = "The stream is not at the address that is being checked, so it was not dialled.";
            return Err(NotPassed::untested(why));
        }
        address.set_port(named.port());
        Ok(address)
    }

    /// Keeps an exchange for the rules that hold for all of them, and any token in it for giving the device back.
    fn remember(&self, exchange: &Exchange) {
        self.leases.lock().update(exchange);
        self.audit(exchange);
        let mut history = self.history.lock();
        match &exchange.reply {
            Ok(reply) => {
                history.unanswered_in_a_row = 0;
                for (key, text) in all_strings(reply) {
                    if is_secret_field(key, text) {
                        history.secrets.push(text.to_owned());
                    }
                }
            }
            Err(_) => history.unanswered_in_a_row += 1,
        }
        if common::is_query(&exchange.request.action)
            && let Ok(result) = exchange.result()
        {
            history.public_messages.push(PublicMessage::result(exchange, result).into());
        }
        history.exchanges.push(exchange.clone());
    }

    /// Records whatever may have operated the device in the audit trail, like any other call.
    fn audit(&self, exchange: &Exchange) {
        let RawRequest { action, agent, args, .. } = &exchange.request;
        if !self.lists(action) || common::is_query(action) {
            return;
        }
        let outcome = match exchange.code() {
            Some(code) => Err(Failure::new(Code::from_name(&code), String::new())),
            None if exchange.result().is_ok() => Ok(Fields::new()),
            None => Err(Failure::new(Code::OutcomeUnknown, String::new())),
        };
        let agent = agent.as_ref().unwrap_or(&self.agent);
        let call = FinishedCall { agent, device: self.hello.id(), action, args, outcome, took: exchange.took };
        self.config.oversight.record(call);
    }

    /// Returns an open connection, if `request` may be sent now.
    async fn connection_for<'a>(
        &self,
        current: &'a mut Option<RawConnection>,
        request: &RawRequest,
    ) -> CheckResult<&'a mut RawConnection> {
        let action = &request.action;
        ensure!(self.history.lock().unanswered_in_a_row < MAX_UNANSWERED, "The device had stopped answering.");
        if self.lists(action) && !self.config.oversight.allows(&self.hello, action) {
            return Err(NotPassed::Untested(format!("The configuration denies `{action}`, or wants it approved.")));
        }
        // A device may close a connection that was idle. Nothing has been sent yet, so another will do.
        if let Some(connection) = current
            && connection.closed().now_or_never().is_some()
        {
            *current = None;
        }
        let connection = match current {
            Some(connection) => connection,
            None => match self.dial(self.address()).await {
                Ok(connection) => current.insert(connection),
                Err(why) => {
                    self.history.lock().unanswered_in_a_row += 1;
                    return Err(why);
                }
            },
        };
        // The pause is checked last, since dialling may take seconds.
        if self.plan.may_hold() && action != common::RELEASE && self.config.oversight.is_paused() {
            return Err(NotPassed::untested("The operator paused all control."));
        }
        Ok(connection)
    }

    fn reply_timeout(&self, action: &str) -> Duration {
        let mut timeout = self.plan.timeout;
        if self.lists(action) && !common::contains(action) {
            timeout = timeout.max(self.config.call_timeout);
        }
        timeout + self.hello.security.confirmation(action).unwrap_or_default()
    }
}

impl Deref for Probe {
    type Target = Observations;

    fn deref(&self) -> &Observations {
        &self.observations
    }
}

impl PublicMessage {
    pub fn hello(connection: &RawConnection) -> Self {
        let fields = connection.hello.as_ref().map(|hello| hello.fields.clone()).unwrap_or_default();
        Self { place: "the hello".into(), fields, transcript: connection.hello_transcript.clone() }
    }

    pub fn result(query: &Exchange, result: &Fields) -> Self {
        Self { place: query.name(), fields: result.clone(), transcript: query.transcript.clone() }
    }
}

/// Checks a call that the user allows against its declaration and the operator's policy.
fn bind(
    allowed: &AllowedCall,
    hello: &Hello,
    raw_hello: &PublicMessage,
    oversight: &dyn Oversight,
) -> Result<RawRequest, String> {
    let action = &allowed.action;
    let refuse = |why: &str| format!("--allow-call {action}: {why}");
    let operation = hello.operation(action).ok_or_else(|| refuse("the device lists no such action"))?;
    if common::contains(action) || is_stream_method(&raw_hello.fields, action) {
        return Err(refuse("the protocol's own methods need --allow-occupy, --allow-screen or --allow-streams"));
    }
    if !oversight.allows(hello, action) {
        return Err(refuse("the configuration denies it, or wants each call approved"));
    }
    let call = operation.bind(&operation.typed(&allowed.args)).map_err(|failure| refuse(&failure.message))?;
    call.fits(hello.dialect.envelope()).map_err(|failure| refuse(&failure.message))?;
    Ok(RawRequest { args: call.args().clone(), ..RawRequest::new(action) })
}
