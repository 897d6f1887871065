//! Everything that the page shows at once. It holds one page of devices, so its size does not grow with their number.

use std::{
    collections::{BTreeMap, HashSet},
    sync::Arc,
    time::Duration,
};

use axum::Json;
use bmahs_device::Progress;
use bmahs_gateway::{
    Gateway, agent,
    audit::Place,
    journal::Happening,
    look::Look,
    registry::Entry,
    session::Session,
    wait::{self, EventFilter},
};
use bmahs_protocol::{Fields, fields};
use serde::Deserialize;
use serde_json::Value;

use super::{ConsoleState, cards::card, logins::Operator};
use crate::{ble_ids::ADAPTER, tools::DeviceFilter};

const PAGE_SIZE: usize = 60;
const MAX_TYPES: usize = 100;
const MAX_TYPE_NAME: usize = 80;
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
    query: String,
    #[serde(rename = "type")]
    kind: String,
    offset: usize,
    /// These devices are on the page now. They keep their places, so that no card moves under a finger.
    shown: Vec<String>,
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
    view.extend(activity(gateway, request.activity_cursor).await);
    if !request.is_hidden {
        look(&operator.viewer, &request, &view);
    }
    view.extend(devices(gateway, session, &request));
    view.extend(fields! {
        "gateway": gateway.config.agent_id,
        "you": session.owner,
        "host": bmahs_gateway::config::host_name(),
        "is_demo": gateway.config.real_state.is_some(),
        "paused": gateway.pause.is_on(),
        "approvals": console.approvals.list(),
    });
    Json(view)
}

/// Has the stale devices read that the person can see. A later view shows what they answer.
fn look(viewer: &Session, request: &ViewRequest, view: &Fields) {
    // A call in the audit trail may be another gateway's, of which our store knows nothing.
    let records = view.get("activity").and_then(Value::as_array).into_iter().flatten();
    let is_new_call = |record: &&Value| request.activity_cursor.is_some() && record.get("owner_is_viewer").is_none();
    let called: HashSet<_> = records.filter(is_new_call).filter_map(|record| record["device"].as_str()).collect();
    let asked_max_age = request.max_age_ms.map(Duration::from_millis);
    let max_age = |id: &str, usual| if called.contains(id) { Duration::ZERO } else { asked_max_age.unwrap_or(usual) };

    for id in request.in_sight.iter().take(PAGE_SIZE) {
        Look::new(viewer, max_age(id, CARD_MAX_AGE)).refresh_in_background(id);
    }
    if let Some(open) = request.open.as_deref().and_then(|id| viewer.gateway.directory.handle(id)) {
        let id = open.id;
        Look::new(viewer, max_age(&id, OPEN_MAX_AGE)).refresh_in_background(&id);
        Look::new(viewer, asked_max_age.unwrap_or(WAKING_MAX_AGE)).naming(id.clone()).refresh_in_background(&id);
    }
}

async fn events(session: &Arc<Session>, request: &ViewRequest) -> Fields {
    let wanted = EventFilter { kinds: vec![Happening::Reported, Happening::Readings], ..EventFilter::default() };
    let timeout = Duration::from_millis(request.wait_ms).min(MAX_WAIT);
    let context = session.context(Progress::default());
    match wait::events(session, &wanted, request.cursor.as_deref(), timeout, &context).await {
        Ok(page) => fields! { "events": page.events, "cursor": page.cursor },
        Err(_) => fields! { "events": [], "cursor": Value::Null },
    }
}

async fn activity(gateway: &Gateway, cursor: Option<Place>) -> Fields {
    let Some(audit) = &gateway.directory.audit else {
        return fields! { "activity": [], "no_activity": "The audit trail is turned off." };
    };
    let mut latest = match audit.latest(cursor.unwrap_or_default()).await {
        Ok(latest) => latest,
        Err(error) => {
            return fields! { "activity": [], "no_activity": format!("The audit trail cannot be read: {error}.") };
        }
    };
    for record in &mut latest.records {
        if record.get("owner").and_then(Value::as_str).is_some_and(agent::is_viewer) {
            record.insert("owner_is_viewer".into(), true.into());
        }
    }
    fields! { "activity": latest.records, "activity_cursor": latest.place, "has_gap": latest.has_gap }
}

fn devices(gateway: &Gateway, session: &Session, request: &ViewRequest) -> Fields {
    let leases = gateway.leases.holders();
    let registry = gateway.registry();
    let find = |id: &str| registry.get(id).filter(|entry| entry.is_visible() && session.sees(entry));
    let card_of = |entry: &Entry| card(session, entry, leases.get(entry.id()));

    let mut matching = DeviceFilter::new(&request.kind, &request.query).apply(session, &registry);
    matching.retain(|entry| has_card(entry));
    let total = matching.len();

    // The cards that are shown come first, and the next matches fill what is left of the page.
    let shown = &request.shown[..request.shown.len().min(PAGE_SIZE)];
    let mut page: Vec<_> = shown.iter().filter_map(|id| find(id)).collect();
    let shown_ids: HashSet<_> = shown.iter().map(String::as_str).collect();
    if shown_ids.len() < PAGE_SIZE {
        sort_for_display(session, &mut matching);
        let others = matching.into_iter().skip(request.offset).filter(|entry| !shown_ids.contains(&**entry.id()));
        page.extend(others.take(PAGE_SIZE - shown_ids.len()));
    }

    let mut type_counts = BTreeMap::<_, usize>::new();
    for entry in session.visible(&registry) {
        if has_card(entry) {
            *type_counts.entry(&entry.identity().kind).or_default() += 1;
        }
    }
    let known: usize = type_counts.values().sum();
    let types: Vec<_> =
        type_counts.into_iter().filter(|(kind, _)| kind.len() <= MAX_TYPE_NAME).take(MAX_TYPES).collect();
    fields! {
        "devices": page.into_iter().map(card_of).collect::<Vec<_>>(),
        "open": request.open.as_deref().and_then(find).map(card_of),
        "total": total,
        "known": known,
        "page": PAGE_SIZE,
        "types": types,
        "has_bluetooth": find(ADAPTER).is_some(),
    }
}

/// Returns false for the Bluetooth adapter, which the page shows as its list of what is nearby.
fn has_card(entry: &Entry) -> bool {
    &**entry.id() != ADAPTER
}

/// Puts devices whose hellos have been read first. Then come those that are pinned, and then the rank and name decide.
fn sort_for_display(session: &Session, entries: &mut [&Entry]) {
    let settings = session.policy.settings();
    entries.sort_by_cached_key(|&entry| {
        let is_pinned = settings.devices.get(entry.id()).is_some_and(|table| table.pinned);
        (entry.hello.is_none(), !is_pinned, entry.listing.rank, settings.devices.shown_name(entry.identity()))
    });
}
