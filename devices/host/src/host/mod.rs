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

use crate::{Context, Device, Events, lan::Lan, media::OpenStreams, random_hex, screen::ScreenStream, unix_time};
use hello::complete;

/// A device, with its validation, occupancy and common methods. It can be called directly, or published.
pub struct Host {
    device: Arc<dyn Device>,
    /// If this is set, it overrides the dialect in the device's hello.
    dialect: Option<Dialect>,
    state: Mutex<HostState>,
    changed: watch::Sender<()>,
    events: broadcast::Sender<Event>,
    event_forwarder: Option<AbortOnDropHandle<()>>,
    listening: Mutex<Weak<AbortOnDropHandle<()>>>,
    /// This is set once the device is published to the LAN.
    pub(crate) lan: OnceLock<watch::Receiver<Arc<Lan>>>,
    this: Weak<Self>,
}

/// Someone who waits for a device's events. [`Device::listen`] runs while one exists.
pub struct Listener {
    _listening: Arc<AbortOnDropHandle<()>>,
}

struct HostState {
    hello: Arc<Hello>,
    holding: Holding,
    expiry_task: Option<AbortOnDropHandle<()>>,
    screen: Option<ScreenStream>,
    streams: OpenStreams,
    stopping: bool,
}

impl Host {
    /// Hosts a device in its own dialect. This must be called inside a tokio runtime.
    pub fn new(device: impl Device) -> Arc<Self> {
        Self::with_dialect(Arc::new(device), None)
    }

    /// Hosts a shared device, in its own dialect or the one given. Before 1.1 every device is exclusive.
    pub fn with_dialect(device: Arc<dyn Device>, dialect: Option<Dialect>) -> Arc<Self> {
        let events = broadcast::Sender::new(64);
        let event_forwarder = device.events().map(|stream| spawn(forward_events(stream, events.clone())));
        let hello = Arc::new(complete(device.hello(), dialect, random_hex::<8>(), event_forwarder.is_some()));
        let state = HostState {
            holding: Holding::new(hello.identity.occupancy),
            hello,
            expiry_task: None,
            screen: None,
            streams: OpenStreams::default(),
            stopping: false,
        };
        Arc::new_cyclic(|this| Self {
            device,
            dialect,
            state: Mutex::new(state),
            changed: watch::Sender::new(()),
            events,
            event_forwarder,
            listening: Mutex::default(),
            lan: OnceLock::new(),
            this: this.clone(),
        })
    }

    /// Returns the full hello, with the status of this moment.
    pub fn hello(&self) -> Hello {
        self.lock().current_hello()
    }

    /// Asks the device for its hello again, and tells everyone if it has changed. The id and the mode stay.
    pub fn refresh(&self) {
        let mut declared = self.device.hello();
        let mut state = self.lock();
        declared.identity.id = state.hello.id().clone();
        declared.identity.occupancy = state.hello.identity.occupancy;
        let hello = complete(declared, self.dialect, state.hello.instance.clone(), self.event_forwarder.is_some());
        if hello != *state.hello {
            state.hello = Arc::new(hello);
            self.changed.send_replace(());
        }
    }

    /// Returns a channel that signals each change of hello, holder or `busy`.
    pub fn changes(&self) -> watch::Receiver<()> {
        self.changed.subscribe()
    }

    /// Subscribes to the device's own events, and the ends of its streams.
    pub fn events(&self) -> broadcast::Receiver<Event> {
        self.events.subscribe()
    }

    /// Starts [`Device::listen`], unless it is running already.
    pub fn listen(&self) -> Listener {
        let mut listening = self.listening.lock();
        let task = listening.upgrade().unwrap_or_else(|| {
            let device = self.device.clone();
            Arc::new(spawn(async move { device.listen().await }))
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
        match self.try_call(action, args, token, context).await {
            Ok((result, token)) => Reply { outcome: Ok(result), token },
            Err(failure) => Reply { outcome: Err(failure), token: None },
        }
    }

    /// Returns the result of a request, with the token of the lease that it began or renewed.
    async fn try_call(
        &self,
        action: &str,
        args: &Fields,
        token: Option<&Token>,
        context: Context,
    ) -> Result<(Fields, Option<Token>), Failure> {
        let hello = self.lock().hello.clone();
        context.may_send()?;
        // Validation comes first, so that a bad request occupies nothing.
        let Some(operation) = hello.operation(action) else {
            return Err(Failure::new(Code::UnknownAction, "The device has no such method. `describe` lists them."));
        };
        let call = operation.bind(args)?;
        if hello.security.denies(action) {
            return Err(Failure::new(Code::Denied, "The device forbids this."));
        }
        if common::is_query(action) {
            return Ok((self.query(action, &context.owner)?, None));
        }
        if let Some(stopped) = self.stop_after_lease(&call, token, &context.owner) {
            return Ok((stopped?, None));
        }
        if operation.read_only {
            self.confirm(&hello, &call, &context).await?;
            return Ok((self.run(call, context).await?, None));
        }
        self.control(&hello, call, token, context).await
    }

    /// Returns the latest change of holder, as a notification.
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
            result = state.current_hello().to_fields();
        } else {
            state.hello.identity.write(state.hello.dialect, &mut result);
            result.extend(state.lease_fields());
        }
        result.insert("streams".into(), state.streams.to_value(state.hello.dialect));
        Ok(result)
    }

    /// Carries out a call that may change something, under the rules of occupancy.
    async fn control(
        &self,
        hello: &Hello,
        call: Call,
        token: Option<&Token>,
        context: Context,
    ) -> Result<(Fields, Option<Token>), Failure> {
        let agent = context.owner.clone();
        self.lock().check(&agent, token)?;
        self.confirm(hello, &call, &context).await?;

        let issued = {
            let mut state = self.lock();
            // The lease may have ended while a person made up their mind.
            state.check(&agent, token)?;
            match call.action() {
                common::RELEASE => {
                    self.release(&mut state, &agent);
                    return Ok((state.lease_fields(), None));
                }
                common::OCCUPY => return self.occupy(&mut state, hello, &call, &agent),
                _ => self.take(&mut state, &agent, None),
            }
        };
        match self.dispatch(hello, call, issued.as_ref(), context).await {
            Ok(result) => Ok((result, issued)),
            Err(failure) => {
                // A refusal carries no token, so a lease that this call began could not be given back.
                if token.is_none() && issued.is_some() {
                    let mut state = self.lock();
                    if state.holding.token() == issued.as_ref() {
                        self.release(&mut state, &agent);
                    }
                }
                Err(failure)
            }
        }
    }

    fn occupy(
        &self,
        state: &mut HostState,
        hello: &Hello,
        call: &Call,
        agent: &str,
    ) -> Result<(Fields, Option<Token>), Failure> {
        let ttl = call.optional("ttl")?.unwrap_or(ttl::DEFAULT);
        let issued = self.take(state, agent, Some(ttl));
        let mut result = state.lease_fields();
        if hello.dialect < Dialect::V1_1 && !hello.endpoints.is_empty() {
            result.insert("streams".into(), state.streams.to_value(hello.dialect));
        }
        Ok((result, issued))
    }

    /// Answers the methods of screens and streams, and hands every other control to the device.
    async fn dispatch(&self, hello: &Hello, call: Call, token: Option<&Token>, context: Context) -> Outcome {
        if let Some(size) = hello.screen
            && let Some(token) = token
        {
            match call.action() {
                common::UI_START => return self.start_screen(token, &call, &context),
                common::UI_STOP => {
                    self.lock().screen = None;
                    return Ok(Fields::new());
                }
                common::TAP | common::SWIPE => return self.touch(hello, size, &call, context).await,
                _ => {}
            }
        }
        if !hello.endpoints.is_empty() {
            match call.action() {
                common::STREAM_START | common::STREAM_ACCEPT => return self.open_stream(hello, &call, token, &context),
                // The future of a join is large, and would otherwise make that of every call as large.
                common::STREAM_JOIN => return Box::pin(self.join_stream(hello, &call, token, &context)).await,
                common::STREAM_STOP => return self.stop_streams(&call, &context.owner),
                _ => {}
            }
        }
        self.run(call, context).await
    }

    async fn confirm(&self, hello: &Hello, call: &Call, context: &Context) -> Result<(), Failure> {
        let Some(timeout) = hello.security.confirmation(call.action()) else { return Ok(()) };
        let asking = tokio::time::timeout(timeout, self.device.confirm(call, context));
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

    fn start_screen(&self, token: &Token, call: &Call, context: &Context) -> Outcome {
        let (result, stream) = ScreenStream::start(self.device.clone(), token.clone(), call, context.stream_address())?;
        let mut state = self.lock();
        state.check(&context.owner, Some(token))?;
        state.screen = Some(stream);
        Ok(result)
    }

    async fn touch(&self, hello: &Hello, size: (u16, u16), call: &Call, context: Context) -> Outcome {
        let no_frame = || Failure::new(Code::BadState, "Call `ui.start` first: a touch is in the pixels of a frame.");
        let args = match &self.lock().screen {
            Some(screen) => screen.rescale_touch(call, size)?,
            None => return Err(no_frame()),
        };
        let operation = hello.operation(call.action()).ok_or_else(no_frame)?;
        self.run(operation.bind(&args)?, context).await
    }

    /// Makes `agent` the holder, or restarts its lease. Returns the token if the device is exclusive.
    fn take(&self, state: &mut HostState, agent: &str, ttl: Option<u32>) -> Option<Token> {
        let is_new = state.status().holder.as_deref() != Some(agent);
        let token = state.holding.take(agent, ttl, now(), || Token::new(&random_hex::<16>()));
        if token.is_some() && (is_new || ttl.is_some()) {
            state.expiry_task = Some(spawn(Self::watch_expiry(self.this.clone())));
        }
        if is_new {
            self.changed.send_replace(());
        }
        token
    }

    fn release(&self, state: &mut HostState, agent: &str) {
        state.holding.release(agent);
        state.expiry_task = None;
        self.lease_ended(state);
    }

    fn lease_ended(&self, state: &mut HostState) {
        state.screen = None;
        self.end_streams(state, "the lease ended", |stream| stream.ends_with_lease);
        self.changed.send_replace(());
    }

    /// Ends the lease when it runs out, even if nobody asks. Taking the lock is what ends it.
    async fn watch_expiry(this: Weak<Self>) {
        while let Some(expiry) = this.upgrade().and_then(|host| host.lock().holding.expiry()) {
            tokio::time::sleep_until(expiry.into()).await;
        }
    }

    /// Locks the state, and first ends any lease that has run out.
    fn lock(&self) -> MutexGuard<'_, HostState> {
        let mut state = self.state.lock();
        if state.holding.expire(now()) {
            self.lease_ended(&mut state);
        }
        state
    }
}

impl HostState {
    fn current_hello(&self) -> Hello {
        Hello { status: self.status(), ..Hello::clone(&self.hello) }
    }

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
        if let Some(ttl) = self.holding.ttl() {
            result.insert("lease_security".into(), ttl.into());
        }
        result
    }
}

async fn forward_events(mut events: Events, sender: broadcast::Sender<Event>) {
    while let Some(event) = events.next().await {
        let _ = sender.send(event);
    }
}

/// Starts a task that ends when its handle is dropped.
fn spawn(task: impl Future<Output = ()> + Send + 'static) -> AbortOnDropHandle<()> {
    AbortOnDropHandle::new(tokio::spawn(task))
}

/// Returns the time by tokio's clock, which tests can move.
fn now() -> Instant {
    tokio::time::Instant::now().into_std()
}
