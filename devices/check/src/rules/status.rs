//! `state`, `busy` and `holder`, wherever the device has shown them.

use bmahs_protocol::{Dialect, Fields, common};

use crate::{
    answer::Answer,
    point::{Judged, Miss, Said, ensure, points},
    probe::Probe,
    shape::Read,
};

points! {
    15 Must STATE_WORDS "Use `online` and `offline` as `state`, and `online`, `occupy`, `release` and `offline` as \
        `event` (before 1.1: `registered`, `managed`; `register`, `manage`)."
    15 Must BUSY "Make `busy` true exactly while the device is exclusively held or a stream is live."
    15 Must HOLDER "Show the holder in `who`, `info`, `describe` and the hello for as long as there is one."
    15 Should NO_EMPTY_HOLDER "Leave `holder` out when there is none."
    15 Must NO_REGISTER "From 1.1 on, take controls from an agent that has not called `register`."
}

/// Notes whether somebody else is using the device, whom the check must not disturb.
pub(super) async fn note_use(probe: &Probe) {
    let who = probe.query(common::WHO).await;
    let who = who.result().unwrap_or(&probe.greeting.fields);
    let holder = Some(who.text("holder")).filter(|holder| probe.hello.is_exclusive() && !holder.is_empty());
    probe.leases.lock().in_use = match holder.filter(|holder| !probe.is_ours(holder)) {
        Some(holder) => Some(format!("The agent {holder:?} holds the device.")),
        None => (!who.list("streams").is_empty()).then(|| "Another agent has a stream open.".into()),
    };
    if probe.dialect() < Dialect::V1_1 {
        probe.skip(&[NO_REGISTER], Miss::exempt("`register` belongs to this dialect."));
    }
}

/// Judges the first control or `occupy` of an agent.
pub(super) fn judge_unregistered(probe: &Probe, first: &Answer) {
    if probe.dialect() >= Dialect::V1_1 {
        probe.judge(NO_REGISTER, &first.said, || {
            let is_barred = first.code().is_some_and(|code| matches!(&*code, "bad-state" | "unauthorized"));
            ensure!(!(is_barred && probe.lists(common::REGISTER)), "It lists `register`, and refused a new agent.");
            first.granted().map(drop)
        });
    }
}

/// Asks every way there is who the holder is. Each answer is kept, so this also shows what leaks meanwhile.
pub(super) async fn expect_holder(probe: &Probe, holder: Option<&str>) {
    let is_shown = |place: &str, fields: &Fields| -> Judged {
        let (shown, right) = (fields.text("holder"), holder.unwrap_or_default());
        ensure!(shown == right, "In {place}, the holder is {shown:?} instead of {right:?}.");
        Ok(())
    };
    for action in super::description::QUERIES.into_iter().filter(|action| probe.lists(action)) {
        let answer = probe.query(action).await;
        probe.judge(HOLDER, &answer.said, || is_shown(&answer.name(), answer.granted()?));
    }
    if let Some(hello) = probe.given(&[HOLDER], probe.reconnect().await) {
        probe.judge(HOLDER, &hello.said, || is_shown(&hello.place, &hello.fields));
    }
}

pub fn review(probe: &Probe) {
    let mut has_seen_busy = false;
    for shown in &probe.history.lock().shown {
        has_seen_busy |= judge(probe, &shown.place, &shown.fields, &shown.said);
    }
    if let Some(air) = &probe.air {
        air.read(|log| {
            for heard in log.heard.iter().filter(|heard| heard.is("announce")) {
                judge(probe, "an announce", &heard.fields, heard.evidence());
            }
        });
    }
    if !has_seen_busy && (probe.hello.is_exclusive() || !probe.endpoints().is_empty()) {
        probe.skip(&[BUSY], Miss::unseen("It was seen only while it was neither held nor streaming."));
    }
}

/// Says whether it had reason to be busy.
fn judge(probe: &Probe, place: &str, fields: &Fields, said: &[Said]) -> bool {
    let (states, events): (&[_], &[_]) = match probe.dialect() < Dialect::V1_1 {
        true => (&["registered", "managed", "offline"], &["register", "manage", "release", "offline"]),
        false => (&["online", "offline"], &["online", "occupy", "release", "offline"]),
    };
    for (key, words) in [("state", states), ("event", events)].into_iter().filter(|(key, _)| fields.has(key)) {
        probe.judge(STATE_WORDS, said, || fields.expect_one_of(place, key, words));
    }
    let has_holder = !fields.text("holder").is_empty();
    probe.judge(NO_EMPTY_HOLDER, said, || {
        ensure!(has_holder || !fields.contains_key("holder"), "In {place}, `holder` is {}.", fields.at("holder"));
        Ok(())
    });
    let is_due = (has_holder && probe.hello.is_exclusive()) || !fields.list("streams").is_empty();
    if let Some(busy) = fields.at("busy").as_bool() {
        // Not every message lists the streams.
        let may_stream = !probe.endpoints().is_empty() && !fields.has("streams");
        probe.judge(BUSY, said, || {
            ensure!(busy || !is_due, "In {place}, `busy` is false while the device is held or streaming.");
            ensure!(
                !busy || is_due || may_stream,
                "In {place}, `busy` is true with no exclusive holder and no stream."
            );
            Ok(())
        });
    }
    is_due
}
