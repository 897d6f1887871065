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
    check::{Check, Count, Pattern, Range},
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

/// What an action gives to look at. An assertion on anything else would pass or fail whatever the peripheral did.
#[derive(Clone, Copy, Default)]
pub(super) struct Yield {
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

/// A key that may be left out, but not left empty: that would drop an assertion unnoticed.
struct Given<T>(Option<T>);

/// One string, or a list of them.
struct Texts(Vec<String>);

impl Yield {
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

    fn lacks(self, check: &Check) -> Option<&'static str> {
        let (has, what) = match check {
            Check::Value(_) | Check::MinLength(_) => (self.value, "a value that is read or read back"),
            Check::Services(_) => (self.table, "the GATT table"),
            Check::Notifications(..) | Check::Final(_) => (self.notifications, "notifications"),
            Check::Cleanup(..) => (self.cleanup, "the cleanup of an exchange"),
            Check::Reading(..) => (self.value || self.notifications || self.advertisement, "decoded values"),
            Check::Name(_) | Check::Rssi(_) | Check::Service(_) | Check::Maker(..) | Check::ServiceData(..) => {
                (self.advertisement, "an advertisement")
            }
        };
        (!has).then_some(what)
    }
}

impl ExpectKeys {
    pub fn check(self, vars: &Variables, yields: Yield, id: &Scalar) -> Result<Vec<Check>, Flaw> {
        // Keys and the items of a list are blamed on the step's line.
        let here = |value: String| Scalar { value, ..id.clone() };
        let each =
            |texts: [Given<Texts>; 2]| texts.into_iter().filter_map(|it| it.0).flat_map(|texts| texts.0).map(here);
        let count = |scalar: &Scalar| vars.parse::<usize>(scalar, "a count");
        let uuid = |text: Scalar| read_uuid(&vars.text(&text)?).map_err(|message| flaw(id, message));
        let mut checks = Vec::new();
        let mut add = |Given(scalar): Given<Scalar>, check: &dyn Fn(&Scalar) -> Result<Check, Flaw>| {
            scalar.iter().try_for_each(|scalar| check(scalar).map(|check| checks.push(check)))
        };
        add(self.equals_hex, &|it| Ok(Check::Value(Pattern::Hex(vars.hex(it)?))))?;
        add(self.contains_hex, &|it| Ok(Check::Value(Pattern::HexContains(vars.hex(it)?))))?;
        add(self.min_length, &|it| Ok(Check::MinLength(count(it)?)))?;
        add(self.service_count_at_least, &|it| Ok(Check::Services(count(it)?)))?;
        add(self.notification_count, &|it| Ok(Check::Notifications(Count::Exactly(count(it)?), None)))?;
        add(self.notifications_at_least, &|it| Ok(Check::Notifications(Count::AtLeast(count(it)?), None)))?;
        add(self.notifications_at_most, &|it| Ok(Check::Notifications(Count::AtMost(count(it)?), None)))?;
        add(self.name, &|it| Ok(Check::Name(vars.text(it)?)))?;

        for text in each([self.notifications_contain_utf8, self.notification_contains_utf8]) {
            checks.push(Check::Notifications(Count::AtLeast(1), Some(Pattern::TextContains(vars.text(&text)?))));
        }
        for hex in each([self.notifications_contain_hex, self.notification_contains_hex]) {
            checks.push(Check::Notifications(Count::AtLeast(1), Some(Pattern::HexContains(vars.hex(&hex)?))));
        }
        for (text, times) in self.notification_utf8_counts {
            let pattern = Pattern::TextContains(vars.text(&here(text))?);
            checks.push(Check::Notifications(Count::Exactly(count(&times)?), Some(pattern)));
        }
        if let Some(keys) = self.final_notification.0 {
            checks.push(Check::Final(keys.check(vars)?));
        }
        if let Some(CleanupKeys { ok, started_count, stopped_count, failure_count, errors }) = self.cleanup.0 {
            let keys = ["ok", "started_count", "stopped_count", "failure_count", "errors"].into_iter();
            let given = keys.zip([ok, started_count, stopped_count, failure_count, errors]);
            checks.extend(given.filter_map(|(key, value)| Some(Check::Cleanup(key, value.0?))));
        }
        for (name, keys) in self.values {
            checks.push(Check::Reading(name, keys.check(vars, id)?));
        }
        if let Some(keys) = self.rssi.0 {
            checks.push(Check::Rssi(keys.check(vars, id)?));
        }
        for service in each([self.service_uuids, Given(None)]) {
            checks.push(Check::Service(uuid(service)?));
        }
        for (company, keys) in self.manufacturer_data {
            let company = parse_company(&vars.text(&here(company))?).map_err(|message| flaw(id, message))?;
            checks.push(Check::Maker(company, keys.check(vars)?));
        }
        for (service, keys) in self.service_data {
            checks.push(Check::ServiceData(uuid(here(service))?, keys.check(vars)?));
        }
        match checks.iter().find_map(|check| yields.lacks(check)) {
            Some(what) => Err(flaw(id, format!("step {:?} expects something of {what}, and gives none", id.value))),
            None => Ok(checks),
        }
    }
}

impl PatternKeys {
    fn check(self, vars: &Variables) -> Result<Vec<Pattern>, Flaw> {
        let patterns = [
            self.utf8.0.map(|it| vars.text(&it).map(Pattern::Text)),
            self.utf8_contains.0.map(|it| vars.text(&it).map(Pattern::TextContains)),
            self.utf8_endswith.0.map(|it| vars.text(&it).map(Pattern::TextEnds)),
            self.hex.0.map(|it| vars.hex(&it).map(Pattern::Hex)),
            self.hex_contains.0.map(|it| vars.hex(&it).map(Pattern::HexContains)),
        ];
        patterns.into_iter().flatten().collect()
    }
}

impl RangeKeys {
    fn check(self, vars: &Variables, id: &Scalar) -> Result<Range, Flaw> {
        let bound = |Given(scalar): Given<Scalar>| scalar.map(|it| vars.parse::<f64>(&it, "a number")).transpose();
        match (bound(self.min)?, bound(self.max)?, self.equals.0) {
            (None, None, Some(equals)) => Ok(Range::Equals(vars.text(&equals)?)),
            (min, max, None) if min.or(max).is_some() && min.unwrap_or(f64::MIN) <= max.unwrap_or(f64::MAX) => {
                Ok(Range::Between(min, max))
            }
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
