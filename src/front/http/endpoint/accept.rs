//! Answering in the format that the client accepts.
//!
//! MCP has a client accept both JSON and an event stream, and rmcp refuses any other. Real clients name one of the two,
//! or `*/*`, or nothing. So rmcp is told that both will do, and its answer is converted.

use axum::{
    Json,
    body::{Body, Bytes},
    http::{HeaderMap, HeaderValue, StatusCode, header},
    response::{IntoResponse, Response},
};
use futures_util::StreamExt;
use rmcp::model::ErrorCode;
use serde_json::Value;
use sse_stream::SseStream;

use crate::front::mcp::wire;

const JSON: &str = "application/json";
pub(super) const EVENT_STREAM: &str = "text/event-stream";
const ACCEPT_BOTH: HeaderValue = HeaderValue::from_static("application/json, text/event-stream");

/// Says in which format a request is answered.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum ResponseFormat {
    /// Whatever rmcp answers is passed on, even if it refuses what the client accepts.
    Unchanged,
    Json,
    Stream,
}

/// Says how an `Accept` header treats one media type.
#[derive(Clone, Copy, PartialEq)]
enum Acceptance {
    Refused,
    /// A wildcard covers it, or there is no header.
    Implied,
    Named,
}

impl ResponseFormat {
    /// Chooses the format, and rewrites the `Accept` header for rmcp. A request whose answer never ends
    /// `needs_stream`.
    pub fn negotiate(headers: &mut HeaderMap, needs_stream: bool) -> Self {
        use Acceptance::{Implied, Named, Refused};

        let format = match (acceptance(headers, JSON), acceptance(headers, EVENT_STREAM)) {
            (Named, Named) | (Refused, Refused) => return Self::Unchanged,
            (_, Refused) if needs_stream => return Self::Unchanged,
            _ if needs_stream => Self::Stream,
            (Refused, _) | (Implied, Named) => Self::Stream,
            // A client that did not think of event streams is unlikely to read one.
            _ => Self::Json,
        };
        headers.insert(header::ACCEPT, ACCEPT_BOTH);
        format
    }

    /// Converts rmcp's answer to the request with this `id`.
    pub async fn convert(self, response: Response, id: &Value) -> Response {
        if response.status().is_client_error() && !id.is_null() && !is_of_type(&response, JSON) {
            return as_error(response, id).await;
        }
        match self {
            Self::Json if is_of_type(&response, EVENT_STREAM) => as_json(response, id).await,
            Self::Stream if response.status() == StatusCode::OK && is_of_type(&response, JSON) => {
                as_stream(response).await
            }
            _ => response,
        }
    }
}

fn acceptance(headers: &HeaderMap, media_type: &str) -> Acceptance {
    let mut has_any = false;
    let mut is_implied = false;
    let values = headers.get_all(header::ACCEPT).iter().filter_map(|value| value.to_str().ok());
    for range in values.flat_map(|value| value.split(',')).filter(|range| !range.trim().is_empty()) {
        has_any = true;
        let mut parts = range.split(';').map(str::trim);
        let name = parts.next().unwrap_or_default();
        let is_wanted = !parts.any(is_zero_weight);
        if name.eq_ignore_ascii_case(media_type) {
            return if is_wanted { Acceptance::Named } else { Acceptance::Refused };
        }
        let is_covered = name == "*/*" || name.strip_suffix('*').is_some_and(|family| media_type.starts_with(family));
        if is_covered && is_wanted {
            is_implied = true;
        }
    }
    if is_implied || !has_any { Acceptance::Implied } else { Acceptance::Refused }
}

fn is_zero_weight(parameter: &str) -> bool {
    parameter.strip_prefix("q=").is_some_and(|weight| weight.parse() == Ok(0.0_f32))
}

fn is_of_type(response: &Response, media_type: &str) -> bool {
    let given = response.headers().get(header::CONTENT_TYPE);
    given.is_some_and(|given| given.as_bytes().starts_with(media_type.as_bytes()))
}

/// Turns a refusal into a JSON-RPC error. rmcp gives some as plain text, which a client cannot match with its request.
async fn as_error(response: Response, id: &Value) -> Response {
    let status = response.status();
    let text = read_whole(response.into_body()).await;
    (status, Json(wire::error(id, ErrorCode::INVALID_REQUEST, &String::from_utf8_lossy(&text)))).into_response()
}

/// Waits for the reply, and leaves out the notifications before it.
async fn as_json(response: Response, id: &Value) -> Response {
    let (mut parts, body) = response.into_parts();
    parts.headers.insert(header::CONTENT_TYPE, HeaderValue::from_static(JSON));
    let mut events = SseStream::new(body);
    while let Some(Ok(event)) = events.next().await {
        let Some(data) = event.data else { continue };
        if serde_json::from_str::<Value>(&data).is_ok_and(|message| message.get("method").is_none()) {
            return Response::from_parts(parts, data.into());
        }
    }
    let why = "The request was cancelled, or its session ended. It may have been carried out.";
    Response::from_parts(parts, wire::error(id, ErrorCode::INTERNAL_ERROR, why).to_string().into())
}

async fn as_stream(response: Response) -> Response {
    let (mut parts, body) = response.into_parts();
    parts.headers.insert(header::CONTENT_TYPE, HeaderValue::from_static(EVENT_STREAM));
    let json = read_whole(body).await;
    let event = [b"data: ", &*json, b"\n\n"].concat();
    Response::from_parts(parts, event.into())
}

/// Reads a body that rmcp has made in memory, which cannot fail.
async fn read_whole(body: Body) -> Bytes {
    axum::body::to_bytes(body, usize::MAX).await.unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_type_that_is_named_beats_one_that_is_implied_and_a_weight_of_zero_refuses() {
        for (accept, format) in [
            ("Application/JSON; charset=utf-8, text/event-stream;q=0.5", ResponseFormat::Unchanged),
            ("application/json, text/plain, */*", ResponseFormat::Json),
            ("text/event-stream, */*;q=0.1", ResponseFormat::Stream),
            ("application/json;q=0, */*", ResponseFormat::Stream),
            ("application/json, text/event-stream;q=0.0", ResponseFormat::Json),
            ("text/*", ResponseFormat::Stream),
            ("", ResponseFormat::Json),
            ("text/html", ResponseFormat::Unchanged),
        ] {
            let mut headers = HeaderMap::from_iter([(header::ACCEPT, HeaderValue::from_static(accept))]);
            assert_eq!(ResponseFormat::negotiate(&mut headers, false), format, "{accept}");
        }
    }
}
