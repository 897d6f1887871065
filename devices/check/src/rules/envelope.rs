//! The framing of requests and replies, and several connections at once. Only queries are sent, however wrong.

use bmahs_protocol::{Envelope, Fields, common, fields};
use serde_json::{Value, json};

use crate::{
    connection::RawConnection,
    exchange::{Exchange, RawRequest},
    json::ReadFields,
    point::{CheckResult, NotPassed, ensure, points},
    probe::Probe,
};

points! {
    9 Must NOT_JSON "Answer a line that is not JSON with error -32700, `bmahs_code` \"parse-error\" in its \
        `data`, and a null `id` (flat dialects: with `ok`: false), and keep the connection."
    9 Must BAD_ENVELOPE "Answer a request without `jsonrpc` \"2.0\" or a `method`, a batch, or `params` that are no \
        object, with error -32600 and `bmahs_code` \"invalid-request\" (flat dialects: a message without \
        `action`, with `ok`: false)."
    9 Should NEEDS_ID "Do not carry out a request whose `id` is missing or null."
    9 Must LABELS "Give each reply its request's `id`, be that a string or an integer (flat dialects: its `action`)."
    9 Must REPLIES "Write each reply as one line of UTF-8 JSON, with `jsonrpc` \"2.0\" and either an `error` or a \
        `result` object that has no `ok` or `action` (flat dialects: with `ok` true or false)."
    9 Must PIPELINING "Answer every request of several that arrive together."
    18 Must TWO_CONNECTIONS "Serve at least two connections at once."
}

pub async fn examine(probe: &Probe) {
    match probe.dialect().envelope() {
        Envelope::JsonRpc => {
            examine_malformed_requests(probe).await;
            examine_ids(probe).await;
            examine_pipelining(probe).await;
        }
        Envelope::Flat => examine_flat(probe).await,
    }
    examine_two_connections(probe).await;
}

pub fn review(probe: &Probe) {
    for exchange in &probe.history.lock().exchanges {
        let name = exchange.name();
        if let Some(flaw) = exchange.flaw {
            probe.fault(REPLIES, &exchange.transcript, format!("A line after {name} {flaw}."));
        }
        let Ok(reply) = &exchange.reply else { continue };
        if exchange.label.is_some() {
            probe.judge(LABELS, &exchange.transcript, || {
                ensure!(exchange.is_labelled(), "The reply to {name} is labelled as another request's.");
                Ok(())
            });
        }
        probe.judge(REPLIES, &exchange.transcript, || expect_envelope(exchange, reply));
    }
}

fn expect_envelope(exchange: &Exchange, reply: &Fields) -> CheckResult {
    let name = exchange.name();
    if exchange.envelope == Envelope::Flat {
        ensure!(reply.at("ok").is_boolean(), "The reply to {name} has no `ok`.");
        return Ok(());
    }
    let result = reply.at("result");
    ensure!(reply.at("jsonrpc") == "2.0", "A reply lacks `jsonrpc` \"2.0\".");
    ensure!(reply.contains_key("id"), "A reply has no `id`, not even null.");
    ensure!(reply.has("error") != reply.has("result"), "A reply has both `result` and `error`, or neither.");
    ensure!(result.is_null() || result.is_object(), "The result of {name} is not an object.");
    let is_flat = result.at("ok").is_boolean() && result.text("action") == exchange.request.action;
    ensure!(!is_flat, "The result of {name} holds the flat envelope's `ok` and `action`.");
    Ok(())
}

/// Returns a correct JSON-RPC request for `who`.
fn who(id: &str) -> Fields {
    fields! { "jsonrpc": "2.0", "id": id, "method": "who", "params": Fields::new() }
}

fn with_field(mut request: Fields, key: &str, value: Value) -> Value {
    request.insert(key.into(), value);
    request.into()
}

fn without_field(mut request: Fields, key: &str) -> Value {
    request.shift_remove(key);
    request.into()
}

async fn examine_malformed_requests(probe: &Probe) {
    let garbage = probe.send_line(RawRequest::default(), "{\"jsonrpc\": this is not JSON", Some(Value::Null)).await;
    probe.judge(NOT_JSON, &garbage.transcript, || garbage.expect_refusal("A line that is not JSON", &["parse-error"]));

    let invalid: &[_] = &["invalid-request"];
    let requests = [
        ("A request without `jsonrpc`", without_field(who("bad-1"), "jsonrpc"), invalid),
        ("A request with `jsonrpc` \"1.0\"", with_field(who("bad-2"), "jsonrpc", json!("1.0")), invalid),
        ("A request without a `method`", without_field(who("bad-3"), "method"), invalid),
        ("A batch", json!([who("bad-4")]), invalid),
        // The specification's guide names the first code, and JSON-RPC allows the second.
        ("An array as `params`", with_field(who("bad-5"), "params", json!([1])), &["invalid-request", "bad-arg"]),
    ];
    for (what, request, codes) in requests {
        let exchange = probe.send_line(RawRequest::default(), &request.to_string(), None).await;
        probe.judge(BAD_ENVELOPE, &exchange.transcript, || exchange.expect_refusal(what, codes));
    }
}

async fn examine_ids(probe: &Probe) {
    let requests = [
        ("no `id`", without_field(who(""), "id"), "mark-1"),
        ("a null `id`", with_field(who(""), "id", Value::Null), "mark-2"),
    ];
    for (what, request, marker) in requests {
        // Silence would be right too, so a request follows whose reply shows that the first has been read.
        let lines = format!("{request}\n{}", Value::from(who(marker)));
        let first = probe.send_line(RawRequest::default(), &lines, None).await;
        probe.judge(NEEDS_ID, &first.transcript, || {
            let reply = first.reply.clone().map_err(NotPassed::into_skip)?;
            ensure!(reply.at("id") == marker || !reply.has("result"), "A request with {what} was carried out.");
            Ok(())
        });
        // The other reply may still come on this connection.
        let _ = probe.reconnect().await;
    }
    // `review` judges whether the reply keeps an id that is a string.
    let line = Value::from(who("text-1")).to_string();
    probe.send_line(RawRequest::new(common::WHO), &line, Some("text-1".into())).await;
}

async fn examine_pipelining(probe: &Probe) {
    let request = RawRequest::new(common::WHO);
    let (lines, ids): (Vec<_>, Vec<_>) = (0..3).map(|_| probe.encode(&request)).unzip();
    let exchanges = probe.pipeline(request, &lines.join("\n"), None, ids.len()).await;
    probe.judge(PIPELINING, exchanges.last().map_or(&[], |last| &last.transcript), || {
        let mut answered = Vec::new();
        for exchange in &exchanges {
            answered.push(exchange.reply.as_ref()?.at("id"));
        }
        for id in &ids {
            ensure!(answered.contains(&id), "No reply has the id {id}.");
        }
        Ok(())
    });
}

async fn examine_flat(probe: &Probe) {
    probe.skip(&[NEEDS_ID, PIPELINING], NotPassed::not_applicable("The flat dialects have no ids."));
    let requests = [
        (NOT_JSON, "A line that is not JSON", "{\"action\": this is not JSON"),
        (BAD_ENVELOPE, "A message without `action`", "{\"note\":\"no action\"}"),
    ];
    for (point, what, line) in requests {
        let exchange = probe.send_line(RawRequest::default(), line, None).await;
        let codes = ["bad-arg", "unknown-action", "parse-error", "invalid-request"];
        probe.judge(point, &exchange.transcript, || exchange.expect_refusal(what, &codes));
    }
}

async fn examine_two_connections(probe: &Probe) {
    if let Err(why) = probe.query(common::WHO).await.reply {
        return probe.skip(&[TWO_CONNECTIONS], why);
    }
    let second = probe.dial(probe.address()).await;
    probe.judge(TWO_CONNECTIONS, &[], || second.as_ref().map(drop).map_err(NotPassed::clone));
    let Ok(mut second) = second else { return };
    // The first connection is used directly, because the probe would quietly replace it if the device had closed it.
    let mut first = probe.connection.lock().await;
    expect_served(probe, &mut second, "second").await;
    match first.as_mut() {
        Some(first) => expect_served(probe, first, "first").await,
        None => probe.skip(&[TWO_CONNECTIONS], NotPassed::fault("A reply was mislabelled.")),
    }
    second.close().await;
    if let Some(first) = first.take() {
        first.close().await;
    }
}

async fn expect_served(probe: &Probe, connection: &mut RawConnection, which: &str) {
    let request = RawRequest::new(common::WHO).by(&probe.rival);
    let (line, label) = probe.encode(&request);
    connection.send(request, &line, Some(label)).await;
    let Some(exchange) = connection.reply(probe.plan.timeout).await else { return };
    probe.judge(TWO_CONNECTIONS, &exchange.transcript, || {
        ensure!(exchange.reply.is_ok(), "With two connections open, the {which} got no reply.");
        Ok(())
    });
}
