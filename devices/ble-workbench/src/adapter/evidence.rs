//! The operations on saved captures: `files`, `diff` and `replay`. They need no radio.

use std::time::Duration;

use bmahs_protocol::{Arg, Kind, Operation, fields};
use serde_json::json;

use super::{Op, Reply, Request, blocking, op::TIMEOUT, workflow};
use crate::{
    blea,
    evidence::{Capture, DiffOptions, Folder, Query, Recording, diff, load_both},
    problem::Problem,
    workflow::Workflow,
};

const DEFAULT_LIMIT: usize = 50;
const QUERIES: [&str; 7] = ["scan", "inspect", "probe", "read", "subscribe", "observe", "run"];

/// This is what `replay` is asked to play.
enum Playable {
    Query(Query),
    Workflow(Workflow),
}

pub fn ops() -> Vec<Op> {
    let capture = |name| Arg::string(name, "A name in the captures folder.").example("before-update");
    let limit =
        |what| Arg::int("limit", format!("The most {what} to list.")).range(0..=10_000).defaults_to(DEFAULT_LIMIT);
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
        Op::new(diff.read_only(), |it| Box::pin(run_diff(it))).with_full_arg(),
        Op::new(replay.read_only(), |it| Box::pin(run_replay(it))).with_full_arg(),
    ]
}

async fn run_files(request: &Request) -> Reply {
    let files = &request.files;
    Ok(fields! { "captures": files.list(Folder::Captures), "workflows": files.list(Folder::Workflows) })
}

async fn run_diff(request: &Request) -> Reply {
    let before = capture_path(request, "before")?;
    let after = capture_path(request, "after")?;
    let [before, after] = blocking(move || load_both(&before, &after)).await?;
    check_may_read(request, &before)?;
    check_may_read(request, &after)?;
    let options = DiffOptions {
        rssi_tolerance: request.call.optional("rssi_tolerance")?,
        allow_different_devices: request.flag("allow_different_devices"),
        ..DiffOptions::default()
    };
    let limit = request.call.optional("limit")?.unwrap_or(DEFAULT_LIMIT);
    let is_full = request.wants_full();
    blocking(move || {
        let mut diff = diff(&before, &after, options)?;
        for list in diff.changes.lists() {
            list.truncate(limit);
        }
        let mut result = if is_full {
            diff.preamble
        } else {
            fields! { "ok": true, "status": diff.summary.status() }
        };
        result.extend(fields! { "summary": diff.summary, "changes": diff.changes, "exit_code": diff.exit_code });
        Ok(result)
    })
    .await
}

async fn run_replay(request: &Request) -> Reply {
    let file = capture_path(request, "file")?;
    let limit = request.call.optional("limit")?.unwrap_or(DEFAULT_LIMIT);
    let playable = playable(request, limit)?;
    let recording = blocking(move || Recording::load(&file, 0.0)).await?;
    check_may_read(request, &recording.capture)?;
    let runtime = tokio::runtime::Handle::current();
    let is_full = request.wants_full();
    blocking(move || {
        let mut document = match &playable {
            Playable::Query(query) => recording.answer(query, TIMEOUT)?,
            Playable::Workflow(workflow) => blea::workflow(&runtime.block_on(workflow.replay(&recording))?),
        };
        if !is_full {
            document.shorten_steps();
        }
        let mut result = document.truncated(limit);
        if is_full {
            result.extend(recording.provenance());
        } else {
            result.insert("replay".into(), json!({ "capture_id": recording.capture.id }));
        }
        Ok(result)
    })
    .await
}

fn playable(request: &Request, limit: usize) -> Result<Playable, Problem> {
    let call = &request.call;
    let characteristic = call.optional::<String>("characteristic")?;
    let missing = || Problem::config("Say which characteristic.");
    let duration = request.seconds("seconds").unwrap_or(Duration::from_secs(10));
    let query = match call.get::<String>("operation")?.as_str() {
        "scan" => Query::Scan { name_contains: None, service: None },
        "inspect" => Query::Inspect,
        "probe" => Query::Probe { offset: call.optional("read_offset")?.unwrap_or(0), limit, with_profile: false },
        "read" => Query::Read(characteristic.ok_or_else(missing)?),
        "subscribe" => Query::Subscribe(characteristic.ok_or_else(missing)?, duration),
        "observe" => Query::Observe(Vec::from_iter(characteristic), duration),
        _ => return Ok(Playable::Workflow(workflow::load(request)?)),
    };
    Ok(Playable::Query(query))
}

fn capture_path(request: &Request, arg: &str) -> Result<std::path::PathBuf, Problem> {
    request.files.existing(Folder::Captures, &request.call.get::<String>(arg)?)
}

/// A capture holds its peripheral's values, so it is only for those who may read that peripheral.
pub(super) fn check_may_read(request: &Request, capture: &Capture) -> Result<(), Problem> {
    // A rule may go by the name that it had then, or by the name that it has now.
    for sighting in [capture.device.sighting(), request.sighting(capture.device.address())] {
        if !request.sees_sighting(&sighting) || !request.may_read(&sighting) {
            return Err(Problem::denied("That capture is of a peripheral that you may not use."));
        }
    }
    Ok(())
}
