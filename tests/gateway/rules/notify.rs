//! The device `notify`, against a server on loopback.

use std::{
    io::{BufRead, BufReader, Read, Write},
    net::TcpListener,
    sync::mpsc::{self, Receiver},
    thread,
};

use super::*;

const TOPIC: &str = "topic-k3j2h1";

/// Returns a gateway whose server gives `reply` to every request, and the head and body of each request.
fn with_server(reply: &'static str) -> (Product, Receiver<(String, String)>) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("http://{}/{TOPIC}", listener.local_addr().unwrap());
    let (sender, requests) = mpsc::channel();
    thread::spawn(move || {
        for stream in listener.incoming().map_while(Result::ok) {
            let mut reader = BufReader::new(&stream);
            let mut head = String::new();
            while reader.read_line(&mut head).unwrap() > 2 {}
            let length = head.lines().find_map(|line| line.strip_prefix("content-length: ")).unwrap();
            let mut body = String::new();
            reader.take(length.parse().unwrap()).read_to_string(&mut body).unwrap();
            let _ = sender.send((head, body));
            (&stream).write_all(reply.as_bytes()).unwrap();
        }
    });
    (Product::new(&[]).config(&format!("notify_url = '{url}'")).env("BMAHS_LOG_LEVEL", "trace"), requests)
}

#[test]
fn promise_9_a_message_is_the_body_of_one_post_and_their_rate_is_limited() {
    let (product, requests) = with_server("HTTP/1.1 200 OK\r\ncontent-length: 0\r\n\r\n");
    let mut client = product.serve();
    let text = json!({ "text": "16,9 °C\r\nX-Email: someone\u{1b}[2J" });
    assert_eq!(client.ok("notify__send", text)["posted"], true);
    let (head, body) = requests.recv().unwrap();
    assert!(head.starts_with(&format!("POST /{TOPIC} ")) && !head.to_lowercase().contains("email"), "{head}");
    assert!(body.starts_with("16,9 °C\nX-Email: someone") && !body.contains('\u{1b}'), "{body:?}");

    client.fails("bad-arg", "notify__send", json!({ "text": "x".repeat(2001) }));
    for number in 2..=10 {
        client.ok("notify__send", json!({ "text": format!("Message {number}.") }));
    }
    client.fails("rate-limit", "notify__send", json!({ "text": "One more." }));
    assert_eq!(requests.try_iter().count(), 9);

    let alert = |text: &str| [json!({ "device": "notify", "action": "send", "args": { "text": text } })];
    for unfit in [" ", &"x".repeat(2001)] {
        client.fails("bad-arg", TOOL, adding("leak", soon(), &alert(unfit)));
    }
    client.ok(TOOL, adding("leak", soon(), &alert("Water!")));
    assert_eq!(last_run(&mut client, "leak")["outcome"], "ok");
}

#[test]
fn promise_6_a_failure_is_no_success_is_not_repeated_and_does_not_show_the_url() {
    let redirect = "HTTP/1.1 307 Moved\r\nlocation: /topic-k3j2h1/\r\ncontent-length: 12\r\n\r\ntopic-k3j2h1";
    for (reply, code) in [(redirect, "refused"), ("", "outcome-unknown")] {
        let (product, requests) = with_server(reply);
        let mut client = product.serve();
        client.fails(code, "notify__send", json!({ "text": "Hello." }));
        assert_eq!(requests.try_iter().count(), 1);
        client.ok("bmahs_describe", json!({ "device": "notify" }));
        client.close_input();
        let (_, log) = client.exit();
        assert!(!log.contains(TOPIC) && !client.transcript.contains(TOPIC));
    }
}

#[test]
fn without_a_url_both_a_message_and_a_rule_say_where_it_goes() {
    let mut client = Product::new(&[]).serve();
    assert!(client.device_tools().is_empty());
    let alert = json!({ "device": "notify", "action": "send", "args": { "text": "Hello." } });
    for result in [client.ok("bmahs_call", alert.clone()), client.ok(TOOL, adding("alert", soon(), &[alert]))] {
        assert!(result["note"].as_str().unwrap().contains("only the console and the history"), "{result}");
    }
    eventually("the history has it", || {
        client.call("bmahs_history", json!({ "device": "notify" }))["timeline"].to_string().contains("Hello.")
    });
}
