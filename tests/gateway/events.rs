//! `bmahs_wait`, and `discover --watch`.

use std::{
    io::{BufRead, BufReader},
    process::Stdio,
    sync::{Arc, Mutex},
};

use crate::support::*;

/// A mock that declares events, and sends them on the connection of its latest `who`.
struct Bell {
    mock: Mock,
    wire: Arc<Mutex<Option<Wire>>>,
}

impl Bell {
    fn new(mock: Mock) -> Self {
        let wire = Arc::<Mutex<_>>::default();
        let latest = Arc::clone(&wire);
        let mock = mock.edit(|hello| hello["notifications"] = json!(["event"])).on("who", move |_, wire| {
            // The lock is taken first, so that whoever has seen the reply also finds the wire.
            let mut latest = latest.lock().unwrap();
            wire.ok(json!({}));
            *latest = Some(wire.clone());
        });
        Self { mock, wire }
    }

    fn send(&self, params: Value) {
        eventually("the gateway listens", || self.wire.lock().unwrap().is_some());
        let notification = json!({ "jsonrpc": "2.0", "method": "event", "params": params });
        self.wire.lock().unwrap().as_ref().unwrap().send(&notification);
    }

    fn hang_up(&self) {
        self.wire.lock().unwrap().take().unwrap().close();
    }
}

/// A cursor from which nothing of `device` is lost.
fn listen(client: &mut Client, device: &str) -> Value {
    client.ok("bmahs_wait", json!({ "device": device, "seconds": 0 }))["cursor"].clone()
}

fn kinds(result: &Value) -> Vec<&str> {
    result["events"].as_array().unwrap().iter().map(|event| event["event"].as_str().unwrap()).collect()
}

#[test]
fn a_doorbell_press_ends_a_wait() {
    let house = House::new("1.2");
    let (lan, hosted) = (house.product(), Product::new(&[]));
    for mut client in [lan.serve(), hosted.demo()] {
        let cursor = listen(&mut client, "Doorbell");
        let waiting = client.begin("bmahs_wait", json!({ "device": "Doorbell", "name": "ring", "cursor": cursor }));
        client.ok("demo-light__on", json!({}));
        client.ok("demo-doorbell__press", json!({ "after": 0.05 }));
        let rung = client.finish(waiting);
        assert_eq!(kinds(&rung), ["reported"]);
        assert_eq!(
            (&rung["events"][0]["device"], &rung["events"][0]["data"]),
            (&json!("demo-doorbell"), &json!({ "rings": 1 }))
        );

        // A press between two waits is not lost, and none is told twice.
        client.ok("demo-doorbell__press", json!({}));
        let next = client.ok("bmahs_wait", json!({ "device": "Doorbell", "name": "ring", "cursor": rung["cursor"] }));
        assert_eq!((&next["count"], &next["events"][0]["data"]["rings"]), (&json!(1), &json!(2)));
        assert_eq!(
            client.ok("bmahs_wait", json!({ "seconds": 0, "name": "ring", "cursor": next["cursor"] }))["count"],
            0
        );
        let holders = client.ok("bmahs_wait", json!({ "cursor": cursor, "kinds": ["holder"], "type": "doorbell" }));
        assert_eq!(kinds(&holders), ["holder"]);
    }
}

#[test]
fn an_event_is_found_behind_megabytes_of_others() {
    let ids = ["front", "back"];
    let bells = ids.map(|id| Bell::new(Mock::new(id)));
    let mut client = Product::new(&[&bells[0].mock, &bells[1].mock]).serve();
    for (id, bell) in ids.iter().zip(&bells) {
        let cursor = listen(&mut client, id);
        for _ in 0..200 {
            bell.send(json!({ "event": "chatter", "text": "x".repeat(4000) }));
        }
        bell.send(json!({ "event": id }));
        assert_eq!(client.ok("bmahs_wait", json!({ "device": id, "name": id, "cursor": cursor }))["count"], 1);
    }
    let found = client.ok("bmahs_wait", json!({ "name": "back", "cursor": "0", "seconds": 0 }));
    assert_eq!((kinds(&found), &found["events"][0]["device"]), (vec!["reported"], &json!("back")));
}

#[test]
fn a_device_that_reports_only_to_a_listener_learns_of_the_wait() {
    let house = House::new("1.2");
    let (lan, hosted) = (house.product(), Product::new(&[]));
    for mut client in [lan.serve(), hosted.demo()] {
        assert_eq!(
            client.ok(
                "bmahs_wait",
                json!({ "cursor": "0", "seconds": 0, "reading": "temperature", "type": "thermostat" })
            )["count"],
            0
        );
        let read = client.ok("bmahs_wait", json!({ "device": "demo-thermostat", "reading": "temperature" }));
        assert_eq!(read["events"][0]["readings"]["temperature"], json!({ "value": 20.5, "unit": "°C" }));
    }
}

#[cfg(feature = "ble")]
#[test]
fn bluetooth_readings_come_from_advertisements_and_over_a_link() {
    let product = Product::new(&[]).env("BMAHS_BLE", "sim");
    let mut client = Client::spawn(product.command(&["serve"]));
    client.initialize("2025-11-25", json!({}));
    for (device, reading) in [("Bedroom thermometer", "humidity"), ("Heart rate strap", "heart_rate")] {
        let read = client.ok("bmahs_wait", json!({ "device": device, "reading": reading, "above": 40, "cursor": "0" }));
        assert!(read["events"][0]["readings"][reading]["value"].as_f64() > Some(40.0), "{read}");
    }
}

#[test]
fn a_reading_that_the_device_does_not_have_is_refused_with_candidates() {
    let mut client = Product::new(&[]).demo();
    let wait = |device: &str, reading: &str| json!({ "device": device, "reading": reading, "below": 25, "seconds": 0 });
    assert_eq!(client.fails("bad-arg", "bmahs_wait", wait("demo-thermostat", "temp"))["candidates"][0], "temperature");
    assert_eq!(client.fails("bad-arg", "bmahs_wait", wait("demo-switch", "temperature"))["candidates"], json!(["on"]));
    let any_level = json!({ "device": "demo-light", "reading": "level", "seconds": 0 });
    client.ok("bmahs_wait", any_level);
    let devices = ["demo-light", "demo-thermostat"];
    client.ok("bmahs_wait", json!({ "devices": devices, "reading": "temperature", "seconds": 0 }));
    client.ok("bmahs_wait", json!({ "device": "demo-doorbell", "name": "ring", "reading": "volume", "seconds": 0 }));
}

#[cfg(feature = "ble")]
#[test]
fn a_bluetooth_sensor_has_the_readings_that_it_advertises() {
    let product = Product::new(&[]).env("BMAHS_BLE", "sim");
    let mut client = product.serve();
    let wait =
        |reading: &str| json!({ "device": "Bedroom thermometer", "reading": reading, "below": 25, "seconds": 0 });
    assert_eq!(client.fails("bad-arg", "bmahs_wait", wait("temp"))["candidates"][0], "temperature");
    client.ok("bmahs_wait", wait("humidity"));
}

#[test]
fn a_device_that_declares_no_readings_has_those_that_it_has_reported() {
    let sensor = Bell::new(Mock::new("sensor").on("status", |_, wire| wire.ok(json!({}))));
    let product = Product::new(&[&sensor.mock]);
    let mut client = product.serve();
    let wait = |reading: &str| json!({ "device": "sensor", "reading": reading, "seconds": 0 });
    let cursor = client.ok("bmahs_wait", wait("wind"))["cursor"].take();
    sensor.send(json!({ "event": "readings", "readings": { "wind_speed": { "value": 3 } } }));
    client.ok("bmahs_wait", json!({ "cursor": cursor, "kinds": ["readings"] }));
    assert_eq!(client.fails("bad-arg", "bmahs_wait", wait("wind"))["candidates"], json!(["wind_speed"]));
    client.ok("bmahs_wait", wait("wind_speed"));
}

#[test]
fn a_threshold_picks_readings_and_numbers_of_any_event() {
    let sensor = Bell::new(Mock::new("sensor"));
    let product = Product::new(&[&sensor.mock]);
    let mut client = product.serve();
    let cursor = listen(&mut client, "sensor");
    for value in [10, 20] {
        sensor.send(json!({ "event": "readings", "readings": { "t": { "value": value } } }));
    }
    sensor.send(json!({ "event": "last", "t": 30 }));
    client.ok("bmahs_wait", json!({ "cursor": cursor, "name": "last" }));
    for (above, below, count) in
        [(None, None, 3), (Some(20), None, 1), (None, Some(21), 2), (Some(10), Some(30), 1), (Some(25), Some(15), 2)]
    {
        let found =
            client.ok("bmahs_wait", json!({ "cursor": cursor, "reading": "t", "above": above, "below": below }));
        assert_eq!(found["count"], count, "{above:?} {below:?}");
    }
    for bad in [
        json!({ "above": 1 }),
        json!({ "cursor": "soon" }),
        json!({ "seconds": 51 }),
        json!({ "kinds": ["ring"] }),
        json!({ "device": "sensr" }),
    ] {
        client.fails("bad-arg", "bmahs_wait", bad);
    }
}

#[test]
fn promise_8_a_flood_pushes_out_only_its_own_events_and_says_so() {
    let (bell, chatty) = (Bell::new(Mock::new("bell")), Bell::new(Mock::new("chatty")));
    let product = Product::new(&[&bell.mock, &chatty.mock]);
    let mut client = product.serve();
    listen(&mut client, "chatty");
    let cursor = listen(&mut client, "bell");
    bell.send(json!({ "event": "ring", "picture": "x".repeat(500_000) }));
    let rung = client.ok("bmahs_wait", json!({ "cursor": cursor }));
    assert!(rung["events"][0]["name"] == "ring" && rung.to_string().len() < 1000);
    for count in 0..6000 {
        chatty.send(json!({ "event": "tick", "count": count }));
    }
    eventually("the flood is over", || {
        let last = client.ok("bmahs_wait", json!({ "cursor": cursor, "reading": "count", "above": 5998 }));
        kinds(&last).contains(&"reported")
    });

    assert_eq!(kinds(&client.ok("bmahs_wait", json!({ "cursor": cursor, "device": "bell" }))), ["reported"]);
    let first = client.ok("bmahs_wait", json!({ "cursor": cursor }));
    assert_eq!((&first["events"][0]["event"], &first["events"][0]["devices"]), (&json!("missed"), &json!(["chatty"])));
    assert_eq!((&first["events"][1]["name"], &first["more"]), (&json!("ring"), &json!(true)));
    let second = client.ok("bmahs_wait", json!({ "cursor": first["cursor"] }));
    assert_eq!(kinds(&first).len() + kinds(&second).len(), 2 + 256);
}

#[test]
fn a_gap_in_listening_or_a_restart_is_said_to_be_one() {
    let bell = Bell::new(Mock::new("bell"));
    let product = Product::new(&[&bell.mock]);
    let mut client = product.serve();
    let cursor = listen(&mut client, "bell");
    let waiting = client.begin("bmahs_wait", json!({ "device": "bell", "cursor": cursor, "name": "ring" }));
    bell.hang_up();
    bell.send(json!({ "event": "ring" }));
    let rung = client.finish(waiting);
    assert_eq!(kinds(&rung), ["missed", "reported"]);
    assert_eq!(
        client.ok("bmahs_wait", json!({ "device": "bell", "cursor": rung["cursor"], "seconds": 0 }))["count"],
        0
    );

    let later = product.serve().ok("bmahs_wait", json!({ "cursor": rung["cursor"] }));
    assert_eq!(kinds(&later), ["missed", "arrived"]);
}

#[test]
fn promise_12_only_a_wait_that_names_a_device_keeps_its_connection() {
    let (named, other) = (Bell::new(Mock::new("named")), Bell::new(Mock::new("other")));
    let product = Product::new(&[&named.mock, &other.mock]);
    let mut client = product.serve();
    let cursor = listen(&mut client, "named");
    let naming = json!({ "device": "named", "cursor": cursor, "name": "ring", "seconds": 50 });
    let waits = [naming.clone(), naming, json!({ "cursor": cursor, "name": "ring", "seconds": 50 })]
        .map(|wait| client.begin("bmahs_wait", wait));
    client.ok("named__on", json!({}));
    client.ok("bmahs_refresh", json!({}));
    client.ok("other__on", json!({}));
    eventually("the idle connection closes", || other.mock.connections().1 == 0);
    named.send(json!({ "event": "ring" }));
    for wait in waits {
        assert_eq!(kinds(&client.finish(wait)), ["reported"]);
    }
    assert_eq!((named.mock.connections(), other.mock.actions()), ((1, 1), vec!["on".into()]));
    assert_eq!(named.mock.actions(), ["who", "on", "describe"]);
    eventually("the other closes too", || named.mock.connections().1 == 0);
}

#[test]
fn promise_6_and_7_events_hold_no_secret_and_follow_policy() {
    let (bell, private) = (Bell::new(Mock::new("bell").exclusive()), Bell::new(Mock::new("private")));
    let hidden = Mock::new("hidden");
    let product = Product::new(&[&bell.mock, &private.mock, &hidden]).expecting(2);
    let product = product.config("tool_deny = [\"private__status\"]\n[devices.hidden]\nhidden = true");
    let mut client = product.serve();
    listen(&mut client, "private");
    listen(&mut client, "bell");
    client.ok("bell__on", json!({}));
    private.send(json!({ "event": "motion" }));
    client.ok("private__on", json!({}));
    let token = &bell.mock.tokens()[0];
    bell.send(json!({ "event": token, "note": format!("use {token} at tcp://127.0.0.1:1"), "pin": "4711" }));
    let reported = client.ok("bmahs_wait", json!({ "cursor": "0", "kinds": ["reported"] }));
    assert_eq!((&reported["count"], &reported["events"][0]["name"]), (&json!(1), &json!("[hidden]")));
    assert_eq!(reported["events"][0]["data"], json!({ "note": "use [hidden] at [hidden]", "pin": "[hidden]" }));
    assert_eq!(client.ok("bmahs_wait", json!({ "cursor": "0", "kinds": ["arrived"] }))["count"], 2);
    client.fails("bad-arg", "bmahs_wait", json!({ "device": "hidden", "seconds": 0 }));
}

#[test]
fn watching_from_the_command_line_gives_the_events_of_a_wait() {
    let bell = Bell::new(Mock::new("bell"));
    let product = Product::new(&[&bell.mock]);
    let ring = json!({ "event": "ring", "door": "front" });
    let timeless = |mut event: Value| event.as_object_mut().unwrap().remove("time").map(|_| event).unwrap();
    let mut client = product.serve();
    let cursor = listen(&mut client, "bell");
    bell.send(ring.clone());
    client.ok("bmahs_wait", json!({ "cursor": cursor }));
    let waited = client.ok("bmahs_wait", json!({ "cursor": "0" }))["events"].as_array().unwrap().clone();
    bell.hang_up();

    let mut watcher =
        product.command(&["discover", "--watch", "--json", "--device", "bell"]).stdout(Stdio::piped()).spawn().unwrap();
    bell.send(ring);
    let lines = BufReader::new(watcher.stdout.take().unwrap()).lines().take(2);
    let watched: Vec<_> = lines.map(|line| timeless(serde_json::from_str(&line.unwrap()).unwrap())).collect();
    watcher.kill().unwrap();
    watcher.wait().unwrap();
    assert_eq!(watched, waited.into_iter().map(timeless).collect::<Vec<_>>());
}
