//! `bmahs_stream`.

use std::time::Duration;

use bmahs_device::Context;
use bmahs_protocol::{Arg, Call, Failure, Kind, Operation};
use serde_json::Value;

use crate::session::{Args, LONGEST_CLIP, Place, Report, Session, Via};

const USUAL_CLIP: u32 = 5;

pub(super) fn operation() -> Operation {
    let about = "Sends audio, video or data from one device to others, or records it to a file. bmahs_describe shows \
        a device's endpoints.";
    Operation::new("bmahs_stream", about)
        .arg(Arg::string("action", "What to do.").choices(["connect", "stop", "list", "record"]))
        .arg(Arg::string("from", "The source device, to connect or record.").optional())
        .arg(Arg::new("to", Kind::Array, "The sink devices, to connect.").optional())
        .arg(Arg::string("from_endpoint", "Needed only if the source has several.").optional())
        .arg(Arg::string("to_endpoint", "Needed only if a sink has several.").optional())
        .arg(Arg::string("media", "The media type, if not the best that all ends share.").optional())
        .arg(
            Arg::string("via", "By default the sink fetches by itself (join) where it can.")
                .choices(["join", "relay"])
                .optional(),
        )
        .arg(Arg::string("id", "The stream to stop. Without it, all of yours.").optional())
        .arg(Arg::number("seconds", "How long to record.").range(0.1..=LONGEST_CLIP.into()).defaults_to(USUAL_CLIP))
}

pub(super) async fn call(session: &Session, call: &Call, context: &Context) -> Result<Report, Failure> {
    let action = call.get::<String>("action")?;
    let takes: &[&str] = match &*action {
        "connect" => &["from", "to", "from_endpoint", "to_endpoint", "media", "via"],
        "record" => &["from", "from_endpoint", "media", "seconds"],
        "stop" => &["id"],
        _ => &[],
    };
    // Ignoring one could stop every stream in place of one, or leave a stream running that was meant to be timed.
    if let Some(stray) = call.args().keys().find(|name| *name != "action" && !takes.contains(&name.as_str())) {
        return Err(Failure::bad_arg(format!("`{action}` has no argument `{stray}`. It takes: {takes:?}.")));
    }
    let text = |name| call.args().get(name).and_then(Value::as_str);
    let place = |device, endpoint| Place { device, endpoint: text(endpoint).map(str::to_owned) };
    let from = || call.get("from").map(|device| place(device, "from_endpoint"));
    let outcome = match &*action {
        "connect" => {
            let to = call.get::<Vec<String>>("to").ok().filter(|to| !to.is_empty());
            let to = to.ok_or_else(|| Failure::bad_arg("`to` must list the id or name of each sink."))?;
            let sinks: Vec<_> = to.into_iter().map(|device| place(device, "to_endpoint")).collect();
            let via = text("via").map(|via| if via == "join" { Via::Join } else { Via::Relay });
            session.streams().connect(&from()?, &sinks, text("media"), via, context).await
        }
        "record" => {
            let length = Duration::from_secs_f64(call.optional("seconds")?.unwrap_or(USUAL_CLIP.into()));
            session.streams().record(&from()?, text("media"), length, context).await
        }
        "stop" => session.streams().stop(text("id")).await,
        _ => Ok(session.streams().list().await),
    };
    if let Err(failure) = &outcome {
        // It may have failed before any device was called, and would then leave no record.
        let mut args = call.args().clone();
        args.shift_remove("action");
        session.record_refusal(
            text("from").unwrap_or("*"),
            &format!("stream {action}"),
            Args::Json(&args),
            failure.clone(),
        );
    }
    Ok(Report::new(&action, outcome))
}
