//! Times as people say them, such as `22:00`, `12h`, `yesterday` or a date.
//!
//! The same words can mean a past time or a future one, so reading them and placing them are two steps.

use jiff::{
    Span, Timestamp, ToSpan, ZonedDateTime,
    civil::{self, Date, Weekday},
};

/// An error message can give this as advice.
pub const EXAMPLES: &str = "such as 12h, 22:00, yesterday, monday 7am or 2026-01-31T22:00";

const WEEKDAYS: [(&str, Weekday); 7] = [
    ("monday", Weekday::Monday),
    ("tuesday", Weekday::Tuesday),
    ("wednesday", Weekday::Wednesday),
    ("thursday", Weekday::Thursday),
    ("friday", Weekday::Friday),
    ("saturday", Weekday::Saturday),
    ("sunday", Weekday::Sunday),
];

/// Each part of a day has its word, and the hours at which it starts and ends. A night ends on the next day.
const PARTS_OF_DAYS: [(&str, i8, i8); 4] =
    [("morning", 5, 12), ("afternoon", 12, 18), ("evening", 17, 24), ("night", 18, 32)];

/// The place of each word is its number.
const NUMBER_WORDS: [&str; 13] =
    ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten", "eleven", "twelve"];

/// One end of a span.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Edge {
    Start,
    End,
}

/// A time as it was said. It is local unless it has an offset.
#[derive(Clone, Copy, Debug)]
pub enum SpokenTime {
    Exact(Timestamp),
    /// It is this far from now, in the direction that the caller looks. The word `now` is a distance of zero.
    Distance(Span),
    /// It is this time of day, on the nearest day that fits.
    Clock(civil::Time),
    /// It is on this day, and at its start if there is no time of day.
    OnDay(Day, Option<civil::Time>),
}

#[derive(Clone, Copy, Debug)]
pub enum Day {
    Date(Date),
    /// It is this many days after today.
    FromToday(i8),
    Weekday(Weekday),
}

/// The side of now on which an incomplete time is looked for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    Past,
    Future,
}

impl SpokenTime {
    /// Returns `None` for words that are no time, or that could mean several, such as `12` or `07/09/2026`.
    pub fn parse(text: &str) -> Option<Self> {
        let text = text.trim();
        if let Ok(exact) = text.parse() {
            return Some(Self::Exact(exact));
        }
        // Some programs take a capital M for months, and others for minutes.
        if text.strip_suffix('M').is_some_and(|number| number.trim_end().parse::<f64>().is_ok()) {
            return None;
        }
        let text = text.to_lowercase();
        if text == "now" {
            return Some(Self::Distance(Span::new()));
        }
        if let Some(clock) = parse_clock(&text) {
            return Some(Self::Clock(clock));
        }
        if let Some(on_day) = parse_on_day(&text) {
            return Some(on_day);
        }
        if let Ok(local) = text.parse::<civil::DateTime>() {
            return Some(Self::OnDay(Day::Date(local.date()), Some(local.time())));
        }
        // The parser of spans would take a time of day that does not exist, such as 25:00:00, for a distance.
        if text.contains(':') {
            return None;
        }
        Some(Self::Distance(text.parse::<Span>().ok()?.abs()))
    }

    /// Reads one end of a span in the past. That may also be said as `last week`, `yesterday evening` or `an hour ago`.
    pub fn parse_past(text: &str, edge: Edge, now: &ZonedDateTime) -> Option<Self> {
        let lowercase = text.trim().to_lowercase();
        let words = lowercase.strip_prefix("the ").unwrap_or(&lowercase);
        parse_part_of_day(words, edge, now)
            .or_else(|| parse_calendar_period(words, edge, now))
            .or_else(|| parse_past_day(words, now))
            .or_else(|| Self::parse(text))
            .or_else(|| parse_worded_distance(words))
    }

    /// Returns the moment that is meant, or `None` if the calendar does not reach that far.
    pub fn resolve(self, now: &ZonedDateTime, direction: Direction) -> Option<ZonedDateTime> {
        let sign = if direction == Direction::Past { -1 } else { 1 };
        let at = |date: Date, clock| now.time_zone().to_zoned_datetime(date.to_datetime(clock)).ok();
        let is_on_right_side = |time: &ZonedDateTime| (time > now) == (direction == Direction::Future);
        // This moves a time that is on the wrong side of now by so many days.
        let nearest = |date: Date, clock, days: i64| match at(date, clock)? {
            time if is_on_right_side(&time) => Some(time),
            _ => at(date.checked_add((sign * days).days()).ok()?, clock),
        };
        match self {
            Self::Exact(exact) => Some(exact.to_zoned_datetime(now.time_zone().clone())),
            Self::Distance(span) if direction == Direction::Past => now.checked_sub(span).ok(),
            Self::Distance(span) => now.checked_add(span).ok(),
            Self::Clock(clock) => nearest(now.date(), clock, 1),
            Self::OnDay(Day::Date(date), clock) => at(date, clock.unwrap_or_default()),
            Self::OnDay(Day::FromToday(days), clock) => {
                at(now.date().checked_add(days.days()).ok()?, clock.unwrap_or_default())
            }
            Self::OnDay(Day::Weekday(weekday), clock) => {
                let days = match direction {
                    Direction::Past => -now.weekday().since(weekday),
                    Direction::Future => now.weekday().until(weekday),
                };
                nearest(now.date().checked_add(days.days()).ok()?, clock.unwrap_or_default(), 7)
            }
        }
    }
}

/// Returns the start and the end of a span in the past. With no `since` it is a day long, and with no `until` it ends
/// now. An `until` that is only a day takes in the whole of that day.
pub fn past_span(
    since: Option<SpokenTime>,
    until: Option<SpokenTime>,
    now: &ZonedDateTime,
) -> Option<(ZonedDateTime, ZonedDateTime)> {
    let end = match (since, until) {
        (_, None) => now.clone(),
        // From Monday 22:00 until 06:00 ends on Tuesday.
        (Some(since @ (SpokenTime::OnDay(..) | SpokenTime::Exact(_))), Some(until @ SpokenTime::Clock(_))) => {
            until.resolve(&since.resolve(now, Direction::Past)?, Direction::Future)?
        }
        // From 14:00 until 23:00 is today if that has begun, although it has not ended.
        (Some(since @ SpokenTime::Clock(from)), Some(until @ SpokenTime::Clock(to))) if from < to => {
            until.resolve(&since.resolve(now, Direction::Past)?, Direction::Future)?
        }
        (_, Some(until @ SpokenTime::OnDay(_, None))) => until.resolve(now, Direction::Past)?.tomorrow().ok()?,
        (_, Some(until)) => until.resolve(now, Direction::Past)?,
    };
    let end = end.min(now.clone());
    let start = match since {
        None => end.checked_sub(24.hours()).ok()?,
        // From 22:00 until 06:00 is one night, whenever it is asked for.
        Some(since @ SpokenTime::Clock(_)) => since.resolve(&end, Direction::Past)?,
        Some(since) => since.resolve(now, Direction::Past)?,
    };
    Some((start, end))
}

/// Reads words such as `this morning`, `last night` or `monday evening`.
fn parse_part_of_day(words: &str, edge: Edge, now: &ZonedDateTime) -> Option<SpokenTime> {
    let (day, part) = match words {
        "tonight" => ("today", "evening"),
        _ => words.rsplit_once(' ')?,
    };
    let (_, start_hour, end_hour) = PARTS_OF_DAYS.into_iter().find(|(name, ..)| *name == part)?;
    let day = match day {
        "this" => "today",
        "last" => "yesterday",
        day => day,
    };
    let date = parse_past_day(day, now)?.resolve(now, Direction::Past)?.date();
    let hour = if edge == Edge::Start { start_hour } else { end_hour };
    let date = date.checked_add((hour / 24).days()).ok()?;
    Some(SpokenTime::OnDay(Day::Date(date), Some(civil::time(hour % 24, 0, 0, 0))))
}

/// Reads `this` or `last` with `week`, `weekend`, `month` or `year`. A week begins on Monday.
fn parse_calendar_period(words: &str, edge: Edge, now: &ZonedDateTime) -> Option<SpokenTime> {
    let (which, period) = words.split_once(' ')?;
    let today = now.date();
    let monday = today.checked_sub(today.weekday().since(Weekday::Monday).days()).ok()?;
    let (this_start, length, interval) = match period {
        "week" => (monday, 1.week(), 1.week()),
        "weekend" => (monday.checked_add(5.days()).ok()?, 2.days(), 1.week()),
        "month" => (today.first_of_month(), 1.month(), 1.month()),
        "year" => (today.first_of_year(), 1.year(), 1.year()),
        _ => return None,
    };
    let start = match which {
        "this" if this_start <= today => this_start,
        "this" | "last" => this_start.checked_sub(interval).ok()?,
        _ => return None,
    };
    let date = if edge == Edge::Start { start } else { start.checked_add(length).ok()? };
    Some(SpokenTime::OnDay(Day::Date(date), Some(civil::Time::midnight())))
}

/// Does what [`parse_on_day`] does, and also reads a weekday after `last`, which is never today.
fn parse_past_day(words: &str, now: &ZonedDateTime) -> Option<SpokenTime> {
    let Some(day) = words.strip_prefix("last ") else { return parse_on_day(words) };
    match parse_on_day(day)? {
        SpokenTime::OnDay(Day::Weekday(day), clock) if day == now.weekday() => {
            Some(SpokenTime::OnDay(Day::FromToday(-7), clock))
        }
        on_day @ SpokenTime::OnDay(Day::Weekday(_), _) => Some(on_day),
        _ => None,
    }
}

/// Reads words such as `an hour ago`, `two days ago`, `past week` or `last 24 hours`.
fn parse_worded_distance(words: &str) -> Option<SpokenTime> {
    let words = words.trim_start_matches("last ").trim_start_matches("past ").trim_end_matches(" ago");
    // In lower case, a capital M for months would pass for minutes.
    if words.ends_with('m') {
        return None;
    }
    let in_digits = match words.split_once(' ') {
        Some(("half", "an hour" | "hour")) => "30 minutes".to_owned(),
        Some(("a" | "an", unit)) => format!("1 {unit}"),
        Some((count, unit)) => match NUMBER_WORDS.iter().position(|word| *word == count) {
            Some(number) => format!("{number} {unit}"),
            None => words.to_owned(),
        },
        None if matches!(words, "minute" | "hour" | "day" | "week" | "month" | "year") => format!("1 {words}"),
        None => words.to_owned(),
    };
    SpokenTime::parse(&in_digits).filter(|time| matches!(time, SpokenTime::Distance(_)))
}

/// Reads a day, and after it perhaps a time of day.
fn parse_on_day(text: &str) -> Option<SpokenTime> {
    let Some((day, rest)) = text.split_once(' ') else { return Some(SpokenTime::OnDay(parse_day(text)?, None)) };
    let rest = rest.trim_start();
    let clock = parse_clock(rest.strip_prefix("at ").unwrap_or(rest))?;
    Some(SpokenTime::OnDay(parse_day(day)?, Some(clock)))
}

fn parse_day(word: &str) -> Option<Day> {
    match word {
        "yesterday" => Some(Day::FromToday(-1)),
        "today" => Some(Day::FromToday(0)),
        "tomorrow" => Some(Day::FromToday(1)),
        _ => match WEEKDAYS.into_iter().find(|(name, _)| word == *name || word == &name[..3]) {
            Some((_, weekday)) => Some(Day::Weekday(weekday)),
            None => Date::strptime("%Y-%m-%d", word).ok().map(Day::Date),
        },
    }
}

fn parse_clock(text: &str) -> Option<civil::Time> {
    match text.trim() {
        "midnight" => Some(civil::Time::midnight()),
        "noon" => Some(civil::time(12, 0, 0, 0)),
        text => {
            let text = text.replace(" am", "am").replace(" pm", "pm");
            let formats = ["%H:%M", "%H:%M:%S", "%I%P", "%I:%M%P"];
            formats.into_iter().find_map(|format| civil::Time::strptime(format, &text).ok())
        }
    }
}

#[cfg(test)]
mod tests {
    use jiff::tz::TimeZone;

    use super::*;

    fn in_berlin(utc: &str) -> ZonedDateTime {
        let zone = TimeZone::posix("CET-1CEST,M3.5.0,M10.5.0/3").unwrap();
        format!("2026-{utc}Z").parse::<Timestamp>().unwrap().to_zoned_datetime(zone)
    }

    /// It is two in the afternoon on a Friday.
    fn now() -> ZonedDateTime {
        in_berlin("07-10T12:00")
    }

    fn resolve(text: &str, direction: Direction) -> Option<ZonedDateTime> {
        SpokenTime::parse(text)?.resolve(&now(), direction)
    }

    #[test]
    fn a_time_is_local_unless_it_has_an_offset() {
        // Each has the words, and what they mean in the past and in the future.
        let cases = [
            ("2026-07-09T22:00", "07-09T20:00", "07-09T20:00"),
            (" 2026-01-09 22:00 ", "01-09T21:00", "01-09T21:00"),
            ("2026-07-09", "07-08T22:00", "07-08T22:00"),
            ("2026-07-09T22:00-05:00", "07-10T03:00", "07-10T03:00"),
            ("90m", "07-10T10:30", "07-10T13:30"),
            ("2 days", "07-08T12:00", "07-12T12:00"),
            ("1 month", "06-10T12:00", "08-10T12:00"),
            ("Now", "07-10T12:00", "07-10T12:00"),
            ("22:00", "07-09T20:00", "07-10T20:00"),
            ("7:30", "07-10T05:30", "07-11T05:30"),
            ("14:00:00", "07-10T12:00", "07-11T12:00"),
            ("10 PM", "07-09T20:00", "07-10T20:00"),
            ("12:15am", "07-09T22:15", "07-10T22:15"),
            ("noon", "07-10T10:00", "07-11T10:00"),
            ("Yesterday", "07-08T22:00", "07-08T22:00"),
            ("yesterday at 22:00", "07-09T20:00", "07-09T20:00"),
            ("tomorrow 7am", "07-11T05:00", "07-11T05:00"),
            ("monday", "07-05T22:00", "07-12T22:00"),
            ("fri 18:00", "07-03T16:00", "07-10T16:00"),
        ];
        for (text, past, future) in cases {
            assert_eq!(resolve(text, Direction::Past), Some(in_berlin(past)), "{text}");
            assert_eq!(resolve(text, Direction::Future), Some(in_berlin(future)), "{text}");
        }
        assert_eq!(resolve("2 days ago", Direction::Past), Some(in_berlin("07-08T12:00")));
    }

    #[test]
    fn words_that_are_unclear_are_no_time() {
        for text in
            ["", "1M", "12", "2200", "last night", "07/09/2026", "99999 years", "25:00:00", "13pm", "2026-02-30", "é"]
        {
            assert_eq!(resolve(text, Direction::Past), None, "{text}");
        }
        for text in ["1M", "1 M", "a while ago", "last", "last 12", "some evening", "next week"] {
            assert!(SpokenTime::parse_past(text, Edge::Start, &now()).is_none(), "{text}");
        }
    }

    #[test]
    fn a_time_of_day_keeps_its_place_on_the_clock_across_a_change_of_the_clocks() {
        let after_the_change = in_berlin("03-29T08:00");
        let evening = SpokenTime::parse("22:00").unwrap().resolve(&after_the_change, Direction::Past);
        assert_eq!(evening, Some(in_berlin("03-28T21:00")));
    }

    #[test]
    fn the_ends_of_a_span_are_read_together() {
        let cases = [
            ("", "", "07-09T12:00", "07-10T12:00"),
            ("22:00", "06:00", "07-09T20:00", "07-10T04:00"),
            ("13:00", "06:00", "07-09T11:00", "07-10T04:00"),
            ("monday 22:00", "06:00", "07-06T20:00", "07-07T04:00"),
            ("yesterday", "yesterday", "07-08T22:00", "07-09T22:00"),
            ("today", "today", "07-09T22:00", "07-10T12:00"),
            ("", "2026-07-01", "06-30T22:00", "07-01T22:00"),
            ("13:00", "23:00", "07-10T11:00", "07-10T12:00"),
            ("15:00", "23:00", "07-09T13:00", "07-09T21:00"),
            ("Last night", "last night", "07-09T16:00", "07-10T06:00"),
            ("this morning", "", "07-10T03:00", "07-10T12:00"),
            ("last friday", "last monday", "07-02T22:00", "07-06T22:00"),
            ("3h", "1h", "07-10T09:00", "07-10T11:00"),
            ("an hour ago", "half an hour ago", "07-10T11:00", "07-10T11:30"),
            ("two days ago", "the last hour", "07-08T12:00", "07-10T11:00"),
            ("past week", "last 24 hours", "07-03T12:00", "07-09T12:00"),
            ("yesterday evening", "yesterday evening", "07-09T15:00", "07-09T22:00"),
            ("last friday morning", "monday night", "07-03T03:00", "07-07T06:00"),
            ("last week", "last week", "06-28T22:00", "07-05T22:00"),
            ("this week", "this week", "07-05T22:00", "07-10T12:00"),
            ("last weekend", "last weekend", "07-03T22:00", "07-05T22:00"),
            ("last month", "last month", "05-31T22:00", "06-30T22:00"),
        ];
        let parse = |text, edge| SpokenTime::parse_past(text, edge, &now());
        for (since, until, start, end) in cases {
            let span = past_span(parse(since, Edge::Start), parse(until, Edge::End), &now());
            assert_eq!(span, Some((in_berlin(start), in_berlin(end))), "{since} to {until}");
        }
    }
}
