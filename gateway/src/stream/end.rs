//! One end of a stream: a device's endpoint, from before it is opened until it is closed.

use std::{fmt::Display, sync::Arc, time::Duration};

use bmahs_device::{Context, LastCheck, dial_stream};
use bmahs_protocol::{
    Call, Direction, Endpoint, Failure, Fields, Format, Hello, Opened, Outcome, Status, Token, common,
};
use parking_lot::Mutex;
use serde_json::Value;
use tokio::{
    net::TcpStream,
    time::{Instant, sleep, timeout},
};

use super::{EndReason, EndpointName, Streams, failure_at};
use crate::{
    audit::CallId,
    directory::{DeviceHandle, QUICK_TIMEOUT, Recorder},
    failures,
    lease::{AUTOMATIC, CallGuard, Lease, send_with_token},
    pause::{self, Pause},
    policy::Policy,
    session::Intent,
};

/// A running stream looks at its lease and its devices this often. Nothing is sent unless there is a reason.
pub(super) const CHECK_INTERVAL: Duration = Duration::from_secs(2);

#[derive(Clone)]
pub(super) struct StreamEnd {
    pub lease: Arc<Lease>,
    pub hello: Arc<Hello>,
    pub endpoint: Endpoint,
    /// This is the device's own name for the stream, once that is open.
    pub stream_id: Option<Value>,
    policy: Policy,
    pause: Arc<Pause>,
    /// The stream was asked for at this time. Any pause since then ends it.
    asked: Instant,
    /// A close that was slow to be answered has this id in the audit trail, until the end of the stream is recorded.
    slow_close: Arc<Mutex<Option<CallId>>>,
}

impl Streams<'_> {
    /// Finds an endpoint that this owner may open. Nothing is sent.
    pub(super) async fn find_end(
        &self,
        name: &EndpointName,
        direction: Direction,
        context: &Context,
    ) -> Result<StreamEnd, Failure> {
        let device = self.session.resolve(&name.device, context).await?;
        let hello = device.hello(&context.cancel).await?;
        let endpoint = match hello.find_endpoint(direction, name.endpoint.as_deref()) {
            Ok(endpoint) => endpoint.clone(),
            Err(failure) => return Err(failure_at(&device, failure)),
        };
        let end = StreamEnd {
            lease: self.session.lease_on(&device),
            hello,
            endpoint,
            stream_id: None,
            policy: self.session.policy.clone(),
            pause: self.session.pause().clone(),
            asked: context.asked,
            slow_close: Arc::default(),
        };
        if end.hello.operation(&end.endpoint.open).is_none() {
            let failure = stream_failed("the device lacks the method that opens its endpoint").retryable(false);
            return Err(failure_at(&device, failure));
        }
        end.check_policy().map_err(|refusal| failure_at(&device, refusal))?;
        Ok(end)
    }

    /// Opens `end` in a format like `wanted`, and connects to it. Returns the format that the device then stated too.
    pub(super) async fn open(
        &self,
        end: &mut StreamEnd,
        wanted: &Format,
        context: &Context,
    ) -> Result<(TcpStream, Format), Failure> {
        let args = end.open_args(&end.endpoint.open, wanted);
        let outcome =
            self.session.call_with_secrets(end.device(), &end.endpoint.open, &args, Intent::Any, context).await;
        let result = outcome.map_err(|failure| failure_at(end.device(), failure))?;
        end.stream_id = Opened::id(&result);
        let failure = match context.cancel.run_until_cancelled(end.dial(&result, context)).await {
            Some(Ok(connected)) => return Ok(connected),
            Some(Err(failure)) => failure,
            None => stream_failed("the call was cancelled"),
        };
        self.table.abandon(end).await;
        Err(failure_at(end.device(), failure))
    }
}

impl StreamEnd {
    pub fn device(&self) -> &DeviceHandle {
        &self.lease.device
    }

    pub fn is_same_endpoint(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.device().link, &other.device().link) && self.endpoint.id == other.endpoint.id
    }

    /// Returns true if the device has `action`, and the owner may call it.
    pub fn offers(&self, action: &str) -> bool {
        self.hello.operation(action).is_some() && self.policy.offers(&self.hello, action)
    }

    /// Returns the arguments with which `action` opens this endpoint in `format`.
    pub fn open_args(&self, action: &str, format: &Format) -> Fields {
        match self.hello.operation(action) {
            Some(operation) => self.endpoint.open_args(operation, format),
            None => Fields::new(),
        }
    }

    /// Fails once policy forbids a stream at this end.
    pub fn check_policy(&self) -> Result<(), Failure> {
        let open = &self.endpoint.open;
        if self.offers(open) { Ok(()) } else { Err(failures::forbidden(open)) }
    }

    /// Fails once policy or the pause forbids a stream at this end.
    pub fn check(&self) -> Result<(), Failure> {
        self.check_policy()?;
        self.pause.check(self.asked)
    }

    /// Finishes when [`check`](Self::check) fails.
    pub async fn until_forbidden(&self) -> EndReason {
        while self.check().is_ok() {
            sleep(pause::POLL).await;
        }
        EndReason::Forbidden
    }

    /// Keeps any lease from running out or being given back as idle. Finishes when the stream must end.
    pub async fn keep_lease_alive(&self) -> EndReason {
        let config = &self.device().directory().config;
        let guard = self.lease.clone().begin_control();
        let end = self.clone();
        let last_check = LastCheck::new(move || end.check());
        let renewing = async {
            loop {
                // A lease that the owner has released is not taken again: most streams outlive it.
                if self.lease.is_held() {
                    let mut context = Context::new(self.lease.owner.clone(), config.call_timeout);
                    context.last_check = last_check.clone();
                    let _ = guard.ensure_token(config.auto_occupy_ttl, CHECK_INTERVAL, None, &context).await;
                }
                // This is looked for only between renewals, since the reply to one may hold a new token.
                if let Ok(reason) = timeout(CHECK_INTERVAL, self.until_forbidden()).await {
                    return reason;
                }
            }
        };
        self.device().link.gone.run_until_cancelled(renewing).await.unwrap_or(EndReason::DeviceLeft)
    }

    /// Records a use of a source to which the gateway itself sends nothing.
    pub fn record_use(&self, args: Fields) {
        self.lease.recorder(&self.endpoint.open, args).finish(&Ok(Fields::new()));
    }

    /// Records that the stream has ended here, or should have. A device that only saw its socket close counts too.
    pub fn record_close(&self, mut args: Fields, reason: EndReason, outcome: &Outcome) {
        if reason != EndReason::Stopped {
            args.insert(AUTOMATIC.into(), reason.text().into());
        }
        let slow_close = self.slow_close.lock().take();
        self.lease.recorder(&self.endpoint.close, args).resume(slow_close).finish(outcome);
    }

    /// Returns true if the device's close method can single out this stream from its others.
    pub fn can_close_alone(&self) -> bool {
        let Some(close) = self.hello.operation(&self.endpoint.close) else { return false };
        let (_, is_exact) = self.endpoint.close_args(close, self.stream_id.as_ref());
        is_exact
    }

    /// Tells the device to end the stream. Like a release, this needs no permission.
    pub async fn close(&self) -> Outcome {
        let Some(close) = self.hello.operation(&self.endpoint.close) else {
            return Err(stream_failed("the device lacks a method to stop it"));
        };
        let (args, _) = self.endpoint.close_args(close, self.stream_id.as_ref());
        let call = close.bind(&args)?;
        let guard = self.lease.clone().begin_control();
        let recorder = self.lease.recorder(call.action(), call.args().clone());
        let outcome = self.send_close(&call, &guard, &recorder).await;
        *self.slow_close.lock() = recorder.suspend();
        guard.finish(false).await;
        outcome
    }

    /// Asks the device whether it still has the stream. Returns `None` if it cannot be asked, or does not say.
    pub async fn is_listed(&self) -> Option<bool> {
        let owner = &self.lease.owner;
        let context = Context::new(owner.clone(), QUICK_TIMEOUT);
        let reply = self.device().call(&common::who(), None, QUICK_TIMEOUT, &context).await.ok()?;
        let result = reply.outcome.ok()?;
        self.device().set_status(Status::read(&result));
        let listed = self.endpoint.streams_of(owner, &result)?;
        match &self.stream_id {
            Some(id) => Some(listed.contains(id)),
            None => Some(!listed.is_empty()),
        }
    }

    /// Connects to the stream that the `result` of the open method names.
    async fn dial(&self, result: &Fields, context: &Context) -> Result<(TcpStream, Format), Failure> {
        let Opened { address, format } = Opened::read(result).map_err(|why| stream_failed(why).retryable(false))?;
        let Some(socket_address) = self.device().stream(&address, &context.cancel).await? else {
            return Err(stream_failed("its stream is not on its own host").retryable(false));
        };
        let token = if self.hello.has_media_handshake() { self.lease.token() } else { None };
        // The device may have been slow to open the stream, and may be slow again to accept the connection.
        context.last_check.check()?;
        self.check()?;
        let socket = dial_stream(socket_address, token.as_ref()).await.map_err(stream_failed)?;
        context.last_check.check()?;
        self.check()?;
        Ok((socket, format))
    }

    async fn send_close(&self, call: &Call, guard: &CallGuard, recorder: &Recorder<'_>) -> Outcome {
        let context = &Context::new(self.lease.owner.clone(), QUICK_TIMEOUT);
        let ttl = self.device().directory().config.auto_occupy_ttl;
        let is_exclusive = self.hello.is_exclusive();
        let token = if is_exclusive { guard.ensure_token(ttl, Duration::ZERO, None, context).await? } else { None };
        let send_once = |token: Option<Token>| async move {
            self.device().control(call, token.as_ref(), QUICK_TIMEOUT, recorder, context).await
        };
        let occupy_anew =
            |refused| async move { guard.ensure_token(ttl, Duration::ZERO, Some(&refused), context).await };
        let (reply, _) = send_with_token(token, is_exclusive, send_once, occupy_anew).await?;
        reply.outcome
    }
}

pub(super) fn stream_failed(why: impl Display) -> Failure {
    failures::own("stream", format!("The stream failed: {why}.")).retryable(true)
}
