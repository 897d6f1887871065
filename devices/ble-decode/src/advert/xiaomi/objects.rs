//! The MiBeacon objects that carry state.

use crate::{
    Decoded, Field,
    Type::*,
    advert::{Outcome, battery, detail, flag, humidity, lookup, temperature, word},
};

/// Decodes one object. One that is unknown, or not of its usual length, is passed over.
pub fn decode(product: u16, id: u16, value: &[u8], out: &mut Decoded) -> Outcome {
    match (id, value) {
        (0x0003, _) => out.add_event("motion", "motion_detected"),
        (0x0006, &[k0, k1, k2, k3, result]) => fingerprint(u32::from_le_bytes([k0, k1, k2, k3]), result, out),
        (0x0007, &[state @ 0..=5, ..]) => door(state, out),
        (0x0008, &[state, ..]) => out.set("armed", state != 1, ""),
        (0x000b, &[action, k0, k1, k2, k3, _, _, _, _]) => lock(action, u32::from_le_bytes([k0, k1, k2, k3]), out),
        (0x000f, &[a, b, c]) => {
            out.set("motion", true, "");
            light(product, u32::from_le_bytes([a, b, c, 0]), out);
        }
        (0x0010, &[state, ref rest @ ..]) => {
            out.set("brushing", state == 0, "");
            if let Some(&number) = rest.first() {
                out.set(if state == 0 { "counter" } else { "score" }, number, "");
            }
        }
        // These two show whole percent, and the tenths that they send are noise.
        (0x1006, &[a, b]) if matches!(product, 0x055b | 0x0387) => {
            out.set("humidity", u16::from_le_bytes([a, b]) / 10, "%");
        }
        (0x1007, &[a, b, c]) => light(product, u32::from_le_bytes([a, b, c, 0]), out),
        (0x100e, &[state]) if product == 0x0380 => out.set("unlocked", state & 0x01 == 0, ""),
        (0x100f, &[state]) if product == 0x09b0 => out.set("door", state == 1, ""),
        // These count the seconds since the last motion. The sensors send a small number along with the motion itself.
        (0x1017, &[a, b, c, d]) => out.set("motion", u32::from_le_bytes([a, b, c, d]) <= 30, ""),
        (0x4818, &[a, b]) => out.set("motion", u16::from_le_bytes([a, b]) <= 30, ""),
        (0x101b, _) => out.set("motion", false, ""),
        (0x1019 | 0x480c, &[0]) | (0x4804 | 0x4a12, &[1]) => out.set("opening", true, ""),
        (0x1019 | 0x480c, &[1]) | (0x4804 | 0x4a12, &[2]) => {
            set_all(&["opening", "door_left_open"], false, out);
            if matches!(id, 0x4804 | 0x4a12) {
                out.set("device_forcibly_removed", false, "");
            }
        }
        (0x1019, &[2]) | (0x4a1a, &[1]) => set_all(&["opening", "door_left_open"], true, out),
        (0x4a0f, &[1]) => set_all(&["opening", "device_forcibly_removed"], true, out),
        (0x3003, &[state @ 0..=1, _, _, _, _, ref rest @ ..]) => {
            out.set("brushing", state == 0, "");
            if let &[score] = rest {
                out.set("score", score, "");
            }
        }
        (0x484e, &[state]) => out.set("occupancy", state == 1 || (state > 1 && product != 0x4683), ""),
        (0x4e16 | 0x5a16, &[1]) if product == 0x20db => out.set("occupancy", true, ""),
        (0x4e17, &[1]) | (0x5a16, &[2]) if product == 0x20db => out.set("occupancy", false, ""),
        (0x4a08, &[_, _, _, _]) => {
            out.set("motion", true, "");
            out.put_fields(&[Field::new("illuminance", 0, F32, "lx")], value)?;
        }
        (0x4a68, &[state @ 0..=3]) if product == 0x6375 => {
            out.set(if state < 2 { "wet" } else { "top_splash" }, state % 2 == 0, "");
        }
        (0x5413, &[state]) if product == 0x6a0f => out.set("occupancy_close_range", state != 0, ""),
        (0x5422, &[state @ 0..=2]) => out.set("battery_charging", state == 0, ""),
        (0x5810, &[state @ 0..=1]) => out.set("asleep", state == 0, ""),
        (0x6461, &[state @ 0..=1]) => out.set("wearing", state == 0, ""),
        (0x4e16, &[profile, a, b, c, d, _, _, _, _]) if [a, b, c, d] != [0; 4] => {
            out.set("mass", f64::from(u32::from_le_bytes([a, b, c, d])) / 100.0, "kg");
            out.set("profile_id", profile, "");
        }
        (0x6e16, &[profile, a, b, c, d, _, _, _, _]) => body_scale(profile, u32::from_le_bytes([a, b, c, d]), out),
        _ => {
            if let Some(fields) = lookup(VALUES, id)
                && total_size(fields) == Some(value.len())
            {
                out.put_fields(fields, value)?;
            }
        }
    }
    Ok(())
}

const VALUES: &[(u16, &[Field])] = &[
    (0x000a, &[temperature(0, 0.01).unavailable(0)]),
    (0x1004, &[temperature(0, 0.1)]),
    (0x1005, &[flag("power_on", 0), Field::new("temperature", 1, U8, "°C")]),
    (0x1006, &[humidity(0, 0.1)]),
    (0x1008, &[Field::new("moisture", 0, U8, "%")]),
    (0x1009, &[Field::new("conductivity", 0, U16, "µS/cm")]),
    (0x100a, &[battery(0)]),
    (0x100d, &[temperature(0, 0.1), humidity(2, 0.1)]),
    (0x1010, &[Field::new("formaldehyde", 0, U16, "mg/m³").scale(0.01)]),
    (0x1012, &[flag("power_on", 0)]),
    (0x1013, &[Field::new("consumable", 0, U8, "%")]),
    (0x1014, &[flag("wet", 0)]),
    (0x1015, &[flag("smoke", 0)]),
    (0x1018, &[flag("light", 0)]),
    (
        0x2000,
        &[
            Field::new("skin_temperature_1", 0, I16, "°C").scale(0.01),
            Field::new("skin_temperature_2", 2, I16, "°C").scale(0.01),
            battery(4),
        ],
    ),
    (0x4801, &[Field::new("temperature", 0, F32, "°C")]),
    (0x4802, &[Field::new("humidity", 0, U8, "%")]),
    (0x4803, &[battery(0)]),
    (0x4805, &[Field::new("illuminance", 0, F32, "lx")]),
    (0x4806, &[flag("wet", 0)]),
    (0x4808, &[Field::new("humidity", 0, F32, "%")]),
    (0x483c, &[flag("occupancy", 0)]),
    (0x483d, &[Field::new("pressure_present_duration", 0, U32, "s")]),
    (0x483e, &[Field::new("pressure_not_present_duration", 0, U32, "s")]),
    (0x4851, &[Field::new("duration_detected", 0, U8, "min")]),
    (0x4852, &[Field::new("duration_cleared", 0, U8, "min")]),
    (0x487b, &[flag("top_splash", 0)]),
    (0x4a01, &[flag("battery_low", 0)]),
    (0x4c01, &[Field::new("temperature", 0, F32, "°C")]),
    (0x4c02, &[Field::new("humidity", 0, U8, "%")]),
    (0x4c03, &[battery(0)]),
    (0x4c08, &[Field::new("humidity", 0, F32, "%")]),
    (0x4e01, &[flag("battery_low", 0)]),
    (0x5003, &[battery(0)]),
    (0x5403, &[battery(0)]),
    (0x6012, &[Field::new("humidity", 0, U8, "%")]),
];

/// Returns the length of a value that holds exactly these fields.
fn total_size(fields: &[Field]) -> Option<usize> {
    let last = fields.last()?;
    Some(last.offset + last.size()?)
}

fn set_all(names: &[&'static str], state: bool, out: &mut Decoded) {
    for &name in names {
        out.set(name, state, "");
    }
}

fn light(product: u16, level: u32, out: &mut Decoded) {
    // These have only a threshold, and send a made-up level for each side of it.
    if matches!(product, 0x07f6 | 0x098b | 0x0a8d) {
        out.set("light", level >= 100, "");
    } else {
        out.set("illuminance", level, "lx");
    }
}

fn door(state: u8, out: &mut Decoded) {
    out.set("door", state.is_multiple_of(2), "");
    match state {
        0 => set_all(&["door_stuck", "knock_on_the_door"], false, out),
        1 => set_all(&["door_left_open", "pry_the_door"], false, out),
        2 => out.set("door_left_open", true, ""),
        3 => out.set("knock_on_the_door", true, ""),
        4 => out.set("pry_the_door", true, ""),
        _ => out.set("door_stuck", true, ""),
    }
}

fn fingerprint(key_id: u32, result: u8, out: &mut Decoded) {
    const RESULTS: &[&str] =
        &["match_successful", "match_failed", "timeout", "low_quality", "insufficient_area", "too_dry", "too_wet"];
    if let Some(event) = word(RESULTS, result) {
        out.add_event_with("fingerprint", event, detail("key_id", key_id));
    }
}

fn lock(code: u8, key_id: u32, out: &mut Decoded) {
    const METHODS: [&str; 12] = [
        "bluetooth",
        "password",
        "biometrics",
        "key",
        "turntable",
        "nfc",
        "one_time_password",
        "two_step_verification",
        "coercion",
        "homekit",
        "manual",
        "automatic",
    ];
    // In this range the key id is the code of a fault or a failed attempt, and the bolt has not moved.
    if key_id >> 16 == 0xc0de {
        out.add_event_with("lock", "abnormal", detail("code", key_id & 0xffff));
        return;
    }
    let (event, state) = match code & 0x0f {
        0 => ("unlock_outside_the_door", Some(("unlocked", true))),
        1 => ("locked", Some(("unlocked", false))),
        2 => ("turn_on_antilock", Some(("deadbolt", true))),
        3 => ("release_the_antilock", Some(("deadbolt", false))),
        4 => ("unlock_inside_the_door", Some(("unlocked", true))),
        5 => ("lock_inside_the_door", Some(("unlocked", false))),
        6 => ("turn_on_child_lock", Some(("child_lock", true))),
        7 => ("turn_off_child_lock", Some(("child_lock", false))),
        8 => ("lock_outside_the_door", Some(("unlocked", false))),
        _ => ("abnormal", None),
    };
    if let Some((name, state)) = state {
        out.set(name, state, "");
    }
    let method = METHODS.get(usize::from(code >> 4)).copied();
    let mut details = detail("method", method);
    details.insert("key_id".into(), key_id.into());
    out.add_event_with("lock", event, details);
}

/// A weighing takes two packets: mass, pulse and the impedance at a low frequency, then that at a high one alone.
fn body_scale(profile: u8, word: u32, out: &mut Decoded) {
    let mass = word & 0x7ff;
    let pulse = (word >> 11) & 0x7f;
    let impedance = word >> 18;
    let has_mass = !matches!(mass, 0 | 0x7ff);
    out.set("profile_id", profile, "");
    if has_mass {
        out.set("mass", f64::from(mass) / 10.0, "kg");
    }
    if !matches!(pulse, 0 | 0x7f) {
        out.set("heart_rate", pulse + 50, "bpm");
    }
    if impedance != 0 {
        let name = if has_mass || pulse != 0 { "impedance_low" } else { "impedance_high" };
        out.set(name, f64::from(impedance) / 10.0, "Ω");
    }
}
