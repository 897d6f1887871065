//! One device as the page shows it.

use std::{sync::Arc, time::Duration};

use axum::{Json, response::Response};
use bmahs_device::{Progress, unix_time};
use bmahs_protocol::{Arg, Dialect, Fields, Hello, Kind, Operation, common, fields};
use serde_json::Value;

use super::{
    calls::{Of, answer},
    people::Operator,
};
use crate::{
    agent,
    registry::Entry,
    session::{Report, Session},
    text,
    tools::describe_entry,
};

/// Of those on a card. The rest are a click away.
const MAX_QUICK: usize = 4;
const MAX_TEXT: usize = 600;
/// A card acts on one touch, and its slider on each arrow key. So it offers no `factory_reset` and no `dispense`.
const EVERYDAY: [&str; 11] =
    ["on", "off", "toggle", "lock", "unlock", "open", "close", "stop", "play", "pause", "press"];
const SETTINGS: [&str; 6] = ["brightness", "level", "position", "target", "temperature", "volume"];

/// `lease` is its holder and the time left, if that is one of this gateway's owners.
pub(super) fn card(session: &Session, entry: &Entry, lease: Option<&(Arc<str>, Duration)>) -> Fields {
    let mut card = describe_entry(session, entry);
    card.shift_remove("tool_names");
    for (_, value) in card.iter_mut().filter(|(key, _)| *key != "id") {
        if let Value::String(words) = value {
            *words = text::plain(words).into_owned();
        }
    }
    let announced = entry.status.until.map(|until| until.saturating_sub(unix_time()));
    card.extend(fields! {
        "serial": entry.serial,
        "holder_is_viewer": entry.status.holder.as_deref().is_some_and(agent::is_viewer),
        "held_by": lease.map(|(owner, _)| owner),
        "time_left": lease.map(|(_, left)| left.as_secs()).or(announced),
    });
    let Some(hello) = &entry.hello else { return card };
    let reads = |name: &&str| {
        let is_plain = |op: &Operation| op.args.iter().all(|arg| !arg.required) && op.any_of.is_empty();
        offered(session, hello)
            .any(|op| op.name == *name && is_plain(op) && session.policy.is_read_only(hello.id(), op))
    };
    let quick = offered(session, hello).filter(|op| is_quick(op) && !session.policy.is_read_only(hello.id(), op));
    let reader = ["read", "status"].into_iter().find(reads);
    let mut more = fields! {
        "read_action": reader,
        "has_history": reads(&"history"),
        "has_screen": hello.operation(common::UI_START).is_some() && session.policy.offers(hello, common::UI_START),
        "quick": quick.take(MAX_QUICK).map(brief).collect::<Vec<_>>(),
        "units": units(hello),
    };
    entry.secrets().hide(&mut more);
    card.extend(more);
    card
}

/// Everything that a device's forms are made from.
pub(super) async fn operations(Operator { session, .. }: Operator, Json(of): Json<Of>) -> Response {
    let context = session.context(Progress::default());
    let listing = async {
        let peer = session.resolve(&of.device, &context).await?;
        let hello = peer.entry(|entry| entry.hello.clone())?;
        let show = |hello: &Hello, operation: &Operation| {
            let mut shown = operation.to_fields(Dialect::default());
            shown.extend(fields! {
                "read_only": session.policy.is_read_only(&peer.id, operation),
                "needs_approval": session.policy.needs_approval(&peer.id, &operation.name),
                "needs_confirmation": hello.security.confirmation(&operation.name).is_some(),
            });
            shown
        };
        let all = hello.iter().flat_map(|hello| offered(&session, hello).map(|operation| show(hello, operation)));
        let mut listed = fields! { "operations": all.collect::<Vec<_>>() };
        peer.secrets().hide(&mut listed);
        Ok(listed)
    };
    answer(Report::new("operations", listing.await))
}

/// A device's own operations, less those whose results are stream addresses, which nobody is shown.
fn offered<'a>(session: &'a Session, hello: &'a Hello) -> impl Iterator<Item = &'a Operation> {
    hello.operations.iter().filter(|Operation { name, .. }| {
        !common::contains(name)
            && !hello.is_stream_method(name)
            && !matches!(&**name, common::UI_START | common::UI_STOP)
            && session.policy.offers(hello, name)
    })
}

/// Whether it belongs on the card, as a button or a slider.
fn is_quick(Operation { name, args, any_of, .. }: &Operation) -> bool {
    let is_setting = |arg: &Arg| {
        let setting = if matches!(&**name, "set" | "move") { &arg.name } else { name.trim_start_matches("set_") };
        let is_range = matches!(arg.kind, Kind::Int | Kind::Number) && arg.min.is_some() && arg.max.is_some();
        SETTINGS.contains(&setting) && is_range && arg.choices.is_empty() && arg.name.len() <= MAX_TEXT
    };
    any_of.is_empty()
        && match &args.iter().filter(|arg| arg.required).collect::<Vec<_>>()[..] {
            [] => EVERYDAY.contains(&&**name),
            [only] => is_setting(only),
            _ => false,
        }
}

fn brief(Operation { name, description, args, .. }: &Operation) -> Fields {
    let arg = args.iter().find(|arg| arg.required).map(|Arg { name, kind, min, max, unit, .. }| {
        fields! { "name": name, "type": kind.name(), "min": min, "max": max, "unit": text::brief(unit, 20) }
    });
    fields! { "name": name, "description": text::brief(description, MAX_TEXT), "arg": arg }
}

/// Of what `status` returns, as pairs of a name and its unit.
fn units(hello: &Hello) -> Vec<[String; 2]> {
    let returned = hello.operation("status").into_iter().flat_map(|status| &status.returns);
    let pair = |field: &Arg| [text::brief(&field.name, 80), text::brief(&field.unit, 20)];
    returned.filter(|field| !field.unit.is_empty()).take(32).map(pair).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_card_offers_only_what_is_harmless_to_touch_or_repeat() {
        let ranged = |name: &str, arg: &str| Operation::new(name, "").arg(Arg::int(arg, "").range(0..=9));
        assert!(
            [Operation::new("off", ""), ranged("set_volume", "n"), ranged("move", "position")].iter().all(is_quick)
        );
        assert!(
            ![Operation::new("factory_reset", ""), ranged("dispense", "volume"), ranged("move", "steps")]
                .iter()
                .any(is_quick)
        );
    }
}
