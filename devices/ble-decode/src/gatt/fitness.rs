//! Heart rate, cycling and running.

use super::{
    Characteristic, compound,
    layout::{
        Item::{self, *},
        Part, always, field, when,
    },
};
use crate::Type::*;

pub const ALL: &[Characteristic] = &[
    compound(0x2a37, "heart_rate", HEART_RATE),
    compound(0x2a38, "body_sensor_location", BODY_LOCATION),
    compound(0x2a53, "rsc", RUNNING),
    compound(0x2a5b, "csc", SPEED_AND_CADENCE),
    compound(0x2a5d, "sensor_location", LOCATION),
    compound(0x2a63, "cycling_power", POWER),
];

const HEART_RATE: &[Part] = &[
    always(Flags(1)),
    always(Plain(field("heart_rate", U8, "bpm"))).unless(0x01),
    when(0x01, Plain(field("heart_rate", U16, "bpm"))),
    when(0x04, Flag("sensor_contact", 0x02)),
    when(0x08, Plain(field("energy_expended", U16, "kJ"))),
    when(0x10, List(field("rr_intervals", U16, "s").scale(1.0 / 1024.0))),
];

const BODY_LOCATION: &[Part] = &[always(Word(
    field("body_sensor_location", U8, ""),
    &["other", "chest", "wrist", "finger", "hand", "earlobe", "foot"],
))];

const RUNNING: &[Part] = &[
    always(Flags(1)),
    always(Plain(field("speed", U16, "m/s").scale(1.0 / 256.0))),
    always(Plain(field("cadence", U8, "1/min"))),
    when(0x01, Plain(field("stride_length", U16, "m").scale(0.01))),
    when(0x02, Plain(field("total_distance", U32, "m").scale(0.1))),
    always(Flag("running", 0x04)),
];

const SPEED_AND_CADENCE: &[Part] = &[
    always(Flags(1)),
    when(0x01, WHEEL),
    when(0x01, Plain(field("last_wheel_event_time", U16, "s").scale(1.0 / 1024.0))),
    when(0x02, CRANK),
    when(0x02, CRANK_TIME),
];

const POWER: &[Part] = &[
    always(Flags(2)),
    always(Plain(field("power", I16, "W"))),
    when(0x001, Plain(field("pedal_power_balance", U8, "%").scale(0.5).within(0.0, 100.0))),
    when(0x004, Plain(field("accumulated_torque", U16, "N·m").scale(1.0 / 32.0))),
    when(0x010, WHEEL),
    when(0x010, Plain(field("last_wheel_event_time", U16, "s").scale(1.0 / 2048.0))),
    when(0x020, CRANK),
    when(0x020, CRANK_TIME),
    when(0x040, Plain(field("maximum_force", I16, "N"))),
    when(0x040, Plain(field("minimum_force", I16, "N"))),
    when(0x080, Plain(field("maximum_torque", I16, "N·m").scale(1.0 / 32.0))),
    when(0x080, Plain(field("minimum_torque", I16, "N·m").scale(1.0 / 32.0))),
    when(0x100, Plain(field("maximum_angle", U24, "°").mask(0x00_0fff))).shared(),
    when(0x100, Plain(field("minimum_angle", U24, "°").mask(0xff_f000))),
    when(0x200, Plain(field("top_dead_spot_angle", U16, "°"))),
    when(0x400, Plain(field("bottom_dead_spot_angle", U16, "°"))),
    when(0x800, Plain(field("accumulated_energy", U16, "kJ"))),
];

const WHEEL: Item = Plain(field("wheel_revolutions", U32, ""));
const CRANK: Item = Plain(field("crank_revolutions", U16, ""));
const CRANK_TIME: Item = Plain(field("last_crank_event_time", U16, "s").scale(1.0 / 1024.0));

#[rustfmt::skip]
const LOCATION: &[Part] = &[always(Word(field("sensor_location", U8, ""), &[
    "other", "top_of_shoe", "in_shoe", "hip", "front_wheel", "left_crank", "right_crank", "left_pedal", "right_pedal",
    "front_hub", "rear_dropout", "chainstay", "rear_wheel", "rear_hub", "chest", "spider", "chain_ring",
]))];
