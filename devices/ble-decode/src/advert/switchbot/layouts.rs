//! Where each SwitchBot model keeps its state, as PySwitchbot has found. Offsets count from the start of the manufacturer
//! data, whose first six bytes are the address. That data may be missing, and then gives no readings.

use super::COMPANY;
use crate::{
    Decoded, Field,
    Type::*,
    advert::{Input, Outcome, Packet, battery, bit, word},
};

const POWER_ON: Field = bit("power_on", 7, 0x80);
const BRIGHTNESS: Field = percent("brightness", 7);

pub fn service_battery(input: &Input, packet: &mut Packet) -> Outcome {
    put_whole(&[percent("battery", 2)], input.data, packet);
    Ok(())
}

pub fn rechargeable(input: &Input, packet: &mut Packet) -> Outcome {
    put_state(&[percent("battery", 7), bit("battery_charging", 7, 0x80)], input, packet)
}

pub fn meter(input: &Input, packet: &mut Packet) -> Outcome {
    climate(state(input).get(8..11).or(input.data.get(3..6)), &mut packet.decoded);
    service_battery(input, packet)
}

pub fn carbon_dioxide_meter(input: &Input, packet: &mut Packet) -> Outcome {
    put_state(&[Field::new("carbon_dioxide", 13, U16, "ppm").big_endian().within(0.0, 9999.0)], input, packet)?;
    meter(input, packet)
}

pub fn hub(input: &Input, packet: &mut Packet) -> Outcome {
    climate(state(input).get(13..16), &mut packet.decoded);
    Ok(())
}

pub fn hub_2(input: &Input, packet: &mut Packet) -> Outcome {
    const LUX: &[u16] =
        &[0, 10, 20, 30, 40, 50, 60, 70, 80, 90, 105, 205, 317, 416, 510, 610, 707, 801, 897, 1023, 1091];
    put_state(&[light_level(12, 0x1f)], input, packet)?;
    estimate_illuminance(LUX, &mut packet.decoded);
    hub(input, packet)
}

pub fn hub_3(input: &Input, packet: &mut Packet) -> Outcome {
    put_state(&[light_level(12, 0x0f), bit("motion", 16, 0x80)], input, packet)?;
    estimate_illuminance(&[0, 50, 90, 205, 317, 510, 610, 707, 801, 1023], &mut packet.decoded);
    hub(input, packet)
}

pub fn hub_4(input: &Input, packet: &mut Packet) -> Outcome {
    put_state(&[light_level(12, 0x1f), bit("motion", 16, 0x80)], input, packet)?;
    hub(input, packet)
}

pub fn weather_station(input: &Input, packet: &mut Packet) -> Outcome {
    climate(state(input).get(8..11), &mut packet.decoded);
    put_state(&[percent("battery", 7)], input, packet)
}

pub fn climate_panel(input: &Input, packet: &mut Packet) -> Outcome {
    weather_station(input, packet)?;
    if let Some(status) = state(input).get(15) {
        packet.decoded.set("motion", status & 0x80 != 0, "");
        packet.decoded.set("light", status & 0x06 == 0x04, "");
    }
    Ok(())
}

pub fn thermostat(input: &Input, packet: &mut Packet) -> Outcome {
    if let Some(&[tenths, measured, target]) = state(input).get(8..11) {
        packet.decoded.set("temperature", degrees(measured, tenths & 0x0f), "°C");
        packet.decoded.set("target_temperature", degrees(target, tenths >> 4), "°C");
    }
    put_state(&[POWER_ON, percent("battery", 7), bit("window", 12, 0x01)], input, packet)
}

pub fn contact(input: &Input, packet: &mut Packet) -> Outcome {
    const IN_STATE: &[Field] =
        &[bit("opening", 7, 0x30), bit("door_left_open", 7, 0x20), bit("motion", 7, 0x80), bit("light", 7, 0x40)];
    const IN_SERVICE: &[Field] =
        &[bit("opening", 3, 0x06), bit("door_left_open", 3, 0x04), bit("motion", 1, 0x40), bit("light", 3, 0x01)];
    let presses = |offset| Field::new("button_count", offset, U8, "").mask(0x0f);
    if state(input).len() >= 13 {
        packet.decoded.put_fields(IN_STATE, state(input))?;
        packet.decoded.put_fields(&[presses(12)], state(input))?;
    } else if input.data.len() >= 9 {
        packet.decoded.put_fields(IN_SERVICE, input.data)?;
        packet.decoded.put_fields(&[presses(8)], input.data)?;
    }
    service_battery(input, packet)
}

pub fn motion(input: &Input, packet: &mut Packet) -> Outcome {
    put_whole(&[bit("motion", 1, 0x40), bit("light", 5, 0x02)], input.data, packet);
    put_state(&[bit("motion", 7, 0x40), bit("light", 7, 0x20)], input, packet)?;
    service_battery(input, packet)
}

pub fn presence(input: &Input, packet: &mut Packet) -> Outcome {
    put_state(&[bit("occupancy", 7, 0x40), light_level(11, 0x1f)], input, packet)?;
    battery_before_code(input, packet)
}

pub fn leak(input: &Input, packet: &mut Packet) -> Outcome {
    let fields = [bit("wet", 8, 0x01), bit("tamper", 8, 0x02), percent("battery", 7), bit("battery_low", 7, 0x80)];
    put_state(&fields, input, packet)
}

pub fn keypad_vision(input: &Input, packet: &mut Packet) -> Outcome {
    put_state(&[bit("lockout_alarm", 8, 0x01), bit("tamper", 8, 0x02), bit("duress_alarm", 8, 0x04)], input, packet)?;
    rechargeable(input, packet)
}

pub fn plug(input: &Input, packet: &mut Packet) -> Outcome {
    put_state(&[POWER_ON, Field::new("power", 10, U16, "W").big_endian().mask(0x7fff).scale(0.1)], input, packet)
}

/// Some relays also send their power. That is left out, because it is not known whether it counts watts or tenths.
pub fn relay(input: &Input, packet: &mut Packet) -> Outcome {
    put_state(&[POWER_ON], input, packet)
}

pub fn double_relay(input: &Input, packet: &mut Packet) -> Outcome {
    let fields = [bit("power_on_1", 7, 0x80), bit("power_on_2", 7, 0x40)];
    put_state(&fields, input, packet)
}

pub fn garage_door(input: &Input, packet: &mut Packet) -> Outcome {
    if let Some(status) = state(input).get(7) {
        packet.decoded.set("garage_door", status & 0x20 == 0, "");
    }
    relay(input, packet)
}

pub fn first_lock(input: &Input, packet: &mut Packet) -> Outcome {
    put_state(&[bit("door", 7, 0x04), bit("door_left_open", 8, 0x20)], input, packet)?;
    lock_lite(input, packet)
}

pub fn lock_lite(input: &Input, packet: &mut Packet) -> Outcome {
    bolt(0x70, input, &mut packet.decoded);
    put_state(&[bit("left_unlocked", 8, 0x10)], input, packet)?;
    service_battery(input, packet)
}

pub fn lock_vision(input: &Input, packet: &mut Packet) -> Outcome {
    bolt(0x70, input, &mut packet.decoded);
    put_state(&[bit("left_unlocked", 8, 0x10)], input, packet)?;
    battery_before_code(input, packet)
}

pub fn lock_pro(input: &Input, packet: &mut Packet) -> Outcome {
    bolt(0x78, input, &mut packet.decoded);
    let fields =
        [bit("door", 8, 0x10), percent("battery", 9), bit("door_left_open", 11, 0x80), bit("left_unlocked", 11, 0x40)];
    put_state(&fields, input, packet)
}

pub fn lock_nano(input: &Input, packet: &mut Packet) -> Outcome {
    bolt(0x78, input, &mut packet.decoded);
    put_state(&[percent("battery", 9), bit("left_unlocked", 10, 0x40)], input, packet)
}

pub fn blind_tilt(input: &Input, packet: &mut Packet) -> Outcome {
    let fields = [percent("tilt", 8), bit("moving", 8, 0x80), bit("calibrated", 7, 0x01), light_level(9, 0xf0)];
    put_state(&fields, input, packet)?;
    service_battery(input, packet)
}

pub fn roller_shade(input: &Input, packet: &mut Packet) -> Outcome {
    let fields = [percent("position", 8), bit("moving", 7, 0x06), bit("calibrated", 8, 0x80), light_level(9, 0xf0)];
    put_state(&fields, input, packet)?;
    service_battery(input, packet)
}

pub fn light(input: &Input, packet: &mut Packet) -> Outcome {
    put_state(&[POWER_ON, BRIGHTNESS], input, packet)
}

pub fn white_light(input: &Input, packet: &mut Packet) -> Outcome {
    put_state(&[POWER_ON, BRIGHTNESS, kelvins(16)], input, packet)
}

pub fn segmented_light(input: &Input, packet: &mut Packet) -> Outcome {
    put_state(&[POWER_ON, BRIGHTNESS, kelvins(10)], input, packet)
}

pub fn double_light(input: &Input, packet: &mut Packet) -> Outcome {
    put_state(&[bit("main_power_on", 13, 0x80), percent("main_brightness", 13)], input, packet)?;
    segmented_light(input, packet)
}

pub fn ceiling_light(input: &Input, packet: &mut Packet) -> Outcome {
    put_state(&[bit("power_on", 10, 0x80), BRIGHTNESS, kelvins(8)], input, packet)
}

pub fn humidifier(input: &Input, packet: &mut Packet) -> Outcome {
    let &[_, power, _, _, code, ..] = input.data else { return Ok(()) };
    let (mode, level) = match code {
        1..=100 => (Some("manual"), Some(code)),
        // These are the three steps of its button.
        101 => (Some("manual"), Some(33)),
        102 => (Some("manual"), Some(66)),
        103 => (Some("manual"), Some(100)),
        128 | 228 => (Some("auto"), None),
        _ => (None, None),
    };
    packet.decoded.set("power_on", power != 0, "");
    packet.decoded.set("mode", mode, "");
    packet.decoded.set("level", level, "%");
    Ok(())
}

pub fn evaporative_humidifier(input: &Input, packet: &mut Packet) -> Outcome {
    const MODES: &[&str] = &["", "high", "medium", "low", "quiet", "target_humidity", "sleep", "auto", "drying_filter"];
    let Some(&[mode, _, humidity, whole_degrees, rest, ..]) = state(input).get(7..17) else { return Ok(()) };
    let decoded = &mut packet.decoded;
    decoded.set("mode", word(MODES, mode & 0x0f), "");
    decoded.set("water_level", word(&["empty", "low", "medium", "high"], rest & 0x03), "");
    // It has no sensor of its own, and the top bit says that it is paired with a meter.
    let has_meter = (0x80..=0x80 + 100).contains(&humidity);
    decoded.set("temperature", has_meter.then(|| degrees(whole_degrees, rest >> 4)), "°C");
    decoded.set("humidity", has_meter.then_some(humidity & 0x7f), "%");
    let fields = [
        POWER_ON,
        bit("child_lock", 8, 0x20),
        bit("tank_removed", 8, 0x04),
        bit("tilted", 8, 0x02),
        bit("filter_missing", 8, 0x01),
        percent("target_humidity", 16),
    ];
    put_state(&fields, input, packet)
}

pub fn air_purifier(input: &Input, packet: &mut Packet) -> Outcome {
    let Some(&[mode, flags, _, quality, ..]) = state(input).get(7..14) else { return Ok(()) };
    packet.decoded.set("mode", word(&["", "manual", "auto", "sleep", "pet"], mode & 0x07), "");
    let quality = word(&["excellent", "good", "moderate", "unhealthy"], (quality >> 1) & 0x03);
    let is_measured = flags & 0x04 != 0;
    packet.decoded.set("air_quality", if is_measured { quality } else { None }, "");
    put_state(&[POWER_ON, bit("child_lock", 8, 0x02), percent("fan_speed", 9)], input, packet)
}

const FAN_MODES: &[&str] = &["", "normal", "natural", "sleep", "baby", "custom_natural"];

pub fn circulator_fan(input: &Input, packet: &mut Packet) -> Outcome {
    fan(&FAN_MODES[..5], input, packet)
}

pub fn standing_fan(input: &Input, packet: &mut Packet) -> Outcome {
    fan(FAN_MODES, input, packet)
}

pub fn circulator_fan_pro(input: &Input, packet: &mut Packet) -> Outcome {
    const MODES: &[&str] = &["", "normal", "natural", "sleep", "hurricane"];
    let Some(&[_, status, _]) = state(input).get(7..10) else { return Ok(()) };
    packet.decoded.set("mode", word(MODES, (status >> 4) & 0x07), "");
    put_state(&[bit("power_on", 8, 0x80), bit("oscillating", 8, 0x03), percent("fan_speed", 9)], input, packet)?;
    rechargeable(input, packet)
}

fn fan(modes: &[&'static str], input: &Input, packet: &mut Packet) -> Outcome {
    let Some(&[status, ..]) = state(input).get(7..10) else { return Ok(()) };
    packet.decoded.set("mode", word(modes, (status >> 4) & 0x07), "");
    put_state(&[POWER_ON, bit("oscillating", 7, 0x03), percent("battery", 8), percent("fan_speed", 9)], input, packet)
}

pub fn vacuum(input: &Input, packet: &mut Packet) -> Outcome {
    put_state(&[battery(12), Field::new("status_code", 13, U8, "").mask(0x3f)], input, packet)
}

pub fn small_vacuum(input: &Input, packet: &mut Packet) -> Outcome {
    put_state(&[percent("battery", 8), Field::new("status_code", 7, U8, "").mask(0x10)], input, packet)
}

fn state<'a>(input: &Input<'a>) -> &'a [u8] {
    input.advertisement.manufacturer_data.get(&COMPANY).map_or(&[], Vec::as_slice)
}

fn put_state(fields: &[Field], input: &Input, packet: &mut Packet) -> Outcome {
    put_whole(fields, state(input), packet);
    Ok(())
}

/// Adds all of the fields, or none if the data is too short for one of them.
fn put_whole(fields: &[Field], data: &[u8], packet: &mut Packet) {
    for reading in Decoded::from_fields(fields, data).unwrap_or_default().readings {
        packet.decoded.put(reading);
    }
}

/// Reads the battery of a model with a code of four bytes, unless that code is all that there is.
fn battery_before_code(input: &Input, packet: &mut Packet) -> Outcome {
    if input.data.len() > 4 { service_battery(input, packet) } else { Ok(()) }
}

/// Reads the state of a lock from these bits of its status byte.
fn bolt(mask: u8, input: &Input, decoded: &mut Decoded) {
    const STATES: &[&str] = &[
        "locked",
        "unlocked",
        "locking",
        "unlocking",
        "jammed_locking",
        "jammed_unlocking",
        "not_fully_locked",
        "half_locked",
    ];
    let Some(status) = state(input).get(7) else { return };
    let code = (status & mask) >> mask.trailing_zeros();
    decoded.set("lock_state", word(STATES, code), "");
    // Between its two ends, a bolt is neither.
    decoded.set("unlocked", (code <= 1).then_some(code == 1), "");
    decoded.set("calibrated", status & 0x80 != 0, "");
}

/// Adds the illuminance that SwitchBot gives for a hub's light level. `lux` starts with that of level 1.
fn estimate_illuminance(lux: &[u16], decoded: &mut Decoded) {
    let Some(level) = decoded.reading("light_level").and_then(|reading| reading.value.as_u64()) else { return };
    let illuminance = (level as usize).checked_sub(1).and_then(|index| lux.get(index));
    decoded.set("illuminance", illuminance.copied(), "lx");
}

fn climate(data: Option<&[u8]>, decoded: &mut Decoded) {
    let Some(&[fraction, whole_degrees, humidity]) = data else { return };
    let temperature = degrees(whole_degrees, fraction & 0x0f);
    // The top bit of the humidity only picks the unit on the display.
    let humidity = humidity & 0x7f;
    // A hub whose sensor cable is out sends all zeros.
    let is_valid = temperature != 0.0 || humidity != 0;
    decoded.set("temperature", is_valid.then_some(temperature), "°C");
    decoded.set("humidity", (is_valid && humidity <= 100).then_some(humidity), "%");
}

/// Returns a temperature. The top bit of `whole` is set above zero.
fn degrees(whole: u8, tenths: u8) -> f64 {
    let magnitude = i32::from(whole & 0x7f) * 10 + i32::from(tenths);
    f64::from(if whole & 0x80 == 0 { -magnitude } else { magnitude }) / 10.0
}

const fn percent(name: &'static str, offset: usize) -> Field {
    Field::new(name, offset, U8, "%").mask(0x7f).within(0.0, 100.0)
}

const fn light_level(offset: usize, mask: u64) -> Field {
    Field::new("light_level", offset, U8, "").mask(mask)
}

const fn kelvins(offset: usize) -> Field {
    Field::new("color_temperature", offset, U16, "K").big_endian().unavailable(0)
}
