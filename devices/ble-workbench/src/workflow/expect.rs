//! The `expect` of a step, as it is written.

use std::{collections::BTreeMap, fmt};

use bmahs_ble_decode::{parse_company, read_uuid, yaml::Flaw};
use serde::{
    Deserialize, Deserializer,
    de::{self, SeqAccess, Visitor, value::SeqAccessDeserializer},
};
use serde_json::Value;

use super::{
    Action, Source,
    check::{AdvertisementCheck, Check, Count, Pattern, Range},
    vars::{Scalar, Variables, flaw},
};

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(super) struct ExpectKeys {
    equals_hex: Given<Scalar>,
    contains_hex: Given<Scalar>,
    min_length: Given<Scalar>,
    service_count_at_least: Given<Scalar>,
    notification_count: Given<Scalar>,
    notifications_at_least: Given<Scalar>,
    notifications_at_most: Given<Scalar>,
    notifications_contain_utf8: Given<Texts>,
    notification_contains_utf8: Given<Texts>,
    notifications_contain_hex: Given<Texts>,
    notification_contains_hex: Given<Texts>,
    notification_utf8_counts: BTreeMap<String, Scalar>,
    final_notification: Given<PatternKeys>,
    cleanup: Given<CleanupKeys>,
    values: BTreeMap<String, RangeKeys>,
    name: Given<Scalar>,
    rssi: Given<RangeKeys>,
    service_uuids: Given<Texts>,
    manufacturer_data: BTreeMap<String, PatternKeys>,
    service_data: BTreeMap<String, PatternKeys>,
}

/// This says what an action's output has. An assertion on anything else would pass or fail whatever the peripheral did.
#[derive(Clone, Copy, Default)]
pub(super) struct OutputParts {
    pub value: bool,
    pub notifications: bool,
    table: bool,
    cleanup: bool,
    advertisement: bool,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct PatternKeys {
    utf8: Given<Scalar>,
    utf8_contains: Given<Scalar>,
    utf8_endswith: Given<Scalar>,
    hex: Given<Scalar>,
    hex_contains: Given<Scalar>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct RangeKeys {
    min: Given<Scalar>,
    max: Given<Scalar>,
    equals: Given<Scalar>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct CleanupKeys {
    ok: Given<Value>,
    started_count: Given<Value>,
    stopped_count: Given<Value>,
    failure_count: Given<Value>,
    errors: Given<Value>,
}

/// This key may be left out, but not left empty: that would drop an assertion unnoticed.
struct Given<T>(Option<T>);

/// This is one string, or a list of them.
struct Texts(Vec<String>);

impl OutputParts {
    pub fn of(action: &Action) -> Self {
        let nothing = Self::default();
        match action {
            Action::Inspect => Self { table: true, ..nothing },
            Action::Advertisement | Action::WaitUntil { source: Source::Advertisements, .. } => {
                Self { advertisement: true, ..nothing }
            }
            Action::Read(_) | Action::WaitUntil { .. } => Self { value: true, ..nothing },
            Action::Subscribe(..) => Self { notifications: true, ..nothing },
            Action::Write(write) => Self { value: write.read_back, ..nothing },
            Action::Exchange(write, ..) => {
                Self { value: write.read_back, notifications: true, cleanup: true, ..nothing }
            }
            Action::Sleep(_) | Action::Reconnect(_) | Action::Repeat(..) => nothing,
        }
    }

    /// Returns what the check needs, if the output lacks it.
    fn missing_for(self, check: &Check) -> Option<&'static str> {
        match check {
            Check::Value(_) | Check::MinLength(_) if !self.value => Some("a value that is read or read back"),
            Check::MinServices(_) if !self.table => Some("the GATT table"),
            Check::Notifications(..) | Check::LastNotification(_) if !self.notifications => Some("notifications"),
            Check::Cleanup(..) if !self.cleanup => Some("the cleanup of an exchange"),
            Check::Reading(..) if !(self.value || self.notifications || self.advertisement) => Some("decoded values"),
            Check::Advertisement(_) if !self.advertisement => Some("an advertisement"),
            _ => None,
        }
    }
}

impl ExpectKeys {
    /// Returns the checks in the order in which they are tried. `id` is that of the step.
    pub fn to_checks(&self, vars: &Variables, parts: OutputParts, id: &Scalar) -> Result<Vec<Check>, Flaw> {
        let mut checks = self.scalar_checks(vars)?;
        checks.extend(self.notification_checks(vars, id)?);
        if let Some(keys) = &self.cleanup.0 {
            checks.extend(keys.to_checks());
        }
        for (name, keys) in &self.values {
            checks.push(Check::Reading(name.clone(), keys.to_range(vars, id)?));
        }
        checks.extend(self.advertisement_checks(vars, id)?.into_iter().map(Check::Advertisement));
        match checks.iter().find_map(|check| parts.missing_for(check)) {
            Some(what) => Err(flaw(id, format!("step {:?} expects something of {what}, and gives none", id.value))),
            None => Ok(checks),
        }
    }

    /// Returns the checks of the keys that hold a single scalar.
    fn scalar_checks(&self, vars: &Variables) -> Result<Vec<Check>, Flaw> {
        let mut checks = Vec::new();
        if let Some(hex) = &self.equals_hex.0 {
            checks.push(Check::Value(Pattern::Hex(vars.hex(hex)?)));
        }
        if let Some(hex) = &self.contains_hex.0 {
            checks.push(Check::Value(Pattern::HexContains(vars.hex(hex)?)));
        }
        if let Some(count) = &self.min_length.0 {
            checks.push(Check::MinLength(vars.count(count)?));
        }
        if let Some(count) = &self.service_count_at_least.0 {
            checks.push(Check::MinServices(vars.count(count)?));
        }
        if let Some(count) = &self.notification_count.0 {
            checks.push(Check::Notifications(Count::Exactly(vars.count(count)?), None));
        }
        if let Some(count) = &self.notifications_at_least.0 {
            checks.push(Check::Notifications(Count::AtLeast(vars.count(count)?), None));
        }
        if let Some(count) = &self.notifications_at_most.0 {
            checks.push(Check::Notifications(Count::AtMost(vars.count(count)?), None));
        }
        if let Some(name) = &self.name.0 {
            checks.push(Check::Advertisement(AdvertisementCheck::Name(vars.text(name)?)));
        }
        Ok(checks)
    }

    /// Returns the checks of what notifications hold.
    fn notification_checks(&self, vars: &Variables, id: &Scalar) -> Result<Vec<Check>, Flaw> {
        let mut checks = Vec::new();
        for text in self.notifications_contain_utf8.iter().chain(self.notification_contains_utf8.iter()) {
            let pattern = Pattern::TextContains(vars.text(&at_line_of(id, text))?);
            checks.push(Check::Notifications(Count::AtLeast(1), Some(pattern)));
        }
        for hex in self.notifications_contain_hex.iter().chain(self.notification_contains_hex.iter()) {
            let pattern = Pattern::HexContains(vars.hex(&at_line_of(id, hex))?);
            checks.push(Check::Notifications(Count::AtLeast(1), Some(pattern)));
        }
        for (text, count) in &self.notification_utf8_counts {
            let pattern = Pattern::TextContains(vars.text(&at_line_of(id, text))?);
            checks.push(Check::Notifications(Count::Exactly(vars.count(count)?), Some(pattern)));
        }
        if let Some(keys) = &self.final_notification.0 {
            checks.push(Check::LastNotification(keys.to_patterns(vars)?));
        }
        Ok(checks)
    }

    fn advertisement_checks(&self, vars: &Variables, id: &Scalar) -> Result<Vec<AdvertisementCheck>, Flaw> {
        let uuid = |text: &str| read_uuid(&vars.text(&at_line_of(id, text))?).map_err(|message| flaw(id, message));
        let mut checks = Vec::new();
        if let Some(keys) = &self.rssi.0 {
            checks.push(AdvertisementCheck::Rssi(keys.to_range(vars, id)?));
        }
        for service in self.service_uuids.iter() {
            checks.push(AdvertisementCheck::Service(uuid(service)?));
        }
        for (company, keys) in &self.manufacturer_data {
            let company = vars.text(&at_line_of(id, company))?;
            let company = parse_company(&company).map_err(|message| flaw(id, message))?;
            checks.push(AdvertisementCheck::ManufacturerData(company, keys.to_patterns(vars)?));
        }
        for (service, keys) in &self.service_data {
            checks.push(AdvertisementCheck::ServiceData(uuid(service)?, keys.to_patterns(vars)?));
        }
        Ok(checks)
    }
}

/// Keys and the items of a list have no line of their own, so a mistake in one is reported at the step's line.
fn at_line_of(id: &Scalar, value: &str) -> Scalar {
    Scalar { value: value.into(), ..id.clone() }
}

impl CleanupKeys {
    fn to_checks(&self) -> Vec<Check> {
        let keys = [
            ("ok", &self.ok),
            ("started_count", &self.started_count),
            ("stopped_count", &self.stopped_count),
            ("failure_count", &self.failure_count),
            ("errors", &self.errors),
        ];
        let mut checks = Vec::new();
        for (key, Given(value)) in keys {
            if let Some(value) = value {
                checks.push(Check::Cleanup(key, value.clone()));
            }
        }
        checks
    }
}

impl PatternKeys {
    fn to_patterns(&self, vars: &Variables) -> Result<Vec<Pattern>, Flaw> {
        let mut patterns = Vec::new();
        if let Some(text) = &self.utf8.0 {
            patterns.push(Pattern::Text(vars.text(text)?));
        }
        if let Some(text) = &self.utf8_contains.0 {
            patterns.push(Pattern::TextContains(vars.text(text)?));
        }
        if let Some(text) = &self.utf8_endswith.0 {
            patterns.push(Pattern::TextEnds(vars.text(text)?));
        }
        if let Some(hex) = &self.hex.0 {
            patterns.push(Pattern::Hex(vars.hex(hex)?));
        }
        if let Some(hex) = &self.hex_contains.0 {
            patterns.push(Pattern::HexContains(vars.hex(hex)?));
        }
        Ok(patterns)
    }
}

impl RangeKeys {
    fn to_range(&self, vars: &Variables, id: &Scalar) -> Result<Range, Flaw> {
        let number = |scalar| vars.parse::<f64>(scalar, "a number");
        let min = self.min.0.as_ref().map(number).transpose()?;
        let max = self.max.0.as_ref().map(number).transpose()?;
        let has_bound = min.is_some() || max.is_some();
        let is_in_order = min.unwrap_or(f64::MIN) <= max.unwrap_or(f64::MAX);
        match &self.equals.0 {
            Some(equals) if !has_bound => Ok(Range::Equals(vars.text(equals)?)),
            None if has_bound && is_in_order => Ok(Range::Between(min, max)),
            _ => Err(flaw(id, "a range needs `equals`, or else `min`, `max` or both, with `min` no more than `max`")),
        }
    }
}

impl<'de> Deserialize<'de> for Texts {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct OneOrMore;
        impl<'de> Visitor<'de> for OneOrMore {
            type Value = Vec<String>;

            fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
                f.write_str("text in quotes, or a list of such")
            }

            fn visit_str<E: de::Error>(self, text: &str) -> Result<Self::Value, E> {
                Ok(vec![text.into()])
            }

            fn visit_seq<A: SeqAccess<'de>>(self, items: A) -> Result<Self::Value, A::Error> {
                Vec::deserialize(SeqAccessDeserializer::new(items))
            }
        }
        deserializer.deserialize_any(OneOrMore).map(Self)
    }
}

impl Given<Texts> {
    fn iter(&self) -> impl Iterator<Item = &str> {
        self.0.iter().flat_map(|texts| &texts.0).map(String::as_str)
    }
}

impl<T> Default for Given<T> {
    fn default() -> Self {
        Self(None)
    }
}

impl<'de, T: Deserialize<'de>> Deserialize<'de> for Given<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let given = Option::deserialize(deserializer)?.ok_or_else(|| de::Error::custom("an assertion has no value"))?;
        Ok(Self(Some(given)))
    }
}
