//! Everything that the page shows at once. It holds one page of devices, so its size does not grow with their number.

use std::{collections::HashSet, sync::Arc, time::Duration};

use axum::Json;
use bmahs_device::Progress;
use bmahs_gateway::{
    PeripheralIds, agent,
    audit::{self, Latest, Place},
    journal::Happening,
    look::Look,
    manage,
    session::Session,
    wait::{self, EventFilter},
};
use bmahs_protocol::{Fields, common, fields};
use bmahs_source::clock::Time;
use serde::Deserialize;
use serde_json::Value;

use super::{
    Console, ConsoleState, cards,
    list::{self, ListRequest, PAGE_SIZE},
    logins::Operator,
    rules,
};
use crate::ble_ids::BleIds;

/// A view has this many records of the audit trail at most.
const MAX_RECORDS: usize = 200;
/// A card that is in sight has its device read when the values are this old.
const CARD_MAX_AGE: Duration = Duration::from_secs(15);
/// A device whose own page is open is read more often, so that it can be plotted.
const OPEN_MAX_AGE: Duration = Duration::from_secs(5);
/// If reading that device means waking it, it is read only this often.
const WAKING_MAX_AGE: Duration = Duration::from_secs(300);
const MAX_WAIT: Duration = Duration::from_secs(5);

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(super) struct ViewRequest {
    list: ListRequest,
    /// The details of this device are open.
    open: Option<String>,
    /// The cards of these devices are in sight.
    in_sight: Vec<String>,
    /// Nobody sees the page, so no device is read for it.
    is_hidden: bool,
    /// The person has asked for values that are no older than this.
    max_age_ms: Option<u64>,
    /// This is where the last view's events ended.
    cursor: Option<String>,
    /// This is where the last view's records of the audit trail ended.
    activity_cursor: Option<Place>,
    /// The view waits this long for an event first.
    wait_ms: u64,
}

pub(super) async fn view(console: ConsoleState, operator: Operator, Json(request): Json<ViewRequest>) -> Json<Fields> {
    let session = &operator.owner.session;
    let gateway = &console.gateway;
    let mut view = fields! { "ok": true };
    view.extend(events(session, &request).await);
    let mut new_calls = Vec::new();
    match latest_records(session, request.activity_cursor).await {
        Ok(latest) => {
            view.extend(activity(session, &latest));
            if request.activity_cursor.is_some() {
                new_calls = latest.records;
                new_calls.retain(|record| !agent::is_viewer(text_of(record, "owner")));
            }
        }
        Err(why) => view.extend(fields! { "activity": [], "no_activity": why }),
    }
    if !request.is_hidden {
        look(&console, &operator.viewer, &request, &new_calls);
    }
    view.extend(list::devices(session, &request.list, request.open.as_deref()));
    if let Some(id) = &request.open
        && !view["open"].is_null()
    {
        view.insert("settings".into(), manage::describe(session, id).into());
    }
    let has_rule_problems = rules::has_problems(session).await;
    view.extend(fields! {
        "has_rule_problems": has_rule_problems,
        "has_new_calls": !new_calls.is_empty(),
        "gateway": gateway.config.agent_id,
        "you": session.owner,
        "now": Time::now().millis(),
        "host": bmahs_gateway::config::host_name(),
        "is_demo": gateway.config.real_state.is_some(),
        "paused": gateway.pause.is_on(),
        "approvals": console.approvals.list(),
    });
    Json(view)
}

/// Has the stale devices read that the person can see. A later view shows what they answer.
fn look(console: &Console, viewer: &Arc<Session>, request: &ViewRequest, new_calls: &[Fields]) {
    // A call in the audit trail may be another gateway's, of which our store knows nothing.
    let called: HashSet<_> = new_calls.iter().map(|record| text_of(record, "device")).collect();
    let asked_max_age = request.max_age_ms.map(Duration::from_millis);
    let max_age = |id: &str, usual| if called.contains(id) { Duration::ZERO } else { asked_max_age.unwrap_or(usual) };

    for id in request.in_sight.iter().take(PAGE_SIZE) {
        Look::new(viewer, max_age(id, CARD_MAX_AGE)).refresh_in_background(id);
    }
    // An alarm comes first on the page, but only if somebody reads it.
    for id in
        request.list.shown.iter().take(PAGE_SIZE).filter(|id| asked_max_age.is_some() || cards::may_alarm(viewer, id))
    {
        Look::new(viewer, max_age(id, CARD_MAX_AGE)).refresh_in_background(id);
    }
    if let Some(open) = request.open.as_deref().and_then(|id| viewer.gateway.directory.handle(id)) {
        let id = open.id;
        Look::new(viewer, max_age(&id, OPEN_MAX_AGE)).refresh_in_background(&id);
        Look::new(viewer, asked_max_age.unwrap_or(WAKING_MAX_AGE)).naming(id.clone()).refresh_in_background(&id);
    }
    let own_holders = viewer.gateway.leases.holders();
    for id in request.in_sight.iter().take(PAGE_SIZE).chain(&request.open) {
        if !own_holders.contains_key(id.as_str()) {
            console.holder_checks.check_if_due(viewer, id, max_age(id, CARD_MAX_AGE));
        }
    }
}

/// Waits for an event, so that the view shows it at once.
async fn events(session: &Arc<Session>, request: &ViewRequest) -> Fields {
    let wanted = EventFilter { kinds: vec![Happening::Reported, Happening::Readings], ..EventFilter::default() };
    let timeout = Duration::from_millis(request.wait_ms).min(MAX_WAIT);
    let context = session.context(Progress::default());
    match wait::events(session, &wanted, request.cursor.as_deref(), timeout, &context).await {
        Ok(page) => {
            let has_new_events = page.events.iter().any(|event| event.get("name").is_some());
            fields! { "has_new_events": has_new_events, "cursor": page.cursor }
        }
        Err(_) => fields! { "cursor": Value::Null },
    }
}

/// Returns the records of the audit trail after `cursor`, or else a sentence that says why there are none.
async fn latest_records(session: &Session, cursor: Option<Place>) -> Result<Latest, String> {
    let Some(audit) = &session.gateway.directory.audit else {
        return Err("The audit trail is turned off, so refusals, approvals and pauses are not shown.".into());
    };
    audit.latest(cursor).await.map_err(|error| format!("The audit trail cannot be read: {error}."))
}

/// Returns the records that the feed adds to the history, which has only what reached a device.
fn activity(session: &Session, latest: &Latest) -> Fields {
    let mut records: Vec<_> =
        latest.records.iter().rev().filter(|record| is_for_feed(record)).take(MAX_RECORDS).cloned().collect();
    records.reverse();
    let settings = session.policy.settings();
    for record in &mut records {
        // What the operator does to the gateway has its device among the arguments.
        let id = match text_of(record, "device") {
            "*" => record.get("args").and_then(|args| args["device"].as_str()).unwrap_or_default(),
            id => id,
        };
        let mut name = cards::name_in_feed(session, id, &session.shown_name(id));
        if let Some(device) = session.gateway.directory.handle(id) {
            device.secrets().hide_in_text(&mut name);
        }
        let room = settings.devices.room(id);
        record.extend(fields! { "device_name": name, "room": room });
    }
    // The page takes back what an earlier view has said of these calls: that they were sent, and had no answer.
    let ends = latest.records.iter().filter(|record| text_of(record, "outcome") != "sent");
    let ended_calls: Vec<_> = ends.filter_map(|record| record.get("call")).collect();
    fields! { "activity": records, "ended_calls": ended_calls, "activity_cursor": latest.place, "has_gap": latest.has_gap }
}

/// Returns true if a record tells something that neither the history nor another record does.
fn is_for_feed(record: &Fields) -> bool {
    let [owner, device, action, outcome] = ["owner", "device", "action", "outcome"].map(|key| text_of(record, key));
    if !audit::is_notable(owner, device, action, outcome) {
        return false;
    }
    let is_automatic = record.get("args").is_some_and(|args| args["automatic"].is_string());
    match outcome {
        // A device may have a `configure` or a `forget` of its own. Unlike a change of settings, a call takes time.
        "ok" => {
            let is_a_call = record.get("duration_ms").and_then(Value::as_f64).is_some_and(|millis| millis > 0.0);
            // The adapter's `add` and `forget` are recorded under their peripheral.
            !is_a_call || (matches!(action, "add" | "forget") && BleIds.is_peripheral(device))
        }
        "outcome-unknown" => false,
        "sent" => !is_automatic,
        // The call that needed a lease has a record of the same refusal.
        _ => action != common::OCCUPY || !is_automatic,
    }
}

fn text_of<'a>(record: &'a Fields, key: &str) -> &'a str {
    record.get(key).and_then(Value::as_str).unwrap_or_default()
}
