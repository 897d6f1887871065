//! The device types of sensors, and how readings suggest one.

use crate::Decoded;

/// A sensor has this device type until its readings suggest a better one.
pub const SENSOR: &str = "sensor";
pub const AIR: &str = "air_sensor";
pub const BUTTON: &str = "button";
pub const CONTACT: &str = "contact_sensor";
pub const MOTION: &str = "motion_sensor";
pub const THERMOMETER: &str = "thermometer";
pub const TOOTHBRUSH: &str = "toothbrush";

/// Each row has a device type, and the names of the readings and events that suggest it. The most telling come first.
const CLUES: &[(&str, &[&str])] = &[
    ("lock", &["unlocked"]),
    ("smoke_detector", &["smoke"]),
    ("gas_detector", &["gas_detected", "carbon_monoxide"]),
    ("leak_sensor", &["wet"]),
    (CONTACT, &["door", "window", "garage_door", "opening"]),
    (MOTION, &["motion", "occupancy", "presence"]),
    (AIR, &["carbon_dioxide", "pm25", "pm10", "volatile_organic_compounds", "formaldehyde"]),
    ("plant_sensor", &["moisture", "conductivity"]),
    ("scale", &["mass"]),
    ("meter", &["energy", "power", "gas", "water"]),
    (THERMOMETER, &["temperature", "humidity"]),
    (BUTTON, &["button", "dimmer", "command"]),
];

/// Returns the most telling device type that this packet or an earlier one suggests, for a format that states none.
pub fn infer_kind(decoded: Option<&Decoded>, earlier_kind: Option<&str>) -> &'static str {
    for &(kind, clues) in CLUES {
        if earlier_kind == Some(kind) || decoded.is_some_and(|decoded| has_any(decoded, clues)) {
            return kind;
        }
    }
    SENSOR
}

/// Returns true if a sensor of this type sends only when something happens.
pub fn is_sleepy(kind: &str) -> bool {
    !matches!(kind, SENSOR | THERMOMETER | AIR | "plant_sensor" | "beacon")
}

/// Returns true if a reading or an event has one of these names.
fn has_any(decoded: &Decoded, clues: &[&str]) -> bool {
    let is_clue = |name: &str| clues.iter().any(|clue| is_same_but_for_number(name, clue));
    decoded.readings.iter().any(|reading| is_clue(&reading.name))
        || decoded.events.iter().any(|event| is_clue(&event.name))
}

/// Returns true if `name` is `base`, with or without a number such as that of `button_2`.
fn is_same_but_for_number(name: &str, base: &str) -> bool {
    name.strip_prefix(base).is_some_and(|rest| rest.bytes().all(|byte| byte == b'_' || byte.is_ascii_digit()))
}
