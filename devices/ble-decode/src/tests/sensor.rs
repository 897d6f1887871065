use super::{ADDRESS, KEY, at, bytes, company, hear, keyed, sealed_atc, sealed_bthome, sealed_mibeacon, service, show};
use crate::{Advertisement, DecodeError, Key, Memory, Sensor, uuid16};

/// Plays packets at the given seconds, and gives one letter for each: `E` an event, `r` readings alone, `.` nothing,
/// `x` refused as a replay.
fn play(sensor: &mut Sensor, packets: impl IntoIterator<Item = (u64, Advertisement)>) -> String {
    let letter = |(time, packet)| match sensor.decode(&packet, at(time)).unwrap().outcome {
        Ok(decoded) if !decoded.events.is_empty() => 'E',
        Ok(decoded) if !decoded.readings.is_empty() => 'r',
        Ok(_) => '.',
        Err(DecodeError::Replayed) => 'x',
        Err(other) => panic!("{other}"),
    };
    packets.into_iter().map(letter).collect()
}

/// Encrypted button presses, by time and counter, in both formats that have a long counter.
#[track_caller]
fn check(presses: &[(u64, u32)], expected: &str) {
    let bthome = presses.iter().map(|&(time, counter)| (time, sealed_bthome(counter, "0150 3a01")));
    assert_eq!(play(&mut keyed(), bthome), expected);
    let xiaomi = presses.iter().map(|&(time, counter)| (time, sealed_mibeacon(counter, "0a100150 0c4e00")));
    assert_eq!(play(&mut keyed(), xiaomi), expected);
}

#[test]
fn an_encrypted_packet_acts_once_and_soon_stops_vouching() {
    check(&[(0, 5), (1, 5), (9, 5), (11, 5), (9000, 5), (9001, 6)], "Err..E");
}

#[test]
fn one_recorded_packet_is_never_accepted() {
    check(&[(0, 5000), (1, 4999), (2, 0), (9000, 1), (9001, 1), (9002, 1), (9003, 5001)], "ExxxxxE");
}

#[test]
fn a_recording_is_refused_while_the_sensor_is_heard() {
    check(&[(0, 50), (1, 10), (2, 11), (3, 12), (4, 13), (50, 51), (70, 14), (71, 15), (72, 16)], "ExxxxExxx");
}

#[test]
fn a_battery_change_is_survived() {
    check(&[(0, 5000), (5, 0), (6, 1), (7, 2), (8, 3)], "ExxEE");
    // Also when the first packets after it were missed, or the counter had not come far.
    check(&[(0, 5000), (600, 900), (610, 901), (620, 902)], "ExxE");
    check(&[(0, 20), (30, 0), (40, 1), (50, 2), (60, 3)], "ExxxE");
}

#[test]
fn a_recording_from_before_the_battery_change_stays_refused() {
    check(&[(0, 5000), (5, 0), (6, 1), (7, 2), (8, 4000), (9, 5000), (10, 3)], "ExxExxE");
}

#[test]
fn a_sensor_is_not_locked_out_by_a_recording_that_passed_for_a_restart() {
    check(&[(0, 5000), (1, 0), (2, 1), (3, 2), (4, 5001)], "ExxEE");
}

#[test]
fn a_one_byte_counter_wraps() {
    let packets = [(0, 254), (1, 255), (2, 0), (3, 250), (4, 1), (100, 200)];
    assert_eq!(play(&mut keyed(), packets.map(|(time, counter)| (time, sealed_atc(counter, "7b5a50")))), "rrrxrr");
}

#[test]
fn replays_are_still_refused_after_a_restart() {
    let mut before = keyed();
    assert_eq!(play(&mut before, [(0, sealed_bthome(7, "3a01"))]), "E");
    let saved = serde_json::to_string(before.memory()).unwrap();
    assert!(!saved.contains(&KEY[..8]));
    let mut after = Sensor::restore(KEY.parse().ok(), serde_json::from_str(&saved).unwrap());
    assert_eq!(play(&mut after, [6, 7, 8].map(|counter| (500, sealed_bthome(counter, "3a01")))), "x.E");
    assert!(serde_json::from_str::<Memory>(&saved.replace(r#""version":"1""#, r#""version":"2""#)).is_err());
}

#[test]
fn a_sensor_with_a_key_refuses_plaintext_and_forgeries_and_learns_nothing_from_them() {
    let mut sensor = keyed();
    let mut forged = sealed_bthome(9000, "0150");
    for data in forged.service_data.values_mut() {
        data[1] ^= 1;
    }
    let elsewhere = Advertisement { address: Some([9; 6]), ..sealed_bthome(9000, "0150") };
    for (packet, error) in [
        (service(0xfcd2, "40 0150"), DecodeError::Plaintext),
        (service(0xfe95, "4050 aa01 01 0a100150"), DecodeError::Plaintext),
        (company("", 0xec88, "00 03499a 50 00"), DecodeError::Plaintext),
        (forged, DecodeError::WrongKey),
        (elsewhere, DecodeError::WrongKey),
    ] {
        assert_eq!(sensor.decode(&packet, at(0)).unwrap().outcome, Err(error));
    }
    assert_eq!(sensor.memory(), &Memory::default());
}

#[test]
fn a_repeated_packet_does_not_repeat_its_event() {
    let press = |id: u8| service(0xfcd2, &format!("44 00{id:02x} 3a01"));
    let numbered = [(0, 1), (0, 1), (1, 2), (1, 1), (2, 2), (900, 2), (901, 3), (902, 1)];
    assert_eq!(play(&mut Sensor::default(), numbered.map(|(time, id)| (time, press(id)))), "ErE.rrEE");
    // With no number, only a pause separates two presses.
    let plain = [0, 1, 2, 3, 6].map(|time| (time, service(0xfcd2, "44 3a01")));
    assert_eq!(play(&mut Sensor::default(), plain), "E...E");
}

#[test]
fn an_overtaken_packet_does_not_undo_the_state_of_a_sensor_that_speaks_only_of_changes() {
    let door = |(time, id): (u64, u8)| (time, service(0xfcd2, &format!("44 00{id:02x} 1a01")));
    assert_eq!(play(&mut Sensor::default(), [(0, 1), (0, 255), (1, 1), (1, 2), (9, 0)].map(door)), "r.rrr");
    // A later packet that says nothing of the door leaves the earlier one's word on it.
    let battery = (0, service(0xfcd2, "44 0002 0150"));
    assert_eq!(play(&mut Sensor::default(), [battery, door((0, 1))]), "rr");
}

#[test]
fn a_foreign_device_is_no_switchbot_by_the_older_service_alone() {
    for data in ["67 00 64", "78 31 32 33", "54 00 50 05 03 ad 00 00 00"] {
        assert!(crate::recognise(&service(0x0d00, data)).is_none(), "{data}");
    }
}

#[test]
fn packets_without_data_neither_fail_nor_change_what_it_is() {
    let mut sensor = keyed();
    let idle = service(0xfe95, "3058 6f06 01 554433221102 08");
    assert_eq!(play(&mut sensor, [(0, idle.clone()), (1, sealed_mibeacon(1, "0a100150")), (2, idle)]), ".r.");
    let heard = sensor.decode(&company("", 0x004c, &format!("0215 {KEY} 0001 0002 c5")), at(3)).unwrap();
    assert_eq!((&*heard.identity.model, show(&heard.outcome.unwrap())), ("Xiaomi CGDK2", String::new()));
}

#[test]
fn stale_entries_that_the_system_still_lists_are_not_read() {
    let mut sensor = Sensor::default();
    let mut listed = company("sps", 2000, "9411 00 0000 50 08");
    let mut temperature = |listed: &Advertisement| {
        let decoded = sensor.decode(listed, at(0)).unwrap().outcome.unwrap();
        decoded.reading("temperature").and_then(|reading| reading.value.as_f64())
    };
    listed.manufacturer_data.insert(2200, bytes("9411 00 0000 50 08"));
    assert_eq!(temperature(&listed), None);
    listed.manufacturer_data.insert(2100, bytes("9411 00 0000 50 08"));
    assert_eq!(temperature(&listed), Some(21.0));
    // The sensor may have gone back to any of the three.
    assert_eq!(temperature(&listed), None);
    listed.manufacturer_data.insert(2000, bytes("9511 00 0000 50 08"));
    assert_eq!(temperature(&listed), Some(20.0));
}

#[test]
fn of_several_formats_the_one_that_changed_is_read_and_at_first_the_newest() {
    let mut sensor = Sensor::default();
    let mut listed = service(0xfcd2, "40 015d 025d09 03b718");
    let mut read = |uuid, data| {
        listed.service_data.insert(uuid16(uuid), bytes(data));
        show(&sensor.decode(&listed, at(0)).unwrap().outcome.unwrap())
    };
    assert_eq!(read(0x181a, "01000000000256088318bf"), "battery=93% temperature=23.97°C humidity=63.27%");
    assert!(read(0x181a, "021122334455 00d7 2d 50 0bb8 01").starts_with("temperature=21.5°C"));
    assert_eq!(read(0x181a, "021122334455 00d7 2d 50 0bb8 01"), "");
    assert_eq!(read(0xfcd2, "40 026608"), "temperature=21.5°C");
}

#[test]
fn the_second_entry_of_a_barbecue_thermometer_is_no_temperature() {
    let mut sensor = Sensor::default();
    let mut read = |sent: &Advertisement| show(&sensor.decode(sent, at(0)).unwrap().outcome.unwrap());
    let mut listed = company("xBBQ", 2, "000001000000000280038003");
    assert_eq!(read(&listed), "");
    listed.manufacturer_data.insert(1, bytes("000001000000000213011201"));
    for _ in 0..2 {
        assert_eq!(read(&listed), "temperature_probe_1=27.5°C temperature_probe_2=27.4°C");
    }
}

/// Returns a Victron's advertisement of that record, under the tests' key.
fn sealed_victron(record_type: u8, counter: u16, record: &str) -> crate::Advertisement {
    use ctr::cipher::{KeyIvInit, StreamCipher};

    let mut record = bytes(record);
    record.resize(16, 0);
    let first_block = u128::from(counter).to_le_bytes();
    let mut cipher = ctr::Ctr128LE::<aes::Aes128>::new_from_slices(&bytes(super::KEY), &first_block).unwrap();
    cipher.apply_keystream(&mut record);
    let data = format!("100289a3 {record_type:02x} {} 00 {}", hex::encode(counter.to_le_bytes()), hex::encode(record));
    super::company("", 0x02e1, &data)
}

#[test]
fn a_slip_late_in_a_victron_key_gives_no_readings_from_the_first_packet_on() {
    let mistyped = || Sensor::new(Some("000102030405060708090a0b0c0d0eff".parse().unwrap()));
    for record_type in [0x01, 0x02, 0x03, 0x04, 0x08, 0x09, 0x0a, 0x0c, 0x0d, 0x0f] {
        let mut listening = mistyped();
        for counter in 0..1000 {
            let sent = sealed_victron(record_type, counter, "");
            assert!(mistyped().decode(&sent, at(0)).unwrap().outcome.is_err(), "{record_type} {counter}");
            let outcome = listening.decode(&sent, at(counter.into())).unwrap().outcome;
            assert!(outcome.is_err());
            assert!(counter < 10 || outcome == Err(DecodeError::WrongKey));
        }
    }
}

#[test]
fn a_victron_key_is_believed_after_one_ordinary_packet_or_a_few_unusual_ones() {
    let hear = |sensor: &mut Sensor, counter, record| {
        let outcome = sensor.decode(&sealed_victron(0x01, counter, record), at(0)).unwrap().outcome;
        outcome.map(|decoded| decoded.reading("voltage").unwrap().value.as_f64().unwrap())
    };
    let ordinary = "04 00 e204 0e00 0300 1300 0000";
    assert_eq!(hear(&mut keyed(), 1, ordinary), Ok(12.5));

    let with_a_fault = "02 11 e204 0e00 0300 1300 0000";
    let mut sensor = keyed();
    assert_eq!(hear(&mut sensor, 1, with_a_fault), Err(DecodeError::UnprovenKey));
    assert_eq!(hear(&mut sensor, 1, with_a_fault), Err(DecodeError::UnprovenKey), "a repeat proves nothing");
    assert_eq!(hear(&mut sensor, 2, with_a_fault), Ok(12.5));

    assert_eq!(hear(&mut sensor, 3, "77"), Err(DecodeError::WrongKey));
    assert_eq!(hear(&mut sensor, 4, ordinary), Err(DecodeError::WrongKey));
    assert_eq!(hear(&mut sensor, 5, ordinary), Err(DecodeError::WrongKey));
    assert_eq!(hear(&mut sensor, 6, ordinary), Ok(12.5));
}

#[test]
fn a_scale_gives_no_mass_from_an_unsettled_encrypted_or_overloaded_packet() {
    let hear = |name, id, data| super::show(&super::hear(&super::company(name, id, data)).outcome.unwrap());
    assert_eq!(hear("", 0x01c0, "0300 1388 0000 21 021122334455"), "live_mass=76.8kg mass=76.8kg impedance=500.0Ω");
    assert_eq!(hear("", 0x01c0, "0300 9388 0000 21 021122334455"), "");
    assert_eq!(
        hear("", 0x11ca, "00 01 00 02bc 00000000 00 000000000000 64 021122334455"),
        "live_mass=70.0kg mass=70.0kg"
    );
    assert_eq!(hear("", 0x20ca, "000000000000 00 00 02bc 1388 05 021122334455"), "live_mass=70.0kg");
    assert_eq!(hear("eufy T9146", 0x1102, "22334455 cf0000581b0000000000 8c 000000"), "live_mass=70.0kg mass=70.0kg");
    assert_eq!(hear("eufy T9146", 0x1102, "22334455 cf0000581b0000000002 8e 000000"), "live_mass=nullkg");
    assert_eq!(hear("eufy T9146", 0x1102, "22334455 cf0000581b0000000000 8d 000000"), "", "its checksum is wrong");
}

#[test]
fn a_switchbot_meter_is_read_from_its_newer_service() {
    let mut listed = service(0xfd3d, "54 00 50 05952d");
    listed.service_data.insert(uuid16(0x0d00), bytes("54 00 64 008a10"));
    let mut sensor = Sensor::default();
    for _ in 0..2 {
        let decoded = sensor.decode(&listed, at(0)).unwrap().outcome.unwrap();
        assert_eq!(show(&decoded), "temperature=21.5°C humidity=45% battery=80%");
    }
}

#[test]
fn a_beacon_of_two_kinds_gives_both_every_time() {
    let mut listed = company("", 0x004c, &format!("0215 {KEY} 0001 0002 c5"));
    listed.service_data.insert(uuid16(0xfeaa), bytes("2000 0bb8 1580 00000001 0000000a"));
    let mut sensor = Sensor::default();
    for _ in 0..2 {
        let said = show(&sensor.decode(&listed, at(0)).unwrap().outcome.unwrap());
        assert!(said.contains("major=1") && said.contains("temperature=21.5°C"), "{said}");
    }
}

#[test]
fn the_four_buttons_of_a_ptx_remote_are_told_apart() {
    let said =
        [1, 4].map(|button| show(&hear(&service(0xfe95, &format!("4050 c564 01 0c4e01 0{button}"))).outcome.unwrap()));
    assert_eq!(said, ["button_1:press", "button_4:press"]);
}

#[test]
fn a_govee_h5111_reads_below_zero() {
    let heard = hear(&company("GV51110001", 1, "010181c390640000"));
    assert_eq!(heard.identity.model, "Govee H5111");
    assert_eq!(show(&heard.outcome.unwrap()), "temperature=-11.5°C battery=100%");
}

#[test]
fn a_counter_holds_until_another_key_has_opened_a_packet() {
    let mut before = keyed();
    assert_eq!(play(&mut before, [(0, sealed_bthome(500, "3a01"))]), "E");
    let saved = serde_json::to_value(before.memory()).unwrap();
    let restarted = |key: &str, saved: &serde_json::Value| {
        Sensor::restore(key.parse().ok(), serde_json::from_value(saved.clone()).unwrap())
    };

    let mut mistyped = restarted(&KEY.replace('f', "e"), &saved);
    assert_eq!(mistyped.decode(&sealed_bthome(501, "3a01"), at(1)).unwrap().outcome, Err(DecodeError::WrongKey));
    let after_the_slip = serde_json::to_value(mistyped.memory()).unwrap();
    assert_eq!(play(&mut restarted(KEY, &after_the_slip), [(2, sealed_bthome(1, "3a01"))]), "x");

    let mut without_fingerprint = saved.clone();
    without_fingerprint.as_object_mut().unwrap().remove("key").unwrap();
    assert_eq!(play(&mut restarted(KEY, &without_fingerprint), [(2, sealed_bthome(1, "3a01"))]), "x");

    let mut under_another_key = saved;
    under_another_key["key"] = 7.into();
    let presses = [1, 0, 2].map(|counter| (2, sealed_bthome(counter, "3a01")));
    assert_eq!(play(&mut restarted(KEY, &under_another_key), presses), "ExE");
}

#[test]
fn where_the_system_hides_the_address_the_operator_or_an_earlier_packet_gives_it() {
    let hidden = |sent| Advertisement { address: None, ..sent };
    let sealed = hidden(sealed_bthome(1, "0150"));
    assert_eq!(keyed().decode(&sealed, at(0)).unwrap().outcome, Err(DecodeError::NeedsAddress));
    assert_eq!(play(&mut keyed().with_address(Some(ADDRESS)), [(0, sealed.clone())]), "r");

    let mut sensor = keyed();
    assert_eq!(play(&mut sensor, [(0, hidden(service(0xfe95, "3058 6f06 01 554433221102 08")))]), ".");
    let mut restarted = Sensor::restore(KEY.parse().ok(), sensor.memory().clone());
    assert_eq!(play(&mut restarted, [(1, sealed)]), "r");
}

#[test]
fn a_plaintext_entry_from_before_the_key_was_set_does_not_hide_the_encrypted_one() {
    let mut listed = sealed_bthome(1, "0150");
    listed.service_data.insert(uuid16(0x181a), vec![0; 13]);
    assert_eq!(play(&mut keyed(), [(0, listed)]), "r");
}

#[test]
fn a_switchbot_is_read_when_its_two_packets_are_reported_separately() {
    let mut sensor = Sensor::default();
    let mut read = |sent: &Advertisement| sensor.decode(sent, at(0)).map(|heard| show(&heard.outcome.unwrap()));
    let climate = company("", 0x0969, "021122334455 0000 05952d 00");
    assert_eq!(read(&climate), None);
    assert_eq!(read(&service(0xfd3d, "77 00 50")).unwrap(), "battery=80%");
    assert_eq!(read(&climate).unwrap(), "temperature=21.5°C humidity=45%");
}

#[test]
fn the_type_follows_the_most_telling_reading_so_far() {
    let mut sensor = Sensor::default();
    let kinds = ["0150", "026608", "0150", "2d01 2d00", "026608"]
        .map(|objects| sensor.decode(&service(0xfcd2, &format!("40 {objects}")), at(0)).unwrap().identity.kind);
    assert_eq!(kinds, ["sensor", "thermometer", "thermometer", "contact_sensor", "contact_sensor"]);
}

#[test]
fn sensors_that_are_silent_by_nature_say_so() {
    let packets = [
        (0xfcd2, "44 2d01"),
        (0xfcd2, "40 2d01"),
        (0xfe95, "4050 8b09 01 19100101"),
        (0xfe95, "4050 aa01 01 0a100150"),
    ];
    assert_eq!(packets.map(|(uuid, data)| hear(&service(uuid, data)).identity.sleepy), [true, false, true, false]);
}

#[test]
fn a_key_does_not_print() {
    assert!(!format!("{:?}", keyed()).contains("13"));
    let error = serde_json::from_str::<Key>(&format!("\"{KEY}00\"")).unwrap_err();
    assert!(!error.to_string().contains(KEY));
}
