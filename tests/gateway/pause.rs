//! `pause` and `resume`.

use crate::support::*;

#[test]
fn promise_7_a_pause_stops_control_by_every_route_until_it_is_lifted() {
    let lock = Mock::new("lock").exclusive();
    let product = Product::new(&[&lock]);
    let (mut client, served) = (product.serve(), product.http(&[]));
    let shared = served.anonymous().seeing(1);
    client.ok("lock__on", json!({}));
    assert_eq!(product.run(&["pause"]).code, 0);

    let calls = json!({ "calls": [{ "device": "lock", "action": "off" }] });
    let refusals = [
        client.call("lock__off", json!({})),
        client.call("bmahs_occupy", json!({ "device": "lock" })),
        client.call("bmahs_batch", calls)["results"][0].clone(),
        shared.call("lock__off", json!({})),
        product.run(&["ctl", "lock", "off"]).json(),
        product.serve().call("lock__off", json!({})),
        product.run(&["--demo", "ctl", "demo-light", "on"]).json(),
    ];
    for refusal in refusals {
        assert_eq!((&refusal["reason"], &refusal["retryable"]), (&json!("paused"), &json!(false)), "{refusal}");
    }
    let check = product.run(&["check", &lock.address(), "--allow-call", "off"]);
    assert!(check.code == 1 && check.stderr.contains("paused"), "{}", check.stderr);
    client.ok("lock__status", json!({}));
    client.ok("bmahs_release", json!({ "device": "lock" }));
    assert_eq!(lock.actions(), ["occupy", "on", "status", "release"]);

    assert_eq!(product.run(&["--demo", "resume"]).code, 1);
    assert_eq!(product.run(&["resume"]).code, 0);
    client.ok("lock__off", json!({}));
    let trail = product.run(&["audit", "--device", "[*]"]).stdout;
    assert!(trail.contains("* pause  ok") && trail.contains("* resume  ok"), "{trail}");
}

#[test]
fn a_control_that_is_waiting_for_a_lease_is_never_sent() {
    let lock = Mock::new("lock").exclusive();
    lock.set_holder(Some("someone"));
    let product = Product::new(&[&lock]);
    let mut client = product.serve();
    let waiting = client.begin("bmahs_occupy", json!({ "device": "lock", "wait": 50 }));
    lock.await_action("occupy");
    product.run(&["pause"]);
    assert_eq!(client.finish(waiting)["reason"], "paused");
}

#[test]
fn promise_3_a_control_that_was_sent_before_the_pause_is_not_called_unsent() {
    let lamp = Mock::new("lamp").on("on", |_, _| {});
    let product = Product::new(&[&lamp]);
    let mut client = product.serve();
    let running = client.begin("lamp__on", json!({}));
    lamp.await_action("on");
    product.run(&["pause"]);
    assert_eq!(client.finish(running)["code"], "outcome-unknown");
}

#[test]
fn a_pause_ends_streams_and_the_view_of_a_screen() {
    let product = Product::new(&[]);
    let mut client = product.demo();
    client.ok("bmahs_stream", json!({ "action": "connect", "from": "demo-microphone", "to": ["demo-speaker"] }));
    client.ok("bmahs_screenshot", json!({ "device": "demo-panel" }));
    product.run(&["pause"]);
    assert_eq!(client.call("bmahs_screenshot", json!({ "device": "demo-panel" }))["reason"], "paused");
    eventually("the stream ends", || client.ok("bmahs_stream", json!({ "action": "list" }))["count"] == 0);
}

#[test]
fn a_pause_that_cannot_be_stored_is_an_error() {
    let product = Product::new(&[]);
    std::fs::write(product.state(), "a file in the folder's place").unwrap();
    let ran = product.run(&["pause"]);
    assert!(ran.code == 1 && ran.stdout.is_empty() && ran.stderr.contains("cannot pause"), "{}", ran.stderr);
}

#[test]
fn a_gateway_can_be_paused_while_its_config_file_has_a_mistake() {
    let lamp = Mock::new("lamp");
    let product = Product::new(&[&lamp]).env("BMAHS_STATE_DIR", "");
    let state = format!("\u{feff}state_dir = '{}'\r\n", product.state().display());
    product.rewrite_config(&state);
    let mut client = product.serve();
    product.rewrite_config(&format!("{state}tool_deny = ['on"));
    assert_eq!(product.run(&["pause"]).code, 0);
    assert_eq!(client.call("lamp__on", json!({}))["reason"], "paused");
    assert_eq!(product.run(&["resume"]).code, 1);
}

#[test]
fn a_gateway_can_be_paused_however_its_config_file_was_saved() {
    let lamp = Mock::new("lamp");
    let sound = "state_dir = 'kept'\r\n";
    let broken = [utf16(sound), [b"# K\xfcche\n", sound.as_bytes()].concat(), format!("{sound}[ble\n").into_bytes()];
    for bytes in broken {
        let product = Product::new(&[&lamp]).env("BMAHS_STATE_DIR", "").config(sound);
        let mut client = product.serve();
        std::fs::write(product.home().join("config.toml"), bytes).unwrap();
        let ran = product.command(&["pause"]).env("BMAHS_MAX_TOOLS", "many").output().unwrap();
        assert!(ran.status.success(), "{ran:?}");
        assert_eq!(client.call("lamp__on", json!({}))["reason"], "paused");
    }
}

#[cfg(unix)]
#[test]
fn a_gateway_obeys_the_pause_as_soon_as_its_config_file_has_named_another_state_folder() {
    let lamp = Mock::new("lamp");
    let misplaced = "[devices.other]\nstate_dir = 'moved'";
    for edited in [Some("state_dir = 'moved'"), Some(misplaced), Some("statedir = 'kept'"), Some(""), None] {
        let product = Product::new(&[&lamp]).env("BMAHS_STATE_DIR", "").config("state_dir = 'kept'");
        // Some of these leave `pause` with the usual folder, which must not be the real one.
        let home = product.home().to_str().unwrap().to_owned();
        let product = product.env("HOME", &home).env("XDG_STATE_HOME", &home);
        let mut client = product.serve();
        match edited {
            Some(text) => product.rewrite_config(text),
            None => std::fs::remove_file(product.home().join("config.toml")).unwrap(),
        }
        // Without the file that it was told to read, it pauses and says that the folder is in doubt.
        assert_eq!(product.run(&["pause"]).code, i32::from(edited.is_none()), "{edited:?}");
        assert_eq!(client.call("lamp__on", json!({}))["reason"], "paused", "{edited:?}");

        // `resume` takes only a sound file.
        let is_moved = edited.is_some_and(|text| text.contains("moved"));
        product.rewrite_config(if is_moved { "state_dir = 'moved'" } else { "" });
        assert_eq!(product.run(&["resume"]).code, 0, "{edited:?}");
        client.ok("lamp__on", json!({}));
    }
}

#[cfg(target_os = "linux")]
#[test]
fn pause_asks_a_gateway_at_another_address_of_this_machine() {
    // `pause` asks at 127.0.0.1 first, where another test could be given the same port. So that is kept unused.
    let reserved = tokio::net::TcpSocket::new_v4().unwrap();
    reserved.bind("127.0.0.1:0".parse().unwrap()).unwrap();
    let port = reserved.local_addr().unwrap().port().to_string();
    let service = Product::new(&[]);
    let _served = service.http(&["--host", "127.0.0.2", "--port", &port]);
    let ran = Product::new(&[]).env("BMAHS_HTTP_PORT", &port).run(&["pause"]);
    assert!(ran.code == 1 && ran.stderr.contains(&format!("127.0.0.2:{port} is NOT paused")), "{}", ran.stderr);
    assert!(service.env("BMAHS_HTTP_PORT", &port).run(&["pause"]).stdout.starts_with("Paused."));
}

#[cfg(target_os = "linux")]
#[test]
fn a_pause_that_may_be_in_the_wrong_folder_is_made_and_not_called_done() {
    let product = Product::new(&[]).env("BMAHS_STATE_DIR", "").config("state_dir = 'kept");
    let ran = product.command(&["pause"]).env("XDG_STATE_HOME", product.home()).output().unwrap();
    assert!(!ran.status.success() && ran.stdout.is_empty(), "{ran:?}");
    assert!(String::from_utf8_lossy(&ran.stderr).contains("BMAHS_STATE_DIR"), "{ran:?}");
    assert!(product.home().join("bmahs-mcp/paused").exists());
}

#[test]
fn pause_is_not_called_done_while_the_gateway_on_the_port_goes_on() {
    let lamp = Mock::new("lamp");
    let service = Product::new(&[&lamp]);
    let served = service.http(&[]);
    let port = served.port.to_string();
    let ran = Product::new(&[]).env("BMAHS_HTTP_PORT", &port).run(&["pause"]);
    assert!(ran.code == 1 && ran.stdout.is_empty(), "{}", ran.stdout);
    assert!(ran.stderr.contains(&format!("`bmahs-mcp pause --gateway http://127.0.0.1:{port}`")), "{}", ran.stderr);

    let own = service.env("BMAHS_HTTP_PORT", &port);
    assert!(own.run(&["pause"]).stdout.starts_with("Paused."));
    assert!(Product::new(&[]).env("BMAHS_HTTP_PORT", &port).run(&["resume"]).stderr.contains("is still paused"));
    assert!(own.run(&["resume"]).stdout.starts_with("Resumed."));
}

#[test]
fn pause_is_not_called_done_if_what_listens_on_the_port_does_not_answer() {
    let stalled = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let product = Product::new(&[]).env("BMAHS_HTTP_PORT", &stalled.local_addr().unwrap().port().to_string());
    let ran = product.run(&["pause"]);
    assert!(ran.code == 1 && ran.stdout.is_empty() && ran.stderr.contains("does not say"), "{}", ran.stderr);
    assert!(product.state().join("paused").exists());
}

#[test]
fn promise_7_only_an_operators_token_pauses_and_resumes_a_shared_gateway() {
    let lamp = Mock::new("lamp");
    let service = Product::new(&[&lamp]);
    let agent = service.token(&["agent"]);
    let operator = service.token(&["me", "--operator"]);
    let served = service.http(&[]);
    served.bearer(&agent).seeing(1);
    let laptop = Product::new(&[]);
    let run =
        |args: &[&str], token: &str| laptop.run(&[args, &["--gateway", &served.url(), "--token", token]].concat());
    let switch = || run(&["ctl", "lamp", "on"], &agent).json();

    assert!(run(&["pause"], &agent).stderr.contains("operator's token"));
    assert_eq!(switch()["ok"], true);
    assert!(run(&["pause"], &operator).stdout.starts_with("Paused."));
    assert_eq!(run(&["resume"], &agent).code, 1);
    assert_eq!(switch()["reason"], "paused");
    assert!(!laptop.state().join("paused").exists());
    assert!(run(&["resume"], &operator).stdout.starts_with("Resumed."));
    assert_eq!(switch()["ok"], true);
}
