//! What is known about one peripheral, and kept across restarts.

use std::{collections::BTreeMap, time::Duration};

use bmahs_ble_decode::{Address, Identity, Memory, Reading};
use bmahs_protocol::Fields;
use hashlink::LinkedHashMap;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use uuid::Uuid;

use crate::{clock::Time, point::Point};

/// The silence after which a device that has settled here may have to make room.
pub const LONG_GONE: Duration = Duration::from_secs(30 * 24 * 3600);
/// A real sensor has a few dozen at most; one that makes up names gets no more room.
const MAX_FACTS: usize = 128;

#[derive(Clone, Debug, PartialEq)]
pub struct Record {
    pub address: Address,
    pub choice: Choice,
    pub description: Description,
    pub heard: Option<Time>,
    pub facts: Facts,
}

/// What a user decided. Only `add` and `forget` change it.
#[derive(Clone, Debug, Default, PartialEq)]
pub enum Choice {
    #[default]
    None,
    Added {
        name: Option<String>,
        /// An agent gave the name, so an agent may change it.
        is_named_by_agent: bool,
    },
    /// Kept, so that its next advertisement does not bring it back.
    Forgotten,
}

/// What the peripheral has shown of itself.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Description {
    pub name: Option<String>,
    pub services: Vec<Uuid>,
    pub identity: Option<Identity>,
    /// The data that a profile matched, and not the profile's name: its rules may be different at the next start.
    pub service_data: BTreeMap<Uuid, Vec<u8>>,
    pub manufacturer_data: BTreeMap<u16, Vec<u8>>,
    /// From its GATT table, once there has been a link.
    pub points: Option<Vec<Point>>,
    pub memory: Memory,
    /// It has been called, or has stayed for a while, so it is no passer-by.
    pub settled: bool,
    /// The configuration named it when it was saved.
    pub configured: bool,
    /// A fingerprint of the fields by which a profile decodes it.
    pub layout: Option<u32>,
    /// Readings up to this time were decoded by fields that have changed since.
    pub void_until: Option<Time>,
    /// The last control, until an advertisement has shown its effect.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub unseen_control: Option<Control>,
}

/// A control that was, or may have been, carried out.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Control {
    pub ended: Time,
    /// For this long afterwards the peripheral may still advertise its earlier state.
    pub delay: Duration,
}

/// The latest of each reading, event and piece of device information, in the order first seen.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Facts(LinkedHashMap<(Sort, String), Fact>);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Sort {
    Reading,
    Event,
    About,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Fact {
    /// For an event, an object with `event` and its details.
    pub value: Value,
    pub unit: Option<String>,
    pub at: Time,
}

impl Record {
    pub fn new(address: Address) -> Self {
        Self {
            address,
            choice: Choice::None,
            description: Description::default(),
            heard: None,
            facts: Facts::default(),
        }
    }

    pub fn is_added(&self) -> bool {
        matches!(self.choice, Choice::Added { .. })
    }

    /// Returns the name that the operator gave with `add`.
    pub fn operators_name(&self) -> Option<&str> {
        match &self.choice {
            Choice::Added { name, is_named_by_agent: false } => name.as_deref(),
            _ => None,
        }
    }
}

impl Control {
    /// Returns true if an advertisement that was heard at this time shows what the control did.
    pub fn shows_at(self, heard: Time) -> bool {
        // An end in the future was stamped before the clock was set back.
        let is_later = heard >= self.ended || self.ended > Time::now();
        is_later && heard.age(self.ended) >= self.delay
    }
}

impl Description {
    /// Returns true if the peripheral has shown nothing of itself, not even in what the system remembers.
    pub fn is_blank(&self) -> bool {
        self.name.is_none()
            && self.services.is_empty()
            && self.identity.is_none()
            && self.service_data.is_empty()
            && self.manufacturer_data.is_empty()
            && self.points.is_none()
    }
}

impl Facts {
    /// Keeps the fact unless a later one is known, and says whether its value is new.
    pub fn merge(&mut self, sort: Sort, name: &str, fact: Fact, now: Time) -> bool {
        let key = (sort, name.to_owned());
        let room = self.0.len() < MAX_FACTS;
        match self.0.get_mut(&key) {
            // One from the future was stamped before the clock was set back.
            Some(known) if known.at > fact.at && known.at <= now => false,
            Some(known) if fact.at > now && known.at <= now => false,
            // It is our own, read back from the store. Ours keeps its age if the clock is set.
            Some(known) if *known == fact => false,
            Some(known) => std::mem::replace(known, fact).value != known.value,
            None => room && self.0.insert(key, fact).is_none(),
        }
    }

    pub fn forget(&mut self, unwanted: Sort) {
        self.0.retain(|(sort, _), _| *sort != unwanted);
    }

    pub fn iter(&self) -> impl Iterator<Item = (Sort, &str, &Fact)> {
        self.0.iter().map(|((sort, name), fact)| (*sort, name.as_str(), fact))
    }

    pub fn of(&self, wanted: Sort) -> impl Iterator<Item = (&str, &Fact)> {
        self.iter().filter(move |(sort, ..)| *sort == wanted).map(|(_, name, fact)| (name, fact))
    }

    /// Each name with its value, unit and age.
    pub fn show(&self, sort: Sort, now: Time) -> Fields {
        let aged = |(name, fact): (&str, &Fact)| {
            let mut shown = fact.show(sort);
            if let Value::Bool(is_open) = fact.value
                && Reading::is_true_when_open(name)
            {
                shown["means"] = if is_open { "open" } else { "closed" }.into();
            }
            shown["age_s"] = seconds(fact.at.age(now));
            (name.to_owned(), shown)
        };
        self.of(sort).map(aged).collect()
    }
}

impl Fact {
    pub fn show(&self, sort: Sort) -> Value {
        match (sort, &self.unit) {
            (Sort::Event, _) if self.value.is_object() => self.value.clone(),
            (_, Some(unit)) => json!({ "value": self.value, "unit": unit }),
            (_, None) => json!({ "value": self.value }),
        }
    }
}

impl Sort {
    pub const ALL: [Self; 3] = [Self::Reading, Self::Event, Self::About];

    /// Its key in results, and in the store.
    pub fn key(self) -> &'static str {
        match self {
            Self::Reading => "readings",
            Self::Event => "events",
            Self::About => "about",
        }
    }
}

/// To a tenth, which is all that an age needs.
pub fn seconds(duration: Duration) -> Value {
    ((duration.as_secs_f64() * 10.0).round() / 10.0).into()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn fact(value: i64, at: i64) -> Fact {
        Fact { value: value.into(), unit: None, at: Time::from(at) }
    }

    #[test]
    fn the_later_reading_wins_unless_it_is_from_the_future() {
        let mut facts = Facts::default();
        assert!(facts.merge(Sort::Reading, "level", fact(1, 5000), Time::from(5000)));
        assert!(!facts.merge(Sort::Reading, "level", fact(2, 4000), Time::from(6000)));
        assert_eq!(
            Value::from(facts.show(Sort::Reading, Time::from(6250))),
            json!({"level": {"value": 1, "age_s": 1.3}})
        );
        assert!(facts.merge(Sort::Reading, "level", fact(3, 1000), Time::from(1000)));
        assert!(!facts.merge(Sort::Reading, "level", fact(1, 5000), Time::from(1500)));
    }

    #[test]
    fn made_up_names_do_not_fill_memory() {
        let mut facts = Facts::default();
        for number in 0..1000 {
            facts.merge(Sort::Reading, &format!("n{number}"), fact(0, 0), Time::from(0));
        }
        assert_eq!(facts.iter().count(), MAX_FACTS);
    }
}
