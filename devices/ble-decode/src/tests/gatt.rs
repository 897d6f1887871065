use super::{bytes, show};
use crate::{
    DecodeError,
    gatt::{self, PresentationFormat},
    parse_uuid, uuid16,
};

const NOON: &str = "ea07 03 04 0c 00 00";

#[test]
fn standard_characteristics() {
    for (uuid, value, expected) in [
        (0x2a19, "50", "battery=80%"),
        (0x2a19, "ff", "battery=null%"),
        (0x2bed, "03 2101 0000 0a", "charge_state=charging charge_level=low battery=10%"),
        (0x2a29, "41636d6500ff", "manufacturer=Acme"),
        (0x2a50, "02 0100 0200 0300", "vendor_id_source=usb vendor_id=1 product_id=2 product_version=3"),
        (0x2a6e, "6608", "temperature=21.5°C"),
        (0x2a6e, "0080", "temperature=null°C"),
        (0x2a6f, "ffff", "humidity=null%"),
        (0x2a6d, "02760f00", "pressure=1013.25hPa"),
        (0x2a6c, "9cffff", "elevation=-1.0m"),
        (0x2aa0, "0a00 f6ff", "magnetic_flux_density_x=1.0µT magnetic_flux_density_y=-1.0µT"),
        (0x2aa3, "09", "pressure_trend=steady"),
        (0x2aa3, "00", "pressure_trend=null"),
        (0x2bd6, "0c80", "pm25=120.0µg/m³"),
        (0x2bd6, "ff07", "pm25=nullµg/m³"),
        (0x2a37, "16 3c 0004 0002", "heart_rate=60bpm sensor_contact=true rr_intervals=[1.0,0.5]s"),
        (0x2a37, "09 2c01 0700", "heart_rate=300bpm energy_expended=7kJ"),
        (0x2a38, "01", "body_sensor_location=chest"),
        (
            0x2a1c,
            "07 da0300ff NOON 03",
            "temperature=98.6°F timestamp=2026-03-04T12:00:00 temperature_type=3 temperature_site=ear",
        ),
        (0x2a1c, "02 ffff7f00 0000 00 00 000000", "temperature=null°C timestamp=null"),
        (
            0x2a35,
            "1c 7800 5000 ff07 3c00 ff 0500",
            "systolic=120.0mmHg diastolic=80.0mmHg mean_arterial_pressure=nullmmHg pulse_rate=60.0bpm user_id=null \
             measurement_status=[body_movement,irregular_pulse]",
        ),
        (0x2a9d, "09 983a f000 bc02", "mass=150.0lb bmi=24.0 height=70.0in"),
        (0x2a9d, "00 ffff", "mass=nullkg"),
        (0x2a9c, "0006 c800 8813 803e", "body_fat=20.0% impedance=500.0Ω mass=80.0kg"),
        (0x2a5e, "19 6200 3c00 NOON 23f0", "spo2=98.0% pulse_rate=60.0bpm pulse_amplitude_index=3.5%"),
        (
            0x2a5f,
            "0c ff07 ff07 2000 000800",
            "spo2=null% pulse_rate=nullbpm measurement_status=[ongoing] sensor_status=[not_on_user]",
        ),
        (
            0x2a18,
            "0b 0700 NOON e2ff 5fb0 11 0100",
            "sequence_number=7 timestamp=2026-03-04T11:30:00 glucose=95.0mg/dL sample_type=capillary_whole_blood \
             sample_location=finger sensor_status=[battery_low]",
        ),
        (
            0x2a18,
            "06 0700 NOON 35c0 f8",
            "sequence_number=7 timestamp=2026-03-04T12:00:00 glucose=5.3mmol/L sample_type=plasma sample_location=null",
        ),
        (
            0x2a53,
            "07 8003 aa 7800 e8030000",
            "speed=3.5m/s cadence=1701/min stride_length=1.2m total_distance=100.0m running=true",
        ),
        (0x2a5b, "02 0a00 0006", "crank_revolutions=10 last_crank_event_time=1.5s"),
        (
            0x2a63,
            "0503 fa00 ff 4000 23c1ab 0a00",
            "power=250W pedal_power_balance=null% accumulated_torque=2.0N·m maximum_angle=291° minimum_angle=2748° top_dead_spot_angle=10°",
        ),
    ] {
        let decoded = gatt::decode(uuid16(uuid), &bytes(&value.replace("NOON", NOON)), None);
        assert_eq!(show(&decoded.unwrap()), expected);
    }
}

#[test]
fn a_value_that_lacks_what_its_flags_announce_is_refused() {
    for (uuid, value) in
        [(0x2a6e, "66"), (0x2a37, "10 3c"), (0x2a37, "10 3c 000400"), (0x2a9d, "02 803e"), (0x2a63, "")]
    {
        assert_eq!(gatt::decode(uuid16(uuid), &bytes(value), None), Err(DecodeError::Truncated));
    }
}

#[test]
fn presentation_formats() {
    let custom = parse_uuid("12345678-0000-4000-8000-000000000001").unwrap();
    for (descriptor, value, expected) in [
        ("0e fe 2f27", "6608", "value=21.5°C"),
        ("06 02 2427", "f503", "value=101300Pa"),
        ("0d 00 0027", "ff0f", "value=-1"),
        ("01 00 0027", "01", "value=true"),
        ("14 05 2827", "0000c03f", "value=1.5V"),
        ("16 00 c427", "ff07", "value=nullppm"),
        ("13 ff ad27", "f1ffffffffffffffffffffffffffffff", "value=-1.5%"),
        ("18 00 0027", "0100 0200", "value=[1,2]"),
        ("19 00 0027", "6869", "value=hi"),
        ("1a 00 0027", "6800 e900", "value=hé"),
        ("1b 00 ffff", "beef", "value=beef"),
    ] {
        let format = PresentationFormat::parse(&bytes(&format!("{descriptor} 01 0000"))).unwrap();
        assert_eq!(show(&gatt::decode(custom, &bytes(value), Some(&format)).unwrap()), expected);
    }
    assert_eq!(gatt::decode(custom, &[1], None), Err(DecodeError::Unknown));
    assert!(PresentationFormat::parse(&[0; 7]).is_err());
}

#[test]
fn the_catalogue_is_consistent() {
    let listed: Vec<u16> = gatt::SERVICES.iter().flat_map(|service| service.characteristics).copied().collect();
    for uuid in &listed {
        assert_eq!(gatt::characteristics().filter(|known| known.uuid == *uuid).count(), 1, "{uuid:x}");
    }
    for known in gatt::characteristics() {
        assert!(listed.contains(&known.uuid) && gatt::name(uuid16(known.uuid)).is_some(), "{known:?}");
        let promised: Vec<_> = known.readings().into_iter().map(|(name, _)| name).collect();
        for fill in [0x00, 0xfe, 0xff] {
            let Ok(decoded) = gatt::decode(uuid16(known.uuid), &[fill; 64], None) else { continue };
            assert!(decoded.readings.iter().all(|reading| promised.contains(&&*reading.name)), "{known:?}");
        }
    }
    let heart_rate = gatt::characteristic(uuid16(0x2a37)).unwrap().readings();
    assert_eq!(heart_rate[..2], [("heart_rate", Some("bpm")), ("sensor_contact", None)]);
}

#[test]
fn uuids_have_names() {
    let name = |text| gatt::name(parse_uuid(text).unwrap());
    assert_eq!(name("0x2A6E"), Some("Temperature"));
    assert_eq!(name("0000181a-0000-1000-8000-00805f9b34fb"), Some("Environmental Sensing"));
    assert_eq!(name("6E400001-B5A3-F393-E0A9-E50E24DCCA9E"), Some("Nordic UART Service"));
    assert_eq!(name("00012a6e"), None);
}
