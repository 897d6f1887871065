//! The peripherals of the demo, each speaking its maker's real format.

use std::f64::consts::TAU;

use bmahs_ble_decode::{Address, Reading, uuid16};
use jiff::{Timestamp, tz::TimeZone};
use uuid::{Uuid, uuid};

use super::{Peripheral, Sim};
use crate::SimulatedPast;
use crate::radio::Properties;

const READ: u8 = Properties::READ;
const WRITE: u8 = Properties::WRITE;
const NOTIFY: u8 = Properties::NOTIFY;
const BTHOME: Uuid = uuid16(0xfcd2);
const SWITCHBOT: Uuid = uuid16(0xfd3d);

impl Sim {
    /// This has the device id and the room of each peripheral of the house that stays in one.
    pub const HOUSE_ROOMS: [(&str, &str); 5] = [
        ("ble-c2de00000001", "bedroom"),
        ("ble-c2de00000002", "kitchen"),
        ("ble-c2de00000003", "balcony"),
        (Self::HOUSE_CURTAIN, "study"),
        ("ble-c2de00000006", "study"),
    ];
    /// This is the device id of the house's curtain.
    pub const HOUSE_CURTAIN: &str = "ble-c2de00000005";

    /// Returns a radio that hears a few sensors, a curtain, a serial port, and one peripheral that nothing recognises.
    pub fn house() -> Self {
        let sim = Self::default();
        for peripheral in
            [thermometer(), door(), weather_station(), heart_strap(), curtain(), serial_port(), night_light()]
        {
            sim.add(peripheral);
        }
        sim
    }

    /// Returns a month's past for the sensors of the house.
    pub fn past_of_house() -> SimulatedPast {
        let sensors = [thermometer(), door(), weather_station()]
            .map(|sensor| (sensor.sighting.address, sensor.sighting.advertisement.local_name.unwrap_or_default()));
        SimulatedPast::new(sensors.into(), Self::readings_of_house)
    }

    /// Returns what a sensor of the house read at an earlier time, in seconds since 1970. Every night the back door
    /// stands open from two until half past three, and the bedroom cools.
    fn readings_of_house(address: Address, time: i64) -> Vec<Reading> {
        let local = Timestamp::from_second(time).unwrap_or_default().to_zoned_datetime(TimeZone::system());
        let hour = f64::from(local.hour()) + f64::from(local.minute()) / 60.0;
        // This is 1 at three in the afternoon, and -1 at three at night.
        let warmth = ((hour - 15.0) / 24.0 * TAU).cos();
        // This rises from 0 to 1 while the door is open, and has fallen again by seven.
        let draught = ((hour - 2.0) / 1.5).min((7.0 - hour) / 3.5).max(0.0);
        let reading = |name: &'static str, value: f64, unit: &'static str| Reading {
            name: name.into(),
            value: ((value * 10.0).round() / 10.0).into(),
            unit: Some(unit.into()),
        };
        match address {
            Address::Mac([.., 1]) => vec![
                reading("temperature", 21.0 + 0.8 * warmth - 5.0 * draught, "°C"),
                reading("humidity", 46.0 - 2.0 * warmth + 12.0 * draught, "%"),
                reading("battery", 93.0, "%"),
            ],
            Address::Mac([.., 2]) => {
                let door = Reading { name: "door".into(), value: (2.0..3.5).contains(&hour).into(), unit: None };
                vec![door, reading("battery", 71.0, "%")]
            }
            Address::Mac([.., 3]) => {
                vec![reading("temperature", 9.0 + 5.0 * warmth, "°C"), reading("humidity", 74.0 - 10.0 * warmth, "%")]
            }
            _ => Vec::new(),
        }
    }
}

/// Returns a peripheral with a locally administered address, which no real product has.
fn demo_peripheral(number: u8, name: &str) -> Peripheral {
    Peripheral::new(Address::Mac([0xc2, 0xde, 0, 0, 0, number]), name)
}

/// Returns the bytes of a value that climbs from `low` for ten steps, and comes down again in ten more.
fn drift(low: u16, step_size: u16, step_count: u64) -> [u8; 2] {
    let steps_from_top = (step_count % 20).abs_diff(10) as u16;
    (low + step_size * (10 - steps_from_top)).to_le_bytes()
}

fn thermometer() -> Peripheral {
    demo_peripheral(1, "Bedroom thermometer").each_second(|this, seconds| {
        let [t0, t1] = drift(2150, 10, seconds / 10);
        let [h0, h1] = drift(4500, 50, seconds / 15);
        // BTHome: a packet id, the battery, the temperature and the humidity.
        let packet = vec![0x40, 0x00, seconds as u8, 0x01, 93, 0x02, t0, t1, 0x03, h0, h1];
        this.sighting.advertisement.service_data.insert(BTHOME, packet);
    })
}

/// The door opens for five seconds in every minute.
fn door() -> Peripheral {
    demo_peripheral(2, "Back door").each_second(|this, seconds| {
        let open = u8::from(seconds % 60 >= 55);
        // BTHome, from a sensor that sends only on a change: a packet id, the battery and the door.
        let packet = vec![0x44, 0x00, (seconds / 5) as u8, 0x01, 71, 0x1a, open];
        this.sighting.advertisement.service_data.insert(BTHOME, packet);
    })
}

fn weather_station() -> Peripheral {
    demo_peripheral(3, "Balcony weather station")
        .advertised_service(uuid16(0x181a))
        .characteristic(uuid16(0x2a6e), READ | NOTIFY, &[])
        .characteristic(uuid16(0x2a6f), READ, &6850u16.to_le_bytes())
        .characteristic(uuid16(0x2a6d), READ, &1_013_250u32.to_le_bytes())
        .each_second(|this, seconds| this.set(uuid16(0x2a6e), &drift(1230, 10, seconds / 10)))
}

fn heart_strap() -> Peripheral {
    demo_peripheral(4, "Heart rate strap")
        .advertised_service(uuid16(0x180d))
        .characteristic(uuid16(0x2a37), NOTIFY, &[])
        .service(uuid16(0x180f))
        .characteristic(uuid16(0x2a19), READ, &[87])
        .service(uuid16(0x180a))
        .characteristic(uuid16(0x2a24), READ, b"Demo HR-1")
        .each_second(|this, seconds| this.set(uuid16(0x2a37), &[0, drift(62, 1, seconds)[0]]))
}

fn curtain() -> Peripheral {
    const REPLY: Uuid = uuid!("cba20003-224d-11e6-9fb8-0002a5d5c51b");
    let state = |position| [b'c', 0xc0, 80, position, 0x51, 0];
    demo_peripheral(5, "Study curtain")
        .service_data(SWITCHBOT, &state(100))
        .service(uuid!("cba20d00-224d-11e6-9fb8-0002a5d5c51b"))
        .characteristic(uuid!("cba20002-224d-11e6-9fb8-0002a5d5c51b"), WRITE, &[])
        .characteristic(REPLY, NOTIFY, &[])
        .advertising_while_connected()
        .on_write(move |this, _, command| {
            let status = match command {
                [0x57, 0x0f, 0x45, 0x01, 0x05, _, position @ 0..=100] => {
                    this.sighting.advertisement.service_data.insert(SWITCHBOT, state(*position).into());
                    0x01
                }
                [0x57, 0x0f, 0x45, 0x01, 0x00, _] => 0x01,
                _ => 0x05,
            };
            this.set(REPLY, &[status]);
            Ok(())
        })
}

fn serial_port() -> Peripheral {
    const FROM_DEVICE: Uuid = uuid!("6e400003-b5a3-f393-e0a9-e50e24dcca9e");
    demo_peripheral(6, "Workbench echo board")
        .advertised_service(uuid!("6e400001-b5a3-f393-e0a9-e50e24dcca9e"))
        .characteristic(uuid!("6e400002-b5a3-f393-e0a9-e50e24dcca9e"), WRITE, &[])
        .characteristic(FROM_DEVICE, NOTIFY, &[])
        .on_write(|this, _, text| {
            for chunk in text.chunks(20) {
                this.set(FROM_DEVICE, chunk);
            }
            Ok(())
        })
}

/// This is something to try `ble add` on. Its descriptors name the characteristic, and say that it is a percentage in
/// one byte.
fn night_light() -> Peripheral {
    demo_peripheral(7, "Night light")
        .advertised_service(uuid!("de300001-8f4c-4b6e-a1d7-52c9e03b7a10"))
        .characteristic(uuid!("de300002-8f4c-4b6e-a1d7-52c9e03b7a10"), READ | WRITE | NOTIFY, &[40])
        .descriptor(uuid16(0x2901), b"Brightness")
        .descriptor(uuid16(0x2904), &[0x04, 0, 0xad, 0x27, 1, 0, 0])
}
