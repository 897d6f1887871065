//! The protocol's rules around a [`Device`].

mod hello;
mod streams;

use std::{
    panic::AssertUnwindSafe,
    sync::{Arc, OnceLock, Weak},
    time::Instant,
};

use bmahs_protocol::{
    Call, Code, Dialect, Event, Failure, Fields, Hello, Holding, Outcome, Reply, Status, Token, Transition, common,
    fields, ttl,
};
use futures_util::{FutureExt, StreamExt};
use parking_lot::{Mutex, MutexGuard};
use tokio::sync::{broadcast, watch};
use tokio_util::task::AbortOnDropHandle;

use crate::{Context, Device, lan::Lan, media::Sessions, random_hex, screen::Screen, unix_time};
use hello::complete;

/// A device, with its validation, occupancy and common methods. It can be called directly, or published.
pub struct Host {
    device: Arc<dyn Device>,
    /// Overrides the device's own choice.
    dialect: Option<Dialect>,
    state: Mutex<State>,
    changed: watch::Sender<()>,
    events: broadcast::Sender<Event>,
    forwarding: Option<AbortOnDropHandle<()>>,
    listening: Mutex<Weak<AbortOnDropHandle<()>>>,
    /// Set once it is published to the LAN.
    pub(crate) lan: OnceLock<watch::Receiver<Arc<Lan>>>,
    this: Weak<Self>,
}

/// Someone who waits for a device's events. [`Device::listen`] runs while one exists.
pub struct Listener {
    _listening: Arc<AbortOnDropHandle<()>>,
}

struct State {
    hello: Arc<Hello>,
    holding: Holding,
    expiry: Option<AbortOnDropHandle<()>>,
    screen: Option<Screen>,
    streams: Sessions,
    stopping: bool,
}

impl Host {
    /// Must be called inside a tokio runtime.
    pub fn new(device: impl Device) -> Arc<Self> {
        Self::with_dialect(Arc::new(device), None)
    }

    /// Hosts a shared device, in its own dialect or the one given. Before 1.1 every device is exclusive.
    pub fn with_dialect(device: Arc<dyn Device>, dialect: Option<Dialect>) -> Arc<Self> {
        let events = broadcast::Sender::new(64);
        let forwarding = device.events().map(|stream| {
            let events = events.clone();
            AbortOnDropHandle::new(tokio::spawn(stream.for_each(move |event| {
                let _ = events.send(event);
                std::future::ready(())
            })))
        });
        let hello = Arc::new(complete(device.hello(), dialect, random_hex::<8>(), forwarding.is_some()));
        let (holding, streams) = (Holding::new(hello.identity.occupancy), Sessions::default());
        Arc::new_cyclic(|this| Self {
            device,
            dialect,
            state: Mutex::new(State { hello, holding, expiry: None, screen: None, streams, stopping: false }),
            changed: watch::Sender::new(()),
            events,
            forwarding,
            listening: Mutex::default(),
            lan: OnceLock::new(),
            this: this.clone(),
        })
    }

    /// The full hello, with the status of this moment.
    pub fn hello(&self) -> Hello {
        let state = self.lock();
        Hello { status: state.status(), ..(*state.hello).clone() }
    }

    /// Asks the device for its hello again, and tells everyone if it has changed. The id and the mode stay.
    pub fn refresh(&self) {
        let mut declared = self.device.hello();
        let mut state = self.lock();
        declared.identity.id = state.hello.id().clone();
        declared.identity.occupancy = state.hello.identity.occupancy;
        let hello = complete(declared, self.dialect, state.hello.instance.clone(), self.forwarding.is_some());
        if hello != *state.hello {
            state.hello = Arc::new(hello);
            self.changed.send_replace(());
        }
    }

    /// Signals each change of hello, holder or `busy`.
    pub fn changes(&self) -> watch::Receiver<()> {
        self.changed.subscribe()
    }

    /// The device's own events, and the ends of its streams.
    pub fn events(&self) -> broadcast::Receiver<Event> {
        self.events.subscribe()
    }

    pub fn listen(&self) -> Listener {
        let mut listening = self.listening.lock();
        let task = listening.upgrade().unwrap_or_else(|| {
            let device = self.device.clone();
            Arc::new(AbortOnDropHandle::new(tokio::spawn(async move { device.listen().await })))
        });
        *listening = Arc::downgrade(&task);
        Listener { _listening: task }
    }

    /// Notes that `agent` has controlled a last-wins device by another way than its operations.
    pub fn controlled_by(&self, agent: &str) {
        let mut state = self.lock();
        if !state.hello.is_exclusive() {
            self.take(&mut state, agent, None);
        }
    }

    /// Answers one request from `context.owner`.
    pub async fn call(&self, action: &str, args: &Fields, token: Option<&Token>, context: Context) -> Reply {
        // Validation comes first, so that a bad request occupies nothing.
        let hello = self.lock().hello.clone();
        let bound = match hello.operation(action) {
            Some(operation) => operation.bind(args).map(|call| (call, operation.read_only)),
            None => Err(Failure::new(Code::UnknownAction, "The device has no such method. `describe` lists them.")),
        };
        let controlled = match context.may_send().and(bound) {
            Err(failure) => Err(failure),
            Ok(_) if hello.security.denies(action) => Err(Failure::new(Code::Denied, "The device forbids this.")),
            Ok(_) if common::is_query(action) => Ok((self.query(action, &context.owner), None)),
            Ok((call, _)) if let Some(stopped) = self.stop_after_lease(&call, token, &context.owner) => {
                Ok((stopped, None))
            }
            Ok((call, true)) => match self.confirm(&hello, &call, &context).await {
                Ok(()) => Ok((self.run(call, context).await, None)),
                Err(failure) => Err(failure),
            },
            Ok((call, false)) => self.control(&hello, call, token, context).await,
        };
        let (outcome, token) = controlled.unwrap_or_else(|failure| (Err(failure), None));
        Reply { outcome, token }
    }

    /// The latest change of holder, as a notification.
    pub(crate) fn holder_event(&self) -> Event {
        let state = self.lock();
        let mut fields = Fields::new();
        state.status().write(&mut fields);
        Event::new(state.holding.transition().name(state.hello.dialect), fields)
    }

    pub(crate) fn transition(&self) -> Transition {
        self.lock().holding.transition()
    }

    /// Ends the streams, and refuses controls from now on.
    pub(crate) fn stop(&self) {
        let mut state = self.lock();
        state.screen = None;
        self.end_streams(&mut state, "the device is shutting down", |_| true);
        state.stopping = true;
    }

    fn query(&self, action: &str, agent: &str) -> Outcome {
        let state = self.lock();
        if action == common::REGISTER && state.status().holder.is_some_and(|holder| holder != agent) {
            state.check(agent, None)?;
        }
        let mut result = Fields::new();
        if action == common::DESCRIBE {
            result = Hello { status: state.status(), ..(*state.hello).clone() }.to_fields();
        } else {
            state.hello.identity.write(state.hello.dialect, &mut result);
            result.extend(state.lease_fields());
        }
        result.insert("streams".into(), state.streams.to_value(state.hello.dialect));
        Ok(result)
    }

    async fn control(
        &self,
        hello: &Hello,
        call: Call,
        token: Option<&Token>,
        context: Context,
    ) -> Result<(Outcome, Option<Token>), Failure> {
        let agent = context.owner.clone();
        self.lock().check(&agent, token)?;
        self.confirm(hello, &call, &context).await?;

        let issued = {
            let mut state = self.lock();
            // The lease may have ended while a person made up their mind.
            state.check(&agent, token)?;
            if call.action() == common::RELEASE {
                self.release(&mut state, &agent);
                return Ok((Ok(state.lease_fields()), None));
            }
            let occupying = call.action() == common::OCCUPY;
            let ttl = if occupying { Some(call.optional("ttl")?.unwrap_or(ttl::DEFAULT)) } else { None };
            let issued = self.take(&mut state, &agent, ttl);
            if occupying {
                let mut result = state.lease_fields();
                if hello.dialect < Dialect::V1_1 && !hello.endpoints.is_empty() {
                    result.insert("streams".into(), state.streams.to_value(hello.dialect));
                }
                return Ok((Ok(result), issued));
            }
            issued
        };
        let outcome = match (call.action(), hello.screen.zip(issued.clone())) {
            (common::UI_START, Some((_, token))) => self.start_screen(token, &call, &context),
            (common::UI_STOP, Some(_)) => {
                self.lock().screen = None;
                Ok(Fields::new())
            }
            (common::TAP | common::SWIPE, Some((size, _))) => self.touch(hello, size, &call, context).await,
            _ if hello.endpoints.is_empty() => self.run(call, context).await,
            (common::STREAM_START | common::STREAM_ACCEPT, _) => self.open(hello, &call, issued.clone(), &context),
            (common::STREAM_JOIN, _) => Box::pin(self.join(hello, &call, issued.clone(), &context)).await,
            (common::STREAM_STOP, _) => self.stop_streams(&call, &agent),
            _ => self.run(call, context).await,
        };
        if outcome.is_err() && token.is_none() && issued.is_some() {
            // A refusal carries no token, so a lease that it began could not be given back.
            let mut state = self.lock();
            if state.holding.token() == issued.as_ref() {
                self.release(&mut state, &agent);
            }
        }
        let token = issued.filter(|_| outcome.is_ok());
        Ok((outcome, token))
    }

    async fn confirm(&self, hello: &Hello, call: &Call, context: &Context) -> Result<(), Failure> {
        let Some(patience) = hello.security.confirmation(call.action()) else { return Ok(()) };
        let asking = tokio::time::timeout(patience, self.device.confirm(call, context));
        match context.cancel.run_until_cancelled(asking).await {
            Some(Ok(true)) => context.may_send(),
            Some(Ok(false)) => Err(Failure::new(Code::Denied, "The person at the device refused.")),
            _ => Err(Failure::new(Code::Denied, "Nobody confirmed at the device in time.").retryable(true)),
        }
    }

    async fn run(&self, call: Call, context: Context) -> Outcome {
        let outcome = AssertUnwindSafe(self.device.call(call, context)).catch_unwind().await;
        outcome.unwrap_or_else(|_| Err(Failure::new(Code::InternalError, "The device failed while carrying this out.")))
    }

    fn start_screen(&self, token: Token, call: &Call, context: &Context) -> Outcome {
        let (result, stream) = Screen::start(self.device.clone(), token.clone(), call, context.stream_address())?;
        let mut state = self.lock();
        state.check(&context.owner, Some(&token))?;
        state.screen = Some(stream);
        Ok(result)
    }

    async fn touch(&self, hello: &Hello, size: (u16, u16), call: &Call, context: Context) -> Outcome {
        let unseen = || Failure::new(Code::BadState, "Call `ui.start` first: a touch is in the pixels of a frame.");
        let args = self.lock().screen.as_ref().ok_or_else(unseen)?.locate(call, size)?;
        self.run(hello.operation(call.action()).ok_or_else(unseen)?.bind(&args)?, context).await
    }

    fn take(&self, state: &mut State, agent: &str, ttl: Option<u32>) -> Option<Token> {
        let is_new = state.status().holder.as_deref() != Some(agent);
        let token = state.holding.take(agent, ttl, now(), || Token::new(&random_hex::<16>()));
        if token.is_some() && (is_new || ttl.is_some()) {
            state.expiry = Some(AbortOnDropHandle::new(tokio::spawn(Self::await_expiry(self.this.clone()))));
        }
        if is_new {
            self.changed.send_replace(());
        }
        token
    }

    fn release(&self, state: &mut State, agent: &str) {
        state.holding.release(agent);
        state.expiry = None;
        self.lease_ended(state);
    }

    fn lease_ended(&self, state: &mut State) {
        state.screen = None;
        self.end_streams(state, "the lease ended", |session| session.ends_with_lease);
        self.changed.send_replace(());
    }

    /// Makes an expiry known even if nobody asks.
    async fn await_expiry(this: Weak<Self>) {
        while let Some(expiry) = this.upgrade().and_then(|host| host.lock().holding.expiry()) {
            tokio::time::sleep_until(expiry.into()).await;
        }
    }

    /// The state, with any lease that has run out already ended.
    fn lock(&self) -> MutexGuard<'_, State> {
        let mut state = self.state.lock();
        if state.holding.expire(now()) {
            self.lease_ended(&mut state);
        }
        state
    }
}

impl State {
    fn status(&self) -> Status {
        let status = self.holding.status(self.hello.dialect, now(), unix_time());
        Status { busy: status.busy || !self.streams.is_empty(), ..status }
    }

    fn check(&self, agent: &str, token: Option<&Token>) -> Result<(), Failure> {
        if self.stopping {
            return Err(Failure::new(Code::Offline, "The device is shutting down."));
        }
        self.holding.check(agent, token, now(), unix_time())
    }

    fn lease_fields(&self) -> Fields {
        let mut result = fields! { "event": self.holding.transition().name(self.hello.dialect) };
        self.status().write(&mut result);
        result.extend(self.holding.ttl().map(|ttl| ("lease_security".to_owned(), ttl.into())));
        result
    }
}

/// By tokio's clock, which tests can move.
fn now() -> Instant {
    tokio::time::Instant::now().into_std()
}
