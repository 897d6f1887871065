//! `bmahs_history`: what happened, when, and who caused it.

mod blind;
mod csv;
mod export;
mod select;
mod show;

use std::ops::Range;

use bmahs_device::Context;
use bmahs_gateway::{
    history::{Answer, Caveat, Chart, NOTHING_RECORDED, Query, local_now},
    session::{CallReport, Session},
    text,
    time::{EXAMPLES, Edge, SpokenTime, past_span},
};
use bmahs_protocol::{Arg, Call, Failure, Kind, Operation, fields};
use bmahs_source::clock::Time;
pub(crate) use csv::csv_line;
pub(crate) use export::{COLUMNS, EXPORT_TOOL, call as export, operation as export_operation};
pub(crate) use select::readable_names;
pub(crate) use show::state_meaning;

const TOOL: &str = "bmahs_history";
/// A curve has this many points at most.
const POINTS: i64 = 25;
const MAX_CANDIDATES: usize = 24;

pub(super) fn operation() -> Operation {
    Operation::new(
        TOOL,
        "Shows the past: numbers over time, and each change, press and control with its time and who caused it. \
         With no device, the whole house.",
    )
    .arg(Arg::string("device", "Id, name or room.").optional())
    .arg(Arg::new("devices", Kind::Array, "").optional())
    .arg(Arg::string("since", "Such as 12h, 22:00, yesterday or 2026-01-31. Default 24h.").optional())
    .arg(Arg::string("until", "").optional())
    .arg(Arg::string("reading", "Only this reading or event.").optional())
    .read_only()
}

pub(super) async fn call(session: &Session, call: &Call, context: &Context) -> Result<CallReport, Failure> {
    let span = requested_span(call)?;
    let selection = select::devices(session, call, context).await?;
    let reading: Option<String> = call.optional("reading")?;
    let is_overview = !selection.is_named && reading.is_none();
    let query = Query { devices: selection.names.keys().cloned().collect(), span: span.clone(), reading };

    let now = local_now();
    let until = span.end.div_euclid(1000) + i64::from(span.end > now.timestamp().as_millisecond());
    let chart = Chart::new(span.start.div_euclid(1000), until, POINTS, now.timestamp().as_second(), now.time_zone());
    let (answer, caveats) = session.gateway.directory.history.answer(query.clone(), chart, is_overview).await?;
    check_reading(&query, &answer)?;

    let mut result = fields! {
        "now": Time::now().to_local_string(),
        "since": Time::from(span.start).to_local_string(),
    };
    if call.args().contains_key("until") {
        result.insert("until".into(), Time::from(span.end).to_local_string().into());
    }
    if let Some(begins) = answer.begins
        && begins.millis() > span.start
    {
        result.insert("nothing_recorded_before".into(), begins.to_local_string().into());
    }
    result.extend(show::answer(session, session.actor(context), &selection, &answer, is_overview));
    let mut notes = notes(&answer, &caveats, span.start);
    let blind_spells = blind::describe(&answer);
    if !blind_spells.is_empty() {
        notes.push("Changes may be missing from times when a device was not watched.".to_owned());
    }
    result.extend(blind_spells);
    if !notes.is_empty() {
        result.insert("note".into(), notes.join(" ").into());
    }
    Ok(CallReport::new("history", Ok(result)))
}

/// Returns the span in milliseconds since 1970.
fn requested_span(call: &Call) -> Result<Range<i64>, Failure> {
    let now = local_now();
    let parse = |argument: &str, edge| match call.optional::<String>(argument)? {
        Some(text) => match SpokenTime::parse_past(&text, edge, &now) {
            Some(time) => Ok(Some(time)),
            None => Err(Failure::bad_arg(format!("`{argument}`: give a time {EXAMPLES}."))),
        },
        None => Ok(None),
    };
    let Some((start, end)) =
        past_span(parse("since", Edge::Start)?, parse("until", Edge::End)?, &now).filter(|(start, end)| start < end)
    else {
        let now = Time::now().to_local_string();
        return Err(Failure::bad_arg(format!("`since` must be in the past and before `until`. It is now {now}.")));
    };
    // A span that ends now takes in whatever happens while it is read.
    let end = if end == now { end.timestamp().as_millisecond() + 1000 } else { end.timestamp().as_millisecond() };
    Ok(start.timestamp().as_millisecond()..end)
}

/// Fails if the devices have a history, but none of the reading that was asked for.
fn check_reading(query: &Query, answer: &Answer) -> Result<(), Failure> {
    let Some(wanted) = &query.reading else { return Ok(()) };
    if answer.names.is_empty() || answer.names.iter().any(|name| query.wants(name)) {
        return Ok(());
    }
    let candidates = text::nearest(wanted, answer.names.iter().map(|name| ([&**name], &**name)), MAX_CANDIDATES);
    Err(Failure::bad_arg("No reading or event of that name has a history.").with("candidates", candidates))
}

/// Returns why the answer is empty or incomplete, if it is.
fn notes(answer: &Answer, caveats: &[Caveat], since: i64) -> Vec<String> {
    let mut notes = Caveat::sentences(caveats, since.into());
    if answer.entries_left_out > 0 {
        let count = answer.entries_left_out;
        notes.push(format!("{count} older entries are left out. Ask for fewer devices or an earlier `until`."));
    }
    if answer.series_left_out > 0 {
        let count = answer.series_left_out;
        notes.push(format!("Up to {count} more readings are left out. Name a `device` or a `reading`."));
    }
    if notes.is_empty() && answer.entries.is_empty() && answer.curves.is_empty() && answer.earlier_entries.is_empty() {
        notes.push(NOTHING_RECORDED.to_owned());
    }
    notes
}
