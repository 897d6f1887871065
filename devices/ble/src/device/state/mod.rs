//! What one peripheral has told us. It uses no radio, and is told the time.

mod decode;
mod profile;

use std::{sync::Arc, time::Duration};

use bmahs_ble_decode::{DecodeError, Decoded, Identity, Sensor, gatt, profile::Profile, recognise};
use bmahs_protocol::Fields;
use uuid::Uuid;

use crate::{
    PeripheralSettings,
    clock::{self, Time},
    history::Recorder,
    point::Point,
    profile::Profiles,
    radio::Sighting,
    record::{Choice, Fact, Record, Sort},
};

/// What was heard longer ago than this is kept with its age, but is no event.
pub const NEWS_LASTS: Duration = Duration::from_secs(10);
/// Heard for this long, a peripheral is taken to live here.
const SETTLES_AFTER: Duration = Duration::from_secs(600);
/// Numbers drift all the time, and would crowd every other event out.
const NUMBERS_EVERY: Duration = Duration::from_secs(5);
/// The Bluetooth specification lets a private address last this long at most.
const LONGEST_ROTATION: Duration = Duration::from_secs(3600);
/// A peripheral that keeps changing its name must not keep changing the tool list.
const RENAME_EVERY: Duration = Duration::from_secs(60);
/// For history, a reading holds this long unless the next comes sooner. A sleepy sensor speaks only of changes.
const HOLDS: Duration = Duration::from_secs(300);
const HOLDS_IF_SLEEPY: Duration = Duration::from_secs(24 * 3600);
const MAX_SERVICES: usize = 32;
const MAX_NAME: usize = 64;

pub struct State {
    pub record: Record,
    pub settings: PeripheralSettings,
    pub profile: Option<Arc<Profile>>,
    /// A profile that is only for reading.
    pub spec: Option<Arc<Profile>>,
    pub history: Recorder,
    pub rotating: bool,
    /// An advertisement has given readings since this process started.
    pub live: bool,
    /// Why the last advertisement gave none.
    pub problem: Option<DecodeError>,
    /// When this process last sent it a control.
    pub controlled: Option<Time>,
    pub unsaved: Unsaved,
    /// Something that the hello is made from has changed.
    pub redescribed: bool,
    sensor: Sensor,
    first_heard: Option<Time>,
    renamed: Option<Time>,
    identified: bool,
    announced: Option<Time>,
    drifted: bool,
    /// The date of the start of the process, by which the unsaved history was dated.
    start_date_millis: i64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Unsaved {
    Nothing,
    /// It can wait, which spares a small computer's memory card.
    Numbers,
    /// It may not be said again for hours, like a door's state.
    News,
}

/// What one packet or value said.
#[derive(Clone, Debug, Default)]
pub struct Update {
    /// `readings` and `events`, where there are any.
    pub fields: Fields,
    /// It differs from what was known.
    pub changed: bool,
    /// Worth an event to the gateway.
    pub notable: bool,
    /// It was heard too long ago to be passed on as something that is happening.
    pub is_old: bool,
    /// The sensor speaks only of changes and does not number its packets, so a later change can have the same bytes.
    pub may_repeat: bool,
}

/// Where readings come from.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Route {
    Advertisements,
    Link,
}

impl State {
    pub fn new(record: Record, settings: PeripheralSettings, profiles: &Profiles) -> Self {
        let mut state = Self {
            sensor: Sensor::restore(settings.key.clone(), record.description.memory.clone())
                .with_address(settings.address),
            record,
            settings,
            profile: None,
            spec: None,
            history: Recorder::default(),
            rotating: false,
            live: false,
            problem: None,
            controlled: None,
            unsaved: Unsaved::Nothing,
            redescribed: false,
            first_heard: None,
            renamed: None,
            identified: false,
            announced: None,
            drifted: false,
            start_date_millis: clock::start_date_millis(),
        };
        state.rematch(profiles);
        Self { unsaved: Unsaved::Nothing, ..state }
    }

    pub fn hear(&mut self, sighting: &Sighting, profiles: &Profiles, now: Time) -> Update {
        let advertisement = &sighting.advertisement;
        self.learn_name(advertisement.local_name.as_deref(), now);
        self.learn_services(advertisement.service_uuids.iter().copied());
        self.choose_profile(advertisement, profiles);
        let Some(at) = sighting.at else {
            // Data of unknown age gives no reading, but it shows what the peripheral is.
            if self.record.description.identity.is_none()
                && let Some(identity) = recognise(advertisement)
            {
                self.record.description.identity = Some(identity);
                self.rematch(profiles);
                self.describe_again();
            }
            return Update::default();
        };
        let first = *self.first_heard.get_or_insert(at);
        self.record.description.settled |= first.age(at) >= SETTLES_AFTER;
        self.note_heard(at, now);
        if !sighting.has_data() || (sighting.connected && self.shows_control_only_unconnected()) {
            return Update::default();
        }
        let decoded = self.decode(advertisement, at);
        let is_numbered = decoded.reading("packet_id").is_some();
        let update = self.learn(Sort::Reading, decoded, at, now);
        let is_plain_bthome = |identity: &Identity| identity.format == "bthome_v2" && !identity.encrypted;
        let may_repeat =
            !is_numbered && self.is_sleepy() && self.record.description.identity.as_ref().is_some_and(is_plain_bthome);
        Update { may_repeat, ..update }
    }

    /// Takes in what was heard `at`. `sort` is that of the readings; events are always events.
    pub fn learn(&mut self, sort: Sort, decoded: Decoded, at: Time, now: Time) -> Update {
        self.follow_clock();
        let readings = decoded
            .readings
            .into_iter()
            .map(|reading| (sort, reading.name, Fact { value: reading.value, unit: reading.unit.map(Into::into), at }));
        let events = decoded.events.into_iter().map(|event| {
            let value: Fields = [("event".into(), event.event.into())].into_iter().chain(event.details).collect();
            (Sort::Event, event.name, Fact { value: value.into(), unit: None, at })
        });
        let mut update = Update { is_old: at.age(now) >= NEWS_LASTS, ..Update::default() };
        let mut urgent = false;
        let known = self.record.facts.iter().count();
        for (sort, name, fact) in readings.chain(events) {
            update.fields.entry(sort.key()).or_insert_with(|| Fields::new().into())[&*name] = fact.show(sort);
            if sort == Sort::Reading {
                self.history.note(&name, fact.unit.as_deref(), &fact.value, Duration::ZERO, at);
            }
            let drifts = fact.value.is_number() || fact.value.is_array();
            let changed = self.record.facts.merge(sort, &name, fact, now) || sort == Sort::Event;
            update.changed |= changed;
            urgent |= changed && !drifts;
            self.drifted |= changed && name != "packet_id";
            self.redescribed |= changed && sort == Sort::About;
            self.note_heard(at, now);
        }
        if self.record.facts.iter().count() > known {
            self.describe_again();
        }
        if urgent || (update.changed && self.is_sleepy()) {
            self.unsaved = Unsaved::News;
        }
        let due = self.is_sleepy() || self.announced.is_none_or(|last| last.age(now) >= NUMBERS_EVERY);
        if sort != Sort::About && !update.fields.is_empty() && (urgent || (self.drifted && due)) {
            (update.notable, self.announced, self.drifted) = (true, Some(now), false);
        }
        update
    }

    /// Counts the last `round` towards the mean of each reading that still holds, so that means are over time and not
    /// over packets. Nothing is known of what happened to a reading before `listening_since`.
    pub fn hold(&mut self, round: Duration, listening_since: Time, now: Time) {
        self.follow_clock();
        let polled = self.settings.read_every.map_or(HOLDS, |every| HOLDS.max(every + every / 2));
        let limit = if self.is_sleepy() { HOLDS_IF_SLEEPY } else { polled };
        for (name, fact) in self.record.facts.of(Sort::Reading) {
            if (listening_since..now).contains(&fact.at) && fact.at.age(now) <= limit {
                self.history.note(name, fact.unit.as_deref(), &fact.value, round.min(fact.at.age(now)), now);
            }
        }
    }

    /// Takes in a link's table. A table that differs from the last means new firmware.
    pub fn learn_table(&mut self, services: impl Iterator<Item = Uuid>, points: Vec<Point>, profiles: &Profiles) {
        self.learn_services(services);
        if self.record.description.points.as_ref() != Some(&points) {
            self.record.description.points = Some(points);
            self.record.facts.forget(Sort::About);
            self.describe_again();
        }
        self.rematch(profiles);
    }

    /// Takes in what another process saved.
    pub fn merge(&mut self, stored: Record, profiles: &Profiles, now: Time) {
        let void = self.record.description.void_until;
        for (sort, name, fact) in
            stored.facts.iter().filter(|(sort, _, fact)| *sort != Sort::Reading || Some(fact.at) > void)
        {
            self.record.facts.merge(sort, name, fact.clone(), now);
        }
        let ours = &mut self.record.description;
        if let Some(control) = stored.description.unseen_control
            && !self.record.facts.of(Sort::Reading).any(|(_, fact)| control.shows_at(fact.at))
        {
            ours.unseen_control.get_or_insert(control);
        }
        ours.settled |= stored.description.settled;
        ours.points = ours.points.take().or(stored.description.points);
        self.record.heard = self.record.heard.max(stored.heard);
        self.record.choice = stored.choice;
        self.learn_services(stored.description.services.into_iter());
        self.rematch(profiles);
        self.redescribed = true;
    }

    pub fn route(&self) -> Route {
        let description = &self.record.description;
        let has_gatt = self.standard_kind().is_some() || description.points.is_some();
        // Many products send a beacon on the side.
        let decodes = description.identity.as_ref().is_some_and(|identity| identity.is_sensor() || !has_gatt);
        match &self.profile {
            Some(profile) if profile.is_read_over_link() => Route::Link,
            Some(profile) if profile.advertised_fields().next().is_some() => Route::Advertisements,
            // Its key is for its scripts.
            Some(profile) if !decodes && profile.has_scripts() => Route::Link,
            _ if decodes || self.settings.key.is_some() => Route::Advertisements,
            _ => Route::Link,
        }
    }

    /// Whether every characteristic is offered, understood or not. That takes a user's `add`.
    pub fn is_raw(&self) -> bool {
        self.record.is_added() && self.profile.is_none() && self.route() == Route::Link
    }

    /// The characteristics that give it readings, beside those of its profile.
    pub fn points(&self) -> impl Iterator<Item = &Point> {
        let sources = self.profile.as_ref().map_or(&[][..], |profile| &profile.sources);
        let raw = self.is_raw();
        self.record.description.points.iter().flatten().filter(move |point| {
            (raw || point.is_understood())
                && (point.properties.readable() || point.properties.subscribable())
                && sources.iter().all(|source| source.characteristic.uuid != point.selector.uuid)
        })
    }

    pub fn standard_kind(&self) -> Option<&'static str> {
        standard_kind(&self.record.description.services)
    }

    pub fn is_sleepy(&self) -> bool {
        self.record.description.identity.as_ref().is_some_and(|identity| identity.sleepy)
    }

    /// False for one that was saved because of a profile which is now gone.
    pub fn is_recognised(&self) -> bool {
        self.profile.is_some()
            || self.spec.is_some()
            || self.record.description.identity.is_some()
            || self.standard_kind().is_some()
    }

    /// Some sensors have a fixed address that only looks like a rotating one.
    pub fn seems_to_rotate(&self) -> bool {
        let lasted =
            self.first_heard.zip(self.record.heard).is_some_and(|(first, last)| first.age(last) > LONGEST_ROTATION);
        self.rotating && !lasted && !self.is_sleepy()
    }

    pub fn given_name(&self) -> Option<&str> {
        match &self.record.choice {
            Choice::Added { name, .. } => name.as_deref(),
            _ => None,
        }
    }

    /// Someone uses it, so it is no passer-by.
    pub fn settle(&mut self) {
        if !std::mem::replace(&mut self.record.description.settled, true) {
            self.unsaved = Unsaved::News;
        }
    }

    fn note_heard(&mut self, at: Time, now: Time) {
        // A time in the future was stored before the clock was set back.
        if self.record.heard.is_none_or(|heard| heard <= at || heard > now) {
            self.record.heard = Some(at);
        }
        self.unsaved = self.unsaved.max(Unsaved::Numbers);
    }

    /// When the clock has been set, this dates the unsaved history anew, and has the readings saved with their new dates.
    fn follow_clock(&mut self) {
        let start_date = clock::start_date_millis();
        if start_date != self.start_date_millis {
            self.history.shift(start_date - self.start_date_millis);
            self.start_date_millis = start_date;
            self.unsaved = Unsaved::News;
        }
    }

    fn describe_again(&mut self) {
        (self.redescribed, self.unsaved) = (true, Unsaved::News);
    }

    fn learn_name(&mut self, name: Option<&str>, now: Time) {
        let known = self.record.description.name.as_deref();
        // Some packets have room for only the start of the name.
        if let Some(name) = name.filter(|name| Some(*name) != known).and_then(tidy_name)
            && !known.is_some_and(|known| known.starts_with(&name))
            && self.renamed.is_none_or(|last| last.age(now) >= RENAME_EVERY)
        {
            self.renamed = known.map(|_| now);
            self.record.description.name = Some(name);
            self.describe_again();
        }
    }

    fn learn_services(&mut self, services: impl Iterator<Item = Uuid>) {
        for service in services {
            let known = &mut self.record.description.services;
            if known.len() < MAX_SERVICES && !known.contains(&service) {
                known.push(service);
                self.describe_again();
            }
        }
    }

    /// Some sensors take turns between formats. Only the first of a run, or a more telling one, is adopted.
    fn learn_identity(&mut self, identity: Identity) {
        let rank = |identity: &Identity| {
            ["sensor", "beacon"].iter().position(|kind| *kind == identity.kind).map_or(0, |at| at + 1)
        };
        let known = &self.record.description.identity;
        let better = known.as_ref().is_none_or(|known| rank(&identity) < rank(known) + usize::from(!self.identified));
        self.identified = true;
        if better && known.as_ref() != Some(&identity) {
            self.record.description.identity = Some(identity);
            self.describe_again();
        }
    }
}

/// The device type of the first standard service that tells one.
pub fn standard_kind(services: &[Uuid]) -> Option<&'static str> {
    services.iter().find_map(|service| gatt::service(*service)?.kind)
}

/// Without the padding and control characters that firmware leaves in a name.
pub fn tidy_name(name: &str) -> Option<String> {
    let name: String = name.chars().filter(|c| !c.is_control()).take(MAX_NAME).collect();
    Some(name.trim().to_owned()).filter(|name| !name.is_empty())
}
