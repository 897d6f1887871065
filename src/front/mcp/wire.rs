//! A client's messages as JSON, before rmcp sees them.

use rmcp::model::{CallToolRequest, ClientJsonRpcMessage, ClientRequest, ErrorCode, JsonRpcMessage, RequestId};
use serde::Deserialize;
use serde_json::{Value, json};

pub const CANCELLED: &str = "notifications/cancelled";
/// A client of the local socket ends its input with this notification, since a named pipe cannot be half closed.
pub const LEAVE: &str = "bmahs/leave";
pub const LISTEN: &str = "subscriptions/listen";
/// A question that is put in the middle of a call has this key in its `_meta`. Under it `request` is the call's id, and
/// `unsent` is true if the call has done nothing, and will do nothing until the question is answered.
pub const ASKER_KEY: &str = "bmahs/asker";
/// These members of `params` have to be objects.
const OBJECT_PARAMS: [&str; 3] = ["arguments", "capabilities", "_meta"];

/// Rewrites the ways in which clients spell "nothing" into the way that MCP does. Returns true if it changed anything.
///
/// Go and Java write null for what was not given, and PHP and Lua cannot tell an empty object from an empty array.
pub fn normalize(message: &mut Value) -> bool {
    let Some(given) = message.get_mut("params") else { return false };
    let Value::Object(params) = given else { return empty_to_object(given) };
    let mut is_changed = false;
    params.retain(|name, value| {
        if value.is_null() {
            is_changed = true;
            return false;
        }
        if OBJECT_PARAMS.contains(&name.as_str()) {
            is_changed |= empty_to_object(value);
        }
        true
    });
    is_changed
}

/// Reads a request, or returns the error that answers it.
pub fn read_request(mut message: Value) -> Result<(RequestId, ClientRequest), Value> {
    if let Some(call) = take_tool_call(&mut message) {
        return Ok(call);
    }
    match ClientJsonRpcMessage::deserialize(&message) {
        Ok(JsonRpcMessage::Request(request)) => Ok((request.id, request.request)),
        _ => Err(invalid_request(&message)),
    }
}

/// Returns the id of the request that this message cancels, if it is a cancellation.
pub fn cancelled_id(message: &Value) -> Option<&Value> {
    if message["method"] == CANCELLED { message["params"].get("requestId") } else { None }
}

/// Returns the id with which to answer a message. It is null if the message has none that JSON-RPC allows.
pub fn id_of(message: &Value) -> Value {
    match &message["id"] {
        id @ (Value::String(_) | Value::Number(_)) => id.clone(),
        _ => Value::Null,
    }
}

pub fn error(id: &Value, code: ErrorCode, message: &str) -> Value {
    json!({ "jsonrpc": "2.0", "id": id, "error": { "code": code, "message": message } })
}

pub fn invalid_request(message: &Value) -> Value {
    let why = r#"A request has "jsonrpc": "2.0", a string or integer `id`, a `method`, and an object as `params`."#;
    error(&id_of(message), ErrorCode::INVALID_REQUEST, why)
}

/// Returns the error for a request whose id is that of an unfinished one. Their replies could not be told apart.
pub fn id_in_use(id: &Value) -> Value {
    let why = "An earlier request has this id, so this one was not run. Give each request an id of its own.";
    error(id, ErrorCode::INVALID_REQUEST, why)
}

/// Reads a well-formed tool call directly, and takes its arguments out of `message`.
///
/// This is here only to save CPU time, and gives what rmcp would. rmcp's requests are an untagged enum, so it would
/// first try thirteen other kinds of request and copy the arguments. That costs as much as all our own work on a call.
fn take_tool_call(message: &mut Value) -> Option<(RequestId, ClientRequest)> {
    if message["method"] != "tools/call" || message["jsonrpc"] != "2.0" {
        return None;
    }
    let id = RequestId::deserialize(&message["id"]).ok()?;
    let arguments = match message.get_mut("params")?.get_mut("arguments") {
        Some(Value::Object(arguments)) => Some(std::mem::take(arguments)),
        _ => None,
    };
    // If this fails, rmcp will fail on the same member, so the arguments are not missed.
    let mut call = CallToolRequest::deserialize(&*message).ok()?;
    call.params.arguments = arguments;
    Some((id, ClientRequest::CallToolRequest(call)))
}

/// Replaces null, an empty text or an empty array with an empty object. Returns true if it did.
fn empty_to_object(value: &mut Value) -> bool {
    let is_empty = value.is_null() || *value == "" || value.as_array().is_some_and(Vec::is_empty);
    if is_empty {
        *value = json!({});
    }
    is_empty
}
