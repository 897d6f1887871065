//! Questions about the past, and answers of a bounded size.

use std::{
    cmp::Reverse,
    collections::{BTreeSet, HashMap},
    ops::{ControlFlow, Range},
};

use bmahs_protocol::DeviceId;
use bmahs_source::clock::Time;
use bmahs_sqlite::Error;
use rusqlite::Connection;

use super::{
    Chart, Curve, Entry, Kind, Period, SeriesName, Timing, Topic,
    store::{
        series,
        timeline::{self, StoredTopic},
        watches::{self, Spell},
    },
};

/// An answer has no more curves, entries and earlier entries than these.
const MAX_CURVES: usize = 40;
const MAX_ENTRIES: usize = 50;
const MAX_EARLIER_ENTRIES: usize = 16;
/// A topic shows at least this many entries, however old, so that a door's last opening comes with its last closing.
const MIN_ENTRIES_PER_TOPIC: usize = 2;
/// A state has a curve too if its numbers begin this long before its timeline, as those of an earlier version do.
const STATE_CURVE_LEAD_MS: i64 = 3600 * 1000;

/// A question. Its caller must have checked that the devices may be read.
#[derive(Clone, Debug)]
pub struct Query {
    pub devices: Vec<DeviceId>,
    /// This is in milliseconds since 1970.
    pub span: Range<i64>,
    /// Only the reading or event of this name is wanted, and the controls of the devices that have it.
    pub reading: Option<String>,
}

#[derive(Debug, Default)]
pub struct Answer {
    pub curves: Vec<DeviceCurve>,
    /// These are in the span, oldest first. A topic that has more than its share shows its latest.
    pub entries: Vec<DeviceEntry>,
    /// These are the last entries before the span, oldest first.
    pub earlier_entries: Vec<DeviceEntry>,
    /// Nothing is stored of any of the devices from before this.
    pub begins: Option<Time>,
    /// These devices were not watched during these spells of the span, counted from where the history begins.
    pub blind: Vec<(DeviceId, Vec<Spell>)>,
    /// None of the devices was watched during these, as when no gateway ran.
    pub all_blind: Vec<Spell>,
    pub entries_left_out: usize,
    pub series_left_out: usize,
    /// These are the names of all readings and events that the devices have a history of.
    pub names: BTreeSet<String>,
}

/// All that is stored in a span.
#[derive(Debug, Default)]
pub struct Export {
    pub series: Vec<(DeviceId, SeriesName, Vec<Period>)>,
    pub entries: Vec<DeviceEntry>,
    pub watched: Vec<(DeviceId, Spell)>,
}

#[derive(Debug)]
pub struct DeviceCurve {
    pub device: DeviceId,
    pub name: SeriesName,
    pub curve: Curve,
}

#[derive(Debug)]
pub struct DeviceEntry {
    pub device: DeviceId,
    pub topic: Topic,
    pub entry: Entry,
}

/// A topic that the question is about.
struct WantedTopic<'a> {
    device: &'a DeviceId,
    stored: StoredTopic,
    count_in_span: usize,
    latest_in_span: i64,
}

impl Query {
    /// Answers the question. `is_overview` leaves out what only a question about certain devices or readings needs.
    pub(super) fn answer(&self, db: &Connection, chart: Option<&Chart>, is_overview: bool) -> Result<Answer, Error> {
        let mut answer = Answer::default();
        let mut topics = Vec::new();
        let mut series_read = 0;
        let mut concerned = Vec::new();
        for device in &self.devices {
            let all_series = series::of_device(db, device)?;
            let all_topics = timeline::topics(db, device)?;
            let firsts = all_series.iter().map(|series| series.first).chain(all_topics.iter().map(|topic| topic.first));
            answer.begins = firsts.chain(answer.begins).min();
            answer.names.extend(all_series.iter().map(|series| series.name.name.clone()));
            let uncontrolled = all_topics.iter().filter(|stored| stored.topic.kind != Kind::Control);
            answer.names.extend(uncontrolled.map(|stored| stored.topic.name.clone()));
            let has_wanted = all_series.iter().any(|series| self.wants(&series.name.name))
                || all_topics.iter().any(|stored| self.wants(&stored.topic.name));
            if has_wanted || (!is_overview && self.reading.is_none()) {
                concerned.push(device);
            }

            for series in all_series.iter().filter(|series| self.wants(&series.name.name)) {
                let Some(chart) = chart else { break };
                if series.name.is_state && self.has_timeline(series, &all_topics) {
                    continue;
                }
                if series_read == MAX_CURVES {
                    answer.series_left_out += 1;
                } else if let Some(curve) = chart.draw(&series::read(db, series.id, chart)?) {
                    series_read += 1;
                    answer.curves.push(DeviceCurve { device: device.clone(), name: series.name.clone(), curve });
                }
            }
            for stored in self.wanted_topics(&all_series, all_topics) {
                let (count_in_span, latest_in_span) = timeline::count(db, stored.id, &self.span)?;
                topics.push(WantedTopic { device, stored, count_in_span, latest_in_span });
            }
        }
        topics.sort_by_key(|topic| Reverse(topic.latest_in_span));
        self.add_entries(db, &topics, is_overview, &mut answer)?;
        if !is_overview {
            answer.earlier_entries = self.earlier_entries(db, &topics)?;
        }
        self.add_blind_spells(db, &concerned, &mut answer)?;
        Ok(answer)
    }

    pub(super) fn export(&self, db: &Connection) -> Result<Export, Error> {
        let mut export = Export::default();
        for device in &self.devices {
            let all_series = series::of_device(db, device)?;
            let mut periods = series::read_all(db, device)?;
            periods.retain(|(_, period)| {
                let start = period.start.saturating_mul(1000);
                start < self.span.end && start.saturating_add(period.width.saturating_mul(1000)) > self.span.start
            });
            for series in all_series.iter().filter(|series| self.wants(&series.name.name)) {
                let own = periods.iter().filter(|(id, _)| *id == series.id).map(|(_, period)| *period);
                export.series.push((device.clone(), series.name.clone(), own.collect()));
            }
            for stored in self.wanted_topics(&all_series, timeline::topics(db, device)?) {
                for entry in timeline::last(db, stored.id, &self.span, usize::MAX)? {
                    export.entries.push(DeviceEntry { device: device.clone(), topic: stored.topic.clone(), entry });
                }
            }
        }
        for device in self.devices.iter().filter(|_| self.reading.is_none()) {
            for spell in watches::of_device(db, device, &self.span)? {
                export.watched.push((device.clone(), spell));
            }
        }
        sort_by_time(&mut export.entries);
        Ok(export)
    }

    pub(super) fn latest(
        &self,
        db: &Connection,
        limit: usize,
        is_wanted: &dyn Fn(&DeviceEntry) -> bool,
    ) -> Result<Vec<DeviceEntry>, Error> {
        let mut topics = HashMap::new();
        for device in &self.devices {
            for stored in timeline::topics(db, device)? {
                topics.insert(stored.id, (device, stored.topic));
            }
        }
        let mut entries = Vec::new();
        timeline::visit_newest_first(
            db,
            &self.span,
            |topic| topics.get(&topic),
            |(device, topic), entry| {
                let found = DeviceEntry { device: DeviceId::clone(device), topic: topic.clone(), entry };
                if is_wanted(&found) {
                    entries.push(found);
                }
                if entries.len() < limit { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
            },
        )?;
        Ok(entries)
    }

    pub fn wants(&self, name: &str) -> bool {
        self.reading.as_ref().is_none_or(|wanted| wanted.trim().eq_ignore_ascii_case(name))
    }

    /// Returns true if the timeline tells all that the numbers of a state would, for this span.
    fn has_timeline(&self, series: &series::StoredSeries, topics: &[StoredTopic]) -> bool {
        let numbers_begin = series.first.millis().max(self.span.start);
        topics.iter().any(|StoredTopic { topic, first, .. }| {
            let begins_in_time = first.millis().saturating_sub(STATE_CURVE_LEAD_MS) <= numbers_begin;
            topic.kind == Kind::State && topic.name == series.name.name && begins_in_time
        })
    }

    /// Keeps the wanted topics of one device. A control may have changed a reading without saying so.
    fn wanted_topics(&self, series: &[series::StoredSeries], mut topics: Vec<StoredTopic>) -> Vec<StoredTopic> {
        let has_reading = series.iter().any(|series| self.wants(&series.name.name))
            || topics.iter().any(|stored| stored.topic.kind == Kind::State && self.wants(&stored.topic.name));
        topics.retain(|stored| self.wants(&stored.topic.name) || (has_reading && stored.topic.kind == Kind::Control));
        topics
    }

    /// Adds the entries in the span. `topics` has the latest first.
    fn add_entries(
        &self,
        db: &Connection,
        topics: &[WantedTopic],
        is_overview: bool,
        answer: &mut Answer,
    ) -> Result<(), Error> {
        // In an overview, a value that was merely seen for the first time is nothing that happened.
        let mut counts = Vec::new();
        for topic in topics {
            let is_only_seen = is_overview
                && topic.count_in_span == 1
                && timeline::last(db, topic.stored.id, &self.span, 1)?.iter().all(|it| it.timing == Timing::FirstSeen);
            counts.push(if is_only_seen { 0 } else { topic.count_in_span });
        }
        let share = fair_share(&counts, MAX_ENTRIES);
        for (topic, count) in topics.iter().zip(counts) {
            let limit = count.min(share).min(MAX_ENTRIES - answer.entries.len());
            answer.entries_left_out += count - limit;
            if limit > 0 {
                let entries = timeline::last(db, topic.stored.id, &self.span, limit)?;
                answer.entries.extend(entries.into_iter().map(|entry| topic.attach(entry)));
            }
        }
        sort_by_time(&mut answer.entries);
        Ok(())
    }

    fn add_blind_spells(&self, db: &Connection, devices: &[&DeviceId], answer: &mut Answer) -> Result<(), Error> {
        let Some(begins) = answer.begins.filter(|_| !devices.is_empty()) else { return Ok(()) };
        let span = self.span.start.max(begins.millis())..self.span.end.min(Time::now().millis());
        let mut all_watched = Vec::new();
        for device in devices {
            let watched = watches::of_device(db, device, &span)?;
            all_watched.extend(watched.iter().cloned());
            let blind = watches::blind_spells(watched, &span);
            if !blind.is_empty() {
                answer.blind.push((DeviceId::clone(device), blind));
            }
        }
        answer.all_blind = watches::blind_spells(all_watched, &span);
        Ok(())
    }

    /// Returns what each state was as the span began, and the last of whatever hardly happened in it.
    fn earlier_entries(&self, db: &Connection, topics: &[WantedTopic]) -> Result<Vec<DeviceEntry>, Error> {
        let mut earlier = Vec::new();
        for topic in topics {
            let limit = match topic.stored.topic.kind {
                Kind::State => MIN_ENTRIES_PER_TOPIC.saturating_sub(topic.count_in_span).max(1),
                _ => 1usize.saturating_sub(topic.count_in_span),
            };
            let entries = timeline::last(db, topic.stored.id, &(i64::MIN..self.span.start), limit)?;
            earlier.extend(entries.into_iter().map(|entry| topic.attach(entry)));
        }
        sort_by_time(&mut earlier);
        earlier.drain(..earlier.len().saturating_sub(MAX_EARLIER_ENTRIES));
        Ok(earlier)
    }
}

impl WantedTopic<'_> {
    fn attach(&self, entry: Entry) -> DeviceEntry {
        DeviceEntry { device: self.device.clone(), topic: self.stored.topic.clone(), entry }
    }
}

/// Returns the most entries that each topic may show if all are to fit into `room`. It is at least one.
fn fair_share(counts: &[usize], room: usize) -> usize {
    let fits = |share: usize| counts.iter().map(|count| share.min(*count)).sum::<usize>() <= room;
    (1..=room).rev().find(|share| fits(*share)).unwrap_or(1)
}

fn sort_by_time(entries: &mut [DeviceEntry]) {
    entries.sort_by_key(|shown| (shown.entry.at, shown.topic.kind));
}
