//! All that an ESPHome proxy sends on one connection, in plaintext, from its device information on.

use bmahs_ble::radio::{Report, esphome::fuzzing};

pub fn run(input: &[u8]) -> bool {
    let whole = input.len().max(1);
    let messages = fuzzing::frames(input, whole, false);
    assert_eq!(fuzzing::frames(input, 1, false), messages);
    let handshake = fuzzing::frames(input, whole, true);
    assert_eq!(fuzzing::frames(input, 1, true), handshake);
    if let Some((_, answer)) = handshake.first() {
        assert!(!fuzzing::completes_handshake(answer));
    }

    let Some(reports) = fuzzing::converse(messages) else { return false };
    let mut has_heard = false;
    for report in reports {
        let Report::Sighting(sighting) = report else { continue };
        let heard = &sighting.advertisement;
        let data = heard.service_data.values().chain(heard.manufacturer_data.values());
        assert!(heard.name().chars().count() + heard.service_uuids.len() + data.flatten().count() <= 255);
        assert!(sighting.address.mac().is_some() && sighting.at.is_some());
        has_heard = true;
    }
    has_heard
}

/// Each message is an id and a body in hex. The id 0 stands for five seconds.
pub fn seeds() -> Vec<Vec<u8>> {
    let node = format!("1a0c{}787f", hex::encode("983569abf679"));
    let listening = [
        (10, node.as_str()),
        (126, "0802"),
        (93, "0a1a 0801 1079 1801 2212 020106 0916d2fc400006026608 0409526967"),
        (67, "0801 1203526967 1879 2206307831383046 2a0c 0a06307846434432 1a024001"),
        (0, ""),
        (7, ""),
        (0, ""),
        (8, ""),
    ];
    let connecting = [
        (69, "0801 1001 18f701"),
        (71, "0801 1215 1001 1a0e 1003 1812 2205 1004 188252 289954 208f30"),
        (72, "0801"),
        (74, "0801 1003 1a0157"),
        (85, "0801 1001"),
        (81, "0802 1003 1801"),
        (79, "0801 1003 1a0158"),
        (82, "0801 1003 1805"),
        (69, "0801 2013"),
        (5, ""),
    ];
    let frame = |(id, body): &(u8, &str)| {
        let body = hex::decode(body.replace(' ', "")).unwrap();
        [&[0, body.len() as u8, *id], body.as_slice()].concat()
    };
    vec![listening.iter().flat_map(frame).collect(), listening.iter().chain(&connecting).flat_map(frame).collect()]
}
