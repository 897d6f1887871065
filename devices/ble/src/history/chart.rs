//! From a question about a span of time to a bounded number of points.

use bmahs_protocol::{Fields, fields};
use jiff::{Span, Timestamp, civil, tz::TimeZone};
use serde_json::{Value, json};

use super::{DAY, HOUR, Summary, TIERS, Track, floor};

pub const DEFAULT_POINTS: i64 = 48;
pub const MAX_POINTS: i64 = 200;
/// These are steps that a person would choose. Each suits every tier that is no wider.
const STEPS: [i64; 14] =
    [300, 600, 900, 1800, HOUR, 2 * HOUR, 3 * HOUR, 6 * HOUR, 12 * HOUR, DAY, 2 * DAY, 7 * DAY, 14 * DAY, 28 * DAY];

/// A span, widened to whole periods of one tier. Times are in seconds since 1970.
#[derive(Clone, Debug)]
pub struct Chart {
    pub from: i64,
    pub to: i64,
    /// This is the width of the tier to read.
    pub width: i64,
    pub step: i64,
    /// The first point would start here, if the span did not cut it short.
    origin: i64,
    zone: TimeZone,
}

/// Reads a time, which is local unless it says otherwise, or how long ago it was.
pub fn parse_time(text: &str, now: i64, zone: &TimeZone) -> Option<i64> {
    let text = text.trim();
    if text.eq_ignore_ascii_case("now") {
        return Some(now);
    }
    if let Ok(time) = text.parse::<Timestamp>() {
        return Some(time.as_second());
    }
    if let Ok(local) = text.parse::<civil::DateTime>()
        && let Ok(time) = zone.to_zoned_datetime(local)
    {
        return Some(time.timestamp().as_second());
    }
    let ago = text.parse::<Span>().ok()?.abs();
    let now = Timestamp::from_second(now).ok()?.to_zoned_datetime(zone.clone());
    Some(now.checked_sub(ago).ok()?.timestamp().as_second())
}

impl Chart {
    /// Returns `None` if the span holds no time that history is kept for.
    pub fn new(since: i64, until: i64, points: i64, now: i64, zone: TimeZone) -> Option<Self> {
        let coarsest = TIERS[TIERS.len() - 1];
        let since = since.max(now - coarsest.retention);
        let until = until.min(now + 1);
        if since >= until {
            return None;
        }
        // Of the tiers that reach back far enough, take the coarsest that blurs neither the points nor the span's ends.
        let max_width = (until - since) / points.max(DEFAULT_POINTS);
        let mut widths = TIERS.iter().filter(|tier| since >= now - tier.retention).map(|tier| tier.width);
        let finest = widths.next()?;
        let width = widths.rfind(|width| *width <= max_width).unwrap_or(finest);
        let from = floor(since, width);
        let to = floor(until + width - 1, width);

        // Points start at local midnight and round hours, as nearly as the tier allows.
        let zone_offset = i64::from(zone.to_offset(Timestamp::from_second(from).ok()?).seconds());
        let offset = floor(zone_offset + width / 2, width);
        for step in STEPS {
            let origin = floor(from + offset, step) - offset;
            if points > 1 && step >= width && to - origin <= step * points {
                return Some(Self { from, to, width, step, origin, zone });
            }
        }
        // No round step fits, so the span is divided evenly.
        let step = floor((to - from - 1) / points, width) + width;
        Some(Self { from, to, width, step, origin: from, zone })
    }

    /// Returns the track's extremes and mean over the span, and its points, unless it has nothing in the span.
    pub fn draw(&self, track: &Track) -> Option<Value> {
        let mut steps = Track::new("", None);
        let mut whole: Option<Summary> = None;
        for (start, summary) in track.periods.range(self.from..self.to) {
            let step_start = self.origin + floor(start - self.origin, self.step);
            steps.add(step_start.max(self.from), *summary);
            match &mut whole {
                Some(whole) => whole.join(*summary),
                None => whole = Some(*summary),
            }
        }
        let [min, mean, max] = figures(&whole?);
        let mut drawn = Fields::new();
        if !track.unit.is_empty() {
            drawn.insert("unit".into(), track.unit.as_str().into());
        }
        let points: Value = steps.periods.iter().map(|(start, summary)| self.point(*start, summary)).collect();
        drawn.extend(fields! { "min": min, "mean": mean, "max": max, "points": points });
        Some(drawn.into())
    }

    /// Writes a time as local time, since people ask about "last night".
    pub fn format_time(&self, time: i64) -> String {
        let time = Timestamp::from_second(time).unwrap_or_default().to_zoned_datetime(self.zone.clone());
        time.strftime("%Y-%m-%dT%H:%M%:z").to_string()
    }

    fn point(&self, start: i64, summary: &Summary) -> Value {
        let [min, mean, max] = figures(summary);
        json!([self.format_time(start), min, mean, max])
    }
}

/// Returns the minimum, mean and maximum. The mean gets three digits of the range that it lies in, since more would
/// only be noise.
fn figures(summary: &Summary) -> [f64; 3] {
    let decimals = (2.0 - (summary.max - summary.min).log10().floor()).clamp(0.0, 12.0) as usize;
    let mean = format!("{:.decimals$}", summary.mean).parse().unwrap_or(summary.mean);
    [summary.min, mean.clamp(summary.min, summary.max), summary.max]
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    fn berlin() -> TimeZone {
        TimeZone::posix("CET-1CEST,M3.5.0,M10.5.0/3").unwrap()
    }

    fn at(text: &str) -> i64 {
        text.parse::<Timestamp>().unwrap().as_second()
    }

    #[test]
    fn a_time_is_local_unless_it_has_an_offset_and_a_duration_means_ago() {
        let now = at("2026-07-10T12:00Z");
        let cases = [
            ("2026-07-09T22:00", "2026-07-09T20:00Z"),
            (" 2026-01-09 22:00 ", "2026-01-09T21:00Z"),
            ("2026-07-09", "2026-07-08T22:00Z"),
            ("2026-07-09T22:00-05:00", "2026-07-10T03:00Z"),
            ("90m", "2026-07-10T10:30Z"),
            ("2 days ago", "2026-07-08T12:00Z"),
            ("1 month", "2026-06-10T12:00Z"),
            ("Now", "2026-07-10T12:00Z"),
        ];
        for (text, meant) in cases {
            assert_eq!(parse_time(text, now, &berlin()), Some(at(meant)), "{text}");
        }
        for text in ["", "12", "last night", "07/09/2026", "99999 years"] {
            assert_eq!(parse_time(text, now, &berlin()), None, "{text}");
        }
    }

    #[test]
    fn points_start_on_local_hours_and_a_gap_has_none() {
        let since = at("2026-07-09T20:20Z");
        let now = at("2026-07-10T12:00Z");
        let mut track = Track::new("temperature", Some("°C"));
        for (time, value, seconds) in
            [("09T20:15", 99.0, 300), ("09T20:20", 20.0, 300), ("09T21:55", 17.0, 100), ("10T02:00", 15.5, 300)]
        {
            track.add(at(&format!("2026-07-{time}Z")), Summary::of(value, Duration::from_secs(seconds)));
        }
        let chart = Chart::new(since, since + 8 * HOUR, 5, now, berlin()).unwrap();
        let points =
            json!([["2026-07-09T22:20+02:00", 17.0, 19.25, 20.0], ["2026-07-10T04:00+02:00", 15.5, 15.5, 15.5]]);
        let expected = json!({ "unit": "°C", "min": 15.5, "mean": 17.64, "max": 20.0, "points": points });
        assert_eq!((chart.step, chart.draw(&track)), (2 * HOUR, Some(expected)));
    }

    #[test]
    fn any_span_is_covered_in_no_more_points_than_were_asked_for() {
        let mut random = fastrand::Rng::with_seed(6);
        let now = at("2026-07-10T12:34:56Z");
        for _ in 0..300 {
            let reach = [HOUR, 3 * DAY, 45 * DAY, 400 * DAY][random.usize(..4)];
            let since = now - random.i64(1..=reach);
            let until = random.i64(since + 1..=now);
            let points = random.i64(1..=MAX_POINTS) / random.i64(1..40);
            let chart = Chart::new(since, until, points.max(1), now, berlin()).unwrap();
            assert!(chart.from <= since && since - chart.from < chart.width, "{chart:?}");
            assert!(chart.to >= until && chart.to - until < chart.width, "{chart:?}");
            let mut track = Track::new("level", None);
            for start in (chart.from..chart.to).step_by(chart.width as usize) {
                track.add(start, Summary::of(1.0, Duration::ZERO));
            }
            let drawn = chart.draw(&track).unwrap()["points"].as_array().unwrap().len();
            assert!(drawn as i64 <= points.max(1) && chart.step % chart.width == 0, "{drawn} of {points}: {chart:?}");
        }
    }
}
