use super::{
    ADDRESS, KEY, at, bytes, company, hear, keyed, seal, sealed_atc, sealed_bthome, sealed_mibeacon, service, show,
};
use crate::{Advertisement, DecodeError, Sensor, recognise, uuid16};

#[track_caller]
fn check(advertisement: Advertisement, expected: &str) {
    assert_eq!(show(&hear(&advertisement).outcome.unwrap()), expected);
}

#[test]
fn bthome_objects() {
    for (objects, expected) in [
        ("02 6608 03 9411 01 50", "temperature=21.5°C humidity=45.0% battery=80%"),
        ("45 ceff 57 05 58 0a", "temperature_1=-5.0°C temperature_2=5°C temperature_3=3.5°C"),
        ("01 0a 15 01 1f 01", "battery=10% battery_low=true unlocked=true"),
        ("3a 00 3a 02", "button_2:double_press"),
        ("3a 00", ""),
        ("3c 02 c8 3b 01 03 05", "dimmer:rotate_right,steps=200 command:step_up,args=05"),
        ("50 80510100", "timestamp=1970-01-02T00:00:00+00:00"),
        ("53 02 6869 54 01 ff", "text=hi raw=ff"),
        ("62 ffffffff f0 0700 f2 030201", "speed=-1e-6m/s device_type_id=7 firmware_version=1.2.3"),
        ("01 50 ee 02 6608", "battery=80%"),
        ("01 50 02 66", "battery=80%"),
    ] {
        check(service(0xfcd2, &format!("40 {objects}")), expected);
    }
}

#[test]
fn bthome_knows_every_assigned_id() {
    for id in (0x00..=0x2f).chain(0x3a..=0x65).chain(0xf0..=0xf2) {
        let decoded = hear(&service(0xfcd2, &format!("40 {id:02x} 01010101"))).outcome;
        assert!(decoded.is_ok_and(|decoded| !decoded.is_empty()), "{id:#x}");
    }
}

#[test]
fn mibeacon_objects() {
    for (product, objects, expected) in [
        ("aa01", "0d10 04 9cff 2602 0a10 01 2a", "temperature=-10.0°C humidity=55.0% battery=42%"),
        ("5b05", "0610 02 2b02", "humidity=55%"),
        ("3228", "014c 04 6666aa41", "temperature=21.3°C"),
        ("3228", "014c 04 0000c07f", "temperature=null°C"),
        ("9800", "0710 03 e80300", "illuminance=1000lx"),
        ("8b09", "0710 03 640000 1910 01 02", "light=true opening=true door_left_open=true"),
        ("4919", "0d4e 01 03", "button_left:double_press button_right:double_press"),
        ("8723", "0e4e 00", "button:long_press"),
        ("b603", "0110 03 00fd04", "dimmer:rotate_left,steps=3"),
        (
            "9e06",
            "0b00 09 20 01000000 00000000",
            "unlocked=true lock:unlock_outside_the_door,method=biometrics,key_id=1",
        ),
        ("9e06", "0b00 09 20 0100dec0 00000000", "lock:abnormal,code=1"),
        ("ffff", "9999 01 00 0410 01 00 0410 02 0a00", "temperature=1.0°C"),
    ] {
        check(service(0xfe95, &format!("4050 {product} 01 {objects}")), expected);
    }
}

#[test]
fn mibeacon_from_another_address_is_refused() {
    let outcome = hear(&service(0xfe95, "5050 aa01 01 994433221102 0a10012a")).outcome;
    assert!(matches!(outcome, Err(DecodeError::Malformed(_))));
}

#[test]
fn encrypted_formats() {
    for (advertisement, expected) in [
        (sealed_bthome(9, "02 6608"), "temperature=21.5°C encryption_counter=9"),
        (sealed_mibeacon(0x1234, "0410 02 d700"), "temperature=21.5°C"),
        (sealed_atc(7, "7b 5a d0"), "temperature=21.5°C humidity=45.0% battery=80% packet_id=7"),
        (
            sealed_atc(7, "6608 9411 50 01"),
            "temperature=21.5°C humidity=45.0% battery=80% reed_switch=true trigger_output=false packet_id=7",
        ),
    ] {
        let open = |mut sensor: Sensor| sensor.decode(&advertisement, at(0)).unwrap().outcome;
        assert_eq!(show(&open(keyed()).unwrap()), expected);
        assert_eq!(open(Sensor::default()), Err(DecodeError::NeedsKey));
        assert_eq!(open(Sensor::new(KEY.replace('0', "1").parse().ok())), Err(DecodeError::WrongKey));
        assert!(recognise(&advertisement).unwrap().encrypted);
    }
}

#[test]
fn legacy_mibeacon_tells_a_wrong_key_by_shape() {
    let (ciphertext, _) = seal("5830 b603 01 000000 5544332211", &[0x11], "0110 03 000204");
    let advertisement = service(0xfe95, &format!("5830 b603 01 554433221102 {ciphertext} 000000 00"));
    let open = |mut sensor: Sensor| sensor.decode(&advertisement, at(0)).unwrap().outcome;
    assert_eq!(show(&open(keyed()).unwrap()), "dimmer:rotate_right,steps=2");
    assert_eq!(open(Sensor::new(KEY[..24].parse().ok())), Err(DecodeError::WrongKey));
}

#[test]
fn without_an_address_only_a_packet_that_states_it_decrypts() {
    let open = |sent| keyed().decode(&Advertisement { address: None, ..sent }, at(0)).unwrap().outcome;
    assert_eq!(open(sealed_bthome(1, "0150")), Err(DecodeError::NeedsAddress));
    assert_eq!(show(&open(sealed_mibeacon(1, "0a100150")).unwrap()), "battery=80%");
}

#[test]
fn atc_and_pvvx() {
    let head = hex::encode(ADDRESS);
    check(
        service(0x181a, &format!("{head} ff9c 2d 50 0bb8 07")),
        "temperature=-10.0°C humidity=45% battery=80% voltage=3.0V packet_id=7",
    );
    check(
        service(0x181a, &format!("{head} 18fc 9411 b80b 50 07 02")),
        "temperature=-10.0°C humidity=45.0% voltage=3.0V battery=80% packet_id=7 reed_switch=false trigger_output=true",
    );
}

#[test]
fn ruuvi() {
    check(
        company("", 0x0499, "03 5a 8132 c350 0001 ffff 03e8 0bb8"),
        "temperature=-1.5°C humidity=45.0% pressure=1000.0hPa voltage=3.0V \
         acceleration_x=1mG acceleration_y=-1mG acceleration_z=1000mG",
    );
    check(
        company("", 0x0499, "05 10cc 4650 c350 0000 0000 03e8 af16 02 0009 021122334455"),
        "temperature=21.5°C humidity=45.0% pressure=1000.0hPa acceleration_x=0mG acceleration_y=0mG \
         acceleration_z=1000mG voltage=3.0V tx_power=4dBm movement_counter=2 packet_id=9",
    );
    check(
        company("", 0x0499, "06 10cc 4650 c350 0070 0320 32 00 80 ff 09 41 334455"),
        "temperature=21.5°C humidity=45.0% pressure=1000.0hPa voc_index=101 nox_index=0 pm25=11.2µg/m³ \
         carbon_dioxide=800ppm packet_id=9 calibrating=true illuminance=266.43lx",
    );
    let nothing = hear(&company("", 0x0499, &format!("e1 8000 {}", "ff".repeat(37)))).outcome.unwrap();
    assert_eq!(nothing.readings.len(), 13);
    assert!(nothing.readings.iter().all(|reading| !reading.value.is_number()));
}

#[test]
fn govee() {
    for (name, id, data, expected) in [
        ("", 0xec88, "00 03499a 50 00", "temperature=21.5°C humidity=45.0% battery=80%"),
        ("GVH5102_1", 1, "0101 80c512 50", "temperature=-5.0°C humidity=45.0% battery=80%"),
        ("GVH5075_1", 0xec88, "00 03499a d0 00", "temperature=null°C humidity=null% battery=80%"),
        ("Govee_H5074_1", 0xec88, "00 6608 9411 50 02", "temperature=21.5°C humidity=45.0% battery=80%"),
        ("GV5140", 1, "0101 03499a 0320 00", "temperature=21.5°C humidity=45.0% carbon_dioxide=800ppm"),
        ("B5178", 1, "0101 01 03499a 50 0000", "temperature_remote=21.5°C humidity_remote=45.0% battery_remote=80%"),
        ("H5183", 1, "0000000000000000 1964 ffff 0000", "temperature_probe_1=65.0°C temperature_alarm_probe_1=null°C"),
    ] {
        check(company(name, id, data), expected);
    }
}

#[test]
fn inkbird_and_thermopro() {
    for (name, id, data, expected) in [
        ("sps", 0x0866, "9411 00 0000 50 08", "temperature=21.5°C humidity=45.0% battery=80%"),
        // -1 °C and 11.77 °C: company ids 0xff9c and Ruuvi's.
        ("tps", 0xff9c, "0000 00 0000 50 08", "temperature=-1.0°C humidity=null% battery=80%"),
        ("sps", 0x0499, "0511 00 0000 50 08", "temperature=11.77°C humidity=43.57% battery=80%"),
        ("iBBQ", 0, "0000 021122334455 8a02 f6ff", "temperature_probe_1=65.0°C temperature_probe_2=null°C"),
        ("", 0x3254, "0062 0000000000 02 02c3 01c2 0320 00", "temperature=21.5°C humidity=45.0% carbon_dioxide=800ppm"),
        ("TP357 (1)", 0xd7c2, "00 2d 02 2c", "temperature=21.5°C humidity=45% battery_state=full"),
        ("TP357 (1)", 0xffc2, "ff ff 00 2c", "battery_state=low"),
        (
            "TP960",
            0x5f00,
            "00 c409 9600",
            "internal_temperature_probe_1=65°C ambient_temperature_probe_1=120°C voltage_probe_1=2.5V",
        ),
    ] {
        check(company(name, id, data), expected);
    }
}

#[test]
fn qingping() {
    let header = "0833 554433221102";
    check(
        service(0xfdcd, &format!("{header} 01 04 d700c201 77 01 00 13 02 2003 02 01 ff")),
        "temperature=21.5°C humidity=45.0% carbon_dioxide=800ppm battery=null%",
    );
    check(service(0xfdcd, "4812 554433221102 08 04 01640000"), "motion=true");
}

#[test]
fn switchbot() {
    check(service(0x0d00, "54 00 50 05 03 ad"), "temperature=-3.5°C humidity=45% battery=80%");
    let with = |data, extra| Advertisement {
        manufacturer_data: [(0x0969, bytes(&format!("021122334455 {extra}")))].into(),
        ..service(0xfd3d, data)
    };
    check(
        with("35 00 50", "0000 05952d 0000 0320 00"),
        "carbon_dioxide=800ppm temperature=21.5°C humidity=45% battery=80%",
    );
    check(with("76 00", "000000000000 0a 008000"), "light_level=10 illuminance=90lx temperature=null°C humidity=null%");
}

#[test]
fn beacons() {
    check(
        company("", 0x004c, &format!("0215 {KEY} 0102 0003 c5")),
        "uuid=00010203-0405-0607-0809-0a0b0c0d0e0f major=258 minor=3 measured_power=-59dBm",
    );
    for (data, expected) in [
        (format!("00 ee {KEY} 0000"), "namespace=00010203040506070809 instance=0a0b0c0d0e0f tx_power=-18dBm"),
        (format!("10 ee 03 {} 01 78", hex::encode("example")), "url=https://example.org/x tx_power=-18dBm"),
        (
            "20 00 0bb8 fe80 00000007 0000000f".into(),
            "voltage=3.0V temperature=-1.5°C advertisement_count=7 uptime=1.5s",
        ),
        (
            "20 00 0000 8000 00000000 00000000".into(),
            "voltage=nullV temperature=null°C advertisement_count=0 uptime=0.0s",
        ),
    ] {
        check(service(0xfeaa, &data), expected);
    }
}

#[test]
fn strangers_are_not_recognised() {
    for advertisement in [
        company("phone", 0x004c, "1005 0102030405"),
        company("", 0x004c, &format!("0215 {} 000000 0001 0002 c2", hex::encode("INTELLI_ROCKS"))),
        company("", 0x0001, "0101 03499a 0320 00"),
        company("lamp 5075", 0x1234, "00 03499a 50 00"),
        service(0xfeaa, "40 0102030405060708"),
        service(0xfe95, "3050 9999 01 554433221102 08"),
        service(0xfcd2, "20 0150"),
        service(0xfd3d, "48 00 50"),
        Advertisement { service_uuids: vec![uuid16(0x181a)], ..Default::default() },
    ] {
        assert_eq!(recognise(&advertisement), None, "{advertisement:?}");
    }
}
