//! What has happened lately, for anyone who follows along with a cursor.
//!
//! Records share one order but are kept in lanes, and a device has only its share of a lane. So readings never push
//! out a button press, nor one device's events another's. Whatever does go leaves a mark that says whose it was.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap, VecDeque},
    sync::Arc,
};

use bmahs_device::{random_hex, unix_time};
use bmahs_protocol::{DeviceId, Fields, common};
use serde_json::Value;
use tokio::sync::watch;

/// How many arrivals, departures and changes of holder are kept.
pub const LIST_RECORDS: usize = 20_000;
/// Devices with no record left are forgotten each time that this many have come, and half as many again as were kept.
const SPARE_TRAILS: usize = 1024;
/// In bytes, of the names of the actions of one device that has left.
const MAX_ACTIONS: usize = 512;

pub struct Journal {
    /// Tells this run's cursors from an earlier one's.
    run: String,
    records: BTreeMap<u64, Record>,
    lanes: [Kept; Lane::ALL.len()],
    trails: HashMap<DeviceId, Trail>,
    most_trails: usize,
    /// The position of the latest gap in the hearing of any device.
    latest_gap: Option<u64>,
    /// The position of the next record.
    end: watch::Sender<u64>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Record {
    pub event: Happening,
    pub device: DeviceId,
    /// The device's type, which a filter needs even after it has left.
    pub kind: Arc<str>,
    pub time: u64,
    pub fields: Fields,
    pub audience: Audience,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Happening {
    /// Its first hello was read.
    Arrived,
    Left,
    Moved,
    Holder,
    /// Its hello differs from the last.
    Changed,
    /// A second device began or ceased to claim its id.
    Conflict,
    /// The device sent an event of its own, such as a button press.
    Reported,
    Readings,
    StreamEnded,
}

/// Who, of the owners that may know of the device, is shown a record.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Audience {
    Anyone,
    /// Those whom policy allows this action.
    Allowed(&'static str),
    Owner(Arc<str>),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Lane {
    List,
    Reported,
    Readings,
    Streams,
}

#[derive(Default)]
struct Kept {
    positions: BTreeSet<u64>,
    /// The position after the latest record lost: of any device, and of those since forgotten.
    lost: u64,
    forgotten: u64,
}

/// One device's part in each lane.
#[derive(Default)]
struct Trail {
    kind: Arc<str>,
    /// Those that it had when it left, a line for each. They decide who may know of it.
    actions: Box<str>,
    positions: [VecDeque<u64>; Lane::ALL.len()],
    lost: [u64; Lane::ALL.len()],
}

impl Journal {
    pub fn push(&mut self, event: Happening, device: &DeviceId, fields: Fields) {
        self.push_for(Audience::Anyone, event, device, fields);
    }

    pub fn push_for(&mut self, audience: Audience, event: Happening, device: &DeviceId, fields: Fields) {
        tracing::debug!("{device:?}: {}", event.name());
        let (lane, position) = (event.lane(), self.mark());
        let trail = self.trail(device);
        if let (Lane::List, Some(kind)) = (lane, fields.get("type").and_then(Value::as_str)) {
            trail.kind = crate::text::cut(kind, 100).into();
        }
        let own = &mut trail.positions[lane as usize];
        own.push_back(position);
        let (most, most_each) = lane.room();
        let (surplus, kind) = (own.front().copied().filter(|_| own.len() > most_each), trail.kind.clone());
        let record = Record { event, device: device.clone(), kind, time: unix_time(), fields, audience };
        self.records.insert(position, record);
        let all = &mut self.lanes[lane as usize].positions;
        all.insert(position);
        if let Some(oldest) = surplus.or(all.first().copied().filter(|_| all.len() > most)) {
            self.evict(oldest);
        }
    }

    /// Notes that something of this device's was lost before it came here.
    pub fn lose(&mut self, lane: Lane, device: &DeviceId) {
        let position = self.mark();
        self.note_loss(lane, device, position);
    }

    /// A position with no record, which every cursor given so far is at or before.
    pub fn mark(&mut self) -> u64 {
        self.end.send_modify(|end| *end += 1);
        self.end() - 1
    }

    /// Returns a position for a time in which some device could not be heard.
    pub fn mark_gap(&mut self) -> u64 {
        let position = self.mark();
        self.latest_gap = Some(position);
        position
    }

    pub fn has_gap_since(&self, position: u64) -> bool {
        self.latest_gap.is_some_and(|gap| gap >= position)
    }

    /// The position that follows the latest record.
    pub fn end(&self) -> u64 {
        *self.end.borrow()
    }

    pub fn changes(&self) -> watch::Receiver<u64> {
        self.end.subscribe()
    }

    /// The records that are still kept, from `position` on.
    pub fn from(&self, position: u64) -> impl Iterator<Item = (u64, &Record)> {
        self.records.range(position..).map(|(position, record)| (*position, record))
    }

    /// The devices, with their types, that have lost a record of `lane` at or after `from`.
    /// `None` stands for devices that have been forgotten.
    pub fn losses(&self, lane: Lane, from: u64) -> impl Iterator<Item = Option<(&DeviceId, &str)>> {
        let kept = &self.lanes[lane as usize];
        let trails = (kept.lost > from).then_some(&self.trails).into_iter().flatten();
        let known = trails.filter(move |(_, trail)| trail.lost[lane as usize] > from);
        known.map(|(id, trail)| Some((id, &*trail.kind))).chain((kept.forgotten > from).then_some(None))
    }

    pub fn remembers(&self, id: &str) -> bool {
        self.trails.contains_key(id)
    }

    pub fn keep_actions<'a>(&mut self, device: &DeviceId, actions: impl Iterator<Item = &'a str>) {
        let lines: Vec<_> = actions.filter(|action| !common::contains(action)).collect();
        self.trail(device).actions = crate::text::cut(&lines.join("\n"), MAX_ACTIONS).into();
    }

    pub fn last_actions(&self, id: &str) -> impl Iterator<Item = &str> {
        self.trails.get(id).into_iter().flat_map(|trail| trail.actions.lines())
    }

    pub fn cursor(&self, position: u64) -> String {
        format!("{}-{position}", self.run)
    }

    /// The position of a cursor, or `Some(None)` for one of another run.
    pub fn position(&self, cursor: &str) -> Option<Option<u64>> {
        let (run, position) = if cursor == "0" { (&*self.run, cursor) } else { cursor.split_once('-')? };
        let position = position.parse().ok().filter(|_| run.len() == self.run.len())?;
        if run == self.run { (position <= self.end()).then_some(Some(position)) } else { Some(None) }
    }

    /// It is always the oldest of its device in its lane.
    fn evict(&mut self, position: u64) {
        let Some(Record { event, device, .. }) = self.records.remove(&position) else { return };
        self.lanes[event.lane() as usize].positions.remove(&position);
        self.trail(&device).positions[event.lane() as usize].pop_front();
        self.note_loss(event.lane(), &device, position);
    }

    fn note_loss(&mut self, lane: Lane, device: &DeviceId, position: u64) {
        let own = &mut self.trail(device).lost[lane as usize];
        *own = (*own).max(position + 1);
        let any = &mut self.lanes[lane as usize].lost;
        *any = (*any).max(position + 1);
    }

    fn trail(&mut self, device: &DeviceId) -> &mut Trail {
        if self.trails.len() >= self.most_trails && !self.trails.contains_key(device) {
            for (_, trail) in self.trails.extract_if(|_, trail| trail.positions.iter().all(VecDeque::is_empty)) {
                self.lanes.iter_mut().zip(trail.lost).for_each(|(lane, at)| lane.forgotten = lane.forgotten.max(at));
            }
            self.most_trails = self.trails.len() * 3 / 2 + SPARE_TRAILS;
        }
        self.trails.entry(device.clone()).or_default()
    }
}

impl Default for Journal {
    fn default() -> Self {
        let (records, lanes, trails) = Default::default();
        Self {
            run: random_hex::<3>(),
            records,
            lanes,
            trails,
            most_trails: SPARE_TRAILS,
            latest_gap: None,
            end: watch::Sender::new(0),
        }
    }
}

impl Happening {
    pub const ALL: [Self; 9] = [
        Self::Arrived,
        Self::Left,
        Self::Moved,
        Self::Holder,
        Self::Changed,
        Self::Conflict,
        Self::Reported,
        Self::Readings,
        Self::StreamEnded,
    ];

    pub fn name(self) -> &'static str {
        match self {
            Self::Arrived => "arrived",
            Self::Left => "left",
            Self::Moved => "moved",
            Self::Holder => "holder",
            Self::Changed => "changed",
            Self::Conflict => "conflict",
            Self::Reported => "reported",
            Self::Readings => "readings",
            Self::StreamEnded => "stream-ended",
        }
    }

    pub fn lane(self) -> Lane {
        match self {
            Self::Reported => Lane::Reported,
            Self::Readings => Lane::Readings,
            Self::StreamEnded => Lane::Streams,
            _ => Lane::List,
        }
    }
}

impl Lane {
    pub const ALL: [Self; 4] = [Self::List, Self::Reported, Self::Readings, Self::Streams];

    /// How many records it keeps: in all, and of one device.
    fn room(self) -> (usize, usize) {
        match self {
            Self::List => (LIST_RECORDS, 256),
            Self::Reported => (4096, 256),
            Self::Readings => (4096, 64),
            Self::Streams => (1024, 256),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn id(name: impl std::fmt::Display) -> DeviceId {
        DeviceId::from_name(&name.to_string())
    }

    fn losers(journal: &Journal, lane: Lane, from: u64) -> Vec<Option<String>> {
        journal.losses(lane, from).map(|loser| loser.map(|(id, _)| id.to_string())).collect()
    }

    #[test]
    fn promise_8_no_crowd_of_sensors_or_chatty_device_pushes_out_a_press() {
        let mut journal = Journal::default();
        journal.push(Happening::Reported, &id("bell"), Fields::new());
        for step in 0..20_000 {
            journal.push(Happening::Readings, &id(step % 500), Fields::new());
            journal.push(Happening::Reported, &id("chatty"), Fields::new());
        }
        assert_eq!(journal.from(0).next().unwrap().1.device, id("bell"));
        assert_eq!(journal.from(0).count(), 1 + 256 + 4096);
        assert_eq!(losers(&journal, Lane::Reported, 0), [Some("chatty".into())]);
        assert_eq!(losers(&journal, Lane::Readings, 0).len(), 500);
        assert_eq!(losers(&journal, Lane::Readings, journal.end() - 100), []);
    }

    #[test]
    fn a_loss_is_known_even_when_its_device_is_forgotten() {
        let mut journal = Journal::default();
        let (kept, _) = Lane::List.room();
        for made_up in 0..3 * kept {
            journal.push(Happening::Arrived, &id(made_up), Fields::new());
            assert!(journal.trails.len() <= kept * 3 / 2 + SPARE_TRAILS);
        }
        assert!(losers(&journal, Lane::List, 0).contains(&None));
        assert_eq!(losers(&journal, Lane::Reported, 0), []);
    }

    #[test]
    fn a_cursor_belongs_to_its_run() {
        let mut journal = Journal::default();
        journal.mark();
        assert_eq!(journal.position(&journal.cursor(1)), Some(Some(1)));
        assert_eq!(journal.position("0"), Some(Some(0)));
        assert_eq!(journal.position("zzzzzz-7"), Some(None));
        for bad in [&journal.cursor(2), "7", "", "a-b"] {
            assert_eq!(journal.position(bad), None, "{bad}");
        }
    }
}
