//! `ble replay`: the results that the workbench's commands would have given, with the recorded times and errors.

use std::{collections::HashSet, time::Duration};

use bmahs_ble_decode::{Selector, parse_uuid, read_uuid};
use bmahs_protocol::{Fields, fields};

use super::{Attribute, Recording, SCHEMA};
use crate::{
    blea::{self, Document},
    decode,
    problem::{Problem, Reason},
    results::{
        self, CharacteristicOutline, Cleanup, DescriptorOutline, Ending, Finished, Inspection, Label, Observation,
        Outline, Probe, Read, ReplayedNotification, ServiceOutline, Subscribed,
    },
    selector::PeripheralSelector,
};

/// A query is a command to replay. Characteristics are given as they were typed, since BLEA's results repeat them so.
#[derive(Clone, Debug)]
pub enum Query {
    Scan { name_contains: Option<String>, service: Option<String> },
    Inspect,
    Probe { offset: usize, limit: usize, with_profile: bool },
    Read(String),
    Subscribe(String, Duration),
    Observe(Vec<String>, Duration),
}

impl Recording {
    /// Refuses a selector that is not the captured peripheral's.
    pub fn check_selector(&self, selector: &str) -> Result<(), Problem> {
        let device = &self.capture.device;
        let names = [&device.name, &device.local_name].map(|name| name.as_deref().unwrap_or_default());
        let matches = |selector: PeripheralSelector| names.iter().any(|name| selector.matches(device.address(), name));
        if self.is_identified_by(selector) || selector.parse().is_ok_and(matches) {
            return Ok(());
        }
        let message = format!("The capture is of another peripheral, {}.", device.identifier);
        Err(Problem::new(Reason::DeviceUnavailable, message).with("selector", selector))
    }

    /// Answers at once, whatever the speed.
    pub fn answer(&self, query: &Query, timeout: Duration) -> Result<Document<'_>, Problem> {
        let result = match query {
            Query::Scan { name_contains, service } => self.scan(name_contains.as_deref(), service.as_deref())?,
            Query::Inspect => blea::result(&self.replay_inspect(timeout)?),
            Query::Probe { offset, limit, with_profile } => {
                blea::result(&self.finished(self.probe(*offset, *limit, *with_profile)?, timeout))
            }
            Query::Read(text) => blea::result(&self.replay_read(text, timeout)?),
            Query::Subscribe(text, duration) => {
                let (start, notifications) = self.replay_subscribe(text, *duration, timeout)?;
                return Ok(Document::with_notifications(blea::result(&start), notifications));
            }
            Query::Observe(texts, duration) => return self.observe(texts, *duration, timeout),
        };
        Ok(result.into())
    }

    pub(crate) fn replay_inspect(&self, timeout: Duration) -> Result<Finished<Inspection>, Problem> {
        Ok(self.finished(Inspection { table: self.outline()?, mtu: None }, timeout))
    }

    pub(crate) fn replay_read(&self, characteristic: &str, timeout: Duration) -> Result<Finished<Read>, Problem> {
        let data = self.data(&self.name_of(characteristic)?)?;
        Ok(self.finished(Read { characteristic: characteristic.into(), descriptor: None, data }, timeout))
    }

    pub(crate) fn replay_subscribe(
        &self,
        characteristic: &str,
        duration: Duration,
        timeout: Duration,
    ) -> Result<(Finished<Subscribed>, Vec<ReplayedNotification<'_>>), Problem> {
        let name = self.name_of(characteristic)?;
        self.may_subscribe(&name)?;
        let start = self.finished(Subscribed { characteristic: characteristic.into() }, timeout);
        let notifications = self.notifications(&[&name], duration).collect();
        Ok((start, notifications))
    }

    /// Writes the key `replay`, which says that a result is not live.
    pub fn provenance(&self) -> Fields {
        fields! {
            "replay": {
                "schema_version": SCHEMA,
                "evidence_schema_version": SCHEMA,
                "evidence": self.capture.path.to_string_lossy(),
                "capture_id": self.capture.id,
                "capture_status": self.capture.status,
                "timing": if self.speed > 0.0 { "scaled" } else { "instant" },
                "speed": self.speed,
                "read_only": true,
            },
        }
    }

    fn is_identified_by(&self, selector: &str) -> bool {
        let selector = selector.trim().to_lowercase();
        selector.strip_prefix("id:").unwrap_or(&selector) == self.capture.device.identifier.to_lowercase()
    }

    fn name_of(&self, text: &str) -> Result<String, Problem> {
        self.name(&text.parse::<Selector>().map_err(Problem::invalid)?)
    }

    fn finished<T>(&self, body: T, timeout: Duration) -> Finished<T> {
        Finished { device: self.capture.device.advertiser(), body, timeout, took: Duration::ZERO, reconnected: false }
    }

    fn scan(&self, fragment: Option<&str>, service: Option<&str>) -> Result<Fields, Problem> {
        let device = &self.capture.device;
        let sighting = device.sighting();
        let uuid = service.map(read_uuid).transpose().map_err(Problem::config)?;
        let mut names = [&device.name, &device.local_name].into_iter().flatten();
        let fits = uuid.is_none_or(|it| sighting.advertises(it))
            && fragment.is_none_or(|it| names.any(|name| name.to_lowercase().contains(&it.to_lowercase())));
        let mut devices = Vec::new();
        if fits {
            let mut shown = blea::device(&device.advertiser());
            blea::put_decoded(&mut shown, decode::advertisement(&sighting.advertisement).as_ref());
            devices.push(shown);
        }
        Ok(blea::scan(fragment, service, &devices, None, Duration::ZERO))
    }

    /// Returns the GATT table with the file's own order, handles and descriptions.
    fn outline(&self) -> Result<Outline, Problem> {
        let mut services = Vec::new();
        for service in self.services()? {
            let characteristics = service.characteristics.iter().map(outline_characteristic).collect();
            services.push(ServiceOutline { attribute: outline_attribute(service), characteristics });
        }
        Ok(Outline { totals: (&self.table).into(), services })
    }

    fn probe(&self, offset: usize, limit: usize, with_table: bool) -> Result<Probe, Problem> {
        let table = self.outline()?;
        if limit == 0 {
            return Err(Problem::config("At least one read must be allowed."));
        }
        let readable = self.listed.iter().filter(|(_, it)| it.properties.readable());
        let reads = readable.skip(offset).take(limit).map(|(name, _)| (Label::named(name), self.data(name))).collect();
        Ok(Probe { totals: table.totals, offset, limit, reads, table: with_table.then_some(table) })
    }

    fn observe(&self, texts: &[String], duration: Duration, timeout: Duration) -> Result<Document<'_>, Problem> {
        let names = self.names_to_observe(texts)?;
        let mut selected = HashSet::new();
        let mut started = Vec::new();
        let mut subscriptions = Vec::new();
        for name in &names {
            let mut outcome = self.check_listed(name).and_then(|()| self.check_notifies(name));
            if outcome.is_ok() {
                selected.insert(name.as_str());
                outcome = self.may_subscribe(name);
            }
            if outcome.is_ok() {
                started.push(name.as_str());
            }
            subscriptions.push((Label::named(name), outcome));
        }

        // The recorded cleanup applies only to the subscriptions that it was for.
        let recorded = &self.capture.subscriptions;
        let is_same =
            recorded.len() == selected.len() && recorded.iter().all(|it| selected.contains(&*it.characteristic));
        let cleanup = match &self.capture.cleanup {
            Some(cleanup) if is_same => cleanup.to_result(),
            _ => Cleanup { started: started.len(), errors: Vec::new() },
        };

        let totals = (&self.table).into();
        let observation = Observation { totals, is_auto: texts.is_empty(), selected: selected.len(), subscriptions };
        let mut result = blea::listening(&self.finished(observation, timeout), duration);
        blea::put_ending(&mut result, &Ending { cleanup, dropped: 0, cut_short: None });
        let notifications = self.notifications(&started, duration).collect();
        Ok(Document::with_notifications(result, notifications))
    }

    /// Returns the name of each characteristic that was asked for, once. If none was, they are all that notify.
    fn names_to_observe(&self, texts: &[String]) -> Result<Vec<String>, Problem> {
        self.services()?;
        if texts.is_empty() {
            let candidates = self.listed.iter().filter(|(_, it)| it.properties.subscribable());
            return Ok(candidates.map(|(name, _)| name.clone()).collect());
        }
        let mut names = Vec::new();
        for text in texts {
            let name = self.name_of(text)?;
            if !names.contains(&name) {
                names.push(name);
            }
        }
        Ok(names)
    }

    fn check_listed(&self, name: &str) -> Result<(), Problem> {
        if self.properties.contains_key(name) {
            return Ok(());
        }
        Err(Problem::config(format!("The peripheral has no characteristic {name}.")).with("characteristic", name))
    }
}

fn outline_characteristic(characteristic: &Attribute) -> CharacteristicOutline {
    let mut properties = characteristic.properties.clone();
    properties.sort();
    let descriptors = characteristic.descriptors.iter();
    let descriptors =
        descriptors.map(|it| DescriptorOutline { attribute: outline_attribute(it), value: None }).collect();
    CharacteristicOutline { attribute: outline_attribute(characteristic), properties, descriptors, selector: None }
}

fn outline_attribute(attribute: &Attribute) -> results::Attribute {
    results::Attribute {
        uuid: parse_uuid(&attribute.uuid).unwrap_or_default(),
        handle: attribute.handle,
        description: attribute.description.clone(),
    }
}
