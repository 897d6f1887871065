//! The operations on saved captures: `files`, `diff` and `replay`. They need no radio.

use std::time::Duration;

use bmahs_protocol::{Arg, Kind, Operation, fields};
use serde_json::json;

use super::{Op, Reply, Request, op::TIMEOUT, workflow};
use crate::{
    evidence::{Capture, Folder, Query, Recording, Rules, diff, load_both},
    problem::{Problem, Reason},
};

const LIMIT: usize = 50;
const QUERIES: [&str; 7] = ["scan", "inspect", "probe", "read", "subscribe", "observe", "run"];

pub fn ops() -> Vec<Op> {
    let capture = |name| Arg::string(name, "A name in the captures folder.").example("before-update");
    let limit = |what| Arg::int("limit", format!("The most {what} to list.")).range(0..=10_000).defaults_to(LIMIT);
    let files = Operation::new("files", "Lists the saved captures, and the operator's workflows.")
        .result("Their names.")
        .returns(Arg::new("captures", Kind::Array, "For `diff` and `replay`."))
        .returns(Arg::new("workflows", Kind::Array, "For `run` and `verify`."));
    let diff = Operation::new("diff", "Says what differs between two captures.")
        .arg(capture("before"))
        .arg(capture("after"))
        .arg(Arg::number("rssi_tolerance", "A smaller change is none.").unit("dBm").range(0..=255).defaults_to(5))
        .arg(Arg::bool("allow_different_devices", "Compare captures of two peripherals.").optional())
        .arg(limit("changes of each kind"))
        .result("`summary` counts every change, listed or not.")
        .returns(Arg::new("changes", Kind::Object, "What was added, removed and changed, each with its path."));
    let replay = Operation::new("replay", "Gives what an operation would have, from a capture and with no peripheral.")
        .arg(capture("file"))
        .arg(Arg::string("operation", "`run` takes a workflow, and refuses its writes.").choices(QUERIES))
        .arg(Arg::string("characteristic", "For read and subscribe, or to narrow observe.").optional())
        .arg(Arg::number("seconds", "How much of the recording.").unit("s").range(0..=86_400).defaults_to(10))
        .arg(Arg::int("read_offset", "For probe: how many to skip.").range(0..=65535).defaults_to(0))
        .arg(Arg::string("workflow", "For run: a name in the workflows folder.").optional())
        .arg(workflow::vars_arg())
        .arg(limit("reads or notifications"))
        .result("That operation's result. What was never recorded fails with the reason replay_miss.")
        .returns(Arg::new("replay", Kind::Object, "Which capture it came from."));
    vec![
        Op::new(files.read_only(), |it| Box::pin(run_files(it))),
        Op::new(diff.read_only(), |it| Box::pin(run_diff(it))).shaped(),
        Op::new(replay.read_only(), |it| Box::pin(run_replay(it))).shaped(),
    ]
}

/// A large file must not hold up the calls to other devices.
pub(super) async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> Result<T, Problem> + Send + 'static,
) -> Result<T, Problem> {
    let finished = tokio::task::spawn_blocking(work).await;
    finished.map_err(|error| Problem::new(Reason::UnexpectedError, error.to_string()))?
}

async fn run_files(request: &Request) -> Reply {
    let files = &request.files;
    Ok(fields! { "captures": files.list(Folder::Captures), "workflows": files.list(Folder::Workflows) })
}

async fn run_diff(request: &Request) -> Reply {
    let (before, after) = (path(request, "before")?, path(request, "after")?);
    let captures = blocking(move || load_both(&before, &after)).await?;
    captures.iter().try_for_each(|capture| check_sight(request, capture))?;
    let rules = Rules {
        rssi_tolerance: request.call.optional("rssi_tolerance")?,
        allow_different_devices: request.flag("allow_different_devices"),
        ..Rules::default()
    };
    let (limit, is_full) = (request.call.optional("limit")?.unwrap_or(LIMIT), request.flag("full"));
    blocking(move || {
        let mut diff = diff(&captures[0], &captures[1], rules)?;
        diff.changes.lists().into_iter().for_each(|list| list.truncate(limit));
        diff.head.retain(|key, _| is_full || ["ok", "status", "summary"].contains(&&**key));
        diff.head.extend(fields! { "changes": diff.changes, "exit_code": diff.exit_code });
        Ok(diff.head)
    })
    .await
}

async fn run_replay(request: &Request) -> Reply {
    let (call, file) = (&request.call, path(request, "file")?);
    let (limit, characteristic) =
        (call.optional("limit")?.unwrap_or(LIMIT), call.optional::<String>("characteristic")?);
    let one = || characteristic.clone().ok_or_else(|| Problem::config("Say which characteristic."));
    let duration = request.seconds("seconds").unwrap_or(Duration::from_secs(10));
    let query = match &*call.get::<String>("operation")? {
        "scan" => Ok(Query::Scan { name_contains: None, service: None }),
        "inspect" => Ok(Query::Inspect),
        "probe" => Ok(Query::Probe { offset: call.optional("read_offset")?.unwrap_or(0), limit, with_profile: false }),
        "read" => Ok(Query::Read(one()?)),
        "subscribe" => Ok(Query::Subscribe(one()?, duration)),
        "observe" => Ok(Query::Observe(characteristic.iter().cloned().collect(), duration)),
        _ => Err(workflow::load(request)?),
    };
    let recording = blocking(move || Recording::load(&file, 0.0)).await?;
    check_sight(request, &recording.capture)?;
    let (runtime, is_full) = (tokio::runtime::Handle::current(), request.flag("full"));
    blocking(move || {
        let answer = match &query {
            Ok(query) => recording.answer(query, TIMEOUT)?,
            Err(workflow) => runtime.block_on(workflow.replay(&recording))?,
        };
        let mut result = if is_full { answer.outline(limit) } else { workflow::trimmed(answer).outline(limit) };
        result.extend(recording.provenance());
        if !is_full {
            result["replay"] = json!({ "capture_id": recording.capture.id });
        }
        Ok(result)
    })
    .await
}

fn path(request: &Request, arg: &str) -> Result<std::path::PathBuf, Problem> {
    request.files.existing(Folder::Captures, &request.call.get::<String>(arg)?)
}

/// A capture holds its peripheral's values, so it is only for those who may read that peripheral.
pub(super) fn check_sight(request: &Request, capture: &Capture) -> Result<(), Problem> {
    let sightings = [capture.device.sighting(), request.sighting(capture.device.address())];
    if sightings.iter().all(|sighting| request.sees_sighting(sighting) && request.may_read(sighting)) {
        Ok(())
    } else {
        Err(Problem::denied("That capture is of a peripheral that you may not use."))
    }
}
