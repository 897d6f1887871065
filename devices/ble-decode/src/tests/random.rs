//! Seeded properties: no input panics, and what a field encodes it decodes.

use std::collections::BTreeSet;

use fastrand::Rng;
use serde_json::json;

use super::{ADDRESS, at, keyed, sealed_bthome, sealed_mibeacon};
use crate::{
    Advertisement, Endian, Field, Sensor,
    Type::*,
    gatt::{self, PresentationFormat},
    recognise, uuid16,
};

/// Leaning towards the bytes that lengths, flags and markers are made of.
fn noise(rng: &mut Rng, length: usize) -> Vec<u8> {
    (0..length).map(|_| [rng.u8(..), rng.u8(..), rng.u8(..6), 0xff, 0x80][rng.usize(..5)]).collect()
}

fn pick<T: Copy>(rng: &mut Rng, items: &[T]) -> T {
    items[rng.usize(..items.len())]
}

fn mibeacon_object(rng: &mut Rng) -> Vec<u8> {
    let group = pick(rng, &[0x00, 0x10, 0x30, 0x48, 0x4a, 0x4c, 0x4e, 0x54, 0x56, 0x6e]);
    let length = pick(rng, &[0, 1, 1, 2, 3, 3, 4, 5, 6, 9]);
    [vec![rng.u8(..0x20), group, length], noise(rng, length.into())].concat()
}

/// Noise behind the marks by which formats are recognised, since pure noise would reach no decoder.
fn advertisement(rng: &mut Rng) -> Advertisement {
    const SERVICES: &[u16] = &[0x181a, 0xfcd2, 0xfd3d, 0xfdcd, 0xfe95, 0xfeaa];
    const NAMES: &[&str] = &["", "sps", "iBBQ", "ITH-11-B", "Ink@IAM-T2", "TP357", "TP970", "TPé€"];
    let length = rng.usize(..44);
    let mut data = noise(rng, length);
    let mut sent = Advertisement { address: rng.bool().then_some(ADDRESS), ..Default::default() };
    match rng.u8(..7) {
        0 => return sealed_bthome(rng.u32(..), &hex::encode(data)),
        1 => return sealed_mibeacon(rng.u32(..), &hex::encode(mibeacon_object(rng))),
        2 => {
            let product = pick(rng, &[0x0153u16, 0x03b6, 0x04e1, 0x055b, 0x0dfd, 0x1949, 0x6375]).to_le_bytes();
            let data = [&[0x40, 0x50], &product[..], &[0], &mibeacon_object(rng)].concat();
            sent.service_data.insert(uuid16(0xfe95), data);
        }
        3 => _ = sent.service_data.insert(uuid16(pick(rng, SERVICES)), data),
        4 => {
            let head: &[u8] = pick(rng, &[&[0x40][..], &[0x43], &[0x10], &[0x20, 0], b"5", b"v", &[0x48, 0x30]]);
            sent.service_data.insert(uuid16(pick(rng, SERVICES)), [head, &data].concat());
            sent.manufacturer_data.insert(0x0969, data);
        }
        5 => {
            let head: &[u8] = pick(rng, &[&[][..], &[3], &[5], &[6], &[0xe1], &[2, 0x15]]);
            sent.local_name = Some(pick(rng, NAMES).into());
            sent.manufacturer_data.insert(pick(rng, &[0x004c, 0x0499, 0xec88, 0x8801]), [head, &data].concat());
        }
        _ => {
            data.resize(pick(rng, &[6, 7, 8, 9, 14, 17, 20]), 0x41);
            sent.local_name = Some(format!("H{}", rng.u16(5051..5199)));
            sent.manufacturer_data.insert(1, data);
        }
    }
    sent
}

#[test]
fn no_advertisement_panics() {
    let (mut rng, mut sensors, mut decoded_formats) =
        (Rng::with_seed(1), [keyed(), Sensor::default()], BTreeSet::new());
    for _ in 0..60_000 {
        let sent = advertisement(&mut rng);
        let fresh = Sensor::default().decode(&sent, at(0));
        assert_eq!(fresh.is_some(), recognise(&sent).is_some());
        decoded_formats.extend(fresh.filter(|heard| heard.outcome.is_ok()).map(|heard| heard.identity.format));
        for sensor in &mut sensors {
            _ = sensor.decode(&sent, at(rng.u64(..200)));
        }
    }
    let makers: BTreeSet<_> = decoded_formats.iter().filter_map(|format| format.split('_').next()).collect();
    assert_eq!(makers.len(), 12, "the noise must reach every decoder: {makers:?}");
    assert!(sensors.iter().all(|sensor| serde_json::to_string(sensor.memory()).unwrap().len() < 1500));
}

#[test]
fn no_characteristic_or_descriptor_panics() {
    let mut rng = Rng::with_seed(2);
    for known in gatt::characteristics() {
        let mut decoded = 0;
        for length in (0..40).cycle().take(400) {
            let value = noise(&mut rng, length);
            decoded += usize::from(gatt::decode(uuid16(known.uuid), &value, None).is_ok());
            if let Ok(format) = PresentationFormat::parse(&[vec![rng.u8(..0x1e)], noise(&mut rng, 6)].concat()) {
                _ = gatt::decode(uuid16(0xfff1), &value, Some(&format));
            }
        }
        assert!(decoded > 0, "{known:?}");
    }
}

#[test]
fn a_field_decodes_what_it_encoded_and_no_layout_panics() {
    let (mut rng, mut written) = (Rng::with_seed(3), 0);
    for _ in 0..20_000 {
        let kind =
            pick(&mut rng, &[Bool, U8, I8, U16, I24, U32, I48, U64, I64, F32, F64, Sfloat, Medfloat32, Utf8, Hex]);
        let field = Field {
            endian: pick(&mut rng, &[Endian::Big, Endian::Little]),
            mask: pick(&mut rng, &[None, None, Some(0), Some(0x3c), Some(0xa5), Some(u64::MAX)]),
            scale: pick(&mut rng, &[1.0, 1.0, 0.01, 0.35, -2.0, 1.0 / 3.0, 0.0, 1e300]),
            add: pick(&mut rng, &[0.0, 0.0, -40.0, 1.6]),
            ..Field::new("", pick(&mut rng, &[0, 0, 3, usize::MAX]), kind, "")
        };
        let value = field.decode(&noise(&mut rng, 11)).unwrap_or(json!(rng.i8(..)));
        let mut data = noise(&mut rng, 2);
        if field.encode(&value, &mut data).is_ok() {
            let back = field.decode(&data).unwrap();
            assert!(crate::number::same(&back, &value), "{field:?}: {value} became {back}");
            written += 1;
        }
    }
    assert!(written > 2000, "{written}");
}
