//! Streams that a sink fetches by itself, so that the bytes never pass through the gateway.

use std::{net::SocketAddr, sync::Arc};

use bmahs_device::Context;
use bmahs_protocol::{Address, Call, Code, Direction, Failure, Format, Kind, Opened, common::STREAM_JOIN, fields};
use serde_json::Value;
use tokio::time::sleep;

use super::{
    super::{Args, Intent, approval},
    Place, Stream, Streams, Via,
    end::{End, TICK},
};
use crate::failures;

pub(super) const ENDED: &str = "the sink no longer has it";

impl Streams<'_> {
    /// The `peer` argument with which `sink` can fetch from `source`, or why it cannot.
    pub(super) async fn joinable(&self, source: &End, sink: &End) -> Result<Value, &'static str> {
        let mut args = sink.hello.operation(STREAM_JOIN).into_iter().flat_map(|join| &join.args);
        if !args.any(|arg| arg.name == "peer" && arg.kind == Kind::Object) {
            return Err("the sink has no `stream.join` that takes a `peer`");
        }
        if !sink.offers(STREAM_JOIN) || sink.hello.operation(&sink.endpoint.close).is_none() {
            return Err("the sink's `stream.join` is not allowed, or could not be stopped");
        }
        // The sink would need our token, which is never passed on.
        if source.lease.is_held() {
            return Err("you hold the source");
        }
        if self.table.sources.lock().iter().any(|read| read.end.is(source)) {
            return Err("the source is being relayed");
        }
        if source
            .hello
            .security
            .confirmation(&source.endpoint.open)
            .is_some_and(|wait| wait >= self.session.gateway.config.call_timeout)
        {
            return Err("the source may wait for a person longer than the sink can");
        }
        let control = source.peer().socket().await.ok_or("the source is not on the network")?;
        let is_sink_here = sink.peer().socket().await.is_none_or(|sink| sink.ip().to_canonical().is_loopback());
        let has_zone = matches!(control, SocketAddr::V6(v6) if v6.scope_id() != 0);
        if has_zone || (control.ip().to_canonical().is_loopback() && !is_sink_here) {
            return Err("the source's address means something only on this machine");
        }
        let control = Address::from(control).to_string();
        Ok(fields! { "id": source.peer().id, "control": control, "endpoint": source.endpoint.id }.into())
    }

    pub(super) async fn join(
        &self,
        source: &End,
        mut sink: End,
        peer: Value,
        wanted: &Format,
        context: &Context,
    ) -> Result<Arc<Stream>, Failure> {
        let mut args = sink.args(STREAM_JOIN, wanted);
        args.insert("peer".into(), peer);
        // Once sent it is seen through, or a stop could overtake it and leave the stream running. Until then the last
        // check still heeds the caller's cancellation.
        let patient =
            Context { cancel: self.session.leaving.child_token(), ..self.session.with_owner_check(context.clone()) };
        let outcome = self
            .session
            .perform(sink.peer(), STREAM_JOIN, Args::Json(&args), Intent::Any, &mut Vec::new(), &patient)
            .await;
        let (format, doubt) = match outcome.map_err(|failure| self.about(sink.peer(), failure)) {
            Ok(result) => {
                let newest =
                    || sink.endpoint.streams_of(&self.session.owner, &result)?.pop().filter(|id| !id.is_null());
                sink.id = Opened::id(&result).or_else(newest);
                (result.get("format").and_then(Format::read), None)
            }
            // It may be running, so it is listed, and stopped when its owner leaves.
            Err(doubt) if doubt.code == Code::OutcomeUnknown => (None, Some(doubt)),
            Err(refusal) => return Err(refusal),
        };
        source.record_use(fields! { "joined_by": sink.peer().id });
        let stream =
            self.run_stream((source.clone(), sink), Via::Join, format.unwrap_or_else(|| wanted.clone()), follow);
        if context.cancel.is_cancelled() {
            stream.ending.cancel();
        }
        // An end was denied while the sink was joining. The stream has noticed that too, and is ending.
        if doubt.is_none()
            && let Err(refusal) = stream.source.check().and_then(|()| stream.sink.check())
        {
            stream.ending.cancel();
            stream.ended.cancelled().await;
            return Err(match stream.untold.get() {
                Some(_) => Failure::new(
                    Code::OutcomeUnknown,
                    "The sink joined a stream that is no longer allowed, and could not be told to stop.",
                ),
                None => Failure { message: "The operator stopped this stream as it began.".into(), ..refusal },
            });
        }
        doubt.map_or(Ok(stream.clone()), |doubt| Err(doubt.with("id", stream.id())))
    }

    /// A join operates its source too, so by whatever route it comes it must pass the source's policy.
    /// The context that this returns makes that part of its last check.
    pub(in crate::session) async fn admit_join(&self, call: &Call, context: Context) -> Result<Context, Failure> {
        let text = |key| call.args().get("peer")?.get(key)?.as_str();
        let refusal = || Failure::bad_arg("`peer` must be a known device at its own address. Use bmahs_stream.");
        let place =
            Place { device: text("id").ok_or_else(refusal)?.into(), endpoint: text("endpoint").map(Into::into) };
        let source = self.end(&place, Direction::Output, &context).await?;
        let control = source.peer().socket().await.map(Address::from);
        if *source.peer().id != place.device
            || control.is_none()
            || control != text("control").and_then(|at| at.parse().ok())
        {
            return Err(refusal());
        }
        let must_ask = self.session.policy.needs_approval(&source.peer().id, &source.endpoint.open);
        let question = must_ask.then(|| self.session.question(&[(source.peer(), &source.endpoint.open, call.args())]));
        let context = self.session.guarded(context, move |session| {
            if !source.is_allowed() {
                return Err(failures::forbidden(&source.endpoint.open));
            }
            if !must_ask && session.policy.needs_approval(&source.peer().id, &source.endpoint.open) {
                return Err(approval::needed_meanwhile());
            }
            Ok(())
        });
        if let Some(question) = question {
            self.session.ask(&question, &context).await?;
        }
        Ok(context)
    }
}

/// Whether a join failed in a way that a relay may not, and surely began nothing.
pub(super) fn leaves_relay(refusal: &Failure) -> bool {
    matches!(refusal.code, Code::Busy | Code::BadArg | Code::Offline | Code::UnknownAction | Code::InternalError)
}

/// Waits for a joined stream to end. The sink is asked only when something suggests that it has.
async fn follow(stream: Arc<Stream>) -> &'static str {
    let Stream { source, sink, .. } = &*stream;
    let busy = || [source, sink].map(|end| end.peer().entry(|entry| entry.status.busy).unwrap_or(false));
    let watching = async {
        let mut changes = sink.peer().link.streams_changed.subscribe();
        while sink.is_listed().await != Some(false) {
            let mut was = busy();
            loop {
                let is_told = tokio::select! { _ = changes.changed() => true, () = sleep(TICK) => false };
                let now = busy();
                if is_told || was.iter().zip(now).any(|(was, now)| *was && !now) {
                    break;
                }
                was = now;
            }
        }
        ENDED
    };
    let reason = tokio::select! {
        biased;
        reason = source.forbidden() => reason,
        reason = sink.forbidden() => reason,
        () = stream.ending.cancelled() => "its owner left or gave up",
        () = source.peer().link.gone.cancelled() => "a device has left",
        reason = sink.hold() => reason,
        reason = watching => reason,
    };
    // Whoever gave it a reason has dealt with the sink.
    if stream.reason.get().is_none()
        && reason != ENDED
        && let Err(failure) = sink.close().await
    {
        let _ = stream.untold.set(failure);
        tracing::warn!("{:?} could not be told to stop a stream, and may still be playing it", sink.peer().id);
    }
    reason
}
