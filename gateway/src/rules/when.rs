//! Reading a rule's `when` as a caller gives it, and putting it back into words.

use bmahs_protocol::{Failure, Fields};
use jiff::{SignedDuration, ZonedDateTime, tz::TimeZone};
use serde_json::Value;

use super::{
    clock,
    rule::{Condition, EventTrigger, ReadingTrigger, When},
    schedule,
};
use crate::{
    text,
    time::{Direction, SpokenTime},
};

const FORMS: &str = "`when` is one of {in}, {at}, {cron}, {device, event}, and {device, reading} with one of above, \
    below and equals, and perhaps for.";
const MAX_TEXT_BYTES: usize = 200;

impl When {
    /// Reads `fields`. The device of a trigger is still as the caller named it.
    pub fn parse(fields: &Fields, now: &ZonedDateTime) -> Result<Self, Failure> {
        // Some clients fill in every key that they know of.
        let mut fields = fields.clone();
        fields.retain(|_, value| !value.is_null() && value != "");
        let mut keys: Vec<_> = fields.keys().map(String::as_str).collect();
        keys.sort_unstable();
        let text_of = |key| text_of(&fields, key);
        match keys[..] {
            [] => Ok(Self::Scene),
            ["in"] => Ok(Self::Timer(parse_duration(&fields, "in", now)?)),
            ["at"] => parse_at(text_of("at")?, now),
            ["cron"] => {
                let cron = text_of("cron")?;
                schedule::parse_cron(cron).map_err(|error| {
                    Failure::bad_arg(format!("`cron` needs five fields, as in \"0 23 * * *\" for 23:00. {error}"))
                })?;
                Ok(Self::Cron(cron.to_owned()))
            }
            ["device", "event"] => {
                Ok(Self::Event(EventTrigger { device: text_of("device")?.into(), event: text_of("event")?.into() }))
            }
            _ => parse_reading(&fields, now).map(Self::Reading),
        }
    }

    /// Returns the words that begin a sentence about the rule.
    pub fn describe(&self, zone: &TimeZone) -> String {
        let words = match self {
            Self::Scene => "on request".to_owned(),
            Self::Timer(delay) => format!("once, {:#} after it was added", SignedDuration::from_millis(*delay)),
            Self::At(date) => format!("once, at {}", clock::show(*date, zone)),
            Self::Cron(cron) => {
                let meaning = schedule::parse_cron(cron).map(|cron| cron.describe()).unwrap_or_default();
                // If both a day of the month and a weekday are given, either will do.
                let meaning = meaning.replace(", and on ", ", or on ");
                let zone_name = zone.iana_name().unwrap_or("local time");
                format!("by the schedule {cron:?} ({}, {zone_name})", meaning.trim_end_matches('.'))
            }
            Self::Reading(trigger) => trigger.describe(),
            Self::Event(EventTrigger { device, event }) => format!("when {device} sends {event:?}"),
        };
        text::plain(&words).into_owned()
    }
}

impl ReadingTrigger {
    fn describe(&self) -> String {
        let change = match &self.condition {
            Condition::Above(limit) => format!("rises above {limit}"),
            Condition::Below(limit) => format!("falls below {limit}"),
            Condition::Equals(value) => format!("becomes {value}"),
        };
        let words = format!("when {:?} of {} {change}", self.reading, self.device);
        match self.hold {
            0 => words,
            hold => format!("{words} and stays so for {:#}", SignedDuration::from_millis(hold as i64)),
        }
    }
}

fn parse_reading(fields: &Fields, now: &ZonedDateTime) -> Result<ReadingTrigger, Failure> {
    let mut conditions = Vec::new();
    let mut hold = 0;
    for (key, value) in fields {
        match key.as_str() {
            "device" | "reading" => {}
            "above" => conditions.push(Condition::Above(number_of(key, value)?)),
            "below" => conditions.push(Condition::Below(number_of(key, value)?)),
            "equals" if text::json_len(value) > MAX_TEXT_BYTES => {
                return Err(Failure::bad_arg(format!("`equals` may have {MAX_TEXT_BYTES} bytes at most.")));
            }
            "equals" => conditions.push(Condition::Equals(value.clone())),
            "for" => hold = parse_duration(fields, key, now)?.unsigned_abs(),
            _ => return Err(Failure::bad_arg(FORMS)),
        }
    }
    let Ok([condition]) = <[_; 1]>::try_from(conditions) else { return Err(Failure::bad_arg(FORMS)) };
    let device = text_of(fields, "device")?.to_owned();
    let reading = text_of(fields, "reading")?.to_owned();
    Ok(ReadingTrigger { device, reading, condition, hold })
}

fn parse_at(text: &str, now: &ZonedDateTime) -> Result<When, Failure> {
    let time = match SpokenTime::parse(text) {
        // A day alone would mean its midnight, which is seldom what was meant.
        None | Some(SpokenTime::Distance(_) | SpokenTime::OnDay(_, None)) => None,
        Some(spoken) => spoken.resolve(now, Direction::Future),
    };
    let Some(time) = time else {
        return Err(Failure::bad_arg("`at` needs a time, such as \"23:00\", \"monday 7am\" or \"2030-01-31T23:00\"."));
    };
    if time <= *now {
        let now = clock::show(now.timestamp().as_millisecond(), now.time_zone());
        return Err(Failure::bad_arg(format!("That time has passed. It is now {now}.")));
    }
    Ok(When::At(time.timestamp().as_millisecond()))
}

/// Returns a duration in milliseconds. A bare number is refused, since it could be seconds or minutes.
fn parse_duration(fields: &Fields, key: &str, now: &ZonedDateTime) -> Result<i64, Failure> {
    let text = fields[key].as_str().unwrap_or_default();
    if let Some(distance @ SpokenTime::Distance(_)) = SpokenTime::parse(text)
        && !text.contains('-')
        && !text.contains("ago")
        && let Some(end) = distance.resolve(now, Direction::Future)
        && end > *now
    {
        return Ok(end.timestamp().as_millisecond() - now.timestamp().as_millisecond());
    }
    Err(Failure::bad_arg(format!("`{key}` needs a duration with its unit, such as \"90s\", \"20m\" or \"1h 30m\".")))
}

fn text_of<'a>(fields: &'a Fields, key: &str) -> Result<&'a str, Failure> {
    match fields.get(key) {
        Some(Value::String(text)) if text.len() <= MAX_TEXT_BYTES => Ok(text.trim()),
        Some(_) => Err(Failure::bad_arg(format!("`{key}` must be a text of {MAX_TEXT_BYTES} bytes at most."))),
        None => Err(Failure::bad_arg(FORMS)),
    }
}

fn number_of(key: &str, value: &Value) -> Result<f64, Failure> {
    let number = match value {
        Value::String(text) => text.trim().parse().ok(),
        other => other.as_f64(),
    };
    number.filter(|number| number.is_finite()).ok_or_else(|| Failure::bad_arg(format!("`{key}` must be a number.")))
}
