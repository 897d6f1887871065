//! How media endpoints and their formats are declared.

use std::collections::HashSet;

use bmahs_protocol::{Dialect, common};
use serde_json::Value;

use crate::{
    endpoint::{close_method, is_output, open_method},
    json::{
        JsonType::{Bool, Text, Unsigned},
        ReadFields,
    },
    point::{CheckResult, NotPassed, TranscriptLine, ensure, points},
    probe::{Probe, PublicMessage},
};

points! {
    22 Must ENDPOINTS "Give each endpoint an `id` of its own, a `description`, a `kind`, `media`, and `dir` and \
        `access`: output and provide, or input and consume. Show the same in `describe`."
    22 Must STREAM_METHODS "List each endpoint's methods for opening and closing, and put the former in `capabilities`."
    22 Should JOIN "With an input, offer `stream.join`."
}

pub(super) fn has_endpoints(probe: &Probe) -> CheckResult {
    if probe.endpoints().is_empty() { Err(NotPassed::not_applicable("The device has no endpoints.")) } else { Ok(()) }
}

/// Returns the types in the endpoint's `media`, which is one type or an array of them.
pub(super) fn media_types(endpoint: &Value) -> Vec<&str> {
    endpoint.list("media").iter().chain([endpoint.at("media")]).filter_map(Value::as_str).collect()
}

pub(super) fn judge(probe: &Probe) {
    if let Err(why) = has_endpoints(probe) {
        return probe.skip(POINTS, why);
    }
    let mut ids = HashSet::new();
    for endpoint in probe.endpoints() {
        let id = endpoint.text("id");
        let place = format!("the endpoint `{id}`");
        let transcript = [TranscriptLine::received(&endpoint.to_string())];
        probe.judge(ENDPOINTS, &transcript, || {
            let mut wanted = vec![("id", Text), ("description", Text)];
            for (key, json_type) in [("max_sessions", Unsigned), ("preempt", Bool), ("close_on_release", Bool)] {
                if endpoint.has(key) {
                    wanted.push((key, json_type));
                }
            }
            endpoint.expect(&place, &wanted)?;
            ensure!(ids.insert(id), "Two endpoints have the id `{id}`.");
            endpoint.expect_one_of(&place, "dir", &["output", "input"])?;
            endpoint.expect_one_of(&place, "access", &[if is_output(endpoint) { "provide" } else { "consume" }])?;
            endpoint.expect_one_of(&place, "kind", &["audio", "video", "frame", "byte"])?;
            let types = media_types(endpoint);
            let are_media_types = !types.is_empty() && types.iter().all(|name| name.contains('/'));
            ensure!(are_media_types, "In {place}, `media` is no media type.");
            Ok(())
        });
        probe.judge(STREAM_METHODS, &transcript, || {
            let open = open_method(endpoint);
            for action in [open, close_method(endpoint)] {
                ensure!(probe.lists(action), "`{action}`, which {place} needs, is not listed.");
            }
            ensure!(probe.raw_hello.fields.lists("capabilities", open), "`capabilities` lacks `{open}`.");
            Ok(())
        });
        probe.judge(JOIN, &transcript, || {
            if is_output(endpoint) || probe.dialect() < Dialect::V1_2 {
                return Err(NotPassed::not_applicable("It has no input, or its dialect has no `stream.join`."));
            }
            ensure!(probe.lists(common::STREAM_JOIN), "It has an input, but no `stream.join`.");
            Ok(())
        });
    }
}

pub(super) fn judge_described(probe: &Probe, described: &PublicMessage) {
    if has_endpoints(probe).is_ok() {
        probe.judge(ENDPOINTS, &described.transcript, || {
            ensure!(described.fields.list("endpoints") == probe.endpoints(), "`describe` has other endpoints.");
            Ok(())
        });
    }
}

pub(super) fn expect_format(endpoint: &Value, format: &Value) -> CheckResult {
    const PLACE: &str = "`format`";
    format.expect_one_of(PLACE, "mode", &["raw", "framed"])?;
    format.expect_one_of(PLACE, "media", &media_types(endpoint))?;
    let name = format.text("media").to_ascii_lowercase();
    let is_pcm = name == "audio/pcm" || name.strip_prefix("audio/l").is_some_and(|bits| bits.parse::<u8>().is_ok());
    if endpoint.text("kind") == "audio" {
        let mut wanted = vec![("sample_rate", Unsigned), ("channels", Unsigned)];
        // A compressed format has no sample size.
        if is_pcm {
            wanted.extend([("bits", Unsigned), ("signed", Bool)]);
        }
        format.expect(PLACE, &wanted)?;
    }
    if is_pcm && format.at("bits").as_u64().is_some_and(|bits| bits > 8) {
        format.expect_one_of(PLACE, "endian", &["le", "be"])?;
    }
    Ok(())
}
