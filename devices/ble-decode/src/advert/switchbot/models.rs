//! SwitchBot's model codes, as collected by PySwitchbot.

use super::layouts::*;
use crate::advert::{AIR, BUTTON, CONTACT, Decoder, MOTION, THERMOMETER};

/// A model has a name, a device type and a decoder.
pub type Model = (&'static str, &'static str, Decoder);

pub fn by_letter(letter: u8) -> Option<Model> {
    let model: Model = match letter {
        b't' => ("Meter", THERMOMETER, meter),
        b'i' => ("Meter Plus", THERMOMETER, meter),
        b'w' => ("Outdoor Meter", THERMOMETER, meter),
        b'4' => ("Meter Pro", THERMOMETER, meter),
        b'5' => ("Meter Pro CO2", AIR, carbon_dioxide_meter),
        b'v' => ("Hub 2", THERMOMETER, hub_2),
        b'%' => ("Hub Mini Matter", THERMOMETER, hub),
        b'd' => ("Contact Sensor", CONTACT, contact),
        b's' => ("Motion Sensor", MOTION, motion),
        b'&' => ("Leak Detector", "leak_sensor", leak),
        b'b' => ("Remote", BUTTON, service_battery),
        b'\'' => ("Universal Remote", "remote", rechargeable),
        b'y' => ("Keypad", "keypad", service_battery),
        b'g' => ("Plug Mini (US)", "plug", plug),
        b'j' => ("Plug Mini (JP)", "plug", plug),
        b'?' => ("Plug Mini (EU)", "plug", relay),
        b';' => ("Relay Switch 1", "switch", relay),
        b'<' => ("Relay Switch 1PM", "switch", relay),
        b'=' => ("Relay Switch 2PM", "switch", double_relay),
        b'>' => ("Garage Door Opener", "garage_door", garage_door),
        b'o' => ("Lock", "lock", first_lock),
        b'-' => ("Lock Lite", "lock", lock_lite),
        b'$' => ("Lock Pro", "lock", lock_pro),
        b'x' => ("Blind Tilt", "blind", blind_tilt),
        b',' => ("Roller Shade", "blind", roller_shade),
        b'u' => ("Color Bulb", "light", light),
        b'r' => ("Light Strip", "light", light),
        b'q' => ("Ceiling Light", "light", ceiling_light),
        b'n' => ("Ceiling Light Pro", "light", ceiling_light),
        b'e' => ("Humidifier", "humidifier", humidifier),
        b'#' => ("Evaporative Humidifier", "humidifier", evaporative_humidifier),
        b'*' => ("Air Purifier (US)", "air_purifier", air_purifier),
        b'+' => ("Air Purifier (JP)", "air_purifier", air_purifier),
        b'7' => ("Air Purifier Table (US)", "air_purifier", air_purifier),
        b'8' => ("Air Purifier Table (JP)", "air_purifier", air_purifier),
        b'~' => ("Circulator Fan", "fan", circulator_fan),
        b'z' => ("S10 Vacuum", "vacuum", vacuum),
        b'.' => ("K20 Vacuum", "vacuum", vacuum),
        b'3' => ("K10+ Pro Combo Vacuum", "vacuum", vacuum),
        b'}' => ("K10+ Vacuum", "vacuum", small_vacuum),
        b'(' => ("K10+ Pro Vacuum", "vacuum", small_vacuum),
        _ => return None,
    };
    Some(model)
}

pub fn by_number(number: u32) -> Option<Model> {
    let model: Model = match number {
        0x10_b940 => ("Hub 3", THERMOMETER, hub_3),
        0x12_8248 => ("Hub 4", THERMOMETER, hub_4),
        0x10_53b0 => ("Weather Station", THERMOMETER, weather_station),
        0x10_f3d8 => ("Climate Panel", THERMOMETER, climate_panel),
        0x11_3640 => ("Radiator Thermostat", "thermostat", thermostat),
        0x10_ccc8 => ("Presence Sensor", MOTION, presence),
        0x11_0378 => ("Keypad Vision", "keypad", keypad_vision),
        0x11_5198 => ("Keypad Vision Pro", "keypad", keypad_vision),
        0x12_43c8 => ("Plug Mini (IT)", "plug", relay),
        0x12_18d0 => ("Outdoor Plug (EU)", "plug", relay),
        0x12_2488 => ("Lock Nano", "lock", lock_nano),
        0x12_1100 => ("UWB Lock", "lock", lock_pro),
        0x10_a5b8 => ("Lock Ultra", "lock", lock_pro),
        0x11_9fb8 => ("Lock Ultra Max", "lock", lock_pro),
        0x10_ff90 => ("Lock Pro Wifi", "lock", lock_pro),
        0x11_6908 => ("Lock Vision", "lock", lock_vision),
        0x11_6909 => ("Lock Vision Pro", "lock", lock_pro),
        0x10_d0b0 => ("Floor Lamp", "light", white_light),
        0x10_d0b1 => ("Strip Light 3", "light", white_light),
        0x10_d0b3 => ("RGBICWW Strip Light", "light", segmented_light),
        0x10_d0b4 => ("RGBICWW Floor Lamp", "light", segmented_light),
        0x10_d0b5 => ("RGBIC Neon Wire Rope Light", "light", light),
        0x10_d0b6 => ("RGBIC Neon Rope Light", "light", light),
        0x10_d0b7 => ("Permanent Outdoor Light", "light", segmented_light),
        0x11_bef8 => ("RGBICWW Light Bars", "light", segmented_light),
        0x11_bb10 => ("RGBICWW Ceiling Light", "light", double_light),
        0x11_22b8 => ("Candle Warmer Lamp", "light", light),
        0x11_0760 => ("Standing Fan", "fan", standing_fan),
        0x11_b340 => ("Circulator Fan Pro", "fan", circulator_fan_pro),
        0x10_e050 => ("S20 Vacuum", "vacuum", vacuum),
        0x10_fba8 => ("K11+ Vacuum", "vacuum", vacuum),
        0x11_3e10 => ("Art Frame", "display", rechargeable),
        0x11_f1c0 => ("Art Frame 2", "display", rechargeable),
        0x12_95d0 => ("E Ink Photo Magnet", "display", rechargeable),
        _ => return None,
    };
    Some(model)
}
