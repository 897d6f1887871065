//! From a span of time to a bounded number of points.

use std::{collections::BTreeMap, ops::Range};

use bmahs_source::history::{DAY, DEFAULT_POINTS, HOUR, Summary, TIERS, floor};
use jiff::{Timestamp, tz::TimeZone};

/// These are steps that a person would choose. Each suits every tier that is no wider.
const STEPS: [i64; 14] =
    [300, 600, 900, 1800, HOUR, 2 * HOUR, 3 * HOUR, 6 * HOUR, 12 * HOUR, DAY, 2 * DAY, 7 * DAY, 14 * DAY, 28 * DAY];

/// One reading's summaries, by the second at which each period starts.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Periods(pub BTreeMap<i64, Summary>);

/// A span, widened to whole periods of one tier. Times are in seconds since 1970.
#[derive(Clone, Copy, Debug)]
pub struct Chart {
    pub from: i64,
    pub to: i64,
    /// This is the width of the tier to read.
    pub width: i64,
    pub step: i64,
    /// The first point would start here, if the span did not cut it short.
    origin: i64,
}

/// One reading over the span of a chart.
#[derive(Clone, Debug, PartialEq)]
pub struct Curve {
    pub whole: Summary,
    /// The first stored period that has the minimum starts here.
    pub min_at: i64,
    pub max_at: i64,
    /// This is the part of the span from the first stored period to the end of the last, if that is much less than all.
    pub recorded: Option<Range<i64>>,
    /// A step in which nothing was heard has no point.
    pub points: Periods,
}

impl Periods {
    pub fn add(&mut self, start: i64, summary: Summary) {
        self.0.entry(start).and_modify(|known| known.join(summary)).or_insert(summary);
    }
}

impl Chart {
    /// Returns `None` if the span holds no time that history is kept for.
    pub fn new(since: i64, until: i64, points: i64, now: i64, zone: &TimeZone) -> Option<Self> {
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
                return Some(Self { from, to, width, step, origin });
            }
        }
        // No round step fits, so the span is divided evenly.
        let step = floor((to - from - 1) / points, width) + width;
        Some(Self { from, to, width, step, origin: from })
    }

    /// Returns the curve of a reading, unless it has nothing in the span.
    pub fn draw(&self, periods: &Periods) -> Option<Curve> {
        let mut in_span = periods.0.range(self.from..self.to);
        let end = in_span.clone().next_back()?.0 + self.width;
        let (&first_start, &first) = in_span.next()?;
        let is_partial = first_start - self.from > self.step || self.to - end > self.step;
        let recorded = is_partial.then_some(first_start..end);
        let mut curve =
            Curve { whole: first, min_at: first_start, max_at: first_start, recorded, points: Periods::default() };
        curve.points.add(self.step_start(first_start), first);
        for (&start, &summary) in in_span {
            if summary.min < curve.whole.min {
                curve.min_at = start;
            }
            if summary.max > curve.whole.max {
                curve.max_at = start;
            }
            curve.whole.join(summary);
            curve.points.add(self.step_start(start), summary);
        }
        Some(curve)
    }

    fn step_start(&self, time: i64) -> i64 {
        let start = self.origin + floor(time - self.origin, self.step);
        start.max(self.from)
    }
}

/// Returns the minimum, mean and maximum. The mean gets three digits of the range that it lies in, since more would
/// only be noise.
pub fn figures(summary: &Summary) -> [f64; 3] {
    let decimals = (2.0 - (summary.max - summary.min).log10().floor()).clamp(0.0, 12.0) as usize;
    let mean: f64 = format!("{:.decimals$}", summary.mean).parse().unwrap_or(summary.mean);
    [summary.min, mean.max(summary.min).min(summary.max), summary.max]
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use bmahs_source::history::MAX_POINTS;

    use super::*;

    fn berlin() -> TimeZone {
        TimeZone::posix("CET-1CEST,M3.5.0,M10.5.0/3").unwrap()
    }

    fn at(text: &str) -> i64 {
        format!("2026-07-{text}Z").parse::<Timestamp>().unwrap().as_second()
    }

    #[test]
    fn points_start_on_local_hours_and_a_gap_has_none() {
        let since = at("09T20:20");
        let mut periods = Periods::default();
        for (time, value, seconds) in
            [("09T20:15", 99.0, 300), ("09T20:20", 20.0, 300), ("09T21:55", 17.0, 100), ("10T02:00", 15.5, 300)]
        {
            periods.add(at(time), Summary::of(value, Duration::from_secs(seconds)));
        }
        let chart = Chart::new(since, since + 8 * HOUR, 5, at("10T12:00"), &berlin()).unwrap();
        let curve = chart.draw(&periods).unwrap();
        let points: Vec<_> = curve.points.0.iter().map(|(start, summary)| (*start, figures(summary))).collect();
        assert_eq!(chart.step, 2 * HOUR);
        assert_eq!(points, [(since, [17.0, 19.25, 20.0]), (at("10T02:00"), [15.5; 3])]);
        assert_eq!(figures(&curve.whole), [15.5, 17.64, 20.0]);
        assert_eq!([curve.min_at, curve.max_at], [at("10T02:00"), since]);
        assert_eq!(curve.recorded, Some(since..at("10T02:05")));
    }

    #[test]
    fn any_span_is_covered_in_no_more_points_than_were_asked_for() {
        let mut random = fastrand::Rng::with_seed(6);
        let now = at("10T12:34:56");
        for _ in 0..300 {
            let reach = [HOUR, 3 * DAY, 45 * DAY, 400 * DAY][random.usize(..4)];
            let since = now - random.i64(1..=reach);
            let until = random.i64(since + 1..=now);
            let points = (random.i64(1..=MAX_POINTS) / random.i64(1..40)).max(1);
            let chart = Chart::new(since, until, points, now, &berlin()).unwrap();
            assert!(chart.from <= since && since - chart.from < chart.width, "{chart:?}");
            assert!(chart.to >= until && chart.to - until < chart.width, "{chart:?}");
            let mut periods = Periods::default();
            for start in (chart.from..chart.to).step_by(chart.width as usize) {
                periods.add(start, Summary::of(1.0, Duration::ZERO));
            }
            let drawn = chart.draw(&periods).unwrap().points.0.len();
            assert!(drawn as i64 <= points && chart.step % chart.width == 0, "{drawn} of {points}: {chart:?}");
        }
    }
}
