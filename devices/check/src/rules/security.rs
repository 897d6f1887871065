//! The declared security boundary.

use bmahs_protocol::{Dialect, Fields};
use serde_json::Value;

use crate::{
    json::{
        JsonType::{Text, Texts},
        ReadFields,
    },
    point::{NotPassed, TranscriptLine, ensure, points},
    probe::{Probe, PublicMessage},
};

points! {
    13 Must SECURITY "In the hello and in `describe`, give `security` a `scope`, `auth`, `deny` and `notes`, and from \
        1.1 on `occupancy`."
    13 Should TAGS "Say in `allow` what the device does, and in `deny` what it never does, such as `exec`."
    13 Must SAME_MODE "Give the same occupancy mode everywhere."
    13 Should MODE_AT_TOP "Repeat `occupancy` at the top level of announces, the hello and the common methods' results."
    20 Must CONFIRM_DECLARED "List only the device's own methods in `confirm`, with a `confirm_timeout` of 5 to 300 \
        seconds or none."
}

pub(super) fn judge(probe: &Probe, message: &PublicMessage) {
    let security = message.fields.at("security");
    let dialect = probe.dialect();
    let place = format!("`security` of {}", message.place);
    let transcript = [TranscriptLine::received(&security.to_string())];
    probe.judge(SECURITY, &transcript, || {
        let scopes: &[_] = if dialect < Dialect::V1_1 { &["lan", "wan", "local"] } else { &["lan", "wan"] };
        security.expect_one_of(&place, "scope", scopes)?;
        security.expect_one_of(&place, "auth", &["none", "token", "tls"])?;
        if dialect >= Dialect::V1_1 {
            security.expect_one_of(&place, "occupancy", &["last-wins", "exclusive"])?;
        }
        security.expect(&place, &[("deny", Texts), ("notes", Text)])
    });
    probe.judge(TAGS, &transcript, || {
        for key in ["allow", "deny"] {
            ensure!(!security.list(key).is_empty(), "`{key}` is missing or empty.");
        }
        Ok(())
    });
    probe.judge(CONFIRM_DECLARED, &transcript, || {
        if security.has("confirm") {
            security.expect(&place, &[("confirm", Texts)])?;
        }
        if security.list("confirm").is_empty() {
            return Err(NotPassed::not_applicable(super::confirmation::NO_CONFIRM));
        }
        for action in security.list("confirm").iter().filter_map(Value::as_str) {
            ensure!(probe.lists(action), "`confirm` names `{action}`, which is no method.");
        }
        let seconds = security.at("confirm_timeout");
        let is_valid = seconds.is_null() || seconds.as_f64().is_some_and(|seconds| (5.0..=300.0).contains(&seconds));
        ensure!(is_valid, "`confirm_timeout` is {seconds}.");
        Ok(())
    });
    judge_mode(probe, &message.place, &message.fields, &message.transcript);
}

pub(super) fn judge_mode(probe: &Probe, place: &str, fields: &Fields, transcript: &[TranscriptLine]) {
    if probe.dialect() < Dialect::V1_1 {
        probe.skip(&[SAME_MODE, MODE_AT_TOP], NotPassed::not_applicable("Before 1.1 there is only one mode."));
        return;
    }
    let mode = probe.hello.identity.occupancy.name();
    for given in [fields.at("occupancy"), fields.at("security").at("occupancy")] {
        if !given.is_null() {
            probe.judge(SAME_MODE, transcript, || {
                ensure!(given == mode, "The hello's mode is {mode}, but {place} says {given}.");
                Ok(())
            });
        }
    }
    // The specification demands it, but its own samples leave it out.
    probe.judge(MODE_AT_TOP, transcript, || fields.expect(place, &[("occupancy", Text)]));
}
