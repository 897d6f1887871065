//! The host's stream methods: who may open and stop a stream, and what ends one.

use std::{net::IpAddr, panic::AssertUnwindSafe, time::Duration};

use bmahs_protocol::{Call, Code, Dialect, Endpoint, Event, Failure, Fields, Hello, Outcome, Token, common, fields};
use futures_util::FutureExt;
use serde_json::Value;
use tokio::time::timeout_at;

use super::{Host, HostState, spawn};
use crate::{
    Context, Grants, Stream,
    join::{self, Joined},
    media::{self, OpenStream},
};

/// A join gives up this long before its caller does, so that the reply arrives in time.
const REPLY_MARGIN: Duration = Duration::from_secs(1);

impl Host {
    /// Answers `stream.start` and `stream.accept`.
    pub(super) fn open_stream(&self, hello: &Hello, call: &Call, token: Option<&Token>, context: &Context) -> Outcome {
        let endpoint = media::choose_endpoint(hello, call)?;
        let handshake = if hello.has_media_handshake() { token.cloned() } else { None };
        let (result, transfer) = media::open_port(self.device.clone(), &endpoint, context.stream_address(), handshake)?;
        let stream = OpenStream::new(&endpoint, context.owner.clone(), token.cloned());
        self.add_stream(&endpoint, stream, result, transfer)
    }

    /// Answers `stream.join`.
    pub(super) async fn join_stream(
        &self,
        hello: &Hello,
        call: &Call,
        token: Option<&Token>,
        context: &Context,
    ) -> Outcome {
        let endpoint = media::choose_endpoint(hello, call)?;
        // A sink that is full must not disturb the source.
        self.lock().streams.stream_to_preempt(&endpoint, hello.dialect)?;
        let pulling = join::pull(hello.id(), &endpoint, call, |ip| self.may_dial(ip, context), context);
        let pulling = timeout_at(context.deadline - REPLY_MARGIN, pulling);
        let Some(Ok(pulled)) = context.cancel.run_until_cancelled(pulling).await else {
            return Err(Failure::new(Code::Busy, "The source did not open its stream in time."));
        };
        let Joined { socket, format, mut source } = pulled?;
        let result = fields! { "format": Value::from(format.clone()) };
        let device = self.device.clone();
        let contents = Stream::new(&endpoint, format);
        let transfer = async move {
            tokio::select! {
                reason = media::consume(&*device, contents, socket) => reason,
                never = source.keep_lease() => match never {},
            }
        };
        let stream = OpenStream::new(&endpoint, context.owner.clone(), token.cloned());
        self.add_stream(&endpoint, stream, result, transfer)
    }

    /// Returns true if this caller may have the device connect to `ip`.
    fn may_dial(&self, ip: IpAddr, context: &Context) -> bool {
        if context.grants == Grants::Operator {
            return true;
        }
        if ip.is_loopback() {
            return context.local_ip.is_loopback();
        }
        let Some(lan) = self.lan.get() else { return false };
        let lan = lan.borrow();
        lan.is_own(ip) || lan.is_neighbour(ip)
    }

    /// Answers `stream.stop` for a caller that may control the device. In 1.0 that is the holder, who may stop anyone's
    /// stream.
    pub(super) fn stop_streams(&self, call: &Call, agent: &str) -> Outcome {
        let mut state = self.lock();
        let is_named = call.args().contains_key("stream_id");
        let may_stop_any = state.hello.dialect < Dialect::V1_1;
        let is_foreign = |stream: &OpenStream| !may_stop_any && *stream.agent != *agent;
        if is_named && state.streams.iter().any(|stream| is_selected(call, stream) && is_foreign(stream)) {
            return Err(Failure::new(Code::Denied, "Another agent opened that stream."));
        }
        Ok(self.stop_selected(&mut state, |stream| is_selected(call, stream) && !is_foreign(stream)))
    }

    /// Answers a `stream.stop` in 1.0 from anyone but the holder, and returns `None` for every other call.
    /// Such a caller needs the token under which the stream was opened, although that lease has ended.
    pub(super) fn stop_after_lease(&self, call: &Call, token: Option<&Token>, agent: &str) -> Option<Outcome> {
        if call.action() != common::STREAM_STOP {
            return None;
        }
        let mut state = self.lock();
        let is_holder = token.is_some() && state.check(agent, token).is_ok();
        if is_holder || state.hello.dialect >= Dialect::V1_1 || state.streams.is_empty() {
            return None;
        }
        let is_own = |stream: &OpenStream| is_selected(call, stream) && stream.token.as_ref() == token;
        if !state.streams.iter().any(is_own) {
            return Some(Err(Failure::new(Code::Unauthorized, "Only a stream's opener or the holder may stop it.")));
        }
        Some(Ok(self.stop_selected(&mut state, is_own)))
    }

    /// Ends the streams that `ends` selects, sends an event for each, and returns how many there were.
    pub(super) fn end_streams(&self, state: &mut HostState, reason: &str, ends: impl Fn(&OpenStream) -> bool) -> usize {
        let ended = state.streams.remove(ends);
        for OpenStream { id, endpoint, .. } in &ended {
            let fields = fields! { "stream_id": id, "endpoint": endpoint, "reason": reason };
            let _ = self.events.send(Event::new(Event::STREAM_ENDED, fields));
            self.changed.send_replace(());
        }
        ended.len()
    }

    /// Ends the streams that `ends` selects, and returns the result of `stream.stop`.
    fn stop_selected(&self, state: &mut HostState, ends: impl Fn(&OpenStream) -> bool) -> Fields {
        let stopped = self.end_streams(state, "stopped", ends);
        fields! { "stopped": stopped, "streams": state.streams.to_value(state.hello.dialect) }
    }

    /// Lists a stream and runs its transfer, which returns why the stream ended. Completes the call's `result`.
    fn add_stream(
        &self,
        endpoint: &Endpoint,
        mut stream: OpenStream,
        mut result: Fields,
        transfer: impl Future<Output = &'static str> + Send + 'static,
    ) -> Outcome {
        let mut state = self.lock();
        // A join takes time, in which the lease may end.
        state.check(&stream.agent, stream.token.as_ref())?;
        if let Some(oldest) = state.streams.stream_to_preempt(endpoint, state.hello.dialect)? {
            self.end_streams(&mut state, "preempted", |stream| stream.id == oldest);
        }
        result.insert("stream_id".into(), stream.id.clone().into());
        let this = self.this.clone();
        let id = stream.id.clone();
        stream.task = Some(spawn(async move {
            let reason = AssertUnwindSafe(transfer).catch_unwind().await.unwrap_or("the device failed");
            if let Some(host) = this.upgrade() {
                host.end_streams(&mut host.lock(), reason, |stream| stream.id == id);
            }
        }));
        state.streams.push(stream);
        self.changed.send_replace(());
        result.insert("streams".into(), state.streams.to_value(state.hello.dialect));
        Ok(result)
    }
}

/// Returns true if the arguments of a `stream.stop` select this stream. One that is left out selects all.
fn is_selected(call: &Call, stream: &OpenStream) -> bool {
    let allows = |name, own: &str| call.args().get(name).is_none_or(|given| given == own);
    allows("stream_id", &stream.id) && allows("endpoint", &stream.endpoint)
}
