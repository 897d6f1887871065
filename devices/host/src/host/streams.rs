//! The host's stream methods: who may open and stop a stream, and what ends one.

use std::{net::IpAddr, panic::AssertUnwindSafe, time::Duration};

use bmahs_protocol::{Call, Code, Dialect, Endpoint, Event, Failure, Fields, Hello, Outcome, Token, common, fields};
use futures_util::FutureExt;
use serde_json::Value;
use tokio::time::timeout_at;
use tokio_util::task::AbortOnDropHandle;

use super::{Host, State};
use crate::{
    Context, Grants, Stream,
    join::{self, Joined},
    media::{self, Session},
};

/// The answer to a join must be on its way before the caller gives up.
const MARGIN: Duration = Duration::from_secs(1);

impl Host {
    pub(super) fn open(&self, hello: &Hello, call: &Call, token: Option<Token>, context: &Context) -> Outcome {
        let endpoint = media::choose(hello, call)?;
        let handshake = token.clone().filter(|_| hello.has_media_handshake());
        let (result, carrying) = media::offer(self.device.clone(), &endpoint, context.stream_address(), handshake)?;
        self.begin(&endpoint, Session::new(&endpoint, context.owner.clone(), token), result, carrying)
    }

    pub(super) async fn join(&self, hello: &Hello, call: &Call, token: Option<Token>, context: &Context) -> Outcome {
        let endpoint = media::choose(hello, call)?;
        // A sink that is full must not disturb the source.
        self.lock().streams.in_the_way(&endpoint, hello.dialect)?;
        let may_dial = |ip: IpAddr| match self.lan.get() {
            _ if context.grants == Grants::Operator => true,
            _ if ip.is_loopback() => context.local_ip.is_loopback(),
            Some(lan) => lan.borrow().is_own(ip) || lan.borrow().is_neighbour(ip),
            None => false,
        };
        let pulling = timeout_at(context.deadline - MARGIN, join::pull(hello.id(), &endpoint, call, may_dial, context));
        let Some(Ok(pulled)) = context.cancel.run_until_cancelled(pulling).await else {
            return Err(Failure::new(Code::Busy, "The source did not open its stream in time."));
        };
        let Joined { socket, format, mut lease } = pulled?;
        let result = fields! { "format": Value::from(format.clone()) };
        let (device, stream) = (self.device.clone(), Stream::new(&endpoint, format));
        let carrying = async move {
            tokio::select! {
                reason = media::consume(&*device, stream, socket) => reason,
                never = lease.hold() => match never {},
            }
        };
        self.begin(&endpoint, Session::new(&endpoint, context.owner.clone(), token), result, carrying)
    }

    /// For a caller that may control the device. In 1.0 that is the holder, who may stop anyone's stream.
    pub(super) fn stop_streams(&self, call: &Call, agent: &str) -> Outcome {
        let mut state = self.lock();
        let is_named = call.args().contains_key("stream_id");
        let may_stop_any = state.hello.dialect < Dialect::V1_1;
        let is_foreign = |session: &Session| !may_stop_any && *session.agent != *agent;
        if is_named && state.streams.iter().any(|session| is_meant(call, session) && is_foreign(session)) {
            return Err(Failure::new(Code::Denied, "Another agent opened that stream."));
        }
        Ok(self.stopped(&mut state, |session| is_meant(call, session) && !is_foreign(session)))
    }

    /// In 1.0 a `stream.stop` from anyone but the holder: the opener's old token still counts, and nothing else.
    pub(super) fn stop_after_lease(&self, call: &Call, token: Option<&Token>, agent: &str) -> Option<Outcome> {
        if call.action() != common::STREAM_STOP {
            return None;
        }
        let mut state = self.lock();
        let is_holder = token.is_some() && state.check(agent, token).is_ok();
        if is_holder || state.hello.dialect >= Dialect::V1_1 || state.streams.is_empty() {
            return None;
        }
        let is_own = |session: &Session| is_meant(call, session) && session.token.as_ref() == token;
        if !state.streams.iter().any(is_own) {
            return Some(Err(Failure::new(Code::Unauthorized, "Only a stream's opener or the holder may stop it.")));
        }
        Some(Ok(self.stopped(&mut state, is_own)))
    }

    pub(super) fn end_streams(&self, state: &mut State, reason: &str, ends: impl Fn(&Session) -> bool) -> usize {
        let ended = state.streams.remove(ends);
        for Session { id, endpoint, .. } in &ended {
            let fields = fields! { "stream_id": id, "endpoint": endpoint, "reason": reason };
            let _ = self.events.send(Event::new(Event::STREAM_ENDED, fields));
            self.changed.send_replace(());
        }
        ended.len()
    }

    fn stopped(&self, state: &mut State, ends: impl Fn(&Session) -> bool) -> Fields {
        let stopped = self.end_streams(state, "stopped", ends);
        fields! { "stopped": stopped, "streams": state.streams.to_value(state.hello.dialect) }
    }

    fn begin(
        &self,
        endpoint: &Endpoint,
        mut session: Session,
        mut result: Fields,
        carrying: impl Future<Output = &'static str> + Send + 'static,
    ) -> Outcome {
        let mut state = self.lock();
        // A join takes time, in which the lease may end.
        state.check(&session.agent, session.token.as_ref())?;
        if let Some(oldest) = state.streams.in_the_way(endpoint, state.hello.dialect)? {
            self.end_streams(&mut state, "preempted", |session| session.id == oldest);
        }
        result.insert("stream_id".into(), session.id.clone().into());
        let (this, id) = (self.this.clone(), session.id.clone());
        session.task = Some(AbortOnDropHandle::new(tokio::spawn(async move {
            let reason = AssertUnwindSafe(carrying).catch_unwind().await.unwrap_or("the device failed");
            if let Some(host) = this.upgrade() {
                host.end_streams(&mut host.lock(), reason, |session| session.id == id);
            }
        })));
        state.streams.push(session);
        self.changed.send_replace(());
        result.insert("streams".into(), state.streams.to_value(state.hello.dialect));
        Ok(result)
    }
}

fn is_meant(call: &Call, session: &Session) -> bool {
    let allows = |name, own: &str| call.args().get(name).is_none_or(|given| given == own);
    allows("stream_id", &session.id) && allows("endpoint", &session.endpoint)
}
