//! Media between devices. An owner sees and stops only its own streams, and they end when it leaves.
//!
//! A stream runs from a source to a sink. Either the sink fetches it by itself (`join.rs`), or the gateway copies it
//! (`relay.rs`).

mod clip;
mod end;
mod fanout;
mod join;
mod reason;
mod relay;
mod table;

use std::sync::Arc;

use bmahs_device::Context;
use bmahs_protocol::{Direction, Failure, Fields, Format, Outcome, common, fields};
pub use clip::MAX_CLIP_SECONDS;
use end::StreamEnd;
use futures_util::future::join_all;
use reason::EndReason;
use table::RunningStream;
pub(crate) use table::StreamTable;

use crate::{
    directory::DeviceHandle,
    session::{PlannedCall, Session, hide_in_failure},
};

/// An endpoint, as a caller names it.
pub struct EndpointName {
    pub device: String,
    /// This may be left out where the device has only one endpoint that goes this way.
    pub endpoint: Option<String>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Via {
    /// The sink fetches from the source.
    Join,
    /// The gateway copies.
    Relay,
}

/// Opens, lists and stops one owner's streams, by calls through its session.
pub struct Streams<'a> {
    session: &'a Session,
    table: &'a Arc<StreamTable>,
}

impl<'a> Streams<'a> {
    pub(crate) fn new(session: &'a Session, table: &'a Arc<StreamTable>) -> Self {
        Self { session, table }
    }

    /// Connects a source to all the sinks in `to`, or to none. Without `via` it joins where it can, and else relays.
    pub async fn connect(
        &self,
        from: &EndpointName,
        to: &[EndpointName],
        media: Option<&str>,
        via: Option<Via>,
        context: &Context,
    ) -> Outcome {
        self.table.check_room(to.len())?;
        let source = self.find_end(from, Direction::Output, context).await?;
        let sinks = self.find_sinks(to, context).await?;
        let inputs: Vec<_> = sinks.iter().map(|sink| &sink.endpoint).collect();
        let format = source.endpoint.agree(&inputs, media).map_err(|failure| failure_at(source.device(), failure))?;

        let _opening = self.table.lock_opening(context).await?;
        let _awaited_on_close = self.table.tasks.token();
        self.table.check_room(sinks.len())?;
        self.table.drop_ended_joins().await;
        self.table.check_not_connected(&source, &sinks)?;
        self.table.check_source_capacity(&source)?;
        let join_peer = match &sinks[..] {
            _ if via == Some(Via::Relay) => Err("a relay was asked for"),
            [sink] => self.join_peer(&source, sink).await,
            _ => Err("there are several sinks"),
        };
        if via == Some(Via::Join)
            && let Err(why) = join_peer
        {
            return Err(Failure::bad_arg(format!("These cannot be joined: {why}. Leave `via` out to relay.")));
        }

        let context = self.approve(&source, &sinks, &format, join_peer.is_ok(), context).await?;
        // No end is opened once any of them has been denied.
        let all_ends: Vec<_> = sinks.iter().chain([&source]).cloned().collect();
        let context = self.session.with_check(context, move |_| all_ends.iter().try_for_each(StreamEnd::check));
        if let Ok(peer) = join_peer {
            match self.join(&source, sinks[0].clone(), peer, &format, &context).await {
                Ok(stream) => return Ok(fields! { "streams": [stream.to_fields()] }),
                Err(refusal) if via.is_none() && join::may_relay_instead(&refusal) => {}
                Err(failure) => return Err(failure),
            }
        }
        let streams = self.relay(source, sinks, &format, &context).await?;
        let streams: Vec<_> = streams.iter().map(|stream| stream.to_fields()).collect();
        Ok(fields! { "streams": streams })
    }

    pub async fn list(&self) -> Fields {
        self.table.drop_ended_joins().await;
        let streams: Vec<_> = self.table.all().iter().map(|stream| stream.to_fields()).collect();
        fields! { "count": streams.len(), "streams": streams }
    }

    /// Stops the stream that has this id, or without one all of the owner's streams.
    pub async fn stop(&self, id: Option<&str>) -> Outcome {
        let mut streams = self.table.all();
        if let Some(id) = id {
            let ids: Vec<_> = streams.iter().map(|stream| stream.id()).collect();
            streams.retain(|stream| stream.id() == id.trim());
            if streams.is_empty() {
                return Err(Failure::bad_arg("You have no such stream. It may have ended.").with("candidates", ids));
            }
        }
        let stopping: Vec<_> = streams.iter().map(|stream| stop_stream(stream)).collect();
        let stopped = join_all(stopping).await.into_iter().collect::<Result<Vec<_>, Failure>>()?;
        Ok(fields! { "stopped": stopped })
    }

    async fn find_sinks(&self, names: &[EndpointName], context: &Context) -> Result<Vec<StreamEnd>, Failure> {
        let mut sinks: Vec<StreamEnd> = Vec::new();
        for name in names {
            let sink = self.find_end(name, Direction::Input, context).await?;
            if sinks.iter().any(|other| other.is_same_endpoint(&sink)) {
                return Err(failure_at(sink.device(), Failure::bad_arg("This sink is named twice.")));
            }
            sinks.push(sink);
        }
        Ok(sinks)
    }

    /// Asks a person once about whatever of this needs approval, before anything is opened.
    async fn approve(
        &self,
        source: &StreamEnd,
        sinks: &[StreamEnd],
        format: &Format,
        may_join: bool,
        context: &Context,
    ) -> Result<Context, Failure> {
        let sink_ids: Vec<_> = sinks.iter().map(|sink| &sink.device().id).collect();
        let args = &fields! { "from": source.device().id, "to": sink_ids, "media": format.media() };
        let mut calls = vec![PlannedCall { device: source.device(), action: &source.endpoint.open, args }];
        for sink in sinks {
            calls.push(PlannedCall { device: sink.device(), action: &sink.endpoint.open, args });
        }
        if may_join {
            for sink in sinks {
                calls.push(PlannedCall { device: sink.device(), action: common::STREAM_JOIN, args });
            }
        }
        self.session.approve_in_advance(calls, context).await
    }
}

async fn stop_stream(stream: &RunningStream) -> Outcome {
    // Only the sink can end a joined stream, so until it has said so the stream stays on the list.
    if stream.via == Via::Join
        && let Err(failure) = stream.sink.close().await
    {
        stream.record_end(EndReason::Stopped, &Err(failure.clone()));
        return Err(failure_at(stream.sink.device(), failure).with("id", stream.id()));
    }
    stream.end(EndReason::Stopped).await;
    Ok(stream.to_fields())
}

/// Adds to a failure the device at which it happened, and hides that device's secrets in it.
fn failure_at(device: &DeviceHandle, mut failure: Failure) -> Failure {
    hide_in_failure(&mut device.secrets(), &mut failure);
    failure.with("at", &*device.id)
}
