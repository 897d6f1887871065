//! `bmahs_screenshot`.

use std::{
    io::{Read, Write},
    net::TcpListener,
    path::Path,
    sync::{Arc, Mutex},
    time::Duration,
};

use base64::{Engine, prelude::BASE64_STANDARD};

use crate::support::*;

/// The result's JSON, and its image if it has one.
fn screenshot(client: &mut Client, arguments: Value) -> (Value, Option<Vec<u8>>) {
    let reply = client.request("tools/call", json!({ "name": "bmahs_screenshot", "arguments": arguments }));
    let content = &reply["result"]["content"];
    let image = content[1]["data"].as_str().map(|data| BASE64_STANDARD.decode(data).unwrap());
    (serde_json::from_str(content[0]["text"].as_str().unwrap()).unwrap(), image)
}

/// A device whose stream, said to be on `host`, gives one frame that claims `length` bytes.
fn panel(id: &str, host: &'static str, length: u32, payload: Vec<u8>) -> Mock {
    coded_panel(id, host, 1, length, payload)
}

fn coded_panel(id: &str, host: &'static str, codec: u8, length: u32, payload: Vec<u8>) -> Mock {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = listener.local_addr().unwrap().port();
    std::thread::spawn(move || {
        for mut stream in listener.incoming().map_while(Result::ok) {
            let _ = stream.read(&mut [0; 256]);
            let _ = stream.write_all(&[&[0], &length.to_be_bytes()[..], &[0, 64, 0, 64, codec, 1], &payload].concat());
        }
    });
    let mock = Mock::new(id).exclusive().operation("ui.start", json!([])).operation("ui.stop", json!([]));
    mock.on("ui.start", move |_, wire| wire.ok(json!({ "ui": format!("tcp://{host}:{port}") })))
}

#[test]
fn the_demo_panel_shows_what_has_changed() {
    let mut client = Product::new(&[]).demo();
    let (result, before) = screenshot(&mut client, json!({ "device": "demo-panel" }));
    assert_eq!(std::fs::read(result["saved_to"].as_str().unwrap()).ok(), before);
    assert_eq!(image::load_from_memory(before.as_ref().unwrap()).unwrap().width(), result["width"]);
    client.ok("demo-light__on", json!({}));
    let (second, after) = screenshot(&mut client, json!({ "device": "demo-panel", "max_width": 5000 }));
    assert!(after != before && second["saved_to"] != result["saved_to"]);
    let (_, small) = screenshot(&mut client, json!({ "device": "demo-panel", "max_width": 120 }));
    assert_eq!(image::load_from_memory(&small.unwrap()).unwrap().width(), 120);
    client.fails("bad-arg", "bmahs_screenshot", json!({ "device": "demo-light" }));
    assert!(!client.transcript.contains("tcp://"));
}

#[test]
fn the_demo_panel_refuses_what_it_cannot_draw() {
    let mut client = Product::new(&[]).demo();
    assert_eq!(client.ok("demo-panel__show", json!({ "message": "Café, 20 °C" }))["message"], "Café, 20 °C");
    client.fails("bad-arg", "demo-panel__show", json!({ "message": "晚饭好了" }));
    assert_eq!(client.ok("demo-panel__status", json!({}))["message"], "Café, 20 °C");
}

#[test]
fn promise_11_a_stream_must_be_on_its_devices_host() {
    let panel = panel("panel", "127.0.0.2", 1, vec![0]);
    let refusal = Product::new(&[&panel]).serve().fails("ui-stream", "bmahs_screenshot", json!({ "device": "panel" }));
    assert!(refusal["error"].as_str().unwrap().contains("own host"), "{refusal}");
    assert_eq!(panel.actions(), ["occupy", "ui.start", "ui.stop", "release"]);
}

#[test]
fn promise_9_an_id_cannot_steer_a_screenshot_out_of_its_folder() {
    let panel = panel("../../x", "127.0.0.1", 3, b"abc".into());
    let product = Product::new(&[&panel]);
    let (result, image) = screenshot(&mut product.serve(), json!({ "device": "../../x" }));
    assert_eq!(
        Path::new(result["saved_to"].as_str().unwrap()).parent().unwrap(),
        product.state().join("captures").join("screenshots")
    );
    assert!(image.is_none(), "what is no JPEG must not reach a model's API");
}

#[test]
fn a_large_frame_is_scaled_down_and_a_huge_one_refused() {
    let mut rng = fastrand::Rng::with_seed(1);
    let (noise, mut jpeg) =
        (image::RgbImage::from_fn(800, 500, |_, _| [rng.u8(..), rng.u8(..), rng.u8(..)].into()), Vec::new());
    image::codecs::jpeg::JpegEncoder::new_with_quality(&mut jpeg, 100).encode_image(&noise).unwrap();
    assert!(jpeg.len() > 700_000);
    let (large, huge) =
        (panel("large", "127.0.0.1", jpeg.len() as u32, jpeg), panel("huge", "127.0.0.1", 33 << 20, Vec::new()));
    let product = Product::new(&[&large, &huge]);
    let mut client = product.serve();
    assert!(screenshot(&mut client, json!({ "device": "large" })).1.unwrap().len() <= 700_000);
    assert!(
        client.fails("ui-stream", "bmahs_screenshot", json!({ "device": "huge" }))["error"]
            .as_str()
            .unwrap()
            .contains("32 MiB")
    );
}

/// A touch screen that sends frames of whatever size it is told, whatever was asked for. It knows nothing of scaling.
fn turning_panel() -> (Mock, Arc<Mutex<(u16, u16)>>) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let (port, size) = (listener.local_addr().unwrap().port(), Arc::new(Mutex::new((256, 128))));
    let current = size.clone();
    let frame = move || {
        let ((width, height), mut jpeg): ((u16, u16), _) = (*current.lock().unwrap(), Vec::new());
        let blank = image::GrayImage::new(width.into(), height.into());
        image::codecs::jpeg::JpegEncoder::new(&mut jpeg).encode_image(&blank).unwrap();
        std::thread::sleep(Duration::from_millis(20));
        [&(jpeg.len() as u32).to_be_bytes()[..], &width.to_be_bytes(), &height.to_be_bytes(), &[1, 1], &jpeg].concat()
    };
    std::thread::spawn(move || {
        for mut stream in listener.incoming().map_while(Result::ok) {
            let _ = stream.read(&mut [0; 256]).and_then(|_| stream.write_all(&[0]));
            while stream.write_all(&frame()).is_ok() {}
        }
    });
    let ints = |names: &[&str]| names.iter().map(|name| json!({ "name": name, "type": "int" })).collect();
    let mock = Mock::new("panel").exclusive().operation("ui.start", json!([])).operation("ui.stop", json!([]));
    let mock = mock.operation("tap", ints(&["x", "y"])).operation("swipe", ints(&["x", "y", "x2", "y2"]));
    (mock.on("ui.start", move |_, wire| wire.ok(json!({ "ui": format!("tcp://127.0.0.1:{port}") }))), size)
}

#[test]
fn a_client_looks_at_the_demo_panel_taps_a_button_and_sees_the_change() {
    let houses = ["1.2", "1.1", "1.0", "legacy"].map(House::new);
    let (products, hosted) = (houses.each_ref().map(House::product), Product::new(&[]));
    for mut client in products.iter().map(Product::serve).chain([hosted.demo()]) {
        // The red of the light's tile, in a picture of a quarter of the size.
        let glow = |client: &mut Client| {
            let (_, jpeg) = screenshot(client, json!({ "device": "demo-panel", "max_width": 120 }));
            image::load_from_memory(&jpeg.unwrap()).unwrap().into_rgb8()[(20, 50)][0]
        };
        assert!(glow(&mut client) < 100);
        assert_eq!(client.ok("demo-panel__tap", json!({ "x": 20, "y": 50 }))["touched"], "light");
        assert!(glow(&mut client) > 150);
        // The stream ends with the lease, and the picture still counts.
        client.ok("bmahs_release", json!({ "device": "demo-panel" }));
        client.ok("demo-panel__swipe", json!({ "x": 100, "y": 50, "x2": 100, "y2": 25 }));
        assert_eq!(client.ok("demo-thermostat__status", json!({}))["target"], 21.5);
        client.fails("bad-arg", "demo-panel__tap", json!({ "x": 120, "y": 50 }));
    }
}

#[test]
fn touches_land_where_the_model_saw_them_when_the_frame_changes_size() {
    let (panel, size) = turning_panel();
    let product = Product::new(&[&panel]);
    let mut client = product.serve();
    let resize = |to| *size.lock().unwrap() = to;
    let last =
        |names: &[&str]| names.iter().map(|name| panel.seen().pop().unwrap().params[name].clone()).collect::<Value>();
    let (result, jpeg) = screenshot(&mut client, json!({ "device": "panel", "max_width": 64 }));
    assert_eq!(
        (&result["scaled_to"], image::load_from_memory(&jpeg.unwrap()).unwrap().width()),
        (&json!([64, 32]), 64)
    );
    client.ok("panel__tap", json!({ "x": 10, "y": 31 }));
    assert_eq!(last(&["x", "y"]), json!([42, 126]));
    resize((128, 64));
    eventually("the swipe follows the frame", || {
        client.ok("panel__swipe", json!({ "x": 10, "y": 31, "x2": 63, "y2": 0 }));
        last(&["x", "y", "x2", "y2"]) == json!([21, 63, 127, 1])
    });

    resize((64, 128));
    eventually("a turned screen is refused", || {
        client.call("panel__tap", json!({ "x": 1, "y": 1 }))["code"] == "bad-state"
    });
    screenshot(&mut client, json!({ "device": "panel", "max_width": 64 }));
    client.ok("panel__tap", json!({ "x": 10, "y": 100 }));
    assert_eq!(last(&["x", "y"]), json!([10, 100]));
}

#[cfg(unix)]
#[test]
fn a_touch_in_a_picture_from_before_a_restart_is_refused() {
    for (command, is_restarted) in [("serve", true), ("serve", false), ("connect", true)] {
        let (panel, _) = turning_panel();
        let product = Product::new(&[&panel]);
        let served = product.http(&[]);
        let url = served.url();
        let port = served.port.to_string();
        let args = if command == "connect" { vec![command, &url] } else { vec![command] };
        let mut client = Client::spawn(product.command(&args));
        client.initialize("2025-11-25", json!({}));
        client.await_devices(1);
        let small = json!({ "device": "panel", "max_width": 64 });
        screenshot(&mut client, small.clone());
        served.stop("TERM");
        let _restarted = is_restarted.then(|| product.http(&["--port", &port]));
        eventually("it has a gateway", || client.call("bmahs_devices", json!({}))["total"] == 1);

        let last_x =
            || panel.seen().into_iter().rfind(|seen| seen.action == "tap").map(|mut seen| seen.params["x"].take());
        client.fails("bad-state", "panel__tap", json!({ "x": 10, "y": 31 }));
        assert_eq!(last_x(), None);
        screenshot(&mut client, small);
        client.ok("panel__tap", json!({ "x": 10, "y": 31 }));
        assert_eq!(last_x(), Some(json!(42)));
        client.close_input();
        client.exit();

        // A client that has had no picture goes by the device's own pixels.
        product.serve().ok("panel__tap", json!({ "x": 10, "y": 31 }));
        assert_eq!(last_x(), Some(json!(10)));
    }
}

#[test]
fn a_repeated_screenshot_reuses_the_stream_which_stops_when_unused() {
    let (panel, _) = turning_panel();
    let product = Product::new(&[&panel]);
    let mut client = product.serve();
    // On a loaded machine a frame may be late, and then the stream is rightly started again.
    screenshot(&mut client, json!({ "device": "panel" }));
    eventually("a screenshot sends nothing", || {
        let before = panel.actions().len();
        screenshot(&mut client, json!({ "device": "panel" })).1.is_some() && panel.actions().len() == before
    });
    eventually("the stream stops", || panel.actions().last().unwrap() == "ui.stop");
    assert!(panel.is_held());
}

#[test]
fn an_h264_frame_gets_a_clear_answer() {
    let panel = coded_panel("panel", "127.0.0.1", 2, 4, vec![0, 0, 0, 1]);
    let product = Product::new(&[&panel]);
    let (result, image) = screenshot(&mut product.serve(), json!({ "device": "panel" }));
    assert!(image.is_none() && result["note"].as_str().unwrap().contains("H.264"), "{result}");
    assert!(result["saved_to"].as_str().unwrap().ends_with(".h264"));
}
