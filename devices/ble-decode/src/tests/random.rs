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

/// Noise would never bear the marks of these formats. Each row says whether its id is a service's, and has a name and data.
const MARKED: &[(bool, u16, &str, &str)] = &[
    (true, 0x181c, "", "2302ca09"),
    (true, 0x181a, "", "2100 0aa1 0800 8000 8000 021122334455 0042"),
    (true, 0x181b, "", "0226 ea070101010101 f401 803e"),
    (true, 0x181d, "", "22 803e ea070101010101"),
    (true, 0x1000, "Moat_S2", "00000000000000000000 0060 0070 b80b"),
    (true, 0x2a6e, "P T 1", "0008"),
    (true, 0x5242, "", "4150 021122334455 0000 011420"),
    (true, 0xaa20, "ECo", "00000000 0008 0010 0002 000000 50 0000000000000000"),
    (true, 0xf525, "", "50 554433221102 6000 7000"),
    (true, 0xfeaa, "", "2101 07 0bb8 1400 3000 0000 0000 03e8"),
    (true, 0xfeaa, "", "10 00 03 7275752e76692f23 416a41554141414141"),
    (true, 0xfd50, "", "20 00c8 000100 50 0100"),
    (false, 0x00dc, "", "06326b0332010501021004"),
    (false, 0x0010, "", "0000 554433221102 b80b 5001 0003 00000000"),
    (false, 0x0194, "", "01 000000 00 1000 0800"),
    (false, 0x06e8, "", "010a0a 00000000 0008 0010 0002 0001 01"),
    (false, 0x1400, "", "05 00 30 02 50 021122334455"),
    (false, 0x0059, "", "03 60 3c 00c2 0000000000"),
    (false, 0x0133, "", "17 50 00000000 00c8 01f4 0064 0000"),
    (false, 0x02e1, "", "100242a001 0100 00 000000000000000000000000"),
    (false, 0x05cd, "", "0150 c800 c800 c800 c800 c800 c800"),
    (false, 0x06d5, "", "0008 0000 0060 0070 0002"),
    (false, 0x0702, "", "21 00000000000000 0002 9001 1027 30 50 01 3c00 0100 01"),
    (false, 0x089a, "", "01 b7 0800 30 0001 01 0001 64"),
    (false, 0x4152, "", "5054 02 00 01 00000000 9400 447a0000 000000000000 5000"),
    (false, 0xaa55, "", "0101a4c1 00000000 012c 0800 1000 50"),
    (false, 0xacc0, "", "80 5000 1400 0100 0000000000000000"),
    (false, 0xffff, "", "4e20 2710 0100 01 4100000000000000000000000000000000000000"),
    (false, 0x004c, "", "0215 a495bb10c5b14b44b5121370f02d74de 0044 0410 00"),
    (false, 0x1004, "SensorPush HT.w", "102030"),
    (false, 0x8301, "MOCREO", "0000 50 00 0008 0010 0000000000000000"),
    (false, 0x01c0, "", "0300 1388 0000 21 021122334455"),
    (false, 0x1102, "eufy T9146", "22334455 cf0000581b0000000000 8c 000000"),
    (false, 0xff64, "eufy T9149", "021122334455 cf48c0581b0000000000 000000"),
    (false, 0xff64, "eufy T9150", "021122334455 00000000 05 00 581b 00000000"),
    (false, 0x9b90, "", "00a0 00000000 0018 0020 000000000000000000000000"),
];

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

/// One of [`MARKED`], with a few bytes changed and sometimes another length.
fn damaged_seed(rng: &mut Rng) -> Advertisement {
    let (is_service, id, name, data) = pick(rng, MARKED);
    let mut data = super::bytes(data);
    for _ in 0..rng.u8(..3) {
        let place = rng.usize(..data.len());
        data[place] = rng.u8(..);
    }
    if rng.u8(..4) == 0 {
        data.resize(rng.usize(..30), 0);
    }
    let data = hex::encode(data);
    let sent = if is_service { super::service(id, &data) } else { super::company(name, id, &data) };
    Advertisement {
        local_name: Some(name.into()),
        service_uuids: vec![uuid16(0xfff0), uuid16(0xfee5), uuid16(0xaa20)],
        ..sent
    }
}

/// Noise behind the marks by which formats are recognised, since pure noise would reach no decoder.
fn advertisement(rng: &mut Rng) -> Advertisement {
    const SERVICES: &[u16] = &[0x181a, 0xfcd2, 0xfd3d, 0xfdcd, 0xfe95, 0xfeaa];
    const NAMES: &[&str] = &["", "sps", "iBBQ", "ITH-11-B", "Ink@IAM-T2", "TP357", "TP970", "TPé€"];
    let length = rng.usize(..44);
    let mut data = noise(rng, length);
    let mut sent = Advertisement { address: rng.bool().then_some(ADDRESS), ..Default::default() };
    match rng.u8(..10) {
        7.. => return damaged_seed(rng),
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
    assert_eq!(makers.len(), 42, "the noise must reach every decoder: {makers:?}");
    assert!(sensors.iter().all(|sensor| serde_json::to_string(sensor.memory()).unwrap().len() < 1500));
}

#[test]
fn noise_from_other_makers_passes_for_no_sensor() {
    // These are Microsoft, Apple, Nordic, Samsung, Google, Amazon, Espressif, and the id that anyone may use.
    const COMPANIES: &[u16] = &[0x0006, 0x004c, 0x0059, 0x0075, 0x00e0, 0x0171, 0x02e5, 0xffff];
    // These are Tuya, Google's Fast Pair, and the one that many cheap modules have.
    const SERVICES: &[u16] = &[0xfd50, 0xfe2c, 0xfff0];
    let mut rng = Rng::with_seed(4);
    for _ in 0..20_000 {
        let data: Vec<u8> = (0..rng.usize(..30)).map(|_| rng.u8(..)).collect();
        let service = uuid16(pick(&mut rng, SERVICES));
        let mut sent = Advertisement { address: Some(ADDRESS), service_uuids: vec![service], ..Default::default() };
        sent.service_data.insert(service, data.clone());
        sent.manufacturer_data.insert(pick(&mut rng, COMPANIES), data);
        assert_eq!(recognise(&sent), None, "{sent:?}");
    }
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
