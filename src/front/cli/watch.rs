//! `discover --watch`: each event as it happens.

use std::collections::HashSet;

use bmahs_device::unix_time;
use bmahs_protocol::{Fields, fields};
use serde_json::Value;

use super::{discover::cell, output};
use crate::{journal::Happening, session::Session, text, tools::Filter};

pub(super) async fn follow(session: &Session, filter: &Filter, json: bool) {
    let (gateway, mut cursor, mut wanted) = (&session.gateway, 0, HashSet::new());
    loop {
        gateway.until(|| (gateway.registry().journal.end() > cursor).then_some(())).await;
        let registry = gateway.registry();
        let (missed, records) = registry.journal.after(cursor);
        let mut lines: Vec<_> =
            (missed > 0).then(|| fields! { "event": "missed", "count": missed }).into_iter().collect();
        for record in records {
            // A departure no longer has a type to filter by.
            let kind = record.fields.get("type").and_then(Value::as_str).unwrap_or_default();
            let is_wanted = match record.event {
                Happening::Arrived => filter.admits_kind(kind) && wanted.insert(record.device.clone()),
                Happening::Left => wanted.remove(&record.device),
                _ => wanted.contains(&record.device),
            };
            if is_wanted {
                let mut line = fields! { "event": record.event.name(), "device": record.device, "time": unix_time() };
                line.extend(record.fields.clone());
                lines.push(line);
            }
        }
        cursor = registry.journal.end();
        drop(registry);
        if !lines.iter().all(|line| print(line, json)) {
            return;
        }
    }
}

pub(super) fn print(event: &Fields, json: bool) -> bool {
    output::line(if json { text::json(event, false) } else { prose(event) })
}

fn prose(line: &Fields) -> String {
    let details = line.keys().filter(|key| !matches!(key.as_str(), "event" | "device" | "time"));
    let details: Vec<_> = details.map(|key| format!("{key}={}", cell(line, key))).collect();
    text::brief(&format!("{:<9} {}  {}", cell(line, "event"), cell(line, "device"), details.join("  ")), 600)
}
