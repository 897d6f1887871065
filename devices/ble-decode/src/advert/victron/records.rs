//! The layout of each of Victron's records, as victron-ble has them.

use self::Item::*;

pub struct Record {
    pub model: &'static str,
    pub kind: &'static str,
    pub items: &'static [Item],
}

/// An item is the next run of bits in a record. The numbers here are widths in bits.
pub enum Item {
    Skip(usize),
    Number(Quantity),
    /// This is a code, which has one of these words or is null.
    Word(&'static str, u32, &'static [(u64, &'static str)]),
    /// This gives a list, with a word for each bit that is set.
    Flags(&'static str, u32, &'static [&'static str]),
    /// This is one of [`STATES`].
    State,
    /// This is a value, and then which of [`AUXILIARY`] it is.
    Auxiliary,
    /// These bits are always clear, so one that is set shows a wrong key.
    Zeros(u32),
    /// These bits give no reading, and are clear while all is well.
    UsuallyZeros(u32),
}

pub struct Quantity {
    pub name: &'static str,
    pub unit: &'static str,
    pub width: u32,
    pub is_signed: bool,
    pub scale: f64,
    pub add: f64,
    /// No device measures more than this, in either direction.
    pub limit: f64,
    /// Most devices measure at most this, most of the time.
    pub usual: f64,
}

pub fn describe(record_type: u8, product: u16) -> Option<Record> {
    let (model, kind, items) = match record_type {
        0x02 if matches!(product, 0xa3a4 | 0xa3a5) => ("Victron Smart Battery Sense", "battery_monitor", BATTERY_SENSE),
        0x01 => ("Victron solar charger", "charger", SOLAR_CHARGER),
        0x02 => ("Victron battery monitor", "battery_monitor", BATTERY_MONITOR),
        0x03 => ("Victron inverter", "inverter", INVERTER),
        0x04 => ("Victron DC-DC converter", "charger", CONVERTER),
        0x08 => ("Victron AC charger", "charger", AC_CHARGER),
        0x09 => ("Victron Smart BatteryProtect", "battery_monitor", BATTERY_PROTECT),
        0x0a => ("Victron Lynx Smart BMS", "battery_monitor", LYNX),
        0x0c => ("Victron VE.Bus inverter", "inverter", VE_BUS),
        0x0d => ("Victron DC energy meter", "meter", ENERGY_METER),
        0x0f => ("Victron Orion XS", "charger", ORION_XS),
        _ => return None,
    };
    Some(Record { model, kind, items })
}

#[rustfmt::skip]
pub const STATES: &[(u64, &str)] = &[
    (0, "off"), (1, "low_power"), (2, "fault"), (3, "bulk"), (4, "absorption"), (5, "float"), (6, "storage"),
    (7, "equalize_manual"), (8, "passthrough"), (9, "inverting"), (10, "power_assist"), (11, "power_supply"),
    (244, "sustain"), (245, "starting_up"), (246, "repeated_absorption"), (247, "recondition"), (248, "battery_safe"),
    (249, "active"), (252, "external_control"),
];
#[rustfmt::skip]
const ALARMS: &[&str] = &[
    "low_voltage", "high_voltage", "low_soc", "low_starter_voltage", "high_starter_voltage", "low_temperature",
    "high_temperature", "mid_voltage", "overload", "dc_ripple", "low_v_ac_out", "high_v_ac_out", "short_circuit",
    "bms_lockout",
];
#[rustfmt::skip]
const OFF_REASONS: &[&str] = &[
    "no_input_power", "switched_off_switch", "switched_off_register", "remote_input", "protection_active",
    "pay_as_you_go_out_of_credit", "bms", "engine_shutdown", "analysing_input_voltage",
];

pub const ABSOLUTE_ZERO: f64 = -273.15;

pub const AUXILIARY: &[Quantity] = &[
    volts("starter_voltage", 16).signed(),
    volts("midpoint_voltage", 16),
    Quantity { add: ABSOLUTE_ZERO, limit: 150.0, ..quantity("temperature", 16, 0.01, "°C").usually(60.0) },
];

const ERROR: Item = Number(quantity("error_code", 8, 1.0, "").usually(0.0));
const ALARM: Item = Flags("alarms", 16, ALARMS);
/// The later alarms are those of inverters and switches.
const MONITOR_ALARM: Item = Flags("alarms", 8, ALARMS);
const OFF_REASON: Item = Flags("off_reasons", 16, OFF_REASONS);
const VOLTAGE: Item = Number(volts("voltage", 16).signed());
const CURRENT: Item = Number(amperes("current", 16).signed());
const FINE_CURRENT: Item = Number(quantity("current", 22, 0.001, "A").signed().usually(200.0));
const TIME_REMAINING: Item = Number(quantity("time_remaining", 16, 1.0, "min"));
const CONSUMED: Item = Number(quantity("consumed_charge", 20, 0.1, "Ah").usually(1000.0));
const CHARGE: Item = Number(Quantity { limit: 100.0, ..quantity("state_of_charge", 10, 0.1, "%") });
const TEMPERATURE: Item = Number(Quantity { add: -40.0, ..quantity("temperature", 7, 1.0, "°C") });

const SOLAR_CHARGER: &[Item] = &[
    State,
    ERROR,
    VOLTAGE,
    CURRENT,
    Number(quantity("energy_today", 16, 0.01, "kWh").usually(50.0)),
    Number(Quantity { limit: 30_000.0, ..quantity("solar_power", 16, 1.0, "W").usually(6000.0) }),
    Number(amperes("load_current", 9)),
];
const BATTERY_MONITOR: &[Item] =
    &[TIME_REMAINING, VOLTAGE, MONITOR_ALARM, Zeros(8), Auxiliary, FINE_CURRENT, CONSUMED, CHARGE];
const BATTERY_SENSE: &[Item] = &[Skip(16), VOLTAGE, UsuallyZeros(16), Auxiliary];
const ENERGY_METER: &[Item] = &[Skip(16), VOLTAGE, MONITOR_ALARM, Zeros(8), Auxiliary, FINE_CURRENT];
const INVERTER: &[Item] = &[
    State,
    ALARM,
    VOLTAGE,
    Number(quantity("apparent_power", 16, 1.0, "VA").usually(6000.0)),
    Number(quantity("ac_voltage", 15, 0.01, "V")),
    Number(amperes("ac_current", 11)),
];
const CONVERTER: &[Item] = &[
    State,
    ERROR,
    Number(volts("input_voltage", 16)),
    Number(volts("output_voltage", 16).signed()),
    OFF_REASON,
    Zeros(16),
];
const AC_CHARGER: &[Item] = &[
    State,
    ERROR,
    Number(volts("output_voltage_1", 13)),
    Number(amperes("output_current_1", 11)),
    Number(volts("output_voltage_2", 13)),
    Number(amperes("output_current_2", 11)),
    Number(volts("output_voltage_3", 13)),
    Number(amperes("output_current_3", 11)),
    TEMPERATURE,
    Number(amperes("ac_current", 9)),
];
const BATTERY_PROTECT: &[Item] = &[
    State,
    Word("output_state", 8, &[(0, "shutdown"), (1, "on"), (4, "off")]),
    ERROR,
    ALARM,
    Flags("warnings", 16, ALARMS),
    Number(volts("input_voltage", 16).signed()),
    Number(volts("output_voltage", 16)),
    OFF_REASON,
    Zeros(16),
];
const LYNX: &[Item] =
    &[UsuallyZeros(8), TIME_REMAINING, VOLTAGE, CURRENT, Skip(16), UsuallyZeros(18), CHARGE, CONSUMED, TEMPERATURE];
const VE_BUS: &[Item] = &[
    State,
    ERROR,
    CURRENT,
    Number(volts("voltage", 14)),
    Word("ac_input", 2, &[(0, "ac_in_1"), (1, "ac_in_2"), (2, "not_connected")]),
    Number(quantity("ac_input_power", 19, 1.0, "W").signed().usually(15_000.0)),
    Number(quantity("ac_output_power", 19, 1.0, "W").signed().usually(15_000.0)),
    Word("alarm_level", 2, &[(0, "no_alarm"), (1, "warning"), (2, "alarm")]),
    TEMPERATURE,
    Number(Quantity { limit: 100.0, ..quantity("state_of_charge", 7, 1.0, "%") }),
];
const ORION_XS: &[Item] = &[
    State,
    ERROR,
    Number(volts("output_voltage", 16).signed()),
    Number(amperes("output_current", 16).signed()),
    Number(volts("input_voltage", 16)),
    Number(amperes("input_current", 16)),
    OFF_REASON,
    Zeros(16),
];

const fn quantity(name: &'static str, width: u32, scale: f64, unit: &'static str) -> Quantity {
    Quantity { name, unit, width, is_signed: false, scale, add: 0.0, limit: f64::INFINITY, usual: f64::INFINITY }
}

const fn volts(name: &'static str, width: u32) -> Quantity {
    Quantity { limit: 100.0, ..quantity(name, width, 0.01, "V").usually(65.0) }
}

const fn amperes(name: &'static str, width: u32) -> Quantity {
    quantity(name, width, 0.1, "A").usually(200.0)
}

impl Quantity {
    const fn signed(self) -> Self {
        Self { is_signed: true, ..self }
    }

    const fn usually(self, usual: f64) -> Self {
        Self { usual, ..self }
    }
}
