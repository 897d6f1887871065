//! The past as the page shows it: the feed, one device's plots and timelines, and its spreadsheet.

use std::{collections::BTreeMap, time::Duration};

use axum::{Json, response::Response};
use bmahs_device::Progress;
use bmahs_gateway::{
    history::{Cause, Caveat, Chart, DeviceCurve, DeviceEntry, Kind, Query, Timing, figures, local_now},
    session::{CallReport, Session},
    text::fold,
};
use bmahs_protocol::{DeviceId, Fields, Outcome, fields};
use bmahs_source::{ContextExt, clock::Time};
use serde::Deserialize;
use serde_json::{Value, json};

use super::{
    agents::describe_actor,
    calls::{DeviceRequest, respond},
    cards::{is_alarm, name_in_feed},
    logins::Operator,
};
use crate::{
    notify,
    tools::history::{self, COLUMNS, csv_line, readable_names, state_meaning},
};

const MAX_FEED_ENTRIES: usize = 200;
/// The page searches the sentences that it makes of the entries, so it gets this many of the latest for a search.
const MAX_SEARCHED_ENTRIES: usize = 1000;
const MAX_TIMELINE_ENTRIES: usize = 1000;
const MAX_POINTS: i64 = 300;
const MAX_SPAN: Duration = Duration::from_secs(400 * 24 * 3600);

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(super) struct FeedRequest {
    only: FeedKind,
    /// The person searches for these. An entry that is older than those which the page searches is given only if each
    /// word is in its name, value or cause, or in the name or id of its device.
    words: String,
}

#[derive(Clone, Copy, Default, Deserialize)]
#[serde(rename_all = "snake_case")]
enum FeedKind {
    #[default]
    Everything,
    Controls,
    Changes,
    Messages,
    Problems,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct PlotsRequest {
    device: String,
    /// The span is this long, and ends now.
    seconds: u64,
    points: i64,
}

/// Returns the latest entries of all devices that the person may read, newest first.
pub(super) async fn feed(operator: Operator, Json(request): Json<FeedRequest>) -> Response {
    respond(CallReport::new("feed", read_feed(&operator.viewer, request).await))
}

/// Returns one device's numbers as curves, and the changes of its states.
pub(super) async fn plots(operator: Operator, Json(request): Json<PlotsRequest>) -> Response {
    respond(CallReport::new("plots", read_plots(&operator.viewer, request).await))
}

/// Returns all that is stored of one device, as the text of a CSV file.
pub(super) async fn export(operator: Operator, Json(request): Json<DeviceRequest>) -> Response {
    respond(CallReport::new("export", read_csv(&operator.viewer, request.device).await))
}

async fn read_feed(session: &Session, request: FeedRequest) -> Outcome {
    let names = readable_names(session).await?;
    let only = request.only;
    let words: Vec<_> = request.words.split_whitespace().map(fold).collect();
    let mut devices: Vec<_> = names.keys().cloned().collect();
    if let FeedKind::Messages = only {
        devices.retain(|id| &**id == notify::ID);
    }
    let query = Query { devices, span: 0..i64::MAX, reading: None };
    let limit = if words.is_empty() { MAX_FEED_ENTRIES } else { MAX_SEARCHED_ENTRIES };
    let history = &session.gateway.directory.history;
    let (mut entries, _) = history.latest(query.clone(), limit, move |stored| only.admits(stored)).await?;
    let cut_at = entries.get(limit - 1).map(|oldest| oldest.entry.at.millis());
    if let Some(cut_at) = cut_at
        && !words.is_empty()
    {
        let names = names.clone();
        let is_wanted = move |stored: &DeviceEntry| only.admits(stored) && has_words(stored, &names, &words);
        let (older, _) = history.latest(Query { span: 0..cut_at, ..query }, MAX_FEED_ENTRIES, is_wanted).await?;
        entries.extend(older);
    }

    let settings = session.policy.settings();
    let mut shown = Vec::new();
    for stored in &entries {
        let mut entry = describe_entry(session, stored);
        let id = &stored.device;
        let name = names.get(id).map(|name| name_in_feed(session, id, name));
        entry.extend(fields! { "device": id, "device_name": name, "room": settings.devices.room(id) });
        shown.push(entry);
    }
    Ok(fields! { "entries": shown, "cut_at": cut_at })
}

impl FeedKind {
    fn admits(self, DeviceEntry { device, topic, entry }: &DeviceEntry) -> bool {
        let is_notifier = &**device == notify::ID;
        // A value that is seen for the first time is no change. The other two repeat the entry that they come with.
        let is_alarming = || is_alarm(&topic.name, &serde_json::from_str(&entry.value).unwrap_or_default());
        let is_no_news = (entry.timing == Timing::FirstSeen && !is_alarming())
            || (topic.kind == Kind::State && entry.cause != Cause::Device)
            || (topic.kind == Kind::Control && is_notifier && entry.outcome.is_none());
        if is_no_news {
            return false;
        }
        match self {
            Self::Everything => true,
            Self::Controls => topic.kind == Kind::Control,
            Self::Changes => matches!(topic.kind, Kind::State | Kind::Event) && !is_notifier,
            Self::Messages => is_notifier,
            Self::Problems => entry.outcome.is_some(),
        }
    }
}

fn has_words(stored: &DeviceEntry, names: &BTreeMap<DeviceId, String>, words: &[String]) -> bool {
    if words.is_empty() {
        return true;
    }
    let device_name = names.get(&stored.device).map_or("", String::as_str);
    let mut texts = vec![device_name, &stored.device, &stored.topic.name, &stored.entry.value];
    if let Cause::Actor(actor) = &stored.entry.cause {
        texts.push(actor.origin.name());
        texts.extend([&actor.token_name, &actor.client_name, &actor.rule].into_iter().flatten().map(String::as_str));
    }
    let text = fold(&texts.join(" "));
    words.iter().all(|word| text.contains(word))
}

async fn read_plots(session: &Session, request: PlotsRequest) -> Outcome {
    let names = readable_names(session).await?;
    let devices: Vec<_> = names.into_keys().filter(|id| **id == *request.device).collect();
    let now = Time::now().millis();
    let since = now - 1000 * request.seconds.min(MAX_SPAN.as_secs()) as i64;
    let query = Query { devices, span: since..i64::MAX, reading: None };
    let points = request.points.clamp(1, MAX_POINTS);
    let chart = Chart::new(since / 1000, i64::MAX, points, now / 1000, local_now().time_zone());

    let history = &session.gateway.directory.history;
    let (answer, caveats) = history.answer(query.clone(), chart, false).await?;
    let is_state = |stored: &DeviceEntry| stored.topic.kind == Kind::State;
    let (mut states, _) = history.latest(query, MAX_TIMELINE_ENTRIES, is_state).await?;
    // If changes are left out, what a state was before the span says nothing of the time up to the first that is shown.
    let is_cut = states.len() == MAX_TIMELINE_ENTRIES;
    if !is_cut {
        states.extend(answer.earlier_entries.into_iter().rev().filter(is_state));
    }
    let curves: Vec<_> = answer.curves.iter().filter(|curve| !curve.name.is_state).map(describe_curve).collect();
    Ok(fields! {
        "from": since,
        "to": now,
        "step": chart.map(|chart| 1000 * chart.step),
        "curves": curves,
        "states": states.iter().rev().map(|stored| describe_entry(session, stored)).collect::<Vec<_>>(),
        "blind": answer.all_blind.iter().map(|spell| json!({ "from": spell.start, "to": spell.end })).collect::<Vec<_>>(),
        "is_cut": is_cut,
        "notes": Caveat::sentences(&caveats, since.into()),
    })
}

async fn read_csv(session: &Session, device: String) -> Outcome {
    let call = history::export_operation().bind(&fields! { "device": device })?;
    let mut context = session.context(Progress::default());
    context.scope_mut().is_operator = true;
    let result = history::export(session, &call, &context).await?.outcome?;
    let mut lines = vec![COLUMNS.join(",")];
    for row in result.get("rows").and_then(Value::as_array).into_iter().flatten() {
        // The export takes a name too, and the id of a device that has left may be another's name.
        if row["device"] == *device {
            lines.extend(row.as_object().map(csv_line));
        }
    }
    Ok(fields! { "csv": lines.join("\n") + "\n" })
}

/// Returns a curve whose times are in milliseconds since 1970.
fn describe_curve(DeviceCurve { name, curve, .. }: &DeviceCurve) -> Fields {
    let mut points = Vec::new();
    for (start, summary) in &curve.points.0 {
        let [low, mean, high] = figures(summary);
        points.push(json!({ "time": 1000 * start, "low": low, "value": mean, "high": high }));
    }
    fields! {
        "name": name.name,
        "unit": name.unit,
        "points": points,
        "low_at": 1000 * curve.min_at,
        "high_at": 1000 * curve.max_at,
    }
}

/// Returns an entry whose times are in milliseconds since 1970.
fn describe_entry(session: &Session, DeviceEntry { device, topic, entry }: &DeviceEntry) -> Fields {
    let value: Value = serde_json::from_str(&entry.value).unwrap_or_default();
    let mut fields = fields! {
        "time": entry.at.millis(),
        "kind": topic.kind.name(),
        "name": topic.name,
        "means": state_meaning(session, device, &topic.name, &value),
        "value": value,
        "outcome": entry.outcome,
    };
    if let Cause::Actor(actor) = &entry.cause {
        fields.insert("by".into(), describe_actor(actor));
    }
    if let Timing::After(time) = entry.timing {
        fields.insert("after".into(), time.millis().into());
    }
    fields
}
