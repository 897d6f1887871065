//! The shipped profiles on the virtual peripherals of `data/peripherals.yaml`, which says how to read that file.

use bmahs_ble_decode::{parse_uuid, yaml};
use serde::Deserialize;
use serde_json::json;

use super::*;

#[derive(Clone, Default, Deserialize)]
#[serde(default)]
pub struct VirtualPeripheral {
    pub profile: String,
    name: String,
    services: Vec<String>,
    service_data: BTreeMap<String, String>,
    manufacturer_data: BTreeMap<u16, String>,
    key: Option<String>,
    characteristics: BTreeMap<String, String>,
    values: Vec<String>,
    answers: BTreeMap<String, Vec<String>>,
    notifies: Vec<String>,
    queries: Vec<String>,
    repeats: bool,
    pub cases: Vec<Case>,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Case {
    pub call: String,
    args: serde_json::Map<String, Value>,
    before: Behaviour,
    writes: Vec<String>,
    after: Behaviour,
    readings: BTreeMap<String, Value>,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Behaviour {
    values: Vec<String>,
    answers: BTreeMap<String, Vec<String>>,
}

pub fn virtual_peripherals() -> Vec<VirtualPeripheral> {
    yaml::parse(include_str!("../data/peripherals.yaml"), true).unwrap()
}

pub fn virtual_peripheral(profile: &str) -> VirtualPeripheral {
    virtual_peripherals().into_iter().find(|peripheral| peripheral.profile == profile).unwrap()
}

impl VirtualPeripheral {
    pub fn uuid(&self, characteristic: &str) -> Uuid {
        parse_uuid(&self.characteristics[characteristic]).unwrap()
    }

    /// Grants writes to it, and gives its key.
    pub fn settings(&self) -> Settings {
        let mut settings = granting(&[1]);
        settings.peripherals.entry(address(1)).or_default().key = self.key.as_ref().map(|key| key.parse().unwrap());
        settings
    }

    pub fn build(&self, case: &Case) -> Peripheral {
        let mut peripheral = Peripheral::new(address(1), &self.name).service(uuid16(0xffa0));
        let advertisement = &mut peripheral.sighting.advertisement;
        advertisement.service_uuids = self.services.iter().map(|uuid| parse_uuid(uuid).unwrap()).collect();
        for (uuid, data) in &self.service_data {
            advertisement.service_data.insert(parse_uuid(uuid).unwrap(), bytes(data, &[]));
        }
        for (company, data) in &self.manufacturer_data {
            advertisement.manufacturer_data.insert(*company, bytes(data, &[]));
        }
        for name in self.characteristics.keys() {
            let has_value = self.values.iter().any(|packet| self.split(packet).0 == self.uuid(name));
            let properties = WRITE | NOTIFY | if has_value { READ } else { 0 };
            peripheral = peripheral.characteristic(self.uuid(name), properties, &[]);
        }
        self.set(&mut peripheral, &self.values, &[]);
        self.set(&mut peripheral, &case.before.values, &[]);
        let description = self.clone();
        peripheral =
            peripheral.each_second(move |peripheral, _| description.set(peripheral, &description.notifies, &[]));
        let description = self.clone();
        let case = case.clone();
        peripheral.on_write(move |peripheral, uuid, value| {
            description.answer(&case, peripheral, uuid, value);
            Ok(())
        })
    }

    fn answer(&self, case: &Case, peripheral: &mut Peripheral, uuid: Uuid, value: &[u8]) {
        let mut answers = self.answers.clone();
        answers.extend(case.before.answers.clone());
        if self.controls(peripheral).len() >= case.writes.len() {
            self.set(peripheral, &case.after.values, &[]);
            answers.extend(case.after.answers.clone());
        }
        let fitting = answers.iter().filter_map(|(pattern, packets)| {
            let open_bytes = self.fit(pattern, uuid, value)?;
            Some((pattern.len(), packets, open_bytes))
        });
        if let Some((_, packets, open_bytes)) = fitting.max() {
            self.set(peripheral, packets, &open_bytes);
        }
    }

    /// Returns the writes so far that are not queries.
    fn controls(&self, peripheral: &Peripheral) -> Vec<(Uuid, String)> {
        let mut controls = Vec::new();
        for (uuid, value) in &peripheral.writes {
            if self.queries.iter().all(|query| self.fit(query, *uuid, value).is_none()) {
                controls.push((*uuid, hex::encode(value)));
            }
        }
        if self.repeats {
            controls.dedup();
        }
        controls
    }

    /// Returns the bytes that the pattern leaves open, if the write fits it.
    fn fit(&self, pattern: &str, uuid: Uuid, value: &[u8]) -> Option<Vec<u8>> {
        let (wanted_uuid, digits) = self.split(pattern);
        if uuid != wanted_uuid || value.len() < digits.len() / 2 {
            return None;
        }
        let mut open_bytes = Vec::new();
        for (pair, byte) in digits.as_bytes().chunks(2).zip(value) {
            if pair == b".." {
                open_bytes.push(*byte);
            } else if hex::decode(pair).unwrap() != [*byte] {
                return None;
            }
        }
        Some(open_bytes)
    }

    fn set(&self, peripheral: &mut Peripheral, packets: &[String], open_bytes: &[u8]) {
        for packet in packets {
            let (uuid, digits) = self.split(packet);
            peripheral.set(uuid, &bytes(&digits, open_bytes));
        }
    }

    fn split(&self, packet: &str) -> (Uuid, String) {
        let (characteristic, digits) = packet.split_once(' ').unwrap();
        (self.uuid(characteristic), digits.replace(' ', ""))
    }
}

/// Decodes hex, with the next of `open_bytes` for each `..`.
fn bytes(digits: &str, open_bytes: &[u8]) -> Vec<u8> {
    let mut digits = digits.replace(' ', "");
    for byte in open_bytes {
        digits = digits.replacen("..", &format!("{byte:02x}"), 1);
    }
    hex::decode(digits).unwrap()
}

#[tokio::test(start_paused = true)]
async fn every_case_writes_its_bytes_and_shows_its_effect() {
    for description in virtual_peripherals() {
        for case in &description.cases {
            let what = format!("{} {} {:?}", description.profile, case.call, case.args);
            let bench = Bench::new([description.build(case)], description.settings()).await;
            pass(1).await;
            assert_eq!(bench.host(&id(1)).hello().identity.model, description.profile);
            let result = bench.call(&id(1), &case.call, case.args.clone().into()).await;
            let result = result.unwrap_or_else(|failure| panic!("{what}: {failure}"));

            let expected: Vec<_> = case.writes.iter().map(|packet| description.split(packet)).collect();
            assert_eq!(bench.with(1, |it| description.controls(it)), expected, "{what}");
            assert_eq!(result.get("note"), None, "{what}");
            for (name, expected) in &case.readings {
                let value = result["readings"][name].get("value").unwrap_or_else(|| panic!("{what}: no {name}"));
                let is_same_number = value.is_number() && value.as_f64() == expected.as_f64();
                assert!(value == expected || is_same_number, "{what}: {name} is {value}");
            }
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_control_that_is_acknowledged_and_ignored_is_no_success() {
    let bulb_stays_on = "answers 01 80 32 ff 00 00 00 00 ff ff 02";
    let bulb_stays_off = "answers 01 00 32 ff 00 00 00 00 ff ff 02";
    let valve_stays = "answers 02 01 08 1e 04 2b";
    let strip_stays = "answers 66 04 23 41 20 00 ff 33 00 00 06 99";
    let blue = json!({"red": 0, "green": 0, "blue": 255});
    // Each row has a profile, a call, and the one answer that every write then gets.
    for (profile, call, args, answer) in [
        ("SwitchBot Color Bulb", "off", json!({}), Some(bulb_stays_on)),
        ("SwitchBot Color Bulb", "brightness", json!({"level": 10}), Some(bulb_stays_on)),
        ("SwitchBot Light Strip", "on", json!({}), Some(bulb_stays_off)),
        ("SwitchBot Light Strip", "color", blue.clone(), Some(bulb_stays_off)),
        ("SwitchBot Plug Mini", "on", json!({}), Some("answers 01 00")),
        ("LED controller", "off", json!({}), Some(strip_stays)),
        ("LED controller", "brightness", json!({"level": 10}), Some(strip_stays)),
        ("LED controller", "color", blue, Some(strip_stays)),
        ("eQ-3 radiator valve", "set", json!({"target": 18}), Some(valve_stays)),
        ("eQ-3 radiator valve", "mode", json!({"mode": "manual"}), Some(valve_stays)),
        ("eQ-3 radiator valve", "mode", json!({"mode": "off"}), Some(valve_stays)),
        ("eQ-3 radiator valve", "boost", json!({"on": true}), Some(valve_stays)),
        ("eQ-3 radiator valve", "child_lock", json!({"on": true}), Some(valve_stays)),
        ("Philips Hue", "off", json!({}), None),
        ("Philips Hue", "brightness", json!({"level": 10}), None),
        ("Snooz", "on", json!({}), None),
    ] {
        let mut description = virtual_peripheral(profile);
        description.answers = answer.map(|answer| ("commands ..".into(), vec![answer.into()])).into_iter().collect();
        let bench = Bench::new([description.build(&Case::default())], description.settings()).await;
        pass(1).await;
        let failure = bench.call(&id(1), call, args).await.expect_err(&format!("{profile} {call}"));
        assert_eq!(failure.code, bmahs_device::protocol::Code::OutcomeUnknown, "{profile} {call}: {failure}");
        assert!(failure.message.contains(" state"), "{profile} {call}: {failure}");
    }
}

#[tokio::test(start_paused = true)]
async fn every_light_refuses_black() {
    for description in virtual_peripherals().iter().filter(|it| it.cases.iter().any(|case| case.call == "color")) {
        let bench = Bench::new([description.build(&Case::default())], description.settings()).await;
        pass(1).await;
        let failure = bench.call(&id(1), "color", json!({"red": 0, "green": 0, "blue": 0})).await.unwrap_err();
        assert!(failure.message.contains("use `off`"), "{}: {failure}", description.profile);
        assert_eq!(bench.with(1, |it| it.writes.len()), 0);
    }
}

#[tokio::test(start_paused = true)]
async fn no_control_is_sent_without_the_grant() {
    for description in virtual_peripherals() {
        let settings = Settings { guard: Default::default(), ..description.settings() };
        let bench = Bench::new([description.build(&Case::default())], settings).await;
        pass(1).await;
        for case in description.cases.iter().filter(|case| !case.writes.is_empty()) {
            let failure = bench.call(&id(1), &case.call, json!(case.args)).await.unwrap_err();
            assert_eq!(failure.code, bmahs_device::protocol::Code::Denied, "{}: {failure}", description.profile);
        }
        assert_eq!(bench.with(1, |it| it.links), 0);
    }
}
