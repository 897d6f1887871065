//! How media endpoints and their formats are declared.

use std::collections::HashSet;

use bmahs_protocol::{Dialect, common};
use serde_json::Value;

use crate::{
    endpoint::{close, is_output, open},
    point::{Judged, Miss, Said, ensure, points},
    probe::{Probe, Shown},
    shape::{Read, Shape::*},
};

points! {
    22 Must ENDPOINTS "Give each endpoint an `id` of its own, a `description`, a `kind`, `media`, and `dir` and \
        `access`: output and provide, or input and consume. Show the same in `describe`."
    22 Must STREAM_METHODS "List each endpoint's methods for opening and closing, and put the former in `capabilities`."
    22 Should JOIN "With an input, offer `stream.join`."
}

pub(super) fn has_endpoints(probe: &Probe) -> Judged {
    if probe.endpoints().is_empty() { Err(Miss::exempt("The device has no endpoints.")) } else { Ok(()) }
}

/// One type, or an array of them.
pub(super) fn media(endpoint: &Value) -> Vec<&str> {
    endpoint.list("media").iter().chain([endpoint.at("media")]).filter_map(Value::as_str).collect()
}

pub(super) fn judge(probe: &Probe) {
    let Some(()) = probe.given(POINTS, has_endpoints(probe)) else { return };
    let mut ids = HashSet::new();
    for endpoint in probe.endpoints() {
        let (id, said) = (endpoint.text("id"), [Said::received(&endpoint.to_string())]);
        let place = format!("the endpoint `{id}`");
        probe.judge(ENDPOINTS, &said, || {
            let optional = [("max_sessions", Whole), ("preempt", Flag), ("close_on_release", Flag)];
            let wanted = [("id", Text), ("description", Text)].into_iter();
            endpoint.expect(
                &place,
                &Vec::from_iter(wanted.chain(optional.into_iter().filter(|(key, _)| endpoint.has(key)))),
            )?;
            ensure!(ids.insert(id), "Two endpoints have the id `{id}`.");
            endpoint.expect_one_of(&place, "dir", &["output", "input"])?;
            endpoint.expect_one_of(&place, "access", &[if is_output(endpoint) { "provide" } else { "consume" }])?;
            endpoint.expect_one_of(&place, "kind", &["audio", "video", "frame", "byte"])?;
            let types = media(endpoint);
            ensure!(
                !types.is_empty() && types.iter().all(|name| name.contains('/')),
                "In {place}, `media` is no media type."
            );
            Ok(())
        });
        probe.judge(STREAM_METHODS, &said, || {
            for action in [open(endpoint), close(endpoint)] {
                ensure!(probe.lists(action), "`{action}`, which {place} needs, is not listed.");
            }
            ensure!(
                probe.greeting.fields.lists("capabilities", open(endpoint)),
                "`capabilities` lacks `{}`.",
                open(endpoint)
            );
            Ok(())
        });
        probe.judge(JOIN, &said, || {
            if is_output(endpoint) || probe.dialect() < Dialect::V1_2 {
                return Err(Miss::exempt("It has no input, or its dialect has no `stream.join`."));
            }
            ensure!(probe.lists(common::STREAM_JOIN), "It has an input, but no `stream.join`.");
            Ok(())
        });
    }
}

pub(super) fn judge_described(probe: &Probe, described: &Shown) {
    if has_endpoints(probe).is_ok() {
        probe.judge(ENDPOINTS, &described.said, || {
            ensure!(described.fields.list("endpoints") == probe.endpoints(), "`describe` has other endpoints.");
            Ok(())
        });
    }
}

pub(super) fn expect_format(endpoint: &Value, format: &Value) -> Judged {
    const PLACE: &str = "`format`";
    format.expect_one_of(PLACE, "mode", &["raw", "framed"])?;
    format.expect_one_of(PLACE, "media", &media(endpoint))?;
    let name = format.text("media").to_ascii_lowercase();
    // A compressed format has no sample size.
    let is_pcm = name == "audio/pcm" || name.strip_prefix("audio/l").is_some_and(|bits| bits.parse::<u8>().is_ok());
    let wanted = [("sample_rate", Whole), ("channels", Whole), ("bits", Whole), ("signed", Flag)];
    if endpoint.text("kind") == "audio" {
        format.expect(PLACE, &wanted[..if is_pcm { 4 } else { 2 }])?;
    }
    if is_pcm && format.at("bits").as_u64().is_some_and(|bits| bits > 8) {
        format.expect_one_of(PLACE, "endian", &["le", "be"])?;
    }
    Ok(())
}
