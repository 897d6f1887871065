//! A device's values as results show them, and what they say is wrong with it.

use std::{borrow::Cow, time::Duration};

use bmahs_gateway::{
    look,
    meaning::meaning,
    registry::Entry,
    session::Session,
    text,
    values::{CompactValue, DeviceValues, StoredValue},
};
use bmahs_protocol::{Fields, fields};
use bmahs_source::clock::Time;
use serde_json::Value;

/// A battery is low at this percentage.
const LOW_BATTERY_PERCENT: f64 = 20.0;
/// A lithium cell, or two alkaline ones, are nearly empty between these voltages. A lower one is no battery's.
const LOW_BATTERY_VOLTS: std::ops::Range<f64> = 1.7..2.5;
/// If the ages of a device's values differ by less than this, one age stands for all.
const SAME_AGE: Duration = Duration::from_secs(60);

/// The values of one device, for an owner who may see them.
pub(crate) struct ShownValues {
    values: DeviceValues,
    now: Time,
    /// This has the name and the words of each boolean that needs words.
    meanings: Vec<(String, Cow<'static, str>)>,
}

impl ShownValues {
    /// Returns no values if the owner may not read the device.
    pub fn new(session: &Session, entry: &Entry) -> Self {
        let mut values = DeviceValues::default();
        if look::may_see_values(session, entry) {
            values = session.gateway.directory.values.of(entry.id());
        }
        let mut meanings = Vec::new();
        for stored in values.all() {
            if let CompactValue::Bool(state) = stored.value
                && let Some(words) = meaning(session, entry.id(), entry.hello.as_deref(), stored.name(), state)
            {
                meanings.push((stored.name().to_owned(), words));
            }
        }
        Self { values, now: Time::now(), meanings }
    }

    pub fn stored(&self) -> &DeviceValues {
        &self.values
    }

    /// Returns each value by its name in the fewest bytes, such as `"21.5 °C"`, `"open"` or `true`.
    pub fn brief(&self) -> Fields {
        let mut fields = Fields::new();
        for stored in self.values.all() {
            let value = match (&stored.value, self.meaning(stored)) {
                (_, Some(meaning)) => meaning.into(),
                (CompactValue::Number(number), _) if !stored.unit().is_empty() => {
                    format!("{number} {}", stored.unit()).into()
                }
                (value, _) => value.to_json(),
            };
            fields.insert(stored.name().into(), value);
        }
        fields
    }

    /// Returns each value by its name, as an object with all that is known of it.
    pub fn detailed(&self) -> Fields {
        self.values.all().iter().map(|stored| (stored.name().into(), self.describe(stored).into())).collect()
    }

    pub fn describe(&self, stored: &StoredValue) -> Fields {
        let mut fields = fields! { "value": stored.value.to_json() };
        if !stored.unit().is_empty() {
            fields.insert("unit".into(), stored.unit().into());
        }
        if let Some(meaning) = self.meaning(stored) {
            fields.insert("means".into(), meaning.into());
        }
        fields.insert("age_s".into(), self.age(stored).as_secs().into());
        if let Some(changed) = stored.changed {
            fields.insert("changed".into(), changed.to_local_string().into());
        }
        if stored.is_doubtful {
            fields.insert("doubtful".into(), true.into());
        }
        fields
    }

    /// Returns the age of the oldest value in seconds, or that of each by name if they differ much. Returns `None` if
    /// all are under a second old.
    pub fn ages(&self) -> Option<Value> {
        let ages = self.values.all().iter().map(|stored| self.age(stored));
        let oldest = ages.clone().max()?;
        if oldest - ages.min()? >= SAME_AGE {
            return Some(self.values.all().iter().map(|stored| (stored.name(), self.age(stored).as_secs())).collect());
        }
        if oldest.as_secs() == 0 { None } else { Some(oldest.as_secs().into()) }
    }

    /// Returns what the values say is wrong with the device, or with themselves.
    pub fn problems(&self) -> Vec<String> {
        let mut problems = Vec::new();
        if self.values.is_silent(self.now) {
            problems.push("silent: it should have reported since".to_owned());
        }
        if has_low_battery(&self.values) {
            problems.push("low battery".to_owned());
        }
        let doubtful: Vec<_> =
            self.values.all().iter().filter(|stored| stored.is_doubtful).map(StoredValue::name).collect();
        if !doubtful.is_empty() {
            problems.push(format!("may have changed since it was measured: {}", doubtful.join(", ")));
        }
        problems
    }

    fn age(&self, stored: &StoredValue) -> Duration {
        stored.measured.age(self.now)
    }

    fn meaning(&self, stored: &StoredValue) -> Option<&str> {
        let (_, words) = self.meanings.iter().find(|(name, _)| name == stored.name())?;
        Some(words)
    }
}

/// Returns true if a caller who asks for the reading `wanted`, which is in lower case, means the one called `name`.
pub(super) fn is_reading_meant(name: &str, wanted: &str) -> bool {
    let has_wanted =
        name.as_bytes().windows(wanted.len().max(1)).any(|part| part.eq_ignore_ascii_case(wanted.as_bytes()));
    has_wanted || (wanted == "battery" && matches!(name, "charge_level" | "voltage"))
}

/// Returns true if any kind of report says that the battery is low. A voltage counts only where there is no other.
pub(crate) fn has_low_battery(values: &DeviceValues) -> bool {
    let mut verdicts = values.all().iter().filter_map(says_battery_is_low).peekable();
    if verdicts.peek().is_some() {
        return verdicts.any(|is_low| is_low);
    }
    let Some(voltage) = values.get("voltage").or_else(|| values.get("battery_voltage")) else { return false };
    voltage.unit() == "V" && voltage.value.as_number().is_some_and(|volts| LOW_BATTERY_VOLTS.contains(&volts))
}

/// Returns `None` for a value that is no report of a battery's charge.
fn says_battery_is_low(stored: &StoredValue) -> Option<bool> {
    let name = stored.name().to_ascii_lowercase();
    if !name.contains("battery") && name != "charge_level" {
        return None;
    }
    let is_bare_level =
        matches!(&*name, "battery" | "battery_level" | "batterylevel" | "battery_percent" | "batterypercent")
            && stored.unit().is_empty();
    match &stored.value {
        CompactValue::Bool(is_low) if name.contains("low") => Some(*is_low),
        CompactValue::Bool(is_ok) if name.ends_with("ok") => Some(!is_ok),
        CompactValue::Text(level) if level.ends_with('%') => {
            Some(level.trim_end_matches('%').trim().parse::<f64>().ok()? <= LOW_BATTERY_PERCENT)
        }
        CompactValue::Text(level) => Some(matches!(&*text::fold(level), "low" | "critical" | "empty")),
        CompactValue::Number(percent) if stored.unit() == "%" || is_bare_level => {
            Some(percent.as_f64()? <= LOW_BATTERY_PERCENT)
        }
        CompactValue::Number(volts) if stored.unit() == "V" && name == "battery" => {
            Some(LOW_BATTERY_VOLTS.contains(&volts.as_f64()?))
        }
        _ => None,
    }
}
