//! Everything that the page shows at once. It holds one page of devices, so its size does not grow with their number.

use std::{
    collections::{BTreeMap, HashSet},
    time::Duration,
};

use axum::Json;
use bmahs_device::Progress;
use bmahs_protocol::{Fields, fields};
use serde::Deserialize;
use serde_json::Value;

use super::{Console, Shared, cards::card, people::Operator};
use crate::{
    agent,
    audit::Place,
    ble_ids::ADAPTER,
    journal::Happening,
    registry::Entry,
    session::Session,
    tools::Filter,
    wait::{self, Wanted},
};

const PAGE: usize = 60;
const MAX_TYPES: usize = 100;
const MAX_WAIT: Duration = Duration::from_secs(5);

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(super) struct Looking {
    query: String,
    #[serde(rename = "type")]
    kind: String,
    offset: usize,
    /// The devices on the page now. They keep their places, so that no card moves under a finger.
    shown: Vec<String>,
    /// The device whose details are open.
    open: Option<String>,
    /// Where the last view's events and activity ended.
    cursor: Option<String>,
    activity_cursor: Option<Place>,
    /// How long to wait for an event first.
    wait_ms: u64,
}

pub(super) async fn view(console: Shared, operator: Operator, Json(looking): Json<Looking>) -> Json<Fields> {
    let (session, gateway) = (&operator.session, &console.gateway);
    let wanted = Wanted { kinds: vec![Happening::Reported, Happening::Readings], ..Wanted::default() };
    let (patience, context) =
        (Duration::from_millis(looking.wait_ms).min(MAX_WAIT), session.context(Progress::default()));
    let events = wait::events(session, &wanted, looking.cursor.as_deref(), patience, &context).await;
    let (events, cursor) = events.map(|page| (page.events, page.cursor)).ok().unzip();

    let mut view = fields! { "ok": true, "events": events.unwrap_or_default(), "cursor": cursor };
    view.extend(activity(&console, looking.activity_cursor).await);
    view.extend(devices(session, &looking));
    view.extend(fields! {
        "gateway": gateway.config.agent_id,
        "you": session.owner,
        "host": crate::config::host_name(),
        "is_demo": gateway.config.real_state.is_some(),
        "paused": gateway.pause.is_on(),
        "approvals": console.desk.look(),
    });
    Json(view)
}

async fn activity(console: &Console, place: Option<Place>) -> Fields {
    let Some(audit) = &console.gateway.directory.audit else {
        return fields! { "activity": [], "no_activity": "The audit trail is turned off." };
    };
    match audit.latest(place.unwrap_or_default()).await {
        Ok(mut latest) => {
            for record in &mut latest.records {
                if record.get("owner").and_then(Value::as_str).is_some_and(agent::is_viewer) {
                    record.insert("owner_is_viewer".into(), true.into());
                }
            }
            fields! { "activity": latest.records, "activity_cursor": latest.place, "has_gap": latest.has_gap }
        }
        Err(error) => fields! { "activity": [], "no_activity": format!("The audit trail cannot be read: {error}.") },
    }
}

fn devices(session: &Session, looking: &Looking) -> Fields {
    let leases = session.gateway.leases.holders();
    let (registry, settings) = (session.gateway.registry(), session.policy.settings());
    let find = |id: &String| registry.get(id).filter(|entry| entry.is_visible() && session.sees(entry));
    let is_card = |entry: &&Entry| &**entry.id() != ADAPTER;

    let shown: HashSet<_> = looking.shown.iter().take(PAGE).map(String::as_str).collect();
    let mut matching = Filter::new(&looking.kind, &looking.query).apply(session, &registry);
    matching.retain(is_card);
    let total = matching.len();
    if shown.len() < PAGE {
        let is_pinned = |entry: &Entry| settings.devices.get(entry.id()).is_some_and(|table| table.pinned);
        matching.sort_by_cached_key(|entry| {
            (entry.hello.is_none(), !is_pinned(entry), entry.listing.rank, entry.identity().name.as_str())
        });
    }
    let newcomers = matching.into_iter().skip(looking.offset).filter(|entry| !shown.contains(&**entry.id()));
    let page = looking.shown.iter().take(PAGE).filter_map(find).chain(newcomers.take(PAGE - shown.len()));
    let card = |entry: &Entry| card(session, entry, leases.get(entry.id()));

    let mut types = BTreeMap::<_, usize>::new();
    session.visible(&registry).filter(is_card).for_each(|entry| *types.entry(&entry.identity().kind).or_default() += 1);
    fields! {
        "devices": page.map(card).collect::<Vec<_>>(),
        "open": looking.open.as_ref().and_then(find).map(card),
        "total": total,
        "known": types.values().sum::<usize>(),
        "page": PAGE,
        "types": types.into_iter().filter(|(kind, _)| kind.len() <= 80).take(MAX_TYPES).collect::<Vec<_>>(),
        "has_bluetooth": find(&ADAPTER.into()).is_some(),
    }
}
