//! Deciding when a reading has crossed a threshold. It is given only values that can be acted on, and reads no clock.

use std::time::Duration;

use serde_json::Value;
use tokio::time::Instant;

use super::rule::{Condition, ReadingTrigger};
use crate::{
    text::fold,
    values::{CompactValue, StoredValue},
};

/// A value has to come back past its threshold by this share of it, before it can cross again.
const MARGIN_SHARE: f64 = 0.02;
/// Thermometers waver as much at 0 degrees as at 50, so their margin is no share.
const MARGIN_DEGREES: f64 = 0.5;
/// A value that stays within the margin can cross again after this long. Some can go no further, such as 100%.
const SETTLING_TIME: Duration = Duration::from_secs(3600);

/// Where a value is, as seen from a condition.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Side {
    Holds,
    /// The condition does not hold, but only just.
    Near,
    Clear,
}

pub(super) struct Crossing {
    hold: Duration,
    state: State,
}

#[derive(Clone, Copy)]
enum State {
    /// No value has been seen yet, so the first is no crossing.
    Unknown,
    /// The condition did not hold, and has not been acted on since.
    Armed { holds_since: Option<Instant> },
    /// The rule has fired, or the condition held from the start.
    Spent { near_since: Option<Instant> },
}

const ARMED: State = State::Armed { holds_since: None };
const SPENT: State = State::Spent { near_since: None };

impl Crossing {
    pub fn new(trigger: &ReadingTrigger) -> Self {
        Self { hold: Duration::from_millis(trigger.hold), state: State::Unknown }
    }

    /// Takes the side on which the value is now. Returns true if the rule is to run.
    pub fn observe(&mut self, side: Side, now: Instant) -> bool {
        // A device that speaks only of changes says nothing more while its value settles.
        if let State::Spent { near_since: Some(since) } = self.state
            && now - since >= SETTLING_TIME
        {
            self.state = ARMED;
        }
        self.state = match (self.state, side) {
            (State::Armed { holds_since }, Side::Holds) => {
                let since = holds_since.unwrap_or(now);
                if now - since >= self.hold {
                    self.state = SPENT;
                    return true;
                }
                State::Armed { holds_since: Some(since) }
            }
            (State::Unknown | State::Spent { .. }, Side::Holds) => SPENT,
            (State::Spent { near_since }, Side::Near) => State::Spent { near_since: near_since.or(Some(now)) },
            (_, Side::Near | Side::Clear) => ARMED,
        };
        false
    }

    /// Returns whether the rule would run if the condition came to hold. That is unknown before the first value.
    pub fn is_armed(&self) -> Option<bool> {
        match self.state {
            State::Unknown => None,
            State::Armed { .. } => Some(true),
            State::Spent { .. } => Some(false),
        }
    }

    /// Goes on from what [`is_armed`](Self::is_armed) said in an earlier gateway.
    pub fn resume(&mut self, is_armed: bool) {
        self.state = if is_armed { ARMED } else { SPENT };
    }

    /// Notes that the value has been unknown for a while, which does not count as time in which the condition held.
    pub fn interrupt(&mut self) {
        if let State::Armed { holds_since } = &mut self.state {
            *holds_since = None;
        }
    }

    /// Returns the time at which the condition will have held for long enough.
    pub fn deadline(&self) -> Option<Instant> {
        match self.state {
            State::Armed { holds_since: Some(since) } => Some(since + self.hold),
            _ => None,
        }
    }
}

impl Condition {
    /// Returns `None` for a value that says nothing of the condition, such as a text where a number was.
    pub fn side_of(&self, stored: &StoredValue) -> Option<Side> {
        let is_temperature = stored.unit().starts_with('°') || stored.name().contains("temp");
        self.side_of_value(&stored.value, is_temperature)
    }

    pub fn side_of_value(&self, value: &CompactValue, is_temperature: bool) -> Option<Side> {
        let (excess, limit) = match (self, value) {
            (_, CompactValue::Null) => return None,
            (Self::Above(limit), _) => (value.as_number()? - limit, limit),
            (Self::Below(limit), _) => (limit - value.as_number()?, limit),
            (Self::Equals(wanted), _) => return Some(if is_same(value, wanted) { Side::Holds } else { Side::Clear }),
        };
        let margin = match value {
            CompactValue::Bool(_) => 0.0,
            _ if is_temperature => MARGIN_DEGREES,
            _ => limit.abs() * MARGIN_SHARE,
        };
        Some(if excess > 0.0 {
            Side::Holds
        } else if excess > -margin {
            Side::Near
        } else {
            Side::Clear
        })
    }
}

fn is_same(value: &CompactValue, wanted: &Value) -> bool {
    match (value, wanted) {
        (CompactValue::Text(text), Value::String(wanted)) => fold(text) == fold(wanted),
        // A list of flags, such as alarms, equals each one that it has.
        (CompactValue::Structure(list), Value::String(wanted)) => {
            list.as_array().into_iter().flatten().filter_map(Value::as_str).any(|item| fold(item) == fold(wanted))
        }
        _ => value.equals(wanted),
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use serde_json::json;

    use super::*;

    #[test]
    fn a_list_of_flags_equals_each_that_it_has() {
        let alarms = CompactValue::Structure(Arc::new(json!(["low_voltage", "overload"])));
        assert_eq!(["Overload", "ripple"].map(|flag| is_same(&alarms, &flag.into())), [true, false]);
    }
}
