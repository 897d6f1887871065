//! The store on a sound file.

use super::*;
use crate::{
    clock::Time,
    record::{TimedValue, ValueKind},
};

pub fn record(number: u8, temperature: f64, at: i64) -> PeripheralRecord {
    let mut record = PeripheralRecord {
        last_heard: Some(Time::from(at)),
        ..PeripheralRecord::new(Address::Mac([2, 0, 0, 0, 0, number]))
    };
    let reading = TimedValue { value: temperature.into(), unit: Some("°C".into()), at: Time::from(at) };
    record.values.merge(ValueKind::Reading, "temperature", reading, Time::from(at));
    record
}

pub fn two_stores(limit: usize) -> (tempfile::TempDir, Store, Store) {
    let folder = tempfile::tempdir().unwrap();
    let store = || Store::new(folder.path().join("state/ble.sqlite"), limit);
    let first = store();
    let second = store();
    (folder, first, second)
}

#[test]
fn no_file_is_made_until_there_is_something_to_keep() {
    let (_folder, mut store, _) = two_stores(10);
    assert_eq!(store.changes().unwrap(), []);
    assert!(!store.database.path().exists());
    store.save(&[record(1, 21.5, 1000)]).unwrap();
    #[cfg(unix)]
    assert_eq!(std::os::unix::fs::MetadataExt::mode(&store.database.path().metadata().unwrap()) & 0o777, 0o600);
}

#[test]
fn of_two_processes_the_later_reading_is_kept() {
    let (_folder, mut first, mut second) = two_stores(10);
    first.save(&[record(1, 22.0, 2000)]).unwrap();
    second.save(&[record(1, 21.0, 1000)]).unwrap();
    assert_eq!(second.changes().unwrap(), [record(1, 22.0, 2000)]);
    assert_eq!(second.changes().unwrap(), []);
}

#[test]
fn a_process_that_still_hears_a_forgotten_peripheral_does_not_bring_it_back() {
    let (_folder, mut first, mut second) = two_stores(10);
    first.save(&[record(1, 21.0, 1000)]).unwrap();
    let forgotten = PeripheralRecord::forgotten(record(1, 0.0, 0).address);
    second.choose(&forgotten).unwrap();
    first.save(&[record(1, 22.0, 2000)]).unwrap();
    assert_eq!(first.changes().unwrap(), [forgotten]);
}

#[test]
fn passers_by_are_pruned_before_anything_chosen_or_settled() {
    let (_folder, mut store, _) = two_stores(2);
    let added = PeripheralRecord {
        choice: Choice::Added { name: Some("Lamp".into()), is_named_by_agent: true },
        ..record(1, 0.0, 1)
    };
    let mut settled = record(2, 0.0, 2);
    settled.description.is_settled = true;
    store.choose(&added).unwrap();
    store.save(&[settled.clone(), record(3, 0.0, 3), record(4, 0.0, 4)]).unwrap();
    assert_eq!(store.changes().unwrap(), [added, settled, record(4, 0.0, 4)]);
}

#[test]
fn a_low_limit_drops_nothing_that_lives_here() {
    let (_folder, mut store, _) = two_stores(0);
    let now = Time::now().millis();
    let mut configured = record(1, 0.0, 1);
    configured.description.is_configured = true;
    let mut settled = record(2, 0.0, now);
    settled.description.is_settled = true;
    let mut gone = record(4, 0.0, 1);
    gone.description.is_settled = true;
    let passing = record(5, 0.0, now);
    let mut sleepy = record(3, 0.0, now);
    let door = serde_json::json!({"format": "", "model": "", "kind": "", "sleepy": true, "encrypted": false});
    sleepy.description.identity = serde_json::from_value(door).unwrap();
    store.save(&[configured.clone(), settled.clone(), sleepy.clone(), gone, passing]).unwrap();
    assert_eq!(store.changes().unwrap(), [configured, settled, sleepy]);
}

#[test]
fn a_file_from_a_newer_program_is_named_and_left_alone() {
    let (_folder, mut first, mut second) = two_stores(10);
    first.save(&[record(1, 21.0, 1000)]).unwrap();
    Connection::open(first.database.path()).unwrap().pragma_update(None, "user_version", 99).unwrap();
    let before = std::fs::read(first.database.path()).unwrap();
    assert!(second.save(&[]).unwrap_err().to_string().contains("ble.sqlite: a newer version"));
    assert_eq!(std::fs::read(first.database.path()).unwrap(), before);
    assert_eq!(second.database.last_damage(), None);
}
