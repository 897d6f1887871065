//! What real clients send, although MCP asks for something else.

use crate::support::*;

fn request(id: Value, method: &str, params: Value) -> Value {
    json!({ "jsonrpc": "2.0", "id": id, "method": method, "params": params })
}

/// Sends a request by every route that has a session, and returns the replies that carry its id.
struct Routes {
    piped: [Client; 2],
    session: Caller,
    _served: Served,
}

impl Routes {
    fn new(product: &Product) -> Self {
        let served = product.http(&[]);
        let session = served.anonymous().seeing(1).session();
        let mut connect = Client::spawn(product.command(&["connect", &served.url()]));
        connect.initialize("2025-11-25", json!({}));
        Self { piped: [product.serve(), connect], session, _served: served }
    }

    fn ask(&mut self, request: &Value) -> Vec<Value> {
        let mut replies = vec![self.session.post(request).message().unwrap()];
        assert_eq!(replies[0]["id"], request["id"], "{request}");
        for client in &mut self.piped {
            client.write(request);
            replies.push(client.receive(|reply| reply["id"] == request["id"]));
        }
        replies
    }
}

#[test]
fn null_and_an_empty_array_mean_no_arguments_or_params() {
    let lamp = Mock::new("lamp");
    let product = Product::new(&[&lamp]);
    let mut routes = Routes::new(&product);
    for (id, nothing) in [("a", json!(null)), ("b", json!([]))] {
        let call = json!({ "name": "lamp__on", "arguments": nothing, "_meta": nothing });
        for reply in routes.ask(&request(json!(id), "tools/call", call)) {
            assert_eq!(reply["result"]["isError"], false, "{reply}");
        }
        for method in ["ping", "tools/list"] {
            for reply in routes.ask(&request(json!(format!("{id} {method}")), method, nothing.clone())) {
                assert!(reply["result"].is_object(), "{reply}");
            }
        }
    }
    assert_eq!(lamp.actions(), ["on"; 6]);
}

#[test]
fn an_error_carries_its_requests_id() {
    let lamp = Mock::new("lamp");
    let product = Product::new(&[&lamp]);
    let mut routes = Routes::new(&product);
    for bad in [
        request(json!("a"), "tools/list", json!([1])),
        request(json!("b"), "tools/call", json!({ "name": "lamp__on", "arguments": [1] })),
        request(json!("c"), "tools/call", json!({ "name": "lamp__on", "requestState": 1, "arguments": { "a": 1 } })),
        request(json!("d"), "tools/call", json!("lamp__on")),
        json!({ "id": "e", "method": "tools/call", "params": { "name": "lamp__on" } }),
        json!({ "jsonrpc": "2.0", "id": "f", "method": 1 }),
    ] {
        for reply in routes.ask(&bad) {
            assert!(reply["error"]["code"].is_i64(), "{bad}: {reply}");
        }
    }
    // The TypeScript SDK writes the id last.
    let huge = json!({ "method": "tools/call", "params": { "pad": "x".repeat(5 << 20) }, "jsonrpc": "2.0", "id": 900 });
    for client in &mut routes.piped {
        client.write(&huge);
        assert_eq!(client.reply(900)["error"]["code"], -32600);
    }
    for client in &mut routes.piped {
        for (id, unreadable) in [(901, r#""\ud83d""#), (902, "1e400")] {
            client
                .write_line(&format!(r#"{{"method":"ping","params":{{"a":{unreadable}}},"jsonrpc":"2.0","id":{id}}}"#));
            assert_eq!(client.reply(id)["error"]["code"], -32700);
        }
    }
    let mut outdated =
        routes.session.with("mcp-protocol-version", "2020-01-01").post(&request(json!(5), "ping", json!({})));
    assert_eq!((outdated.status, &outdated.message().unwrap()["id"]), (400, &json!(5)));
    assert!(lamp.actions().is_empty());
}

#[test]
fn the_reply_comes_in_the_form_that_the_client_accepts() {
    let lamp = Mock::new("lamp").on("off", |_, wire| {
        // Progress is reported meanwhile, which turns the reply into a stream.
        std::thread::sleep(std::time::Duration::from_millis(700));
        wire.ok(json!({}));
    });
    let served = Product::new(&[&lamp]).http(&[]);
    let anonymous = served.anonymous().seeing(1);
    for (accept, expected) in [
        ("application/json", "application/json"),
        ("*/*", "application/json"),
        ("", "application/json"),
        ("text/event-stream", "text/event-stream"),
    ] {
        let sessionless = anonymous.with("accept", accept);
        assert_eq!(sessionless.initialize().header("content-type"), expected);
        for caller in [sessionless.session(), sessionless] {
            for name in ["lamp__on", "lamp__off"] {
                let mut reply = caller.request("tools/call", json!({ "name": name, "_meta": { "progressToken": 1 } }));
                assert_eq!(reply.header("content-type"), expected, "{accept}");
                let body = reply.text();
                let json = match expected {
                    "application/json" => &*body,
                    _ => body.lines().rev().find_map(|line| line.strip_prefix("data: ")).unwrap(),
                };
                assert_eq!(serde_json::from_str::<Value>(json).unwrap()["result"]["isError"], false, "{body}");
            }
        }
    }
    assert_eq!(anonymous.with("accept", "text/html").status(), 406);
    let session = anonymous.session();
    assert_eq!(session.with("accept", "application/json").bare("GET", "/mcp").status, 406);
    assert_eq!(session.with("accept", "*/*").bare("GET", "/mcp").header("content-type"), "text/event-stream");
}

#[test]
fn a_client_that_takes_only_json_is_not_asked_a_question_that_it_would_never_see() {
    let lamp = Mock::new("lamp");
    let served = Product::new(&[&lamp]).config("approve = ['on']").http(&[]);
    let caller = served.anonymous().seeing(1).with("accept", "application/json");
    let client = json!({ "name": "test", "version": "1" });
    let params =
        json!({ "protocolVersion": "2025-11-25", "capabilities": { "elicitation": {} }, "clientInfo": client });
    let session = caller.with("mcp-session-id", caller.request("initialize", params).header("mcp-session-id"));
    assert_eq!(session.call("lamp__on", json!({}))["reason"], "approval");
}

#[test]
fn the_endpoint_may_be_written_with_a_slash_at_its_end() {
    let product = Product::new(&[]);
    let served = product.http(&["--token", "sesame"]);
    let ping = request(json!(1), "ping", json!({})).to_string();
    let post = |caller: Caller| caller.send("POST", "/mcp/", "application/json", &ping);
    assert_eq!(post(served.bearer("sesame").session()).message().unwrap()["result"], json!({}));
    assert_eq!(post(served.anonymous()).status, 401);
    let mut connect = Client::spawn(product.command(&["connect", &format!("{}/", served.url()), "--token", "sesame"]));
    assert_eq!(connect.initialize("2025-11-25", json!({}))["serverInfo"]["name"], "bmahs-mcp");
}
