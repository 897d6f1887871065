//! What must hold for every shipped profile, including those that are yet to come.

use bmahs_ble::profile::Profiles;
use bmahs_ble_decode::recognise;

use super::{
    conversations::{Case, virtual_peripherals},
    *,
};

/// A device of each type has at least these operations.
const OPERATIONS: [(&str, &[&str]); 8] = [
    ("light", &["on", "off", "brightness"]),
    ("plug", &["on", "off"]),
    ("humidifier", &["on", "off"]),
    ("sound_machine", &["on", "off"]),
    ("curtain", &["move", "stop"]),
    ("blind", &["stop"]),
    ("thermostat", &["set"]),
    ("desk", &["move", "stop"]),
];

fn matching(profiles: &Profiles, advertisement: &Advertisement) -> Vec<String> {
    profiles.matching(address(1), advertisement, &[]).map(|profile| profile.name.clone()).collect()
}

#[test]
fn like_devices_have_like_operations_and_readings() {
    let profiles = Profiles::default();
    let files = std::fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/profiles")).unwrap();
    let count = files.filter(|file| file.as_ref().unwrap().path().extension().is_some_and(|it| it == "md")).count();
    assert_eq!(profiles.iter().count(), count, "two have the same name");

    let mut arguments = BTreeMap::new();
    let mut units = BTreeMap::new();
    for profile in profiles.iter() {
        let name = &profile.name;
        assert!(!profile.manual.is_empty() && !profile.is_spec(), "{name}");
        assert!(!profile.kind.contains("lock"), "{name}: no lock is controlled until real hardware has been tried");
        for (_, operations) in OPERATIONS.iter().filter(|(kind, _)| *kind == profile.kind) {
            assert!(operations.iter().all(|operation| profile.command(operation).is_some()), "{name}");
        }
        for operation in profile.commands.iter().map(|command| &command.operation) {
            let mut args = operation.args.clone();
            // Each model has its own range of whites.
            if operation.name == "white" {
                args[0].min = None;
            }
            let first = arguments.entry((&profile.kind, &operation.name)).or_insert(args.clone());
            assert_eq!(*first, args, "{name}: {}", operation.name);
        }
        for field in profile.reading_fields() {
            assert_eq!(*units.entry(&field.name).or_insert(&field.unit), &field.unit, "{name}: {}", field.name);
        }
        let has_reading = |wanted| profile.reading_fields().any(|field| field.name == wanted);
        if profile.reading_fields().next().is_some() {
            assert_eq!(profile.command("on").is_some(), has_reading("power_on"), "{name}");
            assert_eq!(profile.command("brightness").is_some(), has_reading("brightness"), "{name}");
        }
    }
}

#[test]
fn each_peripheral_is_claimed_by_its_own_profile_alone_even_beside_a_serial_port() {
    let profiles = Profiles::default();
    for description in virtual_peripherals() {
        let mut advertisement = description.build(&Case::default()).sighting.advertisement;
        assert_eq!(matching(&profiles, &advertisement), [&*description.profile]);
        advertisement.service_uuids.push(shipped::UART);
        assert_eq!(matching(&profiles, &advertisement)[0], description.profile);
    }
}

#[test]
fn no_profile_claims_a_sensor_that_shares_its_name_or_its_service() {
    let profiles = Profiles::default();
    for description in virtual_peripherals() {
        let own = description.build(&Case::default()).sighting.advertisement;
        let sensor = Advertisement {
            local_name: own.local_name,
            service_uuids: [own.service_uuids, vec![shipped::UART]].concat(),
            ..thermometer(1).sighting.advertisement
        };
        assert_eq!(matching(&profiles, &sensor), [""; 0], "{}", description.profile);
    }
}

#[test]
fn no_profile_claims_another_makers_device() {
    let profiles = Profiles::default();
    for name in ["AP-1234", "LEDnetWF0200", "LEDBLE", "Dreame vacuum", "Snoozer", "Desk", "HLK-LD2450_1", "CC-RT", ""] {
        // Cheap modules of every kind offer these services.
        let service_uuids = [0xfff0, 0xffe0, 0xffe5, 0xaf30, 0x180f].map(uuid16).into();
        let stranger = Advertisement { local_name: Some(name.into()), service_uuids, ..Default::default() };
        assert_eq!(matching(&profiles, &stranger), [""; 0], "{name}");
    }
    let view_plus = 2_960_000_001u32.to_le_bytes().into();
    let airthings = Advertisement { manufacturer_data: [(0x0334, view_plus)].into(), ..Default::default() };
    assert_eq!(matching(&profiles, &airthings), [""; 0]);

    // Among SwitchBot's many models, a profile and the decoder must agree on which one it is.
    for first_byte in 0..=u8::MAX {
        let service_data = [(uuid16(0xfd3d), vec![first_byte, 0, 0, 0, 0, 0, 0])].into();
        let advertisement = Advertisement { service_data, ..Default::default() };
        let claims = matching(&profiles, &advertisement);
        assert!(claims.len() <= 1, "{claims:?}");
        if let (Some(claim), Some(identity)) = (claims.first(), recognise(&advertisement)) {
            assert!(identity.model.starts_with(claim), "{claim} claims {}", identity.model);
        }
    }
}
