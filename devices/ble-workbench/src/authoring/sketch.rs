//! The first version of a profile, from what a peripheral shows of itself.

use std::collections::HashMap;

use bmahs_ble::{
    characteristic::{NamedCharacteristic, name_characteristics},
    device::tidy_name,
    radio::{Handle, Sighting, Table},
};
use bmahs_ble_decode::{Field, Type, brief_uuid, gatt, short_uuid, uuid16};
use serde_json::Value;
use uuid::Uuid;

use crate::results::property_names;

/// These comments are for whoever has not read the manual, a model above all.
const GUIDE: &str = "\
# A field: { name, type, offset, endian: big, mask, scale, add, unit, min, max }. The value is raw * scale + add.
# Types: bool, u8 to u64, i8 to i64, f32, f64, utf8, hex. An argument has a description and no offset, and may have
# choices: { slow: 1, fast: 2 } and a default. Steps, in order:
#   - { write: UUID, value: \"a1 {argument}\" }
#   - { receive: UUID, timeout: 2, expect: [a1 00], errors: { a1 02: it is busy }, fields: [...] }
#   - { read: UUID, fields: [...] }
#   - { wait: 0.5 }
";
/// Nearly every GATT table has Generic Access and Generic Attribute, and hardly any advertisement does.
const IN_EVERY_TABLE: [Uuid; 2] = [uuid16(0x1800), uuid16(0x1801)];
/// Device Information and Battery say nothing of what a product is.
const COMMONPLACE: [Uuid; 2] = [uuid16(0x180a), uuid16(0x180f)];
/// At most this many services get a rule each.
const MAX_GUESSES: usize = 4;
/// This many bytes of a value are shown.
const SAMPLE: usize = 32;

/// Writes a first profile. `values` has those of characteristics and descriptors that are known, which are only shown.
pub fn sketch(name: Option<&str>, sighting: &Sighting, table: &Table, values: &HashMap<Handle, Vec<u8>>) -> String {
    let advertised = tidy_name(sighting.name());
    let name = name.and_then(tidy_name).or(advertised.clone()).unwrap_or_else(|| "My peripheral".into());
    let characteristics = name_characteristics(table, values);
    let mut readings = String::new();
    let mut operations = String::new();
    for characteristic in characteristics.iter().filter(|it| !it.is_standard()) {
        if characteristic.properties.readable() || characteristic.properties.subscribable() {
            readings += &reading(characteristic);
        }
        if characteristic.properties.writable() {
            operations += &setter(characteristic);
        }
    }
    let list = |items: String| if items.is_empty() { " []\n".into() } else { format!("\n{items}") };

    let mut text = format!(
        "---\nkind: ble-protocol\nversion: 1\nname: {}\ntype: peripheral\nsummary: A Bluetooth LE peripheral.\n\
         match:\n{}readings:{}operations:{}{GUIDE}---\n\n## What it showed\n\n",
        quoted(&name),
        rules(advertised.filter(|name| name == sighting.name().trim()), sighting, table),
        list(readings),
        list(operations),
    );
    let advertisement = &sighting.advertisement;
    for (uuid, data) in &advertisement.service_data {
        text += &format!("It advertises `service_data {}`: {}\n\n", brief_uuid(*uuid), sample(data));
    }
    for (id, data) in &advertisement.manufacturer_data {
        text += &format!("It advertises `manufacturer {id:#06x}`: {}\n\n", sample(data));
    }
    text += "| Characteristic | Is | Allows | Value |\n|---|---|---|---|\n";
    for characteristic in &characteristics {
        let what = gatt::name(characteristic.selector.uuid).unwrap_or(&characteristic.name);
        let allows = property_names(characteristic.properties).join(", ");
        let value = table.find(&characteristic.selector).ok().and_then(|found| values.get(&found.handle));
        let value = value.map(|value| sample(value)).unwrap_or_default();
        text += &format!("| `{}` | {what} | {allows} | {value} |\n", characteristic.selector);
    }
    text
}

/// The rules are narrow, since one that is too wide would send this profile's commands to other products.
fn rules(name: Option<String>, sighting: &Sighting, table: &Table) -> String {
    let by_address = format!("  - {{ address: {} }}\n", quoted(&sighting.address.to_string()));
    let Some(name) = name else { return by_address };
    let name = quoted(&name.replace('*', "?"));
    let by_service = |uuid: &Uuid| format!("  - {{ name: {name}, service: {} }}\n", quoted(&brief_uuid(*uuid)));

    let listed = &sighting.advertisement.service_uuids;
    let mut services = listed.clone();
    services.sort_by_key(|uuid| (COMMONPLACE.contains(uuid), short_uuid(*uuid).is_some()));
    let has_whole_table = table.services.len() > 1 && table.services.iter().all(|it| listed.contains(&it.uuid));
    if !has_whole_table && !listed.iter().any(|uuid| IN_EVERY_TABLE.contains(uuid)) {
        return match services.first() {
            Some(uuid) => by_service(uuid),
            None => format!("  - {{ name: {name} }}\n"),
        };
    }
    // Once it has connected, even long ago, BlueZ lists the GATT table in place of the advertised services. Any of
    // them may be the advertised one, or none, and the address covers that case.
    services.retain(|uuid| !IN_EVERY_TABLE.contains(uuid) && !COMMONPLACE.contains(uuid));
    services.iter().take(MAX_GUESSES).map(by_service).collect::<String>() + &by_address
}

fn reading(characteristic: &NamedCharacteristic) -> String {
    let selector = quoted(&characteristic.selector.to_string());
    let name = quoted(&identifier(characteristic));
    let layout = layout(&characteristic.field());
    format!("  - characteristic: {selector}\n    fields:\n      - {{ name: {name}, {layout} }}\n")
}

fn setter(characteristic: &NamedCharacteristic) -> String {
    let selector = quoted(&characteristic.selector.to_string());
    let name = identifier(characteristic);
    let field = characteristic.field();
    let meaning = if field.kind == Type::Hex { "The bytes in hex." } else { "The new value." };
    format!(
        "  - name: set_{name}\n    description: Writes to its {}.\n    args:\n      \
         - {{ name: value, {}, description: {meaning} }}\n    steps:\n      - {{ write: {selector}, value: \"{{value}}\" }}\n",
        name.replace('_', " "),
        layout(&field),
    )
}

/// Writes the keys that a Presentation Format can give, where they are not the default.
fn layout(field: &Field) -> String {
    let mut keys = vec![format!("type: {}", format!("{:?}", field.kind).to_lowercase())];
    if let Some(mask) = field.mask {
        keys.push(format!("mask: {mask:#04x}"));
    }
    if field.scale != 1.0 {
        keys.push(format!("scale: {}", Value::from(field.scale)));
    }
    if let Some(length) = field.length {
        keys.push(format!("length: {length}"));
    }
    if let Some(unit) = &field.unit {
        keys.push(format!("unit: {}", quoted(unit)));
    }
    keys.join(", ")
}

/// Returns the characteristic's name, which in a profile must not start with a digit.
fn identifier(characteristic: &NamedCharacteristic) -> String {
    let prefix = if characteristic.name.starts_with(|c: char| c.is_ascii_digit()) { "n" } else { "" };
    format!("{prefix}{}", characteristic.name)
}

/// JSON is YAML, so whatever a peripheral calls itself stays one string.
fn quoted(text: &str) -> String {
    Value::from(text).to_string()
}

fn sample(value: &[u8]) -> String {
    match value.len() {
        0 => "empty".into(),
        1..=SAMPLE => format!("`{}`", hex::encode(value)),
        length => format!("`{}` ({length} bytes)", hex::encode(&value[..SAMPLE])),
    }
}

#[cfg(test)]
mod tests {
    use bmahs_ble::radio::{Characteristic, Descriptor, Properties, Service};
    use bmahs_ble_decode::{Address, Advertisement, profile::Profile};

    use super::*;

    #[test]
    fn the_rules_hold_on_a_machine_that_has_never_connected() {
        let service = |short| Service { uuid: uuid16(short), handle: 1, characteristics: Vec::new() };
        let heard = |number, services: &[u16]| {
            let service_uuids = services.iter().copied().map(uuid16).collect();
            let advertisement = Advertisement { local_name: Some("HUM".into()), service_uuids, ..Default::default() };
            Sighting::new(Address::Mac([2, 0, 0, 0, 0, number]), advertisement)
        };
        let all = [0x1800, 0x1801, 0x180a, 0xffe0, 0xfff0];
        let table = Table { services: all.map(service).into() };
        let profile = |listed: &[u16]| {
            bmahs_ble::profile::parse("sketch".as_ref(), &sketch(None, &heard(1, listed), &table, &HashMap::new()))
                .unwrap()
        };
        let fits = |profile: &Profile, it: Sighting| profile.matches(it.address, &it.advertisement);

        let before_any_link = profile(&[0x180a, 0xfff0]);
        assert!(before_any_link.text().contains("match:\n  - { name: \"HUM\", service: \"fff0\" }\nreadings"));
        let after_a_link = profile(&all);
        assert!(fits(&after_a_link, heard(2, &[0xfff0])));
        assert!(fits(&after_a_link, heard(1, &[])));
        assert!(!fits(&after_a_link, heard(2, &[0x1800, 0x1801, 0x180a])));
    }

    #[test]
    fn whatever_a_peripheral_says_of_itself_the_sketch_loads_and_matches_it() {
        let words =
            ["", "null", "1e3", "---", "a: b # c", "\"'\\", "*?", "{x}", "温度\u{2028}", "on", &"9 long".repeat(20)];
        let mut random = fastrand::Rng::with_seed(5);
        for _ in 0..200 {
            let mut values = HashMap::new();
            let mut characteristics = Vec::new();
            let service = uuid16(0x1e10);
            for handle in (0..random.u16(..5)).map(|number| 3 * number + 2) {
                let descriptors =
                    [(0x2901, 1), (0x2904, 2)].map(|(uuid, at)| Descriptor { uuid: uuid16(uuid), handle: handle + at });
                values.insert(handle + 1, words[random.usize(..words.len())].into());
                values.insert(handle + 2, vec![random.u8(..30), random.i8(-9..9) as u8, random.u8(..), 0x27, 1, 0, 0]);
                let uuid = uuid16([0x1e11, 0x0123, 0x2a6e][random.usize(..3)]);
                let properties = Properties(random.u8(..));
                characteristics.push(Characteristic {
                    service,
                    uuid,
                    handle,
                    properties,
                    descriptors: descriptors.into(),
                });
            }
            let table = Table { services: vec![Service { uuid: service, handle: 1, characteristics }] };
            let local_name = Some(words[random.usize(..words.len())].to_owned());
            let advertisement = Advertisement { local_name, service_uuids: vec![service], ..Default::default() };
            let sighting = Sighting::new(Address::Mac([2, 0, 0, 0, 0, 1]), advertisement);
            let text = sketch(None, &sighting, &table, &values);
            let profile =
                bmahs_ble::profile::parse("sketch".as_ref(), &text).unwrap_or_else(|error| panic!("{error}\n{text}"));
            assert!(profile.matches(sighting.address, &sighting.advertisement), "{text}");
        }
    }
}
