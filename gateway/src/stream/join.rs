//! Streams that a sink fetches by itself, so that the bytes never pass through the gateway.

use std::{net::SocketAddr, sync::Arc};

use bmahs_device::Context;
use bmahs_protocol::{
    Address, Call, Code, Direction, Failure, Fields, Format, Kind, Opened, common::STREAM_JOIN, fields,
};
use serde_json::Value;
use tokio::{sync::watch, time::sleep};

use super::{EndReason, EndpointName, RunningStream, StreamEnd, Streams, Via, end::CHECK_INTERVAL, failure_at};
use crate::session::{Intent, PlannedCall, approval_needed_meanwhile};

impl Streams<'_> {
    /// Returns the `peer` argument with which `sink` can fetch from `source`, or why it cannot.
    pub(super) async fn join_peer(&self, source: &StreamEnd, sink: &StreamEnd) -> Result<Value, &'static str> {
        let takes_peer = sink
            .hello
            .operation(STREAM_JOIN)
            .is_some_and(|join| join.args.iter().any(|arg| arg.name == "peer" && arg.kind == Kind::Object));
        if !takes_peer {
            return Err("the sink has no `stream.join` that takes a `peer`");
        }
        if !sink.offers(STREAM_JOIN) || sink.hello.operation(&sink.endpoint.close).is_none() {
            return Err("the sink's `stream.join` is not allowed, or could not be stopped");
        }
        // The sink would need our token, which is never passed on.
        if source.lease.is_held() {
            return Err("you hold the source");
        }
        if self.table.relay_sources.lock().iter().any(|relayed| relayed.end.is_same_endpoint(source)) {
            return Err("the source is being relayed");
        }
        if let Some(confirmation) = source.hello.security.confirmation(&source.endpoint.open)
            && confirmation >= self.session.config().call_timeout
        {
            return Err("the source may wait for a person longer than the sink can");
        }
        let control = source.device().socket().await.ok_or("the source is not on the network")?;
        let is_sink_on_this_machine = sink.device().socket().await.is_none_or(is_loopback);
        let has_zone = matches!(control, SocketAddr::V6(v6) if v6.scope_id() != 0);
        if has_zone || (is_loopback(control) && !is_sink_on_this_machine) {
            return Err("the source's address means something only on this machine");
        }
        let control = Address::from(control).to_string();
        Ok(fields! { "id": source.device().id, "control": control, "endpoint": source.endpoint.id }.into())
    }

    /// Tells `sink` to fetch from `source`, which `peer` describes, and lists the stream.
    pub(super) async fn join(
        &self,
        source: &StreamEnd,
        mut sink: StreamEnd,
        peer: Value,
        wanted: &Format,
        context: &Context,
    ) -> Result<Arc<RunningStream>, Failure> {
        let mut args = sink.open_args(STREAM_JOIN, wanted);
        args.insert("peer".into(), peer);
        // Once sent it is seen through, or a stop could overtake it and leave the stream running. Until then the last
        // check still heeds the caller's cancellation.
        let mut join_context = self.session.with_owner_check(context.clone());
        join_context.cancel = self.session.cancelled_on_leaving();
        let outcome =
            self.session.call_with_secrets(sink.device(), STREAM_JOIN, &args, Intent::Any, &join_context).await;

        let mut format = wanted.clone();
        let mut unanswered = None;
        match outcome.map_err(|failure| failure_at(sink.device(), failure)) {
            Ok(result) => {
                sink.stream_id = self.joined_stream_id(&sink, &result);
                if let Some(stated) = result.get("format").and_then(Format::read) {
                    format = stated;
                }
            }
            // It may be running, so it is listed, and stopped when its owner leaves.
            Err(failure) if failure.code == Code::OutcomeUnknown => unanswered = Some(failure),
            Err(refusal) => return Err(refusal),
        }
        source.record_use(fields! { "joined_by": sink.device().id });
        let stream = self.spawn_stream(source.clone(), sink, Via::Join, format, supervise);
        if context.cancel.is_cancelled() {
            stream.ending.cancel();
        }
        if let Some(failure) = unanswered {
            return Err(failure.with("id", stream.id()));
        }
        end_if_denied_meanwhile(&stream).await?;
        Ok(stream)
    }

    /// Applies the policy of a join's source. A join operates that device too, by whatever route it comes.
    /// Returns a context that makes this part of its last check.
    pub(crate) async fn admit_join(&self, call: &Call, context: &Context) -> Result<Context, Failure> {
        let source = self.find_join_source(call, context).await?;
        let must_ask = self.session.policy.needs_approval(&source.device().id, &source.endpoint.open);
        let checked = source.clone();
        let context = self.session.with_check(context.clone(), move |session| {
            checked.check_policy()?;
            if !must_ask && session.policy.needs_approval(&checked.device().id, &checked.endpoint.open) {
                return Err(approval_needed_meanwhile());
            }
            Ok(())
        });
        if must_ask {
            let open = PlannedCall { device: source.device(), action: &source.endpoint.open, args: call.args() };
            self.session.ask(&self.session.question_about(&[open]), &context).await?;
        }
        Ok(context)
    }

    /// Returns the source that the `peer` of a `stream.join` names. It must give a known device's id and its address.
    async fn find_join_source(&self, call: &Call, context: &Context) -> Result<StreamEnd, Failure> {
        let peer_field = |key| call.args().get("peer")?.get(key)?.as_str();
        let refusal = || Failure::bad_arg("`peer` must be a known device at its own address. Use bmahs_stream.");
        let id = peer_field("id").ok_or_else(refusal)?;
        let name = EndpointName { device: id.to_owned(), endpoint: peer_field("endpoint").map(str::to_owned) };
        let source = self.find_end(&name, Direction::Output, context).await?;
        let real_address = source.device().socket().await.map(Address::from).ok_or_else(refusal)?;
        let given_address = peer_field("control").and_then(|address| address.parse().ok());
        if *source.device().id != *id || given_address != Some(real_address) {
            return Err(refusal());
        }
        Ok(source)
    }

    /// Returns the sink's name for the stream that it has just joined. If `result` gives none, it is the newest listed.
    fn joined_stream_id(&self, sink: &StreamEnd, result: &Fields) -> Option<Value> {
        if let Some(id) = Opened::id(result) {
            return Some(id);
        }
        let newest = sink.endpoint.streams_of(&self.session.owner, result)?.pop()?;
        if newest.is_null() { None } else { Some(newest) }
    }
}

/// Returns true if a join failed in a way that a relay may not, and surely began nothing.
pub(super) fn may_relay_instead(refusal: &Failure) -> bool {
    matches!(refusal.code, Code::Busy | Code::BadArg | Code::Offline | Code::UnknownAction | Code::InternalError)
}

/// Fails if an end was denied while the sink was joining. It first waits for the stream, which has noticed that too.
async fn end_if_denied_meanwhile(stream: &RunningStream) -> Result<(), Failure> {
    let Err(refusal) = stream.source.check().and_then(|()| stream.sink.check()) else { return Ok(()) };
    stream.ending.cancel();
    stream.ended.cancelled().await;
    if stream.close_failure.get().is_some() {
        let message = "The sink joined a stream that is no longer allowed, and could not be told to stop.";
        return Err(Failure::new(Code::OutcomeUnknown, message));
    }
    Err(Failure { message: "The operator stopped this stream as it began.".into(), ..refusal })
}

/// Waits for a joined stream to end, and tells the sink to stop if the end comes from our side.
async fn supervise(stream: Arc<RunningStream>) -> EndReason {
    let RunningStream { source, sink, .. } = &*stream;
    let reason = tokio::select! {
        biased;
        reason = source.until_forbidden() => reason,
        reason = sink.until_forbidden() => reason,
        () = stream.ending.cancelled() => EndReason::OwnerLeftOrGaveUp,
        () = source.device().link.gone.cancelled() => EndReason::DeviceLeft,
        reason = sink.keep_lease_alive() => reason,
        () = until_gone_from_sink(source, sink) => EndReason::GoneFromSink,
    };
    // Whoever gave the stream a reason has dealt with the sink.
    if stream.end_reason.get().is_none()
        && reason != EndReason::GoneFromSink
        && let Err(failure) = sink.close().await
    {
        let _ = stream.close_failure.set(failure);
        tracing::warn!("{:?} could not be told to stop a stream, and may still be playing it", sink.device().id);
    }
    reason
}

/// Finishes when the sink no longer lists the stream. It is asked again only when something suggests that.
async fn until_gone_from_sink(source: &StreamEnd, sink: &StreamEnd) {
    let mut streams_changed = sink.device().link.watch_streams();
    while sink.is_listed().await != Some(false) {
        until_sign_of_end(source, sink, &mut streams_changed).await;
    }
}

/// Finishes when the sink says that its streams have changed, or when either device stops being busy.
async fn until_sign_of_end(source: &StreamEnd, sink: &StreamEnd, streams_changed: &mut watch::Receiver<()>) {
    let is_busy = |end: &StreamEnd| end.device().entry(|entry| entry.status.busy).unwrap_or(false);
    loop {
        let source_was_busy = is_busy(source);
        let sink_was_busy = is_busy(sink);
        tokio::select! {
            _ = streams_changed.changed() => return,
            () = sleep(CHECK_INTERVAL) => {}
        }
        if (source_was_busy && !is_busy(source)) || (sink_was_busy && !is_busy(sink)) {
            return;
        }
    }
}

fn is_loopback(address: SocketAddr) -> bool {
    address.ip().to_canonical().is_loopback()
}
