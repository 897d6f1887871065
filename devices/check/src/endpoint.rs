//! Reads the declaration of a media endpoint.

use bmahs_protocol::{Fields, common};
use serde_json::Value;

use crate::shape::Read;

pub fn is_output(endpoint: &Value) -> bool {
    endpoint.text("dir") == "output"
}

/// Returns the method that opens its stream.
pub fn open(endpoint: &Value) -> &str {
    endpoint.at("open").as_str().unwrap_or(if is_output(endpoint) {
        common::STREAM_START
    } else {
        common::STREAM_ACCEPT
    })
}

/// Returns the method that closes its stream.
pub fn close(endpoint: &Value) -> &str {
    endpoint.at("close").as_str().unwrap_or(common::STREAM_STOP)
}

/// Whether `action` starts or stops the screen's stream or an endpoint's, so that its own stage has to call it.
pub fn opens_a_stream(hello: &Fields, action: &str) -> bool {
    let mut methods = hello.list("endpoints").iter().flat_map(|endpoint| [open(endpoint), close(endpoint)]);
    matches!(action, common::UI_START | common::UI_STOP | common::STREAM_JOIN) || methods.any(|method| method == action)
}
