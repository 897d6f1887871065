//! `bmahs_screenshot`.

use std::{
    io::{Read, Write},
    net::TcpListener,
    path::Path,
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
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = listener.local_addr().unwrap().port();
    std::thread::spawn(move || {
        for mut stream in listener.incoming().map_while(Result::ok) {
            let _ = stream.read(&mut [0; 256]);
            let _ = stream.write_all(&[&[0], &length.to_be_bytes()[..], &[0, 64, 0, 64, 1, 1], &payload].concat());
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
    assert_eq!(Path::new(result["saved_to"].as_str().unwrap()).parent().unwrap(), product.state().join("captures"));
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
