//! One end of a stream: a device's endpoint, from before it is opened until it is closed.

use std::{fmt::Display, sync::Arc, time::Duration};

use bmahs_device::{Context, LastCheck, dial_stream};
use bmahs_protocol::{Call, Direction, Endpoint, Failure, Fields, Format, Hello, Opened, Outcome, Token, common};
use parking_lot::Mutex;
use serde_json::Value;
use tokio::{
    net::TcpStream,
    time::{Instant, sleep, timeout},
};

use super::{
    super::{Args, Intent},
    Place, STOPPED, Streams,
};
use crate::{
    audit::CallId,
    directory::{DeviceHandle, QUICK_TIMEOUT, Recorder},
    failures,
    lease::{AUTOMATIC, Lease, Use, send_with_token},
    pause::{self, Pause},
    policy::Policy,
};

/// How often a running stream looks at its lease. Nothing is sent unless the lease needs renewing.
pub(super) const TICK: Duration = Duration::from_secs(2);

#[derive(Clone)]
pub(super) struct End {
    pub lease: Arc<Lease>,
    pub hello: Arc<Hello>,
    pub endpoint: Endpoint,
    /// The device's own name for the stream, once it is open.
    pub id: Option<Value>,
    policy: Policy,
    pause: Arc<Pause>,
    /// When the stream was asked for. Any pause since then ends it.
    asked: Instant,
    /// The audit trail's id of a close that was slow to be answered, until the end of the stream is recorded.
    closing: Arc<Mutex<Option<CallId>>>,
}

impl Streams<'_> {
    /// Finds an endpoint that this owner may open. Nothing is sent.
    pub(super) async fn end(&self, place: &Place, direction: Direction, context: &Context) -> Result<End, Failure> {
        let peer = self.session.resolve(&place.device, context).await?;
        let hello = peer.hello(&context.cancel).await?;
        let endpoint =
            hello.find_endpoint(direction, place.endpoint.as_deref()).map_err(|f| self.about(&peer, f))?.clone();
        let end = End {
            lease: self.session.leases.of(&peer),
            hello,
            endpoint,
            id: None,
            policy: self.session.policy.clone(),
            pause: self.session.gateway.pause.clone(),
            asked: context.asked,
            closing: Arc::default(),
        };
        if end.hello.operation(&end.endpoint.open).is_none() {
            return Err(
                self.about(&peer, broken("the device lacks the method that opens its endpoint").retryable(false))
            );
        }
        if !end.is_allowed() {
            return Err(self.about(&peer, failures::forbidden(&end.endpoint.open)));
        }
        Ok(end)
    }

    /// Opens `end` in a format like `wanted`, and connects to it. Gives the format that the device then stated.
    pub(super) async fn open(
        &self,
        end: &mut End,
        wanted: &Format,
        context: &Context,
    ) -> Result<(TcpStream, Format), Failure> {
        let (peer, args) = (end.peer().clone(), end.args(&end.endpoint.open, wanted));
        let result = self
            .session
            .perform(&peer, &end.endpoint.open, Args::Json(&args), Intent::Any, &mut Vec::new(), context)
            .await;
        let result = result.map_err(|failure| self.about(&peer, failure))?;
        end.id = Opened::id(&result);
        let dialling = async {
            let Opened { address, format } = Opened::read(&result).map_err(|why| broken(why).retryable(false))?;
            let socket = peer.stream(&address, &context.cancel).await?;
            let socket = socket.ok_or_else(|| broken("its stream is not on its own host").retryable(false))?;
            let token = end.lease.token().filter(|_| end.hello.has_media_handshake());
            // The device may have been slow to open it, and may be slow again to accept the connection.
            context.last_check.check().and_then(|()| end.check())?;
            let socket = dial_stream(socket, token.as_ref()).await.map_err(broken)?;
            context.last_check.check().and_then(|()| end.check())?;
            Ok((socket, format))
        };
        let dialled =
            context.cancel.run_until_cancelled(dialling).await.unwrap_or_else(|| Err(broken("the call was cancelled")));
        if dialled.is_err() {
            self.table.abandon(end).await;
        }
        dialled.map_err(|failure| self.about(&peer, failure))
    }

    /// A failure of one end, which says which, without that device's secrets.
    pub(super) fn about(&self, peer: &DeviceHandle, failure: Failure) -> Failure {
        let hidden = self.session.report(peer, "", Err(failure), Vec::new()).outcome;
        hidden.expect_err("a failure stays one").with("at", &*peer.id)
    }
}

impl End {
    pub fn peer(&self) -> &DeviceHandle {
        &self.lease.peer
    }

    pub fn is(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.peer().link, &other.peer().link) && self.endpoint.id == other.endpoint.id
    }

    pub fn offers(&self, action: &str) -> bool {
        self.hello.operation(action).is_some() && self.policy.offers(&self.hello, action)
    }

    pub fn is_allowed(&self) -> bool {
        self.offers(&self.endpoint.open)
    }

    pub fn args(&self, action: &str, format: &Format) -> Fields {
        self.hello.operation(action).map(|open| self.endpoint.open_args(open, format)).unwrap_or_default()
    }

    /// Fails once policy or the pause forbids a stream at this end.
    pub fn check(&self) -> Result<(), Failure> {
        if !self.is_allowed() {
            return Err(failures::forbidden(&self.endpoint.open));
        }
        self.pause.check(self.asked)
    }

    /// Finishes when [`check`](Self::check) fails, with the reason for the end of the stream.
    pub async fn forbidden(&self) -> &'static str {
        while self.check().is_ok() {
            sleep(pause::POLL).await;
        }
        "policy no longer allows it"
    }

    /// Keeps any lease from running out or being given back as idle. Finishes when the stream must end, with why.
    pub async fn hold(&self) -> &'static str {
        let config = &self.peer().directory().config;
        let using = self.lease.begin();
        let end = self.clone();
        let last_check = LastCheck::new(move || end.check());
        let renewing = async {
            loop {
                // One that the owner has released is not taken again: most streams outlive it.
                if self.lease.is_held() {
                    let mut context = Context::new(self.lease.owner.clone(), config.call_timeout);
                    context.last_check = last_check.clone();
                    let _ = using.secure(config.auto_occupy_ttl, TICK, None, &context).await;
                }
                // A renewal is seen through, since its reply may hold a new token.
                if let Ok(reason) = timeout(TICK, self.forbidden()).await {
                    return reason;
                }
            }
        };
        self.peer().link.gone.run_until_cancelled(renewing).await.unwrap_or("a device has left")
    }

    /// Records a use of a source to which the gateway itself sends nothing.
    pub fn record_use(&self, args: Fields) {
        self.lease.recorder(&self.endpoint.open, args).finish(&Ok(Fields::new()));
    }

    /// Records that the stream has ended here, or should have. A device that only saw its socket close counts too.
    pub fn record_close(&self, mut args: Fields, reason: &str, outcome: &Outcome) {
        args.extend((reason != STOPPED).then(|| (AUTOMATIC.to_owned(), reason.into())));
        self.lease.recorder(&self.endpoint.close, args).resume(self.closing.lock().take()).finish(outcome);
    }

    /// Whether its close method can single out this stream.
    pub fn closes_exactly(&self) -> bool {
        let close = self.hello.operation(&self.endpoint.close);
        close.is_some_and(|close| self.endpoint.close_args(close, self.id.as_ref()).1)
    }

    /// Tells the device to end the stream. Like a release, this needs no leave.
    pub async fn close(&self) -> Outcome {
        let close =
            self.hello.operation(&self.endpoint.close).ok_or_else(|| broken("the device lacks a method to stop it"))?;
        let call = close.bind(&self.endpoint.close_args(close, self.id.as_ref()).0)?;
        let using = self.lease.begin();
        let recorder = self.lease.recorder(call.action(), call.args().clone());
        let outcome = self.send_close(&call, &using, &recorder).await;
        *self.closing.lock() = recorder.suspend();
        using.finish(false).await;
        outcome
    }

    async fn send_close(&self, call: &Call, using: &Use<'_>, recorder: &Recorder<'_>) -> Outcome {
        let context = &Context::new(self.lease.owner.clone(), QUICK_TIMEOUT);
        let ttl = self.peer().directory().config.auto_occupy_ttl;
        let is_exclusive = self.hello.is_exclusive();
        let token = if is_exclusive { using.secure(ttl, Duration::ZERO, None, context).await? } else { None };
        let send = |token: Option<Token>| async move {
            self.peer().control(call, token.as_ref(), QUICK_TIMEOUT, recorder, context).await
        };
        let occupy = |refused| async move { using.secure(ttl, Duration::ZERO, Some(&refused), context).await };
        let (reply, _) = send_with_token(token, is_exclusive, send, occupy).await?;
        reply.outcome
    }

    /// Whether the device says that it still has the stream. `None` if it cannot be asked, or does not say.
    pub async fn is_listed(&self) -> Option<bool> {
        let (owner, peer) = (&self.lease.owner, self.peer());
        let context = Context::new(owner.clone(), QUICK_TIMEOUT);
        let result = peer.call(&common::who(), None, QUICK_TIMEOUT, &context).await.ok()?.outcome.ok()?;
        peer.set_status(bmahs_protocol::Status::read(&result));
        let ours = self.endpoint.streams_of(owner, &result)?;
        Some(ours.iter().any(|id| self.id.as_ref().is_none_or(|own| own == id)))
    }
}

pub(super) fn broken(why: impl Display) -> Failure {
    failures::own("stream", format!("The stream failed: {why}.")).retryable(true)
}
