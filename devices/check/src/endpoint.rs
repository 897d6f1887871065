//! Reads the declaration of a media endpoint.

use bmahs_protocol::{Fields, common};
use serde_json::Value;

use crate::json::ReadFields;

pub fn is_output(endpoint: &Value) -> bool {
    endpoint.text("dir") == "output"
}

/// Returns the method that opens the endpoint's stream.
pub fn open_method(endpoint: &Value) -> &str {
    let default = if is_output(endpoint) { common::STREAM_START } else { common::STREAM_ACCEPT };
    endpoint.at("open").as_str().unwrap_or(default)
}

/// Returns the method that closes the endpoint's stream.
pub fn close_method(endpoint: &Value) -> &str {
    endpoint.at("close").as_str().unwrap_or(common::STREAM_STOP)
}

/// Returns true if `action` starts or stops the stream of the screen or of an endpoint.
///
/// Only the stage for that stream may call such a method.
pub fn is_stream_method(hello: &Fields, action: &str) -> bool {
    let mut methods =
        hello.list("endpoints").iter().flat_map(|endpoint| [open_method(endpoint), close_method(endpoint)]);
    matches!(action, common::UI_START | common::UI_STOP | common::STREAM_JOIN) || methods.any(|method| method == action)
}
