//! The tool `bmahs_stream`.

use std::time::Duration;

use bmahs_device::Context;
use bmahs_gateway::{
    owner::Owner,
    session::{CallArgs, CallReport},
    stream::{EndpointName, MAX_CLIP_SECONDS, Via},
};
use bmahs_protocol::{Arg, Call, Failure, Kind, Operation};
use serde_json::Value;

const DEFAULT_CLIP_SECONDS: u32 = 5;

pub(super) fn operation() -> Operation {
    let about = "Sends audio, video or data from one device to others, or records it to a file.";
    let via = Arg::string("via", "Default: join if it can.");
    let seconds = Arg::number("seconds", "How long to record.");
    Operation::new("bmahs_stream", about)
        .arg(Arg::string("action", "").choices(["connect", "stop", "list", "record"]))
        .arg(Arg::string("from", "The source device.").optional())
        .arg(Arg::new("to", Kind::Array, "The sink devices.").optional())
        .arg(Arg::string("from_endpoint", "").optional())
        .arg(Arg::string("to_endpoint", "").optional())
        .arg(Arg::string("media", "Default: the best.").optional())
        .arg(via.choices(["join", "relay"]).optional())
        .arg(Arg::string("id", "The stream to stop. Without it, all of yours.").optional())
        .arg(seconds.range(0.1..=MAX_CLIP_SECONDS.into()).defaults_to(DEFAULT_CLIP_SECONDS))
}

pub(super) async fn call(owner: &Owner, call: &Call, context: &Context) -> Result<CallReport, Failure> {
    let action: String = call.get("action")?;
    refuse_stray_args(&action, call)?;
    let streams = owner.streams();
    let media = text_arg(call, "media");
    let outcome = match action.as_str() {
        "connect" => {
            let sinks = sinks(call)?;
            let via = text_arg(call, "via").map(|via| if via == "join" { Via::Join } else { Via::Relay });
            streams.connect(&source(call)?, &sinks, media, via, context).await
        }
        "record" => {
            let seconds = call.optional("seconds")?.unwrap_or(DEFAULT_CLIP_SECONDS.into());
            streams.record(&source(call)?, media, Duration::from_secs_f64(seconds), context).await
        }
        "stop" => streams.stop(text_arg(call, "id")).await,
        _ => Ok(streams.list().await),
    };
    if let Err(failure) = &outcome {
        // It may have failed before any device was called, and would then leave no record.
        let device = text_arg(call, "from").unwrap_or("*");
        let mut args = call.args().clone();
        args.shift_remove("action");
        owner.session.record_refusal(device, &format!("stream {action}"), CallArgs::Json(&args), failure.clone());
    }
    Ok(CallReport::new(&action, outcome))
}

/// Refuses an argument that belongs to another action. Ignoring it could stop every stream in place of one, or leave a
/// stream running that was meant to be timed.
fn refuse_stray_args(action: &str, call: &Call) -> Result<(), Failure> {
    let takes: &[&str] = match action {
        "connect" => &["from", "to", "from_endpoint", "to_endpoint", "media", "via"],
        "record" => &["from", "from_endpoint", "media", "seconds"],
        "stop" => &["id"],
        _ => &[],
    };
    match call.args().keys().find(|name| *name != "action" && !takes.contains(&name.as_str())) {
        Some(stray) => Err(Failure::bad_arg(format!("`{action}` has no argument `{stray}`. It takes: {takes:?}."))),
        None => Ok(()),
    }
}

fn source(call: &Call) -> Result<EndpointName, Failure> {
    let endpoint = text_arg(call, "from_endpoint").map(str::to_owned);
    Ok(EndpointName { device: call.get("from")?, endpoint })
}

fn sinks(call: &Call) -> Result<Vec<EndpointName>, Failure> {
    let devices: Vec<String> = call.get("to").unwrap_or_default();
    if devices.is_empty() {
        return Err(Failure::bad_arg("`to` must list the id or name of each sink."));
    }
    let endpoint = text_arg(call, "to_endpoint");
    Ok(devices.into_iter().map(|device| EndpointName { device, endpoint: endpoint.map(str::to_owned) }).collect())
}

fn text_arg<'a>(call: &'a Call, name: &str) -> Option<&'a str> {
    call.args().get(name).and_then(Value::as_str)
}
