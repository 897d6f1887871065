//! `ble replay`: the results that the workbench's commands would have given, with the recorded times and errors.

use std::{collections::HashSet, time::Duration};

use bmahs_ble_decode::{Selector, parse_uuid, read_uuid};
use bmahs_protocol::{Fields, fields};
use serde_json::{Value, json};

use super::{Answer, Attribute, Cleanup, Recording, SCHEMA};
use crate::{
    blea, meaning,
    problem::{Problem, Reason},
    wanted::Wanted,
};

/// Characteristics are given as they were typed, since BLEA's results repeat them so.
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
    pub fn select(&self, selector: &str) -> Result<(), Problem> {
        let device = &self.capture.device;
        let fits = |wanted: Wanted| {
            [&device.name, &device.local_name]
                .iter()
                .any(|name| wanted.fits(device.address(), name.as_deref().unwrap_or_default()))
        };
        if self.is_identified_by(selector) || selector.parse().is_ok_and(fits) {
            return Ok(());
        }
        let message = format!("The capture is of another peripheral, {}.", device.identifier);
        Err(Problem::new(Reason::DeviceUnavailable, message).with("selector", selector))
    }

    /// Answers at once, whatever the speed.
    pub fn answer(&self, query: &Query, timeout: Duration) -> Result<Answer<'_>, Problem> {
        let (operation, mut answer) = match query {
            Query::Scan { name_contains, service } => return Ok(self.scan(name_contains, service)?.into()),
            Query::Inspect => {
                let body = fields! { "profile_summary": blea::summary(&self.table), "profile": self.profile()? };
                ("inspect", body.into())
            }
            Query::Probe { offset, limit, with_profile } => {
                ("probe", self.probe(*offset, *limit, *with_profile)?.into())
            }
            Query::Read(text) => {
                let mut body = fields! { "characteristic": text };
                body.extend(self.value(&self.named(text)?)?);
                ("read", body.into())
            }
            Query::Subscribe(text, duration) => {
                let name = self.named(text)?;
                self.may_subscribe(&name)?;
                ("subscribe", self.heard(fields! { "characteristic": text }, &[&name], *duration))
            }
            Query::Observe(texts, duration) => ("observe", self.observe(texts, *duration)?),
        };
        let body = std::mem::take(&mut answer.fields);
        answer.fields = blea::result(operation, self.capture.device.to_fields(), body, timeout, Duration::ZERO);
        Ok(answer)
    }

    /// The key `replay`, which says that a result is not live.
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

    fn named(&self, text: &str) -> Result<String, Problem> {
        self.name(&text.parse::<Selector>().map_err(Problem::mistake)?)
    }

    fn scan(&self, fragment: &Option<String>, service: &Option<String>) -> Result<Fields, Problem> {
        let (device, sighting) = (&self.capture.device, self.capture.device.sighting());
        let uuid = service.as_deref().map(read_uuid).transpose().map_err(Problem::config)?;
        let mut names = [&device.name, &device.local_name].into_iter().flatten();
        let fits = uuid.is_none_or(|it| sighting.advertises(it))
            && fragment.as_ref().is_none_or(|it| names.any(|name| name.to_lowercase().contains(&it.to_lowercase())));
        let shown =
            || device.to_fields().into_iter().chain(meaning::of_advertisement(&sighting.advertisement)).collect();
        let devices: Vec<Fields> = fits.then(shown).into_iter().collect();
        Ok(fields! {
            "ok": true,
            "operation": "scan",
            "filters": { "name_contains": fragment, "service_uuid": service },
            "count": devices.len(),
            "devices": devices,
            "duration_ms": 0,
            "exit_code": 0,
        })
    }

    /// With the file's own order, handles and descriptions.
    fn profile(&self) -> Result<Fields, Problem> {
        fn show(list: &[Attribute], depth: u8) -> Value {
            let one = |it: &Attribute| {
                let mut shown = blea::attribute(parse_uuid(&it.uuid).unwrap_or_default(), 0);
                shown.extend(fields! { "handle": it.handle, "description": it.description });
                let mut properties = it.properties.clone();
                properties.sort();
                shown.extend(match depth {
                    0 => fields! { "characteristics": show(&it.characteristics, 1) },
                    1 => fields! { "properties": properties, "descriptors": show(&it.descriptors, 2) },
                    _ => Fields::new(),
                });
                shown
            };
            list.iter().map(one).collect()
        }
        let mut profile = blea::summary(&self.table);
        profile.insert("services".into(), show(self.services()?, 0));
        Ok(profile)
    }

    fn value(&self, name: &str) -> Result<Fields, Problem> {
        let value = self.read(name)?;
        Ok(fields! { "data": blea::bytes(value) }.into_iter().chain(self.decoded(name, value)).collect())
    }

    fn probe(&self, offset: usize, limit: usize, with_profile: bool) -> Result<Fields, Problem> {
        let profile = self.profile()?;
        if limit == 0 {
            return Err(Problem::config("At least one read must be allowed."));
        }
        let readable = self.listed.iter().filter(|(_, it)| it.properties.readable());
        let reads = readable.skip(offset).take(limit).map(|(name, _)| {
            let outcome = self.value(name);
            let mut read = fields! { "ok": outcome.is_ok(), "characteristic": name };
            read.extend(outcome.unwrap_or_else(|problem| fields! { "error": problem }));
            read
        });
        Ok(blea::probe(&self.table, offset, limit, reads.collect(), with_profile.then_some(profile)))
    }

    fn observe(&self, texts: &[String], duration: Duration) -> Result<Answer<'_>, Problem> {
        self.services()?;
        let candidates =
            self.listed.iter().filter(|(_, it)| it.properties.subscribable()).map(|(name, _)| name.clone());
        let mut names: Vec<String> = if texts.is_empty() { candidates.collect() } else { Vec::new() };
        for text in texts {
            let name = self.named(text)?;
            names.extend((!names.contains(&name)).then_some(name));
        }
        let (mut selected, mut started, mut subscriptions) = (HashSet::new(), Vec::new(), Vec::new());
        for name in &names {
            let unlisted = || {
                Problem::config(format!("The peripheral has no characteristic {name}.")).with("characteristic", &**name)
            };
            let listed = self.properties.get(name).ok_or_else(unlisted);
            let able = listed.and_then(|_| self.check_notifies(name)).inspect(|()| _ = selected.insert(&**name));
            let outcome = able.and_then(|()| self.may_subscribe(name)).inspect(|()| started.push(&**name));
            let mut subscription = fields! { "characteristic": name, "ok": outcome.is_ok() };
            subscription.extend(outcome.err().map(|problem| ("error".to_owned(), json!(problem))));
            subscriptions.push(subscription);
        }
        let recorded = &self.capture.subscriptions;
        let is_same =
            recorded.len() == selected.len() && recorded.iter().all(|it| selected.contains(&*it.characteristic));
        let clean = Cleanup::clean(started.len());
        let cleanup = self.capture.cleanup.as_ref().filter(|_| is_same).unwrap_or(&clean);

        let mut body = blea::observation(&self.table, texts.is_empty(), selected.len(), subscriptions);
        blea::put_ending(&mut body, fields! { "sample_duration_seconds": duration.as_secs_f64(), "cleanup": cleanup });
        let mut answer = self.heard(body, &started, duration);
        let counts = blea::tally(answer.notifications.iter().flatten().map(|it| &*it.note.characteristic));
        answer.fields.insert("notification_counts".into(), json!(counts));
        Ok(answer)
    }

    fn heard(&self, mut fields: Fields, names: &[&str], duration: Duration) -> Answer<'_> {
        let notes: Vec<_> = self.notifications(names, duration).collect();
        fields.insert("notification_count".into(), notes.len().into());
        Answer { fields, notifications: Some(notes), steps: None }
    }
}
