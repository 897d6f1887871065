//! What the bridge keeps on disk.

use std::{fs, path::PathBuf};

use serde_json::json;
use tempfile::TempDir;

use super::*;

/// The first release wrote this for the simulated house, with its thermometer named and its door forgotten.
const FORMAT_1: &[u8] = include_bytes!("../data/ble-format-1.sqlite");
const NURSERY: &str = "ble-c2de00000001";
const DOOR: &str = "ble-c2de00000002";

fn stored(bytes: &[u8]) -> (TempDir, PathBuf) {
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("ble.sqlite");
    fs::write(&file, bytes).unwrap();
    (folder, file)
}

async fn house(file: &Path) -> Bench {
    let bench = Bench::on(Sim::house(), Settings { store: Some(file.into()), ..Settings::default() }).await;
    bench.call("ble", "scan", json!({"seconds": 0.1})).await.unwrap();
    bench
}

fn periods(file: &Path) -> i64 {
    let db = rusqlite::Connection::open(file).unwrap();
    db.query_row("SELECT count(*) FROM history", [], |row| row.get(0)).unwrap()
}

#[tokio::test]
async fn a_file_of_the_first_release_opens_whole_even_without_its_first_page() {
    let mut headless = FORMAT_1.to_vec();
    headless[..4096].fill(0);
    for (bytes, is_damaged) in [(FORMAT_1, false), (&headless, true)] {
        let (folder, file) = stored(bytes);
        let bench = house(&file).await;
        assert_eq!(bench.host(NURSERY).hello().identity.name, "Nursery");
        assert!(!bench.ids().contains(&DOOR.into()));
        assert_eq!(periods(&file), 9);

        let names = fs::read_dir(folder.path()).unwrap().map(|file| file.unwrap().file_name().into_string().unwrap());
        assert_eq!(names.filter(|name| name.starts_with("ble.sqlite.damaged")).count(), usize::from(is_damaged));
    }
}

#[tokio::test]
async fn a_gateway_that_loses_its_file_while_running_saves_what_it_knows_again() {
    let (_folder, file) = stored(FORMAT_1);
    let first = house(&file).await;
    fs::write(&file, "").unwrap();
    first.call("ble", "add", json!({"peripheral": "Night light"})).await.unwrap();
    first.bridge.stop().await;

    let second = Bench::new([], Settings { store: Some(file.clone()), ..Settings::default() }).await;
    assert_eq!(second.host(NURSERY).hello().identity.name, "Nursery");
    assert_eq!(second.ids().len(), 6);
    assert!(!house(&file).await.ids().contains(&DOOR.into()));
}

async fn by_agent(bench: &Bench, action: &str, args: Value) -> Result<Value, Failure> {
    let context = Context::new("agent", Duration::from_secs(30));
    bench.host("ble").call(action, args.as_object().unwrap(), None, context).await.outcome.map(Value::Object)
}

#[tokio::test]
async fn an_agent_cannot_forget_a_name_that_no_gateway_has_taken_over() {
    let (_folder, file) = stored(FORMAT_1);
    let bench = house(&file).await;
    by_agent(&bench, "add", json!({"peripheral": NURSERY})).await.unwrap();
    let failure = by_agent(&bench, "forget", json!({"peripheral": NURSERY})).await.unwrap_err();
    assert!(failure.code.name() == "denied" && failure.message.contains("operator named"), "{failure}");
    assert_eq!(house(&file).await.host(NURSERY).hello().identity.name, "Nursery");

    bench.bridge.drop_kept_name(NURSERY).await;
    assert!(house(&file).await.bridge.kept_names().await.is_empty());
    assert_eq!(periods(&file), 9);
    bench.call("ble", "forget", json!({"peripheral": NURSERY})).await.unwrap();
    assert_eq!(periods(&file), 0);
}

#[tokio::test]
async fn a_key_that_changes_while_the_gateway_is_stopped_starts_a_new_count() {
    let folder = tempfile::tempdir().unwrap();
    // Each is a battery level under that key: 80 with the counter at 500, then 70 with the counter at 1.
    let runs = [("11", "414abdf4010000e8e61443", 80), ("22", "41d08401000000d4e4b4fc", 70)];
    for (key_byte, packet, battery) in runs {
        let mut settings = Settings { store: Some(folder.path().join("ble.sqlite")), ..Settings::default() };
        settings.peripherals.entry(address(1)).or_default().key = key_byte.repeat(16).parse().ok();
        let mut sensor = thermometer(1).service_data(BTHOME, &hex::decode(packet).unwrap());
        sensor.sighting.advertisement.address = address(1).mac();
        let bench = Bench::new([sensor], settings).await;
        bench.call("ble", "scan", json!({"seconds": 0.1})).await.unwrap();
        let result = bench.read(1).await.unwrap();
        assert_eq!(result["readings"]["battery"]["value"], battery, "{result}");
        bench.bridge.stop().await;
    }
}
