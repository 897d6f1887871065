//! Battery, Device Information and Environmental Sensing.

use super::{
    Characteristic, compound,
    layout::{Item::*, Part, always, field, when},
    single,
};
use crate::{Field, Type::*};

pub const ALL: &[Characteristic] = &[
    single(0x2a19, BATTERY),
    compound(0x2bed, "battery_status", BATTERY_STATUS),
    single(0x2a23, field("system_id", Hex, "").length(8)),
    single(0x2a24, field("model", Utf8, "")),
    single(0x2a25, field("serial_number", Utf8, "")),
    single(0x2a26, field("firmware_revision", Utf8, "")),
    single(0x2a27, field("hardware_revision", Utf8, "")),
    single(0x2a28, field("software_revision", Utf8, "")),
    single(0x2a29, field("manufacturer", Utf8, "")),
    compound(0x2a50, "pnp_id", PNP_ID),
    single(0x2a2c, direction("magnetic_declination")),
    single(0x2a6c, field("elevation", I24, "m").scale(0.01)),
    single(0x2a6d, field("pressure", U32, "hPa").scale(0.001).unavailable(-1)),
    single(0x2a6e, field("temperature", I16, "°C").scale(0.01).within(-273.15, 327.67)),
    single(0x2a6f, field("humidity", U16, "%").scale(0.01).within(0.0, 100.0)),
    single(0x2a70, field("true_wind_speed", U16, "m/s").scale(0.01)),
    single(0x2a71, direction("true_wind_direction")),
    single(0x2a72, field("apparent_wind_speed", U16, "m/s").scale(0.01)),
    single(0x2a73, direction("apparent_wind_direction")),
    single(0x2a74, field("gust_factor", U8, "").scale(0.1)),
    single(0x2a75, field("pollen_concentration", U24, "1/m³")),
    single(0x2a76, field("uv_index", U8, "")),
    single(0x2a77, field("irradiance", U16, "W/m²").scale(0.1)),
    single(0x2a78, field("rainfall", U16, "mm")),
    single(0x2a79, field("wind_chill", I8, "°C")),
    single(0x2a7a, field("heat_index", I8, "°C")),
    single(0x2a7b, field("dew_point", I8, "°C")),
    compound(0x2aa0, "magnetic_flux_density_2d", FLUX.split_at(2).0),
    compound(0x2aa1, "magnetic_flux_density_3d", FLUX),
    compound(0x2aa3, "pressure_trend", PRESSURE_TREND),
    single(0x2afb, field("illuminance", U24, "lx").scale(0.01).unavailable(-1)),
    single(0x2b0d, field("temperature", I8, "°C").scale(0.5).unavailable(0x7f)),
    single(0x2b8c, field("carbon_dioxide", U16, "ppm").unavailable(-1)),
    single(0x2bcf, density("ammonia")),
    single(0x2bd0, density("carbon_monoxide")),
    single(0x2bd1, field("methane", Sfloat, "ppb")),
    single(0x2bd2, density("nitrogen_dioxide")),
    single(0x2bd3, density("non_methane_voc")),
    single(0x2bd4, density("ozone")),
    single(0x2bd5, density("pm1")),
    single(0x2bd6, density("pm25")),
    single(0x2bd7, density("pm10")),
    single(0x2bd8, density("sulfur_dioxide")),
    single(0x2bd9, density("sulfur_hexafluoride")),
    single(0x2be4, field("noise", U8, "dB").unavailable(-1)),
    single(0x2be7, field("volatile_organic_compounds", U16, "ppb").unavailable(-1)),
    single(0x2c1b, field("humidity", U8, "%").scale(0.5).within(0.0, 100.0)),
    single(0x2c1c, field("illuminance", U16, "lx").unavailable(-1)),
];

const BATTERY: Field = field("battery", U8, "%").within(0.0, 100.0);

const BATTERY_STATUS: &[Part] = &[
    always(Flags(1)),
    always(Word(field("charge_state", U16, "").mask(0x0060), &["", "charging", "discharging", "idle"])).shared(),
    always(Word(field("charge_level", U16, "").mask(0x0180), &["", "good", "low", "critical"])),
    when(0x01, Skip(2)),
    when(0x02, Plain(BATTERY)),
];

const PNP_ID: &[Part] = &[
    always(Word(field("vendor_id_source", U8, ""), &["", "bluetooth", "usb"])),
    always(Plain(field("vendor_id", U16, ""))),
    always(Plain(field("product_id", U16, ""))),
    always(Plain(field("product_version", U16, ""))),
];

const FLUX: &[Part] = &[
    always(Plain(field("magnetic_flux_density_x", I16, "µT").scale(0.1))),
    always(Plain(field("magnetic_flux_density_y", I16, "µT").scale(0.1))),
    always(Plain(field("magnetic_flux_density_z", I16, "µT").scale(0.1))),
];

const PRESSURE_TREND: &[Part] = &[always(Word(field("pressure_trend", U8, ""), TRENDS))];

const TRENDS: &[&str] = &[
    "",
    "falling",
    "rising",
    "falling_then_steady",
    "rising_then_steady",
    "falling_then_lesser_rise",
    "falling_then_greater_rise",
    "rising_then_greater_fall",
    "rising_then_lesser_fall",
    "steady",
];

const fn direction(name: &'static str) -> Field {
    field(name, U16, "°").scale(0.01).within(0.0, 359.99)
}

/// Makes a field for a concentration, which is sent in kg/m³.
const fn density(name: &'static str) -> Field {
    field(name, Sfloat, "µg/m³").scale(1e9)
}
