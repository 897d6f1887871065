//! `state`, `busy` and `holder`, wherever the device has shown them.

use bmahs_protocol::{Dialect, Fields, common};

use crate::{
    exchange::Exchange,
    json::ReadFields,
    point::{CheckResult, NotPassed, TranscriptLine, ensure, points},
    probe::Probe,
};

points! {
    15 Must STATE_WORDS "Use `online` and `offline` as `state`, and `online`, `occupy`, `release` and `offline` as \
        `event` (before 1.1: `registered`, `managed`; `register`, `manage`)."
    15 Must BUSY "Make `busy` true exactly while the device is exclusively held or a stream is live."
    15 Must HOLDER "Show the holder in `who`, `info`, `describe` and the hello for as long as there is one."
    15 Should NO_EMPTY_HOLDER "Leave `holder` out when there is none."
    15 Must NO_REGISTER "From 1.1 on, take controls from an agent that has not called `register`."
}

/// Finds out whether somebody else is using the device, whom the check must not disturb.
pub(super) async fn look_for_other_users(probe: &Probe) {
    let who = probe.query(common::WHO).await;
    let status = who.result().unwrap_or(&probe.raw_hello.fields);
    let holder = status.text("holder");
    probe.leases.lock().why_off_limits = if probe.hello.is_exclusive() && !holder.is_empty() && !probe.is_ours(holder) {
        Some(format!("The agent {holder:?} holds the device."))
    } else if !status.list("streams").is_empty() {
        Some("Another agent has a stream open.".into())
    } else {
        None
    };
    if probe.dialect() < Dialect::V1_1 {
        probe.skip(&[NO_REGISTER], NotPassed::not_applicable("`register` belongs to this dialect."));
    }
}

/// Judges the first control or `occupy` of an agent.
pub(super) fn judge_no_register(probe: &Probe, first: &Exchange) {
    if probe.dialect() >= Dialect::V1_1 {
        probe.judge(NO_REGISTER, &first.transcript, || {
            let is_barred = first.is_refused_as(&["bad-state", "unauthorized"]);
            ensure!(!(is_barred && probe.lists(common::REGISTER)), "It lists `register`, and refused a new agent.");
            first.result_or_skip().map(drop)
        });
    }
}

/// Asks for the holder in every way there is. The answers are kept, so this also shows what leaks meanwhile.
pub(super) async fn expect_holder(probe: &Probe, holder: Option<&str>) {
    let expect_shown = |place: &str, fields: &Fields| -> CheckResult {
        let shown = fields.text("holder");
        let expected = holder.unwrap_or_default();
        ensure!(shown == expected, "In {place}, the holder is {shown:?} instead of {expected:?}.");
        Ok(())
    };
    for action in super::description::QUERIES.into_iter().filter(|action| probe.lists(action)) {
        let exchange = probe.query(action).await;
        probe.judge(HOLDER, &exchange.transcript, || expect_shown(&exchange.name(), exchange.result_or_skip()?));
    }
    if let Some(hello) = probe.require(&[HOLDER], probe.reconnect().await) {
        probe.judge(HOLDER, &hello.transcript, || expect_shown(&hello.place, &hello.fields));
    }
}

pub fn review(probe: &Probe) {
    let mut has_seen_busy = false;
    for message in &probe.history.lock().public_messages {
        judge(probe, &message.place, &message.fields, &message.transcript);
        has_seen_busy |= is_in_use(probe, &message.fields);
    }
    if let Some(listener) = &probe.listener {
        listener.read(|log| {
            for announce in log.announces() {
                judge(probe, "an announce", &announce.fields, announce.transcript());
            }
        });
    }
    if !has_seen_busy && (probe.hello.is_exclusive() || !probe.endpoints().is_empty()) {
        probe.skip(&[BUSY], NotPassed::untested("It was seen only while it was neither held nor streaming."));
    }
}

fn judge(probe: &Probe, place: &str, fields: &Fields, transcript: &[TranscriptLine]) {
    let vocabulary: [(&str, &[&str]); 2] = if probe.dialect() < Dialect::V1_1 {
        [("state", &["registered", "managed", "offline"]), ("event", &["register", "manage", "release", "offline"])]
    } else {
        [("state", &["online", "offline"]), ("event", &["online", "occupy", "release", "offline"])]
    };
    for (key, words) in vocabulary {
        if fields.has(key) {
            probe.judge(STATE_WORDS, transcript, || fields.expect_one_of(place, key, words));
        }
    }
    probe.judge(NO_EMPTY_HOLDER, transcript, || {
        let is_empty = fields.contains_key("holder") && fields.text("holder").is_empty();
        ensure!(!is_empty, "In {place}, `holder` is {}.", fields.at("holder"));
        Ok(())
    });
    if let Some(busy) = fields.at("busy").as_bool() {
        probe.judge(BUSY, transcript, || {
            if is_in_use(probe, fields) {
                ensure!(busy, "In {place}, `busy` is false while the device is held or streaming.");
            } else {
                // Not every message lists the streams.
                let may_stream = !probe.endpoints().is_empty() && !fields.has("streams");
                ensure!(!busy || may_stream, "In {place}, `busy` is true with no exclusive holder and no stream.");
            }
            Ok(())
        });
    }
}

/// Returns true if a message shows an exclusive holder or a stream, either of which makes the device busy.
fn is_in_use(probe: &Probe, fields: &Fields) -> bool {
    let is_held = probe.hello.is_exclusive() && !fields.text("holder").is_empty();
    is_held || !fields.list("streams").is_empty()
}
