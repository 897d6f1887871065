use std::{fs, path::Path, time::Duration};

use bmahs_ble::radio::{Characteristic, Properties, Service, Sighting, Table};
use bmahs_ble_decode::{Address, Advertisement, uuid16};
use bmahs_protocol::fields;
use serde_json::{Value, json};

use super::*;
use crate::{
    blea,
    problem::{Problem, Reason},
};

const MAC: [u8; 6] = [0xa4, 0xc1, 0x38, 0x0a, 0x1b, 0x2c];
const BATTERY: &str = "00002a19-0000-1000-8000-00805f9b34fb";
const TEMPERATURE: &str = "00002a6e-0000-1000-8000-00805f9b34fb";

fn start(path: &Path, may_replace: bool, redact_identifiers: bool) -> Result<Writer, Problem> {
    let parameters = Parameters {
        selector: "a4c1380a1b2c".into(),
        service_uuid: None,
        max_reads: 128,
        read_offset: 0,
        observe_duration: 1.0,
        timeout: 1.0,
        redact_identifiers,
    };
    Writer::start(path, may_replace, parameters, "test", Some(Address::Mac(MAC)))
}

/// A battery that notifies these levels a second apart, and two thermometers with one UUID.
fn written(name: &str, rssi: i16, levels: &[u8], redact: bool, more: impl FnOnce(&mut Writer)) -> String {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("test.blea.jsonl");
    let mut writer = start(&path, false, redact).unwrap();
    let backwards = MAC.into_iter().rev().collect();
    let advertisement = Advertisement {
        local_name: Some(name.into()),
        manufacturer_data: [(1, backwards)].into(),
        ..Default::default()
    };
    let sighting = Sighting { rssi: Some(rssi), ..Sighting::new(Address::Mac(MAC), advertisement) };
    writer.advertisement(blea::device(&(&sighting).into()));
    let characteristics = [(0x2a6e, 2, 0x02), (0x2a6e, 3, 0x02), (0x2a19, 4, 0x12)].map(|(uuid, handle, bits)| {
        let (service, properties) = (uuid16(0x181a), Properties(bits));
        Characteristic { service, uuid: uuid16(uuid), handle, properties, descriptors: Vec::new() }
    });
    let service = Service { uuid: uuid16(0x181a), handle: 1, characteristics: characteristics.into() };
    writer.profile(blea::profile(&(&Table { services: vec![service] }).into()));
    writer.read(TEMPERATURE, Ok(&blea::bytes(&2000i16.to_le_bytes())));
    writer.read(TEMPERATURE, Ok(&blea::bytes(&(-350i16).to_le_bytes())));
    for (second, level) in levels.iter().enumerate() {
        writer.notification(&json!(format!("2026-01-01T00:00:{second:02}.000Z")), BATTERY, &blea::bytes(&[*level]));
    }
    more(&mut writer);
    writer.finish(Ok(Completed { readable: 3, observation: None })).unwrap();
    fs::read_to_string(path).unwrap()
}

pub(crate) fn sample(levels: &[u8]) -> String {
    written("Sensor", -50, levels, false, |_| {})
}

pub(crate) fn recording(text: &str, speed: f64) -> Recording {
    Recording::new(parse(text), speed).unwrap()
}

fn parse(text: &str) -> Capture {
    read::read(text.as_bytes()).unwrap()
}

fn changes(before: &str, after: &str, rules: DiffOptions) -> Value {
    json!(diff(&parse(before), &parse(after), rules).unwrap())
}

fn ask(recording: &Recording, query: Query) -> Result<Value, Problem> {
    recording.answer(&query, Duration::from_secs(1)).map(|answer| json!(answer))
}

#[test]
fn a_file_is_ascii_and_gives_back_any_name() {
    let name = "温度\u{2028}\u{85}😀\n";
    let text = written(name, -50, &[], false, |_| {});
    assert!(text.is_ascii());
    assert_eq!(parse(&text).device.shown_name(), name);
}

#[test]
fn a_file_as_an_editor_saves_it_is_the_same_capture() {
    let clean = sample(&[0xab]);
    let edited = format!("\u{feff}{}\r\n", clean.replace('\n', "\r\n\r\n"))
        .replace(BATTERY, "0x2A19")
        .replace("\"ab\"", "\"AB\"");
    assert_eq!(changes(&clean, &edited, DiffOptions::default())["status"], "identical");
}

#[test]
fn a_damaged_file_is_refused_with_its_line() {
    let clean = sample(&[100]);
    for (from, to, line, says) in [
        ("\"hex\":\"64\"", "\"hex\":\"65\"", 6, "`base64` disagrees"),
        ("\"utf8\":\"d\"", "\"utf8\":\"e\"", 6, "`utf8` disagrees"),
        ("\"sequence\":3", "\"sequence\":4", 3, "where 3 is due"),
        ("00.000Z", "00.000+00:00", 6, "UTC time"),
        ("\"read_only\":true", "\"read_only\":false", 1, "read_only"),
        ("\"schema_version\":\"1.0\"", "\"schema_version\":\"2.0\"", 1, "schema_version"),
        ("\"kind\":\"read\"", "\"kind\":\"write\"", 4, "unknown variant"),
        ("\"rssi\":-50,", "", 2, "rssi"),
        ("\"notification\":1", "\"notification\":2", 7, "counts"),
    ] {
        let (place, message) = read::read(clean.replacen(from, to, 1).as_bytes()).unwrap_err();
        assert!(place == Some(line) && message.contains(says), "{to}: {place:?} {message}");
    }
    for end in 0..clean.trim_end().len() {
        assert!(read::read(&clean.as_bytes()[..end]).is_err(), "cut at {end}");
    }
    assert!(read::read(std::io::BufReader::new(std::io::repeat(b' '))).unwrap_err().1.contains("longer than"));
}

#[test]
fn no_change_of_one_byte_makes_a_reader_panic() {
    let clean = sample(&[1, 2]);
    let original = parse(&clean);
    let mut random = fastrand::Rng::with_seed(7);
    let mut accepted = 0;
    for _ in 0..500 {
        let mut bytes = clean.clone().into_bytes();
        bytes[random.usize(..clean.len())] = random.u8(b' '..);
        let Ok(capture) = read::read(&*bytes) else { continue };
        diff(&original, &capture, DiffOptions { allow_different_devices: true, ..DiffOptions::default() }).unwrap();
        accepted += usize::from(Recording::new(capture, 0.0).is_ok_and(|it| ask(&it, Query::Inspect).is_ok()));
    }
    assert!((1..500).contains(&accepted));
}

#[test]
fn a_diff_names_each_change_once() {
    let result =
        changes(&sample(&[9, 8]), &sample(&[9, 7, 6]), DiffOptions { fail_on_change: true, ..DiffOptions::default() });
    let paths =
        |kind| result["changes"][kind].as_array().unwrap().iter().map(|it| it["path"].clone()).collect::<Value>();
    assert_eq!(paths("added"), json!(["/notifications/sequence/2"]));
    let counts = format!("/notifications/counts/{BATTERY}");
    assert_eq!(paths("changed"), json!(["/notifications/count", counts, "/notifications/sequence/1/value"]));
    assert_eq!((&result["changes"]["changed"][2]["after"]["hex"], &result["exit_code"]), (&json!("07"), &json!(3)));
}

#[test]
fn rssi_may_drift_and_the_device_may_not() {
    let at = |rssi| written("Sensor", rssi, &[], false, |_| {});
    assert_eq!(changes(&at(-50), &at(-55), DiffOptions::default())["status"], "identical");
    assert_eq!(changes(&at(-50), &at(-56), DiffOptions::default())["changes"]["changed"][0]["delta_dbm"], -6.0);
    assert_eq!(
        changes(&at(-50), &at(-51), DiffOptions { strict_rssi: true, ..DiffOptions::default() })["status"],
        "changed"
    );
    let one = parse(&at(-50));
    let other = parse(&at(-50).replace("A4:C1", "B4:C1"));
    assert_eq!(diff(&one, &other, DiffOptions::default()).err().unwrap().exit_code(), 7);
}

#[test]
fn redaction_leaves_the_address_nowhere() {
    let text = written("ATC_0A1B2C", -50, &[], true, |writer| {
        writer.read("2a23", Ok(&blea::bytes(&[0x2c, 0x1b, 0x0a, 0xfe, 0xff, 0x38, 0xc1, 0xa4])));
        writer.read("2a25", Ok(&blea::bytes(b"SN a4:c1:38:0a:1b:2c v1")));
        writer.notification(
            &json!("2026-01-01T00:00:00.000Z"),
            BATTERY,
            &blea::bytes(&[&[1], &MAC[..], &[2]].concat()),
        );
        let message = "No /org/bluez/hci0/dev_A4_C1_38_0A_1B_2C (ble-a4c1380a1b2c), only 11:22:33:44:55:66";
        let problem = Problem::new(Reason::Timeout, message).with("candidates", vec!["11:22:33:44:55:66"]);
        writer.error("subscribe", Some(BATTERY), problem);
    });
    let bare = text.to_lowercase().replace([':', '_'], "");
    for secret in ["0a1b2c", "2c1b0a", "a4c138", "38c1a4", "112233445566", &hex::encode("1b:2c")] {
        assert!(!bare.contains(secret), "{secret} in {text}");
    }
    let capture = parse(&text);
    assert_eq!((&*capture.device.identifier, capture.device.shown_name()), ("redacted:device-1", "ATC_000001"));
    assert_eq!(*capture.notifications[0].value, [1, 2, 0, 0, 0, 0, 1, 2]);
    assert_eq!(capture.reads[0].outcome, Ok(2000i16.to_le_bytes().into()));
}

#[test]
fn a_file_is_replaced_only_from_the_command_line_and_never_by_a_failure() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("kept.blea.jsonl");
    let racing = start(&path, false, false).unwrap();
    fs::write(&path, "earlier").unwrap();
    assert!(racing.finish(Ok(Completed::default())).is_err() && start(&path, false, false).is_err());
    let aborted = Aborted { stage: "discover", problem: Problem::config("No.") };
    let failed = start(&path, true, false).unwrap().finish(Err(aborted)).unwrap();
    assert_eq!((&failed["output"], &*fs::read_to_string(&path).unwrap()), (&Value::Null, "earlier"));
    start(&path, true, false).unwrap().finish(Ok(Completed::default())).unwrap();
    assert!(fs::read_to_string(&path).unwrap().contains("summary"));
    assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 1);
}

#[test]
fn a_replay_tells_twins_apart_and_makes_nothing_up() {
    let recording = recording(&sample(&[9, 8, 7]), 0.0);
    let read = |text: &str| ask(&recording, Query::Read(text.into()));
    assert_eq!(read("2a6e#2").unwrap()["decoded"]["temperature"]["value"], -3.5);
    assert_eq!(read("2a6e").unwrap_err().reason(), "config_error");
    assert_eq!(read("2a19").unwrap_err().reason(), "replay_miss");
    let observed =
        ask(&recording, Query::Observe(vec!["2A19".into(), BATTERY.into()], Duration::from_secs(1))).unwrap();
    assert_eq!(observed["notification_counts"], Value::from(fields! { BATTERY: 2 }));
    assert_eq!(observed["notifications"][1]["timestamp"], "2026-01-01T00:00:01.000Z");
    assert!(recording.check_selector("name:sensor").is_ok() && recording.check_selector("ble-a4c1380a1b2c").is_ok());
    assert_eq!(recording.check_selector("id:A4:C1:38:0A:1B:2D").unwrap_err().exit_code(), 4);
}
