//! The framing of requests and replies, and several connections at once. Only queries are sent, however wrong.

use bmahs_protocol::{Envelope, common};
use serde_json::{Value, json};

use crate::{
    answer::Ask,
    point::{Miss, ensure, points},
    probe::Probe,
    shape::Read,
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
        Envelope::JsonRpc => json_rpc(probe).await,
        Envelope::Flat => flat(probe).await,
    }
    two_connections(probe).await;
}

pub fn review(probe: &Probe) {
    for answer in &probe.history.lock().answers {
        let (message, name) = (answer.message.as_ref().ok(), answer.name());
        if let Some(flaw) = answer.flaw {
            probe.fault(REPLIES, &answer.said, format!("A line after {name} {flaw}."));
        }
        let Some(message) = message else { continue };
        if answer.label.is_some() {
            probe.judge(LABELS, &answer.said, || {
                ensure!(answer.is_labelled(), "The reply to {name} is labelled as another request's.");
                Ok(())
            });
        }
        probe.judge(REPLIES, &answer.said, || {
            if answer.envelope == Envelope::Flat {
                ensure!(message.at("ok").is_boolean(), "The reply to {name} has no `ok`.");
                return Ok(());
            }
            let result = message.at("result");
            ensure!(message.at("jsonrpc") == "2.0", "A reply lacks `jsonrpc` \"2.0\".");
            ensure!(message.contains_key("id"), "A reply has no `id`, not even null.");
            ensure!(
                message.has("error") != message.has("result"),
                "A reply has both `result` and `error`, or neither."
            );
            ensure!(result.is_null() || result.is_object(), "The result of {name} is not an object.");
            let is_flat = result.at("ok").is_boolean() && result.text("action") == answer.ask.action;
            ensure!(!is_flat, "The result of {name} holds the flat envelope's `ok` and `action`.");
            Ok(())
        });
    }
}

async fn json_rpc(probe: &Probe) {
    let garbage = probe.exchange(Ask::default(), "{\"jsonrpc\": this is not JSON", Some(Value::Null)).await;
    probe.judge(NOT_JSON, &garbage.said, || garbage.expect_refusal("A line that is not JSON", &["parse-error"]));

    let who = |id: &str| json!({ "jsonrpc": "2.0", "id": id, "method": "who", "params": {} });
    let changed = |id: &str, key: &str, value: Option<Value>| {
        let mut request = who(id).as_object().cloned().unwrap_or_default();
        match value {
            Some(value) => request.insert(key.into(), value),
            None => request.shift_remove(key),
        };
        Value::from(request).to_string()
    };
    let invalid: &[_] = &["invalid-request"];
    let requests = [
        ("A request without `jsonrpc`", changed("bad-1", "jsonrpc", None), invalid),
        ("A request with `jsonrpc` \"1.0\"", changed("bad-2", "jsonrpc", Some(json!("1.0"))), invalid),
        ("A request without a `method`", changed("bad-3", "method", None), invalid),
        ("A batch", json!([who("bad-4")]).to_string(), invalid),
        // The specification's guide says the one, and JSON-RPC allows the other.
        ("An array as `params`", changed("bad-5", "params", Some(json!([1]))), &["invalid-request", "bad-arg"]),
    ];
    for (what, line, codes) in requests {
        let answer = probe.exchange(Ask::default(), &line, None).await;
        probe.judge(BAD_ENVELOPE, &answer.said, || answer.expect_refusal(what, codes));
    }

    for (what, id, marker) in [("no `id`", None, "mark-1"), ("a null `id`", Some(Value::Null), "mark-2")] {
        // Silence would be right too, so a request follows whose reply shows that the first has been read.
        let lines = format!("{}\n{}", changed("", "id", id), who(marker));
        let first = probe.exchange(Ask::default(), &lines, None).await;
        probe.judge(NEEDS_ID, &first.said, || {
            let message = first.message.as_ref().map_err(|miss| miss.clone().excused())?;
            ensure!(message.at("id") == marker || !message.has("result"), "A request with {what} was carried out.");
            Ok(())
        });
        // The other reply may still come.
        let _ = probe.reconnect().await;
    }

    probe.exchange(Ask::new(common::WHO), &who("text-1").to_string(), Some("text-1".into())).await;
    let (lines, ids): (Vec<_>, Vec<_>) = (0..3).map(|_| probe.line(&Ask::new(common::WHO))).unzip();
    let answers = probe.pipeline(Ask::new(common::WHO), &lines.join("\n"), None, ids.len()).await;
    probe.judge(PIPELINING, answers.last().map_or(&[], |last| &last.said), || {
        let replies: Vec<_> = answers.iter().map(|answer| answer.message.clone()).collect::<Result<_, _>>()?;
        for id in &ids {
            ensure!(replies.iter().any(|reply| reply.at("id") == id), "No reply has the id {id}.");
        }
        Ok(())
    });
}

async fn flat(probe: &Probe) {
    probe.skip(&[NEEDS_ID, PIPELINING], Miss::exempt("The flat dialects have no ids."));
    let requests = [
        (NOT_JSON, "A line that is not JSON", "{\"action\": this is not JSON"),
        (BAD_ENVELOPE, "A message without `action`", "{\"note\":\"no action\"}"),
    ];
    for (point, what, line) in requests {
        let answer = probe.exchange(Ask::default(), line, None).await;
        let codes = ["bad-arg", "unknown-action", "parse-error", "invalid-request"];
        probe.judge(point, &answer.said, || answer.expect_refusal(what, &codes));
    }
}

async fn two_connections(probe: &Probe) {
    let before = probe.query(common::WHO).await;
    let Some(_) = probe.given(&[TWO_CONNECTIONS], before.message) else { return };
    let second = probe.dial(probe.peer()).await;
    probe.judge(TWO_CONNECTIONS, &[], || second.as_ref().map(drop).map_err(Miss::clone));
    let Ok(mut second) = second else { return };
    // The first is used directly, or its having been closed would be mended unseen.
    let mut slot = probe.wire.lock().await;
    for (which, wire) in [("second", Some(&mut second)), ("first", slot.as_mut())] {
        let Some(wire) = probe.given(&[TWO_CONNECTIONS], wire.ok_or(Miss::broken("A reply was mislabelled."))) else {
            break;
        };
        let ask = Ask::new(common::WHO).by(&probe.agents[1]);
        let (line, label) = probe.line(&ask);
        wire.send(ask, &line, Some(label)).await;
        let Some(answer) = wire.reply(probe.plan.patience).await else { break };
        probe.judge(TWO_CONNECTIONS, &answer.said, || {
            ensure!(answer.message.is_ok(), "With two connections open, the {which} got no reply.");
            Ok(())
        });
    }
    second.hang_up().await;
    if let Some(first) = slot.take() {
        first.hang_up().await;
    }
}
