//! Thermometers, blood pressure, scales, pulse oximeters and glucose meters.

use super::{
    Characteristic, compound,
    layout::{
        Item::{self, *},
        Part, always, field, when,
    },
    single,
};
use crate::Type::*;

pub const ALL: &[Characteristic] = &[
    compound(0x2a18, "glucose", GLUCOSE),
    compound(0x2a1c, "temperature_measurement", TEMPERATURE),
    compound(0x2a1d, "temperature_type", TEMPERATURE_TYPE),
    compound(0x2a1e, "intermediate_temperature", INTERMEDIATE_TEMPERATURE),
    single(0x2a21, field("measurement_interval", U16, "s")),
    compound(0x2a35, "blood_pressure", BLOOD_PRESSURE),
    compound(0x2a36, "cuff_pressure", CUFF_PRESSURE),
    compound(0x2a5e, "pulse_oximeter_spot_check", SPOT_CHECK),
    compound(0x2a5f, "pulse_oximeter", CONTINUOUS),
    compound(0x2a9c, "body_composition", BODY_COMPOSITION),
    compound(0x2a9d, "weight", WEIGHT),
];

/// This flag chooses the unit in every layout that has a choice, except for that of glucose.
const OTHER_UNIT: u16 = 0x01;
const USER: Item = Plain(field("user_id", U8, "").unavailable(-1));
const PULSE: Item = sfloat("pulse_rate", "bpm");

const TEMPERATURE: &[Part] = &[
    always(Flags(1)),
    always(Plain(field("temperature", Medfloat32, "°C"))).unless(OTHER_UNIT),
    when(OTHER_UNIT, Plain(field("temperature", Medfloat32, "°F"))),
    when(0x02, Timestamp),
    when(0x04, Plain(field("temperature_type", U8, ""))).shared(),
    when(0x04, SITE),
];

/// This has a name of its own, so that a value on its way up is not taken for the result.
const INTERMEDIATE_TEMPERATURE: &[Part] = &[
    always(Flags(1)),
    always(Plain(field("intermediate_temperature", Medfloat32, "°C"))).unless(OTHER_UNIT),
    when(OTHER_UNIT, Plain(field("intermediate_temperature", Medfloat32, "°F"))),
];

const TEMPERATURE_TYPE: &[Part] = &[always(Plain(field("temperature_type", U8, ""))).shared(), always(SITE)];
const SITE: Item = Word(
    field("temperature_site", U8, ""),
    &["", "armpit", "body", "ear", "finger", "gut", "mouth", "rectum", "toe", "eardrum"],
);

const BLOOD_PRESSURE: &[Part] = &[
    always(Flags(1)),
    always(sfloat("systolic", "mmHg")).unless(OTHER_UNIT),
    always(sfloat("diastolic", "mmHg")).unless(OTHER_UNIT),
    always(sfloat("mean_arterial_pressure", "mmHg")).unless(OTHER_UNIT),
    when(OTHER_UNIT, sfloat("systolic", "kPa")),
    when(OTHER_UNIT, sfloat("diastolic", "kPa")),
    when(OTHER_UNIT, sfloat("mean_arterial_pressure", "kPa")),
    when(0x02, Timestamp),
    when(0x04, PULSE),
    when(0x08, USER),
    when(0x10, Bits(field("measurement_status", U16, ""), CUFF_STATUS)),
];

const CUFF_STATUS: &[&str] =
    &["body_movement", "cuff_too_loose", "irregular_pulse", "pulse_too_high", "pulse_too_low", "improper_position"];

const CUFF_PRESSURE: &[Part] = &[
    always(Flags(1)),
    always(sfloat("cuff_pressure", "mmHg")).unless(OTHER_UNIT),
    when(OTHER_UNIT, sfloat("cuff_pressure", "kPa")),
];

const WEIGHT: &[Part] = &[
    always(Flags(1)),
    kilograms(0, "mass"),
    pounds(0, "mass"),
    when(0x02, Timestamp),
    when(0x04, USER),
    when(0x08, Plain(field("bmi", U16, "").scale(0.1))),
    when(0x08, METRES).unless(OTHER_UNIT),
    when(0x08 | OTHER_UNIT, INCHES),
];

const BODY_COMPOSITION: &[Part] = &[
    always(Flags(2)),
    always(Plain(field("body_fat", U16, "%").scale(0.1).unavailable(-1))),
    when(0x002, Timestamp),
    when(0x004, USER),
    when(0x008, Plain(field("basal_metabolism", U16, "kJ"))),
    when(0x010, Plain(field("muscle", U16, "%").scale(0.1))),
    kilograms(0x020, "muscle_mass"),
    pounds(0x020, "muscle_mass"),
    kilograms(0x040, "fat_free_mass"),
    pounds(0x040, "fat_free_mass"),
    kilograms(0x080, "soft_lean_mass"),
    pounds(0x080, "soft_lean_mass"),
    kilograms(0x100, "body_water_mass"),
    pounds(0x100, "body_water_mass"),
    when(0x200, Plain(field("impedance", U16, "Ω").scale(0.1))),
    kilograms(0x400, "mass"),
    pounds(0x400, "mass"),
    when(0x800, METRES).unless(OTHER_UNIT),
    when(0x800 | OTHER_UNIT, INCHES),
];

const METRES: Item = Plain(field("height", U16, "m").scale(0.001));
const INCHES: Item = Plain(field("height", U16, "in").scale(0.1));

const SPOT_CHECK: &[Part] = &[
    always(Flags(1)),
    always(sfloat("spo2", "%")),
    always(PULSE),
    // Flag 4 says that the clock was never set.
    when(0x01, Timestamp).unless(0x10),
    when(0x11, Skip(7)),
    when(0x02, OXIMETER_STATUS),
    when(0x04, OXIMETER_SENSOR),
    when(0x08, sfloat("pulse_amplitude_index", "%")),
];

const CONTINUOUS: &[Part] = &[
    always(Flags(1)),
    always(sfloat("spo2", "%")),
    always(PULSE),
    when(0x01, sfloat("spo2_fast", "%")),
    when(0x01, sfloat("pulse_rate_fast", "bpm")),
    when(0x02, sfloat("spo2_slow", "%")),
    when(0x02, sfloat("pulse_rate_slow", "bpm")),
    when(0x04, OXIMETER_STATUS),
    when(0x08, OXIMETER_SENSOR),
    when(0x10, sfloat("pulse_amplitude_index", "%")),
];

#[rustfmt::skip]
const OXIMETER_STATUS: Item = Bits(field("measurement_status", U16, "").mask(0xffe0), &[
    "ongoing", "early_estimate", "validated", "fully_qualified", "from_storage", "demonstration", "test",
    "calibrating", "unavailable", "questionable", "invalid",
]);

#[rustfmt::skip]
const OXIMETER_SENSOR: Item = Bits(field("sensor_status", U24, ""), &[
    "display_updating", "equipment_malfunction", "processing_irregularity", "inadequate_signal", "poor_signal",
    "low_perfusion", "erratic_signal", "nonpulsatile_signal", "questionable_pulse", "analysing", "interference",
    "not_on_user", "unknown_sensor", "sensor_displaced", "sensor_malfunction", "sensor_disconnected",
]);

const GLUCOSE: &[Part] = &[
    always(Flags(1)),
    always(Plain(field("sequence_number", U16, ""))),
    always(Timestamp),
    when(0x01, TimeOffset),
    // It is sent in kg/L or mol/L.
    when(0x02, Plain(field("glucose", Sfloat, "mg/dL").scale(1e5))).unless(0x04),
    when(0x06, Plain(field("glucose", Sfloat, "mmol/L").scale(1e3))),
    when(0x02, SAMPLE_TYPE).shared(),
    when(
        0x02,
        Word(
            field("sample_location", U8, "").mask(0xf0),
            &["", "finger", "alternate_site", "earlobe", "control_solution"],
        ),
    ),
    when(0x08, METER_STATUS),
];

#[rustfmt::skip]
const SAMPLE_TYPE: Item = Word(field("sample_type", U8, "").mask(0x0f), &[
    "", "capillary_whole_blood", "capillary_plasma", "venous_whole_blood", "venous_plasma", "arterial_whole_blood",
    "arterial_plasma", "whole_blood", "plasma", "interstitial_fluid", "control_solution",
]);

#[rustfmt::skip]
const METER_STATUS: Item = Bits(field("sensor_status", U16, ""), &[
    "battery_low", "sensor_malfunction", "sample_too_small", "strip_insertion_error", "wrong_strip", "result_too_high",
    "result_too_low", "too_hot", "too_cold", "strip_pulled_too_soon", "device_fault", "time_fault",
]);

const fn sfloat(name: &'static str, unit: &'static str) -> Item {
    Plain(field(name, Sfloat, unit))
}

/// Makes a mass in kilograms. All ones mean that the measurement failed.
const fn kilograms(flag: u16, name: &'static str) -> Part {
    when(flag, Plain(field(name, U16, "kg").scale(0.005).unavailable(-1))).unless(OTHER_UNIT)
}

const fn pounds(flag: u16, name: &'static str) -> Part {
    when(flag | OTHER_UNIT, Plain(field(name, U16, "lb").scale(0.01).unavailable(-1)))
}
