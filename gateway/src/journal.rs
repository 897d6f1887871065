//! What has happened lately, for anyone who follows along with a cursor.
//!
//! Records share one order but are kept in lanes, and a device has only its share of a lane. So readings never push
//! out a button press, nor one device's events another's. Whatever does go leaves a mark that says whose it was.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap, VecDeque},
    sync::Arc,
};

use bmahs_device::random_hex;
use bmahs_protocol::{DeviceId, Fields, common, fields};
use bmahs_source::clock::Time;
use serde::Deserialize;
use serde_json::Value;
use tokio::sync::watch;

use crate::text::cut;

/// The journal keeps this many arrivals, departures and changes of holder.
pub const LIST_RECORDS: usize = 20_000;
/// Devices with no record left are forgotten each time that this many have come, and half as many again as were kept.
const SPARE_DEVICES: usize = 1024;
/// The names of the actions of a device that has left are cut to this many bytes.
const MAX_ACTIONS_BYTES: usize = 512;
const MAX_TYPE_BYTES: usize = 100;

pub struct Journal {
    /// This tells the cursors of this run of the gateway from those of an earlier one.
    run: String,
    records: BTreeMap<u64, Record>,
    lanes: [LaneIndex; Lane::ALL.len()],
    /// An index is large, and up to half of a table's places are empty, so each is boxed.
    devices: HashMap<DeviceId, Box<DeviceIndex>>,
    /// When `devices` has this many entries, those with no record left are forgotten.
    forget_at: usize,
    /// This is the position of the latest time in which some device could not be heard.
    latest_gap: Option<u64>,
    /// The next record gets this position.
    end: watch::Sender<u64>,
    subscriptions: HashMap<DeviceId, watch::Sender<()>>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Record {
    pub event: Happening,
    pub device: DeviceId,
    /// This is the device's type, which a filter needs even after it has left.
    pub kind: Arc<str>,
    pub time: Time,
    /// The fields are kept as JSON text, since parsed they take ten times the room or more.
    json: Box<str>,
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

/// Says who is shown a record, among the owners that may know of its device.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Audience {
    Anyone,
    /// It is shown to those whom policy allows all of these actions.
    Allowed(&'static [&'static str]),
    Owner(Arc<str>),
}

/// A group of kinds of record, which has its own room in the journal.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Lane {
    /// This lane has the changes to the list of devices and to their holders.
    List,
    Reported,
    Readings,
    Streams,
}

/// How many records a lane keeps.
struct Capacity {
    in_all: usize,
    per_device: usize,
}

/// The records that one lane has, and those that it has lost.
#[derive(Default)]
struct LaneIndex {
    positions: BTreeSet<u64>,
    /// This is the position after the latest record that any device has lost.
    lost_until: u64,
    /// This is the position after the latest record that was lost by a device which has since been forgotten.
    forgotten_until: u64,
}

/// The records that one device has in each lane, and those that it has lost.
#[derive(Default)]
struct DeviceIndex {
    kind: Arc<str>,
    /// These are the actions that it had when it left, one to a line. They decide who may know of it.
    actions: Box<str>,
    positions: [VecDeque<u64>; Lane::ALL.len()],
    lost_until: [u64; Lane::ALL.len()],
}

/// The place that a caller's cursor marks.
#[derive(Debug, PartialEq, Eq)]
pub enum Cursor {
    At(u64),
    /// The gateway has restarted since it gave the cursor.
    OfAnotherRun,
}

impl Journal {
    pub fn push(&mut self, event: Happening, device: &DeviceId, fields: Fields) {
        self.push_for(Audience::Anyone, event, device, fields);
    }

    pub fn push_for(&mut self, audience: Audience, event: Happening, device: &DeviceId, fields: Fields) {
        tracing::debug!("{device:?}: {}", event.name());
        let lane = event.lane();
        let position = self.mark();

        let index = self.device_index(device);
        if lane == Lane::List
            && let Some(kind) = fields.get("type").and_then(Value::as_str)
        {
            index.kind = cut(kind, MAX_TYPE_BYTES).into();
        }
        index.positions[lane as usize].push_back(position);
        let kind = index.kind.clone();

        let json = Value::from(fields).to_string().as_str().into();
        let record = Record { event, device: device.clone(), kind, time: Time::now(), json, audience };
        self.wake_subscribers(lane, device);
        self.records.insert(position, record);
        self.lanes[lane as usize].positions.insert(position);
        if let Some(surplus) = self.surplus(lane, device) {
            self.evict(surplus);
        }
    }

    /// Notes that something of this device's was lost before it came here.
    pub fn lose(&mut self, lane: Lane, device: &DeviceId) {
        let position = self.mark();
        self.note_loss(lane, device, position);
        self.wake_subscribers(lane, device);
    }

    /// Returns a new position, which has no record. Every cursor that has been given so far is at it or before it.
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

    /// Returns the position that follows the latest record.
    pub fn end(&self) -> u64 {
        *self.end.borrow()
    }

    pub fn changes(&self) -> watch::Receiver<u64> {
        self.end.subscribe()
    }

    /// Returns a signal for each event that one device reports or loses. Unlike [`changes`](Self::changes), nothing else
    /// wakes it.
    pub(crate) fn subscribe(&mut self, device: &DeviceId) -> watch::Receiver<()> {
        self.subscriptions.retain(|_, sender| sender.receiver_count() > 0);
        self.subscriptions.entry(device.clone()).or_default().subscribe()
    }

    /// Returns the first event from `position` on that the device has reported, and that is still kept.
    pub(crate) fn next_reported(&self, device: &DeviceId, position: u64) -> Option<(u64, &Record)> {
        let positions = &self.devices.get(device)?.positions[Lane::Reported as usize];
        let next = *positions.get(positions.partition_point(|earlier| *earlier < position))?;
        Some((next, self.records.get(&next)?))
    }

    /// Returns the position after the latest reported event that the device has lost, or zero.
    pub(crate) fn reported_lost_until(&self, device: &DeviceId) -> u64 {
        self.devices.get(device).map_or(0, |index| index.lost_until[Lane::Reported as usize])
    }

    /// Returns the records that are still kept, from `position` on.
    pub fn from(&self, position: u64) -> impl Iterator<Item = (u64, &Record)> {
        self.records.range(position..).map(|(position, record)| (*position, record))
    }

    /// Returns the devices, with their types, that have lost a record of `lane` at or after `from`. A `None` at the end
    /// stands for all such devices that have been forgotten.
    pub fn losses(&self, lane: Lane, from: u64) -> impl Iterator<Item = Option<(&DeviceId, &str)>> {
        let lane_index = &self.lanes[lane as usize];
        let mut losers = Vec::new();
        // Usually nothing was lost, and then the devices are not looked through.
        if lane_index.lost_until > from {
            for (id, index) in &self.devices {
                if index.lost_until[lane as usize] > from {
                    losers.push(Some((id, &*index.kind)));
                }
            }
        }
        if lane_index.forgotten_until > from {
            losers.push(None);
        }
        losers.into_iter()
    }

    pub fn remembers(&self, id: &str) -> bool {
        self.devices.contains_key(id)
    }

    /// Remembers the actions of a device that is leaving, for [`last_actions`](Self::last_actions).
    pub fn keep_actions<'a>(&mut self, device: &DeviceId, actions: impl Iterator<Item = &'a str>) {
        let lines: Vec<_> = actions.filter(|action| !common::contains(action)).collect();
        self.device_index(device).actions = cut(&lines.join("\n"), MAX_ACTIONS_BYTES).into();
    }

    pub fn last_actions(&self, id: &str) -> impl Iterator<Item = &str> {
        self.devices.get(id).map_or("", |index| &index.actions).lines()
    }

    pub fn cursor(&self, position: u64) -> String {
        format!("{}-{position}", self.run)
    }

    /// Returns the place that a cursor marks, or `None` if no gateway can have given it.
    pub fn read_cursor(&self, cursor: &str) -> Option<Cursor> {
        if cursor == "0" {
            return Some(Cursor::At(0));
        }
        let (run, position) = cursor.split_once('-')?;
        let position = position.parse().ok()?;
        if run.len() != self.run.len() {
            None
        } else if run != self.run {
            Some(Cursor::OfAnotherRun)
        } else if position <= self.end() {
            Some(Cursor::At(position))
        } else {
            None
        }
    }

    fn wake_subscribers(&self, lane: Lane, device: &DeviceId) {
        if lane == Lane::Reported
            && let Some(subscribers) = self.subscriptions.get(device)
        {
            subscribers.send_replace(());
        }
    }

    /// Returns the position of the record that has to go, now that `device` has one more in `lane`.
    fn surplus(&self, lane: Lane, device: &DeviceId) -> Option<u64> {
        let capacity = lane.capacity();
        let of_device = &self.devices.get(device)?.positions[lane as usize];
        let of_all = &self.lanes[lane as usize].positions;
        if of_device.len() > capacity.per_device {
            of_device.front().copied()
        } else if of_all.len() > capacity.in_all {
            of_all.first().copied()
        } else {
            None
        }
    }

    /// Removes a record, which must be the oldest of its device in its lane.
    fn evict(&mut self, position: u64) {
        let Some(record) = self.records.remove(&position) else { return };
        let lane = record.event.lane();
        self.lanes[lane as usize].positions.remove(&position);
        self.device_index(&record.device).positions[lane as usize].pop_front();
        self.note_loss(lane, &record.device, position);
    }

    fn note_loss(&mut self, lane: Lane, device: &DeviceId, position: u64) {
        let device_index = self.device_index(device);
        device_index.lost_until[lane as usize] = device_index.lost_until[lane as usize].max(position + 1);
        let lane_index = &mut self.lanes[lane as usize];
        lane_index.lost_until = lane_index.lost_until.max(position + 1);
    }

    /// Returns the index of a device, and makes one if there is none.
    fn device_index(&mut self, device: &DeviceId) -> &mut DeviceIndex {
        if self.devices.len() >= self.forget_at && !self.devices.contains_key(device) {
            self.forget_devices_without_records();
        }
        self.devices.entry(device.clone()).or_default()
    }

    fn forget_devices_without_records(&mut self) {
        for (_, index) in self.devices.extract_if(|_, index| index.positions.iter().all(VecDeque::is_empty)) {
            for (lane_index, lost_until) in self.lanes.iter_mut().zip(index.lost_until) {
                lane_index.forgotten_until = lane_index.forgotten_until.max(lost_until);
            }
        }
        self.forget_at = self.devices.len() * 3 / 2 + SPARE_DEVICES;
    }
}

impl Default for Journal {
    fn default() -> Self {
        Self {
            run: random_hex::<3>(),
            records: BTreeMap::new(),
            lanes: Default::default(),
            devices: HashMap::new(),
            forget_at: SPARE_DEVICES,
            latest_gap: None,
            end: watch::Sender::new(0),
            subscriptions: HashMap::new(),
        }
    }
}

impl Record {
    /// Parses the record's fields.
    pub fn fields(&self) -> Fields {
        let mut parser = serde_json::Deserializer::from_str(&self.json);
        // An event has passed the parser's limit already, and a record puts its data one level further down.
        parser.disable_recursion_limit();
        // serde_json takes one key of its own for an instruction, so a device can send data that is not read back.
        Fields::deserialize(&mut parser).unwrap_or_else(|_| self.fields_without_data())
    }

    fn fields_without_data(&self) -> Fields {
        #[derive(Deserialize)]
        struct Named {
            name: String,
        }
        let name = serde_json::from_str(&self.json).ok().map(|Named { name }| name);
        fields! { "name": name, "note": "Its data could not be kept." }
    }

    /// Returns the length of its fields as JSON.
    pub(crate) fn json_len(&self) -> usize {
        self.json.len()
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

    fn capacity(self) -> Capacity {
        match self {
            Self::List => Capacity { in_all: LIST_RECORDS, per_device: 256 },
            Self::Reported => Capacity { in_all: 4096, per_device: 256 },
            Self::Readings => Capacity { in_all: 4096, per_device: 64 },
            Self::Streams => Capacity { in_all: 1024, per_device: 256 },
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
        let kept = Lane::List.capacity().in_all;
        for made_up in 0..3 * kept {
            journal.push(Happening::Arrived, &id(made_up), Fields::new());
            assert!(journal.devices.len() <= kept * 3 / 2 + SPARE_DEVICES);
        }
        assert!(losers(&journal, Lane::List, 0).contains(&None));
        assert_eq!(losers(&journal, Lane::Reported, 0), []);
    }

    #[test]
    fn a_record_gives_back_its_fields_as_they_were() {
        let deep = (0..128).fold(Value::Null, |inner, _| Value::Array(vec![inner]));
        let fields = fields! { "z": 0.1 + 0.2, "whole": 1.0, "big": u64::MAX, "text": "门\n\u{0}", "deep": deep };
        let mut journal = Journal::default();
        journal.push(Happening::Reported, &id("bell"), fields.clone());
        let (_, record) = journal.from(0).next().unwrap();
        assert!(record.fields().iter().eq(&fields));
    }

    #[test]
    fn promise_8_data_that_cannot_be_read_back_harms_only_its_record() {
        let mut journal = Journal::default();
        let data = fields! { "$serde_json::private::RawValue": "{" };
        journal.push(Happening::Reported, &id("bell"), fields! { "name": "ring", "data": data });
        let (_, record) = journal.next_reported(&id("bell"), 0).unwrap();
        assert_eq!(record.fields()["name"], "ring");
    }

    #[test]
    fn a_cursor_belongs_to_its_run() {
        let mut journal = Journal::default();
        journal.mark();
        assert_eq!(journal.read_cursor(&journal.cursor(1)), Some(Cursor::At(1)));
        assert_eq!(journal.read_cursor("0"), Some(Cursor::At(0)));
        assert_eq!(journal.read_cursor("zzzzzz-7"), Some(Cursor::OfAnotherRun));
        for bad in [&journal.cursor(2), "7", "", "a-b"] {
            assert_eq!(journal.read_cursor(bad), None, "{bad}");
        }
    }
}
